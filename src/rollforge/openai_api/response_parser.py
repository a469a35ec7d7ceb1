"""Parses a provider's Chat Completions or Responses body into a turn."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from rollforge.data.responses_items import TOKEN_FIELDS
from rollforge.data.tool_calls import format_arguments, make_tool_call
from rollforge.errors import EpisodeError
from rollforge.openai_api.provider_errors import ContentFilterError
from rollforge.types import Message, StopReason, Turn

type Json = dict[str, Any]

# Finish reasons and statuses, in lower case. Any other value fails the episode.
_COMPLETE_REASONS = {
    "stop",
    "completed",
    "tool_calls",
    "function_call",
    "tool_use",
    "end_turn",
    "stop_sequence",
    "eos",
    "eos_token",
}
_TRUNCATED_REASONS = {
    "length",
    "max_tokens",
    "max_output_tokens",
    "max_messages",
    "model_length",
    "model_context_window_exceeded",
    "reasoning_deadline_exceeded",
    "repetition",
}
_TRANSIENT_REASONS = {"abort", "error", "failed", "cancelled", "insufficient_system_resource"}
_FILTER_REASON = re.compile(r"content_filter|safety|prohibited|recitation|blocklist|spii|refusal")
_MALFORMED_CALL_REASON = "malformed_function_call"  # Gemini's, for a tool call that the model wrote incorrectly
_MAX_PARTIAL_TEXT_CHARACTERS = 2000


@dataclass(frozen=True, slots=True)
class ProviderTurn(Turn):
    """A turn with the provider's original message or output items, which later requests must send back."""

    provider_items: Sequence[Json] = ()


def parse_chat_completion(body: Json) -> ProviderTurn:
    """Return the first choice as a turn. Raise EpisodeError if the provider filtered or aborted it."""
    choice = body["choices"][0]
    finish_reason = str(choice.get("finish_reason") or "stop").lower()
    original = choice["message"] if finish_reason == "stop" else choice.get("message") or {}
    text = _join_text(original.get("content")) or original.get("refusal") or ""
    original_calls = original.get("tool_calls") or ()
    calls = [
        make_tool_call(
            call.get("id") or f"call{index}", str(call["function"]["name"]), call["function"].get("arguments")
        )
        for index, call in enumerate(original_calls)
    ]
    message = _build_message(text, get_reasoning(original), calls)
    if finish_reason.endswith(_MALFORMED_CALL_REASON):
        message["malformed_call"] = "the endpoint could not parse it"
        finish_reason = "stop"
    stop_reason = _get_stop_reason(finish_reason, message)

    # Null fields and empty arrays are valid as output, but providers reject them as input.
    item = {name: value for name, value in original.items() if value not in (None, []) and name != "annotations"}
    item["role"] = "assistant"
    item.setdefault("content", None if calls else text)
    if calls:
        item["tool_calls"] = list(map(_fill_missing_call_fields, original_calls, calls))
    prompt_tokens, sampled_tokens = _count_tokens(body, "prompt_tokens", "completion_tokens")
    stop_string = choice["stop_reason"] if isinstance(choice.get("stop_reason"), str) else None  # vLLM's field
    return ProviderTurn(
        message, stop_reason, prompt_tokens, sampled_tokens, stop_string=stop_string, provider_items=[item]
    )


def parse_response(body: Json) -> ProviderTurn:
    """Return a Responses body as a turn. Raise EpisodeError unless it is complete or reached a limit."""
    items = [{name: value for name, value in item.items() if value is not None} for item in body["output"] or ()]
    has_final_answer = any(item.get("phase") == "final_answer" for item in items)
    texts: list[str] = []
    reasoning: list[str] = []
    calls: list[Json] = []
    for item in items:
        if item["type"] == "reasoning":
            reasoning += [part["text"] for part in item.get("content") or item.get("summary") or ()]
        elif item["type"] == "function_call":
            calls.append(make_tool_call(str(item["call_id"]), str(item["name"]), item.get("arguments")))
        elif item["type"] == "message":
            is_preamble = has_final_answer and item.get("phase") == "commentary"
            (reasoning if is_preamble else texts).append(_join_text(item.get("content")))
    message = _build_message("".join(texts), "\n\n".join(reasoning), calls)
    status = (body.get("incomplete_details") or {}).get("reason") or body.get("status") or "completed"
    stop_reason = _get_stop_reason(status, message)
    while items and items[-1]["type"] == "reasoning":  # as input, a reasoning item needs the item that follows it
        items.pop()
    prompt_tokens, sampled_tokens = _count_tokens(body, "input_tokens", "output_tokens")
    return ProviderTurn(message, stop_reason, prompt_tokens, sampled_tokens, provider_items=items)


def get_reasoning(message: Json) -> str:
    """Return the `reasoning_content` or `reasoning` field of a Chat Completions message or delta."""
    for name in ("reasoning_content", "reasoning"):
        if isinstance(message.get(name), str) and message[name]:
            return str(message[name])
    if details := message.get("reasoning_details"):  # OpenRouter
        return "".join(detail.get("text") or detail.get("summary") or "" for detail in details)
    parts = message.get("content") if isinstance(message.get("content"), list) else ()
    return "".join(_join_text(part.get("thinking")) for part in parts or ())  # Mistral


def get_token_fields(body: Json, choice: Json) -> Json:
    """Return all three of NeMo Gym's token fields or none, read from the message or else from vLLM's fields."""
    values = [choice["message"].get(name) for name in TOKEN_FIELDS]
    if None in values:
        logprobs = [token["logprob"] for token in (choice.get("logprobs") or {}).get("content") or ()]
        values = [body.get("prompt_token_ids"), choice.get("token_ids"), logprobs]
    if None in values or len(values[1]) != len(values[2]):
        return {}
    return dict(zip(TOKEN_FIELDS, values, strict=True))


def _build_message(text: str, reasoning: str, calls: list[Json]) -> Message:
    message: Message = {"role": "assistant", "content": text}
    if reasoning:
        message["reasoning_content"] = reasoning
    if calls:
        message["tool_calls"] = calls
    return message


def _fill_missing_call_fields(original: Json, parsed: Json) -> Json:
    """Return the provider's `original` tool call, with a missing id, type or arguments filled in from `parsed`."""
    arguments = original["function"].get("arguments")
    if not (arguments and isinstance(arguments, str)):
        arguments = format_arguments(parsed)
    return original | parsed | {"function": original["function"] | {"arguments": arguments}}


def _get_stop_reason(finish_reason: str, message: Message) -> StopReason:
    if finish_reason in _COMPLETE_REASONS:
        return "stop"
    if finish_reason in _TRUNCATED_REASONS:
        return "length"
    cause = f"The endpoint did not complete its response: '{finish_reason[:80]}'."
    if text := message["content"][:_MAX_PARTIAL_TEXT_CHARACTERS]:
        cause += f"\nPartial text: {text!r}"
    if _FILTER_REASON.search(finish_reason):  # sampling again until the filter passes would bias the score
        raise ContentFilterError(cause, retry=False)
    raise EpisodeError(cause, retry=finish_reason in _TRANSIENT_REASONS)


def _count_tokens(body: Json, prompt_key: str, completion_key: str) -> tuple[int, int]:
    """Return the prompt and sampled token counts. Some providers count reasoning only in `total_tokens`."""
    usage = body.get("usage") or {}
    prompt_tokens = int(usage.get(prompt_key) or 0)
    remaining_tokens = int(usage.get("total_tokens") or 0) - prompt_tokens if prompt_tokens else 0
    return prompt_tokens, max(int(usage.get(completion_key) or 0), remaining_tokens)


def _join_text(content: Any) -> str:
    if isinstance(content, str):
        return content
    return "".join(part.get("text") or part.get("refusal") or "" for part in content or ())
