"""Prepares a transformers model for its device."""

import hashlib
from collections.abc import Iterable
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from rollforge.distributed.device import Device, disable_malloc_trim, release_freed_memory
from rollforge.distributed.openmp import start_contention_monitor
from rollforge.errors import InputError
from rollforge.models.adapter_files import merge_adapter_directory
from rollforge.models.backends.cpu.backend import CpuBackend
from rollforge.models.backends.cpu.modules import CpuKernels
from rollforge.models.language_model import LanguageModel, ValueModel
from rollforge.models.lora import LoraAdapter
from rollforge.models.multimodal import get_vision_modules
from rollforge.models.network_reader import load_memory_mapped_network, read_network
from rollforge.models.packing_check import enable_fast_path
from rollforge.models.placeholders import sample_parameter
from rollforge.runs.adapter_paths import is_adapter_directory, resolve_base_source

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState


def load_model(source: str, device: Device) -> LanguageModel:
    """Load the model directory or hub name `source` on `device`, for inference."""
    model = load_frozen_model(source, device)
    model.prepare_decoding()
    return model


def load_frozen_model(source: str, device: Device, head_seed: int | None = None) -> LanguageModel:
    """Load `source` on `device` without preparing it for decoding. `head_seed` is as in `read_network`."""
    network = read_source_network(source, head_seed, is_memory_mapped=device.uses_gpu_kernels)
    fingerprint = compute_weights_fingerprint(network)
    if device.uses_gpu_kernels:  # on a CPU, autocast caches only the casts of weights that require gradients
        network.requires_grad_(False)
    model = prepare_model(network, device)
    model.fingerprint = fingerprint
    return model


def read_source_network(source: str, head_seed: int | None = None, *, is_memory_mapped: bool) -> Any:
    """Read `source` in float32 or, for a device that converts it, map it into memory in its stored dtype.

    An adapter's directory gives its base model with the adapter merged, always in float32.
    """
    if is_adapter_directory(source):
        network = read_network(resolve_base_source(source), head_seed=head_seed)
        merge_adapter_directory(network, source)
        return network
    if is_memory_mapped:
        return load_memory_mapped_network(source, head_seed)
    return read_network(source, head_seed=head_seed)


def format_fallback_notice(reason: str | None) -> str:
    """Return a sentence, with a leading space, that explains a model's `fallback_reason`, or "" if it has none."""
    return f" This model uses the slower transformers fallback, because {reason}." if reason else ""


def prepare_model(
    network: Any, device: Device, sharding: "FsdpState | None" = None, adapter: LoraAdapter | None = None
) -> LanguageModel:
    """Move `network` to `device`, wrap it, enable sequence packing if it applies, and select the backend."""
    if device.is_cpu:
        start_contention_monitor()
        release_freed_memory()  # the loader threads' heaps hold a freed copy of every expert that was stacked
    if not sharding:
        for parameter in network.parameters():
            device.move_parameter(parameter)
        network.to(device.torch_device)  # the buffers
    for module in network.modules():
        if isinstance(module, nn.Embedding) and module.weight.dtype != torch.float32:
            # Activations then have the same dtypes as with float32 weights under autocast.
            module.register_forward_hook(_convert_output_to_float32)
    network.eval()  # permanently: with dropout, the learner would score a different policy than the sampled one
    model_class = ValueModel if hasattr(network, "score") else LanguageModel
    model = model_class(network, replace(device, precision="float32"), sharding=sharding, adapter=adapter)
    if model_class is LanguageModel:
        network.generation_config = GenerationConfig()
    probed_model = (
        model if model_class is LanguageModel else model.get_backbone()
    )  # one scalar per token is too weak a probe
    enable_fast_path(probed_model)
    model.fallback_reason = probed_model.fallback_reason
    model.cache_bytes_per_token = probed_model.cache_bytes_per_token * device.dtype.itemsize // torch.float32.itemsize
    model.device = device
    if model.fallback_reason:
        if model.parallel:
            raise InputError(
                "tensor_parallel, context_parallel and expert_parallel need sequence packing, which this model cannot "
                f"use, because {model.fallback_reason}."
            )
        return model
    if device.uses_gpu_kernels:
        from rollforge.models.backends.cuda.probe import enable_cuda_backend

        enable_cuda_backend(model)
    elif (
        device.is_cpu
        and device.precision == "float32"
        and not (sharding and (sharding.trains_by_layer or sharding.parallel))
    ):
        model.backend = CpuBackend(CpuKernels(network, model.head, adapter))
        if adapter:
            adapter.enable_expert_caches()
        if not sharding or sharding.has_spare_memory:
            disable_malloc_trim()
    return model


def _convert_output_to_float32(_module: nn.Module, _inputs: object, output: Tensor) -> Tensor:
    return output.float()


def compute_weights_fingerprint(network: Any) -> str:
    """Return a SHA-256 hash of a strided sample of every parameter of `network`.

    Sampling makes it fast, and any training changes the hash. If AutoModelForCausalLM drops the vision weights, their
    hash follows in brackets, so that a run that was started without them can be matched.
    """
    vision_parameters = list(nn.ModuleList(get_vision_modules(network)).parameters())
    causal_class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(network.config.model_type, "")
    if not vision_parameters or hasattr(network, "score") or not causal_class_name.endswith("ForCausalLM"):
        return _hash_parameters(network.parameters())
    excluded_parameters = set(vision_parameters)
    text_parameters = [parameter for parameter in network.parameters() if parameter not in excluded_parameters]
    return f"{_hash_parameters(text_parameters)}[{_hash_parameters(vision_parameters)}]"


def _hash_parameters(parameters: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for parameter in parameters:
        digest.update(sample_parameter(parameter).float().cpu().numpy().tobytes())
    return digest.hexdigest()
