"""Gives a loaded vision-language model its processor and encoder."""

from collections.abc import Mapping
from typing import Any

from rollforge.chat.image_processor import create_image_processor
from rollforge.errors import InputError
from rollforge.models.language_model import LanguageModel
from rollforge.models.multimodal import get_text_backbone, get_vision_modules
from rollforge.models.vision.encoder import VisionEncoder
from rollforge.models.vision.injection import install_image_hooks
from rollforge.runs.adapter_paths import resolve_base_source


def enable_images(
    model: LanguageModel, source: str, processor_kwargs: Mapping[str, Any], is_trained: bool = False
) -> None:
    """Set `model.vision` if the model reads images. `is_trained` says whether its vision weights will change."""
    network = model.network
    processor = create_image_processor(resolve_base_source(source), network.config, processor_kwargs)
    if processor and get_vision_modules(network) and not model.fallback_reason:
        install_image_hooks(get_text_backbone(network))
        model.vision = VisionEncoder(network, model.device, processor, is_trained)


def unfreeze_vision_encoder(network: Any) -> None:
    """Include the vision encoder and its projector in training. Raise InputError if `network` has none."""
    vision_modules = get_vision_modules(network)
    if not vision_modules:
        raise InputError("train_vision is set, but the model has no vision encoder.")
    for name, module in network.base_model.named_children():
        if module in vision_modules and "audio" not in name:
            module.requires_grad_(True)
