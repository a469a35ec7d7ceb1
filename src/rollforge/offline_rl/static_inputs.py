"""The inputs of a control update at fixed device addresses, from which a CUDA graph reads them."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.offline_rl.algorithms.base import Schedule
from rollforge.offline_rl.replay_buffer import ReplayBuffer, TransitionBatch, copy_to_device

_MAX_BLOCK_BYTES = 64 << 20
_MAX_BLOCK_STEPS = 256
_ALIGNMENT_BYTES = 256


@dataclass(slots=True)
class _StaticBatch(TransitionBatch):
    """A global batch that keeps one noise tensor per request. An eager update creates them before any capture."""

    noise_buffers: dict[tuple[str, int, int, bool], Tensor] = field(default_factory=dict)

    def sample_noise(self, purpose: str, copies: int, width: int, uniform: bool = False) -> Tensor:
        key = (purpose, copies, width, uniform)
        if key not in self.noise_buffers:
            self.noise_buffers[key] = TransitionBatch.sample_noise(self, purpose, copies, width, uniform)
        return self.noise_buffers[key]

    def set_step(self, step: int) -> None:
        """Set `step`, and overwrite the noise tensors with its noise."""
        self.step = step
        for (purpose, _, _, uniform), noise in self.noise_buffers.items():
            self.fill_noise(noise, purpose, uniform)


class StaticInputs:
    """Holds a step's batch and the values of `schedules` in one byte buffer, so that one copy loads a step.

    The buffers of many steps are prepared at once, as the rows of a block.
    """

    def __init__(
        self, replay_buffer: ReplayBuffer, schedules: Sequence[Schedule], settings: ControlTrainSettings
    ) -> None:
        self._replay_buffer = replay_buffer
        self._schedules = schedules
        self._settings = settings
        self._examples = [tensor[0] for tensor in self._gather_block(range(1, 2))]
        self._byte_counts = [
            _ALIGNMENT_BYTES * math.ceil(example.nbytes / _ALIGNMENT_BYTES) for example in self._examples
        ]
        self._buffer = torch.zeros(sum(self._byte_counts), dtype=torch.uint8, device=replay_buffer.torch_device)
        block_step_count = min(max(_MAX_BLOCK_BYTES // len(self._buffer), 1), _MAX_BLOCK_STEPS)
        block = self._buffer.new_zeros(block_step_count, len(self._buffer))
        self._block_rows = block.unbind()
        self._block_views = self._split_buffer(block)
        self._block_steps = range(0)

        schedule_values, actions, *tensors = self._split_buffer(self._buffer)
        for schedule, value in zip(schedules, schedule_values, strict=True):
            schedule.static_value = value
        leaf_count = len(replay_buffer.get_step_observations(np.zeros(1, np.int64)))
        rewards, discounts, *next_obs = tensors[leaf_count:] or [actions.new_empty(0)] * 2
        self.batch = _StaticBatch(
            obs=tensors[:leaf_count],
            actions=actions,
            rewards=rewards,
            discounts=discounts,
            next_obs=next_obs,
            step=0,
            size=settings.batch_size,
            local_rows=slice(0, settings.batch_size),
            seed=settings.seed,
        )

    def load_step(self, step: int) -> None:
        """Overwrite `batch`, its noise and the schedules' values with those of `step`, without synchronizing."""
        if step not in self._block_steps:
            steps = range(step, step + len(self._block_rows))
            for view, tensor in zip(self._block_views, self._gather_block(steps), strict=True):
                view.copy_(tensor)
            self._block_steps = steps
        self._buffer.copy_(self._block_rows[step - self._block_steps.start])
        self.batch.set_step(step)

    def _gather_block(self, steps: range) -> list[Tensor]:
        """Return the [steps, schedules] values of the schedules, followed by the tensors of the batches."""
        values = np.array([list(map(schedule.compute_value, steps)) for schedule in self._schedules], np.float32)
        return [
            copy_to_device(values, self._replay_buffer.torch_device).T,
            *self._replay_buffer.gather_block(steps, self._settings.batch_size, self._settings.seed),
        ]

    def _split_buffer(self, buffer: Tensor) -> list[Tensor]:
        """Return one typed view of `buffer`, of shape [..., bytes], for each tensor of `_gather_block`."""
        return [
            segment[..., : example.nbytes].view(example.dtype).unflatten(-1, example.shape)
            for segment, example in zip(buffer.split(self._byte_counts, -1), self._examples, strict=True)
        ]
