"""Keeps the sampler from drawing a placeholder token, which would stand for an image that does not exist."""

from collections.abc import Callable

import torch
from torch import Tensor

from rollforge.models.sampling import KeptSets, SamplingBatch


def sample_without_placeholders(
    sample_tokens: Callable[[Tensor, SamplingBatch, KeptSets | None], tuple[Tensor, Tensor]],
    placeholder_ids: Tensor,
    logits: Tensor,
    batch: SamplingBatch,
    kept_sets: KeptSets | None = None,
) -> tuple[Tensor, Tensor]:
    """Return `sample_tokens` of `logits`, [rows, vocab_size], with the `placeholder_ids` columns set to -inf.

    A log-prob over the full vocabulary is still that of the model's own forward pass, which the learner computes.
    """
    scaled_logits = logits / batch.temperatures.masked_fill(batch.temperatures == 0, 1)[:, None]
    log_totals = scaled_logits.logsumexp(-1)
    corrections = scaled_logits.index_fill_(1, placeholder_ids, -torch.inf).logsumexp(-1) - log_totals
    token_ids, logprobs = sample_tokens(logits.index_fill_(1, placeholder_ids, -torch.inf), batch, kept_sets)
    if kept_sets:
        kept_sets.full_logprobs.add_(corrections)
    if batch.is_truncated:  # these rows are normalized over their kept sets
        corrections.masked_fill_((batch.temperatures != 0) & ((batch.top_ks != 0) | (batch.top_ps < 1)), 0)
    return token_ids, logprobs + corrections
