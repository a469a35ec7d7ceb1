"""Stores the frozen linear layers of a LoRA model as 4-bit NormalFloat, with bitsandbytes (Dettmers et al. 2023)."""

import logging
import sys
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from rollforge.errors import InputError
from rollforge.models.lora_targets import ROUTER_NAMES, find_fused_layers
from rollforge.models.multimodal import get_text_backbone

_UNQUANTIZED_NAMES = {"lora_A", "lora_B", *ROUTER_NAMES}


@cache
def import_bitsandbytes() -> Any:
    """Return the bitsandbytes module, or None if it is not installed. Call this before peft imports it.

    On some CPUs its import downloads a kernel through the `kernels` package and runs it, so that package is hidden.
    """
    if not find_spec("bitsandbytes"):
        return None
    modules: dict[str, Any] = sys.modules
    kernels_module = modules.get("kernels")
    modules["kernels"] = None
    logger = logging.getLogger("bitsandbytes.backends.cpu.ops")  # it would advise installing `kernels`
    logger.disabled = True
    try:
        return import_module("bitsandbytes")
    finally:
        logger.disabled = False
        del modules["kernels"]
        if kernels_module:
            modules["kernels"] = kernels_module


class Nf4Linear(nn.Module):
    """A frozen linear layer whose `weight` buffer holds two NF4 values in each byte, in blocks of 64 with one scale."""

    weight: Tensor

    def __init__(self, layer: nn.Linear, device: torch.device) -> None:
        super().__init__()
        self.in_features = layer.in_features
        self.out_features = layer.out_features
        self.bias = layer.bias
        # From float32, so that the result is independent of the checkpoint's dtype, and dequantizes to float32.
        packed_weight, self._quantization_state = import_bitsandbytes().functional.quantize_4bit(
            layer.weight.detach().to(device).float(), blocksize=64, quant_type="nf4"
        )
        self.register_buffer("weight", packed_weight)

    def forward(self, inputs: Tensor) -> Tensor:
        """Return the layer's output in the autocast dtype. The backward pass dequantizes the weight again."""
        if torch.is_autocast_enabled(inputs.device.type):
            inputs = inputs.to(torch.get_autocast_dtype(inputs.device.type))
        outputs: Tensor = import_bitsandbytes().matmul_4bit(inputs, self.weight.t(), self._quantization_state)
        return outputs if self.bias is None else outputs + self.bias.to(outputs.dtype)

    def dequantize_weight(self) -> Tensor:
        """Return the float32 weight that the layer applies, [out_features, in_features]."""
        weight: Tensor = import_bitsandbytes().functional.dequantize_4bit(self.weight, self._quantization_state)
        return weight.view(self.out_features, self.in_features)


def quantize_linear_layers(network: Any, device: torch.device) -> dict[str, Nf4Linear]:
    """Replace the text decoder's linear layers, except routers and LoRA factors, and return the new ones by name."""
    if import_bitsandbytes() is None:
        raise InputError("quantization nf4 needs bitsandbytes. Install it with: pip install 'rollforge[quantization]'")
    backbone_modules = set(get_text_backbone(network).modules()) - {network.get_output_embeddings()}
    names = [
        name
        for name, module in network.named_modules()
        if module in backbone_modules and type(module) is nn.Linear and _UNQUANTIZED_NAMES.isdisjoint(name.split("."))
    ]
    fused_names = find_fused_layers(names, network.config.model_type)
    layers = {name: Nf4Linear(network.get_submodule(name), device) for name in names if name not in fused_names}
    if not layers:
        raise InputError("quantization nf4 applies to nn.Linear layers, and the model's backbone has none.")
    for name, layer in layers.items():
        network.set_submodule(name, layer)
    return layers


def round_linear_layers(network: Any) -> None:
    """Give each layer that `quantize_linear_layers` would replace the float32 weight that its replacement applies."""
    modules = dict(network.named_modules())
    for name, layer in quantize_linear_layers(network, torch.device("cpu")).items():
        modules[name].weight.data = layer.dequantize_weight()
        network.set_submodule(name, modules[name])
