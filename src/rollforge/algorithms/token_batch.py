"""The per-token inputs of a loss."""

import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray
from torch import Tensor

from rollforge.errors import InputError
from rollforge.learner.batching import LocalBatch
from rollforge.models.sampler_records import KeptSetBatch
from rollforge.types import Metrics, Row
from rollforge.utils.tokens import find_trained_positions, select_positions


class MissingEntropyError(InputError):
    """A loss read `tokens.entropy`, which was not computed."""


@dataclass(kw_only=True)
class TrainedTokens:
    """Tensors of shape [tokens], with one entry per trained token. Tool output and template text are excluded.

    Attributes:
        episode: The index of the token's episode in the local batch.
        length: The number of trained tokens in that episode.
        advantage: The token's advantage.
        token_ids: The token's id.
        rows: Not a tensor: the task's row of each episode in the local batch, indexed by the values of `episode`.
        full_logprobs: With `kl` and either `top_p` or `top_k`, the policy's log-prob over the full vocabulary, which
            carries the gradient. Otherwise None.
    """

    episode: Tensor
    length: Tensor
    advantage: Tensor
    token_ids: Tensor
    rows: Sequence[Row | None] = ()
    computed_entropy: Tensor | None = None
    full_logprobs: Tensor | None = None

    @property
    def entropy(self) -> Tensor:
        """The entropy, in nats, of the policy's distribution at each token. It carries the gradient."""
        if self.computed_entropy is None:
            raise MissingEntropyError(
                "The loss reads tokens.entropy, which was not computed. In a custom objective, set "
                "needs_entropy = True. In a loss function, read it on every call."
            )
        return self.computed_entropy

    def get_field(self, name: str) -> Tensor:
        """Return the numeric field `name` of each token's task row, as a float32 tensor of shape [tokens]."""
        values = []
        for row in self.rows:
            if row is None:
                raise InputError(f"tokens.get_field('{name}'): examples from data have no row. Use their advantage.")
            if name not in row:
                raise InputError(f"tokens.get_field('{name}'): a task has only the fields {', '.join(row)}.")
            try:
                values.append(float(row[name]))  # a CSV cell is text
            except (TypeError, ValueError):
                raise InputError(
                    f"tokens.get_field('{name}'): a task has {reprlib.repr(row[name])} there, which is not a number. "
                    "Read it from tokens.rows."
                ) from None
        return self.length.new_tensor(values)[self.episode]

    def __getitem__(self, token_indices: Tensor | slice) -> Self:
        tensors: dict[str, Any] = {name: value for name, value in vars(self).items() if isinstance(value, Tensor)}
        return replace(self, **{name: tensor[token_indices] for name, tensor in tensors.items()})


@dataclass(kw_only=True)
class TokenBatch(TrainedTokens):
    """The trained tokens of sampled episodes, with their log-probs.

    Attributes:
        sampled: The sampler's log-prob.
        old: The learner's log-prob before the step's first update, or `sampled` if the batch is reused.
    """

    sampled: Tensor
    old: Tensor
    computed_reference: Tensor | None = None

    @property
    def reference(self) -> Tensor:
        """The reference model's log-prob over the full vocabulary. Raise InputError if `kl` is 0."""
        if self.computed_reference is None:
            raise InputError(
                "The loss reads tokens.reference, but kl is 0, so no reference model is loaded. Set kl above 0."
            )
        return self.computed_reference


@dataclass
class PolicyBatch:
    """One rank's part of a minibatch, with its per-token tensors."""

    local_batch: LocalBatch
    tokens: TokenBatch
    is_on_policy: bool  # no update has run yet, so the old log-probs equal the current ones
    critic: tuple[Tensor, ...] = ()  # PPO's old values and value targets, both [trained_tokens]
    kept_sets: KeptSetBatch | None = None  # with top_p or top_k

    def compute_reference_log_ratios(self) -> Tensor:
        """Return the sampler's log-probs minus the reference's, [trained_tokens], both over the full vocabulary.

        They are 0 without a reference model.
        """
        if self.tokens.computed_reference is None:
            return self.tokens.sampled.new_zeros(self.tokens.sampled.shape)
        return (self.kept_sets.full_logprobs if self.kept_sets else self.tokens.sampled) - self.tokens.reference


def collect_sampled_logprobs(local_batch: LocalBatch) -> NDArray[np.float32]:
    """Return the sampler's log-prob of every trained token in `local_batch`."""
    return _collect_trained_values(local_batch, "logprobs", np.float32)


def collect_target_ids(local_batch: LocalBatch) -> NDArray[np.int64]:
    """Return the id of every trained token in `local_batch`."""
    return _collect_trained_values(local_batch, "token_ids", np.int64)


def _collect_trained_values(local_batch: LocalBatch, field_name: str, dtype: DTypeLike) -> NDArray[Any]:
    arrays = [
        select_positions(getattr(sequence, field_name), find_trained_positions(sequence.trained), dtype)
        for sequence in local_batch.sequences
    ]
    return np.concatenate(arrays) if arrays else np.empty(0, dtype)


def compute_logprob_gap_metrics(
    local_batch: LocalBatch, learner_logprobs: Tensor, sampler_logprobs: Tensor, extra_metrics: Mapping[str, Tensor]
) -> Metrics:
    """Return this rank's part of the learner-sampler log-prob gap metrics, and of the means of `extra_metrics`.

    Every tensor has shape [trained_tokens].
    """
    gaps = (learner_logprobs - sampler_logprobs).abs().double()
    token_metrics = {"logprob_gap": gaps, "token_mult_prob_error": gaps.exp(), **extra_metrics}
    means = {name: float(values.sum()) / max(1, local_batch.forward_tokens) for name, values in token_metrics.items()}
    return {"logprob_gap_max": float(gaps.max()) if len(gaps) else 0.0, **means}
