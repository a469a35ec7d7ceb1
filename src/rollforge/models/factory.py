"""Loads the models of a training run on each rank: the policy, and a reference model, critic or teacher."""

import copy
import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import InputError
from rollforge.models.adapter_files import INITIAL_ADAPTER_FILE, load_factors, prepare_continuation
from rollforge.models.embeddings import grow_embeddings_for_tokenizer
from rollforge.models.language_model import LanguageModel
from rollforge.models.loading import compute_weights_fingerprint, prepare_model, read_source_network
from rollforge.models.lora import LoraAdapter
from rollforge.models.lora_targets import ALL_LINEAR
from rollforge.models.vision.loading import enable_images, unfreeze_vision_encoder
from rollforge.runs.adapter_paths import ADAPTER_WEIGHTS_FILE, is_adapter_directory, resolve_base_source
from rollforge.runs.model_paths import resolve_model_source
from rollforge.utils.checksums import compute_checksum
from rollforge.utils.seeds import derive_seed


def load_trainable_model(
    name: str, process_group: ProcessGroupContext, settings: TrainSettings, has_scalar_head: bool = False
) -> LanguageModel:
    """Load the model to train, with a LoRA adapter if `settings.lora_rank` is set. All ranks must call this."""
    return _load_on_rank(name, process_group, settings, has_scalar_head=has_scalar_head, frozen=False, shard_like=None)


def load_sampler_model(device: Device, settings: TrainSettings) -> LanguageModel:
    """Load the policy for a dedicated sampler, with the same parameter names and shapes as on the learners."""
    # A GPU stores frozen matrices in its precision. A frozen model would also get no adapter, and cache image features.
    frozen = device.uses_gpu_kernels and not (settings.lora_rank or settings.train_vision)
    return _load_on_rank(
        settings.model, ProcessGroupContext(device), settings, has_scalar_head=False, frozen=frozen, shard_like=None
    )


def load_reference(policy: LanguageModel, settings: TrainSettings) -> LanguageModel:
    """Return a frozen copy of the initial policy. If disabling the adapter gives that, it shares the weights."""
    if policy.adapter and not policy.adapter.find_trained_modules() and not _continues_adapter(settings):
        return replace(policy, backend=policy.backend.make_view(), is_adapter_disabled=True)
    if policy.adapter or policy.sharding or policy.device.uses_gpu_kernels:
        return _load_on_rank(
            settings.model,
            _get_process_group(policy),
            settings,
            has_scalar_head=False,
            frozen=True,
            shard_like=policy,
            is_quantized_reference=bool(settings.quantization),
        )
    frozen = copy.deepcopy(policy)
    frozen.network.requires_grad_(False)
    if not settings.train_vision:
        frozen.vision = policy.vision
    return frozen


def load_critic(policy: LanguageModel, settings: TrainSettings) -> LanguageModel:
    """Load `settings.critic`, or else `settings.model`, with a scalar head, sharded in the same mode as `policy`."""
    name = settings.critic or settings.model
    return _load_on_rank(
        name, _get_process_group(policy), settings, has_scalar_head=True, frozen=False, shard_like=policy
    )


def load_teacher(policy: LanguageModel, settings: TrainSettings) -> LanguageModel:
    """Load the frozen `settings.teacher`. Raise InputError if its LM head cannot run separately from its backbone."""
    name = str(settings.teacher)
    teacher = _load_on_rank(
        name, _get_process_group(policy), settings, has_scalar_head=False, frozen=True, shard_like=policy
    )
    if teacher.fallback_reason:  # for any other model, the packing probe has already verified this
        with torch.no_grad():
            token_ids = teacher.to_tensor([3, 4, 5])
            expected_logits = teacher.compute_unpacked_logits(token_ids)
            logits = teacher.compute_logits(teacher.get_backbone().compute_unpacked_logits(token_ids))
        if not torch.allclose(expected_logits, logits, rtol=0.02, atol=0.02):
            raise InputError(f"teacher '{name}' has an LM head that cannot be run separately from its backbone.")
    return teacher


def _load_on_rank(
    name: str,
    process_group: ProcessGroupContext,
    settings: TrainSettings,
    *,
    has_scalar_head: bool,
    frozen: bool,
    shard_like: LanguageModel | None,
    is_quantized_reference: bool = False,
) -> LanguageModel:
    """Load the model `name`, and shard it if there are several ranks. `shard_like` fixes the FSDP gather mode."""
    source = resolve_model_source(name)
    head_seed = derive_seed(settings.seed, "head") if has_scalar_head else None
    has_adapter = bool(settings.lora_rank) and (not frozen or is_quantized_reference)
    continues_adapter = has_adapter and is_adapter_directory(source)
    weights_source = resolve_base_source(source) if continues_adapter else source
    network = _read_network(weights_source, head_seed, process_group, settings)
    fingerprint = compute_weights_fingerprint(network)
    if continues_adapter:
        adapter_checksum = compute_checksum(Path(source, ADAPTER_WEIGHTS_FILE))
        fingerprint = hashlib.sha256(f"{fingerprint}{adapter_checksum}".encode()).hexdigest()
    adapter = None
    sharding = None
    if has_adapter:
        adapter = _add_adapter(network, source, process_group.device, settings)
    elif settings.resize_embeddings:
        grow_embeddings_for_tokenizer(network, source)
    if frozen:
        network.requires_grad_(False)
    elif settings.train_vision:
        unfreeze_vision_encoder(network)
    if process_group.world_size > 1:
        from rollforge.models import fsdp_loading

        fsdp_loading.require_identical_weights(fingerprint, source, process_group)
        sharding = fsdp_loading.shard_network(
            network, process_group, settings, shard_like.sharding if shard_like else None
        )
    model = prepare_model(network, process_group.device, sharding, adapter)
    model.fingerprint = fingerprint
    enable_images(model, source, settings.processor_kwargs, is_trained=settings.train_vision and not frozen)
    if shard_like and model.vision and name == settings.model and not settings.train_vision:
        model.vision = shard_like.vision  # the weights are equal, so each image is encoded once for both
    return model


def _read_network(
    source: str, head_seed: int | None, process_group: ProcessGroupContext, settings: TrainSettings
) -> Any:
    """Read `source` on the CPU. It is memory-mapped if its weights will be sharded, converted or quantized."""
    if process_group.world_size > 1:
        from rollforge.models import fsdp_loading

        return fsdp_loading.read_network_for_rank(source, head_seed, process_group, settings)
    is_memory_mapped = process_group.device.uses_gpu_kernels or bool(settings.quantization)
    return read_source_network(source, head_seed, is_memory_mapped=is_memory_mapped)


def _add_adapter(network: Any, source: str, device: Device, settings: TrainSettings) -> LoraAdapter:
    """Add a LoRA adapter to `network`, which continues any adapter in `source`, and quantize the base weights."""
    if is_adapter_directory(source):
        targets = prepare_continuation(network, source)
        factors_path = Path(source, ADAPTER_WEIGHTS_FILE)
    else:
        targets = [*settings.lora_targets] or [ALL_LINEAR]
        factors_path = Path(source, INITIAL_ADAPTER_FILE)
    if settings.resize_embeddings:  # the new rows are useless unless they are trained
        targets += grow_embeddings_for_tokenizer(network, source)
    seed = derive_seed(settings.seed, "adapter")
    adapter = LoraAdapter(network, settings.lora_rank, settings.lora_alpha, targets, seed)
    if factors_path.exists():
        load_factors(adapter, factors_path)
    if settings.quantization:
        adapter.quantize_base_layers(device)
    adapter.retain_source_weights(network, device)
    return adapter


def _continues_adapter(settings: TrainSettings) -> bool:
    return is_adapter_directory(resolve_model_source(settings.model))


def _get_process_group(model: LanguageModel) -> ProcessGroupContext:
    return model.sharding.process_group if model.sharding else ProcessGroupContext(model.device)
