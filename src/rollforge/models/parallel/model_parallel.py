"""The groups of ranks that run one network together, and the steps of a forward pass that involve them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from rollforge.config.mesh import MeshShape
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.models.attention import AttentionMetadata
from rollforge.models.parallel.context import UlyssesAttention
from rollforge.models.parallel.experts import ExpertDispatcher
from rollforge.models.parallel.plan import find_expert_modules
from rollforge.models.parallel.rank_group import RankGroup
from rollforge.models.parallel.tensor import install_tensor_hooks, select_split_logprobs


class ModelParallel:
    """The tensor, context and expert parallelism of one network. `FsdpState` slices and holds its parameters.

    The ranks of a `batch_group` receive the same sequences, and all compute the same values and the same loss.
    """

    def __init__(self, network: Any, world: ProcessGroupContext, mesh_shape: MeshShape) -> None:
        """Install the hooks on `network`, whose parameters must still be whole. All ranks must call this."""
        expert_modules = find_expert_modules(network)
        self.tensor_group = RankGroup.create(world, mesh_shape.tensor)
        self.context_group = RankGroup.create(world, mesh_shape.context, stride=mesh_shape.tensor)
        self.expert_group = RankGroup.create(world, mesh_shape.expert if expert_modules else 1)
        self.batch_group = RankGroup.create(world, mesh_shape.batch_group_size)
        self.sampler_group = RankGroup.create(world, mesh_shape.sampler_group_size)
        self.is_sampling = False
        head = network.get_output_embeddings() or network.get_input_embeddings()
        self.vocab_size = len(head.weight)
        if mesh_shape.tensor > 1:
            install_tensor_hooks(network, self.tensor_group)
        if mesh_shape.sampler_group_size > 1:
            for module in expert_modules:
                ExpertDispatcher(module, self)

    @contextmanager
    def use_sampling_mode(self) -> Iterator[None]:
        """Return a context in which all ranks of `sampler_group` run the same tokens, without gradients."""
        self.is_sampling = True
        try:
            yield
        finally:
            self.is_sampling = False

    def select_local_tokens(self, tensor: Tensor) -> Tensor:
        """Return the rows of `tensor`, [tokens, ...], that this rank runs under context parallelism, with padding."""
        if self.context_group.size == 1:
            return tensor
        return torch.cat([self.context_group.select_rows(tensor), tensor[-1:]])

    def run_split_tokens(
        self,
        compute_hidden_states: Callable[[Tensor, Tensor, AttentionMetadata], Tensor],
        token_ids: Tensor,
        positions: Tensor,
        attention: AttentionMetadata,
    ) -> Tensor:
        """Run the backbone on this rank's tokens, and return the hidden states of all, [tokens, hidden_size]."""
        group = self.context_group
        local_positions = self.select_local_tokens(positions)
        local_positions[-1] = positions.max()  # some rotary embeddings choose their frequencies by the largest position
        local_attention = UlyssesAttention(attention, group, len(token_ids))
        hidden_states = compute_hidden_states(self.select_local_tokens(token_ids), local_positions, local_attention)
        return group.concatenate_slices(hidden_states[:-1], len(token_ids))

    def score_split_rows(self, score: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
        """Return `score(*tensors)` for a row-wise function, of which each context-parallel rank computes a part."""
        group = self.context_group
        return group.concatenate_slices(score(*map(group.select_rows, tensors)), len(tensors[0]))

    def gather_logits(self, local_logits: Tensor) -> Tensor:
        """Return the logits of the full vocabulary, [tokens, vocab_size], from those of this rank's slice."""
        if self.tensor_group.size == 1:
            return local_logits
        return self.tensor_group.concatenate_slices(local_logits, self.vocab_size, dim=1).contiguous()

    def select_target_logprobs(self, local_logits: Tensor, target_ids: Tensor, temperature: float) -> Tensor:
        """Return each target's log-prob, [tokens], without gathering the logits. `local_logits` is overwritten."""
        first_id = self.tensor_group.get_slice(self.vocab_size).start
        return select_split_logprobs(local_logits, target_ids - first_id, temperature, self.tensor_group)
