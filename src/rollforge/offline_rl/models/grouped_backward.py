"""A faster backward pass on a CPU for a critic that scores many candidate actions in each state.

With a scalar output, the gradient at the last hidden layer is the output's gradient times the output weights times the
ReLU mask. The candidates of one state have nearly the same mask. So the two large matrix products run once per state,
with the majority's mask, and each candidate corrects only the units in which it differs. The result is exact.
"""

from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from rollforge.models.backends.cpu.numba_kernels import JIT_OPTIONS, sync_thread_count
from rollforge.offline_rl.models.grouped_forward import add_scaled_rows, find_nonzero_units

_SPLIT_COUNT = 4  # of the states. It is constant, so that rounding does not depend on the thread count


def backpropagate_last_layers(
    gradient: Tensor, inputs: Tensor, hidden: Tensor, weights: list[Tensor], gradients: list[Tensor]
) -> None:
    """Backpropagate through the last hidden layer and a scalar output layer, and accumulate into `gradients`.

    `gradient` has shape [members, candidates, states]. `inputs` and `hidden`, the ReLU outputs that the two layers
    receive, have an additional axis of features. `inputs` is overwritten with the gradient before its ReLU. `weights`
    holds the two layers' weights, and `gradients` the weight gradient and the bias gradient of each.
    """
    sync_thread_count()
    weight, output_weight = weights
    weight_gradient, bias_gradient, output_weight_gradient, output_bias_gradient = gradients
    member_count, _, state_count, hidden_size = hidden.shape
    majority_masks = hidden.new_empty(member_count, state_count, hidden_size)
    unit_sums = hidden.new_zeros(member_count, _SPLIT_COUNT, 2, hidden_size)
    _reduce_hidden_layer(*(tensor.numpy() for tensor in (gradient, hidden, majority_masks, unit_sums)))

    unit_weights = (weight.mT * output_weight).contiguous()  # [members, hidden_size, input_size]
    state_vectors = torch.bmm(majority_masks, unit_weights)
    corrections = hidden.new_zeros(member_count, _SPLIT_COUNT, *unit_weights.shape[1:])
    arguments = (gradient, inputs, hidden, majority_masks, unit_weights, state_vectors, corrections)
    _correct_differing_units(*(tensor.numpy() for tensor in arguments))

    unit_gradients = torch.baddbmm(corrections.sum(1), majority_masks.mT, state_vectors)
    activation_sums, mask_sums = unit_sums.sum(1).unbind(1)
    weight_gradient.add_(unit_gradients.mul_(output_weight).mT)
    bias_gradient.addcmul_(mask_sums[:, None], output_weight.mT)
    output_weight_gradient.add_(activation_sums[..., None])
    output_bias_gradient.add_(gradient.sum((1, 2)).view(-1, 1, 1))


@numba.njit(parallel=True, **JIT_OPTIONS)  # type: ignore[untyped-decorator]
def _reduce_hidden_layer(gradient: Any, hidden: Any, majority_masks: Any, unit_sums: Any) -> None:
    """Write each state's majority mask, and sum each unit's activations and mask, weighted by `gradient`."""
    member_count, candidate_count, state_count, hidden_size = hidden.shape
    for task in numba.prange(member_count * _SPLIT_COUNT):
        member, split = divmod(np.int64(task), _SPLIT_COUNT)
        activation_sums = unit_sums[member, split, 0]
        mask_sums = unit_sums[member, split, 1]
        for state in range(state_count * split // _SPLIT_COUNT, state_count * (split + 1) // _SPLIT_COUNT):
            counts = majority_masks[member, state]
            for unit in range(hidden_size):
                counts[unit] = 0
            for candidate in range(candidate_count):
                scale = gradient[member, candidate, state]
                activations = hidden[member, candidate, state]
                for unit in range(hidden_size):
                    is_active = np.float32(activations[unit] > 0)
                    counts[unit] += is_active
                    mask_sums[unit] += scale * is_active
                    activation_sums[unit] += scale * activations[unit]
            for unit in range(hidden_size):
                counts[unit] = 2 * counts[unit] > candidate_count


@numba.njit(parallel=True, **JIT_OPTIONS)  # type: ignore[untyped-decorator]
def _correct_differing_units(
    gradient: Any,
    inputs: Any,
    hidden: Any,
    majority_masks: Any,
    unit_weights: Any,
    state_vectors: Any,
    corrections: Any,
) -> None:
    """Overwrite `inputs` with their gradient, and accumulate the differing units' terms into `corrections`.

    `state_vectors` holds each state's input gradient under the majority mask, per unit of `gradient`. It is overwritten
    with the sum of the state's inputs, weighted by `gradient`.
    """
    member_count, candidate_count, state_count, hidden_size = hidden.shape
    input_size = inputs.shape[3]
    for task in numba.prange(member_count * _SPLIT_COUNT):
        member, split = divmod(np.int64(task), _SPLIT_COUNT)
        differing_units = np.empty(hidden_size, np.uint32)
        differences = np.empty(hidden_size, np.float32)
        input_gradient = np.empty(input_size, np.float32)
        input_sum = np.empty(input_size, np.float32)
        for state in range(state_count * split // _SPLIT_COUNT, state_count * (split + 1) // _SPLIT_COUNT):
            majority_mask = majority_masks[member, state]
            state_vector = state_vectors[member, state]
            for index in range(input_size):
                input_sum[index] = 0
            for candidate in range(candidate_count):
                scale = gradient[member, candidate, state]
                activations = hidden[member, candidate, state]
                row = inputs[member, candidate, state]
                for unit in range(hidden_size):
                    differences[unit] = scale * (np.float32(activations[unit] > 0) - majority_mask[unit])
                differing_count = find_nonzero_units(differences, differing_units)
                for index in range(input_size):
                    input_gradient[index] = scale * state_vector[index]
                    input_sum[index] += scale * row[index]
                add_scaled_rows(input_gradient, unit_weights[member], differing_units, differences, differing_count)
                for position in range(differing_count):
                    unit = differing_units[position]
                    difference = differences[unit]
                    correction = corrections[member, split, unit]
                    for index in range(input_size):
                        correction[index] += difference * row[index]
                for index in range(input_size):
                    row[index] = input_gradient[index] * np.float32(row[index] > 0)
            for index in range(input_size):
                state_vector[index] = input_sum[index]


with suppress(RuntimeError):  # there may be no writable cache directory
    _reduce_hidden_layer.enable_caching()
    _correct_differing_units.enable_caching()
