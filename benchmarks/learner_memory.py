"""Compares each CPU rank's measured peak memory with the dry run's estimate, for several meshes.

The measurement is the growth of a rank's anonymous resident memory, from before it loads the model, through two SFT
steps. It needs Linux, and exits with status 1 if an estimate is off by more than 20%.

Usage: python benchmarks/learner_memory.py [--cases dense mixture activations]
"""

import argparse
import multiprocessing
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, Qwen3Config, Qwen3MoeConfig

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext, init_process_group
from rollforge.learner.batching import TrainingSample, partition_samples
from rollforge.models.network_reader import build_meta_network
from rollforge.training.memory_plan import plan_memory
from rollforge.training.workers import LearnerWorker
from rollforge.types import TokenSequence

MAX_RELATIVE_ERROR = 0.2
CPU = Device.select("cpu")
SIZES = {"vocab_size": 4096, "num_attention_heads": 12, "num_key_value_heads": 4}


@dataclass(frozen=True)
class Case:
    """A model, the meshes to train it on, and the sequences of each local batch, which are one micro-batch."""

    config: Qwen3Config | Qwen3MoeConfig
    meshes: list[dict]
    sequence_count: int = 1
    sequence_tokens: int = 32


CASES = {
    "dense": Case(
        Qwen3Config(**SIZES, hidden_size=768, head_dim=64, intermediate_size=2048, num_hidden_layers=16),
        [
            {"learners": 1},
            {"learners": 2, "gather": "step"},
            {"learners": 4, "gather": "layer"},
            {"learners": 4, "gather": "step", "tensor_parallel": 2},
            {"learners": 4, "gather": "step", "tensor_parallel": 4},
        ],
    ),
    "mixture": Case(
        Qwen3MoeConfig(
            **SIZES,
            hidden_size=384,
            moe_intermediate_size=1024,
            num_experts=8,
            num_experts_per_tok=2,
            num_hidden_layers=10,
        ),
        [{"learners": 1}, {"learners": 4, "gather": "step", "expert_parallel": 4}],
    ),
    "activations": Case(
        Qwen3Config(**SIZES, hidden_size=192, head_dim=16, intermediate_size=768, num_hidden_layers=8),
        [{"learners": 1}, {"learners": 2, "gather": "step", "context_parallel": 2}],
        sequence_count=32,
        sequence_tokens=128,
    ),
}


def read_anonymous_bytes(pid):
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.partition("RssAnon:")[2].split()[0]) if "RssAnon:" in status else 0


def make_samples(case, group_count):
    """Return `group_count` samples of equal size, in which no two sequences share a prefix."""
    loss_mask = [0] + [1] * (case.sequence_tokens - 1)
    sequences = [
        TokenSequence(list(range(first_id, first_id + case.sequence_tokens)), loss_mask, [])
        for first_id in range(case.sequence_count)
    ]
    return [TrainingSample(group, sequences) for group in range(group_count)]


def train_rank(rank, case, settings, rendezvous_file):
    torch.set_num_threads(1)
    process_group = ProcessGroupContext(CPU)
    if settings.learners > 1:
        process_group = init_process_group(CPU, rank, settings.learners, rendezvous_file, "127.0.0.1")
    learner = LearnerWorker(process_group, settings)
    samples = make_samples(case, settings.mesh_shape.data_parallel_size)
    local_batch = partition_samples(samples, samples, len(samples))[rank // settings.mesh_shape.batch_group_size]
    for _ in range(2):
        learner.forward_backward([local_batch])
        learner.run_update()


def measure_peak_bytes(case, settings):
    """Train, and return the largest peak of any rank."""
    rendezvous_file = Path(tempfile.mkdtemp(dir=settings.model), "rendezvous")
    context = multiprocessing.get_context("fork")
    ranks = [
        context.Process(target=train_rank, args=(rank, case, settings, rendezvous_file))
        for rank in range(settings.learners)
    ]
    initial_bytes = read_anonymous_bytes("self")
    peak_bytes = 0
    for process in ranks:
        process.start()
    while running := [process for process in ranks if process.is_alive()]:
        peak_bytes = max(peak_bytes, *(read_anonymous_bytes(process.pid) - initial_bytes for process in running))
        time.sleep(0.01)
    assert not any(process.exitcode for process in ranks), "a rank failed"
    return peak_bytes


def write_model(config, directory):
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(directory)


def measure_errors(case):
    """Print the estimate and the measurement for each mesh of `case`, and return the estimates' relative errors."""
    networks = {"policy": build_meta_network(case.config)}
    token_count = case.sequence_count * case.sequence_tokens
    print(f"{case.config.model_type}, {networks['policy'].num_parameters():,} parameters, {token_count} tokens")
    errors = []
    with tempfile.TemporaryDirectory() as directory:
        writer = multiprocessing.get_context("fork").Process(target=write_model, args=(case.config, directory))
        writer.start()
        writer.join()
        for mesh in case.meshes:
            settings = TrainSettings(model=directory, algo="sft", data=["rows"], micro_batch_tokens=token_count, **mesh)
            settings = settings.resolve_for_algorithm("sft")
            estimate = plan_memory(networks, settings, CPU, CPU.get_total_bytes()).peak
            measured = measure_peak_bytes(case, settings)
            errors.append(estimate / measured - 1)
            print(f"  {mesh}: estimate {estimate >> 20} MiB, measured {measured >> 20}, {errors[-1]:+.0%}", flush=True)
    return errors


def main():
    import torch.distributed.fsdp  # noqa: F401  (so that importing it does not count as a rank's memory)

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    errors = [error for name in parser.parse_args().cases for error in measure_errors(CASES[name])]
    sys.exit(max(map(abs, errors)) > MAX_RELATIVE_ERROR)


if __name__ == "__main__":
    main()
