"""The learner's log-probs and gradients, compared with running transformers on one sequence at a time."""

import pytest
import torch
from support.gradient_checks import assert_matches_naive, make_ragged_groups
from support.recurrences import slow_down_decays
from support.tiny_models import (
    PACKED_ARCHITECTURES,
    REAL_MODEL,
    VOCABULARY_SIZE,
    make_tiny_network,
    make_tiny_policy,
    sample_requests,
)
from transformers import AutoModelForCausalLM

from rollforge.distributed.device import Device
from rollforge.models import micro_batches
from rollforge.models.backends.cpu import activation_cache
from rollforge.models.loading import load_model, prepare_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.packing import plan_packed_batches
from rollforge.types import SampleRequest, SamplingParams, TokenSequence


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("micro_batch_tokens", [1, 64, 100_000])
@pytest.mark.parametrize("recompute", [False, True])
def test_gradients_are_independent_of_micro_batch_size_and_checkpointing(architecture, micro_batch_tokens, recompute):
    model, reference = make_tiny_policy(architecture), make_tiny_network(architecture)
    assert_matches_naive(
        model, reference, make_ragged_groups(), micro_batch_tokens=micro_batch_tokens, recompute=recompute
    )


@pytest.mark.parametrize(
    ("architecture", "micro_batch_tokens", "recompute"),
    [
        ("qwen3_5", 1, False),
        ("qwen3_5", 64, True),
        ("qwen3_5", 100_000, False),
        ("nemotron_h", 64, True),
        ("lfm2", 1, True),
    ],
)
def test_recurrent_states_fork_within_and_across_micro_batches(architecture, micro_batch_tokens, recompute):
    model, reference = make_tiny_policy(architecture), make_tiny_network(architecture)
    assert model.fallback_reason is None
    slow_down_decays(model.network)
    slow_down_decays(reference)
    # The prompts share 60 tokens and the completions 120 more, so shared prefixes are nested.
    sequences = make_ragged_groups((2, 61, 180), (1, 9, 40))
    assert_matches_naive(model, reference, sequences, micro_batch_tokens=micro_batch_tokens, recompute=recompute)


def test_sliding_window_longer_than_probe_is_applied():
    options = {"architecture": "mistral", "sliding_window": 200}
    assert_matches_naive(make_tiny_policy(**options), make_tiny_network(**options), make_ragged_groups())


def test_probe_detects_undeclared_token_mixing():
    network = make_tiny_network()
    network.model.layers[0].mlp.register_forward_hook(lambda _, __, out: out + 0.01 * out.cumsum(1))
    assert "mixes tokens" in prepare_model(network, Device.select("cpu")).fallback_reason


def test_pretrained_model_matches_transformers():
    model = load_model(REAL_MODEL, Device.select("cpu"))
    reference = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    assert model.fallback_reason is None
    assert_matches_naive(
        model, reference, make_ragged_groups((55,), (2, 9, 14)), temperature=1.0, micro_batch_tokens=24
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3_moe"])
@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_bfloat16_keeps_float32_weights_and_matches_within_tolerance(architecture, device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a GPU")
    model = make_tiny_policy(architecture, device, "bfloat16", initializer_range=0.02)
    reference = make_tiny_network(architecture, initializer_range=0.02).to(device)
    assert_matches_naive(model, reference, make_ragged_groups(), tolerance=0.25, micro_batch_tokens=160)
    assert {parameter.dtype for parameter in model.network.parameters()} == {torch.float32}


def test_head_runs_in_chunks_on_trained_positions_only(monkeypatch):
    monkeypatch.setitem(micro_batches._MAX_CHUNK_LOGITS, "cpu", 16 * VOCABULARY_SIZE)
    model = make_tiny_policy()
    sequences = make_ragged_groups()
    head_row_counts = []
    model.network.lm_head.register_forward_hook(lambda _, __, logits: head_row_counts.append(len(logits)))
    assert_matches_naive(model, make_tiny_network(), sequences)
    assert max(head_row_counts) == 16
    assert sum(head_row_counts) == sum(sum(sequence.trained) for sequence in sequences)


@pytest.mark.parametrize(("free_bytes", "calls"), [(2**40, 1), (1000, 2)])
def test_activation_checkpointing_is_enabled_only_when_memory_is_low(monkeypatch, free_bytes, calls):
    monkeypatch.setattr(Device, "get_free_bytes", lambda *_: free_bytes)
    model = make_tiny_policy()
    forward_calls = []
    model.network.model.layers[0].input_layernorm.register_forward_hook(lambda *_: forward_calls.append(1))
    assert_matches_naive(model, make_tiny_network(), make_ragged_groups((5,), (3, 9)))
    assert len(forward_calls) == calls


@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
@pytest.mark.parametrize(("max_cache_bytes", "new_tokens"), [(2**30, 8), (2**30, 50), (40_000, 50)])
def test_activation_cache_preserves_gradients(architecture, max_cache_bytes, new_tokens, monkeypatch):
    monkeypatch.setattr(activation_cache, "_MAX_CACHE_BYTES", max_cache_bytes)
    model = make_tiny_policy(architecture)
    model.start_activation_cache()
    sampling_params = SamplingParams(new_tokens, 0.7, stop_ids=frozenset(range(0, VOCABULARY_SIZE, 30)))
    requests = [SampleRequest((4,) * 60 + (seed % 2,) * 9, sampling_params, seed) for seed in range(8)]
    sequences = [
        TokenSequence.from_prompt(request.prompt_ids).append_completion(sample)
        for request, sample in zip(requests, sample_requests(model, requests), strict=True)
    ]
    assert_matches_naive(model, make_tiny_network(architecture), sequences, micro_batch_tokens=64)


@pytest.mark.parametrize(("max_cache_bytes", "new_tokens"), [(2**30, 9), (20_000, 9), (2**30, 30)])
def test_prompt_intermediates_are_cached_only_if_they_fit_and_prompts_dominate(
    max_cache_bytes, new_tokens, monkeypatch
):
    monkeypatch.setattr(activation_cache, "_MAX_CACHE_BYTES", max_cache_bytes)
    model = make_tiny_policy()
    model.start_activation_cache()
    requests = [SampleRequest((4,) * 6 + (seed,) * 7, SamplingParams(new_tokens), seed) for seed in (1, 2)]
    paths = [
        [*request.prompt_ids, *sample.token_ids[:-1]]
        for request, sample in zip(requests, sample_requests(model, requests), strict=True)
    ]
    (packed_batch,) = plan_packed_batches(paths, [0, 0], 100)
    spans = [
        (offset, gate_output.shape[1])
        for offset, gate_output, _ in model.backend.activation_cache.get_activations(packed_batch)[0].intermediates
    ]
    assert spans == ([(0, 13), (21, 7)] if (max_cache_bytes, new_tokens) == (2**30, 9) else [])


def test_activation_cache_replaces_mlp_outputs_until_weights_change():
    model = make_tiny_policy()
    request = SampleRequest((4, 5, 6), SamplingParams(9), 0)
    model.start_activation_cache()
    (sample,) = sample_requests(model, [request])
    sequences = [TokenSequence.from_prompt(request.prompt_ids).append_completion(sample)]
    model.network.model.layers[0].mlp.down_proj.weight.data.zero_()
    assert compute_token_logprobs(model, sequences, temperature=1).tolist() == pytest.approx(sample.logprobs, abs=1e-4)
    model.invalidate_weight_caches(1)
    assert compute_token_logprobs(model, sequences, temperature=1).tolist() != pytest.approx(sample.logprobs, abs=0.1)
