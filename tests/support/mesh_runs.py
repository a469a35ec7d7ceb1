"""Compares training on a device mesh with training on one learner."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import rollforge
from rollforge.config.algorithm_specs import DATASET_ALGORITHMS
from rollforge.learner.checkpoint import TensorShard, load_state
from rollforge.runs.directory import RunDirectory
from support.language_jobs import make_job_settings
from support.tiny_models import read_lines, save_tiny_model

# Neither the vocabulary nor the dense MLP divides evenly, and the attention layers have biases.
MODEL_OVERRIDES = {
    "llama": {"vocab_size": 301, "intermediate_size": 47, "attention_bias": True, "mlp_bias": True},
    "qwen3": {"num_key_value_heads": 4},
    "qwen3_moe": {"mlp_only_layers": [0]},
}


def make_mesh(learners, tensor=1, context=1, expert=1, replicas=1, gather="step"):
    """Return the settings of a mesh."""
    return {
        "learners": learners,
        "tensor_parallel": tensor,
        "context_parallel": context,
        "expert_parallel": expert,
        "model_replicas": replicas,
        "gather": gather,
    }


def make_mesh_job(job, architecture, algo):
    """Return a two-step `algo` job with ragged rows. `run_job` gives some backward passes only one row."""
    model = Path(architecture)
    if not model.exists():
        save_tiny_model(model, architecture, **MODEL_OVERRIDES.get(architecture, {}))
    job = job | {"model": str(model), "steps": 2, "micro_batch_tokens": 60}
    if algo in DATASET_ALGORITHMS:
        return make_job_settings(algo, job, rows=4)
    return make_job_settings(algo, job | {"minibatches": 2, "max_new_tokens": 4}, rows=3)


def run_job(job):
    """Train `job`. A dataset's batch is accumulated in two parts, so that some ranks get no row of the second."""
    if job["algo"] not in DATASET_ALGORITHMS:  # its second minibatch has one group
        rollforge.train(**job)
        return
    with rollforge.Trainer(**job) as trainer:
        while not trainer.is_done:
            batch = trainer.collect()
            trainer.forward_backward(batch[:-1])
            trainer.forward_backward(batch[-1:])
            trainer.optimizer_step()


def measure_update_error(run, expected_run, initial_model):
    """Return the L2 distance between two runs' exported weights, relative to the expected run's update."""
    actual, expected = (load_file(Path(path, "model/model.safetensors")) for path in (run, expected_run))
    initial = load_file(Path(initial_model, "model.safetensors"))
    assert actual.keys() == expected.keys()
    names = expected.keys() & initial.keys()
    error, update = (
        torch.cat([(weights[name] - expected[name]).ravel() for name in names]).norm() for weights in (actual, initial)
    )
    return float(error / update)


def measure_moment_error(run, expected_run):
    """Return the largest error of any tensor of first moments, which are sums of gradients, relative to its size."""
    expected = {}
    for path in RunDirectory(expected_run).list_checkpoints()[-1].glob("*.safetensors"):
        expected |= {name: tensor for name, tensor in load_file(path).items() if ".exp_avg." in name}
    actual = {name: torch.full_like(tensor, torch.nan) for name, tensor in expected.items()}
    load_state([TensorShard(*item) for item in actual.items()], RunDirectory(run).list_checkpoints()[-1])
    errors = [(actual[name] - tensor).norm() / (tensor.norm() + 1e-5) for name, tensor in expected.items()]
    return float(torch.stack(errors).max())


def assert_same_metrics(run, expected_run):
    """Assert that two runs logged the same metrics, apart from times and rounding."""
    actual_lines, expected_lines = (
        [line for path in sorted(Path(directory).glob("*metrics.jsonl")) for line in read_lines(path)]
        for directory in (run, expected_run)
    )
    for actual, expected in zip(actual_lines, expected_lines, strict=True):
        names = [name for name in expected if name != "elapsed" and "second" not in name]
        assert [actual[name] for name in names] == pytest.approx(
            [expected[name] for name in names], rel=1e-3, abs=1e-4
        ), names


def compare_with_one_learner(job, mesh, name):
    """Train `job` on `mesh` into the directory `name`, and assert that it matches the run in `job["out"]`.

    Return the relative errors of its update and of its moments.
    """
    if not Path(job["out"]).exists():
        run_job(job)
    run_job(job | mesh | {"out": name})
    update_error = measure_update_error(name, job["out"], job["model"])
    moment_error = measure_moment_error(name, job["out"])
    assert max(update_error, moment_error) < 0.01, (update_error, moment_error)
    assert_same_metrics(name, job["out"])
    return update_error, moment_error
