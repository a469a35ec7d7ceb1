"""The settings that arrange a language model's learners in a device mesh."""

import math
from dataclasses import dataclass
from typing import Annotated, Self

from pydantic import model_validator

from rollforge.config.base import Count, MutableOnResume, define_setting
from rollforge.config.job import LoopSettings


@dataclass(frozen=True)
class MeshShape:
    """The sizes of a device mesh. Ranks are ordered as [replicas, data, context, tensor], with tensor innermost.

    `expert` is not a further dimension: each run of that many consecutive ranks holds one set of the experts.
    """

    world_size: int = 1
    tensor: int = 1
    context: int = 1
    expert: int = 1
    replicas: int = 1

    @property
    def batch_group_size(self) -> int:
        """The number of consecutive ranks that train on the same local batch."""
        return self.tensor * self.context

    @property
    def data_parallel_size(self) -> int:
        """The number of local batches in a minibatch."""
        return self.world_size // self.batch_group_size

    @property
    def sampler_group_size(self) -> int:
        """The number of consecutive ranks whose gathered weights together make one model."""
        return math.lcm(self.tensor, self.expert)

    @property
    def is_model_parallel(self) -> bool:
        """Whether a forward pass exchanges activations between ranks."""
        return max(self.tensor, self.context, self.expert) > 1

    def format_sizes(self) -> str:
        """Return the size of each dimension, for a message."""
        return (
            f"data {self.data_parallel_size}, tensor {self.tensor}, context {self.context}, expert {self.expert}, "
            f"model replicas {self.replicas}"
        )

    def count_fsdp_shards(self, split_count: int = 1) -> int:
        """Return the number of ranks over which FSDP2 shards each of the `split_count` slices of a parameter."""
        return self.world_size // (self.replicas * split_count)

    def find_error(self) -> str | None:
        """Return the reason why these sizes do not form a mesh, or None if they do."""
        products = {
            "model_replicas * tensor_parallel * context_parallel": (self.replicas, self.tensor, self.context),
            "model_replicas * expert_parallel": (self.replicas, self.expert),
        }
        for names, sizes in products.items():
            if self.world_size % math.prod(sizes):
                return (
                    f"learners is {self.world_size}, but should be a multiple of {names}, which is "
                    f"{' * '.join(map(str, sizes))} = {math.prod(sizes)}"
                )
        return None


class MeshSettings(LoopSettings):
    """The settings of tensor, context and expert parallelism. They change results only by rounding."""

    tensor_parallel: Annotated[Count, MutableOnResume] = define_setting(
        1, "Number of learners over which attention heads, dense MLPs and the vocabulary are split."
    )
    context_parallel: Annotated[Count, MutableOnResume] = define_setting(
        1, "Number of learners over which the tokens of a micro-batch are split, for long sequences."
    )
    expert_parallel: Annotated[Count, MutableOnResume] = define_setting(
        1, "Number of learners over which the experts of a mixture-of-experts model are split."
    )
    model_replicas: Annotated[Count, MutableOnResume] = define_setting(
        1, "Number of copies of the sharded weights and optimizer state. One per node keeps all-gathers within nodes."
    )

    @property
    def mesh_shape(self) -> MeshShape:
        """The arrangement of the `learners` ranks."""
        return MeshShape(
            world_size=self.learners,
            tensor=self.tensor_parallel,
            context=self.context_parallel,
            expert=self.expert_parallel,
            replicas=self.model_replicas,
        )

    @model_validator(mode="after")
    def _validate_mesh(self) -> Self:
        if error_message := self.mesh_shape.find_error():
            raise ValueError(error_message)
        return self
