"""Offloading to host memory, on a GPU if there is one."""

import gc

import pytest
import torch
from support.kernels import DEVICE, requires_gpu
from support.language_jobs import make_job_settings
from support.tiny_models import read_run_record, save_tiny_model

import rollforge
from rollforge.cluster.learner_group import LEARNER

pytestmark = pytest.mark.gpu_suite


def get_learner(trainer):
    return trainer._open_session.learners.handles[0].worker.host.objects[LEARNER]


@pytest.mark.parametrize(("algo", "overrides"), [("grpo", {"kl": 0.1, "optimizer": "muon"}), ("distill", {})])
def test_offloading_and_resuming_leave_results_identical(job, algo, overrides):
    settings = make_job_settings(algo, job) | {"device": DEVICE.type, "steps": 3, "weight_decay": 0.1} | overrides
    rollforge.train(**settings | {"out": "expected"})
    rollforge.train(**settings | {"steps": 2}, offload=True)
    rollforge.train(**settings, offload=True)
    assert read_run_record("run") == read_run_record("expected")


def test_reference_has_no_device_memory_between_steps(job):
    with rollforge.Trainer(**job | {"device": DEVICE.type}, kl=0.1, offload=True) as trainer:
        trainer.step()
        learner = get_learner(trainer)
        assert {weight.untyped_storage().nbytes() for weight in learner.objective.reference.network.parameters()} == {0}
        assert all(moment.is_cpu for _, _, moment in learner.learner.optimizers[0].iter_state())


@requires_gpu
def test_offloading_frees_the_moments_and_the_reference(job):
    source = save_tiny_model("large", hidden_size=512, intermediate_size=2048, num_hidden_layers=8, head_dim=64)
    allocated_bytes = {}
    for offload in (False, True):
        settings = job | {"model": str(source), "device": "cuda", "out": f"run-{offload}", "kl": 0.1}
        with rollforge.Trainer(**settings, offload=offload) as trainer:
            trainer.step()
            parameter_count = get_learner(trainer).model.network.num_parameters()
            allocated_bytes[offload] = torch.cuda.memory_allocated()
        del trainer
        gc.collect()
    assert (
        allocated_bytes[False] - allocated_bytes[True] > 9 * parameter_count
    )  # 8 for the moments, 2 for the reference
