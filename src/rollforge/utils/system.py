"""Queries and raises the resource limits of this process."""

import os
import resource
from contextlib import suppress
from pathlib import Path

_CPU_QUOTA_PATH = Path("/sys/fs/cgroup/cpu.max")
_OPEN_FILE_LIMIT = 65_536


def count_usable_cores() -> int:
    """Return the number of CPU cores in this process's affinity mask, capped by its cgroup quota.

    The cap matters in a container, which sees all of its host's cores.
    """
    core_count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    if _CPU_QUOTA_PATH.exists() and (parts := _CPU_QUOTA_PATH.read_text().split())[0] != "max":
        return min(core_count, max(1, int(parts[0]) // int(parts[1])))
    return core_count


def raise_open_file_limit() -> None:
    """Raise the soft limit on open files, typically 1,024, since each in-flight episode may use sockets or pipes."""
    soft_limit, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    target_limit = (
        _OPEN_FILE_LIMIT if hard_limit < 0 else min(hard_limit, _OPEN_FILE_LIMIT)
    )  # a negative limit is unlimited
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft_limit, target_limit), hard_limit))
