"""Serializes a turn in the format of the Responses API."""

from collections.abc import Iterator, Sequence
from typing import Any

from rollforge.data.responses_items import build_response_object, build_usage
from rollforge.data.tool_calls import format_arguments
from rollforge.openai_api.requests import Json, ResponseStore, convert_to_chat_body, get_signature_fields
from rollforge.openai_api.responses import ResponseWriter, format_sse_event
from rollforge.types import Message, Turn


class ResponsesWriter(ResponseWriter):
    """Writes a response object, or its stream of events, and stores it for `previous_response_id`."""

    def __init__(self, body: Json, model: str, store: ResponseStore, with_token_ids: bool) -> None:
        super().__init__(body, model, None, with_token_ids)
        self._store = store
        self._input_items = store.resolve_input_items(body)
        self.chat_body = convert_to_chat_body(body, self._input_items)
        self._sequence_number = 0
        self._output: list[Json] = []
        self._open_item_type: str | None = None  # "text" or "reasoning" while the last item can receive deltas

    def build_response(self, turns: Sequence[Turn]) -> Json:
        return list(self._iter_final_events(turns[0]))[-1]["response"]  # type: ignore[no-any-return]

    def format_start_events(self) -> bytes:
        event_types = ("created", "in_progress")
        return self._format_events(
            {"type": event_type, "response": self._build_response_object("in_progress")} for event_type in event_types
        )

    def format_delta_events(self, index: int, message: Message) -> bytes:
        return self._format_events(self._iter_delta_events(message))

    def format_end_events(self, turns: Sequence[Turn]) -> bytes:
        return self._format_events(self._iter_final_events(turns[0]))

    def format_error_event(self, error: Json) -> bytes:
        return format_sse_event(error | error["error"] | {"type": "error", "sequence_number": self._sequence_number})

    def _format_events(self, events: Any) -> bytes:
        """Assign sequence numbers to `events` and encode each one immediately, because its item is mutated later."""
        encoded = []
        for event in events:
            encoded.append(
                format_sse_event(
                    event | {"type": f"response.{event['type']}", "sequence_number": self._sequence_number}
                )
            )
            self._sequence_number += 1
        return b"".join(encoded)

    def _iter_delta_events(self, message: Message) -> Iterator[Json]:
        for item_type, delta in self._iter_deltas(0, message):
            if item_type != self._open_item_type:
                yield from self._start_item(item_type)
            self._part["text"] += delta
            yield self._build_text_event("delta", delta=delta)

    def _start_item(self, item_type: str) -> Iterator[Json]:
        """Finish the open output item, and yield the events that start one of `item_type`."""
        yield from self._finish_item({})
        self._open_item_type = item_type
        item_id = f"{self._id}{len(self._output)}"
        parts: list[Json] = []
        if item_type == "text":
            item = {
                "type": "message",
                "id": f"msg_{item_id}",
                "role": "assistant",
                "status": "in_progress",
                "content": parts,
            }
            self._part: Json = {"type": "output_text", "text": "", "annotations": []}
        else:
            item = {"type": "reasoning", "id": f"rs_{item_id}", "summary": parts}
            self._part = {"type": "summary_text", "text": ""}
        self._output.append(item)
        yield self._build_item_event("added")
        parts.append(self._part)
        yield self._build_part_event("added")

    def _finish_item(self, extra_fields: Json, status: str = "completed") -> Iterator[Json]:
        """Add `extra_fields` to the open output item, if there is one, and yield the events that finish it."""
        if self._open_item_type:
            yield self._build_text_event("done", text=self._part["text"])
            yield self._build_part_event("done")
            self._output[-1] |= extra_fields | ({"status": status} if self._open_item_type == "text" else {})
            yield self._build_item_event("done")
        self._open_item_type = None

    def _iter_final_events(self, turn: Turn) -> Iterator[Json]:
        """Yield the remaining events of `turn`, and store the response. The last event contains the full response."""
        calls = turn.message.get("tool_calls", [])
        status = "incomplete" if turn.stop_reason == "length" else "completed"
        yield from self._iter_delta_events(turn.message)
        if not calls and self._open_item_type != "text":
            yield from self._start_item("text")
        yield from self._finish_item({} if calls else self._build_round_trip_fields(turn), status)
        for call in calls:
            output_index = len(self._output)
            name = call["function"]["name"]
            arguments = format_arguments(call)
            item = {"type": "function_call", "id": f"fc_{self._id}{output_index}", "call_id": call["id"], "name": name}
            self._output.append(item | get_signature_fields(call) | {"arguments": "", "status": "in_progress"})
            yield self._build_item_event("added")
            yield {"type": "function_call_arguments.delta", "delta": arguments} | self._get_item_reference()
            yield {
                "type": "function_call_arguments.done",
                "name": name,
                "arguments": arguments,
            } | self._get_item_reference()
            self._output[-1] |= {"arguments": arguments, "status": status}
            if call is calls[-1]:
                self._output[-1] |= self._build_round_trip_fields(turn)
            yield self._build_item_event("done")
        usage = build_usage(turn.prompt_tokens, turn.sampled_tokens)
        response = self._build_response_object(status) | {"usage": usage} | self._build_version_field([turn])
        self._store.store_response(self._input_items, response)
        yield {"type": status, "response": response}

    def _get_item_reference(self) -> Json:
        return {"item_id": self._output[-1]["id"], "output_index": len(self._output) - 1}

    def _build_item_event(self, stage: str) -> Json:
        return {"type": f"output_item.{stage}", "output_index": len(self._output) - 1, "item": self._output[-1]}

    def _build_part_event(self, stage: str) -> Json:
        if self._open_item_type == "text":
            return {
                "type": f"content_part.{stage}",
                "content_index": 0,
                "part": self._part,
            } | self._get_item_reference()
        return {
            "type": f"reasoning_summary_part.{stage}",
            "summary_index": 0,
            "part": self._part,
        } | self._get_item_reference()

    def _build_text_event(self, stage: str, **text: str) -> Json:
        if self._open_item_type == "text":
            return (
                {"type": f"output_text.{stage}", "content_index": 0, "logprobs": []} | text | self._get_item_reference()
            )
        return {"type": f"reasoning_summary_text.{stage}", "summary_index": 0} | text | self._get_item_reference()

    def _build_response_object(self, status: str) -> Json:
        body = self._body
        echoed_fields = (
            "instructions",
            "max_output_tokens",
            "metadata",
            "previous_response_id",
            "temperature",
            "top_p",
        )
        return {
            **{name: body.get(name) for name in echoed_fields},
            **build_response_object(f"resp_{self._id}", self._created_at, self._model, self._output, body),
            "status": status,
            "error": None,
            "incomplete_details": {"reason": "max_output_tokens"} if status == "incomplete" else None,
            "store": body.get("store") is not False,
        }
