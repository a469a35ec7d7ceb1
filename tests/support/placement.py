"""Inspects Ray workers, and compares the final states of two runs."""

from collections import defaultdict
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from rollforge.runs.directory import RunDirectory
from support.tiny_models import read_lines


def run_in_worker(ray, worker, function):
    """Call `function` on the objects that `worker` hosts, inside its actor, and return the result."""
    return ray.get(worker._actor.__ray_call__.remote(lambda actor: function(actor._worker.host.objects)))


def load_checkpoint_tensors(run):
    """Return the tensors of the latest checkpoint of `run` by name, with shards concatenated."""
    shards_by_name = defaultdict(list)
    for path in sorted(RunDirectory(run).list_checkpoints()[-1].glob("*.safetensors")):
        for name, tensor in load_file(path).items():
            shards_by_name[name].append(tensor)
    return {name: torch.cat(shards) if len(shards) > 1 else shards[0] for name, shards in shards_by_name.items()}


def assert_same_state(run, expected, lr):
    """Assert that two runs have matching AdamW moments, weights and metrics.

    The moments verify the gradients. AdamW amplifies rounding in near-zero gradients, so 0.1% of weights may differ.
    """
    actual_tensors = load_checkpoint_tensors(run)
    expected_tensors = load_checkpoint_tensors(expected)
    assert actual_tensors.keys() == expected_tensors.keys()
    for name, tensor in expected_tensors.items():
        if name.startswith("optimiser"):
            assert (actual_tensors[name] - tensor).abs().max() <= 1e-3 * tensor.abs().max() + 1e-8, name
    weight_errors = [
        (actual_tensors[name].float() - expected_tensors[name].float()).abs().ravel()
        for name in expected_tensors
        if "optimiser" not in name
    ]
    assert torch.cat(weight_errors).quantile(0.999) < lr / 100
    logs = [
        [line for path in sorted(Path(directory).glob("*metrics.jsonl")) for line in read_lines(path)]
        for directory in (run, expected)
    ]
    for actual_line, expected_line in zip(*logs, strict=True):
        expected_metrics = {
            name: value for name, value in expected_line.items() if name != "elapsed" and "second" not in name
        }
        assert {name: actual_line[name] for name in expected_metrics} == pytest.approx(
            expected_metrics, rel=1e-3, abs=1e-4
        )
