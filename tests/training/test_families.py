"""Every supported family through sampling, GRPO, SFT, DPO, reward modeling, LoRA, resuming and export.

The expected values come from the checkpoint's own transformers class, one sequence at a time, and from peft.
"""

import json
import math
from pathlib import Path

import pytest
import torch
import transformers
from peft import PeftModel
from safetensors.torch import load_file
from support.engines import make_requests
from support.family_table import ARCHITECTURES, format_family_table, has_experts
from support.gradient_checks import assert_matches_naive, make_ragged_groups
from support.language_jobs import make_job_settings
from support.tiny_models import (
    FALLBACK_ARCHITECTURES,
    IMAGE_TOKEN_ID,
    MULTIMODAL_ARCHITECTURES,
    assert_logprobs_match,
    compute_reference_logprobs,
    make_byte_tokenizer,
    read_lines,
    sample_requests,
    save_tiny_model,
)

import rollforge
from rollforge.cli.main import main
from rollforge.distributed.device import Device
from rollforge.learner.optimizer import AdamW
from rollforge.models.loading import load_model, prepare_model
from rollforge.models.network_reader import read_network

TEXT_TOKEN_COUNT = IMAGE_TOKEN_ID - 3  # the ids from here on are a multimodal model's placeholders
PROCESSOR_SETTINGS = '{"do_resize": true}'


@pytest.fixture(scope="module", params=ARCHITECTURES)
def architecture(request):
    return request.param


@pytest.fixture(scope="module")
def checkpoint(architecture, tmp_path_factory):
    directory = save_tiny_model(tmp_path_factory.mktemp(architecture), architecture)
    if architecture in MULTIMODAL_ARCHITECTURES:
        (directory / "preprocessor_config.json").write_text(PROCESSOR_SETTINGS)
    return str(directory)


def load_own_class(checkpoint, directory):
    """Load `directory` in float32 with the class that `checkpoint` names, and assert that every weight matches."""
    (class_name,) = json.loads(Path(checkpoint, "config.json").read_text())["architectures"]
    network, loading_info = getattr(transformers, class_name).from_pretrained(
        directory, attn_implementation="eager", dtype=torch.float32, output_loading_info=True
    )
    assert not loading_info["missing_keys"]
    assert not loading_info["unexpected_keys"]
    if network.config.model_type == "gemma4":  # it would embed a placeholder that has no image as padding
        network.config.image_token_id = -1
    return network


def assert_is_complete_export(checkpoint, directory, dtype):
    """Assert that `directory` has the class, tensor names, vision weights and processor file of `checkpoint`."""
    source_config, config = (json.loads(Path(path, "config.json").read_text()) for path in (checkpoint, directory))
    assert config["architectures"] == source_config["architectures"]
    assert getattr(torch, config["dtype"]) == dtype
    source_tensors, tensors = (load_file(Path(path, "model.safetensors")) for path in (checkpoint, directory))
    assert tensors.keys() == source_tensors.keys()
    assert {tensor.dtype for name, tensor in tensors.items() if name.endswith("proj.weight")} <= {dtype}
    for name in tensors:
        if any(word in name for word in ("vision", "visual", "projector", "connector")):
            assert tensors[name].equal(source_tensors[name].to(dtype)), name
    if Path(checkpoint, "preprocessor_config.json").exists():
        assert Path(directory, "preprocessor_config.json").read_text() == PROCESSOR_SETTINGS


def tokenize_row(row, completion_field):
    """Return the token ids and the loss mask of a prompt and a completion, in the tiny models' chat format."""
    tokenizer = make_byte_tokenizer()
    prompt_ids = tokenizer.encode(f"<|user|>{row['prompt']}<|end|>\n<|assistant|>")
    completion_ids = tokenizer.encode(f"{row[completion_field]}<|end|>")
    return prompt_ids + completion_ids, [0] * len(prompt_ids) + [1] * len(completion_ids)


def test_sampled_logprobs_and_gradients_match_own_forward_pass(architecture, checkpoint):
    model = load_model(checkpoint, Device.select("cpu", "float32"))
    reference = load_own_class(checkpoint, checkpoint)
    assert (model.fallback_reason is not None) == (architecture in FALLBACK_ARCHITECTURES), model.fallback_reason
    requests = make_requests((1, 9, 30, 130), prefix=(5,) * 20, max_new_tokens=20) + make_requests((1,), prefix=())
    samples = sample_requests(model, requests)
    assert_logprobs_match(reference, requests, samples)
    assert {sample.stop_reason for sample in samples} == {"stop", "length"}

    lengths = ((3, 20), (1, 9, 25)) if model.fallback_reason else ((70, 3, 300), (1, 9, 40, 140))
    trainable_model = prepare_model(read_network(checkpoint), model.device)
    sequences = make_ragged_groups(*lengths, TEXT_TOKEN_COUNT)
    assert_matches_naive(trainable_model, reference, sequences, micro_batch_tokens=160)


def test_resumed_grpo_with_lora_matches_peft(job, architecture, checkpoint, monkeypatch):
    job |= {"model": checkpoint, "lora_rank": 4, "kl": 0.5, "lr": 1e-2, "max_grad_norm": 1e9, "max_new_tokens": 36}
    if has_experts(architecture):
        job["lora_targets"] = ["all-linear", "experts"]
    rollforge.train(**job | {"steps": 1})
    adapted = PeftModel.from_pretrained(load_own_class(checkpoint, checkpoint), "run/adapter", is_trainable=True).eval()
    merged = load_own_class(checkpoint, "run/model")
    assert_is_complete_export(checkpoint, "run/model", torch.float32)
    assert all(".lora_" in name for name in load_file("run/checkpoints/step-000001/learner.safetensors"))
    assert main(["export", "run/adapter", "--out", "export", "--save-dtype", "float32"]) == 0
    torch.testing.assert_close(load_file("export/model.safetensors"), load_file("run/model/model.safetensors"))

    def record_gradients(optimizer, gradients, *_):  # so that the exported adapter holds them
        for weight, gradient in zip(optimizer.tensors, gradients, strict=True):
            weight.copy_(gradient)

    monkeypatch.setattr(AdamW, "step", record_gradients)
    rollforge.train(**job | {"steps": 2})
    losses, kls = [], []
    for episode in read_lines("run/episodes.jsonl")[-8:]:
        ids, trained, sampled = (episode["sequences"][0][name] for name in ("token_ids", "trained", "logprobs"))
        logprobs = compute_reference_logprobs(adapted, ids, trained)
        with adapted.disable_adapter(), torch.no_grad():
            reference = compute_reference_logprobs(adapted, ids, trained)
        for other in (compute_reference_logprobs(merged, ids, trained), torch.tensor(sampled[-len(logprobs) :])):
            torch.testing.assert_close(other, logprobs, atol=1e-4, rtol=0)
        kls.append((reference - logprobs).exp() - 1 - (reference - logprobs))
        losses.append((logprobs - logprobs.detach()).exp() * (0.5 * kls[-1].clamp(max=10) - episode["advantage"]))
    mean_kl = torch.cat(kls).clamp(max=10).mean().item()
    assert mean_kl > 1e-3
    assert read_lines("run/metrics.jsonl")[-1]["kl"] == pytest.approx(mean_kl, abs=1e-4)
    torch.cat(losses).mean().backward()
    expected_gradients = {
        name.replace(".default.", "."): parameter.grad
        for name, parameter in adapted.named_parameters()
        if parameter.requires_grad
    }
    gradients = load_file("run/adapter/adapter_model.safetensors")
    assert any(".experts.lora_" in name for name in gradients) == has_experts(architecture)
    torch.testing.assert_close(gradients, expected_gradients, atol=1e-4, rtol=1e-3)


def test_sft_then_dpo_then_reward_model(job, checkpoint):
    sft_job = make_job_settings("sft", job | {"model": checkpoint, "steps": 1, "out": "sft"}, rows=5)
    rollforge.train(**sft_job, save_dtype="bfloat16")
    source = load_own_class(checkpoint, checkpoint)
    logprobs = [
        compute_reference_logprobs(source, *tokenize_row(row, "completion")) for row in read_lines("data.jsonl")
    ]
    assert read_lines("sft/metrics.jsonl")[0]["loss"] == pytest.approx(-torch.cat(logprobs).mean().item(), abs=1e-4)
    assert_is_complete_export(checkpoint, "sft/model", torch.bfloat16)

    rollforge.train(**make_job_settings("dpo", job | {"model": "sft", "steps": 1, "out": "dpo", "lr": 1e-4}, rows=5))
    assert read_lines("dpo/metrics.jsonl")[0]["loss"] == pytest.approx(math.log(2), abs=1e-4)
    pairs = read_lines("data.jsonl")

    def compute_margin(network):
        chosen, rejected = (
            sum(compute_reference_logprobs(network, *tokenize_row(pair, side)).sum() for pair in pairs)
            for side in ("chosen", "rejected")
        )
        return chosen - rejected

    before, after = (compute_margin(load_own_class(checkpoint, f"{name}/model")) for name in ("sft", "dpo"))
    assert after > before

    rollforge.train(**make_job_settings("reward_model", job | {"model": "dpo", "steps": 1}, rows=5), lora_rank=2)
    messages = [{"role": "user", "content": "Hi."}, {"role": "assistant", "content": "abc"}]
    classifier = read_network("run/model", head_seed=1)
    token_ids = make_byte_tokenizer().encode("<|user|>Hi.<|end|>\n<|assistant|>abc<|end|>\n")
    hidden_states = classifier.base_model(input_ids=torch.tensor([token_ids]), use_cache=False)[0]
    expected_score = classifier.score(hidden_states[0, -1]).item()
    assert rollforge.load_reward_model("run/adapter")(messages) == pytest.approx(expected_score, abs=1e-5)


def test_documented_family_table_is_up_to_date():
    assert format_family_table() in (Path(__file__).parents[2] / "docs/models.md").read_text(encoding="utf-8")
