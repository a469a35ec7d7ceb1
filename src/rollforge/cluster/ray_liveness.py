"""Distinguishes a busy Ray actor from a stopped or deadlocked one, by inspecting its process from another process."""

import os
import sys
import time
from contextlib import suppress
from typing import Any, NamedTuple

import psutil
import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

_SAMPLE_COUNT = 20
_SAMPLE_INTERVAL_SECONDS = 0.05
_BUSY_STATES = (psutil.STATUS_RUNNING, psutil.STATUS_DISK_SLEEP)  # running includes waiting for a core


class ProcessLocation(NamedTuple):
    """The node, process id and assigned GPUs of a Ray worker."""

    node_id: str
    address: str
    pid: int
    gpu_ids: list[str]


def get_process_location() -> ProcessLocation:
    """Return the location of the calling Ray worker process."""
    context = ray.get_runtime_context()
    gpu_ids = context.get_accelerator_ids().get("GPU", [])
    return ProcessLocation(context.get_node_id(), str(ray.util.get_node_ip_address()), os.getpid(), gpu_ids)


def submit_busy_check(location: ProcessLocation) -> Any:
    """Run `is_process_busy` on the process's node, and return the Ray reference to its result."""
    strategy = NodeAffinitySchedulingStrategy(location.node_id, soft=False)
    return ray.remote(is_process_busy).options(num_cpus=0, scheduling_strategy=strategy).remote(location.pid)


def is_process_busy(pid: int) -> bool:
    """Return whether a thread of `pid` is runnable or in disk I/O in at least a quarter of the samples."""
    busy_count = 0
    for _ in range(_SAMPLE_COUNT):
        with suppress(psutil.NoSuchProcess):
            # Only Linux reports a state for each thread.
            thread_ids = [thread.id for thread in psutil.Process(pid).threads()] if sys.platform == "linux" else [pid]
            busy_count += any(psutil.Process(thread_id).status() in _BUSY_STATES for thread_id in thread_ids)
        time.sleep(_SAMPLE_INTERVAL_SECONDS)
    return busy_count >= _SAMPLE_COUNT // 4
