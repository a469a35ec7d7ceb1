"""Converts an environment's or a caller's observation to the numeric leaves that a policy takes."""

import math
import reprlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.dataset import MaskLocation
from rollforge.offline_rl.data.spaces import (
    Array,
    Path,
    Space,
    TextCategory,
    UnusedPart,
    describe_space,
    find_out_of_range_rows,
    format_leaf_name,
    get_category_ranges,
    get_leaf,
)

type SpaceLeaves = list[tuple[Path, Any]]


def extract_leaf(observation: Any, path: Path, space: Space) -> Array:
    """Return a copy of the leaf at `path`, with text as indices. Raise InputError for text that has no index."""
    if isinstance(space, UnusedPart):
        return np.zeros((), np.int64)
    values = np.array(get_leaf(observation, path))
    if not isinstance(space, TextCategory):
        return values
    labels = values.ravel().tolist()
    for label in labels:
        if label not in space.indices:
            raise InputError(
                f"{format_leaf_name('obs', path)} is {reprlib.repr(label)}, which does not occur in the training data. "
                f"Its texts include {reprlib.repr(space.labels)}."
            )
    return np.array([space.indices[label] for label in labels], np.int64).reshape(values.shape)


def is_observation_list(value: Any, space: Space) -> bool:
    """Return whether `value` is a list of dict or tuple observations, as opposed to having a batch in each leaf."""
    item_type = tuple if isinstance(space, spaces.Tuple) else Mapping
    return isinstance(value, list) and bool(value) and all(isinstance(item, item_type) for item in value)


def require_binary_mask(leaves: list[Array], location: MaskLocation) -> None:
    """Raise InputError if the action mask in the batched `leaves` has a value other than 0 and 1."""
    parts = [leaves[index].reshape(len(leaves[index]), math.prod(leaves[index].shape[1:])) for index in location.leaves]
    mask = np.concatenate(parts, 1)[:, location.indices]
    if len(invalid_values := mask[(mask != 0) & (mask != 1)]):
        raise InputError(f"The observation's action mask has the value {invalid_values[0]}, but takes only 0 and 1.")


def validate_observation(observation: Any, space_leaves: SpaceLeaves) -> tuple[list[Array], bool]:
    """Return each leaf with a batch dimension, and whether `observation` was a batch.

    Raise InputError if a leaf is missing, not finite, of the wrong shape or out of a discrete range.
    """
    leaves = {}
    batch_sizes = set()
    for path, space in space_leaves:
        if isinstance(space, UnusedPart):
            continue
        name = format_leaf_name("obs", path)
        shape = space.shape
        try:
            values = extract_leaf(observation, path, space)
            is_usable = values.dtype.kind in "biuf" and np.isfinite(values).all()
        except InputError:
            raise
        except (LookupError, TypeError, ValueError):
            is_usable = False
        if not is_usable:
            raise InputError(
                f"{name} is missing, or is not all finite numbers. It should be in {describe_space(space)}."
            )
        is_unbatched = values.shape == shape or (values.size == 1 == math.prod(shape) and values.ndim <= len(shape))
        if not is_unbatched and values.shape[1:] != shape:
            raise InputError(f"{name} has shape {list(values.shape)}, but the policy takes {list(shape)}, or a batch.")
        if (category_ranges := get_category_ranges(space)) and len(find_out_of_range_rows(values, *category_ranges)):
            raise InputError(f"{name} is {reprlib.repr(values.tolist())}, which is not in {space}.")
        leaves[path] = values.reshape(-1, *shape)
        batch_sizes.add(None if is_unbatched else len(values))
    if len(batch_sizes) > 1:
        raise InputError("The parts of the observation are batches of different sizes.")
    unused_leaf = np.zeros(len(next(iter(leaves.values()))), np.int64)
    return [leaves.get(path, unused_leaf) for path, _ in space_leaves], batch_sizes != {None}
