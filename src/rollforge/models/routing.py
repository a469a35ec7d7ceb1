"""Records which experts a mixture selects for each token, and makes a later forward pass select the same ones.

Rounding, or a weight update, can flip a router's choice between the sampler and the learner. A replay fixes only the
choice: the router still computes the selected experts' weights, and receives their gradient. transformers has no hook
for this, but every supported router selects with one `topk` call over the experts, which is overridden.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rollforge.models.layer_hooks import get_decoder_layers, is_expert_module, wrap_layers
from rollforge.models.packing import plan_packed_batches
from rollforge.utils.log import log_warning

if TYPE_CHECKING:
    from rollforge.models.language_model import LanguageModel

_PROBE_TOKEN_IDS = list(range(3, 19))


class Routing:
    """The routers of one network. Expert ids are tensors of shape [tokens, routers, experts_per_token]."""

    def __init__(self, network: nn.Module) -> None:
        # A block is the parent of an experts module, and calls the router.
        self._blocks_by_layer = {
            layer: block
            for layer in get_decoder_layers(network)
            for block in layer.modules()
            if any(map(is_expert_module, block.children()))
        }
        self._experts = [next(filter(is_expert_module, block.children())) for block in self._blocks_by_layer.values()]
        self.expert_count = 0  # set by `create_verified`

    @classmethod
    @torch.no_grad()
    def create_verified(cls, model: "LanguageModel") -> "Routing | None":
        """Return the routing of `model`, or None if it has none that can be replayed. All ranks must call this."""
        routing = cls(model.network)
        if model.fallback_reason or not routing._experts:
            return None
        (packed_batch,) = plan_packed_batches([_PROBE_TOKEN_IDS], [0], len(_PROBE_TOKEN_IDS))
        with routing.record_experts() as get_expert_ids, _SelectionProbe() as probe:
            model.run_packed_batch(packed_batch, {}, retain_kv=False)
        other_ids = get_expert_ids().roll(1, 0)
        routing.expert_count = probe.width_by_selection_size.get(other_ids.shape[-1], 0)
        with routing.replay_experts(other_ids), routing.record_experts() as get_expert_ids:
            model.run_packed_batch(packed_batch, {}, retain_kv=False)
        if routing.expert_count and torch.equal(get_expert_ids(), other_ids):
            return routing
        log_warning(f"router_replay has no effect: {model.network.config.model_type} selects experts without top-k.")
        return None

    @property
    def router_count(self) -> int:
        """The number of decoder layers that have experts."""
        return len(self._experts)

    @property
    def id_dtype(self) -> np.dtype[Any]:
        """The smallest dtype that holds an expert id."""
        return np.dtype(np.uint8 if 0 < self.expert_count <= 256 else np.int16)

    @contextmanager
    def record_experts(self) -> Iterator[Callable[[], Tensor]]:
        """Yield a function that returns the expert ids of the one forward pass that ran in this context."""
        selections: list[Tensor] = []

        def record_selection(_module: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
            tensors = filter(torch.is_tensor, (*arguments, *keywords.values()))
            selections.append(next(tensor for tensor in tensors if not tensor.is_floating_point()))

        def get_expert_ids() -> Tensor:
            # Sorted, so that equal sets of experts have equal records.
            return torch.stack(selections, 1).sort(-1).values.to(getattr(torch, self.id_dtype.name))

        # First among the hooks, since those of expert parallelism rewrite the arguments.
        handles = [
            experts.register_forward_pre_hook(record_selection, prepend=True, with_kwargs=True)
            for experts in self._experts
        ]
        try:
            yield get_expert_ids
        finally:
            for handle in handles:
                handle.remove()

    def replay_experts(self, expert_ids: Tensor) -> AbstractContextManager[None]:
        """Return a context in which the routers select `expert_ids`.

        Enter it before activation checkpointing, so that a recomputed layer keeps its ids after the context has ended.
        """
        blocks = zip(self._blocks_by_layer.items(), expert_ids.unbind(1), strict=True)
        wrappers: dict[nn.Module, Callable[..., Any]] = {}
        for (layer, block), layer_ids in blocks:
            wrapper = partial(_forward_with_selection, layer_ids, self.expert_count)
            wrappers[layer] = wrapper if block is layer else partial(_forward_with_wrappers, {block: wrapper})
        return wrap_layers(wrappers)


def _forward_with_wrappers(
    wrappers: dict[nn.Module, Any], forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    with wrap_layers(wrappers):
        return forward(*arguments, **keywords)


def _forward_with_selection(
    expert_ids: Tensor, expert_count: int, forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    with _SelectionOverride(expert_ids, expert_count):
        return forward(*arguments, **keywords)


class _TopKMode(TorchFunctionMode):
    """Passes the result of each `topk` call to `replace_result`."""

    def __torch_function__(
        self, function: Any, _types: Any, arguments: Sequence[Any] = (), keywords: dict[str, Any] | None = None
    ) -> Any:
        result = function(*arguments, **(keywords or {}))
        return self.replace_result(arguments[0], result) if function in (torch.topk, Tensor.topk) else result

    def replace_result(self, scores: Tensor, result: Any) -> Any:
        raise NotImplementedError


class _SelectionProbe(_TopKMode):
    """Finds the number of experts: the most columns from which a `topk` call of each size selects."""

    def __init__(self) -> None:
        super().__init__()
        self.width_by_selection_size: dict[int, int] = {}

    def replace_result(self, scores: Tensor, result: Any) -> Any:
        size = result.indices.shape[-1]
        self.width_by_selection_size[size] = max(self.width_by_selection_size.get(size, 0), scores.shape[-1])
        return result


class _SelectionOverride(_TopKMode):
    """Makes the `topk` call over all experts return `expert_ids`, [tokens, experts_per_token], and their scores."""

    def __init__(self, expert_ids: Tensor, expert_count: int) -> None:
        super().__init__()
        self._expert_ids = expert_ids
        self._expert_count = expert_count

    def replace_result(self, scores: Tensor, result: Any) -> Any:
        # DeepSeek's routers first select among groups of experts.
        if (scores.shape[-1], result.indices.shape[-1]) != (self._expert_count, self._expert_ids.shape[-1]):
            return result
        indices = self._expert_ids.long().view_as(result.indices)
        # Routers normalize the values in place, which a backward pass through `gather` allows.
        return type(result)((scores.gather(-1, indices), indices))
