"""Starts a run's samplers."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rollforge.chat.loading import make_lazy_decoder
from rollforge.cluster.learner_group import LEARNER
from rollforge.cluster.runtime import ClusterRuntime
from rollforge.cluster.sampler_pool import HostedSampler, Replica
from rollforge.cluster.worker import Handle, Worker, gather_collective
from rollforge.config.train import TrainSettings
from rollforge.distributed.device import COLOCATED_VLLM_MEMORY_FRACTION
from rollforge.errors import InputError
from rollforge.inference.vllm_client import VllmReplica
from rollforge.inference.vllm_process import (
    PLUGIN_FLAGS,
    SLEEP_FLAG,
    TENSOR_PARALLEL_FLAG,
    LaunchConfig,
    build_launch_config,
)
from rollforge.training.workers import SamplerWorker

_SAMPLER = "sampler"


async def start_samplers(
    runtime: ClusterRuntime,
    settings: TrainSettings,
    learners: Sequence[Worker],
    local_worker: Worker,
    context_tokens: int | None,
) -> list[Replica]:
    """Return the sampler replicas: external vLLM servers, dedicated workers, or samplers colocated with `learners`.

    `local_worker` runs in this process, and hosts the clients of the external servers.
    """
    device_count = settings.sampler_tensor_parallel

    def make_sampler_factory(index: int, worker: Worker) -> Callable[[], HostedSampler]:
        device = worker.device_name or settings.device
        if settings.sampler == "builtin":
            return partial(SamplerWorker, device, settings)
        return partial(
            _launch_vllm, device, settings, context_tokens, runtime.scratch_directory.parent / f"vllm-{index}.log"
        )

    async def start_dedicated_worker(index: int, lost_worker: Worker | None = None) -> Handle[HostedSampler]:
        """Start sampler `index` on a separate device, first releasing `lost_worker` if it replaces one."""
        assert runtime.ray
        if lost_worker:
            runtime.ray.release_workers(lost_worker)
        (worker,) = await runtime.ray.create_device_workers([f"Sampler {index}"], device_count)
        return await worker.create_object(_SAMPLER, make_sampler_factory(index, worker))

    if settings.vllm_url:
        return [
            Replica(await local_worker.create_object(url, _create_vllm_replica, url, settings))
            for url in settings.vllm_url
        ]
    if settings.samplers:
        samplers = await gather_collective(map(start_dedicated_worker, range(settings.samplers // device_count)))
        return [Replica(sampler, partial(start_dedicated_worker, index)) for index, sampler in enumerate(samplers)]
    if settings.sampler == "builtin":
        # A learner samples from its local weights, so none are sent to it.
        return [Replica(Handle[Any](learner, LEARNER), is_colocated=True) for learner in learners]
    if any(learner.node_id != learners[rank - rank % device_count].node_id for rank, learner in enumerate(learners)):
        raise InputError(f"sampler_tensor_parallel is {device_count}, but should divide each node's learner count.")
    samplers = await gather_collective(
        [
            learner.create_object(_SAMPLER, make_sampler_factory(index, learner))
            for index, learner in enumerate(learners[::device_count])
        ]
    )
    return [Replica(sampler, is_colocated=True) for sampler in samplers]


def _launch_vllm(
    device_setting: str, settings: TrainSettings, context_tokens: int | None, log_path: Path
) -> VllmReplica:
    flags: dict[str, Any] = {} if settings.weight_sync == "files" else dict(PLUGIN_FLAGS)
    if settings.sampler_tensor_parallel > 1:
        flags[TENSOR_PARALLEL_FLAG] = settings.sampler_tensor_parallel
    colocated_flags = {"gpu_memory_utilization": COLOCATED_VLLM_MEMORY_FRACTION, SLEEP_FLAG: True}
    launch_config = build_launch_config(
        settings,
        device_setting,
        log_path=log_path,
        context_tokens=context_tokens,
        cpu_flags=flags,
        gpu_flags=flags if settings.samplers else flags | colocated_flags,
    )
    return _create_vllm_replica(launch_config, settings)


def _create_vllm_replica(source: LaunchConfig | str, settings: TrainSettings) -> VllmReplica:
    temperatures = [settings.temperature, settings.eval_temperature or 0]
    return VllmReplica(source, settings.api_key_env, make_lazy_decoder(settings), temperatures)
