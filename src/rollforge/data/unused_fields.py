"""Rejects a row if a field that is intended as model input is missing from its messages."""

import json
import re
from collections.abc import Iterator, Sequence
from typing import Any

from rollforge.config.rollout import PromptSettings
from rollforge.data.fields import PLACEHOLDER, Fields, format_ignore_hint, has_value
from rollforge.data.literals import decode_cell, decode_list
from rollforge.data.message_parser import REASONING_KEYS
from rollforge.data.messages import QUESTION_FIELDS, SYSTEM_FIELDS
from rollforge.data.row_images import IMAGE_TAG
from rollforge.errors import InputError
from rollforge.images.references import REFERENCE
from rollforge.types import Message
from rollforge.utils.text import to_snake_case

_CONVERSATION_FIELDS = ("prompt", "messages", "conversations", "documents")
_PROMPT_PARTS = (*QUESTION_FIELDS, "query", "input", "context", "passage", "history", "options", "choices")
_PAIR_FIELDS = ("chosen", "preferred_output", "completions")
_COMPLETION_FIELDS = ("response", "output")
_CHECKED_FIELDS = (*_CONVERSATION_FIELDS, *SYSTEM_FIELDS, *_PROMPT_PARTS, *_COMPLETION_FIELDS, *REASONING_KEYS)
_TEXT_KEYS = ("content", "value", "text")
# Message keys that other formats use for tool calls, tool results or content, and that no parser here reads.
_UNREAD_KEY = re.compile(
    r"(function|tool)_(calls|uses?|invocations|responses?|results?)|calls|functions|parts|text|message|thoughts?"
)
_COMPARED_PREFIX_LENGTH = 40  # a task's prompt may hold a truncated copy of a field


def require_fields_used(
    row: Fields, messages: Sequence[Message], documents: Sequence[str], location: str, template: str | None
) -> None:
    """Raise InputError if the text of a model input field of `row` occurs in neither `messages` nor `documents`."""
    require_message_keys_read(messages, location)
    present = row.select_present(_CHECKED_FIELDS)
    if present == ("messages",) and not row.has_any(*_PAIR_FIELDS):
        return  # they are the conversation, or its prompt
    if present == ("prompt",) and messages and row["prompt"] == messages[0]["content"]:
        return
    expected = _list_expected_fields(row, messages, template)
    names = [name for name in present if name in expected and has_value(row[name])]
    if names == ["messages"] and not row.has_any(*_PAIR_FIELDS):
        return
    contents = [*documents, *(message["content"] for message in messages)]
    for name in names:
        for text in _iterate_texts(row[name], contents):
            if not _contains_text(text, contents, messages):
                raise InputError(
                    f"{location}, field '{name}' would not reach the model: {text.strip()[:40]!r} is not in the "
                    f"conversation. Add it there, as with --prompt-template, or give {format_ignore_hint(name)}."
                )


def require_message_keys_read(messages: Sequence[Message], location: str) -> None:
    """Raise InputError if `messages` have text, reasoning or tool calls under a key that is not passed to templates."""
    for message in messages:
        if len(message) > 2:
            _reject_ignored_keys(message, location)


def require_template_kwargs_applied(row: Fields, settings: PromptSettings, location: str) -> None:
    """Raise InputError if the row sets a template variable that `settings.chat_template_kwargs` does not."""
    variables = decode_cell(row.get("chat_template_kwargs"))
    if not has_value(variables):
        return
    if not isinstance(variables, dict):
        raise InputError(f"{location}, field 'chat_template_kwargs' should be an object.")
    # Arrow pads the variables that only other rows set, and exporters write unset ones as "" or [].
    variables = {name: value for name, value in variables.items() if has_value(value)}
    if any(settings.chat_template_kwargs.get(name) != value for name, value in variables.items()):
        raise InputError(
            f"{location} has chat_template_kwargs of its own, but a run has one set for all rows. Give "
            f"--chat-template-kwargs '{json.dumps(variables, default=str)[:200]}', or "
            f"{format_ignore_hint('chat_template_kwargs')}."
        )


def selects_fields(template: str | None) -> bool:
    """Return whether `template` is set and its placeholders are anything other than exactly `{prompt}`."""
    return template is not None and set(PLACEHOLDER.findall(template)) != {"prompt"}


def is_absent_from(value: Any, messages: Sequence[Message]) -> bool:
    """Return whether `value` contains non-empty strings, and the prefix of none of them occurs in `messages`."""
    contents = [message["content"] for message in messages]
    prefixes = [text.strip()[:_COMPARED_PREFIX_LENGTH] for text in _iterate_texts(value, contents) if text.strip()]
    return bool(prefixes) and not any(_contains_text(prefix, contents, messages) for prefix in prefixes)


def _reject_ignored_keys(message: Message, location: str) -> None:
    """Raise InputError if `message` has an unnamed tool call, or content under a key that the parser ignores."""
    if not all(call["function"]["name"].strip() for call in message.get("tool_calls", ())):
        raise InputError(f"{location}: a tool call's 'name' is empty.")
    has_reasoning = any(has_value(message.get(key)) for key in REASONING_KEYS)
    details = decode_list(message.get("reasoning_details"))  # OpenRouter's, which `reasoning` usually repeats
    if not has_reasoning and any(isinstance(detail, dict) and detail.get("text") for detail in details):
        raise InputError(f"{location}: a message has 'reasoning_details', which is not read. Put it in 'reasoning'.")
    for key, value in message.items():
        is_unread = key != "tool_calls" and _UNREAD_KEY.fullmatch(to_snake_case(str(key)))
        if is_unread and has_value(value) and value != message["content"]:
            raise InputError(
                f"{location}: a message has '{key}', which is not read. Put text in 'content', reasoning in "
                "'reasoning', calls in 'tool_calls', each result in a message whose role is 'tool', and tools in the "
                "row's 'tools'."
            )


def _list_expected_fields(row: Fields, messages: Sequence[Message], template: str | None) -> tuple[str, ...]:
    """Return the fields whose text must occur in the conversation, given the row's layout and the prompt template."""
    if selects_fields(template):
        return ()
    if not messages:
        return (*_CONVERSATION_FIELDS, *SYSTEM_FIELDS, *_PROMPT_PARTS, *_COMPLETION_FIELDS)
    if messages[-1]["role"] != "assistant":
        return (*_CONVERSATION_FIELDS, *_COMPLETION_FIELDS)
    # Beside full conversations, the other columns are the source material that the messages were written from.
    is_full_conversation = has_value(row.get("messages")) or isinstance(decode_cell(row.get("chosen")), list)
    if is_full_conversation and any(message["role"] == "user" for message in messages):
        return _CONVERSATION_FIELDS
    if row.has_any(*_PAIR_FIELDS):  # where `reasoning` is a judge's
        return (*_CONVERSATION_FIELDS, *_PROMPT_PARTS)
    return (*_CONVERSATION_FIELDS, *_PROMPT_PARTS, *REASONING_KEYS)


def _iterate_texts(value: Any, contents: Sequence[str]) -> Iterator[str]:
    """Yield the strings in `value`, recursing into lists, messages and content parts."""
    if isinstance(value, str) and not any(value in content for content in contents):
        value = decode_cell(value)
    if isinstance(value, str):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iterate_texts(item, contents)
    elif isinstance(value, dict) and not _is_tool_turn(value):
        is_message = "role" in value or "from" in value or "type" in value
        for key, child in value.items():
            if key in _TEXT_KEYS or not (is_message or value.keys() & _TEXT_KEYS):
                yield from _iterate_texts(child, contents)


def _is_tool_turn(message: dict[str, Any]) -> bool:
    """Return whether `message` is a tool call or result. The parser reformats these, so their text is not compared."""
    return message.get("role", message.get("from")) in ("function_call", "tool", "function", "observation")


def _contains_text(text: str, contents: Sequence[str], messages: Sequence[Message]) -> bool:
    """Return whether `text` occurs in `contents` or in the reasoning of `messages`, ignoring whitespace."""
    if any(text.strip() in content for content in contents):
        return True
    reasoning = (message.get("reasoning_content") or "" for message in messages)
    return _compact_text(text) in _compact_text("".join([*contents, *reasoning]))


def _compact_text(text: str) -> str:
    """Return `text` without whitespace, image references and the tags that they replace."""
    return "".join(REFERENCE.sub("", text).replace(IMAGE_TAG, "").split())
