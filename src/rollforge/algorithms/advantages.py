"""Computes advantages from rewards. Failed episodes have no reward, and must be excluded by the caller."""

import statistics
from collections.abc import Collection, Iterable, Sequence

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError, suggest_closest_name
from rollforge.types import Episode, group_episodes

_EPSILON = 1e-6


def center_rewards(rewards: Sequence[float]) -> list[float]:
    """Return each reward minus the mean. `statistics.mean` is exact, so equal rewards give exact zeros."""
    mean = statistics.mean(rewards)
    return [reward - mean for reward in rewards]


def normalize_group_rewards(rewards: Sequence[float]) -> list[float]:
    """Return `(reward - mean) / (std + 1e-6)` for each reward, where `std` is the sample standard deviation."""
    return _divide_by_std(center_rewards(rewards), rewards)


def _divide_by_std(values: Iterable[float], population: Collection[float]) -> list[float]:
    std = statistics.stdev(population) if len(population) > 1 else 0
    return [value / (std + _EPSILON) for value in values]


def compute_leave_one_out_advantages(rewards: Sequence[float]) -> list[float]:
    """Return each reward minus the mean of the other rewards, as in RLOO (Ahmadian et al. 2024)."""
    return [value * len(rewards) / max(1, len(rewards) - 1) for value in center_rewards(rewards)]


def compute_group_advantages(rewards: Sequence[float], leave_one_out: bool, normalize: bool) -> list[float]:
    """Return each reward minus its baseline, and with `normalize`, divided by the sample standard deviation + 1e-6.

    With `leave_one_out`, both statistics are of the other rewards, as in NeMo RL. Where those are all equal, the
    advantage is not divided.
    """
    if not leave_one_out:
        return normalize_group_rewards(rewards) if normalize else center_rewards(rewards)
    advantages = compute_leave_one_out_advantages(rewards)
    count = len(rewards)
    if not normalize or count < 3:
        return advantages
    others = np.broadcast_to(np.array(rewards, np.float64), (count, count))[~np.eye(count, dtype=bool)]
    others = others.reshape(count, count - 1)
    divisors = np.where(np.ptp(others, axis=1) > 0, others.std(axis=1, ddof=1) + _EPSILON, 1)
    return [advantage / divisor for advantage, divisor in zip(advantages, divisors.tolist(), strict=True)]


def compute_decoupled_advantages(episodes: Sequence[Episode], settings: TrainSettings) -> list[float]:
    """Return the GDPO advantage (Liu et al. 2026) of each of a step's episodes.

    Each named reward is normalized within its group. Their weighted sum is then normalized over the step. Raise
    InputError if `reward_weights` names a reward that the first step does not have.
    """
    rewards_by_episode = {
        id(episode): dict(episode.rewards or {"reward": episode.reward or 0.0}) for episode in episodes
    }
    names = {name for rewards in rewards_by_episode.values() for name in rewards}
    if len(settings.env) == 1 and all(episode.step == 1 for episode in episodes):
        for name in settings.reward_weights.keys() - names:
            known_names = f"{', '.join(sorted(names))}.{suggest_closest_name(name, names)}"
            raise InputError(f"reward_weights has '{name}', but the first step's rewards are named: {known_names}")
    if settings.overlong_share:
        for episode in episodes:
            rewards_by_episode[id(episode)]["overlong"] = _compute_overlong_penalty(episode, settings)
    sums = dict.fromkeys(rewards_by_episode, 0.0)
    errored_ids = {id(episode) for episode in episodes if episode.reward_error}
    for group in group_episodes(episodes):
        for name in sorted({name for episode in group for name in rewards_by_episode[id(episode)]}):
            episode_ids = [id(episode) for episode in group if name in rewards_by_episode[id(episode)]]
            weight = settings.reward_weights.get(name, 1)
            values = [rewards_by_episode[episode_id][name] for episode_id in episode_ids]
            if weight < 0:  # the worst value is then the highest, and an episode with a reward error must get it
                ceiling = max(0.0, *values)
                values = [
                    ceiling if episode_id in errored_ids else value
                    for episode_id, value in zip(episode_ids, values, strict=True)
                ]
            advantages = compute_group_advantages(
                values, settings.leave_one_out_baseline, settings.normalize_advantages
            )
            for episode_id, advantage in zip(episode_ids, advantages, strict=True):
                sums[episode_id] += weight * advantage
    if settings.leave_one_out_baseline and settings.normalize_advantages:  # each had its own divisor
        return normalize_group_rewards(list(sums.values()))
    # The mean is already 0 up to rounding error, and subtracting that error would perturb the exact zeros.
    return _divide_by_std(sums.values(), sums.values())


def compute_shaped_reward(episode: Episode, settings: TrainSettings) -> float:
    """Return the episode's reward, plus the overlong penalty if `overlong_share` is set."""
    return (episode.reward or 0.0) + (_compute_overlong_penalty(episode, settings) if settings.overlong_share else 0)


def _compute_overlong_penalty(episode: Episode, settings: TrainSettings) -> float:
    """Return DAPO's soft overlong penalty (Yu et al. 2025), in [-1, 0], for the episode's longest completion."""
    completion_lengths = (
        span.stop - span.start for sequence in episode.sequences for span in sequence.find_completion_spans()
    )
    margin = settings.overlong_share * settings.max_new_tokens
    excess_tokens = max(completion_lengths, default=0) - settings.max_new_tokens + margin
    return -min(max(excess_tokens / margin, 0), 1)


def compute_gae(
    rewards: ArrayLike, values: ArrayLike, is_last: ArrayLike, *, gamma: float, gae_lambda: float
) -> NDArray[np.float64]:
    """Return the generalized advantage estimate (Schulman et al. 2016) of each sampled token.

    The inputs have one entry per sampled token, concatenated over episodes, so tool output is skipped. `is_last` marks
    the last token of each episode.
    """
    values = np.asarray(values, np.float64)
    discounts = np.where(is_last, 0.0, gamma)
    discounts[-1:] = 0
    advantages: NDArray[np.float64] = np.asarray(rewards) + discounts * np.roll(values, -1) - values
    # After each pass, an advantage sums the next `2 * span` TD errors, and `decays` is the weight of the remaining sum.
    decays = discounts * gae_lambda
    span = 1
    while decays.any():
        advantages[:-span] += decays[:-span] * advantages[span:]
        decays[:-span] *= decays[span:]
        span *= 2
    return advantages
