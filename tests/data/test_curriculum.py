"""Tests the curriculum and mixture schedules on simulated rewards, without a model."""

import random
from collections import Counter
from itertools import islice
from statistics import fmean

import pytest

from rollforge import InputError
from rollforge.config.train import TrainSettings
from rollforge.data.curriculum import Curriculum, compute_disagreement
from rollforge.data.task_sampler import TaskSampler
from rollforge.recipes.loader import resolve_settings
from rollforge.types import Episode, Task


def make_tasks(count, env="env"):
    return [Task(f"{env}/{index}", [], {"level": index % 10}, "tasks", env) for index in range(count)]


def make_curriculum(pools, **settings):
    return Curriculum(pools, TrainSettings(model="model", prompts_per_step=8, **settings))


def simulate_steps(curriculum, steps, get_pass_rate):
    """Return the tasks of `steps`, whose episodes pass with the probability `get_pass_rate(task)`."""
    sampled_tasks = []
    for step in steps:
        generator = random.Random(step)
        tasks = curriculum.get_batch_tasks(step)
        episodes = [
            Episode(task.id, step, group, sample, [], reward=float(generator.random() < get_pass_rate(task)))
            for group, task in enumerate(tasks)
            for sample in range(8)
        ]
        curriculum.record_step(episodes, step)
        sampled_tasks += tasks
    return sampled_tasks


@pytest.mark.parametrize(
    ("rewards", "expected"),
    [([], 0), ([1], 0), ([3] * 8, 0), ([1] + [0] * 7, 2 * 7 / 28), ([-5] + [70] * 7, 2 * 7 / 28), ([0.1, 0.2, 0.3], 1)],
)
def test_disagreement_counts_unequal_pairs(rewards, expected):
    assert compute_disagreement(rewards) == pytest.approx(expected)


def test_fields_generalize_to_unseen_tasks_and_follow_a_changing_pass_rate():
    curriculum = make_curriculum([(make_tasks(20_000), 1)], curriculum_fields="level")
    tasks = simulate_steps(curriculum, range(1, 31), lambda task: {3: 0.5, 0: 1}.get(task.row["level"], 0))
    assert len({task.id for task in tasks}) > 0.9 * len(tasks)
    assert fmean(task.row["level"] == 3 for task in tasks[80:]) > 0.75  # uniform sampling gives 0.1
    tasks = simulate_steps(curriculum, range(31, 131), lambda task: {4: 0.5, 3: 1}.get(task.row["level"], 0))
    assert fmean(task.row["level"] == 4 for task in tasks[-160:]) > 0.75


def test_small_task_set_needs_no_fields():
    curriculum = make_curriculum([(make_tasks(50), 1)])
    tasks = simulate_steps(curriculum, range(1, 61), lambda task: 0.5 * (task.row["level"] == 3))
    assert fmean(task.row["level"] == 3 for task in tasks[-160:]) > 0.4  # uniform sampling gives 0.1


def test_curriculum_keeps_mixture_weights():
    curriculum = make_curriculum([(make_tasks(30, "a"), {10: 3, 11: 0}), (make_tasks(70, "b"), 1)])
    tasks = simulate_steps(curriculum, range(1, 21), lambda task: 0.5 * (task.env == "b"))
    assert Counter(task.env for task in tasks[:80]) == {"a": 60, "b": 20}
    assert {task.env for task in tasks[80:]} == {"b"}


def test_unknown_curriculum_field_raises_input_error():
    with pytest.raises(InputError, match="curriculum_fields has 'difficulty', which no task has"):
        make_curriculum([(make_tasks(3), 1)], curriculum_fields=["level", "difficulty"])


def test_scheduled_weights_are_interpolated_and_independent_of_the_first_step():
    sampler = TaskSampler([("ab", {2: 1, 6: 0}), ("vwxyz", {2: 0, 6: 1})], 4, seed=0)
    steps = list(islice(sampler.iter_from_step(1), 8))
    assert [sum(task in "ab" for task in tasks) for tasks in steps] == [4, 4, 3, 2, 1, 0, 0, 0]
    assert list(islice(sampler.iter_from_step(4), 5)) == steps[3:]


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ([{1: 1, 5: 0}, {5: 0, 9: 1}], "every weight in env is 0 at step 5"),
        ([{1: -1}, 1], "weights by step"),
        ([{"end": 1}, 1], "weights by step"),
        ([0, 1], "greater than 0"),
    ],
)
def test_invalid_weight_schedule_raises_input_error(weights, message):
    env = [{"env": "sums", "weight": weight} for weight in weights]
    with pytest.raises(InputError, match=message):
        resolve_settings(TrainSettings, None, {"model": "model", "env": env})
