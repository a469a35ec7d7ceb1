"""Converts in-memory tables of tasks or examples (pandas, Arrow, Polars, datasets) to lists of rows."""

import re
from typing import Any

from rollforge.utils.arrow_nulls import remove_padding
from rollforge.utils.files import MAX_NESTING_DEPTH

_FILE_NAME = re.compile(r"hf:\S+|.*\.(jsonl?|ndjson|csv|tsv|parquet)", re.IGNORECASE)


def convert_table_to_rows(value: Any) -> Any:
    """Return a table of pandas, Arrow, Polars or datasets as a list of rows, and any other value unchanged."""
    if hasattr(value, "iloc") and hasattr(value, "columns"):
        records = value.astype(object).where(value.notna(), None).to_dict("records")
        arrays: list[object] = []
        rows = _convert_arrays(records, arrays)
        # pandas stores the lists that it read from Arrow as NumPy arrays. Objects built in Python have no padding.
        if not arrays:
            return rows
    elif method := next((name for name in ("to_pylist", "to_dicts", "to_list") if hasattr(value, name)), None):
        rows = getattr(value, method)()
    else:
        return value
    if not all(isinstance(row, dict) for row in rows):
        return rows
    located_rows = [(f"row {row_number}", row) for row_number, row in enumerate(rows, 1)]
    return [row for _, row in remove_padding(lambda: located_rows)]


def _convert_arrays(value: Any, arrays: list[object], depth: int = 0) -> Any:
    """Convert the NumPy arrays and scalars in `value` to Python types, and append each array to `arrays`."""
    if getattr(value, "ndim", 0):
        arrays.append(value)
    if hasattr(value, "tolist") and getattr(value, "ndim", 0) <= 2:  # more dimensions mark an image
        value = value.tolist()
    if depth > MAX_NESTING_DEPTH:  # row validation rejects it later
        return value
    if isinstance(value, dict):
        return {key: _convert_arrays(child, arrays, depth + 1) for key, child in value.items()}
    return [_convert_arrays(item, arrays, depth + 1) for item in value] if isinstance(value, list) else value


def coerce_task_rows(value: Any) -> Any:
    """Convert a table to rows, and a list of strings to rows with a `prompt`. Raise ValueError for file names."""
    value = convert_table_to_rows(value)
    if not (isinstance(value, list) and all(isinstance(item, str) for item in value)):
        return value
    if any(map(_FILE_NAME.fullmatch, value)):
        raise ValueError("it should be one file, or a list of rows or of prompts")
    return [{"prompt": item} for item in value]
