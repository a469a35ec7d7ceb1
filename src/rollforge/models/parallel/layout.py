"""Locates one rank's shard within a full parameter, which is first split into slices and then sharded by FSDP2."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from rollforge.config.mesh import MeshShape
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.models.parallel.plan import Split
from rollforge.models.parallel.rank_group import RankGroup, partition_ranks

NO_SPLIT = Split(dim=0, count=1)


@dataclass(frozen=True)
class ShardLayout:
    """`split_group` divides a parameter along `split_dim`, and `shard_group` divides the rows of each slice."""

    full_shape: torch.Size
    split_dim: int
    split_group: RankGroup
    shard_group: RankGroup

    @classmethod
    def create(
        cls, full_shape: torch.Size, split: Split, world: ProcessGroupContext, mesh_shape: MeshShape
    ) -> "ShardLayout":
        """Return this rank's layout. All ranks must call this."""
        shard_group = RankGroup.create(world, mesh_shape.count_fsdp_shards(split.count), stride=split.count)
        return cls(full_shape, split.dim, RankGroup.create(world, split.count), shard_group)

    @property
    def offsets(self) -> tuple[int, int]:
        """The first row and the first column of this rank's shard in the full parameter."""
        start = self._split_range.start
        first_row = self.shard_group.get_slice(self._slice_row_count).start
        return (first_row, start) if self.split_dim else (start + first_row, 0)

    def select_slice(self, full_tensor: Tensor) -> Tensor:
        """Return a view of the slice of `full_tensor` that this rank computes with."""
        return full_tensor[:, self._split_range] if self.split_dim else full_tensor[self._split_range]

    def select_shard(self, sliced_tensor: Tensor) -> Tensor:
        """Return a view of the rows of `sliced_tensor` that this rank stores."""
        return sliced_tensor[self.shard_group.get_slice(self._slice_row_count)]

    def gather_shards(self, shard: Tensor) -> Tensor:
        """Return the full tensor, given this rank's `shard` of it. All ranks must call this."""
        sliced_tensor = self.shard_group.concatenate_slices(shard, self._slice_row_count)
        length = self.full_shape[self.split_dim]
        return self.split_group.concatenate_slices(sliced_tensor, length, self.split_dim).contiguous()

    @property
    def _split_range(self) -> slice:
        return self.split_group.get_slice(self.full_shape[self.split_dim])

    @property
    def _slice_row_count(self) -> int:
        return self.full_shape[0] if self.split_dim else self._split_range.stop - self._split_range.start


def make_fsdp_mesh(world: ProcessGroupContext, mesh_shape: MeshShape, split_count: int) -> Any:
    """Return the mesh of the ranks that hold the same one of `split_count` slices. All ranks must call this."""
    if split_count == 1 and mesh_shape.replicas == 1:
        return world.mesh["data"]
    device_type = world.device.torch_device.type
    shard_count = mesh_shape.count_fsdp_shards(split_count)
    shard_group = world.get_subgroup(partition_ranks(world.world_size, shard_count, split_count))
    if mesh_shape.replicas == 1:
        return DeviceMesh.from_group(shard_group, device_type)
    replica_group = world.get_subgroup(
        partition_ranks(world.world_size, mesh_shape.replicas, shard_count * split_count)
    )
    ranks = torch.arange(world.rank % split_count, world.world_size, split_count).view(mesh_shape.replicas, -1)
    return DeviceMesh.from_group([replica_group, shard_group], device_type, ranks, mesh_dim_names=("replica", "shard"))
