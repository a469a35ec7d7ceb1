"""Runs a one-layer `nn.GRU` over sequences. On a CPU it is one autograd node with a manual backward pass.

PyTorch's CPU implementation records about ten operators for each timestep, and accumulates the recurrent weight's
gradient at each of them. Here a timestep takes five operators forward and three backward. A large state runs on
the kernels of `gru_kernels.py` instead, where Numba is available.
"""

from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn import functional

_MIN_COMPILED_STATE_SIZE = 64  # a smaller GRU does not repay the time to import Numba


def run_gru(gru: nn.GRU, inputs: Tensor, state: Tensor | None) -> Tensor:
    """Return the [timesteps, rows, size] states after each of `inputs`. `state`, [rows, size], gets no gradient."""
    if state is None:
        state = inputs.new_zeros(inputs.shape[1], gru.hidden_size)
    if inputs.is_cpu:
        input_weight, weight, input_bias, bias = gru.all_weights[0]
        projected_inputs = functional.linear(inputs, input_weight, input_bias)
        states = _select_recurrence(state).apply(projected_inputs, state, weight, bias)
    else:
        states, _ = gru(inputs, state.detach()[None].contiguous())
    return cast(Tensor, states)


def _select_recurrence(state: Tensor) -> type[Function]:
    """Return the fastest implementation for the size and dtype of `state`."""
    size = state.shape[1]
    if size < _MIN_COMPILED_STATE_SIZE or state.dtype != torch.float32:
        return _Recurrence
    from rollforge.models.backends.cpu.matmul import load_numba_kernels

    if load_numba_kernels() is None:
        return _Recurrence
    from rollforge.models.backends.cpu.packed_tile import PANEL_WIDTH
    from rollforge.offline_rl.models.gru_kernels import CompiledRecurrence

    return _Recurrence if size % PANEL_WIDTH else CompiledRecurrence


class _Recurrence(Function):
    """Computes h' = (1 - z) n + z h, where [r, z] = sigmoid(x_rz + g_rz), n = tanh(x_n + r g_n), and g = W h + b."""

    @staticmethod
    def forward(ctx: Any, projected_inputs: Tensor, state: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        size = state.shape[1]
        gates = projected_inputs + bias  # becomes [r, z, g_n] in place
        gates[..., 2 * size :] = bias[2 * size :]
        candidates = projected_inputs[..., 2 * size :].clone(memory_format=torch.contiguous_format)
        states = torch.empty_like(candidates)
        transposed_weight = weight.T.contiguous()
        ctx.initial_state = state
        timesteps = zip(gates, gates[..., : 2 * size], *gates.chunk(3, 2), candidates, states, strict=True)
        for all_gates, sigmoid_gates, reset, update, recurrent_term, candidate, next_state in timesteps:
            all_gates.addmm_(state, transposed_weight)
            sigmoid_gates.sigmoid_()
            candidate.addcmul_(reset, recurrent_term).tanh_()
            state = torch.lerp(candidate, state, update, out=next_state)
        ctx.save_for_backward(gates, candidates, states, weight)
        return states

    @staticmethod
    def backward(ctx: Any, output_gradients: Tensor) -> tuple[Tensor, None, Tensor, Tensor]:
        gates, candidates, states, weight = ctx.saved_tensors
        reset, update, recurrent_terms = gates.chunk(3, 2)
        previous_states = torch.cat([ctx.initial_state[None], states[:-1]])
        # The elementwise derivatives of h' with respect to x_n, and to the three parts of g.
        candidate_derivatives = torch.ops.aten.tanh_backward(1 - update, candidates)
        derivatives = [
            torch.ops.aten.sigmoid_backward(candidate_derivatives * recurrent_terms, reset),
            torch.ops.aten.sigmoid_backward(previous_states - candidates, update),
            candidate_derivatives * reset,
        ]
        gate_gradients = torch.stack(derivatives, 2)
        flat_gradients = gate_gradients.flatten(2)
        state_gradients = output_gradients.clone(memory_format=torch.contiguous_format)
        by_timestep = state_gradients.unbind()
        timesteps = zip(gate_gradients, flat_gradients, state_gradients.unsqueeze(2), update, strict=True)
        for timestep, (gradient, flat_gradient, state_gradient, update_gate) in reversed(list(enumerate(timesteps))):
            gradient.mul_(state_gradient)
            if timestep:
                by_timestep[timestep - 1].addcmul_(by_timestep[timestep], update_gate).addmm_(flat_gradient, weight)
        rows = flat_gradients.flatten(0, 1)
        weight_gradient = rows.T @ previous_states.flatten(0, 1)
        bias_gradient = rows.sum(0)
        torch.mul(state_gradients, candidate_derivatives, out=gate_gradients[:, :, 2])  # now the gradient of x
        return flat_gradients, None, weight_gradient, bias_gradient
