"""LoRA (Hu et al. 2021). peft's layers replace the model's linear layers, and it then runs like any other."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from rollforge.distributed.device import Device
from rollforge.models.expert_lora import ExpertLora
from rollforge.models.layer_hooks import wrap_layers
from rollforge.models.lora_targets import select_lora_targets
from rollforge.models.matmul import accumulate_product, get_gradient_buffer
from rollforge.models.placeholders import get_retained_values
from rollforge.models.quantization import Nf4Linear, quantize_linear_layers

ADAPTER_NAME = "default"


class LoraAdapter:
    """What LoRA trains in a network.

    Attributes:
        layers: The module name of each of peft's linear layers.
        experts: The adapter of each experts module, by its name.
        quantized_layers: The layers that `quantize_base_layers` has replaced, by name.
    """

    def __init__(self, network: Any, rank: int, alpha: int, targets: Sequence[str], seed: int) -> None:
        """Inject the adapter, and freeze all other weights except a scalar head and the embeddings in `targets`.

        B is initialized to zero, so the model's output is initially unchanged.
        """
        self.network = network
        self.rank = rank
        self.alpha = alpha
        selection = select_lora_targets(network, targets)
        network.requires_grad_(False)
        self.layers = _inject_linear_layers(network, selection.linear_layers, rank, alpha)
        generator = torch.Generator().manual_seed(seed)
        for layer in self.layers:  # peft's initialization of A, but seeded and always in float32
            lora_a = get_lora_factors(layer)[0]
            lora_a.data = nn.init.kaiming_uniform_(torch.empty(lora_a.shape), math.sqrt(5), generator=generator)
        weight_names = defaultdict[str, list[str]](list)
        for full_name in selection.expert_weights:
            module_name, _, name = full_name.rpartition(".")
            weight_names[module_name].append(name)
        self.experts = {
            module_name: ExpertLora(network.get_submodule(module_name), names, rank, alpha / rank, generator)
            for module_name, names in weight_names.items()
        }
        for name in selection.full_modules:
            network.get_submodule(name).requires_grad_()
        getattr(network, "score", nn.Module()).requires_grad_()
        self.quantized_layers: dict[str, Nf4Linear] = {}
        self.is_enabled = True
        self._merged_weights: dict[nn.Module, Tensor] = {}
        self._up_to_date_layers: set[nn.Module] = set()
        self._source_weights: dict[str, Tensor] = {}

    def find_trained_modules(self) -> list[str]:
        """Return the names of the outermost modules whose own weights are trained, such as embeddings."""
        names: list[str] = []
        for name, parameter in self.network.named_parameters(remove_duplicate=False):
            is_listed = name.startswith(tuple(f"{module_name}." for module_name in names))
            if parameter.requires_grad and ".lora_" not in name and not is_listed:
                names.append(name.rpartition(".")[0])
        return names

    def quantize_base_layers(self, device: Device) -> None:
        """Store the text decoder's frozen linear layers in NF4 on `device`."""
        self.quantized_layers = quantize_linear_layers(self.network, device.torch_device)

    def enable_expert_caches(self) -> None:
        """Keep a merged copy of the experts' weights for sampling, until `invalidate_weight_caches`."""
        for experts in self.experts.values():
            experts.caches_weights = True

    def retain_source_weights(self, network: nn.Module, device: Device) -> None:
        """Keep the memory-mapped weights that `device` will round, so that `merge_state_dict` loses no precision."""
        self._source_weights = {
            name: parameter.data
            for name, parameter in network.named_parameters(remove_duplicate=False)
            if device.will_round(parameter) and not get_retained_values(parameter)  # `FsdpState` keeps those
        }

    @contextmanager
    def disable(self) -> Iterator[None]:
        """Bypass the adapter within this context. peft's version also freezes it, which FSDP2 forbids mid-run."""
        self._set_enabled(False)
        try:
            with wrap_layers({layer: partial(_forward_without_adapter, layer) for layer in self.layers}):
                yield
        finally:
            self._set_enabled(True)

    def _set_enabled(self, is_enabled: bool) -> None:
        self.is_enabled = is_enabled
        for experts in self.experts.values():
            experts.is_enabled = is_enabled

    def get_effective_weight(self, layer: Any) -> Tensor:
        """Return the cached `W + scale * B @ A`, [out_features, in_features], whose gradient is routed to A and B.

        The CPU kernels then need one matrix multiplication where peft needs three.
        """
        if not self.is_enabled:
            return layer.base_layer.weight  # type: ignore[no-any-return]
        if layer not in self._up_to_date_layers:
            with torch.inference_mode(False), torch.no_grad():
                if layer not in self._merged_weights:
                    merged = self._merged_weights[layer] = torch.empty_like(layer.base_layer.weight).requires_grad_()
                    merged.add_gradient = lambda left, right: accumulate_lora_gradients(layer, left, right)  # type: ignore[attr-defined]
                lora_a, lora_b, scale = get_lora_factors(layer)
                torch.addmm(
                    layer.base_layer.weight, lora_b, lora_a, alpha=scale, out=self._merged_weights[layer].detach()
                )
            self._up_to_date_layers.add(layer)
        return self._merged_weights[layer]

    def invalidate_weight_caches(self) -> None:
        """Mark the merged weights as stale, after A and B have changed."""
        self._up_to_date_layers.clear()
        for experts in self.experts.values():
            experts.invalidate_weight_caches()

    def merge_state_dict(self, tensors: dict[str, Tensor], dtype: torch.dtype = torch.float32) -> dict[str, Tensor]:
        """Return the state dict, on the CPU, of an equivalent model without an adapter.

        `tensors` may be any whole layers of the network's state dict. Each result is float32, except that a merged or
        dequantized weight is rounded to `dtype` at once, to save memory.
        """
        layers_by_name = {name: layer for layer, name in self.layers.items()}
        merged_tensors = {}
        converted: dict[tuple[int, torch.Size], Tensor] = {}  # tied weights must remain one tensor
        for name, stored in tensors.items():
            if ".lora_" in name:
                continue
            owner_name, _, weight_name = name.rpartition(".")
            layer_name = owner_name.removesuffix(".base_layer")
            is_quantized = weight_name == "weight" and owner_name in self.quantized_layers
            tensor = self._source_weights.get(name, stored)
            weight = self.quantized_layers[owner_name].dequantize_weight() if is_quantized else tensor.detach()
            weight = weight.cpu().float() if weight.is_floating_point() else weight
            if weight_name == "weight" and (layer := layers_by_name.get(layer_name)):
                lora_a, lora_b = (tensors[f"{layer_name}.lora_{letter}.{ADAPTER_NAME}.weight"] for letter in "AB")
                delta = (lora_b.detach().cpu() @ lora_a.detach().cpu()).mul_(layer.scaling[ADAPTER_NAME])
                weight = (weight + (delta.T if layer.fan_in_fan_out else delta)).to(dtype)
            elif (experts := self.experts.get(owner_name)) and weight_name in experts.weight_names:
                lora_a, lora_b = (tensors[f"{owner_name}.lora_{letter}.{weight_name}"] for letter in "AB")
                weight = experts.merge_weight(weight, lora_a.detach().cpu(), lora_b.detach().cpu()).to(dtype)
            elif is_quantized:
                weight = weight.to(dtype)
            else:
                weight = converted.setdefault((tensor.data_ptr(), tensor.shape), weight)
            merged_tensors[name.replace(".base_layer.", ".")] = weight
        return merged_tensors


def _inject_linear_layers(network: Any, names: list[str], rank: int, alpha: int) -> dict[Any, str]:
    """Wrap the linear layers `names` in peft's LoRA layers, and return the name of each wrapper.

    peft's own injection imports bitsandbytes if it is installed, which takes seconds.
    """
    from peft import LoraConfig
    from peft.tuners.lora import Linear

    layers = {}
    for name in names:
        base_layer = network.get_submodule(name)
        is_conv1d = not isinstance(base_layer, nn.Linear)
        config = LoraConfig(r=rank, lora_alpha=alpha, fan_in_fan_out=is_conv1d)
        layer = Linear(
            base_layer, ADAPTER_NAME, config=config, r=rank, lora_alpha=alpha, is_target_conv_1d_layer=is_conv1d
        )
        network.set_submodule(name, layer)
        layers[layer] = name
    return layers


def _forward_without_adapter(layer: Any, _forward: object, inputs: Tensor) -> Any:
    return layer.base_layer(inputs)


def get_lora_factors(layer: Any) -> tuple[Any, Any, float]:
    """Return A [rank, in_features], B [out_features, rank] and the scale. Not cached, since FSDP2 swaps parameters."""
    return layer.lora_A[ADAPTER_NAME].weight, layer.lora_B[ADAPTER_NAME].weight, layer.scaling[ADAPTER_NAME]


def accumulate_lora_gradients(
    layer: Any, left: Tensor, right: Tensor, compute_factors: tuple[Tensor, Tensor] | None = None
) -> None:
    """Accumulate the gradients of A and B, without materializing the merged weight's gradient `left @ right`.

    `compute_factors` are A and B in the dtype of `left` and `right`, if that is not float32.
    """
    lora_a, lora_b, scale = get_lora_factors(layer)
    compute_a, compute_b = compute_factors or (lora_a, lora_b)
    accumulate_product(get_gradient_buffer(lora_b), left, right @ compute_a.T, scale)
    accumulate_product(get_gradient_buffer(lora_a), compute_b.T @ left, right, scale)
