"""Tests that an answer over a grader's limits scores 0, and that an ungradable task is an infrastructure failure."""

import asyncio
import signal

import psutil
import pytest
from support.scripted_episodes import needs_sandbox, play_episode, play_episodes

from rollforge import InputError, errors
from rollforge.envs.builtin.math import Math
from rollforge.sandbox import grader_pool
from rollforge.utils.aio import open_event_loop


def get_outcomes(env, row, completions, seconds=1):
    episodes = play_episodes(env, [(row, completion) for completion in completions], env_args={"seconds": seconds})
    return [episode.error or episode.reward for episode in episodes]


def test_math_answer_over_cpu_limit_scores_zero():
    assert get_outcomes("math", {"answer": "1/4"}, [r"\boxed{7^{7^{7^{7}}}}", r"\boxed{0.25}"]) == [0, 1]


def test_document_over_cpu_limit_scores_zero():
    row = {"schema": {"type": "string", "pattern": "^(a+)+$"}}
    assert get_outcomes("structured_output", row, ['"' + "a" * 60 + '!"', '"aa"'], seconds=0.3) == [0, 1]


def test_document_over_recursion_limit_scores_zero():
    row = {"schema": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1}}
    assert get_outcomes("structured_output", row, ["[" * 900 + "1" + "]" * 900, "[[]]"]) == [0, 1]


@needs_sandbox
def test_reasoning_gym_answer_over_cpu_limit_scores_zero():
    row = {"answer": "[[1]]", "metadata": {"source_dataset": "string_insertion"}}
    assert get_outcomes("reasoning_gym", row, ["<answer>7**7**7**7</answer>", "<answer>[[1]]</answer>"]) == [0, 1]


def test_task_that_fails_for_every_completion_is_not_scored():
    (outcome,) = get_outcomes("math", {"answer": "7^{7^{7^{7}}}"}, [r"\boxed{1}"], seconds=0.5)
    assert "fails for this task, whatever the completion: it used more than 0.5 s of CPU time" in outcome
    row = {"schema": {"properties": {"size": {"$ref": "#/$defs/missing"}}}}
    outcomes = get_outcomes("structured_output", row, ['{"size": 1}', "{}", "{"])
    assert ["/$defs/missing" in str(outcome) for outcome in outcomes] == [True] * 3


def grade_with_signaled_worker(send_signals):
    """Return the reward of a correct answer that is graded while `send_signals(worker)` runs."""

    async def grade_answer():
        environment = Math({"answer": "1/4"}, seconds=1)
        earlier_children = set(psutil.Process().children())
        await environment.reward(r"\boxed{0.25}")
        (worker,) = set(psutil.Process().children()) - earlier_children
        _, score = await asyncio.gather(send_signals(worker), environment.reward(r"\boxed{\frac{2}{8}}"))
        return score.reward

    with open_event_loop() as run_coroutine:
        return run_coroutine(grade_answer())


def test_suspended_worker_does_not_exceed_cpu_limit():
    async def suspend_worker(worker):
        worker.suspend()
        await asyncio.sleep(1.5)
        worker.resume()

    assert grade_with_signaled_worker(suspend_worker) == 1


def test_request_is_retried_after_worker_is_killed():
    async def kill_worker(worker):
        worker.send_signal(signal.SIGKILL)

    assert grade_with_signaled_worker(kill_worker) == 1


FAULTY_GRADER = """
import os
def grade(answer):
    if answer == "allocate":
        return len(bytes(3 << 30))
    if answer == "crash":
        os._exit(3)
    return int(answer)
"""


def test_out_of_memory_and_crash_return_none_and_exception_raises_reward_error(monkeypatch):
    read_source = grader_pool.read_script_source
    monkeypatch.setattr(
        grader_pool, "read_script_source", lambda name: FAULTY_GRADER if name == "faulty" else read_source(name)
    )

    def grade_answer(answer):
        return run_coroutine(grader_pool.grade_in_worker("faulty", answer, control_answer="0", cpu_seconds=5))

    with open_event_loop() as run_coroutine:
        assert [grade_answer(answer) for answer in ("allocate", "crash", "7")] == [None, None, 7]
        with pytest.raises(errors.RewardError, match="ValueError: invalid literal"):
            grade_answer("seven")


@pytest.mark.parametrize("seconds", [0, -1, "10", None])
def test_invalid_cpu_limit_is_rejected(seconds):
    with pytest.raises(InputError, match="seconds in env_args should be a number above 0"):
        play_episode("math", {"answer": "1"}, "1", env_args={"seconds": seconds})
