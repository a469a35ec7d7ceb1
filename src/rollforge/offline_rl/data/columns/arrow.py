"""Vectorized conversion of Arrow columns to arrays. Text may use spreadsheet number formats.

Values that are not Arrow arrays go to the `to_leaves` argument, since `values.py`, which defines it, imports this
module.
"""

import json
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
from pyarrow import compute

from rollforge.data.literals import exceeds_nesting_limit
from rollforge.offline_rl.data.columns.decimal_marks import resolve_commas
from rollforge.offline_rl.data.columns.errors import InvalidValue, MissingValue
from rollforge.offline_rl.data.readers.safe_pickle import is_packed
from rollforge.offline_rl.data.spaces import Array, Leaves, Path
from rollforge.utils.decimal_marks import ANY_STYLE
from rollforge.utils.files import format_nesting_error
from rollforge.utils.text import BOOLEAN_BY_WORD

type LeafConverter = Callable[[Any, Path], Leaves]

_LIST_ARRAY_TYPES = (pa.ListArray, pa.LargeListArray, pa.FixedSizeListArray)
_NUMBERLIKE_PATTERN = f"(?i)^(?:{ANY_STYLE}|{'|'.join(BOOLEAN_BY_WORD)})$"


def to_arrow_cells(column: Any) -> Any:
    """Return `column` as an Arrow array with whitespace trimmed from text, or None if Arrow cannot represent it."""
    if isinstance(column, Mapping | tuple) or getattr(column, "ndim", 1) != 1:
        return None
    try:
        cells = column if isinstance(column, pa.Array) else pa.array(column, from_pandas=True)
    except (pa.ArrowException, TypeError, ValueError, OverflowError):  # such as numbers mixed with text
        if not all(cell is None or np.isscalar(cell) for cell in column):
            return None
        cells = pa.array([None if cell is None else str(cell) for cell in column])
    cells = cells.dictionary_decode() if isinstance(cells, pa.DictionaryArray) else cells
    return compute.utf8_trim_whitespace(cells) if is_text(cells) else cells


def is_text(cells: Any) -> bool:
    """Return whether `cells` is an Arrow string array."""
    return isinstance(cells, pa.StringArray | pa.LargeStringArray)


def are_numberlike(cells: Any) -> Any:
    """Return an Arrow mask of the text `cells` that match the pattern of a number or a boolean."""
    return compute.match_substring_regex(cells, _NUMBERLIKE_PATTERN)


def extract_columns(batch: Any) -> dict[str, Any]:
    """Return a record batch's columns by name, restoring the shape of the tensors that Ray stores flattened."""
    columns = {}
    for field, column in zip(batch.schema, batch.columns, strict=True):
        if isinstance(column, pa.ExtensionArray):  # Ray is imported, or the type is Arrow's own tensor
            shape = getattr(column.type, "shape", None)
            column = column.storage
        else:
            metadata = field.metadata or {}
            is_tensor = metadata.get(b"ARROW:extension:name", b"").startswith(b"ray.data.arrow_tensor")
            shape = json.loads(metadata[b"ARROW:extension:metadata"]) if is_tensor else None
        for size in reversed(list(shape or ())[1:]):
            column = _group_list_values(column, size)
        columns[field.name] = column
    return columns


def _group_list_values(column: Any, size: int) -> Any:
    """Split each list of `column` into sublists of `size` values."""
    offsets = np.append(0, np.cumsum(compute.list_value_length(column).to_numpy() // size))
    return pa.LargeListArray.from_arrays(offsets, pa.FixedSizeListArray.from_arrays(column.flatten(), size))


def convert_arrow_to_leaves(column: Any, path: Path, to_leaves: LeafConverter) -> Leaves:
    """Convert the Arrow `column` to leaf arrays. Raise InvalidValue for a null, ragged or non-numeric cell."""
    if column.null_count:
        raise MissingValue(compute.index(column.is_null(), True).as_py(), "it is empty.", path)
    if isinstance(column, pa.DictionaryArray | pa.ExtensionArray):
        decoded = column.storage if hasattr(column, "storage") else column.dictionary_decode()
        return convert_arrow_to_leaves(decoded, path, to_leaves)
    if isinstance(column, pa.StructArray):
        return to_leaves(dict(zip((field.name for field in column.type), column.flatten(), strict=True)), path)
    if isinstance(column, _LIST_ARRAY_TYPES):
        return _convert_lists_to_leaves(column, path, to_leaves)
    if is_text(column):
        return convert_text_to_leaves(column, path, to_leaves)
    if pa.types.is_decimal(column.type):
        column = column.cast(pa.float64())
    return to_leaves(column.to_numpy(zero_copy_only=False), path)


def _convert_lists_to_leaves(column: Any, path: Path, to_leaves: LeafConverter) -> Leaves:
    lengths = compute.list_value_length(column).to_numpy()
    if (ragged_rows := np.flatnonzero(lengths != lengths[0])).size:
        raise InvalidValue(
            int(ragged_rows[0]),
            f"it has {lengths[ragged_rows[0]]} values, but the rows before it have {lengths[0]}.",
            path,
        )
    if not lengths[0]:
        raise InvalidValue(0, "it is empty.", path)
    try:
        inner = convert_arrow_to_leaves(column.flatten(), path, to_leaves)
    except InvalidValue as error:
        error.row //= int(lengths[0])
        raise
    return {key: leaf.reshape(len(column), lengths[0], *leaf.shape[1:]) for key, leaf in inner.items()}


def convert_text_to_leaves(cells: Any, path: Path, to_leaves: LeafConverter) -> Leaves:
    """Parse text cells as packed values, JSON, vectors or numbers, according to the first cell."""
    column = compute.utf8_trim_whitespace(pa.array(cells) if isinstance(cells, list) else cells)
    first = column[0].as_py()
    if is_packed(first):
        return to_leaves(column.to_pylist(), path)
    if first.startswith("{") or first.count("[") > 1:
        return to_leaves([_parse_json_cell(cell, row, path) for row, cell in enumerate(column.to_pylist())], path)
    if first.startswith("[") or (first.startswith("(") and "," in first):  # a vector; (5) may be a spreadsheet's -5
        space_separated = compute.utf8_trim(compute.replace_substring(column, ",", " "), "[]() \n")
        return _convert_lists_to_leaves(compute.ascii_split_whitespace(space_separated), path, to_leaves)
    return {path: _parse_numbers(column, path)}


def _parse_json_cell(cell: str, row: int, path: Path) -> Any:
    if exceeds_nesting_limit(cell):
        raise InvalidValue(row, format_nesting_error(), path)
    try:
        return json.loads(cell)
    except ValueError as error:
        raise InvalidValue(row, f"{cell[:40]!r} is not valid JSON.", path) from error


def _parse_numbers(column: Any, path: Path) -> Array:
    """Parse the text `column` as integers if every cell is an integer literal, and otherwise as floats.

    The dtype matters: 20.0 is treated as continuous, but 20 may be discrete.
    """
    if (numbers := _cast_numeric_column(column)) is not None:
        return numbers
    normalized = compute.utf8_ltrim(compute.replace_substring(compute.utf8_lower(column), "\N{MINUS SIGN}", "-"), "+")
    for boolean, digit in ((True, "1"), (False, "0")):
        words = pa.array(word for word, value in BOOLEAN_BY_WORD.items() if value is boolean)
        normalized = compute.if_else(compute.is_in(normalized, words), digit, normalized)
    with_decimal_points = resolve_commas(normalized, column, path)
    if (numbers := _cast_numeric_column(with_decimal_points)) is not None:
        return numbers
    row = next(
        row
        for row in range(len(with_decimal_points))
        if _cast_numeric_column(with_decimal_points[row : row + 1]) is None
    )
    cell = column[row].as_py()
    raise MissingValue(row, f"{cell[:40]!r} is not a number." if cell else "it is empty.", path)


def _cast_numeric_column(column: Any) -> Array | None:
    """Return `column` as int64, or else as float64, or None if neither cast succeeds."""
    for arrow_type in (pa.int64(), pa.float64()):
        try:
            column[:8].cast(arrow_type)  # fail fast: an unsuccessful cast of a long column is slow
            return column.cast(arrow_type).to_numpy()  # type: ignore[no-any-return]
        except pa.ArrowInvalid:
            continue
    return None
