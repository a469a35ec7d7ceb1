"""Multiple learners, samplers and environment actors, on one private Ray instance that these tests share."""

import ctypes
import os
import platform
import signal
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
from safetensors.torch import load_file
from support.harbor_tasks import make_test_script, write_task
from support.offline_datasets import FAST_TRAINING_SETTINGS, make_slider_dataset
from support.placement import assert_same_state, load_checkpoint_tensors, run_in_worker
from support.scripted_episodes import needs_sandbox
from support.tiny_models import read_lines, read_run_record, save_tiny_model

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.cluster.learner_group import LEARNER
from rollforge.cluster.placement import Node
from rollforge.cluster.ray_session import open_ray_session
from rollforge.cluster.ray_workers import RayWorker
from rollforge.config.train import TrainSettings
from rollforge.runs.state import RunState


@pytest.fixture(scope="module", autouse=True)
def ray(fork_server_variables):
    with patch.dict(os.environ, fork_server_variables), open_ray_session(None, Node("127.0.0.1", 4, 0)) as ray:
        yield ray


@pytest.fixture
def workers(monkeypatch):
    """The most recently created worker of each name."""
    workers_by_name = {}
    original_init = RayWorker.__init__
    monkeypatch.setattr(
        RayWorker,
        "__init__",
        lambda self, actor, name: original_init(self, actor, name) or workers_by_name.update({name: self}),
    )
    return workers_by_name


def run_at_steps(monkeypatch, steps, action):
    """Call `action` once after each of `steps`, in order."""
    remaining_steps = list(steps)

    def track_metrics(run, step, metrics):
        if remaining_steps and step == remaining_steps[0] and "loss" in metrics:
            remaining_steps.pop(0)
            action()

    monkeypatch.setattr(RunState, "send_to_trackers", track_metrics)


def test_checkpoint_resumes_on_any_learner_count(ray, job, workers, monkeypatch):
    """The source model has tied embeddings and bfloat16 weights, which each learner memory-maps and converts."""
    from transformers import AutoModelForCausalLM

    save_tiny_model("half", "gemma2")
    AutoModelForCausalLM.from_pretrained("half", dtype=torch.bfloat16).save_pretrained("half")
    job |= {"model": "half", "activation_checkpointing": True}
    rollforge.train(**job | {"out": "one"})
    for steps, overrides in [
        (1, {"learners": 1}),
        (2, {"learners": 3}),
        (4, {"learners": 2, "gather": "layer", "samplers": 1}),
    ]:
        rollforge.train(**job | {"steps": steps} | overrides)
    assert_same_state("run", "one", job["lr"])
    exported = load_file("run/model/model.safetensors")
    saved = load_checkpoint_tensors("run")
    assert exported.keys() == load_file("one/model/model.safetensors").keys()
    torch.testing.assert_close(exported, {name: saved[f"policy.{name}"] for name in exported}, rtol=0, atol=0)


def test_killed_learner_restarts_from_checkpoint_with_identical_result(ray, job, workers, monkeypatch, capsys):
    job |= {"learners": 2, "checkpoint_every": 2}
    rollforge.train(**job | {"out": "whole"})
    run_at_steps(
        monkeypatch,
        [3],
        lambda: os.kill(run_in_worker(ray, workers["Learner 1"], lambda _: os.getpid()), signal.SIGKILL),
    )
    rollforge.train(**job)
    assert "Learner 1 was lost" in (stderr := capsys.readouterr().err)
    assert "Resuming after step 2" in stderr
    assert read_run_record("run") == read_run_record("whole")


def test_unresponsive_learner_counts_toward_max_restarts(ray, workers, monkeypatch, tmp_path):
    monkeypatch.setattr("rollforge.cluster.ray_workers._HEARTBEAT_TIMEOUT_SECONDS", 8)
    signals = [signal.SIGKILL, signal.SIGSTOP]
    pids = []

    def kill_worker():
        pids.append(run_in_worker(ray, workers["Learner 0"], lambda _: os.getpid()))
        os.kill(pids[-1], signals.pop(0))

    run_at_steps(monkeypatch, [1, 1], kill_worker)
    with pytest.raises(RollforgeError, match=r"(?s)Learner 0 has not responded.*after 1 restarts"):
        rollforge.train(
            algo="bc", data=make_slider_dataset(2), out=tmp_path, learners=2, max_restarts=1, **FAST_TRAINING_SETTINGS
        )


HANGING_ENCODER = """
import os, time, torch

class HangsOnce(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(1, 2)

    def forward(self, observation):
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1 and os.path.exists("hang"):
            os.remove("hang")
            time.sleep(3600)
        return super().forward(observation)
"""


def test_learner_that_hangs_restarts_group_from_checkpoint(job, monkeypatch, capsys):
    """The hung learner still answers heartbeats, so only the timeout of the other's all-reduce detects it."""
    Path("hanging.py").write_text(HANGING_ENCODER)
    run_at_steps(monkeypatch, [3], Path("hang").touch)
    settings = FAST_TRAINING_SETTINGS | {"steps": 6, "log_every": 1, "checkpoint_every": 2, "quiet": False}
    settings["collective_timeout"] = 10
    summary = rollforge.train(
        algo="bc", data=make_slider_dataset(2), out="run", learners=2, encoder="hanging.py:HangsOnce", **settings
    )
    assert "waited 10 s for another (collective_timeout)" in (stderr := capsys.readouterr().err)
    assert "Resuming after step 2" in stderr
    assert summary["steps"] == 6


def test_learner_that_holds_the_gil_while_loading_is_not_lost(ray, monkeypatch, tmp_path):
    monkeypatch.setattr("rollforge.cluster.ray_workers._HEARTBEAT_TIMEOUT_SECONDS", 1)
    monkeypatch.setattr("rollforge.cluster.ray_workers._LIVENESS_INTERVAL_SECONDS", 0.5)
    (tmp_path / "slow_encoder.py").write_text(SLOW_ENCODER)
    encoder = f"{tmp_path}/slow_encoder.py:SlowToLoad"
    settings = FAST_TRAINING_SETTINGS | {"steps": 2, "learners": 2, "max_restarts": 0}
    summary = rollforge.train(algo="bc", data=make_slider_dataset(2), out=tmp_path / "run", encoder=encoder, **settings)
    assert summary["steps"] == 2


SLOW_ENCODER = """
import time, torch

class SlowToLoad(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(1, 2)
        if torch.distributed.is_initialized() and torch.distributed.get_rank() == 1:
            any(map((time.monotonic() + 6).__lt__, iter(time.monotonic, None)))  # a C loop, which holds the GIL
"""

ENCODER = """
import torch

class Breaks(torch.nn.Linear):
    def __init__(self, space):
        super().__init__(1, 2)

    def forward(self, observation):
        if len(observation) == 3:
            raise ValueError("three rows")
        return super().forward(observation)
"""


def test_exception_on_one_learner_fails_run_with_its_traceback(job):
    Path("encoder.py").write_text(ENCODER)
    with pytest.raises(RollforgeError, match=r"(?s)Learner 1 failed.*encoder.py.*ValueError: three rows"):
        rollforge.train(
            **FAST_TRAINING_SETTINGS | {"batch_size": 7},
            algo="bc",
            data=make_slider_dataset(2),
            learners=2,
            encoder="encoder.py:Breaks",
        )


COUNTER = """
import os, signal, zlib

class Counter:
    def __init__(self, task):
        self.turns = 0

    def respond(self, reply):
        self.turns += 1
        return "Again." if self.turns < 2 else None

    def reward(self, reply):
        with open("pids", "a") as pids:
            print(os.getpid(), file=pids)
        if os.path.exists("crash"):
            os.remove("crash")
            os.kill(os.getpid(), signal.SIGKILL)
        return zlib.crc32(reply.encode()) / 2**32

def crash_process(reply, task):
    if task["answer"] == "2":
        os.kill(os.getpid(), signal.SIGKILL)
    return len(reply)

def score_with_signals(reply, task):
    signal.signal(signal.SIGUSR1, signal.SIG_IGN)
    return 1 / int(task["answer"]) + len(reply)
"""


def read_episode_summaries(run):
    keys = ("task_id", "sample", "messages", "reward")
    return [[episode[key] for key in keys] for episode in read_lines(f"{run}/episodes.jsonl")]


def test_killed_sampler_and_environment_actor_are_replaced(ray, job, workers, monkeypatch, capsys):
    Path("counter.py").write_text(COUNTER)
    job |= {"env": "counter.py:Counter", "max_new_tokens": 8, "stop": ["a", "e", "1", " "]}
    rollforge.train(**job | {"out": "here"})
    Path("pids").unlink()

    def kill_worker():
        os.kill(run_in_worker(ray, workers["Sampler 1"], lambda _: os.getpid()), signal.SIGKILL)
        Path("crash").touch()

    run_at_steps(monkeypatch, [2], kill_worker)
    assert rollforge.train(**job, samplers=2, env_workers=2)["failed"] == 0
    assert "Sampler 1 was lost" in (stderr := capsys.readouterr().err)
    assert "Environment worker" in stderr
    assert read_episode_summaries("run") == read_episode_summaries("here")
    assert max(line["logprob_gap_max"] for line in read_lines("run/metrics.jsonl")) < 1e-3
    assert len(set(Path("pids").read_text().split()) - {str(os.getpid())}) == 3


def test_environment_on_actor_matches_in_process_result(job):
    Path("counter.py").write_text(COUNTER)
    for out, env_workers in (("here", 0), ("run", 1)):
        summary = rollforge.train(
            **job | {"env": "counter.py:score_with_signals", "out": out, "env_workers": env_workers}
        )
        assert summary["failed"] == 8
    assert read_run_record("run") == read_run_record("here")


@needs_sandbox
def test_terminal_task_is_graded_on_actor(job):
    verifier = make_test_script('[ "$(hostname)" = sandbox ] && [ -f calc.py ]')
    job |= {"env": "harbor", "tasks": write_task(Path("task"), {"tests/test.sh": verifier})}
    job |= {"model": save_tiny_model(Path("source"), max_position_embeddings=4096)}
    rollforge.train(**job | {"steps": 1, "prompts_per_step": 1, "group_size": 2}, env_workers=1)
    assert [episode["reward"] for episode in read_lines("run/episodes.jsonl")] == [1, 1]


def test_forwarded_variable_reaches_actor_and_is_not_stored(job, monkeypatch):
    monkeypatch.setenv("JUDGE_WORDS", "kept-off-the-disk")  # Ray is already running, so no actor inherits it
    Path("judge.py").write_text("import os\ndef reward(reply):\n    return len(os.environ['JUDGE_WORDS'])\n")
    rollforge.train(**job | {"env": "judge.py:reward", "steps": 1}, env_workers=1, forward_env="JUDGE_WORDS")
    assert {episode["reward"] for episode in read_lines("run/episodes.jsonl")} == {17}
    assert not [path for path in Path("run").rglob("*") if path.is_file() and b"off-the-disk" in path.read_bytes()]


@pytest.mark.parametrize(
    ("name", "message"), [("NO_SUCH_NAME", "NO_SUCH_NAME, but that .* is not set"), ("A=hunter2", "without a value")]
)
def test_invalid_forwarded_variable_is_refused(job, name, message):
    with pytest.raises(InputError, match=message) as error:
        rollforge.train(**job, env_workers=1, forward_env=name)
    assert "hunter2" not in str(error.value)


def test_only_episode_that_crashes_its_actor_fails(job):
    Path("counter.py").write_text(COUNTER)
    rollforge.train(
        **job | {"env": "counter.py:crash_process", "steps": 1, "prompts_per_step": 4, "group_size": 2}, env_workers=1
    )
    assert [episode["task_id"] for episode in read_lines("run/episodes.jsonl") if episode["reward"] is None] == [
        "1",
        "1",
    ]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="reads memory usage from glibc and /proc")
def test_sharded_loading_peak_memory_is_below_full_model_size(ray, job, workers, monkeypatch):
    from transformers import AutoModelForCausalLM

    def get_private_megabytes():
        ctypes.CDLL(None).malloc_trim(0)
        return int(Path("/proc/self/status").read_text().split("RssAnon:")[1].split()[0]) / 1024

    def measure_loading_peak(objects):
        from rollforge.models import factory, fsdp, fsdp_loading

        class RecordingFsdpState(fsdp.FsdpState):
            def _shard_unit(self, *arguments, **keywords):
                unit = super()._shard_unit(*arguments, **keywords)
                memory_samples.append(get_private_megabytes())
                return unit

        fsdp_loading.FsdpState = RecordingFsdpState
        memory_samples = [get_private_megabytes()]
        factory.load_trainable_model(source, objects[LEARNER]._process_group, settings)
        return max(memory_samples) - memory_samples[0]

    source = str(
        save_tiny_model(Path("large"), hidden_size=512, intermediate_size=2048, num_hidden_layers=24).resolve()
    )
    network = AutoModelForCausalLM.from_pretrained(source, dtype=torch.bfloat16)
    network.save_pretrained(source)
    settings = TrainSettings(model=source, env="e", gather="layer")
    peaks = []

    def measure_workers():
        calls = [
            worker._actor.__ray_call__.remote(lambda actor: measure_loading_peak(actor._worker.host.objects))
            for worker in workers.values()
        ]
        peaks.extend(ray.get(calls))

    run_at_steps(monkeypatch, [1], measure_workers)
    rollforge.train(**job | {"steps": 1}, learners=3)
    assert (
        0.2
        < min(peaks) / (model_megabytes := 4 * network.num_parameters() / 2**20)
        <= max(peaks) / model_megabytes
        < 0.6
    )


def test_asynchronous_training_on_multiple_devices_reaches_max_staleness(job):
    rollforge.train(**job | {"steps": 6}, learners=2, samplers=1, max_staleness=2, env_workers=1)
    assert max(line["staleness_max"] for line in read_lines("run/metrics.jsonl")) == 2
    assert len(read_lines("run/episodes.jsonl")) == 6 * 8


def test_requesting_too_many_devices_is_rejected_before_startup(job):
    with pytest.raises(InputError, match=r"requests 5000 learners, but this machine has \d+ cores"):
        rollforge.train(**job, learners=5000)
    with pytest.raises(InputError, match=r"99 learners and 1 sampler, with a GPU each, but this machine has \d+ GPUs"):
        rollforge.train(**job | {"device": "cuda"}, learners=99, samplers=1)
    assert not Path("run").exists()
