"""Scores a task's finished episodes in one call, for reward functions that compare the completions of a group."""

from collections.abc import Hashable, Sequence
from contextlib import suppress

from rollforge.errors import EpisodeError, RewardError
from rollforge.rollout.runner import EpisodeRunner, set_result
from rollforge.types import Episode, Score, Task
from rollforge.utils.call_table import enter_episode


class GroupCollector:
    """Buffers finished episodes until their group is complete. It never blocks, so any concurrency works."""

    def __init__(self) -> None:
        self._groups: dict[Hashable, list[Episode]] = {}

    def add_episode(self, key: Hashable, episode: Episode, group_size: int) -> list[Episode]:
        """Return the group, in sample order, if `episode` completes it, and otherwise an empty list."""
        self._groups.setdefault(key, []).append(episode)
        if len(self._groups[key]) < group_size:
            return []
        return sorted(self._groups.pop(key), key=lambda member: (member.group, member.sample))


async def score_group(runner: EpisodeRunner, task: Task, episodes: Sequence[Episode]) -> None:
    """Score the `episodes` that have not failed in one reward call, and set their results in place.

    If the call raises on every attempt, each episode is scored separately. Only those that still raise get the reward
    error.
    """
    members = [episode for episode in episodes if episode.error is None]
    if not members:
        return
    error = await _score_episodes_with_retries(runner, task, members)
    if not isinstance(error, RewardError) or len(members) == 1:
        return
    member_errors = [await _find_reward_error(runner, task, episode) for episode in members]
    valid_members = [episode for episode, cause in zip(members, member_errors, strict=True) if cause is None]
    if 0 < len(valid_members) < len(members):
        for episode, cause in zip(members, member_errors, strict=True):
            if cause is not None:
                set_result(episode, cause)
        await _score_episodes_with_retries(runner, task, valid_members)


async def _score_episodes_with_retries(
    runner: EpisodeRunner, task: Task, episodes: Sequence[Episode]
) -> EpisodeError | None:
    """Score `episodes` in place, retrying on errors. Return the error if the last reward call raised one."""
    for retry_count in range(runner.retries + 1):
        group_error = None
        try:
            results: Sequence[Score | EpisodeError] = await _call_group_reward(runner, task, episodes)
        except EpisodeError as error:
            group_error = error
            results = [error] * len(episodes)
        for episode, result in zip(episodes, results, strict=True):
            episode.retries = max(episode.retries, retry_count)
            set_result(episode, result)
        if not any(isinstance(result, EpisodeError) and result.retry for result in results):
            break
    return group_error


async def _find_reward_error(runner: EpisodeRunner, task: Task, episode: Episode) -> RewardError | None:
    """Return the error that the reward function raises for a group of only `episode`, or None."""
    with suppress(EpisodeError):
        try:
            await _call_group_reward(runner, task, [episode])
        except RewardError as error:
            return error
    return None


async def _call_group_reward(
    runner: EpisodeRunner, task: Task, episodes: Sequence[Episode]
) -> list[Score | RewardError]:
    """Score `episodes` in one call in a new session, and return one result for each."""
    completions = [episode.messages[-1]["content"] if episode.turns else "" for episode in episodes]
    enter_episode(task.id, episodes[0].step, episodes[0].group)  # the group is tracked as a single episode
    async with runner.environments[task.env].open_session(task) as session:
        return await session.score_group(completions, [episode.messages for episode in episodes])
