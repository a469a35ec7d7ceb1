"""Convolutions and scans over packed batches. A branch starts from a differentiable copy of its parent's state."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import embedding, silu

from rollforge.distributed.transfers import upload_array
from rollforge.models.recurrent.chunked_scan import PADDING_TOKEN, SegmentScan, SegmentScanPlanner
from rollforge.models.recurrent.metadata import ScanInputs
from rollforge.models.recurrent.token_tree import ZERO_STATE, TokenTree
from rollforge.models.tree_attention import TreeAttention


@dataclass(frozen=True, slots=True)
class _ScanPlan:
    """The levels of a scan, whose rows are concatenated. Tensors are on the model's device."""

    scans: list[SegmentScan]
    parents: list[Tensor]  # per level
    row_tokens: Tensor  # [rows]
    is_token: Tensor  # [rows, 1]: False for a padding row
    token_rows: Tensor  # [tokens]
    output_segments: Tensor  # [outputs]: indices into the segments of all levels


class TreeRecurrence:
    """The `RecurrentMetadata` of a `TokenTree`."""

    def __init__(
        self,
        tree: TokenTree,
        plan_segment_scan: SegmentScanPlanner,
        device: torch.device,
        read_states: Callable[[nn.Module], Tensor],
        write_states: Callable[[nn.Module, Tensor], object],
    ) -> None:
        """Create the metadata. States are stacked along their first dimension.

        `read_states` returns a layer's initial states that follow `ZERO_STATE`, and is called only if there are any.
        `write_states` then receives those of `tree.output_tokens`, if there are any.
        """
        self._tree = tree
        self._plan_segment_scan = plan_segment_scan
        self._device = device
        self._read_states = read_states
        self._write_states = write_states
        self._convolution_rows: dict[int, list[Tensor]] = {}

    def compute_convolution(self, layer: nn.Conv1d, inputs: Tensor, apply_silu: bool) -> Tensor:
        """Return the convolution of each token and its ancestors. `inputs` and the result are [tokens, channels]."""
        window_length = layer.kernel_size[0] - 1
        source_rows, output_rows, window_rows = self._get_convolution_rows(window_length)
        windows = self._get_initial_states(layer)
        if windows is None:
            windows = inputs.new_zeros(1, window_length, inputs.shape[1])
        rows = _gather_rows(torch.cat([windows.flatten(0, 1).to(inputs.dtype), inputs]), source_rows)
        if len(window_rows):
            self._write_states(layer, _gather_rows(rows, window_rows).float())
        outputs = _gather_rows(_SlidingConvolution.apply(rows, layer.weight.squeeze(1).T.float()), output_rows)
        if layer.bias is not None:
            outputs = outputs + layer.bias
        return (silu(outputs) if apply_silu else outputs).to(inputs.dtype)

    def compute_scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        """Return the scan of each token and its ancestors, [tokens, value_heads, value_dim]."""
        plan = self._scan_plan
        query, key, value, log_decay, strength = (_gather_rows(tensor, plan.row_tokens) for tensor in inputs.tensors)
        row_counts = [len(scan.token_indices) for scan in plan.scans]
        tensors = (query, key, value, log_decay * plan.is_token, strength * plan.is_token)
        levels = zip(plan.scans, plan.parents, *(tensor.split(row_counts) for tensor in tensors), strict=True)
        has_outputs = bool(len(plan.output_segments))
        states = self._get_initial_states(layer)
        outputs = []
        final_states = []
        for scan, parents, query, key, value, log_decay, strength in levels:
            output, states = scan.scan_segments(
                ScanInputs(query, key, value, log_decay, strength, inputs.uses_delta_rule),
                None if states is None else _gather_rows(states, parents),
                returns_states=has_outputs or scan is not plan.scans[-1],
            )
            outputs.append(output)
            if has_outputs and states is not None:
                final_states.append(states)
        if has_outputs:
            self._write_states(layer, _gather_rows(torch.cat(final_states), plan.output_segments))
        return _gather_rows(torch.cat(outputs), plan.token_rows).to(inputs.value.dtype)

    def _get_initial_states(self, layer: nn.Module) -> Tensor | None:
        """Return all initial states of `layer`, or None if there is only `ZERO_STATE`."""
        if self._tree.initial_state_count == ZERO_STATE + 1:
            return None
        states = self._read_states(layer)
        return torch.cat([states.new_zeros(1, *states.shape[1:]), states])

    def _get_convolution_rows(self, window_length: int) -> list[Tensor]:
        """Return the layout's source rows, each token's row of the convolved layout, and the output windows' rows."""
        if window_length not in self._convolution_rows:
            plan = self._tree.plan_convolution(window_length)
            window_rows = plan.token_rows[self._tree.output_tokens, None] + np.arange(1 - window_length, 1)
            arrays = (plan.source_rows, plan.token_rows - window_length, window_rows)
            self._convolution_rows[window_length] = [upload_array(array, self._device) for array in arrays]
        return self._convolution_rows[window_length]

    @cached_property
    def _scan_plan(self) -> _ScanPlan:
        levels = self._tree.plan_scan_levels()
        scans = [self._plan_segment_scan(level.segments, self._device) for level in levels]
        row_tokens = np.concatenate([scan.token_indices for scan in scans])
        is_token = row_tokens != PADDING_TOKEN
        token_rows = np.empty(self._tree.token_count, dtype=np.int64)
        token_rows[row_tokens[is_token]] = np.flatnonzero(is_token)
        last_tokens = [segment[-1] for level in levels for segment in level.segments]
        segments_by_last_token = np.empty(self._tree.token_count, dtype=np.int64)
        segments_by_last_token[last_tokens] = np.arange(len(last_tokens))
        return _ScanPlan(
            scans=scans,
            parents=[upload_array(np.array(level.parents), self._device) for level in levels],
            row_tokens=upload_array(row_tokens * is_token, self._device),
            is_token=upload_array(is_token[:, None], self._device),
            token_rows=upload_array(token_rows, self._device),
            output_segments=upload_array(segments_by_last_token[self._tree.output_tokens], self._device),
        )


def make_packed_recurrence(
    attention: TreeAttention, plan_segment_scan: SegmentScanPlanner, device: torch.device
) -> TreeRecurrence:
    """Return the metadata of a training or scoring pass over `attention.packed_batch`.

    The prefix's states are in `attention.past_key_values`. With `attention.retain_kv`, the states after the batch's
    last token are added to `attention.retained_kv`.
    """
    packed_batch = attention.packed_batch
    past_states = attention.past_key_values
    retained_states = attention.retained_kv
    initial_state = ZERO_STATE + 1 if packed_batch.start else ZERO_STATE
    tree = TokenTree([packed_batch], [initial_state], [len(packed_batch) - 1] if attention.retain_kv else [])

    def retain_states(layer: nn.Module, states: Tensor) -> None:
        # Not an assignment: a recomputation calls again, and the first call's tensors carry the graph.
        retained_states.setdefault(layer, (states,))

    return TreeRecurrence(tree, plan_segment_scan, device, lambda layer: past_states[layer][0], retain_states)


def _gather_rows(tensor: Tensor, indices: Tensor) -> Tensor:
    """Return `tensor[indices]`. Unlike indexing, this sums the gradients of a repeated row in a fixed order."""
    return embedding(indices, tensor.flatten(1)).view(*indices.shape, *tensor.shape[1:])


class _SlidingConvolution(Function):
    """Convolves `rows`, [rows, channels], with the float32 `weight`, [kernel_size, channels], without padding."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, weight: Tensor) -> Tensor:
        weight = weight.contiguous()
        ctx.save_for_backward(rows, weight)
        output_count = len(rows) - len(weight) + 1
        outputs = rows[:output_count] * weight[0]
        for offset in range(1, len(weight)):
            outputs.addcmul_(rows[offset : offset + output_count], weight[offset])
        return outputs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, Tensor | None]:
        rows, weight = ctx.saved_tensors
        spans = [slice(offset, offset + len(gradient)) for offset in range(len(weight))]
        row_gradient = gradient.new_zeros(rows.shape)
        for span, tap in zip(spans, weight, strict=True):
            row_gradient[span].addcmul_(gradient, tap)
        if not ctx.needs_input_grad[1]:
            return row_gradient, None
        return row_gradient, torch.stack([(gradient * rows[span]).sum(0) for span in spans])
