"""Computes the log-probs of the trained tokens of many sequences, and the gradient of a loss, in bounded memory.

Trained tokens are indexed consecutively across all sequences. The loss function is called on one chunk of them at a
time, with their token indices, and returns that chunk's contribution to the total loss.
"""

import gc
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from rollforge.errors import MicroBatchMemoryError
from rollforge.models.head import SCALAR_REDUCER, LogitsReducer
from rollforge.models.language_model import LanguageModel
from rollforge.models.micro_batches import choose_limits, get_lockstep_sharding, halve_token_limit
from rollforge.models.token_scorer import ScoringOptions, TokenLoss, TokenScorer, compute_loss_gradient
from rollforge.types import TokenSequence


def compute_token_logprobs(
    model: LanguageModel,
    sequences: Sequence[TokenSequence],
    *,
    temperature: float = 1.0,
    reducer: LogitsReducer | None = None,
    loss: TokenLoss | None = None,
    group_labels: Sequence[int] | None = None,
    micro_batch_tokens: int | None = None,
    recompute: bool | None = None,
) -> Tensor:
    """Return the log-prob of every trained token, and accumulate the gradient of `loss` into the model's `.grad`.

    Args:
        model: The model that scores the tokens.
        sequences: Token ids with their loss masks.
        temperature: The logits are divided by this before the softmax.
        reducer: Computes other values than log-probs from the logits.
        loss: Maps a chunk's values and token indices to a scalar. Without it, no gradients are computed.
        group_labels: One label per sequence. `loss` receives all tokens with the same label in one call.
        micro_batch_tokens: The token budget of a micro-batch. The default depends on the device and its memory.
        recompute: Whether to use activation checkpointing. By default, only micro-batches that need it to fit do.

    Returns:
        A detached tensor, [trained_tokens] or [trained_tokens, *reducer.shape].

    Raises:
        ValueError: The first token of a sequence is marked as trained.
        MicroBatchMemoryError: A backward pass ran out of memory, and the next call will use less. The caller must zero
            the gradients before it tries again. Without `loss`, this function tries again by itself.
    """
    if loss and group_labels is not None and model.fallback_reason:
        # The fallback runs one sequence per micro-batch, so the loss's gradient is computed first, over all values.
        score_tokens = partial(
            compute_token_logprobs, model, sequences, temperature=temperature, reducer=reducer, recompute=recompute
        )
        values = score_tokens()
        gradients = compute_loss_gradient(loss, values, torch.arange(len(values), device=values.device))
        return score_tokens(loss=lambda chunk_values, token_indices: (chunk_values * gradients[token_indices]).sum())
    has_gradients = loss is not None
    options = ScoringOptions(temperature, reducer, loss, group_labels if has_gradients else None)
    while True:
        limits = choose_limits(
            model,
            micro_batch_tokens,
            recompute,
            has_gradients=has_gradients,
            has_reducer=reducer is not None,
            retains_chunks=bool(options.group_labels),
        )
        scorer = TokenScorer(model, sequences, options, limits)
        try:
            with torch.set_grad_enabled(has_gradients):
                _run_micro_batches(scorer)
            return scorer.values
        except torch.OutOfMemoryError as error:
            if not halve_token_limit(model, min(scorer.peak_token_count, limits.max_tokens), has_gradients):
                raise
            if has_gradients:
                raise MicroBatchMemoryError("A micro-batch ran out of memory. Lower micro_batch_tokens.") from error
        gc.collect()  # the failed attempt's tensors may be in reference cycles


def _run_micro_batches(scorer: TokenScorer) -> None:
    micro_batches = scorer.plan_micro_batches()
    if sharding := get_lockstep_sharding(scorer.model):
        # A rank with fewer micro-batches runs dummy ones, so that it still joins every collective.
        options = ScoringOptions(reducer=SCALAR_REDUCER, loss=_compute_zero_loss if scorer.options.loss else None)
        dummy_scorer = TokenScorer(scorer.model, [TokenSequence([0, 0], [0, 1], [])], options, scorer.limits)
        dummy_count = sharding.process_group.all_reduce_max(len(micro_batches)) - len(micro_batches)
        micro_batches += dummy_scorer.plan_micro_batches() * dummy_count
    for run_micro_batch in micro_batches:
        run_micro_batch()


def _compute_zero_loss(values: Tensor, _token_indices: Tensor) -> Tensor:
    return 0 * values.sum()
