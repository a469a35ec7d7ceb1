"""A client for a model behind an endpoint, through Chat Completions, Responses or Anthropic's Messages."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any
from urllib.parse import urlsplit

from rollforge.data.responses_items import TOKEN_FIELDS, build_items_with_token_ids, flatten_tools
from rollforge.data.tool_calls import serialize_tool_arguments
from rollforge.errors import EpisodeError, InputError
from rollforge.images.parts import build_chat_content
from rollforge.openai_api import messages_client
from rollforge.openai_api.capabilities import TOKEN_LIMIT_FIELDS, AdaptiveRequest
from rollforge.openai_api.provider_errors import BadRequestError
from rollforge.openai_api.response_parser import (
    Json,
    ProviderTurn,
    get_token_fields,
    parse_chat_completion,
    parse_response,
)
from rollforge.openai_api.transport import Endpoint, get_token_limit_field
from rollforge.types import Message, SamplingOverrides, SamplingParams, ToolSchema, Turn
from rollforge.utils.text import find_first_substring

_MAX_STOP_STRINGS = 4  # OpenAI's and vLLM's limit; the others are applied to the response
_API_ROUTES = {  # the path and the response's parser
    "chat": ("/chat/completions", parse_chat_completion),
    "responses": ("/responses", parse_response),
    "messages": ("/messages", messages_client.parse_message),
}


@dataclass
class ChatClient:
    """Generates turns with the model `name` at `base_url`.

    `extra_body` overrides any field of a request, and a None value in it removes the field.
    """

    base_url: str
    name: str
    key: str | None = field(repr=False)
    timeout: float
    sampling: SamplingParams
    api: str = "chat"
    extra_body: dict[str, Any] = field(default_factory=dict)
    keeps_token_ids: bool = False  # copy the endpoint's token ids to each message, in NeMo Gym's fields
    requires_temperature: bool = False  # if the model rejects the temperature, raise instead of omitting it
    ignored_settings: set[str] = field(default_factory=set, init=False)  # settings that the model does not support

    async def generate_turn(
        self,
        messages: Sequence[Message],
        tools: Sequence[ToolSchema] = (),
        overrides: SamplingOverrides | None = None,
        *,
        seed: int | None = None,
        earlier_turns: Sequence[Turn] = (),
        is_prefilled: bool = False,
    ) -> Turn:
        """Return the model's next turn. Messages from `earlier_turns` are sent in the provider's original form.

        With `is_prefilled`, the turn continues the last message.
        """
        overrides = overrides or SamplingOverrides()
        stop_strings = self.sampling.stop_strings + overrides.stop_strings
        request: Json = {"model": self.name, "temperature": self.sampling.temperature}
        request |= {
            "top_p": self.sampling.top_p if self.sampling.top_p < 1 else None,
            "top_k": self.sampling.top_k or None,
            "thinking_token_budget": overrides.max_thinking_tokens,
        }
        request |= self._build_tool_fields(tools, overrides)
        max_new_tokens = min(overrides.max_new_tokens or self.sampling.max_new_tokens, self.sampling.max_new_tokens)
        originals = _match_provider_items(messages, earlier_turns)
        if self.api == "chat":
            request["messages"] = _build_chat_messages(messages, originals)
            request |= {"seed": seed, "stop": stop_strings[:_MAX_STOP_STRINGS] or None}
            if not any(self.extra_body.get(name) for name in TOKEN_LIMIT_FIELDS):
                request[get_token_limit_field(self.base_url)] = max_new_tokens
        elif self.api == "messages":
            request |= messages_client.build_message_fields(messages, originals)
            # Anthropic rejects a stop string of only whitespace, which is therefore applied to the response.
            request |= {"max_tokens": max_new_tokens, "stop_sequences": list(filter(str.strip, stop_strings)) or None}
            if isinstance(is_enabled := overrides.variables.get("enable_thinking"), bool):
                request["thinking"] = {"type": "adaptive" if is_enabled else "disabled"}
                overrides = replace(overrides, variables=_omit_keys(dict(overrides.variables), ["enable_thinking"]))
            if seed is not None:
                self.ignored_settings.add("seed")
        else:
            request |= {"input": _build_input_items(messages, originals), "max_output_tokens": max_new_tokens}
        if is_prefilled and self.api != "messages":  # Messages always continues a final assistant message
            await self._check_prefill_support(request)
            request |= {"continue_final_message": True, "add_generation_prompt": False}
        request |= self.extra_body
        if overrides.variables and self.extra_body.get("chat_template_kwargs", {}) is not None:
            request["chat_template_kwargs"] = {**request.get("chat_template_kwargs", {}), **overrides.variables}
        path, parse_body = _API_ROUTES[self.api]
        if self.api == "messages" and not urlsplit(self.base_url).path.endswith("/v1"):
            path = f"/v1{path}"  # by convention, the base URL of this API omits it
        body = await self._post_request(path, {name: value for name, value in request.items() if value is not None})
        try:
            turn = parse_body(body)
            if self.keeps_token_ids:
                choice = body["choices"][0] if self.api == "chat" else {"message": (body["output"] or [{}])[-1]}
                turn.message.update(get_token_fields(body, choice))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise EpisodeError(
                f"The response from {self.base_url}{path} does not match the API's schema ({error!r})."
            ) from None
        return _truncate_at_stop_string(turn, stop_strings)

    def _build_tool_fields(self, tools: Sequence[ToolSchema], overrides: SamplingOverrides) -> Json:
        if not tools:
            return {}
        if self.api == "messages":
            return messages_client.build_tool_fields(tools, overrides)
        fields: Json = {"tools": tools if self.api == "chat" else flatten_tools(tools)}
        if overrides.single_tool_call:
            fields["parallel_tool_calls"] = False
        if (name := overrides.required_tool) is not None:
            function = {"function": {"name": name}} if self.api == "chat" else {"name": name}
            fields["tool_choice"] = {"type": "function", **function} if name else "required"
        return fields

    async def _check_prefill_support(self, request: Json) -> None:
        """Raise InputError unless the endpoint rejects an invalid `continue_final_message`. Many ignore it."""
        capabilities = Endpoint.get_shared_instance(self.base_url, self.key, self.timeout).capabilities[self.name]
        if self.api == "chat" and not capabilities.supports_prefill:
            probe = {"model": self.name, "messages": request["messages"], get_token_limit_field(self.base_url): 1}
            try:
                await self._post_request("/chat/completions", probe | {"continue_final_message": "invalid"})
            except (InputError, BadRequestError) as error:
                if "continue_final_message" not in str(error):
                    raise
                capabilities.supports_prefill = True
        if not capabilities.supports_prefill:
            raise InputError(
                f"A task's prompt ends with an assistant message, which {self.base_url} cannot continue. That needs "
                "Chat Completions with continue_final_message, as in vLLM and `rollforge serve model`."
            )

    async def _post_request(self, path: str, request: Json) -> Any:
        endpoint = Endpoint.get_shared_instance(self.base_url, self.key, self.timeout)
        capabilities = endpoint.capabilities[self.name]
        adaptive_request = AdaptiveRequest(
            request,
            self.extra_body,
            capabilities,
            self.requires_temperature,
            requires_token_limit=self.api == "messages",
        )
        body = await endpoint.post_json(path, adaptive_request)
        self.ignored_settings |= adaptive_request.ignored_settings
        return body


def _omit_keys(message: Message, keys: Sequence[str]) -> Message:
    return {key: value for key, value in message.items() if key not in keys}


def _match_provider_items(messages: Sequence[Message], turns: Sequence[Turn]) -> dict[int, Sequence[Json]]:
    """Return the provider's original items by index in `messages`.

    An agent may send a turn's message back as a copy, so messages match by text and tool call ids, latest first.
    """
    candidates: dict[Any, list[Sequence[Json]]] = {}
    for turn in turns:
        if isinstance(turn, ProviderTurn) and turn.provider_items:
            candidates.setdefault(_get_match_key(turn.message), []).append(turn.provider_items)
    originals = {}
    for index in reversed(range(len(messages))):
        if messages[index]["role"] == "assistant" and (matches := candidates.get(_get_match_key(messages[index]))):
            originals[index] = matches.pop()
    return originals


def _get_match_key(message: Message) -> tuple[str, ...]:
    return (str(message["content"]), *(str(call["id"]) for call in message.get("tool_calls", ())))


def _build_chat_messages(messages: Sequence[Message], originals: Mapping[int, Sequence[Json]]) -> list[Message]:
    return [
        originals[index][0] | {name: message[name] for name in TOKEN_FIELDS if name in message}
        if index in originals
        else serialize_tool_arguments(_omit_keys(message, ["malformed_call"]))
        | {"content": build_chat_content(message["content"])}
        for index, message in enumerate(messages)
    ]


def _build_input_items(messages: Sequence[Message], originals: Mapping[int, Sequence[Json]]) -> list[Json]:
    return [
        item
        for index, message in enumerate(messages)
        for item in originals.get(index) or build_items_with_token_ids([message])
    ]


def _truncate_at_stop_string(turn: ProviderTurn, stop_strings: Sequence[str]) -> Turn:
    """Truncate `turn` at the first occurrence of any of `stop_strings`, which the endpoint may not have applied."""
    text = turn.message["content"]
    if (stop_string := find_first_substring(text, stop_strings)) is None:
        return turn
    message = _omit_keys(turn.message, ("tool_calls", *TOKEN_FIELDS)) | {"content": text.partition(stop_string)[0]}
    return replace(turn, message=message, stop_reason="stop", stop_string=stop_string, provider_items=())
