"""IQL (Kostrikov et al. 2022, Offline Reinforcement Learning with Implicit Q-Learning), equations 5 to 7.

u           = min_i Qtarget_i(s, a) - V(s)
value loss  = E[|expectile - 1(u < 0)| u^2]
critic loss = sum_i E[(r + gamma V(s') - Q_i(s, a))^2]
loss        = -E[min(exp(beta u), max_weight) log pi(a|s)]

All three losses use the weights from before the update, so V(s) and the target are each computed once.
"""

import torch

from rollforge.algorithms.weighting import compute_advantage_weights
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.learner.objective import MetricSums
from rollforge.offline_rl.algorithms.base import (
    ControlObjective,
    TargetNetwork,
    backpropagate_cloning_loss,
    make_closed_form_phase,
)
from rollforge.offline_rl.models.networks import NetworkConfig, Value
from rollforge.offline_rl.replay_buffer import TransitionBatch


class Iql(ControlObjective):
    """Implicit Q-learning: an expectile value function, Q-function critics and advantage-weighted cloning."""

    def __init__(self, config: NetworkConfig, settings: ControlTrainSettings) -> None:
        self.expectile = settings.expectile
        self.beta = settings.beta
        self.max_weight = settings.max_weight
        # The mean of actions that saturate at a bound lies inside it. Averaging before tanh reduces this bias.
        self.actor = config.build_actor(squashed=True)
        self.value = Value(config)
        self.critic = config.build_critic(settings.critics)
        self.target = TargetNetwork(self.critic)
        self.tau = settings.tau
        phases = [
            make_closed_form_phase(self.critic, self.fit_critic, settings.critic_lr),
            make_closed_form_phase(self.value, self.fit_value, settings.critic_lr),
            make_closed_form_phase(self.actor, self.fit_actor, settings.lr),
        ]
        super().__init__(self.actor, phases, value=self.value, critic=self.critic, target=self.target.network)

    def fit_critic(self, batch: TransitionBatch) -> MetricSums:
        """Accumulate the gradient of the critic loss on `batch`, and return the metrics if its step is logged."""
        targets = torch.addcmul(batch.rewards, batch.discounts, self.value.forward(batch.next_obs))
        values, backward = self.critic.compute_outputs_and_vjp(batch.obs, batch.actions)
        errors = values - targets
        backward(errors * (2 / batch.size))
        if not batch.is_logged:
            return {}
        return {
            "critic_loss": batch.compute_partial_mean(errors.square()),
            "q": batch.compute_partial_mean(values, 1 / len(values)),
        }

    def fit_value(self, batch: TransitionBatch) -> MetricSums:
        """Accumulate the gradient of the expectile loss, and cache the advantages for `fit_actor`."""
        targets = self.target.network.forward(batch.obs, batch.actions).amin(0)
        values, backward = self.value.compute_outputs_and_vjp(batch.obs)
        self._advantages = targets.sub_(values)
        weighted_advantages = torch.where(self._advantages < 0, 1 - self.expectile, self.expectile).mul_(
            self._advantages
        )
        backward(weighted_advantages * (-2 / batch.size))
        return (
            {"value_loss": batch.compute_partial_mean(weighted_advantages * self._advantages)}
            if batch.is_logged
            else {}
        )

    def fit_actor(self, batch: TransitionBatch) -> MetricSums:
        """Accumulate the gradient of the advantage-weighted cloning loss."""
        return backpropagate_cloning_loss(
            self.actor, batch, compute_advantage_weights(self._advantages, self.beta, self.max_weight)
        )

    def after_update(self, step: int) -> None:
        self.target.soft_update(self.tau)
        super().after_update(step)
