"""Forwards requests to an upstream endpoint that supports only Chat Completions. Retries are left to the client."""

from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import orjson

from rollforge.chat.partial_text import get_stable_prefix
from rollforge.errors import EpisodeError
from rollforge.openai_api.constraints import INVALID_OUTPUT_CODE
from rollforge.openai_api.http_errors import HttpError, validate_body
from rollforge.openai_api.provider_errors import ContentFilterError, ProviderError, decode_error_body, parse_error
from rollforge.openai_api.requests import ChatCompletionsBody, Json, get_signature_fields
from rollforge.openai_api.response_parser import get_reasoning, get_token_fields, parse_chat_completion
from rollforge.openai_api.transport import (
    Endpoint,
    get_token_limit_field,
    iter_sse_events,
    read_response_body,
    redact_key,
)
from rollforge.serve.middleware import log_internal_error
from rollforge.serve.model.local_backend import ProgressCallback
from rollforge.types import Message, Turn

# Forwarded to the client, as are moderation and invalid-output errors. Any other status indicates a problem with this
# server's settings or with the endpoint.
_FORWARDED_STATUSES = (400, 402, 413, 422, 429)


@dataclass(frozen=True)
class ProxyBackend:
    """Forwards requests to the model `name` at `base_url`. `extra_body` adds defaults, and None removes a field."""

    name: str
    base_url: str
    key: str | None = field(repr=False)
    timeout: float
    extra_body: Json

    async def forward_request(self, chat_body: Json) -> Json:
        """Return the endpoint's response body, with any token ids also copied to NeMo Gym's fields."""
        async with self._open_response(chat_body, is_streaming=False) as response:
            content = await read_response_body(response)
            response_body: Json = orjson.loads(content)
            if provider_error := parse_error(200, response_body):
                raise self._convert_error(provider_error, content)
            for choice in response_body["choices"]:
                choice["message"] |= get_token_fields(response_body, choice)
        return response_body

    async def stream_chunks(self, chat_body: Json, accumulator: "StreamAccumulator") -> AsyncGenerator[Json]:
        """Yield the endpoint's stream chunks, after adding each to `accumulator`."""
        async with self._open_response(chat_body, is_streaming=True) as response:
            async for chunk in iter_sse_events(response):
                if provider_error := parse_error(200, chunk):
                    raise self._convert_error(provider_error, orjson.dumps(chunk))
                accumulator.add_chunk(chunk)
                yield chunk
            if not accumulator.is_finished:
                raise EpisodeError("the stream ended without a finish_reason")

    async def generate_turns(self, chat_body: Json, on_progress: ProgressCallback | None) -> list[Turn]:
        """Return the endpoint's first choice as a list of one turn. The request is streamed if `on_progress` is set."""
        if on_progress:
            accumulator = StreamAccumulator()
            async for _ in self.stream_chunks(chat_body | {"stream_options": {"include_usage": True}}, accumulator):
                on_progress(0, accumulator.get_partial_message)
            response_body = accumulator.build_response()
        else:
            response_body = await self.forward_request(chat_body)
        try:
            turn = parse_chat_completion(response_body)
            (original,) = turn.provider_items
            turn.message.update(
                get_token_fields(response_body, response_body["choices"][0]) | get_signature_fields(original)
            )
            for call, original_call in zip(
                turn.message.get("tool_calls", ()), original.get("tool_calls", ()), strict=True
            ):
                call.update(get_signature_fields(original_call))
        except (EpisodeError, AttributeError, LookupError, TypeError, ValueError) as error:
            if isinstance(error, ContentFilterError):  # a client would repeat the request after a 502
                raise HttpError(400, str(error), "content_filter") from None
            raise HttpError(
                502, log_internal_error(f"The response from {self.base_url} is invalid: {error!r}")
            ) from None
        return [turn]

    @asynccontextmanager
    async def _open_response(self, chat_body: Json, is_streaming: bool) -> AsyncIterator[aiohttp.ClientResponse]:
        """POST `chat_body` and yield the HTTP 200 response. Convert failures, also while it is read, to HttpError."""
        validate_body(ChatCompletionsBody, chat_body)
        payload = self.extra_body | chat_body | {"model": self.name, "stream": is_streaming}
        for name in [name for name, value in self.extra_body.items() if value is None]:
            del payload[name]
        if "max_tokens" in payload:
            payload[get_token_limit_field(self.base_url)] = payload.pop("max_tokens")
        endpoint = Endpoint.get_shared_instance(self.base_url, self.key, self.timeout)
        try:
            async with endpoint.open_request("/chat/completions", orjson.dumps(payload)) as response:
                if response.status != 200:
                    content = await read_response_body(response)
                    provider_error = parse_error(response.status, decode_error_body(content))
                    assert provider_error
                    raise self._convert_error(provider_error, content)
                yield response
        except (
            aiohttp.ClientError,
            TimeoutError,
            EpisodeError,
            AttributeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            cause = endpoint.redact_text(f"{self.base_url} returned no valid response. {type(error).__name__}: {error}")
            raise HttpError(502, log_internal_error(cause)) from None

    def _convert_error(self, error: ProviderError, content: bytes) -> Exception:
        """Convert the endpoint's `error` to an HttpError to forward to the client, or to an EpisodeError to log."""
        if error.status not in _FORWARDED_STATUSES and not (error.is_moderation or error.is_invalid_output):
            return EpisodeError(f"HTTP {error.status}: {redact_key(content.decode(errors='replace'), self.key)[:500]}")
        message = redact_key(_extract_error_message(decode_error_body(content)), self.key)[:500]
        if error.is_invalid_output:
            return HttpError(422, message, INVALID_OUTPUT_CODE)
        if error.is_moderation:
            return HttpError(error.status, message, "content_filter")
        return HttpError(error.status, message, "context_length_exceeded" if error.is_context_overflow else None)


def _extract_error_message(body: Any) -> str:
    match body:
        case {"error": {"message": str(text)}} | {"error": str(text)} | {"message": str(text)} | {"detail": str(text)}:
            return text
        case [first, *_]:
            return _extract_error_message(first)
    return "The upstream endpoint rejected the request."


class StreamAccumulator:
    """Merges the chunks of a Chat Completions stream into a response body."""

    def __init__(self) -> None:
        self._response_fields: Json = {}
        self._choices: dict[int, Json] = {}

    @property
    def is_finished(self) -> bool:
        """Whether every choice has a `finish_reason`."""
        return bool(self._choices) and all("finish_reason" in choice for choice in self._choices.values())

    def add_chunk(self, chunk: Json) -> None:
        """Merge `chunk`. If it finishes a choice, add that choice's token ids to its delta in place."""
        self._response_fields |= {name: chunk[name] for name in ("usage", "prompt_token_ids") if chunk.get(name)}
        for choice_delta in chunk.get("choices") or ():
            empty_choice = {
                "message": {"content": "", "reasoning_content": ""},
                "calls": {},
                "logprobs": {"content": []},
            }
            choice = self._choices.setdefault(choice_delta.get("index", 0), empty_choice)
            delta = choice_delta.get("delta") or {}
            message = choice["message"]
            message["content"] += delta.get("content") or delta.get("refusal") or ""
            message["reasoning_content"] += get_reasoning(delta)
            if details := delta.get("reasoning_details"):
                message.setdefault("reasoning_details", []).extend(details)
            message |= get_token_fields({}, {"message": delta})
            for call in delta.get("tool_calls") or ():
                call_index = call.get("index", len(choice["calls"]))
                function = call.get("function") or {}
                merged_call = choice["calls"].setdefault(
                    call_index, {"id": call.get("id"), "function": {"name": "", "arguments": ""}}
                )
                merged_call |= get_signature_fields(call)
                merged_call["function"]["name"] = merged_call["function"]["name"] or function.get("name") or ""
                merged_call["function"]["arguments"] += function.get("arguments") or ""
            choice["logprobs"]["content"] += (choice_delta.get("logprobs") or {}).get("content") or ()
            if choice_delta.get("token_ids"):
                choice.setdefault("token_ids", []).extend(choice_delta["token_ids"])
            if choice_delta.get("finish_reason"):
                choice["finish_reason"] = choice_delta["finish_reason"]
                message["tool_calls"] = list(choice["calls"].values())
                choice_delta["delta"] = delta | get_token_fields(self._response_fields, choice)

    def get_partial_message(self) -> Message:
        """Return the first choice's message, with its content truncated to the prefix that cannot change."""
        message = next(iter(self._choices.values()))["message"] if self._choices else {"content": ""}
        return message | {"content": get_stable_prefix(message["content"])}

    def build_response(self) -> Json:
        """Return the merged response body."""
        return self._response_fields | {"choices": list(self._choices.values())}
