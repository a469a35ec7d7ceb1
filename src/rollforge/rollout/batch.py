"""Concurrent episodes: a fixed batch for training, or a stream of jobs for evaluation."""

import asyncio
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Sequence

from rollforge.rollout.group_scoring import GroupCollector, score_group
from rollforge.rollout.policy import Policy, PolicyRequest
from rollforge.rollout.reward_floor import apply_reward_floor
from rollforge.rollout.runner import EpisodeRunner
from rollforge.types import Episode, Task, Turn
from rollforge.utils.aio import gather_or_cancel
from rollforge.utils.seeds import derive_seed

_BARRIER_TIMEOUT_SECONDS = 5
_BARRIER_TIMEOUT_TICKS = 50


async def collect_episodes(
    runner: EpisodeRunner,
    policy: Policy,
    tasks: Sequence[Task],
    samples: int,
    step: int,
    seed: int,
    uses_turn_barrier: bool = True,
    merges_equal_tasks: bool = False,
) -> list[Episode]:
    """Return `samples` episodes of each task, in the order of `tasks`.

    An episode with a reward error gets its group's reward floor. With `merges_equal_tasks`, all episodes with the same
    task id form one group, even if the task occurs more than once.
    """
    jobs = [(group, task, sample) for group, task in enumerate(tasks) for sample in range(samples)]
    barrier_groups = {
        group for group, task in enumerate(tasks) if uses_turn_barrier and runner.uses_turn_barrier(task.env)
    }
    barrier = _TurnBarrier(policy, len(barrier_groups) * samples)
    group_keys = [task.id if merges_equal_tasks else group for group, task in enumerate(tasks)]
    task_counts = Counter(group_keys)
    collector = GroupCollector()
    groups: list[list[Episode]] = []

    async def run_episode(group: int, task: Task, sample: int) -> Episode:
        scores_groups = runner.has_group_reward(task.env)
        try:
            episode_seed = derive_seed(seed, group, task.id, sample)
            episode_policy = _BarrierPolicy(barrier, (group, sample)) if group in barrier_groups else policy
            episode = await runner.run_episode(
                episode_policy, task, episode_seed, step=step, group=group, sample=sample, score=not scores_groups
            )
        finally:
            if group in barrier_groups:
                barrier.remove_episode()
        if members := collector.add_episode(group_keys[group], episode, samples * task_counts[group_keys[group]]):
            groups.append(members)
            if scores_groups:
                await score_group(runner, task, members)
        return episode

    episodes = await gather_or_cancel(run_episode(*job) for job in jobs)
    apply_reward_floor(groups)
    return episodes


async def run_concurrently[Job](
    jobs: Iterable[Job], run_job: Callable[[Job], Awaitable[None]], concurrency: int
) -> None:
    """Await `run_job` for each job, at most `concurrency` at a time. `jobs` is consumed lazily."""
    remaining = iter(jobs)

    async def consume_jobs() -> None:
        for job in remaining:
            await run_job(job)
            await asyncio.sleep(0)  # yield to the event loop, so Ctrl-C works even if no job awaits anything

    await gather_or_cancel(consume_jobs() for _ in range(concurrency))


class _TurnBarrier:
    """Blocks each policy request until every running episode has made one, then releases them in a fixed order.

    This makes the sampler's batches, and so its floating-point rounding, independent of environment latency. The
    barrier has a timeout, because an episode may need a resource that a blocked one holds, such as a pooled container.
    """

    def __init__(self, policy: Policy, episode_count: int) -> None:
        self.policy = policy
        self._running_count = episode_count
        self._sampling_count = 0
        self._waiters: dict[tuple[int, int], asyncio.Future[None]] = {}
        self._timer: asyncio.TimerHandle | None = None

    async def generate_turn(self, order_key: tuple[int, int], request: PolicyRequest) -> Turn | None:
        """Wait at the barrier, then forward `request`. Requests are released in ascending `order_key`."""
        future: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._waiters[order_key] = future
        self._reschedule_release()
        await future
        self._sampling_count += 1
        try:
            return await self.policy.generate_turn(request)
        finally:
            self._sampling_count -= 1
            self._reschedule_release()

    def remove_episode(self) -> None:
        """Decrement the number of episodes that the barrier waits for, after one has finished."""
        self._running_count -= 1
        self._reschedule_release()

    def _reschedule_release(self) -> None:
        if self._timer:
            self._timer.cancel()
        if self._waiters and not self._sampling_count:
            self._schedule_release(0 if len(self._waiters) >= self._running_count else _BARRIER_TIMEOUT_TICKS)

    def _schedule_release(self, tick_count: int) -> None:
        """Release the waiters after `tick_count` timer ticks. Counting ticks excludes time in which the loop was
        blocked.
        """
        loop = asyncio.get_running_loop()
        if tick_count:
            self._timer = loop.call_later(
                _BARRIER_TIMEOUT_SECONDS / _BARRIER_TIMEOUT_TICKS, self._schedule_release, tick_count - 1
            )
        else:
            self._timer = loop.call_later(0, self._release_waiters)

    def _release_waiters(self) -> None:
        for order_key in sorted(self._waiters):
            if not (future := self._waiters.pop(order_key)).done():
                future.set_result(None)


class _BarrierPolicy:
    """The policy of one episode, which sends its requests through a `_TurnBarrier`."""

    def __init__(self, barrier: _TurnBarrier, order_key: tuple[int, int]) -> None:
        self._barrier = barrier
        self._order_key = order_key
        self.renderer = getattr(barrier.policy, "renderer", None)  # for an agent's count_tokens requests

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        return await self._barrier.generate_turn(self._order_key, request)
