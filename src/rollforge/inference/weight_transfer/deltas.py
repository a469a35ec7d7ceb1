"""Encodes a chunk as the 16-bit words that differ from its previous version, as JSON values.

An update changes few weights by enough to change their bfloat16 rounding. The encoding is exact in any dtype.
"""

import base64
import zlib
from typing import Any

import numpy as np
import torch
from torch import Tensor


class ChunkHistory:
    """The last version of each chunk, in host memory. The sender and each receiver have one."""

    def __init__(self) -> None:
        self._words: dict[int, Any] = {}

    def encode_delta(self, chunk_index: int, data: Tensor, is_full: bool) -> dict[str, Any]:
        """Record the bytes `data`, and return their difference from the last version or, if `is_full`, from zeros."""
        words = data.cpu().numpy().view(np.uint16)
        is_changed = words != (0 if is_full else self._words[chunk_index])
        self._words[chunk_index] = words.copy()
        return {
            "is_full": is_full,
            "mask": base64.b64encode(zlib.compress(np.packbits(is_changed).tobytes(), 1)).decode(),
            "values": base64.b64encode(words[is_changed].tobytes()).decode(),
        }

    def apply_delta(self, chunk_index: int, delta: dict[str, Any]) -> Tensor:
        """Apply a result of `encode_delta`, and return the chunk's bytes."""
        packed_mask = np.frombuffer(zlib.decompress(base64.b64decode(delta["mask"])), np.uint8)
        is_changed = np.unpackbits(packed_mask).view(bool)
        if delta["is_full"]:
            self._words[chunk_index] = np.zeros(len(is_changed), np.uint16)
        words = self._words[chunk_index]
        words[is_changed] = np.frombuffer(base64.b64decode(delta["values"]), np.uint16)
        return torch.from_numpy(words.view(np.uint8))
