"""The format-independent dataset of control episodes."""

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from rollforge.offline_rl.data.array_builder import concatenate_blocks
from rollforge.offline_rl.data.columns.matching import ColumnLayout
from rollforge.offline_rl.data.spaces import Array, Space

UNKNOWN = -1
BLOCK_BYTES = 32 << 20  # the block size for processing large arrays
PARTITION_STEPS = 1 << 22  # a computation that needs complete episodes holds about this many steps in memory


@dataclass(frozen=True)
class MaskLocation:
    """The position of an action mask in an observation."""

    leaves: list[int]  # the indices of the leaves that hold it
    indices: list[int]  # its values, as indices into the concatenation of those flattened leaves


@dataclass(frozen=True)
class OfflineDataset:
    """Steps stored contiguously by episode.

    Large arrays are memory-mapped, and a next observation that equals the following step's is stored once.
    """

    format: str
    observation_space: Space
    action_space: Space  # the environment's; a Box is unbounded where the bounds are not known
    observations: list[Array]  # a table for each leaf of the space
    rows: Array  # step -> the row of its observation
    next_rows: Array  # step -> the row of its next observation, or UNKNOWN
    actions: Array  # as logged: [steps] for a Discrete space, or else [steps, columns] as in ActionLayout
    unit_actions: bool  # whether -1..1 in `actions` maps to the bounds of `action_space`
    rewards: Array
    terminated: Array  # if false at an episode's last step, the episode was truncated
    starts: Array  # the first step of each episode, and then the number of steps
    logprobs: Array | None = None  # of each action under the policy that took it, in the units of `actions`
    fingerprint: str = ""
    repeats_dropped: int = 0
    is_shuffled: bool = False  # its rows are not consecutive, so its episodes are only fragments
    layout: ColumnLayout = field(default_factory=dict)  # the columns of the source table
    mask_location: MaskLocation | None = None
    inferred: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.rewards)

    @property
    def lengths(self) -> Array:
        return np.diff(self.starts)

    @property
    def returns(self) -> Array:
        return np.add.reduceat(self.rewards, self.starts[:-1], dtype=np.float64)

    @property
    def has_outcome(self) -> Array:
        """A mask of the steps that have a value target: they terminated, or their next observation is known."""
        mask: Array = self.terminated | (self.next_rows != UNKNOWN)
        return mask

    @property
    def next_or_current_rows(self) -> Array:
        """`next_rows`, with the step's current observation substituted where the next one is unknown."""
        return np.where(self.next_rows == UNKNOWN, self.rows, self.next_rows)

    def estimate_row_bytes(self, activations: int) -> int:
        """Return the approximate memory of one observation's forward pass through `activations` hidden units."""
        return 4 * activations + 8 * sum(int(table[0].size) for table in self.observations)

    def select_episodes(self, episode_mask: Array) -> "OfflineDataset":
        """Return a dataset of the episodes where `episode_mask` is true."""
        step_mask = np.repeat(episode_mask, self.lengths)
        parts: dict[str, Any] = {
            name: concatenate_blocks(
                array[block][step_mask[block]] for block in iter_row_blocks(len(array), array[:1].nbytes)
            )
            for name, array in self._get_step_arrays().items()
        }
        return replace(self, starts=np.append(0, np.cumsum(self.lengths[episode_mask])), **parts)

    def sample_episodes(self, max_steps: int) -> "OfflineDataset":
        """Return a random subset of the episodes with about `max_steps` steps, or all of them if they have no more.

        The subset depends only on the dataset, so that estimates for different policies are paired.
        """
        if len(self) <= max_steps:
            return self
        episode_count = len(self.lengths)
        order = np.random.default_rng(0).permutation(episode_count)
        return self.select_episodes(order < episode_count * max_steps / len(self))

    def iter_partitions(self) -> Iterator[tuple[int, "OfflineDataset"]]:
        """Yield the first step and a view of each run of complete episodes that has about PARTITION_STEPS steps."""
        for episodes in iter_episode_ranges(self.starts):
            starts = self.starts[episodes.start : episodes.stop + 1]
            views = {name: array[starts[0] : starts[-1]] for name, array in self._get_step_arrays().items()}
            yield int(starts[0]), replace(self, starts=starts - starts[0], **views)

    def _get_step_arrays(self) -> dict[str, Any]:
        names = ("rows", "next_rows", "actions", "rewards", "terminated", "logprobs")
        return {name: array for name in names if (array := getattr(self, name)) is not None}


def iter_episode_ranges(starts: Array) -> Iterator[range]:
    """Yield ranges of the episodes in `starts`, each with at most PARTITION_STEPS steps or with a single episode."""
    first = 0
    while first < len(starts) - 1:
        stop = max(first + 1, int(np.searchsorted(starts, starts[first] + PARTITION_STEPS, "right")) - 1)
        yield range(first, stop)
        first = stop


def compute_timesteps(starts: Array) -> Array:
    """Return each step's index within its episode. `starts` is as in `OfflineDataset`."""
    timesteps: Array = np.arange(starts[-1]) - np.repeat(starts[:-1], np.diff(starts))
    return timesteps


def iter_row_blocks(row_count: int, row_bytes: int) -> Iterator[slice]:
    """Yield slices that divide `row_count` rows into blocks of about BLOCK_BYTES."""
    block_size = max(1, BLOCK_BYTES // max(row_bytes, 64))
    return (slice(start, min(start + block_size, row_count)) for start in range(0, row_count, block_size))


def compute_discounted_sums(values: Array, steps_left: Array, gamma: float) -> Array:
    """Return, for each index, the sum of the next `steps_left` entries of `values`, discounted by `gamma`.

    The sums are computed by recursive doubling.
    """
    sums = np.where(steps_left > 0, values, 0).astype(np.float64)
    window = 1
    while window < steps_left.max():
        sums[:-window] += gamma**window * np.where(steps_left[:-window] > window, sums[window:], 0)
        window *= 2
    return sums
