"""A layer's experts in float32 on a CPU, as grouped matrix products over the rows that are sorted by expert.

A row is one pair of a token and one of its experts. For the backward pass only the first projection is saved, and
weight gradients are added to `.grad` in place, so no temporary has the size of the weights.
"""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from rollforge.models.backends.cpu import matmul
from rollforge.models.backends.cpu.activation_cache import MlpActivations
from rollforge.models.layer_hooks import is_expert_module


def supports_experts(module: nn.Module) -> bool:
    """Return whether `forward_experts` can replace the forward method of `module`."""
    is_unmodified = is_expert_module(module) and "forward" not in vars(module)
    return is_unmodified and not getattr(module, "has_post_expert_norm", False)


def forward_experts(
    module: Any,
    hidden_states: Tensor,
    top_k_index: Tensor,
    top_k_weights: Tensor,
    cached: MlpActivations | None = None,
    recorded: list[MlpActivations] | None = None,
) -> Tensor:
    """Return the weighted sum of each token's experts, [tokens, hidden_size]. The routing tensors are [tokens, k].

    A pass without gradients appends its activations to `recorded`. If they are given back as `cached`, and the tokens
    have the same experts, no product is computed.
    """
    names = ["gate_up_proj" if module.has_gate else "up_proj", "down_proj"]
    if module.has_bias:
        names += [f"{name}_bias" for name in names]
    parameters = [getattr(module, name) for name in names]  # an adapter may have replaced them for this call
    rows = _SortedRows.from_routing(top_k_index, len(parameters[0]))
    row_weights = top_k_weights.flatten()[rows.order, None]
    results = cached and _unpack_activations(cached, rows, top_k_index, hidden_states.shape[1])
    if not results:
        with torch.no_grad():
            results = _compute_experts(module, rows, hidden_states, row_weights, *parameters)
    if torch.is_grad_enabled():
        return _Experts.apply(module, rows, results, hidden_states, row_weights, *parameters)  # type: ignore[no-any-return]
    if recorded is not None:
        recorded.append(_pack_activations(*results, rows))
    return results[0]


@dataclass(frozen=True, slots=True)
class _SortedRows:
    """The rows of one call, sorted by expert."""

    order: Tensor  # [rows]: each row's index in the flattened routing
    tokens: Tensor  # [rows]
    experts: Tensor  # [rows]
    bounds: Tensor  # [experts + 1]: expert e has the rows [bounds[e], bounds[e + 1])

    @classmethod
    def from_routing(cls, top_k_index: Tensor, expert_count: int) -> "_SortedRows":
        experts, order = top_k_index.flatten().sort(stable=True)
        bounds = torch.searchsorted(experts, torch.arange(expert_count + 1))
        return cls(order, order // top_k_index.shape[1], experts, bounds)

    def list_groups(self) -> list[tuple[int, slice]]:
        """Return each expert that has rows, with those rows."""
        spans = enumerate(pairwise(self.bounds.tolist()))
        return [(expert, slice(start, end)) for expert, (start, end) in spans if start < end]


def _pack_activations(outputs: Tensor, projected: Tensor, rows: _SortedRows) -> MlpActivations:
    """Return one row per token: its output, its expert ids in ascending order, and their first projections."""
    by_token = rows.tokens.argsort(stable=True)
    columns = [outputs, rows.experts[by_token].float(), projected.index_select(0, by_token)]
    return MlpActivations(torch.cat([tensor.view(len(outputs), -1) for tensor in columns], 1))


def _unpack_activations(
    cached: MlpActivations, rows: _SortedRows, top_k_index: Tensor, hidden_size: int
) -> tuple[Tensor, Tensor] | None:
    """Return the result of `_compute_experts` from `cached`, or None if a token now has other experts."""
    slot_count = top_k_index.shape[1]
    outputs, expert_ids, projections = cached.output.tensor_split([hidden_size, hidden_size + slot_count], 1)
    if not torch.equal(expert_ids.long(), top_k_index.sort(1).values):
        return None
    slots = rows.tokens.argsort(stable=True).argsort() % slot_count
    return outputs.contiguous(), projections.unflatten(1, (slot_count, -1))[rows.tokens, slots]


def _orient_weight(module: Any, weight: Tensor) -> Tensor:
    """Return a view of `weight`, or of its gradient, as [experts, out_features, in_features]."""
    return weight.mT if module.is_transposed else weight


def _activate(module: Any, projected: Tensor) -> Tensor:
    return module._apply_gate(projected) if module.has_gate else module.act_fn(projected)  # type: ignore[no-any-return]


def _multiply_groups(inputs: Tensor, weight: Tensor, rows: _SortedRows) -> Tensor:
    """Return `inputs[row] @ weight[expert].T` for each row. `weight` is [experts, out_features, in_features]."""
    outputs = inputs.new_empty(len(inputs), weight.shape[1])
    if kernels := matmul.get_numba_kernels(weight, len(inputs) // len(weight)):
        kernels.multiply_groups(inputs.contiguous(), weight, rows.bounds, outputs)
        return outputs
    for expert, span in rows.list_groups():
        torch.mm(inputs[span], weight[expert].T, out=outputs[span])
    return outputs


def _compute_experts(
    module: Any,
    rows: _SortedRows,
    hidden_states: Tensor,
    row_weights: Tensor,
    up: Tensor,
    down: Tensor,
    up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the layer's output, [tokens, hidden_size], and each row's first projection."""
    projected = _multiply_groups(hidden_states.index_select(0, rows.tokens), _orient_weight(module, up), rows)
    if up_bias is not None:
        projected += up_bias[rows.experts]
    outputs = _multiply_groups(_activate(module, projected) * row_weights, _orient_weight(module, down), rows)
    if down_bias is not None:
        outputs.addcmul_(down_bias[rows.experts], row_weights)
    return hidden_states.new_zeros(hidden_states.shape).index_add_(0, rows.tokens, outputs), projected


class _Experts(Function):
    """Attaches the backward pass to `results`, which `_compute_experts` has returned for the other arguments."""

    @staticmethod
    def forward(
        ctx: Any,
        module: Any,
        rows: _SortedRows,
        results: tuple[Tensor, Tensor],
        hidden_states: Tensor,
        row_weights: Tensor,
        *parameters: Tensor,
    ) -> Tensor:
        outputs, projected = results
        ctx.module = module
        ctx.rows = rows
        ctx.parameters = parameters  # the parameters themselves: a saved tensor may come back without `.grad`
        ctx.save_for_backward(hidden_states, row_weights, projected)
        return outputs.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        module = ctx.module
        rows: _SortedRows = ctx.rows
        hidden_states, row_weights, projected = ctx.saved_tensors
        up, down, *biases = ctx.parameters
        with torch.enable_grad():
            projected = projected.detach().requires_grad_()
            activated = _activate(module, projected)
        output_gradient = gradient.index_select(0, rows.tokens)
        down_gradient = _accumulate_gradient(module, rows, down, output_gradient, activated * row_weights)
        unweighted_gradient = _multiply_groups(output_gradient, _orient_weight(module, down).mT, rows)
        weight_gradient = (unweighted_gradient * activated).sum(1, keepdim=True)
        (projected_gradient,) = torch.autograd.grad(activated, projected, unweighted_gradient.mul_(row_weights))
        bias_gradients = []
        if biases:
            weight_gradient += (output_gradient * biases[1][rows.experts]).sum(1, keepdim=True)
            bias_gradients = [
                torch.zeros_like(bias).index_add_(0, rows.experts, row_gradient)
                for bias, row_gradient in zip(biases, (projected_gradient, output_gradient * row_weights), strict=True)
            ]
        del output_gradient, unweighted_gradient, activated
        inputs = hidden_states.index_select(0, rows.tokens)
        up_gradient = _accumulate_gradient(module, rows, up, projected_gradient, inputs)
        row_gradient = _multiply_groups(projected_gradient, _orient_weight(module, up).mT, rows)
        input_gradient = hidden_states.new_zeros(hidden_states.shape).index_add_(0, rows.tokens, row_gradient)
        return None, None, None, input_gradient, weight_gradient, up_gradient, down_gradient, *bias_gradients


def _accumulate_gradient(
    module: Any, rows: _SortedRows, weight: Tensor, output_gradient: Tensor, inputs: Tensor
) -> Tensor | None:
    """Add each expert's gradient to `weight.grad`, or return all of them if `weight` has no `.grad`."""
    if not weight.requires_grad:
        return None
    buffer = weight.grad if weight.is_leaf else None
    gradient = torch.zeros_like(weight) if buffer is None else buffer
    left, right = (inputs, output_gradient) if module.is_transposed else (output_gradient, inputs)
    for expert, span in rows.list_groups():
        gradient[expert].addmm_(left[span].T, right[span])
    return gradient if buffer is None else None
