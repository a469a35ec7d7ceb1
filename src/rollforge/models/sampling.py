"""Samples one token per row of logits, on the logits' device and without host synchronization.

The random numbers come from a counter-based generator: a draw depends only on the row's seed and token index, so it is
the same in any batch and on any device.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from rollforge.types import SampleRequest

VOCABULARY_BLOCK_SIZE = 256
# The constants of SplitMix64 (Steele, Lea and Flood, 2014), as signed integers because PyTorch has no uint64 shifts.
SPLITMIX_INCREMENT = 0x9E3779B97F4A7C15 - 2**64
SPLITMIX_MULTIPLIERS = (0xBF58476D1CE4E5B9 - 2**64, 0x94D049BB133111EB - 2**64)
MAX_KEPT_IDS = 1024  # of a larger kept set, only the size is recorded
_MAX_TOP_K = 2**31 - 1


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """The sampling parameters of each row, as contiguous tensors of shape [rows] on the logits' device."""

    seeds: Tensor  # int64
    counters: Tensor  # int64: the index of the token being drawn within its completion
    temperatures: Tensor  # float32; 0 is greedy
    top_ks: Tensor  # int64; 0 disables top-k
    top_ps: Tensor  # float32; 1 disables top-p
    is_truncated: bool  # if False, `top_ks` and `top_ps` are ignored

    @classmethod
    def from_requests(
        cls, requests: Sequence[SampleRequest], counters: Sequence[int], device: torch.device
    ) -> "SamplingBatch":
        """Return the batch that draws token `counters[row]` of `requests[row]`. A seed is taken modulo 2**64."""
        seeds = [(request.seed + 2**63) % 2**64 - 2**63 for request in requests]
        params = [request.sampling for request in requests]

        def make_tensor(values: Sequence[float], dtype: DTypeLike) -> Tensor:
            tensor = torch.from_numpy(np.array(values, dtype))
            return tensor if tensor.device == device else tensor.to(device, non_blocking=True)

        return cls(
            seeds=make_tensor(seeds, np.int64),
            counters=make_tensor(counters, np.int64),
            temperatures=make_tensor([sampling.temperature for sampling in params], np.float32),
            top_ks=make_tensor([min(sampling.top_k, _MAX_TOP_K) for sampling in params], np.int64),
            top_ps=make_tensor([sampling.top_p for sampling in params], np.float32),
            is_truncated=any(sampling.is_truncated for sampling in params),
        )


@dataclass(frozen=True, slots=True)
class KeptSets:
    """Output buffers for the tokens that top-k and top-p keep. The values are undefined for a row without either."""

    counts: Tensor  # int32 [rows]
    token_ids: Tensor  # int32 [rows, width]: a row starts with its kept set, unless that exceeds MAX_KEPT_IDS
    full_logprobs: Tensor  # float32 [rows]: the drawn token's log-prob before top-k and top-p

    @classmethod
    def allocate_for(cls, logits: Tensor) -> "KeptSets":
        """Return the buffers for sampling from `logits`, [rows, vocab_size]."""
        row_count, vocab_size = logits.shape
        return cls(
            counts=logits.new_zeros(row_count, dtype=torch.int32),
            token_ids=logits.new_empty((row_count, min(vocab_size, MAX_KEPT_IDS)), dtype=torch.int32),
            full_logprobs=logits.new_empty(row_count, dtype=torch.float32),
        )


def draw_uniforms(seeds: Tensor, counters: Tensor) -> Tensor:
    """Return two float64 numbers in [0, 1) per row, [rows, 2]: the halves of output `counters` of SplitMix64."""
    if seeds.is_cpu:  # NumPy's operators have a fraction of PyTorch's overhead
        bits = _compute_splitmix(seeds.numpy(), counters.numpy())
        return torch.from_numpy(bits.view(np.uint32).reshape(-1, 2) / 2**32)
    device_bits: Tensor = _compute_splitmix(seeds, counters)
    return device_bits.view(torch.int32).view(-1, 2).double().remainder(2**32) / 2**32


def _compute_splitmix(seeds: Any, counters: Any) -> Any:
    bits = seeds + (counters + 1) * SPLITMIX_INCREMENT
    # Each mask turns an arithmetic shift into a logical one.
    bits = (bits ^ ((bits >> 30) & (2**34 - 1))) * SPLITMIX_MULTIPLIERS[0]
    bits = (bits ^ ((bits >> 27) & (2**37 - 1))) * SPLITMIX_MULTIPLIERS[1]
    return bits ^ ((bits >> 31) & (2**33 - 1))


def sample_tokens(logits: Tensor, batch: SamplingBatch, kept_sets: KeptSets | None = None) -> tuple[Tensor, Tensor]:
    """Return the int64 token id and the float32 log-prob that each row of `logits`, [rows, vocab_size], draws.

    The log-prob is that of `softmax(logits / temperature)`, renormalized after top-k and top-p. A greedy row takes the
    first maximum, and records its log-prob at temperature 1. A row with no finite maximum, or with a NaN, gets a valid
    token id and a NaN log-prob. `logits` may be overwritten. Of several equal logits, top-k and top-p keep those with
    the lowest token ids. If `batch` is truncated, `kept_sets` is filled.
    """
    # Reading a CPU tensor is free, so there the passes that no row needs are skipped.
    temperatures = set(batch.temperatures.tolist()) if logits.is_cpu else None
    weights = logits.float()
    weights.sub_(weights.amax(-1, keepdim=True))
    if temperatures is None or not temperatures <= {0, 1}:
        weights.div_(batch.temperatures.masked_fill(batch.temperatures == 0, 1).view(-1, 1))
    weights.exp_()
    full_totals = weights.sum(-1) if kept_sets else None
    if batch.is_truncated:
        truncate_weights = _truncate_on_host if weights.is_cpu else _truncate_on_device
        truncate_weights(weights, batch, kept_sets)
    if temperatures == {0}:
        token_ids, totals = weights.argmax(-1, keepdim=True), weights.sum(-1, keepdim=True)
    else:
        token_ids, totals = _sample_by_blocks(weights, draw_uniforms(batch.seeds, batch.counters))
        if temperatures is None or 0 in temperatures:
            token_ids = torch.where(batch.temperatures[:, None] == 0, weights.argmax(-1, keepdim=True), token_ids)
    drawn_weights = weights.gather(-1, token_ids)
    if kept_sets and full_totals is not None:
        kept_sets.full_logprobs.copy_((drawn_weights.view(-1) / full_totals).log_())
    return token_ids.view(-1), drawn_weights.div_(totals).log_().view(-1)


def _truncate_on_host(weights: Tensor, batch: SamplingBatch, kept_sets: KeptSets | None) -> None:
    """Zero in place the unnormalized probabilities `weights`, [rows, vocab_size], that top-k and top-p exclude."""
    vocab_size = weights.shape[1]
    rows = zip(batch.temperatures.tolist(), batch.top_ks.tolist(), batch.top_ps.tolist(), strict=True)
    for row, (temperature, top_k, top_p) in enumerate(rows):
        if not (temperature and (top_k or top_p < 1)):
            continue
        row_weights = weights[row].detach().numpy()
        count = min(top_k or vocab_size, vocab_size)
        # NumPy's vectorized sort is many times faster than PyTorch's, which also sorts indices.
        top_weights = np.sort(row_weights if count == vocab_size else np.partition(row_weights, -count)[-count:])[::-1]
        if top_p < 1:
            count = int(_compute_top_p_mask(torch.from_numpy(top_weights.copy()), top_p).sum())
        is_kept = row_weights > top_weights[count - 1]
        tie_ids = np.flatnonzero(row_weights == top_weights[count - 1])
        is_kept[tie_ids[: count - np.count_nonzero(is_kept)]] = True
        row_weights *= is_kept
        if kept_sets:
            kept_ids = np.flatnonzero(is_kept)
            kept_sets.counts[row] = len(kept_ids)
            kept_sets.token_ids[row].numpy()[: len(kept_ids)] = kept_ids[:MAX_KEPT_IDS]


def _truncate_on_device(weights: Tensor, batch: SamplingBatch, kept_sets: KeptSets | None) -> None:
    """Do the same as `_truncate_on_host`, without reading any tensor."""
    top_weights, token_ids = weights.sort(dim=-1, descending=True, stable=True)
    is_greedy = batch.temperatures[:, None] == 0
    top_ks = batch.top_ks[:, None]
    top_ps = batch.top_ps[:, None]
    is_kept = (torch.arange(weights.shape[1], device=weights.device) < top_ks) | (top_ks == 0) | is_greedy
    is_kept &= _compute_top_p_mask(top_weights * is_kept, top_ps) | (top_ps >= 1) | is_greedy
    weights.scatter_(-1, token_ids, top_weights * is_kept)
    if kept_sets:
        kept_sets.counts.copy_(is_kept.sum(-1))
        kept_sets.token_ids.copy_(token_ids[:, :MAX_KEPT_IDS])


def _compute_top_p_mask(sorted_weights: Tensor, top_p: Tensor | float) -> Tensor:
    """Return the mask of the shortest non-empty prefix of `sorted_weights` that has `top_p` of their sum."""
    cumulative = sorted_weights.double().cumsum(-1)
    mask = cumulative - sorted_weights < top_p * cumulative[..., -1:]
    mask[..., 0].fill_(True)
    return mask


def _sample_by_blocks(weights: Tensor, uniforms: Tensor) -> tuple[Tensor, Tensor]:
    """Return a token id drawn in proportion to each row of `weights`, and the row's sum, both [rows, 1].

    It draws a vocabulary block, then a token within it: faster and more accurate than one long cumulative sum.
    """
    row_count, vocab_size = weights.shape
    full_block_count = vocab_size // VOCABULARY_BLOCK_SIZE
    full_blocks, remainder = weights.tensor_split([full_block_count * VOCABULARY_BLOCK_SIZE], -1)
    full_blocks = full_blocks.view(row_count, full_block_count, VOCABULARY_BLOCK_SIZE)
    block_weights = torch.cat([full_blocks.sum(-1), remainder.sum(-1, keepdim=True)], -1)
    block_uniforms, token_uniforms = uniforms.chunk(2, -1)
    offsets = torch.arange(VOCABULARY_BLOCK_SIZE, device=weights.device)
    candidates = offsets.add(_search_cumulative_sum(block_weights, block_uniforms), alpha=VOCABULARY_BLOCK_SIZE)
    valid_candidates = candidates.clamp(max=vocab_size - 1)
    candidate_weights = weights.gather(-1, valid_candidates).masked_fill_(candidates != valid_candidates, 0)
    # With NaN weights, the search returns the column count.
    columns = _search_cumulative_sum(candidate_weights, token_uniforms).clamp_(max=VOCABULARY_BLOCK_SIZE - 1)
    return valid_candidates.gather(-1, columns), block_weights.sum(-1, keepdim=True)


def _search_cumulative_sum(weights: Tensor, uniforms: Tensor) -> Tensor:
    """Return the first column at which each row of `weights` reaches `1 - uniforms` of its sum: [rows, 1].

    A column with zero weight is never returned.
    """
    cumulative = weights.cumsum(-1, dtype=torch.float64)
    totals = cumulative[:, -1:]
    return torch.searchsorted(cumulative, totals.addcmul(totals, uniforms, value=-1))
