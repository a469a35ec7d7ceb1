"""The validation metric of a run without a simulator: the FQE estimate of the greedy policy's discounted return."""

from dataclasses import replace

from rollforge.config.offline_rl import ControlEvalSettings
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.evaluation.off_policy import estimate_value
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.utils.progress import Progress

_MAX_STEPS = 2_000_000


class FqeValidator:
    """Fits FQE on the same episodes with the same seed at every evaluation, so that estimates are paired."""

    def __init__(self, dataset: OfflineDataset, seed: int, time_limit: int | None) -> None:
        dataset = dataset.sample_episodes(_MAX_STEPS)
        self._dataset = replace(dataset, logprobs=None)  # which leaves FQE as the only estimator
        self._settings = ControlEvalSettings.model_construct(model="", seed=seed, temperature=0)
        self._time_limit = time_limit

    def estimate_return(self, policy: ControlPolicy) -> float:
        """Return the mean value of the dataset's initial states under `policy`, in reward units."""
        summary = estimate_value(policy, self._dataset, self._settings, self._time_limit, Progress(quiet=True))
        return float(summary["mean_reward"])


def find_fqe_obstacle(dataset: OfflineDataset) -> str | None:
    """Return the reason why FQE cannot rank policies on `dataset`, or None if it can."""
    if dataset.is_shuffled:
        return "the rows of the validation data are not consecutive steps"
    if not dataset.rewards.any():
        return "the validation data has no rewards"
    return None
