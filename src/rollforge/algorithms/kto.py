"""Kahneman-Tversky Optimization (Ethayarajh et al. 2024), for completions that are labeled good or bad.

log_ratio = sum over the completion's tokens of (policy log-prob - reference log-prob)
kl = max(0, mean over the global batch of the log_ratio of each prompt with another example's completion)
loss = mean over examples of weight * (1 - sigmoid(label * beta * (log_ratio - kl))), where label is 1 or -1

A local batch alternates examples and their mismatched sequences. An example's label is its `advantage`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from rollforge.algorithms.base import AllReduceSum, require_unreduced_losses, sum_by_index
from rollforge.algorithms.reference_ratio import ReferenceRatioObjective, compute_log_ratios
from rollforge.learner.batching import LocalBatch
from rollforge.types import Metrics


@dataclass(frozen=True)
class KtoBatch:
    """One rank's examples, without their mismatched sequences, and the KL estimate of the global batch."""

    local_batch: LocalBatch
    kl: float


class Kto(ReferenceRatioObjective):
    """The KTO objective. Override `example_loss` for a variant."""

    def example_loss(self, scores: Tensor, is_desirable: Tensor) -> Tensor:
        """Return the loss of each example.

        Args:
            scores: `beta * (logprob - reference_logprob - kl)`, of shape [examples].
            is_desirable: Whether each example is labeled good, of shape [examples].

        Returns:
            An unreduced tensor of shape [examples]. The caller takes the mean over the step.
        """
        desirable_losses = self.settings.desirable_weight * torch.sigmoid(-scores)
        undesirable_losses = self.settings.undesirable_weight * torch.sigmoid(scores)
        return torch.where(is_desirable, desirable_losses, undesirable_losses)

    def get_loss_denominator(self, local_batch: LocalBatch) -> int:
        """Return the number of examples over all ranks."""
        return local_batch.global_rows

    def prepare_batches(self, local_batches: Sequence[LocalBatch], all_reduce_sum: AllReduceSum) -> list[KtoBatch]:
        """Return a `KtoBatch` per minibatch. The KL estimate has no gradient, and is the same on all ranks."""
        batches = []
        for local_batch in local_batches:
            mismatched = replace(local_batch, episodes=local_batch.episodes[1::2])
            # Under the current weights, these are the policy's log-probs.
            logprob_sums = torch.tensor(self.compute_reference_logprobs(mismatched), dtype=torch.float64)
            log_ratios = compute_log_ratios(logprob_sums, mismatched)
            total, count = all_reduce_sum([float(log_ratios.sum()), len(log_ratios)])
            examples = replace(local_batch, episodes=local_batch.episodes[::2])
            batches.append(KtoBatch(examples, kl=max(0.0, total / max(1, count))))
        return batches

    def compute_metrics(self, batch: KtoBatch, compute_gradients: bool = False) -> Metrics:
        """Return this rank's part of the loss, the accuracy and the KL estimate, and optionally backpropagate."""
        local_batch = batch.local_batch
        samples = local_batch.episodes
        row_count = max(1, local_batch.global_rows)
        episode_indices = self.get_episode_indices(local_batch)
        labels = self.to_float_tensor([sample.advantage for sample in samples])

        def compute_scores(logprobs: Tensor, indices: Tensor) -> Tensor:
            logprob_sums = sum_by_index(indices, logprobs.double(), len(samples))
            return self.settings.beta * (compute_log_ratios(logprob_sums, local_batch) - batch.kl)

        def compute_loss(logprobs: Tensor, token_indices: Tensor | slice) -> Tensor:
            indices = episode_indices[token_indices]
            present_indices = indices.unique()
            scores = compute_scores(logprobs, indices)[present_indices]
            losses = self.example_loss(scores, labels[present_indices] > 0)
            return require_unreduced_losses(losses, scores, "algo: example_loss").sum() / row_count

        logprobs = self.score_tokens(
            self.model,
            local_batch.sequences,
            loss=compute_loss if compute_gradients else None,
            group_labels=[index for index, sample in enumerate(samples) for _ in sample.sequences],
        )
        is_correct = labels * compute_scores(logprobs, episode_indices) > 0
        return {
            "loss": float(compute_loss(logprobs, slice(None))),
            "accuracy": float(is_correct.sum()) / row_count,
            "kl": batch.kl * len(samples) / row_count,
        }
