"""The storage of the paged KV cache. `inference/block_manager.py` decides which sequences use which blocks."""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn

from rollforge.distributed.transfers import upload_array
from rollforge.models.attention import KeysValues

BLOCK_SIZE = 16  # tokens
SCRATCH_BLOCK = 0  # belongs to no sequence; padding rows write to it


class KVCache:
    """Keys and values in `block_count` blocks per layer. Slots that were never written hold arbitrary bits.

    A layer is allocated on first use, from keys and values that give its shape, dtype and device.
    """

    def __init__(self, block_count: int = 0) -> None:
        self.block_count = block_count
        self._layers: dict[nn.Module, KeysValues] = {}
        self._arrays: dict[nn.Module, list[NDArray[np.float32]]] = {}
        self._addresses: dict[nn.Module, Tensor] = {}

    @property
    def allocated_bytes(self) -> int:
        return sum(tensor.nbytes for pair in self._layers.values() for tensor in pair)

    def get_layer(self, layer: nn.Module) -> KeysValues:
        """Return the keys and values of `layer`, each contiguous and [blocks, kv_heads, BLOCK_SIZE, head_dim]."""
        return self._layers[layer]

    def get_layer_arrays(self, layer: nn.Module) -> list[NDArray[np.float32]]:
        """Return NumPy views of the tensors of `get_layer`, which must be float32 on a CPU."""
        if layer not in self._arrays:
            self._arrays[layer] = [tensor.numpy() for tensor in self._layers[layer]]
        return self._arrays[layer]

    def get_layer_addresses(self, layer: nn.Module) -> Tensor:
        """Return the current `data_ptr` of the keys and of the values of `layer`, as int64 [2] on their device.

        This tensor never moves, so a captured kernel that loads its pointers from it survives `grow` and `release`.
        """
        return self._addresses[layer]

    def allocate_missing_layer(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """Allocate `layer` for tensors like `key` and `value`, [kv_heads, tokens, head_dim], unless it is allocated."""
        if layer not in self._layers:
            self._allocate_layer(layer, key, value)

    def write_tokens(self, layer: nn.Module, blocks: Tensor, offsets: Tensor, key: Tensor, value: Tensor) -> None:
        """Write `key` and `value`, [kv_heads, tokens, head_dim], at `offsets` within `blocks`, both [tokens]."""
        self.allocate_missing_layer(layer, key, value)
        for cached, new in zip(self._layers[layer], (key, value), strict=True):
            cached.transpose(1, 2).index_put_((blocks, offsets), new.transpose(0, 1))

    def read_tokens(self, layer: nn.Module, blocks: Tensor, offsets: Tensor) -> KeysValues:
        """Return copies of the keys and values at `offsets` within `blocks`, each [kv_heads, tokens, head_dim]."""
        keys, values = (cached.transpose(1, 2)[blocks, offsets].transpose(0, 1) for cached in self._layers[layer])
        return keys, values

    def grow(self, block_count: int) -> None:
        """Raise the size to `block_count` blocks and keep the contents. Only one layer at a time is held twice."""
        previous_count = self.block_count
        self.block_count = block_count
        for layer in list(self._layers):
            keys, values = self._layers[layer]
            self._allocate_layer(layer, keys[0], values[0])
            for new, previous in zip(self._layers[layer], (keys, values), strict=True):
                new[:previous_count] = previous

    def release(self) -> None:
        """Free all keys and values."""
        self.block_count = 0
        self._layers.clear()
        self._arrays.clear()

    @torch.inference_mode(False)  # an inference tensor could not be written outside inference mode
    def _allocate_layer(self, layer: nn.Module, key: Tensor, value: Tensor) -> None:
        """Allocate the blocks of `layer` for tensors like `key` and `value`, [kv_heads, tokens, head_dim]."""
        device = key.device
        keys, values = (
            torch.empty(self.block_count, len(like), BLOCK_SIZE, like.shape[-1], dtype=like.dtype, device=device)
            for like in (key, value)
        )
        self._layers[layer] = keys, values
        self._arrays.pop(layer, None)
        addresses = upload_array(np.array([keys.data_ptr(), values.data_ptr()], dtype=np.int64), device)
        if layer in self._addresses:
            self._addresses[layer].copy_(addresses)
        else:
            self._addresses[layer] = addresses
