"""Tests named validation sets and `best_metric`."""

from pathlib import Path
from statistics import fmean

import pytest
from support.language_jobs import make_dataset_rows, make_job_settings, write_rows
from support.tiny_models import read_lines

import rollforge
from rollforge import InputError


def score_with_sign(reply, task):
    return task["sign"] * sum(map(ord, reply))


def test_task_sets_have_separate_curves_and_one_chooses_best(job):
    eval_sets = {
        name: {"tasks": [{"prompt": f"{name} {index}", "sign": sign} for index in range(count)]}
        for name, sign, count in [("positive", 100, 3), ("negative", -1, 2)]
    }
    job |= {"env": score_with_sign, "tasks": [{"prompt": "Train.", "sign": 1}], "lr": 0.05, "steps": 3}
    job |= {"eval_sets": eval_sets, "eval_tasks": [{"prompt": "Other.", "sign": 0}], "eval_every": 1}
    with pytest.raises(InputError, match="Did you mean 'eval/negative/reward'"):
        rollforge.train(**job, best_metric="eval/negativ/reward")
    summary = rollforge.train(**job, best_metric="eval/negative/reward")
    evaluations = read_lines("run/eval_metrics.jsonl")
    for line in evaluations:
        episodes = [episode for episode in read_lines("run/eval_episodes.jsonl") if episode["step"] == line["step"]]
        assert [episode["group"] for episode in episodes] == list(range(6))
        assert line["eval_reward"] == pytest.approx(fmean(episode["reward"] for episode in episodes))
        assert line["eval/default/reward"] == 0
        for name in eval_sets:
            rewards = [episode["reward"] for episode in episodes if episode["task_id"].startswith(f"{name}/")]
            assert line[f"eval/{name}/reward"] == pytest.approx(fmean(rewards))
    assert summary["best"]["step"] == max(evaluations, key=lambda line: line["eval/negative/reward"])["step"]
    assert summary["best"]["step"] != max(evaluations, key=lambda line: line["eval_reward"])["step"]
    assert summary["eval_sets"]["positive"] == {
        "reward_before": evaluations[0]["eval/positive/reward"],
        "reward_after": evaluations[-1]["eval/positive/reward"],
    }


def test_data_sets_match_separate_runs_and_are_compared_on_resume(job):
    job = make_job_settings("sft", job | {"steps": 2, "eval_every": 1})
    Path("recipes").mkdir()
    write_rows("recipes/a.jsonl", make_dataset_rows("sft", 3, seed=1))
    write_rows("recipes/b.jsonl", make_dataset_rows("sft", 1, seed=2))
    Path("recipes/sets.yaml").write_text(
        "{eval_sets: {a: {data: a.jsonl}, b: {data: b.jsonl}}, best_metric: eval/b/loss}"
    )
    summary = rollforge.train("recipes/sets.yaml", **job)
    losses = [
        rollforge.train(**job | {"out": name}, eval_data=f"recipes/{name}.jsonl")["eval_loss_after"] for name in "ab"
    ]
    assert [summary["eval_sets"][name]["loss_after"] for name in "ab"] == losses
    assert summary["eval_loss_after"] == pytest.approx(fmean(losses, [3, 1]))
    assert summary["best"] == min(read_lines("run/eval_metrics.jsonl"), key=lambda line: line["eval/b/loss"])
    assert rollforge.train("run/config.yaml", steps=3)["steps"] == 3
    write_rows("recipes/b.jsonl", make_dataset_rows("sft", 1, seed=3))
    with pytest.raises(InputError, match="content of eval_sets"):
        rollforge.train("run/config.yaml", steps=4)


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("grpo", {"eval_sets": {"a": "tasks.jsonl"}}, "each set should be"),
        ("grpo", {"eval_sets": '{"a": {"task": "tasks.jsonl"}}'}, "each set should be"),
        ("grpo", {"eval_sets": {"a": {}}}, "has no tasks and no data"),
        ("grpo", {"eval_sets": {"a/b": {"tasks": "tasks.jsonl"}}}, "should have only letters"),
        ("grpo", {"eval_sets": {"default": {"tasks": "tasks.jsonl"}}}, "is reserved"),
        ("grpo", {"eval_sets": {"a": {"data": "tasks.jsonl"}}}, "evaluated only on tasks"),
        ("sft", {"eval_sets": {"a": {"tasks": "tasks.jsonl"}}}, "need an env"),
        ("grpo", {"best_metric": "eval_reward"}, "needs eval_every"),
    ],
)
def test_invalid_validation_setting_raises_input_error(job, algo, overrides, message):
    with pytest.raises(InputError, match=message):
        rollforge.train(**make_job_settings(algo, job) | overrides)
