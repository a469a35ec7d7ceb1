"""Parses OpenAI API requests. A Responses request is first converted to a Chat Completions request."""

import json
from collections import OrderedDict
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import orjson
from pydantic import BaseModel, ConfigDict, Field

from rollforge.data.message_parser import require_image_data
from rollforge.data.messages import parse_messages
from rollforge.data.nemo_gym import add_tool_names
from rollforge.data.responses_items import convert_items_to_messages
from rollforge.data.tool_calls import parse_tool_schemas
from rollforge.errors import InputError
from rollforge.openai_api.http_errors import HttpError, parse_json_body, validate_body
from rollforge.types import Message, SamplingOverrides, ToolSchema

type Json = dict[str, Any]
Api = Literal["chat", "responses", "messages", "count_tokens"]
API_ROUTES: dict[str, Api] = {  # by path
    "/v1/chat/completions": "chat",
    "/v1/responses": "responses",
    "/v1/messages": "messages",
    "/v1/messages/count_tokens": "count_tokens",
    # Anthropic's clients append /v1 to a base URL, which for OpenAI's clients already ends in it.
    "/v1/v1/messages": "messages",
    "/v1/v1/messages/count_tokens": "count_tokens",
}
ANTHROPIC_APIS = ("messages", "count_tokens")
POLICY_NAME = "policy"  # the model name that a run reports; a request may specify any name
UNSUPPORTED_SAMPLING_FIELDS = (
    "frequency_penalty",
    "presence_penalty",
    "repetition_penalty",
    "logit_bias",
    "min_p",
    "top_logprobs",
    "repeat_penalty",
    "typical_p",
)
# Fields of OpenAI, vLLM and llama.cpp that constrain the output or change the prompt. None is implemented.
_UNSUPPORTED_CONSTRAINTS = (
    "functions",
    "function_call",
    "audio",
    "web_search_options",
    "moderation",
    "structured_outputs",
    "structural_tag",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "grammar",
    "json_schema",
    "min_tokens",
    "ignore_eos",
    "stop_token_ids",
    "include_stop_str_in_output",
    "allowed_token_ids",
    "bad_words",
    "use_beam_search",
    "truncate_prompt_tokens",
    "continue_final_message",
    "chat_template",
    "documents",
)
_NEUTRAL_VALUES = {"repetition_penalty": 1, "repeat_penalty": 1, "typical_p": 1}
# Opaque fields that a provider requires back: Gemini's thought signature, and OpenRouter's reasoning blocks.
_SIGNATURE_FIELDS = ("extra_content", "reasoning_details")

_MAX_STORED_BYTES = 64 << 20
_SAMPLING_EPSILON = 1e-5  # a lower temperature would overflow the logits, and is equivalent to greedy decoding


def make_context_length_error() -> HttpError:
    """Return the context overflow error. Agent libraries match its code, and NeMo Gym the phrase "context length"."""
    message = "The messages reach the model's maximum context length, so no tokens can be generated."
    return HttpError(400, message, "context_length_exceeded")


def build_model_entry(name: str) -> Json:
    """Return the `/v1/models` entry for the model `name`."""
    return {"id": name, "object": "model", "created": 0, "owned_by": "rollforge"}


class _ExtensibleModel(BaseModel):
    model_config = ConfigDict(extra="allow", allow_inf_nan=False, defer_build=True)


_TokenIds = Annotated[list[Annotated[int, Field(ge=0, lt=2**31)]], Field(min_length=1)] | None
_TokenLimit = Annotated[int, Field(ge=1)] | None
_StopString = Annotated[str, Field(min_length=1, max_length=256)]


class _Function(_ExtensibleModel):
    name: str
    arguments: str | Json | None = None


class _ToolCall(_ExtensibleModel):
    id: str | None = None
    function: _Function


class _Message(_ExtensibleModel):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | list[Json] | None = None
    name: str | None = None
    tool_calls: list[_ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning_content: str | None = None
    prompt_token_ids: _TokenIds = None
    generation_token_ids: _TokenIds = None
    generation_log_probs: list[float] | None = None


class _Request(_ExtensibleModel):
    model: str | None = None
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | Json | None = None
    parallel_tool_calls: bool | None = None
    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    thinking_token_budget: Annotated[int, Field(ge=1)] | None = None
    seed: int | None = None
    stream: bool | None = None
    metadata: Json | None = None
    chat_template_kwargs: Json | None = None


class ChatCompletionsBody(_Request):
    """The body of a Chat Completions request."""

    messages: Annotated[list[_Message], Field(min_length=1)]
    max_tokens: _TokenLimit = None
    max_completion_tokens: _TokenLimit = None
    n: Annotated[int, Field(ge=1, le=64)] | None = None
    stop: _StopString | Annotated[list[_StopString], Field(max_length=16)] | None = None
    response_format: Json | None = None
    stream_options: Json | None = None
    logprobs: bool | None = None


class ResponsesBody(_Request):
    """The body of a Responses request."""

    input: str | list[Json]
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = None
    max_output_tokens: _TokenLimit = None
    text: Json | None = None
    reasoning: Json | None = None


@dataclass(frozen=True)
class ChatRequest:
    """A parsed request for a policy. Assistant messages keep any token ids that the client sent back."""

    messages: list[Message]
    tools: list[ToolSchema]
    overrides: SamplingOverrides
    choice_count: int
    seed: int | None


def parse_chat_request(body: Json, validates_output: bool = False) -> ChatRequest:
    """Parse the Chat Completions `body`. Raise HttpError if it is invalid or uses an unsupported feature.

    A strict `response_format` requires `validates_output=True`, which means that the caller enforces it.
    """
    request = validate_body(ChatCompletionsBody, body)
    _check_supported_fields(body)
    _check_response_format(request.response_format or {"type": "text"}, validates_output)
    message_fields = [
        {name: value for name, value in message if name in _Message.model_fields} for message in request.messages
    ]
    for message, raw_message in zip(message_fields, body["messages"], strict=True):
        message |= {"content": message["content"] or "", "tool_calls": raw_message.get("tool_calls") or None}
    try:
        messages = add_tool_names(parse_messages(message_fields, "messages"))
        require_image_data(messages, "messages")
        tools = parse_tool_schemas(request.tools or [], "tools") if request.tool_choice != "none" else []
    except InputError as error:
        raise HttpError(422, str(error)) from None
    if not all(isinstance(tool["function"]["parameters"], dict) for tool in tools):
        raise HttpError(422, "tools: 'parameters' should be a JSON schema.")
    if format_instruction := _build_format_instruction(request.response_format or {}):
        messages[0] = messages[0] | {"content": f"{messages[0]['content']}\n\n{format_instruction}"}
    overrides = SamplingOverrides(
        max_new_tokens=request.max_completion_tokens or request.max_tokens,
        temperature=0 if request.temperature and request.temperature < _SAMPLING_EPSILON else request.temperature,
        top_p=None if request.top_p is None else max(request.top_p, _SAMPLING_EPSILON),
        top_k=None if request.top_k is None else max(request.top_k, 0),
        max_thinking_tokens=request.thinking_token_budget,
        stop_strings=(request.stop,) if isinstance(request.stop, str) else tuple(request.stop or ()),
        required_tool=get_required_tool(request.tool_choice, tools),
        single_tool_call=request.parallel_tool_calls is False,
        variables=request.chat_template_kwargs or {},
    )
    return ChatRequest(messages, tools, overrides, choice_count=request.n or 1, seed=request.seed)


def _check_supported_fields(body: Json) -> None:
    for name in (*UNSUPPORTED_SAMPLING_FIELDS, *_UNSUPPORTED_CONSTRAINTS):
        if body.get(name) and body[name] != _NEUTRAL_VALUES.get(name):
            raise HttpError(422, f"{name} is not supported. Remove it from the request.")
    for name, supported_value in (("modalities", ["text"]), ("add_generation_prompt", True)):
        if body.get(name) not in (None, supported_value):
            raise HttpError(422, f"{name} supports only {json.dumps(supported_value)}.")


def _check_response_format(response_format: Json, validates_output: bool) -> None:
    match response_format:
        case {"type": "text" | "json_object"}:
            pass
        case {"type": "json_schema", "json_schema": {"strict": True}} if not validates_output:
            raise HttpError(
                422,
                "A strict response_format is not supported in an episode, whose tokens are sampled without "
                "constraints. Set strict to false, which states the schema in the prompt.",
            )
        case {"type": "json_schema", "json_schema": dict(specification)} if "strict" not in response_format:
            if not isinstance(specification.get("strict"), bool | None):
                raise HttpError(422, "response_format.json_schema.strict should be true or false.")
        case _:
            raise HttpError(
                422,
                "response_format should have the type text, json_object or json_schema. The last needs a json_schema "
                "object, which holds schema and strict.",
            )


def get_signature_fields(record: Json) -> Json:
    """Return the fields of `record` (a message, tool call or item) that a provider requires in the next request."""
    return {name: record[name] for name in _SIGNATURE_FIELDS if record.get(name)}


def _build_format_instruction(response_format: Json) -> str:
    """Return the prompt text that requests `response_format`, or "" for unconstrained text."""
    match response_format:
        case {"type": "json_schema", "json_schema": {"schema": schema}}:
            return f"Answer with JSON alone, which fits this schema: {json.dumps(schema, ensure_ascii=False)}"
        case {"type": "json_object" | "json_schema"}:
            return "Answer with a JSON object alone."
    return ""


def get_required_tool(tool_choice: str | Json | None, tools: list[ToolSchema]) -> str | None:
    """Return the name of the tool that `tool_choice` requires, "" for any tool, or None if no call is required."""
    match tool_choice:
        case None | "none" | "auto":
            return None
        case "required" if tools:
            return ""
        case {"function": {"name": name}} if name in [tool["function"]["name"] for tool in tools]:
            return str(name)
    raise HttpError(
        422, "tool_choice should be none, auto, required (with a non-empty tools list) or a function in tools."
    )


class ResponseStore:
    """Stores conversations for `previous_response_id`. The oldest are evicted above `_MAX_STORED_BYTES`."""

    def __init__(self) -> None:
        self._items_by_response_id: OrderedDict[str, bytes] = OrderedDict()
        self._stored_bytes = 0

    def resolve_input_items(self, body: Json) -> list[Json]:
        """Return the items stored under the body's `previous_response_id`, followed by its `input` items."""
        request = validate_body(ResponsesBody, body)
        previous_items = []
        if response_id := request.previous_response_id:
            if response_id not in self._items_by_response_id:
                raise HttpError(400, "previous_response_id names no stored response.", "previous_response_not_found")
            previous_items = orjson.loads(self._items_by_response_id[response_id])
        if isinstance(request.input, str):
            return [*previous_items, {"role": "user", "content": request.input}]
        return previous_items + request.input

    def store_response(self, items: list[Json], response: Json) -> None:
        """Store the input `items` and the output of `response` under its id, unless its `store` field is false."""
        if response["store"]:
            self._items_by_response_id[response["id"]] = orjson.dumps(items + response["output"])
            self._stored_bytes += len(self._items_by_response_id[response["id"]])
        while self._stored_bytes > _MAX_STORED_BYTES:
            self._stored_bytes -= len(self._items_by_response_id.popitem(last=False)[1])


def convert_to_chat_body(body: Json, items: list[Json]) -> Json:
    """Convert the Responses request `body`, whose full input is `items`, to a Chat Completions body."""
    if name := next((name for name in ("background", "conversation", "prompt") if body.get(name)), None):
        raise HttpError(422, f"{name} is not supported. Remove it from the request.")
    if any(tool.get("type", "function") != "function" for tool in body.get("tools") or ()):
        raise HttpError(422, "tools: only functions are supported. Hosted tools, such as web search, are not run.")
    try:
        messages = convert_items_to_messages(items)
    except InputError as error:
        raise HttpError(422, f"input: {error}") from None
    except (AttributeError, KeyError, TypeError):
        raise HttpError(422, "input: an item lacks a required field, or has a field of the wrong type.") from None
    if instructions := body.get("instructions"):
        system_texts = [instructions]
        if messages and messages[0]["role"] == "system" and isinstance(messages[0]["content"], str):
            system_texts.append(messages.pop(0)["content"])  # many chat templates accept only one system message
        messages.insert(0, {"role": "system", "content": "\n\n".join(system_texts)})
    text_format = (body.get("text") or {}).get("format")
    metadata = body.get("metadata") or {}
    shared_fields = ("temperature", "top_p", "top_k", "thinking_token_budget", "seed", "stop", "chat_template_kwargs")
    chat_body = {
        name: body.get(name) for name in (*shared_fields, *UNSUPPORTED_SAMPLING_FIELDS, *_UNSUPPORTED_CONSTRAINTS)
    } | {
        "messages": messages,
        "max_tokens": body.get("max_output_tokens"),
        "reasoning_effort": (body.get("reasoning") or {}).get("effort"),
        "response_format": nest_fields_under_type(text_format)
        if isinstance(text_format, dict) and text_format.get("type") != "text"
        else None,
    }
    if tools := body.get("tools"):  # OpenAI rejects tool_choice and parallel_tool_calls without tools
        chat_body["tools"] = [nest_fields_under_type({"type": "function"} | tool) for tool in tools]
        chat_body["tool_choice"] = nest_fields_under_type(body.get("tool_choice"))
        chat_body["parallel_tool_calls"] = body.get("parallel_tool_calls")
    if variables := _parse_metadata_field(metadata, "chat_template_kwargs"):
        chat_body["chat_template_kwargs"] = variables
    chat_body |= _parse_metadata_field(metadata, "extra_body")
    return {name: value for name, value in chat_body.items() if value is not None and name != "n"}


def nest_fields_under_type(flat_object: Any) -> Any:
    """Convert a flat Responses object to Chat Completions format, which nests its fields under the type's name."""
    if not isinstance(flat_object, dict):
        return flat_object
    nested_fields = {name: value for name, value in flat_object.items() if name != "type" and value is not None}
    return {"type": flat_object.get("type")} | ({str(flat_object.get("type")): nested_fields} if nested_fields else {})


def _parse_metadata_field(metadata: Json, name: str) -> Json:
    """Parse the JSON object in `metadata[name]`, where NeMo Gym passes options that Responses has no field for."""
    if not isinstance(text := metadata.get(name) or "{}", str):
        raise HttpError(422, f"metadata.{name} is invalid: it should be the text of a JSON object.")
    return parse_json_body(text, f"metadata.{name}")
