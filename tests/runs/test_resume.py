"""Resuming a run after an interrupt, a crash or a change of settings."""

import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from support.tiny_models import CHAT_TEMPLATE, format_flags, read_lines, read_run_record, save_tiny_model

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.learner.optimizer import AdamW
from rollforge.runs import resume
from rollforge.runs.directory import RunDirectory


def read_files(directory):
    return {path: path.read_bytes() for path in Path(directory).rglob("*") if path.is_file()}


@pytest.mark.parametrize("stop_after", [1, 2, 3])
def test_extended_run_matches_uninterrupted_run_across_epochs(job, stop_after):
    job |= {"eval_tasks": "tasks.jsonl", "kl": 0.1, "eval_every": 1}
    rollforge.train(**job | {"out": "uninterrupted"})
    rollforge.train(**job | {"steps": stop_after})
    rollforge.train(**job)
    assert read_run_record("run") == read_run_record("uninterrupted")
    order = [episode["task_id"] for episode in read_lines("run/episodes.jsonl")[::4]]
    assert sorted(order[:4]) == sorted(order[4:]) == ["0", "1", "2", "3"]
    assert not Path("run/superseded/eval_episodes.jsonl").exists()
    elapsed = [line["elapsed"] for line in read_lines("run/metrics.jsonl")]
    assert elapsed == sorted(elapsed)


def test_run_resumes_exactly_after_crash_at_any_write(job, monkeypatch):
    """Simulate SIGKILL by taking a snapshot of the run directory after each fsync and rename."""
    job |= {"steps": 3, "checkpoint_every": 1, "keep_checkpoints": 1, "eval_tasks": "tasks.jsonl", "quiet": True}
    snapshots = []

    def wrap_with_snapshot(function):
        def call_and_snapshot(*arguments, **options):
            function(*arguments, **options)
            snapshots.append(shutil.copytree("run", f"crash{len(snapshots)}"))

        return call_and_snapshot

    with monkeypatch.context() as patches:
        for name in ("fsync", "rename", "replace"):
            patches.setattr(os, name, wrap_with_snapshot(getattr(os, name)))
        rollforge.train(**job)
    assert len(snapshots) > 30
    for snapshot in snapshots:
        if Path(snapshot, "episodes.jsonl").exists() and not Path(snapshot, "summary.json").exists():
            with Path(snapshot, "episodes.jsonl").open("a") as log_file:
                log_file.write('{"task_id": "to')
        rollforge.train(**job | {"out": snapshot})
        assert read_run_record(snapshot) == read_run_record("run"), snapshot
        assert not list(Path(snapshot).rglob("*.partial"))


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
def test_run_resumes_exactly_after_signal(job, signal_number):
    job |= {"steps": 60} | ({"checkpoint_every": 4} if signal_number == signal.SIGKILL else {})
    command = [sys.executable, "-m", "rollforge", "train", *format_flags(job)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, preexec_fn=restore_default_sigint) as process:
        while process.poll() is None and RunDirectory("run").get_log_lengths()["metrics.jsonl"] < 3000:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        try:
            with pytest.raises(InputError, match="in use by another process"):
                rollforge.train(**job)
        finally:
            process.send_signal(signal_number)
            process.send_signal(signal.SIGCONT)
        messages = process.communicate()[1]
    assert process.returncode == (-signal.SIGKILL if signal_number == signal.SIGKILL else 130), messages
    assert "Traceback" not in messages
    rollforge.train(**job)
    rollforge.train(**job | {"out": "uninterrupted"})
    assert read_run_record("run") == read_run_record("uninterrupted")


def restore_default_sigint():
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # a shell's background job ignores it


def test_keyboard_interrupt_checkpoints_last_finished_step(job, monkeypatch):
    def raise_interrupt(run, step, metrics):
        if step == 3:
            raise KeyboardInterrupt

    monkeypatch.setattr("rollforge.runs.state.RunState.send_to_trackers", raise_interrupt)
    with pytest.raises(KeyboardInterrupt, match=r"^$"):
        rollforge.train(**job)
    assert [path.name for path in RunDirectory("run").list_checkpoints()] == ["step-000003"]


@pytest.mark.parametrize(("signal_count", "expected_checkpoints"), [(1, ["step-000003"]), (2, [])])
def test_first_sigint_during_update_is_deferred_and_second_aborts(job, monkeypatch, signal_count, expected_checkpoints):
    original_step = AdamW.step
    calls = []

    def step_with_sigint(*arguments):
        calls.append(1)
        if len(calls) == 3:
            for _ in range(signal_count):
                signal.raise_signal(signal.SIGINT)
        original_step(*arguments)

    monkeypatch.setattr(AdamW, "step", step_with_sigint)
    with pytest.raises(KeyboardInterrupt, match=r"^$"):
        rollforge.train(**job)
    assert [path.name for path in RunDirectory("run").list_checkpoints()] == expected_checkpoints


def test_changed_reward_resumes_crashed_run_but_not_finished_run(job):
    del job["out"]
    Path("mine.py").write_text(
        "calls = []\ndef reward(reply, task):\n    calls.append(1)\n    return [len(reply)][len(calls) > 16]"
    )
    with pytest.raises(RollforgeError, match="IndexError"):
        rollforge.train(**job | {"env": "mine.py:reward"})
    for body, out, directory in [("len(reply)", "runs/reward", "runs/reward"), ("-len(reply)", None, "runs/reward-2")]:
        Path("mine.py").write_text(f"def reward(reply, task):\n    return {body}")
        assert rollforge.train(**job | {"env": "mine.py:reward", "out": out})["out"] == directory
    assert {episode["step"] for episode in read_lines("runs/reward/superseded/episodes.jsonl")} == {3}
    directories = {
        rollforge.train(**job | {"env": env})["out"] for env in (lambda reply, task: 1, lambda reply, task: 2)
    }
    assert len(directories) == 2


def test_old_checkpoints_are_pruned_and_finished_run_is_unchanged(job):
    summary = rollforge.train(**job | {"checkpoint_every": 1})
    assert sorted(path.name for path in Path("run/checkpoints").iterdir()) == ["step-000003", "step-000004"]
    original_files = read_files("run")
    assert rollforge.train(**job) == summary
    assert read_files("run") == original_files


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"lr": 0.5}, "lr was 0.001 and is now 0.5"),
        ({"seed": 1}, "seed was 0"),
        ({"env": "rewards.py:letters"}, "env was"),
        ({"template_date": "2001-01-01"}, "template_date was"),
        ({"tasks": [{"prompt": "other", "answer": "1"}]}, "content of tasks"),
        ({"eval_tasks": "tasks.jsonl"}, "content of eval_tasks"),
        ({"steps": 1}, "at step 2, past steps=1"),
    ],
)
def test_changed_setting_is_rejected_without_modifying_run(job, change, message):
    rollforge.train(**job | {"steps": 2})
    original_files = read_files("run")
    with pytest.raises(InputError, match=message):
        rollforge.train(**job | change)
    assert read_files("run") == original_files


def test_files_are_compared_by_content_not_path(job):
    job |= {"model": save_tiny_model(Path("source"))}
    rollforge.train(**job | {"steps": 1})
    moved = job | {"tasks": Path("tasks.jsonl").rename("moved.jsonl"), "micro_batch_tokens": 7}
    assert rollforge.train(**moved)["steps"] == 4
    Path("source/chat_template.jinja").write_text("!" + CHAT_TEMPLATE)
    with pytest.raises(InputError, match="token ids have changed"):
        rollforge.train(**moved)
    save_tiny_model(Path("source"), initializer_range=0.1)
    with pytest.raises(InputError, match="starting weights"):
        rollforge.train(**moved)


def test_resumed_run_keeps_template_date(job, monkeypatch):
    job |= {"chat_template": "{{ strftime_now('%Y') }}{{ messages[0].content }}"}
    with monkeypatch.context() as patches:
        patches.setattr(
            resume, "date", type("Past", (resume.date,), {"today": staticmethod(lambda d=resume.date: d(1999, 1, 2))})
        )
        rollforge.train(**job | {"steps": 1})
    rollforge.train(**job)
    rollforge.train(**job | {"out": "pinned", "template_date": "1999-01-02"})
    assert read_run_record("run") == read_run_record("pinned")


def test_stored_config_resumes_run(job):
    rollforge.train(**job | {"steps": 2, "system_prompt": "no: 1e5\n  é #", "stop": ["007", "true"], "lr": 1e-5})
    assert rollforge.train("run/config.yaml", steps=3)["steps"] == 3


def test_default_directory_is_reused_only_for_matching_settings(job):
    del job["out"]
    directories = [rollforge.train(**job | {"steps": 1} | change)["out"] for change in ({}, {"seed": 1}, {"steps": 2})]
    assert directories == ["runs/varied", "runs/varied-2", "runs/varied"]


@pytest.mark.parametrize("name", ["model/notes.txt", "tokenizer.json", "run.json", ".scratch/notes.txt"])
def test_non_run_directory_is_not_overwritten(job, name):
    Path("run", name).parent.mkdir(parents=True)
    Path("run", name).write_text("{}")
    with pytest.raises(InputError, match="not a Rollforge run"):
        rollforge.train(**job)
    assert read_files("run") == {Path("run", name): b"{}"}


def test_evaluation_ignores_episodes_of_unfinished_training_step(job, monkeypatch):
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError, match="division by zero"):
        patches.setattr(AdamW, "step", lambda *_: 1 / 0)
        rollforge.train(**job)
    assert len(read_lines("run/episodes.jsonl")) == 8
    eval_settings = {name: job[name] for name in ("model", "env", "tasks", "max_new_tokens")}
    assert rollforge.evaluate(**eval_settings, out="run") == rollforge.evaluate(**eval_settings, out="fresh") | {
        "out": "run"
    }


def test_each_evaluation_gets_new_default_directory(job):
    eval_settings = {"model": job["model"], "env": {"env": job["env"], "name": "../up"}, "tasks": job["tasks"]}
    sizes = [{"samples": 2, "limit": 2}, {"samples": 1, "limit": 2}, {"samples": 2}, {"samples": 2, "limit": 1}]
    directories = [rollforge.evaluate(**eval_settings, **size, max_new_tokens=1)["out"] for size in sizes]
    assert directories == [f"runs/eval-.._up{suffix}" for suffix in ("", "-2", "-3", "-4")]


def test_finished_run_without_checkpoints_is_not_restarted(job):
    rollforge.train(**job | {"steps": 1})
    shutil.rmtree("run/checkpoints")
    with pytest.raises(InputError, match="no checkpoint to resume from"):
        rollforge.train(**job)


def test_newer_format_version_is_rejected(job):
    rollforge.train(**job | {"steps": 1})
    Path("run/run.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        rollforge.train(**job)


@pytest.mark.parametrize(("max_file_bytes", "failing_entry"), [(100_000, "checkpoints"), (9_000, r"episodes\.jsonl")])
def test_write_failure_raises_and_preserves_last_checkpoint(job, max_file_bytes, failing_entry):
    rollforge.train(**job | {"out": "uninterrupted"})
    rollforge.train(**job | {"steps": 1})
    checkpoint = read_files("run/checkpoints")
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_file_bytes, limits[1]))  # writes fail, as on a full disk
    try:
        with pytest.raises(RollforgeError, match=f"Could not write run/{failing_entry}.*disk space"):
            rollforge.train(**job | {"quiet": True})
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert read_files("run/checkpoints") == checkpoint
    rollforge.train(**job)
    assert read_run_record("run") == read_run_record("uninterrupted")


def test_non_finite_loss_raises_and_preserves_last_checkpoint(job, monkeypatch):
    rollforge.train(**job | {"steps": 1})
    checkpoint = read_files("run/checkpoints")
    monkeypatch.setattr("rollforge.algorithms.grpo.compute_clipped_policy_loss", lambda ratio, *_: ratio * torch.nan)
    with pytest.raises(RollforgeError, match="At step 2 the loss is nan"):
        rollforge.train(**job | {"checkpoint_every": 1})
    assert read_files("run/checkpoints") == checkpoint


def test_non_finite_weights_are_not_checkpointed(job):
    with pytest.raises(RollforgeError, match="not finite"):
        rollforge.train(**job | {"lr": 1e300, "checkpoint_every": 1})
    assert RunDirectory("run").list_checkpoints() == []
