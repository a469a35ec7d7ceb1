"""Runs the cells of a sweep in child processes, here or in Ray tasks, so that a crash fails only one cell."""

import json
import math
import os
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from rollforge.cluster.placement import Node, get_local_node
from rollforge.cluster.ray_session import open_ray_session
from rollforge.config.job import LoopSettings
from rollforge.errors import InputError
from rollforge.utils.files import open_temporary_file


def encode_request(recipe: str | Path | None, overrides: Mapping[str, Any]) -> bytes | None:
    """Return the arguments of `train` as one line of JSON, or None if they contain Python objects."""
    try:
        return json.dumps({"recipe": recipe, **overrides}, default=os.fspath).encode() + b"\n"
    except TypeError:
        return None


def run_cell_process(request: bytes, working_directory: Path) -> str | None:
    """Train the cell in `request` in a child process. Return its error message, or None if it finished.

    The request goes through stdin, since it may contain secrets. The child exits when that pipe closes.
    """
    with open_temporary_file() as error_file:
        command = [sys.executable, "-P", "-m", "rollforge.cli.sweep_cell", str(error_file.fileno())]
        with subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            cwd=working_directory,
            pass_fds=[error_file.fileno()],
            start_new_session=True,
        ) as process:
            assert process.stdin
            try:
                process.stdin.write(request)
                process.stdin.flush()
                exit_code = process.wait()
            except KeyboardInterrupt:
                process.terminate()  # it saves a checkpoint
                process.wait()
                raise
        if exit_code == 0:
            return None
        error_file.seek(0)
        cause = f"was killed by signal {-exit_code}" if exit_code < 0 else f"exited with code {exit_code}"
        return error_file.read().decode(errors="replace") or f"Its process {cause}."


def run_cells_on_ray(
    recipe: str | Path | None, jobs: Sequence[tuple[Mapping[str, Any], LoopSettings]], parallel: int
) -> Iterator[tuple[int, str | None]]:
    """Run at most `parallel` of `jobs` at a time, each on one node, and yield each index with its error or None.

    A job is the overrides of `train` and their validated settings.
    """
    first_settings = jobs[0][1]
    local_node = None if first_settings.cluster else get_local_node(first_settings)
    with open_ray_session(first_settings.cluster, local_node) as ray:
        from rollforge.cluster.ray_cluster import list_live_nodes

        nodes = list(list_live_nodes().values())
        resources = [_compute_resources(settings, nodes, min(parallel, len(jobs))) for _, settings in jobs]
        run_remotely = ray.remote(run_cell_process)
        indices_by_task: dict[Any, int] = {}

        def wait_for_task() -> tuple[int, str | None]:
            (task,), _ = ray.wait(list(indices_by_task))
            index = indices_by_task.pop(task)
            try:
                return index, ray.get(task)
            except ray.exceptions.RayError as error:
                return index, str(error)

        try:
            for index, (overrides, settings) in enumerate(jobs):
                if len(indices_by_task) == parallel:
                    yield wait_for_task()
                threads = settings.threads or max(1, int(resources[index]["num_cpus"] / _count_devices(settings)))
                request = encode_request(recipe, {**overrides, "cluster": None, "threads": threads, "quiet": True})
                indices_by_task[run_remotely.options(**resources[index]).remote(request, Path.cwd())] = index
            while indices_by_task:
                yield wait_for_task()
        finally:
            for task in indices_by_task:
                ray.cancel(task)


def _count_devices(settings: LoopSettings) -> int:
    return settings.learners + settings.dedicated_samplers


def _compute_resources(settings: LoopSettings, nodes: Sequence[Node], parallel: int) -> dict[str, float]:
    """Return the Ray resources of one cell: its GPUs, and an equal fraction of a node's cores."""
    uses_gpus = settings.device.startswith("cuda") or (settings.device == "auto" and any(node.gpus for node in nodes))
    gpu_count = _count_devices(settings) if uses_gpus else 0
    usable_nodes = [node for node in nodes if node.cores and node.gpus >= gpu_count]
    if not usable_nodes:
        raise InputError(f"With parallel above 1, a run stays on one node, and no node has its {gpu_count} GPUs.")
    cores = min(node.cores for node in usable_nodes) / math.ceil(parallel / len(usable_nodes))
    return {"num_cpus": int(cores) or math.floor(cores * 1000) / 1000, "num_gpus": gpu_count}
