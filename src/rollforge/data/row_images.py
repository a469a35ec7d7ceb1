"""Converts the images of a row to references and back, and puts its `image` or `images` field in messages."""

import re
import unicodedata
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import orjson

from rollforge.data.fields import Fields, format_ignore_hint, has_value
from rollforge.data.literals import decode_cell
from rollforge.data.media import find_media_key, is_container_image
from rollforge.errors import InputError, add_error_location
from rollforge.images.codec import is_pillow_image
from rollforge.images.parts import UNFILLED_IMAGE, convert_image_source, get_image_source, is_image_part
from rollforge.images.references import (
    find_message_references,
    is_image_path,
    is_reference,
    load_image,
    make_data_url,
    store_image,
    store_image_file,
    validate_image_count,
)
from rollforge.types import Message, Row
from rollforge.utils.text import normalize_name

type Converter = Callable[[Any], Any]

IMAGE_TAG = "<image>"  # marks an image's position in the texts of LLaVA, LLaMA-Factory and verl
_IMAGE_FIELDS = ("image", "images")
_MESSAGE_FIELD = re.compile(
    r"prompt|messages|conversations|history|context|input|chosen|rejected|completions?|responses_create_params"
)
_NESTED_KEYS = ("content", "value", "input", "output", "messages", "completion")
_SERIALIZED_IMAGE_PART = re.compile(r"""\s*[\[{].*["'](?:input_)?image(?:_url)?["']""", re.DOTALL)


def store_row_images[Fielded: Row](row: Fielded, directory: Path | None, is_permanent: bool = True) -> Fielded:
    """Return `row` with its images replaced by references. `is_permanent` is as in `ImageStore`.

    A path is relative to `directory`. If that is None, or the file does not exist, the path is kept: a `prepare` hook
    may replace it, and building the messages rejects it.
    """

    def store_source(source: Any) -> Any:
        if not is_image_path(source):
            return store_image(source, is_permanent)
        if directory is None or not (path := _find_file(directory, str(source))):
            return source
        return store_image_file(path)

    return _convert_row(row, store_source)


def embed_row_images[Fielded: Row](row: Fielded) -> Fielded:
    """Return `row` with its references replaced by data URLs, for sending it as JSON."""
    return _convert_row(row, lambda source: make_data_url(source) if is_reference(source) else source)


def load_row_images[Fielded: Row](row: Fielded) -> Fielded:
    """Return `row` with its references replaced by Pillow images, for the user's code."""
    return _convert_row(row, lambda source: load_image(source) if is_reference(source) else source)


def call_with_loaded_images(hook: Callable[[Fields], Row | None], row: Fields) -> Row:
    """Return the row that `hook` returns or modifies. It gets Pillow images. Unchanged ones keep their reference."""
    loaded_images: dict[int, tuple[Any, bytes, str]] = {}  # by id: the image, its pixels and its reference

    def load_source(source: Any) -> Any:
        if not is_reference(source):
            return source
        image = load_image(source)
        loaded_images[id(image)] = image, image.tobytes(), source
        return image

    def restore_source(source: Any) -> Any:
        image, pixels, reference = loaded_images.get(id(source), (None, b"", ""))
        return reference if image is not None and image.tobytes() == pixels else source

    loaded_row = _convert_row(row, load_source)
    result = hook(loaded_row)
    result = loaded_row if result is None else result
    return _convert_row(Fields(result), restore_source) if loaded_images else result


def _find_file(directory: Path, name: str) -> Path | None:
    """Return the file `name` in `directory`, or None. macOS matches composed and decomposed accents, so this does."""
    for candidate in (name, unicodedata.normalize("NFC", name), unicodedata.normalize("NFD", name)):
        with suppress(OSError, ValueError):  # the name is too long, or has a null character
            if (path := directory / candidate).is_file():
                return path
    return None


def _convert_row[Fielded: Row](row: Fielded, convert: Converter) -> Fielded:
    """Return a copy of `row` with `convert` applied to each image, or `row` itself if it certainly has none."""
    try:
        if b"mage" not in (serialized := orjson.dumps(row)) and b"MAGE" not in serialized:  # fast path
            return row
    except TypeError:  # it holds bytes or objects
        pass
    changes = {}
    for key, value in row.items():
        name = normalize_name(str(key))
        with add_error_location(f"field '{key}'"):
            if name in _IMAGE_FIELDS:
                changes[key] = _convert_image_field(value, convert)
            elif _MESSAGE_FIELD.fullmatch(name):
                is_serialized = isinstance(value, str) and _SERIALIZED_IMAGE_PART.match(value)
                messages = decode_cell(value) if is_serialized else value
                if (converted := _convert_parts(messages, convert)) is not messages:
                    changes[key] = converted
            elif is_pillow_image(value) or is_reference(value):
                changes[key] = convert(value)
    # A column that `columns` maps to one of those fields is the same object, and would be rejected as unread media.
    converted_by_id = {id(row[key]): converted for key, converted in changes.items()}
    for key, value in row.items():
        if key not in changes and id(value) in converted_by_id and find_media_key({key: value}):
            changes[key] = converted_by_id[id(value)]
    return type(row)(row | changes)


def _convert_image_field(value: Any, convert: Converter) -> Any:
    """Apply `convert` to each image in the value of `image` or `images`."""
    if isinstance(value, str) and value.startswith("[") and isinstance(items := decode_cell(value), list):
        value = items
    if isinstance(value, list | tuple):
        return [_convert_image_field(item, convert) for item in value]
    source = get_image_source(value)
    return convert(source) if _is_image_source(source) else value


def _is_image_source(source: Any) -> bool:
    return has_value(source) and not isinstance(source, int | float | list) and not is_container_image(source)


def _convert_parts(value: Any, convert: Converter, depth: int = 0) -> Any:
    """Apply `convert` to the image parts in the messages `value`. Return `value` itself if there are none."""
    if isinstance(value, list | tuple):
        items = [_convert_parts(item, convert, depth + 1) for item in value]
        return value if all(new is old for new, old in zip(items, value, strict=True)) else items
    if not isinstance(value, dict):
        return value
    if depth and "role" not in value and is_image_part(value):
        return convert_image_source(value, convert) if _is_image_source(get_image_source(value)) else value
    children = {key: _convert_parts(value[key], convert, depth + 1) for key in _NESTED_KEYS if key in value}
    return value if all(child is value[key] for key, child in children.items()) else value | children


def attach_row_images(messages: list[Message], row: Fields, location: str) -> list[Message]:
    """Return `messages` with the images of the row's `image` or `images` field.

    They fill the image parts that have no data, or else replace the `<image>` tags, or else start the first user
    message. Raise InputError if the counts differ.
    """
    has_image_field = row.has_any(*_IMAGE_FIELDS)
    references = _read_image_fields(row, location) if has_image_field else []
    if not references and not any(UNFILLED_IMAGE in message["content"] for message in messages):
        has_empty_field = has_image_field and not any(has_value(row.get(name)) for name in _IMAGE_FIELDS)
        prompt_texts = (message["content"] for message in messages if message["role"] != "assistant")
        if not (has_empty_field and any(IMAGE_TAG in text for text in prompt_texts)):
            return messages
    validate_image_count(len(references), location)
    for marker in (UNFILLED_IMAGE, IMAGE_TAG):
        marker_count = sum(message["content"].count(marker) for message in messages if message["role"] != "assistant")
        if marker_count and marker_count != len(references):
            description = f"{IMAGE_TAG} tags" if marker == IMAGE_TAG else "image parts without data"
            raise InputError(
                f"{location} has {marker_count} {description}, but {len(references)} images in 'image' or 'images'."
            )
        if marker_count:
            return _replace_markers(messages, marker, references)
    placed = find_message_references(messages)  # by a part, or by `{image}` in prompt_template
    prefix = "".join(reference for reference in references if reference not in placed)
    index = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if index is None:
        raise InputError(f"{location} has an image, but no user message to put it in.")
    return [
        *messages[:index],
        messages[index] | {"content": prefix + messages[index]["content"]},
        *messages[index + 1 :],
    ]


def _read_image_fields(row: Mapping[str, Any], location: str) -> list[str]:
    """Return the references of the images in `image` and `images`. If both are set, they must be equal."""
    references: list[str] = []
    for name in _IMAGE_FIELDS:
        try:
            value = _convert_image_field(row.get(name), store_image)
        except InputError as error:
            hint = f"To ignore that field in every row, give {format_ignore_hint(name)}."
            raise InputError(f"{location}, field '{name}': {error} {hint}") from error
        field_references = list(filter(is_reference, value if isinstance(value, list) else [value]))
        if references and field_references and references != field_references:
            raise InputError(f"{location} has both 'image' and 'images', and they differ. Put all in 'images'.")
        references = references or field_references
    return references


def _replace_markers(messages: Sequence[Message], marker: str, references: Sequence[str]) -> list[Message]:
    remaining = iter(references)
    return [
        message
        if message["role"] == "assistant"
        else message | {"content": re.sub(re.escape(marker), lambda _: next(remaining), message["content"])}
        for message in messages
    ]
