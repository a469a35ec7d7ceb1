"""Saves a model as a Hugging Face model directory, which the source's own class loads."""

import copy
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import safe_open
from torch import Tensor
from transformers import AutoConfig, GenerationConfig
from transformers.utils.hub import cached_file

from rollforge.models.multimodal import is_multimodal_config
from rollforge.models.network_reader import suppress_transformers_output
from rollforge.runs.adapter_paths import resolve_base_source
from rollforge.utils.tensor_files import translate_safetensors_errors

_WEIGHTS_FILE = "model.safetensors"
_PROCESSOR_FILES = ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json")


def save_model(
    network: Any,
    tensors: dict[str, Tensor],
    source: str,
    directory: Path,
    stop_ids: Iterable[int],
    dtype: torch.dtype = torch.float32,
) -> None:
    """Save `tensors` in `dtype` as a transformers model in `directory`, with the tensor names of `source`.

    The generation config holds only `stop_ids`, because the policy was trained without other generation settings.
    """
    tensors = _convert_tensors(network, tensors, dtype)
    with suppress_transformers_output(), translate_safetensors_errors():
        network.save_pretrained(directory, state_dict=_strip_base_model_prefix(network, tensors, source) or tensors)
    config = copy.deepcopy(network.config)  # transformers declared the dtype of `network`, not that of `tensors`
    for section in filter(None, [config, *(getattr(config, name) for name in config.sub_configs)]):
        section.dtype = dtype
    config.save_pretrained(directory)
    if hasattr(network, "score"):
        return
    eos_token_ids = sorted(stop_ids)
    GenerationConfig(
        eos_token_id=eos_token_ids or None, pad_token_id=eos_token_ids[0] if eos_token_ids else None
    ).save_pretrained(directory)


def copy_processor_files(source: str, directory: Path) -> None:
    """Copy the processor settings of a multimodal `source` to `directory`, which already has the tokenizer."""
    source = resolve_base_source(source)
    if not is_multimodal_config(AutoConfig.from_pretrained(source, trust_remote_code=False)):
        return
    # A processor prefers chat_template.json to the template that the model was trained with.
    template_files = [] if (directory / "chat_template.jinja").exists() else ["chat_template.json"]
    for name in (*_PROCESSOR_FILES, *template_files):
        path = cached_file(
            source, name, _raise_exceptions_for_missing_entries=False, _raise_exceptions_for_connection_errors=False
        )
        if path:
            shutil.copyfile(path, directory / name)


def _convert_tensors(network: Any, tensors: dict[str, Tensor], dtype: torch.dtype) -> dict[str, Tensor]:
    """Return the floating-point `tensors` in `dtype`, except those that the architecture keeps in float32."""
    float32_names = tuple(network._keep_in_fp32_modules_strict or ())
    converted: dict[tuple[int, torch.Size], Tensor] = {}  # tied weights must remain one tensor
    results = {}
    for name, tensor in tensors.items():
        key = (tensor.data_ptr(), tensor.shape)
        target_dtype = torch.float32 if any(pattern in name for pattern in float32_names) else dtype
        if key not in converted:
            needs_conversion = tensor.is_floating_point() and tensor.dtype != target_dtype
            converted[key] = tensor.detach().to("cpu", target_dtype) if needs_conversion else tensor.detach()
        results[name] = converted[key]
    return results


def _strip_base_model_prefix(network: Any, tensors: dict[str, Tensor], source: str) -> dict[str, Tensor] | None:
    """Return `tensors` without the base model prefix if `source` was saved without it, as GPT-2 was, or else None.

    In every other case, transformers restores the source's tensor names itself.
    """
    source = resolve_base_source(source)
    path = (
        try_to_load_from_cache(source, _WEIGHTS_FILE) if not Path(source).is_dir() else str(Path(source, _WEIGHTS_FILE))
    )
    if not isinstance(path, str) or not Path(path).exists():
        return None
    prefix = f"{network.base_model_prefix}."
    backbone_tensors = {
        name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)
    }
    has_tied_head = len(list(network.base_model.parameters())) == len(list(network.parameters()))
    with safe_open(path, framework="pt") as file:
        return backbone_tensors if has_tied_head and backbone_tensors.keys() <= set(file.keys()) else None
