"""One sampler replica made of several learners, each of which holds a slice of the model."""

import asyncio
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace
from itertools import batched, count
from typing import Any, Protocol

from rollforge.cluster.learner_group import LearnerGroup
from rollforge.cluster.sampler_pool import Replica
from rollforge.cluster.worker import Handle, Worker, gather_collective
from rollforge.errors import InputError, RollforgeError
from rollforge.types import CompletionOutput, SampleRequest


class LockstepSampler(Protocol):
    """The methods that `SamplerGroup` requires of each rank."""

    def run_sampling_steps(
        self, new_requests: Mapping[int, SampleRequest], awaited_ids: Collection[int], /
    ) -> dict[int, CompletionOutput | InputError]:
        """Add `new_requests`, abort those not in `awaited_ids`, run some steps, and return the finished ones."""

    def clear_prefix_cache(self) -> None:
        """Free the KV cache."""


class SamplerGroup:
    """Batches requests continuously, and sends the same calls in the same order to all `ranks`.

    `lock` is held during each call. Any other call that runs collectives on these ranks must hold it too.
    """

    def __init__(self, ranks: Sequence[Handle[Any]], lock: asyncio.Lock) -> None:
        self._ranks = ranks
        self._lock = lock
        self._request_ids = count()
        self._new_requests: dict[int, SampleRequest] = {}
        self._futures: dict[int, asyncio.Future[CompletionOutput | InputError]] = {}
        self._loop_task: asyncio.Task[None] | None = None

    async def sample_many(self, requests: Sequence[SampleRequest]) -> list[CompletionOutput | InputError]:
        """Return each request's completion, or the error that rejected it. Cancelling aborts the sequences."""
        futures = []
        for request, request_id in zip(requests, self._request_ids, strict=False):
            self._new_requests[request_id] = replace(request, on_tokens=None)
            self._futures[request_id] = asyncio.get_running_loop().create_future()
            futures.append(self._futures[request_id])
        if self._loop_task is None:
            self._loop_task = asyncio.create_task(self._run_sampling_loop())
        return await asyncio.gather(*futures)

    async def clear_prefix_cache(self) -> None:
        """Free the KV cache of every rank."""
        await self._call_ranks(LockstepSampler.clear_prefix_cache)

    async def _call_ranks(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        async with self._lock:
            return await gather_collective([rank.call_method(method, *arguments) for rank in self._ranks])

    async def _run_sampling_loop(self) -> None:
        """Step the ranks until no request is pending. An exception is propagated to every pending request."""
        try:
            while awaited_ids := {key for key, future in self._futures.items() if not future.cancelled()}:
                new_requests = self._new_requests
                self._new_requests = {}
                outputs, *others = await self._call_ranks(LockstepSampler.run_sampling_steps, new_requests, awaited_ids)
                if any(_get_token_ids(other) != _get_token_ids(outputs) for other in others):
                    raise RollforgeError(
                        "The learners that sample together drew different tokens. Their devices should be identical."
                    )
                for request_id, output in outputs.items():
                    if (future := self._futures.pop(request_id, None)) and not future.cancelled():
                        future.set_result(output)
        except Exception as error:
            for future in self._futures.values():
                if not future.cancelled():
                    future.set_exception(error)
        finally:
            self._futures.clear()
            self._new_requests.clear()
            self._loop_task = None


async def start_sampler_groups(learners: LearnerGroup[Any], group_size: int, local_worker: Worker) -> list[Replica]:
    """Return one replica for every `group_size` consecutive learners. `local_worker` runs in this process."""
    replicas = []
    for index, ranks in enumerate(batched(learners.handles, group_size)):
        lock = asyncio.Lock()
        learners.sampling_locks.append(lock)
        sampler: Handle[Any] = await local_worker.create_object(f"sampler-group-{index}", SamplerGroup, ranks, lock)
        replicas.append(Replica(sampler, is_colocated=True))
    return replicas


def _get_token_ids(outputs: Mapping[int, object]) -> dict[int, list[int]]:
    return {
        request_id: output.token_ids for request_id, output in outputs.items() if isinstance(output, CompletionOutput)
    }
