"""Direct Preference Optimization (Rafailov et al. 2023).

score = beta * sum over the completion's tokens of (policy log-prob - reference log-prob)
loss = -mean over pairs of log sigmoid(chosen score - rejected score)

The reference log-probs are precomputed and stored with the examples, so no second model is loaded.
"""

from torch import Tensor
from torch.nn.functional import logsigmoid

from rollforge.algorithms.preference import PreferenceObjective
from rollforge.algorithms.reference_ratio import ReferenceRatioObjective, compute_log_ratios
from rollforge.learner.batching import LocalBatch


class Dpo(PreferenceObjective, ReferenceRatioObjective):
    """The DPO objective. Override `pair_loss` for a variant such as IPO."""

    def compute_scores(self, logprob_sums: Tensor, local_batch: LocalBatch) -> Tensor:
        """Return the implicit rewards, [episodes]: `beta` times the log-ratio of the policy to the reference model."""
        log_ratios = compute_log_ratios(logprob_sums, local_batch)
        if self.settings.average_logprobs:
            log_ratios = log_ratios / logprob_sums.new_tensor(
                [sample.count_trained_tokens() for sample in local_batch.episodes]
            )
        return self.settings.beta * log_ratios

    def pair_loss(self, chosen: Tensor, rejected: Tensor) -> Tensor:
        """Return the loss of each preference pair.

        Args:
            chosen: The chosen completions' scores, `beta * (logprob - reference_logprob)`, of shape [pairs].
            rejected: The rejected completions' scores, of shape [pairs].

        Returns:
            An unreduced tensor of shape [pairs]. The caller takes the mean over the step.
        """
        return -logsigmoid(chosen - rejected)

    def compute_chosen_token_loss(self, logprobs: Tensor) -> Tensor:
        """Return the auxiliary SFT loss of the chosen tokens, [tokens], weighted by `sft_weight`."""
        return -self.settings.sft_weight * logprobs
