"""Decode attention in plain PyTorch for a CPU, where the batch's tensors can be read without synchronizing.

Unlike the reference, it copies a group's shared prefix once, and pads rows only to the length of similar rows.
"""

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.models.attention import AttentionParams, KeysValues, compute_attention_weights, make_additive_mask
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.kv_cache import BLOCK_SIZE

_MIN_BUCKET_TOKENS = 256  # longer lengths are bucketed by powers of two


class GroupedDecodeAttention:
    """The `AttentionMetadata` of a decode step on a CPU."""

    def __init__(self, batch: DecodeBatch) -> None:
        self._cache = batch.cache
        self._blocks = batch.block_tables.gather(1, batch.positions[:, None] // BLOCK_SIZE).squeeze(1).long()
        self._offsets = batch.positions % BLOCK_SIZE
        shared_lengths = batch.shared_lengths.numpy()
        lengths = np.stack([shared_lengths, batch.positions.numpy() + 1 - shared_lengths])
        shared_classes, suffix_classes = np.ceil(np.log2(lengths.clip(_MIN_BUCKET_TOKENS))).astype(np.int64)
        keys = shared_classes * (suffix_classes.max() + 1) + suffix_classes
        self._buckets = [_RowBucket(batch, torch.from_numpy(np.flatnonzero(keys == key))) for key in np.unique(keys)]

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Write to the KV cache, and return the attention output. Shapes are as in `DecodeAttention`."""
        self._cache.write_tokens(layer, self._blocks, self._offsets, key, value)
        query = query.transpose(0, 1).unflatten(1, (len(key), -1)).float()
        output = value.new_empty(*query.shape[:-1], value.shape[-1])
        with torch.autocast("cpu", enabled=False):
            for bucket in self._buckets:
                output[bucket.rows] = bucket.attend(query[bucket.rows], self._cache.get_layer(layer), attention_params)
        return output.flatten(1, 2)


class _TokenSpans:
    """The positions [starts, ends) of each of `block_tables`, padded to one length by repeating a written slot."""

    def __init__(self, block_tables: Tensor, starts: Tensor, ends: Tensor) -> None:
        self.positions = starts[:, None] + torch.arange(int((ends - starts).max()))  # [spans, tokens]
        self.is_valid = self.positions < ends[:, None]
        read_positions = self.positions * self.is_valid
        self._blocks = block_tables.gather(1, read_positions // BLOCK_SIZE).long()[:, None]
        self._offsets = (read_positions % BLOCK_SIZE)[:, None]
        self._indices: dict[int, Tensor] = {}

    def gather(self, cached: Tensor) -> Tensor:
        """Return a copy of the spans' keys or values, [spans, kv_heads, tokens, head_dim]."""
        _, kv_heads, _, head_dim = cached.shape
        if kv_heads not in self._indices:
            heads = torch.arange(kv_heads)[:, None]
            self._indices[kv_heads] = (self._blocks * kv_heads + heads) * BLOCK_SIZE + self._offsets
        indices = self._indices[kv_heads]
        return cached.view(-1, head_dim).index_select(0, indices.view(-1)).view(*indices.shape, head_dim)


class _RowBucket:
    """The ascending `rows` of a batch, whose shared prefixes have similar lengths, as do their suffixes."""

    def __init__(self, batch: DecodeBatch, rows: Tensor) -> None:
        self.rows = rows
        _, self._groups, group_sizes = batch.group_starts[rows].unique(return_inverse=True, return_counts=True)
        first_members = group_sizes.cumsum(0) - group_sizes
        self._members = torch.arange(len(rows)) - first_members[self._groups]
        # [groups, max_group_size]. The results for the padding of a smaller group are discarded.
        self._stacked_rows = (first_members[:, None] + torch.arange(int(group_sizes.max()))).clamp(max=len(rows) - 1)
        self._positions = batch.positions[rows]
        tables = batch.block_tables[rows]
        shared_lengths = batch.shared_lengths[rows].long()
        self._prefixes = _TokenSpans(
            tables[first_members], torch.zeros_like(group_sizes), shared_lengths[first_members]
        )
        self._suffixes = _TokenSpans(tables, shared_lengths, self._positions + 1)
        self._masks: dict[int | None, Tensor] = {}

    def attend(self, query: Tensor, cached: KeysValues, attention_params: AttentionParams) -> Tensor:
        """Return the attention output for the float32 `query`. Both are [rows, kv_heads, heads_per_kv_head, dim]."""
        keys, values = cached
        prefix_scores = self._multiply_by_group(query, self._prefixes.gather(keys).float().mT)
        scores = torch.cat([prefix_scores, query @ self._suffixes.gather(keys).float().mT], -1)
        mask = self._get_mask(attention_params.window)
        weights = compute_attention_weights(scores.unsqueeze(-2), mask, attention_params).squeeze(-2)
        prefix_weights, suffix_weights = weights.to(values.dtype).tensor_split([prefix_scores.shape[-1]], -1)
        prefix_output = self._multiply_by_group(prefix_weights, self._prefixes.gather(values))
        return prefix_output + suffix_weights @ self._suffixes.gather(values)

    def _multiply_by_group(self, per_row: Tensor, per_group: Tensor) -> Tensor:
        """Multiply each row's matrices by its group's, stacking the group so that those are read once."""
        stacked = per_row[self._stacked_rows].transpose(1, 2)
        products: Tensor = (stacked.flatten(2, 3) @ per_group).unflatten(2, stacked.shape[2:4])
        return products[self._groups, :, self._members]

    def _get_mask(self, window: int | None) -> Tensor:
        """Return the additive mask, [rows, 1, 1, 1, prefix_tokens + suffix_tokens]."""
        if window not in self._masks:
            visible = torch.cat([self._prefixes.is_valid[self._groups], self._suffixes.is_valid], -1)
            if window:
                key_positions = torch.cat([self._prefixes.positions[self._groups], self._suffixes.positions], -1)
                visible &= key_positions > self._positions[:, None] - window
            self._masks[window] = make_additive_mask(visible, torch.float32)[:, None, None, None]
        return self._masks[window]
