"""GRPO (Shao et al. 2024, DeepSeekMath), averaged over the step's tokens. Its variants override individual methods.

loss = sum over trained tokens of w * (clipped_loss(ratio, A) + kl * k3 * ratio) / the step's trained token count

w is a truncated importance weight if the sampler is vLLM or may be stale, and otherwise 1. With top_p or top_k, the
ratio is over the tokens that the sampler kept, and k3 is over the full vocabulary.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from rollforge.algorithms.advantages import (
    center_rewards,
    compute_group_advantages,
    compute_shaped_reward,
    normalize_group_rewards,
)
from rollforge.algorithms.base import AllReduceSum
from rollforge.algorithms.losses import compute_clipped_policy_loss, compute_importance_weights, estimate_kl
from rollforge.algorithms.token_batch import (
    PolicyBatch,
    TokenBatch,
    collect_sampled_logprobs,
    compute_logprob_gap_metrics,
)
from rollforge.algorithms.token_objective import TokenObjective
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.learner.batching import LocalBatch
from rollforge.models.factory import load_reference
from rollforge.models.language_model import LanguageModel
from rollforge.models.sampling import MAX_KEPT_IDS
from rollforge.types import Episode, Metrics, group_episodes


class Grpo(TokenObjective):
    """The GRPO objective, and the base class of custom online objectives.

    Override `advantages`, `assign_advantages`, `policy_loss` or `needs_a_pass`. The run's settings are in
    `self.settings`.

    Attributes:
        mean_over: How the token losses are averaged. "tokens" divides by the step's trained tokens. "episodes" takes
            the mean within each episode and then across episodes. "limit" divides by the episode count times
            `max_new_tokens`.
        needs_entropy: Set it to True if `policy_loss` reads `tokens.entropy`.
    """

    mean_over: Literal["tokens", "episodes", "limit"] = "tokens"
    accepts_token_advantages = True
    kl_in_loss = True  # if False, the KL penalty is part of the reward
    needs_full_episodes = False  # whether `policy_loss` must receive all tokens of an episode in one call

    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        self.importance_cap = settings.importance_cap if settings.sampler == "vllm" or settings.max_staleness else 0
        self.reference = load_reference(model, settings) if settings.kl else None
        self.score_tokens = partial(self.score_tokens, temperature=settings.temperature)

    @staticmethod
    def advantages(rewards: Sequence[float]) -> list[float]:
        """Return the advantage of each episode in one group. This is called on the class, not on an instance.

        Args:
            rewards: The rewards of the group's scored episodes, including any overlong penalty.

        Returns:
            One advantage per reward. The default is `(reward - mean) / (std + 1e-6)`.
        """
        return normalize_group_rewards(rewards)

    def policy_loss(self, logprobs: Tensor, tokens: TokenBatch) -> Tensor:
        """Return the policy loss of each token in a chunk of the step's trained tokens.

        Args:
            logprobs: The current policy's log-probs, of shape [tokens], which carry the gradient.
            tokens: Each token's id, advantage, episode, task row and entropy, and its old, sampled and reference
                log-probs.

        Returns:
            An unreduced tensor of shape [tokens]. The caller applies the KL term, the importance weights and the mean.
        """
        return self.compute_clipped_loss((logprobs - tokens.old).exp(), tokens)

    @classmethod
    def assign_advantages(cls, episodes: Sequence[Episode], settings: TrainSettings) -> None:
        """Assign the advantages of a step. This is called on the class, before the episodes are partitioned.

        Args:
            episodes: All scored episodes, each with its task's `row`. Set each one's `advantage`, or its
                `turn_advantages` or `token_advantages`.
            settings: The run's settings.
        """
        compute_advantages = _select_advantage_function(cls.advantages, cls.__name__, settings)
        for group in group_episodes(episodes):
            rewards = [compute_shaped_reward(episode, settings) for episode in group]
            for episode, advantage in zip(group, compute_advantages(rewards), strict=True):
                episode.advantage = float(advantage)

    @classmethod
    def needs_a_pass(cls, episode: Episode, settings: TrainSettings) -> bool:
        """Return whether `episode` needs a forward and backward pass.

        Args:
            episode: A scored episode, with its advantage assigned.
            settings: The run's settings.

        Returns:
            False for a zero advantage without a KL term, which has no gradient. The episode still counts in the mean.
        """
        return bool(episode.advantage or settings.kl)

    def prepare_batches(self, local_batches: Sequence[LocalBatch], all_reduce_sum: AllReduceSum) -> list[PolicyBatch]:
        """Return a `PolicyBatch` per minibatch, with the old and reference log-probs computed before any update."""
        batches: list[PolicyBatch] = []
        for local_batch in local_batches:
            sequences = local_batch.sequences
            sampled_logprobs = self.to_float_tensor(collect_sampled_logprobs(local_batch))
            # The first minibatch is on-policy, so `backward` sets its old log-probs with no extra forward pass.
            is_on_policy = not (batches or local_batch.is_reused)
            has_old_logprobs = is_on_policy or local_batch.is_reused
            kept_sets = self.read_kept_sets(local_batch)
            trained_tokens = self.build_tokens(local_batch)
            old_logprobs = sampled_logprobs
            if not has_old_logprobs:
                reducer = self.make_reducer(trained_tokens.token_ids, kept_sets)
                old_logprobs = self.score_tokens(self.model, sequences, reducer=reducer).flatten()
            tokens = TokenBatch(
                **vars(trained_tokens),
                sampled=sampled_logprobs,
                old=old_logprobs,
                computed_reference=self.score_tokens(self.reference, sequences) if self.reference else None,
            )
            batches.append(PolicyBatch(local_batch, tokens, is_on_policy=is_on_policy, kept_sets=kept_sets))
        return batches

    def get_loss_denominator(self, local_batch: LocalBatch) -> int:
        """Return the number of trained tokens or of episodes over all ranks, according to `mean_over`."""
        return local_batch.trained_tokens if self.mean_over == "tokens" else local_batch.global_rows

    def compute_clipped_loss(self, ratio: Tensor, tokens: TokenBatch) -> Tensor:
        """Return the clipped surrogate loss, [tokens], for the probability `ratio`, [tokens]."""
        settings = self.settings
        return compute_clipped_policy_loss(
            ratio, tokens.advantage, settings.clip_low, settings.clip_high, settings.dual_clip
        )

    def backward(self, batch: PolicyBatch) -> Metrics:
        """Accumulate the gradient of this rank's loss on `batch`, and return its contribution to each metric."""
        local_batch = batch.local_batch
        settings = self.settings
        logprobs, tokens = self.backpropagate_token_loss(
            local_batch,
            batch.tokens,
            partial(self._compute_loss, batch),
            needs_full_episodes=self.needs_full_episodes and not batch.is_on_policy,
            kept_sets=batch.kept_sets,
        )
        if batch.is_on_policy:
            tokens.old = batch.tokens.old = logprobs
            batch.is_on_policy = False
        token_metrics = {}
        if self.reference:
            token_metrics["kl"] = _estimate_reference_kl(logprobs, tokens)
        if batch.kept_sets:
            token_metrics["kept_set_size"] = batch.kept_sets.counts
            token_metrics["unlisted_set_share"] = batch.kept_sets.counts > MAX_KEPT_IDS
        if self.importance_cap:
            token_metrics["capped_share"] = (tokens.old - tokens.sampled).exp() > self.importance_cap
        if settings.epochs_per_step * settings.minibatches > 1 or local_batch.is_reused:
            with torch.enable_grad():
                leaf_logprobs = logprobs.clone().requires_grad_()
                losses = (self.custom_loss or self.policy_loss)(leaf_logprobs, tokens)
                # The zero term keeps the graph connected if the loss reads only the entropy.
                (gradients,) = torch.autograd.grad((losses + 0 * leaf_logprobs).sum(), leaf_logprobs)
            token_metrics["clipped_share"] = (gradients == 0) & (tokens.advantage != 0)
        loss = float(self._compute_loss(batch, logprobs, tokens))
        return {"loss": loss} | compute_logprob_gap_metrics(local_batch, tokens.old, tokens.sampled, token_metrics)

    def _compute_loss(self, batch: PolicyBatch, logprobs: Tensor, tokens: TokenBatch) -> Tensor:
        """Return the scalar contribution to the loss of `tokens`, a chunk of `batch`, given `logprobs`, [tokens]."""
        local_batch = batch.local_batch
        if batch.is_on_policy:
            tokens = replace(tokens, old=logprobs.detach())
        losses = self.call_loss(self.policy_loss, "policy_loss", logprobs, tokens)
        if self.reference and self.kl_in_loss:
            # Without the ratio, k3's gradient would be that of the KL in the other direction.
            losses = (
                losses + self.settings.kl * _estimate_reference_kl(logprobs, tokens) * (logprobs - tokens.old).exp()
            )
        if self.importance_cap:
            losses = losses * compute_importance_weights(tokens.old, tokens.sampled, self.importance_cap)
        if self.mean_over == "episodes":
            return (losses / tokens.length).sum() / max(1, local_batch.global_rows)
        denominator = (
            local_batch.trained_tokens
            if self.mean_over == "tokens"
            else local_batch.global_rows * self.settings.max_new_tokens
        )
        return losses.sum() / max(1, denominator)


def _estimate_reference_kl(logprobs: Tensor, tokens: TokenBatch) -> Tensor:
    """Return each token's k3 estimate over the full vocabulary, even if `logprobs` are over the kept sets."""
    return estimate_kl(logprobs if tokens.full_logprobs is None else tokens.full_logprobs, tokens.reference)


def _select_advantage_function(
    default: Callable[[Sequence[float]], list[float]], objective_name: str, settings: TrainSettings
) -> Callable[[Sequence[float]], list[float]]:
    """Return an objective's `default` function, unless `settings` select another baseline or normalization."""
    if settings.normalize_advantages and not settings.leave_one_out_baseline:
        return default
    if default not in (Grpo.advantages, center_rewards):
        raise InputError(
            f"algo: {objective_name} overrides advantages, so leave_one_out_baseline and normalize_advantages "
            "cannot apply."
        )
    normalize = settings.normalize_advantages and default is not center_rewards
    return lambda rewards: compute_group_advantages(rewards, settings.leave_one_out_baseline, normalize)
