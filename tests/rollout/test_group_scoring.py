"""Tests that reward functions with a group signature receive all the completions of a group in one call."""

from contextlib import ExitStack
from itertools import count
from pathlib import Path

import pytest
from aiohttp import web
from support.mock_endpoint import serve_mock_endpoint
from support.servers import start_env_server
from support.tiny_models import read_lines

import rollforge

RANK_SOURCE = """
def rank(completions, **kwargs):
    numbers = [int(completion) for completion in completions]
    return [sorted(numbers).index(number) + 1 for number in numbers]


def rank_texts(final_texts, task):
    return [task["scale"] * position for position in rank(final_texts)]


class Ranking:
    def __init__(self, task):
        self.task = task

    async def reward(self, final_texts, conversations):
        assert len(conversations) == len(final_texts)
        return rank_texts(final_texts, self.task)
"""
TASKS = [{"prompt": "a"}, {"prompt": "b"}]


@pytest.fixture(autouse=True)
def write_reward_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("ranking.py").write_text(RANK_SOURCE)


def read_sorted_rewards(directory):
    """Return each task's rewards, in ascending order."""
    episodes = read_lines(f"{directory}/episodes.jsonl")
    groups = sorted({episode["group"] for episode in episodes})
    return [sorted(episode["reward"] or 0 for episode in episodes if episode["group"] == group) for group in groups]


def serve_counter(fault=None):
    numbers = count()
    return serve_mock_endpoint(lambda messages: str(-next(numbers)), fault)


def run_evaluation(endpoint, env="ranking.py:rank", **settings):
    return rollforge.evaluate(model="m", base_url=endpoint.url, env=env, **{"tasks": TASKS, "out": "run"} | settings)


@pytest.mark.parametrize("concurrency", [1, 3, 64])
def test_eval_and_score_pass_complete_groups_at_any_concurrency(concurrency):
    with serve_counter() as endpoint:
        run_evaluation(endpoint, samples=4, concurrency=concurrency)
    rollforge.score("run", env="ranking.py:rank", concurrency=concurrency, out="scored")
    assert read_sorted_rewards("run") == read_sorted_rewards("scored") == [[1, 2, 3, 4]] * 2


def test_failed_episode_is_excluded_and_rejoins_group_on_resume():
    async def reject_second_request(request):
        return web.json_response({"error": "refused"}, status=400) if len(endpoint.requests) == 2 else None

    with serve_counter(reject_second_request) as endpoint:
        assert run_evaluation(endpoint, samples=3, concurrency=1, retries=0)["failed"] == 1
        assert read_sorted_rewards("run") == [[0, 1, 2], [1, 2, 3]]
        assert run_evaluation(endpoint, samples=4, concurrency=1, retries=0)["failed"] == 0
    assert (read_sorted_rewards("run"), len(endpoint.requests)) == ([[1, 2, 3, 4]] * 2, 9)


def test_lost_connection_retries_entire_group():
    calls = []

    async def count_members(prompts, completions, level):
        calls.append((prompts, level))
        if len(calls) == 1:
            raise ConnectionResetError
        return [len(completions)] * len(completions)

    with serve_counter() as endpoint:
        summary = run_evaluation(endpoint, count_members, tasks=[{"prompt": "a", "level": 5}], samples=3)
    assert (summary["mean_reward"], calls) == (3, [(["a"] * 3, [5] * 3)] * 2)


@pytest.mark.parametrize("is_served", [False, True])
def test_only_the_completion_that_raises_gets_the_reward_error(is_served):
    completions = iter(["30", "many", "10", "20"])
    with serve_mock_endpoint(lambda messages: next(completions)) as endpoint, ExitStack() as stack:
        env = stack.enter_context(start_env_server("ranking.py:rank")).env if is_served else "ranking.py:rank"
        summary = run_evaluation(endpoint, env, tasks=TASKS[:1], samples=4)
    rewards = {episode["messages"][-1]["content"]: episode["reward"] for episode in read_lines("run/episodes.jsonl")}
    assert (rewards, summary["reward_errors"]) == ({"30": 3, "many": 0, "10": 1, "20": 2}, 1)


def test_training_passes_each_group_in_sample_order(job):
    def score_by_index(completions, answer, **kwargs):
        assert len(set(answer)) == 1
        return list(range(len(completions)))

    rollforge.train(**job | {"env": score_by_index, "steps": 1, "eval_tasks": "tasks.jsonl", "eval_samples": 2})
    assert [episode["reward"] for episode in read_lines("run/episodes.jsonl")] == [0, 1, 2, 3] * 2
    assert [episode["reward"] for episode in read_lines("run/eval_episodes.jsonl")] == [0, 1] * 8


@pytest.mark.parametrize(("name", "is_served"), [("rank_texts", False), ("Ranking", False), ("Ranking", True)])
def test_reward_with_final_texts_receives_the_group(name, is_served):
    completions = iter(["<think>99</think>3", "1", "many", "2"])
    with serve_mock_endpoint(lambda messages: next(completions)) as endpoint, ExitStack() as stack:
        env = f"ranking.py:{name}"
        if is_served:
            env = stack.enter_context(start_env_server(env)).env
        summary = run_evaluation(endpoint, env, tasks=[{"prompt": "a", "scale": 10}], samples=4)
    rollforge.score("run", env=f"ranking.py:{name}", out="scored")
    assert read_sorted_rewards("run") == read_sorted_rewards("scored") == [[0, 10, 20, 30]]
    assert summary["reward_errors"] == 1


def test_group_reward_with_wrong_length_is_an_error():
    with serve_counter() as endpoint, pytest.raises(rollforge.RollforgeError, match="a list of 2 rewards, not 1"):
        run_evaluation(endpoint, lambda replies: 1, samples=2)


def test_group_reward_cannot_take_fields_or_read_episode_state():
    class Stateful:
        def respond(self, reply):
            self.last_reply = reply

        def reward(self, replies):
            return [self.last_reply == "a"] * len(replies)

    with pytest.raises(rollforge.InputError, match="scores a group on a new instance"):
        rollforge.check_environment(Stateful, tasks=TASKS)
    with pytest.raises(rollforge.InputError, match=r"scores a group, .* It takes 'answer'"):
        rollforge.check_environment(lambda final_texts, answer: [], tasks=TASKS)
