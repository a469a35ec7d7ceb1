"""The recurrent layers' part of a decode step, in Numba kernels that update the states in place.

Import this only if `matmul.get_numba_kernels` finds Numba usable.
"""

from contextlib import suppress
from functools import cache
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.metadata import L2_NORM_EPSILON, ScanInputs

# Reassociation lets the compiler vectorize sums. NaN and infinity semantics are preserved.
_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"reassoc", "contract"}, "error_model": "numpy"}


class NumbaDecodeRecurrence:
    """The `RecurrentMetadata` of a decode step in float32 on a CPU. Shapes are as in `DecodeRecurrence`."""

    def __init__(self, batch: StateBatch) -> None:
        compile_recurrence_kernels()
        self._cache = batch.cache
        self._slots = (batch.source_slots.numpy(), batch.target_slots.numpy())

    def compute_convolution(self, layer: nn.Conv1d, inputs: Tensor, apply_silu: bool) -> Tensor:
        outputs = torch.empty(inputs.shape)
        taps = layer.weight.detach().squeeze(1).T.clone(memory_format=torch.contiguous_format)
        windows = self._cache.get_layer(layer)
        _convolve_rows(inputs.contiguous().numpy(), taps.numpy(), windows.numpy(), *self._slots, outputs.numpy())
        if layer.bias is not None:
            outputs += layer.bias
        return silu(outputs, inplace=True) if apply_silu else outputs

    def compute_scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        outputs = torch.empty(inputs.value.shape)
        arrays = (tensor.contiguous().numpy() for tensor in inputs.tensors)
        states = self._cache.get_layer(layer)
        _scan_rows(*arrays, inputs.uses_delta_rule, states.numpy(), *self._slots, outputs.numpy())
        return outputs


@cache
def compile_recurrence_kernels() -> None:
    """Compile the kernels, or load them from Numba's cache."""
    with suppress(RuntimeError):  # there may be no writable cache directory
        _convolve_rows.enable_caching()
        _scan_rows.enable_caching()
    matrix = numba.float32[:, ::1]
    vectors = numba.float32[:, :, ::1]
    slots = (numba.int64[::1],) * 2
    _convolve_rows.compile((matrix, matrix, vectors, *slots, matrix))
    _scan_rows.compile((*(vectors,) * 3, matrix, matrix, numba.boolean, numba.float32[:, :, :, ::1], *slots, vectors))


@numba.njit(parallel=True, **_JIT_OPTIONS)
def _convolve_rows(inputs: Any, taps: Any, windows: Any, source_slots: Any, target_slots: Any, outputs: Any) -> None:
    """Convolve each row's window and input with `taps`, [kernel_size, channels], and shift the input into it."""
    window_length = len(taps) - 1
    for row in numba.prange(len(inputs)):
        output = outputs[row]
        for channel in range(len(output)):
            output[channel] = 0
        for offset in range(window_length + 1):
            tap = taps[offset]
            values = windows[source_slots[row], offset] if offset < window_length else inputs[row]
            for channel in range(len(output)):
                output[channel] += tap[channel] * values[channel]
            if offset:
                shifted = windows[target_slots[row], offset - 1]
                for channel in range(len(output)):
                    shifted[channel] = values[channel]


@numba.njit(parallel=True, **_JIT_OPTIONS)
def _scan_rows(
    queries: Any,
    keys: Any,
    values: Any,
    log_decays: Any,
    write_strengths: Any,
    uses_delta_rule: bool,
    states: Any,
    source_slots: Any,
    target_slots: Any,
    outputs: Any,
) -> None:
    """Advance each head's state. The first pass over it reads memory, and the second finds it in the CPU's cache."""
    row_count, value_heads, value_dim = values.shape
    _, key_heads, key_dim = keys.shape
    for job in numba.prange(row_count * value_heads):
        row, head = divmod(np.int64(job), value_heads)
        query = queries[row, head * key_heads // value_heads]
        key = keys[row, head * key_heads // value_heads]
        value = values[row, head]
        output = outputs[row, head]
        source = states[source_slots[row], head]
        target = states[target_slots[row], head]
        query_scale = np.float32(1)
        key_scale = np.float32(1)
        if uses_delta_rule:
            query_scale = np.float32(((_compute_dot(query, query) + L2_NORM_EPSILON) * key_dim) ** -0.5)
            key_scale = np.float32((_compute_dot(key, key) + L2_NORM_EPSILON) ** -0.5)
        decay = np.exp(log_decays[row, head])
        update = np.empty(value_dim, np.float32)
        for column in range(value_dim):
            update[column] = value[column]
            output[column] = 0
        prediction_scale = decay * key_scale if uses_delta_rule else np.float32(0)
        for index in range(key_dim):
            state_row = source[index]
            read_weight = query[index] * query_scale * decay
            prediction_weight = key[index] * prediction_scale
            for column in range(value_dim):
                state = state_row[column]
                output[column] += read_weight * state
                update[column] -= prediction_weight * state
        write_scale = write_strengths[row, head] * key_scale
        overlap = _compute_dot(query, key) * query_scale * write_scale
        for column in range(value_dim):
            output[column] += overlap * update[column]
        # Separate loops, because the compiler's vectorized loop requires that two arrays do not overlap.
        is_in_place = source_slots[row] == target_slots[row]
        for index in range(key_dim):
            state_row = target[index]
            write_weight = key[index] * write_scale
            if not is_in_place:
                for column in range(value_dim):
                    state_row[column] = source[index, column]
            for column in range(value_dim):
                state_row[column] = decay * state_row[column] + write_weight * update[column]


@numba.njit(inline="always", **_JIT_OPTIONS)
def _compute_dot(left: Any, right: Any) -> Any:
    total = np.float32(0)
    for index in range(len(left)):
        total += left[index] * right[index]
    return total
