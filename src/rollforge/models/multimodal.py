"""Separates the text decoder of a multimodal model from its encoders and projectors.

Such a model is loaded with its checkpoint's own class, so that an export keeps every weight and every name.
"""

from typing import Any

from torch import nn
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES


def is_multimodal_config(config: Any) -> bool:
    """Return whether the checkpoint with the transformers `config` has a text decoder inside a multimodal wrapper."""
    return (
        config.model_type in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
        and "text_config" in config.sub_configs
        and not config.is_encoder_decoder
        and not any(name.endswith("ForCausalLM") for name in config.architectures or ())
    )


def get_text_backbone(network: Any) -> Any:
    """Return the text decoder of `network`, without the head: its `base_model`, unless that is a multimodal wrapper."""
    backbone = getattr(network, "base_model", network)
    for name in ("language_model", "text_model"):
        if decoder := backbone._modules.get(name):
            return decoder._modules.get("model", decoder)  # some wrappers contain a causal LM, with its head
    return backbone


def get_vision_modules(network: Any) -> list[nn.Module]:
    """Return the encoders and projectors of `network`, including any for audio. A text model has none."""
    text_backbone = get_text_backbone(network)
    if text_backbone is network.base_model:
        return []
    return [module for module in network.base_model.children() if text_backbone not in module.modules()]


def freeze_vision_modules(network: Any) -> None:
    """Exclude the encoders and projectors of `network` from training."""
    for module in get_vision_modules(network):
        module.requires_grad_(False)
