"""How models are loaded for `CudaBackend`: storage dtypes, exports, and the start-up probe."""

import sys

import pytest
import torch
from support.cuda_models import (
    REDUCED_PRECISION,
    TOLERANCES,
    KernelDevice,
    assert_relative_error,
    assert_training_matches,
    compute_expected_logprobs,
    make_group,
    skip_probe_if_interpreted,
)
from support.kernels import DEVICE
from support.tiny_models import make_tiny_network
from transformers import AutoModelForCausalLM

from rollforge.config.train import TrainSettings
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.models.backends.base import Backend
from rollforge.models.backends.cuda import backend, decoder
from rollforge.models.export import save_model
from rollforge.models.factory import load_trainable_model
from rollforge.models.loading import compute_weights_fingerprint, load_frozen_model, prepare_model
from rollforge.models.logprobs import compute_token_logprobs

REDUCED_DEVICE = KernelDevice(DEVICE, REDUCED_PRECISION)


def make_network(architecture="qwen2"):
    return make_tiny_network(architecture, num_hidden_layers=1)


def test_frozen_model_holds_one_reduced_precision_copy_and_passes_probe(tmp_path):
    make_network().to(torch.bfloat16).save_pretrained(tmp_path)
    reference = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    model = load_frozen_model(str(tmp_path), REDUCED_DEVICE)
    model.prepare_decoding()
    assert type(model.backend) is backend.CudaBackend
    assert model.fingerprint == compute_weights_fingerprint(reference)
    matrices = [parameter for parameter in model.network.parameters() if parameter.dim() > 1]
    assert {matrix.dtype for matrix in matrices} == {REDUCED_DEVICE.dtype}
    attention = model.network.model.layers[0].self_attn
    qkv = model.backend.weights.make_linear_weight(attention.q_proj, attention.k_proj, attention.v_proj)
    assert qkv.weight.untyped_storage().data_ptr() == attention.v_proj.weight.untyped_storage().data_ptr()
    assert torch.equal(model.network.model.rotary_emb.inv_freq.cpu(), reference.model.rotary_emb.inv_freq)
    expected = compute_expected_logprobs(reference.to(DEVICE), make_group())
    assert_relative_error(compute_token_logprobs(model, make_group()), expected, TOLERANCES[REDUCED_PRECISION] / 10)


@pytest.mark.parametrize(
    ("stored_dtype", "precision", "lora_rank"),
    [
        (torch.float32, REDUCED_PRECISION, 2),
        (REDUCED_DEVICE.dtype, REDUCED_PRECISION, 2),
        (torch.float32, "float32", 0),
    ],
)
def test_export_of_untrained_model_equals_source(tmp_path, stored_dtype, precision, lora_rank):
    source = str(tmp_path / "source")
    make_network("llama").to(stored_dtype).save_pretrained(source)
    settings = TrainSettings(model=source, env="e", lora_rank=lora_rank)
    with skip_probe_if_interpreted():
        model = load_trainable_model(source, ProcessGroupContext(KernelDevice(DEVICE, precision)), settings)
    tensors = model.network.state_dict()
    tensors = model.adapter.merge_state_dict(tensors) if lora_rank else tensors
    save_model(model.network, tensors, source, tmp_path / "export", [])
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype="auto")
    expected = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    torch.testing.assert_close(exported.state_dict(), expected.state_dict(), rtol=0, atol=0)
    assert exported.lm_head.weight is exported.model.embed_tokens.weight


def hide_backend_module(monkeypatch):
    monkeypatch.setitem(sys.modules, backend.__name__, None)


def break_forward_kernel(monkeypatch):
    monkeypatch.setattr(decoder, "apply_swiglu", lambda gate_up: gate_up.chunk(2, 1)[1].contiguous())


def break_backward_kernel(monkeypatch):
    monkeypatch.setattr(decoder, "backpropagate_swiglu", lambda _, gate_up: torch.zeros_like(gate_up))


def break_decode_kernel(monkeypatch):
    monkeypatch.setattr(
        backend.TritonDecodeAttention, "compute_attention", lambda _, layer, query, *rest: query.transpose(0, 1)
    )


@pytest.mark.parametrize(
    ("inject_fault", "is_trainable", "expected_reason"),
    [
        (hide_backend_module, True, "ModuleNotFoundError"),
        (break_forward_kernel, True, "error of the logits"),
        (break_backward_kernel, True, "error of the backward pass"),
        (break_decode_kernel, False, "error of the decoded logits"),
    ],
)
def test_failed_probe_selects_reference_kernels(inject_fault, is_trainable, expected_reason, monkeypatch, capsys):
    inject_fault(monkeypatch)
    model = prepare_model(make_network().requires_grad_(is_trainable), REDUCED_DEVICE)
    model.prepare_decoding()
    assert type(model.backend) is Backend
    warning = capsys.readouterr().err
    assert "reference kernels" in warning
    assert expected_reason in warning
    if is_trainable:
        assert_training_matches(model, make_network().to(DEVICE), make_group())
