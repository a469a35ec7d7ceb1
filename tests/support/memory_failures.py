"""Runs updates on a tiny model with injected out-of-memory errors."""

import random
from dataclasses import replace
from itertools import count

import pytest
import torch

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import RecoverableError
from rollforge.learner.batching import TrainingSample, partition_samples
from rollforge.training.workers import LearnerWorker
from rollforge.types import TokenSequence
from support.tiny_models import VOCABULARY_SIZE

CPU_PROCESS = ProcessGroupContext(Device.select("cpu"))


def make_local_batches(world_size=1, group_count=2, prompt_length=60, completion_length=40):
    """Return each rank's part of a batch with 4 completions per prompt."""
    rng = random.Random(0)
    samples = []
    for group in range(group_count):
        prompt = rng.choices(range(VOCABULARY_SIZE), k=prompt_length)
        for _ in range(4):
            token_ids = prompt + rng.choices(range(VOCABULARY_SIZE), k=completion_length)
            trained = [0] * prompt_length + [1] * completion_length
            sequence = TokenSequence(token_ids, trained, [-5.0 * is_trained for is_trained in trained])
            samples.append(TrainingSample(group, [sequence], advantage=rng.gauss(), reward=0.0))
    return partition_samples(samples, samples, world_size)


def make_worker(model_directory, process_group=CPU_PROCESS, **overrides):
    settings = {"model": str(model_directory), "env": "e", "lr": 1e-3, "micro_batch_tokens": 100} | overrides
    return LearnerWorker(process_group, TrainSettings(**settings))


def run_update(worker, local_batch):
    """Return the metrics of one update, and the first moments, which are proportional to its gradients."""
    worker.forward_backward([local_batch])
    metrics = worker.run_update()
    return metrics, [optimizer.moments[0] for optimizer in worker.learner.optimizers]


def assert_same_update(actual, expected, tolerance=1e-4):
    assert actual[0] == pytest.approx(expected[0], rel=tolerance, abs=1e-6)
    for moments, expected_moments in zip(actual[1], expected[1], strict=True):
        flat, expected_flat = (
            torch.cat([moment.flatten() for moment in tensors]) for tensors in (moments, expected_moments)
        )
        assert (flat - expected_flat).norm() <= tolerance * expected_flat.norm()


def inject_failures(module, call_indices, in_backward=False):
    """Raise OutOfMemoryError in the forward or backward pass of each call of `module` in `call_indices`."""
    calls = count()

    def raise_error(_=None):
        raise torch.OutOfMemoryError("injected")

    def fail_selected_calls(_module, _inputs, output):
        if next(calls) not in call_indices:
            return
        if in_backward:
            output.register_hook(raise_error)
        else:
            raise_error()

    module.register_forward_hook(fail_selected_calls)


def assert_rank_retries_alone_unless_collectives_would_repeat(model_directory, process_group):
    """Run on each of two ranks."""
    rank = process_group.rank
    local_batch = make_local_batches(world_size=2)[rank]
    expected = run_update(make_worker(model_directory, process_group, gather="step"), local_batch)
    worker = make_worker(model_directory, process_group, gather="step")
    inject_failures(worker.model.network.model.norm, {2} if rank == 1 else set(), in_backward=True)
    assert_same_update(run_update(worker, local_batch), expected)
    assert worker.model.token_limits == ({True: 50} if rank == 1 else {})

    # No rank may repeat a collective. Both ranks fail here, so that neither waits for the other.
    def communicate_and_backpropagate(batch):
        process_group.all_reduce_max(0)
        return worker.objective.backward(batch)

    worker.objective.phases[0] = replace(worker.objective.phases[0], backward=communicate_and_backpropagate)
    for failing_worker in (worker, make_worker(model_directory, process_group, gather="layer")):
        inject_failures(failing_worker.model.network.model.norm, {1})
        with pytest.raises(RecoverableError, match=r"ran out of memory\. .* lower micro_batch_tokens"):
            run_update(failing_worker, local_batch)
