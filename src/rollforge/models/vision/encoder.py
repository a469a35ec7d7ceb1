"""Runs a model's own vision encoder and projector, and caches the features of each image."""

import inspect
from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollforge.chat.image_processor import ImageProcessor
from rollforge.distributed.device import Device
from rollforge.errors import InputError
from rollforge.models.packing import Indices
from rollforge.models.vision.image_keys import ImageKeys, split_keys
from rollforge.models.vision.injection import ImageInputs, use_image_inputs

_MAX_CACHE_BYTES = 2 << 30  # of host memory
_PLACEHOLDER_NAMES = ("image_token_id", "video_token_id", "audio_token_id")


class VisionEncoder:
    """The image side of a multimodal `network`. Models whose vision weights are equal can share one.

    Attributes:
        keys: Converts placeholder ids to the keys that `run_with_images` resolves.
        placeholder_ids: The ids of the tokens that stand for media, which are never sampled.
        encoded_count: The number of times that the encoder has run.
    """

    def __init__(self, network: Any, device: Device, processor: ImageProcessor, is_trained: bool) -> None:
        config = network.config
        text_config = config.get_text_config()
        self._wrapper = network.base_model
        self._device = device
        self._processor = processor
        self.is_trained = is_trained
        self.keys = ImageKeys(processor, config.image_token_id)
        ids = {getattr(config, name, None) for name in _PLACEHOLDER_NAMES} - {None}
        ids = {token_id for token_id in ids if token_id < text_config.vocab_size}
        self.placeholder_ids = torch.tensor(sorted(ids), dtype=torch.int64, device=device.torch_device)
        # Gemma 4 looks up per-layer embeddings by id, and uses the pad token's for an image.
        self._filler_id = getattr(text_config, "pad_token_id", None) or 0
        self.encoded_count = 0
        self._features: OrderedDict[int, Tensor] = OrderedDict()  # by slot, least recently used first
        self._cached_bytes = 0

    def invalidate_weight_caches(self) -> None:
        """Drop the cached features if the encoder is trained."""
        if self.is_trained:
            self._features.clear()
            self._cached_bytes = 0

    def run_with_images(self, forward: Callable[[Tensor], Tensor], token_ids: Tensor) -> Tensor:
        """Return `forward(ids)` for `token_ids`, [tokens], in which the image keys stand for their features."""
        host_ids = token_ids.cpu().numpy()
        token_indices = np.flatnonzero(host_ids < 0)
        if not len(token_indices):  # with context parallelism, other ranks have them
            return forward(token_ids)
        slots, indices_in_image = split_keys(host_ids[token_indices])
        distinct_slots, image_indices = np.unique(slots, return_inverse=True)
        layouts = [self.keys.get_image(slot)[1] for slot in distinct_slots.tolist()]
        first_rows = np.cumsum([0, *(layout.token_count for layout in layouts)])
        features = torch.cat([self._get_features(slot) for slot in distinct_slots.tolist()], 1)
        grid_offsets = None
        if layouts[0].grid_width:
            grid_widths = np.array([layout.grid_width for layout in layouts])[image_indices]
            offsets = np.zeros((3, 1, len(host_ids)), dtype=np.int64)
            offsets[1:, 0, token_indices] = np.divmod(indices_in_image, grid_widths)
            grid_offsets = self._upload_indices(offsets)
        image_inputs = ImageInputs(
            token_indices=self._upload_indices(token_indices),
            features=features[:, self._upload_indices(first_rows[image_indices] + indices_in_image)],
            grid_offsets=grid_offsets,
        )
        with use_image_inputs(image_inputs):
            return forward(token_ids.masked_fill(token_ids < 0, self._filler_id))

    def _upload_indices(self, indices: Indices) -> Tensor:
        return self._device.upload(torch.from_numpy(indices))

    def _get_features(self, slot: int) -> Tensor:
        """Return the features of the image in `slot`, in the shape of `ImageInputs.features`."""
        if self.is_trained and torch.is_grad_enabled():
            return self._encode_image(slot)
        if slot not in self._features:
            with torch.no_grad():
                self._features[slot] = self._encode_image(slot).cpu()
            self._cached_bytes += self._features[slot].nbytes
            while self._cached_bytes > _MAX_CACHE_BYTES and len(self._features) > 1:
                self._cached_bytes -= self._features.popitem(last=False)[1].nbytes
        self._features.move_to_end(slot)
        return self._features[slot].to(self._device.torch_device)

    def _encode_image(self, slot: int) -> Tensor:
        """Encode one image alone, so that its rounding does not depend on what else is cached."""
        reference, layout = self.keys.get_image(slot)
        parameter_names = inspect.signature(self._wrapper.get_image_features).parameters
        inputs = {
            name: torch.as_tensor(np.asarray(value), device=self._device.torch_device)
            for name, value in self._processor.compute_encoder_inputs(reference).items()
            if name in parameter_names
        }
        outputs = self._wrapper.get_image_features(**inputs, return_dict=True)
        self.encoded_count += 1
        levels = [outputs.pooler_output, *(getattr(outputs, "deepstack_features", None) or ())]
        features = torch.stack([_flatten_tokens(level) for level in levels])
        if features.shape[1] != layout.token_count:
            raise InputError(
                f"The model's processor gives an image {layout.token_count} tokens, but its encoder gives "
                f"{features.shape[1]} features. Check processor_kwargs and the processor's files."
            )
        return features


def _flatten_tokens(features: Tensor | Sequence[Tensor]) -> Tensor:
    """Return the features of an image's tiles as one tensor, [tokens, hidden_size]."""
    return torch.cat([tile.flatten(0, -2) for tile in ([features] if isinstance(features, Tensor) else features)])
