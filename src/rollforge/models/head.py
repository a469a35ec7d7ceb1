"""The functions of the logits that training computes for each trained token."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.autograd import Function


@dataclass(frozen=True)
class LogitsReducer:
    """Computes a value other than the log-prob from the logits that predict each trained token."""

    reduce: Callable[[Tensor, Tensor], Tensor]  # (logits [tokens, vocab_size], token indices) -> [tokens, *shape]
    shape: tuple[int, ...] = ()


SCALAR_REDUCER = LogitsReducer(lambda logits, _: logits[:, 0])


def select_target_logprobs(logits: Tensor, target_ids: Tensor, temperature: float) -> Tensor:
    """Return `log_softmax(logits / temperature)[target]` for `logits`, [tokens, vocab_size], which is overwritten."""
    return _TargetLogprob.apply(logits, target_ids, temperature)  # type: ignore[no-any-return]


class _TargetLogprob(Function):
    """The backward pass reuses the buffer of the logits for their gradient, with no copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, targets: Tensor, temperature: float) -> Tensor:
        scores = logits.detach().sub_(logits.amax(-1, keepdim=True))
        if temperature != 1:
            scores.div_(temperature)
        target_scores = scores.gather(-1, targets[:, None]).squeeze(-1)
        totals = scores.exp_().sum(-1)
        ctx.saved = scores, totals, targets, temperature
        return target_scores - totals.log()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        exponentials, totals, targets, temperature = vars(ctx).pop("saved")
        gradient = (gradient / temperature)[:, None]
        return exponentials.mul_(-gradient / totals[:, None]).scatter_add_(-1, targets[:, None], gradient), None, None
