"""Gathers the windows of consecutive frames that networks with memory take, by indexing into the dataset's tables."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rollforge.offline_rl.data.dataset import UNKNOWN, OfflineDataset
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.memory import Memory
from rollforge.offline_rl.models.scaling import Observation


@dataclass(frozen=True)
class WindowReader:
    """Reads windows from `dataset`. A frame outside its episode repeats the episode's first or last frame."""

    dataset: OfflineDataset
    memory: Memory
    get_observations: Callable[[Array], Observation]  # rows of the observation tables -> scaled observations
    get_actions: Callable[[Array], Tensor]  # steps -> actions in network units

    def gather_rows(self, steps: Array, is_next: bool) -> Observation:
        """Return one window for each of `steps`, which ends at its observation, or at the next one if `is_next`."""
        row_counts = np.ones((len(steps), 1), np.int64)
        return self._gather_windows(steps, self._find_episodes(steps), row_counts, is_next)

    def gather_sequences(self, steps: Array, is_next: bool, local_rows: slice) -> Iterable[Observation]:
        """Return the windows for `local_rows` of each global batch in `steps`, which has shape [batches, rows].

        A batch consists of sequences of `sequence_length`. Consecutive or repeated steps of one sequence and one
        episode share a window. The windows do not depend on `local_rows`, so neither do a row's features.
        """
        length = self.memory.config.sequence_length
        episodes = self._find_episodes(steps)
        increments = np.diff(steps, prepend=0)
        is_first = (increments < 0) | (increments > 1) | (np.diff(episodes, prepend=0) != 0)
        is_first[:, ::length] = True
        global_windows = (np.cumsum(is_first) - 1).reshape(steps.shape)
        local_windows, windows = np.unique(global_windows[:, local_rows], return_inverse=True)
        first_steps = steps[is_first][local_windows]
        positions = windows * length + steps[:, local_rows] - first_steps[windows]
        row_counts = np.bincount(positions.ravel(), minlength=len(first_steps) * length).reshape(-1, length)
        tensors = self._gather_windows(first_steps, episodes[is_first][local_windows], row_counts, is_next)
        window_counts = (windows[:, -1] + 1 - windows[:, 0]).tolist()
        mask_index = self.memory.leaf_count + 2
        parts = [tensor.split(window_counts) for tensor in tensors[:mask_index]]
        return zip(*parts, *(mask.split(windows.shape[1]) for mask in tensors[mask_index:]), strict=True)

    def gather_frames(self, episodes: Array, timesteps: Array) -> tuple[list[Tensor], Tensor, list[Tensor]]:
        """Return the leaves, the context and the masks (one or none) of frames, with shape [windows, frames, ...].

        `timesteps` has shape [windows, 1 + frames], and `episodes` broadcasts to it. The first column only precedes
        the first frame. A timestep equal to the episode's length selects its final observation.
        """
        dataset = self.dataset
        starts = dataset.starts[episodes]
        last_steps = dataset.starts[episodes + 1] - 1
        unclipped_steps = starts + timesteps
        steps = np.clip(unclipped_steps, starts, last_steps)
        final_rows = dataset.next_rows[last_steps]
        rows = np.where((unclipped_steps > last_steps) & (final_rows != UNKNOWN), final_rows, dataset.rows[steps])
        observation = self.get_observations(rows.ravel())
        numeric_features = self.memory.get_numeric_features(observation).unflatten(0, rows.shape)
        previous_actions = self.memory.encode_actions(self.get_actions(steps[:, :-1].ravel()))
        has_previous = torch.from_numpy(timesteps[:, 1:, None] > 0).to(previous_actions)
        context = self.memory.build_context(
            numeric_features.diff(dim=1), previous_actions.unflatten(0, has_previous.shape[:2]), has_previous
        )
        tensors = [tensor.unflatten(0, rows.shape)[:, 1:] for tensor in observation]
        return tensors[: self.memory.leaf_count], context, tensors[self.memory.leaf_count :]

    def _gather_windows(self, first_steps: Array, episodes: Array, row_counts: Array, is_next: bool) -> Observation:
        """Return windows whose first output is at `first_steps`. `row_counts` has shape [windows, outputs]."""
        config = self.memory.config
        preceding_count = config.history or config.burn_in
        first_timesteps = first_steps - self.dataset.starts[episodes] + is_next
        timesteps = first_timesteps[:, None] + np.arange(-preceding_count - 1, row_counts.shape[1])
        leaves, context, masks = self.gather_frames(episodes[:, None], timesteps)
        counts = torch.from_numpy(row_counts).to(context.device)
        masks = [mask[:, preceding_count:].flatten(0, 1).repeat_interleave(counts.flatten(), 0) for mask in masks]
        return [*leaves, context, counts, *masks]

    def _find_episodes(self, steps: Array) -> Array:
        return np.searchsorted(self.dataset.starts, steps, "right") - 1
