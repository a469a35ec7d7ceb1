"""Casts a batch of steps to the shapes and dtypes of the declared spaces, and checks that spaces are compatible."""

import math

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import flatten_leaves, is_composite
from rollforge.offline_rl.data.columns.errors import InvalidValue
from rollforge.offline_rl.data.spaces import (
    Array,
    Leaves,
    Path,
    Space,
    TextCategory,
    UnusedPart,
    describe_space,
    find_out_of_range_rows,
    format_leaf_name,
    get_category_ranges,
    iter_leaves,
)
from rollforge.offline_rl.data.steps import StepBatch


def cast_to_spaces(steps: StepBatch, observation_space: Space | None, action_space: Space | None) -> None:
    """Cast the actions and observations of `steps` in place. Raise InputError for a row that does not fit its space."""
    field = "action"
    try:
        if action_space is not None:
            steps.action = _cast_actions(steps.action_leaves or {(): steps.action}, action_space)
        steps.action = steps.action.reshape(len(steps), -1)
        if observation_space is not None:
            field = "obs"
            steps.obs = _cast_leaves(steps.obs, observation_space, field)
            field = "next_obs"
            steps.next_obs = steps.next_obs and _cast_leaves(steps.next_obs, observation_space, field)
        else:
            steps.obs = _ensure_feature_axis(steps.obs)
            steps.next_obs = steps.next_obs and _ensure_feature_axis(steps.next_obs)
    except InvalidValue as error:
        raise error.to_input_error(steps.locate_row, field) from None


def _cast_actions(leaves: Leaves, space: Space) -> Array:
    """Return the actions in `leaves` cast to `space`, flattened if it is composite."""
    if not is_composite(space) and list(leaves) == [()]:
        return _cast_leaf(leaves[()], space, ())
    leaves = _cast_leaves(leaves, space, "action")
    for path, leaf_space in iter_leaves(space):
        if isinstance(leaf_space, spaces.MultiBinary):
            rows, *_ = np.nonzero((leaves[path] != 0) & (leaves[path] != 1))
            if len(rows):
                raise InvalidValue(
                    int(rows[0]), f"it is {leaves[path][rows[0]].tolist()}, which is not in {leaf_space}.", path
                )
    return flatten_leaves(leaves)


def _ensure_feature_axis(leaves: Leaves) -> Leaves:
    return {path: leaf if leaf.ndim > 1 else leaf[:, None] for path, leaf in leaves.items()}


def _cast_leaves(leaves: Leaves, space: Space, field: str) -> Leaves:
    """Return `leaves` cast to `space`, splitting a flattened value of `field` into its leaves if necessary."""
    leaf_spaces = dict(iter_leaves(space))
    by_string_path = {
        tuple(map(str, path)): leaf for path, leaf in leaves.items()
    }  # Arrow names a tuple's parts "0", "1"
    if by_string_path.keys() == {tuple(map(str, path)) for path in leaf_spaces}:
        return {
            path: _cast_leaf(by_string_path[tuple(map(str, path))], leaf, path) for path, leaf in leaf_spaces.items()
        }
    if list(leaves) == [()] and not any(isinstance(leaf, TextCategory | UnusedPart) for leaf in leaf_spaces.values()):
        flat = leaves[()].reshape(len(leaves[()]), -1)
        raw_sizes = [math.prod(leaf.shape) for leaf in leaf_spaces.values()]
        # RLlib's preprocessor joins the leaves in the order of their keys, with categories as one-hot vectors.
        for sizes in (raw_sizes, [spaces.flatdim(leaf) for leaf in leaf_spaces.values()]):
            if sum(sizes) == flat.shape[1]:
                parts = zip(leaf_spaces.items(), np.split(flat, np.cumsum(sizes)[:-1], axis=1), strict=True)
                return {path: _cast_leaf(part, leaf, path) for (path, leaf), part in parts}
    description = ", ".join(
        f"{format_leaf_name(field, path)} of shape {list(leaf.shape[1:])}" for path, leaf in leaves.items()
    )
    raise InvalidValue(0, f"it holds {description}, which does not fit the space {describe_space(space)}.")


def _cast_leaf(values: Array, space: Space, path: Path) -> Array:
    """Return `values` with shape [rows, *space.shape], decoding one-hot vectors for a discrete space."""
    shape = space.shape or ()
    category_ranges = get_category_ranges(space)
    size = math.prod(values.shape[1:])
    if category_ranges and size == category_ranges[1].sum() != math.prod(shape):
        one_hots = np.split(values.reshape(len(values), -1), np.cumsum(category_ranges[1])[:-1], axis=1)
        for one_hot in one_hots:
            invalid_rows = np.flatnonzero(((one_hot == 1).sum(1) != 1) | ((one_hot != 0).sum(1) != 1))
            if invalid_rows.size:
                raise InvalidValue(
                    int(invalid_rows[0]), f"it is neither a value of {space} nor a one-hot vector.", path
                )
        values = category_ranges[0] + np.stack([one_hot.argmax(1) for one_hot in one_hots], 1)
    elif size != math.prod(shape) or (values.ndim > 2 and len(shape) > 1 and values.shape[1:] != shape):
        raise InvalidValue(0, f"its shape is {list(values.shape[1:])}, but the space is {describe_space(space)}.", path)
    if category_ranges:
        if (invalid_rows := find_out_of_range_rows(values, *category_ranges)).size:
            row = int(invalid_rows[0])
            raise InvalidValue(row, f"it is {values[row].squeeze().tolist()}, which is not in {space}.", path)
        values = values.astype(np.int64, copy=False)
    elif space.dtype == np.uint8 and values.dtype != np.uint8 and (values.astype(np.uint8) == values).all():
        values = values.astype(np.uint8)
    return values.reshape(len(values), *shape)


def require_same_space(space_name: str, first: Space, second: Space, first_source: str, second_source: str) -> None:
    """Raise InputError unless the spaces are compatible.

    Observation bounds are advisory and may differ. Action bounds define the actions' meaning and must match.
    """
    if first is second:
        return
    unused_paths = [
        path for space in (first, second) for path, leaf in iter_leaves(space) if isinstance(leaf, UnusedPart)
    ]
    leaves, others = (
        {
            path: leaf
            for path, leaf in iter_leaves(space)
            if all(path[: len(unused)] != unused for unused in unused_paths)
        }
        for space in (first, second)
    )
    if leaves.keys() != others.keys() or not all(
        _are_leaves_compatible(leaves[path], others[path], space_name == "action") for path in leaves
    ):
        raise InputError(
            f"The {space_name} space of {second_source} is {describe_space(second)}, "
            f"but that of {first_source} is {describe_space(first)}."
        )


def is_inferred(space: Space) -> bool:
    """Return whether `space` is an unbounded Box, like a space that was inferred from data."""
    return isinstance(space, spaces.Box) and not (space.bounded_below.any() or space.bounded_above.any())


def _are_leaves_compatible(first: Space, second: Space, compare_bounds: bool) -> bool:
    text_types = (spaces.Text, TextCategory)
    if isinstance(first, text_types) or isinstance(second, text_types):
        return isinstance(first, text_types) and isinstance(second, text_types)
    if (first.shape or (1,)) != (second.shape or (1,)):
        return False
    if isinstance(first, spaces.Box) and isinstance(second, spaces.Box):
        has_same_bounds = np.allclose(first.low, second.low) and np.allclose(first.high, second.high)
        return has_same_bounds or not compare_bounds or is_inferred(first) or is_inferred(second)
    if is_inferred(first) and not compare_bounds:  # categories may be read as numeric values
        return True
    return np.array_equal(get_category_ranges(first) or (), get_category_ranges(second) or ())
