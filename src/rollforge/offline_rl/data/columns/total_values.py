"""Rejects a control table whose last row is an unlabeled totals row: the column sums of the preceding rows."""

from collections.abc import Iterable, Iterator
from itertools import groupby

import numpy as np

from rollforge.data.summary_rows import ColumnTotal, is_totals_row
from rollforge.errors import InputError
from rollforge.offline_rl.data.steps import StepBatch

_MAX_COLUMNS = 256  # a wider observation does not come from a spreadsheet
_MIN_MATCHING_SUMS = 2


def reject_total_rows(blocks: Iterable[tuple[object, StepBatch]]) -> Iterator[tuple[object, StepBatch]]:
    """Yield `blocks` unchanged. Raise InputError at the end of a source whose last row contains the column sums."""
    for _, source_blocks in groupby(blocks, lambda block: str(block[0])):
        totals = _RunningTotals()
        location = None
        for source, steps in source_blocks:
            location = steps.locate_row(len(steps) - 1) if totals.add_block(steps) else None
            yield source, steps
        if location:
            raise InputError(f"{location} looks like a row of totals: it holds the sums of the rows above. Remove it.")


class _RunningTotals:
    """The column sums of one source, accumulated over its blocks."""

    def __init__(self) -> None:
        self._row_count = 0
        self._sums = np.zeros(0)
        self._nonzero_counts = np.zeros(0, np.int64)

    def add_block(self, steps: StepBatch) -> bool:
        """Add `steps` to the sums, and return whether its last row equals the sum of all preceding rows."""
        arrays = [*steps.obs.values(), steps.action, steps.scalars["reward"]]
        if not steps.source_info.is_table or not len(steps) or sum(array[0].size for array in arrays) > _MAX_COLUMNS:
            return False
        values = np.concatenate([array.reshape(len(steps), -1) for array in arrays], axis=1)
        if not self._row_count:
            self._sums = np.zeros(values.shape[1])
            self._nonzero_counts = np.zeros(values.shape[1], np.int64)
        elif values.shape[1] != len(self._sums):  # StepStore rejects this block
            return False
        self._sums += values.sum(axis=0, dtype=np.float64)
        self._nonzero_counts += np.count_nonzero(values, axis=0)
        self._row_count += len(values)
        last = values[-1]
        columns = map(ColumnTotal, self._sums - last, self._nonzero_counts - (last != 0))
        is_skipped = "is_bad" in steps.scalars and steps.scalars["is_bad"][-1]
        return not is_skipped and is_totals_row(last.tolist(), list(columns), self._row_count - 1, _MIN_MATCHING_SUMS)
