"""Parses and builds tool schemas and tool calls in the Chat Completions format, which messages use."""

import json
import re
from typing import Any

import orjson

from rollforge.data.literals import decode_cell, decode_list, exceeds_nesting_limit
from rollforge.errors import InputError
from rollforge.types import Message, ToolSchema
from rollforge.utils.arrow_nulls import ARGUMENT_KEYS, SCHEMA_KEYS, get_parameter_schema
from rollforge.utils.text import normalize_name

_CALL_METADATA = ("name", "id", "call_id", "type", "index", "status")
_RESULT_SCHEMA_KEY = re.compile("output|response|result|return", re.IGNORECASE)


def make_tool_call(call_id: str, name: str, arguments: Any) -> dict[str, Any]:
    """Return a Chat Completions tool call. Arguments that are not a serializable JSON object are kept as text."""
    if isinstance(arguments, str):
        arguments = parsed if isinstance(parsed := try_parse_json(arguments or "{}"), dict) else arguments
    elif not isinstance(arguments, dict):
        arguments = {} if arguments is None else json.dumps(arguments)
    if isinstance(arguments, dict) and not _can_store_arguments(arguments):
        arguments = json.dumps(arguments)
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_tool_calls(calls: Any, location: str) -> list[dict[str, Any]]:
    """Return a message's calls in the Chat Completions form. `calls` is a call, a list of calls, or JSON text."""
    parsed = []
    for call in decode_list(calls):
        function = decode_cell(call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise InputError(f"{location}: 'tool_calls' should be a list of calls, each with a function's name.")
        keys = [key for key, value in function.items() if key not in _CALL_METADATA and value not in (None, "", {})]
        argument_keys = [key for key in keys if normalize_name(str(key)) in ARGUMENT_KEYS]
        if keys and len(argument_keys) != 1:
            raise InputError(
                f"{location}: the call to {function['name']!r} has the keys {', '.join(map(str, keys))[:200]}. "
                "Put all of its arguments under 'arguments'."
            )
        arguments = function[argument_keys[0]] if keys else None
        parsed.append(make_tool_call(call.get("id") or call.get("call_id") or "", function["name"], arguments))
    return parsed


def try_parse_json(text: str) -> Any:
    """Return the JSON value in `text`, or None if it is invalid or nested deeper than MAX_NESTING_DEPTH."""
    try:
        return None if exceeds_nesting_limit(text) else json.loads(text)
    except ValueError:
        return None


def format_arguments(call: dict[str, Any]) -> str:
    """Return a call's arguments as JSON text."""
    arguments = call["function"]["arguments"]
    return arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)


def serialize_tool_arguments(message: Message) -> Message:
    """Return `message` with the arguments of each tool call as JSON text."""
    if "tool_calls" not in message:
        return message
    calls = [
        call | {"function": call["function"] | {"arguments": format_arguments(call)}} for call in message["tool_calls"]
    ]
    return message | {"tool_calls": calls}


def parse_tool_schemas(tools: Any, location: str) -> list[ToolSchema]:
    """Return `tools`, a list or its JSON text, as Chat Completions schemas. Raise InputError if one is invalid."""
    tools = decode_cell(tools)
    if isinstance(tools, list):
        tools = [decode_cell(tool) for tool in tools]
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f"{location} should be a list of tools, each an object with a name and parameters.")
    functions = [tool.get("function") or tool for tool in tools]
    names = [function.get("name") if isinstance(function, dict) else None for function in functions]
    if not all(isinstance(name, str) and name for name in names):
        raise InputError(f"{location}: every tool needs a 'name'. Hosted tools, such as web search, are not run.")
    for function in functions:
        _reject_unknown_schema_key(function, location)
    return [
        {
            "type": "function",
            "function": {
                "name": function["name"],
                "description": function.get("description") or "",
                "parameters": decode_cell(get_parameter_schema(function)) or {"type": "object", "properties": {}},
            },
        }
        for function in functions
    ]


def _reject_unknown_schema_key(function: dict[str, Any], location: str) -> None:
    """Raise InputError if the tool's parameters are under an unknown key, since it would be offered without them."""
    if any(function.get(key) is not None for key in SCHEMA_KEYS):
        return
    for key, value in function.items():
        is_schema = isinstance(value, dict) and (value if key == "properties" else value.get("properties"))
        if is_schema and not _RESULT_SCHEMA_KEY.search(str(key)):
            raise InputError(
                f"{location}: the tool {function['name']!r} has a schema under the unknown key {key!r}. "
                "Put the JSON schema of its arguments under 'parameters'."
            )


def _can_store_arguments(arguments: dict[str, Any]) -> bool:
    """Return False if `arguments` cannot be serialized: a lone surrogate, oversized int, NaN or deep nesting."""
    try:
        orjson.dumps([[[[[[[[arguments]]]]]]]])  # about their nesting depth in an episode record
        json.dumps(arguments, allow_nan=False, default=str)  # orjson would write NaN and infinity as null
    except (TypeError, ValueError):
        return False
    return True
