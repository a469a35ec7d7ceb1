"""Reads the image parts of a message in the formats of OpenAI, Anthropic and transformers, and writes them."""

from collections.abc import Callable, Mapping
from typing import Any

from rollforge.images.references import DELIMITER, encode_base64, find_references, make_data_url, split_content

type Part = dict[str, Any]

# The content of a part with no image, which stands for the next entry of its row's `images`.
UNFILLED_IMAGE = f"{DELIMITER}image{DELIMITER}"
_PART_TYPES = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("image", "image_url", "source", "bytes", "base64", "data", "url", "path", "file_id")
_DESCRIPTOR_KEYS = ("type", "detail", "mime_type", "mimeType", "media_type", "cache_control")


def is_image_part(part: Mapping[str, Any]) -> bool:
    """Return whether the content `part` is an image."""
    if part.get("type") is None:
        return not part.get("text") and _find_source_key(part) in ("image", "image_url")
    return part["type"] in _PART_TYPES


def get_image_source(value: Any) -> Any:
    """Return the data, path or URL in an image part or in a cell of a data set's image column, or None."""
    while isinstance(value, Mapping):
        key = _find_source_key(value)
        value = None if key is None else value[key]
    return value


def select_extra_fields(part: Mapping[str, Any]) -> Part:
    """Return the fields of the image `part` that neither hold its image nor describe its encoding."""
    known_keys = (_find_source_key(part), *_DESCRIPTOR_KEYS)
    return {key: value for key, value in part.items() if key not in known_keys and _is_set(value)}


def convert_image_source(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Return a copy of `value` in which `convert` is applied to what `get_image_source` returns."""
    if not isinstance(value, Mapping):
        return convert(value)
    key = _find_source_key(value)
    return value if key is None else {**value, key: convert_image_source(value[key], convert)}


def _find_source_key(fields: Mapping[str, Any]) -> str | None:
    return next((key for key in _SOURCE_KEYS if _is_set(fields.get(key))), None)


def _is_set(value: object) -> bool:
    return bool(value) if isinstance(value, str | bytes) else value is not None


def build_chat_content(content: str) -> str | list[Part]:
    """Return `content` for the Chat Completions API: unchanged, or as parts with data URLs if it has images."""

    def make_part(reference: str) -> Part:
        return {"type": "image_url", "image_url": {"url": make_data_url(reference)}}

    return _build_content(content, "text", make_part)


def build_responses_content(content: str) -> str | list[Part]:
    """Return `content` for the Responses API, as `build_chat_content` does."""

    def make_part(reference: str) -> Part:
        return {"type": "input_image", "image_url": make_data_url(reference), "detail": "auto"}

    return _build_content(content, "input_text", make_part)


def build_anthropic_content(content: str) -> str | list[Part]:
    """Return `content` for Anthropic's Messages API, as `build_chat_content` does."""

    def make_block(reference: str) -> Part:
        media_type, data = encode_base64(reference)
        return {"type": "image", "source": {"type": "base64", "media_type": media_type, "data": data}}

    return _build_content(content, "text", make_block)


def _build_content(content: str, text_type: str, make_part: Callable[[str], Part]) -> str | list[Part]:
    if not isinstance(content, str) or not find_references(content):
        return content
    return split_content(content, lambda text: {"type": text_type, "text": text}, make_part)
