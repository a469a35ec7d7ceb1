"""Converts messages to and from the items of OpenAI's Responses API, and builds the parts of a response object."""

from collections.abc import Mapping, Sequence
from typing import Any

from rollforge.data.tool_calls import format_arguments, make_tool_call
from rollforge.errors import InputError
from rollforge.images.parts import build_responses_content
from rollforge.types import Message, TokenSequence, ToolSchema

# NeMo Gym's extension: an assistant message, or the last item of its turn, carries its tokens in these fields.
TOKEN_FIELDS = ("prompt_token_ids", "generation_token_ids", "generation_log_probs")


def build_token_fields(sequence: TokenSequence, span: slice) -> dict[str, Any]:
    """Return the TOKEN_FIELDS of the completion at the positions `span` of `sequence`.

    A trainer treats every completion id as sampled, so the prompt ids extend through any forced tokens.
    """
    forced_positions = (position for position in range(span.start, span.stop) if not sequence.trained[position])
    start = max(forced_positions, default=span.start - 1) + 1
    values = (sequence.token_ids[:start], sequence.token_ids[start : span.stop], sequence.logprobs[start : span.stop])
    return dict(zip(TOKEN_FIELDS, values, strict=True))


def convert_messages_to_items(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Convert messages to Responses items, with a separate item for each call and each tool result."""
    items = []
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool":
            output = {"call_id": message.get("tool_call_id"), "output": build_responses_content(message["content"])}
            items.append({"type": "function_call_output", **output})
        elif message["content"] or not calls:
            items.append({"role": message["role"], "content": build_responses_content(message["content"])})
        for call in calls:
            call_fields = {"call_id": call["id"], "name": call["function"]["name"], "arguments": format_arguments(call)}
            items.append({"type": "function_call", **call_fields})
    return items


def build_items_with_token_ids(messages: Sequence[Message]) -> list[dict[str, Any]]:
    """Convert `messages` to Responses items, with each message's token ids on its last item."""
    items: list[dict[str, Any]] = []
    for message in messages:
        items += convert_messages_to_items([message])
        items[-1] |= {name: message[name] for name in TOKEN_FIELDS if name in message}
    return items


def convert_items_to_messages(items: Sequence[dict[str, Any]]) -> list[Message]:
    """Convert the input items of a request to Chat Completions messages, with tool arguments unchanged.

    One turn's reasoning, text and tool calls merge into one message, which gets the token ids of its last item.

    Raises:
        InputError: An item has an unsupported type.
        AttributeError, KeyError, TypeError: An item lacks a required field, or has a field of the wrong type.
    """
    messages: list[Message] = []
    previous_type = None
    for item in items:
        item_type = item.get("type") or "message"
        is_assistant_item = item_type in ("reasoning", "function_call") or (
            item_type == "message" and item["role"] == "assistant"
        )
        is_same_turn = previous_type == "reasoning" or (
            previous_type is not None and "function_call" in (item_type, previous_type)
        )
        if not (is_assistant_item and is_same_turn):
            messages.append({"role": "assistant", "content": ""})
        message = messages[-1]
        previous_type = item_type if is_assistant_item and TOKEN_FIELDS[0] not in item else None
        if item_type == "message":
            message |= {
                "role": item["role"].replace("developer", "system"),
                "content": _convert_content(item["content"]),
            }
        elif item_type == "reasoning":
            message["reasoning_content"] = "".join(part["text"] for part in item.get("content") or item["summary"])
        elif item_type == "function_call":
            function = {"name": item["name"], "arguments": item["arguments"]}
            call = {"id": item["call_id"], "type": "function", "function": function}
            if item.get("extra_content"):
                call["extra_content"] = item["extra_content"]
            message.setdefault("tool_calls", []).append(call)
        elif item_type == "function_call_output":
            message |= {"role": "tool", "tool_call_id": item["call_id"], "content": _convert_content(item["output"])}
        else:
            raise InputError("only messages, reasoning, function calls and their outputs are supported.")
        message |= {name: item[name] for name in (*TOKEN_FIELDS, "reasoning_details") if item.get(name) is not None}
    return messages


def _convert_content(content: Any) -> Any:
    """Convert Responses content to Chat Completions content: a string, or a list of parts if it has an image."""
    if isinstance(content, str):
        return content
    parts: list[dict[str, Any]] = []
    for part in content:
        if part.get("type") == "input_image":
            parts.append({"type": "image_url", "image_url": {"url": part["image_url"]}})
        else:
            parts.append({"type": "text", "text": part["refusal"] if part.get("type") == "refusal" else part["text"]})
    return "".join(part["text"] for part in parts) if all("text" in part for part in parts) else parts


def convert_dataset_item(item: dict[str, Any]) -> Message:
    """Return one item of a dataset as a message, or unchanged if it is not a message, call or call output item.

    Unlike `convert_items_to_messages`, this tolerates missing fields, and leaves the content for the caller to parse.
    """
    match item.get("type"):
        case "function_call":
            call = make_tool_call(str(item.get("call_id")), str(item.get("name")), item.get("arguments"))
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        case "function_call_output":
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": item.get("output")}
        case "message":
            return {"role": item.get("role", "assistant"), "content": item.get("content")}
    return item


def flatten_tools(tools: Sequence[ToolSchema]) -> list[dict[str, Any]]:
    """Convert Chat Completions tool schemas to the Responses API's flat format."""
    return [{"type": "function", **tool["function"], "strict": False} for tool in tools]


def build_usage(prompt_tokens: int, sampled_tokens: int) -> dict[str, Any]:
    """Return the Responses API's `usage` object for `prompt_tokens` and `sampled_tokens`."""
    return {
        "input_tokens": prompt_tokens,
        "output_tokens": sampled_tokens,
        "total_tokens": prompt_tokens + sampled_tokens,
        "input_tokens_details": {"cached_tokens": 0, "cache_write_tokens": 0},
        "output_tokens_details": {"reasoning_tokens": 0},
    }


def build_response_object(
    response_id: str, created_at: int, model: str, output: list[dict[str, Any]], request: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the Responses API object for `request` with the `output` items. `status` and `usage` are omitted."""
    return {
        "id": response_id,
        "object": "response",
        "created_at": created_at,
        "model": model,
        "output": output,
        "parallel_tool_calls": request.get("parallel_tool_calls") is not False,
        "tool_choice": request.get("tool_choice") or "auto",
        "tools": request.get("tools") or [],
    }
