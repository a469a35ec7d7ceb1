"""Tools that an environment declares as JSON schemas, and runs through `call_tool`."""

import pytest
from support.scripted_episodes import get_tool_results, make_call, play_episode, play_episodes

from rollforge.errors import InputError

AMOUNT_SCHEMA = {
    "type": "object",
    "properties": {"amount": {"type": "integer", "minimum": 1}},
    "required": ["amount"],
    "additionalProperties": False,
}


class RowTools:
    def __init__(self, task):
        self.task = task

    async def call_tool(self, name, arguments):
        if (amount := arguments.pop("amount")) == 5:
            raise ValueError("amount is 5")
        return {name: 6 // (amount - 5)}

    def reward(self, final_text):
        return 1


class ListedTools(RowTools):
    def list_tools(self):
        return self.task["declarations"]

    def get_version(self) -> int:
        """Return the version."""
        return 3


@pytest.mark.parametrize(
    "declaration",
    [
        {"type": "function", "function": {"name": "add", "parameters": AMOUNT_SCHEMA}},
        {"type": "function", "name": "add", "parameters": AMOUNT_SCHEMA},
        {"name": "add", "input_schema": AMOUNT_SCHEMA},
        {"name": "add", "inputSchema": AMOUNT_SCHEMA},
    ],
)
def test_listed_tools_follow_tool_methods_and_validate_arguments(declaration):
    calls = [make_call("add", amount=amount) for amount in (8, 0, "8", 5)]
    calls += [make_call("add", amount=8, extra=1), make_call("ad"), make_call("get_version")]
    episode = play_episode(ListedTools, {"declarations": [declaration]}, [calls, ""])
    assert [tool["function"]["name"] for tool in episode.tools] == ["get_version", "add"]
    assert episode.tools[1]["function"]["parameters"] == AMOUNT_SCHEMA
    assert get_tool_results(episode) == [
        '{"add": 2}',
        "Error: wrong arguments for add: amount: 0 is less than the minimum of 1",
        "Error: wrong arguments for add: amount: '8' is not of type 'integer'",
        "Error: ValueError: amount is 5",
        "Error: wrong arguments for add: Additional properties are not allowed ('extra' was unexpected)",
        "Error: there is no tool 'ad'. Did you mean 'add'? Tools: get_version, add.",
        "3",
    ]
    assert episode.messages[1]["tool_calls"][0]["function"]["arguments"] == {"amount": 8}


def test_call_tool_without_list_tools_runs_the_tools_of_each_row():
    rows = [{"tools": [{"name": name, "parameters": AMOUNT_SCHEMA}]} for name in ("add", "subtract")]
    *episodes, failed_episode = play_episodes(
        RowTools, [(row, [make_call("add", amount=6), ""]) for row in [*rows, {}]]
    )
    assert get_tool_results(episodes[0]) == ['{"add": 6}']
    assert get_tool_results(episodes[1]) == ["Error: there is no tool 'add'. Tools: subtract."]
    assert failed_episode.error == "call_tool needs a list_tools method, or a row with 'tools'."


@pytest.mark.parametrize(
    ("declarations", "expected_error"),
    [
        (None, "The result of list_tools should be a list of tools"),
        ([{"parameters": {}}], "every tool needs a 'name'"),
        ([{"name": "add", "schema": {"properties": {"amount": {}}}}], "under the unknown key 'schema'"),
        ([{"name": "add", "properties": {"amount": {}}}], "under the unknown key 'properties'"),
        ([{"name": "get_version", "outputSchema": {"properties": {"text": {}}}}], "already has a tool named"),
        ([{"name": "get_version"}], "already has a tool named 'get_version'"),
        ([{"name": "add", "parameters": {"type": "array"}}], "should be a JSON schema of type object"),
        ([{"name": "add", "parameters": {"required": 1}}], "'add' has an invalid JSON schema: required: 1 is not"),
        ([{"name": "add", "parameters": {"$ref": "http://127.0.0.1:9/schema"}}], "'add' has an invalid $ref"),
    ],
)
def test_invalid_declaration_is_an_infrastructure_failure(declarations, expected_error):
    episode = play_episode(ListedTools, {"declarations": declarations}, [make_call("add", amount=6), ""])
    assert episode.reward is None
    assert expected_error in episode.error


@pytest.mark.parametrize(
    ("members", "expected_error"),
    [
        ({"list_tools": lambda self: []}, r"needs call_tool\(self, name, arguments\)"),
        ({"call_tool": lambda self, name: ""}, r"should have call_tool\(self, name, arguments\)"),
        ({"call_tool": RowTools.call_tool, "list_tools": lambda self, task: []}, r"should have list_tools\(self\)"),
    ],
)
def test_invalid_tool_hooks_are_rejected_before_the_run(members, expected_error):
    with pytest.raises(InputError, match=expected_error):
        play_episode(type("Invalid", (), {"reward": RowTools.reward} | members), {}, "")
