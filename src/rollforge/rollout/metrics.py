"""Metrics of a batch of episodes. Failed episodes are counted, but excluded from reward statistics."""

from collections import defaultdict
from collections.abc import Sequence
from statistics import fmean

from rollforge.errors import RollforgeError
from rollforge.rollout.reward_floor import raise_if_all_failed
from rollforge.types import Episode, Metrics, filter_scored_episodes, group_episodes


def require_scored_episode(episodes: Sequence[Episode], phase: str) -> None:
    """Raise RecoverableError if no episode has a score. `phase` follows "episodes" in the error message."""
    raise_if_all_failed([episode.reward_error or episode.error for episode in episodes], f"episodes {phase}")


def compute_episode_metrics(episodes: Sequence[Episode], is_mixture: bool) -> Metrics:
    """Return the batch's reward, length, entropy and failure metrics. `is_mixture` adds per-environment rewards."""
    rewards = [episode.reward for episode in episodes if episode.reward is not None]
    token_count = sum(episode.sampled_tokens for episode in episodes)
    return {
        "reward": fmean(rewards),
        "episodes": len(rewards),
        "failed": len(episodes) - len(rewards),
        "reward_errors": sum(episode.reward_error is not None for episode in episodes),
        "tokens": token_count,
        "length": token_count / len(episodes),
        "cut_share": fmean(episode.stop_reason != "stop" for episode in episodes),
        "equal_group_share": fmean(
            len({member.reward for member in filter_scored_episodes(group)}) < 2 for group in group_episodes(episodes)
        ),
        # The sampled tokens' mean negative log-probability estimates entropy without a sum over the vocabulary.
        "entropy": -sum(sum(sequence.logprobs) for episode in episodes for sequence in episode.sequences) / token_count,
        "turns": fmean(episode.turns for episode in episodes),
        "forks": sum(episode.forks for episode in episodes),
    } | _compute_reward_breakdown(episodes, is_mixture)


def compute_staleness_metrics(episodes: Sequence[Episode], step: int, max_staleness: int) -> Metrics:
    """Return the mean and maximum staleness: the number of weight updates since an episode's oldest token.

    Raise RollforgeError if one is negative or exceeds `max_staleness`.
    """
    stalenesses = []
    for episode in episodes:
        versions = [version for sequence in episode.sequences for version in set(sequence.versions) if version >= 0]
        if versions:
            stalenesses.append(step - 1 - min(versions))
    if not 0 <= min(stalenesses) <= max(stalenesses) <= max_staleness:
        raise RollforgeError(
            f"Step {step} was sampled by weights up to {max(stalenesses)} updates old, "
            f"but max_staleness is {max_staleness}."
        )
    return {"staleness": fmean(stalenesses), "staleness_max": max(stalenesses)}


def _compute_reward_breakdown(episodes: Sequence[Episode], is_mixture: bool) -> Metrics:
    """Return the mean of each named reward and each environment of a mixture, as `reward/<name>`."""
    values_by_metric: defaultdict[str, list[float]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            for name, value in episode.rewards.items():
                values_by_metric[f"reward/{name}"].append(value)
            if is_mixture:
                values_by_metric[f"reward/{episode.env}"].append(episode.reward)
    return {name: fmean(values) for name, values in values_by_metric.items()}
