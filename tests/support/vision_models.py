"""Tiny vision-language models with their families' real processors and chat templates, and references for them."""

import base64
import io
import json
from functools import partial
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image

from rollforge.chat.image_processor import get_processor_class
from rollforge.images.references import load_image, split_content
from support.model_families import TEMPLATE_DIRECTORY
from support.tiny_models import make_byte_tokenizer, make_tiny_network

_QWEN = {
    "tokens": ["<|im_start|>", "<|im_end|>", "<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"],
    "ids": {"image_token_id": "<|image_pad|>", "video_token_id": "<|video_pad|>"},
    "processor": {"video_processor": None},
    "image_processor": (
        "Qwen2VLImageProcessorPil",
        {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}},
    ),
}
# By architecture: the special tokens, the config's token ids, and the processors' arguments.
VISION_FAMILIES = {
    "idefics3": {
        "template": "smolvlm",
        "tokens": ["<|im_start|>", "<end_of_utterance>", "<image>", "<fake_token_around_image>", "<global-img>"],
        "ids": {"image_token_id": "<image>"},
        "processor": {"image_seq_len": 4},
        "image_processor": (
            "Idefics3ImageProcessorPil",
            {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}},
        ),
    },
    "qwen3_vl": _QWEN | {"template": "qwen3_vl"},
    "qwen3_5": _QWEN | {"template": "qwen3_5_nothink"},
    "gemma3": {
        "template": "gemma3",
        "tokens": ["<start_of_turn>", "<end_of_turn>"],
        "named_tokens": {
            "boi_token": "<start_of_image>",
            "eoi_token": "<end_of_image>",
            "image_token": "<image_soft_token>",
        },
        "ids": {"image_token_index": "<image_soft_token>"},
        "config": {"mm_tokens_per_image": 16},  # more than the sliding window
        "processor": {"image_seq_length": 16},
        "image_processor": ("Gemma3ImageProcessorPil", {"size": {"height": 16, "width": 16}}),
    },
    "gemma4": {
        "template": "gemma4",
        "tokens": ["<|turn>", "<turn|>", "<|tool_call>", "<tool_call|>", "<|tool_response>", "<tool_response|>"],
        "named_tokens": {
            "boi_token": "<|image>",
            "eoi_token": "<image|>",
            "image_token": "<|image|>",
            "boa_token": "<|audio>",
            "eoa_token": "<audio|>",
        },
        "ids": {"image_token_id": "<|image|>"},
        "config": {"use_bidirectional_attention": "vision"},
        "processor": {"video_processor": None, "feature_extractor": None},
        "image_processor": ("Gemma4ImageProcessorPil", {"patch_size": 4, "max_soft_tokens": 70}),
    },
    "mistral3": {
        "template": "mistral_medium_3_5",
        "tokens": ["[INST]", "[/INST]", "[IMG]", "[IMG_BREAK]", "[IMG_END]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"],
        "ids": {"image_token_index": "[IMG]"},
        "processor": {"patch_size": 4, "spatial_merge_size": 2},
        "image_processor": ("PixtralImageProcessorPil", {"size": {"longest_edge": 32}, "patch_size": 4}),
    },
}


def make_processor(architecture):
    """Return the transformers processor of `architecture`, without the components that need torchvision."""
    family = VISION_FAMILIES[architecture]
    template = (TEMPLATE_DIRECTORY / f"{family['template']}.jinja").read_text(encoding="utf-8")
    template = template.replace("default_system_message != ''", "false")  # Mistral's takes 2,000 byte tokens
    named_tokens = family.get("named_tokens", {})
    tokenizer = make_byte_tokenizer(template, [*family["tokens"], *named_tokens.values()])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer.backend_tokenizer,
        chat_template=template,
        **tokenizer.special_tokens_map,
        **named_tokens,
    )
    image_processor_name, image_options = family["image_processor"]
    processor_class = get_processor_class(architecture)
    options = family["processor"]
    image_processor = getattr(transformers, image_processor_name)(**image_options)
    return processor_class(image_processor=image_processor, tokenizer=tokenizer, chat_template=template, **options)


def save_vision_model(directory, architecture, **config_overrides):
    """Save a tiny model of `architecture` with its tokenizer and processor files, and return `directory` as text."""
    family = VISION_FAMILIES[architecture]
    processor = make_processor(architecture)
    token_ids = {name: processor.tokenizer.convert_tokens_to_ids(text) for name, text in family["ids"].items()}
    network = make_tiny_network(architecture, **token_ids, **family.get("config", {}), **config_overrides)
    with torch.no_grad():  # Gemma 3's projector starts at zero, and small features would hide a wrong image
        for name, parameter in network.named_parameters():
            if not parameter.requires_grad and parameter.dim() > 1 and "position" not in name:
                parameter.normal_(std=0.15)
    network.save_pretrained(directory)
    processor.tokenizer.save_pretrained(directory)
    processor.image_processor.save_pretrained(directory)
    options = {name: value for name, value in family["processor"].items() if value is not None}
    Path(directory, "processor_config.json").write_text(json.dumps(options))
    return str(directory)


def make_image(seed, width=24, height=16):
    """Return an image of random pixels."""
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8))


def encode_image(image, image_format="PNG", **options):
    """Return the content of a file that holds `image`."""
    buffer = io.BytesIO()
    image.save(buffer, image_format, **options)
    return buffer.getvalue()


def encode_data_url(image):
    return "data:image/png;base64," + base64.b64encode(encode_image(image)).decode()


def encode_with_processor(processor, messages):
    """Return the inputs that `processor` builds for the generation prompt of `messages`, which hold references."""
    make_parts = partial(
        split_content,
        make_text=lambda text: {"type": "text", "text": text},
        make_image=lambda reference: {"type": "image", "image": load_image(reference)},
    )
    conversation = [message | {"content": make_parts(message["content"])} for message in messages]
    return processor.apply_chat_template(
        conversation, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
    )


def compute_vision_logprobs(network, processor, token_ids, loss_mask, references):
    """Return the log-probs of the tokens in `loss_mask` from the model's own forward pass, with its own processor."""
    ids = torch.tensor([token_ids])
    inputs = {}
    if references:
        images = [list(map(load_image, references))]
        inputs = dict(processor(images=images, text=[processor.image_token * len(references)], return_tensors="pt"))
        del inputs["attention_mask"]
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = (ids == network.config.image_token_id).long()
    logits = network(**inputs | {"input_ids": ids}, use_cache=False).logits[0, :-1].float()
    logprobs = logits.log_softmax(-1).gather(-1, ids[0, 1:, None])[:, 0]
    return logprobs[torch.tensor(loss_mask[1:], dtype=torch.bool)]
