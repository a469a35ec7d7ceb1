"""Supervised fine-tuning, and MARWIL (Wang et al. 2018) on logged episodes.

loss = -mean over trained tokens of w * log-prob, with w = 1 for SFT and min(exp(beta * A), max_weight) for MARWIL
"""

from functools import partial

from torch import Tensor

from rollforge.algorithms.token_batch import TrainedTokens
from rollforge.algorithms.token_objective import TokenObjective
from rollforge.algorithms.weighting import compute_advantage_weights
from rollforge.config.train import TrainSettings
from rollforge.learner.batching import LocalBatch
from rollforge.models.language_model import LanguageModel
from rollforge.types import Metrics


class Sft(TokenObjective):
    """The supervised fine-tuning objective. Override `token_loss` for a custom loss."""

    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        super().__init__(model, settings)
        # No group has to fit in one micro-batch, so half of the default token budget is enough.
        if model.device.is_cpu and not settings.micro_batch_tokens:
            self.score_tokens = partial(self.score_tokens, micro_batch_tokens=model.default_micro_batch_tokens // 2)

    def token_loss(self, logprobs: Tensor, advantages: Tensor) -> Tensor:
        """Return the loss of each token in a chunk of the step's trained tokens.

        Args:
            logprobs: The policy's log-probs of the target tokens, of shape [tokens], which carry the gradient.
            advantages: The advantage of each token's logged episode, or 0 if it has none, of shape [tokens].

        Returns:
            An unreduced tensor of shape [tokens]. The caller takes the mean over the step.
        """
        return -logprobs

    def compute_metrics(self, batch: LocalBatch, compute_gradients: bool = False) -> Metrics:
        """Return this rank's part of the mean token loss, and optionally backpropagate it."""
        tokens = self.build_tokens(batch)

        def compute_loss(logprobs: Tensor, chunk: TrainedTokens) -> Tensor:
            argument = chunk if self.custom_loss else chunk.advantage
            return self.call_loss(self.token_loss, "token_loss", logprobs, argument).sum() / max(
                1, batch.trained_tokens
            )

        if compute_gradients:
            logprobs, tokens = self.backpropagate_token_loss(batch, tokens, compute_loss)
        else:
            logprobs = self.score_tokens(self.model, batch.sequences)
        return {"loss": float(compute_loss(logprobs, tokens))}


class WeightedSft(Sft):
    """MARWIL: supervised fine-tuning weighted by each episode's exponentiated advantage."""

    def token_loss(self, logprobs: Tensor, advantages: Tensor) -> Tensor:
        """Return `-min(exp(beta * advantages), max_weight) * logprobs`, [tokens]."""
        return -compute_advantage_weights(advantages, self.settings.beta, self.settings.max_weight) * logprobs
