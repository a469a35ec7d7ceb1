"""Rejects rows with audio, video, or images that are not in the messages, which would be silently dropped."""

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import islice
from typing import Any

from rollforge.data.fields import format_ignore_hint, has_value
from rollforge.errors import InputError
from rollforge.images.references import is_reference
from rollforge.types import Message
from rollforge.utils.text import to_snake_case

_MEDIA_NAME = re.compile(
    r"(?!(?:docker|container|sandbox|env|base|has|is|requires?|needs?|num|n)_)(?:\w+_)?"
    r"(?:image|img|picture|photo|screenshot|audio|video|pixel_value|multi_?modal|jpe?g|png|wav|mp3|mp4|flac)s?"
    r"(?:_?\d+|_(?:path|url|uri|link|file|file_?name|name|byte|b64|base64|data|array|list|input|frame)s?)?"
)
# Fields that may name any file. They count as media if the file has a media extension.
_FILE_NAME = re.compile(
    r"(?:\w+_)?(?:file|file_?name|file_?path|path|ur[li]|src|link|media|attachment|asset|figure|diagram|chart|frame|"
    r"clip|scan|recording|speech|sound|voice)s?(?:_?\d+)?"
)
_MEDIA_PATH = re.compile(
    r"\.(?:png|jpe?g|gif|webp|bmp|tiff?|heic|avif|wav|mp3|flac|ogg|opus|m4a|aac|mp4|mov|avi|mkv|webm|mpe?g)"
    r"""(?:\?\S*)?(?:["'\]}\s]*$|["'],)""",
    re.IGNORECASE,
)
# The reference of a container image, which software tasks store under `image` or `image_name`.
_CONTAINER_IMAGE = re.compile(r"[a-z][\w.-]*(?::\d+)?(?:/[\w.-]+)*(?::[\w.-]+|@sha256:\w+|\.x86_64\.[\w.-]+)")
# A data URL, or the base64 encoding of a PNG, JPEG or GIF signature; alone, or first in a list written as text.
_ENCODED_MEDIA = re.compile(
    r"""(?:\[\s*["'])?(?:\ufffcimage:\w+\ufffc$|data:(?:image|audio|video)/|iVBORw0KGgo|/9j/4|R0lGOD[dl])"""
)
_MEDIA_SIGNATURE = re.compile(
    rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF|II\*\0|MM\0\*|BM....\0\0|fLaC|OggS|ID3|\xff[\xfb\xf3\xf2]|....ftyp|\x1aE\xdf\xa3",
    re.DOTALL,
)
# The message parser checks messages. The other fields hold schemas and expected outputs, which may name any file.
_UNCHECKED_NAME = re.compile(
    r"messages|conversations|responses_create_params|completions?|chosen|rejected|tools|functions|schema|"
    r"answer|solution|expected_\w+|verifier_metadata|reward_model"
)
_MAX_DEPTH = 3
_SAMPLED_ITEM_COUNT = 8
_UNSUPPORTED = "Audio and video are not supported, and images are read only from 'image', 'images' and image parts"


def require_no_media_fields(row: Mapping[str, Any], messages: Sequence[Message], location: str) -> None:
    """Raise InputError if a field of `row` contains media. File names that occur in `messages` are treated as text."""
    if names := list(islice(_find_media_fields(row, messages, 0), 1)):
        name = names[0]
        raise InputError(
            f"{location}, field '{name}' holds media. {_UNSUPPORTED}. If it is an image, give "
            f"""--columns '{{"image": "{name}"}}'. To use the row without it, give {format_ignore_hint(name)}."""
        )


def require_no_media_keys(message: Message, location: str) -> None:
    """Raise InputError if `message` has a media key, such as Ollama's `images` or OpenAI's `audio`."""
    other_fields = {key: value for key, value in message.items() if key not in ("content", "tool_calls")}
    if keys := list(islice(_find_media_fields(other_fields, [message], 0), 1)):
        raise InputError(f"{location}: '{keys[0]}' holds media. {_UNSUPPORTED}.")


def make_unsupported_part_error(part_type: str, location: str) -> InputError:
    """Return the error for a content part that is not text."""
    return InputError(f"{location}: 'content' should be text, but has a part of type '{part_type}'. {_UNSUPPORTED}.")


def find_media_key(part: Mapping[str, Any]) -> str | None:
    """Return the first key of the content `part` whose value is media, or None."""
    return next(_find_media_fields({key: value for key, value in part.items() if key != "text"}, [], 0), None)


@lru_cache(maxsize=1024)
def _classify_name(name: object) -> str:
    """Return a field name's category: "unchecked", "media", "file" or "other"."""
    for category, pattern in (("unchecked", _UNCHECKED_NAME), ("media", _MEDIA_NAME), ("file", _FILE_NAME)):
        if pattern.fullmatch(to_snake_case(str(name))):
            return category
    return "other"


def _find_media_fields(fields: Mapping[str, Any], messages: Sequence[Message], depth: int) -> Iterator[str]:
    """Yield the names of the fields that contain media. `depth` is the nesting depth of `fields` in the row."""
    for name, value in fields.items():
        category = _classify_name(name)
        if category == "other" and type(value) is str and not _ENCODED_MEDIA.match(value):  # fast path
            continue
        if category == "unchecked" or value is None or isinstance(value, int | float):
            continue
        if category == "media" and not depth:
            items = value if isinstance(value, list) else [value]
            if any(
                has_value(item) and not (is_container_image(item) or _is_used_image(item, messages)) for item in items
            ):
                yield name
        elif _is_media(value, category != "other", messages, depth):
            yield name


def _is_used_image(value: Any, messages: Sequence[Message]) -> bool:
    return is_reference(value) and any(value in message["content"] for message in messages)


def is_container_image(value: Any) -> bool:
    """Return whether `value` names a container image, such as `python:3.14-slim`."""
    return isinstance(value, str) and bool(_CONTAINER_IMAGE.fullmatch(value[:256])) and not _MEDIA_PATH.search(value)


def _is_media(value: Any, may_be_path: bool, messages: Sequence[Message], depth: int) -> bool:
    """Return whether `value` is or contains media: encoded data, a decoded object, or a path if `may_be_path`."""
    if isinstance(value, str):
        if _ENCODED_MEDIA.match(value):
            return not _is_used_image(value, messages)
        is_path = may_be_path and _MEDIA_PATH.search(value) is not None
        return is_path and not any(value in message["content"] for message in messages)
    if isinstance(value, bytes | bytearray):
        return _MEDIA_SIGNATURE.match(value) is not None
    if isinstance(value, list | tuple):
        items = value[:_SAMPLED_ITEM_COUNT] if depth < _MAX_DEPTH else ()
        return any(_is_media(item, may_be_path, messages, depth + 1) for item in items)
    if isinstance(value, dict):
        if value.get("sampling_rate") and "array" in value:  # the Audio feature of `datasets`
            return True
        return depth < _MAX_DEPTH and next(_find_media_fields(value, messages, depth + 1), None) is not None
    library = type(value).__module__
    return library.startswith(("PIL.", "torchcodec", "decord", "datasets.features")) or getattr(value, "ndim", 0) > 2
