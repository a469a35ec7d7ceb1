"""Converts stored messages to the text that the page shows. A search reads the same text, so every match is visible."""

import json
from collections.abc import Iterator
from typing import Any, Literal, NotRequired, TypedDict

import orjson

from rollforge.images.references import REFERENCE, get_image_hash, split_content
from rollforge.types import Message

_UNSEARCHED_FIELDS = ("role", "id", "type", "tool_call_id")
_MAX_INLINE_JSON_LENGTH = 80
_IMAGE_TEXT = "[image]"


class TextBlock(TypedDict):
    """One displayed part of a message: its content, a tool call or another field."""

    text: str
    type: NotRequired[Literal["call", "field"]]  # absent for a message's content
    label: NotRequired[str]  # a field's name
    is_json: NotRequired[bool]
    image: NotRequired[str]  # the hash of an image, which the page shows in place of `text`


def format_message(message: Message) -> list[TextBlock]:
    """Return the message's text blocks: its extra fields such as reasoning, then its content, then its tool calls."""
    blocks: list[TextBlock] = [
        {**_make_block(value), "type": "field", "label": name}
        for name, value in message.items()
        if value and name not in (*_UNSEARCHED_FIELDS, "content", "tool_calls")
    ]
    if isinstance(message.get("content"), str):
        blocks += split_content(message["content"], _make_block, _make_image_block)
    elif message.get("content") not in (None, []):
        blocks.append(_make_block(message["content"]))
    for call in message.get("tool_calls") or ():
        function = call.get("function") or {}
        text = f"{_format_value(function.get('name', ''))}({_format_value(function.get('arguments', {}))})"
        blocks.append(TextBlock(text=text, type="call", is_json=True))
    return blocks


def get_json_encodings(text: str) -> list[str]:
    """Return the possible JSON encodings of `text`: verbatim, escaped, and with or without a space after a key."""
    compact = text.replace('": ', '":').replace(', "', ',"')
    return [text, json.dumps(text, ensure_ascii=False)[1:-1], compact, compact.replace('":', '": ')]


def iterate_values(message: Message) -> Iterator[str]:
    """Yield the scalars in `message` without their keys, for a preview."""
    yield from _iterate_scalars(
        [value for name, value in message.items() if name not in (*_UNSEARCHED_FIELDS, "tool_calls")]
    )
    yield from _iterate_scalars([call.get("function") for call in message.get("tool_calls") or ()])


def _iterate_scalars(value: object) -> Iterator[str]:
    if isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _iterate_scalars(item)
    elif value is not None:
        yield REFERENCE.sub(_IMAGE_TEXT, _format_value(value))


def _make_block(value: object) -> TextBlock:
    return TextBlock(text=value) if isinstance(value, str) else TextBlock(text=_format_value(value), is_json=True)


def _make_image_block(reference: str) -> TextBlock:
    return TextBlock(text=_IMAGE_TEXT, image=get_image_hash(reference))


def _format_value(value: Any) -> str:
    if isinstance(value, str):
        return value
    text = orjson.dumps(value).decode()
    return text if len(text) <= _MAX_INLINE_JSON_LENGTH else orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
