"""Finds the lowest logit that top-k and top-p retain in each row, by bisection instead of sorting the vocabulary.

A bisection step visits the vocabulary blocks in descending order of their maxima. It stops at the first block that is
entirely below the pivot, or once it has seen enough tokens to exclude the pivot, so it usually reads only a few blocks.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollforge.models.sampling import VOCABULARY_BLOCK_SIZE, SamplingBatch

SEARCH_BLOCKS_PER_TILE = 32
SEARCH_WARP_COUNT = 8

BLOCK_SIZE = tl.constexpr(VOCABULARY_BLOCK_SIZE)
_MIN_TEMPERATURE = tl.constexpr(1e-30)  # its inverse is finite in float32
_NEGATIVE_INFINITY_KEY = tl.constexpr(-0x7F800001)


def find_thresholds(logits: Tensor, maxima: Tensor, sums: Tensor, batch: SamplingBatch) -> tuple[Tensor, Tensor]:
    """Return each row's lowest retained logit, and the maximum number of retained tokens that equal it, both [rows].

    `maxima` and `sums` are [rows, blocks]. A row that is not truncated gets a threshold of -inf.
    """
    row_count, block_count = maxima.shape
    thresholds = maxima.new_empty(row_count)
    tie_limits = maxima.new_empty(row_count, dtype=torch.int32)
    _find_thresholds_kernel[(row_count,)](
        logits,
        batch.temperatures,
        batch.top_ks,
        batch.top_ps,
        maxima,
        sums,
        maxima.argsort(dim=-1, descending=True, stable=True),
        thresholds,
        tie_limits,
        vocab_size=logits.shape[1],
        block_count=block_count,
        padded_block_count=triton.next_power_of_2(block_count),
        blocks_per_tile=SEARCH_BLOCKS_PER_TILE,
        num_warps=SEARCH_WARP_COUNT,
    )
    return thresholds, tie_limits


@triton.jit
def load_inverse_temperature(pointer: tl.tensor) -> tl.tensor:
    """Return the factor of a row's logits, which is 1 for a greedy row."""
    temperature = tl.load(pointer)
    return tl.where(temperature == 0, 1.0, 1.0 / tl.maximum(temperature, _MIN_TEMPERATURE))


@triton.jit
def load_block_weights(
    maxima: tl.tensor,
    sums: tl.tensor,
    row: tl.tensor,
    inverse_temperature: tl.tensor,
    block_count: tl.constexpr,
    padded_block_count: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return a row's block maxima, its maximum, and each block's sum of `exp((logit - maximum) / temperature)`."""
    blocks = tl.arange(0, padded_block_count)
    block_maxima = tl.load(maxima + row * block_count + blocks, blocks < block_count, other=float("-inf"))
    block_sums = tl.load(sums + row * block_count + blocks, blocks < block_count, other=0.0)
    maximum = tl.max(block_maxima, 0)
    return block_maxima, maximum, block_sums * tl.exp((block_maxima - maximum) * inverse_temperature)


@triton.jit(do_not_specialize=["temperatures", "top_ks", "top_ps"])
def _find_thresholds_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    top_ks: tl.tensor,
    top_ps: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    sorted_blocks: tl.tensor,
    thresholds: tl.tensor,
    tie_limits: tl.tensor,
    vocab_size: tl.constexpr,
    block_count: tl.constexpr,
    padded_block_count: tl.constexpr,
    blocks_per_tile: tl.constexpr,
) -> None:
    """Write one row's threshold and tie limit."""
    row = tl.program_id(0).to(tl.int64)
    row_logits = logits + row * vocab_size
    row_blocks = sorted_blocks + row * block_count
    inverse_temperature = load_inverse_temperature(temperatures + row)
    block_maxima, maximum, block_weights = load_block_weights(
        maxima, sums, row, inverse_temperature, block_count, padded_block_count
    )
    total = tl.sum(block_weights, 0)
    # The comparison is false for NaN. Such a row is not truncated, so that its log-prob is NaN too.
    is_sampled = (tl.load(temperatures + row) != 0) & (total > 0)
    top_k = tl.load(top_ks + row)
    top_k = tl.where((top_k > 0) & (top_k < vocab_size), top_k, vocab_size).to(tl.int32)
    top_p = tl.load(top_ps + row)

    threshold = tl.full((), float("-inf"), tl.float32)
    tie_limit = tl.zeros((), tl.int32)
    # Stage 0 applies top-k. Stage 1 applies top-p to the total weight that top-k retains.
    for stage in range(2):
        if is_sampled & tl.where(stage == 0, top_k < vocab_size, top_p < 1):
            weight_limit = tl.where(stage == 0, float("inf"), top_p * total)
            threshold, count_above, weight_above = _bisect_threshold(
                row_logits,
                row_blocks,
                block_maxima,
                maximum,
                inverse_temperature,
                top_k,
                weight_limit,
                vocab_size,
                blocks_per_tile,
            )
            tie_weight = tl.exp((threshold - maximum) * inverse_temperature)
            tie_count = tl.where(tie_weight > 0, tl.ceil((weight_limit - weight_above) / tie_weight), 1.0)
            tie_count = tl.minimum(tl.maximum(tie_count, 1.0), (top_k - count_above).to(tl.float32))
            tie_limit = tie_count.to(tl.int32)
            total = weight_above + tie_count * tie_weight
    tl.store(thresholds + row, threshold)
    tl.store(tie_limits + row, tie_limit)


@triton.jit
def _bisect_threshold(
    row_logits: tl.tensor,
    row_blocks: tl.tensor,
    block_maxima: tl.tensor,
    maximum: tl.tensor,
    inverse_temperature: tl.tensor,
    count_limit: tl.tensor,
    weight_limit: tl.tensor,
    vocab_size: tl.constexpr,
    blocks_per_tile: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the lowest value for which the logits above it are within both limits, and their count and weight."""
    excluded_key = tl.full((), _NEGATIVE_INFINITY_KEY, tl.int64)
    retained_key = _flip_negative_bits(maximum.to(tl.int32, bitcast=True)).to(tl.int64)
    count_above = tl.zeros((), tl.int32)
    weight_above = tl.zeros((), tl.float32)
    while retained_key - excluded_key > 1:
        pivot_key = (excluded_key + retained_key) >> 1
        pivot = _convert_key_to_float(pivot_key)
        end = tl.sum((block_maxima > pivot).to(tl.int32), 0)
        start = tl.zeros((), tl.int32)
        count = tl.zeros((), tl.int32)
        weight = tl.zeros((), tl.float32)
        while (start < end) & (count < count_limit) & (weight < weight_limit):
            ranks = start + tl.arange(0, blocks_per_tile)
            blocks = tl.load(row_blocks + ranks, ranks < end, other=0).to(tl.int32)
            token_ids = blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
            is_loaded = (ranks < end)[:, None] & (token_ids < vocab_size)
            values = tl.load(row_logits + token_ids, is_loaded, other=float("-inf")).to(tl.float32)
            count += tl.sum((values > pivot).to(tl.int32))
            weight += tl.sum(tl.where(values > pivot, tl.exp((values - maximum) * inverse_temperature), 0.0))
            start += blocks_per_tile
        if (count < count_limit) & (weight < weight_limit):
            retained_key = pivot_key
            count_above = count
            weight_above = weight
        else:
            excluded_key = pivot_key
    return _convert_key_to_float(retained_key), count_above, weight_above


@triton.jit
def _flip_negative_bits(bits: tl.tensor) -> tl.tensor:
    """Map the bits of a float32 to an int32 key with the same order, or such a key back to the bits."""
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _convert_key_to_float(key: tl.tensor) -> tl.tensor:
    return _flip_negative_bits(key.to(tl.int32)).to(tl.float32, bitcast=True)
