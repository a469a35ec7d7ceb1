"""The process group of a run's learners, and its collective operations."""

import os
from dataclasses import dataclass, field
from datetime import timedelta
from functools import cached_property, reduce
from itertools import pairwise
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor
from torch import distributed as dist

from rollforge.distributed.device import Device

_DEFAULT_TIMEOUT_SECONDS = 1800.0
_MAX_POINT_TO_POINT_BYTES = 2 << 20


@dataclass(frozen=True)
class ProcessGroupContext:
    """One rank's view of the data-parallel process group. The defaults describe a single process."""

    device: Device
    rank: int = 0
    world_size: int = 1
    mesh: Any = None  # a DeviceMesh whose one dimension is "data"
    timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS  # of a collective operation
    _subgroups: dict[tuple[tuple[int, ...], ...], Any] = field(default_factory=dict, compare=False, repr=False)

    def get_subgroup(self, rank_lists: list[list[int]]) -> Any:
        """Return this rank's process group, given `rank_lists` that partition the ranks. All ranks must call this."""
        if len(rank_lists) == 1:
            return self._group
        key = tuple(map(tuple, rank_lists))
        if key not in self._subgroups:
            timeout = timedelta(seconds=self.timeout_seconds)
            self._subgroups[key], _ = dist.new_subgroups_by_enumeration(rank_lists, timeout=timeout)
        return self._subgroups[key]

    def all_reduce_sum(self, tensor: Tensor) -> None:
        """Replace `tensor` in place with its sum over all ranks."""
        if self.world_size == 1:
            return
        if not self.device.is_cpu or tensor.nbytes * (self.world_size - 1) > _MAX_POINT_TO_POINT_BYTES:
            dist.all_reduce(tensor, group=self._group)
            return
        # Gloo's ring all-reduce takes many round trips. Sending a small tensor to every peer takes one.
        rank_tensors = [tensor if rank == self.rank else torch.empty_like(tensor) for rank in range(self.world_size)]
        peer_ranks = [rank for rank in range(self.world_size) if rank != self.rank]
        receives = [self._group.recv([rank_tensors[rank]], rank, 0) for rank in peer_ranks]
        for work in [*receives, *(self._group.send([tensor], rank, 0) for rank in peer_ranks)]:
            work.wait()
        torch.add(
            reduce(torch.add, rank_tensors[:-1]), rank_tensors[-1], out=tensor
        )  # in rank order, for identical rounding

    @cached_property
    def _group(self) -> Any:
        return self.mesh.get_group("data")

    def all_gather(self, values: list[float]) -> Tensor:
        """Return every rank's `values` as a float64 tensor, [world_size, len(values)]."""
        table = torch.zeros(self.world_size, len(values), dtype=torch.float64, device=self.device.torch_device)
        table[self.rank] = table.new_tensor(values)
        self.all_reduce_sum(table)
        return table

    def all_reduce_max(self, value: int) -> int:
        """Return the maximum of `value` over all ranks. It also acts as a barrier."""
        return int(self.all_gather([value]).max())

    def count_collectives(self) -> int:
        """Return a counter that increases with every collective operation of this rank."""
        return 0 if self.world_size == 1 else int(self._group._get_sequence_number_for_group())

    def get_local_rows(self, row_count: int) -> slice:
        """Return this rank's slice of a batch of `row_count` rows."""
        return partition_rows(row_count, self.world_size)[self.rank]


def partition_rows(row_count: int, world_size: int) -> list[slice]:
    """Split `row_count` rows into `world_size` contiguous slices whose lengths differ by at most 1."""
    return [slice(*pair) for pair in pairwise(-(-row_count * rank // world_size) for rank in range(world_size + 1))]


def select_network_interface(local_address: str) -> None:
    """Make gloo and NCCL use the interface that has `local_address`, unless the user has chosen one."""
    for name, addresses in psutil.net_if_addrs().items():
        if any(address.address == local_address for address in addresses):  # the backends default to the hostname's
            os.environ.setdefault("GLOO_SOCKET_IFNAME", name)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", name)


def init_process_group(
    device: Device,
    rank: int,
    world_size: int,
    rendezvous_file: Path,
    local_address: str,
    timeout_seconds: float = _DEFAULT_TIMEOUT_SECONDS,
) -> ProcessGroupContext:
    """Join the process group through `rendezvous_file`, on the network interface that has `local_address`.

    PyTorch's TCP store is not used, because it listens on all interfaces and makes reverse DNS lookups.
    """
    from torch.distributed.device_mesh import init_device_mesh

    select_network_interface(local_address)
    if not device.is_cpu:
        torch.cuda.set_device(device.torch_device.index or 0)
    store = dist.FileStore(str(rendezvous_file), world_size)  # type: ignore[attr-defined]
    dist.init_process_group(
        "gloo" if device.is_cpu else "nccl",
        store=store,
        rank=rank,
        world_size=world_size,
        timeout=timedelta(seconds=timeout_seconds),
    )
    return ProcessGroupContext(
        device,
        rank,
        world_size,
        init_device_mesh(device.torch_device.type, (world_size,), mesh_dim_names=("data",)),
        timeout_seconds,
    )
