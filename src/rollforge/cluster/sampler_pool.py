"""One interface to a run's samplers. Weights change only between requests, so a completion has one weight version."""

import asyncio
import random
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

from rollforge.cluster.worker import Handle, Worker, gather_collective
from rollforge.errors import MissingWeightsError, RecoverableError, RollforgeError, WorkerLostError
from rollforge.types import CompletionOutput, SampleRequest

_MAX_AFFINITY_ENTRIES = 100_000
_MAX_CONSECUTIVE_RESTARTS = 3


class HostedSampler(Protocol):
    """The methods that `SamplerPool` requires of a replica."""

    async def sample_many(self, requests: Sequence[SampleRequest], /) -> Sequence[CompletionOutput | Exception]:
        """Return a completion for each request, or the error with which it was rejected."""

    def clear_prefix_cache(self) -> None:
        """Forget the prefixes of earlier requests, if they could change the rounding of a reproducible run."""


@dataclass(eq=False)
class Replica:
    """One sampler, with its load and its restart state."""

    sampler: Handle[HostedSampler]
    replace: Callable[[Worker], Awaitable[Handle[HostedSampler]]] | None = None  # restarts a lost worker, if possible
    is_colocated: bool = False  # if so, losing it means losing a learner
    in_flight_count: int = 0
    failure_count: int = 0
    generation: int = 0  # incremented by each recovery
    pending_requests: list[tuple[SampleRequest, asyncio.Future[Any]]] = field(default_factory=list)
    restart_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class SamplerPool:
    """A `Sampler` that balances requests over `replicas`, and restarts or removes a replica that is lost."""

    def __init__(self, replicas: Sequence[Replica], log_warning: Callable[[str], None]) -> None:
        self.replicas = list(replicas)
        self._log_warning = log_warning
        self._episode_affinity: OrderedDict[int | None, Replica] = OrderedDict()
        # Set if the replicas have their own weights. It returns the error of each replica that did not get them.
        self.send_weights: Callable[[Sequence[Replica]], Awaitable[Mapping[Replica, RollforgeError]]] | None = None
        self._recoveries: set[asyncio.Task[None]] = set()
        self._is_accepting = asyncio.Event()
        self._is_idle = asyncio.Event()
        self._in_flight_count = 0
        self._senders: set[asyncio.Task[None]] = set()
        self._is_accepting.set()

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Return the completion for `request`. Wait while the pool is paused, and resend if the replica is lost."""
        while not self._is_accepting.is_set():
            await self._is_accepting.wait()
        self._in_flight_count += 1
        try:
            submit = self._submit_external_request if request.is_external else self._submit_request
            outcome = None
            while outcome is None:  # None means that the replica was lost
                outcome = await submit(request)
        finally:
            self._in_flight_count -= 1
            if not self._in_flight_count:
                self._is_idle.set()
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    async def pause_sampling(self) -> None:
        """Block new requests, and wait until those in flight have finished."""
        self._is_accepting.clear()
        while self._in_flight_count:
            self._is_idle.clear()
            await self._is_idle.wait()

    async def resume_sampling(self) -> None:
        """Unblock the requests that `pause_sampling` blocked."""
        self._is_accepting.set()

    async def update_replicas(self) -> None:
        """Send the current weights to every replica. The pool must be paused."""
        assert self.send_weights
        await asyncio.gather(*self._recoveries)
        failures = await self.send_weights(list(self.replicas))
        for replica, error in failures.items():
            await self._recover_replica(replica, replica.generation, error)

    async def clear_prefix_caches(self) -> None:
        """Clear the prefix cache of every replica."""
        await gather_collective(
            [
                self._call_replica(replica, lambda sampler: sampler.call_method(HostedSampler.clear_prefix_cache))
                for replica in self.replicas
            ]
        )

    def _select_replica(self, request: SampleRequest) -> Replica:
        """Return the replica for `request`.

        Prefer the replica with the episode's KV cache, then one with the same prompt queued, then the least loaded.
        """
        if len(self.replicas) == 1:
            return self.replicas[0]
        same_prompt_replicas = (
            candidate
            for candidate in self.replicas
            if candidate.pending_requests and _has_same_prompt(candidate.pending_requests[-1][0], request)
        )
        if (replica := self._episode_affinity.pop(request.episode, None)) is None or replica not in self.replicas:
            replica = next(same_prompt_replicas, None) or min(
                self.replicas, key=lambda candidate: candidate.in_flight_count
            )
        if request.episode is not None:
            self._episode_affinity[request.episode] = replica
        if len(self._episode_affinity) > _MAX_AFFINITY_ENTRIES:
            self._episode_affinity.popitem(last=False)
        return replica

    async def _submit_external_request(self, request: SampleRequest) -> CompletionOutput | Exception | None:
        """Send `request` alone to a random replica, without affecting the routing of training requests."""
        replica = random.SystemRandom().choice(self.replicas)
        sent_request = replace(request, on_tokens=None) if replica.sampler.worker.is_remote else request
        outcomes = await self._sample_batch_on_replica(replica, [sent_request])
        return outcomes[0] if outcomes else None

    async def _submit_request(self, request: SampleRequest) -> CompletionOutput | Exception | None:
        """Queue `request`. Requests are batched per event loop iteration, so batches do not depend on timing."""
        replica = self._select_replica(request)
        future: asyncio.Future[CompletionOutput | Exception | None] = asyncio.get_running_loop().create_future()
        if not replica.pending_requests:
            sender = asyncio.create_task(self._flush_requests(replica))
            self._senders.add(sender)
            sender.add_done_callback(self._senders.discard)
        replica.pending_requests.append((request, future))
        replica.in_flight_count += 1
        try:
            return await future
        finally:
            replica.in_flight_count -= 1

    async def _flush_requests(self, replica: Replica) -> None:
        """Send the replica's pending requests, as one batch if it is remote, and resolve their futures."""

        async def send_batch(pairs: list[tuple[SampleRequest, asyncio.Future[Any]]]) -> None:
            if len(pairs) == 1 and (task := asyncio.current_task()):  # cancelling makes the engine abort the request
                pairs[0][1].add_done_callback(lambda _: task.cancel())
            outcomes: Sequence[CompletionOutput | Exception | None] | None
            try:
                outcomes = await self._sample_batch_on_replica(replica, [request for request, _ in pairs])
            except Exception as error:
                outcomes = [error] * len(pairs)
            if not outcomes:  # the replica was lost
                outcomes = [None] * len(pairs)
            for (_, future), outcome in zip(pairs, outcomes, strict=True):
                if not future.done():
                    future.set_result(outcome)

        pairs = replica.pending_requests
        replica.pending_requests = []
        batches = [pairs] if replica.sampler.worker.is_remote else [[pair] for pair in pairs]
        await asyncio.gather(*map(send_batch, batches), return_exceptions=True)

    async def _sample_batch_on_replica(
        self, replica: Replica, requests: list[SampleRequest]
    ) -> Sequence[CompletionOutput | Exception] | None:
        """Return the outcome of each request, or None if `replica` was lost."""
        outcomes = await self._call_replica(
            replica, lambda sampler: sampler.call_method(HostedSampler.sample_many, requests)
        )
        if outcomes is not None:
            replica.failure_count = 0
        return outcomes

    async def _call_replica[Result](
        self, replica: Replica, operation: Callable[[Handle[HostedSampler]], Awaitable[Result]]
    ) -> Result | None:
        """Run `operation` on the sampler of `replica`. If it was lost, restart or remove it and return None."""
        async with replica.restart_lock:
            sampler = replica.sampler
            generation = replica.generation
        if replica not in self.replicas:
            return None
        try:
            return await operation(sampler)
        except (WorkerLostError, MissingWeightsError) as error:
            recovery = asyncio.create_task(self._recover_replica(replica, generation, error))
        self._recoveries.add(recovery)
        recovery.add_done_callback(self._recoveries.discard)
        await asyncio.shield(recovery)  # cancelling one request must not leave the replica with partial weights
        return None

    async def _recover_replica(self, replica: Replica, generation: int, error: RollforgeError) -> None:
        """Bring `replica` back after `error`, unless another task has done so since `generation`."""
        async with replica.restart_lock:
            if replica.generation == generation and replica in self.replicas:
                await self._restore_replica(replica, error)
                replica.generation += 1

    async def _restore_replica(self, replica: Replica, error: RollforgeError) -> None:
        """Resend the weights to `replica`, replacing it if it is lost, or else remove it.

        Raise RecoverableError if no replica is left, and WorkerLostError if a learner is lost.
        """
        resend_count = 0
        while True:
            if isinstance(error, MissingWeightsError) and resend_count <= _MAX_CONSECUTIVE_RESTARTS:
                resend_count += 1
            elif replica.is_colocated:
                raise error
            elif replica.replace and replica.failure_count < _MAX_CONSECUTIVE_RESTARTS:
                replica.failure_count += 1
                self._log_warning(f"{error}\nIt is being replaced, and its requests will be sent again.")
                try:
                    replica.sampler = await replica.replace(replica.sampler.worker)
                except WorkerLostError as restart_error:
                    error = restart_error
                    continue
                except RecoverableError as placement_error:
                    error = WorkerLostError(f"{error}\n{placement_error}")
                    break
            else:
                break
            assert self.send_weights
            if not (failures := await self.send_weights([replica])):
                return
            error = failures[replica]
        if self.replicas == [replica]:
            replica.failure_count = _MAX_CONSECUTIVE_RESTARTS
            raise RecoverableError(f"{error}\nRerun the same command to resume the run.")
        self.replicas.remove(replica)
        self._log_warning(f"{error}\nThe other samplers take over.")


def _has_same_prompt(first: SampleRequest, second: SampleRequest) -> bool:
    return first.prompt_ids == second.prompt_ids and first.images == second.images
