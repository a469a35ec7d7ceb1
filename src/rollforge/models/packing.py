"""Plans padding-free micro-batches in which every shared prefix is computed once.

The sorted sequences are the leaves of a prefix tree, in depth-first order. A packed batch holds as much of that tree as
the token budget allows. For a larger subtree, the shared prefix gets a separate forward pass, and the packed batches of
its suffixes attend to its keys and values.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from rollforge.utils.tokens import count_common_prefix

type Indices = NDArray[np.int64]

# A forward pass has the fixed cost of reading the weights, so a shorter prefix is cheaper to recompute.
MIN_SHARED_PREFIX_TOKENS = 48


@dataclass(slots=True)
class PackedBatch:
    """The tokens of one forward pass. Token i attends to token j if `j <= i < subtree_end[j]`, and to the prefix."""

    prefix: Indices  # [start]: the token ids of the enclosing shared prefixes
    token_ids: Indices  # [tokens]
    positions: Indices  # [tokens]
    subtree_end: Indices  # [tokens]
    paths: dict[int, Indices]  # sequence index -> the indices in this batch of its tokens from position `start` on
    suffixes: list["PackedBatch"] = field(default_factory=list)  # non-empty only for a shared prefix

    @property
    def start(self) -> int:
        """The position of the first token, which is the length of the prefix."""
        return len(self.prefix)

    def __len__(self) -> int:
        return len(self.token_ids)


def plan_packed_batches(
    sequences: Sequence[Sequence[int]], prefix_limits: Sequence[int], max_tokens: int, start: int = 0
) -> list[PackedBatch]:
    """Return packed batches of at most `max_tokens` tokens that cover `sequences`.

    A batch exceeds the limit only if a single unbranched run of tokens does. The tokens of sequence i from
    `prefix_limits[i]` on never go into a shared prefix, so all of its required outputs come from one forward pass. Each
    limit must be less than the sequence's length. The first `start` tokens must be common to all sequences, and are
    assumed to be in the KV cache already.
    """
    return _PrefixTree(sequences, prefix_limits, max_tokens).plan_subtree(0, len(sequences), start) if sequences else []


class _PrefixTree:
    """An implicit prefix tree. A subtree is a range [low, high) of the sorted sequences, from position `start` on."""

    def __init__(self, sequences: Sequence[Sequence[int]], prefix_limits: Sequence[int], max_tokens: int) -> None:
        self.sequence_indices = sorted(range(len(sequences)), key=lambda index: tuple(sequences[index]))
        self.tokens = [np.array(sequences[index], dtype=np.int64) for index in self.sequence_indices]
        self.prefix_limits = np.array([prefix_limits[index] for index in self.sequence_indices])
        # The length of each sequence's common prefix with the previous one.
        self.common_lengths = np.array([0, *(count_common_prefix(*pair) for pair in pairwise(self.tokens))])
        self.cumulative_new_tokens = np.cumsum([len(tokens) for tokens in self.tokens] - self.common_lengths)
        self.max_tokens = max_tokens

    def plan_subtree(self, low: int, high: int, start: int) -> list[PackedBatch]:
        """Return the packed batches that cover the subtree [low, high) from position `start` on."""
        packed_batches = []
        pending = [(low, high)]  # a stack, since a tree can be deeper than Python's recursion limit
        while pending:
            low, high = pending.pop()
            if high - low == 1 or self._count_tokens(low, high, start) <= self.max_tokens:
                packed_batches.append(self._pack_subtree(low, high, start))
                continue
            branch_position = int(self.common_lengths[low + 1 : high].min())
            prefix_end = min(branch_position, int(self.prefix_limits[low:high].min()))
            if self._count_tokens(low, high, branch_position) == 0:  # copies of one sequence
                packed_batches.append(self._pack_subtree(low, high, start))
            elif prefix_end - start >= MIN_SHARED_PREFIX_TOKENS:
                packed_batches.append(self._pack_shared_prefix(low, high, start, prefix_end))
            else:
                pending += reversed(list(self._split_subtree(low, high, start, branch_position)))
        return packed_batches

    def _count_tokens(self, low: int, high: int, start: int) -> int:
        return (
            len(self.tokens[low]) - start + int(self.cumulative_new_tokens[high - 1] - self.cumulative_new_tokens[low])
        )

    def _split_subtree(self, low: int, high: int, start: int, branch_position: int) -> Iterator[tuple[int, int]]:
        """Yield maximal ranges within `max_tokens`, split at `branch_position` or where few tokens are recomputed."""
        is_cheap_split = self.common_lengths[low + 1 : high] <= max(
            branch_position, start + MIN_SHARED_PREFIX_TOKENS - 1
        )
        splits = [low + 1 + int(offset) for offset in np.flatnonzero(is_cheap_split)]
        for split, next_split in pairwise([*splits, high]):
            if self._count_tokens(low, next_split, start) > self.max_tokens:
                yield low, split
                low = split
        yield low, high

    def _pack_shared_prefix(self, low: int, high: int, start: int, end: int) -> PackedBatch:
        length = end - start
        return PackedBatch(
            prefix=self.tokens[low][:start],
            token_ids=self.tokens[low][start:end],
            positions=np.arange(start, end),
            subtree_end=np.full(length, length),
            paths={},
            suffixes=self.plan_subtree(low, high, end),
        )

    def _pack_subtree(self, low: int, high: int, start: int) -> PackedBatch:
        token_ids, positions, subtree_end = np.empty((3, self._count_tokens(low, high, start)), dtype=np.int64)
        paths = {}
        path = np.empty(0, dtype=np.int64)
        filled_count = 0
        for sorted_index in range(low, high):
            tokens = self.tokens[sorted_index]
            common_length = int(self.common_lengths[sorted_index]) if sorted_index > low else start
            new_indices = np.arange(filled_count, filled_count + len(tokens) - common_length)
            filled_count += len(new_indices)
            token_ids[new_indices] = tokens[common_length:]
            positions[new_indices] = np.arange(common_length, len(tokens))
            path = np.concatenate([path[: common_length - start], new_indices])
            subtree_end[path] = filled_count
            paths[self.sequence_indices[sorted_index]] = path
        return PackedBatch(self.tokens[low][:start], token_ids, positions, subtree_end, paths)
