"""Assigns the slots of a hybrid model's `StateCache` to running sequences and to cached prefixes.

A cached prefix is usable only up to a block that has a snapshot: the recurrent states after its last token. The tokens
after that are computed again. Snapshots are taken where prompts branch and, if a sequence's blocks are retained, at the
last block boundary of its prompt and of its completion.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from rollforge.inference.prefill import PrefillRequest
from rollforge.inference.running_batch import Rows
from rollforge.inference.sampler import SequenceState
from rollforge.models.kv_cache import BLOCK_SIZE
from rollforge.models.recurrent.state_cache import SCRATCH_SLOT


class StateManager:
    """Slot ids, with snapshots by block and LRU eviction.

    A running sequence has one slot. If it is retained it has a spare one too, and changes between the two at each block
    boundary, which leaves a snapshot behind without a copy.
    """

    def __init__(self, is_retained: Callable[[SequenceState], bool]) -> None:
        self.capacity = 0  # in addition to `SCRATCH_SLOT`
        self.slot_count = SCRATCH_SLOT + 1  # every id that was ever allocated is below this
        self._is_retained = is_retained
        self._free: list[int] = []
        self._snapshots: OrderedDict[int, int] = OrderedDict()  # block -> slot, least recently used first

    @property
    def available_count(self) -> int:
        """The capacity minus the slots of the running sequences."""
        return self.capacity - (self.slot_count - 1 - len(self._free) - len(self._snapshots))

    def count_required_slots(self, sequence: SequenceState) -> int:
        """Return the number of slots that `sequence` has while it runs."""
        return 2 if self._is_retained(sequence) else 1

    def assign_slots(self, requests: Sequence[PrefillRequest]) -> None:
        """Fill in the `states` of one step's `requests`, which will be prefilled in this order."""
        for request in requests:  # first, so that the allocations below evict these snapshots last
            self._find_snapshot(request)
        # A forward pass reads before it writes, so a request may take a slot that it or an earlier one starts from.
        for request in requests:
            self._find_snapshot(request)
            request.states.sequence_slots = [self._take_slot() for _ in request.sequences]
        for request in requests:
            request.states.spare_slots = [
                self._take_slot() if self._is_retained(sequence) else SCRATCH_SLOT for sequence in request.sequences
            ]
        self._plan_snapshots(requests)

    def prepare_decode_step(self, rows: Rows, full_rows: NDArray[np.intp]) -> None:
        """Set the slots that the next step reads and writes. `full_rows` are at a block boundary."""
        rows["source_slots"] = rows["state_slots"]
        retained_rows = full_rows[rows["spare_slots"][full_rows] != SCRATCH_SLOT]
        rows["state_slots"][retained_rows] = rows["spare_slots"][retained_rows]
        rows["spare_slots"][retained_rows] = rows["source_slots"][retained_rows]
        rows["has_snapshot"][retained_rows] = True

    def release_row(self, row: Rows, registered_blocks: Sequence[int]) -> None:
        """Free the slots of `row`. Keep its latest snapshot if `registered_blocks` holds all its full blocks."""
        slots = {int(row["state_slots"]), int(row["spare_slots"])} - {SCRATCH_SLOT}
        if row["positions"] % BLOCK_SIZE == 0:
            snapshot_slot = int(row["state_slots"])
        else:
            snapshot_slot = int(row["spare_slots"]) if row["has_snapshot"] else SCRATCH_SLOT
        if registered_blocks and snapshot_slot != SCRATCH_SLOT:
            self.drop_snapshot(registered_blocks[-1])
            self._snapshots[registered_blocks[-1]] = snapshot_slot
            slots.remove(snapshot_slot)
        self._free += sorted(slots)

    def drop_snapshot(self, block: int) -> None:
        """Free the snapshot of `block`, if it has one."""
        if block in self._snapshots:
            self._free.append(self._snapshots.pop(block))

    def _find_snapshot(self, request: PrefillRequest) -> None:
        """Make `request` start from the deepest snapshot among its matched blocks, or else from position 0."""
        states = request.states
        states.start_count = request.matched_count
        while states.start_count and request.shared_blocks[states.start_count - 1] not in self._snapshots:
            states.start_count -= 1
        states.source_slot = None
        if states.start_count:
            block = request.shared_blocks[states.start_count - 1]
            self._snapshots.move_to_end(block)
            states.source_slot = self._snapshots[block]

    def _plan_snapshots(self, requests: Sequence[PrefillRequest]) -> None:
        """Choose the snapshots that `requests` write, and start each request from those of earlier ones."""
        pinned_slots = {request.states.source_slot for request in requests}

        def add_snapshot(writer: PrefillRequest, block_count: int) -> None:
            block = writer.shared_blocks[block_count - 1]
            is_full = not self._free and self.slot_count > self.capacity
            can_evict = bool(self._snapshots) and next(iter(self._snapshots.values())) not in pinned_slots
            if block not in self._snapshots and (not is_full or can_evict):
                slot = self._take_slot()
                self._snapshots[block] = writer.states.snapshot_slots[block_count] = slot
                pinned_slots.add(slot)

        writers: dict[int, PrefillRequest] = {}  # the first request that computes each block
        for request in requests:
            states = request.states
            for block_count in range(request.matched_count, states.start_count, -1):
                block = request.shared_blocks[block_count - 1]
                if block in writers:
                    add_snapshot(writers[block], block_count)
                if block in self._snapshots:
                    states.start_count = block_count
                    states.source_slot = self._snapshots[block]
                    break
            if request.matched_count > states.start_count:
                add_snapshot(request, request.matched_count)
            # A chat template may drop a completion's reasoning, and the next turn then shares only this prompt.
            if len(request.shared_blocks) > states.start_count and any(map(self._is_retained, request.sequences)):
                add_snapshot(request, len(request.shared_blocks))
            for block in request.shared_blocks[states.start_count :]:
                writers.setdefault(block, request)

    def _take_slot(self) -> int:
        """Return a slot. The capacity is exceeded if none is available."""
        if self._free:
            return self._free.pop()
        if self._snapshots and self.slot_count > self.capacity:
            return self._snapshots.popitem(last=False)[1]
        self.slot_count += 1
        return self.slot_count - 1
