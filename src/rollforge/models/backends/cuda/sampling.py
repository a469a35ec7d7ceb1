"""`sampling.sample_tokens` as Triton kernels, which read the logits once unless top-k or top-p applies.

The first kernel reduces each vocabulary block to its maximum and its sum of exponentials. The last one draws a block
from those, and then a token from that block's logits. For top-k and top-p, a threshold search runs in between, and the
blocks are summed again without the excluded tokens.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollforge.models.backends.cuda.kept_sets import write_full_logprobs, write_kept_ids
from rollforge.models.backends.cuda.sampling_threshold import (
    BLOCK_SIZE,
    find_thresholds,
    load_block_weights,
    load_inverse_temperature,
)
from rollforge.models.sampling import (
    SPLITMIX_INCREMENT,
    SPLITMIX_MULTIPLIERS,
    VOCABULARY_BLOCK_SIZE,
    KeptSets,
    SamplingBatch,
)

SUM_BLOCKS_PER_PROGRAM = 8
SUM_WARP_COUNT = 8
COUNTING_SUM_WARP_COUNT = 16  # with fewer, the variant that also counts the kept tokens spills registers
DRAW_WARP_COUNT = 8

_INCREMENT = tl.constexpr(SPLITMIX_INCREMENT)
_FIRST_MULTIPLIER = tl.constexpr(SPLITMIX_MULTIPLIERS[0])
_SECOND_MULTIPLIER = tl.constexpr(SPLITMIX_MULTIPLIERS[1])


def sample_tokens(logits: Tensor, batch: SamplingBatch, kept_sets: KeptSets | None = None) -> tuple[Tensor, Tensor]:
    """Return the token id and the log-prob that each row of `logits`, [rows, vocab_size], draws."""
    logits = logits.contiguous()
    row_count, vocab_size = logits.shape
    block_count = triton.cdiv(vocab_size, VOCABULARY_BLOCK_SIZE)
    maxima = logits.new_empty((row_count, block_count), dtype=torch.float32)
    sums = torch.empty_like(maxima)
    token_ids = logits.new_empty(row_count, dtype=torch.int64)
    logprobs = logits.new_empty(row_count, dtype=torch.float32)

    def sum_blocks(thresholds: Tensor | None, tie_counts: Tensor | None, above_counts: Tensor | None) -> None:
        _sum_blocks_kernel[row_count, triton.cdiv(block_count, SUM_BLOCKS_PER_PROGRAM)](
            logits,
            batch.temperatures,
            thresholds,
            maxima,
            sums,
            tie_counts,
            above_counts,
            vocab_size=vocab_size,
            block_count=block_count,
            blocks_per_program=SUM_BLOCKS_PER_PROGRAM,
            num_warps=SUM_WARP_COUNT if above_counts is None else COUNTING_SUM_WARP_COUNT,
        )

    thresholds = tie_limits = tie_counts = None
    with torch.cuda.device_of(logits):
        sum_blocks(None, None, None)
        full_sums = sums
        if batch.is_truncated:
            thresholds, tie_limits = find_thresholds(logits, maxima, sums, batch)
            tie_counts = torch.empty_like(maxima, dtype=torch.int32)
            above_counts = torch.empty_like(tie_counts) if kept_sets else None
            sums = torch.empty_like(maxima)
            sum_blocks(thresholds, tie_counts, above_counts)
            if kept_sets and above_counts is not None:
                write_kept_ids(kept_sets, logits, thresholds, tie_limits, tie_counts, above_counts)
        _draw_tokens_kernel[(row_count,)](
            logits,
            batch.seeds,
            batch.counters,
            batch.temperatures,
            maxima,
            sums,
            thresholds,
            tie_limits,
            tie_counts,
            token_ids,
            logprobs,
            vocab_size=vocab_size,
            block_count=block_count,
            padded_block_count=triton.next_power_of_2(block_count),
            num_warps=DRAW_WARP_COUNT,
        )
    if kept_sets:
        write_full_logprobs(kept_sets, logits, token_ids, maxima, full_sums, batch.temperatures)
    return token_ids, logprobs


@triton.jit(do_not_specialize=["temperatures"])
def _sum_blocks_kernel(
    logits: tl.tensor,
    temperatures: tl.tensor,
    thresholds: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    tie_counts: tl.tensor,
    above_counts: tl.tensor,
    vocab_size: tl.constexpr,
    block_count: tl.constexpr,
    blocks_per_program: tl.constexpr,
) -> None:
    """Write each block's maximum, and its sum of `exp((logit - maximum) / temperature)`.

    With `thresholds`, read the maxima instead, sum only the logits above the threshold, and count those equal to it.
    With `above_counts`, also count those above it.
    """
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * blocks_per_program + tl.arange(0, blocks_per_program)
    is_block = blocks < block_count
    block_offsets = row * block_count + blocks
    token_ids = blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    is_loaded = token_ids < vocab_size
    if thresholds is not None:
        threshold = tl.load(thresholds + row)
        block_maxima = tl.load(maxima + block_offsets, is_block, other=0.0)
        is_loaded = is_loaded & ~(block_maxima < threshold)[:, None]
    values = tl.load(logits + row * vocab_size + token_ids, is_loaded, other=float("-inf")).to(tl.float32)
    if thresholds is not None:
        tl.store(tie_counts + block_offsets, tl.sum((values == threshold).to(tl.int32), 1), is_block)
        if above_counts is not None:
            tl.store(above_counts + block_offsets, tl.sum((values > threshold).to(tl.int32), 1), is_block)
        values = tl.where(values <= threshold, float("-inf"), values)
    else:
        block_maxima = tl.max(values, 1)
        tl.store(maxima + block_offsets, block_maxima, is_block)
    shifts = tl.where(block_maxima == float("-inf"), 0.0, block_maxima)
    weights = tl.exp((values - shifts[:, None]) * load_inverse_temperature(temperatures + row))
    tl.store(sums + block_offsets, tl.sum(weights, 1), is_block)


@triton.jit(do_not_specialize=["seeds", "counters", "temperatures"])
def _draw_tokens_kernel(
    logits: tl.tensor,
    seeds: tl.tensor,
    counters: tl.tensor,
    temperatures: tl.tensor,
    maxima: tl.tensor,
    sums: tl.tensor,
    thresholds: tl.tensor,
    tie_limits: tl.tensor,
    tie_counts: tl.tensor,
    token_ids: tl.tensor,
    logprobs: tl.tensor,
    vocab_size: tl.constexpr,
    block_count: tl.constexpr,
    padded_block_count: tl.constexpr,
) -> None:
    """Draw one row's block and then its token, and write the token id and its log-prob."""
    row = tl.program_id(0).to(tl.int64)
    is_greedy = tl.load(temperatures + row) == 0
    inverse_temperature = load_inverse_temperature(temperatures + row)
    block_uniform, token_uniform = _draw_uniforms(tl.load(seeds + row), tl.load(counters + row))

    blocks = tl.arange(0, padded_block_count)
    block_maxima, maximum, block_weights = load_block_weights(
        maxima, sums, row, inverse_temperature, block_count, padded_block_count
    )
    if thresholds is not None:
        threshold = tl.load(thresholds + row)
        block_ties = tl.load(tie_counts + row * block_count + blocks, blocks < block_count, other=0)
        remaining_ties = tl.load(tie_limits + row) - (tl.cumsum(block_ties, 0) - block_ties)
        retained_ties = tl.minimum(tl.maximum(remaining_ties, 0), block_ties)
        block_weights += retained_ties.to(tl.float32) * tl.exp((threshold - maximum) * inverse_temperature)
    block = _select_index(block_weights, block_maxima == maximum, is_greedy, block_uniform, padded_block_count)

    offsets = tl.arange(0, BLOCK_SIZE)
    candidates = block * BLOCK_SIZE + offsets
    values = tl.load(logits + row * vocab_size + candidates, candidates < vocab_size, other=float("-inf"))
    values = values.to(tl.float32)
    if thresholds is not None:
        is_tie = values == threshold
        tie_limit = tl.sum(tl.where(blocks == block, retained_ties, 0), 0)
        is_retained = (values > threshold) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 0) <= tie_limit))
        values = tl.where(is_retained, values, float("-inf"))
    scores = (values - maximum) * inverse_temperature
    offset = _select_index(tl.exp(scores), values == maximum, is_greedy, token_uniform, BLOCK_SIZE)
    tl.store(token_ids + row, tl.minimum(block * BLOCK_SIZE + offset, vocab_size - 1).to(tl.int64))
    score = tl.sum(tl.where(offsets == offset, scores, 0.0), 0)
    tl.store(logprobs + row, score - tl.log(tl.sum(block_weights, 0)))


@triton.jit
def _draw_uniforms(seed: tl.tensor, counter: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the two float64 numbers of `sampling.draw_uniforms`."""
    bits = seed + (counter + 1) * _INCREMENT
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * _FIRST_MULTIPLIER
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * _SECOND_MULTIPLIER
    bits = bits ^ ((bits >> 31) & (2**33 - 1))
    return bits.to(tl.uint32).to(tl.float64) * 2.0**-32, (bits >> 32).to(tl.uint32).to(tl.float64) * 2.0**-32


@triton.jit
def _select_index(
    weights: tl.tensor, is_maximum: tl.tensor, is_greedy: tl.tensor, uniform: tl.tensor, size: tl.constexpr
) -> tl.tensor:
    """Return the index that `uniform` draws from `weights`, or the first maximum if `is_greedy`."""
    indices = tl.arange(0, size)
    cumulative = tl.cumsum(weights.to(tl.float64), 0)
    # A parallel scan rounds unevenly, so zero weights are excluded explicitly.
    is_positive = weights > 0
    is_reached = is_positive & (cumulative >= tl.max(cumulative, 0) * (1 - uniform))
    last_positive = tl.max(tl.where(is_positive, indices, 0), 0)
    return tl.min(tl.where(tl.where(is_greedy, is_maximum, is_reached), indices, last_positive), 0)
