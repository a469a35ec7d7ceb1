"""The `tool_call` environment: the next action of a recorded conversation, either tool calls or a message."""

from collections import Counter
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, require_field
from rollforge.envs.builtin.call_matching import Call, count_matched_calls, parse_calls, warn_about_undeclared_tools
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    get_agent_name,
    get_episode_calls,
    require_choice,
    require_number,
)
from rollforge.envs.builtin.function_call import FunctionCall
from rollforge.errors import InputError
from rollforge.types import Message, Row, Score, Split

_FLOAT_TOLERANCE = 1e-6
_CALL_SCORING_MODES = ("expected", "exact", "f1")
_DEFAULT_RULE = (0.1, "expected")
# The similarity threshold and the scoring mode that NeMo Gym configures for each prefix of an agent's name.
_RULES_BY_AGENT_PREFIX = {
    "droid_pivot_": (0.0, "expected"),
    "swe_pivot_": (0.0, "expected"),
    "search_pivot_": (0.3, "expected"),
    "parallel_tool_calls_": (0.1, "f1"),
}


class ToolCall:
    """The expected next action: a message, or tool calls whose free-text arguments need only be similar."""

    def __init__(self, task: Row, similarity_threshold: float | None = None, call_scoring: str | None = None) -> None:
        self.task = task
        self.expected = _parse_expected_action(task)
        self.similarity_threshold, self.call_scoring = _resolve_rule(task, similarity_threshold, call_scoring)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return FunctionCall.tasks(split)

    @staticmethod
    def prepare(
        row: Fields, settings: EnvSettings, similarity_threshold: float | None = None, call_scoring: str | None = None
    ) -> Fields:
        """Validate `env_args` and the row's expected action, and add a default prompt."""
        _resolve_rule(row, similarity_threshold, call_scoring)
        warn_about_undeclared_tools(row, _parse_expected_action(row))
        return add_default_prompt(row, settings=settings)

    async def reward(self, final_text: str, messages: list[Message]) -> Score:
        """Return the score of the episode's tool calls, or 1 for any message if no call is expected."""
        calls = get_episode_calls(self.task, messages)
        if calls is None or not (calls or final_text.strip()):
            return Score(0, parsed=False)
        if not self.expected:
            return Score(not calls)
        match_count = count_matched_calls(self.expected, calls, self._is_matching_call)
        if self.call_scoring == "f1":
            return Score(2 * match_count / (len(self.expected) + len(calls)))
        has_valid_count = self.call_scoring == "expected" or len(calls) == len(self.expected)
        return Score(has_valid_count and match_count == len(self.expected))

    def examples(self) -> dict[str, Any]:
        """Return example completions for `env check`."""
        return {"right": [self.expected or "No tool fits."], "wrong": [[{"name": "other", "arguments": {}}]]}

    def _is_matching_call(self, expected: Call, call: Call) -> bool:
        return call["name"] == expected["name"] and self._is_matching_value(expected["arguments"], call["arguments"])

    def _is_matching_value(self, expected: Any, actual: Any) -> bool:
        """Compare two JSON values. The recursion is only as deep as `expected`."""
        if type(expected) in (int, float) and type(actual) in (int, float):
            # A subtraction would overflow for a huge integer.
            is_close = type(expected) is float and expected - _FLOAT_TOLERANCE < actual < expected + _FLOAT_TOLERANCE
            return bool(expected == actual or is_close)
        if type(expected) is not type(actual):
            return False
        if isinstance(expected, dict):
            return expected.keys() == actual.keys() and all(
                self._is_matching_value(value, actual[key]) for key, value in expected.items()
            )
        if isinstance(expected, list):
            return len(expected) == len(actual) and all(map(self._is_matching_value, expected, actual))
        if isinstance(expected, str):
            expected_words = Counter(expected.lower().split())
            actual_words = Counter(actual.lower().split())
            if min(expected_words.total(), actual_words.total()) >= 2:
                shared_count = (expected_words & actual_words).total()
                return shared_count / (expected_words.total() + actual_words.total()) >= self.similarity_threshold
        return bool(expected == actual)


def _resolve_rule(row: Row, similarity_threshold: float | None, call_scoring: str | None) -> tuple[float, str]:
    """Return the similarity threshold and the scoring mode, from `env_args` or else from the row's agent."""
    agent_name = get_agent_name(row)
    default_threshold, default_scoring = next(
        (rule for prefix, rule in _RULES_BY_AGENT_PREFIX.items() if agent_name.startswith(prefix)), _DEFAULT_RULE
    )
    threshold = default_threshold if similarity_threshold is None else similarity_threshold
    return (
        require_number("similarity_threshold", threshold, 0, 0.5),  # identical strings have a similarity of 0.5
        require_choice("call_scoring", call_scoring or default_scoring, _CALL_SCORING_MODES),
    )


def _parse_expected_action(row: Row) -> list[Call]:
    """Return the row's expected calls, or an empty list if it expects a message."""
    action = decode_json_field(require_field(row, "expected_action", "expected_calls", "expected_answers"))
    match action:
        case {"type": "message"}:
            calls: list[Call] | None = []
        case {"type": "function_call_batch"}:
            calls = parse_calls(action.get("calls")) or None
        case _:
            calls = parse_calls([action] if isinstance(action, dict) else action)
    if calls is None:
        raise InputError(
            "'expected_action' should be a call with a 'name' and an object of 'arguments', a list of such calls, "
            'or {"type": "message"}.'
        )
    return calls
