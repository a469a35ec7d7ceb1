"""Encoders, which map a scaled observation to a feature vector."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollforge.errors import InputError
from rollforge.offline_rl.data.spaces import Space, build_tree, is_image, iter_leaves
from rollforge.offline_rl.models.scaling import Observation, ObservationScaler

_CHANNELS = (16, 32, 32, 32, 32, 32)
_MAX_FEATURE_MAP_SIZE = 8
_IMAGE_FEATURES = 128


class Encoder(nn.Module):
    """Concatenates the flattened leaves of an observation. An image first passes through a small CNN."""

    def __init__(self, space: Space) -> None:
        super().__init__()
        shapes = [leaf.shape for leaf in ObservationScaler(space).leaves]
        image_flags = [is_image(leaf) for _, leaf in iter_leaves(space)]
        pairs = list(zip(shapes, image_flags, strict=True))
        self.parts = nn.ModuleList(_build_image_encoder(*shape) if image else nn.Flatten() for shape, image in pairs)
        self.width = sum(_IMAGE_FEATURES if image else math.prod(shape) for shape, image in pairs)
        self.leaf_count = len(shapes)
        self._is_single_vector = len(shapes) == len(shapes[0]) == 1

    def forward(self, observation: Observation) -> Tensor:
        if self._is_single_vector:
            return observation[0]
        return torch.cat([part(leaf) for part, leaf in zip(self.parts, observation[: self.leaf_count], strict=True)], 1)


def _build_image_encoder(channels: int, height: int, width: int) -> nn.Module:
    """Return a CNN that maps [rows, channels, height, width] to [rows, _IMAGE_FEATURES]."""
    layers: list[nn.Module] = []
    for out_channels in _CHANNELS:
        stride = 2 if max(height, width) > _MAX_FEATURE_MAP_SIZE else 1
        layers += [nn.Conv2d(channels, out_channels, 3, stride, padding=1), nn.ReLU(inplace=True)]
        channels = out_channels
        height = -(-height // stride)
        width = -(-width // stride)
        if max(height, width) <= _MAX_FEATURE_MAP_SIZE:
            break
    projection = nn.Linear(channels * height * width, _IMAGE_FEATURES)
    return nn.Sequential(*layers, nn.Flatten(), projection, nn.LayerNorm(_IMAGE_FEATURES))


class CustomEncoder(nn.Module):
    """Wraps the module that `make_encoder(space)` returns, which receives scaled tensors nested like the space."""

    def __init__(self, space: Space, make_encoder: Callable[[Space], Any]) -> None:
        super().__init__()
        self._paths = [path for path, _ in iter_leaves(space)]
        self.leaf_count = len(self._paths)
        try:
            # Always in eval mode: dropout and batch statistics would depend on how a batch is split across learners.
            self.module = make_encoder(space).eval()
            with torch.no_grad():
                features = self([torch.zeros(2, *leaf.shape) for leaf in ObservationScaler(space).leaves])
            row_count, self.width = features.shape
        except Exception as error:  # the user's code
            raise InputError(
                f"encoder failed with {type(error).__name__}: {error}. It should take the observation space and give "
                "a torch.nn.Module, which maps a batch of observations to a [batch, features] tensor."
            ) from error
        if row_count != 2:
            raise InputError(f"encoder gave {row_count} rows of features for a batch of 2 observations.")

    def forward(self, observation: Observation) -> Tensor:
        return self.module(build_tree(zip(self._paths, observation[: self.leaf_count], strict=True)))  # type: ignore[no-any-return]
