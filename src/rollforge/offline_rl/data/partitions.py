"""Segments stored steps into episodes a partition at a time, so that memory does not grow with the dataset."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from rollforge.offline_rl.data import dataset
from rollforge.offline_rl.data.array_builder import ArrayBuilder, concatenate_blocks
from rollforge.offline_rl.data.dataset import UNKNOWN, iter_episode_ranges, iter_row_blocks
from rollforge.offline_rl.data.segmentation import Segmentation, segment_episodes
from rollforge.offline_rl.data.spaces import Array

type Columns = dict[str, Array]
type Partition = tuple[Columns, Array, Segmentation]  # its columns, the order of their retained steps, and the episodes

_ORDERED_COLUMNS = ("rows", "actions", "rewards", "terminated", "action_logp", "lone_dones", "hashes", "next_hashes")


def order_steps(columns: Columns, time_limit: int | None, trusts_steps: bool) -> tuple[Columns, Segmentation]:
    """Return the retained steps' columns in episode order, and their segmentation. May modify `columns`.

    An unknown next observation becomes the following step's observation, except at an episode's end. The other
    arguments are as in `segment_episodes`.
    """

    def segment_partition(partition_columns: Columns) -> Partition:
        return partition_columns, *segment_episodes(partition_columns, time_limit, trusts_steps)

    builders = {name: ArrayBuilder() for name in (*_ORDERED_COLUMNS, "next_rows") if name in columns}
    segmentations = []
    for partition_columns, order, segmentation in _iter_partitions(columns, segment_partition):
        ordered = {name: partition_columns[name][order] for name in builders}
        following_rows = np.roll(ordered["rows"], -1)
        following_rows[segmentation.starts[1:] - 1] = UNKNOWN
        ordered["next_rows"] = np.where(ordered["next_rows"] == UNKNOWN, following_rows, ordered["next_rows"])
        for name, builder in builders.items():
            builder.append(ordered.pop(name))
        segmentations.append(segmentation)
        del partition_columns, order, following_rows  # before the next partition is read
    segmentation = replace(_merge_segmentations(segmentations), bad_rows=int(columns["is_bad"].sum()))
    return {name: builder.build_array() for name, builder in builders.items()}, segmentation


def _iter_partitions(columns: Columns, segment_partition: Callable[[Columns], Partition]) -> Iterator[Partition]:
    """Yield the partitions in episode order: first the steps without an episode id, and then ranges of ids."""
    ids = columns["episodes"]
    if len(ids) <= dataset.PARTITION_STEPS:
        columns["positions"] = np.arange(len(ids))
        yield segment_partition(columns)
        return

    def segment_steps(steps: Array) -> Partition:
        return segment_partition({name: values[steps] for name, values in columns.items()} | {"positions": steps})

    blocks = list(iter_row_blocks(len(ids), ids.itemsize))
    id_ranges = [(int(ids[block].min()), int(ids[block].max())) for block in blocks]

    def find_steps(id_range: range) -> Array:
        return concatenate_blocks(
            block.start + np.flatnonzero((ids[block] >= id_range.start) & (ids[block] < id_range.stop))
            for block, (min_id, max_id) in zip(blocks, id_ranges, strict=True)
            if min_id < id_range.stop and max_id >= id_range.start
        )

    step_counts = np.zeros(max(max_id for _, max_id in id_ranges) + 2, np.int64)  # of the ids from -1
    for block, (min_id, max_id) in zip(blocks, id_ranges, strict=True):
        step_counts[min_id + 1 : max_id + 2] += np.bincount(ids[block] - min_id)
    if step_counts[0]:
        yield from _iter_windows(find_steps(range(-1, 0)), segment_steps)
    for id_range in iter_episode_ranges(np.append(0, np.cumsum(step_counts[1:]))):
        yield segment_steps(find_steps(id_range))


def _iter_windows(steps: Array, segment_steps: Callable[[Array], Partition]) -> Iterator[Partition]:
    """Yield partitions of `steps`, which have no episode id. A window's last episode starts the next window."""
    start = 0
    window_size = dataset.PARTITION_STEPS
    while start + window_size < len(steps):
        columns, order, segmentation = segment_steps(steps[start : start + window_size])
        if (np.diff(columns["rows"]) < 0).any():  # they were sorted by time, which needs all of them
            break
        if len(segmentation.starts) <= 2:
            window_size *= 2
            continue
        last_start = segmentation.starts[-2]
        start += int(order[last_start])
        window_size = dataset.PARTITION_STEPS
        yield columns, order[:last_start], replace(segmentation, starts=segmentation.starts[:-1])
        del columns, order
    yield segment_steps(steps[start:])


def _merge_segmentations(segmentations: list[Segmentation]) -> Segmentation:
    """Return the segmentation of the concatenated partitions. The clock's period is that of the first."""
    lengths = np.concatenate([np.diff(segmentation.starts) for segmentation in segmentations])
    clocks = [segmentation.clock for segmentation in segmentations if segmentation.clock]
    clock = None
    if clocks:
        is_even = all(partition_clock.is_even for partition_clock in clocks)
        clock = replace(clocks[0], is_even=is_even, breaks=sum(partition_clock.breaks for partition_clock in clocks))
    counts = {
        name: sum(getattr(segmentation, name) for segmentation in segmentations)
        for name in ("repeats", "shared_ids", "gaps", "jumps", "bad_rows")
    }
    return Segmentation(starts=np.append(0, np.cumsum(lengths)), clock=clock, **counts)
