"""The learner worker of a run with online steps. Every learner holds all online transitions."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import torch

from rollforge.learner.learner import Learner
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.online.mixed_updater import MixedUpdater
from rollforge.offline_rl.online.ppo import Ppo, fit_ppo_scaling
from rollforge.offline_rl.online.transitions import Transitions, TransitionStore
from rollforge.offline_rl.replay_buffer import ReplayBuffer
from rollforge.offline_rl.warm_start import read_reward_scaling
from rollforge.offline_rl.worker import ControlLearner
from rollforge.runs.directory import read_json
from rollforge.types import Metrics
from rollforge.utils.checksums import Checksums, compute_checksums

_TRANSITIONS_FILE = "replay_buffer.safetensors"
_STATE_FILE = "online.json"


@dataclass(frozen=True)
class OnlineRound:
    """The transitions that were collected up to the run's step `step`."""

    step: int
    transitions: Transitions


class OnlineLearner(ControlLearner):
    """A `ControlLearner` that, after `start_online_training`, updates from rounds of new transitions."""

    _updater: Ppo | MixedUpdater | None = None

    def start_online_training(self) -> None:
        """Replace the offline learner with the online one, unless that has been done."""
        if self._updater:
            return
        settings = self.settings
        self._step = settings.steps
        self._graph_updater = None
        for schedule in self.objective.schedules:
            schedule.static_value = None
        if settings.algorithm_spec.is_tuned_by_ppo:
            config = self.policy.metadata.network_config
            self._updater = Ppo(self.objective, config, settings, self._process_group, self.replay_buffer)
            self._needs_autograd = True
            self.reward_scaling = None
            context_steps = 2 + max(settings.history, settings.burn_in) if self.policy.memory else 0
            self._store = TransitionStore(settings.steps_per_round + settings.online_envs * context_steps)
        else:
            learner = Learner(self.objective, self._process_group)  # a CUDA graph may own the previous optimizers
            learner.updates_begun = self.learner.updates_begun
            for shard, previous_shard in zip(learner.iter_state(), self.learner.iter_state(), strict=True):
                shard.tensor.copy_(previous_shard.tensor)
            local_rows = self._process_group.get_local_rows(settings.batch_size)
            self._updater = MixedUpdater(learner, settings, self.replay_buffer, local_rows)
            self._store = TransitionStore(settings.replay_size)
        self.learner = self._updater.learner

    def get_updates_begun(self) -> int:
        return self._step if self._updater else super().get_updates_begun()

    def run_update(self, work: int | OnlineRound, before_change: Callable[[], None] = lambda: None) -> Metrics:
        """Run a number of offline updates, or store an online round's transitions and update from them."""
        if isinstance(work, int):
            return super().run_update(work, before_change)
        assert self._updater is not None
        before_change()
        self._step = work.step
        if not work.transitions:
            return {"updates": 0, "rows": 0}
        self._store.append(work.transitions)
        buffer = self._build_online_buffer()
        with torch.inference_mode(not self._needs_autograd):
            metrics = self._updater.run_round(buffer, len(work.transitions["episode"]))
        return {name: float(value) for name, value in metrics.items()}

    def serialize_actor(self) -> dict[str, Array]:
        """Return the weights of the actor itself, which collects transitions, as opposed to its moving average."""
        return {name: tensor.cpu().numpy() for name, tensor in self.objective.actor.state_dict().items()}

    def save_checkpoint(self, directory: Path) -> Checksums:
        checksums = super().save_checkpoint(directory)
        if self._updater and self._process_group.rank == 0:
            self._store.save(directory / _TRANSITIONS_FILE)
            (directory / _STATE_FILE).write_text(json.dumps({"update_count": self.learner.updates_begun}))
            checksums |= compute_checksums(directory, [_TRANSITIONS_FILE, _STATE_FILE])
        return checksums

    def load_checkpoint(self, directory: Path, step: int) -> None:
        if step <= self.settings.steps:
            super().load_checkpoint(directory, step)
            return
        self.start_online_training()
        self.learner.load_checkpoint(directory, read_json(directory / _STATE_FILE)["update_count"])
        self.reward_scaling = read_reward_scaling(directory)
        self._store.load(directory / _TRANSITIONS_FILE)
        self._step = step

    def _build_online_buffer(self) -> ReplayBuffer:
        """Return a replay buffer over the stored transitions. If rewards have no scaling yet, fit one to them."""
        buffer = self._create_replay_buffer(self._store.build_dataset(self.policy.metadata), lookahead=1)
        if self.reward_scaling is None:
            self.reward_scaling = fit_ppo_scaling(buffer) if isinstance(self._updater, Ppo) else buffer.reward_scaling
        return replace(buffer, fixed_reward_scaling=self.reward_scaling)
