"""Trains on every kind of parallelism and every pair, and prints how far each run ends from one learner's.

Usage: python benchmarks/mesh_matrix.py [--algos grpo sft] [--models llama] [--meshes tensor expert]
"""

import argparse
import contextlib
import json
import sys
import tempfile
from itertools import product
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from conftest import REWARDS
from support.mesh_runs import compare_with_one_learner, make_mesh, make_mesh_job
from support.process_workers import open_process_workers

# A mesh with fewer split ranks than learners is also sharded by FSDP2.
MESHES = {
    "tensor": make_mesh(2, tensor=2),
    "context": make_mesh(2, context=2),
    "expert": make_mesh(2, expert=2),
    "replicas": make_mesh(2, replicas=2),
    "tensor+fsdp": make_mesh(4, tensor=2, gather="layer"),
    "context+fsdp": make_mesh(4, context=2),
    "expert+fsdp": make_mesh(4, expert=2),
    "replicas+fsdp": make_mesh(4, replicas=2, gather="layer"),
    "tensor+context": make_mesh(4, tensor=2, context=2),
    "tensor+expert": make_mesh(4, tensor=2, expert=4),
    "tensor+replicas": make_mesh(4, tensor=2, replicas=2),
    "context+expert": make_mesh(4, context=2, expert=4, gather="layer"),
    "context+replicas": make_mesh(4, context=2, replicas=2),
    "expert+replicas": make_mesh(4, expert=2, replicas=2),
}


def write_job_files() -> dict:
    """Write a reward function and tasks of different lengths to the working directory, and return their settings."""
    Path("rewards.py").write_text(REWARDS)
    rows = [{"prompt": f"What is {index}{' and 1' * index}?", "answer": str(2 * index)} for index in range(4)]
    Path("tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    settings = {"env": "rewards.py:varied", "tasks": "tasks.jsonl", "prompts_per_step": 3, "group_size": 3}
    return settings | {"lr": 1e-3, "device": "cpu", "quiet": True}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--algos", nargs="+", default=["sft", "grpo", "dpo", "ppo"])
    parser.add_argument("--models", nargs="+", default=["qwen3_moe", "llama"])
    parser.add_argument("--meshes", nargs="+", choices=MESHES, default=list(MESHES))
    parser.add_argument("--steps", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), open_process_workers(4):
        base_job = write_job_files()
        # By mesh first, because the processes keep their process group while the number of learners stays the same.
        for name, architecture, algo in product(arguments.meshes, arguments.models, arguments.algos):
            if "expert" in name and "moe" not in architecture:
                continue
            job = make_mesh_job(base_job, architecture, algo) | {
                "out": f"{architecture}-{algo}",
                "steps": arguments.steps,
            }
            update_error, moment_error = compare_with_one_learner(job, MESHES[name], f"{job['out']}-{name}")
            print(f"{architecture} {algo} {name}: update {update_error:.1e}, moments {moment_error:.1e}", flush=True)


if __name__ == "__main__":
    main()
