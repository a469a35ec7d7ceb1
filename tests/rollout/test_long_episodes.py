"""Episodes with slow tools: they bypass the turn barrier, and continue from the turn journal after a crash."""

import asyncio
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.tiny_models import format_flags, read_lines

import rollforge
from rollforge.cluster.sampler_pool import SamplerPool
from rollforge.config.rollout import EnvSettings
from rollforge.envs.python_env import PythonEnvironment
from rollforge.inference.async_engine import AsyncEngine
from rollforge.rollout import batch
from rollforge.rollout.policy import make_scripted_turn
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.turn_journal import TurnJournal
from rollforge.types import CompletionOutput, SampleRequest, SamplingParams, Task

# Each episode has 3 turns. With KILL_AT set, the process kills itself at that call of `respond`.
DIALOGUE = """
import os
import signal

class Dialogue:
    has_slow_tools = True
    total_count = 0

    def __init__(self, task):
        self.turn_count = 0

    async def respond(self, reply):
        self.turn_count += 1
        Dialogue.total_count += 1
        if str(Dialogue.total_count) == os.environ.get("KILL_AT"):
            os.kill(os.getpid(), signal.SIGKILL)
        return "Go on." if self.turn_count < 3 else None

    def reward(self, reply):
        return float(len(reply))
"""
REQUEST = SampleRequest((1, 2, 3), SamplingParams(8), seed=5, episode=1)


class FastEnvironment:
    async def respond(self, reply):
        return "Go on."

    def reward(self, reply):
        return 0.0


class SandboxEnvironment(FastEnvironment):
    def __init__(self, task):
        if task.get("needs_sandbox"):
            self.sandbox = rollforge.Sandbox()


@pytest.mark.parametrize(
    ("source", "turn_barrier", "expected_order"),
    [
        (FastEnvironment, None, "ababab"),
        (SandboxEnvironment, None, "abbbaa"),
        (SandboxEnvironment, True, "ababab"),
        (FastEnvironment, False, "abbbaa"),
    ],
)
def test_episode_waits_for_slower_episode_only_with_turn_barrier(source, turn_barrier, expected_order):
    order = []

    class DelayedEnvironment(source):
        async def respond(self, reply):
            for _ in range(1000 if reply == "a" else 0):
                await asyncio.sleep(0)
            return "Go on."

    class EchoPolicy:
        async def generate_turn(self, request):
            order.append(request.messages[0]["content"])
            return make_scripted_turn(order[-1], 0)

    environment = PythonEnvironment(DelayedEnvironment, "env", {}, EnvSettings(env="math"))
    runner = EpisodeRunner({"env": environment}, max_turns=3, retries=0, turn_barrier=turn_barrier)
    tasks = [
        Task(id=text, messages=[{"role": "user", "content": text}], row={}, origin=text, env="env") for text in "ab"
    ]
    asyncio.run(batch.collect_episodes(runner, EchoPolicy(), tasks, samples=1, step=1, seed=0))
    assert "".join(order) == expected_order


class CountingSampler:
    call_count = 0

    async def sample_completion(self, request):
        self.call_count += 1
        return CompletionOutput([7, request.seed], [-0.1, -1 / 3], "stop", 4)


def count_sampled_turns(path, requests, weights_id="weights"):
    """Send `requests` through a new journal at `path`, and return how many of them reached the sampler."""
    journal = TurnJournal(path)
    journal.select_weights(weights_id)
    sampler = CountingSampler()
    for request in requests:
        completion = asyncio.run(journal.replay_or_sample(sampler, request))
        assert completion == CompletionOutput([7, request.seed], [-0.1, -1 / 3], "stop", 4)
    return sampler.call_count


def test_journal_reuses_turn_only_for_same_weights_seed_prompt_and_parameters(tmp_path):
    path = tmp_path / "journal"
    assert count_sampled_turns(path, [REQUEST]) == 1
    assert count_sampled_turns(path, [REQUEST]) == 0
    changes = [{"seed": 6}, {"prompt_ids": (1, 2, 4)}, {"sampling": SamplingParams(8, 0.5)}, {"is_external": True}]
    assert count_sampled_turns(path, [replace(REQUEST, **change) for change in changes]) == 4
    assert count_sampled_turns(path, [REQUEST], "other weights") == 1
    assert count_sampled_turns(path, [REQUEST], None) == 1


def test_journal_samples_corrupt_and_truncated_records_again(tmp_path):
    path = tmp_path / "journal"
    requests = [replace(REQUEST, seed=seed) for seed in range(3)]
    count_sampled_turns(path, requests)
    path.write_bytes(path.read_bytes().replace(b"[7,0]", b"[8,0]")[:-3])
    assert count_sampled_turns(path, requests) == 2
    assert count_sampled_turns(path, requests) == 0


@pytest.mark.parametrize(
    ("command", "sampler_class", "kill_at", "turn_count", "remaining_count"),
    [
        ("train", SamplerPool, 5, 9, 4),  # during the second of three steps
        ("eval", AsyncEngine, 5, 12, 7),  # during the second of four episodes
    ],
)
@pytest.mark.usefixtures("fork_server")
def test_killed_run_samples_only_unrecorded_turns(
    job, monkeypatch, command, sampler_class, kill_at, turn_count, remaining_count
):
    Path("dialogue.py").write_text(DIALOGUE)
    # Most tokens of the tiny model decode to one of the stop strings, so that no turn is truncated.
    settings = {name: job[name] for name in ("model", "tasks", "out", "device")}
    settings |= {"env": "dialogue.py:Dialogue", "max_new_tokens": 64, "stop": "\ufffd", "temperature": 1.0}
    if command == "train":
        settings |= {"algo": "reinforce_pp", "steps": 3, "prompts_per_step": 1, "group_size": 1, "checkpoint_every": 1}
    else:
        settings |= {"concurrency": 1}
    run_command = rollforge.train if command == "train" else rollforge.evaluate
    with monkeypatch.context() as patch:
        patch.setenv("KILL_AT", str(kill_at))
        process = subprocess.run(
            [sys.executable, "-m", "rollforge", command, *format_flags(settings)], capture_output=True, check=False
        )
    assert process.returncode in (-signal.SIGKILL, 128 + signal.SIGKILL), process.stderr

    requests = []
    sample_completion = sampler_class.sample_completion

    async def record_request(sampler, request):
        requests.append(request)
        return await sample_completion(sampler, request)

    monkeypatch.setattr(sampler_class, "sample_completion", record_request)
    run_command(**settings)
    resumed_requests = requests.copy()
    requests.clear()
    run_command(**settings | {"out": "uninterrupted"})
    assert len(requests) == turn_count
    assert resumed_requests == requests[-remaining_count:]
    resumed, expected = (read_lines(f"{name}/episodes.jsonl") for name in ("run", "uninterrupted"))
    assert [episode["messages"] for episode in resumed] == [episode["messages"] for episode in expected]
    assert not Path("run/.turn_journal").exists()
