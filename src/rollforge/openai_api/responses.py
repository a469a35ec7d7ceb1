"""What the responses of all APIs share: the writers' base class, errors, events and NeMo Gym's token fields."""

import secrets
import time
from collections.abc import Callable, Iterator, Sequence

import orjson

from rollforge.data.responses_items import TOKEN_FIELDS, build_token_fields
from rollforge.errors import EpisodeError
from rollforge.openai_api.requests import Json, get_signature_fields
from rollforge.types import Message, Turn
from rollforge.utils.reasoning import split_message_reasoning

type Decode = Callable[[list[int]], str]

EVENT_STREAM = "text/event-stream"


def get_turn_token_fields(turn: Turn) -> Json:
    """Return the turn's prompt ids, completion ids and log-probs under NeMo Gym's field names, if it has them."""
    if not turn.sequence:
        return {name: turn.message[name] for name in TOKEN_FIELDS if name in turn.message}
    return build_token_fields(turn.sequence, slice(turn.prompt_tokens, len(turn.sequence.token_ids)))


def build_error_body(message: str, status: int, code: str | None = None) -> Json:
    """Return an error body in OpenAI's format."""
    error_type = "invalid_request_error" if status < 500 else "server_error"
    return {"error": {"message": message, "type": error_type, "code": code, "param": None}}


def format_sse_event(data: Json) -> bytes:
    """Encode `data` as a server-sent event, named after its `type` field if it has one."""
    event_line = f"event: {data['type']}\n" if "type" in data else ""
    return b"%sdata: %s\n\n" % (event_line.encode(), orjson.dumps(data))


class ResponseWriter:
    """Serializes the response to one request. `chat_body` is that request as a Chat Completions body.

    A stream consists of `format_start_events`, any number of `format_delta_events`, and then `format_end_events` or
    `format_error_event`.
    """

    chat_body: Json

    def __init__(self, body: Json, model: str, decode: Decode | None, with_token_ids: bool) -> None:
        self._body = body
        self._model = model
        self._decode = decode
        self._with_token_ids = with_token_ids
        self._id = secrets.token_hex(16)
        self._created_at = int(time.time())
        self.is_streaming = body.get("stream") is True
        self._sent_text: dict[tuple[int, str], str] = {}
        self._reasoning_prefixes: dict[int, str] = {}  # by choice, the content before the text that has been sent

    def build_response(self, turns: Sequence[Turn]) -> Json:
        """Return the non-streaming response body, with one choice per turn."""
        raise NotImplementedError

    def format_start_events(self) -> bytes:
        """Return the events that start the stream."""
        return b""

    def format_delta_events(self, index: int, message: Message) -> bytes:
        """Return the events for the unsent part of `message`, the partial completion of the choice `index`."""
        raise NotImplementedError

    def format_end_events(self, turns: Sequence[Turn]) -> bytes:
        """Return the events that send the rest of `turns` and end the stream."""
        raise NotImplementedError

    def format_error_event(self, error: Json) -> bytes:
        """Return the event that ends the stream with the error body `error`."""
        return format_sse_event(error)

    def _iter_deltas(self, index: int, message: Message) -> Iterator[tuple[str, str]]:
        """Yield ("reasoning" or "text", delta) for the parts of `message` that have not been sent yet."""
        content = message["content"]
        prefix = self._reasoning_prefixes.get(index)
        if prefix is not None and content.startswith(prefix + self._sent_text[index, "text"]):
            reasoning = ""  # a later tag cannot turn streamed text into reasoning
            text = content.removeprefix(prefix)
        else:
            reasoning, text = split_message_reasoning(message)
            if text:
                offset = content.rfind(text) if content.endswith(text) else content.find(text)
                self._reasoning_prefixes[index] = content[:offset]
        for item_type, current_text in (("reasoning", reasoning), ("text", text)):
            sent_text = self._sent_text.get((index, item_type), "")
            if current_text and not (current_text.startswith(sent_text) or sent_text.startswith(current_text)):
                raise EpisodeError(
                    "The sampler was restarted, and the new completion does not start with the streamed text."
                )
            if len(current_text) > len(sent_text):
                self._sent_text[index, item_type] = current_text
                yield item_type, current_text[len(sent_text) :]

    def _build_round_trip_fields(self, turn: Turn) -> Json:
        """Return the fields for a turn's last item, which a client sends back with its history."""
        fields = get_turn_token_fields(turn) if self._with_token_ids else {}
        return fields | get_signature_fields(turn.message)

    @staticmethod
    def _build_version_field(turns: Sequence[Turn]) -> Json:
        return {"weights_version": turns[0].sequence.versions[-1]} if turns[0].sequence else {}
