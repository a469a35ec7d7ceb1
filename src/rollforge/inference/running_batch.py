"""The state of the running sequences, in NumPy arrays so that a step does no Python work per row or per token."""

from collections.abc import Sequence
from itertools import compress
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollforge.inference.prefill import PrefillRequest
from rollforge.inference.sampler import SequenceState
from rollforge.models.kv_cache import BLOCK_SIZE
from rollforge.models.sampling import SamplingBatch

type Rows = NDArray[Any]  # of ROW_DTYPE

SAMPLING_FIELDS = ("seeds", "counters", "temperatures", "top_ks", "top_ps")
# Fields are named after the tensors of `DecodeBatch` and `SamplingBatch` that they become.
ROW_DTYPE = np.dtype(
    [
        ("token_slots", np.int64),  # where the device keeps the sequence's latest token; stable while it runs
        ("positions", np.int64),
        ("seeds", np.int64),
        ("counters", np.int64),  # the number of tokens drawn, including one that the host has not read yet
        ("top_ks", np.int64),
        ("state_slots", np.int64),  # a hybrid model's recurrent states; see `StateManager`
        ("source_slots", np.int64),
        ("spare_slots", np.int64),
        ("temperatures", np.float32),
        ("top_ps", np.float32),
        ("group_starts", np.int32),
        ("group_ends", np.int32),
        ("shared_lengths", np.int32),
        ("group_ids", np.int64),
        ("max_new_tokens", np.int64),
        ("is_truncated", np.bool_),
        ("has_snapshot", np.bool_),  # whether the spare slot holds the states at the latest block boundary
        ("is_recorded", np.bool_),
    ],
    align=True,
)
PADDING_TOKEN_SLOT = 0
_MAX_NEW_TOKENS = 2**62


def count_blocks(token_count: Any) -> Any:
    """Return the number of blocks that hold `token_count` tokens, for an integer or an array."""
    return (token_count + BLOCK_SIZE - 1) // BLOCK_SIZE


class RunningBatch:
    """One row per running sequence, in the order of admission. A row owns the blocks below its position."""

    def __init__(self) -> None:
        self.sequences: list[SequenceState] = []
        self.rows: Rows = np.empty(0, ROW_DTYPE)
        self.block_tables = np.zeros((0, 0), dtype=np.int32)
        self._group_count = 0

    def __len__(self) -> int:
        return len(self.sequences)

    def add_requests(self, requests: Sequence[PrefillRequest]) -> None:
        """Append one group per request, in the state in which its prefill draws the next token."""
        first_row = len(self)
        self.sequences = self.sequences + [sequence for request in requests for sequence in request.sequences]
        rows = np.zeros(len(self), ROW_DTYPE)
        rows[:first_row] = self.rows
        self.rows = rows
        self._resize_tables(max(len(request.shared_blocks) for request in requests) + 1)
        start = first_row
        for request in requests:
            end = start + len(request.sequences)
            shared_count = len(request.shared_blocks)
            self.block_tables[start:end, :shared_count] = request.shared_blocks
            self.block_tables[start:end, shared_count] = request.last_blocks
            self._group_count += 1
            rows["group_ids"][start:end] = self._group_count
            rows["positions"][start:end] = len(request.token_ids)
            rows["shared_lengths"][start:end] = shared_count * BLOCK_SIZE
            if request.states.sequence_slots:
                rows["state_slots"][start:end] = request.states.sequence_slots
                rows["spare_slots"][start:end] = request.states.spare_slots
            start = end
        self._fill_sampling_fields(rows[first_row:], self.sequences[first_row:])
        all_slots = np.arange(len(self)) + PADDING_TOKEN_SLOT + 1
        free_slots = np.setdiff1d(all_slots, rows["token_slots"][:first_row], assume_unique=True)
        rows["token_slots"][first_row:] = free_slots[: len(self) - first_row]
        self._update_groups()

    def remove_rows(self, is_removed: NDArray[np.bool_]) -> None:
        """Remove the rows where `is_removed` is True, and keep the order of the others."""
        is_kept = ~is_removed
        self.sequences = list(compress(self.sequences, is_kept.tolist()))
        self.rows = self.rows[is_kept]
        self.block_tables = self.block_tables[is_kept, : count_blocks(self.rows["positions"].max(initial=0))]
        self._update_groups()

    def get_blocks(self, row: int) -> list[int]:
        """Return the blocks that hold the cached tokens of `row`."""
        blocks: list[int] = self.block_tables[row, : count_blocks(self.rows["positions"][row])].tolist()
        return blocks

    def get_next_slots(self) -> NDArray[np.int64]:
        """Return `block * BLOCK_SIZE + offset` of the token that each row caches next."""
        columns, offsets = np.divmod(self.rows["positions"], BLOCK_SIZE)
        slots: NDArray[np.int64] = self.block_tables[np.arange(len(self)), columns].astype(np.int64) * BLOCK_SIZE
        return slots + offsets

    def find_full_rows(self) -> NDArray[np.intp]:
        """Return the rows whose next token starts a new block."""
        return np.flatnonzero(self.rows["positions"] % BLOCK_SIZE == 0)

    def append_blocks(self, rows: NDArray[np.intp], blocks: list[int]) -> None:
        """Give each of the full `rows` one of `blocks`."""
        columns = self.rows["positions"][rows] // BLOCK_SIZE
        if columns.max() >= self.block_tables.shape[1]:
            self._resize_tables(2 * int(columns.max()))
        self.block_tables[rows, columns] = blocks

    def count_future_blocks(self, token_count: int) -> int:
        """Return how many more blocks the rows need for `token_count` more tokens each, or to reach their limits."""
        positions = self.rows["positions"]
        future_tokens = np.minimum(self.rows["max_new_tokens"] - self.rows["counters"], token_count)
        return int((count_blocks(positions + future_tokens) - count_blocks(positions)).sum())

    def _resize_tables(self, min_width: int) -> None:
        previous = self.block_tables
        self.block_tables = np.zeros((len(self), max(min_width, previous.shape[1])), dtype=np.int32)
        self.block_tables[: len(previous), : previous.shape[1]] = previous

    @staticmethod
    def _fill_sampling_fields(rows: Rows, sequences: Sequence[SequenceState]) -> None:
        requests = [sequence.request for sequence in sequences]
        counters = [len(sequence.token_ids) for sequence in sequences]
        sampling_batch = SamplingBatch.from_requests(requests, counters, torch.device("cpu"))
        for name in SAMPLING_FIELDS:
            rows[name] = getattr(sampling_batch, name).numpy()
        rows["max_new_tokens"] = [min(request.sampling.max_new_tokens, _MAX_NEW_TOKENS) for request in requests]
        rows["is_truncated"] = (rows["temperatures"] != 0) & ((rows["top_ks"] != 0) | (rows["top_ps"] < 1))
        rows["is_recorded"] = [request.record_start is not None for request in requests]

    def _update_groups(self) -> None:
        rows = self.rows
        group_ids = rows["group_ids"]
        rows["group_starts"] = np.searchsorted(group_ids, group_ids, side="left")
        rows["group_ends"] = np.searchsorted(group_ids, group_ids, side="right")
        rows["shared_lengths"][rows["group_ends"] - rows["group_starts"] == 1] = 0
