"""GRPO's time per step and peak memory on hybrid and mixture-of-experts models, compared with TRL.

The models have random weights, so every completion has its maximum length. docs/performance.md has the results.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor, wait
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

from gpu_speed import get_step_seconds
from trainers import HERE, MODEL, run_and_measure, run_rollforge, run_trl


@dataclass(frozen=True)
class Measurement:
    steps: list[dict]
    seconds_per_step: float
    peak_gib: float


def read_gpu_memory_gib():
    """Return the memory in use on the first visible GPU."""
    gpu = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    command = ["nvidia-smi", f"--id={gpu}", "--query-gpu=memory.used", "--format=csv,noheader,nounits"]
    return float(subprocess.check_output(command)) / 1024


def measure_trainer(run_trainer, device):
    """Run a trainer. On a GPU, report its memory, and exclude the first step, which compiles kernels."""
    if device == "cpu":
        result = run_trainer()
        return Measurement(result.steps, result.seconds_per_step, result.peak_gib)
    samples = [read_gpu_memory_gib()]
    with ThreadPoolExecutor() as executor:
        future = executor.submit(run_trainer)
        while not wait([future], timeout=0.2).done:
            samples.append(read_gpu_memory_gib())
    steps = future.result().steps
    return Measurement(steps, get_step_seconds(steps), max(samples) - samples[0])


def print_measurement(label, measurement, baseline):
    print(
        f"  {label:<20} {measurement.seconds_per_step:7.2f} s/step"
        f"  {measurement.seconds_per_step / baseline.seconds_per_step:5.2f}x  peak {measurement.peak_gib:5.2f} GiB"
        f"  completions of {fmean(step['length'] for step in measurement.steps):.0f} tokens"
    )


def benchmark_model(model_directory, arguments):
    problems = arguments.gsm8k.read_text().splitlines()[: arguments.prompts * arguments.steps]
    rows = [{"prompt": json.loads(line)["question"], "answer": ""} for line in problems]
    settings = {
        "model": str(model_directory),
        "prompts_per_step": arguments.prompts,
        "group_size": arguments.group_size,
        "max_new_tokens": arguments.new_tokens,
        "steps": arguments.steps,
        "lr": 1e-6,
        "seed": 0,
    }
    baseline = measure_trainer(partial(run_rollforge, rows, "compute_hash_reward", **settings), arguments.device)
    if any(step["equal_group_share"] for step in baseline.steps):
        raise SystemExit("A group had equal rewards, so Rollforge did less work than TRL would.")
    print_measurement("Rollforge", baseline, baseline)
    last_step = baseline.steps[-1]
    print(
        f"  {'':<20} last step: {last_step['sample_seconds']:.2f} s sampling, {last_step['train_seconds']:.2f} s"
        f" training, token_mult_prob_error {last_step['token_mult_prob_error']:.5f}"
    )
    for micro_batch in arguments.micro_batches:
        run_trainer = partial(run_trl, arguments.trl_python, micro_batch, rows, "compute_hash_reward", **settings)
        print_measurement(f"TRL, micro-batch {micro_batch}", measure_trainer(run_trainer, arguments.device), baseline)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gsm8k", required=True, type=Path, help="GSM8K's train.jsonl, or its first 1,000 rows")
    parser.add_argument(
        "--shapes", nargs="+", default=["qwen3.5-150m", "qwen3-moe-150m"], help="names in random_checkpoints.py"
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--models", type=Path, help="a directory in which to keep the checkpoints between runs")
    parser.add_argument("--tokenizer", default=MODEL, help="a chat model with at most 49,152 tokens")
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment that has TRL")
    parser.add_argument("--micro-batches", nargs="*", type=int, default=[2, 4, 8], help="TRL's, tried in turn")
    parser.add_argument("--prompts", type=int, default=4)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=128)
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # both trainers use a GPU if they see one
    with tempfile.TemporaryDirectory() as temporary_directory:
        models_directory = arguments.models or Path(temporary_directory)
        for shape in arguments.shapes:
            if not (models_directory / shape / "tokenizer.json").exists():
                script = HERE / "random_checkpoints.py"
                run_and_measure([sys.executable, script, arguments.tokenizer, models_directory, shape])
            print(f"{shape}: {arguments.prompts} x {arguments.group_size} x {arguments.new_tokens} tokens")
            benchmark_model(models_directory / shape, arguments)


if __name__ == "__main__":
    main()
