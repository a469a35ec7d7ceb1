"""The hook through which the attention layers of a transformers model call Rollforge's attention implementations.

transformers calls a registered function for each mask type that a model uses, and passes the result to the layers of
that type. The function registered here returns the current `AttentionMetadata` and the mask's sliding window instead of
a tensor. Each layer thus receives the window that the model chose, and a layer that is recomputed during the backward
pass still has its metadata.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

ATTENTION_IMPLEMENTATION = "rollforge"

type KeysValues = tuple[Tensor, Tensor]  # both [kv_heads, tokens, head_dim]


@dataclass(frozen=True, slots=True)
class AttentionParams:
    """The attention settings of one layer."""

    scale: float
    window: int | None  # sliding window: the number of positions that a token attends to, including itself
    softcap: float | None  # Gemma 2
    sinks: Tensor | None  # GPT-OSS: one extra logit per head, [heads]
    has_bidirectional_images: bool = False  # Gemma 3 and 4: an image's tokens also attend to its later tokens


class AttentionMetadata(Protocol):
    """Defines which tokens of a flattened batch attend to which keys."""

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention output, [tokens, heads, head_dim].

        `query` is [heads, tokens, head_dim]. `key` and `value` are [kv_heads, tokens, head_dim].
        """


_current_metadata: ContextVar[AttentionMetadata] = ContextVar("attention_metadata")


@contextmanager
def use_attention_metadata(attention_metadata: AttentionMetadata) -> Iterator[None]:
    """Route the attention of every forward pass in this context through `attention_metadata`."""
    token = _current_metadata.set(attention_metadata)
    try:
        yield
    finally:
        _current_metadata.reset(token)


def has_attention_metadata() -> bool:
    """Return whether the caller runs within `use_attention_metadata`."""
    return _current_metadata.get(None) is not None


def make_additive_mask(visible: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask with the shape of `visible`: 0 where it is True, and -inf elsewhere."""
    return torch.zeros_like(visible, dtype=dtype).masked_fill_(~visible, -torch.inf)


def compute_attention_weights(raw_scores: Tensor, mask: Tensor, attention_params: AttentionParams) -> Tensor:
    """Return the softmax of the scaled and masked `raw_scores`, with soft-capping and attention sinks applied.

    `raw_scores` holds query-key dot products, [..., kv_heads, heads_per_kv_head, queries, keys]. The additive `mask`
    broadcasts to that shape, and the result has it too.
    """
    if attention_params.softcap:
        scores = (
            torch.tanh(raw_scores * (attention_params.scale / attention_params.softcap)) * attention_params.softcap
            + mask
        )
    else:
        scores = torch.add(mask, raw_scores, alpha=attention_params.scale)
    if attention_params.sinks is None:
        return scores.softmax(-1, dtype=torch.float32).to(raw_scores.dtype)
    sinks = attention_params.sinks.view(*scores.shape[-4:-2], 1, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores, sinks], -1).softmax(-1, dtype=torch.float32)[..., :-1].to(raw_scores.dtype)


@dataclass(frozen=True, slots=True)
class _Mask:
    """The object that transformers passes to a layer as its `attention_mask`."""

    metadata: AttentionMetadata
    window: int | None
    has_bidirectional_images: bool


def _make_mask(*, config: Any, local_size: int | None = None, **_: Any) -> _Mask:
    has_bidirectional_images = config.model_type == "gemma3_text" or (
        local_size is not None and getattr(config, "use_bidirectional_attention", None) == "vision"  # Gemma 4
    )
    return _Mask(_current_metadata.get(), local_size, has_bidirectional_images)


def _dispatch_attention(
    layer: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Mask,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Pass the inputs from transformers, [1, heads, tokens, head_dim], to the mask's `AttentionMetadata`."""
    attention_params = AttentionParams(
        scaling or query.shape[-1] ** -0.5,
        attention_mask.window,
        softcap,
        s_aux,
        attention_mask.has_bidirectional_images,
    )
    # Under autocast the rotary embedding leaves queries and keys in float32, and values in bfloat16.
    query = query.squeeze(0).to(value.dtype)
    key = key.squeeze(0).to(value.dtype)
    return attention_mask.metadata.compute_attention(layer, query, key, value.squeeze(0), attention_params).unsqueeze(
        0
    ), None


AttentionInterface.register(ATTENTION_IMPLEMENTATION, _dispatch_attention)
AttentionMaskInterface.register(ATTENTION_IMPLEMENTATION, _make_mask)
