"""Matches the message history that a client sends back against the turns that were sampled."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from rollforge.data.responses_items import TOKEN_FIELDS
from rollforge.errors import InputError
from rollforge.types import CompletionOutput, Message, TokenSequence, ToolSchema, Turn
from rollforge.utils.reasoning import split_message_reasoning

if TYPE_CHECKING:
    from rollforge.chat.renderer import Renderer


def compute_message_key(message: Message) -> Any:
    """Return a key that is equal for equivalent messages.

    It ignores surrounding whitespace, reasoning and tool call ids of assistant messages, which clients often alter.
    """
    if message["role"] != "assistant":
        return message["role"], message["content"]
    return (
        "assistant",
        split_message_reasoning(message)[1].strip(),
        [call["function"] for call in message.get("tool_calls", ())],
    )


def merge_client_call_ids(sampled_message: Message, client_message: Message) -> Message:
    """Return `sampled_message` with the tool calls of `client_message`, whose ids tool results refer to."""
    merged = dict(sampled_message)
    if "tool_calls" in client_message:
        merged["tool_calls"] = client_message["tool_calls"]
    return merged


def strip_token_fields(messages: Sequence[Message]) -> list[Message]:
    """Return copies of `messages` without NeMo Gym's token id and log-probability fields."""
    return [{name: value for name, value in message.items() if name not in TOKEN_FIELDS} for message in messages]


def find_last_assistant_index(messages: Sequence[Message]) -> int | None:
    """Return the index of the last assistant message, or None if there is none."""
    return next((index for index in reversed(range(len(messages))) if messages[index]["role"] == "assistant"), None)


def restore_returned_turn(
    renderer: "Renderer", client_messages: Sequence[Message], tools: Sequence[ToolSchema], stop_strings: Sequence[str]
) -> tuple[list[Message], Turn | None]:
    """Rebuild the sampled token sequence from the token ids that a client returned in its assistant messages.

    Return the messages to render, and the last completion as a turn, or None if its ids do not match the messages. The
    prompt ids of each completion must equal the encoding of the preceding messages, or extend the previous sequence.
    """
    messages = strip_token_fields(client_messages)
    sequence: TokenSequence | None = None
    for index, message in enumerate(client_messages):
        if message["role"] != "assistant":
            continue
        previous_sequence = sequence
        sequence = None
        prompt_ids, generated_ids = (message.get(name) for name in TOKEN_FIELDS[:2])
        if not (
            index
            and prompt_ids
            and generated_ids
            and renderer.is_in_vocabulary(prompt_ids)
            and renderer.is_in_vocabulary(generated_ids)
        ):
            continue
        try:
            continuation_ids = (
                renderer.encode_continuation(previous_sequence, messages[:index], tools) if previous_sequence else None
            )
            expected_ids = (
                [*previous_sequence.token_ids, *continuation_ids]
                if previous_sequence and continuation_ids is not None
                else []
            )
            if not expected_ids or prompt_ids[: len(expected_ids)] != expected_ids:
                expected_ids = list(renderer.encode_prompt(messages[:index], tools))
        except InputError:
            continue
        if prompt_ids[: len(expected_ids)] != expected_ids:
            continue
        completion_ids = [
            *prompt_ids[len(expected_ids) :],
            *generated_ids,
        ]  # starts with a forced tool call's prefix, if any
        completion = CompletionOutput(completion_ids, [0.0] * len(completion_ids), "stop", 0)
        sampled_message = renderer.parse_completion(completion, expected_ids, 0, tools, stop_strings)
        if compute_message_key(sampled_message) == compute_message_key(message):
            messages[index] = merge_client_call_ids(sampled_message, message)
            sequence = TokenSequence.from_prompt(expected_ids).append_completion(completion)
    return messages, Turn({}, sequence=sequence) if sequence else None


def make_branch_turn(turn: Turn) -> Turn:
    """Return `turn` as a fork whose loss mask covers only the turn's completion.

    This is for a second continuation of one turn: the shared prefix is already trained in the first continuation.
    """
    assert turn.sequence
    return replace(turn, sequence=turn.sequence.mask_prefix(turn.prompt_tokens), forked=True)
