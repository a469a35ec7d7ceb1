"""Compares the optimizers and the learning rate schedule with PyTorch's."""

import pytest
import torch
from support.language_jobs import make_job_settings
from support.placement import load_checkpoint_tensors
from support.tiny_models import make_tiny_network, read_lines, read_run_record

import rollforge
from rollforge import InputError
from rollforge.config.train import TrainSettings
from rollforge.learner.lr_schedule import compute_lr_fraction
from rollforge.learner.muon import Muon


@pytest.mark.parametrize("grad_scale", [None, torch.tensor(2.0)])
def test_muon_matches_pytorch_muon_and_adamw(grad_scale):
    network = make_tiny_network("llama")
    parameters = dict(network.named_parameters())
    tensors = [parameter.detach().clone() for parameter in parameters.values()]
    optimizer = Muon(network, None, tensors, lr=0.01, weight_decay=0.1, betas=(0.8, 0.9))
    matrices = [parameter for name, parameter in parameters.items() if name.endswith("proj.weight")]
    embeddings = [parameter for name, parameter in parameters.items() if "embed" in name or "lm_head" in name]
    vectors = [parameter for parameter in parameters.values() if parameter.dim() == 1]
    adamw_groups = [{"params": embeddings, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0}]
    expected_optimizers = [
        torch.optim.Muon(matrices, lr=0.005, weight_decay=0.1, adjust_lr_fn="match_rms_adamw"),
        torch.optim.AdamW(adamw_groups, lr=0.005, betas=(0.8, 0.9)),
    ]
    generator = torch.Generator().manual_seed(0)
    for step in (1, 2, 3):
        for parameter in parameters.values():
            parameter.grad = torch.randn(parameter.shape, generator=generator)
        scale = grad_scale if step == 2 else None
        optimizer.step([parameter.grad * (scale or 1) for parameter in parameters.values()], step, 0.5, scale)
        for expected_optimizer in expected_optimizers:
            expected_optimizer.step()
    torch.testing.assert_close(tensors, [parameter.detach() for parameter in parameters.values()], rtol=0, atol=1e-6)


@pytest.mark.parametrize(("algo", "lora_rank"), [("ppo", 0), ("sft", 2)])
def test_muon_resumes_exactly(job, algo, lora_rank):
    job = make_job_settings(algo, job | {"optimizer": "muon", "steps": 2, "lora_rank": lora_rank})
    job |= {"epochs_per_step": 1}
    rollforge.train(**job | {"out": "unbroken"})
    rollforge.train(**job | {"steps": 1})
    rollforge.train(**job)
    assert read_run_record("run") == read_run_record("unbroken")


def test_adam_betas_reach_the_optimizer(job):
    """After one step, the moments are (1 - beta1) * gradient and (1 - beta2) * gradient ** 2."""
    rollforge.train(**make_job_settings("sft", job | {"steps": 1}), adam_beta1=0.5, adam_beta2=0.75)
    tensors = load_checkpoint_tensors("run")
    gradient = tensors["optimiser0.exp_avg.policy.model.norm.weight"] / 0.5
    actual = tensors["optimiser0.exp_avg_sq.policy.model.norm.weight"]
    torch.testing.assert_close(actual, 0.25 * gradient**2, rtol=1e-5, atol=0)


def test_cosine_decay_to_min_lr_matches_pytorch():
    settings = TrainSettings(model="model", lr=0.1, min_lr=0.02, lr_schedule="cosine", steps=7)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0.1)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=7, eta_min=0.02)
    for step in range(1, 8):
        assert [0.1 * compute_lr_fraction(step, settings)] == pytest.approx(scheduler.get_last_lr())
        optimizer.step()
        scheduler.step()


def test_extended_run_decays_from_last_rate_to_min_lr(job):
    job = make_job_settings("sft", job | {"lr": 5e-3, "min_lr": 1e-3, "lr_schedule": "linear"})
    rollforge.train(**job | {"steps": 2})
    rollforge.train(**job | {"steps": 5})
    assert [line["lr"] for line in read_lines("run/metrics.jsonl")] == pytest.approx([5e-3, 3e-3, 2.5e-3, 2e-3, 1.5e-3])


@pytest.mark.parametrize(("schedule", "message"), [("constant", "needs a decay"), ("cosine", "at most lr")])
def test_invalid_min_lr_raises_input_error(job, schedule, message):
    with pytest.raises(InputError, match=message):
        rollforge.train(**job, min_lr=1, lr_schedule=schedule)
