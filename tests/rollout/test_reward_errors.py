"""Tests that an environment exception never raises a model's reward, and that infrastructure failures are unscored."""

import asyncio
import json
import re
import socket
import sqlite3
import sys
import urllib.error
import urllib.request
import zlib
from collections import defaultdict
from itertools import count, cycle
from pathlib import Path

import aiohttp
import httpx
import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.scripted_episodes import make_call, play_episode
from support.tiny_models import read_lines
from transformers import AutoTokenizer

import rollforge
from rollforge import RollforgeError
from rollforge.cli.main import main


@pytest.fixture(autouse=True)
def use_temporary_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def echo_prompt(messages):
    return messages[0]["content"]


def run_evaluation(env, prompts, generate_completion=echo_prompt, **settings):
    """Evaluate `env` on `prompts` with `generate_completion`, which echoes the prompt by default."""
    with serve_mock_endpoint(generate_completion) as endpoint:
        tasks = [{"prompt": prompt} for prompt in prompts]
        return rollforge.evaluate(model="m", base_url=endpoint.url, env=env, tasks=tasks, **settings)


def read_rewards(directory):
    episodes = read_lines(f"{directory}/episodes.jsonl")
    return [
        episode["reward"] for episode in sorted(episodes, key=lambda episode: (episode["group"], episode["sample"]))
    ]


def parse_integer(reply):
    return int(reply)


@pytest.mark.parametrize(
    "reward",
    [
        lambda reply: int(reply) == 7,
        lambda reply: re.fullmatch(r"\d", reply)[0] == "7",
        lambda reply: 1 if reply == "7" else None,
        lambda reply: 1 if reply == "7" else float("nan"),
        lambda reply: 1 if reply == "7" else -1e308,
        lambda reply: 1 if reply == "7" else sys.exit(1),
    ],
)
def test_reward_error_counts_as_a_wrong_answer(reward):
    summary = run_evaluation(reward, ["7", "seven", "7 or 8", "none", "?"], samples=2)
    assert (summary["mean_reward"], summary["failed"], summary["episodes"]) == (0.2, 0, 10)
    assert (summary["reward_errors"], summary["pass_at_k"]) == (8, {"1": 0.2, "2": 0.2})


def test_first_traceback_is_printed_once_and_every_one_is_stored(capsys):
    run_evaluation(parse_integer, ["1", "a", "b"], out="run")
    assert capsys.readouterr().err.count("return int(reply)") == 1
    errors = [episode["reward_error"] for episode in read_lines("run/episodes.jsonl") if episode["retries"] == 2]
    assert [("in parse_integer" in error, "ValueError" in error) for error in errors] == [(True, True)] * 2


def test_evaluation_floor_is_its_lowest_reward_in_score_and_compare_too():
    run_evaluation(lambda reply: {"value": int(reply), "format": 1}, ["x", "-2", "5", "-9"], out="first")
    assert read_rewards("first") == [-8, -1, 6, -8]
    summary = rollforge.score("first", env=parse_integer, out="second")
    assert (read_rewards("second"), summary["reward_errors"]) == ([-9, -2, 5, -9], 1)
    assert json.loads(Path("first/summary.json").read_text())["rewards"] == {"value": -3.75, "format": 0.75}
    comparison = rollforge.compare("first", "second")
    assert (comparison["tasks"], comparison["difference"]) == (4, -1)


def test_compare_counts_failed_episodes_and_reward_errors_of_each_run(capsys):
    def parse_or_disconnect(reply):
        if reply == "offline":
            raise ConnectionResetError
        return int(reply)

    prompts = ["1", "x", "offline"]
    run_evaluation(parse_or_disconnect, prompts, samples=2, retries=0, out="first")
    run_evaluation(parse_integer, prompts, samples=3, retries=0, out="second")
    comparison = rollforge.compare("first", "second")
    assert (comparison["failed"], comparison["reward_errors"]) == ([2, 0], [2, 6])
    capsys.readouterr()
    assert main(["compare", "first", "second"]) == 0
    output = capsys.readouterr().out
    assert "Failed episodes, left out: 2 in the first run and 0 in the second." in output
    assert "Reward errors, at the floor: 2 in the first run and 6 in the second." in output


def test_resumed_evaluation_keeps_reward_errors_and_lowers_their_floor():
    tasks = [{"prompt": prompt} for prompt in ("x", "-1", "-4")]
    with serve_mock_endpoint(echo_prompt) as endpoint:
        settings = {"model": "m", "base_url": endpoint.url, "env": parse_integer, "tasks": tasks, "out": "run"}
        assert rollforge.evaluate(**settings, limit=2)["mean_reward"] == -1
        assert rollforge.evaluate(**settings)["mean_reward"] == -3
    assert (len(endpoint.requests), read_rewards("run")) == (3, [-4, -1, -4])


def test_evaluation_with_only_reward_errors_stops_and_accepts_a_corrected_reward():
    with pytest.raises(RollforgeError, match=r"(?s)All 2 episodes.*return int\(reply\)"):
        run_evaluation(parse_integer, ["a", "bc"], out="run")
    assert run_evaluation(lambda reply: len(reply), ["a", "bc"], out="run")["mean_reward"] == 1.5


def check_answer_first(reply, answer):
    expected = int(answer)
    return int(reply) == expected


def parse_in_loop(reply, task):
    number = None
    for attempt in range(2):
        if attempt:
            return number + 1
        number = 1 if reply.isdigit() else None
    return 0


def parse_in_handler(reply, task):
    try:
        return int(reply)
    except ValueError:
        return task["hint"]


def test_reward_that_raises_before_reading_the_completion_is_an_infrastructure_failure():
    broken_task = play_episode(check_answer_first, {"answer": "n/a"}, "3")
    assert (broken_task.reward, "n/a" in broken_task.error) == (None, True)
    rewards = (check_answer_first, parse_in_loop, parse_in_handler)
    assert [play_episode(reward, {"answer": "3"}, "three").reward for reward in rewards] == [0, 0, 0]


class Game:
    def __init__(self, task):
        self.move = None

    def respond(self, reply):
        self.move = reply
        return "Again." if reply == "pass" else {"up": None, "down": None, "left": None}[reply]

    def reward(self, reply):
        return {"up": 1, "left": 1}[self.move]

    def close(self):
        assert self.move != "left"


def test_exceptions_in_respond_reward_and_close_are_reward_errors():
    summary = run_evaluation(Game, ["up", "sideways", "down", "left"], out="run")
    assert (summary["mean_reward"], summary["reward_errors"]) == (0.25, 3)
    assert rollforge.score("run", env=Game)["mean_reward"] == 0.25


class Lottery:
    tickets = count()

    def respond(self, reply):
        return f"Ticket {next(self.tickets)}." if reply == "start" else None

    def reward(self, reply):
        return int(reply)


class Agent:
    async def agent(self, base_url, messages):
        async with (
            aiohttp.ClientSession() as session,
            session.post(f"{base_url}/chat/completions", json={"messages": messages}) as response,
        ):
            return str(int((await response.json())["choices"][0]["message"]["content"]))

    def reward(self, reply):
        return int(reply)


@pytest.mark.parametrize("env", [Lottery, Agent])
def test_retry_of_a_reward_error_does_not_sample_the_model_again(env):
    answers = {"hard": iter(["oops", "1", "1"]), "easy": cycle("1")}

    def generate_completion(messages):
        return "start" if env is Lottery and len(messages) == 1 else next(answers[messages[0]["content"]])

    run_evaluation(env, ["hard", "easy"], generate_completion, out="run")
    assert read_rewards("run") == [0, 1]


def get_closed_url():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"http://127.0.0.1:{listener.getsockname()[1]}"


def request_with_urllib():
    urllib.request.build_opener(urllib.request.ProxyHandler({})).open(get_closed_url())


def request_with_httpx():
    httpx.get(get_closed_url(), trust_env=False, verify=False)


def request_with_aiohttp():
    async def send_request():
        with socket.create_server(("127.0.0.1", 0)) as silent_server:
            async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(total=0.05)) as session:
                await session.get(f"http://127.0.0.1:{silent_server.getsockname()[1]}")

    asyncio.run(send_request())


def read_silent_socket():
    reader, writer = socket.socketpair()
    with reader, writer:
        reader.settimeout(0.01)
        reader.recv(1)


def raise_wrapped_connection_error():
    try:
        raise ConnectionResetError
    except OSError:
        raise RuntimeError("the judge is down") from None


def raise_http_status(status):
    httpx.Response(status, request=httpx.Request("GET", "http://127.0.0.1")).raise_for_status()


def raise_error(error):
    raise error


@pytest.mark.parametrize(
    ("fail", "is_infrastructure"),
    [
        (request_with_urllib, True),
        (request_with_httpx, True),
        (request_with_aiohttp, True),
        (read_silent_socket, True),
        (raise_wrapped_connection_error, True),
        (lambda: raise_http_status(503), True),
        (lambda: raise_http_status(404), False),
        (lambda: raise_error(TimeoutError("the program ran too long")), False),
        (lambda: raise_error(BrokenPipeError()), False),
        (lambda: raise_error(sqlite3.OperationalError("no such table: connection refused")), False),
    ],
)
def test_only_a_lost_connection_is_an_infrastructure_failure(fail, is_infrastructure):
    class Service:
        def query(self) -> str:
            return fail()

        def reward(self, reply):
            return fail() if reply == "grade" else 1

    in_tool, in_reward = (play_episode(Service, {}, script) for script in ([make_call("query"), ""], "grade"))
    assert (in_tool.reward, in_reward.reward) == ((None, None) if is_infrastructure else (1, 0))


@pytest.mark.parametrize("error_type", [ConnectionError, ValueError])
def test_password_in_a_tool_exception_reaches_neither_model_nor_record(error_type):
    class Database:
        def query(self) -> str:
            raise error_type("cannot use mysql://app:" + "c0rrect-" + "horse@db:3306/shop")

        def reward(self, reply):
            return 1

    episode = play_episode(Database, {}, [make_call("query"), ""])
    assert "cannot use mysql://app:" in repr(episode)
    assert "c0rrect-horse" not in repr(episode)


def test_huge_exception_messages_are_truncated(capsys):
    def raise_long_error(reply):
        if reply != "fine":
            raise {"lost": ConnectionError, "bad": ValueError}[reply](f"{reply} " * 1_000_000)
        return 1

    summary = run_evaluation(raise_long_error, ["fine", "lost", "bad"], out="run")
    assert Path("run/episodes.jsonl").stat().st_size < 30_000
    assert len(capsys.readouterr().err) < 30_000
    assert next(iter(summary["reward_error_causes"])).startswith("ValueError: bad bad")


def penalize_or_raise(reply):
    checksum = zlib.crc32(reply.encode())
    if checksum % 3 == 0:
        raise ValueError("unparsable")
    return {"error": -1 - checksum % 7, "style": checksum % 5}


@pytest.mark.parametrize(
    "settings",
    [{"algo": "grpo"}, {"algo": "gdpo", "reward_weights": {"style": -1}}, {"algo": "grpo", "sampling_rounds": 2}],
)
def test_training_gives_reward_errors_the_lowest_advantage_of_their_group(job, settings):
    overrides = {"env": penalize_or_raise, "steps": 1, "group_size": 12, "eval_tasks": "tasks.jsonl", "eval_samples": 3}
    summary = rollforge.train(**job | overrides | settings)
    groups = defaultdict(list)
    for episode in read_lines("run/episodes.jsonl"):
        groups[episode["group"]].append(episode)
    assert summary["failed"] == 0
    error_count = 0
    for group in groups.values():
        valid = [episode for episode in group if not episode["reward_error"]]
        for episode in [episode for episode in group if episode["reward_error"]]:
            error_count += 1
            assert episode["reward"] == min(0, *(member["reward"] for member in valid))
            assert episode["advantage"] <= min(member["advantage"] for member in valid)
    assert 0 < error_count == read_lines("run/metrics.jsonl")[0]["reward_errors"] == summary["reward_errors"]
    held_out = [episode for episode in read_lines("run/eval_episodes.jsonl") if episode["step"] == 0]
    lowest_reward = min(episode["reward"] for episode in held_out if not episode["reward_error"])
    assert {episode["reward"] for episode in held_out if episode["reward_error"]} == {min(lowest_reward, 0)}


def test_collector_floor_is_the_lowest_reward_of_the_same_task(job):
    tasks = [{"prompt": "a", "scale": -1}, {"prompt": "b", "scale": -10}]
    texts = cycle(["2", "x", "3"])
    tokenizer = AutoTokenizer.from_pretrained(job["model"])

    def generate(prompts, max_new_tokens):
        completions = [tokenizer.encode(next(texts), add_special_tokens=False) for _ in prompts]
        return [(token_ids, [0.0] * len(token_ids)) for token_ids in completions]

    with rollforge.Collector(env=lambda reply, scale: int(reply) * scale, model=job["model"], tasks=tasks) as collector:
        episodes = collector.collect([task for task in collector.tasks() for _ in range(3)], generate)
    assert [episode.reward for episode in episodes] == [-2, -3, -3, -20, -30, -30]


def test_score_inherits_env_args_for_equivalent_env_path():
    source = "class Scaled:\n    def __init__(self, task, scale=1):\n        self.scale = scale\n"
    Path("scaled.py").write_text(source + "    def reward(self, reply):\n        return self.scale\n")
    run_evaluation("scaled.py:Scaled", ["?"], env_args={"scale": 3}, out="run")
    assert rollforge.score("run", env="./scaled.py:Scaled")["mean_reward"] == 3


def test_tool_exception_that_cannot_be_formatted_goes_to_the_model():
    class QuotaError(Exception):
        def __str__(self):
            return self.unset_attribute

    class Shop:
        def buy(self) -> None:
            raise QuotaError

        def reward(self, reply):
            return 1

    episode = play_episode(Shop, {}, [make_call("buy"), ""])
    assert (episode.reward, episode.messages[-2]["content"]) == (1, "Error: QuotaError")
