"""Measures GRPO's speedup from a second learner, and from asynchronous training."""

import argparse
import json
import os
from pathlib import Path

from grpo_speed import WORKLOADS, make_rows
from trainers import run_rollforge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--gsm8k", required=True, type=Path, help="GSM8K's train.jsonl, or its first 1,000 rows")
parser.add_argument("--parts", nargs="+", default=["learners", "staleness"])
arguments = parser.parse_args()
rows = make_rows(WORKLOADS["short"], [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()])
settings = {"group_size": 8, "lr": 1e-6}

if "learners" in arguments.parts:
    short = settings | {"prompts_per_step": 4, "max_new_tokens": 128, "steps": 2, "threads": 1}
    one_learner_seconds, two_learner_seconds = (
        run_rollforge(rows, "compute_hash_reward", **short, learners=count).seconds_per_step for count in (1, 2)
    )
    print(
        f"a thread each: {one_learner_seconds:.1f} s a step on one learner, {two_learner_seconds:.1f} s on two; "
        f"{one_learner_seconds / two_learner_seconds:.2f}x",
        flush=True,
    )

if "staleness" in arguments.parts:
    small = settings | {"prompts_per_step": 2, "max_new_tokens": 8}
    step_seconds = run_rollforge(rows, "compute_hash_reward", **small, steps=3).seconds_per_step
    os.environ["MEAN_LATENCY"] = str(step_seconds)
    sync_seconds, async_seconds = (
        run_rollforge(rows, "compute_delayed_reward", **small, steps=10, max_staleness=staleness).seconds_per_step
        for staleness in (0, 1)
    )
    figures = (
        f"{sync_seconds:.2f} s a step at staleness 0, {async_seconds:.2f} s at 1; {sync_seconds / async_seconds:.2f}x"
    )
    print(f"a step takes {step_seconds:.2f} s, and a reward from 0 to twice that: {figures}", flush=True)
