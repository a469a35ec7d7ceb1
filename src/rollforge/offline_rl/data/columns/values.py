"""Converts a column in any input representation to leaves: arrays with one row per step."""

import math
import reprlib
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NoReturn

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.errors import InvalidValue, MissingValue
from rollforge.offline_rl.data.readers.safe_pickle import MAX_UNPACKED_BYTES, is_packed, materialize_value, unpack_value
from rollforge.offline_rl.data.spaces import Array, Leaves, Path

type PartEncoder = Callable[[Any, Path], Array | None]

_MAX_DEPTH = 16
_FLOAT32_MAX = float(np.finfo(np.float32).max)


def to_leaves(column: Any, path: Path = (), encode_part: PartEncoder | None = None) -> Leaves:
    """Return the leaves of `column`: an array, a list of cells, an Arrow array, or a dict or tuple of columns.

    `encode_part` receives each nested column with its path. If it returns an array, that is the column's only leaf.
    Raise InvalidValue for a cell that is not numeric, or whose structure differs from the first row's.
    """
    column = materialize_value(column)
    if len(path) > _MAX_DEPTH:
        raise InvalidValue(0, f"nested deeper than the limit, {_MAX_DEPTH} levels.", path)
    if encode_part and (encoded := encode_part(column, path)) is not None:
        return {path: encoded}
    convert = partial(to_leaves, encode_part=encode_part)
    if "pyarrow" in sys.modules and isinstance(column, sys.modules["pyarrow"].Array):
        from rollforge.offline_rl.data.columns.arrow import convert_arrow_to_leaves

        return convert_arrow_to_leaves(column, path, convert)
    if isinstance(column, Mapping):
        return _merge_leaves(convert(column[key], (*path, str(key))) for key in sorted(column, key=str))
    if isinstance(column, tuple):
        return _merge_leaves(convert(inner, (*path, index)) for index, inner in enumerate(column))
    if not isinstance(column, list):
        column = np.asarray(column)
        if not column.ndim:
            raise InvalidValue(0, "it should have a value for each step.", path)
        if column.dtype.kind in "biuf":
            return {path: column.astype(column.dtype.newbyteorder("="), copy=False)}
        column = column.tolist()
    return _convert_cells_to_leaves(column, path, convert)


def _merge_leaves(parts: Any) -> Leaves:
    return {path: leaf for part in parts for path, leaf in part.items()}


def _convert_cells_to_leaves(cells: list[Any], path: Path, convert: Callable[[Any, Path], Leaves]) -> Leaves:
    if not cells:
        return {path: np.empty(0)}
    if is_packed(cells[0]):
        cells = [_unpack_cell(cell, row, path) for row, cell in enumerate(cells)]
    first = cells[0]
    if isinstance(first, Mapping):
        _require_uniform_cells(
            cells, lambda cell: sorted(map(str, cell)) if isinstance(cell, Mapping) else None, "keys", path
        )
        return convert({key: [materialize_value(cell[key]) for cell in cells] for key in first}, path)
    if isinstance(first, list | tuple) and _is_heterogeneous_list(first):
        _require_uniform_cells(
            cells, lambda cell: len(cell) if isinstance(cell, list | tuple) else None, "length", path
        )
        return convert(tuple([materialize_value(part) for part in parts] for parts in zip(*cells, strict=True)), path)
    if isinstance(first, str):
        from rollforge.offline_rl.data.columns.arrow import convert_text_to_leaves

        return convert_text_to_leaves(["" if cell is None else str(cell) for cell in cells], path, convert)
    if 8 * len(cells) * math.prod(_infer_shape(first)) > 8 * MAX_UNPACKED_BYTES:
        raise InvalidValue(0, "it holds more numbers than the limit for one batch, 512 Mi.", path)
    try:
        array = np.array(cells)
    except (ValueError, OverflowError):
        array = np.array(None)
    return {path: array} if array.dtype.kind in "biuf" else _raise_for_invalid_cell(cells, path)


def _unpack_cell(cell: Any, row: int, path: Path) -> Any:
    try:
        return unpack_value(cell) if isinstance(cell, str) else cell
    except InputError as error:
        raise InvalidValue(row, str(error), path) from error


def _is_heterogeneous_list(cell: Sequence[Any]) -> bool:
    """Return whether the list `cell` represents a Tuple space, because its elements do not stack into one array."""
    return len({_infer_shape(part) for part in cell[:64]}) > 1 or any(isinstance(part, Mapping) for part in cell[:64])


def _infer_shape(cell: Any) -> tuple[int, ...]:
    shape: list[int] = []
    while isinstance(cell, list | tuple) and len(shape) <= _MAX_DEPTH:
        shape.append(len(cell))
        cell = cell[0] if cell else None
    return (*shape, *getattr(cell, "shape", ()))


def _require_uniform_cells(
    cells: list[Any], get_structure: Callable[[Any], object], property_name: str, path: Path
) -> None:
    """Raise InvalidValue for the first cell that is None, or whose `get_structure` differs from the first cell's."""
    expected = get_structure(cells[0])
    for row, cell in enumerate(cells):
        if cell is None:
            raise MissingValue(row, "it is empty.", path)
        if (actual := get_structure(cell)) != expected:
            raise InvalidValue(row, f"it has {property_name} {actual}, but the rows before it have {expected}.", path)


def _raise_for_invalid_cell(cells: list[Any], path: Path) -> NoReturn:
    """Find the cell that prevents `cells` from forming a numeric array, and raise InvalidValue for it."""
    for row, cell in enumerate(cells):
        try:
            is_numeric = np.array(cell).dtype.kind in "biuf"
        except (ValueError, OverflowError):
            is_numeric = False
        if not is_numeric:
            raise MissingValue(
                row, "it is empty." if cell is None else f"{reprlib.repr(cell)} is not all numbers.", path
            )
    _require_uniform_cells(cells, lambda cell: list(np.shape(cell)), "shape", path)
    raise InvalidValue(0, "its numbers have incompatible types.", path)


def find_non_finite(array: Array) -> Array:
    """Return a mask of the elements that are NaN or outside the float32 range."""
    return ~(np.abs(array.astype(np.float64)) <= _FLOAT32_MAX)


def require_finite(array: Array, path: Path = ()) -> None:
    """Raise MissingValue for the first element that is NaN or outside the float32 range."""
    if (
        array.dtype.kind == "f"
        and array.size
        and not -_FLOAT32_MAX <= float(array.min()) <= float(array.max()) <= _FLOAT32_MAX
    ):
        index = np.argwhere(find_non_finite(array))[0]
        cause = "not a number" if np.isnan(array[tuple(index)]) else "too large"
        raise MissingValue(int(index[0]), f"it is {array[tuple(index)]}, which is {cause}.", path)
