"""The weights that the GPU kernels read: in the compute dtype, concatenated, and at addresses that never change.

A parameter that already has the compute dtype becomes a view of its concatenation. Any other is copied, and the copy is
refreshed in place after an update, so that CUDA graphs stay valid. Gradients bypass autograd, and are accumulated
directly into the float32 `.grad` of the parameters.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import linear

from rollforge.models.language_model import LanguageModel
from rollforge.models.lora import accumulate_lora_gradients, get_lora_factors
from rollforge.models.matmul import accumulate_product, get_gradient_buffer

# LoRA runs unmerged if the base weights and their merged copy would need more of the device's memory.
_MAX_MERGED_MEMORY_FRACTION = 0.6


class ComputeWeights:
    """Creates the compute weights of one network, and keeps them equal to its parameters."""

    def __init__(self, model: LanguageModel) -> None:
        """With FSDP2, the weights of `model` must be gathered."""
        self.dtype = model.device.dtype
        self.adapter = model.adapter
        self.is_sharded = model.sharding is not None
        weight_bytes = sum(parameter.nbytes for parameter in model.network.parameters())
        self.merges_adapter = (
            self.is_sharded or 2 * weight_bytes <= _MAX_MERGED_MEMORY_FRACTION * model.device.get_total_bytes()
        )
        # An input of autograd functions, which makes their outputs require gradients.
        self.gradient_anchor = torch.zeros((), device=model.device.torch_device, requires_grad=True)
        self._linear_weights: dict[tuple[Tensor, ...], LinearWeight] = {}
        # (destination, source) pairs by their dtypes, because a foreach kernel needs uniform lists.
        self._copies: defaultdict[tuple[torch.dtype, torch.dtype], list[tuple[Tensor, Tensor]]] = defaultdict(list)
        self.is_stale = True

    def make_linear_weight(self, *layers: Any) -> "LinearWeight":
        """Return the concatenated weight of linear `layers` that have the same input. Tied layers share the result."""
        key = tuple(layer.weight for layer in layers)
        if key not in self._linear_weights:
            self._linear_weights[key] = LinearWeight(layers, self)
        return self._linear_weights[key]

    def concatenate_parameters(self, parameters: Sequence[Tensor], dtype: torch.dtype) -> Tensor:
        """Return a tensor of `dtype` that equals the concatenation of `parameters` after every `refresh_copies`."""
        # FSDP2 frees and reallocates the storage of gathered parameters.
        can_alias = not self.is_sharded and all(parameter.dtype == dtype for parameter in parameters)
        if can_alias and len(parameters) == 1:
            return parameters[0].detach()
        row_counts = [len(parameter) for parameter in parameters]
        concatenated = parameters[0].new_empty(sum(row_counts), *parameters[0].shape[1:], dtype=dtype)
        for parameter, rows in zip(parameters, concatenated.split_with_sizes(row_counts), strict=True):
            if can_alias:
                parameter.data = rows.copy_(parameter.detach())
            else:
                self.register_copy(rows, parameter)
        return concatenated

    def register_copy(self, destination: Tensor, parameter: Tensor) -> None:
        """Copy `parameter` to `destination` in every `refresh_copies`."""
        self._copies[destination.dtype, parameter.dtype].append((destination, parameter))
        self.is_stale = True

    def list_copies(self) -> list[Tensor]:
        """Return the destinations of `register_copy`."""
        return [destination for pairs in self._copies.values() for destination, _ in pairs]

    def refresh_copies(self) -> None:
        """Update all copies and merged LoRA weights in place, if `is_stale` is set."""
        if not self.is_stale:
            return
        with torch.no_grad():
            for pairs in self._copies.values():
                torch._foreach_copy_([destination for destination, _ in pairs], [source for _, source in pairs])
            for linear_weight in self._linear_weights.values():
                linear_weight.merge_adapter()
        self.is_stale = False


@dataclass(frozen=True, slots=True)
class _LoraFactors:
    """One LoRA layer of a `LinearWeight`: its rows in the concatenation, and its factors in the compute dtype."""

    layer: Any
    rows: slice
    base_weight: Tensor
    lora_a: Tensor
    lora_b: Tensor
    scale: float


class LinearWeight:
    """One or more linear layers with the same input, computed by one matrix multiplication.

    Attributes:
        weight: [out_features, in_features], which includes the LoRA update unless that runs unmerged.
        bias: [out_features], or None.
        requires_grad: Whether `accumulate_gradients` has any effect.
    """

    def __init__(self, layers: Sequence[Any], weights: ComputeWeights) -> None:
        self._adapter = weights.adapter
        dtype = weights.dtype
        matrices = [layer.weight for layer in layers]
        biases = [layer.bias for layer in layers if getattr(layer, "bias", None) is not None]
        offsets = accumulate(map(len, matrices), initial=0)
        row_slices = [slice(start, end) for start, end in pairwise(offsets)]
        self._trained_matrices = _select_trainable(matrices, row_slices)
        self._trained_biases = _select_trainable(biases, row_slices) if biases else []
        self.bias = weights.concatenate_parameters(biases, dtype) if biases else None

        lora_layers = self._adapter.layers if self._adapter else {}
        self._factors = []
        for layer, rows in zip(layers, row_slices, strict=True):
            if layer in lora_layers:
                lora_a, lora_b, scale = get_lora_factors(layer)
                lora_a, lora_b = (weights.concatenate_parameters([factor], dtype) for factor in (lora_a, lora_b))
                self._factors.append(_LoraFactors(layer, rows, layer.weight, lora_a, lora_b, scale))
        self.requires_grad = bool(self._trained_matrices or self._trained_biases or self._factors)

        is_merged = bool(self._factors) and weights.merges_adapter
        self._merged_factors = self._factors if is_merged else []
        self._unmerged_factors = [] if is_merged else self._factors
        # With FSDP2 this would be one more copy, so the model's modules run while the adapter is disabled.
        self._base_weight: Tensor | None = None
        if not (is_merged and weights.is_sharded):
            self.weight = self._base_weight = weights.concatenate_parameters(matrices, dtype)
        if is_merged:
            self.weight = matrices[0].new_empty(row_slices[-1].stop, matrices[0].shape[1], dtype=dtype)
            for layer, rows in zip(layers, row_slices, strict=True):
                if layer not in lora_layers:
                    weights.register_copy(self.weight[rows], layer.weight)

    def merge_adapter(self) -> None:
        """Write `W + scale * B @ A` to the rows of `weight` of each merged LoRA layer."""
        for factors in self._merged_factors:
            merged_rows = self.weight[factors.rows]
            torch.addmm(factors.base_weight, factors.lora_b, factors.lora_a, alpha=factors.scale, out=merged_rows)

    def compute_outputs(self, inputs: Tensor) -> Tensor:
        """Return the layers' concatenated outputs, [tokens, out_features], for `inputs` in the compute dtype."""
        if self._adapter and not self._adapter.is_enabled:
            assert self._base_weight is not None
            return linear(inputs, self._base_weight, self.bias)
        outputs = linear(inputs, self.weight, self.bias)
        for factors in self._unmerged_factors:
            outputs[:, factors.rows].addmm_(linear(inputs, factors.lora_a), factors.lora_b.T, alpha=factors.scale)
        return outputs

    def backpropagate(self, output_gradient: Tensor, inputs: Tensor | None) -> Tensor:
        """Accumulate the parameters' gradients, and return the gradient of `inputs`, [tokens, in_features].

        `inputs` may be None unless `requires_grad` is set.
        """
        if inputs is not None:
            self.accumulate_gradients(output_gradient, inputs)
        input_gradient = output_gradient @ self.weight
        for factors in self._unmerged_factors:
            low_rank_gradient = output_gradient[:, factors.rows] @ factors.lora_b
            input_gradient.addmm_(low_rank_gradient, factors.lora_a, alpha=factors.scale)
        return input_gradient

    def accumulate_gradients(self, output_gradient: Tensor, inputs: Tensor) -> None:
        """Add to `.grad` of every trainable parameter. Both arguments are [tokens, features] in the compute dtype."""
        for matrix, rows in self._trained_matrices:
            accumulate_product(get_gradient_buffer(matrix), output_gradient[:, rows].T, inputs)
        if self._trained_biases:
            bias_gradient = output_gradient.sum(0, dtype=torch.float32)
            for bias, rows in self._trained_biases:
                get_gradient_buffer(bias).add_(bias_gradient[rows])
        for factors in self._factors:
            left = output_gradient[:, factors.rows].T
            accumulate_lora_gradients(factors.layer, left, inputs, (factors.lora_a, factors.lora_b))


def _select_trainable(parameters: Sequence[Tensor], row_slices: Sequence[slice]) -> list[tuple[Tensor, slice]]:
    pairs = zip(parameters, row_slices, strict=True)
    return [(parameter, rows) for parameter, rows in pairs if parameter.requires_grad]
