"""Infers a composite action space from logged actions, for a dataset that declares none."""

from collections.abc import Callable

import numpy as np
from gymnasium import spaces

from rollforge.errors import InputError
from rollforge.offline_rl.data.blockwise import cast_array, has_fractions
from rollforge.offline_rl.data.spaces import Array, Leaves, Space, build_tree, format_leaf_name


def merge_leaf_examples(examples: Leaves | None, leaves: Leaves, location: str) -> Leaves:
    """Return arrays of zero rows with the shapes of `leaves`, and dtypes that also hold the values of `examples`.

    Raise InputError, naming `location`, if the paths or shapes of the two differ.
    """
    if examples is None:
        examples = leaves
    shapes, expected_shapes = (
        {format_leaf_name("action", path): list(leaf.shape[1:]) for path, leaf in group.items()}
        for group in (leaves, examples)
    )
    if shapes != expected_shapes:
        raise InputError(f"{location}, field 'action': its shapes are {shapes}, where {expected_shapes} came before.")
    return {path: np.concatenate([examples[path][:0], leaf[:0]]) for path, leaf in leaves.items()}


def infer_composite_space(actions: Array, examples: Leaves, is_discrete: Callable[[Array], bool]) -> Space:
    """Return the space of the flat `actions`, whose leaves have the shapes and dtypes of `examples`.

    A boolean leaf is binary. `is_discrete` classifies any other from its values, of shape [steps, columns].
    """
    leaves = []
    start = 0
    for path, example in examples.items():
        shape = example.shape[1:]
        values = actions[:, start : start + int(np.prod(shape))]
        start += values.shape[1]
        leaf: Space
        if example.dtype == bool:
            leaf = spaces.MultiBinary(shape) if shape else spaces.Discrete(2)
        elif is_discrete(values if example.dtype.kind == "f" else cast_array(values, np.int64)):
            leaf = infer_categorical_space(values, shape, format_leaf_name("action", path))
        else:
            leaf = spaces.Box(-np.inf, np.inf, shape)
        leaves.append((path, leaf))
    space: Space = build_tree(leaves, spaces.Dict, spaces.Tuple)
    return space


def infer_categorical_space(values: Array, shape: tuple[int, ...], name: str) -> Space:
    """Return the smallest Discrete or MultiDiscrete space of `shape` that holds 0 and each row of `values`."""
    if has_fractions(values):
        raise InputError(f"action_type is discrete, but a value of {name} is not an integer.")
    starts = np.minimum(values.min(0), 0).astype(np.int64)
    counts = values.max(0).astype(np.int64) - starts + 1
    if not shape:
        return spaces.Discrete(counts[0], start=starts[0])
    return spaces.MultiDiscrete(counts.reshape(shape), start=starts.reshape(shape))
