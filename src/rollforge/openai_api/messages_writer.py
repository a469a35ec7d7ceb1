"""Serializes a turn or an error in the format of Anthropic's Messages API, streaming or non-streaming."""

from collections.abc import Iterator, Sequence

import orjson

from rollforge.openai_api.messages_requests import INVALID_INPUT_KEY, convert_messages_body
from rollforge.openai_api.requests import Json, get_signature_fields
from rollforge.openai_api.responses import ResponseWriter, format_sse_event, get_turn_token_fields
from rollforge.types import Message, Turn

_SIGNATURE = "rollforge"  # clients require a thinking block's signature. It is not verified
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    503: "overloaded_error",
}


def convert_error_response(status: int, error_body: Json) -> tuple[int, Json]:
    """Convert an error's HTTP status and body from OpenAI's format to Anthropic's, keeping its `code`."""
    message = error_body["error"]["message"]
    code = error_body["error"]["code"]
    if code == "context_length_exceeded":  # Anthropic's agents match this phrase
        message = f"prompt is too long. {message}"
    error_type = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    body = {"type": "error", "error": {"type": error_type, "message": message, "code": code}}
    return 400 if status == 422 else status, body


def build_tool_use_block(call: Json) -> Json:
    """Return the `tool_use` block for a Chat Completions tool call."""
    arguments = call["function"]["arguments"]
    tool_input = arguments if isinstance(arguments, dict) else {INVALID_INPUT_KEY: arguments}
    return {"type": "tool_use", "id": call["id"], "name": call["function"]["name"], "input": tool_input}


class MessagesWriter(ResponseWriter):
    """Writes reasoning, text and tool calls as content blocks.

    The last block carries the token ids. In a stream that requires a tool call, since a text block starts earlier.
    """

    def __init__(self, body: Json, model: str, with_token_ids: bool) -> None:
        super().__init__(body, model, None, with_token_ids)
        self.chat_body = convert_messages_body(body)
        self._blocks: list[Json] = []
        self._is_block_open = False

    def build_response(self, turns: Sequence[Turn]) -> Json:
        """Return the message for the only turn."""
        (turn,) = turns
        for _ in self._iter_final_events(turn):
            pass
        if self._blocks:
            self._blocks[-1] |= self._get_token_fields(turn)
        fields = {"content": self._blocks, "usage": _build_usage(turn)} | self._build_stop_fields(turn)
        return self._build_empty_message() | fields | self._build_version_field(turns)

    def format_start_events(self) -> bytes:
        """Return `message_start`. The token counts follow in `message_delta`."""
        return format_sse_event({"type": "message_start", "message": self._build_empty_message()})

    def format_delta_events(self, index: int, message: Message) -> bytes:
        """Return the events for the unsent reasoning and text of `message`."""
        return b"".join(map(format_sse_event, self._iter_delta_events(message)))

    def format_end_events(self, turns: Sequence[Turn]) -> bytes:
        """Return the events that send the rest of the only turn and end the stream."""
        return b"".join(map(format_sse_event, self._iter_final_events(turns[0])))

    def format_error_event(self, error: Json) -> bytes:
        """Return an `error` event."""
        return format_sse_event(convert_error_response(500, error)[1])

    def _iter_delta_events(self, message: Message) -> Iterator[Json]:
        for item_type, text in self._iter_deltas(0, message):
            block_type = "thinking" if item_type == "reasoning" else "text"
            if not (self._is_block_open and self._blocks[-1]["type"] == block_type):
                signature = {"signature": ""} if block_type == "thinking" else {}
                yield from self._start_block({"type": block_type, block_type: ""} | signature)
            self._blocks[-1][block_type] += text
            yield self._build_block_event("delta", delta={"type": f"{block_type}_delta", block_type: text})

    def _iter_final_events(self, turn: Turn) -> Iterator[Json]:
        yield from self._iter_delta_events(turn.message)
        calls = turn.message.get("tool_calls", [])
        for call in calls:
            block = build_tool_use_block(call) | get_signature_fields(call)
            token_fields = self._get_token_fields(turn) if call is calls[-1] else {}
            yield from self._start_block(block | token_fields | {"input": {}})
            self._blocks[-1]["input"] = block["input"]
            delta = {"type": "input_json_delta", "partial_json": orjson.dumps(block["input"]).decode()}
            yield self._build_block_event("delta", delta=delta)
        yield from self._stop_block()
        yield {"type": "message_delta", "delta": self._build_stop_fields(turn), "usage": _build_usage(turn)}
        yield {"type": "message_stop"}

    def _start_block(self, block: Json) -> Iterator[Json]:
        yield from self._stop_block()
        self._blocks.append(dict(block))
        self._is_block_open = True
        yield self._build_block_event("start", content_block=block)

    def _stop_block(self) -> Iterator[Json]:
        if not self._is_block_open:
            return
        if self._blocks[-1]["type"] == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            yield self._build_block_event("delta", delta={"type": "signature_delta", "signature": _SIGNATURE})
        self._is_block_open = False
        yield self._build_block_event("stop")

    def _build_block_event(self, stage: str, **fields: Json) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._blocks) - 1, **fields}

    def _get_token_fields(self, turn: Turn) -> Json:
        return get_turn_token_fields(turn) if self._with_token_ids else {}

    def _build_empty_message(self) -> Json:
        return {
            "id": f"msg_{self._id}",
            "type": "message",
            "role": "assistant",
            "model": self._model,
            "content": [],
            "stop_reason": None,
            "stop_sequence": None,
            "usage": {"input_tokens": 0, "output_tokens": 0},
        }

    def _build_stop_fields(self, turn: Turn) -> Json:
        if turn.stop_reason == "length":
            return {"stop_reason": "max_tokens", "stop_sequence": None}
        if turn.message.get("tool_calls"):
            return {"stop_reason": "tool_use", "stop_sequence": None}
        if turn.stop_string in self.chat_body.get("stop", ()):
            return {"stop_reason": "stop_sequence", "stop_sequence": turn.stop_string}
        return {"stop_reason": "end_turn", "stop_sequence": None}


def _build_usage(turn: Turn) -> Json:
    return {"input_tokens": turn.prompt_tokens, "output_tokens": turn.sampled_tokens}
