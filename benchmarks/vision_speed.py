"""GRPO's time per step and peak memory on SmolVLM, compared with TRL.

Both trainers freeze the vision encoder, and every step has new images, so none is encoded in an earlier step.
"""

import argparse
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path

from architecture_speed import measure_trainer, print_measurement
from trainers import run_rollforge, run_trl

from rollforge.envs.builtin.shape_color import ShapeColor

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"


def write_tasks(directory, task_count):
    """Return `task_count` rows, whose images are written to `directory`."""
    rows = []
    for task in ShapeColor.tasks("train", task_count):
        path = Path(directory, f"{task['id']}.png")
        task["image"].save(path)
        rows.append({"prompt": "Describe this image in detail.", "image": str(path), "answer": ""})
    return rows


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--trl-python", default=sys.executable, help="the Python of an environment that has TRL")
    parser.add_argument("--micro-batches", nargs="*", type=int, default=[2, 4, 8], help="TRL's, tried in turn")
    parser.add_argument("--prompts", type=int, default=2)
    parser.add_argument("--group-size", type=int, default=8)
    parser.add_argument("--new-tokens", type=int, default=16)
    parser.add_argument("--steps", type=int, default=2)
    arguments = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)
    if arguments.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""  # both trainers use a GPU if they see one
    settings = {
        "model": MODEL,
        "processor_kwargs": json.dumps({"do_image_splitting": False}),  # one tile of 64 tokens
        "prompts_per_step": arguments.prompts,
        "group_size": arguments.group_size,
        "max_new_tokens": arguments.new_tokens,
        "steps": arguments.steps,
        "lr": 1e-6,
        "seed": 0,
    }
    with tempfile.TemporaryDirectory() as directory:
        rows = write_tasks(directory, arguments.prompts * arguments.steps)
        baseline = measure_trainer(partial(run_rollforge, rows, "compute_hash_reward", **settings), arguments.device)
        if any(step["equal_group_share"] for step in baseline.steps):
            raise SystemExit("A group had equal rewards, so Rollforge did less work than TRL would.")
        print_measurement("Rollforge", baseline, baseline)
        for micro_batch in arguments.micro_batches:
            run_trainer = partial(run_trl, arguments.trl_python, micro_batch, rows, "compute_hash_reward", **settings)
            print_measurement(
                f"TRL, micro-batch {micro_batch}", measure_trainer(run_trainer, arguments.device), baseline
            )


if __name__ == "__main__":
    main()
