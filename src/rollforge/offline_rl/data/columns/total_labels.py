"""Finds the cells of a control table that label a row of totals, such as `Total` in the timestamp column."""

from typing import Any

import numpy as np
from pyarrow import compute

from rollforge.data.summary_rows import SUMMARY_LABEL, TOTAL_LABEL
from rollforge.offline_rl.data.columns.arrow import is_text, to_arrow_cells
from rollforge.offline_rl.data.spaces import Array


def find_total_labels(column: Any) -> Array | None:
    """Return a mask of the cells in `column` that label a totals row, such as `Total`, or None if there are none."""
    if not is_text(cells := to_arrow_cells(column)):
        return None
    texts = compute.unique(cells.filter(compute.match_substring_regex(cells, r"^\pL")))
    labels = texts.filter(compute.match_substring_regex(texts, SUMMARY_LABEL))
    if not len(labels):
        return None
    is_label: Array = compute.is_in(cells, labels).to_numpy(zero_copy_only=False)
    is_total = compute.match_substring_regex(cells, TOTAL_LABEL).fill_null(False).to_numpy(zero_copy_only=False)
    is_trailing: Array = np.logical_and.accumulate(is_label[::-1])[::-1]
    if len(labels) == len(texts) and not is_label.all():
        if compute.any(compute.match_substring_regex(cells, r"^\W*\d")).as_py():  # among timestamps or numbers
            return is_label
        # Among empty cells, `Max` may be a note or a name, unless it appears only below the data.
        return is_label if is_total.any() or is_trailing.sum() == is_label.sum() == len(labels) else None
    # A spreadsheet labels the subtotal of the group `A` as `A Total`, and the last row as `Grand Total`.
    groups = {"Grand", *texts.to_pylist()}
    subtotals = [label for label in labels.to_pylist() if label.rpartition(" ")[0] in groups]
    if subtotals and (is_subtotal := np.isin(cells.to_numpy(zero_copy_only=False), subtotals)).sum() == len(subtotals):
        return is_subtotal | is_trailing
    # Among other words, `Max` or `Average` may be a category, and so may a `Total` that data follows.
    return is_trailing if is_total.sum() == 1 and is_total[is_trailing].any() else None
