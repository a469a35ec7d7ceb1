"""Reads and writes LoRA adapters in peft's format."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from rollforge.errors import InputError
from rollforge.models.embeddings import grow_embeddings
from rollforge.models.expert_lora import flatten_factors, get_peft_prefix, unflatten_factors
from rollforge.models.lora import ADAPTER_NAME, LoraAdapter, get_lora_factors
from rollforge.models.lora_targets import shorten_layer_names
from rollforge.models.multimodal import get_text_backbone, get_vision_modules
from rollforge.models.quantization import import_bitsandbytes, round_linear_layers
from rollforge.runs.adapter_paths import (
    ADAPTER_WEIGHTS_FILE,
    NEW_ADAPTER_ADVICE,
    build_adapter_metadata,
    count_adapter_tokens,
    get_base_model_name,
    is_adapter_directory,
    read_adapter_config,
    read_adapter_metadata,
    read_adapter_shapes,
)
from rollforge.runs.model_paths import resolve_model_source, split_revision
from rollforge.utils.tensor_files import sort_metadata, translate_safetensors_errors

INITIAL_ADAPTER_FILE = "initial_adapter.safetensors"  # beside the base weights of a saved peft model object
PEFT_PREFIX = "base_model.model."

type _MergeContext = Callable[[nn.Module], AbstractContextManager[object]]


def save_adapter(adapter: LoraAdapter, tensors: dict[str, Tensor], model: str, directory: Path) -> None:
    """Save the trained entries of the state dict `tensors`, for `peft.PeftModel.from_pretrained` over `model`."""
    from peft import LoraConfig

    network = adapter.network
    saved_tensors = {
        f"{name}.lora_{letter}.weight": tensors[f"{name}.lora_{letter}.{ADAPTER_NAME}.weight"]
        for name in adapter.layers.values()
        for letter in "AB"
    }
    expert_weights = []
    for module_name, experts in adapter.experts.items():
        for name in experts.weight_names:
            prefix = get_peft_prefix(module_name, experts.weight_names, name)
            factors = flatten_factors(tensors[f"{module_name}.lora_A.{name}"], tensors[f"{module_name}.lora_B.{name}"])
            saved_tensors[f"{prefix}.lora_A.weight"], saved_tensors[f"{prefix}.lora_B.weight"] = factors
            expert_weights.append(f"{module_name}.{name}")
    full_modules = adapter.find_trained_modules()
    prefixes = tuple(f"{name}." for name in full_modules)
    # Cloned, since safetensors rejects the shared storage of tied weights.
    saved_tensors |= {name: tensor.cpu().clone() for name, tensor in tensors.items() if name.startswith(prefixes)}

    source = resolve_model_source(model)
    base_model = get_base_model_name(source) if is_adapter_directory(source) else model
    base_model, revision = split_revision(base_model)
    if revision is None and Path(base_model).is_dir():
        base_model = str(Path(resolve_model_source(base_model)).resolve())
    LoraConfig(
        r=adapter.rank,
        lora_alpha=adapter.alpha,
        target_modules=shorten_layer_names(network, list(adapter.layers.values())),
        target_parameters=expert_weights or None,
        modules_to_save=[name for name in full_modules if name != "score"] or None,  # peft adds a classifier's head
        task_type="SEQ_CLS" if hasattr(network, "score") else "CAUSAL_LM",
        fan_in_fan_out=any(layer.fan_in_fan_out for layer in adapter.layers),
        base_model_name_or_path=base_model,
        revision=revision,
    ).save_pretrained(str(directory))
    saved_tensors = {PEFT_PREFIX + name: tensor.detach().contiguous() for name, tensor in saved_tensors.items()}
    metadata = build_adapter_metadata(base_model, "nf4" if adapter.quantized_layers else None)
    with translate_safetensors_errors():
        save_file(saved_tensors, directory / ADAPTER_WEIGHTS_FILE, {"format": "pt"} | metadata)
    sort_metadata(directory / ADAPTER_WEIGHTS_FILE)


def load_factors(adapter: LoraAdapter, path: Path) -> None:
    """Replace A and B with those in `path`, a file in peft's format. Raise InputError if their shapes differ."""
    tensors = {
        name: tensor for name, tensor in _read_effective_tensors(path, adapter.network).items() if ".lora_" in name
    }
    pairs: list[tuple[Tensor, Tensor]] = []  # (a factor, its stored value)
    mismatch_message = f"lora_rank and lora_targets do not match the model's adapter, which is in {path}."
    try:
        for layer, name in adapter.layers.items():
            pairs += zip(get_lora_factors(layer)[:2], _pop_factors(tensors, name), strict=True)
        for module_name, experts in adapter.experts.items():
            for name in experts.weight_names:
                factors = experts.module.lora_A[name], experts.module.lora_B[name]
                stored_factors = _pop_factors(tensors, get_peft_prefix(module_name, experts.weight_names, name))
                pairs += zip(factors, unflatten_factors(*stored_factors, len(factors[0])), strict=True)
    except (KeyError, RuntimeError) as error:
        raise InputError(mismatch_message) from error
    if tensors or any(factor.shape != stored.shape for factor, stored in pairs):
        raise InputError(mismatch_message)
    for factor, stored in pairs:
        factor.data = stored.float().contiguous()


def prepare_continuation(network: Any, source: str) -> list[str]:
    """Copy the full weights of the adapter in `source` into `network`, and return the adapter's `lora_targets`."""
    tensors = _read_effective_tensors(Path(source, ADAPTER_WEIGHTS_FILE), network)
    targets = _load_full_weights(network, tensors, source)
    modules = dict(network.named_modules())
    layer_names = [name.partition(".lora_")[0] for name in tensors if ".lora_" in name]
    embeddings = {module for module in get_text_backbone(network).modules() if isinstance(module, nn.Embedding)}
    embeddings |= {network.get_output_embeddings()} - {None}
    unadaptable_modules = embeddings | set(nn.ModuleList(get_vision_modules(network)).modules())
    untrainable_parts = [f"factors on {name}" for name in layer_names if modules.get(name) in unadaptable_modules]
    untrainable_parts += [f"the full weights of {name}" for name in targets if modules[name] not in embeddings]
    if untrainable_parts:
        raise InputError(
            f"The adapter '{source}' has {untrainable_parts[0]}, so it cannot be trained further. {NEW_ADAPTER_ADVICE}"
        )
    parameter_targets = read_adapter_config(source).get("target_parameters") or ()
    for layer_name in dict.fromkeys(name.replace(".base_layer", "") for name in layer_names):
        parameters = modules[layer_name].named_parameters(recurse=False) if layer_name in modules else ()
        names = [f"{layer_name}.{name}" for name, parameter in parameters if parameter.dim() == 3]
        targets += [name for name in names if name.endswith(tuple(parameter_targets))] or [layer_name]
    return targets


def merge_adapter_directory(network: Any, source: str, merge_context: _MergeContext = nullcontext) -> None:
    """Merge the adapter in `source` into `network`. Raise InputError unless each of its tensors is used.

    Each adapted module in turn is converted to float32 and merged, within `merge_context(module)`.
    """
    import_bitsandbytes()
    from peft import LoraConfig, LoraModel, set_peft_model_state_dict
    from peft.tuners.lora import LoraLayer

    tensors = _read_tensors(Path(source, ADAPTER_WEIGHTS_FILE), network)
    if read_adapter_metadata(source).get("quantization"):
        round_linear_layers(network)
    _load_full_weights(network, tensors, source)
    trainable_parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
    factors = {PEFT_PREFIX + name: tensor for name, tensor in tensors.items() if ".lora_" in name}
    try:
        config = LoraConfig.from_pretrained(source)
        config.modules_to_save = None  # they are loaded already
        config.task_type = None
        config.ensure_weight_tying = config.ensure_weight_tying and not count_adapter_tokens(source)
        with torch.random.fork_rng(devices=[]):
            lora_model = LoraModel(network, config, ADAPTER_NAME)
        for name, parameter in network.named_parameters():
            if ".lora_" in name:  # peft gave it the dtype of its base layer
                parameter.data = parameter.float()
        load_result: Any = set_peft_model_state_dict(network, factors)
    except (ValueError, TypeError, KeyError, RuntimeError) as error:
        raise InputError(f"The adapter '{source}' does not fit its base model: {str(error)[:500]}") from error
    # Without the vision modules' factors, which a text-only class lacks, they keep B = 0.
    text_prefix = _get_text_prefix(network)
    missing_names = [name for name in load_result.missing_keys if ".lora_" in name and name.startswith(text_prefix)]
    if mismatched_names := [*load_result.unexpected_keys, *missing_names]:
        raise InputError(f"The adapter '{source}' does not fit its base model, at {mismatched_names[0]}.")
    head = network.get_output_embeddings()
    if hasattr(head, "base_layer") or hasattr(network.get_input_embeddings(), "base_layer"):
        _untie_head(network, getattr(head, "base_layer", head))
    for layer in network.modules():
        if isinstance(layer, LoraLayer):
            vars(layer)["merge"] = partial(_merge_in_float32, layer.merge, layer.get_base_layer(), merge_context)
    lora_model.merge_and_unload()
    vars(network).pop("peft_config", None)
    for parameter in trainable_parameters:
        parameter.requires_grad_()


def _merge_in_float32(
    merge: Callable[..., None], module: nn.Module, merge_context: _MergeContext, /, **options: Any
) -> None:
    with merge_context(module):
        for parameter in module.parameters(recurse=False):  # a memory-mapped file would retain each modified page
            parameter.data = parameter.to(torch.float32, copy=True)
        merge(**options)


def _read_tensors(path: Path, network: Any) -> dict[str, Tensor]:
    """Return the tensors in the adapter file `path`, by their names within `network`."""
    if path.name == ADAPTER_WEIGHTS_FILE:
        read_adapter_shapes(path.parent)  # raises InputError for a missing or damaged file
    tensors = {name.removeprefix(PEFT_PREFIX): tensor for name, tensor in load_file(path).items()}
    text_prefix = _get_text_prefix(network)
    if any(name.startswith("model.layers.") for name in tensors):  # it may be from a multimodal model's text-only class
        tensors = {re.sub(r"^model\.", text_prefix, name): tensor for name, tensor in tensors.items()}
    return tensors


def _read_effective_tensors(path: Path, network: Any) -> dict[str, Tensor]:
    """Return `_read_tensors` without the vision layers' factors whose B is zero, as after training on text alone."""
    tensors = _read_tensors(path, network)
    vision_modules = set(nn.ModuleList(get_vision_modules(network)).modules())
    for name, module in network.named_modules():
        lora_b = tensors.get(f"{name}.lora_B.weight")
        if module in vision_modules and lora_b is not None and not lora_b.any():
            _pop_factors(tensors, name)
    return tensors


def _get_text_prefix(network: Any) -> str:
    """Return the prefix of the names of the text decoder's parameters, such as "model.language_model."."""
    text_backbone = get_text_backbone(network)
    name = next(name for name, module in network.named_modules() if module is text_backbone)
    return f"{name}." if name else "model."


def _pop_factors(tensors: dict[str, Tensor], layer_name: str) -> tuple[Tensor, Tensor]:
    return tensors.pop(f"{layer_name}.lora_A.weight"), tensors.pop(f"{layer_name}.lora_B.weight")


@torch.no_grad()
def _load_full_weights(network: Any, tensors: dict[str, Tensor], source: str) -> list[str]:
    """Copy the `tensors` that are not LoRA factors into `network`. Return their modules' names, except `score`."""
    weights = {name.replace(".base_layer.", "."): tensor for name, tensor in tensors.items() if ".lora_" not in name}
    if hasattr(network, "score"):
        weights = {name: tensor for name, tensor in weights.items() if not name.startswith("lm_head.")}
    elif "score.weight" in weights:
        raise InputError(f"model '{source}' is a reward model, which has a scalar head and cannot generate text.")
    grow_embeddings(network, count_adapter_tokens(source))
    for head_name, embedding_name in dict(network.all_tied_weights_keys).items():
        if head_name in weights or embedding_name in weights:
            base_weight = network.get_parameter(embedding_name)
            head_weight, embedding_weight = (weights.get(name, base_weight) for name in (head_name, embedding_name))
            if not torch.equal(head_weight.float(), embedding_weight.float()):
                _untie_head(network, network.get_output_embeddings())
    state_dict = network.state_dict(keep_vars=True)
    for name, weight in weights.items():
        if name not in state_dict or state_dict[name].shape != weight.shape:
            raise InputError(
                f"The adapter '{source}' has {name} of shape {[*weight.shape]}, and its base model does not."
            )
        state_dict[name].data = weight.float() if weight.is_floating_point() else weight
    return [name.rpartition(".")[0] for name in weights if not name.startswith("score.")]


def _untie_head(network: Any, head: Any) -> None:
    """Give the LM `head` of `network` its own copy of the weight, if it shares that of the embeddings."""
    if head is None or not network.all_tied_weights_keys:
        return
    head.weight = nn.Parameter(head.weight.detach().clone())
    network.config.tie_word_embeddings = False
    network.config.get_text_config().tie_word_embeddings = False
    network.all_tied_weights_keys = {}
