"""The families that tests/training/test_families.py runs. `python -m support.family_table` prints the docs' table."""

from support.tiny_models import (
    FALLBACK_ARCHITECTURES,
    MULTIMODAL_ARCHITECTURES,
    PACKED_ARCHITECTURES,
    SHARED_EXPERT_ARCHITECTURES,
    make_tiny_config,
)

ARCHITECTURES = sorted(
    PACKED_ARCHITECTURES | SHARED_EXPERT_ARCHITECTURES | MULTIMODAL_ARCHITECTURES | FALLBACK_ARCHITECTURES
)
FAMILY_NAMES = {
    "bloom": "BLOOM",
    "deepseek_v3": "DeepSeek-V3",
    "diffllama": "DiffLlama",
    "gemma2": "Gemma 2",
    "gemma3": "Gemma 3",
    "gemma3_text": "Gemma 3, text only",
    "gemma4": "Gemma 4",
    "glm4_moe": "GLM-4.5",
    "gpt2": "GPT-2",
    "gpt_oss": "GPT-OSS",
    "granite": "Granite",
    "idefics3": "SmolVLM, Idefics3",
    "lfm2": "LFM2",
    "llama": "Llama, SmolLM2",
    "mamba": "Mamba",
    "mistral": "Mistral",
    "mistral3": "Mistral 3",
    "mixtral": "Mixtral",
    "nemotron_h": "Nemotron-H",
    "phi3": "Phi-3",
    "qwen2": "Qwen 2, Qwen 2.5",
    "qwen2_moe": "Qwen2-MoE",
    "qwen3": "Qwen 3",
    "qwen3_5": "Qwen 3.5",
    "qwen3_moe": "Qwen3-MoE",
    "qwen3_next": "Qwen3-Next",
    "qwen3_vl": "Qwen3-VL",
}


def has_experts(architecture):
    """Return whether the tiny model of `architecture` is a mixture of experts."""
    return "num_experts_per_tok" in (PACKED_ARCHITECTURES | SHARED_EXPERT_ARCHITECTURES).get(architecture, {})


def format_family_table():
    """Return a Markdown table with one row for each of ARCHITECTURES."""
    lines = ["| Family | `model_type` | Path | Has |", "| --- | --- | --- | --- |"]
    for architecture in ARCHITECTURES:
        layer_types = getattr(make_tiny_config(architecture).get_text_config(), "layer_types", None) or ()
        features = {
            "a vision encoder": architecture in MULTIMODAL_ARCHITECTURES,
            "recurrent layers": bool({"linear_attention", "conv"} & set(layer_types)),
            "experts": has_experts(architecture),
        }
        path = "fallback" if architecture in FALLBACK_ARCHITECTURES else "fast"
        feature_list = ", ".join(name for name, is_present in features.items() if is_present)
        lines.append(f"| {FAMILY_NAMES.get(architecture, architecture)} | `{architecture}` | {path} | {feature_list} |")
    return "\n".join(lines)


if __name__ == "__main__":
    print(format_family_table())
