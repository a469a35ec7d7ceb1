"""Decides which sequences run and which blocks they use. It depends only on the order of its calls, never on time."""

from collections import OrderedDict
from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray

from rollforge.inference.block_manager import BlockManager, iter_block_contents
from rollforge.inference.prefill import PrefillRequest
from rollforge.inference.running_batch import RunningBatch, count_blocks
from rollforge.inference.sampler import SequenceState
from rollforge.inference.state_manager import StateManager
from rollforge.models.kv_cache import BLOCK_SIZE

# A sequence is admitted only if every running one can still grow by this much, which makes preemption rare.
_ADMISSION_LOOKAHEAD_TOKENS = 256
_MAX_PREFILL_INTERVAL_STEPS = 16
_MIN_PREFILL_FRACTION = 1 / 8  # of the running batch


class Scheduler:
    """Admits sequences in FIFO order, and preempts the newest when the KV cache is full.

    A preempted sequence keeps its tokens and is prefilled again later. At least one sequence always runs, even if it
    exceeds the capacity.
    """

    def __init__(self, max_batch_size: int, retain_all_prefixes: bool, has_recurrent_states: bool = False) -> None:
        """Create a scheduler. Without `retain_all_prefixes`, blocks outlive only a request that has an `episode`."""
        self._max_batch_size = max_batch_size
        self._retain_all_prefixes = retain_all_prefixes
        self.waiting: OrderedDict[tuple[int, ...], list[SequenceState]] = OrderedDict()  # by context
        self._has_recurrent_states = has_recurrent_states
        self._clear_allocations()
        self._steps_since_prefill = 0

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue `sequence`. Sequences with identical contexts are admitted as a group."""
        self.waiting.setdefault(sequence.context, []).append(sequence)

    def remove_waiting_sequence(self, sequence: SequenceState) -> bool:
        """Remove `sequence` from the queue, and return whether it was there."""
        context = sequence.context
        if sequence not in self.waiting.get(context, ()):
            return False
        self.waiting[context].remove(sequence)
        if not self.waiting[context]:
            del self.waiting[context]
        return True

    def match_prefix(self, token_ids: tuple[int, ...]) -> list[int]:
        """Return the cached blocks that a sequence with the context `token_ids` would start from."""
        return self.block_manager.match_prefix(iter_block_contents(token_ids, _count_shared_blocks(token_ids)))

    def admit_sequences(self, coalesce_prefills: bool) -> list[PrefillRequest]:
        """Append the waiting sequences that fit to `running`, and return their prefills in dependency order.

        Call this once per step. With `coalesce_prefills`, a few arrivals may wait for others to share their prefill.
        """
        self._steps_since_prefill += 1
        requests: list[PrefillRequest] = []
        batch_size = len(self.running)
        if not self.waiting or batch_size == self._max_batch_size or (coalesce_prefills and self._is_prefill_early()):
            return requests
        reserved_count = self.running.count_future_blocks(_ADMISSION_LOOKAHEAD_TOKENS)
        spare_slot_count = self.state_manager.available_count if self.state_manager else 0
        while self.waiting:
            token_ids, sequences = next(iter(self.waiting.items()))
            shared_count = _count_shared_blocks(token_ids)
            matched_blocks = self.match_prefix(token_ids)
            shared_cost = shared_count - len(matched_blocks) + self.block_manager.count_unreferenced(matched_blocks)
            spare_count = self.block_manager.available_count - reserved_count - shared_cost
            members: list[SequenceState] = []
            for sequence in sequences[: self._max_batch_size - batch_size]:
                future_count = _count_future_blocks(sequence, len(token_ids))
                spare_count -= 1 + future_count
                if self.state_manager:
                    spare_slot_count -= self.state_manager.count_required_slots(sequence)
                if min(spare_count, spare_slot_count) < 0 and batch_size:
                    break
                members.append(sequence)
                reserved_count += future_count
                batch_size += 1
            if members:
                requests.append(self._allocate_group(token_ids, members, matched_blocks, shared_count))
            del sequences[: len(members)]
            if sequences:
                break
            self.waiting.popitem(last=False)
        if requests:
            if self.state_manager:
                self.state_manager.assign_slots(requests)
            self.running.add_requests(requests)
            self._steps_since_prefill = 0
        return requests

    def has_blocks_for_decode_step(self) -> bool:
        """Return whether every running sequence can cache one more token without a preemption."""
        return len(self.running) <= 1 or len(self.running.find_full_rows()) <= max(
            self.block_manager.available_count, 0
        )

    def preempt_newest_sequence(self) -> None:
        """Move the last running sequence to the front of the queue. All its drawn tokens must have been appended."""
        self._requeue_sequences(self.running.sequences[-1:])
        self._release_rows(np.arange(len(self.running)) == len(self.running) - 1, is_preempted=True)

    def allocate_decode_blocks(self) -> None:
        """Give a new block to each running sequence whose last block is full, and select its state slots."""
        rows = self.running.find_full_rows()
        if len(rows):
            self.running.append_blocks(rows, self.block_manager.allocate_blocks(len(rows)))
        if self.state_manager:
            self.state_manager.prepare_decode_step(self.running.rows, rows)

    def remove_finished_sequences(self, finished: Collection[SequenceState]) -> None:
        """Remove the rows of `finished`, and those that have drawn their last token even if it has not been read."""
        rows = self.running.rows
        is_removed = rows["counters"] >= rows["max_new_tokens"]
        if finished:
            is_removed |= np.array([bool(sequence.stop_reason) for sequence in self.running.sequences], dtype=bool)
        if is_removed.any():
            self._release_rows(is_removed, is_preempted=False)

    def abort_sequences(self) -> None:
        """Drop all waiting and running sequences."""
        self.waiting.clear()
        self._release_rows(np.ones(len(self.running), dtype=bool), is_preempted=False)

    def reset_blocks(self, in_flight_sequences: Sequence[SequenceState]) -> None:
        """Forget every block, and requeue the unfinished sequences among `in_flight_sequences` and the running ones."""
        sequences = dict.fromkeys([*self.running.sequences, *in_flight_sequences])
        self._requeue_sequences([sequence for sequence in sequences if not sequence.stop_reason])
        self._clear_allocations()

    def _clear_allocations(self) -> None:
        self.running = RunningBatch()
        self.state_manager = StateManager(self._is_retained) if self._has_recurrent_states else None
        self.block_manager = BlockManager(0, self.state_manager.drop_snapshot if self.state_manager else None)

    def _is_retained(self, sequence: SequenceState) -> bool:
        """Return whether the blocks of `sequence` stay in the prefix cache after it finishes."""
        return self._retain_all_prefixes or sequence.request.episode is not None

    def _is_prefill_early(self) -> bool:
        """Return whether a prefill would closely follow the previous one, and add few rows relative to the batch."""
        min_row_count = _MIN_PREFILL_FRACTION * len(self.running)
        if self._steps_since_prefill >= min(min_row_count, _MAX_PREFILL_INTERVAL_STEPS):
            return False
        free_row_count = self._max_batch_size - len(self.running)
        return free_row_count < min_row_count or sum(map(len, self.waiting.values())) < min_row_count

    def _allocate_group(
        self, token_ids: tuple[int, ...], sequences: list[SequenceState], matched_blocks: list[int], shared_count: int
    ) -> PrefillRequest:
        block_manager = self.block_manager
        block_manager.add_references(matched_blocks, len(sequences))  # first, or an allocation could evict them
        new_blocks = block_manager.allocate_blocks(shared_count - len(matched_blocks))
        block_manager.add_references(new_blocks, len(sequences) - 1)
        shared_blocks = matched_blocks + new_blocks
        # Registered before they are written, so that later prompts of the same step share them.
        block_manager.register_prefix(shared_blocks, iter_block_contents(token_ids, shared_count), is_persistent=False)
        return PrefillRequest(
            token_ids=token_ids,
            sequences=sequences,
            shared_blocks=shared_blocks,
            matched_count=len(matched_blocks),
            last_blocks=block_manager.allocate_blocks(len(sequences)),
        )

    def _requeue_sequences(self, sequences: Sequence[SequenceState]) -> None:
        for sequence in reversed(sequences):
            context = sequence.context
            self.waiting.setdefault(context, []).insert(0, sequence)
            self.waiting.move_to_end(context, last=False)

    def _release_rows(self, is_removed: NDArray[np.bool_], is_preempted: bool) -> None:
        for row in np.flatnonzero(is_removed).tolist():
            sequence = self.running.sequences[row]
            blocks = self.running.get_blocks(row)
            registered_blocks = []
            if is_preempted or self._is_retained(sequence):
                full_count = int(self.running.rows["positions"][row]) // BLOCK_SIZE
                contents = iter_block_contents(sequence.context, full_count)
                registered_blocks = self.block_manager.register_prefix(
                    blocks[:full_count], contents, is_persistent=True
                )
            if self.state_manager:
                self.state_manager.release_row(self.running.rows[row], registered_blocks)
            self.block_manager.release_blocks(blocks)
        self.running.remove_rows(is_removed)


def _count_shared_blocks(token_ids: tuple[int, ...]) -> int:
    """The last token is always computed, for its hidden state, so its block is never shared."""
    return (len(token_ids) - 1) // BLOCK_SIZE


def _count_future_blocks(sequence: SequenceState, context_length: int) -> int:
    """Return the blocks that the waiting `sequence` needs within the lookahead, beyond those of its context."""
    # The last token of a completion is never cached.
    remaining_tokens = sequence.request.sampling.max_new_tokens - len(sequence.token_ids) - 1
    future_length = context_length + min(remaining_tokens, _ADMISSION_LOOKAHEAD_TOKENS)
    return int(count_blocks(future_length) - count_blocks(context_length))
