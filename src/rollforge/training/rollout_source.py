"""Supplies each step's batch from new rollouts. With `max_staleness`, the rollouts of later steps run concurrently."""

import asyncio
import math
from collections import deque
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from itertools import chain, count, islice

from rollforge.algorithms.registry import load_language_objective
from rollforge.cluster.learner_group import LearnerGroup
from rollforge.config.train import TrainSettings
from rollforge.data.curriculum import Curriculum
from rollforge.data.task_sampler import TaskPools, TaskSampler
from rollforge.rollout.batch import collect_episodes
from rollforge.rollout.metrics import require_scored_episode
from rollforge.rollout.reward_floor import apply_reward_floor, fail_if_none_scored, has_real_score
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.runs.directory import EPISODES, EVAL_EPISODES, RunDirectory
from rollforge.training.batch_stream import CollectedBatch
from rollforge.training.episode_batches import attach_rows, strip_training_fields
from rollforge.training.workers import LearnerWorker
from rollforge.types import Episode, Task, TrainingEpisode, filter_scored_episodes, group_episodes
from rollforge.utils.aio import RunCoroutine, await_task, cancel_tasks, start_task
from rollforge.utils.progress import Progress
from rollforge.utils.seeds import derive_seed
from rollforge.utils.weight_schedules import interpolate_weights


def record_step_episodes(
    run_directory: RunDirectory, progress: Progress, log_name: str, episodes: list[Episode], description: str
) -> None:
    """Append the `episodes` of a step or an evaluation to the file `log_name`.

    Raise an error if no episode was scored successfully.
    """
    if log_name == EVAL_EPISODES:  # an evaluation has one floor for all its groups
        apply_reward_floor([episodes])
    fail_if_none_scored(episodes)
    run_directory.append_records(log_name, episodes)
    require_scored_episode(episodes, description)
    for episode in episodes:
        progress.log_failure(episode)


@dataclass
class RolloutSource:
    """The `BatchSource` of online algorithms: it collects episodes and assigns their advantages."""

    settings: TrainSettings
    directory: RunDirectory
    progress: Progress
    learners: LearnerGroup[LearnerWorker]
    runner: EpisodeRunner
    policy: TokenPolicy
    task_pools: TaskPools
    curriculum: Curriculum | None
    run_coroutine: RunCoroutine

    def __post_init__(self) -> None:
        self._objective = load_language_objective(self.settings.algo)

    def iter_steps(self, steps: range) -> Generator[CollectedBatch]:
        """Yield the episodes of each step.

        A step's rollout starts only when it cannot exceed `max_staleness`, so no episode is ever dropped as stale.
        """
        settings = self.settings
        pending_rollouts = deque[asyncio.Task[list[TrainingEpisode]]]()
        plans = zip(steps, self._iter_step_tasks(steps.start), strict=False)
        try:
            for step in steps:
                pending_rollouts += [
                    self._start_step_rollout(*plan)
                    for plan in islice(plans, settings.max_staleness + 1 - len(pending_rollouts))
                ]
                episodes = self.run_coroutine(await_task(pending_rollouts[0]))
                pending_rollouts.popleft()
                yield self._build_batch(step, episodes)
        finally:
            self.run_coroutine(cancel_tasks(pending_rollouts))

    def _iter_step_tasks(self, first_step: int) -> Iterator[list[Task]]:
        """Return a lazy iterator over the tasks of `first_step` and of every later step."""
        if self.curriculum:
            return map(self.curriculum.get_batch_tasks, count(first_step))
        settings = self.settings
        return TaskSampler(self.task_pools, settings.prompts_per_step, settings.seed).iter_from_step(first_step)

    def _iter_extra_tasks(self, step: int) -> Iterator[Task]:
        """Return the tasks for dynamic sampling. They affect neither the main task order nor a resumed run."""
        seed = derive_seed(self.settings.seed, step, "spare")
        if curriculum := self.curriculum:
            task_count = self.settings.prompts_per_step
            return chain.from_iterable(
                curriculum.sample_tasks(step, task_count, derive_seed(seed, index)) for index in count()
            )
        pool_tasks, weights = zip(*self.task_pools, strict=True)
        pools = list(zip(pool_tasks, interpolate_weights(weights, step), strict=True))
        return chain.from_iterable(TaskSampler(pools, 1, seed).iter_from_step(1))

    def _start_step_rollout(self, step: int, tasks: list[Task]) -> asyncio.Task[list[TrainingEpisode]]:
        """Start the rollout of `step`, recording activations if the learners sample with their current weights."""
        settings = self.settings
        if not settings.max_staleness and settings.sampler == "builtin" and not settings.samplers:
            self.learners.broadcast_call(LearnerWorker.start_activation_cache)
        return self._start_rollout(step, tasks, derive_seed(settings.seed, step))

    def _start_rollout(self, step: int, tasks: list[Task], seed: int) -> asyncio.Task[list[TrainingEpisode]]:
        return self.run_coroutine(start_task(self._run_rollout(step, tasks, seed)))  # type: ignore[no-any-return]

    async def _run_rollout(self, step: int, tasks: list[Task], seed: int) -> list[TrainingEpisode]:
        is_synchronous = not self.settings.max_staleness
        episodes = await collect_episodes(
            self.runner, self.policy, tasks, self.settings.group_size, step, seed, uses_turn_barrier=is_synchronous
        )
        return attach_rows(episodes, tasks)

    def _build_batch(self, step: int, episodes: list[TrainingEpisode]) -> CollectedBatch:
        """Assign advantages, and select the episodes to train on. Raise an error if none has a score."""
        settings = self.settings
        counted_episodes = filter_scored_episodes(episodes)
        if counted_episodes and settings.sampling_rounds > 1:
            counted_episodes = self._apply_dynamic_sampling(step, episodes)
        if not has_real_score(episodes):  # this logs their errors, and raises
            records = [strip_training_fields(episode) for episode in episodes]
            record_step_episodes(self.directory, self.progress, EPISODES, records, f"of step {step}")
        self._objective.assign_advantages(counted_episodes, settings)
        if settings.skip_cut_replies:
            counted_episodes = [episode for episode in counted_episodes if episode.stop_reason != "length"]
        if not counted_episodes:
            self.progress.log_once(
                "Every completion of a step was truncated, so it had no gradient. Raise max_new_tokens."
            )
        return CollectedBatch(counted_episodes, {}, episodes)

    def _apply_dynamic_sampling(self, step: int, episodes: list[TrainingEpisode]) -> list[TrainingEpisode]:
        """Extend `episodes` until `prompts_per_step` groups have unequal rewards, and return those groups' episodes."""
        settings = self.settings
        target_groups = settings.prompts_per_step
        extra_tasks = self._iter_extra_tasks(step)
        for round_index in range(1, settings.sampling_rounds):
            usable_groups = len(_filter_groups_with_reward_variance(episodes))
            sampled_groups = episodes[-1].group + 1
            if usable_groups >= target_groups:
                break
            tasks = list(
                islice(
                    extra_tasks,
                    min(
                        target_groups,
                        math.ceil((target_groups - usable_groups) * sampled_groups / max(usable_groups, 1)),
                    ),
                )
            )
            rollout = self._start_rollout(step, tasks, derive_seed(settings.seed, step, round_index))
            try:
                for episode in self.run_coroutine(await_task(rollout)):
                    episode.group += sampled_groups
                    episodes.append(episode)
            finally:
                self.run_coroutine(cancel_tasks([rollout]))
        apply_reward_floor(group_episodes(episodes))  # over all the rounds
        if len(groups := _filter_groups_with_reward_variance(episodes)) < target_groups:
            self.progress.log_once(
                "A step ran out of sampling_rounds, and trained on fewer groups. See equal_group_share."
            )
        return list(chain.from_iterable(groups[:target_groups])) or filter_scored_episodes(episodes)


def _filter_groups_with_reward_variance(episodes: list[TrainingEpisode]) -> list[list[TrainingEpisode]]:
    """Return the groups whose rewards, before any shaping, are not all equal."""
    return [
        group
        for group in group_episodes(filter_scored_episodes(episodes))
        if len({episode.reward for episode in group}) > 1
    ]
