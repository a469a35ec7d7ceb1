"""Whole training runs and evaluations on a GPU, with default precision and kernels."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path
from statistics import fmean

import pytest
from support.kernels import DEVICE, requires_gpu
from support.language_jobs import make_job_settings
from support.tiny_models import format_flags, read_lines, read_run_record

import rollforge

pytestmark = [pytest.mark.gpu_suite, requires_gpu]


@pytest.fixture
def gpu_job(job):
    return job | {"device": DEVICE.type}


@pytest.mark.parametrize("lora_rank", [0, 8])
def test_reward_rises_and_saved_model_keeps_it(gpu_job, lora_rank, capfd):
    gpu_job |= {"env": "rewards.py:letters", "steps": 60, "group_size": 16, "lr": 1e-2, "lora_rank": lora_rank}
    rollforge.train(**gpu_job)
    assert "reference kernels" not in capfd.readouterr().err
    steps = read_lines("run/metrics.jsonl")
    initial_reward = fmean(step["reward"] for step in steps[:3])
    assert fmean(step["reward"] for step in steps[-3:]) > initial_reward + 0.15
    assert steps[0]["token_mult_prob_error"] < 1.02
    evaluation = {name: gpu_job[name] for name in ("env", "tasks", "max_new_tokens", "device")}
    assert rollforge.evaluate(model="run", samples=32, **evaluation)["mean_reward"] > initial_reward + 0.15


@pytest.mark.parametrize("algo", ["grpo", "gspo", "ppo", "distill", "sft", "dpo", "reward_model"])
def test_first_update_matches_cpu(gpu_job, algo):
    settings = make_job_settings(algo, gpu_job) | {"steps": 1, "precision": "float32"}
    rollforge.train(**settings)
    rollforge.train(**settings | {"device": "cpu", "out": "expected"})
    (step,), (expected_step,) = (read_lines(f"{directory}/metrics.jsonl") for directory in ("run", "expected"))
    for name in ("loss", "grad_norm", "tokens"):
        assert step[name] == pytest.approx(expected_step[name], rel=5e-3, abs=1e-4)


@pytest.mark.parametrize("algo", ["ppo", "distill", "sft", "dpo", "reward_model"])
def test_algorithm_trains_in_bfloat16(gpu_job, algo):
    rollforge.train(**make_job_settings(algo, gpu_job))
    gradient_norms = [step["grad_norm"] for step in read_lines("run/metrics.jsonl")]
    assert len(gradient_norms) == gpu_job["steps"]
    assert min(gradient_norms) > 0


def test_killed_run_resumes_to_same_result(gpu_job):
    gpu_job |= {"steps": 40, "checkpoint_every": 4, "kl": 0.1}
    command = [sys.executable, "-m", "rollforge", "train", *format_flags(gpu_job)]
    with subprocess.Popen(command, start_new_session=True) as process:
        while not Path("run/checkpoints/step-000008").exists():
            assert process.poll() is None
            time.sleep(0.005)
        os.killpg(process.pid, signal.SIGKILL)
    assert not Path("run/model").exists()
    subprocess.run(command, check=True)
    rollforge.train(**gpu_job | {"out": "uninterrupted"})
    assert read_run_record("run") == read_run_record("uninterrupted")
