"""PPO (Schulman et al. 2017, Proximal Policy Optimization Algorithms), for fine-tuning a cloned policy.

loss       = -E[min(ratio A, clip(ratio, 1 - 0.2, 1 + 0.2) A)], where A is the normalized GAE advantage
value loss = E[(V(s) - lambda-return)^2] / 2

A cloned policy is often nearly deterministic, and has no value function. So the value function is fitted before the
first policy update, to the cloned dataset and then to the first round, and the policy's learning rate follows the KL
divergence that a round causes.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.learner.learner import Learner
from rollforge.learner.objective import MetricSums
from rollforge.offline_rl.algorithms.base import ControlObjective, Scalar, make_closed_form_phase
from rollforge.offline_rl.data.dataset import compute_discounted_sums
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.networks import NetworkConfig, Value
from rollforge.offline_rl.models.scaling import Observation, RewardScaling
from rollforge.offline_rl.replay_buffer import ReplayBuffer, copy_to_device
from rollforge.utils.seeds import derive_seed

_CLIP_RANGE = 0.2
_VALUE_WARMUP_PASSES = 3
_MAX_PRETRAINING_UPDATES = 1000
_PRETRAINING_EPOCHS = 2
_PRETRAINING_SEGMENT_STEPS = 100
_INITIAL_LR_FRACTION = 0.1
_LR_ADAPTATION_FACTOR = 1.5
_MAX_HORIZON = 1000
_VALUE_PHASE = 0
_ACTOR_PHASE = 1


@dataclass(frozen=True)
class PpoBatch:
    """Rows of a round. `size` is the number of rows on all learners."""

    obs: Observation
    actions: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    value_targets: Tensor
    size: int

    def select_rows(self, rows: Tensor, size: int) -> "PpoBatch":
        """Return `rows`, as one learner's part of a batch of `size` rows."""
        return PpoBatch(
            obs=[tensor[rows] for tensor in self.obs],
            actions=self.actions[rows],
            old_logprobs=self.old_logprobs[rows],
            advantages=self.advantages[rows],
            value_targets=self.value_targets[rows],
            size=size,
        )


class Ppo:
    """Trains the actor of `objective` on each round's transitions, with a new value function and new optimizers."""

    def __init__(
        self,
        objective: ControlObjective,
        config: NetworkConfig,
        settings: ControlTrainSettings,
        process_group: ProcessGroupContext,
        logged_buffer: ReplayBuffer | None = None,
    ) -> None:
        self._logged_buffer = logged_buffer
        self._settings = settings
        self._process_group = process_group
        self._average = objective.average
        self.actor = objective.actor
        self.actor.load_state_dict(objective.average.network.state_dict())
        if (log_std := getattr(self.actor, "log_std", None)) is not None:
            log_std.detach().clamp_(min=math.log(settings.exploration_std))
        with torch.random.fork_rng([]):
            torch.default_generator.manual_seed(derive_seed(settings.seed, "ppo weights"))
            self.value = Value(config).to(process_group.device.torch_device)
        self._lr_fraction = Scalar(_INITIAL_LR_FRACTION, learned=False)
        self._update_counts = nn.ParameterList([nn.Parameter(torch.zeros(2, dtype=torch.int64), requires_grad=False)])
        self.networks: dict[str, nn.Module] = {
            "actor": self.actor,
            "average": objective.average.network,
            "ppo_value": self.value,
            "ppo_lr_fraction": self._lr_fraction,
            "ppo_update_counts": self._update_counts,
        }
        self.phases = [
            make_closed_form_phase(self.value, self.fit_value, settings.critic_lr),
            make_closed_form_phase(self.actor, self.fit_actor, settings.lr),
        ]
        self.learner = Learner(self, process_group)

    def pretrain_value(self, logged_buffer: ReplayBuffer) -> None:
        """Fit the value function to the lambda-returns of the cloned dataset, on round-sized samples of segments.

        It takes about as many updates as cloning did, up to _MAX_PRETRAINING_UPDATES.
        """
        settings = self._settings
        rng = np.random.default_rng(derive_seed(settings.seed, "value pretraining"))
        step_count = len(logged_buffer.dataset)
        segment_count = math.ceil(settings.steps_per_round / _PRETRAINING_SEGMENT_STEPS)
        while self._update_counts[0][_VALUE_PHASE] < min(settings.steps, _MAX_PRETRAINING_UPDATES):
            segments = rng.integers(step_count, size=(segment_count, 1)) + np.arange(_PRETRAINING_SEGMENT_STEPS)
            batch = self.build_batch(logged_buffer, segments.ravel() % step_count)
            for minibatch in islice(self._iter_minibatches(batch, _PRETRAINING_EPOCHS), settings.steps):
                self._run_phase(_VALUE_PHASE, minibatch, 1)

    def run_round(self, buffer: ReplayBuffer, new_step_count: int) -> MetricSums:
        """Train on the latest `new_step_count` transitions of `buffer`, and return the last update's metrics."""
        settings = self._settings
        dataset = buffer.dataset
        steps = np.flatnonzero(dataset.rows // 2 >= len(dataset) - new_step_count)
        if not self._update_counts[0][_VALUE_PHASE]:
            logged = self._logged_buffer
            if logged and logged.dataset.rewards.any() and not logged.dataset.is_shuffled:
                self.pretrain_value(replace(logged, lookahead=1, fixed_reward_scaling=buffer.reward_scaling))
            for _ in range(_VALUE_WARMUP_PASSES):
                for minibatch in self._iter_minibatches(self.build_batch(buffer, steps), settings.epochs_per_round):
                    self._run_phase(_VALUE_PHASE, minibatch, 1)
        lr_fraction = float(self._lr_fraction.value)
        metrics: dict[str, float | Tensor] = {}
        update_count = 0
        is_actor_stopped = False
        for minibatch in self._iter_minibatches(self.build_batch(buffer, steps), settings.epochs_per_round):
            metrics |= self._run_phase(_VALUE_PHASE, minibatch, 1)
            if not is_actor_stopped:
                metrics |= self._run_phase(_ACTOR_PHASE, minibatch, lr_fraction)
                is_actor_stopped = bool(metrics["kl"] > 2 * settings.target_kl)
            update_count += 1
        if is_actor_stopped:
            self._lr_fraction.value.div_(_LR_ADAPTATION_FACTOR)
        elif metrics["kl"] < settings.target_kl / 2:
            self._lr_fraction.value.mul_(_LR_ADAPTATION_FACTOR).clamp_(max=1)
        self.after_update(self.learner.updates_begun)
        counts = {"updates": update_count, "rows": settings.epochs_per_round * len(steps)}
        return metrics | counts | {"lr": settings.lr * lr_fraction}

    @torch.no_grad()
    def build_batch(self, buffer: ReplayBuffer, steps: Array) -> PpoBatch:
        """Return all of `steps`, with advantages under the current weights. GAE stops at a gap in `steps`."""
        dataset = buffer.dataset
        obs = buffer.get_step_observations(steps)
        actions = buffer.action_scaler.to_network(copy_to_device(dataset.actions[steps], buffer.torch_device))
        rewards, discounts = buffer.get_rewards_and_discounts(steps)
        values = self.value.forward(obs)
        errors = rewards + discounts * self.value.forward(buffer.get_next_observations(steps)) - values
        episode_ends = dataset.starts[np.searchsorted(dataset.starts, steps, "right")] - 1
        last_rows = np.flatnonzero((steps == episode_ends) | (np.diff(steps, append=-1) != 1))
        steps_left = np.repeat(last_rows + 1, np.diff(last_rows, prepend=-1)) - np.arange(len(steps))
        decay = self._settings.gamma * self._settings.gae_lambda
        advantages = values.new_tensor(compute_discounted_sums(errors.cpu().numpy(), steps_left, decay))
        return PpoBatch(
            obs=obs,
            actions=actions,
            old_logprobs=self.actor.compute_logprob(obs, actions),
            advantages=(advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8),
            value_targets=values + advantages,
            size=len(steps),
        )

    def fit_value(self, batch: PpoBatch) -> MetricSums:
        """Accumulate the gradient of the value loss, and return this learner's term of it."""
        values, backward = self.value.compute_outputs_and_vjp(batch.obs)
        errors = values - batch.value_targets
        backward(errors / batch.size)
        return {"value_loss": errors.dot(errors) / (2 * batch.size)}

    def fit_actor(self, batch: PpoBatch) -> MetricSums:
        """Accumulate the gradient of the clipped loss, whose derivative by a log-prob is `-ratio * A`, or 0."""
        logprobs, backward = self.actor.compute_logprob_and_vjp(batch.obs, batch.actions)
        log_ratios = logprobs - batch.old_logprobs
        ratios = log_ratios.exp()
        unclipped = ratios * batch.advantages
        clipped = ratios.clamp(1 - _CLIP_RANGE, 1 + _CLIP_RANGE) * batch.advantages
        backward(unclipped.where(unclipped <= clipped, 0) / -batch.size)
        return {
            "loss": torch.minimum(unclipped, clipped).sum() / -batch.size,
            "kl": (ratios - 1 - log_ratios).sum() / batch.size,
        }

    def after_update(self, step: int) -> None:
        """Move the exported policy, an average over rounds, halfway to the actor."""
        self._average.soft_update(0.5)

    def _iter_minibatches(self, batch: PpoBatch, epoch_count: int) -> Iterator[PpoBatch]:
        """Yield this learner's rows of each minibatch of `epoch_count` shuffled epochs."""
        settings = self._settings
        rng = np.random.default_rng(derive_seed(settings.seed, "ppo", int(self._update_counts[0][_VALUE_PHASE])))
        for _ in range(epoch_count):
            order = copy_to_device(rng.permutation(batch.size), batch.actions.device)
            for rows in order.tensor_split(math.ceil(batch.size / settings.batch_size)):
                yield batch.select_rows(rows[self._process_group.get_local_rows(len(rows))], len(rows))

    def _run_phase(self, phase_index: int, batch: PpoBatch, lr_fraction: float) -> MetricSums:
        self._update_counts[0][phase_index] += 1
        update = int(self._update_counts[0][phase_index])
        metrics = self.learner.accumulate_gradients(phase_index, batch, update)
        return self.learner.apply_gradients(phase_index, metrics, lambda: None, update, update, lr_fraction)


def fit_ppo_scaling(buffer: ReplayBuffer) -> RewardScaling:
    """Return a scaling under which the returns of `buffer` are of order 1, so that a new value function fits fast."""
    scaling = RewardScaling.from_dataset(buffer.dataset, buffer.gamma)
    horizon = 1 / max(1 - buffer.gamma, 1 / _MAX_HORIZON)
    return replace(scaling, scale=scaling.scale * math.sqrt(horizon))
