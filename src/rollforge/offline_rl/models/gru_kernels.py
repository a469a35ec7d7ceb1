"""The recurrence of `gru.py` as Numba kernels. Each thread runs all timesteps of its own rows, with no barrier.

The kernels' arrays are contiguous, with one row for each (timestep, sequence), in time-major order.
"""

from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor
from torch.autograd import Function

from rollforge.models.backends.cpu.numba_kernels import sync_thread_count
from rollforge.models.backends.cpu.packed_kernels import compute_exp
from rollforge.models.backends.cpu.packed_tile import MAX_TILE_ROWS, PANEL_WIDTH, multiply_tile

_ZERO, _ONE, _TWO = np.array([0, 1, 2], np.float32)
_MIN_SIGMOID_INPUT = np.float32(-60)  # below it, a gate and its gradient are exactly 0
_JIT_OPTIONS: dict[str, Any] = {"nogil": True, "fastmath": {"contract"}, "error_model": "numpy"}
_HELPER_OPTIONS = _JIT_OPTIONS | {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}  # this compiles faster


class CompiledRecurrence(Function):
    """Computes the same function as `gru._Recurrence`, in float32, for a state size that PANEL_WIDTH divides."""

    @staticmethod
    def forward(ctx: Any, projected_inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        timestep_count, sequence_count, _ = projected_inputs.shape
        states = state.new_empty(timestep_count + 1, *state.shape)
        states[0] = state
        gates = state.new_empty(projected_inputs.shape)
        candidates = torch.empty_like(states[1:])
        rows = _to_row_arrays(projected_inputs, states, gates, candidates)
        _run_forward(*rows, _pack_matrix(weight.T), bias.numpy(force=True), sequence_count, sync_thread_count())
        ctx.save_for_backward(states, gates, candidates, weight)
        return states[1:]

    @staticmethod
    def backward(ctx: Any, output_gradients: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        states, gates, candidates, weight = ctx.saved_tensors
        input_gradients = torch.empty_like(gates)
        gate_gradients = torch.empty_like(gates)
        state_gradients = output_gradients.clone(memory_format=torch.contiguous_format)
        products = torch.empty_like(candidates)
        rows = _to_row_arrays(states, gates, candidates, state_gradients, input_gradients, gate_gradients, products)
        _run_backward(*rows, _pack_matrix(weight), states.shape[1], sync_thread_count())
        gate_rows = gate_gradients.flatten(0, 1)
        return input_gradients, None, gate_rows.T @ states[:-1].flatten(0, 1), gate_rows.sum(0)


def _to_row_arrays(*tensors: Tensor) -> list[Any]:
    """Return each [timesteps, sequences, size] tensor as a contiguous matrix, which is a view if possible."""
    return [np.ascontiguousarray(tensor.numpy(force=True)).reshape(-1, tensor.shape[2]) for tensor in tensors]


def _pack_matrix(matrix: Tensor) -> Any:
    """Return the [inputs, outputs] `matrix` in the layout of `multiply_tile`."""
    return matrix.unflatten(1, (-1, PANEL_WIDTH)).transpose(0, 1).contiguous().numpy(force=True)


@numba.njit(parallel=True, **_JIT_OPTIONS)  # type: ignore[untyped-decorator]
def _run_forward(
    inputs: Any, states: Any, gates: Any, candidates: Any, weight: Any, bias: Any, sequence_count: int, task_count: int
) -> None:
    """Write [r, z, g_n] to `gates`, n to `candidates`, and h' to the next timestep's rows of `states`."""
    for task in numba.prange(task_count):
        first = sequence_count * np.int64(task) // task_count
        stop = sequence_count * (np.int64(task) + 1) // task_count
        for offset in range(0, len(inputs), sequence_count):
            _multiply_rows(states, weight, gates, offset + first, stop - first)
            for row in range(offset + first, offset + stop):
                _apply_gates(inputs[row], bias, gates[row], candidates[row], states[row], states[row + sequence_count])


@numba.njit(parallel=True, **_JIT_OPTIONS)  # type: ignore[untyped-decorator]
def _run_backward(
    states: Any,
    gates: Any,
    candidates: Any,
    state_gradients: Any,
    input_gradients: Any,
    gate_gradients: Any,
    products: Any,
    weight: Any,
    sequence_count: int,
    task_count: int,
) -> None:
    """Write the gradient of x to `input_gradients`, and that of g to `gate_gradients`. `products` is scratch space.

    `state_gradients` starts as the gradient of the outputs, and accumulates that of the later timesteps.
    """
    size = states.shape[1]
    for task in numba.prange(task_count):
        first = sequence_count * np.int64(task) // task_count
        stop = sequence_count * (np.int64(task) + 1) // task_count
        for offset in range(len(gates) - sequence_count, -1, -sequence_count):
            for row in range(offset + first, offset + stop):
                gradients = state_gradients[row], input_gradients[row], gate_gradients[row]
                _backpropagate_gates(states[row], gates[row], candidates[row], *gradients)
            if offset > 0:
                _multiply_rows(gate_gradients, weight, products, offset + first, stop - first)
                for row in range(offset + first, offset + stop):
                    previous_gradient, update = state_gradients[row - sequence_count], gates[row, size:]
                    for unit in range(size):
                        previous_gradient[unit] += products[row, unit] + update[unit] * state_gradients[row, unit]


@numba.njit(**_HELPER_OPTIONS)  # type: ignore[untyped-decorator]
def _multiply_rows(rows: Any, weight: Any, out: Any, first_row: int, row_count: int) -> None:
    """Write `row_count` of `rows` times the packed `weight` into the same rows of `out`."""
    tile_count = (row_count + MAX_TILE_ROWS - 1) // MAX_TILE_ROWS
    for panel in range(len(weight)):
        prefetch = (np.int64(weight.ctypes.data) + (panel + 1) * weight.strides[0], np.int64(0))
        for tile in range(tile_count):
            start, stop = row_count * tile // tile_count, row_count * (tile + 1) // tile_count
            row_span = (first_row + start, stop - start)
            multiply_tile(rows, weight, out, row_span, panel, (0, weight.shape[1]), False, prefetch)


@numba.njit(**_HELPER_OPTIONS)  # type: ignore[untyped-decorator]
def _apply_gates(inputs: Any, bias: Any, gates: Any, candidate: Any, state: Any, next_state: Any) -> None:
    """Compute one row's timestep from W h in `gates`. Each loop writes one array, so that it is vectorized."""
    size = len(state)
    for unit in range(2 * size):
        gates[unit] = _compute_sigmoid(gates[unit] + bias[unit] + inputs[unit])
    update, recurrent_term = gates[size:], gates[2 * size :]
    candidate_bias, candidate_input = bias[2 * size :], inputs[2 * size :]
    for unit in range(size):
        recurrent_term[unit] += candidate_bias[unit]
    for unit in range(size):  # tanh(x) = 2 sigmoid(2 x) - 1
        logit = _TWO * (candidate_input[unit] + gates[unit] * recurrent_term[unit])
        candidate[unit] = _TWO * _compute_sigmoid(logit) - _ONE
    for unit in range(size):
        next_state[unit] = candidate[unit] + update[unit] * (state[unit] - candidate[unit])


@numba.njit(**_HELPER_OPTIONS)  # type: ignore[untyped-decorator]
def _backpropagate_gates(
    state: Any, gates: Any, candidate: Any, state_gradient: Any, input_gradient: Any, gate_gradient: Any
) -> None:
    """Write one row's gradients of x and g, given that of h'."""
    size = len(state)
    reset, update, recurrent_term = gates[:size], gates[size:], gates[2 * size :]
    update_gradient, candidate_gradient = input_gradient[size:], input_gradient[2 * size :]
    recurrent_gradient = gate_gradient[2 * size :]
    for unit in range(size):
        candidate_gradient[unit] = state_gradient[unit] * (_ONE - update[unit]) * (_ONE - candidate[unit] ** 2)
    for unit in range(size):
        difference = state[unit] - candidate[unit]
        update_gradient[unit] = state_gradient[unit] * difference * update[unit] * (_ONE - update[unit])
    for unit in range(size):
        recurrent_gradient[unit] = candidate_gradient[unit] * reset[unit]
    for unit in range(size):
        input_gradient[unit] = recurrent_gradient[unit] * recurrent_term[unit] * (_ONE - reset[unit])
    for unit in range(2 * size):
        gate_gradient[unit] = input_gradient[unit]


@numba.njit(inline="always")  # type: ignore[untyped-decorator]
def _compute_sigmoid(logit: Any) -> Any:
    """Return the sigmoid of the float32 `logit`, or NaN if it is NaN."""
    saturated = _ZERO if logit <= _MIN_SIGMOID_INPUT else logit
    return _ONE / (_ONE + compute_exp(-logit)) if logit > _MIN_SIGMOID_INPUT else saturated


for _kernel in (_run_forward, _run_backward):
    with suppress(RuntimeError):  # there may be no writable cache directory
        _kernel.enable_caching()
