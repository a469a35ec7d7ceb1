"""Runs one GRPO job in Rollforge or in TRL, each in a fresh process, on the same prompts in the same order."""

import json
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from rollforge.data.task_sampler import TaskSampler

HERE = Path(__file__).parent
MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclass
class Result:
    steps: list[dict]  # each with elapsed, reward and length
    peak_gib: float

    @property
    def seconds_per_step(self):
        return self.steps[-1]["elapsed"] / len(self.steps)


def run_rollforge(rows, reward, **settings):
    """Train on `rows` with Rollforge. `reward` names a function in rewards.py."""
    with tempfile.TemporaryDirectory() as directory:
        job = prepare_job(directory, rows, reward, settings)
        _, peak = run_and_measure([sys.executable, "-m", "rollforge", "train", *format_flags(job)])
        lines = Path(job["out"], "metrics.jsonl").read_text().splitlines()
        return Result([json.loads(line) for line in lines], peak)


def run_trl(python, micro_batch, rows, reward, **settings):
    """Train with TRL in the interpreter `python`, on `rows` in the order in which Rollforge would sample them."""
    steps = settings["steps"]
    per_step = settings["prompts_per_step"]
    seed = settings["seed"]
    ordered_rows = [
        row for step in islice(TaskSampler([(rows, 1)], per_step, seed).iter_from_step(1), steps) for row in step
    ]
    with tempfile.TemporaryDirectory() as directory:
        job = prepare_job(directory, ordered_rows, reward, settings) | {"micro_batch": micro_batch}
        output, peak = run_and_measure([python, str(HERE / "run_trl.py"), json.dumps(job)])
        return Result(json.loads(output.splitlines()[-1]), peak)


def format_flags(settings):
    return [text for name, value in settings.items() for text in ("--" + name.replace("_", "-"), str(value))]


def prepare_job(directory, rows, reward, settings):
    Path(directory, "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    files = {"tasks": f"{directory}/tasks.jsonl", "env": f"{HERE / 'rewards.py'}:{reward}", "out": f"{directory}/out"}
    return {"model": MODEL, **files, **settings}


def run_and_measure(command):
    """Run `command`, and return its standard output and its peak resident memory in GiB."""
    environment = os.environ | {"HF_HUB_DISABLE_TELEMETRY": "1"}
    with tempfile.TemporaryFile("w+") as errors:
        process = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, text=True, env=environment)
        output = process.stdout.read()
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            errors.seek(0)
            raise SystemExit(f"{command[:2]} failed with status {status}:\n{errors.read()[-3000:]}")
    return output, usage.ru_maxrss / (2**30 if sys.platform == "darwin" else 2**20)
