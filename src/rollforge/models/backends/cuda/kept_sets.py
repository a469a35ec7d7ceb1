"""Fills `KeptSets` from the sampling kernels' per-block statistics. It reads only the blocks that hold a kept token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rollforge.models.backends.cuda.sampling_threshold import BLOCK_SIZE
from rollforge.models.sampling import KeptSets

WRITE_BLOCKS_PER_PROGRAM = 8
WRITE_WARP_COUNT = 8


def write_kept_ids(
    kept_sets: KeptSets,
    logits: Tensor,
    thresholds: Tensor,
    tie_limits: Tensor,
    tie_counts: Tensor,
    above_counts: Tensor,
) -> None:
    """Write the `counts` and `token_ids` of `kept_sets`.

    `thresholds` and `tie_limits` come from `find_thresholds`. `tie_counts` and `above_counts`, both [rows, blocks],
    count the logits at the threshold and above it.
    """
    row_count, block_count = tie_counts.shape
    earlier_ties = tie_counts.cumsum(1, dtype=torch.int32) - tie_counts
    kept_ties = torch.minimum((tie_limits[:, None] - earlier_ties).clamp_(min=0), tie_counts)
    kept_counts = above_counts + kept_ties
    ends = kept_counts.cumsum(1, dtype=torch.int32)
    kept_sets.counts.copy_(ends[:, -1])
    _write_kept_ids_kernel[row_count, triton.cdiv(block_count, WRITE_BLOCKS_PER_PROGRAM)](
        logits,
        thresholds,
        kept_ties,
        kept_counts,
        ends,
        kept_sets.token_ids,
        vocab_size=logits.shape[1],
        block_count=block_count,
        width=kept_sets.token_ids.shape[1],
        blocks_per_program=WRITE_BLOCKS_PER_PROGRAM,
        num_warps=WRITE_WARP_COUNT,
    )


def write_full_logprobs(
    kept_sets: KeptSets, logits: Tensor, token_ids: Tensor, maxima: Tensor, sums: Tensor, temperatures: Tensor
) -> None:
    """Write the `full_logprobs` of `kept_sets`. `maxima` and `sums`, [rows, blocks], cover the full vocabulary."""
    maximum = maxima.amax(1, keepdim=True)
    totals = (sums * ((maxima - maximum) / temperatures[:, None]).exp()).sum(1)
    scores = (logits.gather(1, token_ids[:, None]) - maximum)[:, 0] / temperatures
    kept_sets.full_logprobs.copy_(scores - totals.log())


@triton.jit
def _write_kept_ids_kernel(
    logits: tl.tensor,
    thresholds: tl.tensor,
    kept_ties: tl.tensor,
    kept_counts: tl.tensor,
    ends: tl.tensor,
    kept_ids: tl.tensor,
    vocab_size: tl.constexpr,
    block_count: tl.constexpr,
    width: tl.constexpr,
    blocks_per_program: tl.constexpr,
) -> None:
    """Write the kept token ids of some blocks of one row, after those of the row's earlier blocks."""
    row = tl.program_id(0).to(tl.int64)
    blocks = tl.program_id(1) * blocks_per_program + tl.arange(0, blocks_per_program)
    is_block = blocks < block_count
    block_offsets = row * block_count + blocks
    counts = tl.load(kept_counts + block_offsets, is_block, other=0)
    starts = tl.load(ends + block_offsets, is_block, other=0) - counts
    tie_limits = tl.load(kept_ties + block_offsets, is_block, other=0)
    token_ids = blocks[:, None] * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]
    is_loaded = ((counts > 0) & (starts < width))[:, None] & (token_ids < vocab_size)
    values = tl.load(logits + row * vocab_size + token_ids, is_loaded, other=float("-inf")).to(tl.float32)
    threshold = tl.load(thresholds + row)
    is_tie = values == threshold
    is_kept = (values > threshold) | (is_tie & (tl.cumsum(is_tie.to(tl.int32), 1) <= tie_limits[:, None]))
    columns = starts[:, None] + tl.cumsum(is_kept.to(tl.int32), 1) - 1
    tl.store(kept_ids + row * width + columns, token_ids, is_kept & is_loaded & (columns < width))
