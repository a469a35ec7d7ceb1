"""Tests of environment classes: tool schemas, episode lifecycle, validation and task routing."""

import asyncio
import enum
import functools
import sqlite3
import threading
import time
from pathlib import Path
from typing import ClassVar, Literal

import jsonschema
import numpy as np
import pytest
from pydantic import BaseModel
from support.scripted_episodes import make_call, play_episode, play_episodes

import rollforge
from rollforge import InputError
from rollforge.config.evaluation import CheckSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.envs.tools import collect_tools


class Shop:
    closed: ClassVar[list] = []

    def __init__(self, task, discount=0):
        self.database = sqlite3.connect(":memory:")  # usable only on the thread that created it
        self.total = 0
        self.discount = discount
        self.task = task

    def buy(self, item: Literal["tea", "jam"], count: int = 1) -> dict:
        """Adds to the basket.

        Args:
            item: What to buy.
        """
        self.total += self.database.execute("SELECT 10 / ?", [count]).fetchone()[0] - self.discount
        return {"total": self.total}

    def sleep_for(self, seconds: float):
        time.sleep(seconds)

    def reward(self, reply):
        return {"spent": self.total, "polite": 1 / len(reply)}

    def close(self):
        self.closed.append(self.task["prompt"])


def get_tool_results(episode):
    return [message["content"] for message in episode.messages if message["role"] == "tool"]


def test_tool_schema_is_built_from_signature_and_docstring():
    tools = collect_tools(Shop)
    assert list(tools) == ["buy", "sleep_for"]
    assert tools["buy"].schema["function"] == {
        "name": "buy",
        "description": "Adds to the basket.",
        "parameters": {
            "type": "object",
            "additionalProperties": False,
            "required": ["item"],
            "properties": {
                "item": {"type": "string", "enum": ["tea", "jam"], "description": "What to buy."},
                "count": {"type": "integer", "default": 1},
            },
        },
    }


class Tree(BaseModel):
    branches: list["Tree"]


def test_schema_references_are_inlined_unless_recursive():
    Size = enum.Enum("Size", {"S": "small", "L": "large"})

    class NamedTypeTools:
        def set_sizes(self, sizes: list[Size], first: Size = Size.S): ...

        def set_tree(self, tree: Tree): ...

    sizes_schema, tree_schema = (
        tool.schema["function"]["parameters"] for tool in collect_tools(NamedTypeTools).values()
    )
    size = {"enum": ["small", "large"], "type": "string"}
    assert sizes_schema["properties"] == {
        "sizes": {"type": "array", "items": size},
        "first": size | {"default": "small"},
    }
    assert "$defs" not in sizes_schema
    with pytest.raises(jsonschema.ValidationError, match="1 is not of type 'array'"):
        jsonschema.validate({"tree": {"branches": [{"branches": 1}]}}, tree_schema)


def test_decorated_methods_are_tools_and_arrays_serialize_as_json():
    class Sums:
        @staticmethod
        def double_number(number: int):
            return np.array([number, 2 * number]), np.float32(0.5)

        @classmethod
        def get_name(cls, uppercase: bool) -> str:
            return cls.__name__.upper() if uppercase else ""

        @functools.cache  # noqa: B019
        def square_number(self, number: int) -> int:
            return number**2

        @property
        def size(self) -> int:
            return 1

        def reward(self, reply):
            return 0

    calls = [
        make_call("double_number", number=2),
        make_call("get_name", uppercase=True),
        make_call("square_number", number=3),
    ]
    assert get_tool_results(play_episode(Sums, {}, [calls, ""])) == ["[[2, 4], 0.5]", "SUMS", "9"]
    assert list(collect_tools(Sums)) == ["double_number", "get_name", "square_number"]


def test_all_invalid_tools_are_reported_in_one_error():
    class InvalidTools:
        def take_untyped(self, item):
            """Untyped."""

        def take_variadic(self, *items: str): ...

        def take_thread(self, thread: threading.Thread): ...

    with pytest.raises(
        InputError, match=r"`item: str`.*\n.*take_variadic.*\*items.*\n.*take_thread.*has no JSON schema"
    ):
        collect_tools(InvalidTools)


def test_tasks_hook_without_split_returns_only_training_rows():
    env = type("Env", (), {"tasks": staticmethod(lambda: [{"prompt": "?"}]), "reward": lambda self, reply: 0})
    environment = EnvMixture(CheckSettings(env=env)).single_environment
    assert environment.list_builtin_rows("train") == [{"prompt": "?"}]
    assert environment.list_builtin_rows("held_out") == []


def test_episode_state_is_isolated_and_named_rewards_are_summed():
    scripts = [[make_call("buy", item="tea"), "!"], [[make_call("buy", item="jam", count="2")] * 2, "ok"]]
    first, second = play_episodes(Shop, [({}, script) for script in scripts], env_args={"discount": 1})
    assert (first.reward, first.rewards) == (10, {"spent": 9, "polite": 1})
    assert get_tool_results(second) == ['{"total": 4}', '{"total": 8}']


def test_invalid_calls_and_tool_exceptions_are_returned_as_text():
    calls = [
        make_call("by"),
        make_call("close"),
        make_call("buy", item="gin"),
        make_call("buy", item="tea", x=1),
        make_call("buy", item="tea", count=0),
    ]
    episode = play_episode(Shop, {}, [[*calls, {"name": "buy", "arguments": "{oops"}], "x"])
    expected = ["Did you mean 'buy'", "no tool 'close'", "'tea' or 'jam'", "x: Extra", "TypeError", "JSON object"]
    assert [part in result for part, result in zip(expected, get_tool_results(episode), strict=True)] == [True] * 6
    assert (episode.error, episode.reward) == (None, 1)


def test_turn_count_call_count_and_result_length_are_limited():
    class LongResultEnvironment:
        async def get_long_text(self) -> str:
            return "a" * 10**6

        async def reward(self, reply):
            return 1

    episode = play_episode(LongResultEnvironment, {}, [[make_call("get_long_text")] * 20] * 30)
    assert (episode.turns, episode.stop_reason, episode.reward) == (10, "turns", 1)
    assert max(map(len, get_tool_results(episode))) < 17_000
    assert sum("at most 16 calls" in result for result in get_tool_results(episode)) == 40


def test_close_runs_after_success_reward_error_and_timeout():
    Shop.closed.clear()
    cases = [
        ({"prompt": "fine"}, "x"),
        ({"prompt": "raises"}, ""),
        ({"prompt": "hangs"}, [make_call("sleep_for", seconds=60)]),
    ]
    succeeded, failed, timed_out = play_episodes(Shop, cases, env_timeout=0.5)
    assert sorted(Shop.closed) == ["fine", "hangs", "raises"]
    assert (succeeded.error, failed.reward, timed_out.reward) == (None, 0, None)
    assert "ZeroDivisionError" in failed.reward_error
    assert "longer than env_timeout" in timed_out.error


def test_close_runs_when_run_is_aborted():
    closed = []

    class StoppingEnvironment:
        def __init__(self, task):
            self.index = task["index"]

        async def reward(self, reply):
            await asyncio.sleep(60 if self.index else 0.01)
            raise InputError("stop")

        async def close(self):
            await asyncio.sleep(0.01)
            closed.append(self.index)

    with pytest.raises(InputError, match="stop"):
        play_episodes(StoppingEnvironment, [({"index": index}, "") for index in range(3)])
    assert sorted(closed) == [0, 1, 2]


def test_sync_tools_of_different_episodes_run_concurrently():
    barrier = threading.Barrier(4, timeout=20)

    class BarrierEnvironment:
        def wait_at_barrier(self) -> int:
            return barrier.wait()

        def reward(self, reply):
            return 0

    episodes = play_episodes(BarrierEnvironment, [({}, [make_call("wait_at_barrier"), ""])] * 4)
    assert sorted(get_tool_results(episode)[0] for episode in episodes) == ["0", "1", "2", "3"]


def test_non_terminating_reward_function_times_out():
    def loop_forever(reply, task):
        while True:
            pass

    assert (
        "In loop_forever, the episode took longer than env_timeout"
        in play_episode(loop_forever, {}, "", env_timeout=0.2).error
    )


def test_retry_creates_new_environment_instance():
    attempts = []

    class Flaky(Shop):
        def reward(self, reply):
            attempts.append(self.total)
            return 1 / (len(attempts) - 1)

    episode = play_episode(Flaky, {}, [make_call("buy", item="tea"), "x"], retries=2)
    assert attempts == [10, 10]
    assert episode.retries == 1
    assert (episode.reward, episode.error) == (1, None)
    assert len(episode.messages) == 4


@pytest.mark.parametrize(
    ("members", "settings", "message"),
    [
        ({"solution": lambda self: 4}, {}, "Env.solution is public, so it is a tool, but it has neither"),
        ({"cleanup": lambda self: None}, {}, "Did you mean 'close'"),
        ({"tasks": lambda self: []}, {}, "@staticmethod"),
        ({"reward": lambda self, reply, task: 0}, {}, "The task goes to __init__"),
        ({"reward": None}, {}, "needs a method reward"),
        ({"__init__": lambda self: None}, {}, "is instantiated as Env\\(task"),
        ({"__init__": lambda self, task, size=1: None}, {"env_args": {"sise": 2}}, "Did you mean 'size'"),
        ({"__init__": lambda self, task, mixed=True: None}, {"env_args": {"mixed": "no"}}, "as true or false"),
    ],
)
def test_invalid_environment_class_is_rejected(members, settings, message):
    with pytest.raises(InputError, match=message):
        play_episode(type("Env", (), {"reward": lambda self, reply: 0} | members), {}, "", **settings)


def test_entry_point_registers_environment(tmp_path, monkeypatch):
    (tmp_path / "my_games.py").write_text("def echo(reply, task):\n    return len(reply)\n")
    dist_info = Path(tmp_path, "my_games-1.0.dist-info")
    dist_info.mkdir()
    (dist_info / "METADATA").write_text("Name: my-games\nVersion: 1.0\n")
    (dist_info / "entry_points.txt").write_text("[rollforge.environments]\nparrot = my_games:echo\n")
    monkeypatch.syspath_prepend(tmp_path)
    episode = play_episode("parrot", {}, "four")
    assert (episode.env, episode.reward) == ("parrot", 4)


def test_nemo_gym_rows_are_routed_by_agent_ref():
    def make_row(agent, **fields):
        return {"agent_ref": {"type": "responses_api_agents", "name": agent}, **fields}

    cases = [
        (make_row("mcqa_simple_agent", options=[{"A": "x"}, {"B": "y"}], expected_answer="B"), r"\boxed{B}"),
        (make_row("math_with_judge_simple_agent", expected_answer="4"), "4"),
        (make_row("xlam_fc_simple_agent", expected_answers=[]), "no"),
    ]
    env_names = ["math", "mcqa", "function_call"]
    assert [(episode.env, episode.reward) for episode in play_episodes(env_names, cases)] == [
        ("mcqa", 1),
        ("math", 1),
        ("function_call", 1),
    ]
    with pytest.raises(InputError, match="row 1: its 'env' or 'agent_ref' is 'calendar_agent'"):
        play_episode(env_names, make_row("calendar_agent"), "")
    with pytest.raises(InputError, match="To add rewards up"):
        play_episode(env_names, {}, "")


@pytest.mark.parametrize(
    ("reward", "expected_message"),
    [
        (lambda reply, task: 1, "the empty answer earns 1"),
        (lambda reply, task: reply != task["answer"], "the wrong answer earns 1"),
        (lambda reply, task: int(reply) == 4, "the malformed answer fails the episode"),
    ],
)
def test_env_check_detects_faulty_reward(reward, expected_message):
    result = rollforge.check_environment(reward, tasks=[{"prompt": "2+2", "answer": "4"}])
    assert not result["passed"]
    assert any(expected_message in message for message in result["problems"])
