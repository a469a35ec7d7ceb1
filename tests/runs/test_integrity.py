"""Tests that a run directory stays consistent when it is corrupted, copied, extended or resumed with another reward."""

import json
import os
import shutil
import sys
from itertools import pairwise
from pathlib import Path

import pytest
from recorded.record_runs import write_control_dataset
from support.tiny_models import read_lines, read_run_record

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.learner.optimizer import AdamW
from rollforge.runs.directory import RunDirectory
from rollforge.serve.model.server import serve_model
from rollforge.utils.files import read_yaml, write_atomically

SCALED_REWARD = "import zlib\ndef reward(reply):\n    return {scale} * (1 + zlib.crc32(reply.encode()) / 2**32)\n"


@pytest.fixture
def control_job(job):
    write_control_dataset("CartPole-v1")
    settings = {"algo": "bc", "data": "CartPole-v1.npz", "env": "gymnasium:CartPole-v1", "max_episode_steps": 20}
    return settings | {"out": "run", "steps": 4, "hidden": [16], "eval_samples": 2, "device": "cpu"}


@pytest.fixture(params=["job", "control_job"])
def any_job(request):
    return request.getfixturevalue(request.param) | {"quiet": True}


def read_files(directory):
    return {
        str(path.relative_to(directory)): path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()
    }


def corrupt_tensor_data(path):
    """Overwrite part of the tensor data, leaving the size and the header valid."""
    with Path(path).open("r+b") as file:
        file.seek(-256, os.SEEK_END)
        file.write(bytes(256))


def truncate_file(path):
    os.truncate(path, Path(path).stat().st_size // 2)


def train_until_interrupt(interrupted_step, **settings):
    original_step = AdamW.step

    def step_or_interrupt(optimizer, gradients, step, *arguments):
        if step == interrupted_step:
            raise KeyboardInterrupt
        original_step(optimizer, gradients, step, *arguments)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(AdamW, "step", step_or_interrupt)
        try:
            rollforge.train(**settings, checkpoint_every=1)
        except KeyboardInterrupt:
            return
    pytest.fail(f"The run did not reach step {interrupted_step}.")


def read_steps(path):
    return [line["step"] for line in read_lines(path)]


@pytest.mark.parametrize("operation", ["rename", "replace", "fsync", "rmdir"])
def test_interrupted_directory_replacement_keeps_one_copy(tmp_path, monkeypatch, operation):
    (tmp_path / "best").mkdir()
    (tmp_path / "best/weights").write_text("old")
    original = getattr(os, operation)

    def interrupt_once(*arguments, **options):
        monkeypatch.setattr(os, operation, original)
        original(*arguments, **options)
        raise KeyboardInterrupt

    def replace_directory():
        with write_atomically(tmp_path / "best") as temporary_path:
            temporary_path.mkdir()
            (temporary_path / "weights").write_text("new")
            monkeypatch.setattr(os, operation, interrupt_once)

    with pytest.raises(KeyboardInterrupt, match=r"^$"):
        replace_directory()
    assert (tmp_path / "best/weights").read_text() in ("old", "new")


def test_directory_replacement_that_was_killed_is_recovered(tmp_path, monkeypatch):
    run = RunDirectory(tmp_path / "run")
    (run.path / "best").mkdir(parents=True)
    (run.path / "best/weights").write_text("old")
    run.write_metadata({"algo": "grpo"}, {})
    original_replace = os.replace

    def copy_then_replace(*arguments):
        shutil.copytree(run.path, tmp_path / "killed")
        original_replace(*arguments)

    with monkeypatch.context() as patches:
        patches.setattr(os, "replace", copy_then_replace)
        with write_atomically(run.path / "best") as temporary_path:
            temporary_path.mkdir()
    with RunDirectory(tmp_path / "killed").acquire_lock():
        assert read_files(tmp_path / "killed/best") == {"weights": b"old"}


@pytest.mark.parametrize(
    ("name", "damage"),
    [
        ("learner.safetensors", corrupt_tensor_data),
        ("learner.safetensors", truncate_file),
        ("position.json", truncate_file),
    ],
)
def test_damaged_checkpoint_falls_back_to_previous_one(any_job, name, damage):
    rollforge.train(**any_job | {"out": "uninterrupted"})
    train_until_interrupt(4, **any_job)
    damage(f"run/checkpoints/step-000003/{name}")
    rollforge.train(**any_job)
    assert read_files("run/model") == read_files("uninterrupted/model")
    assert Path("run/superseded/damaged-step-000003").is_dir()


def test_run_without_intact_checkpoint_is_rejected(any_job):
    rollforge.train(**any_job | {"steps": 2})
    corrupt_tensor_data("run/checkpoints/step-000002/learner.safetensors")
    files = read_files("run")
    with pytest.raises(RollforgeError, match="does not match its checksum"):
        rollforge.train(**any_job)
    assert read_files("run") == files


@pytest.mark.parametrize("content", [None, "", "{}", "- 1", "text"])
def test_missing_or_empty_config_is_rejected(any_job, content):
    rollforge.train(**any_job | {"steps": 1})
    Path("run/config.yaml").unlink()
    if content is not None:
        Path("run/config.yaml").write_text(content)
    with pytest.raises(InputError, match=r"config\.yaml is damaged or missing"):
        rollforge.train(**any_job | {"seed": 5})


def test_edited_config_does_not_hide_a_changed_setting(any_job):
    rollforge.train(**any_job | {"steps": 1})
    Path("run/config.yaml").write_text(Path("run/config.yaml").read_text().replace("seed: 0", "seed: 5"))
    with pytest.raises(InputError, match="seed was 0 and is now 5"):
        rollforge.train("run/config.yaml", steps=2)


def test_copied_config_resumes_in_copied_run_directory(any_job):
    rollforge.train(**any_job | {"steps": 1})
    original_files = read_files("run")
    shutil.copytree("run", "backups/copy")
    assert rollforge.train("backups/copy/config.yaml")["model"] == "backups/copy/model"
    assert rollforge.train("backups/copy/config.yaml", steps=2)["out"] == "backups/copy"
    shutil.copy("run/config.yaml", "alone.yaml")
    assert rollforge.train("alone.yaml", steps=2)["out"] == "runs/alone"
    assert read_files("run") == original_files


def test_config_resolves_paths_from_another_directory(any_job, tmp_path_factory, monkeypatch):
    rollforge.train(**any_job | {"steps": 1})
    project = Path.cwd()
    moved_project = shutil.copytree(project, tmp_path_factory.mktemp("moved") / "project")
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert rollforge.train(project / "run/config.yaml", steps=2)["steps"] == 2
    shutil.rmtree(project)
    assert rollforge.train(moved_project / "run/config.yaml", steps=3)["steps"] == 3
    assert not list(Path.cwd().iterdir())


def test_config_resolves_modules_and_file_arguments(job, tmp_path_factory, monkeypatch):
    Path("bonus.txt").write_text("3")
    Path("bonus_env.py").write_text(
        "class Bonus:\n"
        "    def __init__(self, task, path):\n"
        "        self.path = path\n"
        "    def reward(self, reply):\n"
        "        with open(self.path) as file:\n"
        "            return int(file.read())\n"
    )
    monkeypatch.setattr("sys.path", list(sys.path))
    rollforge.train(**job | {"env": "bonus_env:Bonus", "env_args": {"path": "bonus.txt"}, "steps": 1})
    config_path = Path("run/config.yaml").resolve()
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    assert rollforge.train(config_path, steps=2)["last_reward"] == 3
    assert read_yaml(config_path)["steps"] == 2


def test_corrected_reward_rescores_baseline_and_best(job):
    job |= {"env": "scaled.py:reward", "eval_tasks": "tasks.jsonl", "eval_every": 1}
    Path("scaled.py").write_text(SCALED_REWARD.format(scale=100))
    train_until_interrupt(3, **job)
    old_baseline = read_lines("run/eval_metrics.jsonl")[0]["eval_reward"]
    Path("scaled.py").write_text(SCALED_REWARD.format(scale=1))
    train_until_interrupt(3, **job)  # again from the checkpoint that has the old logs' lengths
    summary = rollforge.train(**job)
    evaluations = read_lines("run/eval_metrics.jsonl")
    assert summary["best"]["eval_reward"] == max(line["eval_reward"] for line in evaluations) < 2
    assert summary["eval_before"] == pytest.approx(old_baseline / 100)
    assert read_steps("run/eval_metrics.jsonl") == [0, 2, 3, 4]
    assert read_steps("run/eval_episodes.jsonl")[::4] == [0, 2, 3, 4]
    assert json.loads(Path("run/superseded/best-before-step-3/evaluation.json").read_text())["eval_reward"] > 100


def test_edited_reward_starts_new_run_in_default_directory(job):
    job |= {"env": "scaled.py:reward", "out": None}
    Path("scaled.py").write_text(SCALED_REWARD.format(scale=100))
    train_until_interrupt(3, **job)
    Path("scaled.py").write_text(SCALED_REWARD.format(scale=1))
    assert rollforge.train(**job)["out"] == "runs/reward-2"
    assert all(line["reward"] < 2 for line in read_lines("runs/reward-2/metrics.jsonl"))


def test_model_of_killed_extension_is_not_evaluated(any_job):
    rollforge.train(**any_job | {"steps": 1})
    train_until_interrupt(3, **any_job)
    evaluation = {name: any_job[name] for name in ("env", "tasks", "max_new_tokens") if name in any_job}
    with pytest.raises(InputError, match="is unfinished"):
        rollforge.evaluate(model="run", samples=1, **evaluation)
    assert rollforge.evaluate(model="run/model", samples=1, **evaluation)["failed"] == 0


@pytest.mark.parametrize(
    "damage",
    [
        shutil.rmtree,
        lambda path: truncate_file(next(path.glob("*.safetensors"))),
        lambda path: corrupt_tensor_data(next(path.glob("*.safetensors"))),
        lambda path: min(path.glob("*.json")).unlink(),
        lambda path: truncate_file(path.parent / "summary.json"),
    ],
)
def test_damaged_export_is_rewritten(any_job, damage):
    any_job["steps"] = 1
    summary = rollforge.train(**any_job)
    files, metrics = read_files("run/model"), read_lines("run/metrics.jsonl")
    damage(Path("run/model"))
    assert rollforge.train(**any_job) == summary
    assert (read_files("run/model"), read_lines("run/metrics.jsonl")) == (files, metrics)


def test_damaged_export_is_not_evaluated(any_job):
    rollforge.train(**any_job | {"steps": 1})
    corrupt_tensor_data(next(Path("run/model").glob("*.safetensors")))
    evaluation = {name: any_job[name] for name in ("env", "tasks", "max_new_tokens") if name in any_job}
    with pytest.raises(InputError, match="run/model is damaged"):
        rollforge.evaluate(model="run", samples=1, **evaluation)


def test_missing_adapter_is_rewritten(job):
    job |= {"steps": 1, "lora_rank": 2}
    rollforge.train(**job)
    weights = Path("run/adapter/adapter_model.safetensors").read_bytes()
    shutil.rmtree("run/adapter")
    rollforge.train(**job)
    assert Path("run/adapter/adapter_model.safetensors").read_bytes() == weights


def test_extension_keeps_last_evaluation(any_job):
    any_job |= {"eval_tasks": "tasks.jsonl"} if "tasks" in any_job else {}
    rollforge.train(**any_job | {"steps": 2})
    logs = {name: Path("run", name).read_text() for name in ("eval_metrics.jsonl", "eval_episodes.jsonl")}
    train_until_interrupt(3, **any_job)
    rollforge.train(**any_job)
    assert read_steps("run/eval_metrics.jsonl") == [0, 2, 4]
    assert all(Path("run", name).read_text().startswith(text) for name, text in logs.items())
    assert not list(Path("run/superseded").glob("eval*"))


@pytest.mark.parametrize("schedule", ["cosine", "linear"])
def test_extension_continues_learning_rate_decay(job, schedule):
    job |= {"lr_schedule": schedule, "warmup_steps": 1, "quiet": True}
    rollforge.train(**job | {"steps": 5})
    shutil.copytree("run", "interrupted")
    rollforge.train(**job | {"steps": 9})
    learning_rates = [line["lr"] for line in read_lines("run/metrics.jsonl")]
    assert all(earlier > later > earlier / 4 for earlier, later in pairwise(learning_rates[4:]))
    train_until_interrupt(8, **job | {"steps": 9, "out": "interrupted"})
    rollforge.train(**job | {"steps": 9, "out": "interrupted"})
    assert read_run_record("interrupted") == read_run_record("run")


def test_held_out_metrics_have_named_and_per_environment_rewards(job):
    Path("named.py").write_text('def reward(reply):\n    return {"pass@1": 0.25, "format": 0.5}\n')
    rows = [{"prompt": "Add.", "answer": "1", "env": env} for env in ("reward", "varied")]
    environments = ["named.py:reward", "rewards.py:varied"]
    rollforge.train(**job | {"env": environments, "tasks": rows, "eval_tasks": rows, "steps": 1})
    for line in read_lines("run/eval_metrics.jsonl"):
        assert (line["eval_reward/pass@1"], line["eval_reward/format"], line["eval_reward/reward"]) == (0.25, 0.5, 0.75)
        assert line["eval_reward"] == pytest.approx((0.75 + line["eval_reward/varied"]) / 2)
        assert line["eval_failed"] == 0


def test_corrupt_weights_are_rejected_for_every_model_path(job):
    rollforge.train(**job | {"steps": 1, "eval_tasks": "tasks.jsonl", "eval_every": 1})
    for name in ("model", "best"):
        corrupt_tensor_data(f"run/{name}/model.safetensors")
    for model in ("run", "run/model", "run/best"):
        with pytest.raises(InputError, match="does not match its checksum"):
            rollforge.evaluate(model=model, env=job["env"], tasks=job["tasks"], device="cpu")
        with pytest.raises(InputError, match="does not match its checksum"):
            serve_model(model, on_ready=pytest.fail, port=0)
