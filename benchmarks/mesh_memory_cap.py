"""Trains a model under a per-process memory cap: first on one learner, which must fail, and then on four.

The cap is Linux's RLIMIT_DATA, added to what a process uses after training a tiny model. It also counts the mapped
model file and the threads' stacks.

Usage: python benchmarks/mesh_memory_cap.py [--cap-mib 600]
"""

import argparse
import contextlib
import gc
import os
import resource
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import torch
from support.language_jobs import make_dataset_rows, write_rows
from support.mesh_runs import make_mesh
from support.process_workers import open_process_workers, run_on_workers
from support.tiny_models import make_byte_tokenizer, make_tiny_network, save_tiny_model

import rollforge

SIZES = {"hidden_size": 512, "num_hidden_layers": 16, "num_key_value_heads": 4, "head_dim": 32}
CASES = {
    "qwen3": ({"intermediate_size": 2048}, make_mesh(4, tensor=4)),
    "qwen3_moe": ({"moe_intermediate_size": 512}, make_mesh(4, tensor=2, expert=4)),
}


def read_data_bytes() -> int:
    return int(Path("/proc/self/status").read_text().split("VmData:")[1].split()[0]) * 1024


def apply_memory_cap(objects: dict, cap_bytes: int) -> None:
    objects.pop("learner", None)
    resource.setrlimit(resource.RLIMIT_DATA, (read_data_bytes() + cap_bytes, resource.RLIM_INFINITY))


def train_on_one_learner(objects: dict, directory: Path, job: dict) -> str:
    """Train `job` in this process, and return the outcome."""
    objects.pop("learner", None)
    gc.collect()
    os.chdir(directory)
    try:
        rollforge.train(**job)
    except (RuntimeError, MemoryError) as error:
        return f"failed ({str(error).strip()[-110:]})"
    return "trained"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cap-mib", type=int, default=600)
    cap_bytes = parser.parse_args().cap_mib << 20
    for architecture, (sizes, mesh) in CASES.items():
        with tempfile.TemporaryDirectory() as directory, contextlib.chdir(directory), open_process_workers(4) as ranks:
            network = make_tiny_network(architecture, **SIZES, **sizes, initializer_range=0.02).to(torch.bfloat16)
            network.save_pretrained("model")
            make_byte_tokenizer().save_pretrained("model")
            data = write_rows("data.jsonl", make_dataset_rows("sft", 4))
            job = {"algo": "sft", "data": data, "batch_size": 2, "steps": 2, "device": "cpu", "quiet": True}
            tiny_model = save_tiny_model(Path("tiny"), architecture, num_key_value_heads=4)
            rollforge.train(**job | mesh, model=str(tiny_model), out="warm-up")
            run_on_workers(ranks, apply_memory_cap, cap_bytes)
            print(f"{architecture}, {network.num_parameters():,} parameters, a cap of {cap_bytes >> 20} MiB:")
            summary = rollforge.train(**job | mesh, model="model", out="four")
            print(f"  four learners: trained {summary['steps']} steps, saved a checkpoint and exported", flush=True)
            shutil.rmtree("four")
            (outcome,) = run_on_workers(ranks[:1], train_on_one_learner, Path.cwd(), job | {"model": "model"})
            print(f"  one learner: {outcome}", flush=True)


if __name__ == "__main__":
    main()
