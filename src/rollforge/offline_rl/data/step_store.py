"""Accumulates batches of steps. A column that becomes large moves to a temporary file."""

import math
from collections import defaultdict
from functools import lru_cache
from typing import Any

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.array_builder import ArrayBuilder
from rollforge.offline_rl.data.columns.matching import FLAG_FIELDS
from rollforge.offline_rl.data.dataset import UNKNOWN
from rollforge.offline_rl.data.spaces import Array, Leaves, Path, format_leaf_name
from rollforge.offline_rl.data.steps import StepBatch


class StepStore:
    """Stores steps as columns with one value per step, in insertion order."""

    def __init__(self) -> None:
        self.tables: dict[Path, ArrayBuilder] = {}
        self._columns: defaultdict[str, ArrayBuilder] = defaultdict(ArrayBuilder)
        self._episode_indices: dict[str, int] = {}
        self._last_source = ""
        self._source_count = 0
        self._row_count = 0

    def add_steps(self, steps: StepBatch, source: str) -> None:
        """Append `steps`, read from `source`. Raise InputError if their shapes differ from those of earlier steps."""
        count = len(steps)
        scalars = steps.scalars
        self._require_same_shapes(steps)
        if source != self._last_source:
            self._source_count += 1
            self._last_source = source
        obs_hashes = _hash_rows(list(steps.obs.values()))
        rows, next_rows, next_hashes = self._add_observations(steps, obs_hashes)
        flags: dict[str, Array] = {name: scalars.get(name, np.zeros(count, bool)) for name in FLAG_FIELDS}
        ends = flags["terminated"] | flags["truncated"] | flags["dones"]
        is_flagged = ends.copy()
        ends[-1] |= steps.ends_episode
        if "truncated" in scalars and "terminated" not in scalars:
            flags["terminated"] = flags["dones"] & ~flags["truncated"]
        has_only_dones = not {"terminated", "truncated"} & scalars.keys()
        columns: dict[str, Array] = {
            "rows": rows,
            "next_rows": next_rows,
            "actions": steps.action,
            "rewards": scalars["reward"].astype(np.float64),
            "terminated": flags["terminated"],
            "lone_dones": flags["dones"] & has_only_dones,
            "ends": ends,
            "is_flagged": is_flagged,
            "is_bad": scalars.get("is_bad", np.zeros(count, bool)),
            "episodes": self._assign_episode_indices(steps),
            "sources": np.full(count, self._source_count, np.int32),
            "obs_hashes": obs_hashes,
            "next_hashes": next_hashes,
            "hashes": obs_hashes * np.uint64(31) + _hash_rows([steps.action, scalars["reward"]]),
            **{name: scalars[name].astype(np.float64) for name in ("step", "time", "action_logp") if name in scalars},
        }
        for name, values in columns.items():
            self._columns[name].append(values)

    def get_columns(self) -> dict[str, Array]:
        """Return the concatenated columns, and empty the store. An optional column that any batch lacks is omitted."""
        step_count = self._columns["rows"].row_count
        complete_columns = [name for name, builder in self._columns.items() if builder.row_count == step_count]
        return {name: self._columns.pop(name).build_array() for name in complete_columns}

    def _require_same_shapes(self, steps: StepBatch) -> None:
        if not self.tables:
            self.tables = {path: ArrayBuilder() for path in steps.obs}
            self._append_rows({path: leaf[:0] for path, leaf in steps.obs.items()})
            self._columns["actions"].append(steps.action[:0])
        shapes = {path: table.row_shape for path, table in self.tables.items()}
        checks: list[tuple[str, Leaves, dict[Path, Any]]] = [
            ("obs", steps.obs, shapes),
            ("next_obs", steps.next_obs or steps.obs, shapes),
            ("action", {(): steps.action}, {(): self._columns["actions"].row_shape}),
        ]
        for name, leaves, expected in checks:
            if (actual := {path: leaf.shape[1:] for path, leaf in leaves.items()}) != expected:
                actual_text = _format_shapes(actual)
                expected_text = _format_shapes(expected)
                raise InputError(
                    f"{steps.locate_row(0)}, field '{name}': its shape is {actual_text}, "
                    f"where {expected_text} came before."
                )

    def _add_observations(self, steps: StepBatch, hashes: Array) -> tuple[Array, Array, Array]:
        """Store the observations, and return their rows, the next observations' rows and the next observations' hashes.

        A next observation that equals the following step's observation is stored once.
        """
        count = len(steps)
        rows = self._append_rows(steps.obs)
        next_rows = np.full(count, UNKNOWN)
        next_hashes = np.zeros(count, np.uint64)
        if steps.next_obs:
            next_hashes = _hash_rows(list(steps.next_obs.values()))
            has_next_obs = np.ones(count, bool) if steps.lacks_next is None else ~steps.lacks_next
            is_new = has_next_obs & np.append(next_hashes[:-1] != hashes[1:], True)
            next_rows[has_next_obs] = rows[has_next_obs] + 1
            next_rows[is_new] = self._append_rows({path: leaf[is_new] for path, leaf in steps.next_obs.items()})
        return rows, next_rows, next_hashes

    def _append_rows(self, leaves: Leaves) -> Array:
        for path, table in self.tables.items():
            table.append(leaves[path])
        first = self._row_count
        self._row_count = table.row_count
        return np.arange(first, self._row_count)

    def _assign_episode_indices(self, steps: StepBatch) -> Array:
        """Return each step's episode index, assigned in order of first appearance, or -1 if it has no episode id."""
        if steps.episode is None:
            return np.full(len(steps), -1, np.int32)
        run_starts = np.append(0, np.flatnonzero(steps.episode[1:] != steps.episode[:-1]) + 1)
        episode_indices = self._episode_indices
        indices = [
            episode_indices.setdefault(str(name), len(episode_indices)) for name in steps.episode[run_starts].tolist()
        ]
        return np.repeat(np.array(indices, np.int32), np.diff(run_starts, append=len(steps)))


def _format_shapes(shapes: dict[Path, Any]) -> str:
    return ", ".join(f"{format_leaf_name('', path)}{list(shape)}" for path, shape in shapes.items())


def _hash_rows(arrays: list[Array]) -> Array:
    """Return a uint64 hash of each row's values as float32, so that the same data hashes equally in any format."""
    total = np.zeros(len(arrays[0]), np.uint64)
    for index, array in enumerate(arrays):
        bits = (array.astype(np.float32, order="C").reshape(len(array), math.prod(array.shape[1:])) + 0).view(np.uint32)
        total += np.einsum("ij,j->i", bits, _get_hash_multipliers(index, bits.shape[1]))
    return total


@lru_cache(maxsize=64)
def _get_hash_multipliers(seed: int, count: int) -> Array:
    return np.random.RandomState(seed).randint(0, 2**64, size=count, dtype=np.uint64) | np.uint64(1)
