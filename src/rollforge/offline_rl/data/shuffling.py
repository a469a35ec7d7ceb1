"""The order of an epoch over a dataset. A large dataset's permutation is computed on demand, and never stored."""

import numpy as np

from rollforge.data.task_sampler import compute_epoch_order
from rollforge.offline_rl.data.spaces import Array
from rollforge.utils.seeds import derive_seed

MAX_STORED_PERMUTATION = 1 << 22
_FEISTEL_ROUNDS = 6
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def compute_epoch_slice(size: int, seed: int, epoch: int, start: int, stop: int) -> Array:
    """Return the elements from `start` to `stop` of the permutation of `range(size)` for this seed and epoch."""
    if size <= MAX_STORED_PERMUTATION:
        return compute_epoch_order(size, seed, epoch)[start:stop]
    keys = [np.uint64(derive_seed(seed, "epoch", epoch, index) % 2**64) for index in range(_FEISTEL_ROUNDS)]
    half_bits = -(-(size - 1).bit_length() // 2)
    indices = np.arange(start, min(stop, size), dtype=np.uint64)
    pending = np.arange(len(indices))
    while len(pending):  # cycle walking restricts a permutation of a power of 4 to `size`
        indices[pending] = _apply_feistel_network(indices[pending], keys, half_bits)
        pending = pending[indices[pending] >= size]
    return indices.astype(np.int64)


def _apply_feistel_network(values: Array, keys: list[np.uint64], half_bits: int) -> Array:
    """Return a keyed bijection of uint64 `values` that are below `4 ** half_bits`."""
    left = values >> half_bits
    right = values & ((1 << half_bits) - 1)
    for key in keys:
        hashes = (right + key) * _HASH_MULTIPLIER
        hashes = (hashes ^ (hashes >> 32)) * _HASH_MULTIPLIER
        left, right = right, left ^ (hashes >> (64 - half_bits))
    permuted: Array = (left << half_bits) | right
    return permuted
