"""The dry run's estimate of each learner's memory, and the mesh that it proposes."""

from pathlib import Path

import pytest
import torch
from support.tiny_models import save_tiny_model
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config

import rollforge
from rollforge import InputError
from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.models.network_reader import build_meta_network
from rollforge.training.memory_plan import plan_memory

GPU = Device(torch.device("cuda"), "bfloat16")


def estimate_memory(network, **overrides):
    settings = TrainSettings(model="m", env="e", samplers=1, **overrides).resolve_for_algorithm("grpo")
    return plan_memory({"policy": network}, settings, GPU, 80 * 10**9).memory


def test_state_has_the_bytes_per_parameter_of_the_manual(tiny_model):
    network = build_meta_network(AutoConfig.from_pretrained(tiny_model))
    parameter_count = network.num_parameters()
    assert estimate_memory(network).state == 18 * parameter_count
    assert estimate_memory(network, learners=4, gather="step").state == (10 + 16 / 4) * parameter_count
    replicated = estimate_memory(network, learners=4, gather="step", model_replicas=2)
    assert replicated.state == (10 + 16 / 2) * parameter_count
    offloaded = estimate_memory(network, offload=True, kl=0.1)
    assert (offloaded.state, offloaded.host) == (12 * parameter_count, 10 * parameter_count)


def test_proposed_mesh_fits_and_larger_teacher_counts(job, capsys):
    job |= {"model": str(save_tiny_model(Path("deep"), num_hidden_layers=16)), "micro_batch_tokens": 8}
    state_gib = 16 * AutoModelForCausalLM.from_pretrained("deep").num_parameters() / 2**30
    job |= {"device_memory_gib": 0.8 * state_gib, "dry_run": True}
    proposal = rollforge.train(**job)["proposed_settings"]
    assert "does not fit" in (stderr := capsys.readouterr().err)
    assert f"With --learners {proposal['learners']}" in stderr
    assert rollforge.train(**job | proposal)["proposed_settings"] is None
    teacher = save_tiny_model(Path("teacher"), num_hidden_layers=128)
    assert rollforge.train(**job | proposal, algo="distill", teacher=str(teacher))["proposed_settings"] is not None


def test_mesh_that_the_model_cannot_take_is_refused(job):
    with pytest.raises(InputError, match="should divide the model's 2 key-value heads"):
        rollforge.train(**job, learners=4, tensor_parallel=4, dry_run=True)
    with pytest.raises(InputError, match="has no stacked experts"):
        rollforge.train(**job, learners=2, expert_parallel=2, dry_run=True)


def test_gpus_that_this_machine_lacks_are_planned_from_a_config_alone(job, capsys):
    Qwen3Config(num_hidden_layers=2).save_pretrained("shape")
    job |= {"model": "shape", "device": "cuda", "sampler": "vllm", "vllm_path": "missing", "dry_run": True}
    job |= {"learners": 512, "samplers": 512, "gather": "step", "quiet": False}
    with pytest.raises(InputError, match="with a GPU each"):
        rollforge.train(**job)
    short, long = (
        rollforge.train(**job | {"device_memory_gib": 80, "max_new_tokens": token_count}) for token_count in (8, 32768)
    )
    assert "The run cannot start here" in (stderr := capsys.readouterr().err)
    assert "micro-batches of 32,768 tokens" in stderr
    assert short["device"] == "cuda"
    assert long["learner_parts_gib"]["activations"] > 2 * short["learner_parts_gib"]["activations"]
