"""The packed CPU kernels of a frozen model, compared with float64 and with the transformers forward pass."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support.engines import make_requests, run_requests
from support.tiny_models import assert_logprobs_match, load_numba_kernels, make_tiny_network, sample_requests

from rollforge.distributed.device import Device
from rollforge.errors import RollforgeError
from rollforge.inference.engine import Engine
from rollforge.models import language_model
from rollforge.models.attention import AttentionParams, compute_attention_weights, make_additive_mask
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache
from rollforge.models.loading import prepare_model
from rollforge.models.packing import plan_packed_batches
from rollforge.models.prefill_attention import PrefillBatch, PrefillSpan
from rollforge.types import SampleRequest, SamplingParams

if not load_numba_kernels():
    pytest.skip("needs Numba with OpenMP", allow_module_level=True)

from rollforge.models.backends.cpu import packed_decoder
from rollforge.models.backends.cpu.attention import NumbaPrefillAttention
from rollforge.models.backends.cpu.packed_kernels import apply_swiglu
from rollforge.models.backends.cpu.packed_linear import WeightPacker

# The head is large enough for the Numba kernels, and no size is a multiple of the panel width.
SIZES = {"vocab_size": 2101, "hidden_size": 36, "intermediate_size": 50}


def make_network(architecture, checkpoint_dtype, **config_overrides):
    network = make_tiny_network(architecture, **SIZES | config_overrides)
    for parameter in network.parameters():
        parameter.data = parameter.data.to(checkpoint_dtype).float()
    return network


def make_frozen_model(network):
    model = prepare_model(network, Device.select("cpu"))
    model.prepare_decoding()
    model.backend.freeze_weights(model)
    return model


@given(
    st.sampled_from([1, 2, 3, 4, 5, 6, 7, 13, 40, 131]),
    st.integers(1, 70),
    st.sampled_from([1, 7, 576, 1537]),
    st.sampled_from([torch.float32, torch.bfloat16]),
    st.integers(1, 3),
    st.booleans(),
)
@torch.no_grad()
def test_packed_linear_matches_float64(row_count, out_features, in_features, dtype, thread_count, accumulate):
    torch.manual_seed(row_count)
    linear = torch.nn.Linear(in_features, out_features).to(dtype).float()
    packed = WeightPacker([linear]).pack_linears(linear)
    assert packed.weight.dtype == (np.int32 if dtype == torch.bfloat16 else np.float32)
    rows = torch.randn(row_count, in_features)
    padded_output = packed.allocate_output(row_count + 2)
    padded_output.fill(3)
    packed.write_output(rows.numpy(), padded_output[1:-1], thread_count, accumulate)
    expected = linear.double()(rows.double()) + (3 if accumulate else 0)
    np.testing.assert_allclose(padded_output[1:-1, :out_features], expected.numpy(), atol=3e-5, rtol=0)
    assert (padded_output[[0, -1]] == 3).all()


def test_one_inexact_weight_keeps_float32_storage():
    linears = [torch.nn.Linear(8, 8).bfloat16().float() for _ in range(2)]
    linears[1].weight.data[7, 7] = 1 + 2**-23
    assert WeightPacker(linears).pack_linears(*linears).weight.dtype == np.float32


def test_swiglu_matches_pytorch_at_extreme_values():
    gate = torch.cat([torch.linspace(-100, 100, 2001), torch.tensor([-1e6, 1e6, torch.inf, torch.nan])])
    output = torch.empty(1, len(gate))
    apply_swiglu(torch.cat([gate, torch.full_like(gate, 2)])[None].numpy(), output.numpy())
    expected = 2 * torch.nn.functional.silu(gate.double())
    torch.testing.assert_close(output[0].double(), expected, rtol=5e-7, atol=1e-30, equal_nan=True)


@pytest.mark.parametrize(
    ("architecture", "checkpoint_dtype", "config_overrides", "is_packed"),
    [
        ("llama", torch.bfloat16, {}, True),
        ("llama", torch.float32, {"attention_bias": True, "mlp_bias": True}, True),
        ("mistral", torch.float32, {}, True),
        ("qwen2", torch.bfloat16, {}, True),
        ("qwen3", torch.float32, {}, True),
        ("llama", torch.float32, {"hidden_act": "gelu"}, False),
        ("gemma2", torch.float32, {}, False),
    ],
)
@torch.no_grad()
def test_frozen_model_matches_transformers(architecture, checkpoint_dtype, config_overrides, is_packed):
    reference, network = (make_network(architecture, checkpoint_dtype, **config_overrides) for _ in range(2))
    model = make_frozen_model(network)
    assert (model.backend.packed_decoder is not None) == is_packed
    prompts = [(4, 5, 6), tuple(range(4, 60)), (9,)]
    outputs = sample_requests(model, [SampleRequest(prompt, SamplingParams(6), seed=1) for prompt in prompts])
    for prompt, output in zip(prompts, outputs, strict=True):
        logits = reference(torch.tensor([[*prompt, *output.token_ids]])).logits[0, len(prompt) - 1 : -1]
        expected = logits.log_softmax(-1)[range(6), output.token_ids]
        assert output.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "mistral"])
@pytest.mark.parametrize("micro_batch_tokens", [24, 1280])
def test_frozen_model_matches_transformers_with_shared_and_cached_prefixes(
    architecture, micro_batch_tokens, monkeypatch
):
    monkeypatch.setitem(language_model._DEFAULT_MICRO_BATCH_TOKENS, "cpu", micro_batch_tokens)
    reference, network = (make_network(architecture, torch.float32) for _ in range(2))
    engine = Engine(make_frozen_model(network), retain_all_prefixes=True)
    for lengths in [(3, 26, 200, 4, 10), (3, 11, 170)]:  # the second round reads blocks of the first
        requests = make_requests(lengths, max_new_tokens=4)
        assert_logprobs_match(reference, requests, run_requests(engine, requests))


@given(
    st.sampled_from([(0, 1), (0, 37), (32, 5), (208, 50)]),
    st.sampled_from([(1, 1, 6), (2, 3, 64), (3, 7, 40), (1, 50, 8)]),
    st.sampled_from([None, 1, 21]),
    st.booleans(),
    st.integers(1, 3),
)
def test_prefill_attention_matches_reference_and_ignores_unwritten_slots(
    token_range, head_shape, window, has_softcap_and_sinks, thread_count
):
    torch.manual_seed(0)
    start, token_count = token_range
    kv_head_count, group_size, head_dim = head_shape
    positions = torch.arange(start + token_count)
    query = torch.randn(kv_head_count * group_size, token_count, head_dim)
    key, value = torch.randn(2, kv_head_count, len(positions), head_dim)
    block_table = torch.randperm(20)
    blocks, offsets = block_table[positions // BLOCK_SIZE], positions % BLOCK_SIZE
    layer = torch.nn.Identity()
    cache = KVCache(len(block_table))
    cache.allocate_missing_layer(layer, key, value)
    for tensor in cache.get_layer(layer):
        tensor.fill_(torch.nan)
    cache.write_tokens(layer, blocks[:start], offsets[:start], key[:, :start], value[:, :start])
    batch = PrefillBatch(
        packed_batches=plan_packed_batches([positions.tolist()], [0], token_count, start),
        spans=[PrefillSpan(start, np.arange(token_count), block_table.tolist())],
        prefix_blocks=block_table[: start // BLOCK_SIZE],
        writes=torch.stack([torch.arange(token_count), blocks[start:], offsets[start:]]),
        output_indices=torch.tensor([token_count - 1]),
        cache=cache,
    )
    attention = NumbaPrefillAttention(batch)
    attention._thread_count = thread_count
    softcap, sinks = (2.0, torch.randn(len(query))) if has_softcap_and_sinks else (None, None)
    params = AttentionParams(head_dim**-0.5, window, softcap, sinks)
    output = attention.compute_attention(layer, query, key[:, start:], value[:, start:], params)
    distances = positions[start:, None] - positions
    mask = (distances >= 0) & (distances < (window or len(positions)))
    scores = query.unflatten(0, (kv_head_count, group_size)) @ key[:, None].mT
    expected = compute_attention_weights(scores, make_additive_mask(mask, scores.dtype), params) @ value[:, None]
    torch.testing.assert_close(output, expected.flatten(0, 1).transpose(0, 1), atol=1e-5, rtol=0)


def test_probe_rejects_incorrect_kernel(monkeypatch):
    monkeypatch.setattr(packed_decoder, "rotate_heads", lambda *_: None)
    with pytest.raises(RollforgeError, match="packed CPU kernels change the logits"):
        make_frozen_model(make_network("llama", torch.float32))
