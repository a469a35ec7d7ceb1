"""Creates and releases workers on a Ray cluster."""

import asyncio
import os
import secrets
import time
from collections.abc import Sequence
from contextlib import ExitStack
from importlib import metadata
from pathlib import Path
from typing import Any

import ray
from ray.exceptions import RayError
from ray.util.placement_group import placement_group, placement_group_table, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy, PlacementGroupSchedulingStrategy

from rollforge.cluster.code_shipping import CodeBundle, pack_user_code
from rollforge.cluster.gpu_visibility import list_visible_gpus, order_bundles_by_node
from rollforge.cluster.placement import Node, Placement, compute_placement
from rollforge.cluster.ray_workers import DeviceActor, MainThreadActor, PolledWorker, RayWorker
from rollforge.cluster.worker import gather_collective
from rollforge.config.forwarded_env import read_forwarded_env
from rollforge.config.job import LoopSettings
from rollforge.errors import InputError, RecoverableError
from rollforge.utils.hub_environment import HUB_DEFAULTS

_RESERVATION_TIMEOUT_SECONDS = 40
_NODE_CHECK_TIMEOUT_SECONDS = 40
_WORKER_ENV_VARS = HUB_DEFAULTS | {"HF_HUB_DISABLE_PROGRESS_BARS": "1", "TORCH_CPP_LOG_LEVEL": "ERROR"}
_FORWARDED_ENV_VARS = ("HF_HUB_OFFLINE", "HF_ENDPOINT")


def list_live_nodes() -> dict[str, Node]:
    """Return the cluster's live nodes by Ray node id, sorted by address."""
    alive = sorted((node for node in ray.nodes() if node["Alive"]), key=lambda node: node["NodeManagerAddress"])
    return {
        node["NodeID"]: Node(
            node["NodeManagerAddress"], node["Resources"].get("CPU", 0), int(node["Resources"].get("GPU", 0))
        )
        for node in alive
    }


class ActorPool:
    """Creates and releases CPU workers. An environment server needs no other type of worker."""

    def __init__(self, code_bundle: CodeBundle, is_private: bool, forwarded_names: Sequence[str]) -> None:
        self._code_bundle = code_bundle
        self._forwarded_env = read_forwarded_env(forwarded_names)
        self._placement_groups: dict[RayWorker, Any] = {}  # each live worker's placement group, or None
        self._environment = _WORKER_ENV_VARS | {
            name: os.environ[name] for name in _FORWARDED_ENV_VARS if name in os.environ
        }
        if is_private:  # a private Ray has a temporary HOME, but the model cache is in the user's
            self._environment["HOME"] = str(Path.home())

    def create_cpu_worker(self, name: str, worker_index: int, call_timeout: float) -> RayWorker:
        """Create a worker, assigned to a node round-robin by `worker_index`.

        It reserves no CPU core, because an environment is mostly idle, or shares cores with the learners.
        """
        nodes = list_live_nodes()
        usable_node_ids = [node_id for node_id, node in nodes.items() if node.cores] or list(nodes)
        strategy = NodeAffinitySchedulingStrategy(usable_node_ids[worker_index % len(usable_node_ids)], soft=True)
        # An actor that requests no resources is placed at random, regardless of its strategy.
        actor = ray.remote(MainThreadActor).options(scheduling_strategy=strategy, num_cpus=0, memory=1)
        worker = PolledWorker(actor.remote(name, self._environment, self._code_bundle), name, call_timeout)
        worker.forwarded_env = self._forwarded_env
        self._placement_groups[worker] = None
        return worker

    def release_workers(self, *workers: Any) -> None:
        """Kill `workers`, or all workers if none is passed, and remove the placement groups that become unused."""
        for worker in workers or list(self._placement_groups):
            worker.kill()
            if (group := self._placement_groups.pop(worker, None)) and group not in self._placement_groups.values():
                remove_placement_group(group)


class RayCluster(ActorPool):
    """An `ActorPool` that also reserves devices for the learners and samplers of a training run."""

    def __init__(self, settings: LoopSettings, scratch_directory: Path) -> None:
        self._settings = settings
        self.placement: Placement = compute_placement(settings, list(list_live_nodes().values()))
        if settings.cluster:
            _require_shared_directory(scratch_directory)
        super().__init__(
            pack_user_code(scratch_directory / "code" if settings.cluster else None),
            is_private=not settings.cluster,
            forwarded_names=settings.forward_env,
        )

    async def create_device_workers(self, names: list[str], devices_per_worker: int = 1) -> list[RayWorker]:
        """Create one worker for each name, with consecutive workers on the same node. Reserve devices atomically."""
        group = await self._reserve_devices(len(names), devices_per_worker)
        node_ids_by_bundle = placement_group_table(group)["bundles_to_node_id"]
        threads = str(self.placement.threads)
        environment = self._environment | {"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads}
        options = {
            "num_cpus": devices_per_worker * self.placement.cores,
            "num_gpus": devices_per_worker if self.placement.on_cuda else 0,
        }
        workers = []
        for name, bundle_index in zip(names, order_bundles_by_node(node_ids_by_bundle), strict=True):
            strategy = PlacementGroupSchedulingStrategy(group, bundle_index)
            actor = ray.remote(DeviceActor).options(scheduling_strategy=strategy, **options)
            worker = RayWorker(actor.remote(name, environment, self._code_bundle), name)
            worker.forwarded_env = self._forwarded_env
            worker.node_id = node_ids_by_bundle[bundle_index]
            worker.device_name = "cpu"
            self._placement_groups[worker] = group
            workers.append(worker)
        if self.placement.on_cuda:
            locations = await gather_collective([worker.get_location() for worker in workers])
            await gather_collective(map(RayWorker.set_visible_gpus, workers, list_visible_gpus(locations)))
        return workers

    async def _reserve_devices(self, worker_count: int, devices_per_worker: int) -> Any:
        """Return a ready placement group with one bundle per worker. Raise RecoverableError on timeout."""
        deadline = time.monotonic() + _RESERVATION_TIMEOUT_SECONDS
        while True:  # recompute on each attempt: a dead node stays listed for a while, and may rejoin
            try:
                self.placement = compute_placement(self._settings, list(list_live_nodes().values()))
            except InputError as error:
                error_message = f"The cluster has shrunk. {error}"
                await asyncio.sleep(1)
            else:
                resource_name = "GPU" if self.placement.on_cuda else "CPU"
                bundle_amount = devices_per_worker * (1.0 if self.placement.on_cuda else self.placement.cores)
                with ExitStack() as cleanup:
                    group = placement_group([{resource_name: bundle_amount}] * worker_count, "PACK")
                    cleanup.callback(remove_placement_group, group)
                    if await asyncio.to_thread(group.wait, 3):
                        cleanup.pop_all()
                        return group
                available = ray.available_resources().get(resource_name, 0)
                error_message = (
                    f"The run needs {worker_count * bundle_amount:g} {resource_name}s, "
                    f"but other jobs leave only {available:g} free."
                )
            if time.monotonic() > deadline:
                raise RecoverableError(error_message)


def _require_shared_directory(scratch_directory: Path) -> None:
    """Raise InputError unless every node can read and write `scratch_directory` and has this Rollforge version."""

    # Nested, so that it is pickled by value and also runs on a node without Rollforge.
    def check_node(path: str, secret: str, version: str) -> str | None:
        try:
            if Path(path).read_text() != secret or not os.access(Path(path).parent, os.W_OK):
                raise PermissionError
        except OSError:
            return (
                "cannot read and write the run directory. Put --out on a file system mounted at that path on all nodes"
            )
        try:
            installed_version = metadata.version("rollforge")
        except metadata.PackageNotFoundError:
            installed_version = "none"
        return (
            None
            if installed_version == version
            else f"needs Rollforge {version} installed, and has {installed_version}"
        )

    probe_file = scratch_directory / f"probe-{secrets.token_hex(4)}"
    secret = secrets.token_hex(8)
    probe_file.write_text(secret)
    nodes = list_live_nodes()
    task = ray.remote(check_node)
    result_references = {
        node_id: task.options(
            num_cpus=0, scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)
        ).remote(str(probe_file), secret, metadata.version("rollforge"))
        for node_id in nodes
    }
    for node_id, reference in result_references.items():
        try:
            error_message = ray.get(reference, timeout=_NODE_CHECK_TIMEOUT_SECONDS)
        except RayError as error:
            error_message = f"does not respond ({type(error).__name__})"
        if error_message:
            raise InputError(f"{scratch_directory.parent}: the node at {nodes[node_id].address} {error_message}.")
