"""On-policy distillation (Agarwal et al. 2024): the student samples, and the teacher scores the same token ids.

loss = mean over sampled tokens of w * KL(teacher || student) + (1 - w) * KL(student || teacher)

The KL is over the full vocabulary. Only the teacher's hidden states are stored: its logits are computed one chunk at a
time, together with the student's.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from rollforge.algorithms.base import AllReduceSum, LanguageObjective
from rollforge.algorithms.losses import compute_mixed_kl
from rollforge.algorithms.token_batch import collect_sampled_logprobs, collect_target_ids, compute_logprob_gap_metrics
from rollforge.config.train import TrainSettings
from rollforge.learner.batching import LocalBatch
from rollforge.models.factory import load_teacher
from rollforge.models.head import LogitsReducer
from rollforge.models.language_model import LanguageModel
from rollforge.types import Episode, Metrics


class Distill(LanguageObjective):
    """Minimizes the KL divergence to `settings.teacher` on the student's samples, with w = `forward_kl_share`."""

    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        self.teacher = load_teacher(model, settings)
        self.frozen_models.append(self.teacher)

    @classmethod
    def assign_advantages(cls, episodes: Sequence[Episode], settings: TrainSettings) -> None:
        """Assign no advantages: rewards are only logged."""

    @classmethod
    def needs_a_pass(cls, episode: Episode, settings: TrainSettings) -> bool:
        """Return True, because every episode has a distillation loss."""
        return True

    def prepare_batches(
        self, local_batches: Sequence[LocalBatch], all_reduce_sum: AllReduceSum
    ) -> list[tuple[LocalBatch, Tensor]]:
        """Pair each local batch with the teacher's hidden states, [trained_tokens, teacher_hidden_size]."""
        identity_reducer = LogitsReducer(lambda states, _: states, (self.teacher.head.weight.shape[1],))
        return [
            (
                local_batch,
                self.score_tokens(self.teacher.get_backbone(), local_batch.sequences, reducer=identity_reducer),
            )
            for local_batch in local_batches
        ]

    def compute_metrics(self, batch: tuple[LocalBatch, Tensor], compute_gradients: bool = False) -> Metrics:
        """Return this rank's part of the loss and, if the step has a single update, of the log-prob gap."""
        local_batch, teacher_states = batch
        settings = self.settings
        target_ids = self.model.to_tensor(collect_target_ids(local_batch))
        token_count = max(1, local_batch.trained_tokens)
        kept_sets = self.read_kept_sets(local_batch)

        def reduce_logits(logits: Tensor, token_indices: Tensor) -> Tensor:
            """Return each token's KL and the student's detached log-prob, [tokens, 2]."""
            with torch.no_grad():
                teacher_logits = self.teacher.compute_logits(teacher_states[token_indices]) / settings.temperature
            logits = logits / settings.temperature
            vocab_size = min(logits.shape[1], teacher_logits.shape[1])  # the two heads may be padded differently
            chunk_ids = target_ids[token_indices]
            if kept_sets:
                logprobs = kept_sets.compute_logprobs(logits.detach(), token_indices, chunk_ids, temperature=1)
            else:
                logprobs = logits.detach().gather(1, chunk_ids[:, None])[:, 0] - logits.detach().logsumexp(1)
            kls = compute_mixed_kl(logits[:, :vocab_size], teacher_logits[:, :vocab_size], settings.forward_kl_share)
            return torch.stack([kls, logprobs], 1)

        def compute_loss(values: Tensor, _token_indices: Tensor) -> Tensor:
            return values[:, 0].sum() / token_count

        kls, logprobs = self.score_tokens(
            self.model,
            local_batch.sequences,
            reducer=LogitsReducer(reduce_logits, (2,)),
            loss=compute_loss if compute_gradients else None,
        ).T
        metrics = {"loss": float(kls.sum()) / token_count}
        # With several updates per step, the weights would no longer be the sampler's.
        if compute_gradients and settings.epochs_per_step * settings.minibatches == 1:
            sampled_logprobs = self.to_float_tensor(collect_sampled_logprobs(local_batch))
            metrics |= compute_logprob_gap_metrics(local_batch, logprobs, sampled_logprobs, {})
        return metrics
