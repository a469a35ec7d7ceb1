"""Broadcasts from one learner to samplers, in a process group of their own. Losing a sampler breaks only this group."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist

from rollforge.distributed.process_group import select_network_interface
from rollforge.errors import MissingWeightsError

_TIMEOUT = timedelta(minutes=5)  # a lost member is detected sooner, and the group is then dissolved
_POLL_INTERVAL_SECONDS = 0.0005


@dataclass(frozen=True)
class BroadcastRank:
    """One member's position in a broadcast group. Rank 0 sends."""

    rank: int
    world_size: int
    rendezvous_file: Path
    local_address: str


class BroadcastMember:
    """The base class of an object that sends or receives broadcasts on `torch_device`, with gloo or NCCL.

    No method blocks the event loop, so `leave_broadcast_group` can always interrupt one that waits for a lost member.
    """

    def __init__(self, torch_device: torch.device) -> None:
        self.torch_device = torch_device
        self._rank: BroadcastRank | None = None
        self._group: Any = None
        self._last_work: Any = None
        self._broken_groups: list[Any] = []

    async def join_broadcast_group(self, rank: BroadcastRank) -> None:
        """Leave the current group, and wait until all members have joined the new one."""
        self.leave_broadcast_group()
        self._rank = rank
        select_network_interface(rank.local_address)
        connection = asyncio.ensure_future(asyncio.to_thread(self._connect_members, rank))
        await self._wait_until(connection.done)
        try:
            self._group = connection.result()
        except RuntimeError as error:
            raise MissingWeightsError(f"The group that broadcasts the weights did not form: {error}") from error

    def leave_broadcast_group(self) -> None:
        """Leave the group. A call that is waiting for it raises MissingWeightsError."""
        if self._last_work and not self._last_work.is_completed():
            self._broken_groups.append(self._group)  # gloo's destructor would wait for the timeout
            if self.torch_device.type == "cuda":
                self._group.abort()
        self._rank = None
        self._group = None
        self._last_work = None

    def start_broadcast(self, data: Tensor) -> Any:
        """Start sending `data` on rank 0, or receiving into it on another rank. Return the work to wait for."""
        if self._group is None:
            raise MissingWeightsError("The group that broadcasts the weights has lost a member.")
        self._last_work = self._group.broadcast([data])
        return self._last_work

    async def wait_for_broadcast(self, work: Any) -> None:
        """Wait until `work`, from `start_broadcast`, has finished. Raise MissingWeightsError if it fails."""
        await self._wait_until(work.is_completed)
        try:
            work.wait()
        except RuntimeError as error:
            raise MissingWeightsError(f"A broadcast of the weights failed: {error}") from error

    async def _wait_until(self, is_done: Callable[[], bool]) -> None:
        rank = self._rank
        while rank and self._rank is rank:
            if is_done():
                return
            await asyncio.sleep(_POLL_INTERVAL_SECONDS)
        raise MissingWeightsError("The group that broadcasts the weights has lost a member.")

    def _connect_members(self, rank: BroadcastRank) -> Any:
        backends: Any = dist
        store = backends.FileStore(str(rank.rendezvous_file), rank.world_size)
        if self.torch_device.type == "cpu":
            return backends.ProcessGroupGloo(store, rank.rank, rank.world_size, _TIMEOUT)
        torch.cuda.set_device(self.torch_device.index or 0)
        group = backends.ProcessGroupNCCL(store, rank.rank, rank.world_size, _TIMEOUT)
        group.broadcast([torch.zeros(1, device=self.torch_device)]).wait()  # NCCL connects in the first call
        return group
