"""A prefill is an assistant message that ends a prompt. The completion continues it, in the same turn."""

from collections.abc import Sequence

from rollforge.types import Message
from rollforge.utils.reasoning import find_unclosed_tags


def find_prefill_index(prompt: Sequence[Message]) -> int | None:
    """Return the index of the last message of a task's prompt if it is an assistant message, and None otherwise."""
    return len(prompt) - 1 if prompt and prompt[-1]["role"] == "assistant" else None


def join_prefill(messages: Sequence[Message], prefill_index: int | None) -> list[Message]:
    """Return `messages` with the prefill and the completion that follows it, if any, joined into one message."""
    if prefill_index is None or prefill_index + 1 >= len(messages):
        return list(messages)
    prefill, completion = messages[prefill_index : prefill_index + 2]
    content = completion["content"]
    if tags := find_unclosed_tags(prefill["content"]):
        content = content.removeprefix(tags.opening)  # the renderer repeats it, so that graders see the reasoning
    joined = prefill | completion | {"content": prefill["content"] + content}
    return [*messages[:prefill_index], joined, *messages[prefill_index + 2 :]]
