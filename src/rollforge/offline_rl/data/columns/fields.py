"""Parses the columns of one field into arrays, and validates their values."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.errors import InvalidValue, RowLocator
from rollforge.offline_rl.data.columns.matching import (
    COLUMN_ALIASES,
    FLAG_FIELDS,
)
from rollforge.offline_rl.data.columns.values import PartEncoder, find_non_finite, require_finite, to_leaves
from rollforge.offline_rl.data.readers.safe_pickle import materialize_value
from rollforge.offline_rl.data.spaces import Array, Leaves


def parse_ids(column: Any, count: int) -> Array:
    """Return `column` as an array of ids. A scalar is repeated `count` times."""
    if hasattr(column, "to_pylist"):
        return column.to_numpy(zero_copy_only=False)  # type: ignore[no-any-return]
    ids = np.array(materialize_value(column), dtype=object if isinstance(column, list) else None)  # ids may exceed 2^63
    return ids.ravel() if ids.ndim else np.full(count, ids)


def find_rows_without_id(ids: Array) -> Array:
    """Return the indices of the `ids` that are NaN, None or empty."""
    is_nan = ids != ids
    return np.flatnonzero(is_nan | np.equal(ids, None) | (ids == "") if ids.dtype.kind == "O" else is_nan)  # type: ignore[call-overload]


def parse_field(
    columns: Mapping[str, Any],
    names: list[str],
    field: str,
    locate_row: RowLocator,
    bad_row_masks: list[Array] | None,
    encode_part: PartEncoder | None,
) -> Leaves:
    """Return the leaves of one field, concatenating its columns.

    If `bad_row_masks` is not None, append a mask of the non-finite rows to it instead of raising InputError.
    """
    parts = []
    for name in names:
        try:
            parts.append(leaves := to_leaves(columns[name], (), encode_part))
            if not leaves:
                raise InvalidValue(0, "it is empty.")
            for path, leaf in leaves.items():
                if bad_row_masks is None or field == "step":
                    require_finite(leaf, path)
                elif (is_missing := find_non_finite(leaf)).any():
                    leaves[path] = np.where(is_missing, 0, leaf)
                    bad_row_masks.append(np.any(is_missing.reshape(len(leaf), -1), axis=1))
        except InvalidValue as error:
            if field == "step" and name in COLUMN_ALIASES[field]:  # such as a time of day: use the row order
                return {(): np.full(len(columns[name]), np.nan)}
            if field == "step":
                raise InputError(
                    f"{error.to_input_error(locate_row, name)} For timestamps, name the column as time."
                ) from None
            raise error.to_input_error(locate_row, name) from None
    if len(parts) == 1 and not re.search(r"\d]?$", names[0]):
        return parts[0]
    if any(list(part) != [()] or len(part[()]) != len(parts[0].get((), ())) for part in parts):
        raise InputError(
            f"{locate_row(0)}: the columns {', '.join(names)} should be numbers, equally many, to form '{field}'."
        )
    return {(): np.concatenate([part[()].reshape(len(part[()]), -1) for part in parts], axis=1)}


def parse_scalar_field(name: str, leaves: Leaves, count: int) -> Array:
    """Return one value per step, validating flags and probabilities."""
    if list(leaves) != [()] or leaves[()].size != count:
        raise InvalidValue(0, "it should be one number for each step.")
    values = leaves[()].reshape(count)
    if name in FLAG_FIELDS:
        if (invalid_rows := np.flatnonzero((values != 0) & (values != 1))).size:
            row = int(invalid_rows[0])
            raise InvalidValue(row, f"it is {values[row]}, but should be true or false.")
        return values.astype(bool)
    if name == "action_prob" and (invalid_rows := np.flatnonzero(values < 0)).size:
        row = int(invalid_rows[0])
        raise InvalidValue(row, f"it is {values[row]}. For logarithms, name the column action_logp.")
    return values
