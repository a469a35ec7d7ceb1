"""Converts episodes to and from NeMo Gym's format: a row's `responses_create_params` and its `response`."""

import re
import time
from collections.abc import Mapping, Sequence
from typing import Any

from rollforge.data.message_parser import join_text, parse_messages
from rollforge.data.responses_items import (
    build_items_with_token_ids,
    build_response_object,
    build_usage,
    convert_messages_to_items,
    flatten_tools,
)
from rollforge.errors import InputError
from rollforge.types import CompletionOutput, Message, TokenSequence, ToolSchema

TASK_INDEX = "_ng_task_index"
ROLLOUT_INDEX = "_ng_rollout_index"
_HOSTED_ITEM_TYPE = re.compile(r"[a-z_]+_(call|output)|mcp_[a-z_]+|compaction|item_reference")  # as in web_search_call


def build_request(
    messages: Sequence[Message], tools: Sequence[ToolSchema], original_request: Any = None
) -> dict[str, Any]:
    """Return the `responses_create_params` for `messages` and `tools`.

    Other options are copied from the row's `original_request`, except `instructions`, which `messages` include.
    """
    options = (
        {name: value for name, value in original_request.items() if name != "instructions"}
        if isinstance(original_request, dict)
        else {}
    )
    return {"tools": flatten_tools(tools)} | options | {"input": convert_messages_to_items(messages)}


def build_verdict(reward: float, rewards: Mapping[str, float], answer: str | None) -> dict[str, Any]:
    """Return the fields of a verify response: the reward, and its components and extracted answer if present."""
    optional = {"reward_components": rewards or None, "extracted_answer": answer}
    return {"reward": reward} | {name: value for name, value in optional.items() if value is not None}


def parse_verdict_answer(verdict: Mapping[str, Any]) -> tuple[str | None, bool]:
    """Return the extracted answer in the verify response `verdict`, and whether answer extraction succeeded."""
    answer = verdict.get("extracted_answer")
    return None if answer is None else str(answer)[:200], answer is not None or "extracted_answer" not in verdict


def add_tool_names(messages: list[Message]) -> list[Message]:
    """Set each tool result's `name` from its call id in place, and return `messages`. Some templates render it."""
    names: dict[str, str] = {}
    for message in messages:
        names |= {str(call["id"]): call["function"]["name"] for call in message.get("tool_calls", ())}
        if name := names.get(str(message.get("tool_call_id"))):
            message.setdefault("name", name)
    return messages


def build_response(
    messages: Sequence[Message],
    request: Mapping[str, Any],
    model: str = "policy",
    usage: tuple[int, int] | None = None,
    is_cut: bool = False,
) -> dict[str, Any]:
    """Return a Responses API object for `messages`, which follow the prompt.

    `usage` is the prompt token count and the completion token count.
    """
    output: list[dict[str, Any]] = []
    for message in messages:
        if reasoning := message.get("reasoning_content"):
            summary = [{"type": "summary_text", "text": reasoning}]
            output.append({"type": "reasoning", "id": f"rs_{len(output)}", "summary": summary})
        output += [{"type": "message", **item} for item in build_items_with_token_ids([message])]
    for index, item in enumerate(output):
        if item.get("role") == "assistant":
            text = {"type": "output_text", "text": item["content"], "annotations": []}
            item |= {"id": f"msg_{index}", "status": "completed", "content": [text]}
    status_fields: dict[str, Any] = {"status": "completed"}
    if is_cut:
        status_fields = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    if usage:
        status_fields["usage"] = build_usage(*usage)
    return status_fields | build_response_object("resp_0", int(time.time()), model, output, request)


def parse_response_messages(response: Mapping[str, Any], location: str) -> list[Message]:
    """Return a response's messages, with the items of each model call merged. Hosted tool calls are skipped."""
    messages: list[Message] = []
    is_turn_open = False  # whether the last message is an assistant message that may have more items
    for item in response["output"]:
        item_type = item.get("type")
        if item_type == "reasoning":
            reasoning = join_text(item.get("summary") or item.get("content") or "", location)
            message: Message = {"role": "assistant", "reasoning_content": reasoning}
        elif item_type in ("message", "function_call", "function_call_output", None):
            *tool_results, message = parse_messages([item], location)
            messages += tool_results
        elif _HOSTED_ITEM_TYPE.fullmatch(str(item_type)):
            continue
        else:
            raise InputError(
                f"{location}: an item's type is {str(item_type)[:80]!r}, which the Responses API does not have."
            )
        if not isinstance(message.get("reasoning_content", ""), str):
            raise InputError(f"{location}: an item's 'reasoning_content' should be text.")
        if is_turn_open and message["role"] == "assistant":
            messages[-1] |= {
                key: messages[-1].get(key, part[:0]) + part for key, part in _select_assistant_fields(message).items()
            }
        else:
            messages.append(
                {"role": "assistant"} | _select_assistant_fields(message) if message["role"] == "assistant" else message
            )
        is_turn_open = message["role"] == "assistant" and item.get("generation_token_ids") is None
    return add_tool_names(messages)


def _select_assistant_fields(message: Message) -> Message:
    """Return an assistant message's content, and its reasoning and tool calls if they are not empty."""
    return {"content": ""} | {
        key: message[key] for key in ("content", "reasoning_content", "tool_calls") if message.get(key)
    }


def get_failure_cause(record: Mapping[str, Any]) -> str | None:
    """Return why the rollout `record` failed or was not verified (its reward is a placeholder 0), or None."""
    if record.get("verification_skipped"):
        return "Its verification was skipped."
    if not (record.get("mask_sample") or record.get("_ng_failure_class")):
        return None
    causes = ("failure_reason", "_ng_failure_message", "_ng_failure_class", "failure_kind")
    return str(next((record[name] for name in causes if record.get(name)), "The sample was masked."))


def is_truncated(response: Mapping[str, Any]) -> bool:
    """Return whether the Responses API object `response` is marked as incomplete."""
    return bool(response.get("incomplete_details"))


def build_token_sequences(calls: Sequence[tuple[list[int], CompletionOutput]], location: str) -> list[TokenSequence]:
    """Return token sequences built from each model call's prompt ids and completion.

    A prompt that does not extend the previous call's tokens starts a new sequence.
    """
    sequences: list[TokenSequence] = []
    for prompt, completion in calls:
        if len(completion.token_ids) != len(completion.logprobs):
            raise InputError(
                f"{location}: an item has {len(completion.token_ids)} generation_token_ids, but "
                f"{len(completion.logprobs)} generation_log_probs."
            )
        if sequences and prompt[: len(previous_ids := sequences[-1].token_ids)] == previous_ids:
            sequences[-1] = sequences[-1].append_context(prompt[len(previous_ids) :]).append_completion(completion)
        else:
            sequences.append(TokenSequence.from_prompt(prompt).append_completion(completion))
    return sequences


def get_last_completion(messages: Sequence[Message]) -> str:
    """Return the content of the last assistant message, or "" if there is none."""
    return next((message["content"] for message in reversed(messages) if message["role"] == "assistant"), "")
