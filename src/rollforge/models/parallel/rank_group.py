"""Differentiable collectives within a group of ranks.

Each backward pass is the exact adjoint of its forward pass, so all ranks together differentiate the sum of their
losses. A parameter's gradient is then always the sum over the ranks that hold it, and no layer needs a special rule.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch import distributed as dist
from torch.autograd import Function

from rollforge.distributed.process_group import ProcessGroupContext


@dataclass(frozen=True)
class RankGroup:
    """One rank's view of a group. All its ranks must make the same calls, in the same order."""

    device: torch.device
    index: int = 0  # of this rank within the group
    size: int = 1
    process_group: Any = None

    @classmethod
    def create(cls, world: ProcessGroupContext, size: int, stride: int = 1) -> "RankGroup":
        """Divide `world` into groups of `size` ranks that are `stride` apart, and return this rank's group."""
        if size == 1:
            return cls(world.device.torch_device)
        process_group = world.get_subgroup(partition_ranks(world.world_size, size, stride))
        return cls(world.device.torch_device, world.rank // stride % size, size, process_group)

    def get_slice(self, length: int) -> slice:
        """Return this rank's part of `length` items. The last parts may be shorter, as in FSDP2."""
        part_length = -(-length // self.size)
        return slice(min(self.index * part_length, length), min((self.index + 1) * part_length, length))

    def all_reduce(self, tensor: Tensor) -> Tensor:
        """Return the sum of `tensor` over the group."""
        return tensor if self.size == 1 else _AllReduce.apply(tensor, self.process_group)

    def all_reduce_min(self, value: int) -> int:
        """Return the minimum of `value` over the group."""
        return int(self.all_gather(torch.tensor(value, device=self.device)).min())

    def all_to_all(
        self, tensor: Tensor, send_counts: list[int] | None = None, receive_counts: list[int] | None = None
    ) -> Tensor:
        """Send each rank its rows of `tensor`, and return the received rows. Without counts, all parts are equal."""
        return tensor if self.size == 1 else _AllToAll.apply(tensor, send_counts, receive_counts, self.process_group)

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Return every rank's `tensor`, [size, *tensor.shape]."""
        return self.all_to_all(tensor.expand(self.size, *tensor.shape))

    def select_rows(self, tensor: Tensor) -> Tensor:
        """Return this rank's rows of `tensor`, which is padded with its last row so that all ranks get equally many."""
        if self.size == 1:
            return tensor
        row_count = -(-len(tensor) // self.size)
        rows = tensor[self.get_slice(len(tensor))]
        return torch.cat([rows, tensor[-1:].expand(row_count - len(rows), *tensor.shape[1:])])

    def concatenate_slices(self, tensor: Tensor, length: int, dim: int = 0) -> Tensor:
        """Return the full tensor of `length` along `dim`, given this rank's `get_slice` or `select_rows` of it."""
        if self.size == 1:
            return tensor
        padded = pad_with_zeros(tensor, -(-length // self.size), dim)
        return self.all_gather(padded).movedim(0, dim).flatten(dim, dim + 1).narrow(dim, 0, length)


def partition_ranks(world_size: int, group_size: int, stride: int) -> list[list[int]]:
    """Return the groups of `group_size` ranks that are `stride` apart."""
    span = group_size * stride
    return [list(range(first, first + span, stride)) for first in range(world_size) if first % span < stride]


def pad_with_zeros(tensor: Tensor, length: int, dim: int = 0) -> Tensor:
    """Return `tensor`, extended with zeros to `length` along `dim`."""
    shape = list(tensor.shape)
    shape[dim] = length - shape[dim]
    return torch.cat([tensor, tensor.new_zeros(shape)], dim) if shape[dim] else tensor


def _sum_over_ranks(tensor: Tensor, process_group: Any) -> Tensor:
    total = tensor.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=process_group)
    return total


class _AllReduce(Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, process_group: Any) -> Tensor:
        ctx.process_group = process_group
        return _sum_over_ranks(tensor, process_group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _sum_over_ranks(gradient, ctx.process_group), None


def _exchange_rows(
    tensor: Tensor, send_counts: list[int] | None, receive_counts: list[int] | None, process_group: Any
) -> Tensor:
    received = tensor.new_empty(sum(receive_counts) if receive_counts else len(tensor), *tensor.shape[1:])
    dist.all_to_all_single(received, tensor.contiguous(), receive_counts, send_counts, group=process_group)
    return received


class _AllToAll(Function):
    @staticmethod
    def forward(
        ctx: Any, tensor: Tensor, send_counts: list[int] | None, receive_counts: list[int] | None, process_group: Any
    ) -> Tensor:
        ctx.reverse_arguments = (receive_counts, send_counts, process_group)
        return _exchange_rows(tensor, send_counts, receive_counts, process_group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _exchange_rows(gradient, *ctx.reverse_arguments), None, None, None
