"""Paged attention through the Numba kernels. Import this only if `matmul.get_numba_kernels` finds Numba usable."""

import sys
from abc import ABC, abstractmethod
from copy import copy
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.models.attention import AttentionParams
from rollforge.models.backends.cpu.numba_attention import compile_attention_kernel
from rollforge.models.backends.cpu.numba_kernels import sync_thread_count
from rollforge.models.backends.cpu.numba_prefill import compile_prefill_kernel
from rollforge.models.backends.cpu.packed_linear import FloatArray
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache
from rollforge.models.packing import Indices
from rollforge.models.prefill_attention import PrefillBatch

_NO_SINKS = np.empty(0, dtype=np.float32)


class NumbaAttention(ABC):
    """An `AttentionMetadata` in float32 on a CPU, which also writes the new keys and values to `cache`."""

    def __init__(self, cache: KVCache) -> None:
        self._cache = cache
        self._thread_count = sync_thread_count()

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention output. Shapes are as in `AttentionMetadata`."""
        arrays = query.numpy(), key.numpy(), value.numpy()
        return torch.from_numpy(self.attend_to_arrays(layer, *arrays, attention_params))

    @abstractmethod
    def attend_to_arrays(
        self, layer: nn.Module, query: FloatArray, key: FloatArray, value: FloatArray, params: AttentionParams
    ) -> FloatArray:
        """Do the same as `compute_attention`, without the overhead of tensors."""

    def _run_kernel(
        self,
        kernel: Any,
        layer: nn.Module,
        states: tuple[FloatArray, FloatArray, FloatArray],
        locations: tuple[Any, ...],
        params: AttentionParams,
    ) -> FloatArray:
        query, _, value = states
        output = np.empty((query.shape[1], query.shape[0], value.shape[2]), dtype=np.float32)
        kernel(
            *states,
            *self._cache.get_layer_arrays(layer),
            *locations,
            params.scale,
            params.window or sys.maxsize,
            params.softcap or 0.0,
            _NO_SINKS if params.sinks is None else np.from_dlpack(params.sinks.detach()),
            output,
            self._thread_count,
        )
        return output


class NumbaDecodeAttention(NumbaAttention):
    """The attention of a decode step."""

    def __init__(self, batch: DecodeBatch) -> None:
        super().__init__(batch.cache)
        self._locations = np.ascontiguousarray(batch.block_tables.numpy()), batch.positions.numpy()

    def attend_to_arrays(
        self, layer: nn.Module, query: FloatArray, key: FloatArray, value: FloatArray, params: AttentionParams
    ) -> FloatArray:
        return self._run_kernel(compile_attention_kernel(), layer, (query, key, value), self._locations, params)


class NumbaPrefillAttention(NumbaAttention):
    """The causal attention of a prefill pass. Each token reads the cache through the blocks of one of its spans."""

    def __init__(self, batch: PrefillBatch) -> None:
        super().__init__(batch.cache)
        self.output_indices: Indices = batch.output_indices.numpy()
        self._writes = batch.writes.numpy()
        self._lengths = np.array([span.start + len(span.token_indices) for span in batch.spans])
        self._block_tables = np.zeros((len(batch.spans), -(-self._lengths.max() // BLOCK_SIZE)), np.int64)
        self._table_indices, self._positions = np.zeros((2, sum(map(len, batch.packed_batches))), np.int64)
        for table_index, span in enumerate(batch.spans):
            blocks = span.blocks[: self._block_tables.shape[1]]
            self._block_tables[table_index, : len(blocks)] = blocks
            self._table_indices[span.token_indices] = table_index
            self._positions[span.token_indices] = np.arange(span.start, self._lengths[table_index])

    def select_output_tokens(self) -> "NumbaPrefillAttention":
        """Return an attention that takes all keys and values, but only the queries at `output_indices`."""
        selected = copy(self)
        selected._table_indices = self._table_indices[self.output_indices]
        selected._positions = self._positions[self.output_indices]
        return selected

    def attend_to_arrays(
        self, layer: nn.Module, query: FloatArray, key: FloatArray, value: FloatArray, params: AttentionParams
    ) -> FloatArray:
        self._cache.allocate_missing_layer(layer, torch.from_numpy(key), torch.from_numpy(value))
        locations = self._writes, self._block_tables, self._lengths, self._table_indices, self._positions
        return self._run_kernel(compile_prefill_kernel(), layer, (query, key, value), locations, params)
