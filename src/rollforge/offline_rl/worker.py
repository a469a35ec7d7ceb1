"""The learner worker of offline RL: one device's networks, its rows of each batch, and their updates."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollforge.algorithms.registry import load_control_objective
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.device import disable_malloc_trim
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.learner.learner import Learner
from rollforge.offline_rl.algorithms.base import ControlObjective
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.memory_map import load_memory_mapped
from rollforge.offline_rl.graph_updater import create_graph_updater
from rollforge.offline_rl.models.batch_policy import PolicyMetadata
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.policy_parts import PolicyParts, fit_policy_parts
from rollforge.offline_rl.models.scaling import RewardScaling
from rollforge.offline_rl.replay_buffer import ReplayBuffer, TransitionBatch
from rollforge.offline_rl.warm_start import REWARD_SCALING_FILE, WarmStart, write_reward_scaling
from rollforge.types import Metrics
from rollforge.utils.checksums import Checksums, compute_checksums
from rollforge.utils.seeds import derive_seed

_MAX_DATASET_MEMORY_FRACTION = 0.5  # of a GPU's free memory


class ControlLearner:
    """Owns one replica of the objective's networks, with their optimizers and the replay buffer."""

    def __init__(
        self,
        process_group: ProcessGroupContext,
        settings: ControlTrainSettings,
        dataset: OfflineDataset | None,
        warm_start: WarmStart | None = None,
    ) -> None:
        """Without `dataset`, `warm_start` is required, and no offline update can run."""
        disable_malloc_trim()
        self.settings = settings
        self._process_group = process_group
        torch_device = process_group.device.torch_device
        self.reward_scaling = warm_start.reward_scaling if warm_start else None
        if dataset is not None:
            dataset = load_memory_mapped(dataset)
            fitted_scaling = RewardScaling.from_dataset(dataset, settings.gamma)
            self.reward_scaling = (
                fitted_scaling.convert_to_units(self.reward_scaling) if self.reward_scaling else fitted_scaling
            )
        parts, metadata = _get_policy_parts(settings, dataset, warm_start)
        config = (
            replace(parts.config, value_range=self.reward_scaling.value_range) if self.reward_scaling else parts.config
        )
        with torch.random.fork_rng([]):  # on the CPU, so that every device starts from the same weights
            torch.default_generator.manual_seed(derive_seed(settings.seed, "weights"))
            objective: ControlObjective = load_control_objective(str(settings.algo))(config, settings)
        self.objective = objective
        self.policy = ControlPolicy(
            metadata, parts.observations, objective.average.network, parts.actions, parts.memory
        )
        self.policy.to(torch_device)
        for network in objective.networks.values():
            network.to(torch_device)
        self.learner = Learner(objective, process_group)
        if warm_start:
            warm_start.load_weights(objective, self.learner)
        self._needs_autograd = objective.needs_autograd or bool(list(self.policy.actor.encoder.parameters()))
        self.replay_buffer = None if dataset is None else self._create_replay_buffer(dataset, objective.lookahead)
        self._batches: Iterator[TransitionBatch] = self._iter_batches_from(1)
        self._graph_updater = None
        if self.replay_buffer:
            if not process_group.device.is_cpu:
                max_bytes = int(_MAX_DATASET_MEMORY_FRACTION * process_group.device.get_free_bytes())
                self.replay_buffer.copy_tables_to_device(max_bytes)
            self._graph_updater = create_graph_updater(
                self.learner, objective, self.replay_buffer, settings, process_group
            )

    def get_updates_begun(self) -> int:
        """Return the latest step whose optimizer update has started, and may therefore have modified the weights."""
        return self.learner.updates_begun

    def run_update(self, update_count: int, before_change: Callable[[], None] = lambda: None) -> Metrics:
        """Call `before_change`, run `update_count` updates, and return the metrics of the last one."""
        before_change()
        if self._graph_updater:
            metrics = self._graph_updater.run_updates(update_count)
        else:
            with torch.inference_mode(not self._needs_autograd):
                for remaining in reversed(range(update_count)):
                    batch = next(self._batches)
                    batch.is_logged = not remaining
                    metrics = self.learner.run_update(batch)
        return {name: float(value) for name, value in metrics.items()}

    def serialize_policy(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Return the policy's metadata and weights as JSON values and arrays, which unpickle without user code."""
        tensors = {name: tensor.cpu().numpy() for name, tensor in self.policy.state_dict().items()}
        return self.policy.serialize_metadata(), tensors

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write the learner's state and a loadable policy to `directory`, and return the files' checksums."""
        checksums = self.learner.save_checkpoint(directory)
        if self._process_group.rank == 0:
            self.policy.save_policy(directory)
            checksums |= compute_checksums(directory, [path.name for path in directory.glob("policy.*")])
            if self.reward_scaling:
                write_reward_scaling(directory, self.reward_scaling)
                checksums |= compute_checksums(directory, [REWARD_SCALING_FILE])
        return checksums

    def load_checkpoint(self, directory: Path, step: int) -> None:
        """Restore the state saved at `step` from `directory`, and continue with the next step's batch."""
        self.learner.load_checkpoint(directory, step)
        self._batches = self._iter_batches_from(step + 1)

    def _create_replay_buffer(self, dataset: OfflineDataset, lookahead: int | None) -> ReplayBuffer:
        return ReplayBuffer(
            dataset,
            self.policy.observations,
            self.policy.actions,
            gamma=self.settings.gamma,
            lookahead=lookahead,
            torch_device=self._process_group.device.torch_device,
            memory=self.policy.memory,
            fixed_reward_scaling=self.reward_scaling,
        )

    def _iter_batches_from(self, step: int) -> Iterator[TransitionBatch]:
        if self.replay_buffer is None:
            return iter(())
        settings = self.settings
        return self.replay_buffer.iter_batches(
            range(step, settings.steps + 1),
            settings.batch_size,
            self._process_group.get_local_rows(settings.batch_size),
            settings.seed,
        )


def _get_policy_parts(
    settings: ControlTrainSettings, dataset: OfflineDataset | None, warm_start: WarmStart | None
) -> tuple[PolicyParts, PolicyMetadata]:
    """Return the scalers and the metadata of the initial policy, or else ones that are fitted to `dataset`."""
    if warm_start:
        policy = warm_start.build_policy(settings)
        parts = PolicyParts(policy.metadata.network_config, policy.observations, policy.actions, policy.memory)
        return parts, replace(policy.metadata, gamma=settings.gamma, agents=settings.agent or policy.metadata.agents)
    assert dataset is not None
    parts = fit_policy_parts(dataset, settings)
    return parts, PolicyMetadata(
        parts.config, dataset.action_space, dataset.unit_actions, settings.gamma, dataset.layout, settings.agent
    )
