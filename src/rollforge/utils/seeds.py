"""Derives each seed from the run's seed and a key, so that checkpoints need no random generator state."""

import hashlib


def derive_seed(*components: int | str) -> int:
    """Return a 63-bit seed that is a deterministic hash of `components`."""
    return int.from_bytes(hashlib.blake2b(repr(components).encode(), digest_size=8).digest()) >> 1
