"""An `Mlp` that runs on Triton kernels. In a CUDA graph, a small network's time is proportional to its kernel count."""

import copy
import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from rollforge.offline_rl.models import mlp_kernels
from rollforge.offline_rl.models.mlp import Mlp

_MAX_WIDTH = 512  # a wider layer is bound by arithmetic, and is left to cuBLAS
_MAX_ELEMENT_COUNT = 1 << 30  # of a layer's activations, because the kernels' offsets are int32
ROWS_PER_SPLIT = 512  # a weight gradient over more rows is computed in parallel splits, which are then summed
_MAX_SPLIT_COUNT = 32


class FusedMlp(Mlp):
    """Computes each layer with one kernel per pass. Its state is that of `Mlp`."""

    def compute_activations(self, inputs: Tensor) -> list[Tensor]:
        if not self._supports_row_count(len(inputs)):
            return super().compute_activations(inputs)
        values = [inputs.detach().contiguous().expand(self.members, -1, -1)]
        for index, (weight, _, bias) in enumerate(self.layers, 1):
            values.append(mlp_kernels.compute_layer_outputs(values[-1], weight, bias, index < len(self.layers)))
        return values

    def backward(self, gradient: Tensor, activations: list[Tensor], to_weights: bool, to_inputs: bool) -> Tensor | None:
        row_count = gradient.shape[1]
        if not self._supports_row_count(row_count):
            return super().backward(gradient, activations, to_weights, to_inputs)
        split_count = min(math.ceil(row_count / ROWS_PER_SPLIT), _MAX_SPLIT_COUNT)
        segments: tuple[Tensor, ...] = ()
        if to_weights:
            flat_gradient = self._get_flat_gradient()
            splits = flat_gradient[None] if split_count == 1 else gradient.new_zeros(split_count, len(flat_gradient))
            segments = splits.split(self._element_counts, 1)
        gradient = gradient.contiguous()
        for index, (weight, _, _) in reversed(list(enumerate(self.layers))):
            inputs = activations.pop()
            input_gradient = inputs.new_empty(inputs.shape) if index or to_inputs else None
            parameter_gradients = (segments[2 * index], segments[2 * index + 1]) if to_weights else None
            mlp_kernels.backpropagate_layer(inputs, weight, gradient, parameter_gradients, input_gradient, index > 0)
            if input_gradient is not None:
                gradient = input_gradient
        if to_weights and split_count > 1:
            flat_gradient.add_(splits.sum(0))
        return gradient.sum(0) if to_inputs else None

    def _supports_row_count(self, row_count: int) -> bool:
        return self.members * row_count * _MAX_WIDTH <= _MAX_ELEMENT_COUNT


def fuse_mlps(networks: Iterable[nn.Module]) -> None:
    """Convert each narrow `Mlp` in `networks` to a `FusedMlp` in place, if the kernels pass a probe on its device.

    If they do not compile or do not match `Mlp`, the exception propagates, and no network is converted.
    """
    mlps = [
        module
        for network in networks
        for module in network.modules()
        if isinstance(module, Mlp)
        and len(module.values) * _MAX_SPLIT_COUNT <= _MAX_ELEMENT_COUNT
        and all(max(weight.shape[1:]) <= _MAX_WIDTH for weight, _, _ in module.layers)
    ]
    if mlps:
        _probe_kernels(mlps[0].device)
    for mlp in mlps:
        mlp.__class__ = FusedMlp


@torch.no_grad()
def _probe_kernels(torch_device: torch.device) -> None:
    """Raise AssertionError unless the outputs and gradients of a small `FusedMlp` match those of `Mlp` on the CPU."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        reference = Mlp(5, [70], 3, members=2)
        inputs = torch.randn(19, 5)
    fused = copy.deepcopy(reference).to(torch_device)
    fused.__class__ = FusedMlp
    results = []
    for mlp in (fused, reference):
        *activations, outputs = mlp.compute_activations(inputs.to(mlp.device))
        input_gradient = mlp.backward(outputs, activations, to_weights=True, to_inputs=True)
        results.append([outputs, input_gradient, mlp.values.grad])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-4, check_device=False)
