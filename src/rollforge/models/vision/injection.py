"""Hooks that pass the image features of the current forward pass to a text decoder. Without any, they do nothing."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True, slots=True)
class ImageInputs:
    """The image tokens of one forward pass."""

    token_indices: Tensor  # [image_tokens], ascending
    # [1 + deepstack_layers, image_tokens, hidden_size]: the embeddings, then what Qwen3-VL adds after its first layers
    features: Tensor
    grid_offsets: Tensor | None  # [3, 1, tokens]: what M-RoPE adds to the positions, on the time, row and column axes


_current_inputs: ContextVar[ImageInputs | None] = ContextVar("image_inputs", default=None)


@contextmanager
def use_image_inputs(image_inputs: ImageInputs) -> Iterator[None]:
    """Make the forward pass in this context read `image_inputs`."""
    token = _current_inputs.set(image_inputs)
    try:
        yield
    finally:
        _current_inputs.reset(token)


def install_image_hooks(text_backbone: Any) -> None:
    """Make `text_backbone` read the current `ImageInputs`."""
    text_backbone.get_input_embeddings().register_forward_hook(_merge_embedding_output)
    text_backbone.register_forward_pre_hook(_add_backbone_arguments, with_kwargs=True)


def merge_image_features(embeddings: Tensor) -> Tensor:
    """Return `embeddings`, [..., tokens, hidden_size], with those of the current image tokens replaced."""
    if (image_inputs := _current_inputs.get()) is None:
        return embeddings
    features = image_inputs.features[0].to(embeddings.dtype)
    return embeddings.flatten(0, -2).index_copy(0, image_inputs.token_indices, features).view_as(embeddings)


def _merge_embedding_output(_module: nn.Module, _inputs: object, embeddings: Tensor) -> Tensor:
    return merge_image_features(embeddings)


def _add_backbone_arguments(
    _module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if (image_inputs := _current_inputs.get()) is None:
        return None
    if image_inputs.grid_offsets is not None:
        keywords["position_ids"] = keywords["position_ids"] + image_inputs.grid_offsets
    if len(image_inputs.features) > 1:
        is_image = torch.zeros_like(keywords["input_ids"], dtype=torch.bool)
        keywords["visual_pos_masks"] = is_image.index_fill_(1, image_inputs.token_indices, True)
        keywords["deepstack_visual_embeds"] = list(image_inputs.features[1:])
    return arguments, keywords
