"""A ReLU MLP, or an ensemble of MLPs of one shape that runs as batched matrix products.

At this size, per-call overhead dominates, so all weights are one flat parameter whose views are created once.
"""

from collections.abc import Callable, Sequence
from itertools import pairwise
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.autograd import Function

# Weights as [members, inputs, outputs], their transpose, and biases as [members, 1, outputs].
type Layers = list[tuple[Tensor, Tensor, Tensor]]
type Backward = Callable[[Tensor], None]  # takes the gradient at the outputs, and accumulates into each `.grad`

_MAX_NARROW_OUTPUTS = 16  # up to this many outputs, BLAS computes the transposed product several times faster
_MIN_GROUPED_MULTIPLY_ADDS = 1 << 25
_MIN_GROUPED_CANDIDATES = 8
_MIN_CANDIDATES_PER_AFFINE_TERM = 6
_relu_backward = torch.ops.aten.threshold_backward.grad_input


class Mlp(nn.Module):
    """An ensemble of `members` MLPs with a manual backward pass."""

    _gradient_views: tuple[Tensor | None, Layers]  # a flat `.grad`, and its per-layer views

    def __init__(self, inputs: int, hidden: Sequence[int], outputs: int, members: int = 1) -> None:
        super().__init__()
        self.members = members
        self._sizes = list(pairwise([inputs, *hidden, outputs]))
        self._element_counts = [members * rows * fan_out for fan_in, fan_out in self._sizes for rows in (fan_in, 1)]
        self.values = nn.Parameter(torch.empty(sum(self._element_counts)))
        self._make_views()
        for part in (0, 2):
            for layer, (fan_in, _) in zip(self.layers, self._sizes, strict=True):
                layer[part].uniform_(-(fan_in**-0.5), fan_in**-0.5)

    @property
    def device(self) -> torch.device:
        return self.layers[0][0].device

    def forward(self, inputs: Tensor, candidate_count: int = 1, action_size: int = 0) -> Tensor:
        """Map [rows, inputs] to [members, rows, outputs].

        With `candidate_count`, the rows are [candidate_count, states] flattened, and those of a state differ only in
        their last `action_size` columns. Both passes may then be faster.
        """
        if torch.is_grad_enabled():
            return _MlpFunction.apply(inputs, self, self.values, candidate_count, action_size)  # type: ignore[no-any-return]
        return self.compute_activations(inputs)[-1]

    def compute_outputs_and_vjp(self, inputs: Tensor) -> tuple[Tensor, Backward]:
        """Return the outputs and a function that backpropagates a gradient of them.

        Use it under `no_grad` for a loss with a closed-form gradient. Autograd would take about 50% longer.
        """
        *activations, outputs = self.compute_activations(inputs)

        def backward(gradient: Tensor) -> None:
            input_gradient = self.backward(
                gradient.view_as(outputs), activations, to_weights=True, to_inputs=inputs.requires_grad
            )
            if input_gradient is not None:  # the encoder is trainable
                inputs.backward(input_gradient)

        return outputs, backward

    def compute_activations(self, inputs: Tensor) -> list[Tensor]:
        """Return each layer's input followed by the final output, each of shape [members, rows, features]."""
        return self._run_remaining_layers([inputs.expand(self.members, -1, -1)])

    def compute_candidate_activations(self, inputs: Tensor, candidate_count: int, action_size: int) -> list[Tensor]:
        """Run `compute_activations`, with `grouped_forward` for the first two layers if that is faster."""
        has_few_terms = candidate_count >= _MIN_CANDIDATES_PER_AFFINE_TERM * (1 + action_size)
        if not (has_few_terms and self._can_group_candidates(inputs, candidate_count, layer_index=1)):
            return self.compute_activations(inputs)
        from rollforge.offline_rl.models.grouped_forward import compute_first_layers

        grouped_inputs = inputs.detach().unflatten(0, (candidate_count, -1))
        features, actions = grouped_inputs.tensor_split([inputs.shape[1] - action_size], 2)
        parameters = [tensor for weight, _, bias in self.layers[:2] for tensor in (weight, bias)]
        hidden = [values.flatten(1, 2) for values in compute_first_layers(features[0], actions, parameters)]
        return self._run_remaining_layers([inputs.expand(self.members, -1, -1), *hidden])

    def _run_remaining_layers(self, values: list[Tensor]) -> list[Tensor]:
        """Return `values`, which are the inputs of the first layers, extended as in `compute_activations`."""
        *hidden, (last_weight, transposed, last_bias) = self.layers[len(values) - 1 :]
        for weight, _, bias in hidden:
            values.append(torch.baddbmm(bias, values[-1], weight).relu_())
        if last_weight.shape[2] > _MAX_NARROW_OUTPUTS:
            return [*values, torch.baddbmm(last_bias, values[-1], last_weight)]
        return [*values, torch.baddbmm(last_bias.mT, transposed.contiguous(), values[-1].mT).mT.contiguous()]

    def backward(self, gradient: Tensor, activations: list[Tensor], to_weights: bool, to_inputs: bool) -> Tensor | None:
        """Backpropagate `gradient`, consuming `activations`, which are the inputs of the layers that remain.

        Accumulate into `.grad` if `to_weights`. Return the [rows, inputs] gradient if `to_inputs`, or else None.
        """
        gradients = self._get_gradient_views() if to_weights else None
        for index, (weight, transposed, _) in reversed(list(enumerate(self.layers[: len(activations)]))):
            inputs = activations.pop()
            outputs = weight.shape[2]
            if gradients:
                weight_gradient, transposed_gradient, bias_gradient = gradients[index]
                if outputs > _MAX_NARROW_OUTPUTS:
                    weight_gradient.baddbmm_(inputs.mT, gradient)
                elif outputs == 1:
                    transposed_gradient.baddbmm_(gradient.mT, inputs)
                else:
                    transposed_gradient.add_(torch.bmm(gradient.mT.contiguous(), inputs))
                bias_gradient.add_(gradient.sum(1, keepdim=True))
            if activations:
                gradient = gradient * transposed if outputs == 1 else torch.bmm(gradient, transposed)
                _relu_backward(gradient, inputs, 0, grad_input=gradient)
        return torch.bmm(gradient, transposed).sum(0) if to_inputs else None

    def backpropagate_candidates(self, gradient: Tensor, activations: list[Tensor], candidate_count: int) -> Tensor:
        """Run the backward pass of the last two layers with `grouped_backward`, and return the gradient before them.

        If it does not apply or would not be faster, leave `activations` as they are and return `gradient`.
        """
        if gradient.shape[2] != 1 or not self._can_group_candidates(gradient, candidate_count, layer_index=-2):
            return gradient
        from rollforge.offline_rl.models.grouped_backward import backpropagate_last_layers

        hidden = activations.pop()
        inputs = activations.pop()
        shape = (candidate_count, -1)
        backpropagate_last_layers(
            gradient.reshape(self.members, *shape).contiguous(),
            inputs.unflatten(1, shape),
            hidden.unflatten(1, shape),
            [weight for weight, _, _ in self.layers[-2:]],
            [tensor for weight, _, bias in self._get_gradient_views()[-2:] for tensor in (weight, bias)],
        )
        return inputs

    def _can_group_candidates(self, values: Tensor, candidate_count: int, layer_index: int) -> bool:
        """Return whether Numba's kernels can speed up a hidden layer for `values`, of shape [..., rows, columns]."""
        is_applicable = len(self.layers) > 2 and values.is_cpu and values.dtype == torch.float32
        if not is_applicable or candidate_count < _MIN_GROUPED_CANDIDATES:
            return False
        if values.shape[-2] * self.layers[layer_index][0][0].numel() < _MIN_GROUPED_MULTIPLY_ADDS:
            return False
        from rollforge.models.backends.cpu.matmul import load_numba_kernels

        return load_numba_kernels() is not None

    def split_layers(self, flat: Tensor) -> Layers:
        """Return per-layer views of `flat`, which has the layout of `values`."""
        parts = flat.split(self._element_counts)
        weights = [part.view(self.members, *size) for part, size in zip(parts[::2], self._sizes, strict=True)]
        pairs = zip(weights, parts[1::2], strict=True)
        return [(weight, weight.mT, bias.view(self.members, 1, -1)) for weight, bias in pairs]

    def _get_flat_gradient(self) -> Tensor:
        if (flat := self.values.grad) is None:
            flat = self.values.grad = torch.zeros_like(self.values)
        return flat

    def _get_gradient_views(self) -> Layers:
        flat = self._get_flat_gradient()
        if self._gradient_views[0] is not flat:
            self._gradient_views = flat, self.split_layers(flat)
        return self._gradient_views[1]

    def _make_views(self) -> None:
        self.layers = self.split_layers(self.values.detach())
        self._gradient_views = None, []

    def _apply(self, *arguments: Any, **keywords: Any) -> Self:  # called by `.to(device)`
        super()._apply(*arguments, **keywords)  # type: ignore[no-untyped-call]
        self._make_views()
        return self

    def __setstate__(self, state: dict[str, Any]) -> None:  # called by deepcopy
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._make_views()


class _MlpFunction(Function):
    """The entire MLP as one autograd node. `values` is an input only so that autograd tracks `requires_grad`."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, network: Mlp, values: Tensor, candidate_count: int, action_size: int
    ) -> Tensor:
        *ctx.activations, outputs = network.compute_candidate_activations(inputs, candidate_count, action_size)
        ctx.network = network
        ctx.candidate_count = candidate_count
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, None, None, None, None]:
        to_inputs, _, to_weights, *_ = ctx.needs_input_grad
        if to_weights and ctx.candidate_count > 1:
            gradient = ctx.network.backpropagate_candidates(gradient, ctx.activations, ctx.candidate_count)
        return ctx.network.backward(gradient, ctx.activations, to_weights, to_inputs), None, None, None, None
