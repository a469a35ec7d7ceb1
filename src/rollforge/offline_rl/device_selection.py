"""Resolves `device: auto` for a control run, from the size of an update."""

from itertools import pairwise

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.data.spaces import is_image, iter_leaves

# Below this many multiply-adds per forward pass, per-operator overhead dominates, and a GPU adds its start-up time.
_MIN_CUDA_MULTIPLY_ADDS = 1 << 20


def resolve_auto_device(settings: ControlTrainSettings, dataset: OfflineDataset | None) -> ControlTrainSettings:
    """Return `settings`, with device="cpu" instead of "auto" if one local learner trains a small MLP.

    The size depends only on the data and on settings that cannot change on resume, so a resumed run repeats the choice.
    """
    if settings.device != "auto" or settings.has_remote_learners or settings.encoder is not None or settings.recurrent:
        return settings
    if dataset is None or any(is_image(leaf) for _, leaf in iter_leaves(dataset.observation_space)):
        return settings
    observation_size = (1 + 2 * settings.history) * sum(table[0].size for table in dataset.observations)
    weight_count = sum(fan_in * fan_out for fan_in, fan_out in pairwise([observation_size, *settings.hidden]))
    if (
        settings.batch_size * count_actions_per_row(settings, dataset.actions.ndim == 1) * weight_count
        >= _MIN_CUDA_MULTIPLY_ADDS
    ):
        return settings
    return settings.model_copy(update={"device": "cpu"})


def count_actions_per_row(settings: ControlTrainSettings, is_discrete: bool) -> int:
    """Return the number of actions that a critic evaluates for each row of a batch."""
    samples_candidates = settings.algorithm_spec.samples_candidates and not is_discrete
    return 1 + 3 * settings.candidates if samples_candidates else 1
