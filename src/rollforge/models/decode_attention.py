"""The inputs of a decode step, and the reference attention over the paged KV cache, in plain PyTorch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor, nn

from rollforge.models.attention import AttentionParams, compute_attention_weights, make_additive_mask
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache

_MAX_GATHERED_TOKENS = 1 << 17  # per chunk of rows, which bounds the temporary copies of keys and values


class DecodedSequence(Protocol):
    """The host's record of a sequence. Its identity is stable across steps, whereas its row is not."""

    @property
    def context(self) -> tuple[int, ...]:
        """The prompt's token ids followed by the generated token ids."""


@dataclass(frozen=True, slots=True)
class DecodeBatch:
    """One new token for each row, and the blocks of its earlier tokens. All tensors are on the model's device.

    A group is a run of adjacent rows whose leading blocks are the same. A padding row has position 0 and a table of
    `SCRATCH_BLOCK`, and is a group of one.
    """

    token_ids: Tensor  # int64 [rows]
    positions: Tensor  # int64 [rows]: the new token's position, which is the number of cached tokens
    block_tables: Tensor  # int32 [rows, width], with any row stride: position p is in column p // BLOCK_SIZE
    group_starts: Tensor  # int32 [rows]: the first row of each row's group
    group_ends: Tensor  # int32 [rows]: one past its last row
    shared_lengths: Tensor  # int32 [rows]: the tokens in the group's shared blocks, or 0 for a group of one
    cache: KVCache
    sequences: Sequence[DecodedSequence] = ()  # one per row, or empty if the step has static shapes
    position_offsets: Tensor | None = None  # int64 [rows]: by how much each row's images shift its rotary positions

    @property
    def rotary_positions(self) -> Tensor:
        """The positions that the model receives, int64 [rows]."""
        return self.positions if self.position_offsets is None else self.positions + self.position_offsets


class DecodeAttention:
    """The `AttentionMetadata` of a decode step, with static shapes and no host synchronization.

    It gathers every row's keys and values at the full table width. It refers to the cache's current tensors, so a
    captured step that uses it is invalid once the cache moves.
    """

    def __init__(self, batch: DecodeBatch) -> None:
        self._cache = batch.cache
        self._positions = batch.positions[:, None]
        self._key_positions = torch.arange(batch.block_tables.shape[1] * BLOCK_SIZE, device=batch.positions.device)
        # Masked columns repeat the new token. An unwritten slot may hold NaN, which a zero weight would not cancel.
        read_positions = torch.minimum(self._key_positions, self._positions)
        self._blocks = batch.block_tables.gather(1, read_positions // BLOCK_SIZE).long()
        self._offsets = read_positions % BLOCK_SIZE
        self._masks: dict[int | None, Tensor] = {}

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Write `key` and `value` to the KV cache, and return the attention output, [rows, heads, head_dim].

        `query` is [heads, rows, head_dim]. `key` and `value` are [kv_heads, rows, head_dim].
        """
        self._cache.write_tokens(layer, self._blocks[:, -1], self._offsets[:, -1], key, value)
        # [rows, kv_heads, heads_per_kv_head, head_dim], in float32 because bfloat16 rounds a score near 200 by 0.5.
        query = query.transpose(0, 1).unflatten(1, (len(key), -1)).float()
        mask = self._get_mask(attention_params.window)
        chunk_rows = max(_MAX_GATHERED_TOKENS // len(self._key_positions), 1)
        chunks = (tensor.split(chunk_rows) for tensor in (query, self._blocks, self._offsets, mask))
        outputs = []
        with torch.autocast(query.device.type, enabled=False):
            for chunk_query, blocks, offsets, chunk_mask in zip(*chunks, strict=True):
                keys, values = (
                    cached.transpose(1, 2)[blocks, offsets].transpose(1, 2) for cached in self._cache.get_layer(layer)
                )
                scores = (chunk_query @ keys.float().mT).unsqueeze(-2)
                weights = compute_attention_weights(scores, chunk_mask, attention_params).squeeze(-2)
                outputs.append(weights.to(values.dtype) @ values)
        return torch.cat(outputs).flatten(1, 2)

    def _get_mask(self, window: int | None) -> Tensor:
        """Return the additive mask, [rows, 1, 1, 1, width * BLOCK_SIZE]."""
        if window not in self._masks:
            visible = self._key_positions <= self._positions
            if window:
                visible &= self._key_positions > self._positions - window
            self._masks[window] = make_additive_mask(visible, torch.float32)[:, None, None, None]
        return self._masks[window]
