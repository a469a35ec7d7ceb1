"""GRPO's time per step and peak memory, compared with TRL. docs/performance.md has the method and the results."""

import argparse
import json
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from statistics import fmean

from trainers import MODEL, run_rollforge, run_trl
from transformers import AutoTokenizer


@dataclass
class Workload:
    prompts: int
    group_size: int
    new_tokens: int
    lengths: list[range]  # the prompts' token counts, used round-robin
    shots: int = 0
    steps: int = 1
    trl_micro_batches: tuple[int, ...] = (8,)


ANY_LENGTH = [range(1000)]
WORKLOADS = {
    "short": Workload(4, 8, 128, ANY_LENGTH, steps=3, trl_micro_batches=(2, 8)),
    "long": Workload(2, 8, 32, [range(740, 821)], shots=3, trl_micro_batches=(2, 4)),
    "short-even": Workload(4, 8, 128, [range(80, 121)], steps=2),  # TRL's best case: it has little to pad
    "groups-of-2": Workload(8, 2, 48, ANY_LENGTH),
    "groups-of-16": Workload(1, 16, 48, ANY_LENGTH),
    "ragged": Workload(
        4, 4, 64, [range(1, 60), range(180, 300), range(60, 90), range(110, 150)], trl_micro_batches=(2,)
    ),
    "2000-tokens": Workload(1, 4, 32, [range(1950, 2051)], shots=10, trl_micro_batches=(1,)),
}


def make_rows(workload, problems):
    """Return the workload's prompts. No two share a few-shot example, so their only common prefix is the template's."""
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    rows = []
    starts = count(0, workload.shots + 1)
    while len(rows) < workload.prompts * workload.steps:
        start = next(starts)
        *shots, problem = problems[start : start + workload.shots + 1]
        prompt = "".join(f"{shot['question']}\n{shot['answer']}\n\n" for shot in shots) + problem["question"]
        ids = tokenizer.apply_chat_template([{"role": "user", "content": prompt}], add_generation_prompt=True)
        if len(ids["input_ids"]) in workload.lengths[len(rows) % len(workload.lengths)]:
            rows.append({"prompt": prompt, "answer": "", "tokens": len(ids["input_ids"])})
    return rows


def print_result(label, result, baseline):
    print(
        f"  {label:<20} {result.seconds_per_step:6.1f} s/step  "
        f"{result.seconds_per_step / baseline.seconds_per_step:5.2f}x"
        f"  peak {result.peak_gib:5.2f} GiB  replies of {fmean(step['length'] for step in result.steps):.0f} tokens",
        flush=True,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trl-python", required=True, help="the Python of a virtual environment that has TRL")
    parser.add_argument("--gsm8k", required=True, type=Path, help="GSM8K's train.jsonl, or its first 1,000 rows")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--first-micro-batch", action="store_true", help="run TRL with only its fastest micro-batch size"
    )
    arguments = parser.parse_args()
    problems = [json.loads(line) for line in arguments.gsm8k.read_text().splitlines()]
    for name in arguments.workloads:
        workload = WORKLOADS[name]
        rows = make_rows(workload, problems)
        settings = {
            "prompts_per_step": workload.prompts,
            "group_size": workload.group_size,
            "max_new_tokens": workload.new_tokens,
            "steps": workload.steps,
            "lr": 1e-6,
            "seed": 0,
        }
        print(f"{name}: prompts of {[row['tokens'] for row in rows]} tokens", flush=True)
        baseline = run_rollforge(rows, "compute_hash_reward", **settings)
        if any(step["equal_group_share"] for step in baseline.steps):
            raise SystemExit("A group had equal rewards, so Rollforge did less work than TRL would.")
        print_result("Rollforge", baseline, baseline)
        sampling, training = (fmean(step[f"{part}_seconds"] for step in baseline.steps) for part in ("sample", "train"))
        print(f"  {'':<20} {sampling:6.1f} sampling, {training:.1f} training", flush=True)
        for micro_batch in workload.trl_micro_batches[: 1 if arguments.first_micro_batch else None]:
            trl_result = run_trl(arguments.trl_python, micro_batch, rows, "compute_hash_reward", **settings)
            print_result(f"TRL, micro-batch {micro_batch}", trl_result, baseline)


if __name__ == "__main__":
    main()
