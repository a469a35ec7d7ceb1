"""The base class of objectives on preference pairs. A local batch alternates chosen and rejected episodes."""

from torch import Tensor

from rollforge.algorithms.base import LanguageObjective, require_unreduced_losses, sum_by_index
from rollforge.learner.batching import LocalBatch
from rollforge.models.head import LogitsReducer
from rollforge.types import Metrics


class PreferenceObjective(LanguageObjective):
    """An objective whose loss compares the scores of a chosen and a rejected completion."""

    accepts_custom_loss = True
    reducer: LogitsReducer | None = None

    def compute_scores(self, sums: Tensor, local_batch: LocalBatch) -> Tensor:
        """Return each completion's score, [episodes], from `sums`, the sum of its token values, [episodes]."""
        return sums

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return the unreduced loss, [pairs], from the `chosen` and `rejected` scores, both [pairs]."""
        raise NotImplementedError

    def compute_chosen_token_loss(self, values: Tensor) -> Tensor:
        """Return an auxiliary loss, [tokens], from the chosen completions' `values`. The caller averages it."""
        return 0 * values

    def get_loss_denominator(self, local_batch: LocalBatch) -> int:
        """Return the number of pairs over all ranks."""
        return local_batch.global_rows

    def compute_metrics(self, batch: LocalBatch, compute_gradients: bool = False) -> Metrics:
        """Return this rank's part of the loss, accuracy, margin and chosen score, and optionally backpropagate."""
        episode_indices = self.get_episode_indices(batch)

        def compute_pair_scores(values: Tensor, token_indices: Tensor | slice) -> tuple[Tensor, Tensor]:
            scores = self.compute_scores(
                sum_by_index(episode_indices[token_indices], values.double(), len(batch.episodes)), batch
            )
            chosen, rejected = scores.view(-1, 2)[(episode_indices[token_indices] // 2).unique()].T
            return chosen, rejected

        def compute_loss(values: Tensor, token_indices: Tensor | slice) -> Tensor:
            chosen_values = values[episode_indices[token_indices] % 2 == 0]
            token_losses = require_unreduced_losses(
                self.compute_chosen_token_loss(chosen_values), chosen_values, "algo: compute_chosen_token_loss"
            )
            chosen, rejected = compute_pair_scores(values, token_indices)
            pair_losses = self.call_loss(self.pair_loss, "pair_loss", chosen, rejected)
            return pair_losses.sum() / max(1, batch.global_rows) + token_losses.sum() / max(1, batch.trained_tokens)

        pair_labels = [index // 2 for index, sample in enumerate(batch.episodes) for _ in sample.sequences]
        values = self.score_tokens(
            self.model,
            batch.sequences,
            reducer=self.reducer,
            loss=compute_loss if compute_gradients else None,
            group_labels=pair_labels,
        )
        chosen, rejected = compute_pair_scores(values, slice(None))
        pair_metrics = {"accuracy": chosen > rejected, "margin": chosen - rejected, "chosen_score": chosen}
        means = {name: float(metric.sum()) / max(1, batch.global_rows) for name, metric in pair_metrics.items()}
        return {"loss": float(compute_loss(values, slice(None))), **means}
