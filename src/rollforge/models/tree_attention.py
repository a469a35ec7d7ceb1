"""Attention over a packed batch: each token attends to its ancestors in the prefix tree. Masked blocks are skipped."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rollforge.models.attention import AttentionParams, compute_attention_weights, make_additive_mask
from rollforge.models.packing import PackedBatch
from rollforge.models.vision.image_keys import find_image_run_ends, has_image_keys

# The keys and values of each attention layer, and the one state of each recurrent layer's convolution and scan.
type PastKeyValues = dict[nn.Module, tuple[Tensor, ...]]

# Queries per kernel call. On a CPU the masked-out scores are the main overhead, and on a GPU the kernel launches.
_BLOCK_TOKENS = {"cpu": 128, "cuda": 2048}
# Each block copies the keys that it attends to, so a long run of tokens is split into only a few blocks.
_MAX_BLOCKS_PER_RUN = 4


@dataclass(frozen=True, slots=True)
class _BlockPlan:
    """The partition of a packed batch's queries into blocks, with the keys and the mask of each block."""

    query_counts: list[int]
    key_counts: list[int]
    key_index: Tensor  # indices into the prefix followed by the packed batch, concatenated over all blocks
    masks: list[Tensor | None]  # [queries, keys] per block, or None for a causal mask


class TreeAttention:
    """The `AttentionMetadata` of a packed batch. `past_key_values` covers the `packed_batch.start` prefix tokens."""

    def __init__(self, packed_batch: PackedBatch, past_key_values: PastKeyValues, retain_kv: bool) -> None:
        self.packed_batch = packed_batch
        self.past_key_values = past_key_values
        self.retain_kv = retain_kv
        self.retained_kv: PastKeyValues = {}  # with `retain_kv`: the prefix followed by the packed batch
        self._block_plans: dict[tuple[int | None, bool, bool], _BlockPlan] = {}

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention output, [tokens, heads, head_dim]. Input shapes are as in `AttentionMetadata`."""
        # Use [tokens, kv_heads, head_dim], so that the copies below move contiguous rows.
        key, value = key.transpose(0, 1), value.transpose(0, 1)
        if self.packed_batch.start:
            prefix_keys, prefix_values = self.past_key_values[layer]
            key = torch.cat([prefix_keys.transpose(0, 1).to(key.dtype), key])
            value = torch.cat([prefix_values.transpose(0, 1), value])
        if self.retain_kv:
            # Not an assignment: activation checkpointing calls again, and the first call's tensors carry the graph.
            self.retained_kv.setdefault(layer, (key.transpose(0, 1), value.transpose(0, 1)))
        return self.attend_to_keys(query.transpose(0, 1), key, value, attention_params)

    def attend_to_keys(self, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams) -> Tensor:
        """Return the attention output for `query`. Both are [tokens, heads, head_dim].

        `key` and `value` are [start + tokens, kv_heads, head_dim]: the prefix followed by the packed batch.
        """
        use_fused_kernel = attention_params.softcap is None and attention_params.sinks is None
        is_bidirectional = attention_params.has_bidirectional_images and has_image_keys(self.packed_batch)
        plan_key = (attention_params.window, use_fused_kernel and not is_bidirectional, is_bidirectional)
        if plan_key not in self._block_plans:
            self._block_plans[plan_key] = _plan_blocks(self.packed_batch, *plan_key, like=query)
        plan = self._block_plans[plan_key]
        outputs = [
            _compute_block_attention(*block, attention_params)
            for block in zip(
                query.split(plan.query_counts),
                key.index_select(0, plan.key_index).split(plan.key_counts),
                value.index_select(0, plan.key_index).split(plan.key_counts),
                plan.masks,
                strict=True,
            )
        ]
        return torch.cat(outputs).flatten(1, 2)


class PrefillAttention:
    """The `AttentionMetadata` of several packed batches in one forward pass, each with a separate cached prefix."""

    def __init__(self, packed_batches: Sequence[PackedBatch]) -> None:
        self._attentions = [TreeAttention(packed_batch, {}, retain_kv=False) for packed_batch in packed_batches]
        self._prefix_lengths = [packed_batch.start for packed_batch in packed_batches]
        self._token_counts = [len(packed_batch) for packed_batch in packed_batches]

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention output, [tokens, heads, head_dim], for `query`, [heads, tokens, head_dim].

        `key` and `value` are [kv_heads, prefix_tokens + tokens, head_dim]: all prefixes, followed by all batches.
        """
        queries = query.transpose(0, 1).split(self._token_counts)
        parts = zip(self._attentions, queries, self._split_by_batch(key), self._split_by_batch(value), strict=True)
        return torch.cat([attention.attend_to_keys(q, k, v, attention_params) for attention, q, k, v in parts])

    def _split_by_batch(self, states: Tensor) -> Iterator[Tensor]:
        """Yield each batch's keys or values, after those of its prefix, as [start + tokens, kv_heads, head_dim]."""
        parts = states.transpose(0, 1).split(self._prefix_lengths + self._token_counts)
        batch_count = len(self._attentions)
        for prefix, batch in zip(parts[:batch_count], parts[batch_count:], strict=True):
            yield torch.cat([prefix, batch]) if len(prefix) else batch


def _compute_block_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, attention_params: AttentionParams
) -> Tensor:
    """Return the attention output of one block, [queries, kv_heads, heads_per_kv_head, head_dim].

    `query` is [queries, heads, head_dim]. `key` and `value` are [keys, kv_heads, head_dim].
    """
    # Key-value heads take the batch axis, so that grouped queries share them without a copy in every fused kernel.
    query = query.unflatten(1, (key.shape[1], -1)).permute(1, 2, 0, 3)
    key, value = (tensor.transpose(0, 1).unsqueeze(1).expand(-1, query.shape[1], -1, -1) for tensor in (key, value))
    if attention_params.softcap is None and attention_params.sinks is None:
        output = scaled_dot_product_attention(
            query, key, value, mask, is_causal=mask is None, scale=attention_params.scale
        )
    else:
        assert mask is not None
        output = compute_attention_weights(query @ key.mT, mask, attention_params) @ value
    return output.permute(2, 0, 1, 3)


def _plan_blocks(
    packed_batch: PackedBatch,
    window: int | None,
    allows_causal_kernel: bool,
    has_bidirectional_images: bool,
    like: Tensor,
) -> _BlockPlan:
    """Return the query blocks of `packed_batch`, with indices and masks on the device and in the dtype of `like`."""
    last_keys = find_image_run_ends(packed_batch) if has_bidirectional_images else np.arange(len(packed_batch))
    last_keys = last_keys + packed_batch.start  # by query
    positions = np.concatenate([np.arange(packed_batch.start), packed_batch.positions])
    subtree_end = (
        np.concatenate([np.full(packed_batch.start, len(packed_batch)), packed_batch.subtree_end]) + packed_batch.start
    )
    max_distance = window or len(positions)
    query_counts, key_indices = [], []
    masks: list[Tensor | None] = []
    for low, high, is_causal in _iter_block_ranges(
        packed_batch, _BLOCK_TOKENS[like.device.type], max_distance if allows_causal_kernel else 0
    ):
        queries = np.arange(low, high) + packed_batch.start
        # In depth-first order, every earlier key that a block attends to is an ancestor of its first token.
        is_reachable = (subtree_end > queries[0]) & (positions > positions[queries].min() - max_distance)
        keys = np.flatnonzero(is_reachable[: last_keys[high - 1] + 1])
        query_counts.append(len(queries))
        key_indices.append(keys)
        if is_causal:
            masks.append(None)
            continue
        column = queries[:, None]
        visible = (keys <= last_keys[low:high, None]) & (column < subtree_end[keys])
        visible &= positions[column] - max_distance < positions[keys]
        masks.append(make_additive_mask(torch.from_numpy(visible).to(like.device), like.dtype))
    key_index = torch.from_numpy(np.concatenate(key_indices)).to(like.device)
    return _BlockPlan(query_counts, [len(keys) for keys in key_indices], key_index, masks)


def _iter_block_ranges(
    packed_batch: PackedBatch, block_tokens: int, max_causal_tokens: int
) -> Iterator[tuple[int, int, bool]]:
    """Yield (start, end, is_causal) for each query block, merging short unbranched runs and splitting long ones.

    A run from position 0 of at most `max_causal_tokens` tokens is not split, because it needs no explicit mask.
    """
    run_starts = np.flatnonzero(np.diff(packed_batch.positions) != 1) + 1
    low = 0
    for run_start, run_end in pairwise([0, *run_starts.tolist(), len(packed_batch)]):
        if run_end - low <= block_tokens:
            continue
        if low < run_start:
            yield low, run_start, False
        low = run_start
        length = run_end - run_start
        if length <= block_tokens:
            continue
        if packed_batch.positions[low] == 0 and length <= max_causal_tokens:
            yield low, run_end, True
        else:
            boundaries = (
                np.linspace(low, run_end, min(length // block_tokens, _MAX_BLOCKS_PER_RUN) + 1).astype(int).tolist()
            )
            yield from ((first, last, False) for first, last in pairwise(boundaries))
        low = run_end
    if low < len(packed_batch):
        yield low, len(packed_batch), False
