"""Array operations that run a block of rows at a time, so that they also work on a large memory-mapped array."""

from collections.abc import Iterator

import numpy as np
from numpy.typing import DTypeLike

from rollforge.offline_rl.data.array_builder import concatenate_blocks
from rollforge.offline_rl.data.dataset import iter_row_blocks
from rollforge.offline_rl.data.spaces import Array

_MAX_SAMPLED_ROWS = 1 << 20


def cast_array(values: Array, dtype: DTypeLike) -> Array:
    """Return `values` in `dtype`, without a copy if they already have it."""
    return (
        values if values.dtype == dtype else concatenate_blocks(block.astype(dtype) for block in _iter_blocks(values))
    )


def has_fractions(values: Array) -> bool:
    """Return whether any of `values` is not an integer."""
    return any((block % 1).any() for block in _iter_blocks(values))


def find_unique_values(values: Array) -> Array:
    """Return the sorted distinct elements of `values`."""
    return np.unique(np.concatenate([np.unique(block) for block in _iter_blocks(values)]))


def select_columns(values: Array, columns: Array) -> Array:
    """Return `values[:, columns]`."""
    return concatenate_blocks(block[:, columns] for block in _iter_blocks(values))


def sample_rows(values: Array) -> Array:
    """Return `values`, or a fixed random sample of about a million of its rows if it has more."""
    if len(values) <= _MAX_SAMPLED_ROWS:
        return values
    return values[np.sort(np.random.default_rng(0).integers(len(values), size=_MAX_SAMPLED_ROWS))]


def _iter_blocks(values: Array) -> Iterator[Array]:
    return (values[block] for block in iter_row_blocks(len(values), values[:1].nbytes))
