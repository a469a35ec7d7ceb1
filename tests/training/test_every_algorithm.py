"""Properties of every registered language model algorithm: it learns, it resumes exactly, and it has a recipe."""

import json
from pathlib import Path

import pytest
from support.language_jobs import make_dataset_rows, make_job_settings, write_rows
from support.tiny_models import make_byte_tokenizer, read_lines, read_run_record, save_tiny_model

import rollforge
from rollforge import InputError
from rollforge.config.algorithm_specs import DATASET_ALGORITHMS, LANGUAGE_ALGORITHMS
from rollforge.config.train import TrainSettings
from rollforge.recipes.loader import BUILTIN_RECIPES_DIRECTORY, load_raw_values


def score_lowercase_letters(reply, task):
    return sum(character in "abcdefghijklmnopqrstuvwxyz" for character in reply) / 4


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize("algo", LANGUAGE_ALGORITHMS)
def test_algorithm_improves_held_out_metric(job, algo, lora):
    job = make_job_settings(
        algo, job | {"env": score_lowercase_letters, "max_new_tokens": 4, "steps": 25, "lr": 1e-2, "quiet": True}, 4
    )
    job |= {"lora_rank": 8, "lora_alpha": 16} if lora else {}
    if algo in DATASET_ALGORITHMS:
        job |= {"data": make_dataset_rows(algo, 100), "eval_data": make_dataset_rows(algo, 30, seed=1), "batch_size": 8}
    else:
        job |= {"eval_tasks": [{"prompt": f"What is {n} and {n}?"} for n in (5, 6, 7, 8)], "eval_samples": 32}
        job |= {"group_size": 8} | ({} if algo == "distill" else {"kl": 0.01})
    job |= {"epochs_per_step": 2, "critic_lr": 1e-3} if algo == "ppo" else {}
    summary = rollforge.train(**job)
    if "eval_loss_after" in summary:
        assert summary["eval_loss_after"] < 0.8 * summary["eval_loss_before"]
        assert summary.get("eval_accuracy_after", 1) > 0.9
    else:
        assert summary["eval_after"] > summary["eval_before"] + 0.15


@pytest.mark.parametrize("algo", LANGUAGE_ALGORITHMS)
@pytest.mark.parametrize("stop_after", [1, 2, 3])
def test_algorithm_resumes_exactly_across_epoch_boundary(job, algo, stop_after):
    job = make_job_settings(algo, job | {"eval_every": 2, "eval_fraction": 0.2, "warmup_steps": 2, "quiet": True})
    job |= {"lora_rank": 2} if stop_after == 2 else {}
    job |= {"minibatches": 2, "epochs_per_step": 2} if stop_after == 3 and algo not in DATASET_ALGORITHMS else {}
    rollforge.train(**job | {"out": "unbroken"})
    rollforge.train(**job | {"steps": stop_after})
    rollforge.train(**job)
    assert [line["step"] for line in read_lines("run/eval_metrics.jsonl")] == sorted({0, 2, 4, stop_after})
    resumed, uninterrupted = read_run_record("run"), read_run_record("unbroken")
    for record in (resumed, uninterrupted):  # the shorter run's last step was also a candidate for best
        del record["summary"]["best"]
    for name in resumed["logs"].keys() & {"eval_metrics.jsonl", "eval_episodes.jsonl"}:  # ignore its extra evaluation
        lines = resumed["logs"][name].splitlines(keepends=True)
        resumed["logs"][name] = b"".join(line for line in lines if json.loads(line)["step"] % 2 == 0)
    assert resumed == uninterrupted
    assert rollforge.train(Path("run/config.yaml"), out="run")["steps"] == 4


@pytest.mark.parametrize("algo", LANGUAGE_ALGORITHMS)
def test_builtin_recipe_trains_one_step(job, algo, monkeypatch):
    recipe = BUILTIN_RECIPES_DIRECTORY / "train" / f"{'quickstart' if algo == 'grpo' else algo}.yaml"
    values = load_raw_values(TrainSettings, recipe, {})
    assert values.get("algo", "grpo") == algo
    recipe_overrides = {"model": job["model"], "steps": 1} | ({"teacher": job["model"]} if "teacher" in values else {})
    recipe_overrides |= {"eval_tasks": "tasks.jsonl"} if "env" in values else {}
    assert rollforge.train(recipe.stem, **recipe_overrides)["steps"] == 1


def test_model_with_lowest_eval_loss_is_saved_as_best(job):
    job = make_job_settings("sft", job | {"lr": 3e-2, "steps": 30, "eval_every": 3}) | {
        "eval_data": make_dataset_rows("sft", 20, seed=1)
    }
    best = rollforge.train(**job)["best"]
    assert best == min(read_lines("run/eval_metrics.jsonl"), key=lambda line: line["eval_loss"])
    assert 0 < best["step"] < 30  # it overfits
    second_summary = rollforge.train(**job | {"model": "run/best", "steps": 1, "out": "again"})
    assert second_summary["eval_loss_before"] == pytest.approx(best["eval_loss"], abs=1e-5)


def test_dynamic_sampling_replaces_groups_and_logs_unfiltered_reward(job):
    def reward(reply, task):
        return sum(map(ord, reply)) % 97 if task["answer"] == "0" else 1

    summary = rollforge.train(**job | {"env": reward, "steps": 2, "overlong_share": 0}, algo="dapo")
    for line in read_lines("run/metrics.jsonl"):
        episodes = [episode for episode in read_lines("run/episodes.jsonl") if episode["step"] == line["step"]]
        assert [episode["task_id"] for episode in episodes if episode["advantage"] is not None] == ["0"] * 8
        assert len({episode["group"] for episode in episodes}) == len(episodes) / 4 > 2
        assert line["reward"] == pytest.approx(sum(episode["reward"] for episode in episodes) / len(episodes))
    assert summary["rows_per_learner"] == [16]


def test_dynamic_sampling_stops_after_sampling_rounds(job, capsys):
    rollforge.train(**job | {"env": lambda reply, task: 1, "steps": 1, "sampling_rounds": 3}, algo="dapo")
    assert len(read_lines("run/episodes.jsonl")) == 3 * 8
    assert "ran out of sampling_rounds" in capsys.readouterr().err


@pytest.mark.parametrize("algo", ["grpo", "ppo", "rloo", "distill"])
def test_step_without_trained_tokens_leaves_weights_unchanged(job, algo):
    job = make_job_settings(
        algo, job | {"max_new_tokens": 1, "skip_cut_replies": True, "weight_decay": 0.1, "steps": 2}
    )
    assert rollforge.train(**job)["rows_per_learner"] == [0]
    assert Path("run/model/model.safetensors").read_bytes() == Path(job["model"], "model.safetensors").read_bytes()


def test_distillation_requires_same_vocabulary_but_no_reward(job):
    job = make_job_settings("distill", job | {"eval_tasks": "tasks.jsonl", "steps": 1})
    del job["env"]
    summary = rollforge.train(**job)
    assert ("eval_loss_after" in summary, "eval_after" in summary) == (True, False)
    save_tiny_model(
        "other", tokenizer=make_byte_tokenizer(special=["<|user|>", "<|system|>", "<|assistant|>", "<|end|>"])
    )
    with pytest.raises(InputError, match="teacher 'other' has a different vocabulary than model: 2 of 262"):
        rollforge.train(**job | {"teacher": "other", "out": "refused"})


@pytest.mark.parametrize(
    ("algo", "overrides", "message"),
    [
        ("grpo", {"teacher": "t"}, "is for distill, and algo is grpo"),
        ("sft", {"kl": 0.1}, "is for grpo"),
        ("sft", {"data": []}, "is required for sft"),
        ("dpo", {"tasks": "tasks.jsonl"}, "trains on data, not tasks"),
        ("reward_model", {"env": "sums"}, "takes no env"),
        ("grpo", {"minibatches": 3}, "at most prompts_per_step"),
        ("grpo", {"lora_rank": 2, "lora_targets": ["q_proj", "v_porj"]}, "Did you mean 'v_proj'"),
        ("sft", {"eval_every": 2}, "needs a held-out set"),
        ("grpo", {"lora_rank": 2, "lora_targets": "norm"}, "not a linear layer of the model's backbone"),
        ("rewards.py:varied", {}, "should be a class that extends an objective"),
    ],
)
def test_ignored_or_missing_setting_raises_input_error(job, algo, overrides, message):
    with pytest.raises(InputError, match=message):
        rollforge.train(**make_job_settings(algo, job) | overrides)


def test_documented_custom_objectives_train_from_user_file(job):
    """Run the example in docs/algorithms.md."""
    page = Path(__file__).parents[2].joinpath("docs/algorithms.md").read_text()
    Path("mine.py").write_text(page.split("```python\n# mine.py\n")[1].split("```")[0])
    rollforge.train(**job | {"steps": 1}, algo="mine.py:MedianGrpo", algo_args={"penalty": 0.5})
    group = sorted(read_lines("run/episodes.jsonl")[:4], key=lambda episode: episode["reward"])
    assert group[1]["advantage"] == pytest.approx((group[1]["reward"] - group[2]["reward"]) / 2)
    Path("mine.py").write_text(Path("mine.py").read_text() + "# changed")
    with pytest.raises(InputError, match="the objective's code has changed"):
        rollforge.train(**job, algo="mine.py:MedianGrpo", algo_args={"penalty": 0.5})
    write_rows("data.jsonl", make_dataset_rows("sft", 4))
    assert rollforge.train(algo="mine.py:FocalSft", model=job["model"], data="data.jsonl", steps=1)["steps"] == 1
