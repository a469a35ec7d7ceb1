"""Keeps the weights of samplers that hold a separate copy equal to the learners'."""

import shutil
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from rollforge.cluster.learner_group import LearnerGroup
from rollforge.cluster.sampler_pool import Replica, SamplerPool
from rollforge.cluster.weight_transfer import TransferCoordinator, TransferFailure
from rollforge.cluster.worker import Handle, gather_collective
from rollforge.config.train import TrainSettings
from rollforge.errors import WorkerLostError
from rollforge.inference.vllm_client import VllmReplica
from rollforge.inference.vllm_weights import VllmWeightReceiver
from rollforge.inference.weight_receiver import EngineWeightReceiver
from rollforge.inference.weight_sender import Transport, WeightSender
from rollforge.training.workers import LearnerWorker
from rollforge.utils.aio import RunCoroutine
from rollforge.utils.files import translate_write_errors

_SERVING_DTYPES = ("float32", "bfloat16", "float16")


class WeightSync:
    """Sends each new version of the weights to the replicas of `pool`, and the current one to a restarted replica."""

    def __init__(
        self,
        settings: TrainSettings,
        learners: LearnerGroup[LearnerWorker],
        pool: SamplerPool,
        *,
        scratch_directory: Path,
        stop_ids: Iterable[int],
        run_coroutine: RunCoroutine,
    ) -> None:
        self.pool = pool
        self._settings = settings
        self._learners = learners
        self._scratch_directory = scratch_directory
        self._stop_ids = stop_ids
        self._run_coroutine = run_coroutine
        self._receivers: dict[Handle[Any], Handle[Any]] = {}  # by sampler
        self._coordinator: TransferCoordinator | None = None  # None if the weights go through files
        self._exported: tuple[Path, int] | None = None
        self._are_samplers_asleep = False
        self._has_separate_weights = bool(settings.samplers or settings.vllm_url) or settings.sampler == "vllm"
        if self._has_separate_weights:
            pool.send_weights = self._send_weights

    def publish_weights(self, version: int) -> None:
        """Load the learners' weights, which are at `version`, into the samplers. The caller must resume the pool."""
        if not self._has_separate_weights:
            return
        if not (self._coordinator or self._exported):
            self._coordinator = self._run_coroutine(self._create_coordinator())
        if not self._coordinator:
            self._export_weights(version)
        self._run_coroutine(self.pool.pause_sampling())
        self._run_coroutine(self.pool.update_replicas())
        self._are_samplers_asleep = False
        if self._exported:
            for stale_directory in set(self._scratch_directory.glob("weights-*")) - {self._exported[0]}:
                shutil.rmtree(stale_directory, ignore_errors=True)

    def release_sampler_memory(self) -> None:
        """Put the colocated vLLM servers to sleep, if there are any. The pool must be paused."""
        if self._coordinator and self._settings.samples_on_learners:
            receivers = [self._receivers[replica.sampler] for replica in self.pool.replicas]
            self._are_samplers_asleep = True
            self._run_coroutine(
                gather_collective(receiver.call_method(VllmWeightReceiver.release_memory) for receiver in receivers)
            )

    def wake_samplers(self, version: int) -> None:
        """Undo `release_sampler_memory`. The learners' weights are still at `version`."""
        if self._are_samplers_asleep:
            self.publish_weights(version)

    async def _create_coordinator(self) -> TransferCoordinator | None:
        """Choose the transport and the precision. Return None for servers that can only load files."""
        settings = self._settings
        transport: Transport | None = None
        if settings.weight_sync == "files":
            return None
        if settings.weight_sync != "auto":
            transport = settings.weight_sync
        dtype_names = {settings.vllm_args.get("dtype")}
        if settings.vllm_url:
            receivers = [await self._get_or_create_receiver(replica) for replica in self.pool.replicas]
            results = await gather_collective(map(_describe_server, receivers))
            descriptions = [description for description in results if description]
            if not (transport or (descriptions and all(has_plugin for has_plugin, _ in descriptions))):
                return None
            transport = "delta"
            dtype_names = {dtype_name for _, dtype_name in descriptions}
        dtype_name = dtype_names.pop() if len(dtype_names) == 1 else "float32"
        senders = await gather_collective(
            learner.create_dependent_object("weight_sender", _create_sender) for learner in self._learners.handles
        )
        return TransferCoordinator(
            senders,
            transport=transport,
            for_vllm=settings.sampler == "vllm",
            dtype_name=dtype_name if dtype_name in _SERVING_DTYPES else None,
            rendezvous_directory=self._scratch_directory,
            timeout=settings.collective_timeout,
        )

    async def _send_weights(self, replicas: Sequence[Replica]) -> dict[Replica, TransferFailure]:
        """Send the current weights to `replicas`, and return the error of each that did not get them."""
        failures: dict[Replica, TransferFailure] = {}
        receivers: dict[Handle[Any], Replica] = {}

        async def prepare_replica(replica: Replica) -> None:
            try:
                receiver = await self._get_or_create_receiver(replica)
                receivers[receiver] = replica
                if self._exported:
                    await receiver.call_method(VllmWeightReceiver.load_directory, *self._exported)
            except WorkerLostError as error:
                failures[replica] = error

        await gather_collective(map(prepare_replica, replicas))
        if self._coordinator and receivers:
            ordered_receivers = sorted(receivers, key=lambda receiver: replicas.index(receivers[receiver]))
            async with self._learners.reserve_learners():
                errors = await self._coordinator.transfer_weights(ordered_receivers)
            failures |= {receivers[receiver]: error for receiver, error in errors.items()}
        return failures

    async def _get_or_create_receiver(self, replica: Replica) -> Handle[Any]:
        sampler = replica.sampler
        if sampler not in self._receivers:
            factory = partial(_create_receiver, sampler.worker.device_name or "cpu")
            self._receivers[sampler] = await sampler.create_dependent_object(f"{sampler.target} weights", factory)
        return self._receivers[sampler]

    def _export_weights(self, version: int) -> None:
        directory = self._scratch_directory / f"weights-{version}"
        with translate_write_errors(directory):
            self._learners.broadcast_call(LearnerWorker.export_model, directory, self._stop_ids, "float32", True)
        self._exported = directory, version


async def _describe_server(receiver: Handle[VllmWeightReceiver]) -> tuple[bool, str | None] | None:
    """Return the result of `describe_server`, or None for a server that is down, which the pool will remove."""
    try:
        return await receiver.call_method(VllmWeightReceiver.describe_server)
    except WorkerLostError:
        return None


def _create_sender(learner: LearnerWorker) -> WeightSender:
    return WeightSender(learner.model)


def _create_receiver(device_name: str, sampler: Any) -> EngineWeightReceiver | VllmWeightReceiver:
    if isinstance(sampler, VllmReplica):
        return VllmWeightReceiver(sampler, torch.device(device_name))
    return EngineWeightReceiver(sampler.model, sampler.sampler)
