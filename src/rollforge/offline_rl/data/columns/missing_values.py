"""Handles categorical columns and missing values in tables, such as those that industrial data loggers write."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pyarrow import compute

from rollforge.offline_rl.data.columns.arrow import are_numberlike, is_text, to_arrow_cells
from rollforge.offline_rl.data.columns.categories import (
    collect_categories,
    encode_categories,
    get_category_indices,
    has_categories,
)
from rollforge.offline_rl.data.columns.errors import InvalidValue, RowLocator
from rollforge.offline_rl.data.columns.matching import ColumnMatches, ColumnOptions
from rollforge.offline_rl.data.spaces import Array

_VOCABULARY_FIELDS = {"obs": "obs", "next_obs": "obs", "action": "action"}


def collect_vocabularies(
    columns: Mapping[str, Any], matched: ColumnMatches, options: ColumnOptions, is_first_block: bool
) -> dict[str, list[str]]:
    """Return the category list of each categorical column. Categorical columns are detected in the first block."""
    vocabularies = {}
    for field in _VOCABULARY_FIELDS.keys() & matched.keys():
        category_lists = (
            (options.expected_layout or options.detected_layout).get(_VOCABULARY_FIELDS[field], {}).values()
        )
        if len(category_lists) == len(matched[field]):
            for name, categories in zip(matched[field], category_lists, strict=True):
                if categories or (
                    is_first_block and not options.expected_layout and has_categories(to_arrow_cells(columns[name]))
                ):
                    vocabularies[name] = categories
    return vocabularies


def encode_categorical_column(
    column: Any, name: str, categories: list[str], options: ColumnOptions, as_index: bool, locate_row: RowLocator
) -> Array:
    """Return the encoded column. In the first pass, only collect its categories and return zeros."""
    cells = to_arrow_cells(column)
    try:
        if cells is None:
            raise InvalidValue(0, f"it should hold category labels, such as {categories[0]!r}.")
        if options.expected_layout:
            return encode_categories(cells, categories, as_index)
        collect_categories(cells, categories)
        return np.zeros(len(cells))  # a placeholder until the second pass
    except InvalidValue as error:
        raise error.to_input_error(locate_row, name) from None


def fill_missing_values(column: Any, categories: list[str] | None, is_id: bool) -> tuple[Any, Array | None]:
    """Forward-fill the missing cells of `column`, so that it can be parsed.

    Return the filled column and a mask of the filled cells. The mask is None if no cell is missing.
    """
    if (cells := to_arrow_cells(column)) is None:
        return column, None
    is_present = cells.is_valid()
    if is_text(cells):
        is_present = compute.not_equal(cells, "")
        has_vectors = compute.any(compute.match_substring_regex(cells, r"^[\[{]|^\(.*,")).as_py()
        if categories is None and not (is_id or has_vectors):
            is_present = are_numberlike(cells)
    if categories:
        is_missing = get_category_indices(cells, categories) < 0
    else:
        is_missing = ~is_present.fill_null(False).to_numpy(zero_copy_only=False)
    if not is_missing.any():
        return column, None
    if is_missing.all():
        return [categories[0]] * len(cells) if categories else np.zeros(len(cells), np.int64), is_missing
    return cells.take(
        np.maximum.accumulate(np.where(is_missing, is_missing.argmin(), np.arange(len(cells))))
    ), is_missing
