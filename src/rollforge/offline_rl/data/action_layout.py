"""Stores an action of any supported space as one flat vector: the leaves in order, with a column for each value.

A composite space is a MultiDiscrete, MultiBinary, Dict or Tuple space.
"""

import math
from typing import Any, NamedTuple

import numpy as np
from gymnasium import spaces

from rollforge.offline_rl.data.spaces import Array, Leaves, Path, Space, build_tree, get_category_ranges, iter_leaves


class ActionLeaf(NamedTuple):
    """A leaf of an action space, and its columns in the flat vector."""

    path: Path
    space: Any
    columns: slice


class ActionLayout:
    """The columns of the flat action vector of `space`.

    Attributes:
        box: The bounds of the continuous columns.
        starts: The lowest value of each categorical column.
        counts: The number of values of each categorical column.
    """

    def __init__(self, space: Space) -> None:
        self.space = space
        self.leaves: list[ActionLeaf] = []
        self.size = 0
        is_continuous = []
        bounds = [np.empty((2, 0))]
        category_ranges = [np.empty((2, 0), np.int64)]
        for path, leaf in iter_leaves(space):
            width = math.prod(leaf.shape)
            self.leaves.append(ActionLeaf(path, leaf, slice(self.size, self.size + width)))
            self.size += width
            is_continuous += [isinstance(leaf, spaces.Box)] * width
            if isinstance(leaf, spaces.Box):
                bounds.append(np.stack([leaf.low.ravel(), leaf.high.ravel()]))
            elif isinstance(leaf, spaces.MultiBinary):
                category_ranges.append(np.array([[0] * width, [2] * width]))
            else:
                category_ranges.append(np.array(get_category_ranges(leaf), np.int64))
        self.continuous_columns = np.flatnonzero(is_continuous)
        self.categorical_columns = np.flatnonzero(np.logical_not(is_continuous))
        low, high = np.concatenate(bounds, 1)
        self.box = spaces.Box(low, high, dtype=np.float64)
        self.starts, self.counts = np.concatenate(category_ranges, 1)

    def get_bounds(self, categorical_bound: float) -> Array:
        """Return the [2, size] lower and upper bounds, with -`categorical_bound` and + it for categorical columns.

        A bound of 1 makes `to_env_units` leave those columns unchanged, and infinity does so for clipping.
        """
        bounds = np.tile([[-categorical_bound], [categorical_bound]], self.size).astype(np.float64)
        bounds[:, self.continuous_columns] = self.box.low, self.box.high
        return bounds

    def replace_bounds(self, box: spaces.Box) -> Space:
        """Return the space with the bounds of its continuous columns taken from the flat `box`."""
        bounds = np.zeros((2, self.size))
        bounds[:, self.continuous_columns] = box.low, box.high
        leaves = []
        for path, leaf, columns in self.leaves:
            if isinstance(leaf, spaces.Box):
                dtype: Any = leaf.dtype
                low, high = (bound.reshape(leaf.shape).astype(dtype) for bound in bounds[:, columns])
                leaves.append((path, spaces.Box(low, high, dtype=dtype)))
            else:
                leaves.append((path, leaf))
        space: Space = build_tree(leaves, spaces.Dict, spaces.Tuple)
        return space

    def split_leaves(self, actions: Array) -> Leaves:
        """Split flat `actions` into leaves of shape [rows, *leaf.shape], each in its space's dtype."""
        flat = actions.reshape(len(actions), self.size)
        leaves = {}
        for path, leaf, columns in self.leaves:
            values = flat[:, columns].reshape(len(flat), *leaf.shape)
            if values.dtype.kind == "f" and leaf.dtype.kind != "f":
                values = values.round()
            leaves[path] = values.astype(leaf.dtype)
        return leaves


def is_composite(space: Space) -> bool:
    """Return whether the action space `space` is neither a Box nor Discrete."""
    return not isinstance(space, spaces.Box | spaces.Discrete)


def flatten_leaves(leaves: Leaves) -> Array:
    """Return the leaves of a batch of actions as one floating-point array of shape [rows, columns]."""
    dtype = np.result_type(np.float32, *(leaf for leaf in leaves.values() if leaf.dtype.kind == "f"))
    return np.concatenate(
        [leaf.reshape(len(leaf), math.prod(leaf.shape[1:])) for leaf in leaves.values()], 1, dtype=dtype
    )
