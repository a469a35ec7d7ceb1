"""Lists, on the host, the tiles of the attention matrix that the tree attention kernels must visit.

A kernel program owns one outer tile, and loops over inner tiles. The forward pass and the query gradient have query
tiles as the outer ones, and the key and value gradients have key tiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from rollforge.models.packing import Indices, PackedBatch

MAX_TILE_SIZE = 256
# Each work item of a split list writes a partial result, which costs about as much as one inner tile.
_MIN_TILES_PER_WORK_ITEM = 4


class TileSchedule(NamedTuple):
    """The int32 device tensors that drive one kernel."""

    # [items, 5], longest first: the outer tile, the item's index in order of outer tiles, and three offsets into
    # `inner_tiles`: the start of the fully visible tiles, the start of the tiles that need a mask, and their end.
    work_items: Tensor
    inner_tiles: Tensor  # [entries + 1]: the kernels read one entry ahead
    item_offsets: Tensor  # [outer_tiles + 1]: the range of item indices of each outer tile
    # The `TreeMask`, with zeros appended so that the kernels can load full tiles.
    query_starts: Tensor  # [keys]
    query_counts: Tensor  # [keys]
    key_positions: Tensor  # [keys]
    query_positions: Tensor  # [queries]


@dataclass(frozen=True, slots=True)
class TreeMask:
    """Query i attends to key j if `query_starts[j] <= i < query_ends[j]`, and if j is within its sliding window."""

    query_starts: Indices  # [keys]
    query_ends: Indices  # [keys]
    key_positions: Indices  # [keys]
    query_positions: Indices  # [queries]

    @classmethod
    def from_packed_batches(cls, packed_batches: Sequence[PackedBatch]) -> Self:
        """Return the mask of the concatenated `packed_batches`. The keys are all prefixes, followed by all batches."""
        token_counts = [len(batch) for batch in packed_batches]
        prefix_lengths = [batch.start for batch in packed_batches]
        batch_ends = np.cumsum(token_counts)
        batch_starts = batch_ends - token_counts
        positions = np.concatenate([batch.positions for batch in packed_batches])
        subtree_ends = np.concatenate([batch.subtree_end for batch in packed_batches])
        subtree_ends += batch_starts.repeat(token_counts)
        return cls(
            query_starts=np.concatenate([batch_starts.repeat(prefix_lengths), np.arange(len(positions))]),
            query_ends=np.concatenate([batch_ends.repeat(prefix_lengths), subtree_ends]),
            key_positions=np.concatenate([*map(np.arange, prefix_lengths), positions]),
            query_positions=positions,
        )

    def classify_tiles(
        self, query_tile_size: int, key_tile_size: int, window: int | None
    ) -> tuple[NDArray[np.bool_], NDArray[np.bool_]]:
        """Return which tiles are fully visible, and which others may be partly visible, as [query_tiles, key_tiles].

        A tile that extends past the last query or key is never fully visible.
        """
        tile_starts = np.arange(0, len(self.query_positions), query_tile_size)[:, None]
        tile_ends = tile_starts + query_tile_size
        min_starts, max_starts = _compute_tile_extrema(self.query_starts, key_tile_size)
        min_ends, max_ends = _compute_tile_extrema(self.query_ends, key_tile_size)
        is_visible = (min_starts < tile_ends) & (tile_starts < max_ends)
        is_full = (max_starts <= tile_starts) & (tile_ends <= min_ends)
        is_full[:, len(self.key_positions) // key_tile_size :] = False
        if window is not None:
            min_query_positions, max_query_positions = _compute_tile_extrema(self.query_positions, query_tile_size)
            min_key_positions, max_key_positions = _compute_tile_extrema(self.key_positions, key_tile_size)
            is_visible &= min_query_positions[:, None] - window < max_key_positions
            is_full &= max_query_positions[:, None] - window < min_key_positions
        return is_full, is_visible & ~is_full

    def plan_schedule(
        self, is_full: NDArray[np.bool_], is_partial: NDArray[np.bool_], target_item_count: int, device: torch.device
    ) -> TileSchedule:
        """Return the schedule of the tiles in `is_full` and `is_partial`, both [outer_tiles, inner_tiles].

        An outer tile with more than 1 / `target_item_count` of all visible tiles is split into several work items.
        """
        outer_count, inner_count = is_full.shape
        inner_tiles = np.flatnonzero(np.concatenate([is_full, is_partial], axis=1)) % inner_count
        full_counts = np.count_nonzero(is_full, axis=1)
        tile_counts = full_counts + np.count_nonzero(is_partial, axis=1)
        list_starts = np.cumsum(tile_counts) - tile_counts

        max_item_tiles = max(_MIN_TILES_PER_WORK_ITEM, len(inner_tiles) // target_item_count)
        item_counts = np.maximum(1, np.ceil(tile_counts / max_item_tiles).astype(np.int64))
        item_offsets = np.concatenate([[0], np.cumsum(item_counts)])
        outer_tiles = np.arange(outer_count).repeat(item_counts)
        item_indices = np.arange(len(outer_tiles))
        split_indices = item_indices - item_offsets[outer_tiles]
        starts, ends = (
            list_starts[outer_tiles] + index * tile_counts[outer_tiles] // item_counts[outer_tiles]
            for index in (split_indices, split_indices + 1)
        )
        masked_starts = (list_starts + full_counts)[outer_tiles].clip(starts, ends)
        work_items = np.stack([outer_tiles, item_indices, starts, masked_starts, ends], axis=1)
        mask_arrays = [self.query_starts, self.query_ends - self.query_starts, self.key_positions, self.query_positions]
        arrays = [
            work_items[np.argsort(starts - ends, kind="stable")],
            np.append(inner_tiles, 0),
            item_offsets,
            *(np.append(array, np.zeros(MAX_TILE_SIZE, np.int64)) for array in mask_arrays),
        ]
        return TileSchedule(*_upload_arrays(arrays, device))


def _compute_tile_extrema(values: Indices, tile_size: int) -> tuple[Indices, Indices]:
    """Return the minimum and the maximum of each tile of `values`."""
    tile_starts = np.arange(0, len(values), tile_size)
    return np.minimum.reduceat(values, tile_starts), np.maximum.reduceat(values, tile_starts)


def _upload_arrays(arrays: Sequence[Indices], device: torch.device) -> list[Tensor]:
    """Return `arrays` as int32 tensors on `device`, with one asynchronous copy."""
    # Triton compiles another kernel variant for a pointer that is not aligned to 16 bytes.
    offsets = np.cumsum([0, *(array.size + -array.size % 4 for array in arrays)]).tolist()
    host_buffer = torch.empty(offsets.pop(), dtype=torch.int32, device="cpu", pin_memory=device.type == "cuda")
    for array, offset in zip(arrays, offsets, strict=True):
        host_buffer.numpy()[offset : offset + array.size] = array.ravel()
    buffer = host_buffer.to(device, non_blocking=True)
    return [
        buffer[offset : offset + array.size].view(array.shape) for array, offset in zip(arrays, offsets, strict=True)
    ]
