"""The recurrent layers' decode kernels and the use of flash-linear-attention, against a token-by-token recurrence."""

import sys
from importlib.machinery import ModuleSpec
from importlib.util import module_from_spec
from itertools import pairwise

import pytest
import torch
from support.cuda_models import (
    REDUCED_PRECISION,
    TOLERANCES,
    assert_training_matches,
    make_group,
    prepare_with_reference,
)
from support.kernels import DEVICE, DTYPES, assert_close_in_norm, requires_gpu
from support.recurrences import assert_decode_step_matches, make_scan_inputs, scan_token_by_token, slow_down_decays
from support.tiny_models import make_tiny_network

from rollforge.models.backends.cuda import probe
from rollforge.models.backends.cuda.backend import CudaBackend
from rollforge.models.backends.cuda.decode_recurrence import TritonDecodeRecurrence
from rollforge.models.backends.cuda.fla_scan import FlaScan
from rollforge.models.recurrent.chunked_scan import ChunkedScan
from rollforge.models.recurrent.layers import ScanShape
from rollforge.models.recurrent.metadata import ScanInputs


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("uses_delta_rule", [False, True])
def test_decode_kernels_match_token_by_token_recurrence(uses_delta_rule, dtype):
    assert_decode_step_matches(TritonDecodeRecurrence, uses_delta_rule, DEVICE, dtype)


def test_decode_probe_accepts_a_hybrid_and_rejects_a_wrong_scan(monkeypatch, capsys):
    model, _ = prepare_with_reference(make_tiny_network("qwen3_5", linear_num_value_heads=2), "float32")
    monkeypatch.setattr(probe, "_DECODED_TOKEN_STRIDE", 12)
    probe.verify_decoding(model, TOLERANCES["float32"])
    assert type(model.backend) is CudaBackend
    monkeypatch.setattr(TritonDecodeRecurrence, "compute_scan", lambda _, layer, inputs: inputs.value)
    probe.verify_decoding(model, TOLERANCES["float32"])
    assert "error of the decoded logits" in capsys.readouterr().err


def install_fake_fla(monkeypatch, ignores_initial_state=False):
    """Install modules with the keywords, layouts and defaults of flash-linear-attention 0.6."""

    def scan_segments(inputs, *, initial_state, output_final_state, cu_seqlens, cu_seqlens_cpu):
        assert cu_seqlens.tolist() == cu_seqlens_cpu.tolist()
        results = []
        for index, (start, end) in enumerate(pairwise(cu_seqlens.tolist())):
            segment = ScanInputs(*(tensor[0, start:end] for tensor in inputs.tensors), inputs.uses_delta_rule)
            state = 0 if initial_state is None else initial_state[index] * (not ignores_initial_state)
            results.append(scan_token_by_token(segment, state))
        outputs, states = zip(*results, strict=True)
        return torch.cat(outputs)[None].to(inputs.value.dtype), torch.stack(
            states
        ).float() if output_final_state else None

    def chunk_gated_delta_rule(q, k, v, g, beta, use_qk_l2norm_in_kernel, **options):
        assert use_qk_l2norm_in_kernel
        return scan_segments(ScanInputs(q, k, v, g, beta, uses_delta_rule=True), **options)

    def chunk_simple_gla(q, k, v, g, scale=None, **options):
        assert q.shape[2] == v.shape[2]
        q = q * (scale or q.shape[-1] ** -0.5)
        return scan_segments(ScanInputs(q, k, v, g, torch.ones_like(g), uses_delta_rule=False), **options)

    for name in ("fla", "fla.ops", "fla.ops.gated_delta_rule", "fla.ops.simple_gla"):
        module = module_from_spec(ModuleSpec(name, None))
        module.chunk_gated_delta_rule = chunk_gated_delta_rule
        module.chunk_simple_gla = chunk_simple_gla
        monkeypatch.setitem(sys.modules, name, module)


@pytest.mark.parametrize("architecture", ["qwen3_5", "nemotron_h"])
def test_training_through_the_fla_interface_matches_transformers(architecture, monkeypatch):
    network = slow_down_decays(make_tiny_network(architecture))
    install_fake_fla(monkeypatch)
    model, reference = prepare_with_reference(network, REDUCED_PRECISION)
    assert model.backend.segment_scan_planner is FlaScan
    assert_training_matches(model, reference, make_group(17))


def test_wrong_fla_kernels_are_not_used(monkeypatch, capsys):
    network = make_tiny_network("qwen3_5")
    install_fake_fla(monkeypatch, ignores_initial_state=True)
    model, _ = prepare_with_reference(network, REDUCED_PRECISION)
    assert model.backend.segment_scan_planner is ChunkedScan
    assert "flash-linear-attention failed its start-up check" in capsys.readouterr().err


@requires_gpu
@pytest.mark.parametrize("uses_delta_rule", [False, True])
def test_installed_fla_matches_token_by_token_recurrence(uses_delta_rule):
    pytest.importorskip("fla", reason="needs a GPU with flash-linear-attention")
    inputs = make_scan_inputs(200, ScanShape(2, 4, 128, 128, uses_delta_rule), DEVICE, torch.bfloat16)
    state = torch.randn(4, 128, 128, device=DEVICE)
    outputs, states = FlaScan([torch.arange(200).numpy()], DEVICE).scan_segments(inputs, state[None], True)
    for actual, expected in zip((outputs, states[0]), scan_token_by_token(inputs, state), strict=True):
        assert_close_in_norm(actual, expected, torch.bfloat16)
