"""REINFORCE++ (Hu 2025): PPO's clipped loss without a critic.

Each token's reward is -kl * (log-prob - reference log-prob), and the last token also gets the episode's reward. A
token's advantage is its return, whitened over the step. With groups, the group's mean reward is subtracted first.
"""

from collections.abc import Sequence

from torch import Tensor

from rollforge.algorithms.advantages import center_rewards, compute_gae, compute_shaped_reward
from rollforge.algorithms.base import AllReduceSum
from rollforge.algorithms.grpo import Grpo
from rollforge.algorithms.token_batch import PolicyBatch
from rollforge.config.train import TrainSettings
from rollforge.learner.batching import LocalBatch
from rollforge.types import Episode


class ReinforcePlusPlus(Grpo):
    """The REINFORCE++ objective, and the base class of `Ppo`."""

    accepts_token_advantages = False  # it derives them from the episode's reward
    kl_in_loss = False
    advantages = staticmethod(center_rewards)

    @classmethod
    def assign_advantages(cls, episodes: Sequence[Episode], settings: TrainSettings) -> None:
        """Set each episode's `advantage` to its shaped reward, centered within its group if there is no critic."""
        if settings.group_size > 1 and not settings.algorithm_spec.has_critic:
            super().assign_advantages(episodes, settings)
            return
        for episode in episodes:  # the baseline is per token: the step's mean, or the critic's value
            episode.advantage = compute_shaped_reward(episode, settings)

    @classmethod
    def needs_a_pass(cls, episode: Episode, settings: TrainSettings) -> bool:
        """Return True for every `episode`, because whitening can make a zero advantage nonzero."""
        return True

    def prepare_batches(self, local_batches: Sequence[LocalBatch], all_reduce_sum: AllReduceSum) -> list[PolicyBatch]:
        """Return GRPO's batches with per-token advantages, whitened over all minibatches and ranks."""
        batches = super().prepare_batches(local_batches, all_reduce_sum)
        raw_advantages = [self.compute_token_advantages(batch).double() for batch in batches]
        token_count, advantage_sum = all_reduce_sum(
            [sum(map(len, raw_advantages)), sum(float(advantages.sum()) for advantages in raw_advantages)]
        )
        mean = advantage_sum / max(1, token_count)
        (square_sum,) = all_reduce_sum(
            [sum(float((advantages - mean).square().sum()) for advantages in raw_advantages)]
        )
        std = max(square_sum / max(1, token_count), 1e-8) ** 0.5
        for batch, advantages in zip(batches, raw_advantages, strict=True):
            batch.tokens.advantage = ((advantages - mean) / std).float()
        return batches

    def compute_token_advantages(self, batch: PolicyBatch) -> Tensor:
        """Return each token's advantage before whitening, [trained_tokens]."""
        return self.estimate_advantages(batch, batch.tokens.sampled * 0, gae_lambda=1)

    def estimate_advantages(self, batch: PolicyBatch, values: Tensor, gae_lambda: float) -> Tensor:
        """Return GAE advantages, [trained_tokens], from the KL-penalized rewards and `values`, [trained_tokens]."""
        tokens = batch.tokens
        is_last = tokens.episode.diff(append=tokens.episode[-1:] + 1) != 0
        rewards = tokens.advantage * is_last - self.settings.kl * batch.compute_reference_log_ratios()
        arrays = (tensor.numpy(force=True) for tensor in (rewards, values, is_last))
        advantages = compute_gae(*arrays, gamma=self.settings.gamma, gae_lambda=gae_lambda)
        return self.to_float_tensor(advantages)
