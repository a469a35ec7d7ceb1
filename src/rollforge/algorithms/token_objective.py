"""The base class of objectives whose loss is a function of the trained tokens' log-probs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollforge.algorithms.base import LanguageObjective
from rollforge.algorithms.token_batch import MissingEntropyError, TrainedTokens, collect_target_ids
from rollforge.learner.batching import LocalBatch
from rollforge.models.head import LogitsReducer
from rollforge.models.sampler_records import KeptSetBatch


class TokenObjective(LanguageObjective):
    """Builds the per-token inputs of a loss, and computes the entropy only for a loss that reads it."""

    accepts_custom_loss = True
    needs_entropy = False

    def build_tokens(self, local_batch: LocalBatch) -> TrainedTokens:
        """Return the episode, advantage, id and task row of each trained token in `local_batch`."""
        samples = local_batch.episodes
        token_counts = [sample.count_trained_tokens() for sample in samples]
        advantages = np.repeat([sample.advantage for sample in samples], token_counts).astype(np.float32)
        for sample, end, token_count in zip(samples, np.cumsum(token_counts), token_counts, strict=True):
            if sample.token_advantages is not None:
                advantages[end - token_count : end] = sample.token_advantages
        return TrainedTokens(
            episode=self.get_episode_indices(local_batch),
            length=self.to_float_tensor(np.repeat(token_counts, token_counts)),
            advantage=self.to_float_tensor(advantages),
            token_ids=self.model.to_tensor(collect_target_ids(local_batch)),
            rows=[sample.row for sample in samples],
        )

    def backpropagate_token_loss[Tokens: TrainedTokens](
        self,
        local_batch: LocalBatch,
        tokens: Tokens,
        compute_loss: Callable[[Tensor, Tokens], Tensor],
        needs_full_episodes: bool = False,
        kept_sets: KeptSetBatch | None = None,
    ) -> tuple[Tensor, Tokens]:
        """Accumulate the gradient of `compute_loss`, which maps a chunk's log-probs and tokens to a scalar.

        Return the detached log-probs, [trained_tokens], and `tokens` with the entropy if the loss reads it. With
        `kept_sets`, the log-probs are normalized over those sets.
        """
        field_names = ["computed_entropy"] if self.needs_entropy or self._probe_for_entropy(tokens) else []
        if kept_sets and self.settings.kl:
            field_names.append("full_logprobs")
        reducer = self.make_reducer(tokens.token_ids, kept_sets, field_names)

        def split_values(values: Tensor, chunk: Tokens) -> tuple[Tensor, Tokens]:
            if not reducer:
                return values, chunk
            fields: dict[str, Any] = dict(zip(field_names, values.unbind(1)[1:], strict=True))
            return values[:, 0], replace(chunk, **fields)

        group_labels = [index for index, sample in enumerate(local_batch.episodes) for _ in sample.sequences]
        values = self.score_tokens(
            self.model,
            local_batch.sequences,
            reducer=reducer,
            loss=lambda values, token_indices: compute_loss(*split_values(values, tokens[token_indices])),
            group_labels=group_labels if needs_full_episodes or self.custom_loss else None,
        )
        return split_values(values, tokens)

    def _probe_for_entropy(self, tokens: TrainedTokens) -> bool:
        """Return whether `custom_loss` reads the entropy, by calling it on placeholder log-probs."""
        if self.custom_loss:
            try:
                self.custom_loss(torch.full_like(tokens.advantage, -1, requires_grad=True), tokens)
            except MissingEntropyError:
                return True
        return False

    def make_reducer(
        self, target_ids: Tensor, kept_sets: KeptSetBatch | None, field_names: Sequence[str] = ()
    ) -> LogitsReducer | None:
        """Return a reducer whose columns are the target's log-prob and the `TrainedTokens` fields in `field_names`.

        Return None if the head's fused log-prob is all that is needed.
        """
        temperature = self.score_tokens.keywords.get("temperature", 1.0)

        def reduce_logits(logits: Tensor, token_indices: Tensor) -> Tensor:
            chunk_ids = target_ids[token_indices]
            columns = {}
            if field_names:
                logprobs = (logits / temperature).log_softmax(1)
                columns["full_logprobs"] = logprobs.gather(1, chunk_ids[:, None])[:, 0]
                if "computed_entropy" in field_names:
                    # A masked token has a log-prob of -inf, and 0 * -inf is NaN.
                    finite_logprobs = logprobs.clamp(min=torch.finfo(logprobs.dtype).min)
                    columns["computed_entropy"] = -(logprobs.exp() * finite_logprobs).sum(1)
            if kept_sets:
                target_logprobs = kept_sets.compute_logprobs(logits, token_indices, chunk_ids, temperature)
            else:
                target_logprobs = columns["full_logprobs"]
            return torch.stack([target_logprobs, *(columns[name] for name in field_names)], 1)

        return LogitsReducer(reduce_logits, (1 + len(field_names),)) if kept_sets or field_names else None
