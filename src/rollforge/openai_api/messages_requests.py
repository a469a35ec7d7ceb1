"""Converts a request to Anthropic's Messages API to a Chat Completions request, which is then parsed as usual."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field

from rollforge.data.message_parser import join_content, join_text, parse_messages
from rollforge.data.responses_items import TOKEN_FIELDS
from rollforge.data.tool_calls import serialize_tool_arguments
from rollforge.errors import InputError
from rollforge.images.parts import build_chat_content
from rollforge.openai_api.http_errors import HttpError, validate_body
from rollforge.openai_api.requests import Json, get_signature_fields

INVALID_INPUT_KEY = "INVALID_JSON"  # a tool's input must be an object, so other text is wrapped under this key
_UNSUPPORTED_FIELDS = ("container", "mcp_servers")
_COPIED_FIELDS = ("max_tokens", "temperature", "top_p", "top_k", "chat_template_kwargs")


class _ExtensibleModel(BaseModel):
    model_config = ConfigDict(extra="allow", defer_build=True)


class _Message(_ExtensibleModel):
    role: Literal["user", "assistant", "system"]
    content: str | list[Json]


class _Tool(_ExtensibleModel):
    name: str
    type: str | None = None
    description: str | None = None
    input_schema: Json | None = None
    input_examples: list[Json] | None = None
    strict: bool | None = None


class _ToolChoice(_ExtensibleModel):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(_ExtensibleModel):
    type: str


class _OutputFormat(_ExtensibleModel):
    type: Literal["json_schema"]
    json_schema: Json = Field(alias="schema")


class _OutputConfig(_ExtensibleModel):
    effort: str | None = None
    format: _OutputFormat | None = None


class _ContextManagement(_ExtensibleModel):
    edits: list[Json] = []


class MessagesBody(_ExtensibleModel):
    """The body of a Messages request. The sampling fields are validated after the conversion."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    model: str | None = None
    max_tokens: int | None = None
    system: str | list[Json] | None = None
    stop_sequences: list[str] | None = None
    stream: bool | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _OutputConfig | None = None
    context_management: _ContextManagement | None = None
    chat_template_kwargs: Json | None = None


def convert_messages_body(body: Json) -> Json:
    """Convert a Messages body to a Chat Completions body. Raise HttpError if it is invalid or unsupported."""
    request = validate_body(MessagesBody, body)
    if name := next((name for name in _UNSUPPORTED_FIELDS if body.get(name)), None):
        raise HttpError(422, f"{name} is not supported. Remove it from the request.")
    for edit in request.context_management.edits if request.context_management else ():
        if not str(edit.get("type")).startswith("clear_thinking"):  # the chat template decides which reasoning stays
            raise HttpError(422, f"context_management: the edit {edit.get('type')} is not supported.")
    try:
        messages = _convert_messages(request)
    except InputError as error:
        raise HttpError(422, str(error)) from None
    chat_body: Json = {name: body.get(name) for name in _COPIED_FIELDS}
    chat_body |= {"messages": messages, "stop": request.stop_sequences or None} | _convert_tool_fields(request)
    if request.messages[-1].role == "assistant":  # a prefill
        chat_body |= {"continue_final_message": True, "add_generation_prompt": False}
    if request.thinking:
        is_enabled = request.thinking.type != "disabled"
        chat_body["chat_template_kwargs"] = {"enable_thinking": is_enabled} | (request.chat_template_kwargs or {})
    if output_config := request.output_config:
        chat_body["reasoning_effort"] = output_config.effort
        if output_config.format:
            specification = {"name": "output", "schema": output_config.format.json_schema, "strict": True}
            chat_body["response_format"] = {"type": "json_schema", "json_schema": specification}
    return {name: value for name, value in chat_body.items() if value is not None}


def _convert_tool_fields(request: MessagesBody) -> Json:
    tools = []
    for index, tool in enumerate(request.tools or ()):
        if tool.type not in (None, "custom") or tool.input_schema is None:
            raise HttpError(422, f"tools.{index}: only custom tools with an input_schema are supported.")
        if tool.input_examples:
            raise HttpError(422, f"tools.{index}: input_examples is not supported. Put them in the description.")
        function: Json = {"name": tool.name, "description": tool.description or "", "parameters": tool.input_schema}
        tools.append({"type": "function", "function": function | ({"strict": True} if tool.strict else {})})
    fields: Json = {"tools": tools or None}
    choice = request.tool_choice
    if choice and (tools or choice.type in ("any", "tool")):  # OpenAI rejects auto and none without tools
        named_choice = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = {"auto": "auto", "none": "none", "any": "required", "tool": named_choice}[choice.type]
        if choice.disable_parallel_tool_use:
            fields["parallel_tool_calls"] = False
    return fields


def _convert_messages(request: MessagesBody) -> list[Json]:
    """Return the conversation in Chat Completions format. It is parsed like Anthropic messages in a data set."""
    messages: list[Json] = []
    if request.system:
        system_blocks = [request.system] if isinstance(request.system, str) else request.system
        system_text = "\n\n".join(join_text(block, "system") for block in system_blocks)
        messages.append({"role": "system", "content": system_text})
    signatures_by_call_id = {}
    items = []
    for message in request.messages:
        item: Json = {"role": message.role, "content": message.content}
        if not isinstance(message.content, str):
            item["content"] = [_normalize_block(block) for block in message.content]
            for block in message.content:
                item |= {name: block[name] for name in TOKEN_FIELDS if name in block}
                signatures_by_call_id[str(block.get("id"))] = get_signature_fields(block)
        items.append(item)
    for parsed_message in parse_messages(items, "messages"):
        for call in parsed_message.get("tool_calls", ()):
            call |= signatures_by_call_id.get(str(call["id"]), {})
        content = build_chat_content(parsed_message["content"])
        messages.append(serialize_tool_arguments(parsed_message) | {"content": content})
    return messages


def _normalize_block(block: Json) -> Json:
    """Return a call without its metadata, or an error result with that stated in its text. Other blocks are kept."""
    if block.get("type") == "tool_use":
        arguments = block.get("input")
        if isinstance(arguments, dict) and arguments.keys() == {INVALID_INPUT_KEY}:
            arguments = arguments[INVALID_INPUT_KEY]
        return {"type": "tool_use", "id": block.get("id"), "name": block.get("name"), "input": arguments}
    if block.get("type") == "tool_result" and block.get("is_error"):  # chat templates have no such flag
        text = join_content(block.get("content") or "", "messages")
        return block | {"content": text if text.startswith("Error") else f"Error: {text}"}
    return block
