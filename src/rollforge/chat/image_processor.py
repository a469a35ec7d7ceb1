"""A vision-language model's own processor, which converts an image to placeholder tokens and to the encoder's inputs.

It always runs on Pillow, so the result does not depend on whether torchvision is installed.
"""

import inspect
import sys
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from rollforge.errors import InputError, suggest_closest_name
from rollforge.images.references import REFERENCE, load_image

# An allowlist of `model_type`: a family can change positions or attention for images in ways that no probe detects.
IMAGE_MODEL_TYPES = (
    *("idefics3", "smolvlm", "gemma3", "gemma4", "mistral3"),
    *("qwen2_5_vl", "qwen3_vl", "qwen3_vl_moe", "qwen3_5", "qwen3_5_moe"),
)
_UNUSED_COMPONENTS = ("video_processor", "feature_extractor", "audio_processor")
_MAX_CACHED_SIZES = 100_000


@dataclass(frozen=True, slots=True)
class ImageLayout:
    """The tokens of an image, which depend only on its size."""

    text: str  # replaces the placeholder that the chat template writes
    token_count: int  # of the tokens in `text` whose embeddings the encoder computes
    grid_width: int | None  # the tokens in a row, for a model with multimodal rotary positions (M-RoPE)


class ImageProcessor:
    """The processor of the model directory or hub name `source`, which is loaded on first use."""

    def __init__(self, source: str, config: Any, options: Mapping[str, Any]) -> None:
        """`config` is the model's transformers config, and `options` is the `processor_kwargs` setting."""
        self._source = source
        self._config = config
        self.options = dict(options)
        self._layouts_by_size: dict[tuple[int, int], ImageLayout] = {}
        self._sizes: dict[str, tuple[int, int]] = {}  # by reference

    @property
    def placeholder(self) -> str:
        """The text that the chat template writes for an image."""
        return str(self._processor.image_token)

    def get_layout(self, reference: str) -> ImageLayout:
        """Return the layout of the image `reference`. Raise InputError if the processor rejects its size."""
        from PIL import Image

        if len(self._sizes) > _MAX_CACHED_SIZES:
            self._sizes.clear()
            self._layouts_by_size.clear()
        if (size := self._sizes.get(reference)) is None:
            size = self._sizes[reference] = load_image(reference).size
        if size not in self._layouts_by_size:
            outputs = self._run_processor(Image.new("RGB", size))
            grid = outputs.get("image_grid_thw")
            self._layouts_by_size[size] = ImageLayout(
                text=outputs["text_replacement_offsets"][0][0]["replacement"],
                token_count=int((outputs["input_ids"] == self._config.image_token_id).sum()),
                grid_width=None if grid is None else int(grid[0, 2]) // self._processor.image_processor.merge_size,
            )
        return self._layouts_by_size[size]

    def expand_references(self, text: str) -> str:
        """Return `text` with each reference replaced by the text of its image's tokens."""
        return REFERENCE.sub(lambda match: self.get_layout(match[0]).text, text)

    def compute_encoder_inputs(self, reference: str) -> dict[str, Any]:
        """Return the processor's NumPy outputs for the image `reference`, which include `pixel_values`."""
        return dict(self._run_processor(load_image(reference)))

    def read_chat_template(self) -> str | None:
        """Return the processor's chat template, which some checkpoints store apart from the tokenizer's."""
        template = None
        with suppress(ImportError, OSError):  # text does not need the processor
            stored = get_processor_class(self._config.model_type).get_processor_dict(self._source)[0]
            template = stored.get("chat_template")
        return template if isinstance(template, str) else None

    def _run_processor(self, image: Any) -> Any:
        processor = self._processor
        options = {name: value for name, value in self.options.items() if name in _list_image_options(processor)}
        try:
            return processor(
                images=[[image]],
                text=[self.placeholder],
                return_tensors="np",
                return_text_replacement_offsets=True,
                **options,
            )
        except Exception as error:  # each family raises its own exception types
            with_options = f" with processor_kwargs {self.options}" if self.options else ""
            raise InputError(
                f"the model's processor rejects an image of {image.width} x {image.height}{with_options}: {error}"
            ) from error

    @cached_property
    def _processor(self) -> Any:
        from transformers import AutoImageProcessor, AutoTokenizer

        processor_class = get_processor_class(self._config.model_type)
        parameters = inspect.signature(processor_class.__init__).parameters
        try:
            stored = processor_class.get_processor_dict(self._source)[0]
            arguments = {name: value for name, value in (stored | self.options).items() if name in parameters}
            arguments |= {name: None for name in _UNUSED_COMPONENTS if name in parameters}
            arguments["tokenizer"] = AutoTokenizer.from_pretrained(self._source, trust_remote_code=False)
            arguments["image_processor"] = AutoImageProcessor.from_pretrained(
                self._source, backend="pil", trust_remote_code=False
            )
            processor = processor_class(**arguments)
        except Exception as error:  # the hub's errors and those of transformers share no base class
            raise InputError(
                f"model '{self._source}' needs its processor's files, such as preprocessor_config.json, to read "
                f"images: {str(error)[:500]}"
            ) from error
        known_names = _list_image_options(processor) | (parameters.keys() - {"self", "kwargs", "chat_template"})
        for name in self.options.keys() - known_names:
            raise InputError(
                f"processor_kwargs has '{name}', which {processor_class.__name__} does not take."
                + suggest_closest_name(name, known_names)
            )
        return processor


def get_processor_class(model_type: str) -> Any:
    """Return the processor class of `model_type`, changed to accept None for its video and audio components."""
    registry = import_module("transformers.models.auto.processing_auto")
    name = registry.PROCESSOR_MAPPING_NAMES[model_type]
    base = _import_pixtral_processor() if name == "PixtralProcessor" else registry.processor_class_from_name(name)
    return type(name, (base,), {"check_argument_for_proper_class": lambda *_: None})


def _import_pixtral_processor() -> Any:
    """Import Pixtral's processor without torchvision. It imports one function, which the Pillow module also has."""
    package = "transformers.models.pixtral"
    torchvision_module = f"{package}.image_processing_pixtral"
    if find_spec("torchvision"):
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    sys.modules[torchvision_module] = import_module(f"{package}.image_processing_pil_pixtral")
    try:
        return import_module(f"{package}.processing_pixtral").PixtralProcessor
    finally:
        del sys.modules[torchvision_module]


def _list_image_options(processor: Any) -> set[str]:
    """Return the names of the keyword arguments that `processor` passes to its image processor."""
    return set(processor.image_processor.valid_kwargs.__annotations__) - {"return_tensors"}


def create_image_processor(source: str, config: Any, options: Mapping[str, Any]) -> ImageProcessor | None:
    """Return the processor of a model of IMAGE_MODEL_TYPES with a vision encoder, and None for any other model."""
    if config.model_type in IMAGE_MODEL_TYPES and getattr(config, "vision_config", None):
        return ImageProcessor(source, config, options)
    return None
