"""Parses expected tool calls, and pairs them with a model's calls."""

from collections.abc import Callable
from typing import Any

from rollforge.data.fields import Fields
from rollforge.data.messages import parse_row_tools
from rollforge.data.tool_calls import make_tool_call
from rollforge.utils.log import warn_once

type Call = dict[str, Any]  # name and arguments


def parse_calls(entries: Any) -> list[Call] | None:
    """Return the list `entries` as calls with decoded arguments, or None if it is malformed."""
    if not isinstance(entries, list):
        return None
    # A call in the Chat Completions format has its name and arguments under "function".
    entries = [(entry.get("function") or entry) if isinstance(entry, dict) else entry for entry in entries]
    if not all(map(_is_call, entries)):
        return None
    calls = [make_tool_call("", entry["name"], entry.get("arguments"))["function"] for entry in entries]
    return calls if all(isinstance(call["arguments"], dict) for call in calls) else None


def _is_call(entry: Any) -> bool:
    """Return whether `entry` is a valid expected call. Arguments under an unknown key would otherwise be ignored."""
    if not isinstance(entry, dict) or "name" not in entry:
        return False
    return "arguments" in entry or entry.keys() <= {"name", "id", "call_id", "type"}


def warn_about_undeclared_tools(row: Fields, expected_calls: list[Call]) -> None:
    """Log a warning if `row` expects a call to a tool that it does not declare, which the model is never offered."""
    declared_names = {tool["function"]["name"] for tool in parse_row_tools(row, "the row")}
    if expected_calls and not declared_names:
        warn_once("Some rows expect a tool call but have no 'tools', so the model is offered no tool to call.")
        return
    for call in expected_calls:
        if str(call["name"]) not in declared_names:
            warn_once(f"A row expects a call to {call['name']!r:.80}, which is not one of its 'tools'.")


def count_matched_calls(expected_calls: list[Call], calls: list[Call], is_match: Callable[[Call, Call], bool]) -> int:
    """Return the size of a maximum one-to-one matching, found by augmenting paths (Kuhn's algorithm).

    A greedy assignment could consume the only call that matches a later expected call.
    """
    assignments: dict[int, Call] = {}

    def assign_call(expected_call: Call, visited_indices: set[int]) -> bool:
        for index, call in enumerate(calls):
            if index not in visited_indices and is_match(expected_call, call):
                visited_indices.add(index)
                if index not in assignments or assign_call(assignments[index], visited_indices):
                    assignments[index] = expected_call
                    return True
        return False

    return sum(assign_call(expected_call, set()) for expected_call in expected_calls)
