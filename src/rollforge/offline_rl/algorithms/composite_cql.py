"""CQL for a composite action: the losses of `ContinuousCql`, with an exact policy gradient for the categorical parts.

A critic's gradient with respect to a one-hot input says little about the other categories. The actor's loss therefore
takes the expectation over each categorical part by enumeration, with the other parts held at one sample (Titsias and
Lazaro-Gredilla 2015, Local Expectation Gradients for Black Box Variational Inference).
"""

import math

import torch
from torch import Tensor

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.offline_rl.algorithms.base import Loss, Scalar, make_autograd_phase
from rollforge.offline_rl.algorithms.cql import CLONING_STAGE, CqlBase, calibrate_values
from rollforge.offline_rl.models.composite_actor import CompositeActor, CompositeDistribution
from rollforge.offline_rl.models.distributions import TanhNormal
from rollforge.offline_rl.models.networks import Critic, NetworkConfig
from rollforge.offline_rl.replay_buffer import TransitionBatch

_TARGET_ENTROPY_FRACTION = 0.3  # of the maximum entropy of the allowed categories


class CompositeCql(CqlBase):
    """CQL on top of SAC for actions with categorical parts. Masked categories are never candidates."""

    actor: CompositeActor

    def __init__(self, config: NetworkConfig, settings: ControlTrainSettings) -> None:
        self.actor = CompositeActor(config, squashed=True)
        self.log_alpha = Scalar(0.0)
        self.continuous_size, self.category_count = self.actor.part_sizes
        phases = [
            make_autograd_phase(self.actor, "loss", self.compute_actor_loss, settings.lr),
            make_autograd_phase(self.log_alpha, "alpha_loss", self.compute_alpha_loss, settings.critic_lr),
        ]
        super().__init__(self.actor, Critic(config, settings.critics), settings, phases, log_alpha=self.log_alpha)

    def compute_critic_loss(self, batch: TransitionBatch) -> Loss:
        """Return the penalized Bellman error. Half of the candidates are uniform, and half come from the policy.

        The policy at the next state proposes none, because it may choose categories that are masked at this one.
        """
        count = math.ceil(1.5 * self.settings.candidates)
        action_size = self.continuous_size + self.category_count
        with torch.no_grad():
            noise = batch.sample_noise("candidates", 2 * count + 1, action_size)
            next_actions = self.actor.sample_action(batch.next_obs, noise[0], 1)
            targets = batch.rewards + batch.discounts * self.target.network(batch.next_obs, next_actions).amin(0)
            distribution = self.actor.get_distribution(batch.obs)
            values, log_densities, one_hots = self._sample_parts(distribution, noise[1 : count + 1])
            policy_logprobs = log_densities + (one_hots * distribution.category_logprobs).sum(2)
            uniform_actions, uniform_logprobs = self._sample_uniform_actions(batch, noise[count + 1 :])
            actions = torch.cat([batch.actions[None], uniform_actions, torch.cat([values, one_hots], 2)])
            logprobs = torch.cat([uniform_logprobs, policy_logprobs])
        q_values = self.critic(batch.obs, actions)  # [critics, 1 + 2 x count, rows]
        soft_maxima = (calibrate_values(q_values[:, 1:], batch, count) - logprobs).logsumexp(1) - math.log(2 * count)
        return self._compute_penalized_loss(batch, q_values[:, 0], soft_maxima, targets)

    def compute_actor_loss(self, batch: TransitionBatch) -> Loss:
        """Return E[alpha log pi(b|s) - min_i Q_i(s, b)] and the entropy, or the cloning loss during `bc_iters`."""
        distribution = self.actor.get_distribution(batch.obs)
        noise = batch.sample_noise("actor", 1, self.continuous_size + self.category_count)[0]
        values, log_densities, one_hots = self._sample_parts(distribution, noise)
        probabilities = distribution.category_logprobs.exp()
        logprobs = log_densities + (probabilities * distribution.category_logprobs).sum(1)
        self._logprobs = logprobs.detach()
        if self.get_stage(batch.step) == CLONING_STAGE:
            action_scores = self.actor.compute_action_logprob(distribution, batch.actions, to_clone=True)
        else:
            self.critic.requires_grad_(False)
            try:
                action_scores = self.critic(batch.obs, torch.cat([values, one_hots], 1)).amin(0)
                advantages = self._compute_category_values(batch, values, one_hots) - action_scores.detach()[:, None]
            finally:  # training continues after a failed graph capture
                self.critic.requires_grad_(True)
            # This term is zero, and has the gradient of the expected Q-value with respect to the logits.
            action_scores = action_scores + ((probabilities - probabilities.detach()) * advantages).sum(1)
        loss = batch.compute_partial_mean(self.log_alpha.value.detach().exp() * logprobs - action_scores)
        return loss, {"entropy": -batch.compute_partial_mean(self._logprobs)}

    def compute_alpha_loss(self, batch: TransitionBatch) -> Loss:
        """Return the SAC temperature loss. The target entropy is -1 for each continuous value, plus the categories'."""
        uniform_logprobs = self._compute_uniform_logprobs(batch)
        max_entropy = -(uniform_logprobs.exp() * uniform_logprobs).sum(1)
        target_entropy = _TARGET_ENTROPY_FRACTION * max_entropy - self.continuous_size
        log_alpha = self.log_alpha.value.expand_as(self._logprobs)
        loss = -batch.compute_partial_mean(log_alpha * (self._logprobs + target_entropy))
        return loss, {"alpha": batch.compute_partial_mean(log_alpha.detach().exp())}

    def _sample_parts(self, distribution: CompositeDistribution, noise: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return reparameterized continuous values, their log-densities, and one-hot categories."""
        normal_noise, category_noise = noise.split(self.actor.part_sizes, -1)
        values, log_densities = TanhNormal(distribution.mean, distribution.log_std).sample_action(normal_noise)
        return (
            values,
            log_densities,
            self.actor.sample_categories(distribution.category_logprobs.detach(), category_noise),
        )

    def _sample_uniform_actions(self, batch: TransitionBatch, noise: Tensor) -> tuple[Tensor, Tensor]:
        """Return uniform samples of the allowed actions for the standard normal `noise`, and their log-probs."""
        normal_noise, category_noise = noise.split(self.actor.part_sizes, 2)
        category_logprobs = self._compute_uniform_logprobs(batch)
        one_hots = self.actor.sample_categories(category_logprobs, category_noise)
        logprobs = (one_hots * category_logprobs).sum(2) + self.continuous_size * math.log(0.5)
        return torch.cat([torch.erf(normal_noise / math.sqrt(2)), one_hots], 2), logprobs

    def _compute_uniform_logprobs(self, batch: TransitionBatch) -> Tensor:
        """Return the [rows, categories] log-probs of the uniform distribution over each group's allowed categories."""
        logits = batch.actions.new_zeros(len(batch.actions), self.category_count)
        return self.actor.groups.compute_log_softmax(self.actor.mask_logits(logits, batch.obs))

    @torch.no_grad()
    def _compute_category_values(self, batch: TransitionBatch, values: Tensor, one_hots: Tensor) -> Tensor:
        """Return the [rows, categories] Q-values of the action with each category in place of its group's sample."""
        group_indices = self.actor.groups.group_indices
        is_same_group = (group_indices[:, None] == group_indices)[:, None]
        replacements = torch.eye(self.category_count, device=one_hots.device)[:, None]
        alternatives = torch.where(is_same_group, replacements, one_hots)
        actions = torch.cat([values.expand(self.category_count, -1, -1), alternatives], 2)
        q_values: Tensor = self.critic(batch.obs, actions)
        return q_values.amin(0).T
