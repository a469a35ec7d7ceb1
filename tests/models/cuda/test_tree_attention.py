"""The fused tree attention kernels, against dense attention in float64."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from support.kernel_compilation import compile_launches
from support.kernels import DEVICE, DTYPES, assert_close_in_norm, requires_gpu
from torch.utils.checkpoint import checkpoint

from rollforge.models.attention import AttentionParams
from rollforge.models.backends.cuda.tree_attention import FusedPrefillAttention, FusedTreeAttention
from rollforge.models.backends.cuda.tree_attention_plan import TreeMask
from rollforge.models.packing import plan_packed_batches
from rollforge.models.tree_attention import PrefillAttention

FLOAT32, HALF = DTYPES
LAYER = torch.nn.Identity()


def make_random_tree(seed, prefix_length, first_length, branch_count, max_branch_length):
    """Return a packed batch in which each sequence after the first branches off an earlier one at a random position."""
    generator = np.random.default_rng(seed)
    sequences = [[0] * (prefix_length + first_length)]
    for token_id in range(1, branch_count + 1):
        parent = sequences[generator.integers(len(sequences))]
        common_length = generator.integers(prefix_length, len(parent) + 1)
        sequences.append(parent[:common_length] + [token_id] * generator.integers(1, max_branch_length + 1))
    (packed_batch,) = plan_packed_batches(sequences, [0] * len(sequences), 10**9, prefix_length)
    return packed_batch


def make_dense_mask(packed_batches, window):
    """Return [queries, keys] from the paths of the sequences. The keys are all prefixes, followed by all batches."""
    prefix_total = sum(batch.start for batch in packed_batches)
    query_count = sum(map(len, packed_batches))
    visible = np.zeros((query_count, prefix_total + query_count), dtype=bool)
    prefix_offset = 0
    query_offset = 0
    for batch in packed_batches:
        for path in batch.paths.values():
            keys = np.concatenate([prefix_offset + np.arange(batch.start), prefix_total + query_offset + path])
            for position, query in enumerate(query_offset + path, batch.start):
                visible[query, keys[: position + 1][-(window or len(keys)) :]] = True
        prefix_offset += batch.start
        query_offset += len(batch)
    return visible


def compute_dense_attention(query, key, value, packed_batches, params):
    key, value = (states.repeat_interleave(len(query) // len(key), 0) for states in (key, value))
    scores = query @ key.mT * params.scale
    if params.softcap:
        scores = params.softcap * torch.tanh(scores / params.softcap)
    exponentials = scores.exp() * torch.from_numpy(make_dense_mask(packed_batches, params.window)).to(query.device)
    totals = exponentials.sum(-1, keepdim=True)
    if params.sinks is not None:
        totals = totals + params.sinks.exp()[:, None, None]
    return (exponentials / totals @ value).transpose(0, 1)


def make_inputs(packed_batches, dtype, head_count=4, kv_head_count=2, key_dim=16, value_dim=16):
    """Return the query, key and value, [heads, tokens, head_dim], as strided views in buffers padded with NaN."""
    torch.manual_seed(0)
    query_count = sum(map(len, packed_batches))
    key_count = query_count + sum(batch.start for batch in packed_batches)
    shapes = [
        (query_count, head_count, key_dim),
        (key_count, kv_head_count, key_dim),
        (key_count, kv_head_count, value_dim),
    ]
    inputs = []
    for token_count, heads, head_dim in shapes:
        buffer = torch.full((token_count + 128, heads + 1, head_dim + 16), torch.nan, dtype=dtype, device=DEVICE)
        inputs.append(buffer[:token_count, :heads, :head_dim].normal_().transpose(0, 1).requires_grad_())
    return inputs


def compute_fused_attention(query, key, value, packed_batch, params):
    start = packed_batch.start
    attention = FusedTreeAttention(packed_batch, {LAYER: (key[:, :start], value[:, :start])}, retain_kv=False)
    return attention.compute_attention(LAYER, query, key[:, start:], value[:, start:], params)


def assert_matches_dense_attention(packed_batch, dtype, window=None, softcap=None, has_sinks=False, **shape):
    inputs = make_inputs([packed_batch], dtype, **shape)
    params = AttentionParams(inputs[0].shape[2] ** -0.5, window, softcap, None)
    if has_sinks:
        inputs.append(torch.linspace(-1, 4, len(inputs[0]), device=DEVICE, requires_grad=True))
    reference_inputs = [tensor.detach().double().requires_grad_() for tensor in inputs]
    output = compute_fused_attention(*inputs[:3], packed_batch, replace(params, sinks=inputs[3] if has_sinks else None))
    reference_params = replace(params, sinks=reference_inputs[3] if has_sinks else None)
    expected = compute_dense_attention(*reference_inputs[:3], [packed_batch], reference_params)
    assert_close_in_norm(output, expected, dtype)

    output_gradient = torch.randn_like(output)
    gradients = torch.autograd.grad(output, inputs, output_gradient)
    expected_gradients = torch.autograd.grad(expected, reference_inputs, output_gradient.double())
    for gradient, expected_gradient in zip(gradients, expected_gradients, strict=True):
        assert_close_in_norm(gradient, expected_gradient, dtype)


@pytest.mark.parametrize(
    ("tree", "dtype", "options"),
    [
        ((0, 300, 3, 40), HALF, {"head_count": 2, "kv_head_count": 1, "key_dim": 128, "value_dim": 128}),
        ((140, 150, 2, 20), HALF, {"head_count": 2, "window": 270, "key_dim": 80, "value_dim": 48}),
        ((0, 30, 2, 10), HALF, {"head_count": 1, "kv_head_count": 1, "key_dim": 256, "value_dim": 256, "softcap": 2.0}),
        ((20, 60, 3, 8), FLOAT32, {"head_count": 3, "kv_head_count": 1, "key_dim": 8, "value_dim": 24}),
        ((35, 10, 4, 8), FLOAT32, {"window": 5, "softcap": 1.5, "has_sinks": True}),
    ],
)
def test_output_and_gradients_match_dense_attention(tree, dtype, options):
    assert_matches_dense_attention(make_random_tree(0, *tree), dtype, **options)


@requires_gpu
@pytest.mark.parametrize("prefix_length", [0, 1000])
@pytest.mark.parametrize(
    "options",
    [
        {"head_count": 12, "kv_head_count": 2, "key_dim": 128, "value_dim": 128},
        {"head_count": 16, "kv_head_count": 2, "key_dim": 64, "value_dim": 64, "window": 128, "has_sinks": True},
    ],
)
def test_large_trees_match_dense_attention(prefix_length, options):
    assert_matches_dense_attention(make_random_tree(1, prefix_length, 1500, 12, 400), HALF, **options)


@pytest.mark.parametrize("attention_class", [PrefillAttention, FusedPrefillAttention])
def test_prefill_batches_attend_only_to_their_own_prefixes(attention_class):
    packed_batches = [
        make_random_tree(0, 21, 30, 2, 9),
        make_random_tree(1, 0, 1, 0, 1),
        make_random_tree(2, 40, 5, 1, 9),
    ]
    params = AttentionParams(0.25, None, None, None)
    with torch.inference_mode():
        inputs = make_inputs(packed_batches, FLOAT32)
        output = attention_class(packed_batches).compute_attention(LAYER, *inputs, params)
        expected = compute_dense_attention(*(tensor.double() for tensor in inputs), packed_batches, params)
    assert_close_in_norm(output, expected, FLOAT32)


def test_activation_checkpointing_gives_identical_gradients():
    packed_batch = make_random_tree(0, 5, 6, 2, 4)
    inputs = make_inputs([packed_batch], FLOAT32)
    arguments = (*inputs, packed_batch, AttentionParams(0.25, None, None, None))
    expected = torch.autograd.grad(compute_fused_attention(*arguments).sum(), inputs)
    actual = torch.autograd.grad(checkpoint(compute_fused_attention, *arguments, use_reentrant=False).sum(), inputs)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def test_keys_without_the_prefix_are_rejected():
    packed_batch = make_random_tree(0, 5, 6, 0, 1)
    query, key, value = make_inputs([packed_batch], FLOAT32)
    with pytest.raises(ValueError, match="have 6, 6 and 6 tokens, but the packed batches have 6 queries and 11 keys"):
        FusedPrefillAttention([packed_batch]).compute_attention(
            LAYER, query, key[:, 5:], value[:, 5:], AttentionParams(0.25, None, None, None)
        )


@pytest.mark.parametrize("window", [None, 1, 30])
def test_schedule_lists_each_visible_tile_once_and_masks_all_but_the_full_ones(window):
    for seed in range(20):
        packed_batches = [make_random_tree(seed + index, seed * index, 40, 6, 30) for index in range(1 + seed % 3)]
        visible = make_dense_mask(packed_batches, window)
        visible = np.pad(visible, [(0, -visible.shape[0] % 8), (0, -visible.shape[1] % 4)])
        tiles = visible.reshape(len(visible) // 8, 8, -1, 4)
        mask = TreeMask.from_packed_batches(packed_batches)
        schedule = mask.plan_schedule(*mask.classify_tiles(8, 4, window), 100, torch.device("cpu"))
        full_counts, masked_counts = np.zeros((2, tiles.shape[0], tiles.shape[2]), dtype=int)
        for outer_tile, item_index, start, masked_start, end in schedule.work_items.tolist():
            assert schedule.item_offsets[outer_tile] <= item_index < schedule.item_offsets[outer_tile + 1]
            full_counts[outer_tile, schedule.inner_tiles[start:masked_start].numpy()] += 1
            masked_counts[outer_tile, schedule.inner_tiles[masked_start:end].numpy()] += 1
        np.testing.assert_array_equal(full_counts, tiles.all((1, 3)))
        assert ((full_counts + masked_counts)[tiles.any((1, 3))] == 1).all()


def launch_kernels_on_two_shapes():
    for tree in [(0, 256, 0, 1), (17, 1, 0, 1)]:
        packed_batch = make_random_tree(0, *tree)
        inputs = make_inputs([packed_batch], torch.bfloat16, head_count=12, key_dim=128, value_dim=128)
        compute_fused_attention(*inputs, packed_batch, AttentionParams(128**-0.5, None, None, None)).sum().backward()


def test_kernels_compile_once_for_all_shapes():
    kernels = [kernel for kernel in compile_launches(launch_kernels_on_two_shapes) if kernel.capability == 90]
    assert {kernel.name: "wgmma" in kernel.ptx for kernel in kernels} == {
        "compute_output": True,
        "compute_query_gradient": True,
        "compute_partial_kv_gradients": True,
        "sum_partials": False,
    }
    assert len(kernels) == 4
