"""The Triton decode attention, against dense attention in float64."""

import re
from dataclasses import dataclass, replace

import pytest
import torch
from support.kernel_compilation import compile_launches
from support.kernels import DEVICE, DTYPES, assert_close_in_norm, requires_gpu
from torch import nn

from rollforge.distributed.cuda_graph import CudaGraphPool
from rollforge.models.attention import AttentionParams
from rollforge.models.backends.cuda import decode_attention
from rollforge.models.backends.cuda.decode_attention import LaunchConfig, TritonDecodeAttention
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache

LAYER = nn.Identity()


@dataclass(frozen=True)
class Case:
    # For each group, the length of its shared prefix and the number of further cached tokens in each row.
    groups: tuple = ((48, (0, 37, 5)), (0, (70,)), (0, (0,)))
    head_count: int = 4
    kv_head_count: int = 2
    key_dim: int = 16
    value_dim: int = 16
    window: int | None = None
    softcap: float | None = None
    has_sinks: bool = False


CASES = {
    "gqa": Case(),
    "mha_with_sinks": Case(head_count=2, has_sinks=True),
    "mqa_with_a_row_across_query_tiles": Case(groups=((64, (1, 0, 17, 2)),), head_count=5, kv_head_count=1),
    "more_heads_than_a_query_tile": Case(groups=((16, (3, 0)),), head_count=17, kv_head_count=1),
    "window_and_softcap": Case(head_count=2, kv_head_count=1, window=20, softcap=1.5),
    "window_across_query_tiles": Case(groups=((64, (0, 3, 45)),), head_count=8, kv_head_count=1, window=40),
    "unequal_padded_dims": Case(head_count=2, key_dim=24, value_dim=80),
}
MODEL_CASES = {
    "qwen2.5_short": Case(((96, range(120, 128)),) * 32, 12, 2, 128, 128),
    "qwen2.5_long_prefix": Case(((4000, range(16)), (48, range(0, 900, 13))), 12, 2, 128, 128),
    "qwen2.5_long_row": Case(((0, (30000,)),), 12, 2, 128, 128),
    "qwen3": Case(((96, range(60, 68)),) * 4, 32, 8, 128, 128),
    "gemma2": Case(((512, range(0, 800, 100)),), 8, 4, 256, 256, window=400, softcap=50.0),
    "gpt_oss": Case(((512, range(0, 200, 20)),), 64, 8, 64, 64, window=128, has_sinks=True),
    "deepseek": Case(((512, range(4)),), 16, 16, 192, 128),
}


def make_inputs(case, dtype, device=DEVICE):
    """Return a batch whose unused cache memory is NaN, the arguments of its attention, and its dense contexts.

    A row's context holds its keys and values, including the new token's, as [kv_heads, tokens, key_dim + value_dim].
    """
    generator = torch.Generator().manual_seed(0)
    dims = [case.key_dim, case.value_dim]

    def make_tokens(token_count):
        return torch.randn(case.kv_head_count, token_count, sum(dims), generator=generator).to(dtype)

    contexts, row_groups = [], []
    for shared_length, suffix_lengths in case.groups:
        prefix = make_tokens(shared_length)
        row_groups += [(len(contexts), len(contexts) + len(suffix_lengths), shared_length)] * len(suffix_lengths)
        contexts += [torch.cat([prefix, make_tokens(length + 1)], 1) for length in suffix_lengths]
    positions = torch.tensor([context.shape[1] - 1 for context in contexts])
    width = int(positions.max()) // BLOCK_SIZE + 2
    block_tables = (torch.randperm(len(contexts) * width, generator=generator) + 1).view(-1, width)
    cache = KVCache(block_tables.numel() + 1)

    def write_tokens(blocks, offsets, keys_values):
        cache.write_tokens(LAYER, blocks.to(device), offsets.to(device), *keys_values.to(device).split(dims, -1))

    slots = torch.arange(cache.block_count * BLOCK_SIZE)
    nans = torch.full((case.kv_head_count, len(slots), sum(dims)), torch.nan, dtype=dtype)
    write_tokens(slots // BLOCK_SIZE, slots % BLOCK_SIZE, nans)
    for row, (group_start, _, shared_length) in enumerate(row_groups):
        block_tables[row, : shared_length // BLOCK_SIZE] = block_tables[group_start, : shared_length // BLOCK_SIZE]
        tokens = torch.arange(positions[row])
        write_tokens(block_tables[row, tokens // BLOCK_SIZE], tokens % BLOCK_SIZE, contexts[row][:, :-1])

    group_starts, group_ends, shared_lengths = torch.tensor(row_groups, dtype=torch.int32).T.contiguous().to(device)
    batch = DecodeBatch(
        token_ids=torch.zeros_like(positions, device=device),
        positions=positions.to(device),
        block_tables=block_tables.int().to(device)[:, :-1],
        group_starts=group_starts,
        group_ends=group_ends,
        shared_lengths=shared_lengths,
        cache=cache,
    )
    query = torch.randn(len(contexts), case.head_count, case.key_dim, generator=generator).to(device, dtype)
    key, value = torch.stack([context[:, -1] for context in contexts], 1).to(device).split(dims, -1)
    sinks = (3 + torch.randn(case.head_count, generator=generator)).to(device, dtype) if case.has_sinks else None
    attention_params = AttentionParams(2 * case.key_dim**-0.5, case.window, case.softcap, sinks)
    return batch, (LAYER, query.transpose(0, 1), key, value, attention_params), contexts


def compute_dense_attention(query, context, attention_params):
    """Return the attention of one row's `query`, [heads, key_dim], to its `context`."""
    if attention_params.window:
        context = context[:, -attention_params.window :]
    context = context.to(query.device).double().repeat_interleave(len(query) // len(context), 0)
    keys, values = context.tensor_split([query.shape[-1]], -1)
    scores = torch.einsum("hd,htd->ht", query.double(), keys) * attention_params.scale
    if attention_params.softcap:
        scores = torch.tanh(scores / attention_params.softcap) * attention_params.softcap
    denominators = scores.exp().sum(-1)
    if attention_params.sinks is not None:
        denominators += attention_params.sinks.double().exp()
    return torch.einsum("ht,htd->hd", scores.exp() / denominators[:, None], values)


def assert_matches_dense_attention(case, dtype):
    """Assert that each row's output is correct, and that the cache changes only by the new tokens."""
    batch, arguments, contexts = make_inputs(case, dtype)
    _, query, key, value, attention_params = arguments
    expected_cache = [tensor.clone() for tensor in batch.cache.get_layer(LAYER)]
    blocks = batch.block_tables.gather(1, batch.positions[:, None] // BLOCK_SIZE)[:, 0]
    for cached, new in zip(expected_cache, (key, value), strict=True):
        cached[blocks, :, batch.positions % BLOCK_SIZE] = new.transpose(0, 1)

    output = TritonDecodeAttention(batch).compute_attention(*arguments)

    assert output.dtype == dtype
    for row, context in enumerate(contexts):
        assert_close_in_norm(output[row], compute_dense_attention(query[:, row], context, attention_params), dtype)
    torch.testing.assert_close(list(batch.cache.get_layer(LAYER)), expected_cache, rtol=0, atol=0, equal_nan=True)


def use_small_tiles(monkeypatch, split_count):
    """Make short contexts span several tiles and `split_count` splits."""
    config = LaunchConfig(
        token_tile_size=16,
        prefix_query_tile_size=16,
        programs_per_multiprocessor=1000,
        max_split_count=split_count,
        min_split_length=16,
    )
    monkeypatch.setattr(decode_attention, "LAUNCH_CONFIG", config)


@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
def test_split_attention_matches_dense_attention(case, monkeypatch):
    use_small_tiles(monkeypatch, split_count=2)
    assert_matches_dense_attention(case, DTYPES[1])


def test_merge_handles_more_partial_results_than_one_tile(monkeypatch):
    use_small_tiles(monkeypatch, split_count=6)
    assert_matches_dense_attention(Case(((96, (90, 1)),), head_count=1, kv_head_count=1), torch.float32)


def test_default_launch_config_matches_dense_attention():
    assert_matches_dense_attention(Case(((272, (0, 70)), (0, (3,))), key_dim=128, value_dim=128), torch.float32)


def test_dtype_that_differs_from_the_cache_is_rejected():
    batch, _, _ = make_inputs(Case(), torch.float32)
    _, arguments, _ = make_inputs(Case(), DTYPES[1])
    with pytest.raises(ValueError, match=r"for cached keys, but got dtype torch\.float32"):
        TritonDecodeAttention(batch).compute_attention(*arguments)


@requires_gpu
@pytest.mark.parametrize("case", MODEL_CASES.values(), ids=MODEL_CASES)
def test_model_shapes_match_dense_attention(case):
    assert_matches_dense_attention(case, torch.bfloat16)


@requires_gpu
def test_graph_replay_reads_the_current_positions_and_cache_addresses():
    batch, arguments, contexts = make_inputs(Case(groups=((0, (600,)),)), torch.bfloat16)
    _, query, _, _, attention_params = arguments
    replay_graph = CudaGraphPool(DEVICE).capture(lambda: TritonDecodeAttention(batch).compute_attention(*arguments))
    previous_tensors = batch.cache.get_layer(LAYER)
    batch.cache.grow(2 * batch.cache.block_count)
    for tensor in previous_tensors:
        tensor.fill_(torch.nan)
    batch.positions.fill_(10)
    context = torch.cat([contexts[0][:, :10], contexts[0][:, -1:]], 1)
    expected = compute_dense_attention(query[:, 0], context, attention_params)
    assert_close_in_norm(replay_graph()[0], expected, torch.bfloat16)


def launch_model_shapes():
    for case in (MODEL_CASES["qwen3"], replace(MODEL_CASES["gemma2"], has_sinks=True)):
        batch, arguments, _ = make_inputs(case, torch.bfloat16, "cpu")
        TritonDecodeAttention(batch).compute_attention(*arguments)


def test_kernels_compile_with_vectorized_loads_and_no_spilled_tiles():
    for kernel in compile_launches(launch_model_shapes):
        assert kernel.stack_bytes <= 64  # ptxas may spill a few scalars
        if kernel.name == "compute_partial_attention":
            assert re.search(r"cp\.async\.cg\.shared\.global .*, 0x10", kernel.ptx)
            assert not re.search(r"ld\.global\.b16", kernel.ptx)
