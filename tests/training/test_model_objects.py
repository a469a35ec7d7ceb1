"""Training a transformers or peft model object."""

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from support.tiny_models import compute_reference_logprobs, make_byte_tokenizer, make_tiny_network, read_run_record
from transformers import AutoModelForCausalLM

import rollforge
from rollforge import InputError

PROMPT_IDS = torch.tensor([[5, 6, 7]])


@pytest.fixture
def job(job):
    return job | {"steps": 1, "quiet": True}


def test_object_trains_like_its_checkpoint_and_receives_weights(job):
    rollforge.train(**job | {"out": "expected"})
    model = AutoModelForCausalLM.from_pretrained(job["model"], attn_implementation="eager")
    rollforge.train(**job | {"model": model})
    assert read_run_record("run") == read_run_record("expected")
    assert model.config._attn_implementation == "eager"
    expected = AutoModelForCausalLM.from_pretrained("expected/model")
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), atol=0, rtol=0)
    assert torch.equal(model.generate(PROMPT_IDS, max_new_tokens=3), expected.generate(PROMPT_IDS, max_new_tokens=3))


def test_resume_needs_object_with_initial_weights(job):
    def make_model():
        return AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.bfloat16)

    trained_model = make_model()
    rollforge.train(**job | {"model": trained_model})
    with pytest.raises(InputError, match="started from other weights"):
        rollforge.Trainer(**job | {"model": trained_model, "steps": 2})
    model = make_model()
    with rollforge.Trainer(**job | {"model": model, "steps": 2}) as trainer:
        assert trainer.step_count == 1
        trainer.step()
    expected = {name: tensor.bfloat16() for name, tensor in load_file("run/model/model.safetensors").items()}
    torch.testing.assert_close({name: model.state_dict()[name] for name in expected}, expected, atol=0, rtol=0)


def test_peft_object_continues_from_its_adapter(job):
    config = LoraConfig(r=2, lora_alpha=8, target_modules=r".*\.0\..*(q|v)_proj", init_lora_weights=False)
    model = get_peft_model(make_tiny_network(), config, adapter_name="mine")
    initial_logits = model(PROMPT_IDS).logits
    with rollforge.Trainer(**job | {"model": model}, tokenizer=make_byte_tokenizer()) as trainer:
        batch = trainer.collect()
        for episode in batch:
            (sequence,) = episode.sequences
            expected = compute_reference_logprobs(model, sequence.token_ids, sequence.trained)
            torch.testing.assert_close(torch.tensor(sequence.logprobs[-len(expected) :]), expected, atol=1e-4, rtol=0)
        trainer.forward_backward(batch)
        trainer.optimizer_step()
    logits = model(PROMPT_IDS).logits
    assert not torch.allclose(logits, initial_logits, atol=1e-4)
    torch.testing.assert_close(
        logits, AutoModelForCausalLM.from_pretrained("run/model")(PROMPT_IDS).logits, atol=1e-4, rtol=0
    )
    base = AutoModelForCausalLM.from_pretrained(trainer.settings.model)
    torch.testing.assert_close(logits, PeftModel.from_pretrained(base, "run/adapter")(PROMPT_IDS).logits)


def freeze_embedding(model):
    model.get_input_embeddings().requires_grad_(False)
    return model


def replace_activation(model):
    model.model.layers[0].mlp.act_fn = torch.nn.ReLU()
    return model


@pytest.mark.parametrize(
    ("modify_model", "overrides", "message"),
    [
        (freeze_embedding, {}, "embed_tokens.weight is frozen"),
        (replace_activation, {}, "has a ReLU at model.layers.0.mlp.act_fn"),
        (lambda model: get_peft_model(model, LoraConfig(use_dora=True)), {}, "sets use_dora"),
        (lambda model: get_peft_model(model, LoraConfig()), {"lora_rank": 4}, "determines lora_rank"),
        (lambda model: model, {"tokenizer": None}, "Give tokenizer="),
        (lambda model: model.lm_head, {}, "model is a Linear"),
        (lambda _: "name", {}, "tokenizer is for a model object"),
    ],
)
def test_unsupported_object_is_rejected(job, modify_model, overrides, message):
    settings = job | {"model": modify_model(make_tiny_network()), "tokenizer": job["model"]} | overrides
    with pytest.raises(InputError, match=message):
        rollforge.Trainer(**settings)
