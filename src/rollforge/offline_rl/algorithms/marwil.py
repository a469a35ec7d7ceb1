"""MARWIL (Wang et al. 2018, Exponentially Weighted Imitation Learning for Batched Historical Data).

A          = R - V(s), where R is the discounted return to the episode's end, plus the value there if it was truncated
value loss = E[A^2] / 2
loss       = -E[min(exp(beta A / c), max_weight) log pi(a|s)], where c^2 is a moving average of A^2
"""

import torch

from rollforge.algorithms.weighting import RunningNorm, compute_advantage_weights
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.learner.objective import MetricSums
from rollforge.offline_rl.algorithms.base import (
    ControlObjective,
    Schedule,
    backpropagate_cloning_loss,
    make_closed_form_phase,
)
from rollforge.offline_rl.models.networks import NetworkConfig, Value
from rollforge.offline_rl.replay_buffer import TransitionBatch


class Marwil(ControlObjective):
    """Behavior cloning weighted by the exponential of the normalized Monte Carlo advantage."""

    lookahead = None

    def __init__(self, config: NetworkConfig, settings: ControlTrainSettings) -> None:
        self.beta = settings.beta
        self.max_weight = settings.max_weight
        self.value_range = config.value_range
        self.actor = config.build_actor()
        self.value = Value(config)
        self.norm = RunningNorm()
        phases = [
            make_closed_form_phase(self.value, self.fit_value, settings.critic_lr, after=self._update_norm),
            make_closed_form_phase(self.actor, self.fit_actor, settings.lr),
        ]
        super().__init__(self.actor, phases, value=self.value, norm=self.norm)
        self._step_count = Schedule(float)
        self.schedules.append(self._step_count)

    def fit_value(self, batch: TransitionBatch) -> MetricSums:
        """Accumulate the gradient of the value loss, and cache the advantages for `fit_actor`."""
        # V is never trained at an episode's final observation, so the bootstrap could diverge without the clamp.
        bootstrap_values = self.value.forward(batch.next_obs).clamp_(*self.value_range)
        if batch.next_indices is not None:
            bootstrap_values = bootstrap_values[batch.next_indices]
        returns = torch.addcmul(batch.rewards, batch.discounts, bootstrap_values)
        values, backward = self.value.compute_outputs_and_vjp(batch.obs)
        self._advantages = returns.sub_(values)
        self._step = self._step_count.get_value(batch.step)
        backward(self._advantages / -batch.size)
        metrics = {"value_loss": self._advantages.dot(self._advantages) / (2 * batch.size)}
        return metrics | {"value": batch.compute_partial_mean(values)} if batch.is_logged else metrics

    def fit_actor(self, batch: TransitionBatch) -> MetricSums:
        """Accumulate the gradient of the advantage-weighted cloning loss."""
        weights = compute_advantage_weights(self._advantages / self.norm.forward(), self.beta, self.max_weight)
        return backpropagate_cloning_loss(self.actor, batch, weights)

    def _update_norm(self, metrics: MetricSums) -> None:
        self.norm.update_average(2 * metrics["value_loss"], self._step)
