"""Encodes the text parts of a nested observation as category indices, and replaces unselected parts with zeros."""

import reprlib
from typing import Any

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError, suggest_closest_name
from rollforge.offline_rl.data.columns.errors import InvalidValue, MissingValue
from rollforge.offline_rl.data.spaces import (
    Array,
    Path,
    Space,
    TextCategory,
    UnusedPart,
    format_dotted_path,
    iter_leaves,
)

_MAX_LABELS = 1000  # per text part


class ObservationParts:
    """The selected parts and the text labels of one dataset's observations, by dotted path."""

    def __init__(self) -> None:
        self.selected_names: list[str] = []  # empty if every part is used
        self._unused_names: set[str] = set()
        self._numeric_names: set[str] = set()
        self._label_indices: dict[str, dict[str, int]] = {}  # in order of first appearance
        self._fixed_names: set[str] = set()  # text parts that accept no new label
        self._declared_space: Space | None = None

    def declare_space(self, space: Space | None) -> None:
        """Record which leaves of `space` are text, numeric or unused. The first declaration of a leaf is retained."""
        if space is None or space is self._declared_space:
            return
        self._declared_space = space
        for path, leaf in iter_leaves(space):
            name = format_dotted_path(path)
            if name in self._label_indices or name in self._numeric_names:
                continue
            if isinstance(leaf, UnusedPart):
                self._unused_names.add(name)
            elif isinstance(leaf, TextCategory):
                self._label_indices[name] = dict(leaf.indices)
                self._fixed_names.add(name)
            elif isinstance(leaf, spaces.Text):
                self._label_indices[name] = {}
            else:
                self._numeric_names.add(name)

    def encode_part(self, column: Any, path: Path) -> Array | None:
        """Return the encoded `column` if the part at `path` is unused or text, or else None."""
        name = format_dotted_path(path)
        if path and self._is_unused(name):
            _, first_leaf = next(iter_leaves(column))
            return np.zeros(len(first_leaf), np.int64)
        if name not in self._label_indices:
            if not path or name in self._numeric_names or not _has_labels(column):
                self._numeric_names.add(name)
                return None
            self._label_indices[name] = {}
        cells = _list_cells(column)
        indices = self._label_indices[name]
        encoded = np.empty(len(cells), np.int64)
        for row, cell in enumerate(cells):
            label = cell.decode(errors="replace") if isinstance(cell, bytes) else cell
            if not isinstance(label, str):
                raise MissingValue(row, "it is empty." if cell is None else f"{reprlib.repr(cell)} is not text.", path)
            if label not in indices:
                self._require_new_label_allowed(label, row, path)
                indices[label] = len(indices)
            encoded[row] = indices[label]
        return encoded

    def convert_space(self, space: Space, path: Path = ()) -> Space:
        """Return `space` with an `UnusedPart` or a `TextCategory` in place of each part that `encode_part` encodes."""
        if not (self.selected_names or self._unused_names or self._label_indices):
            return space
        name = format_dotted_path(path)
        if path and self._is_unused(name):
            return UnusedPart()
        if isinstance(space, spaces.Dict):
            return spaces.Dict({key: self.convert_space(inner, (*path, key)) for key, inner in space.items()})
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(self.convert_space(inner, (*path, index)) for index, inner in enumerate(space))
        return TextCategory(list(labels)) if (labels := self._label_indices.get(name)) else space

    def require_selected_parts(self, space: Space) -> None:
        """Raise InputError if a selected name is not a part of `space`."""
        names = [format_dotted_path(path) for path, _ in iter_leaves(space)]
        for selected in self.selected_names:
            if not any(_is_within(name, selected) for name in names):
                raise InputError(
                    f"the observation has no part '{selected}', which columns names (its parts: "
                    f"{', '.join(names)[:300] or 'none'}).{suggest_closest_name(selected, names)}"
                )

    def _is_unused(self, name: str) -> bool:
        if name in self._unused_names:
            return True
        return bool(self.selected_names) and not any(
            _is_within(name, selected) or _is_within(selected, name) for selected in self.selected_names
        )

    def _require_new_label_allowed(self, label: str, row: int, path: Path) -> None:
        name = format_dotted_path(path)
        if name in self._fixed_names:
            raise InvalidValue(row, f"{label[:60]!r} does not occur in the training data.", path)
        if len(self._label_indices[name]) == _MAX_LABELS:
            raise InvalidValue(
                row,
                f"it has more distinct texts than the limit, {_MAX_LABELS:,}. To leave it out, name the other parts, "
                """as in --columns '{"obs": ["obs.image", "obs.direction"]}'.""",
                path,
            )


def _is_within(name: str, ancestor: str) -> bool:
    return f"{name}.".startswith(f"{ancestor}.")


def _list_cells(column: Any) -> list[Any]:
    if isinstance(column, list):
        return column
    return column.to_pylist() if hasattr(column, "to_pylist") else np.asarray(column, object).reshape(-1).tolist()


def _has_labels(column: Any) -> bool:
    """Return whether `column` holds category labels. Arrow, which is slow to import, is needed only if it has text."""
    is_sequence = isinstance(column, list) or hasattr(column, "to_pylist") or getattr(column, "ndim", 0) == 1
    if not (is_sequence and len(column) and isinstance(_list_cells(column[:1])[0], str)):
        return False
    from rollforge.offline_rl.data.columns.arrow import to_arrow_cells
    from rollforge.offline_rl.data.columns.categories import has_categories

    return has_categories(to_arrow_cells(column))
