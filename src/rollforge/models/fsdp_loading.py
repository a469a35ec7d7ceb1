"""Loads a language model on several ranks. The weights file is memory-mapped, and each rank keeps only its shard."""

from dataclasses import replace
from typing import Any

from rollforge.config.mesh import MeshShape
from rollforge.config.train import TrainSettings
from rollforge.distributed.device import map_large_allocations
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import InputError
from rollforge.models.fsdp import FsdpState
from rollforge.models.memory_estimate import (
    MAX_GATHERED_MEMORY_FRACTION,
    RankSizes,
    estimate_learner_memory,
    list_run_models,
)
from rollforge.models.network_reader import load_memory_mapped_network
from rollforge.models.parallel.local_loading import keep_local_experts, merge_adapter_into_shards
from rollforge.runs.adapter_paths import is_adapter_directory, resolve_base_source

_MAX_FRAGMENTED_MEMORY_FRACTION = 0.25  # above this, a CPU learner returns freed memory to the OS


def read_network_for_rank(
    source: str, head_seed: int | None, process_group: ProcessGroupContext, settings: TrainSettings
) -> Any:
    """Map `source` into memory, for `shard_network`. Of stacked or merged weights, only this rank's shard is kept."""
    if process_group.device.is_cpu:
        map_large_allocations()
    mesh_shape = get_mesh_shape(settings, process_group)
    with keep_local_experts(process_group, mesh_shape):
        network = load_memory_mapped_network(resolve_base_source(source), head_seed)
    if is_adapter_directory(source):
        merge_adapter_into_shards(network, source, process_group, mesh_shape)
    return network


def require_identical_weights(fingerprint: str, source: str, process_group: ProcessGroupContext) -> None:
    """Raise InputError unless every rank computed the same weights `fingerprint`."""
    if len(process_group.all_gather([int(fingerprint[:12], 16)]).unique()) > 1:
        raise InputError(f"model '{source}' has different weights on different nodes. Put it in a shared directory.")


def get_mesh_shape(settings: TrainSettings, process_group: ProcessGroupContext) -> MeshShape:
    """Return the mesh of `settings` over the ranks of `process_group`."""
    return replace(settings.mesh_shape, world_size=process_group.world_size)


def shard_network(
    network: Any, process_group: ProcessGroupContext, settings: TrainSettings, shard_like: FsdpState | None
) -> FsdpState:
    """Shard `network` with FSDP2, in the gather mode of `shard_like` if it is given."""
    for name, parameter in network.named_parameters():
        if not parameter.dim():
            raise InputError(f"model has the scalar weight {name}, which FSDP2 cannot shard. Use one learner.")
    if shard_like:
        by_layer = shard_like.trains_by_layer
        has_spare_memory = shard_like.has_spare_memory
    else:
        memory_fraction = _estimate_gathered_memory_fraction(network, process_group, settings)
        is_too_large = bool(process_group.all_reduce_max(memory_fraction > MAX_GATHERED_MEMORY_FRACTION))
        by_layer = is_too_large if settings.gather == "auto" else settings.gather == "layer"
        has_spare_memory = memory_fraction < _MAX_FRAGMENTED_MEMORY_FRACTION
    sharding = FsdpState(network, process_group, by_layer, get_mesh_shape(settings, process_group), has_spare_memory)
    sharding.prepare_for_training()
    return sharding


def _estimate_gathered_memory_fraction(
    network: Any, process_group: ProcessGroupContext, settings: TrainSettings
) -> float:
    """Return the fraction of the device that `gather="step"` needs. Raise InputError if the sampler cannot fit."""
    device = process_group.device
    capacity = settings.device_memory_bytes or device.get_total_bytes() // (
        process_group.world_size if device.is_cpu else 1
    )
    settings = settings.model_copy(update={"learners": process_group.world_size})
    models = list_run_models(settings, RankSizes.from_network(network, settings.mesh_shape))
    if settings.samples_on_learners and settings.sampler == "builtin" and not device.is_cpu:
        sampling_bytes = estimate_learner_memory(models, settings, device, by_layer=True, capacity=capacity).sampling
        if sampling_bytes > capacity:
            raise InputError(
                "model is too large for the built-in sampler, since each learner's GPU would need "
                f"{sampling_bytes / 2**30:.0f} GiB while it samples. Add --dry-run for a mesh that fits, or give "
                "--sampler vllm with --samplers."
            )
    return estimate_learner_memory(models, settings, device, by_layer=False, capacity=capacity).state / capacity
