"""Allocates the blocks of the paged KV cache, and finds the blocks that already hold a prefix."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count

import numpy as np

from rollforge.models.kv_cache import BLOCK_SIZE, SCRATCH_BLOCK

_EMPTY_PREFIX_ID = 0


def iter_block_contents(token_ids: tuple[int, ...], block_count: int) -> Iterator[Hashable]:
    """Yield, for each of the first `block_count` blocks, everything that it adds to the model's input."""
    return (token_ids[index * BLOCK_SIZE : (index + 1) * BLOCK_SIZE] for index in range(block_count))


@dataclass(slots=True)
class _PrefixEntry:
    """A full block that can be found by its prefix."""

    key: tuple[int, Hashable]  # the preceding block's `prefix_id`, and this block's content
    prefix_id: int  # never reused, so evicting a block makes its descendants unreachable instead of wrong
    is_persistent: bool = False  # if True, it outlives its last reference until it is evicted


class BlockManager:
    """Reference-counted block ids, with a prefix index and LRU eviction. Keys are compared exactly, not by hash."""

    def __init__(self, capacity: int, on_unregister: Callable[[int], None] | None = None) -> None:
        """Manage `capacity` blocks, in addition to `SCRATCH_BLOCK`. `on_unregister` gets each that loses its prefix."""
        self._on_unregister = on_unregister
        self.capacity = capacity
        self.block_count = SCRATCH_BLOCK + 1  # every id that was ever allocated is below this
        self._reference_counts = np.zeros(self.block_count, dtype=np.int64)
        self._free: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()  # least recently used first
        self._entries: dict[int, _PrefixEntry] = {}
        self._blocks_by_key: dict[tuple[int, Hashable], int] = {}
        self._prefix_ids = count(_EMPTY_PREFIX_ID + 1)

    @property
    def available_count(self) -> int:
        """The capacity minus the number of referenced blocks. It is negative if more than that were allocated."""
        return self.capacity - (self.block_count - 1 - len(self._free) - len(self._evictable))

    def match_prefix(self, contents: Iterable[Hashable]) -> list[int]:
        """Return the registered blocks that hold the longest prefix of `contents`."""
        blocks = []
        prefix_id = _EMPTY_PREFIX_ID
        for content in contents:
            block = self._blocks_by_key.get((prefix_id, content))
            if block is None:
                break
            blocks.append(block)
            prefix_id = self._entries[block].prefix_id
        return blocks

    def count_unreferenced(self, blocks: Sequence[int]) -> int:
        """Return by how much adding references to `blocks` would lower `available_count`."""
        return sum(block in self._evictable for block in blocks)

    def add_references(self, blocks: Sequence[int], reference_count: int = 1) -> None:
        """Add `reference_count` references to each of the distinct `blocks`, which are matched or allocated."""
        for block in blocks:
            self._evictable.pop(block, None)
        self._reference_counts[list(blocks)] += reference_count

    def allocate_blocks(self, block_count: int) -> list[int]:
        """Return `block_count` blocks with one reference each. The capacity is exceeded if too few are available."""
        blocks = [self._take_block() for _ in range(block_count)]
        if self.block_count > len(self._reference_counts):
            self._reference_counts = np.pad(self._reference_counts, (0, self.block_count))
        self._reference_counts[blocks] = 1
        return blocks

    def register_prefix(self, blocks: Sequence[int], contents: Iterable[Hashable], is_persistent: bool) -> list[int]:
        """Let `match_prefix` find the referenced `blocks`, which hold `contents` from the start of a sequence.

        If another block already holds the same prefix, that one stays registered. Return the registered blocks.
        """
        registered_blocks = []
        prefix_id = _EMPTY_PREFIX_ID
        for block, content in zip(blocks, contents, strict=True):
            key = (prefix_id, content)
            if key not in self._blocks_by_key:
                self._unregister_block(block)
                self._blocks_by_key[key] = block
                self._entries[block] = _PrefixEntry(key, next(self._prefix_ids))
            registered_blocks.append(self._blocks_by_key[key])
            entry = self._entries[registered_blocks[-1]]
            entry.is_persistent |= is_persistent
            prefix_id = entry.prefix_id
        return registered_blocks

    def release_blocks(self, blocks: Sequence[int]) -> None:
        """Remove one reference from each of a sequence's `blocks`. Later blocks are evicted before earlier ones."""
        block_array = np.array(blocks[::-1], dtype=np.int64)
        self._reference_counts[block_array] -= 1
        for block in block_array[self._reference_counts[block_array] == 0].tolist():
            if block in self._entries and self._entries[block].is_persistent:
                self._evictable[block] = None
            else:
                self._unregister_block(block)
                self._free.append(block)

    def _take_block(self) -> int:
        if self._free:
            return self._free.pop()
        if self._evictable and self.block_count > self.capacity:
            block, _ = self._evictable.popitem(last=False)
            self._unregister_block(block)
            return block
        self.block_count += 1
        return self.block_count - 1

    def _unregister_block(self, block: int) -> None:
        if entry := self._entries.pop(block, None):
            del self._blocks_by_key[entry.key]
            if self._on_unregister:
                self._on_unregister(block)
