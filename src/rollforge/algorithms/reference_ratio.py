"""The base class of objectives that compare the policy with precomputed log-probs of the initial model."""

import torch
from torch import Tensor

from rollforge.algorithms.base import LanguageObjective, sum_by_index
from rollforge.learner.batching import LocalBatch

_RELATIVE_ROUNDING_ERROR = 2e-6  # of a sum of log-probs


class ReferenceRatioObjective(LanguageObjective):
    """An objective whose examples store their reference log-probs, so that no second model is loaded."""

    def compute_reference_logprobs(self, local_batch: LocalBatch) -> list[float]:
        """Return each episode's summed log-prob under the current weights, which is the reference before any update."""
        logprobs = self.score_tokens(self.model, local_batch.sequences).double()
        return sum_by_index(self.get_episode_indices(local_batch), logprobs, len(local_batch.episodes)).tolist()


def compute_log_ratios(logprob_sums: Tensor, local_batch: LocalBatch) -> Tensor:
    """Return the log-ratios of the policy to the reference model, [episodes], from the policy's `logprob_sums`."""
    reference = logprob_sums.new_tensor([sample.reference_logprob for sample in local_batch.episodes])
    log_ratios = logprob_sums - reference
    # Zero the rounding noise, so that an untrained model scores exactly 0 however its micro-batches were packed.
    is_noise = log_ratios.abs() < _RELATIVE_ROUNDING_ERROR * reference.abs()
    return log_ratios - torch.where(is_noise, log_ratios.detach(), 0)
