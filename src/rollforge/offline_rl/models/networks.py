"""Actor and critic networks. They take scaled observations, and actions as output indices or in -1..1."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from rollforge.offline_rl.data.dataset import MaskLocation
from rollforge.offline_rl.data.spaces import Space
from rollforge.offline_rl.models.distributions import (
    INITIAL_LOG_STD,
    LOG_STD_RANGE,
    TanhNormal,
    compute_cloning_target,
    compute_normal_gradients,
    compute_normal_logprob,
    convert_normal_to_gumbel,
)
from rollforge.offline_rl.models.encoders import CustomEncoder, Encoder
from rollforge.offline_rl.models.memory import (
    HistoryEncoder,
    MemoryConfig,
    MemoryEncoder,
    RecurrentEncoder,
    compute_context_size,
)
from rollforge.offline_rl.models.mlp import Backward, Mlp
from rollforge.offline_rl.models.scaling import Observation

_MASKED_LOGIT = -1e9  # finite, because a final observation may allow no action


@dataclass(frozen=True)
class NetworkConfig:
    """The spaces, sizes and encoder from which every network of a run is built."""

    observation_space: Space
    action_size: int  # the number of discrete actions, or the size of any other action in network units
    is_discrete: bool
    hidden: Sequence[int]
    make_encoder: Callable[[Space], Any] | None = None
    value_range: tuple[float, float] = (-math.inf, math.inf)
    category_counts: tuple[int, ...] = ()  # the number of outputs for each categorical column of a composite action
    mask_location: MaskLocation | None = None  # of the mask's value for each categorical output
    memory: MemoryConfig | None = None

    @property
    def is_composite(self) -> bool:
        """Whether the action is composite and has a categorical part. Without one, it is treated as a single Box."""
        return bool(self.category_counts)

    def build_encoder(self) -> Encoder | CustomEncoder | MemoryEncoder:
        """Return a new encoder: the user's if `make_encoder` is set, or else the default, followed by any memory."""
        space = self.observation_space
        encoder = CustomEncoder(space, self.make_encoder) if self.make_encoder else Encoder(space)
        if self.memory is None:
            return encoder
        context_size = compute_context_size(space, self.action_size)
        if self.memory.history:
            return HistoryEncoder(encoder, context_size, self.memory.history)
        return RecurrentEncoder(encoder, context_size, self.memory.recurrent_size)

    def build_actor(self, squashed: bool = False) -> "Actor":
        """Return the actor for the action space. Continuous values are Gaussian, followed by tanh if `squashed`."""
        if self.is_discrete:
            return CategoricalActor(self)
        if self.is_composite:
            from rollforge.offline_rl.models.composite_actor import CompositeActor  # it imports this module

            return CompositeActor(self, squashed)
        return SquashedActor(self) if squashed else GaussianActor(self)

    def build_critic(self, members: int) -> "DiscreteCritic | Critic":
        """Return an ensemble of `members` Q-functions for the action space."""
        return DiscreteCritic(self, members) if self.is_discrete else Critic(self, members)


class _Network(nn.Module):
    """An encoder followed by an MLP ensemble."""

    def __init__(self, config: NetworkConfig, outputs: int, members: int = 1, extra_input_size: int = 0) -> None:
        super().__init__()
        self.encoder = config.build_encoder()
        self.mlp = Mlp(self.encoder.width + extra_input_size, config.hidden, outputs, members)

    def compute_outputs(self, observation: Observation) -> Tensor:
        """Return the MLP's outputs, with shape [members, rows, outputs]."""
        return self.mlp.forward(self.encoder.forward(observation))

    def _compute_outputs_and_vjp(self, observation: Observation, *extra_inputs: Tensor) -> tuple[Tensor, Backward]:
        """Run `Mlp.compute_outputs_and_vjp` on the features and `extra_inputs`, with autograd on for the encoder."""
        with torch.enable_grad():
            features = self.encoder.forward(observation)
            features = torch.cat([features, *extra_inputs], 1) if extra_inputs else features
        return self.mlp.compute_outputs_and_vjp(features)


class Actor(_Network):
    """Base class of the policy networks. A temperature divides the logits, or multiplies the standard deviation."""

    def __init__(self, config: NetworkConfig, outputs: int, members: int = 1) -> None:
        super().__init__(config, outputs, members)
        self._has_mask = config.mask_location is not None

    def mask_logits(self, logits: Tensor, observation: Observation) -> Tensor:
        """Return `logits`, of shape [..., rows, categories], with probability 0 for those that the mask forbids."""
        return logits.where(observation[-1], _MASKED_LOGIT) if self._has_mask else logits

    def get_greedy_action(self, observation: Observation) -> Tensor:
        """Return the greedy actions, with shape [rows] if discrete, or else [rows, dimensions]."""
        raise NotImplementedError

    def compute_logprob(self, observation: Observation, actions: Tensor, temperature: float = 1) -> Tensor:
        """Return the log-probability or log-density of `actions`, with shape [rows]."""
        raise NotImplementedError

    def compute_logprob_and_vjp(self, observation: Observation, actions: Tensor) -> tuple[Tensor, Backward]:
        """Return the result of `compute_logprob`, and a function that backpropagates a gradient of it."""
        with torch.enable_grad():
            logprobs = self.compute_logprob(observation, actions)
        return logprobs.detach(), logprobs.backward

    def sample_action(self, observation: Observation, noise: Tensor, temperature: float) -> Tensor:
        """Return actions sampled with the standard normal `noise`, of shape [rows, actions or dimensions]."""
        raise NotImplementedError

    def compute_cloning_logprob(self, observation: Observation, actions: Tensor) -> Tensor:
        """Return the log-probs that behavior cloning maximizes, with shape [rows]."""
        return self.compute_logprob(observation, actions)

    def backpropagate_cloning_loss(self, observation: Observation, actions: Tensor, weights: Tensor) -> None:
        """Accumulate the gradient of -sum(weights * cloning log-prob). `weights` has shape [rows or 1, 1]."""
        raise NotImplementedError


class CategoricalActor(Actor):
    """A softmax policy over discrete actions."""

    def __init__(self, config: NetworkConfig, members: int = 1) -> None:
        super().__init__(config, config.action_size, members)

    def compute_logits(self, observation: Observation, temperature: float = 1) -> Tensor:
        """Return the members' mean logits, masked and divided by `temperature`, with shape [rows, actions]."""
        outputs = self.compute_outputs(observation)
        logits = self.mask_logits(outputs.squeeze(0) if self.mlp.members == 1 else outputs.mean(0), observation)
        return logits if temperature == 1 else logits / temperature

    def get_greedy_action(self, observation: Observation) -> Tensor:
        return self.compute_logits(observation).argmax(1)

    def compute_logprob(self, observation: Observation, actions: Tensor, temperature: float = 1) -> Tensor:
        return -functional.cross_entropy(self.compute_logits(observation, temperature), actions, reduction="none")

    def sample_action(self, observation: Observation, noise: Tensor, temperature: float) -> Tensor:
        return (self.compute_logits(observation, temperature) + convert_normal_to_gumbel(noise)).argmax(1)

    def backpropagate_cloning_loss(self, observation: Observation, actions: Tensor, weights: Tensor) -> None:
        logits, backward = self._compute_outputs_and_vjp(observation)
        probabilities = self.mask_logits(logits, observation).softmax(2)
        backward(probabilities.scatter_(2, actions.view(1, -1, 1), -1, reduce="add").mul_(weights))


class GaussianActor(Actor):
    """A Gaussian policy with a state-independent standard deviation.

    A state-dependent one would let the mean underfit the states that are hard to fit.
    """

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, config.action_size)
        self.log_std = nn.Parameter(torch.full((config.action_size,), INITIAL_LOG_STD))

    def get_greedy_action(self, observation: Observation) -> Tensor:
        return self.compute_outputs(observation).squeeze(0)

    def compute_logprob(self, observation: Observation, actions: Tensor, temperature: float = 1) -> Tensor:
        log_std = self._compute_log_std(temperature)
        return compute_normal_logprob((actions - self.get_greedy_action(observation)) * torch.exp(-log_std), log_std)

    def compute_logprob_and_vjp(self, observation: Observation, actions: Tensor) -> tuple[Tensor, Backward]:
        errors, backward = self._compute_errors_and_vjp(observation, actions)
        log_std = self._compute_log_std(1)
        return compute_normal_logprob(errors / log_std.exp(), log_std), lambda gradient: backward(-gradient[:, None])

    def sample_action(self, observation: Observation, noise: Tensor, temperature: float) -> Tensor:
        return self.get_greedy_action(observation) + self._compute_log_std(temperature).exp() * noise

    def backpropagate_cloning_loss(self, observation: Observation, actions: Tensor, weights: Tensor) -> None:
        _, backward = self._compute_errors_and_vjp(observation, actions)
        backward(weights)

    def _compute_errors_and_vjp(self, observation: Observation, actions: Tensor) -> tuple[Tensor, Backward]:
        """Return the means minus `actions`, and a function of `weights` as in `backpropagate_cloning_loss`."""
        means, backpropagate_means = self._compute_outputs_and_vjp(observation)
        errors = means[0] - actions

        def backward(weights: Tensor) -> None:
            mean_gradient, log_std_gradient = compute_normal_gradients(errors, self.log_std, weights)
            self.log_std.grad.add_(log_std_gradient.sum(0))  # type: ignore[union-attr]
            backpropagate_means(mean_gradient)

        return errors, backward

    def _compute_log_std(self, temperature: float) -> Tensor:
        log_std = functional.hardtanh(self.log_std, *LOG_STD_RANGE)  # a clamp, with a one-step gradient
        return log_std if temperature == 1 else log_std + math.log(temperature)


class SquashedActor(Actor):
    """A tanh-Gaussian policy with a state-dependent standard deviation."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, 2 * config.action_size)

    def get_distribution(self, observation: Observation, temperature: float = 1) -> TanhNormal:
        """Return the action distribution for each row of `observation`."""
        mean, log_std = self.compute_outputs(observation).squeeze(0).chunk(2, dim=1)
        log_std = functional.hardtanh(log_std, *LOG_STD_RANGE)
        return TanhNormal(mean, log_std if temperature == 1 else log_std + math.log(temperature))

    def get_greedy_action(self, observation: Observation) -> Tensor:
        return self.get_distribution(observation).mean.tanh()

    def compute_logprob(self, observation: Observation, actions: Tensor, temperature: float = 1) -> Tensor:
        return self.get_distribution(observation, temperature).compute_logprob(actions)

    def sample_action(self, observation: Observation, noise: Tensor, temperature: float) -> Tensor:
        return self.get_distribution(observation, temperature).sample_action(noise)[0]

    def compute_cloning_logprob(self, observation: Observation, actions: Tensor) -> Tensor:
        return self.get_distribution(observation).compute_logprob(actions, to_clone=True)

    def backpropagate_cloning_loss(self, observation: Observation, actions: Tensor, weights: Tensor) -> None:
        outputs, backward = self._compute_outputs_and_vjp(observation)
        means, log_std = outputs.chunk(2, dim=2)
        errors = means - compute_cloning_target(actions)
        backward(torch.cat(compute_normal_gradients(errors, log_std, weights), 2))


class Value(_Network):
    """A state-value function V(s), whose output has shape [rows]."""

    def __init__(self, config: NetworkConfig) -> None:
        super().__init__(config, 1)

    def forward(self, observation: Observation) -> Tensor:
        return self.compute_outputs(observation).view(-1)

    def compute_outputs_and_vjp(self, observation: Observation) -> tuple[Tensor, Backward]:
        """Return the [rows] values and their backward function, as `Mlp.compute_outputs_and_vjp` does."""
        values, backward = self._compute_outputs_and_vjp(observation)
        return values.view(-1), backward


class Critic(_Network):
    """An ensemble of Q-functions for continuous or composite actions."""

    def __init__(self, config: NetworkConfig, members: int) -> None:
        super().__init__(config, 1, members, extra_input_size=config.action_size)

    def forward(self, observation: Observation, actions: Tensor) -> Tensor:
        """Return Q-values of shape [members, ..., rows] for `actions` of shape [..., rows, dimensions]."""
        features = self.encoder.forward(observation).expand(*actions.shape[:-1], -1)
        inputs = torch.cat([features, actions], -1).flatten(0, -2)
        values = self.mlp.forward(inputs, actions.shape[:-2].numel(), actions.shape[-1])
        return values.view(self.mlp.members, *actions.shape[:-1])

    def compute_outputs_and_vjp(self, observation: Observation, actions: Tensor) -> tuple[Tensor, Backward]:
        """Return the [members, rows] Q-values and their backward function."""
        values, backward = self._compute_outputs_and_vjp(observation, actions)
        return values.squeeze(2), backward


class DiscreteCritic(CategoricalActor):
    """An ensemble with one Q-value per discrete action. As an actor, its logits are the members' mean Q-values."""

    def forward(self, observation: Observation, actions: Tensor) -> Tensor:
        return gather_action_values(self.compute_outputs(observation), actions)

    def compute_outputs_and_vjp(self, observation: Observation, actions: Tensor) -> tuple[Tensor, Backward]:
        """Return the [members, rows] Q-values of `actions` and their backward function."""
        values, backward = self._compute_outputs_and_vjp(observation)
        is_taken = actions[:, None] == torch.arange(values.shape[2], device=actions.device)
        return gather_action_values(values, actions), lambda gradient: backward(gradient[..., None] * is_taken)


def gather_action_values(values: Tensor, actions: Tensor) -> Tensor:
    """Select each row's action from `values`, mapping [members, rows, actions] to [members, rows]."""
    return values.gather(2, actions.expand(len(values), -1)[..., None]).squeeze(2)
