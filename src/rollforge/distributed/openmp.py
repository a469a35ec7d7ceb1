"""Stops OpenMP threads from spin-waiting while other processes compete for the cores.

A GNU OpenMP thread spins for milliseconds at a barrier before it sleeps. If it shares a core with the thread that it
waits for, each parallel region then costs a scheduler time slice, and a step has thousands of regions. Always sleeping
would slow an idle machine, and using fewer threads would change the rounding. The runtime has no call that sets the
spin count, but it nearly stops spinning while it manages more threads than there are cores, so an idle team is the
switch.
"""

import ctypes
import os
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from pathlib import Path

import psutil
import torch

_SAMPLE_SECONDS = 0.25
_MAX_OVERSUBSCRIBED_CORES = 0.25
_MAX_RUN_QUEUE_FRACTION = 0.15
# Even low-priority processes delay a thread that has slept, so contention is periodically measured with spinning.
_MAX_HOLD_SECONDS = 15
_THREADS_DIRECTORY = Path("/proc/self/task")


@cache
def start_contention_monitor() -> None:
    """Start the process's monitor thread, unless PyTorch has one thread or the user has chosen a wait policy."""
    thread_count = torch.get_num_threads()
    has_wait_policy = "OMP_WAIT_POLICY" in os.environ or "GOMP_SPINCOUNT" in os.environ
    if sys.platform != "linux" or thread_count == 1 or has_wait_policy:
        return
    if hasattr(ctypes.CDLL(None), "GOMP_parallel"):
        cores = os.sched_getaffinity(0)
        spare_core_count = max(len(cores) - thread_count, 0)
        arguments = (partial(detect_contention, cores, spare_core_count), spare_core_count)
        threading.Thread(target=_monitor_contention, args=arguments, name="openmp-monitor", daemon=True).start()


def detect_contention(cores: set[int], spare_core_count: int) -> bool:
    """Sample for a moment, and return whether other processes keep a thread of this one from running on `cores`.

    Their usage alone would also count low-priority processes, which only take idle time. It is the cheaper test.
    """
    if _measure_other_processes_load(cores) <= spare_core_count + _MAX_OVERSUBSCRIBED_CORES:
        return False
    start_delays = _read_run_queue_delays()
    time.sleep(_SAMPLE_SECONDS)
    delays = [delay - start_delays.get(path, 0) for path, delay in _read_run_queue_delays().items()]
    return not delays or max(delays) > _MAX_RUN_QUEUE_FRACTION * _SAMPLE_SECONDS


def _measure_other_processes_load(cores: set[int]) -> float:
    """Wait for one sampling interval, and return the mean number of `cores` that other processes used in it."""

    def read_cpu_seconds() -> float:
        core_times = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in cores]
        return float(sum(times.user + times.nice + times.system for times in core_times)) - time.process_time()

    start_time = time.monotonic()
    start_seconds = read_cpu_seconds()
    time.sleep(_SAMPLE_SECONDS)
    return (read_cpu_seconds() - start_seconds) / (time.monotonic() - start_time)


def _read_run_queue_delays() -> dict[Path, float]:
    """Return the seconds that each thread has waited for a core. It is empty if the kernel does not report them."""
    delays = {}
    for thread_directory in _THREADS_DIRECTORY.iterdir():
        with suppress(OSError):  # the thread may have exited
            delays[thread_directory] = int((thread_directory / "schedstat").read_text().split()[1]) / 1e9
    return delays


def _monitor_contention(is_contended: Callable[[], bool], spare_core_count: int) -> None:
    # /proc/stat may be unreadable, and no thread can start during interpreter shutdown.
    with suppress(OSError, RuntimeError):
        while True:
            if is_contended():
                # The runtime frees a team when the thread that created it exits.
                owner = threading.Thread(target=hold_idle_team, args=(is_contended, spare_core_count), daemon=True)
                owner.start()
                owner.join()


def hold_idle_team(is_contended: Callable[[], bool], spare_core_count: int) -> None:
    """Give this thread `spare_core_count + 1` sleeping OpenMP workers, until contention ends or a timeout."""
    process = ctypes.CDLL(None)
    no_op = process.getpid
    process.GOMP_parallel(no_op, None, spare_core_count + 2, 0)  # the team size includes this thread
    deadline = time.monotonic() + _MAX_HOLD_SECONDS
    while time.monotonic() < deadline and is_contended():
        pass
