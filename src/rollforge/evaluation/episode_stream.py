"""Runs the episodes that an evaluation has not stored yet, with bounded concurrency."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from rollforge.evaluation.recorder import EpisodeRecorder
from rollforge.rollout.batch import run_concurrently
from rollforge.rollout.group_scoring import GroupCollector, score_group
from rollforge.rollout.policy import Policy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.types import Episode, Task
from rollforge.utils.seeds import derive_seed


@dataclass
class EpisodeStream:
    """Runs `sample_count` episodes of each task, skipping those in `done`, and passes them to `recorder`."""

    runner: EpisodeRunner
    policy: Policy
    recorder: EpisodeRecorder
    sample_count: int
    seed: int
    done: set[tuple[str, int]]  # the task id and sample of each stored episode

    def __post_init__(self) -> None:
        self._collector = GroupCollector()

    async def run_episodes(
        self, tasks: Iterable[Task], stored_episodes: Iterable[dict[str, Any]], concurrency: int
    ) -> None:
        """Run the missing episodes of `tasks`, at most `concurrency` at a time."""
        self._load_incomplete_groups(stored_episodes)
        await run_concurrently(self._list_jobs(tasks), self._run_job, concurrency)

    def _list_missing_samples(self, task_id: str) -> list[int]:
        return [sample for sample in range(self.sample_count) if (task_id, sample) not in self.done]

    def _load_incomplete_groups(self, stored_episodes: Iterable[dict[str, Any]]) -> None:
        """Load the `stored_episodes` of each incomplete group, to be rescored together with its new episodes."""
        self._stored_members: defaultdict[str, list[Episode]] = defaultdict(list)
        if any(map(self.runner.has_group_reward, self.runner.environments)):
            for episode in stored_episodes:
                if self.runner.has_group_reward(episode["env"]) and self._list_missing_samples(episode["task_id"]):
                    self._stored_members[episode["task_id"]].append(Episode(**episode))

    def _list_jobs(self, tasks: Iterable[Task]) -> Iterator[tuple[int, Task, int]]:
        for group, task in enumerate(tasks):
            for sample in self._list_missing_samples(task.id):
                yield group, task, sample

    async def _run_job(self, job: tuple[int, Task, int]) -> None:
        """Run and record one episode. With a group reward, recording waits until its group is complete."""
        group, task, sample = job
        seed = derive_seed(self.seed, task.id, sample)
        scores_groups = self.runner.has_group_reward(task.env)
        episode = await self.runner.run_episode(
            self.policy, task, seed, group=group, sample=sample, score=not scores_groups
        )
        if not scores_groups:
            self.recorder.add_episode(episode)
        elif new_members := self._collector.add_episode(task.id, episode, len(self._list_missing_samples(task.id))):
            stored_members = self._stored_members.pop(task.id, [])
            members = sorted([*stored_members, *new_members], key=lambda member: member.sample)
            await score_group(self.runner, task, members)
            for member in stored_members:
                if member.error is None:  # otherwise it keeps its earlier score
                    self.recorder.replace_stored_episode(member)
            for member in new_members:
                self.recorder.add_episode(member)
