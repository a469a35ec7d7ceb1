"""Scans over prefix trees and decode steps on a CPU, against a token-by-token recurrence."""

import random

import pytest
import torch
from support.kernels import assert_close_in_norm
from support.recurrences import assert_decode_step_matches, make_scan_inputs, scan_token_by_token
from support.tiny_models import load_numba_kernels, make_tiny_policy

from rollforge.models.packing import plan_packed_batches
from rollforge.models.packing_check import ProbeAttention
from rollforge.models.recurrent.chunked_scan import ChunkedScan
from rollforge.models.recurrent.decode_recurrence import DecodeRecurrence
from rollforge.models.recurrent.layers import ScanShape
from rollforge.models.recurrent.metadata import ScanInputs
from rollforge.models.recurrent.token_tree import ZERO_STATE, TokenTree
from rollforge.models.recurrent.tree_recurrence import TreeRecurrence

CPU = torch.device("cpu")
MAX_TOKEN_COUNT = 300


def assert_tree_matches_paths(seed, compute_tree, compute_path, leaves, initial_state):
    """Assert that a random tree has the outputs, states and gradients of running each of its paths alone.

    `compute_tree(recurrence, token_count)` returns the outputs. `compute_path(tokens, state)` also returns the state.
    """
    rng = random.Random(seed)
    sequences = [[0]]
    for token_id in range(1, 7):
        parent = rng.choice(sequences)
        sequences.append(parent[: rng.randint(1, len(parent))] + [token_id] * rng.choice([1, 5, 20, 50]))
    (packed_batch,) = plan_packed_batches(sequences[1:], [0] * 6, MAX_TOKEN_COUNT, start=1)
    paths = list(packed_batch.paths.values())
    prefixes = [path[: rng.randint(1, len(path))] for path in paths[::2]]
    has_initial_state = seed % 2
    tree = TokenTree([packed_batch], [ZERO_STATE + has_initial_state], [prefix[-1] for prefix in prefixes])
    states = []
    recurrence = TreeRecurrence(
        tree,
        ChunkedScan,
        CPU,
        lambda _: initial_state[None],
        lambda _, written: states.extend(written),
    )
    leaves = [leaf.requires_grad_() for leaf in [*leaves, *[initial_state] * has_initial_state]]
    outputs = compute_tree(recurrence, len(packed_batch))
    results = [outputs[path] for path in paths] + states
    state = initial_state * has_initial_state
    expected = [compute_path(path, state)[0] for path in paths] + [
        compute_path(prefix, state)[1] for prefix in prefixes
    ]
    weights = [torch.randn(result.shape) for result in results]
    results += torch.autograd.grad(results, leaves, weights)
    expected += torch.autograd.grad(expected, leaves, weights)
    for result, expected_result in zip(results, expected, strict=True):
        assert_close_in_norm(result, expected_result, torch.float32)


@pytest.mark.parametrize("uses_delta_rule", [False, True])
@pytest.mark.parametrize("seed", range(2))
def test_scan_of_a_tree_matches_each_path(seed, uses_delta_rule):
    torch.manual_seed(seed)
    leaves = [tensor.clone() for tensor in make_scan_inputs(MAX_TOKEN_COUNT, ScanShape(2, 4, 6, 5, True)).tensors]

    def select_tokens(tokens):
        return ScanInputs(*(leaf[tokens] for leaf in leaves), uses_delta_rule)

    assert_tree_matches_paths(
        seed,
        lambda recurrence, token_count: recurrence.compute_scan(None, select_tokens(slice(token_count))),
        lambda tokens, state: scan_token_by_token(select_tokens(tokens), state),
        leaves,
        torch.randn(4, 6, 5),
    )


@pytest.mark.parametrize("seed", range(2))
def test_convolution_of_a_tree_matches_each_path(seed):
    torch.manual_seed(seed)
    layer = torch.nn.Conv1d(8, 8, 4, groups=8)
    inputs = torch.randn(MAX_TOKEN_COUNT, 8)

    def convolve_path(tokens, window):
        rows = torch.cat([window, inputs[tokens]])
        return layer(rows.T).T, rows[-3:]

    assert_tree_matches_paths(
        seed,
        lambda recurrence, token_count: recurrence.compute_convolution(layer, inputs[:token_count], apply_silu=False),
        convolve_path,
        [inputs, *layer.parameters()],
        torch.randn(3, 8),
    )


@pytest.mark.parametrize("uses_delta_rule", [False, True])
def test_pytorch_decode_step_matches(uses_delta_rule):
    assert_decode_step_matches(DecodeRecurrence, uses_delta_rule, CPU, torch.float32)


@pytest.mark.parametrize("uses_delta_rule", [False, True])
def test_numba_decode_step_matches(uses_delta_rule):
    if not load_numba_kernels():
        pytest.skip("the Numba kernels need x86-64 Linux")
    from rollforge.models.backends.cpu.recurrence import NumbaDecodeRecurrence

    assert_decode_step_matches(NumbaDecodeRecurrence, uses_delta_rule, CPU, torch.float32)


def test_packed_forward_pass_without_recurrent_metadata_is_an_error():
    model = make_tiny_policy("lfm2")
    (packed_batch,) = plan_packed_batches([[3, 4], [5, 6]], [0, 0], 4)
    token_ids = model.to_tensor(packed_batch.token_ids)
    with pytest.raises(RuntimeError, match="within use_recurrent_metadata"):
        model.compute_hidden_states(token_ids, model.to_tensor(packed_batch.positions), ProbeAttention(packed_batch))
