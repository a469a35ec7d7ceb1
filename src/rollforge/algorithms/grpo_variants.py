"""Variants of GRPO. Their default settings, such as clipping ranges, are in `registry`."""

from collections import defaultdict
from collections.abc import Sequence

from torch import Tensor

from rollforge.algorithms.advantages import (
    center_rewards,
    compute_decoupled_advantages,
    compute_leave_one_out_advantages,
)
from rollforge.algorithms.base import AllReduceSum, sum_by_index
from rollforge.algorithms.grpo import Grpo
from rollforge.algorithms.losses import compute_importance_weights, compute_sequence_ratio
from rollforge.algorithms.token_batch import PolicyBatch, TokenBatch
from rollforge.config.train import TrainSettings
from rollforge.learner.batching import LocalBatch
from rollforge.types import Episode


class DrGrpo(Grpo):
    """Dr. GRPO (Liu et al. 2025): no division by the group's standard deviation or by completion length."""

    advantages = staticmethod(center_rewards)
    mean_over = "limit"


class Dapo(Grpo):
    """DAPO (Yu et al. 2025). Clip-higher, dynamic sampling and overlong shaping are settings that it enables."""


class Gspo(Grpo):
    """GSPO (Zheng et al. 2025): one importance ratio per episode, the geometric mean of its token ratios."""

    mean_over = "episodes"
    needs_full_episodes = True

    def policy_loss(self, logprobs: Tensor, tokens: TokenBatch) -> Tensor:
        """Return the clipped loss of the length-normalized sequence ratio, [tokens]."""
        return self.compute_clipped_loss(compute_sequence_ratio(logprobs, tokens, power=1 / tokens.length), tokens)


class Cispo(Grpo):
    """CISPO (MiniMax-M1, 2025): the ratio is a capped, detached weight, so clipping never zeroes a gradient."""

    def policy_loss(self, logprobs: Tensor, tokens: TokenBatch) -> Tensor:
        """Return `-min(ratio, ratio_cap) * advantage * logprobs`, [tokens], with no gradient through the ratio."""
        return -compute_importance_weights(logprobs, tokens.old, self.settings.ratio_cap) * tokens.advantage * logprobs


class Gdpo(Grpo):
    """GDPO (Liu et al. 2026): each named reward is normalized separately, so its scale has no effect."""

    @classmethod
    def assign_advantages(cls, episodes: Sequence[Episode], settings: TrainSettings) -> None:
        """Set each episode's `advantage` from its named rewards and `settings.reward_weights`."""
        for episode, advantage in zip(episodes, compute_decoupled_advantages(episodes, settings), strict=True):
            episode.advantage = advantage


class Rloo(Grpo):
    """RLOO (Ahmadian et al. 2024): one action per completion, a leave-one-out baseline, and the KL in the reward."""

    advantages = staticmethod(compute_leave_one_out_advantages)
    mean_over = "episodes"
    kl_in_loss = False
    needs_full_episodes = True

    def policy_loss(self, logprobs: Tensor, tokens: TokenBatch) -> Tensor:
        """Return the clipped loss of the sequence ratio, which is the product of the token ratios, [tokens]."""
        return self.compute_clipped_loss(compute_sequence_ratio(logprobs, tokens, power=1), tokens)

    def prepare_batches(self, local_batches: Sequence[LocalBatch], all_reduce_sum: AllReduceSum) -> list[PolicyBatch]:
        """Return GRPO's batches, with the sequence-level KL penalty subtracted from the advantages."""
        batches = super().prepare_batches(local_batches, all_reduce_sum)
        if not self.reference:
            return batches
        # The leave-one-out baseline is linear, so the KL penalty's advantage can be computed separately.
        for batch in batches:
            tokens = batch.tokens
            samples = batch.local_batch.episodes
            kls = sum_by_index(tokens.episode, batch.compute_reference_log_ratios(), len(samples)).tolist()
            kls_by_group = defaultdict(list)
            for sample, kl in zip(samples, kls, strict=True):
                kls_by_group[sample.group].append(kl)
            advantages_by_group = {
                group: iter(compute_leave_one_out_advantages(group_kls)) for group, group_kls in kls_by_group.items()
            }
            kl_advantages = self.to_float_tensor([next(advantages_by_group[sample.group]) for sample in samples])
            tokens.advantage -= self.settings.kl * kl_advantages[tokens.episode]
        return batches
