"""Runs the learners of `rollforge.train` in child processes that are started once, which is far cheaper than Ray."""

import asyncio
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from pathlib import Path
from unittest.mock import patch

import torch

from rollforge.cluster.worker import ObjectHost, Worker
from rollforge.config.train import TrainSettings
from rollforge.distributed import process_group
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import init_process_group
from rollforge.training import builder

_PRELOADED_MODULES = ["rollforge.training.workers", "rollforge.models.fsdp_loading", "peft", __name__]
_host = ObjectHost()  # in a child process
_runner = asyncio.Runner()


def _run_method(target, method, arguments):
    return _runner.run(_host.run(target, method, arguments))


def _apply_to_objects(function, arguments):
    return function(_host.objects, *arguments)


def reset_process(objects, working_directory, world_size):
    """Drop the previous learner, and keep its process group for a run of the same `world_size`.

    PyTorch's caches keep a destroyed group's threads alive, which would slow down later runs.
    """
    objects.pop("learner", None)
    if "process_group" in objects and objects["process_group"].world_size != world_size:
        del objects["process_group"]
        torch.distributed.destroy_process_group()
    process_group.init_process_group = _get_or_init_process_group
    torch.set_num_threads(1)
    os.chdir(working_directory)


def _get_or_init_process_group(device, rank, world_size, rendezvous_file, *arguments):
    if "process_group" not in _host.objects:
        # Later runs create subgroups through this file, so it must outlive the first run's scratch directory.
        rendezvous_file = Path.cwd() / rendezvous_file.name
        _host.objects["process_group"] = init_process_group(device, rank, world_size, rendezvous_file, *arguments)
    return _host.objects["process_group"]


class ProcessWorker(Worker):
    """A worker whose objects live in one child process, and run one call at a time."""

    is_remote = True

    def __init__(self, context):
        self._executor = ProcessPoolExecutor(1, context)
        self.pid = self._executor.submit(os.getpid).result()

    async def dispatch(self, target, method, *arguments):
        return await asyncio.wrap_future(self._executor.submit(_run_method, target, method, arguments))

    async def get_address(self):
        return "127.0.0.1"

    def submit(self, function, *arguments):
        """Return the future of `function(hosted_objects, *arguments)` in the child process."""
        return self._executor.submit(_apply_to_objects, function, arguments)

    def kill(self):
        """End the child process, even if it is blocked in a collective."""
        self._executor.kill_workers()


@contextmanager
def open_process_workers(count, start_method="forkserver"):
    """Yield `count` workers, on which every run with several learners in this context places them."""
    context = multiprocessing.get_context(start_method)
    context.set_forkserver_preload(_PRELOADED_MODULES)
    workers = [ProcessWorker(context) for _ in range(count)]
    open_original_workers = builder.open_learner_workers

    def open_learner_workers(runtime, run_coroutine):
        if runtime.settings.learners == 1:
            return open_original_workers(runtime, run_coroutine)
        run_on_workers(workers, reset_process, Path.cwd(), runtime.settings.learners)
        return nullcontext(workers[: runtime.settings.learners])

    try:
        with (
            patch.object(builder, "open_learner_workers", open_learner_workers),
            patch.object(TrainSettings, "needs_ray", False),
        ):
            yield workers
    finally:
        for worker in workers:
            worker.kill()


def join_process_group(workers, world_size, directory):
    """Make the first `world_size` of `workers` a process group, which they host as "process_group". Return them."""
    run_on_workers(workers, reset_process, directory, world_size)
    ranks = workers[:world_size]
    futures = [worker.submit(_join_as_rank, rank, world_size) for rank, worker in enumerate(ranks)]
    for future in futures:
        future.result(120)
    return ranks


def _join_as_rank(_objects, rank, world_size):
    _get_or_init_process_group(Device.select("cpu"), rank, world_size, Path.cwd() / "rendezvous", "127.0.0.1")


def run_on_workers(workers, function, *arguments, timeout=120):
    """Run `function(hosted_objects, *arguments)` on all `workers` at once, and return the results."""
    return [future.result(timeout) for future in [worker.submit(function, *arguments) for worker in workers]]
