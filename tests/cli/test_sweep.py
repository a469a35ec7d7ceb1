"""`rollforge sweep` and `rollforge.sweep`."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from safetensors.torch import load, save_file
from support.offline_datasets import make_corridor_dataset
from support.servers import wait_until

import rollforge
from rollforge.cli.main import main
from rollforge.cluster.cell_process import _compute_resources, encode_request, run_cell_process
from rollforge.cluster.placement import Node
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.runs.directory import RunDirectory


def score_length(reply):
    return len(reply)


def test_cells_equal_separate_runs_and_a_failure_is_isolated(job):
    job |= {"env": score_length, "steps": 1, "quiet": True}
    del job["lr"]
    blocker = Path("run/lr=0.001/seed=0/model")  # makes the first cell fail when it starts
    blocker.mkdir(parents=True)
    result = rollforge.sweep(grid={"lr": ["1e-3", 0.01]}, seeds=[0, 1], **job)
    assert list(result["failed"]) == [str(blocker.parent)]
    assert not result["passed"]
    rollforge.train(**job | {"lr": 0.01, "seed": 1, "out": "separate"})
    weights_path = Path("run/lr=0.01/seed=1/model/model.safetensors")
    assert weights_path.read_bytes() == Path("separate/model/model.safetensors").read_bytes()

    blocker.rmdir()
    modified_time = weights_path.stat().st_mtime_ns
    result = rollforge.sweep(grid={"lr": [0.001, 0.01]}, seeds=[0, 1], **job)
    assert [group["seeds"] for group in result["comparison"]["groups"]] == [[0, 1], [0, 1]]
    assert weights_path.stat().st_mtime_ns == modified_time


def test_resumed_sweep_loads_the_model_once_and_detects_changes(job, monkeypatch):
    started_outs = []

    def run_in_process(request, working_directory):
        arguments = json.loads(request)
        started_outs.append(arguments["out"])
        try:
            rollforge.train(**arguments)
        except InputError as error:
            return str(error)

    monkeypatch.setattr("rollforge.api.sweep.run_cell_process", run_in_process)
    Path("reward.py").write_text("def reward(reply):\n    return len(reply)\n")
    job |= {"model": shutil.copytree(job["model"], "start"), "env": "reward.py:reward", "steps": 1, "quiet": True}
    outs = rollforge.sweep(seeds=[0, 1], **job)["runs"]
    assert rollforge.sweep(seeds=[0, 1], **job)["passed"]
    assert started_outs == [*outs, outs[0]]

    weights_path = Path("start/model.safetensors")
    original_weights = weights_path.read_bytes()
    save_file({name: tensor + 1 for name, tensor in load(original_weights).items()}, weights_path)
    errors = rollforge.sweep(seeds=[0, 1], **job)["failed"]
    assert all("the starting weights" in errors[out] for out in outs)

    weights_path.write_bytes(original_weights)
    RunDirectory(outs[1]).update_manifest(fingerprints=RunDirectory(outs[1]).read_fingerprints() | {"tasks": "other"})
    assert list(rollforge.sweep(seeds=[0, 1], **job)["failed"]) == [outs[1]]


def test_control_sweep_groups_its_seeds(tmp_path, monkeypatch):
    settings = {"algo": "bc", "data": make_corridor_dataset(10), "steps": 2, "eval_fraction": 0.2, "quiet": True}
    result = rollforge.sweep(grid={"hidden": [[4], [4, 4]]}, seeds=[0, 1], out=tmp_path, **settings)
    groups = result["comparison"]["groups"]
    assert [(group["settings"], group["seeds"]) for group in groups] == [
        ({"hidden": [4]}, [0, 1]),
        ({"hidden": [4, 4]}, [0, 1]),
    ]
    monkeypatch.setattr("rollforge.api.sweep.run_cell_process", lambda *_: "A process started.")
    assert rollforge.sweep(grid={"hidden": [[4], [4, 4]]}, seeds=[0, 1], out=tmp_path, **settings) == result
    settings["data"] = make_corridor_dataset(11)
    (error,) = rollforge.sweep(grid={"hidden": [[4]]}, out=tmp_path, **settings)["failed"].values()
    assert error == "A process started."


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"grid": {"temperature": [1, -1]}}, "value 2 of temperature"),
        ({"grid": {"eval_tasks": ["tasks.jsonl", "missing.jsonl"]}}, "missing.jsonl"),
        ({"grid": {"kl": [0.1, "1e-1"]}}, "Two runs would both be"),
        ({"grid": {"kl": 0.1}}, "non-empty list"),
        ({"grid": {"seed": [0, 1]}}, "Give seeds"),
        ({"grid": {"lr": [0.1]}}, "both in grid and as a shared setting"),
        ({"seeds": range(10**9)}, "the limit is"),
        ({"parallel": 2, "env": score_length}, "not Python objects"),
    ],
)
def test_invalid_sweep_starts_no_run(job, arguments, message):
    with pytest.raises(InputError, match=message):
        rollforge.sweep(**job | arguments)
    assert not Path("run").exists()


def test_dry_run_lists_distinct_directories_inside_out(job, capsys):
    flags = ["--model", str(job["model"]), "--env", "sums", "--out", "grid", "--dry-run", "--seeds", "3"]
    assert main(["sweep", "--grid", 'system-prompt=["../a, b", "../a; b"]', *flags]) == 0
    paths = set(map(Path, capsys.readouterr().out.splitlines()))
    assert [(path.parts[0], *path.parts[2:]) for path in paths] == [("grid", "seed=3")] * 2


@pytest.mark.parametrize(
    ("source", "message"), [("import os; os.kill(os.getpid(), 9)", "killed by signal 9"), ("", "reward.py")]
)
@pytest.mark.usefixtures("fork_server")
def test_cell_process_reports_its_failure(job, source, message):
    Path("reward.py").write_text(source)
    request = encode_request(None, job | {"env": "reward.py:reward"})
    assert message in run_cell_process(request, Path.cwd())


def test_killed_sweep_leaves_no_cell_process(job):
    Path("reward.py").write_text("import os, time; os.mkdir(f'pid-{os.getpid()}'); time.sleep(600)")
    request = encode_request(None, job | {"env": "reward.py:reward"})
    code = f"from rollforge.cluster.cell_process import run_cell_process; run_cell_process({request!r}, '.')"
    with subprocess.Popen([sys.executable, "-c", code]) as parent:
        try:
            wait_until(lambda: list(Path().glob("pid-*")), seconds=120)
        finally:
            parent.kill()
    pid = int(os.fspath(next(Path().glob("pid-*"))).removeprefix("pid-"))
    wait_until(lambda: not psutil.pid_exists(pid), seconds=60)
    assert not psutil.pid_exists(pid)


def test_ray_cells_reserve_their_gpus_and_a_fraction_of_the_cores():
    settings = TrainSettings(model="./model", env="sums", learners=2)
    assert _compute_resources(settings, [Node("a", 16, 4), Node("b", 16, 4)], 4) == {"num_cpus": 8, "num_gpus": 2}
    assert _compute_resources(settings, [Node("a", 2, 0)], 4) == {"num_cpus": 0.5, "num_gpus": 0}
    with pytest.raises(InputError, match="no node has its 2 GPUs"):
        _compute_resources(settings, [Node("a", 16, 1)], 2)
