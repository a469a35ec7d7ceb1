"""Context parallelism by Ulysses (Jacobs et al. 2023): tokens are split outside attention, and heads within it.

Each rank attends over all tokens, so prefix-tree masks, sliding windows and shared prefixes apply unchanged.
"""

import math
from dataclasses import dataclass, replace

from torch import Tensor, nn

from rollforge.errors import InputError
from rollforge.models.attention import AttentionMetadata, AttentionParams
from rollforge.models.parallel.rank_group import RankGroup, pad_with_zeros


@dataclass(frozen=True)
class UlyssesAttention:
    """The `AttentionMetadata` for one rank's `select_local_tokens` of a packed batch of `token_count` tokens."""

    attention: AttentionMetadata  # of the full packed batch
    group: RankGroup
    token_count: int

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention output of the local tokens. Shapes are as in `AttentionMetadata`."""
        group = self.group
        head_count, local_count, _ = query.shape
        if head_count % group.size:
            raise InputError(f"context_parallel is {group.size}, but should divide a layer's {head_count} heads.")
        if (repeat_count := group.size // math.gcd(len(key), group.size)) > 1:  # several ranks need each KV head
            key, value = (states.repeat_interleave(repeat_count, 0) for states in (key, value))
        if attention_params.sinks is not None:
            attention_params = replace(attention_params, sinks=attention_params.sinks[group.get_slice(head_count)])
        query, key, value = map(self._exchange_tokens_for_heads, (query, key, value))
        output = self.attention.compute_attention(layer, query, key, value, attention_params)
        padded = pad_with_zeros(output, group.size * (local_count - 1))
        by_head_slice = group.all_to_all(padded).unflatten(0, (group.size, -1))
        return pad_with_zeros(by_head_slice.transpose(0, 1).flatten(1, 2), local_count)

    def _exchange_tokens_for_heads(self, states: Tensor) -> Tensor:
        """Convert `states` from [heads, local_tokens, head_dim] to [local_heads, tokens, head_dim]."""
        by_destination = states[:, :-1].unflatten(0, (self.group.size, -1)).transpose(1, 2)
        return self.group.all_to_all(by_destination).flatten(0, 1)[: self.token_count].transpose(0, 1)
