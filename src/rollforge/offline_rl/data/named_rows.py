"""Converts a policy's observations and actions from and to rows of the table that it was trained on."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from rollforge.data.fields import Fields, format_field_names
from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.errors import InvalidValue
from rollforge.offline_rl.data.columns.matching import ColumnLayout, get_action_categories, list_feature_names
from rollforge.offline_rl.data.columns.values import require_finite, to_leaves
from rollforge.offline_rl.data.spaces import Array


def is_row(observation: Any, layout: ColumnLayout) -> bool:
    """Return whether `observation` is a mapping, or a data frame or series that has a column of `layout`."""
    if isinstance(observation, Mapping) or not hasattr(observation, "keys"):
        return isinstance(observation, Mapping)
    return any(column in Fields.fromkeys(observation.keys()) for column in layout["obs"])


def convert_row_to_observation(row: Any, layout: ColumnLayout) -> Array:
    """Return the feature vector of `row`, or a batch of vectors if its columns hold sequences."""
    fields = Fields((key, row[key]) for key in row.keys())  # noqa: SIM118
    parts = []
    batch_sizes = set()
    for column, categories in layout["obs"].items():
        if column not in fields:
            raise InputError(f"The observation has no '{column}' (its fields: {format_field_names(fields)}).")
        is_scalar = np.ndim(value := fields[column]) == 0
        cells: Any = [value]
        if not is_scalar:
            cells = list(value) if isinstance(value, list | tuple) else np.asarray(value)
        try:
            parts.append(
                _encode_one_hot(cells, categories) if categories else to_leaves(cells)[()].reshape(len(cells), -1)
            )
            require_finite(parts[-1])
        except InvalidValue as error:
            raise error.to_input_error(lambda _: "The observation", column) from None
        batch_sizes.add(None if is_scalar else len(cells))
    if len(batch_sizes) > 1:
        raise InputError("The observation's columns hold different numbers of values.")
    return np.concatenate(parts, 1)[0 if batch_sizes == {None} else slice(None)]


def _encode_one_hot(cells: Any, categories: list[str]) -> Array:
    from rollforge.offline_rl.data.columns.arrow import to_arrow_cells
    from rollforge.offline_rl.data.columns.categories import encode_categories

    return encode_categories(to_arrow_cells(cells), categories)


def convert_actions_to_row(actions: Array, layout: ColumnLayout, is_batch: bool) -> dict[str, Any]:
    """Return a batch of `actions` by column name. Unless `is_batch`, return only the first row's values."""
    columns = layout["action"]
    if categories := get_action_categories(layout):
        values = [np.array(categories)[actions]]
    elif actions[:1].size == len(list_feature_names(columns)):
        flat = actions.reshape(len(actions), -1)
        values = [
            np.array(categories)[flat[:, part].argmax(1)] if categories else flat[:, part.start]
            for part, categories in iter_column_slices(columns)
        ]
    else:  # a column holds vectors
        return {", ".join(columns): actions if is_batch else actions[0]}
    return {column: value if is_batch else value[0].item() for column, value in zip(columns, values, strict=True)}


def iter_column_slices(columns: Mapping[str, list[str]]) -> Iterator[tuple[slice, list[str]]]:
    """Yield each column's slice of the feature vector, with its categories."""
    start = 0
    for categories in columns.values():
        stop = start + (len(categories) or 1)
        yield slice(start, stop), categories
        start = stop
