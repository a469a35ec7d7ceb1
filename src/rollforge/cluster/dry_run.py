"""Reports the placement and the memory estimates of a dry run."""

from typing import Any

from rollforge.cluster.placement import Placement
from rollforge.config.job import LoopSettings
from rollforge.utils.log import log_info

_GIB = 2**30
PROCESS_BYTES = 400 << 20  # Python and PyTorch


def report_plan(
    settings: LoopSettings, placement: Placement, memory: dict[str, int], lines: list[str]
) -> dict[str, Any]:
    """Print the placement, `lines` and the memory estimates, and return them as the run's summary.

    `memory` maps each worker role to its estimate in bytes, without the overhead of the process itself.
    """
    memory_gib = {name: round((size + PROCESS_BYTES) / _GIB, 2) for name, size in memory.items()}
    thread_noun = "CPU threads" if placement.threads > 1 else "CPU thread"
    device = "a GPU" if placement.on_cuda else f"{placement.threads} {thread_noun}"
    if settings.cluster:
        ray_description = f"the Ray cluster at {settings.cluster}"
    elif settings.needs_ray:
        ray_description = "a private Ray"
    else:
        ray_description = "no Ray"
    log_info(
        "\n".join(
            [
                f"Learners: {placement.learners}, with {device} each ({ray_description}).",
                *lines,
                *(f"Node {node.address}: {node.cores:g} cores, {node.gpus} GPUs." for node in placement.nodes),
                *(f"Memory for each {name}: about {size:.1f} GiB." for name, size in memory_gib.items()),
                "This was a dry run, and nothing was written.",
            ]
        )
    )
    counts = {"learners": placement.learners, "samplers": placement.samplers, "threads": placement.threads}
    device_type = "cuda" if placement.on_cuda else "cpu"
    nodes = [vars(node) for node in placement.nodes]
    return {"dry_run": True, "steps": 0, **counts, "device": device_type, "nodes": nodes, "memory_gib": memory_gib}
