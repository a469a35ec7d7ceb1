"""A GRPO step's time beside busy processes, with Rollforge's wait policy and with GNU OpenMP's default spin-waits."""

import json
import os
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import median

import psutil
from trainers import format_flags, prepare_job

ROWS = [{"prompt": "Write a long story about a harbour town.", "answer": ""}]
BUSY_PROCESS_COUNTS = [0, 1, 2]  # during consecutive steps
ROUND_COUNT = 3
SETTINGS = {"prompts_per_step": 1, "group_size": 8, "max_new_tokens": 12, "lr": 1e-6, "steps": 1000}
# Rollforge leaves an explicit spin count unchanged. This one is the runtime's default.
WAIT_POLICIES = {"Rollforge": {}, "always spinning": {"GOMP_SPINCOUNT": "300000"}}


def start_process(stack, arguments, variables):
    """Start Python with `arguments`, and return the process. `stack` kills it on exit."""
    silent = dict.fromkeys(["stdout", "stderr"], subprocess.DEVNULL)
    process = stack.enter_context(subprocess.Popen([sys.executable, *arguments], env=os.environ | variables, **silent))
    stack.callback(process.kill)
    return process


def wait_for_step(trainer, metrics_path, step_index):
    """Return the metrics of the step at `step_index`, once the process `trainer` has written them."""
    while not metrics_path.exists() or metrics_path.read_text().count("\n") <= step_index:
        if trainer.poll() is not None:
            raise SystemExit(f"rollforge train exited with status {trainer.returncode}.")
        time.sleep(0.05)
    return json.loads(metrics_path.read_text().splitlines()[step_index])


def read_cpu_seconds(process):
    """Return the CPU time of `process` and its running descendants."""
    parent = psutil.Process(process.pid)
    return sum(sum(member.cpu_times()[:2]) for member in [parent, *parent.children(recursive=True)])


def benchmark_policy(variables):
    """Print the median wall time and CPU time of a step. Spin-waiting raises the CPU time."""
    timings = {busy_count: [] for busy_count in BUSY_PROCESS_COUNTS}
    with tempfile.TemporaryDirectory() as directory, ExitStack() as stack:
        job = prepare_job(directory, ROWS, "compute_hash_reward", SETTINGS)
        metrics_path = Path(job["out"], "metrics.jsonl")
        trainer = start_process(stack, ["-m", "rollforge", "train", *format_flags(job)], variables)
        wait_for_step(trainer, metrics_path, 0)  # warm-up
        for step_index, busy_count in enumerate(BUSY_PROCESS_COUNTS * ROUND_COUNT, start=1):
            start_seconds = read_cpu_seconds(trainer)
            with ExitStack() as busy_stack:
                for _ in range(busy_count):
                    start_process(busy_stack, ["-c", "while True: pass"], {})
                step = wait_for_step(trainer, metrics_path, step_index)
            wall_seconds = step["sample_seconds"] + step["train_seconds"]
            timings[busy_count].append((wall_seconds, read_cpu_seconds(trainer) - start_seconds))
    for busy_count, pairs in timings.items():
        wall_seconds, cpu_seconds = map(median, zip(*pairs, strict=True))
        print(f"  {busy_count} busy processes: {wall_seconds:.1f} s, {cpu_seconds:.1f} s of CPU time", flush=True)


if __name__ == "__main__":
    for policy_name, policy_variables in WAIT_POLICIES.items():
        print(policy_name, flush=True)
        benchmark_policy(policy_variables)
