"""`--dry-run` for language models: reports the placement of a run and estimates each worker's memory."""

import math
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from rollforge.cluster.dry_run import PROCESS_BYTES, report_plan
from rollforge.cluster.placement import Placement, get_local_node
from rollforge.cluster.runtime import plan_placement
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.utils.log import log_warning

if TYPE_CHECKING:
    from rollforge.distributed.device import Device
    from rollforge.training.memory_plan import MemoryPlan

_GIB = 2**30
_ASSUMED_GPU_BYTES = 80 * 10**9  # if the cluster has GPUs, but this node has none


def plan_language_run(settings: TrainSettings) -> dict[str, Any]:
    """Report and return the run's placement and memory estimates, without loading any weights.

    Raise InputError if a model cannot take the mesh. If the estimate exceeds the memory, propose another mesh.
    """
    import torch

    from rollforge.chat.loading import load_renderer
    from rollforge.distributed.device import Device
    from rollforge.models.memory_estimate import count_micro_batch_tokens
    from rollforge.models.parallel.mesh_check import read_meta_network, require_supported_mesh
    from rollforge.training.memory_plan import plan_memory, propose_mesh

    if not settings.plans_other_hardware:
        load_renderer(settings)  # raises InputError if the tokenizer is unusable
    require_supported_mesh(settings)
    placement = _plan_or_assume_placement(settings)
    sources = {"critic": settings.critic, "teacher": settings.teacher}
    networks = {"policy": read_meta_network(settings.model, "model")}
    networks |= {role: read_meta_network(source, role) for role, source in sources.items() if source}
    precision = "bfloat16" if placement.on_cuda and settings.precision != "float32" else "float32"
    device = Device(torch.device("cuda" if placement.on_cuda else "cpu"), precision)
    capacity = settings.device_memory_bytes or _get_device_bytes(device, placement)
    plan = plan_memory(networks, settings, device, capacity)
    parameter_count = networks["policy"].num_parameters()
    memory = {"learner": plan.peak}
    if settings.learners > 1 and settings.gather == "auto" and not plan.by_layer:
        by_layer_settings = settings.model_copy(update={"gather": "layer"})
        memory["learner, by layer"] = plan_memory(networks, by_layer_settings, device, capacity).peak
    if placement.samplers:
        weight_bytes = device.frozen_dtype.itemsize * parameter_count // settings.sampler_tensor_parallel
        memory["sampler"] = weight_bytes + (settings.cache_bytes or 0)

    lines = [f"Model: {parameter_count:,} parameters."]
    if settings.learners > 1:
        lines.append(_format_mesh(settings, plan))
    lines.append(_format_plan(plan, count_micro_batch_tokens(networks["policy"], settings, device)))
    if settings.device_memory_gib and settings.device == "auto" and device.is_cpu:
        lines.append("This estimate is for CPU learners. Add --device cuda to plan for GPUs.")
    proposal = None
    if not plan.is_within_capacity:
        proposal, proposed_plan = propose_mesh(networks, settings, device, capacity) or (None, plan)
        lines.append(_format_proposal(settings, proposal, proposed_plan))
    if settings.env:
        lines += _format_rollout_workers(settings)
    parts_gib = {name: round(size / _GIB, 2) for name, size in asdict(plan.memory).items()}
    return report_plan(settings, placement, memory, lines) | {
        "mesh": asdict(settings.mesh_shape) | {"gather": "layer" if plan.by_layer else "step"},
        "learner_parts_gib": parts_gib | {"activations": round(plan.activations / _GIB, 2)},
        "proposed_settings": proposal,
    }


def _plan_or_assume_placement(settings: TrainSettings) -> Placement:
    """Return the run's placement. In a plan for other hardware, a lack of devices is only a warning."""
    try:
        return plan_placement(settings)
    except InputError as error:
        if not settings.plans_other_hardware:
            raise
        log_warning(f"The run cannot start here. {error}")
    on_cuda = settings.device.startswith("cuda") or get_local_node(settings).gpus > 0
    return Placement(
        learners=settings.learners, samplers=settings.dedicated_samplers, on_cuda=on_cuda, threads=1, cores=0, nodes=()
    )


def _get_device_bytes(device: "Device", placement: Placement) -> int:
    """Return the memory of one learner, assuming that every node is like this one."""
    import torch

    if device.is_cpu:
        return device.get_total_bytes() // math.ceil(placement.learners / len(placement.nodes))
    return device.get_total_bytes() if torch.cuda.is_available() else _ASSUMED_GPU_BYTES


def _format_plan(plan: "MemoryPlan", token_count: int) -> str:
    memory = plan.memory
    sizes = {
        "weights": memory.weights,
        "gradients": memory.gradients,
        "optimizer state": memory.optimizer,
        "gathered copies": memory.gathered,
        "activations, with checkpointing" if plan.recomputes else "activations": plan.activations,
    }
    parts = "; ".join(f"{name} {size / _GIB:.1f}" for name, size in sizes.items())
    text = f"A learner's update with micro-batches of {token_count:,} tokens, in GiB: {parts}."
    if memory.sampling:
        text += f" While it samples: {memory.sampling / _GIB:.1f}."
    if memory.host:
        text += f" In host memory: {memory.host / _GIB:.1f}."
    return text


def _format_mesh(settings: TrainSettings, plan: "MemoryPlan") -> str:
    return f"Mesh: {settings.mesh_shape.format_sizes()}, with --gather {'layer' if plan.by_layer else 'step'}."


def _format_proposal(settings: TrainSettings, proposal: dict[str, Any] | None, plan: "MemoryPlan") -> str:
    """Return the verdict on `settings`, which do not fit, and the flags of `proposal`, whose estimate is `plan`."""
    from rollforge.training.memory_plan import USABLE_MEMORY_FRACTION, format_changed_flags

    text = f"This does not fit in {USABLE_MEMORY_FRACTION:.0%} of a learner's {plan.capacity / _GIB:.1f} GiB. "
    if proposal:
        peak_gib = (plan.peak + PROCESS_BYTES) / _GIB
        text += f"With {format_changed_flags(settings, proposal)}, it needs {peak_gib:.1f} GiB."
    else:
        text += "No mesh does. Use LoRA, dedicated samplers or a lower micro_batch_tokens."
    if settings.lora_rank and settings.learners == 1 and not settings.quantization:
        text += " --quantization nf4 would shrink the frozen weights on one learner."
    return text


def _format_rollout_workers(settings: TrainSettings) -> list[str]:
    engine_name = "vLLM" if settings.sampler == "vllm" else "built in"
    if settings.samples_on_learners:
        sampler_location = "on the learners' devices"
    else:
        sampler_location = f"{settings.samplers or len(settings.vllm_url)} dedicated"
    env_location = f"on {settings.env_workers} CPU actors" if settings.env_workers else "in this process"
    return [
        f"Samplers: {engine_name}, {sampler_location}, max_staleness {settings.max_staleness}.",
        f"Environments: {env_location}.",
    ]
