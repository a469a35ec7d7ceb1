"""Writes checkpoints with random weights in the shapes of published models, so that a benchmark runs offline.

Such a model almost never samples a stop token, so every completion has its maximum length in every trainer.
"""

import argparse
from pathlib import Path

import torch
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    Qwen2Config,
    Qwen3_5TextConfig,
    Qwen3Config,
    Qwen3MoeConfig,
)

QWEN_VOCABULARY_SIZE = 151936


def _make_config(config_class, width, mlp_width, depth, heads, kv_heads, **overrides):
    return config_class(
        hidden_size=width,
        intermediate_size=mlp_width,
        num_hidden_layers=depth,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        max_position_embeddings=32768,
        **{"vocab_size": QWEN_VOCABULARY_SIZE, "tie_word_embeddings": True} | overrides,
    )


CONFIGS = {
    "tiny": _make_config(Qwen2Config, 64, 96, 2, 4, 2, vocab_size=49152),
    "qwen2.5-1.5b": _make_config(Qwen2Config, 1536, 8960, 28, 12, 2),
    "qwen3-8b": _make_config(Qwen3Config, 4096, 12288, 36, 32, 8, head_dim=128, tie_word_embeddings=False),
    "llama-3.2-1b": _make_config(LlamaConfig, 2048, 8192, 16, 32, 8, vocab_size=128256),
    # Qwen3.5-0.8B at half its width, with SmolLM2's vocabulary.
    "qwen3.5-150m": _make_config(
        Qwen3_5TextConfig,
        512,
        1792,
        24,
        4,
        1,
        head_dim=256,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        vocab_size=49152,
    ),
    "qwen3.5-0.8b": _make_config(
        Qwen3_5TextConfig,
        1024,
        3584,
        24,
        8,
        2,
        head_dim=256,
        linear_num_key_heads=16,
        linear_num_value_heads=16,
        vocab_size=248320,
    ),
    "qwen3-moe-150m": _make_config(
        Qwen3MoeConfig,
        512,
        1280,
        8,
        8,
        2,
        num_experts=32,
        num_experts_per_tok=4,
        moe_intermediate_size=320,
        vocab_size=49152,
    ),
}


def write_checkpoint(shape, tokenizer_source, output_directory):
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
    config = CONFIGS[shape]
    config.eos_token_id = tokenizer.eos_token_id
    config.pad_token_id = tokenizer.pad_token_id
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu"):
        AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(output_directory)
    tokenizer.save_pretrained(output_directory)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizer")
    parser.add_argument("output_directory", type=Path, help="gets one subdirectory per shape")
    parser.add_argument("shapes", nargs="+", choices=CONFIGS)
    arguments = parser.parse_args()
    for shape in arguments.shapes:
        write_checkpoint(shape, arguments.tokenizer, arguments.output_directory / shape)
