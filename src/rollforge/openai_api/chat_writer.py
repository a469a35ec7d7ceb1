"""Serializes turns in the format of the Chat Completions API."""

from collections.abc import Sequence

from rollforge.data.responses_items import TOKEN_FIELDS
from rollforge.data.tool_calls import serialize_tool_arguments
from rollforge.openai_api.requests import Json
from rollforge.openai_api.responses import Decode, ResponseWriter, format_sse_event, get_turn_token_fields
from rollforge.types import Message, Turn
from rollforge.utils.reasoning import split_message_reasoning


class ChatWriter(ResponseWriter):
    """Writes a chat completion, or its stream of chunks."""

    def __init__(self, body: Json, model: str, decode: Decode | None, with_token_ids: bool) -> None:
        super().__init__(body, model, decode, with_token_ids)
        self.chat_body = body
        self._started_choices: set[int] = set()

    def build_response(self, turns: Sequence[Turn]) -> Json:
        choices = []
        for index, turn in enumerate(turns):
            reasoning, text = split_message_reasoning(turn.message)
            calls = _serialize_tool_calls(turn)
            message = {"role": "assistant", "content": text or (None if calls else "")} | self._build_round_trip_fields(
                turn
            )
            if reasoning:
                message["reasoning_content"] = reasoning
            if calls:
                message["tool_calls"] = calls
            choices.append({"index": index, "message": message} | self._build_finish_fields(turn))
        return self._build_envelope("chat.completion", choices) | self._build_usage_fields(turns)

    def format_delta_events(self, index: int, message: Message) -> bytes:
        deltas = [
            {"content" if item_type == "text" else "reasoning_content": delta_text}
            for item_type, delta_text in self._iter_deltas(index, message)
        ]
        if index not in self._started_choices:
            self._started_choices.add(index)
            deltas.insert(0, {"role": "assistant", "content": ""})
        return b"".join(self._format_chunk(index, delta) for delta in deltas)

    def format_end_events(self, turns: Sequence[Turn]) -> bytes:
        events = []
        for index, turn in enumerate(turns):
            events.append(self.format_delta_events(index, turn.message))
            events += [
                self._format_chunk(index, {"tool_calls": [call | {"index": call_index}]})
                for call_index, call in enumerate(_serialize_tool_calls(turn))
            ]
            events.append(
                self._format_chunk(index, self._build_round_trip_fields(turn), self._build_finish_fields(turn))
            )
        if (self._body.get("stream_options") or {}).get("include_usage"):
            events.append(
                format_sse_event(self._build_envelope("chat.completion.chunk", []) | self._build_usage_fields(turns))
            )
        return b"".join([*events, b"data: [DONE]\n\n"])

    def _format_chunk(self, index: int, delta: Json, finish_fields: Json | None = None) -> bytes:
        choice = {"index": index, "delta": delta} | (finish_fields or {"finish_reason": None})
        return format_sse_event(self._build_envelope("chat.completion.chunk", [choice]))

    def _build_envelope(self, object_type: str, choices: list[Json]) -> Json:
        completion_id = f"chatcmpl-{self._id}"
        return {
            "id": completion_id,
            "object": object_type,
            "created": self._created_at,
            "model": self._model,
            "choices": choices,
        }

    def _build_finish_fields(self, turn: Turn) -> Json:
        if turn.stop_reason == "length":
            reason = "length"
        elif _serialize_tool_calls(turn):
            reason = "tool_calls"
        else:
            reason = "stop"
        finish_fields: Json = {"finish_reason": reason, "logprobs": None}
        if fields := get_turn_token_fields(turn):
            ids, logprobs = (fields[name] for name in TOKEN_FIELDS[1:])
            if self._body.get("logprobs"):
                finish_fields["logprobs"] = {"content": list(map(self._build_logprob_entry, ids, logprobs))}
            if self._body.get("return_token_ids"):  # vLLM's fields
                finish_fields["token_ids"] = ids
        return finish_fields

    def _build_logprob_entry(self, token_id: int, logprob: float) -> Json:
        decode = None if self._body.get("return_tokens_as_token_ids") else self._decode
        text = decode([token_id]) if decode else f"token_id:{token_id}"
        is_valid_utf8 = decode and "\N{REPLACEMENT CHARACTER}" not in text
        return {
            "token": text,
            "logprob": logprob,
            "bytes": list(text.encode()) if is_valid_utf8 else None,
            "top_logprobs": [],
        }

    def _build_usage_fields(self, turns: Sequence[Turn]) -> Json:
        prompt_tokens = turns[0].prompt_tokens
        completion_tokens = sum(turn.sampled_tokens for turn in turns)
        fields: Json = {
            "usage": {
                "prompt_tokens": prompt_tokens,
                "completion_tokens": completion_tokens,
                "total_tokens": prompt_tokens + completion_tokens,
            }
        }
        if self._body.get("return_token_ids"):
            fields["prompt_token_ids"] = get_turn_token_fields(turns[0]).get("prompt_token_ids")
        return fields | self._build_version_field(turns)


def _serialize_tool_calls(turn: Turn) -> list[Json]:
    return list(serialize_tool_arguments(turn.message).get("tool_calls", ()))
