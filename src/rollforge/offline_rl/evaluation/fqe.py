"""Fitted Q evaluation (Le et al. 2019, Batch Policy Learning under Constraints) with a finite horizon.

Each ensemble member is fitted to a different bootstrap of the episodes, so their variance estimates the fit's error.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from rollforge.learner.learner import Learner
from rollforge.learner.objective import MetricSums
from rollforge.offline_rl.algorithms.base import TargetNetwork, make_closed_form_phase
from rollforge.offline_rl.data.dataset import UNKNOWN, OfflineDataset, compute_timesteps, iter_row_blocks
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.mlp import Mlp
from rollforge.offline_rl.models.networks import CategoricalActor
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.scaling import Observation, RewardScaling
from rollforge.offline_rl.replay_buffer import ReplayBuffer
from rollforge.utils.seeds import derive_seed

# The critic's inputs, and the weight of each of its outputs: a value is (critic(inputs) x weights).sum(-1).
type Query = tuple[Tensor, Tensor]

ENSEMBLE_SIZE = 6
_HIDDEN_SIZES = (64, 64)
_BATCH_SIZE = 256
_LEARNING_RATE = 3e-3
_UPDATES_PER_BACKUP = 25
_MIN_UPDATES = 2000
_MAX_UPDATES = 30_000


class Fqe:
    """An ensemble of Q-functions of `policy`, fitted to `dataset`.

    `horizon` is the time limit, or None if episodes end only by termination. `actions` are the logged actions in the
    actor's units.
    """

    def __init__(
        self,
        policy: ControlPolicy,
        dataset: OfflineDataset,
        actions: Tensor,
        gamma: float,
        horizon: int | None,
        temperature: float,
        seed: int,
    ) -> None:
        self.policy = policy
        self.dataset = dataset
        self.actions = actions
        self.gamma = gamma
        self.temperature = temperature
        self.horizon = horizon
        self.seed = seed
        self.timesteps = compute_timesteps(dataset.starts)
        self.device = actions.device
        self.is_discrete = policy.metadata.network_config.is_discrete
        self.action_limits = () if self.is_discrete else policy.get_actor_limits()
        self.replay_buffer = ReplayBuffer(dataset, policy.observations, policy.actions, gamma, 1, self.device)
        ends = dataset.terminated | (self.timesteps + 1 >= (horizon or math.inf))
        self.is_usable = (ends | (dataset.next_rows != UNKNOWN)) & (self.timesteps < (horizon or math.inf))
        self.next_rows = dataset.next_or_current_rows
        finite_horizon_dataset = replace(dataset, terminated=ends)
        self.scaling = RewardScaling.from_dataset(finite_horizon_dataset, gamma)
        self.effective_horizon = min(horizon or int(dataset.lengths.max()), 4 / (1 - gamma) if gamma < 1 else math.inf)
        self.scale = self.scaling.scale * math.sqrt(self.effective_horizon)
        self.rewards = self._to_tensor(
            self.scaling.scale_rewards(finite_horizon_dataset, gamma) / math.sqrt(self.effective_horizon)
        )
        self.discounts = self._to_tensor(gamma * ~ends)
        self.value_range = [bound / math.sqrt(self.effective_horizon) for bound in self.scaling.value_range]
        self.row_bytes = dataset.estimate_row_bytes(
            max(ENSEMBLE_SIZE * sum(_HIDDEN_SIZES), sum(policy.metadata.network_config.hidden))
        )
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(derive_seed(seed, "fqe"))
            inputs, weights = self._build_query(dataset.rows[:1], self.timesteps[:1], actions[:1])
            self.critic = Mlp(inputs.shape[1], _HIDDEN_SIZES, weights.shape[1], ENSEMBLE_SIZE).to(self.device)
        self.target = TargetNetwork(self.critic)
        self.noise_generator = torch.Generator().manual_seed(derive_seed(seed, "fqe noise"))
        self._next_actions: Tensor | None = None
        self.networks: dict[str, nn.Module] = {"critic": self.critic}
        self.phases = [make_closed_form_phase(self.critic, self._fit_critic, _LEARNING_RATE)]
        self.updates = int(np.clip(1.5 * _UPDATES_PER_BACKUP * self.effective_horizon, _MIN_UPDATES, _MAX_UPDATES))

    @torch.no_grad()
    def fit_critic(self, on_update: Callable[[], None]) -> None:
        """Train the ensemble, calling `on_update` after each update."""
        if not self.temperature and len(self.dataset) < self.updates * _BATCH_SIZE:  # cache the next actions
            rows = (self.next_rows[block] for block in iter_row_blocks(len(self.dataset), self.row_bytes))
            self._next_actions = torch.cat(
                [self._get_greedy_action(self.replay_buffer.get_observations(block_rows)) for block_rows in rows]
            )
        learner = Learner(self)
        for update, batch in enumerate(self._iter_batches()):
            learner.run_update(batch, rate=min(1, 2 * (1 - update / self.updates)))
            on_update()

    @torch.no_grad()
    def compute_initial_values(self) -> Array:
        """Return the initial states' values in reward units, with shape [members, episodes]."""
        rows = self.dataset.rows[self.dataset.starts[:-1]]
        queries = (
            self._build_query(rows[block], 0 * rows[block]) for block in iter_row_blocks(len(rows), self.row_bytes)
        )
        values = torch.cat([_compute_values(self.critic, *query) for query in queries], 1)
        return (values.cpu().double() * self.scale + self.scaling.offset).numpy()

    @torch.no_grad()
    def compute_td_errors(self) -> Array:
        """Return r + gamma V(s') - Q(s, a) for each step, averaged over the members, in reward units."""
        errors = np.zeros(len(self.dataset))
        for block in iter_row_blocks(len(self.dataset), self.row_bytes):
            inputs, weights, *outcome = self._gather_transitions(np.arange(block.start, block.stop))
            member_errors = self._compute_targets(self.critic, *outcome) - _compute_values(self.critic, inputs, weights)
            errors[block] = member_errors.mean(0).cpu().numpy()
        return np.where(self.is_usable, errors * self.scale, 0)

    def after_update(self, step: int) -> None:
        """Apply a Polyak update from the critic to the target network."""
        self.target.soft_update(2 / _UPDATES_PER_BACKUP)

    def _iter_batches(self) -> Iterator[tuple[Tensor, ...]]:
        """Yield training batches, gathered a block at a time. The first tensor is the [rows, members] bootstrap
        weights.
        """
        rng = np.random.default_rng(derive_seed(self.seed, "fqe batches"))
        lengths = self.dataset.lengths
        bootstrap_weights = self._to_tensor(
            rng.exponential(size=(ENSEMBLE_SIZE, len(lengths)))
        ).T  # the Bayesian bootstrap
        episodes = np.repeat(np.arange(len(lengths)), lengths)
        usable = np.flatnonzero(self.is_usable)
        for block in iter_row_blocks(self.updates, _BATCH_SIZE * self.row_bytes):
            steps = rng.choice(usable, _BATCH_SIZE * (block.stop - block.start))
            parts = (bootstrap_weights[episodes[steps]], *self._gather_transitions(steps))
            yield from zip(*(part.split(_BATCH_SIZE) for part in parts), strict=True)

    def _fit_critic(self, batch: tuple[Tensor, ...]) -> MetricSums:
        """Accumulate the gradient of the mean squared Bellman error, weighted by each episode's bootstrap weight."""
        bootstrap_weights, inputs, weights, *outcome = batch
        outputs, backward = self.critic.compute_outputs_and_vjp(inputs)
        errors = (outputs * weights).sum(2).sub_(self._compute_targets(self.target.network, *outcome))
        backward(errors.mul_(bootstrap_weights.T).mul_(2 / errors.numel())[..., None] * weights)
        return {}

    def _gather_transitions(self, steps: Array) -> tuple[Tensor, ...]:
        """Return each step's query, reward, discount and next-state query, as one flat tuple."""
        query = self._build_query(self.dataset.rows[steps], self.timesteps[steps], self.actions[steps])
        actions = None if self._next_actions is None else self._next_actions[steps]
        next_query = self._build_query(self.next_rows[steps], self.timesteps[steps] + 1, actions)
        return *query, self.rewards[steps], self.discounts[steps], *next_query

    def _compute_targets(
        self, critic: Mlp, rewards: Tensor, discounts: Tensor, inputs: Tensor, weights: Tensor
    ) -> Tensor:
        return torch.addcmul(rewards, discounts, _compute_values(critic, inputs, weights).clamp_(*self.value_range))

    def _build_query(self, rows: Array, timesteps: Array, actions: Tensor | None = None) -> Query:
        """Return the critic's inputs and output weights for the observations at `rows`.

        `actions` defaults to the policy's: the expectation over discrete actions, or one sample of a continuous action.
        """
        observation = self.replay_buffer.get_observations(rows)
        actor = self.policy.actor
        size = self.policy.actions.size
        # The state is the actor's features and the discounted fraction of the horizon that remains.
        limit = self.horizon or 1
        steps_left = limit - timesteps if self.horizon else np.ones_like(timesteps)
        if self.gamma == 1:
            remaining_fraction = steps_left / limit
        else:
            remaining_fraction = (1 - self.gamma ** np.maximum(steps_left, 0)) / (1 - self.gamma**limit)
        state = torch.cat([actor.encoder(observation), self._to_tensor(4 * remaining_fraction - 3)[:, None]], 1)
        if actions is None and not self.temperature:
            actions = self._get_greedy_action(observation)
        elif actions is None and isinstance(actor, CategoricalActor):
            return state, functional.pad(actor.compute_logits(observation, self.temperature).softmax(1), (0, 1))
        elif actions is None:
            noise = torch.randn(len(rows), size, generator=self.noise_generator).to(self.device)
            actions = actor.sample_action(observation, noise, self.temperature)
        if self.is_discrete:  # the last output is for any action that the policy does not have
            return state, functional.one_hot(actions, size + 1).float()
        return torch.cat([state, actions.clamp(*self.action_limits)], 1), state.new_ones(len(rows), 1)

    def _get_greedy_action(self, observation: Observation) -> Tensor:
        actions = self.policy.get_greedy_action(observation)
        return actions if self.is_discrete else actions.clamp(-1, 1)

    def _to_tensor(self, values: Array) -> Tensor:
        return torch.from_numpy(values.astype(np.float32)).to(self.device)


def _compute_values(critic: Mlp, inputs: Tensor, weights: Tensor) -> Tensor:
    """Return the critic's values for a query, with shape [members, rows]."""
    return (critic.forward(inputs) * weights).sum(2)
