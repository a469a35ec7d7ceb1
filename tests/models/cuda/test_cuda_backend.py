"""`CudaBackend` against the forward and backward pass of the unmodified transformers model."""

import asyncio

import pytest
import torch
import torch.distributed as dist
from support.cuda_models import (
    REDUCED_PRECISION,
    TOLERANCES,
    assert_gradients_match,
    assert_relative_error,
    assert_training_matches,
    compute_expected_logprobs,
    make_group,
    prepare_with_reference,
)
from support.kernels import DEVICE, requires_gpu
from support.tiny_models import PACKED_ARCHITECTURES, make_tiny_network
from torch.distributed.device_mesh import init_device_mesh
from transformers import AutoModelForSequenceClassification

from rollforge.config.train import TrainSettings
from rollforge.inference.async_engine import AsyncEngine
from rollforge.models.backends.cuda import weights
from rollforge.models.backends.cuda.backend import CudaBackend
from rollforge.models.factory import load_reference
from rollforge.models.head import SCALAR_REDUCER
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.types import SampleRequest, SamplingParams, TokenSequence

ONE_LAYER = {"num_hidden_layers": 1}
MIXTURES = ("mixtral", "qwen3_moe", "qwen3_next", "gpt_oss")


def make_network(architecture, **config_overrides):
    """Return a tiny network. A mixture uses all its experts, so that rounding cannot change the routing."""
    if architecture in MIXTURES:
        config_overrides["num_experts_per_tok"] = 4
    return make_tiny_network(architecture, **config_overrides)


@torch.no_grad()
def perturb_weights(model, reference):
    """Apply the same random update to the trainable weights of both models, and clear their gradients."""
    for parameter, expected in zip(model.network.parameters(), reference.parameters(), strict=True):
        if expected.requires_grad:
            expected.add_(0.05 * torch.randn_like(expected))
            (parameter.to_local() if model.sharding else parameter).copy_(expected)
    model.network.zero_grad()
    reference.zero_grad()
    model.invalidate_weight_caches(model.version + 1)


def assert_sampling_matches(engine, model, reference, prompt_length, token_count):
    """Assert that a group's sampled log-probs are those of `reference`."""
    prompt_ids = tuple(range(3, 3 + prompt_length))
    requests = [SampleRequest(prompt_ids, SamplingParams(token_count), seed) for seed in range(2)]

    async def gather_samples():
        return await asyncio.gather(*map(engine.sample_completion, requests))

    engine.clear_prefix_cache()
    samples = asyncio.run(gather_samples())
    sequences = [TokenSequence.from_prompt(prompt_ids).append_completion(sample) for sample in samples]
    logprobs = torch.tensor([logprob for sample in samples for logprob in sample.logprobs], device=DEVICE)
    tolerance = TOLERANCES[model.device.precision] / 10
    assert_relative_error(logprobs, compute_expected_logprobs(reference, sequences), tolerance)


@pytest.mark.parametrize(
    ("architecture", "precision", "config_overrides", "options"),
    [
        ("llama", "float32", {"attention_bias": True, "mlp_bias": True}, {"recompute": True, "micro_batch_tokens": 4}),
        ("qwen2", REDUCED_PRECISION, ONE_LAYER, {}),
        ("qwen3", "float32", ONE_LAYER | {"num_attention_heads": 6, "head_dim": 12, "hidden_size": 36}, {}),
        ("gpt2", REDUCED_PRECISION, ONE_LAYER, {"recompute": True}),
        ("mixtral", REDUCED_PRECISION, ONE_LAYER, {}),
    ],
)
def test_training_matches_transformers(architecture, precision, config_overrides, options):
    model, reference = prepare_with_reference(make_network(architecture, **config_overrides), precision)
    assert (model.backend.decoder is None) == (architecture in ("gpt2", "mixtral"))
    assert_training_matches(model, reference, make_group(), **options)


@pytest.mark.parametrize(
    ("architecture", "lora_targets", "is_merged"),
    [("mistral", ["q_proj", "v_proj", "down_proj"], True), ("qwen2", [], False), ("phi3", [], True)],
)
def test_lora_matches_peft_after_update_and_reference_matches_base(architecture, lora_targets, is_merged, monkeypatch):
    if not is_merged:
        monkeypatch.setattr(weights, "_MAX_MERGED_MEMORY_FRACTION", 0)
    model, reference = prepare_with_reference(make_network(architecture, **ONE_LAYER), REDUCED_PRECISION, lora_targets)
    assert model.backend.weights.merges_adapter == is_merged
    sequences = make_group()
    base = load_reference(model, TrainSettings(model="m", env="e", lora_rank=4))
    expected = compute_expected_logprobs(make_network(architecture, **ONE_LAYER).to(DEVICE), sequences)
    assert_relative_error(compute_token_logprobs(base, sequences), expected, TOLERANCES[REDUCED_PRECISION] / 10)
    perturb_weights(model, reference)
    assert_training_matches(model, reference, sequences)


def test_value_model_matches_transformers():
    network = AutoModelForSequenceClassification.from_config(make_network("qwen2", num_labels=1, **ONE_LAYER).config)
    model, reference = prepare_with_reference(network, REDUCED_PRECISION)
    (sequence,) = make_group(completion_lengths=[4])
    hidden_states = reference.model(model.to_tensor(sequence.token_ids)[None]).last_hidden_state
    expected = reference.score(hidden_states)[0, -5:-1, 0]
    expected.sum().backward()
    values = compute_token_logprobs(model, [sequence], reducer=SCALAR_REDUCER, loss=lambda values, _: values.sum())
    assert_relative_error(values, expected, TOLERANCES[REDUCED_PRECISION])
    assert_gradients_match(model.network, reference, TOLERANCES[REDUCED_PRECISION])


@pytest.fixture
def mesh(monkeypatch):
    """Return a device mesh of one rank, on which FSDP2 still swaps and frees the parameters."""
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("nccl" if DEVICE.type == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(DEVICE.type, (1,), mesh_dim_names=("data",))
    dist.destroy_process_group()


@pytest.mark.parametrize(("trains_by_layer", "lora_targets"), [(False, None), (False, ["k_proj"]), (True, [])])
def test_sharded_training_matches_transformers_after_update(mesh, trains_by_layer, lora_targets):
    network = make_network("llama", **ONE_LAYER)
    model, reference = prepare_with_reference(network, REDUCED_PRECISION, lora_targets, mesh, trains_by_layer)
    sequences = make_group()
    policy = model if lora_targets is None else load_reference(model, TrainSettings(model="m", env="e", lora_rank=4))
    expected = compute_expected_logprobs(make_network("llama", **ONE_LAYER).to(DEVICE), sequences)
    assert_relative_error(compute_token_logprobs(policy, sequences), expected, TOLERANCES[REDUCED_PRECISION] / 10)
    model.sharding.reshard_weights()
    perturb_weights(model, reference)
    model.sharding.begin_update()
    assert_training_matches(model, reference, sequences)


def test_sampling_matches_transformers_after_update():
    model, reference = prepare_with_reference(make_network("qwen3", **ONE_LAYER), REDUCED_PRECISION)
    engine = AsyncEngine(model, None)
    assert_sampling_matches(engine, model, reference, prompt_length=3, token_count=2)
    perturb_weights(model, reference)
    assert_sampling_matches(engine, model, reference, prompt_length=3, token_count=2)


@requires_gpu
@pytest.mark.parametrize(
    ("architecture", "precision", "lora_targets"),
    [
        *((architecture, "bfloat16", None) for architecture in PACKED_ARCHITECTURES),
        ("qwen3", "bfloat16", []),
        ("qwen3_5", "bfloat16", None),
        ("gemma2", "bfloat16", []),
        ("qwen2", "float32", None),
    ],
)
def test_architecture_samples_and_trains_on_gpu(architecture, precision, lora_targets):
    model, reference = prepare_with_reference(make_network(architecture), precision, lora_targets)
    model.prepare_decoding()
    assert type(model.backend) is CudaBackend
    assert model.backend.graph_pool is not None or architecture in MIXTURES
    engine = AsyncEngine(model, None)
    assert_sampling_matches(engine, model, reference, prompt_length=40, token_count=30)
    perturb_weights(model, reference)
    assert_sampling_matches(engine, model, reference, prompt_length=40, token_count=30)
    assert_training_matches(model, reference, make_group(70, (1, 40, 150)), micro_batch_tokens=200)


@requires_gpu
def test_length_dependent_rotary_embedding_decodes_without_graphs():
    rope_parameters = {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 10_000.0}
    model, reference = prepare_with_reference(make_network("llama", rope_parameters=rope_parameters), "bfloat16")
    assert model.backend.graph_pool is None
    assert_sampling_matches(AsyncEngine(model, None), model, reference, prompt_length=40, token_count=8)
