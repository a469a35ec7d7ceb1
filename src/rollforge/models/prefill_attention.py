"""The inputs of one prefill pass, and its attention over the paged KV cache, in plain PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rollforge.models.attention import AttentionMetadata, AttentionParams
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache
from rollforge.models.packing import Indices, PackedBatch


@dataclass(frozen=True, slots=True)
class PrefillSpan:
    """The consecutive positions of one context, from `start` on, that a pass computes. Spans may share tokens."""

    start: int
    token_indices: Indices  # into the pass
    blocks: list[int]  # the context's block table


@dataclass(frozen=True, slots=True)
class PrefillBatch:
    """One forward pass over `packed_batches`, concatenated. All tensors are int64, on the model's device."""

    packed_batches: Sequence[PackedBatch]
    spans: Sequence[PrefillSpan]
    prefix_blocks: Tensor  # the blocks of each packed batch's cached prefix, concatenated
    writes: Tensor  # [3, writes]: the index of a token in the pass, and its block and offset
    output_indices: Tensor  # the tokens whose last hidden states are used
    cache: KVCache


class PagedPrefillAttention:
    """Writes a forward pass's keys and values to the cache, and passes them to `attention` after their prefixes."""

    def __init__(self, attention: AttentionMetadata, batch: PrefillBatch) -> None:
        self._attention = attention
        self._cache = batch.cache
        self._sources, self._blocks, self._offsets = batch.writes.unbind()
        self._prefix_blocks = batch.prefix_blocks[:, None].expand(-1, BLOCK_SIZE).flatten()
        self._prefix_offsets = torch.arange(len(self._prefix_blocks), device=batch.writes.device) % BLOCK_SIZE

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        written = (states.transpose(0, 1).index_select(0, self._sources).transpose(0, 1) for states in (key, value))
        self._cache.write_tokens(layer, self._blocks, self._offsets, *written)
        if len(self._prefix_blocks):
            prefixes = self._cache.read_tokens(layer, self._prefix_blocks, self._prefix_offsets)
            key, value = (
                torch.cat([prefix.transpose(0, 1), states.transpose(0, 1)]).transpose(0, 1)
                for prefix, states in zip(prefixes, (key, value), strict=True)
            )
        return self._attention.compute_attention(layer, query, key, value, attention_params)
