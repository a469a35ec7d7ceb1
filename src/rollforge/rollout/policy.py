"""The `Policy` interface, which maps messages to a turn. It is the episode loop's only access to the model."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from rollforge.chat.prefill import find_prefill_index, join_prefill
from rollforge.data.tool_calls import make_tool_call
from rollforge.types import Message, SamplingOverrides, ToolSchema, Turn

__all__ = ["Policy", "PolicyRequest", "ScriptedPolicy", "find_prefill_index", "join_prefill", "make_scripted_turn"]


@dataclass(frozen=True, slots=True)
class PolicyRequest:
    """The inputs from which a policy generates one turn."""

    messages: Sequence[Message]
    tools: Sequence[ToolSchema]
    seed: int  # the episode's seed
    previous_turns: Sequence[Turn]  # this episode's turns so far
    may_continue: bool  # whether the episode can have further turns
    overrides: SamplingOverrides = field(default_factory=SamplingOverrides)
    # The index in `previous_turns` of the last completion in `messages`, or None if the history was rewritten.
    parent_turn_index: int | None = -1
    # The index in `messages` of the assistant message that ends the task's prompt. The first completion continues it.
    prefill_index: int | None = None


class Policy(Protocol):
    """Generates the assistant's turns of an episode."""

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        """Return the next turn, or None if none can be generated, as when the context is full."""


class ScriptedPolicy:
    """Returns fixed turns in order, ignoring the messages. It replays stored episodes and environment checks."""

    def __init__(self, turns: Iterable[Turn]) -> None:
        self._turns = list(turns)

    @classmethod
    def from_script(cls, script: Any) -> "ScriptedPolicy":
        """Create a policy from one step or a list of steps, in the format of `make_scripted_turn`."""
        steps = script if isinstance(script, list) else [script]
        return cls(make_scripted_turn(step, index) for index, step in enumerate(steps))

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        """Return the next fixed turn, or None after the last."""
        return self._turns[len(request.previous_turns)] if len(request.previous_turns) < len(self._turns) else None


def make_scripted_turn(step: Any, turn_index: int) -> Turn:
    """Convert `step` to a turn. It is a text, a tool call as {"name", "arguments"}, or a list of tool calls."""
    if isinstance(step, str):
        return Turn({"role": "assistant", "content": step})
    calls = step if isinstance(step, list) else [step]
    tool_calls = [
        make_tool_call(f"call{turn_index}-{index}", call["name"], call.get("arguments"))
        for index, call in enumerate(calls)
    ]
    return Turn({"role": "assistant", "content": "", "tool_calls": tool_calls})
