"""Categorical columns, which hold labels such as ON and OFF. Labels match regardless of case and spacing."""

from typing import Any

import numpy as np
from pyarrow import compute

from rollforge.offline_rl.data.columns.arrow import are_numberlike, is_text
from rollforge.offline_rl.data.columns.errors import InvalidValue, MissingValue
from rollforge.offline_rl.data.readers.safe_pickle import is_packed
from rollforge.offline_rl.data.spaces import Array
from rollforge.utils.text import normalize_category

_MAX_CATEGORIES = 64
_MISSING_VALUE_PATTERN = "(?i)^(?:|nan|inf|infinity|n/?a|null)$"


def has_categories(cells: Any) -> bool:
    """Return whether every cell begins with a letter, and at least one is not a boolean or a missing-value marker.

    Text in a column that also has numbers is an error, not a category.
    """
    if not is_text(cells) or is_packed(cells[0].as_py()):
        return False
    if any(compute.any(compute.match_substring_regex(sample, r"^\PL")).as_py() for sample in (cells[:8], cells)):
        return False
    return (
        compute.all(
            compute.or_(are_numberlike(cells), compute.match_substring_regex(cells, _MISSING_VALUE_PATTERN))
        ).as_py()
        is False
    )


def collect_categories(cells: Any, categories: list[str]) -> None:
    """Add the new labels in `cells` to `categories`, which stays sorted so that row order does not matter."""
    seen = set(map(normalize_category, categories))
    for category in map(str, filter(None, compute.unique(cells).to_pylist())):
        if normalize_category(category) not in seen:
            if len(categories) == _MAX_CATEGORIES:
                cause = (
                    f"{category[:40]!r} is not a number, and the column has more categories than the limit, "
                    f"{_MAX_CATEGORIES}."
                )
                raise InvalidValue(cells.to_pylist().index(category), cause)
            seen.add(normalize_category(category))
            categories.append(category)
    categories.sort(key=normalize_category)


def get_category_indices(cells: Any, categories: list[str]) -> Array:
    """Return each cell's index in `categories`, or -1 if it is absent."""
    category_indices = {normalize_category(category): index for index, category in enumerate(categories)}
    encoded = compute.dictionary_encode(cells, null_encoding="encode")
    dictionary_indices = [
        -1 if category is None else category_indices.get(normalize_category(str(category)), -1)
        for category in encoded.dictionary.to_pylist()
    ]
    return np.array(dictionary_indices, np.int64)[encoded.indices.to_numpy()]  # type: ignore[no-any-return]


def encode_categories(cells: Any, categories: list[str], as_index: bool = False) -> Array:
    """Return the cells one-hot encoded, or as indices if `as_index`. Raise MissingValue for an unknown label."""
    indices = get_category_indices(cells, categories)
    if (unknown_rows := np.flatnonzero(indices < 0)).size:
        row = int(unknown_rows[0])
        cell = cells[row].as_py()
        listing = ", ".join(categories)[:300]
        cause = "it is empty." if cell in (None, "") else f"{str(cell)[:40]!r} is not one of: {listing}."
        raise MissingValue(row, cause)
    return indices if as_index else np.eye(len(categories), dtype=np.float32)[indices]
