"""The `Backend` interface: its selection, the PyTorch default, and the isolation of cached activations."""

import pytest
import torch
from support.tiny_models import make_tiny_network, make_tiny_policy, sample_requests

from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.models.backends.base import Backend
from rollforge.models.backends.cpu.backend import CpuBackend
from rollforge.models.factory import load_reference
from rollforge.models.loading import prepare_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.lora import LoraAdapter
from rollforge.models.packing import plan_packed_batches
from rollforge.types import SampleRequest, SamplingParams, TokenSequence

PROMPT_IDS = (4, 5, 6)


def sample_sequence(model, **options):
    """Start the activation cache and sample one completion. Return the token sequence and the sampled log-probs."""
    model.start_activation_cache()
    (sample,) = sample_requests(model, [SampleRequest(PROMPT_IDS, SamplingParams(9), 0, **options)])
    return TokenSequence.from_prompt(PROMPT_IDS).append_completion(sample), sample.logprobs


@pytest.mark.parametrize(
    ("architecture", "precision", "expected_class"),
    [("llama", "float32", CpuBackend), ("llama", "bfloat16", Backend), ("bloom", "float32", Backend)],
)
def test_cpu_backend_is_selected_only_for_packed_float32(architecture, precision, expected_class):
    assert type(make_tiny_policy(architecture, precision=precision).backend) is expected_class


def test_default_backend_matches_cpu_backend():
    expected_sequence, expected_logprobs = sample_sequence(make_tiny_policy())
    model = make_tiny_policy()
    model.backend = Backend()
    sequence, logprobs = sample_sequence(model)
    assert sequence.token_ids == expected_sequence.token_ids
    assert logprobs == pytest.approx(expected_logprobs, abs=1e-4)
    assert compute_token_logprobs(model, [sequence]).tolist() == pytest.approx(expected_logprobs, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
@pytest.mark.parametrize("is_external", [False, True])
def test_external_requests_are_not_recorded(architecture, is_external):
    model = make_tiny_policy(architecture)
    sequence, _ = sample_sequence(model, is_external=is_external)
    for token_ids in (PROMPT_IDS, sequence.token_ids[:-1]):
        (packed_batch,) = plan_packed_batches([token_ids], [0], 100)
        assert (model.backend.activation_cache.get_activations(packed_batch) is None) == is_external


def test_lora_reference_does_not_replay_policy_activations():
    network = make_tiny_network()
    settings = TrainSettings(model="m", env="e", lora_rank=2)
    adapter = LoraAdapter(network, settings.lora_rank, settings.lora_alpha, settings.lora_targets, 0)
    for name, parameter in network.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    policy = prepare_model(network, Device.select("cpu"), adapter=adapter)
    reference = load_reference(policy, settings)
    sequence, _ = sample_sequence(policy)
    expected = compute_token_logprobs(make_tiny_policy(), [sequence])
    torch.testing.assert_close(compute_token_logprobs(reference, [sequence]), expected, atol=1e-4, rtol=0)
