"""Resolves the `lora_targets` setting to the modules and parameters of a network."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from rollforge.errors import InputError, suggest_closest_name
from rollforge.models.multimodal import get_text_backbone, get_vision_modules

ALL_LINEAR = "all-linear"  # peft's name for the default targets
_DEFAULT_LAYER_CLASSES = ("Linear", "Conv1D", "FalconLinear")
ROUTER_NAMES = {"gate", "router", "shared_expert_gate"}
_FUSED_MAMBA_MODEL_TYPES = {"falcon_h1", "mamba2", "nemotron_h"}  # peft rejects an adapter on their out_proj


@dataclass(frozen=True)
class LoraTargets:
    """What an adapter trains, by full names in the order of the network."""

    linear_layers: list[str]
    expert_weights: list[str]  # parameters, of shape [experts, rows, columns]
    full_modules: list[str]  # embeddings and the LM head, whose own weights are trained


def select_lora_targets(network: Any, targets: Sequence[str]) -> LoraTargets:
    """Return what `targets`, which are suffixes of module names, select. Vision modules are never selected.

    Raise InputError if a target matches nothing, or a module that cannot be adapted.
    """
    vision_modules = set(nn.ModuleList(get_vision_modules(network)).modules())
    modules = {name: module for name, module in network.named_modules() if module not in vision_modules}
    backbone_modules = set(get_text_backbone(network).modules()) - {network.get_output_embeddings()}
    linear_layers = {
        name: module
        for name, module in modules.items()
        if module in backbone_modules and (isinstance(module, nn.Linear) or type(module).__name__ == "Conv1D")
    }
    for name in find_fused_layers(linear_layers, network.config.model_type):
        del linear_layers[name]
    expert_weights = [
        f"{module_name}.{name}"
        for module_name, module in modules.items()
        if type(module).__name__.endswith("Experts")
        for name, parameter in module.named_parameters(recurse=False)
        if parameter.dim() == 3
    ]
    full_modules = [
        name
        for name, module in modules.items()
        if isinstance(module, nn.Embedding) or module is network.get_output_embeddings()
    ]
    supported_names = {*linear_layers, *full_modules, *(name.rpartition(".")[0] for name in expert_weights)}

    selected_names: set[str] = set()
    for target in targets or [ALL_LINEAR]:
        if target == ALL_LINEAR:
            selected_names.update(_select_default_layers(linear_layers))
            continue
        # Without a module's name, "down_proj" means only the linear layers.
        matches = [name for name in expert_weights if "." in target and _has_suffix(name, target)]
        for name in modules:
            if not _has_suffix(name, target):
                continue
            if name not in supported_names:
                raise InputError(
                    f"lora_targets matches {name}, which is not a linear layer of the model's backbone that supports "
                    "an adapter, nor its experts, embeddings or LM head."
                )
            matches.append(name)
        if not matches:
            hint = suggest_closest_name(target, {name.rpartition(".")[2] for name in supported_names})
            raise InputError(f"lora_targets has '{target}', which matches no layer of the language model.{hint}")
        selected_names.update(matches)

    selection = LoraTargets(
        linear_layers=[name for name in linear_layers if name in selected_names],
        expert_weights=[name for name in expert_weights if selected_names & {name, name.rpartition(".")[0]}],
        full_modules=[name for name in full_modules if name in selected_names],
    )
    if not selection.linear_layers and not selection.expert_weights:
        raise InputError(f"lora_targets {list(targets)} has no linear layer or experts. Add one, or {ALL_LINEAR}.")
    return selection


def shorten_layer_names(network: nn.Module, layer_names: Sequence[str]) -> list[str]:
    """Return the last components of `layer_names` if they match nothing else in `network`, or else the full names."""
    leaf_names = {name.rpartition(".")[2] for name in layer_names}
    match_count = sum(name.rpartition(".")[2] in leaf_names for name, _ in network.named_modules())
    # peft reads "gate_proj" and "down_proj" as the weights of the routed experts too.
    has_experts = any(type(module).__name__.endswith("Experts") for module in network.modules())
    is_ambiguous = match_count != len(layer_names) or (
        has_experts and bool(leaf_names & {"gate_proj", "up_proj", "down_proj"})
    )
    return list(layer_names) if is_ambiguous else sorted(leaf_names)


def find_fused_layers(layer_names: Collection[str], model_type: str) -> list[str]:
    """Return those of `layer_names` whose weight Mamba's kernels read directly, and which cannot be replaced."""
    if model_type in _FUSED_MAMBA_MODEL_TYPES or any(name.endswith(".dt_proj") for name in layer_names):
        return [name for name in layer_names if name.endswith((".out_proj", ".dt_proj"))]
    return []


def _select_default_layers(linear_layers: dict[str, nn.Module]) -> list[str]:
    """Return the names of `linear_layers`, except MoE routers."""
    return [
        name
        for name, layer in linear_layers.items()
        if type(layer).__name__ in _DEFAULT_LAYER_CLASSES and ROUTER_NAMES.isdisjoint(name.split("."))
    ]


def _has_suffix(name: str, suffix: str) -> bool:
    return f".{name}".endswith(f".{suffix}")
