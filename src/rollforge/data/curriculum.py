"""An adaptive curriculum: it samples tasks by their recent pass rate, preferring those whose rewards differ.

A group's disagreement is twice the fraction of its pairs of episodes with unequal rewards, capped at 1. For a pass rate
p it is about 4p(1 - p), and it does not depend on the rewards' scale. A task's estimate is the exponential moving
average of its groups' disagreement, with its bucket's estimate as the prior. A bucket is the tasks of one environment
that agree on `curriculum_fields`, so a task that was never sampled gets the estimate of similar tasks.
"""

import json
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import load_file, save

from rollforge.config.train import TrainSettings
from rollforge.data.fields import Fields, format_field_names, get_nested_value
from rollforge.data.task_sampler import TaskPools
from rollforge.errors import InputError
from rollforge.types import Episode, Task, group_episodes
from rollforge.utils.checksums import Checksums, compute_checksums
from rollforge.utils.seeds import derive_seed
from rollforge.utils.weight_schedules import interpolate_weights

_STATE_FILE = "curriculum.safetensors"
_PLAN_PREFIX = "plan."
_UNIFORM_FRACTION = 0.1  # of the samples, so that a task that becomes solvable is found again
_TASK_DECAY = 0.7  # per group of the task
_BUCKET_DECAY = 0.95  # per group of the bucket
_TASK_PRIOR_COUNT = 1.0
_BUCKET_PRIOR_COUNT = 0.5  # of groups with the maximum disagreement, so that every bucket is tried early


def compute_disagreement(rewards: Sequence[float]) -> float:
    """Return twice the fraction of pairs of `rewards` that are unequal, capped at 1, or 0 without a pair."""
    pair_count = len(rewards) * (len(rewards) - 1)
    equal_count = sum(count * (count - 1) for count in Counter(rewards).values())
    return min(1.0, 2 * (pair_count - equal_count) / pair_count) if pair_count else 0.0


def assign_buckets(tasks: Iterable[Task], field_names: Sequence[str]) -> NDArray[np.int64]:
    """Return each task's bucket index. Raise InputError if no task has one of `field_names`."""
    indices_by_key: dict[tuple[str | None, ...], int] = {}
    buckets = []
    for task in tasks:
        key = (task.env, *[_serialize_field(task, name) for name in field_names])
        buckets.append(indices_by_key.setdefault(key, len(indices_by_key)))
    for position, name in enumerate(field_names, 1):
        if buckets and all(key[position] is None for key in indices_by_key):
            raise InputError(
                f"curriculum_fields has '{name}', which no task has. The fields of {task.origin} are: "
                f"{format_field_names(task.row)}."
            )
    return np.array(buckets, np.int64)


def _serialize_field(task: Task, name: str) -> str | None:
    """Return the field `name` of the prepared row, or else of the original row, as text. Return None without it."""
    for row in (task.row, task.original or {}):
        try:
            value = get_nested_value(row if isinstance(row, Fields) else Fields(row), name)
        except KeyError:
            continue
        return json.dumps(value, sort_keys=True, default=str) if isinstance(value, dict) else str(value)
    return None


class Curriculum:
    """Selects the tasks of each batch. The estimates change only in `record_step`.

    A batch's tasks are planned `max_staleness` steps before it is trained on, and the plans are part of the checkpoint.
    The task order therefore depends on neither timing nor where the run was resumed.
    """

    def __init__(self, pools: TaskPools, settings: TrainSettings) -> None:
        self._settings = settings
        self._weights = [weight for _, weight in pools]
        self._pool_ends = np.cumsum([len(tasks) for tasks, _ in pools])
        tasks = [task for pool_tasks, _ in pools for task in pool_tasks]
        buckets = assign_buckets(tasks, settings.curriculum_fields)
        # Sorted by bucket, stratified sampling covers the buckets evenly. Several pools share no bucket, and a later
        # pool has higher bucket indices, so each pool keeps its range.
        order = np.argsort(buckets, kind="stable")
        self._tasks = [tasks[index] for index in order.tolist()]
        self._buckets = buckets[order]
        self.bucket_count = int(self._buckets[-1]) + 1
        self._task_statistics = np.zeros((2, len(tasks)))  # the decayed sum of disagreements, and the decayed count
        self._bucket_statistics = np.zeros((2, self.bucket_count))
        self._plans: dict[int, NDArray[np.int64]] = {}  # task indices, by batch number
        self._indices_by_id: dict[str, int] = {}  # of the tasks that have been selected

    def get_batch_tasks(self, batch_number: int) -> list[Task]:
        """Return the tasks of batch `batch_number`, counted from 1. Repeated calls return the same tasks."""
        if batch_number not in self._plans:
            seed = derive_seed(self._settings.seed, "curriculum", batch_number)
            self._plans[batch_number] = self._sample_indices(batch_number, self._settings.prompts_per_step, seed)
        return self._get_tasks(self._plans[batch_number])

    def sample_tasks(self, batch_number: int, task_count: int, seed: int) -> list[Task]:
        """Return `task_count` additional tasks for batch `batch_number`, from the current estimates."""
        return self._get_tasks(self._sample_indices(batch_number, task_count, seed))

    def record_step(self, episodes: Iterable[Episode], collected_count: int) -> None:
        """Update the estimates with a finished step's `episodes`. The run has collected `collected_count` batches."""
        # These batches are in flight already, unless they are beyond `steps`, which may be raised later.
        for batch_number in range(collected_count + 1, collected_count + self._settings.max_staleness + 1):
            self.get_batch_tasks(batch_number)
        self._plans = {number: plan for number, plan in self._plans.items() if number > collected_count}
        for group in group_episodes(episodes):
            index = self._indices_by_id[group[0].task_id]
            bucket = self._buckets[index]
            rewards = [episode.reward for episode in group if episode.reward is not None]
            observation = [compute_disagreement(rewards), 1]
            self._task_statistics[:, index] = _TASK_DECAY * self._task_statistics[:, index] + observation
            self._bucket_statistics[:, bucket] = _BUCKET_DECAY * self._bucket_statistics[:, bucket] + observation

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write the estimates and the plans into `directory`, and return the file's checksum."""
        arrays = {"tasks": self._task_statistics, "buckets": self._bucket_statistics}
        plans = {f"{_PLAN_PREFIX}{number}": plan for number, plan in self._plans.items()}
        (directory / _STATE_FILE).write_bytes(save(arrays | plans))
        return compute_checksums(directory, [_STATE_FILE])

    def load_checkpoint(self, directory: Path) -> None:
        """Restore the estimates and the plans from `directory`."""
        arrays = load_file(directory / _STATE_FILE)
        self._task_statistics[:] = arrays.pop("tasks")
        self._bucket_statistics[:] = arrays.pop("buckets")
        self._plans = {int(name.removeprefix(_PLAN_PREFIX)): plan for name, plan in arrays.items()}

    def _get_tasks(self, indices: NDArray[np.int64]) -> list[Task]:
        self._indices_by_id.update((self._tasks[index].id, index) for index in indices.tolist())
        return [self._tasks[index] for index in indices.tolist()]

    def _sample_indices(self, batch_number: int, task_count: int, seed: int) -> NDArray[np.int64]:
        """Sample one task from each of `task_count` equally likely strata, and return their indices, shuffled."""
        cumulative = np.cumsum(self._compute_probabilities(batch_number))
        generator = np.random.RandomState(seed % 2**32)  # its stream is frozen across NumPy releases
        quantiles = (generator.permutation(task_count) + generator.random_sample(task_count)) / task_count
        thresholds = quantiles * np.nextafter(cumulative[-1], 0)
        return np.asarray(np.searchsorted(cumulative, thresholds, side="right"), dtype=np.int64)

    def _compute_probabilities(self, batch_number: int) -> NDArray[np.float64]:
        """Return each task's unnormalized probability. A pool's total is its mixture weight."""
        bucket_sums, bucket_counts = self._bucket_statistics
        bucket_estimates = (bucket_sums + _BUCKET_PRIOR_COUNT) / (bucket_counts + _BUCKET_PRIOR_COUNT)
        task_sums, task_counts = self._task_statistics
        scores: NDArray[np.float64] = (_TASK_PRIOR_COUNT * bucket_estimates)[self._buckets]
        scores += task_sums
        scores /= task_counts + _TASK_PRIOR_COUNT
        scores *= scores  # unsquared, the many tasks with a low estimate would outweigh the few with a high one
        pool_weights = interpolate_weights(self._weights, batch_number)
        for pool_scores, weight in zip(np.split(scores, self._pool_ends[:-1]), pool_weights, strict=True):
            pool_scores *= weight * (1 - _UNIFORM_FRACTION) / pool_scores.sum()
            pool_scores += weight * _UNIFORM_FRACTION / len(pool_scores)
        return scores
