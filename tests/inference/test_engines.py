"""The local engines and the token sampler, compared with the forward pass of transformers."""

import math
import random
from collections import Counter

import pytest
import torch
from support.tiny_models import (
    PACKED_ARCHITECTURES,
    VOCABULARY_SIZE,
    assert_logprobs_match,
    compute_reference_logprobs,
    load_numba_kernels,
    make_tiny_network,
    make_tiny_policy,
    sample_requests,
    save_tiny_model,
)

from rollforge.distributed.device import Device
from rollforge.errors import RollforgeError
from rollforge.inference.engine import Engine
from rollforge.inference.sampler import SequenceState, sample_next_tokens
from rollforge.models.backends.cpu import matmul
from rollforge.models.backends.cpu.decoder import SUPPORTED_ARCHITECTURES
from rollforge.models.grouped_decode_attention import GroupedDecodeAttention
from rollforge.models.kv_cache import BLOCK_SIZE
from rollforge.models.loading import load_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.types import SampleRequest, SamplingParams, TokenSequence

FREQUENT_STOP_IDS = frozenset(range(0, VOCABULARY_SIZE, 25))


def make_requests(prompt_lengths=(1, 9, 9, 30, 200), group_size=3, **sampling):
    rng = random.Random(1)
    prompts = [
        tuple([5] * (length // 2) + rng.choices(range(VOCABULARY_SIZE), k=-(-length // 2))) for length in prompt_lengths
    ]
    sampling_params = SamplingParams(
        **{"max_new_tokens": 20, "temperature": 0.8, "stop_ids": FREQUENT_STOP_IDS} | sampling
    )
    return [
        SampleRequest(prompt, sampling_params, rng.getrandbits(60)) for prompt in prompts for _ in range(group_size)
    ]


def sample_tokens(logits, count, **sampling):
    """Sample `count` tokens from `logits` with different seeds, and return their (token id, log-prob) pairs."""
    states = [SequenceState(SampleRequest((1,), SamplingParams(5, **sampling), seed), None) for seed in range(count)]
    sample_next_tokens(torch.tensor([logits] * count), states)
    return [(state.token_ids[0], state.logprobs[0]) for state in states]


@pytest.mark.skipif(not load_numba_kernels(), reason="needs Numba with OpenMP")
@pytest.mark.parametrize("architecture", PACKED_ARCHITECTURES)
def test_numba_kernel_logprobs_match_transformers(architecture, monkeypatch):
    monkeypatch.setattr(matmul, "_MIN_NUMBA_WEIGHT_ELEMENTS", 0)
    monkeypatch.delattr(GroupedDecodeAttention, "compute_attention")
    requests = make_requests(group_size=4)
    assert_logprobs_match(
        make_tiny_network(architecture), requests, sample_requests(make_tiny_policy(architecture), requests)
    )


@pytest.mark.parametrize("architecture", sorted(SUPPORTED_ARCHITECTURES))
def test_cpu_decoder_bypasses_layer_modules(architecture):
    model = make_tiny_policy(architecture)
    calls = []
    model.network.model.layers[0].register_forward_hook(lambda *_: calls.append(1))
    sample_requests(model, make_requests((9,), stop_ids=frozenset()))
    assert len(calls) == 1  # the prefill


@pytest.mark.parametrize(
    "changes",
    [
        {"attention_bias": True},
        {"mlp_bias": True},
        {"hidden_act": "gelu"},
        {"num_key_value_heads": 4, "head_dim": 12},
        {"num_key_value_heads": 1},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 100.0}},
    ],
)
def test_cpu_decoder_supports_llama_config_options(changes):
    model = make_tiny_policy(**changes)
    requests = make_requests((3, 30))
    assert model.backend.decoder
    assert_logprobs_match(make_tiny_network(**changes), requests, sample_requests(model, requests))


@pytest.mark.parametrize("architecture", ["llama", "gemma3_text", "gpt2"])
@pytest.mark.parametrize("cache_tokens", [1, 500, 900, 10**6])
def test_completion_is_independent_of_batch_and_kv_cache_size(architecture, cache_tokens):
    model = make_tiny_policy(architecture)
    requests = make_requests(max_new_tokens=70, stop_ids=frozenset(range(0, 300, 50)))
    batched_samples = sample_requests(model, requests, cache_bytes=cache_tokens * model.cache_bytes_per_token)
    assert_logprobs_match(make_tiny_network(architecture), requests, batched_samples)
    assert [sample_requests(model, [requests[index]])[0].token_ids for index in (0, 7, 14)] == [
        batched_samples[index].token_ids for index in (0, 7, 14)
    ]


def test_prompts_over_token_budget_prefill_shared_prefix_once():
    model = make_tiny_policy(max_position_embeddings=4096)
    token_counts = []
    model.network.model.embed_tokens.register_forward_hook(lambda _, ids, __: token_counts.append(ids[0].numel()))
    requests = make_requests((1800, 1800), group_size=2, max_new_tokens=3, stop_ids=frozenset())
    assert_logprobs_match(
        make_tiny_network(max_position_embeddings=4096), requests, sample_requests(model, requests), 3e-4
    )
    shared_length = 900 // BLOCK_SIZE * BLOCK_SIZE
    assert sum(token_counts) == 2 * 1800 - shared_length + 4 * 2


def test_prompt_is_prefilled_once_and_finished_sequences_are_not_decoded():
    model = make_tiny_policy()
    token_counts = []
    model.network.model.embed_tokens.register_forward_hook(lambda _, ids, __: token_counts.append(ids[0].numel()))
    samples = sample_requests(model, make_requests((40,), group_size=8))
    assert token_counts[0] == 40
    assert sum(token_counts[1:]) == sum(len(sample.token_ids) - 1 for sample in samples)


def test_kv_cache_respects_limit_and_reuses_freed_blocks():
    model = make_tiny_policy()
    limit = 300 * model.cache_bytes_per_token
    engine = Engine(model, limit)
    requests = make_requests((10, 30, 20, 40, 10, 25), group_size=6)
    states = [SequenceState(request, None) for request in requests]
    for state in states:
        engine.add_sequence(state)
    finished = []
    overlapped = False
    while len(finished) < len(states):
        finished += engine.step()
        assert 0 < engine._runner.cache.allocated_bytes <= limit
        overlapped |= len({len(state.token_ids) for state in states if state.token_ids and not state.stop_reason}) > 1
    assert overlapped


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("is_mid_completion", [False, True])
def test_weight_update_invalidates_all_caches(is_mid_completion, precision):
    model = make_tiny_policy(precision=precision)
    (request,) = make_requests((30,), 1, max_new_tokens=60, stop_ids=frozenset())
    engine = Engine(model)
    state = SequenceState(request, None)
    reference_network = make_tiny_network()
    with model.device.cache_autocast_weights():
        engine.add_sequence(state)
        for _ in range(5 if is_mid_completion else 60):
            engine.step()
        with torch.no_grad():
            for parameter in [*model.network.parameters(), *reference_network.parameters()]:
                parameter.mul_(0.5)
        model.invalidate_weight_caches(1)
        if not is_mid_completion:
            engine.add_sequence(state := SequenceState(request, None))
        while not engine.step():
            pass
    sequence = TokenSequence.from_prompt(request.prompt_ids).append_completion(state.to_output(1))
    expected = compute_reference_logprobs(reference_network, sequence.token_ids, sequence.trained, 0.8).tolist()
    assert state.logprobs[5:] == pytest.approx(expected[5:], abs=1e-4 if precision == "float32" else 0.03)
    assert (state.logprobs[:5] == pytest.approx(expected[:5], abs=0.03)) != is_mid_completion


@pytest.mark.parametrize("architecture", ["llama", "mamba"])
def test_checkpoint_generation_config_is_ignored(tmp_path, architecture):
    save_tiny_model(tmp_path, architecture)
    (tmp_path / "generation_config.json").write_text(
        '{"do_sample": true, "top_k": 1, "top_p": 0.1, "temperature": 0.1, "repetition_penalty": 2.0, '
        '"suppress_tokens": [3, 4], "no_repeat_ngram_size": 1, "min_new_tokens": 9}'
    )
    model = load_model(str(tmp_path), Device.select("cpu"))
    model.network.lm_head.weight = torch.nn.Parameter(torch.zeros_like(model.network.lm_head.weight))
    samples = sample_requests(
        model, make_requests((4,), group_size=100, max_new_tokens=30, temperature=1.0, stop_ids=frozenset())
    )
    assert len({token for sample in samples for token in sample.token_ids}) == VOCABULARY_SIZE
    assert [value for sample in samples for value in sample.logprobs] == pytest.approx(
        [-math.log(VOCABULARY_SIZE)] * 3000
    )


def test_temperature_scales_logits():
    logprobs = dict(sample_tokens([2.0, 1.0, 0.0], 50, temperature=0.5))
    assert logprobs[0] == pytest.approx(-0.1429, abs=1e-4)


def test_sampled_tokens_follow_distribution_across_vocabulary_blocks():
    probabilities = {0: 0.1, 255: 0.2, 256: 0.3, 700: 0.15, 999: 0.25}
    logits = [math.log(probabilities[token]) if token in probabilities else -math.inf for token in range(1000)]
    counts = Counter(token for token, _ in sample_tokens(logits, 4000))
    assert {token: count / 4000 for token, count in counts.items()} == pytest.approx(probabilities, abs=0.025)


def test_greedy_decoding_matches_transformers():
    (request,) = make_requests((12,), 1, temperature=0, stop_ids=frozenset())
    expected = make_tiny_network().generate(torch.tensor([request.prompt_ids]), max_new_tokens=20, min_new_tokens=20)
    assert sample_requests(make_tiny_policy(), [request])[0].token_ids == expected[0, 12:].tolist()


@pytest.mark.parametrize(
    ("tokens", "reason"), [([5, 7], "stop"), ([5, 2], "stop"), ([5, 6, 6], "length"), ([5, 6, 7], "stop")]
)
def test_stop_token_or_length_limit_ends_completion_without_changing_tokens(tokens, reason):
    state = SequenceState(SampleRequest((2, 7), SamplingParams(3, stop_ids=frozenset({2, 7})), 0), None)
    for token in tokens:
        assert state.stop_reason is None
        state.append_token(token, -1.0)
    sequence = TokenSequence.from_prompt((2, 7)).append_completion(state.to_output(0))
    assert (state.stop_reason, sequence.token_ids, sequence.trained) == (
        reason,
        [2, 7, *tokens],
        [0, 0] + [1] * len(tokens),
    )


def test_multi_token_stop_string_ends_completion():
    state = SequenceState(
        SampleRequest((1,), SamplingParams(50, stop_strings=("END",)), 0), lambda ids: bytes(ids).decode()
    )
    for token in b"the EN and the END":
        assert state.stop_reason is None
        state.append_token(token, -1.0)
    assert state.stop_reason == "stop"


def test_non_finite_logits_raise_error():
    model = make_tiny_policy()
    model.network.model.norm.weight.data.fill_(math.nan)
    with pytest.raises(RollforgeError, match="not finite"):
        sample_requests(model, make_requests())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-3), ("bfloat16", 0.3)])
def test_cuda_logprobs_match_transformers(precision, tolerance):
    requests = make_requests()
    assert_logprobs_match(
        make_tiny_network(),
        requests,
        sample_requests(make_tiny_policy("llama", "cuda", precision), requests),
        tolerance,
    )


def test_bfloat16_sampler_matches_learner_with_large_attention_scores():
    model = make_tiny_policy("qwen2", precision="bfloat16")
    requests = make_requests()
    for layer in model.network.model.layers:  # in the slowest rotary dimensions, as in the real Qwen 2
        layer.self_attn.q_proj.bias.data[3::4], layer.self_attn.k_proj.bias.data[3::4] = 16, 16
    samples = sample_requests(model, requests)
    sequences = [
        TokenSequence.from_prompt(request.prompt_ids).append_completion(sample)
        for request, sample in zip(requests, samples, strict=True)
    ]
    sampled = torch.tensor([logprob for sample in samples for logprob in sample.logprobs])
    assert (compute_token_logprobs(model, sequences, temperature=0.8) - sampled).abs().mean() < 0.02
