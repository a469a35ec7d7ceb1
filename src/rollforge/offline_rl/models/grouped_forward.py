"""A faster forward pass on a CPU for a critic that scores many candidate actions in each state.

Under a fixed ReLU mask, the second layer's output is affine in the action. The candidates of one state have nearly the
same mask in the first layer. So the large matrix product runs once per state and action dimension, with the mask of the
median action, and each candidate corrects only the units in which it differs. The result is exact.
"""

from contextlib import suppress
from typing import Any

import numba
import numpy as np
import torch
from torch import Tensor

from rollforge.models.backends.cpu.numba_kernels import JIT_OPTIONS, sync_thread_count


def compute_first_layers(features: Tensor, actions: Tensor, parameters: list[Tensor]) -> list[Tensor]:
    """Return the ReLU outputs of the first two hidden layers, each of shape [members, candidates, states, units].

    `features` has shape [states, features], and `actions` [candidates, states, dimensions]. `parameters` holds the
    weight and the bias of each layer.
    """
    sync_thread_count()
    first_weight, first_bias, weight, bias = parameters
    feature_weights, action_weights = first_weight.split([features.shape[1], actions.shape[2]], 1)
    state_terms = features @ feature_weights + first_bias
    median_masks = (actions.median(0).values @ action_weights + state_terms > 0).float()
    # Along axis 2 are the intercept and then the coefficient of each action dimension.
    first_terms = torch.cat([state_terms[:, :, None], action_weights[:, None].expand(-1, len(features), -1, -1)], 2)
    terms = torch.bmm((first_terms * median_masks[:, :, None]).flatten(1, 2), weight).unflatten(1, (len(features), -1))
    terms[:, :, 0] += bias
    outputs = [features.new_empty(len(weight), *actions.shape[:2], size) for size in weight.shape[1:]]
    arguments = (actions.contiguous(), first_terms, median_masks, terms, weight, *outputs)
    _compute_candidate_activations(*(tensor.numpy() for tensor in arguments))
    return outputs


@numba.njit(inline="always", **JIT_OPTIONS)  # type: ignore[untyped-decorator]
def add_scaled_rows(total: Any, matrix: Any, rows: Any, scales: Any, row_count: int) -> None:
    """Add `scales[row] * matrix[row]` to `total` for the first `row_count` of `rows`, four at a time to save stores."""
    unrolled_count = row_count - row_count % 4
    for position in range(0, unrolled_count, 4):
        row_0, row_1, row_2, row_3 = rows[position], rows[position + 1], rows[position + 2], rows[position + 3]
        scale_0, scale_1, scale_2, scale_3 = scales[row_0], scales[row_1], scales[row_2], scales[row_3]
        for index in range(len(total)):
            total[index] += (
                scale_0 * matrix[row_0, index]
                + scale_1 * matrix[row_1, index]
                + scale_2 * matrix[row_2, index]
                + scale_3 * matrix[row_3, index]
            )
    for position in range(unrolled_count, row_count):
        row = rows[position]
        scale = scales[row]
        for index in range(len(total)):
            total[index] += scale * matrix[row, index]


@numba.njit(inline="always", **JIT_OPTIONS)  # type: ignore[untyped-decorator]
def find_nonzero_units(values: Any, units: Any) -> int:
    """Write the indices of the nonzero `values` to the start of `units`, and return their count."""
    count = 0
    for unit in range(len(values)):  # branch-free, because the comparison is unpredictable
        units[np.uint64(count)] = unit
        count += values[unit] != 0
    return count


@numba.njit(inline="always", **JIT_OPTIONS)  # type: ignore[untyped-decorator]
def _evaluate_affine_terms(outputs: Any, terms: Any, action: Any) -> None:
    for unit in range(len(outputs)):
        outputs[unit] = terms[0, unit]
    for dimension in range(len(action)):
        value = action[dimension]
        for unit in range(len(outputs)):
            outputs[unit] += value * terms[dimension + 1, unit]


@numba.njit(parallel=True, **JIT_OPTIONS)  # type: ignore[untyped-decorator]
def _compute_candidate_activations(
    actions: Any, first_terms: Any, median_masks: Any, terms: Any, weight: Any, first_outputs: Any, outputs: Any
) -> None:
    """Write the first layer's activations to `first_outputs`, and the second layer's to `outputs`."""
    member_count, candidate_count, state_count, first_size = first_outputs.shape
    for task in numba.prange(member_count * state_count):
        member, state = divmod(np.int64(task), state_count)
        differing_units = np.empty(first_size, np.uint32)
        differences = np.empty(first_size, np.float32)
        median_mask = median_masks[member, state]
        for candidate in range(candidate_count):
            first_row = first_outputs[member, candidate, state]
            row = outputs[member, candidate, state]
            _evaluate_affine_terms(first_row, first_terms[member, state], actions[candidate, state])
            _evaluate_affine_terms(row, terms[member, state], actions[candidate, state])
            for unit in range(first_size):
                value = first_row[unit]
                activation = np.float32(0) if value < 0 else value
                first_row[unit] = activation
                differences[unit] = activation - value * median_mask[unit]
            differing_count = find_nonzero_units(differences, differing_units)
            add_scaled_rows(row, weight[member], differing_units, differences, differing_count)
            for unit in range(len(row)):
                row[unit] = np.float32(0) if row[unit] < 0 else row[unit]


with suppress(RuntimeError):  # there may be no writable cache directory
    _compute_candidate_activations.enable_caching()
