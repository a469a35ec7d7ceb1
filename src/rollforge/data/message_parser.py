"""Parses chat messages in the formats of OpenAI, Anthropic, Mistral and ShareGPT into the Chat Completions form.

Every text, image, reasoning block and tool call of the input is in the result, or InputError is raised.
"""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rollforge.data.fields import has_value, is_filled
from rollforge.data.literals import exceeds_nesting_limit, parse_python_literal
from rollforge.data.loss_flags import FLAG_KEYS
from rollforge.data.media import find_media_key, make_unsupported_part_error, require_no_media_keys
from rollforge.data.responses_items import convert_dataset_item
from rollforge.data.rows import find_value_error
from rollforge.data.tool_calls import parse_tool_calls
from rollforge.errors import InputError, add_error_location, suggest_closest_name
from rollforge.images.parts import UNFILLED_IMAGE, get_image_source, is_image_part
from rollforge.images.references import store_image, validate_image_count
from rollforge.types import Message
from rollforge.utils.files import format_nesting_error
from rollforge.utils.text import format_as_text, to_snake_case

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")

_ROLES = ("system", "developer", "user", "assistant", "tool")
_ROLE_ALIASES = {"human": "user", "gpt": "assistant", "function": "tool", "observation": "tool"}
_KEY_ALIASES = {
    **{key: key for key in ("role", "content", "from", "value", "name", "type", "refusal", *REASONING_KEYS)},
    **{key: key for key in ("tool_calls", "tool_call_id", "function_call")},
    "tool_call": "tool_calls",
}
_TEXT_PARTS = (None, "text", "input_text", "output_text", "summary_text")
_REASONING_PARTS = ("thinking", "reasoning", "reasoning_text")
_PART_TYPE = re.compile(r"(?:input_|output_)?(?:text|image|audio|video|file|document)(?:_url)?")
_OBJECT_START = re.compile(r"""\s*+\[?\s*+\{\s*["'](\w+)""")
_MESSAGE_KEYS = ("role", "content", "type", "name", "tool_calls", "from", "value")
_ROLE_FIELD = re.compile(
    rf"""["'](?:role|from)["']\s*:\s*["'](?:{"|".join([*_ROLES, *_ROLE_ALIASES])})["']"""
    r"""|["'](?:from|type)["']\s*:\s*["']function_call["']""",
    re.IGNORECASE,
)
_IMAGE_SIZE_KEYS = ("min_pixels", "max_pixels", "resized_height", "resized_width")  # of qwen-vl-utils


def parse_messages(value: Any, location: str, role: str = "user") -> list[Message]:
    """Parse the field `value` as messages. A string that is not serialized messages becomes one message with `role`."""
    if isinstance(value, str) and value[:1].isalnum():  # fast path
        return [{"role": role, "content": value}]
    if isinstance(value, str) and _OBJECT_START.match(value) and _ROLE_FIELD.search(value):
        value = _deserialize_messages(value, location)
    if isinstance(value, dict) and {to_snake_case(str(key)) for key in value} & {"role", "from"}:
        value = [value]
    value = format_scalar(value)
    if isinstance(value, str) and value.strip():
        return [{"role": role, "content": value}]
    if isinstance(value, str) or (isinstance(value, list) and not value):
        raise InputError(f"{location} is empty. Fill it in or remove the row.")
    if not isinstance(value, list | tuple):
        raise InputError(f"{location} should be text or a list of chat messages, not {type(value).__name__}.")
    messages: list[Message] = []
    previous_type = None
    image_count = 0
    for message_number, item in enumerate(value, 1):
        if previous_type != "reasoning" and _is_canonical_message(item):
            messages.append({"role": item["role"], "content": item["content"]})
            previous_type = None
            continue
        item_type = item.get("type") if isinstance(item, dict) else None
        image_count += _count_image_parts(item)
        validate_image_count(image_count, location)  # before any is decoded
        for message in _parse_item(item, f"{location}, message {message_number}"):
            # In the Responses API, one assistant turn is a sequence of items: reasoning, a message, and calls.
            continues_turn = item_type == "function_call" or previous_type == "reasoning"
            if continues_turn and messages and messages[-1]["role"] == message["role"] == "assistant":
                messages[-1] = _merge_messages(messages[-1], message)
            else:
                messages.append(message)
        previous_type = item_type
    return messages


def format_scalar(value: Any) -> Any:
    """Return `value` as a string if it is a number or a boolean, and unchanged otherwise."""
    return format_as_text(value) if type(value) in (int, float, bool) and is_filled(value) else value


def _count_image_parts(value: Any) -> int:
    """Return the number of image parts in `value`, which is a message, a part or a list of them."""
    if isinstance(value, list):
        return sum(map(_count_image_parts, value))
    if not isinstance(value, dict):
        return 0
    return is_image_part(value) + _count_image_parts([value.get(key) for key in ("content", "value", "output")])


def _is_canonical_message(item: Any) -> bool:
    """Return whether `item` needs no conversion: it has only a standard role and text."""
    if type(item) is not dict or len(item) != 2:
        return False
    return type(item.get("content")) is str and item.get("role") in ("user", "assistant", "system", "tool")


def _deserialize_messages(text: str, location: str) -> Any:
    """Parse messages serialized as JSON or a Python literal. Return `text` unchanged if it is other data or prose."""
    if exceeds_nesting_limit(text):
        raise InputError(f"{location}: {format_nesting_error()}")
    try:
        value, end = json.JSONDecoder().raw_decode(text.strip())
        if end < len(text.strip()):
            return text
    except ValueError:
        try:
            value = parse_python_literal(text)
        except ValueError:
            if (opening := _OBJECT_START.match(text)) and opening[1].lower() not in _MESSAGE_KEYS:
                return text
            raise InputError(
                f"{location} looks like chat messages, but is not valid JSON. A spreadsheet may have truncated it."
            ) from None
    items = value if isinstance(value, list) else [value]
    if not any(isinstance(item, dict) and _is_message(item) for item in items):
        return text
    if error_message := find_value_error(value):
        raise InputError(f"{location}: {error_message}")
    return items


def _is_message(item: dict[str, Any]) -> bool:
    keys = {_KEY_ALIASES.get(to_snake_case(str(key))) for key in item}
    if "role" in keys and keys & {"content", "tool_calls", "function_call"}:
        return True
    return {"from", "value"} <= keys or (item.get("type") == "function_call" and "call_id" in item)


def _merge_messages(first: Message, second: Message) -> Message:
    """Return two consecutive assistant messages as one, with their content, reasoning and calls concatenated."""
    joined: Message = {
        key: first[key] + second[key] for key in ("content", "tool_calls") if key in first and key in second
    }
    if "reasoning_content" in first and "reasoning_content" in second:
        joined["reasoning_content"] = f"{first['reasoning_content']}\n{second['reasoning_content']}"
    return _sort_keys(first | second | joined)


def _sort_keys(message: Message) -> Message:
    """Return `message` with its keys in a fixed order, which keeps fingerprints stable, and without nulls.

    Nulls are removed because templates test for a key's presence.
    """
    other_keys = sorted(message.keys() - {"role", "content"}, key=str)
    return {key: message[key] for key in ("role", "content", *other_keys) if message[key] is not None}


def _parse_item(item: Any, location: str) -> Iterator[Message]:
    """Yield the messages parsed from `item`. An Anthropic user turn produces one message per tool result."""
    message = _convert_item(_normalize_keys(item, location), location) if isinstance(item, dict) else {}
    if "role" not in message:
        raise InputError(f'{location} should look like {{"role": "user", "content": "..."}}.')
    role = message["role"] = _parse_role(message["role"], location)
    calls = _pop_calls(message, location)
    content = format_scalar(message.get("content"))
    if role == "tool" and isinstance(content, list | dict) and not _is_part_list(content):
        result, content = content, json.dumps(content, ensure_ascii=False, default=str)
        require_no_media_keys({"content": content, "result": result}, location)
    if isinstance(content, list):
        parts = _parse_parts(content, location)
        yield from parts["tool_results"]
        content = "".join(parts["texts"])
        if role == "assistant" and any(map(is_image_part, message["content"])):
            raise InputError(f"{location}: an assistant's message has an image, but a model generates only text.")
        calls += parts["calls"]
        if reasoning := "".join(parts["reasoning"]):
            existing = message.get("reasoning_content") or reasoning
            message["reasoning_content"] = reasoning if existing == reasoning else f"{existing}\n{reasoning}"
        if parts["tool_results"] and not (content or calls or reasoning):
            return
    if isinstance(refusal := message.get("refusal"), str) and refusal and not content:
        content = message.pop("refusal")
    has_reasoning = any(has_value(message.get(key)) for key in REASONING_KEYS)
    if content is None and (calls or has_reasoning):
        content = ""
    if not isinstance(content, str):
        raise InputError(f"{location}: 'content' should be text or a list of parts.")
    if role != "assistant" and (calls or has_reasoning):
        raise InputError(f"{location}: a {role} message has tool calls or reasoning, which only the assistant's may.")
    for key in REASONING_KEYS:
        if has_value(message.get(key)) and not isinstance(message[key], str):
            message[key] = join_text(message[key], f"{location}, '{key}'")
    message["content"] = content
    require_no_media_keys(message, location)
    yield _sort_keys(message | {"tool_calls": calls} if calls else message)


def _pop_calls(message: Message, location: str) -> list[dict[str, Any]]:
    """Remove and return the calls under `tool_calls` and the older `function_call`, which may repeat one of them."""
    calls: list[dict[str, Any]] = []
    for key in ("tool_calls", "function_call"):
        if has_value(message.get(key)):
            functions = [call["function"] for call in calls]
            calls += [
                call for call in parse_tool_calls(message.pop(key), location) if call["function"] not in functions
            ]
        elif isinstance(message.get(key), str):  # an empty cell, which a template would iterate over
            del message[key]
    return calls


def _normalize_keys(item: dict[str, Any], location: str) -> Message:
    """Return `item` with canonical key names. Raise InputError if two non-empty keys have the same canonical name."""
    message: Message = {}
    for key, value in item.items():
        name = _KEY_ALIASES.get(to_snake_case(str(key)), key)
        if has_value(message.get(name)) and has_value(value):
            raise InputError(f"{location} has '{name}' twice, in two spellings. Remove one.")
        if name not in message or has_value(value):
            message[name] = value
    return message


def _convert_item(item: Message, location: str) -> Message:
    """Convert `item`, a ShareGPT turn or a Responses item, to a dict with Chat Completions message keys."""

    def omit_keys(*keys: str) -> Message:
        return {key: value for key, value in item.items() if key not in keys}

    if item.get("from") == "function_call" or item.get("role") == "function_call":
        calls = item.get("value", item.get("content"))
        return omit_keys("from", "value", "content") | {"role": "assistant", "tool_calls": calls or [None]}
    if "from" in item and "value" in item and item.get("role") is None:
        return omit_keys("from", "value") | {"role": item["from"], "content": item["value"]}
    if item.get("type") == "reasoning":
        reasoning = join_text(item.get("content") or item.get("summary") or "", location)
        return {"role": "assistant", "content": "", "reasoning_content": reasoning or None}
    if item.get("type") == "function_call" and not isinstance(item.get("name"), str):
        raise InputError(f"{location}: a function_call item needs a 'name'.")
    retained = {key: value for key, value in item.items() if key in ("tool_calls", *REASONING_KEYS) or _is_flag(key)}
    return retained | convert_dataset_item(item)


def _is_flag(key: str) -> bool:
    return to_snake_case(str(key)) in FLAG_KEYS


def _parse_role(value: Any, location: str) -> str:
    """Return the canonical role for `value`. Raise InputError if it is unknown."""
    role = str(value).strip().lower()
    role = _ROLE_ALIASES.get(role, role)
    if role not in _ROLES:
        raise InputError(
            f"{location}: role '{role}' is not one of {', '.join(_ROLES)}.{suggest_closest_name(role, _ROLES)}"
        )
    return "system" if role == "developer" else role  # many templates drop a role that they do not know


def _is_part_list(content: Any) -> bool:
    """Return whether a tool result is a list of content parts, as opposed to JSON data."""
    return isinstance(content, list) and all(
        isinstance(part, dict) and (part.keys() == {"text"} or _PART_TYPE.fullmatch(str(part.get("type"))))
        for part in content
    )


def _parse_parts(content: list[Any], location: str) -> dict[str, list[Any]]:
    """Return the `texts`, `reasoning`, `calls` and `tool_results` of a list of content parts."""
    parts: dict[str, list[Any]] = {"texts": [], "reasoning": [], "calls": [], "tool_results": []}
    for part in content:
        if not isinstance(part, dict):
            raise InputError(f'{location}: a part of \'content\' should look like {{"type": "text", "text": "..."}}.')
        part_type = part.get("type")
        if part_type in _REASONING_PARTS or (part_type in _TEXT_PARTS and part.get("thought") is True):
            text = part.get("thinking") or part.get("reasoning") or part.get("text") or ""
            parts["reasoning"].append(join_text(text, location))
        elif part_type == "refusal":
            parts["texts"].append(join_text(part.get("refusal"), location))
        elif part_type == "tool_use":
            parts["calls"] += parse_tool_calls(part, location)
        elif part_type == "tool_result":
            result = join_content(part.get("content") or "", location)
            parts["tool_results"].append(
                {"role": "tool", "content": result, "tool_call_id": part.get("tool_use_id") or ""}
            )
        else:
            parts["texts"].append(join_content([part], location))
        if any(_is_flag(key) and value is not None for key, value in part.items()):
            raise InputError(f"{location}: a part of 'content' has a loss flag. Set 'weight' on the message instead.")
    return parts


def join_content(value: Any, location: str) -> str:
    """Return `value` as `join_text` does, with a reference for each image part. It reads no file or URL."""
    if not isinstance(value, list):
        return join_text(value, location)
    pieces = []
    for part in value:
        if not (isinstance(part, dict) and is_image_part(part)):
            pieces.append(join_text([part], location))
        elif (source := get_image_source(part)) is None:
            pieces.append(UNFILLED_IMAGE)
        elif part.get("text"):
            raise InputError(f"{location}: an image part also has 'text'. Put that in a part of its own.")
        elif size_key := next((key for key in _IMAGE_SIZE_KEYS if part.get(key)), None):
            raise InputError(
                f"{location}: an image part has '{size_key}', but a run has one processor for all images. "
                "Remove it, and resize the image or give --processor-kwargs."
            )
        else:
            with add_error_location(location):
                pieces.append(store_image(source))
    return "".join(pieces)


def require_image_data(messages: Sequence[Message], location: str) -> None:
    """Raise InputError if one of `messages` had an image part without data, which no field of a row has supplied."""
    if any(UNFILLED_IMAGE in message["content"] for message in messages):
        raise InputError(f"{location}: an image part has no data. Give it a data URL, as its 'image_url'.")


def join_text(value: Any, location: str) -> str:
    """Return the string `value`, or its joined text parts. Raise InputError at `location` for other parts."""
    if isinstance(value, str):
        return value
    texts = []
    for part in value if isinstance(value, list) else [value]:
        if not isinstance(part, dict):
            raise make_unsupported_part_error(type(part).__name__, location)
        is_text = part.get("type") in (*_TEXT_PARTS, "reasoning_text") and isinstance(part.get("text"), str)
        if (media_key := find_media_key(part)) or not is_text:
            raise make_unsupported_part_error(str(media_key or part.get("type") or next(iter(part), ""))[:80], location)
        texts.append(part["text"])
    return "".join(texts)
