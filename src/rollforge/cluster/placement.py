"""Computes the devices and threads that a run needs, and checks that the nodes have them."""

import os
from collections.abc import Sequence
from dataclasses import dataclass

from rollforge.config.job import LoopSettings
from rollforge.errors import InputError
from rollforge.utils.system import count_usable_cores

_MAX_WORKERS_PER_CORE = 4


@dataclass(frozen=True)
class Node:
    """The address and resources of one machine."""

    address: str
    cores: float
    gpus: int


@dataclass(frozen=True)
class Placement:
    """The number of workers in a run, and the resources of each."""

    learners: int
    samplers: int  # those with a dedicated device
    on_cuda: bool
    threads: int  # per learner or sampler
    cores: float  # reserved by each learner or sampler
    nodes: Sequence[Node]


def get_local_node(settings: LoopSettings) -> Node:
    """Return this machine's usable cores and GPUs. With device=cpu, it counts no GPUs and does not import PyTorch."""
    if settings.device == "cpu":
        return Node("127.0.0.1", count_usable_cores(), 0)
    import torch

    return Node("127.0.0.1", count_usable_cores(), torch.cuda.device_count())


def compute_placement(settings: LoopSettings, nodes: Sequence[Node]) -> Placement:
    """Return the placement of the run's workers on `nodes`. Raise InputError if they have too few GPUs or cores."""
    learners = settings.learners
    samplers = settings.dedicated_samplers
    device_count = learners + samplers
    core_count = sum(node.cores for node in nodes)
    gpu_count = sum(node.gpus for node in nodes)
    on_cuda = settings.device.startswith("cuda") or (settings.device == "auto" and gpu_count > 0)
    requested = f"{learners} {'learners' if learners > 1 else 'learner'}"
    if samplers:
        requested += f" and {samplers} {'samplers' if samplers > 1 else 'sampler'}"
    host_description = f"the cluster's {len(nodes)} nodes have" if settings.cluster else "this machine has"
    if on_cuda and device_count > gpu_count:
        hint = "Lower --learners or --samplers." if gpu_count else "Use --device cpu."
        raise InputError(
            f"The run requests {requested}, with a GPU each, but {host_description} {gpu_count} GPUs. {hint}"
        )
    span = settings.devices_per_sampler
    if on_cuda and samplers // span > sum(node.gpus // span for node in nodes):
        raise InputError(
            f"The run requests {samplers // span} samplers with {span} GPUs of one node each, but the nodes have "
            f"{', '.join(str(node.gpus) for node in nodes)} GPUs. Lower --sampler-tensor-parallel."
        )
    if on_cuda and ":" in settings.device and (device_count > 1 or settings.cluster):
        raise InputError(
            f"device={settings.device} selects a single local GPU. Use device=cuda and set CUDA_VISIBLE_DEVICES."
        )
    if not on_cuda and device_count > _MAX_WORKERS_PER_CORE * core_count:
        raise InputError(
            f"The run requests {requested}, but {host_description} {core_count:g} cores and {gpu_count} GPUs. "
            f"At most {_MAX_WORKERS_PER_CORE} workers can share a core."
        )
    concurrent_count = device_count if settings.is_asynchronous else max(learners, samplers)
    thread_limit = os.environ.get("OMP_NUM_THREADS", "")
    threads_per_worker = max(
        1, int(min(core_count, int(thread_limit) if thread_limit.isdigit() else core_count) // concurrent_count)
    )
    threads = settings.threads or (1 if settings.cluster else threads_per_worker)
    # A GPU worker reserves no cores. CPU workers reserve a fraction of a core if they outnumber the cores.
    core_reservations = [0.0] if on_cuda else [float(threads), 1.0, 0.5, 1 / _MAX_WORKERS_PER_CORE]
    feasible_reservations = (
        size for size in core_reservations if not size or sum(node.cores // size for node in nodes) >= device_count
    )
    return Placement(
        learners=learners,
        samplers=samplers,
        on_cuda=on_cuda,
        threads=threads,
        cores=next(feasible_reservations, 1 / _MAX_WORKERS_PER_CORE),
        nodes=nodes,
    )
