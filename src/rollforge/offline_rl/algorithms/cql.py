"""CQL(H) (Kumar et al. 2020, Conservative Q-Learning for Offline Reinforcement Learning), equation 4.

gap_i       = E[logsumexp_c Q_i(s, c) - Q_i(s, a)]
critic loss = sum_i (E[(r + gamma next value - Q_i(s, a))^2] + k cql_weight gap_i)

k is 1 or, with the Lagrangian (appendix F), a multiplier that rises while the mean gap is above `lagrange_threshold`.
For the first `bc_iters` updates, the policy is trained by behavior cloning only.

Online batches have Monte Carlo returns G. The logsumexp then takes max(Q_i(s, c), G) for the policy's candidates, so
that the penalty pushes no value below the behavior's (Nakamoto et al. 2023, Cal-QL).
"""

import math
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.learner.objective import MetricSums, Phase
from rollforge.offline_rl.algorithms.base import ControlObjective, Loss, Scalar, TargetNetwork, make_autograd_phase
from rollforge.offline_rl.models.networks import (
    Actor,
    Critic,
    DiscreteCritic,
    NetworkConfig,
    SquashedActor,
    gather_action_values,
)
from rollforge.offline_rl.replay_buffer import TransitionBatch

_LOG_MULTIPLIER_RANGE = (-20.0, math.log(1e6))
CLONING_STAGE = 0
_Q_LEARNING_STAGE = 1


def build_cql_objective(config: NetworkConfig, settings: ControlTrainSettings) -> ControlObjective:
    """Return the CQL objective for the action space: `DiscreteCql`, `ContinuousCql` or `CompositeCql`."""
    if config.is_composite:
        from rollforge.offline_rl.algorithms.composite_cql import CompositeCql  # it imports this module

        return CompositeCql(config, settings)
    return DiscreteCql(config, settings) if config.is_discrete else ContinuousCql(config, settings)


def calibrate_values(values: Tensor, batch: TransitionBatch, first_candidate: int) -> Tensor:
    """Bound `values`, [critics, candidates, rows], below by any returns of `batch`, from `first_candidate` on."""
    if batch.returns is None:
        return values
    return torch.cat([values[:, :first_candidate], values[:, first_candidate:].maximum(batch.returns)], 1)


class CqlBase(ControlObjective):
    """The conservative penalty, Lagrange multiplier and target network that all CQL variants use."""

    needs_autograd = True

    def __init__(
        self,
        actor: Actor,
        critic: Critic | DiscreteCritic,
        settings: ControlTrainSettings,
        actor_phases: Sequence[Phase] = (),
        **extra_networks: nn.Module,
    ) -> None:
        self.settings = settings
        self.critic = critic
        self.target = TargetNetwork(critic)
        self.log_multiplier = Scalar(0.0, learned=settings.lagrangian)
        lr = settings.critic_lr
        loss_name = "critic_loss" if actor_phases else "loss"
        phases = [make_autograd_phase(critic, loss_name, self.compute_critic_loss, lr)]
        if settings.lagrangian:
            phases += [
                make_autograd_phase(
                    self.log_multiplier, "multiplier_loss", self.compute_multiplier_loss, lr, self._clamp_multiplier
                )
            ]
        extra_networks |= {"critic": critic, "target": self.target.network, "log_multiplier": self.log_multiplier}
        super().__init__(actor, [*phases, *actor_phases], **extra_networks)

    def get_stage(self, step: int) -> int:
        return CLONING_STAGE if step <= self.settings.bc_iters else _Q_LEARNING_STAGE

    def compute_critic_loss(self, batch: TransitionBatch) -> Loss:
        """Return the Bellman error plus the conservative penalty, and the critic's metrics."""
        raise NotImplementedError

    def _compute_penalized_loss(
        self, batch: TransitionBatch, values: Tensor, soft_maxima: Tensor, targets: Tensor | None
    ) -> Loss:
        """Return the weighted conservative gap, plus the Bellman error if `targets` is given, and the metrics.

        `values` and `soft_maxima` have shape [critics, rows], and `targets` has shape [rows].
        """
        gaps = soft_maxima - values
        self._gaps = gaps.detach().mean(0)
        loss = self.log_multiplier.value.detach().exp() * self.settings.cql_weight * batch.compute_partial_mean(gaps)
        if targets is not None:
            loss = loss + batch.compute_partial_mean((values - targets).square())
        return loss, {
            "q": batch.compute_partial_mean(values.detach()) / len(values),
            "gap": batch.compute_partial_mean(self._gaps),
        }

    def compute_multiplier_loss(self, batch: TransitionBatch) -> Loss:
        """Return the dual loss, which raises the multiplier while the gap exceeds `lagrange_threshold`."""
        multiplier = self.log_multiplier.value.exp().expand_as(self._gaps)
        excess = self._gaps - self.settings.lagrange_threshold
        return -batch.compute_partial_mean(multiplier * excess), {
            "multiplier": batch.compute_partial_mean(multiplier.detach())
        }

    def _clamp_multiplier(self, _: MetricSums) -> None:
        self.log_multiplier.value.detach().clamp_(*_LOG_MULTIPLIER_RANGE)

    def after_update(self, step: int) -> None:
        self.target.soft_update(self.settings.tau)
        super().after_update(step)


class ContinuousCql(CqlBase):
    """CQL on top of SAC, without entropy in the backup. Importance sampling estimates the logsumexp (appendix F)."""

    actor: SquashedActor

    def __init__(self, config: NetworkConfig, settings: ControlTrainSettings) -> None:
        self.actor = SquashedActor(config)
        self.log_alpha = Scalar(0.0)
        self.action_dim = config.action_size
        phases = [
            make_autograd_phase(self.actor, "loss", self.compute_actor_loss, settings.lr),
            make_autograd_phase(self.log_alpha, "alpha_loss", self.compute_alpha_loss, settings.critic_lr),
        ]
        super().__init__(self.actor, Critic(config, settings.critics), settings, phases, log_alpha=self.log_alpha)

    def compute_critic_loss(self, batch: TransitionBatch) -> Loss:
        candidate_count = self.settings.candidates
        self._action_distribution = self.actor.get_distribution(batch.obs)
        with torch.no_grad():
            noise = batch.sample_noise("candidates", 2 * candidate_count + 1, self.action_dim)
            current_actions, current_logprobs = self._action_distribution.sample_action(noise[:candidate_count])
            next_actions, next_logprobs = self.actor.get_distribution(batch.next_obs).sample_action(
                noise[candidate_count:]
            )
            uniform = batch.sample_noise("uniform", candidate_count, self.action_dim, uniform=True)
            targets = batch.rewards + batch.discounts * self.target.network(batch.next_obs, next_actions[0]).amin(0)
            actions = torch.cat([batch.actions[None], uniform, current_actions, next_actions[1:]])
            uniform_logprobs = torch.full_like(current_logprobs, self.action_dim * math.log(0.5))
            logprobs = torch.cat([uniform_logprobs, current_logprobs, next_logprobs[1:]])
        values = self.critic(batch.obs, actions)  # [critics, 1 + 3 x count, rows], all at s
        candidate_values = calibrate_values(values[:, 1:], batch, candidate_count)
        soft_maxima = (candidate_values - logprobs).logsumexp(1) - math.log(3 * candidate_count)
        return self._compute_penalized_loss(batch, values[:, 0], soft_maxima, targets)

    def compute_actor_loss(self, batch: TransitionBatch) -> Loss:
        """Return E[alpha log pi(b|s) - min_i Q_i(s, b)] for b sampled from pi, and the entropy.

        During the first `bc_iters` updates, log pi(a|s) of the logged action replaces the Q-value.
        """
        distribution = self._action_distribution
        del self._action_distribution  # retained autograd nodes would tie the next update to this CUDA stream
        actions, logprobs = distribution.sample_action(batch.sample_noise("actor", 1, self.action_dim)[0])
        self._logprobs = logprobs.detach()
        if self.get_stage(batch.step) == CLONING_STAGE:
            action_scores = distribution.compute_logprob(batch.actions, to_clone=True)
        else:
            self.critic.requires_grad_(False)
            try:
                action_scores = self.critic(batch.obs, actions).amin(0)
            finally:  # training continues after a failed graph capture
                self.critic.requires_grad_(True)
        loss = batch.compute_partial_mean(self.log_alpha.value.detach().exp() * logprobs - action_scores)
        return loss, {"entropy": -batch.compute_partial_mean(self._logprobs)}

    def compute_alpha_loss(self, batch: TransitionBatch) -> Loss:
        """Return the SAC temperature loss, whose target entropy is minus the action dimension."""
        log_alpha = self.log_alpha.value.expand_as(self._logprobs)
        return -batch.compute_partial_mean(log_alpha * (self._logprobs - self.action_dim)), {
            "alpha": batch.compute_partial_mean(log_alpha.detach().exp())
        }


class DiscreteCql(CqlBase):
    """CQL on top of Double DQN.

    The gap alone is the cloning loss of softmax(Q), so the first `bc_iters` updates omit the Bellman error.
    """

    actor: DiscreteCritic

    def __init__(self, config: NetworkConfig, settings: ControlTrainSettings) -> None:
        self.actor = DiscreteCritic(config, settings.critics)
        super().__init__(self.actor, self.actor, settings)

    def compute_critic_loss(self, batch: TransitionBatch) -> Loss:
        targets = None
        if self.get_stage(batch.step) == _Q_LEARNING_STAGE:
            with torch.no_grad():
                next_values = self.target.network(batch.next_obs, self.actor.get_greedy_action(batch.next_obs))
                targets = batch.rewards + batch.discounts * next_values.amin(0)
        values = self.critic.compute_outputs(batch.obs)
        soft_maxima = self.actor.mask_logits(calibrate_values(values.mT, batch, 0).mT, batch.obs).logsumexp(2)
        return self._compute_penalized_loss(batch, gather_action_values(values, batch.actions), soft_maxima, targets)
