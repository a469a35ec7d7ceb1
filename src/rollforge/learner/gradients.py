"""Reduces a phase's gradients and metrics across ranks.

Gradients start as zeros, not None, so that a parameter that a batch does not reach gets the same update at any world
size. A metric is summed over the ranks, unless its name ends in `_max`.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.distributed.shared_memory import SharedMemoryAllReduce
from rollforge.learner.objective import MetricSums
from rollforge.learner.optimizer import allocate_zeros_like

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState

_MAX_PERSISTENT_BUFFER_BYTES = 64 << 20
_MAX_METRIC_COUNT = 16


class ReplicatedGradients:
    """The gradients of a replicated network, in one flat buffer that is all-reduced together with the metrics.

    A large network on a single device has no buffer. It frees its gradients after each update, so that the sampler can
    use the memory.
    """

    def __init__(self, network: nn.Module, process_group: ProcessGroupContext) -> None:
        self._process_group = process_group
        self._buffer: Tensor | None = None
        self._views: list[Tensor] = []
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        self.weights = [parameter.detach() for parameter in self._parameters]
        if (
            process_group.world_size > 1
            or sum(weight.nbytes for weight in self.weights) <= _MAX_PERSISTENT_BUFFER_BYTES
        ):
            sizes = [weight.numel() for weight in self.weights]
            self._buffer = self.weights[0].new_zeros(sum(sizes) + process_group.world_size * _MAX_METRIC_COUNT)
            *segments, metric_segment = self._buffer.split([*sizes, process_group.world_size * _MAX_METRIC_COUNT])
            self._views = [segment.view_as(weight) for segment, weight in zip(segments, self.weights, strict=True)]
            self._metrics = metric_segment.view(process_group.world_size, -1)
            self._communicator = SharedMemoryAllReduce.try_create(process_group, self._buffer) or process_group

    def begin_update(self) -> None:
        """Set every trainable parameter's `.grad` to zeros."""
        if self._buffer is not None:
            self._buffer.zero_()
            if self._parameters[0].grad is self._views[0]:
                return
        self._gradients = self._views or allocate_zeros_like(self.weights)
        for parameter, tensor in zip(self._parameters, self._gradients, strict=True):
            parameter.grad = tensor

    def continue_update(self) -> None:
        """Keep the gradients, so that another backward pass adds to them."""
        assert self._process_group.world_size == 1, "a second all-reduce would count the first gradients again"

    def all_reduce(self, local_metrics: MetricSums) -> tuple[list[Tensor], MetricSums]:
        """Return the gradients and the metrics, both reduced across ranks."""
        if self._process_group.world_size == 1 or self._buffer is None:
            return self._gradients, local_metrics
        for index, name in enumerate(sorted(local_metrics)):
            self._metrics[self._process_group.rank, index] = local_metrics[name]
        self._communicator.all_reduce_sum(self._buffer)
        return self._gradients, _reduce_metrics(local_metrics, self._metrics)

    def compute_norm(self, gradients: list[Tensor]) -> float:
        """Return the L2 norm over all `gradients`."""
        return float(nn.utils.get_total_norm(gradients, foreach=True))

    def end_update(self) -> None:
        """Free the gradients, unless they are views of the persistent buffer."""
        if self._buffer is None:
            self._gradients = []
            for parameter in self._parameters:
                parameter.grad = None


class ShardedGradients:
    """The gradients of an FSDP2-sharded network. `weights` holds this rank's shards of the trainable parameters."""

    def __init__(self, sharding: "FsdpState") -> None:
        self._sharding = sharding
        self._shards: list[Any] = [shard for shard in sharding.shards.values() if shard.requires_grad]
        self.weights = [
            sharding.get_local_shard(name) for name, shard in sharding.shards.items() if shard.requires_grad
        ]

    def begin_update(self) -> None:
        """Prepare the weights and gradients for the backward passes of one update."""
        self._sharding.begin_update()

    def continue_update(self) -> None:
        """Prepare for another backward pass, whose reduce-scatter adds to the shards' gradients."""
        self._sharding.begin_update()

    def all_reduce(self, local_metrics: MetricSums) -> tuple[list[Tensor], MetricSums]:
        """Return this rank's shards of the reduce-scattered gradients, and the metrics reduced across ranks."""
        from rollforge.models.fsdp import get_local_tensor

        self._sharding.reduce_gradients()
        pairs = zip(self._shards, self.weights, strict=True)
        gradients = [
            torch.zeros_like(weight) if shard.grad is None else get_local_tensor(shard.grad) for shard, weight in pairs
        ]
        table = self._sharding.process_group.all_gather([float(local_metrics[name]) for name in sorted(local_metrics)])
        return gradients, _reduce_metrics(local_metrics, table[:: self._sharding.mesh_shape.batch_group_size])

    def compute_norm(self, gradients: list[Tensor]) -> float:
        """Return the L2 norm of the full gradient, given this rank's shards. All ranks must call this."""
        norms = self._sharding.process_group.all_gather([float(nn.utils.get_total_norm(gradients, foreach=True))])
        return float(norms[: self._sharding.mesh_shape.count_fsdp_shards()].norm())  # over the first model replica

    def end_update(self) -> None:
        """Free the sharded gradients."""
        for shard in self._shards:
            shard.grad = None


def _reduce_metrics(local_metrics: MetricSums, table: Tensor) -> MetricSums:
    """Reduce `table`, [world_size, metrics] with columns in sorted name order, to one value per metric."""
    if not local_metrics:
        return local_metrics
    sums = table.sum(0).unbind()
    names = sorted(local_metrics)
    return {
        name: table[:, names.index(name)].max() if name.endswith("_max") else sums[names.index(name)]
        for name in local_metrics
    }
