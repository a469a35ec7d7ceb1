"""Measures the common prefixes of token id sequences, and selects their trained tokens."""

import struct
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray


def count_common_prefix(first: ArrayLike, second: ArrayLike) -> int:
    """Return the length of the longest common prefix of two token id sequences."""
    first, second = np.asarray(first), np.asarray(second)
    length = min(len(first), len(second))
    differences = np.flatnonzero(np.not_equal(first[:length], second[:length]))
    return int(differences[0]) if len(differences) else length


def count_distinct_tokens(sequences: Iterable[list[int]]) -> int:
    """Return the number of tokens to compute for `sequences` if each shared prefix is computed once."""
    return sum(
        len(later) - count_common_prefix(earlier, later) for earlier, later in pairwise([[], *sorted(sequences)])
    )


def find_trained_positions(loss_mask: Iterable[int]) -> NDArray[np.int64]:
    """Return the positions at which `loss_mask` is 1."""
    # `bytearray` reads a list several times faster than NumPy does.
    return np.frombuffer(bytearray(list(loss_mask)), np.bool_).nonzero()[0]


def select_positions(values: Sequence[float], positions: NDArray[np.int64], dtype: DTypeLike) -> NDArray[Any]:
    """Return the `values` at the ascending `positions` as an array, without converting those before the first."""
    start = positions[0] if len(positions) else len(values)
    # `struct` converts a list twice as fast as NumPy does.
    packed = struct.pack(f"{len(values) - start}{np.dtype(dtype).char}", *values[start:])
    return np.frombuffer(packed, dtype)[positions - start]
