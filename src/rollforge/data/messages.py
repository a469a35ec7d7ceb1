"""Builds a row's prompt: its messages, its system message and its tools."""

import re
from functools import lru_cache
from itertools import takewhile
from typing import Any

from rollforge.data.fields import (
    PLACEHOLDER,
    Fields,
    format_field_names,
    format_ignore_hint,
    get_nested_value,
    has_value,
    is_filled,
)
from rollforge.data.literals import decode_cell, decode_list
from rollforge.data.media import require_no_media_fields
from rollforge.data.message_parser import format_scalar, join_text
from rollforge.data.message_parser import parse_messages as parse_messages
from rollforge.data.row_images import attach_row_images
from rollforge.data.tool_calls import parse_tool_schemas
from rollforge.errors import InputError, suggest_closest_name
from rollforge.types import Message, ToolSchema
from rollforge.utils.text import normalize_name

SYSTEM_FIELDS = ("system", "system_prompt", "system_message")
QUESTION_FIELDS = ("question", "problem", "instruction")

_QUESTION_PARTS = ("context", "passage", "input", "options", "choices", "A")
_INSTRUCTION_PARTS = ("instruction", "input", "context")  # Alpaca's and Dolly's fields, in prompt order
_CONVERSATION_FIELDS = ("messages", "conversations", "chosen", "rejected")
_LAYOUT_FIELDS = ("prompt", "messages", "responses_create_params", "instruction", *SYSTEM_FIELDS)
_FUNCTION_FIELDS = ("functions", "function")
_NAME = re.compile(r"[\w ]+")
_TRAILING_LATEX_COMMAND = re.compile(r"\\[a-zA-Z]{2,}$")


def build_prompt_messages(row: Fields, location: str, system_prompt: str | None, template: str | None) -> list[Message]:
    """Return the row's prompt. A final assistant message is a prefill, which the model continues."""
    is_text_prompt = template is None and row.select_present(_LAYOUT_FIELDS) == ("prompt",)
    if is_text_prompt and isinstance(text := row["prompt"], str) and text[:1].isalnum():  # fast path
        messages = attach_row_images([{"role": "user", "content": text}], row, location)
        messages = apply_system_prompt(messages, system_prompt)
        require_no_media_fields(row, messages, location)
        return messages
    messages, field = _read_prompt(row, location, template)
    prefill = [_pop_prefill(messages, row, field, location)] if messages and messages[-1]["role"] == "assistant" else []
    if field == "prompt" and template is None and "messages" in row:
        _require_messages_in_prompt(messages, row, location)
    if "instruction" in row:
        messages = _join_instruction_parts(messages, row, location, template)
    if template is not None:
        question = messages.pop()["content"] if messages and messages[-1]["role"] == "user" else None
        values = row if question is None else Fields(row | {"prompt": question})
        messages.append({"role": "user", "content": _fill_template(template, values, location)})
    messages = add_system_message(attach_row_images(messages + prefill, row, location), row, location, system_prompt)
    require_no_media_fields(row, messages, location)
    return messages


def has_prompt(row: Fields) -> bool:
    """Return whether the row has a non-empty `prompt`, `messages` or `responses_create_params`."""
    names = ("prompt", "responses_create_params", "messages")
    return row.has_any(*names) and any(map(row.get, names))


def _read_prompt(row: Fields, location: str, template: str | None) -> tuple[list[Message], str | None]:
    """Return the prompt messages of `row` and the name of their field. The field is optional if `template` is set."""
    if (request := _get_request(row)) is not None:  # NeMo Gym
        if not isinstance(request, dict):
            raise InputError(f"{location}, field 'responses_create_params': it should be an object with 'input'.")
        messages = parse_messages(request.get("input"), f"{location}, field 'responses_create_params.input'")
        if instructions := str(request.get("instructions") or ""):
            system_texts = [messages.pop(0)["content"]] if messages[0]["role"] == "system" else []
            messages.insert(0, {"role": "system", "content": "\n\n".join([instructions, *system_texts])})
        return messages, "responses_create_params"
    field = _find_prompt_field(row)
    if field is None and template is None:
        field = _find_question_field(row, location)
    return ([], None) if field is None else (parse_messages(row[field], f"{location}, field '{field}'"), field)


def _find_prompt_field(row: Fields) -> str | None:
    """Return "prompt", "messages" or None. A non-empty field takes precedence, since table rows have every column."""
    for name in ("prompt", "messages"):
        if is_filled(value := row.get(name)) and value != []:
            return name
    return next((name for name in ("prompt", "messages") if row.get(name) is not None), None)


def _find_question_field(row: Fields, location: str) -> str:
    """Return the name of the question field of a `row` that has no prompt. Raise InputError if none exists."""
    questions = [name for name in QUESTION_FIELDS if is_filled(row.get(name))]
    questions = questions or [name for name in QUESTION_FIELDS if name in row][:1]
    joined_parts = _INSTRUCTION_PARTS if questions == ["instruction"] else ()
    parts = [name for name in _QUESTION_PARTS if name in row and name not in joined_parts]
    if len(questions) == 1 and not parts:
        return questions[0]
    names = [*questions, *parts] or [next((str(name)[:80] for name in row if isinstance(row[name], str)), "question")]
    example = "--prompt-template '" + " ".join(f"{{{name}}}" for name in names) + "'"
    if len(names) == 1:
        example = f"""--columns '{{"prompt": "{names[0]}"}}' or {example}"""
    raise InputError(
        f"{location} has no 'prompt' (its fields: {format_field_names(row)}). Name the fields that hold the "
        f"question, as in {example}."
    )


def _pop_prefill(messages: list[Message], row: Fields, field: str | None, location: str) -> Message:
    """Pop the final assistant message of `messages`. Raise InputError if it is a completion that leaks the answer."""
    prefill = messages.pop()
    is_conversation = any(name in row and row[name] == row[field or name] for name in _CONVERSATION_FIELDS)
    if is_conversation or prefill.get("tool_calls") or all(message["role"] == "system" for message in messages):
        raise InputError(f"{location}: the prompt ends with an assistant completion. End it with a user message.")
    return prefill


def _require_messages_in_prompt(prompt: list[Message], row: Fields, location: str) -> None:
    """Raise InputError if a message before the first completion in the row's `messages` is missing from `prompt`."""
    if not isinstance(value := decode_cell(row["messages"]), list):
        return
    if not any(isinstance(item, dict) and item.keys() & {"role", "from"} for item in value):
        return
    texts = [*(message["content"] for message in prompt), *(str(row.get(name)) for name in SYSTEM_FIELDS)]
    messages = parse_messages(value, f"{location}, field 'messages'")
    for message in takewhile(lambda message: message["role"] != "assistant", messages):
        if not any(message["content"].strip() in text for text in texts):
            raise InputError(
                f"{location} has both 'prompt' and 'messages', and they differ. Ignore one, as with "
                f"{format_ignore_hint('messages')}."
            )


def _join_instruction_parts(messages: list[Message], row: Fields, location: str, template: str | None) -> list[Message]:
    """If `messages` are one part of an Alpaca `row`, return its `history` and a user message that joins all parts."""
    placeholders = {normalize_name(name) for name in PLACEHOLDER.findall(template or "")}
    names = [name for name in _INSTRUCTION_PARTS if is_filled(row.get(name)) and name not in placeholders]
    parts = {name: format_scalar(row[name]) for name in names}
    is_part = len(messages) == 1 and messages[0]["content"] in parts.values()
    if is_part and (template is None or "prompt" in placeholders):
        for name, part in parts.items():
            if not isinstance(part, str):
                raise InputError(f"{location}, field '{name}' should be text, since it is part of the instruction.")
        content = "\n\n".join(dict.fromkeys(part for part in parts.values() if part.strip()))
        return [*_parse_history(row, location), {"role": "user", "content": content}]
    if "instruction" in placeholders and "input" in parts:
        raise InputError(
            f"{location}, field 'input' is part of the instruction, but prompt_template has no {{input}}. Add it, or "
            f"give {format_ignore_hint('input')}."
        )
    return messages


def _parse_history(row: Fields, location: str) -> list[Message]:
    """Return the earlier turns in `row["history"]`, a list of messages or of [user, assistant] text pairs."""
    if not has_value(history := decode_cell(row.get("history"))):
        return []
    if isinstance(history, list) and all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in history):
        roles = ("user", "assistant")
        history = [{"role": role, "content": text} for turn in history for role, text in zip(roles, turn, strict=True)]
    return parse_messages(history, f"{location}, field 'history'")


def add_system_message(messages: list[Message], row: Fields, location: str, default: str | None) -> list[Message]:
    """Return `messages` with the row's system field, or else `default`, as the system message if they have none."""
    if not row.has_any(*SYSTEM_FIELDS):
        return apply_system_prompt(messages, default)
    for name in SYSTEM_FIELDS:
        if not (text := _parse_system_text(row.get(name), f"{location}, field '{name}'")):
            continue
        messages = apply_system_prompt(messages, text)
        if not any(text.strip() in message["content"] for message in messages):
            raise InputError(
                f"{location} has a system message, and another in its field '{name}'. Merge them, or give "
                f"{format_ignore_hint(name)}."
            )
    return apply_system_prompt(messages, default)


def _parse_system_text(value: Any, location: str) -> str:
    """Return the text of a system field: a string, text parts or system messages. Return "" for any other data."""
    if not has_value(value):
        return ""
    items = decode_list(value)
    if all(isinstance(item, dict) and item.get("role") in ("system", "developer") for item in items):
        return "\n\n".join(message["content"] for message in parse_messages(items, location))
    if isinstance(value, list) and all(isinstance(item, str) for item in items):
        raise InputError(f"{location} is a list of texts. If it is the system message, join them. If not, rename it.")
    is_parts = isinstance(value, list) and all(isinstance(part, dict) for part in value)
    return join_text(value, location) if isinstance(value, str) or is_parts else ""


def _get_request(row: Fields) -> Any:
    """Return NeMo Gym's `responses_create_params`, decoded, or None if it is empty."""
    request = row.get("responses_create_params")
    return decode_cell(request) if is_filled(request) else None


def parse_row_tools(row: Fields, location: str) -> list[ToolSchema]:
    """Return the tools in `tools`, in NeMo Gym's request, or in OpenAI's older `functions` and BFCL's `function`."""
    if not row.has_any("tools", "responses_create_params", *_FUNCTION_FIELDS):
        return []
    if not has_value(tools := row.get("tools")):
        tools = request.get("tools") if isinstance(request := _get_request(row), dict) else None
    for name in _FUNCTION_FIELDS:  # without schemas, such a field is other data, such as source code
        functions = decode_list(row.get(name))
        if not tools and all(isinstance(item, dict) and {"name", "parameters"} <= item.keys() for item in functions):
            tools = functions
    return parse_tool_schemas(tools, f"{location}, field 'tools'") if tools else []


def apply_system_prompt(messages: list[Message], system_prompt: str | None) -> list[Message]:
    """Return `messages` with `system_prompt` prepended, unless it is None or they start with a system message."""
    if system_prompt is None or messages[0]["role"] == "system":
        return messages
    return [{"role": "system", "content": system_prompt}, *messages]


def _fill_template(template: str, row: Fields, location: str) -> str:
    r"""Return `template` with each `{field}` replaced by the row's value. Raise InputError for a missing field.

    Other braces are literal, so `\boxed{}` and JSON need no escaping. Substituted text is never scanned again.
    """
    prompt, parts = _parse_template(template)
    substituted_values = []
    for command, name, suffix in parts:
        if command and name in row:  # filling it in could put the answer in the prompt
            raise InputError(
                f"prompt_template has {command}{{{name}}}, and '{name}' is a field of {location}. To keep it as text, "
                f"write {command}{{ {name} }}. To fill the field in, write {command}{{{{{name}}}}}."
            )
        if not command and (value := _get_template_value(row, name)) is not None and value == value:
            text = str(format_scalar(value))
            substituted_values.append(text)
        elif command or not (name in row or _NAME.fullmatch(name) or _is_dotted_path(row, name)):
            text = f"{{{name}}}"  # LaTeX, as in \text{cm} or x^{a+b}
        else:
            raise InputError(
                f"{location} has no field '{name}' for prompt_template (its fields: {format_field_names(row)})."
                + suggest_closest_name(name, map(str, row))
            )
        prompt += text + suffix
    if not substituted_values:
        raise InputError("prompt_template names no field, so every task would be the same. Put {prompt} in it.")
    if not any(map(str.strip, substituted_values)):
        raise InputError(f"{location}: the fields of prompt_template are empty. Fill them in or remove the row.")
    return prompt


def _get_template_value(row: Fields, name: str) -> Any:
    try:
        return get_nested_value(row, name)
    except KeyError:
        return None


def _is_dotted_path(row: Fields, name: str) -> bool:
    column, _, path = name.partition(".")
    return column in row and _NAME.fullmatch(path.replace(".", "")) is not None


@lru_cache(maxsize=8)
def _parse_template(template: str) -> tuple[str, list[tuple[str, str, str]]]:
    """Return the text before the first placeholder, and each one's preceding LaTeX command, name and following text."""
    pieces = PLACEHOLDER.split(template)
    commands = ("".join(_TRAILING_LATEX_COMMAND.findall(prefix)) for prefix in pieces[:-1:2])
    return pieces[0], list(zip(commands, pieces[1::2], pieces[2::2], strict=True))
