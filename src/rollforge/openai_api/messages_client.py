"""Builds the fields of a request to an endpoint with Anthropic's Messages API, and parses its response."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollforge.images.parts import build_anthropic_content
from rollforge.openai_api.messages_writer import build_tool_use_block
from rollforge.openai_api.response_parser import Json, ProviderTurn, parse_chat_completion
from rollforge.types import Message, SamplingOverrides, ToolSchema

_INPUT_TOKEN_FIELDS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


def build_message_fields(messages: Sequence[Message], originals: Mapping[int, Sequence[Json]]) -> Json:
    """Return `system` and `messages`. `originals` has the blocks of the endpoint's earlier turns, by message index."""
    system_texts = []
    converted: list[Json] = []
    for index, message in enumerate(messages):
        if message["role"] == "system" and not converted:
            system_texts.append(message["content"])
            continue
        role = "user" if message["role"] == "tool" else message["role"]
        if not converted or converted[-1]["role"] != role:  # a turn's tool results must be in one message
            converted.append({"role": role, "content": []})
        converted[-1]["content"] += originals.get(index) or _build_blocks(message)
    return {"system": "\n\n".join(system_texts) or None, "messages": converted}


def build_tool_fields(tools: Sequence[ToolSchema], overrides: SamplingOverrides) -> Json:
    """Return `tools`, and `tool_choice` if `overrides` restricts the calls."""
    functions = [tool["function"] for tool in tools]
    declarations = [
        {
            "name": function["name"],
            "description": function["description"],
            "input_schema": {"type": "object"} | function["parameters"],
        }
        for function in functions
    ]
    choice: Json = {}
    if overrides.single_tool_call:
        choice = {"type": "auto", "disable_parallel_tool_use": True}
    if (name := overrides.required_tool) is not None:
        choice |= {"type": "tool", "name": name} if name else {"type": "any"}
    return {"tools": declarations, "tool_choice": choice or None}


def parse_message(body: Json) -> ProviderTurn:
    """Return a Messages response as a turn. Raise EpisodeError unless it is complete or reached a limit."""
    blocks = [{name: value for name, value in block.items() if value is not None} for block in body["content"]]
    message = {
        "content": "".join(block["text"] for block in blocks if block["type"] == "text"),
        "reasoning_content": "\n\n".join(block["thinking"] for block in blocks if block["type"] == "thinking"),
        "tool_calls": [
            {"id": block["id"], "function": {"name": block["name"], "arguments": block["input"]}}
            for block in blocks
            if block["type"] == "tool_use"
        ],
    }
    usage = body.get("usage") or {}
    prompt_tokens = sum(usage.get(name) or 0 for name in _INPUT_TOKEN_FIELDS)
    completion = {
        "choices": [
            {"message": message, "finish_reason": body["stop_reason"], "stop_reason": body.get("stop_sequence")}
        ],
        "usage": {"prompt_tokens": prompt_tokens, "completion_tokens": usage.get("output_tokens")},
    }
    # Thinking blocks must be sent back unchanged, and empty text blocks are rejected as input.
    original_blocks = [block for block in blocks if block["type"] != "text" or block["text"]]
    return replace(parse_chat_completion(completion), provider_items=original_blocks)


def _build_blocks(message: Message) -> list[Json]:
    """Return the blocks of `message`. Its reasoning is omitted, since a thinking block needs a valid signature."""
    content = build_anthropic_content(message["content"])
    if message["role"] == "tool":
        return [{"type": "tool_result", "tool_use_id": message.get("tool_call_id"), "content": content}]
    if isinstance(content, list):
        return content
    text_blocks = [{"type": "text", "text": message["content"]}] if message["content"] else []
    return text_blocks + [build_tool_use_block(call) for call in message.get("tool_calls", ())]
