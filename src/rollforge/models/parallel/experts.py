"""Expert parallelism: each rank holds a slice of every layer's experts, and tokens travel to the experts they chose."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.nn.functional import embedding

from rollforge.models.parallel.rank_group import pad_with_zeros

if TYPE_CHECKING:
    from rollforge.models.parallel.model_parallel import ModelParallel

# The input rows of the local experts, each row's local expert index, and the function that finishes the layer.
type _Dispatch = tuple[Tensor, Tensor, Callable[[Tensor], Tensor]]


class ExpertDispatcher:
    """Hooks around an experts module, which then sees only rows for its local experts, each with a weight of 1.

    They are hooks, and not a new `forward`, so that a backend or an adapter can still replace that method.
    """

    def __init__(self, module: Any, parallel: "ModelParallel") -> None:
        self._parallel = parallel
        module.num_experts //= parallel.expert_group.size
        self._local_expert_count: int = module.num_experts
        self._combine: Callable[[Tensor], Tensor] | None = None  # between the two hooks
        module.register_forward_pre_hook(self._dispatch_tokens, with_kwargs=True)
        module.register_forward_hook(self._combine_outputs)

    def _dispatch_tokens(
        self, _module: Any, arguments: tuple[Tensor, ...], keywords: dict[str, Tensor]
    ) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        hidden_states, expert_indices, weights = [*arguments, *keywords.values()]
        dispatch = self._select_local_rows if self._parallel.is_sampling else self._exchange_rows
        rows, local_indices, self._combine = dispatch(hidden_states, expert_indices, weights)
        # With one more row, even a rank that receives no token has gradients, and joins the backward collectives.
        rows, local_indices = (pad_with_zeros(tensor, len(tensor) + 1) for tensor in (rows, local_indices))
        return (rows, local_indices[:, None], weights.new_ones(len(rows), 1)), {}

    def _combine_outputs(self, _module: Any, _arguments: Any, outputs: Tensor) -> Tensor:
        combine = self._combine
        assert combine
        self._combine = None
        return combine(outputs[:-1])

    def _exchange_rows(self, hidden_states: Tensor, expert_indices: Tensor, weights: Tensor) -> _Dispatch:
        """Send each token to its experts' ranks. Tensor-parallel ranks have the same tokens, so each sends a part."""
        group = self._parallel.expert_group
        tensor_group = self._parallel.tensor_group
        token_count = len(hidden_states)
        states, indices, weights = map(tensor_group.select_rows, (hidden_states, expert_indices, weights))
        sorted_indices, order = indices.flatten().sort(stable=True)
        counts = torch.bincount(sorted_indices // self._local_expert_count, minlength=group.size)
        send_counts, receive_counts = torch.stack([counts, group.all_to_all(counts)]).tolist()

        def combine(outputs: Tensor) -> Tensor:
            returned = group.all_to_all(outputs, receive_counts, send_counts)
            by_token = returned.index_select(0, order.argsort()).unflatten(0, weights.shape)
            totals = (by_token * weights[..., None]).sum(1).to(hidden_states.dtype)
            return tensor_group.concatenate_slices(totals, token_count)

        # Unlike indexing, `embedding` sums the gradients of a token's copies in a fixed order.
        rows = group.all_to_all(embedding(order // indices.shape[1], states), send_counts, receive_counts)
        return rows, group.all_to_all(sorted_indices % self._local_expert_count, send_counts, receive_counts), combine

    def _select_local_rows(self, hidden_states: Tensor, expert_indices: Tensor, weights: Tensor) -> _Dispatch:
        """Select the tokens of the local experts. All ranks have the same tokens, so one all-reduce suffices."""
        group = self._parallel.expert_group
        tokens, slots = (expert_indices // self._local_expert_count == group.index).nonzero(as_tuple=True)

        def combine(outputs: Tensor) -> Tensor:
            by_token = outputs.new_zeros(*weights.shape, outputs.shape[1]).index_put_((tokens, slots), outputs)
            return group.all_reduce((by_token * weights[..., None]).sum(1).to(hidden_states.dtype))

        return hidden_states[tokens], expert_indices[tokens, slots] % self._local_expert_count, combine
