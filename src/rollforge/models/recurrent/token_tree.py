"""Plans the convolutions and scans of one forward pass over packed batches, on the host.

A scan runs on segments: paths of the prefix tree, each of which starts from the final state of its parent segment. The
segments of one level are independent, and run together.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np

from rollforge.models.packing import Indices, PackedBatch

ZERO_STATE = 0  # the index of the initial state of a packed batch that starts at position 0
# The branches of a shorter shared segment each scan it again, which costs less than another level and its states.
_MIN_FORKED_SEGMENT_TOKENS = 16


@dataclass(slots=True)
class ScanLevel:
    """Independent segments, longest first."""

    segments: list[Indices] = field(default_factory=list)  # token indices
    # Each segment's initial state: an index into the previous level's segments, or into the initial states.
    parents: list[int] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class ConvolutionPlan:
    """A layout in which every token directly follows its `window_length` ancestors."""

    source_rows: Indices  # for each row of the layout: a row of the initial windows followed by the tokens
    token_rows: Indices  # [tokens]: each token's row in the layout


class TokenTree:
    """The tokens of `packed_batches`, concatenated. Batch i continues from the initial state `initial_states[i]`.

    The states after `output_tokens` are outputs of the forward pass.
    """

    def __init__(
        self, packed_batches: Sequence[PackedBatch], initial_states: Sequence[int], output_tokens: Sequence[int]
    ) -> None:
        self.output_tokens = np.array(output_tokens, dtype=np.int64)
        self.initial_state_count = max(initial_states) + 1
        # A depth is the number of ancestors within the packed batch.
        self._depths = np.concatenate([batch.positions - batch.start for batch in packed_batches])
        self.token_count = len(self._depths)
        self._initial_states = np.repeat(initial_states, [len(batch) for batch in packed_batches])
        # A run is a maximal range of tokens in which each is the parent of the next.
        self._run_starts = np.flatnonzero(np.diff(self._depths, prepend=self._depths[0]) != 1)
        self._runs = list(pairwise([*self._run_starts.tolist(), self.token_count]))
        self._parents = np.arange(self.token_count) - 1  # -1 for a token of depth 0
        path = np.empty(self._depths.max() + 1, dtype=np.int64)
        for start, end in self._runs:
            depth = self._depths[start]
            self._parents[start] = path[depth - 1] if depth else -1
            path[depth : depth + end - start] = np.arange(start, end)

    def plan_convolution(self, window_length: int) -> ConvolutionPlan:
        """Return the layout for a convolution whose kernel covers a token and `window_length` ancestors."""
        window_row_count = self.initial_state_count * window_length
        last_window_rows = (self._initial_states + 1) * window_length - 1
        token_parent_rows = np.where(self._parents < 0, last_window_rows, self._parents + window_row_count)
        parent_rows = np.concatenate([np.arange(window_row_count) - 1, token_parent_rows])
        tokens = np.arange(self.token_count)
        token_rows = tokens + window_length * np.searchsorted(self._run_starts, tokens, side="right")
        source_rows = np.empty(token_rows[-1] + 1, dtype=np.int64)
        source_rows[token_rows] = tokens + window_row_count
        ancestor_rows = self._run_starts + window_row_count
        for distance in range(1, window_length + 1):
            ancestor_rows = parent_rows[ancestor_rows]
            source_rows[token_rows[self._run_starts] - distance] = ancestor_rows
        return ConvolutionPlan(source_rows, token_rows)

    def plan_scan_levels(self) -> list[ScanLevel]:
        """Return segments that cover every token at least once. Exactly one of them ends at each output token."""
        is_required_end = np.zeros(self.token_count, dtype=bool)
        is_required_end[self.output_tokens] = True
        is_required_end[[end - 1 for _, end in self._runs]] = True
        is_end = is_required_end.copy()
        branch_points = self._parents[self._run_starts]
        is_end[branch_points[branch_points >= 0]] = True
        levels: list[ScanLevel] = []
        path = np.empty(self._depths.max() + 1, dtype=np.int64)
        ancestors: list[tuple[int, int]] = []  # for each level: the end of the segment on `path`, and its index
        for start, end in self._runs:
            depth = int(self._depths[start])
            path[depth : depth + end - start] = np.arange(start, end)
            while ancestors and ancestors[-1][0] > depth:
                ancestors.pop()
            for offset in np.flatnonzero(is_end[start:end]).tolist():
                segment_start, parent = ancestors[-1] if ancestors else (0, int(self._initial_states[start]))
                segment_end = depth + offset + 1
                if segment_end - segment_start < _MIN_FORKED_SEGMENT_TOKENS and not is_required_end[start + offset]:
                    continue
                if len(ancestors) == len(levels):
                    levels.append(ScanLevel())
                level = levels[len(ancestors)]
                ancestors.append((segment_end, len(level.segments)))
                level.segments.append(path[segment_start:segment_end].copy())
                level.parents.append(parent)
        return _sort_segments(levels, self.initial_state_count)


def _sort_segments(levels: Sequence[ScanLevel], initial_state_count: int) -> list[ScanLevel]:
    """Return `levels` with the longest segments first."""
    sorted_levels = []
    new_indices = np.arange(initial_state_count)
    for level in levels:
        order = np.argsort([-len(segment) for segment in level.segments], kind="stable")
        parents = new_indices[np.array(level.parents)[order]].tolist()
        sorted_levels.append(ScanLevel([level.segments[index] for index in order], parents))
        new_indices = np.argsort(order)
    return sorted_levels
