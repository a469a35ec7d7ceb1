"""Samples tasks in a deterministic order that depends only on the seed and the step, and selects held-out tasks."""

import heapq
import json
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import count, islice

import numpy as np
from numpy.typing import ArrayLike, NDArray

from rollforge.errors import InputError
from rollforge.types import Task
from rollforge.utils.seeds import derive_seed
from rollforge.utils.weight_schedules import Weight, interpolate_weights

type TaskPools = Sequence[tuple[Sequence[Task], Weight]]


class TaskSampler:
    """Interleaves `(tasks, weight)` pools in proportion to their weights. Each pool repeats in shuffled epochs."""

    def __init__(self, pools: TaskPools, tasks_per_step: int, seed: int) -> None:
        self._pools = pools
        self._tasks_per_step = tasks_per_step
        self._seed = seed

    def iter_from_step(self, step: int) -> Iterator[list[Task]]:
        """Yield the tasks of `step`, counted from 1, and of every later step."""
        weights = [weight for _, weight in self._pools]
        if any(isinstance(weight, Mapping) for weight in weights):
            schedule = _interleave_scheduled_pools(weights, self._tasks_per_step)
        else:
            schedule = _interleave_constant_pools(interpolate_weights(weights, step))
        skipped_count = (step - 1) * self._tasks_per_step
        next(islice(schedule, skipped_count, skipped_count), None)
        while True:
            yield [self._get_task(*slot) for slot in islice(schedule, self._tasks_per_step)]

    def _get_task(self, pool_index: int, position: int) -> Task:
        tasks = self._pools[pool_index][0]
        epoch, offset = divmod(position, len(tasks))
        return tasks[int(compute_epoch_order(len(tasks), self._seed, epoch)[offset])]


def _interleave_constant_pools(weights: Sequence[float]) -> Iterator[tuple[int, int]]:
    """Return an infinite iterator of (pool index, position in the pool), in proportion to `weights`."""
    schedules = [_iter_pool_schedule(pool_index, weight) for pool_index, weight in enumerate(weights) if weight]
    return ((pool_index, position) for _, pool_index, position in heapq.merge(*schedules))


def _interleave_scheduled_pools(weights: Sequence[Weight], tasks_per_step: int) -> Iterator[tuple[int, int]]:
    """Yield (pool index, position in the pool) from step 1 on, each from the pool furthest below its quota."""
    deficits = [0.0] * len(weights)
    positions = [0] * len(weights)
    for step in count(1):
        step_weights = interpolate_weights(weights, step)
        active_indices = [index for index, weight in enumerate(step_weights) if weight]
        for index in active_indices:
            deficits[index] += tasks_per_step * step_weights[index] / sum(step_weights)
        for _ in range(tasks_per_step):
            index = max(active_indices, key=deficits.__getitem__)
            yield index, positions[index]
            deficits[index] -= 1
            positions[index] += 1


def _iter_pool_schedule(pool_index: int, weight: float) -> Iterator[tuple[float, int, int]]:
    """Return an infinite iterator of (virtual time, pool index, position), with times spaced by 1 / `weight`."""
    return (((position + 0.5) / weight, pool_index, position) for position in count())


_PROMPT_ENCODER = json.JSONEncoder(sort_keys=True, default=str)


@lru_cache(maxsize=8)
def compute_epoch_order(size: int, seed: int, epoch: int) -> NDArray[np.int64]:
    """Return the permutation of `range(size)` for this seed and epoch."""
    # RandomState's stream is frozen across NumPy releases, so an upgrade cannot reorder a resumed run.
    return np.random.RandomState(derive_seed(seed, "epoch", epoch) % 2**32).permutation(size)


def hash_prompt(prompt: object) -> int:
    """Return a hash of `prompt` that is stable across processes."""
    return derive_seed(_PROMPT_ENCODER.encode(prompt))


def compute_held_out_mask(
    keys: ArrayLike, fraction: float, seed: int, key_description: str = "distinct prompts"
) -> NDArray[np.bool_]:
    """Return a mask that holds out `fraction` of the distinct `keys`. Raise InputError if that is all of them.

    Items with the same key are in the same split, so a repeated prompt is never both trained on and held out.
    """
    distinct = np.unique(keys)
    shuffled = distinct[compute_epoch_order(len(distinct), derive_seed(seed, "held out"), 0)]
    is_held_out = np.isin(keys, shuffled[: max(1, round(fraction * len(distinct)))])
    if is_held_out.all():
        raise InputError(f"eval_fraction {fraction} of {len(distinct)} {key_description} leaves none to train on.")
    return is_held_out
