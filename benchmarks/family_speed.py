"""Time and peak memory of SFT, DPO, RLOO and LoRA, compared with TRL. docs/performance.md has the method."""

import argparse
import json
import sys
import tempfile
from pathlib import Path

from grpo_speed import WORKLOADS, make_rows
from trainers import HERE, MODEL, format_flags, run_and_measure, run_rollforge, run_trl

EXAMPLE_COUNTS = {"sft": 32, "dpo": 16}
BATCH_SIZES = {"sft": 16, "dpo": 8}
TRL_SETTINGS = {
    "sft": [{"micro_batch": 1}, {"micro_batch": 2}],
    "dpo": [{"micro_batch": size, "precompute_ref_log_probs": True} for size in (1, 2)],
}
ONLINE_SETTINGS = {"rloo": {"algo": "rloo", "kl": 0.05}, "lora": {"lora_rank": 16}}


def print_result(label, seconds, peak, baseline):
    print(f"  {label:<58} {seconds:6.1f} s  {seconds / baseline:5.2f}x  peak {peak:5.2f} GiB", flush=True)


def benchmark_dataset_algorithm(algo, problems, python):
    """Time one epoch over GSM8K's solutions. The rejected completion is the next problem's solution."""
    answer_offsets = {"completion": 0} if algo == "sft" else {"chosen": 0, "rejected": 1}
    rows = [
        {"prompt": problems[index]["question"]}
        | {field: problems[index + offset]["answer"] for field, offset in answer_offsets.items()}
        for index in range(0, 2 * EXAMPLE_COUNTS[algo], 2)
    ]
    with tempfile.TemporaryDirectory() as directory:
        Path(directory, "data.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        job = {"algo": algo, "model": MODEL, "data": f"{directory}/data.jsonl", "out": f"{directory}/out", "lr": 1e-6}
        job |= {"batch_size": BATCH_SIZES[algo], "steps": len(rows) // BATCH_SIZES[algo]}
        _, peak = run_and_measure([sys.executable, "-m", "rollforge", "train", *format_flags(job)])
        steps = [json.loads(line) for line in Path(job["out"], "metrics.jsonl").read_text().splitlines()]
        baseline = steps[-1]["elapsed"] + (reference := steps[0].get("reference_seconds", 0))
        print_result(
            f"Rollforge ({reference:.1f} s for the reference)" if reference else "Rollforge", baseline, peak, baseline
        )
        if not python:
            return
        for options in TRL_SETTINGS[algo]:
            output, peak = run_and_measure([python, str(HERE / "trl_from_data.py"), json.dumps(job | {"trl": options})])
            print_result(f"TRL {options}", json.loads(output.splitlines()[-1])["seconds"], peak, baseline)


def benchmark_online_algorithm(name, problems, python):
    """Time four prompts of the short workload of `grpo_speed.py`, divided into `--steps` steps."""
    settings = {"prompts_per_step": 4 // arguments.steps, "steps": arguments.steps, "group_size": 8}
    settings |= {"max_new_tokens": 128, "lr": 1e-6, "seed": 0}
    rows = make_rows(WORKLOADS["short"], problems)[:4]
    baseline = run_rollforge(rows, "compute_hash_reward", **settings | ONLINE_SETTINGS[name])
    sampling = sum(step["sample_seconds"] for step in baseline.steps) / len(baseline.steps)
    print_result(
        f"Rollforge ({sampling:.1f} s of it sampling)",
        baseline.seconds_per_step,
        baseline.peak_gib,
        baseline.seconds_per_step,
    )
    if not python:
        return
    for micro_batch in arguments.micro_batches:
        trl_result = run_trl(python, micro_batch, rows, "compute_hash_reward", **settings | ONLINE_SETTINGS[name])
        print_result(
            f"TRL, micro-batch {micro_batch}",
            trl_result.seconds_per_step,
            trl_result.peak_gib,
            baseline.seconds_per_step,
        )


parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--trl-python", help="the Python of a virtual environment that has TRL and peft")
parser.add_argument("--gsm8k", required=True, type=Path, help="GSM8K's train.jsonl, or its first 1,000 rows")
parser.add_argument(
    "--parts", nargs="+", choices=[*EXAMPLE_COUNTS, *ONLINE_SETTINGS], default=[*EXAMPLE_COUNTS, *ONLINE_SETTINGS]
)
parser.add_argument("--steps", type=int, choices=[1, 2, 4], default=1, help="for rloo and lora")
parser.add_argument("--micro-batches", nargs="+", type=int, default=[2], help="TRL's, for rloo and lora")
arguments = parser.parse_args()
for part in arguments.parts:
    print(part, flush=True)
    gsm8k = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()]
    benchmark = benchmark_online_algorithm if part in ONLINE_SETTINGS else benchmark_dataset_algorithm
    benchmark(part, gsm8k, arguments.trl_python)
