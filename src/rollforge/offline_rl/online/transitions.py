"""Stores the latest online transitions, and presents them as an `OfflineDataset` of partial episodes."""

from pathlib import Path

import numpy as np
from safetensors.numpy import load_file, save_file

from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.models.batch_policy import PolicyMetadata
from rollforge.utils.tensor_files import translate_safetensors_errors

# Columns with a row per transition, in order of arrival: `episode`, `action` (unclipped, in the dataset's units),
# `reward`, `terminated`, and `obs.N` for each leaf, whose second axis holds the observation and the next one.
type Transitions = dict[str, Array]


class TransitionStore:
    """A first-in, first-out store of up to `capacity` transitions."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._buffers: Transitions = {}
        self._start = 0
        self._stop = 0

    def __len__(self) -> int:
        return self._stop - self._start

    def append(self, transitions: Transitions) -> None:
        """Append `transitions`, and drop the oldest ones that exceed the capacity."""
        if not transitions:
            return
        count = len(transitions["episode"])
        can_cast = all(np.can_cast(transitions[name].dtype, buffer.dtype) for name, buffer in self._buffers.items())
        if not (self._buffers and can_cast) or self._stop + count > len(self._buffers["episode"]):
            self._reallocate_buffers(transitions, (len(self) + count) * 3 // 2)
        for name, values in transitions.items():
            self._buffers[name][self._stop : self._stop + count] = values
        self._stop += count
        self._start = max(self._start, self._stop - self._capacity)

    def build_dataset(self, metadata: PolicyMetadata) -> OfflineDataset:
        """Return the transitions grouped by episode, without copying observations. `rows // 2` is the arrival order."""
        columns = self._get_columns()
        order = np.argsort(columns["episode"], kind="stable")
        boundaries = np.flatnonzero(np.diff(columns["episode"][order])) + 1
        leaves = [columns[f"obs.{index}"] for index in range(sum(name.startswith("obs.") for name in columns))]
        return OfflineDataset(
            format="online",
            observation_space=metadata.network_config.observation_space,
            action_space=metadata.action_space,
            observations=[leaf.reshape(-1, *leaf.shape[2:]) for leaf in leaves],
            rows=2 * order,
            next_rows=2 * order + 1,
            actions=columns["action"][order],
            unit_actions=metadata.unit_actions,
            rewards=columns["reward"][order],
            terminated=columns["terminated"][order],
            starts=np.concatenate([[0], boundaries, [len(order)]]),
        )

    def save(self, path: Path) -> None:
        """Write the transitions to the safetensors file `path`."""
        with translate_safetensors_errors():
            save_file(self._get_columns(), path)

    def load(self, path: Path) -> None:
        """Append the transitions in the safetensors file `path`."""
        self.append(load_file(path))

    def _get_columns(self) -> Transitions:
        return {name: buffer[self._start : self._stop] for name, buffer in self._buffers.items()}

    def _reallocate_buffers(self, examples: Transitions, row_count: int) -> None:
        retained = self._get_columns()
        self._buffers = {
            name: np.empty((row_count, *values.shape[1:]), np.result_type(values, retained.get(name, values)))
            for name, values in examples.items()
        }
        for name, values in retained.items():
            self._buffers[name][: len(values)] = values
        self._stop = len(self)
        self._start = 0
