"""Tiny randomly initialized models of real architectures, and matching tokenizers."""

import asyncio
import copy
import json
from pathlib import Path

import torch
from safetensors.torch import load_file
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText, PreTrainedTokenizerFast

from rollforge.distributed.device import Device
from rollforge.inference.async_engine import AsyncEngine
from rollforge.models.backends.cpu import matmul
from rollforge.models.loading import prepare_model
from rollforge.models.multimodal import freeze_vision_modules
from rollforge.types import TokenSequence

REAL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VOCABULARY_SIZE = 300
CHAT_TEMPLATE = (
    "{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>{% endif %}"
)
CHAT_TOKENS = ["<|system|>", "<|user|>", "<|assistant|>", "<|end|>"]

_SIZES = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
    "initializer_range": 0.15,  # large enough for attention to matter
    "bos_token_id": 256,
    "eos_token_id": 257,
    "pad_token_id": 257,
}
_HYBRID_ATTENTION = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_GATED_DELTA_NET = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
PACKED_ARCHITECTURES = {
    "llama": {"tie_word_embeddings": True, "attention_dropout": 0.3},
    "qwen2": {},
    "qwen3": {},
    "gemma2": _HYBRID_ATTENTION | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0},
    "gemma3_text": _HYBRID_ATTENTION,
    "mistral": {"sliding_window": 7},
    "gpt2": {},
    "phi3": {},
    "granite": {"logits_scaling": 4.0, "attention_multiplier": 0.5},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "qwen3_moe": {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "gpt_oss": _HYBRID_ATTENTION | {"num_local_experts": 4, "num_experts_per_tok": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "qwen3_next": _GATED_DELTA_NET
    | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "shared_expert_intermediate_size": 16},
    "nemotron_h": {
        "layers_block_type": ["linear_attention", "mlp", "full_attention"],
        "num_hidden_layers": 3,
        "mamba_num_heads": 4,
        "mamba_head_dim": 8,
        "ssm_state_size": 6,
        "n_groups": 2,
        "chunk_size": 16,
    },
}
_SHARED_EXPERTS = {
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "first_k_dense_replace": 1,
}
# These run only in the family suite.
SHARED_EXPERT_ARCHITECTURES = {
    "qwen2_moe": {
        "num_experts": 4,
        "num_experts_per_tok": 2,
        "moe_intermediate_size": 16,
        "shared_expert_intermediate_size": 16,
    },
    "glm4_moe": _SHARED_EXPERTS,
    "deepseek_v3": _SHARED_EXPERTS
    | {
        "num_key_value_heads": 4,
        "q_lora_rank": 8,
        "kv_lora_rank": 8,
        "qk_rope_head_dim": 8,
        "qk_nope_head_dim": 4,
        "v_head_dim": 8,
    },
}
FALLBACK_ARCHITECTURES = {
    "mamba": {"state_size": 4},
    "bloom": {},
    "diffllama": {},
}

# The last ids of the vocabulary are placeholders. `make_byte_tokenizer` assigns no text to them by default.
IMAGE_TOKEN_ID = VOCABULARY_SIZE - 1
_VISION_SIZES = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_QWEN_VISION_SIZES = {
    "depth": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 2,
    "out_hidden_size": 32,
    "num_position_embeddings": 16,
    "patch_size": 4,
}
_QWEN_PLACEHOLDERS = {
    "image_token_id": IMAGE_TOKEN_ID,
    "video_token_id": IMAGE_TOKEN_ID - 1,
    "vision_start_token_id": IMAGE_TOKEN_ID - 2,
    "vision_end_token_id": IMAGE_TOKEN_ID - 3,
}
_MROPE = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 1, 1], "mrope_interleaved": True}
# The arguments of each wrapper's config. `text_config` is added to `_SIZES`. "idefics3" is SmolVLM's architecture.
MULTIMODAL_ARCHITECTURES = {
    "idefics3": {
        "text_config": {"model_type": "llama"},
        "vision_config": _VISION_SIZES | {"image_size": 16, "patch_size": 4},
        "scale_factor": 2,
        "image_token_id": IMAGE_TOKEN_ID,
        "pad_token_id": 257,
    },
    "qwen3_vl": {
        "text_config": {"rope_parameters": _MROPE},
        "vision_config": _QWEN_VISION_SIZES | {"deepstack_visual_indexes": [0]},
        **_QWEN_PLACEHOLDERS,
    },
    "qwen3_5": {
        "text_config": {
            "layer_types": ["linear_attention", "full_attention"],
            "linear_key_head_dim": 8,
            "linear_value_head_dim": 8,
            "linear_num_key_heads": 2,
            "linear_num_value_heads": 4,
            "rope_parameters": _MROPE | {"partial_rotary_factor": 1.0},
        },
        "vision_config": _QWEN_VISION_SIZES,
        **_QWEN_PLACEHOLDERS,
    },
    "gemma3": {
        "text_config": _HYBRID_ATTENTION,
        "vision_config": _VISION_SIZES | {"image_size": 16, "patch_size": 4},
        "mm_tokens_per_image": 4,
        "image_token_index": IMAGE_TOKEN_ID,
        "boi_token_index": IMAGE_TOKEN_ID - 2,
        "eoi_token_index": IMAGE_TOKEN_ID - 3,
    },
    "gemma4": {
        "text_config": _HYBRID_ATTENTION
        | {"vocab_size_per_layer_input": VOCABULARY_SIZE, "hidden_size_per_layer_input": 8, "global_head_dim": 8},
        "vision_config": _VISION_SIZES
        | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 64, "patch_size": 4},
        "image_token_id": IMAGE_TOKEN_ID,
        "boi_token_id": IMAGE_TOKEN_ID - 2,
        "eoi_token_id": IMAGE_TOKEN_ID - 3,
    },
    "mistral3": {
        "text_config": {"model_type": "mistral", "sliding_window": None},
        "vision_config": _VISION_SIZES | {"head_dim": 8, "image_size": 32, "patch_size": 4},
        "image_token_index": IMAGE_TOKEN_ID,
    },
}


def load_numba_kernels():
    """Return the Numba CPU kernels, or None on a machine that does not support them."""
    with torch.inference_mode():
        return matmul.get_numba_kernels(torch.ones(256, 256))


def make_tiny_config(architecture, **overrides):
    """Return the config of `architecture`. A wrapper passes the overrides that it does not list to `text_config`."""
    if architecture in MULTIMODAL_ARCHITECTURES:
        arguments = copy.deepcopy(MULTIMODAL_ARCHITECTURES[architecture])
        arguments |= {name: overrides.pop(name) for name in arguments.keys() & overrides.keys()}
        arguments["text_config"] = _SIZES | arguments["text_config"] | overrides
        return AutoConfig.for_model(architecture, **arguments)
    sizes = (
        _SIZES | (PACKED_ARCHITECTURES | SHARED_EXPERT_ARCHITECTURES | FALLBACK_ARCHITECTURES)[architecture] | overrides
    )
    if architecture in ("gpt2", "bloom", "mamba"):
        sizes = {key: value for key, value in sizes.items() if key not in ("head_dim", "num_key_value_heads")}
    return AutoConfig.for_model(architecture, **sizes)


def make_tiny_network(architecture="llama", **config_overrides):
    """Return a seeded transformers model of `architecture`, in eval mode, with any vision modules frozen."""
    torch.manual_seed(0)
    config = make_tiny_config(architecture, **config_overrides)
    model_class = AutoModelForImageTextToText if architecture in MULTIMODAL_ARCHITECTURES else AutoModelForCausalLM
    network = model_class.from_config(config, attn_implementation="eager").eval()
    freeze_vision_modules(network)
    with torch.no_grad():  # norms start at one and biases at zero, which would hide mistakes in using them
        for parameter in network.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return network


def make_tiny_policy(architecture="llama", device="cpu", precision="float32", **config_overrides):
    """Return a tiny model prepared for sampling and training on `device`."""
    model = prepare_model(make_tiny_network(architecture, **config_overrides), Device.select(device, precision))
    model.prepare_decoding()
    return model


def make_byte_tokenizer(
    template=CHAT_TEMPLATE, special=CHAT_TOKENS, added=(), bos="<s>", eos="</s>", adds_bos=False, adds_eos=False
):
    """Return a tokenizer with one token per byte, plus the `special` and `added` tokens."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({character: token_id for token_id, character in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens([bos, eos, *special])
    backend.add_tokens([AddedToken(text, special=False) for text in added])
    pattern = ["$A"]
    if adds_bos:
        pattern.insert(0, bos)
    if adds_eos:
        pattern.append(eos)
    special_token_ids = [(text, backend.token_to_id(text)) for text in {bos, eos}]
    backend.post_processor = processors.TemplateProcessing(single=pattern, special_tokens=special_token_ids)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token=bos, eos_token=eos, pad_token=eos, chat_template=template
    )


def save_tiny_model(directory, architecture="llama", tokenizer=None, **config_overrides):
    """Save a tiny model and its tokenizer to `directory`, and return `directory`."""
    make_tiny_network(architecture, **config_overrides).save_pretrained(directory)
    (tokenizer or make_byte_tokenizer()).save_pretrained(directory)
    return directory


def compute_reference_logprobs(network, token_ids, loss_mask, temperature=1.0):
    """Return the log-probs of the tokens in `loss_mask`, shape [masked tokens], from a plain transformers forward."""
    ids = torch.tensor(token_ids, device=network.device)
    logits = network(input_ids=ids[None], use_cache=False).logits[0, :-1].float()
    logprobs = (logits / temperature).log_softmax(-1).gather(-1, ids[1:, None])[:, 0]
    return logprobs[torch.tensor(loss_mask[1:], dtype=torch.bool)]


def assert_logprobs_match(network, requests, samples, tolerance=1e-4):
    """Assert that the log-probs of `samples` are those of a plain transformers forward pass of `network`."""
    for request, sample in zip(requests, samples, strict=True):
        sequence = TokenSequence.from_prompt(request.prompt_ids).append_completion(sample)
        with torch.no_grad():
            expected = compute_reference_logprobs(
                network, sequence.token_ids, sequence.trained, request.sampling.temperature or 1
            )
        torch.testing.assert_close(torch.tensor(sample.logprobs), expected.cpu(), atol=tolerance, rtol=0)


def sample_requests(model, requests, decode=None, **options):
    """Run `requests` concurrently on a new AsyncEngine, and return their outputs."""

    async def gather_samples():
        sampler = AsyncEngine(model, decode, **options)
        return await asyncio.gather(*map(sampler.sample_completion, requests))

    return asyncio.run(gather_samples())


def read_lines(path):
    """Return the records of a JSON Lines file."""
    return [json.loads(line) for line in Path(path).read_bytes().splitlines()]  # text also splits at U+2028


def read_run_record(directory):
    """Return a run's metrics, episode logs, weights and summary, without timings or paths."""
    directory = Path(directory)
    metrics = [
        {key: value for key, value in line.items() if key != "elapsed" and "second" not in key}
        for line in read_lines(directory / "metrics.jsonl")
    ]
    logs = {path.name: path.read_bytes() for path in directory.glob("e*.jsonl")}
    weights = {
        name: tensor.numpy().tobytes() for name, tensor in load_file(directory / "model/model.safetensors").items()
    }
    summary = json.loads((directory / "summary.json").read_text()) | {"out": None, "model": None}
    return {"metrics": metrics, "logs": logs, "weights": weights, "summary": summary}


def format_flags(settings):
    """Convert `settings` to command-line arguments."""
    return [text for name, value in settings.items() for text in ("--" + name.replace("_", "-"), str(value))]
