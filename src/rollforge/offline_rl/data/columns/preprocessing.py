"""Prepares a table's columns for parsing: rows of totals, timestamps, missing cells and categories."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.errors import InvalidValue, RowLocator
from rollforge.offline_rl.data.columns.matching import FLAG_FIELDS, ID_FIELDS, ColumnMatches, ColumnOptions
from rollforge.offline_rl.data.spaces import Array


def find_total_rows(
    columns: Mapping[str, Any], matched: ColumnMatches, options: ColumnOptions, locate_row: RowLocator
) -> list[Array]:
    """Return masks of the rows labelled as totals. Raise InputError for one unless bad rows are to be skipped."""
    numeric_fields = matched.keys() - {*ID_FIELDS, "time", "step"}
    numeric_names = {name for field in numeric_fields for name in matched[field]}
    flag_names = {name for flag in FLAG_FIELDS for name in matched.get(flag, ())}
    masks = []
    for name in (name for name in columns if name not in flag_names):
        column = columns[name]
        # A label in a numeric column is rejected later, like any other text there.
        if not _has_text(column) or not len(column) or (name in numeric_names and not str(column[0])[:1].isalpha()):
            continue
        from rollforge.offline_rl.data.columns.total_labels import find_total_labels

        if (mask := find_total_labels(column)) is None:
            continue
        if not options.skips_bad_rows:
            raise InputError(
                f"{locate_row(int(mask.argmax()))}, field '{name}': it labels a row of totals, "
                "which is not a step. Remove "
                "the row, or give --skip-bad-rows to leave it out."
            )
        masks.append(mask)
    return masks


def parse_time_field(
    columns: Mapping[str, Any], matched: ColumnMatches, options: ColumnOptions, locate_row: RowLocator
) -> Array | None:
    """Return the timestamps in seconds, or None if there is no time column or an auto-detected one does not parse."""
    if "time" not in matched:
        return None
    from rollforge.offline_rl.data.columns.timestamps import parse_timestamps

    try:
        times = parse_timestamps([columns[name] for name in matched["time"]])
        unparsed_rows = np.flatnonzero(np.isnan(times))
        if len(unparsed_rows) == len(times) or (
            len(unparsed_rows) and "time" in options.column_mapping and not options.skips_bad_rows
        ):
            raise InvalidValue(
                int(unparsed_rows[0]), "it is not a timestamp, such as 2026-03-02 09:00:00, or a number."
            )
    except InvalidValue as error:
        if "time" in options.column_mapping:
            raise error.to_input_error(locate_row, matched["time"][0]) from None
        return None
    return times


def preprocess_columns(
    columns: Mapping[str, Any],
    matched: ColumnMatches,
    options: ColumnOptions,
    locate_row: RowLocator,
    bad_row_masks: list[Array],
) -> Mapping[str, Any]:
    """Return `columns` with categories encoded. With `skips_bad_rows`, fill missing cells and record their masks."""
    is_first_block = not options.detected_layout
    for field, names in matched.items():
        options.detected_layout.setdefault(field, {name: [] for name in names})
    used = {name: field for field, names in matched.items() if field not in ("step", "time", "agent") for name in names}
    if not (
        options.skips_bad_rows
        or options.has_categories
        or (is_first_block and any(_has_text(columns[name]) for name in used))
    ):
        return columns
    from rollforge.offline_rl.data.columns import missing_values

    processed = dict(columns)
    vocabularies = missing_values.collect_vocabularies(columns, matched, options, is_first_block)
    for name, field in used.items():
        if options.skips_bad_rows:
            allowed = vocabularies.get(name)
            if allowed is not None and not options.expected_layout:  # in the first pass, any category is valid
                allowed = []
            processed[name], is_missing = missing_values.fill_missing_values(
                columns[name], allowed, is_id=field == "episode"
            )
            if is_missing is not None:
                bad_row_masks.append(is_missing)
        if name in vocabularies:
            as_index = matched["action"] == [name]
            processed[name] = missing_values.encode_categorical_column(
                processed[name], name, vocabularies[name], options, as_index=as_index, locate_row=locate_row
            )
    return processed


def _has_text(column: Any) -> bool:
    """Return whether `column` may hold text, without importing Arrow, which is slow to import."""
    if isinstance(column, list):
        return any(isinstance(cell, str) for cell in column)
    return column.dtype.kind in "OUT" if isinstance(column, np.ndarray) else hasattr(column, "to_pylist")
