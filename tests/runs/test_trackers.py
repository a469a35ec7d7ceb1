"""Tests each experiment tracker across a resume, using its real library with local storage."""

import shutil
from pathlib import Path

import pytest
from support.tiny_models import read_lines

import rollforge


def train_with_resume(job, tracker):
    for steps in (2, 4):
        rollforge.train(**job | {"steps": steps, "track": tracker})
    return [(line["step"], pytest.approx(line["reward"])) for line in read_lines("run/metrics.jsonl")]


def test_tensorboard_receives_every_step_across_resume(job):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    expected = train_with_resume(job, "tensorboard")
    assert [
        (point.step, point.value) for point in EventAccumulator("run/tensorboard").Reload().Scalars("reward")
    ] == expected


def test_mlflow_receives_every_step_across_resume(job, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    expected = train_with_resume(job, "mlflow")
    from mlflow import MlflowClient

    history = MlflowClient().get_metric_history(Path("run/mlflow.id").read_text(), "reward")
    assert sorted((point.step, point.value) for point in history) == expected


def test_mlflow_escapes_metric_names_and_detaches_copied_run(job, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"sqlite:///{Path.cwd()}/mlflow.db")
    names = ["pass@1", "f1 (micro)", "f1 [micro]", "a//b", "..", "x" * 300, "größe"]
    job |= {"env": lambda reply: {name: index for index, name in enumerate(names)}, "track": "mlflow"}
    rollforge.train(**job | {"steps": 1})
    shutil.copytree("run", "copy")
    rollforge.train(**job | {"steps": 2, "out": "copy"})
    from mlflow import MlflowClient

    client, run_id = MlflowClient(), Path("run/mlflow.id").read_text()
    metrics = client.get_run(run_id).data.metrics
    assert sorted(value for name, value in metrics.items() if name.startswith("reward/")) == list(range(len(names)))
    assert metrics["reward/pass_at_1"] == 0
    assert [metric.step for metric in client.get_metric_history(run_id, "loss")] == [1]


def test_wandb_receives_every_step_across_resume(job, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    for name in ("WANDB_CACHE_DIR", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR"):
        monkeypatch.setenv(name, str(Path.cwd()))
    train_with_resume(job, "wandb")
    import wandb

    wandb.teardown()
    run_id = Path("run/wandb.id").read_text()
    logged_bytes = b"".join(path.read_bytes() for path in Path("run/wandb").glob(f"offline-*/run-{run_id}.wandb*"))
    assert all(repr(line["reward"]).encode() in logged_bytes for line in read_lines("run/metrics.jsonl"))


def test_missing_tracker_library_error_names_extra(job, monkeypatch):
    monkeypatch.setattr("rollforge.utils.extras.find_spec", lambda _: None)
    with pytest.raises(rollforge.InputError, match="needs the 'wandb' extra"):
        rollforge.train(**job, track="wandb")
