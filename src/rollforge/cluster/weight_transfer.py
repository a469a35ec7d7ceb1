"""Coordinates transfers of weights. Chunks go directly from learners to samplers, and this process only orders them."""

import uuid
from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollforge.cluster.worker import Handle, gather_collective
from rollforge.distributed.broadcast_group import BroadcastMember, BroadcastRank
from rollforge.errors import MissingWeightsError, WorkerLostError
from rollforge.inference.weight_receiver import WeightReceiver
from rollforge.inference.weight_sender import TransferPlan, Transport, WeightSender
from rollforge.inference.weight_transfer.chunks import Chunk

type Receiver = Handle[WeightReceiver]
type TransferFailure = WorkerLostError | MissingWeightsError


class TransferCoordinator:
    """Sends the weights from `senders`, one on each learner. Only one transfer may run at a time."""

    def __init__(
        self,
        senders: Sequence[Handle[WeightSender]],
        *,
        transport: Transport | None,
        for_vllm: bool,
        dtype_name: str | None,
        rendezvous_directory: Path,
        timeout: float,
    ) -> None:
        """Without `transport`, a sampler uses shared memory if its node has a learner, and otherwise a collective."""
        self._senders = senders
        self._transport = transport
        self._plan = TransferPlan(frozenset(), for_vllm, dtype_name, uses_deltas=transport == "delta")
        self._rendezvous_directory = rendezvous_directory
        self._timeout = timeout
        self._group_members: list[Handle[Any]] = []
        self._failures: dict[Receiver, TransferFailure] = {}

    async def transfer_weights(self, receivers: Sequence[Receiver]) -> dict[Receiver, TransferFailure]:
        """Send the current weights to `receivers`, and return the error of each that did not get them.

        Raise WorkerLostError if a learner is lost.
        """
        self._failures = {}
        routes = {receiver: self._choose_route(receiver) for receiver in receivers}
        await self._form_broadcast_group([receiver for receiver in receivers if routes[receiver][0] == "collective"])
        plans = [
            replace(
                self._plan, transports=frozenset(transport for transport, source in routes.values() if source == rank)
            )
            for rank in range(len(self._senders))
        ]
        (manifest, history_version), *_ = await self._call_senders(WeightSender.begin_transfer, plans)
        base_versions = await self._call_receivers(
            routes, lambda receiver: receiver.call_method(WeightReceiver.begin_transfer, manifest)
        )
        is_full_delta = history_version is None or any(version != history_version for version in base_versions)
        try:
            await self._stream_chunks(routes, is_full_delta)
        except MissingWeightsError as error:
            await self._dissolve_broadcast_group()
            return dict.fromkeys(receivers, error) | self._failures
        await self._call_receivers(routes, lambda receiver: receiver.call_method(WeightReceiver.finish_transfer))
        return self._failures

    def _choose_route(self, receiver: Receiver) -> tuple[Transport, int]:
        """Return the transport of `receiver`, and the rank of the learner that sends to it."""
        if self._transport:
            return self._transport, 0
        node_ids = [sender.worker.node_id for sender in self._senders]
        if receiver.worker.node_id in node_ids:
            return "shared_memory", node_ids.index(receiver.worker.node_id)
        return "collective", 0

    async def _stream_chunks(self, routes: Mapping[Receiver, tuple[Transport, int]], is_full_delta: bool) -> None:
        """Have the receivers load each chunk while the learners pack the next."""

        def pack_chunks() -> Awaitable[list[Any]]:
            return self._call_senders(WeightSender.pack_next_chunk, [is_full_delta] * len(self._senders))

        def load_chunk(receiver: Receiver) -> Awaitable[None]:
            transport, source_rank = routes[receiver]
            chunk: Chunk = chunks_by_rank[source_rank]
            return receiver.call_method(
                WeightReceiver.load_chunk, chunk if transport == "shared_memory" else replace(chunk, shared_path=None)
            )

        chunks_by_rank = await pack_chunks()
        while any(chunks_by_rank):
            _, chunks_by_rank = await gather_collective([self._call_receivers(routes, load_chunk), pack_chunks()])

    async def _call_senders(self, method: Callable[..., Any], arguments_by_rank: Sequence[Any]) -> list[Any]:
        pairs = zip(self._senders, arguments_by_rank, strict=True)
        return await gather_collective([sender.call_method(method, value) for sender, value in pairs], self._timeout)

    async def _call_receivers(self, receivers: Any, call: Callable[[Any], Awaitable[Any]]) -> list[Any]:
        """Run `call` on each of `receivers` that has not failed, and return the results. Record new failures."""

        async def call_receiver(receiver: Receiver) -> Any:
            try:
                return await call(receiver)
            except (WorkerLostError, MissingWeightsError) as error:
                self._failures[receiver] = error
                if receiver in self._group_members:  # the others would wait for it
                    await self._dissolve_broadcast_group()
                return None

        remaining = [receiver for receiver in receivers if receiver not in self._failures]
        return await gather_collective(map(call_receiver, remaining)) if remaining else []

    async def _form_broadcast_group(self, receivers: Sequence[Receiver]) -> None:
        """Connect the first learner with `receivers`, unless they are already the group's members."""
        members: list[Handle[Any]] = [self._senders[0], *receivers]
        if not receivers or members == self._group_members:
            return
        self._group_members = members
        rendezvous_file = self._rendezvous_directory / f"broadcast-{uuid.uuid4().hex}"

        async def join_group(member: Handle[BroadcastMember]) -> None:
            address = await member.worker.get_address()
            rank = BroadcastRank(members.index(member), len(members), rendezvous_file, address)
            await member.call_method(BroadcastMember.join_broadcast_group, rank)

        await self._call_receivers(members, join_group)
        self._failures.pop(members[0], None)  # if the learner is lost, the next call reports it

    async def _dissolve_broadcast_group(self) -> None:
        async def leave_group(member: Handle[BroadcastMember]) -> None:
            with suppress(WorkerLostError):
                await member.call_method(BroadcastMember.leave_broadcast_group)

        members = [member for member in self._group_members if member not in self._failures]
        self._group_members = []
        if members:
            await gather_collective(map(leave_group, members))
