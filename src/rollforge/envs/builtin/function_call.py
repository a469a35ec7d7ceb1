"""The `function_call` environment: tool calls are compared with the expected calls, and never executed."""

from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, require_field
from rollforge.envs.builtin.call_matching import Call, count_matched_calls, parse_calls, warn_about_undeclared_tools
from rollforge.envs.builtin.common import add_default_prompt, decode_json_field, get_episode_calls, select_example_split
from rollforge.errors import InputError
from rollforge.types import Message, Row, Score, Split

_TOOLS = [
    {
        "name": name,
        "description": description,
        "parameters": {"type": "object", "properties": {key: {"type": json_type}}},
    }
    for name, description, key, json_type in [
        ("weather", "The weather in a city.", "city", "string"),
        ("set_timer", "Starts a timer.", "minutes", "integer"),
    ]
]
_EXAMPLES: list[tuple[str, list[Call]]] = [
    ("What is the weather in Oslo?", [{"name": "weather", "arguments": {"city": "Oslo"}}]),
    (
        "Is it raining in Lima or in Quito?",
        [{"name": "weather", "arguments": {"city": city}} for city in ("Lima", "Quito")],
    ),
    ("Start a timer for 12 minutes.", [{"name": "set_timer", "arguments": {"minutes": 12}}]),
]


class FunctionCall:
    """Tool calls that match the expected calls one to one, in any order. Extra arguments are allowed."""

    def __init__(self, task: Row) -> None:
        self.task = task
        self.expected = _parse_expected_calls(task)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split(
            [{"prompt": text, "tools": _TOOLS, "expected_answers": calls} for text, calls in _EXAMPLES], split
        )

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings | None = None) -> Fields:
        """Validate the row's expected calls, and add a default prompt."""
        warn_about_undeclared_tools(row, _parse_expected_calls(row))
        return add_default_prompt(row, settings=settings)

    async def reward(self, reply: str, messages: list[Message]) -> Score:
        """Return 1 if the episode's tool calls match the expected calls one to one, and 0 otherwise."""
        calls = get_episode_calls(self.task, messages)
        if calls is None:
            return Score(0, parsed=False)
        match_count = count_matched_calls(self.expected, calls, _is_matching_call)
        return Score(match_count == len(self.expected) == len(calls), parsed=bool(calls or not self.expected))

    def examples(self) -> dict[str, Any]:
        """Return example completions for `env check`."""
        return {
            "right": [self.expected or "No tool fits."],
            "wrong": [[*self.expected, {"name": "other", "arguments": {}}]],
        }


def _parse_expected_calls(row: Row) -> list[Call]:
    """Return the row's expected calls. Raise InputError if they are malformed."""
    calls = parse_calls(decode_json_field(require_field(row, "expected_answers", "expected_calls", "answers")))
    if calls is None:
        raise InputError(
            "'expected_answers' should be a list of calls, each with a 'name' and an object of 'arguments'."
        )
    return calls


def _is_matching_call(expected: Call, call: Call) -> bool:
    """Return whether `call` has the expected name and arguments. It may have additional arguments."""
    arguments = call["arguments"]
    return call["name"] == expected["name"] and all(
        key in arguments and _is_equal_json(arguments[key], value) for key, value in expected["arguments"].items()
    )


def _is_equal_json(left: Any, right: Any) -> bool:
    """Return whether two values are equal as JSON, where true is not 1 at any depth."""
    if left != right:
        return False
    if isinstance(left, dict):
        return all(_is_equal_json(value, right[key]) for key, value in left.items())
    if isinstance(left, list):
        return all(map(_is_equal_json, left, right))
    return isinstance(left, bool) == isinstance(right, bool)
