"""Helpers for Gymnasium spaces, and for nested values as flat lists of leaves. The JSON format is Minari's."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces
from numpy.typing import NDArray

from rollforge.errors import InputError

type Array = NDArray[Any]
Space = spaces.Space[Any]
type Path = tuple[str | int, ...]  # the keys and positions that lead to a leaf
type Leaves = dict[Path, Array]

_LEAF_SPACES = (spaces.Box, spaces.Discrete, spaces.MultiDiscrete, spaces.MultiBinary)
_MIN_IMAGE_SIDE = 5
_MAX_CATEGORIES = 100_000  # per observation leaf
_MAX_ACTION_CATEGORY = 1 << 22  # a composite action is stored and rescaled as float32


class TextCategory(spaces.Discrete[np.int64]):
    """A text part of an observation, stored as an index into `labels`."""

    def __init__(self, labels: Sequence[str]) -> None:
        super().__init__(len(labels))
        self.labels = list(labels)
        self.indices = {label: index for index, label in enumerate(labels)}

    def __repr__(self) -> str:
        return f"Text({self.n} categories)"


class UnusedPart(spaces.Discrete[np.int64]):
    """A part of an observation that the `columns` setting leaves out, stored as the constant 0."""

    def __init__(self) -> None:
        super().__init__(1)

    def __repr__(self) -> str:
        return "unused"


def iter_leaves(tree: Any, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield the path and value of each leaf of a space, or of nested dicts and tuples, in sorted key order."""
    if isinstance(tree, Mapping):
        for key in sorted(tree.keys(), key=str):
            yield from iter_leaves(tree[key], (*path, str(key)))
    elif isinstance(tree, tuple | spaces.Tuple):
        for position, inner in enumerate(tree):
            yield from iter_leaves(inner, (*path, position))
    else:
        yield path, tree


def build_tree(leaves: Iterable[tuple[Path, Any]], as_dict: Any = dict, as_tuple: Any = tuple) -> Any:
    """Rebuild nested dicts and tuples from (path, leaf) pairs. This is the inverse of `iter_leaves`."""
    branches: dict[str | int, list[tuple[Path, Any]]] = {}
    for path, leaf in leaves:
        if not path:
            return leaf
        branches.setdefault(path[0], []).append((path[1:], leaf))
    subtrees = {key: build_tree(inner, as_dict, as_tuple) for key, inner in branches.items()}
    return as_tuple(tuple(subtrees.values())) if 0 in subtrees else as_dict(subtrees)


def format_leaf_name(field: str, path: Path) -> str:
    """Return a leaf's name for messages, such as `obs['camera'][0]`."""
    return field + "".join(f"[{key!r}]" for key in path)


def format_dotted_path(path: Path) -> str:
    """Return a leaf's name in settings and in ONNX graphs, such as `camera.0`."""
    return ".".join(map(str, path))


def get_leaf(value: Any, path: Path) -> Any:
    """Return the leaf of `value` at `path`."""
    for key in path:
        value = value[key]
    return value


def is_image(space: Space) -> bool:
    """Return whether `space` is a Box of shape [C, H, W] or [H, W, C], or [H, W] of uint8."""
    shape = space.shape or ()
    has_image_shape = len(shape) == 3 or (len(shape) == 2 and space.dtype == np.uint8)
    return isinstance(space, spaces.Box) and has_image_shape and sorted(shape)[-2] >= _MIN_IMAGE_SIDE


def get_category_ranges(space: Space) -> tuple[Array, Array] | None:
    """Return the start and size of each component of a Discrete or MultiDiscrete space, or None for other spaces."""
    if isinstance(space, spaces.Discrete):
        return np.array([space.start]), np.array([space.n])
    return (space.start.ravel(), space.nvec.ravel()) if isinstance(space, spaces.MultiDiscrete) else None


def find_out_of_range_rows(values: Array, starts: Array, counts: Array) -> Array:
    """Return the indices of the rows with a value that is not an integer in [start, start + count)."""
    flat = values.reshape(-1, len(starts))
    return np.flatnonzero(((flat < starts) | (flat >= starts + counts) | (flat % 1 != 0)).any(1))


def require_supported_spaces(observation_space: Space | None, action_space: Space | None) -> None:
    """Raise InputError if either space has an unsupported type, or has too many categories."""
    leaves = [] if observation_space is None else list(iter_leaves(observation_space))
    for path, leaf in leaves:
        if not isinstance(leaf, (*_LEAF_SPACES, spaces.Text)):
            raise InputError(
                f"{format_leaf_name('obs', path)} is a {type(leaf).__name__} space, which is not supported. "
                "Observations may be Box, Discrete, MultiDiscrete, MultiBinary or Text, alone or in Dict and Tuple "
                "spaces."
            )
        if (category_ranges := get_category_ranges(leaf)) and category_ranges[1].sum() > _MAX_CATEGORIES:
            raise InputError(
                f"{format_leaf_name('obs', path)} has more categories than the limit, {_MAX_CATEGORIES:,}."
            )
    if action_space is None or isinstance(action_space, spaces.Discrete):
        return
    if not (leaves := list(iter_leaves(action_space))):
        raise InputError(f"The action space {action_space} is empty.")
    for path, leaf in leaves:
        name = format_leaf_name("action", path)
        if not isinstance(leaf, _LEAF_SPACES):
            raise InputError(
                f"{name} is a {type(leaf).__name__} space, which is not supported. "
                "Actions may be Box, Discrete, MultiDiscrete or MultiBinary, alone or in Dict and Tuple spaces."
            )
        if (ranges := get_category_ranges(leaf)) and (abs(ranges[0]) + ranges[1]).max() > _MAX_ACTION_CATEGORY:
            raise InputError(f"{name} is {leaf}, whose values exceed the limit, {_MAX_ACTION_CATEGORY:,}.")


def describe_space(space: Space) -> str:
    """Return a one-line description of `space`. The dataset's fingerprint depends on this text."""
    if isinstance(space, spaces.Dict):
        return "Dict(" + ", ".join(f"{key}: {describe_space(inner)}" for key, inner in space.items()) + ")"
    if isinstance(space, spaces.Tuple):
        return "Tuple(" + ", ".join(map(describe_space, space)) + ")"
    if isinstance(space, spaces.Box):
        bounds = f", {space.low.min():.4g} to {space.high.max():.4g}" if space.is_bounded() else ""
        return f"Box(shape {list(space.shape)}{bounds})"
    return "Text" if isinstance(space, spaces.Text) else str(space)


def to_json(space: Space) -> dict[str, Any]:
    """Serialize `space` as a JSON object."""
    match space:
        case spaces.Dict():
            return {"type": "Dict", "subspaces": {key: to_json(inner) for key, inner in space.items()}}
        case spaces.Tuple():
            return {"type": "Tuple", "subspaces": [to_json(inner) for inner in space]}
        case spaces.Box():
            parts = {"shape": space.shape, "low": space.low, "high": space.high}
        case spaces.MultiDiscrete():
            parts = {"nvec": space.nvec, "start": space.start}
        case TextCategory():
            return {"type": "Discrete", "dtype": "int64", "n": int(space.n), "start": 0, "labels": space.labels}
        case UnusedPart():
            return {"type": "Discrete", "dtype": "int64", "n": 1, "start": 0, "is_unused": True}
        case spaces.Text():
            lengths = {"min_length": space.min_length, "max_length": space.max_length}
            return {"type": "Text", "charset": space.characters, **lengths}
        case spaces.Discrete():
            parts = {"n": np.array(space.n), "start": np.array(space.start)}
        case spaces.MultiBinary():
            parts = {"n": np.array(space.n)}
    type_name = next(space_type.__name__ for space_type in _LEAF_SPACES if isinstance(space, space_type))
    return {"type": type_name, "dtype": str(space.dtype)} | {
        name: np.array(part).tolist() for name, part in parts.items()
    }


def from_json(serialized: dict[str, Any]) -> Space:
    """Deserialize a space from a JSON object. Raise InputError for an unsupported type."""
    match serialized["type"]:
        case "Dict":
            return spaces.Dict({key: from_json(inner) for key, inner in serialized["subspaces"].items()})
        case "Tuple":
            return spaces.Tuple(map(from_json, serialized["subspaces"]))
        case "Box":
            dtype: Any = np.dtype(serialized["dtype"])
            low, high = (np.array(serialized[bound], dtype).reshape(serialized["shape"]) for bound in ("low", "high"))
            return spaces.Box(low, high, dtype=dtype)
        case "Text":
            return spaces.Text(
                serialized["max_length"], min_length=serialized["min_length"], charset=serialized["charset"]
            )
        case "Discrete" if "labels" in serialized:
            return TextCategory(serialized["labels"])
        case "Discrete" if "is_unused" in serialized:
            return UnusedPart()
        case "Discrete":
            return spaces.Discrete(serialized["n"], start=serialized.get("start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(serialized["nvec"], start=serialized.get("start"))
        case "MultiBinary":
            return spaces.MultiBinary(serialized["n"])
    raise InputError(f"it has a {serialized['type']} space, which is not supported.")
