"""Loads the resources servers of the real NeMo Gym package by name."""

import gc
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.nemo_gym_servers import NEMO_GYM_VENV, SKIP_REASON

import rollforge
from rollforge.config.rollout import EnvSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.errors import InputError

PYTHON = str(NEMO_GYM_VENV / "bin" / "python")
IN_PROCESS_SCRIPT = """
import builtins, json, os, sys, urllib.request
import psutil
from rollforge.envs.nemo_gym.launch import launch_server

original_print = builtins.print
request = {"name": "example_single_tool_call", "config": None, "overrides": {}, "judge": None}
description, _ = launch_server(request, None)
call = urllib.request.Request(description["url"] + "/get_weather", b'{"city": "Oslo"}')
call.add_header("Content-Type", "application/json")
assert json.load(urllib.request.urlopen(call))["city"] == "Oslo"
assert (psutil.Process().children(), "ray" in sys.modules) == ([], False)
assert (builtins.print, os.environ.get("HF_HOME")) == (original_print, None)
"""
requires_nemo_gym = pytest.mark.skipif(bool(SKIP_REASON), reason=SKIP_REASON or "")


def read_lines(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def read_example_rows(server):
    (path,) = NEMO_GYM_VENV.glob(f"lib/*/site-packages/resources_servers/{server}/data/example.jsonl")
    return read_lines(path)


def list_workers(pid=None):
    children = psutil.Process(pid).children()
    return [child for child in children if any(part.endswith("server_host.py") for part in child.cmdline())]


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def evaluate_server(server, generate_completion, output_directory, arguments, **overrides):
    """Evaluate a mock endpoint on the server's example rows, and return the episodes in the order of the rows."""
    with serve_mock_endpoint(generate_completion) as endpoint:
        rollforge.evaluate(
            model="policy",
            base_url=endpoint.url,
            env=f"nemo_gym:{server}",
            env_args={"python": PYTHON} | arguments,
            out=output_directory,
            **overrides,
        )
    return sorted(read_lines(output_directory / "episodes.jsonl"), key=lambda episode: episode["group"])


@requires_nemo_gym
def test_workplace_assistant_rewards_only_ground_truth_calls_and_stops_with_run(tmp_path):
    rows = read_example_rows("workplace_assistant")
    calls_by_prompt = {row["responses_create_params"]["input"][-1]["content"]: row["ground_truth"] for row in rows}
    skipped_prompt = next(iter(calls_by_prompt))

    def generate_completion(messages):
        prompt = messages[-1]["content"]
        if messages[-1]["role"] == "tool" or prompt == skipped_prompt:
            return "Done."
        return [(call["name"], call["arguments"]) for call in calls_by_prompt[prompt]]

    episodes = evaluate_server("workplace_assistant", generate_completion, tmp_path / "run", {})
    assert [episode["reward"] for episode in episodes] == [0.0] + [1.0] * (len(rows) - 1)
    assert "output" in json.loads(episodes[1]["messages"][-2]["content"])
    gc.collect()
    assert list_workers() == []


@requires_nemo_gym
def test_server_uses_overrides_and_judge(tmp_path, monkeypatch):
    monkeypatch.setenv("JUDGE_KEY", "judge-secret")
    with serve_mock_endpoint(lambda messages: "A") as judge:  # the grade of a correct answer
        arguments = {"judge_base_url": judge.url, "judge_model": "grader", "judge_api_key_env": "JUDGE_KEY"}
        arguments["overrides"] = {"correct_reward": 0.75}
        (episode,) = evaluate_server("abstention", lambda _: r"\boxed{Paris}", tmp_path / "run", arguments, limit=1)
    assert episode["reward"] == 0.75
    assert [(request["model"], request["authorization"]) for request in judge.requests] == [
        ("grader", "Bearer judge-secret")
    ]


@requires_nemo_gym
def test_importable_server_runs_in_process_without_ray_or_side_effects(tmp_path):
    variables = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(rollforge.__file__).parents[1])}
    command = [PYTHON, "-c", IN_PROCESS_SCRIPT]
    process = subprocess.run(command, env=variables, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert process.returncode == 0, process.stderr


@requires_nemo_gym
def test_worker_exits_after_parent_is_killed():
    script = (
        "import sys; from rollforge.envs.nemo_gym.launch import launch_server\n"
        "request = {'name': 'example_single_tool_call', 'config': None, 'overrides': {}, 'judge': None}\n"
        "server = launch_server(request, sys.argv[1]); print(flush=True); input()"
    )
    with subprocess.Popen([sys.executable, "-c", script, PYTHON], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as run:
        run.stdout.readline()
        (worker,) = list_workers(run.pid)
        run.kill()
    deadline = time.monotonic() + 30
    while is_running(worker) and time.monotonic() < deadline:
        time.sleep(0.05)
    assert not is_running(worker)


@pytest.mark.parametrize(
    ("server", "arguments", "message"),
    [
        ("mcqa", {}, "nemo_gym is not importable"),
        ("mcqa", {"python": "/nowhere/python"}, "'/nowhere/python', which cannot be run"),
        ("mcqa", {"python": sys.prefix}, "is the directory .* such as '.*/bin/python'"),
        ("mcqa", {"python": sys.executable}, "cannot import nemo_gym"),
        ("mcqa", {"judge_model": "grader"}, "needs both judge_base_url and judge_model"),
        pytest.param(
            "workplace", {"python": PYTHON}, "server. Did you mean 'workplace_assistant'", marks=requires_nemo_gym
        ),
        pytest.param("abstention", {"python": PYTHON}, "judge_model_server needs a model", marks=requires_nemo_gym),
    ],
)
def test_unloadable_server_is_rejected_with_cause(server, arguments, message):
    with pytest.raises(InputError, match=message):
        EnvMixture(EnvSettings(env=f"nemo_gym:{server}", env_args=arguments))
