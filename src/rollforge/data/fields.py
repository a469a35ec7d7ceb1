"""A row whose field names match regardless of case, spacing and punctuation, and functions that read its fields."""

import re
from collections.abc import Mapping, Sized
from functools import lru_cache
from typing import Any

from rollforge.data.literals import decode_cell
from rollforge.errors import InputError
from rollforge.utils.text import normalize_name

PLACEHOLDER = re.compile(r"\{([^\W\d][^{}\n]*)\}")  # in a prompt template; \w would exclude combining marks
_EMPTY_CELLS = frozenset({"", "[]", "{}", "null", "None", "nan", "NaN"})
_has_key = dict.__contains__  # twice as fast as super()


class _MissingFieldError(KeyError):
    def __str__(self) -> str:
        return f"{self.args[0]!r} (the row's fields: {self.args[1]})"


class Fields(dict[str, Any]):
    """A row with exact, then normalized, key lookup: `row["expected_answer"]` finds `Expected Answer`."""

    __slots__ = ()

    def __missing__(self, name: str) -> Any:
        matching_key = _find_matching_key(name, *self)
        if matching_key is None:
            raise _MissingFieldError(name, format_field_names(self))
        return self[matching_key]

    def __contains__(self, name: object) -> bool:
        return _has_key(self, name) or _find_matching_key(name, *self) is not None

    def get(self, name: str, default: Any = None, /) -> Any:
        """Return the value of the field that matches `name`, or `default`."""
        if _has_key(self, name):
            return self[name]
        matching_key = _find_matching_key(name, *self)
        return default if matching_key is None else self[matching_key]

    def has_any(self, *names: str) -> bool:
        """Return whether the row has any of `names`. This is one cached lookup, since most rows have none of them."""
        return bool(_select_present_names(names, *self))

    def select_present(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return the subset of `names` that the row has, in one cached lookup."""
        return _select_present_names(names, *self)


@lru_cache(maxsize=4096)  # all rows of a file have the same keys and get the same lookups
def _find_matching_key(name: Any, *keys: str) -> str | None:
    """Return the first key that equals `name` after normalization, or None."""
    normalized_name = normalize_name(str(name))
    return next((key for key in keys if normalize_name(str(key)) == normalized_name), None)


@lru_cache(maxsize=256)
def _select_present_names(names: tuple[str, ...], *keys: str) -> tuple[str, ...]:
    return tuple(name for name in names if _find_matching_key(name, *keys) is not None)


def is_filled(value: object) -> bool:
    """Return False if `value` is an empty cell: null in Parquet, "" in CSV, or NaN from pandas."""
    return value is not None and value != "" and value == value


def has_value(value: object) -> bool:
    """Return False if `value` is an empty cell, an empty container, or the CSV serialization of either."""
    if isinstance(value, str):
        return value.strip() not in _EMPTY_CELLS
    return len(value) > 0 if isinstance(value, Sized) else is_filled(value)


def get_first_field(row: Mapping[str, Any], *names: str) -> Any:
    """Return the value of the first non-empty field in `names`, or None.

    NeMo Gym may nest fields under `verifier_metadata`, and verl stores the answer as `reward_model.ground_truth`.
    """
    for name in names:
        if (value := row.get(name)) is not None and is_filled(value):
            return value.get("ground_truth", value) if isinstance(value, dict) and "answer" in names else value
    if isinstance(nested := row.get("verifier_metadata"), dict):
        return get_first_field(nested, *names)
    if "answer" in names and isinstance(nested := decode_cell(row.get("reward_model")), dict):
        return get_first_field(nested, "ground_truth")
    return None


def get_nested_value(row: Fields, path: str) -> Any:
    """Return the column named `path`, or else the value at a dotted path such as `answers.text.0`. Raise KeyError."""
    if path in row:
        return row[path]
    value: Any = row
    for key in path.split("."):
        value = decode_cell(value)
        if isinstance(value, list) and key.isdecimal() and int(key) < len(value):
            value = value[int(key)]
        elif isinstance(value, dict) and key in (nested := Fields(value)):
            value = nested[key]
        else:
            raise KeyError(path)
    return value


def format_ignore_hint(name: str) -> str:
    """Return the option that removes the field `name` from every row, for error messages."""
    return f"""--columns '{{"{name}": ""}}'"""


def require_field(row: Mapping[str, Any], *names: str) -> Any:
    """Return the value of the first non-empty field in `names`. Raise InputError if there is none."""
    if (value := get_first_field(row, *names)) is None:
        raise InputError(
            f"it has no '{names[0]}' (its fields: {format_field_names(row)}). Add it, or name it in --columns."
        )
    return value


def apply_column_mapping(row: Mapping[str, Any], columns: Mapping[str, str]) -> Fields:
    """Return the row with each key of `columns` set from its column. A key that maps to "" is removed."""
    fields = Fields(row)
    try:
        fields.update({name: get_nested_value(fields, column) for name, column in columns.items() if column})
    except KeyError as error:
        raise InputError(
            f"it has no '{error.args[0]}', which columns names (its fields: {format_field_names(row)})."
        ) from None
    for name, column in columns.items():
        if not column and (key := _find_matching_key(name, *fields)) is not None:
            del fields[key]
    return fields


def format_field_names(row: Mapping[str, Any]) -> str:
    """Return the row's first field names as a comma-separated string, for error messages."""
    return ", ".join(map(str, list(row)[:20]))[:300] or "none"
