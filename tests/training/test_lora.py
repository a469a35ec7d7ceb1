"""What LoRA trains, adapters as the `model` of a run, and QLoRA. test_families.py compares LoRA itself with peft."""

import json
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.language_jobs import make_job_settings
from support.tiny_models import make_byte_tokenizer, make_tiny_network, read_lines, save_tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer

import rollforge
from rollforge.cli.main import main
from rollforge.config.mesh import MeshShape
from rollforge.distributed.device import Device
from rollforge.errors import InputError
from rollforge.models.loading import load_model, read_source_network
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.packing import plan_packed_batches
from rollforge.models.parallel.local_loading import merge_adapter_into_shards
from rollforge.models.quantization import import_bitsandbytes
from rollforge.runs.adapter_paths import get_continuation_settings

TOKEN_IDS = torch.arange(20, 40)[None]


def compute_logits(network):
    with torch.no_grad():
        return network(input_ids=TOKEN_IDS).logits


def load_network(directory):
    return AutoModelForCausalLM.from_pretrained(directory, dtype=torch.float32)


def save_peft_adapter(base, **options):
    """Save a non-zero adapter over `base` to adapter/, as peft does, and return its logits."""
    config = LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["q_proj"], "init_lora_weights": False} | options)
    network = get_peft_model(load_network(base), config).eval()
    with torch.no_grad():
        for name, parameter in network.named_parameters():
            if ".modules_to_save." in name:
                parameter.mul_(1.1)
    network.save_pretrained("adapter")
    return compute_logits(network)


def compute_packed_logits(model):
    (batch,) = plan_packed_batches([TOKEN_IDS[0].tolist()], [0], max_tokens=100)
    with torch.no_grad():
        return model.compute_logits(model.run_packed_batch(batch, {}, retain_kv=False)[0])


def test_only_lora_target_layers_change(job):
    rollforge.train(**job, lora_rank=2, lora_targets=["q_proj", "up_proj"])
    before, after = load_file(f"{job['model']}/model.safetensors"), load_file("run/model/model.safetensors")
    assert {name.split(".")[-2] for name in before if not before[name].equal(after[name])} == {"q_proj", "up_proj"}


def test_reward_model_adapter_includes_scalar_head(job):
    rollforge.train(**make_job_settings("reward_model", job), lora_rank=2)
    base, merged = (
        AutoModelForSequenceClassification.from_pretrained(source, num_labels=1)
        for source in (job["model"], "run/model")
    )
    ids = torch.tensor([[5, 6, 7]])
    torch.testing.assert_close(PeftModel.from_pretrained(base, "run/adapter")(ids).logits, merged(ids).logits)


@pytest.mark.parametrize(
    ("architecture", "options"),
    [
        ("llama", {"use_dora": True}),
        ("llama", {"modules_to_save": ["lm_head"]}),
        ("llama", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("qwen3_5", {}),  # peft adapts its text-only class, whose tensor names differ
    ],
)
def test_peft_adapter_loads_and_exports_as_merged_model(job, architecture, options):
    expected = save_peft_adapter(save_tiny_model(Path("base").resolve(), architecture), **options)
    model = load_model("adapter", Device.select("cpu", "float32"))
    torch.testing.assert_close(compute_packed_logits(model), expected[0], atol=1e-4, rtol=0)
    assert main(["export", "adapter", "--out", "merged"]) == 0
    assert {tensor.dtype for tensor in load_file("merged/model.safetensors").values()} == {torch.bfloat16}
    assert (compute_logits(load_network("merged")) - expected).abs().max() < 0.05 * expected.abs().max()


@pytest.mark.parametrize(
    ("architecture", "options"),
    [("qwen2", {"modules_to_save": ["lm_head"]}), ("qwen3_moe", {"target_parameters": ["mlp.experts.down_proj"]})],
)
def test_training_continues_adapter_with_initial_policy_as_reference(job, architecture, options):
    base = save_tiny_model(Path("base").resolve(), architecture)
    expected = save_peft_adapter(base, **options)
    rollforge.train(**job | {"model": "adapter", "steps": 1, "lr": 1e-9, "kl": 0.1})
    assert read_lines("run/metrics.jsonl")[0]["kl"] == pytest.approx(0, abs=1e-6)
    for network in (load_network("run/model"), PeftModel.from_pretrained(load_network(base), "run/adapter")):
        torch.testing.assert_close(compute_logits(network), expected, atol=1e-4, rtol=0)
    assert json.loads(Path("run/adapter/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)

    rollforge.train(**job | {"model": "adapter", "steps": 1, "lr": 1e-9, "lora_rank": 0, "out": "full"})
    assert not Path("full/adapter").exists()
    torch.testing.assert_close(compute_logits(load_network("full/model")), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("config_changes", "settings", "message"),
    [
        ({}, {"lora_rank": 8}, "lora_rank is 8, but the adapter 'adapter' has 2"),
        ({}, {"lora_targets": "v_proj"}, "determines lora_targets"),
        ({"use_rslora": True}, {}, "sets use_rslora"),
        ({"peft_type": "IA3"}, {}, '"peft_type": "LORA"'),
        ({"megatron_config": {"a": 1}}, {"lora_rank": 0}, "megatron_config"),
        ({"base_model_name_or_path": "/missing/base"}, {}, "base model in adapter/adapter_config.json is unavailable"),
        ({"target_modules": ["v_proj"]}, {"lora_rank": 0}, "does not fit its base model"),
        ({"r": 3}, {}, "do not match the model's adapter"),
    ],
)
def test_unusable_adapter_is_rejected(job, config_changes, settings, message):
    save_peft_adapter(job["model"])
    path = Path("adapter/adapter_config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | config_changes))
    with pytest.raises(InputError, match=message):
        rollforge.train(**job | {"model": "adapter"} | settings)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target_modules": ["q_proj", "embed_tokens"]}, "factors on model.embed_tokens"),
        ({"modules_to_save": ["model.norm"]}, "the full weights of model.norm"),
    ],
)
def test_adapter_that_cannot_be_continued_names_its_module(job, options, message):
    save_peft_adapter(job["model"], **options)
    with pytest.raises(InputError, match=f"{message}, so it cannot be trained further. .* --lora-rank 0"):
        rollforge.train(**job | {"model": "adapter"})


def test_continuation_drops_only_vision_factors_that_are_zero(job):
    base = save_tiny_model(Path("base").resolve(), "gemma3")
    save_peft_adapter(base)
    with pytest.raises(InputError, match=r"factors on model\.vision_tower"):
        rollforge.train(**job | {"model": "adapter"})
    expected = save_peft_adapter(base, init_lora_weights=True)
    rollforge.train(**job | {"model": "adapter", "steps": 1, "lr": 1e-9})
    torch.testing.assert_close(compute_logits(load_network("run/model")), expected, atol=1e-4, rtol=0)


def test_adapter_is_rejected_after_its_base_model_changes(job):
    base = save_tiny_model(Path("base"), "qwen2")
    rollforge.train(**job | {"model": "base", "steps": 1, "lora_rank": 2})
    network = load_network(base)
    network.model.layers[0].self_attn.q_proj.weight.data.mul_(1.01)
    network.save_pretrained("changed")
    Path("changed/model.safetensors").replace("base/model.safetensors")
    with pytest.raises(InputError, match="base have changed since the adapter 'run/adapter' was trained"):
        load_model("run/adapter", Device.select("cpu", "float32"))


def test_finished_run_is_exported_again_in_another_dtype(job):
    rollforge.train(**job | {"steps": 1, "save_dtype": "bfloat16"})
    rollforge.train(**job | {"steps": 1})
    weight = load_file("run/model/model.safetensors")["model.layers.0.self_attn.q_proj.weight"]
    assert not weight.equal(weight.bfloat16().float())
    assert len(read_lines("run/metrics.jsonl")) == 1


@pytest.mark.parametrize("architecture", ["llama", "qwen2"], ids=["tied", "untied"])
def test_embeddings_and_head_are_trained_in_full(job, architecture):
    base = str(save_tiny_model(Path("base"), architecture))
    job |= {"model": base, "steps": 2, "kl": 0.1}
    rollforge.train(**job, lora_rank=2, lora_targets=["q_proj", "embed_tokens", "lm_head"])
    before, after = load_file("base/model.safetensors"), load_file("run/model/model.safetensors")
    changed_names = {name.split(".")[-2] for name in before if not before[name].equal(after[name])}
    assert changed_names == {"q_proj", "embed_tokens", *(["lm_head"] if architecture == "qwen2" else [])}
    adapted = PeftModel.from_pretrained(load_network(base), "run/adapter")
    torch.testing.assert_close(compute_logits(adapted), compute_logits(load_network("run/model")), atol=1e-4, rtol=0)


@pytest.mark.parametrize(("architecture", "lora_rank"), [("qwen2", 0), ("llama", 2), ("gemma4", 2)])
def test_resize_embeddings_trains_added_tokens(job, architecture, lora_rank):
    tokenizer = make_byte_tokenizer(added=[f"<part{index}>" for index in range(70)])
    base = str(save_tiny_model(Path("base"), architecture, tokenizer))
    settings = {"algo": "sft", "model": base, "data": [{"prompt": "Which?", "completion": "<part69>"}], "out": "run"}
    settings |= {"steps": 8, "batch_size": 1, "lr": 0.03, "lora_rank": lora_rank, "device": "cpu"}
    with pytest.raises(InputError, match="--resize-embeddings"):
        rollforge.train(**settings)
    rollforge.train(**settings, resize_embeddings=True)
    prompt_ids = torch.tensor([tokenizer.encode("<|user|>Which?<|end|>\n<|assistant|>")])
    logits = load_network("run/model")(input_ids=prompt_ids).logits[0, -1]
    assert len(logits) == len(AutoTokenizer.from_pretrained(base))
    assert tokenizer.decode(logits.argmax()) == "<part69>"
    if lora_rank:
        model = load_model("run/adapter", Device.select("cpu", "float32"))
        expected = compute_logits(load_network("run/model"))[0]
        torch.testing.assert_close(compute_packed_logits(model), expected, atol=1e-3, rtol=0)


@pytest.mark.parametrize("architecture", ["qwen2", "qwen3_5"])
def test_qlora_equals_lora_on_dequantized_weights(job, architecture):
    functional = import_bitsandbytes().functional
    network = make_tiny_network(architecture)
    save_tiny_model(Path("base"), architecture)
    for module in get_text_backbone(network).modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = functional.dequantize_4bit(
                *functional.quantize_4bit(module.weight.data, quant_type="nf4")
            )
    network.save_pretrained(save_tiny_model(Path("dequantized"), architecture))
    job |= {"steps": 2, "lora_rank": 2, "lora_targets": ["q_proj", "down_proj"], "kl": 0.1}
    rollforge.train(**job | {"model": "base", "quantization": "nf4"})
    rollforge.train(**job | {"model": "dequantized", "out": "expected"})
    for file in ("model/model.safetensors", "adapter/adapter_model.safetensors"):
        torch.testing.assert_close(load_file(f"run/{file}"), load_file(f"expected/{file}"), atol=1e-4, rtol=0)
    for metrics, expected in zip(read_lines("run/metrics.jsonl"), read_lines("expected/metrics.jsonl"), strict=True):
        assert metrics["grad_norm"] == pytest.approx(expected["grad_norm"], rel=1e-3)
    assert get_continuation_settings("run/adapter", {})["quantization"] == "nf4"
    with pytest.raises(InputError, match="trained on nf4 weights, which several learners cannot load"):
        merge_adapter_into_shards(network, "run/adapter", None, MeshShape(2))
    merged, trained = (read_source_network(f"run/{name}", is_memory_mapped=False) for name in ("adapter", "model"))
    torch.testing.assert_close(merged.state_dict(), trained.state_dict(), atol=1e-6, rtol=0)


def test_hub_revision_is_loaded_and_recorded_in_adapter(job, monkeypatch):
    commits = {"main": "a" * 40, "pinned": "b" * 40}
    repository = Path("hub/models--someone--tiny").resolve()
    save_tiny_model(repository / "snapshots" / commits["main"], "llama")
    save_tiny_model(repository / "snapshots" / commits["pinned"], "qwen2")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(repository.parent))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    rollforge.train(**job | {"model": f"someone/tiny@{commits['pinned']}", "steps": 1, "lora_rank": 2})
    assert json.loads(Path("run/model/config.json").read_text())["model_type"] == "qwen2"
    config = json.loads(Path("run/adapter/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("someone/tiny", commits["pinned"])
    assert load_model("run/adapter", Device.select("cpu", "float32")).network.config.model_type == "qwen2"
    with pytest.raises(InputError, match="Revision 'v9' of model 'someone/tiny' could not be downloaded"):
        rollforge.train(**job | {"model": "someone/tiny@v9", "out": "other"})


def test_run_that_loaded_only_the_text_class_resumes(job, monkeypatch):
    job = make_job_settings("sft", job)  # rollouts would differ, since only the text class samples image placeholders
    job |= {"model": str(save_tiny_model(Path("base"), "qwen3_5")), "lora_rank": 2}
    rollforge.train(**job | {"steps": 2, "out": "expected"})
    with monkeypatch.context() as patch:  # as the first release did
        patch.setattr("rollforge.models.network_reader.is_multimodal_config", lambda _: False)
        rollforge.train(**job | {"steps": 1})
    rollforge.train(**job | {"steps": 2})
    torch.testing.assert_close(load_file("run/model/model.safetensors"), load_file("expected/model/model.safetensors"))
