"""Reads and writes a hybrid model's recurrent states in the forward passes of a prefill."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import numpy as np
from torch import Tensor, nn

from rollforge.distributed.transfers import upload_array
from rollforge.models.kv_cache import BLOCK_SIZE
from rollforge.models.language_model import LanguageModel
from rollforge.models.packing import Indices, PackedBatch
from rollforge.models.recurrent.state_cache import StateCache
from rollforge.models.recurrent.token_tree import ZERO_STATE, TokenTree
from rollforge.models.recurrent.tree_recurrence import TreeRecurrence


@dataclass(slots=True)
class PrefillStates:
    """The slots of a `PrefillRequest` in the `StateCache`. `StateManager.assign_slots` fills them in."""

    start_count: int = 0  # the prefill starts after this many blocks
    source_slot: int | None = None  # the snapshot there, or None at position 0
    sequence_slots: list[int] = field(default_factory=list)  # the first also carries the states between chunks
    spare_slots: list[int] = field(default_factory=list)
    snapshot_slots: dict[int, int] = field(default_factory=dict)  # the snapshots to write, by their block count

    def get_source_slot(self, start: int) -> int | None:
        """Return the slot that the chunk from position `start` continues, or None if `start` is 0."""
        return self.source_slot if start == self.start_count * BLOCK_SIZE else self.sequence_slots[0]

    def plan_writes(self, start: int, token_indices: Indices, is_last: bool) -> dict[int, int]:
        """Return the token whose states each slot receives, for the chunk of `token_indices` from position `start`."""
        slots = self.sequence_slots if is_last else self.sequence_slots[:1]
        writes = dict.fromkeys(slots, int(token_indices[-1]))
        for block_count, slot in self.snapshot_slots.items():
            if start < block_count * BLOCK_SIZE <= start + len(token_indices):
                writes[slot] = int(token_indices[block_count * BLOCK_SIZE - 1 - start])
        return writes


def make_prefill_recurrence(
    model: LanguageModel,
    cache: StateCache,
    packed_batches: Sequence[PackedBatch],
    source_slots: Sequence[int | None],
    chunk_writes: Iterable[dict[int, int]],
) -> TreeRecurrence:
    """Return the metadata of a pass in which `packed_batches[i]` continues the states in `source_slots[i]`."""
    writes = {slot: token for chunk in chunk_writes for slot, token in chunk.items()}
    read_slots = [slot for slot in source_slots if slot is not None]
    initial_states = [ZERO_STATE if slot is None else ZERO_STATE + 1 + read_slots.index(slot) for slot in source_slots]
    device = model.device.torch_device
    uploaded = upload_array(np.array([*read_slots, *writes], dtype=np.int64), device)
    sources, targets = uploaded.tensor_split([len(read_slots)])

    def read_states(layer: nn.Module) -> Tensor:
        return cache.get_layer(layer).index_select(0, sources)

    def write_states(layer: nn.Module, states: Tensor) -> None:
        cache.get_layer(layer).index_put_((targets,), states)

    tree = TokenTree(packed_batches, initial_states, list(writes.values()))
    return TreeRecurrence(tree, model.backend.plan_segment_scan, device, read_states, write_states)
