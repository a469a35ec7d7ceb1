"""The runtime of a training run, in this process or on Ray, and its restarts after a learner is lost."""

import shutil
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from rollforge.cluster.placement import Placement, compute_placement, get_local_node
from rollforge.cluster.ray_session import open_ray_session
from rollforge.config.forwarded_env import read_forwarded_env
from rollforge.config.job import LoopSettings
from rollforge.errors import RollforgeError, WorkerLostError
from rollforge.runs.directory import SCRATCH, RunDirectory
from rollforge.utils.files import translate_write_errors
from rollforge.utils.progress import Progress

if TYPE_CHECKING:
    from rollforge.cluster.ray_cluster import RayCluster


@dataclass(frozen=True)
class ClusterRuntime:
    """A run's settings, its scratch directory, and its Ray cluster if it uses one."""

    settings: LoopSettings
    scratch_directory: Path  # inside the run directory, so every worker can access it
    ray: "RayCluster | None"

    def run_with_restarts[Result](self, run_attempt: Callable[[], Result], progress: Progress) -> Result:
        """Return the result of `run_attempt`, calling it again up to `max_restarts` times if a worker is lost.

        Each attempt resumes from the latest checkpoint, as rerunning the command would.
        """
        restart_count = 0
        while True:
            try:
                return run_attempt()
            except WorkerLostError as error:
                if restart_count == self.settings.max_restarts:
                    raise RollforgeError(
                        f"{error}\nThe run stopped after {restart_count} restarts (max_restarts). "
                        "Rerun the same command to resume it."
                    ) from None
                restart_count += 1
                progress.log_warning(
                    f"{error}\nRestart {restart_count} of {self.settings.max_restarts}, from the last checkpoint."
                )
            finally:
                if self.ray:
                    self.ray.release_workers()


@contextmanager
def open_runtime(settings: LoopSettings, run_directory: RunDirectory) -> Iterator[ClusterRuntime]:
    """Create the scratch directory, connect to Ray if the run needs it, and yield the runtime."""
    scratch_directory = run_directory.path.resolve() / SCRATCH
    with ExitStack() as stack:
        shutil.rmtree(scratch_directory, ignore_errors=True)  # left by a run that was killed
        with translate_write_errors(scratch_directory):
            scratch_directory.mkdir()
        stack.callback(shutil.rmtree, scratch_directory, ignore_errors=True)
        cluster = None
        if settings.needs_ray:
            stack.enter_context(
                open_ray_session(settings.cluster, None if settings.cluster else get_local_node(settings))
            )
            from rollforge.cluster.ray_cluster import RayCluster

            cluster = RayCluster(settings, scratch_directory)
        yield ClusterRuntime(settings, scratch_directory, cluster)


def validate_devices[Loop: LoopSettings](settings: Loop) -> Loop:
    """Raise InputError if this machine has too few devices, or lacks a variable of `forward_env`.

    A cluster is checked later, on connection. Return `settings`, with cluster="auto" if the caller is already
    connected to a multi-node Ray cluster.
    """
    read_forwarded_env(settings.forward_env)
    if settings.needs_ray and not settings.cluster:
        if (ray := sys.modules.get("ray")) and ray.is_initialized() and len(ray.nodes()) > 1:  # the caller's cluster
            return settings.model_copy(update={"cluster": "auto"})
        compute_placement(settings, [get_local_node(settings)])
    return settings


def plan_placement(settings: LoopSettings) -> Placement:
    """Return the run's placement on this machine or on `settings.cluster`, without starting any worker."""
    if not settings.cluster:
        return compute_placement(settings, [get_local_node(settings)])
    with open_ray_session(settings.cluster, None):
        from rollforge.cluster.ray_cluster import list_live_nodes

        return compute_placement(settings, list(list_live_nodes().values()))
