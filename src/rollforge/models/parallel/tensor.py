"""Tensor parallelism (Shoeybi et al. 2019): each rank holds a slice of the heads, MLP features and vocabulary."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd import Function

from rollforge.models.parallel.plan import find_split_linear_layers
from rollforge.models.parallel.rank_group import RankGroup


def install_tensor_hooks(network: Any, group: RankGroup) -> None:
    """Make the embedding and the row-wise layers sum their outputs over `group`. Call this before slicing weights."""
    for layer, dim in find_split_linear_layers(network).items():
        if dim == 1:
            layer.register_forward_hook(partial(_sum_partial_outputs, group))
    embedding = network.get_input_embeddings()
    rows = group.get_slice(len(embedding.weight))
    if embedding.padding_idx is not None:
        is_local = rows.start <= embedding.padding_idx < rows.stop
        embedding.padding_idx = embedding.padding_idx - rows.start if is_local else None
    embedding.forward = partial(embed_split_tokens, group, rows, embedding.forward)


def _sum_partial_outputs(group: RankGroup, layer: Any, _inputs: object, output: Tensor) -> Tensor:
    total = group.all_reduce(output)
    # Every rank has added the bias.
    return total if layer.bias is None else total - layer.bias.to(total.dtype) * (group.size - 1)


def embed_split_tokens(group: RankGroup, rows: slice, forward: Callable[[Tensor], Tensor], token_ids: Tensor) -> Tensor:
    """Return the embeddings of `token_ids`, given `forward`, which looks up this rank's `rows` of the table."""
    is_remote = (token_ids < rows.start) | (token_ids >= rows.stop)
    embeddings = forward((token_ids - rows.start).masked_fill(is_remote, 0))
    return group.all_reduce(embeddings.masked_fill(is_remote[..., None], 0))


def select_split_logprobs(logits: Tensor, local_target_ids: Tensor, temperature: float, group: RankGroup) -> Tensor:
    """Return each target's log-prob, [tokens], from this rank's `logits`, [tokens, local_vocab_size].

    `local_target_ids` count from the first id of this rank's slice, and may lie outside it. `logits` is overwritten.
    The ranks exchange three numbers per token.
    """
    return _SplitLogprob.apply(logits, local_target_ids, temperature, group)  # type: ignore[no-any-return]


class _SplitLogprob(Function):
    """The backward pass reuses the buffer of the logits for their gradient, with no copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, target_ids: Tensor, temperature: float, group: RankGroup) -> Tensor:
        is_local = (target_ids >= 0) & (target_ids < logits.shape[1])
        columns = target_ids.masked_fill(~is_local, 0)[:, None]
        scores = logits.detach()
        if temperature != 1:
            scores.div_(temperature)
        target_scores = scores.gather(1, columns).squeeze(1).masked_fill_(~is_local, 0)
        maxima = scores.amax(1)
        totals = scores.sub_(maxima[:, None]).exp_().sum(1)
        all_targets, all_maxima, all_totals = group.all_gather(torch.stack([target_scores, maxima, totals])).unbind(1)
        maximum = all_maxima.amax(0)
        total = (all_totals * (all_maxima - maximum).exp()).sum(0)
        probability_factors = (maxima - maximum).exp() / total
        # The adjoint of the all-gather sums the ranks' gradients, which are equal because their losses are.
        ctx.saved = scores, probability_factors, columns, is_local, group.size / temperature
        return all_targets.sum(0) - maximum - total.log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        exponentials, probability_factors, columns, is_local, scale = vars(ctx).pop("saved")
        gradient = gradient * scale
        exponentials.mul_((-gradient * probability_factors)[:, None])
        return exponentials.scatter_add_(1, columns, (gradient * is_local)[:, None]), None, None, None
