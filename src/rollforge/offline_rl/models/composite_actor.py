"""The actor for an action with several categorical parts, or with categorical and continuous ones.

In network units, such an action is its continuous values followed by a one-hot vector for each categorical column.
The parts are independent given the observation.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollforge.offline_rl.models.category_groups import CategoryGroups
from rollforge.offline_rl.models.distributions import (
    INITIAL_LOG_STD,
    LOG_STD_RANGE,
    TanhNormal,
    compute_cloning_target,
    compute_normal_gradients,
    compute_normal_logprob,
    convert_normal_to_gumbel,
)
from rollforge.offline_rl.models.networks import Actor, NetworkConfig
from rollforge.offline_rl.models.scaling import Observation


@dataclass(frozen=True)
class CompositeDistribution:
    """The Gaussian of the continuous values, and the [rows, categories] log-probs of the categories."""

    mean: Tensor
    log_std: Tensor
    category_logprobs: Tensor


class CompositeActor(Actor):
    """Categorical distributions with a Gaussian like `GaussianActor`'s, or like `SquashedActor`'s if `squashed`."""

    def __init__(self, config: NetworkConfig, squashed: bool = False) -> None:
        category_count = sum(config.category_counts)
        continuous_size = config.action_size - category_count
        output_sizes = [continuous_size, continuous_size if squashed else 0, category_count]
        super().__init__(config, sum(output_sizes))
        self.is_squashed = squashed
        self.groups = CategoryGroups(config.category_counts)
        self.part_sizes = [continuous_size, category_count]
        self._output_sizes = output_sizes
        self.log_std = None
        if continuous_size and not squashed:
            self.log_std = nn.Parameter(torch.full((continuous_size,), INITIAL_LOG_STD))

    def get_distribution(self, observation: Observation, temperature: float = 1) -> CompositeDistribution:
        """Return the action distribution for each row of `observation`."""
        mean, log_std, logits = self._split_outputs(self.compute_outputs(observation), observation)
        log_std = functional.hardtanh(log_std, *LOG_STD_RANGE) + math.log(temperature)
        return CompositeDistribution(mean, log_std, self.groups.compute_log_softmax(logits / temperature))

    def get_greedy_action(self, observation: Observation) -> Tensor:
        mean, _, logits = self._split_outputs(self.compute_outputs(observation), observation)
        return torch.cat([mean.tanh() if self.is_squashed else mean, self.groups.select_maxima(logits)], 1)

    def compute_logprob(self, observation: Observation, actions: Tensor, temperature: float = 1) -> Tensor:
        """Return the log-probs of `actions`. A group without a selected category has probability 0."""
        logprobs = self.compute_action_logprob(self.get_distribution(observation, temperature), actions)
        is_complete = actions[:, self.part_sizes[0] :].sum(1) == len(self.groups.counts)
        return logprobs.where(is_complete, -math.inf)

    def compute_cloning_logprob(self, observation: Observation, actions: Tensor) -> Tensor:
        return self.compute_action_logprob(self.get_distribution(observation), actions, to_clone=True)

    def compute_action_logprob(
        self, distribution: CompositeDistribution, actions: Tensor, to_clone: bool = False
    ) -> Tensor:
        """Return the log-prob of `actions` under `distribution`. `to_clone` is as in `TanhNormal.compute_logprob`."""
        values, one_hots = actions.split(self.part_sizes, -1)
        mean, log_std = distribution.mean, distribution.log_std
        if self.is_squashed:
            log_densities = TanhNormal(mean, log_std).compute_logprob(values, to_clone)
        else:
            log_densities = compute_normal_logprob((values - mean) * torch.exp(-log_std), log_std)
        logprobs: Tensor = log_densities + (one_hots * distribution.category_logprobs).sum(-1)
        return logprobs

    def sample_action(self, observation: Observation, noise: Tensor, temperature: float) -> Tensor:
        distribution = self.get_distribution(observation, temperature)
        normal_noise, category_noise = noise.split(self.part_sizes, -1)
        values = distribution.mean + distribution.log_std.exp() * normal_noise
        one_hots = self.sample_categories(distribution.category_logprobs, category_noise)
        return torch.cat([values.tanh() if self.is_squashed else values, one_hots], -1)

    def sample_categories(self, logits: Tensor, noise: Tensor) -> Tensor:
        """Return one-hot samples from `logits` for the standard normal `noise`, of shape [..., rows, categories]."""
        return self.groups.select_maxima(logits + convert_normal_to_gumbel(noise))

    def backpropagate_cloning_loss(self, observation: Observation, actions: Tensor, weights: Tensor) -> None:
        outputs, backward = self._compute_outputs_and_vjp(observation)
        mean, log_std, logits = self._split_outputs(outputs, observation)
        values, one_hots = actions.split(self.part_sizes, 1)
        errors = mean - (compute_cloning_target(values) if self.is_squashed else values)
        mean_gradient, log_std_gradient = compute_normal_gradients(errors, log_std, weights)
        logit_gradient = self.groups.compute_log_softmax(logits).exp_().sub_(one_hots).mul_(weights)
        if self.log_std is None:
            backward(torch.cat([mean_gradient, log_std_gradient, logit_gradient], 1))
        else:
            self.log_std.grad.add_(log_std_gradient.sum(0))  # type: ignore[union-attr]
            backward(torch.cat([mean_gradient, logit_gradient], 1))

    def _split_outputs(self, outputs: Tensor, observation: Observation) -> tuple[Tensor, Tensor, Tensor]:
        """Return the mean, the unclamped log standard deviation and the masked logits."""
        mean, log_std, logits = outputs.squeeze(0).split(self._output_sizes, 1)
        return mean, log_std if self.log_std is None else self.log_std, self.mask_logits(logits, observation)
