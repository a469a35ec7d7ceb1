"""Tests which tasks and examples a run trains on: the curriculum, mixture schedules and `epochs`."""

from collections import Counter
from pathlib import Path

import pytest
from support.language_jobs import make_dataset_rows, write_rows
from support.tiny_models import read_lines, read_run_record

import rollforge
from rollforge import InputError


def score_level_zero(reply, task):
    return sum(map(ord, reply)) % 97 if task["level"] == 0 else 0


@pytest.fixture
def curriculum_job(job):
    rows = [{"prompt": f"Task {index}", "level": index % 4} for index in range(40)]
    job |= {"env": score_level_zero, "tasks": rows, "curriculum": True, "curriculum_fields": "level"}
    return job | {"steps": 6, "prompts_per_step": 4, "group_size": 2, "max_new_tokens": 2}


def read_task_ids(run):
    return [episode["task_id"] for episode in read_lines(f"{run}/episodes.jsonl")]


@pytest.mark.parametrize("settings", [{}, {"sampling_rounds": 2}, {"max_staleness": 2}])
def test_curriculum_prefers_unequal_rewards_and_resumes_exactly(curriculum_job, settings):
    job = curriculum_job | settings
    rollforge.train(**job | {"out": "unbroken"})
    rollforge.train(**job | {"steps": 3})
    rollforge.train(**job)
    task_ids = read_task_ids("run")
    assert task_ids == read_task_ids("unbroken")
    assert sum(int(task_id) % 4 == 0 for task_id in task_ids[-16:]) > 8  # uniform sampling gives 4
    if "max_staleness" not in settings:  # there, the weights that sample an episode depend on timing
        assert read_run_record("run") == read_run_record("unbroken")


def test_curriculum_checkpoint_excludes_an_unfinished_step(curriculum_job):
    rollforge.train(**curriculum_job | {"out": "unbroken"})
    with rollforge.Trainer(**curriculum_job) as trainer:
        trainer.step()
        trainer.collect()
    rollforge.train(**curriculum_job)
    assert read_task_ids("run") == read_task_ids("unbroken")


def test_weight_schedule_resumes_from_config_file(job):
    weights = {"first": {1: 1, 3: 0}, "second": {1: 0, 3: 1}}
    env = [{"env": job["env"], "name": name, "tasks": job["tasks"], "weight": weights[name]} for name in weights]
    rollforge.train(**job | {"env": env, "tasks": None, "steps": 2})
    rollforge.train("run/config.yaml", steps=3)
    envs = [episode["env"] for episode in read_lines("run/episodes.jsonl")[::4]]
    assert envs == ["first"] * 3 + ["second"] * 3


def test_epochs_visit_every_task_and_can_be_extended(job):
    with pytest.raises(InputError, match="epochs=1 of 4 rows is 2 steps, but steps is 4"):
        rollforge.train(**job, epochs=1)
    del job["steps"]
    assert rollforge.train(**job, epochs=1)["steps"] == 2
    assert rollforge.train("run/config.yaml")["steps"] == 2
    assert rollforge.train("run/config.yaml", epochs=2)["steps"] == 4
    assert Counter(read_task_ids("run")) == dict.fromkeys("0123", 8)
    assert rollforge.train("run/config.yaml", steps=5)["steps"] == 5


def test_epochs_exclude_overlong_examples_and_replace_a_recipes_steps(job):
    rows = make_dataset_rows("sft", 6) + [{"prompt": "long " * 50, "completion": "yes"}] * 6
    write_rows("data.jsonl", rows)
    Path("recipe.yaml").write_text("{algo: sft, data: data.jsonl, steps: 50, batch_size: 2, max_tokens: 60}")
    summary = rollforge.train("recipe.yaml", model=job["model"], epochs=0.6)
    assert (summary["steps"], summary["examples_too_long"]) == (2, 6)
    assert rollforge.train("recipe.yaml", model=job["model"], epochs=1)["out"] == summary["out"]
