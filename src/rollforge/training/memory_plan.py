"""Estimates a learner's peak memory under a run's settings, and searches for a mesh under which it fits."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import product
from typing import Any

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.errors import InputError, format_flag
from rollforge.models.memory_estimate import (
    MAX_GATHERED_MEMORY_FRACTION,
    LearnerMemory,
    RankSizes,
    estimate_activation_bytes,
    estimate_learner_memory,
    list_run_models,
)

USABLE_MEMORY_FRACTION = 0.9  # the rest is for the process, communication buffers and fragmentation
_MAX_PROPOSED_LEARNERS = 1024
_DEGREES = (1, 2, 4, 8)  # at most a node's GPUs


@dataclass(frozen=True)
class MemoryPlan:
    """The estimate for one learner, with the choices that the run would make automatically."""

    memory: LearnerMemory
    activations: int
    by_layer: bool
    recomputes: bool
    capacity: int

    @property
    def peak(self) -> int:
        """The bytes in use during an update or while sampling, whichever are more."""
        return max(self.memory.state + self.activations, self.memory.sampling)

    @property
    def is_within_capacity(self) -> bool:
        """Whether the peak leaves a margin of the device's memory."""
        return self.peak <= USABLE_MEMORY_FRACTION * self.capacity


def plan_memory(networks: Mapping[str, Any], settings: TrainSettings, device: Device, capacity: int) -> MemoryPlan:
    """Return the estimate for devices of `capacity` bytes. Raise InputError if a model cannot take the mesh.

    `networks` has the unsharded "policy", and may have a "critic" and a "teacher".
    """
    sizes = {role: RankSizes.from_network(network, settings.mesh_shape) for role, network in networks.items()}
    models = list_run_models(settings, **sizes)
    memory = estimate_learner_memory(models, settings, device, by_layer=False, capacity=capacity)
    is_too_large = settings.gather == "auto" and memory.state > MAX_GATHERED_MEMORY_FRACTION * capacity
    by_layer = settings.learners > 1 and (settings.gather == "layer" or is_too_large)
    if by_layer:
        memory = estimate_learner_memory(models, settings, device, by_layer=True, capacity=capacity)
    activations = estimate_activation_bytes(networks["policy"], settings, device, recompute=False)
    recomputes = settings.activation_checkpointing
    if recomputes is None:
        recomputes = memory.state + activations > USABLE_MEMORY_FRACTION * capacity
    if recomputes:
        activations = estimate_activation_bytes(networks["policy"], settings, device, recompute=True)
    return MemoryPlan(memory, activations, by_layer, recomputes, capacity)


def propose_mesh(
    networks: Mapping[str, Any], settings: TrainSettings, device: Device, capacity: int
) -> tuple[dict[str, Any], MemoryPlan] | None:
    """Return the settings of the first mesh that fits, and its estimate, or None if there is none."""
    offload_choices = (settings.offload,) if device.is_cpu else (False, True)
    for overrides in _iter_meshes(settings.learners, offload_choices):
        candidate = settings.model_copy(update=overrides)
        if candidate.mesh_shape.find_error():
            continue
        try:
            plan = plan_memory(networks, candidate, device, capacity)
        except InputError:
            continue
        if plan.is_within_capacity:
            return overrides, plan
    return None


def format_changed_flags(settings: TrainSettings, overrides: Mapping[str, Any]) -> str:
    """Return the flags that turn `settings` into a copy with `overrides`."""
    flags = []
    for name, value in overrides.items():
        if value == getattr(settings, name):
            continue
        if isinstance(value, bool):
            flags.append(format_flag(name if value else f"no_{name}"))
        else:
            flags.append(f"{format_flag(name)} {value}")
    return " ".join(flags)


def _iter_meshes(learner_count: int, offload_choices: tuple[bool, ...]) -> Iterator[dict[str, Any]]:
    """Yield candidate settings: fewer learners first, then without offloading, then with fewer ranks per model."""
    degrees = sorted(product(_DEGREES, repeat=3), key=lambda sizes: (sizes[0] * sizes[1] * sizes[2], sizes))
    while learner_count <= _MAX_PROPOSED_LEARNERS:
        for offload, (context, tensor, expert), gather in product(offload_choices, degrees, ("auto", "layer")):
            yield {
                "learners": learner_count,
                "tensor_parallel": tensor,
                "context_parallel": context,
                "expert_parallel": expert,
                "model_replicas": 1,
                "gather": gather,
                "offload": offload,
            }
        learner_count *= 2
