"""Finds a model's decoder layers, and temporarily wraps their forward methods."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from rollforge.models.multimodal import get_text_backbone


def get_decoder_layers(network: nn.Module) -> list[nn.Module]:
    """Return the outermost modules of the text decoder of `network` that support activation checkpointing, in order."""
    layers: dict[str, nn.Module] = {}
    for name, module in get_text_backbone(network).named_modules():
        if isinstance(module, GradientCheckpointingLayer) and not name.startswith(tuple(layers)):
            layers[f"{name}."] = module
    return list(layers.values())


def is_expert_module(module: nn.Module) -> bool:
    """Return whether `module` implements the experts interface of transformers, with its experts on dimension 0."""
    return hasattr(type(module), "_apply_gate") and hasattr(module, "num_experts")


@contextmanager
def wrap_layers(wrappers: Mapping[nn.Module, Callable[..., Any]]) -> Iterator[None]:
    """Within this context, call `wrapper(layer.forward, *args, **kwargs)` for each layer in `wrappers`."""
    previous_forwards = {layer: vars(layer).get("forward") for layer in wrappers}
    for layer, wrapper in wrappers.items():
        layer.forward = partial(wrapper, layer.forward)
    try:
        yield
    finally:
        for layer, forward in previous_forwards.items():
            del layer.forward
            if forward:
                layer.forward = forward


@contextmanager
def replace_parameters(replacements: Mapping[tuple[Any, str], Tensor]) -> Iterator[None]:
    """Within this context, each (module, parameter name) in `replacements` refers to the given tensor."""
    originals = {(module, name): module._parameters[name] for module, name in replacements}
    for (module, name), tensor in replacements.items():
        module._parameters[name] = tensor
    try:
        yield
    finally:
        for (module, name), parameter in originals.items():
            module._parameters[name] = parameter
