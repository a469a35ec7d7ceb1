"""Samples batches of scaled transitions from a dataset. The seed and the step determine a batch and its noise."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollforge.errors import InputError
from rollforge.offline_rl.data.array_builder import concatenate_blocks, concatenate_columns
from rollforge.offline_rl.data.dataset import UNKNOWN, OfflineDataset, compute_discounted_sums, iter_row_blocks
from rollforge.offline_rl.data.shuffling import compute_epoch_slice
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.memory import Memory
from rollforge.offline_rl.models.scaling import (
    ActionScaler,
    DiscreteActionScaler,
    Observation,
    ObservationScaler,
    RewardScaling,
)
from rollforge.offline_rl.windows import WindowReader
from rollforge.utils.seeds import derive_seed

_GATHER_BLOCK_BYTES = 1 << 20  # several batches are gathered at once to amortize the per-call overhead


@dataclass(slots=True)
class TransitionBatch:
    """One learner's rows of a batch. The value target at `obs` is `rewards + discounts * value(next_obs)`."""

    obs: Observation
    actions: Tensor
    rewards: Tensor
    discounts: Tensor  # 0 after termination, and only then
    next_obs: Observation
    step: int
    size: int  # rows in the global batch
    local_rows: slice  # this learner's rows of the global batch
    seed: int
    next_indices: Tensor | None = None  # each row's index into next_obs, if next_obs is deduplicated
    is_logged: bool = True  # if false, objectives may skip computing metrics
    returns: Tensor | None = None  # each row's Monte Carlo return, if the objective is calibrated by it

    def compute_partial_mean(self, values: Tensor, scale: float = 1) -> Tensor:
        """Return this learner's term of the global batch mean, times `scale`. Other dimensions are summed."""
        return values.sum() * (scale / self.size)

    def sample_noise(self, purpose: str, copies: int, width: int, uniform: bool = False) -> Tensor:
        """Return noise of shape [copies, rows, width]: standard normal, or uniform on -1..1.

        A row's noise depends on the type of device, but not on the number of learners.
        """
        global_noise = torch.empty(copies, self.size, width, device=self.actions.device)
        self.fill_noise(global_noise, purpose, uniform)
        return global_noise[:, self.local_rows]

    def fill_noise(self, noise: Tensor, purpose: str, uniform: bool) -> None:
        """Overwrite `noise` with the values that the seed, the step and `purpose` determine."""
        generator = torch.Generator(noise.device).manual_seed(derive_seed(self.seed, self.step, purpose))
        if uniform:
            noise.uniform_(-1, 1, generator=generator)
        else:
            noise.normal_(generator=generator)


@dataclass(frozen=True)
class ReplayBuffer:
    """A read-only replay buffer over an offline dataset.

    `lookahead` selects the rewards of a row: 0 for none, 1 for one step, or None for all remaining steps. Rewards
    are scaled by `fixed_reward_scaling`, or else by statistics of `dataset`.
    """

    dataset: OfflineDataset
    observation_scaler: ObservationScaler
    action_scaler: ActionScaler
    gamma: float
    lookahead: int | None
    torch_device: torch.device
    fixed_reward_scaling: RewardScaling | None = None
    memory: Memory | None = None
    _device_tables: dict[int, Tensor] = field(default_factory=dict)  # by the id of the host array

    @cached_property
    def usable_steps(self) -> Array:
        """The indices of the steps that can be sampled. Raises InputError if there are none."""
        steps = concatenate_blocks(
            first_step + np.flatnonzero(partition.has_outcome | (self.lookahead == 0))
            for first_step, partition in self.dataset.iter_partitions()
        )
        if not len(steps):
            raise InputError(
                "No step in data has a known outcome: every episode is one step that did not terminate, with no "
                "next_obs. Add next_obs or terminated, or use --algo bc."
            )
        return steps

    @cached_property
    def reward_scaling(self) -> RewardScaling:
        return self.fixed_reward_scaling or RewardScaling.from_dataset(self.dataset, self.gamma)

    @cached_property
    def _outcomes(self) -> list[Array]:
        """For each step: the scaled reward or return, the bootstrap discount, and the bootstrap observation's row."""
        return concatenate_columns(
            self._compute_outcomes(partition, self.lookahead) for _, partition in self.dataset.iter_partitions()
        )

    @cached_property
    def _returns(self) -> Array:
        return concatenate_blocks(
            self._compute_outcomes(partition, None)[0] for _, partition in self.dataset.iter_partitions()
        )

    def _compute_outcomes(self, dataset: OfflineDataset, lookahead: int | None) -> tuple[Array, Array, Array]:
        rewards = self.reward_scaling.scale_rewards(dataset, self.gamma)
        last_steps = np.arange(len(dataset))
        step_counts = np.ones(1)
        if lookahead is None:
            ends = dataset.starts[1:] - 1
            last_steps = np.repeat(ends - ~dataset.has_outcome[ends], dataset.lengths)
            step_counts = last_steps - np.arange(len(dataset)) + 1
            rewards = compute_discounted_sums(rewards, step_counts, self.gamma)
        discounts = np.where(dataset.terminated[last_steps], 0, self.gamma**step_counts)
        return rewards.astype(np.float32), discounts.astype(np.float32), dataset.next_or_current_rows[last_steps]

    def copy_tables_to_device(self, max_bytes: int) -> None:
        """Keep the tables on the device, smallest first, up to `max_bytes` in total. Batches do not depend on it."""
        tables = [*self.dataset.observations, self.dataset.actions]
        if self.lookahead != 0:
            tables += self._outcomes[:2]
        for table in sorted(tables, key=lambda table: table.nbytes):
            if table.nbytes > max_bytes:
                break
            if table.dtype.kind == "u" and table.itemsize > 1:  # PyTorch's indexing support for these is incomplete
                continue
            max_bytes -= table.nbytes
            dtype = torch.from_numpy(np.empty(0, table.dtype)).dtype
            device_table = torch.empty(table.shape, dtype=dtype, device=self.torch_device)
            for block in iter_row_blocks(len(table), table[0].nbytes):
                device_table[block] = torch.from_numpy(np.array(table[block]))  # the table may be read-only
            self._device_tables[id(table)] = device_table

    def get_observations(self, rows: Array) -> Observation:
        """Return the scaled observations at `rows` of the observation tables."""
        return self.observation_scaler.forward([self._take_rows(table, rows) for table in self.dataset.observations])

    def get_actions(self, steps: Array) -> Tensor:
        """Return the actions of `steps` in network units, with continuous actions clamped to -1..1."""
        actions = self.action_scaler.to_network(self._take_rows(self.dataset.actions, steps))
        return actions if isinstance(self.action_scaler, DiscreteActionScaler) else actions.clamp_(-1, 1)

    def get_rewards_and_discounts(self, steps: Array) -> tuple[Tensor, Tensor]:
        """Return the scaled rewards and the bootstrap discounts of `steps`."""
        return self._take_rows(self._outcomes[0], steps), self._take_rows(self._outcomes[1], steps)

    def get_returns(self, steps: Array) -> Tensor:
        """Return the scaled discounted returns of `steps`. After a truncation, the dataset's mean value is assumed."""
        return self._take_rows(self._returns, steps)

    def get_step_observations(self, steps: Array) -> Observation:
        """Return the networks' input at each of `steps`, with any memory. Every tensor has one row per step."""
        if self.memory:
            return self._window_reader.gather_rows(steps, is_next=False)
        return self.get_observations(self.dataset.rows[steps])

    def get_next_observations(self, steps: Array) -> Observation:
        """Return the networks' input from which each of `steps` bootstraps, like `get_step_observations`."""
        if self.memory:
            return self._window_reader.gather_rows(self._get_bootstrap_steps(steps), is_next=True)
        return self.get_observations(self._outcomes[2][steps])

    @cached_property
    def _window_reader(self) -> WindowReader:
        assert self.memory is not None
        return WindowReader(self.dataset, self.memory, self.get_observations, self.get_actions)

    def _get_bootstrap_steps(self, steps: Array) -> Array:
        """Return the step from whose next observation each of `steps` bootstraps."""
        if self.lookahead is not None:
            return steps
        dataset = self.dataset
        ends = dataset.starts[np.searchsorted(dataset.starts, steps, "right")] - 1
        bootstrap_steps: Array = ends - (~dataset.terminated[ends] & (dataset.next_rows[ends] == UNKNOWN))
        return bootstrap_steps

    def iter_batches(self, steps: range, batch_size: int, local_rows: slice, seed: int) -> Iterator[TransitionBatch]:
        """Yield `local_rows` of the global batch of `batch_size` rows for each training step in `steps`."""
        frame_count = 1
        if self.memory:
            config = self.memory.config
            frame_count += config.history or -(-config.burn_in // config.sequence_length)
        row_bytes = frame_count * sum(4 * int(np.prod(leaf.shape)) for leaf in self.observation_scaler.leaves)
        batches_per_block = max(1, _GATHER_BLOCK_BYTES // (batch_size * row_bytes))
        local_size = local_rows.stop - local_rows.start
        # Returns bootstrap from an episode's final observation, and a small dataset has fewer of those than batch rows.
        shares_final_rows = self.lookahead is None and not self.memory and len(self.dataset.lengths) < local_size
        final_rows = np.unique(self._outcomes[2]) if shares_final_rows else None
        for offset in range(0, len(steps), batches_per_block):
            block_steps = steps[offset : offset + batches_per_block]
            if self.memory and self.memory.config.recurrent_size:
                fields = self._gather_sequence_batches(block_steps, batch_size, local_rows, seed)
            else:
                step_indices = self._sample_step_indices(block_steps, batch_size, seed).reshape(-1, batch_size)
                fields = self._gather_batches(step_indices[:, local_rows], final_rows)
            batches = zip(block_steps, *fields, strict=False)
            for step, obs, actions, rewards, discounts, next_obs, next_indices in batches:
                yield TransitionBatch(
                    obs=obs,
                    actions=actions,
                    rewards=rewards,
                    discounts=discounts,
                    next_obs=next_obs,
                    step=step,
                    size=batch_size,
                    local_rows=local_rows,
                    seed=seed,
                    next_indices=next_indices,
                )

    def gather_block(self, steps: range, batch_size: int, seed: int) -> list[Tensor]:
        """Return the global batches of the training steps in `steps`, as tensors of shape [batches, rows, ...].

        They are the actions and each leaf of obs, and then, unless `lookahead` is 0, the rewards, the discounts and
        each leaf of next_obs.
        """
        indices = self._sample_step_indices(steps, batch_size, seed)
        tensors = [self.get_actions(indices), *self.get_step_observations(indices)]
        if self.lookahead != 0:
            rewards, discounts, _ = self._outcomes
            tensors += [self._take_rows(rewards, indices), self._take_rows(discounts, indices)]
            tensors += self.get_next_observations(indices)
        return [tensor.unflatten(0, (len(steps), batch_size)) for tensor in tensors]

    def _sample_step_indices(self, steps: range, batch_size: int, seed: int) -> Array:
        """Return `batch_size` dataset indices per training step in `steps`, from the stream of shuffled epochs.

        An epoch repeats a small dataset until it fills a batch.
        """
        start = (steps[0] - 1) * batch_size
        count = len(steps) * batch_size
        epoch_length = len(self.usable_steps) * -(-batch_size // len(self.usable_steps))
        epochs = range(start // epoch_length, (start + count - 1) // epoch_length + 1)
        parts = [
            compute_epoch_slice(
                epoch_length, seed, epoch, max(start - epoch * epoch_length, 0), start + count - epoch * epoch_length
            )
            for epoch in epochs
        ]
        step_indices: Array = self.usable_steps[np.concatenate(parts) % len(self.usable_steps)]
        return step_indices

    def _gather_sequence_batches(
        self, steps: range, batch_size: int, local_rows: slice, seed: int
    ) -> list[Iterable[Any]]:
        """Return the fields of `_gather_batches` for sequences of consecutive usable steps, which may span episodes."""
        reader = self._window_reader
        length = reader.memory.config.sequence_length
        first_steps = self._sample_step_indices(steps, -(-batch_size // length), seed)
        positions = np.searchsorted(self.usable_steps, first_steps)[:, None] + np.arange(length)
        global_steps = self.usable_steps[positions.reshape(len(steps), -1)[:, :batch_size] % len(self.usable_steps)]
        local_steps = global_steps[:, local_rows].ravel()
        local_size = len(local_steps) // len(steps)
        fields: list[Iterable[Any]] = [
            reader.gather_sequences(global_steps, False, local_rows),
            self.get_actions(local_steps).split(local_size),
        ]
        if self.lookahead == 0:
            return [*fields, *[repeat(None)] * 4]
        fields += [tensor.split(local_size) for tensor in self.get_rewards_and_discounts(local_steps)]
        return [
            *fields,
            reader.gather_sequences(self._get_bootstrap_steps(global_steps), True, local_rows),
            repeat(None),
        ]

    def _gather_batches(self, step_indices: Array, final_rows: Array | None) -> list[Iterable[Any]]:
        """Return per-batch iterables of obs, actions, rewards, discounts, next_obs and next_indices.

        `step_indices` has shape [batches, rows].
        """

        def split_batches(tensor: Tensor) -> Iterable[Tensor]:
            return tensor.view(*step_indices.shape, *tensor.shape[1:]).unbind()

        def split_observations(observation: Observation) -> Iterable[Observation]:
            return zip(*map(split_batches, observation), strict=True)

        steps = step_indices.ravel()
        fields: list[Iterable[Any]] = [
            split_observations(self.get_step_observations(steps)),
            split_batches(self.get_actions(steps)),
        ]
        if self.lookahead == 0:
            return [*fields, *[repeat(None)] * 4]
        rewards, discounts, next_rows = self._outcomes
        fields += [split_batches(self._take_rows(rewards, steps)), split_batches(self._take_rows(discounts, steps))]
        if final_rows is None:
            return [*fields, split_observations(self.get_next_observations(steps)), repeat(None)]
        next_indices = torch.from_numpy(np.searchsorted(final_rows, next_rows[steps])).to(self.torch_device)
        return [*fields, repeat(self.get_observations(final_rows)), split_batches(next_indices)]

    def _take_rows(self, table: Array, rows: Array) -> Tensor:
        device_table = self._device_tables.get(id(table))
        if device_table is None:
            return copy_to_device(table.take(rows, axis=0), self.torch_device)
        return device_table.index_select(0, copy_to_device(rows.astype(np.int64, copy=False), self.torch_device))


def copy_to_device(array: Array, torch_device: torch.device) -> Tensor:
    """Return `array` as a tensor on `torch_device`. A copy to CUDA is staged in pinned memory, and does not block."""
    tensor = torch.from_numpy(array)
    return tensor.pin_memory().to(torch_device, non_blocking=True) if torch_device.type == "cuda" else tensor
