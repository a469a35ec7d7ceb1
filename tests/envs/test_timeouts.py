"""Tests that `env_timeout` is charged per episode, cannot be suppressed, and kills the episode's child processes."""

import asyncio
import multiprocessing
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.scripted_episodes import make_call, play_episode, play_episodes
from support.servers import wait_until

import rollforge


class SleepsOnMainThread:
    def __init__(self, task):
        time.sleep(0.03)

    def reward(self, reply):
        time.sleep(0.005)
        return 1


async def block_event_loop(reply):
    await asyncio.sleep(0.01)
    time.sleep(0.03)
    await asyncio.sleep(0.01)
    return 1


class ComputesInThread:
    def respond(self, reply):
        end_time = time.thread_time() + 0.04
        while time.thread_time() < end_time:
            pass

    def reward(self, reply):
        return 1


@pytest.mark.parametrize("env", [SleepsOnMainThread, block_event_loop, ComputesInThread])
def test_episode_is_not_charged_for_other_episodes(env):
    episodes = play_episodes(env, [({}, "")] * 50, env_timeout=1)
    assert [episode.error for episode in episodes] == [None] * 50


def test_hung_constructor_fails_only_its_episode():
    class SlowConstructor:
        def __init__(self, task):
            time.sleep(task["seconds"])

        async def reward(self, reply):
            await asyncio.sleep(0.01)
            return 1

    episodes = play_episodes(SlowConstructor, [({"seconds": seconds}, "") for seconds in (0, 30, 0)], env_timeout=0.5)
    assert [episode.reward for episode in episodes] == [1, None, 1]


def test_calls_of_one_episode_share_the_timeout():
    class SleepingTool:
        async def wait(self) -> None:
            await asyncio.sleep(0.1)

        def reward(self, reply):
            return 1

    episodes = play_episodes(
        SleepingTool, [({}, [[make_call("wait")] * count, ""]) for count in (1, 16)], env_timeout=0.6
    )
    assert [episode.reward for episode in episodes] == [1, None]


def catch_and_return(reply):
    with suppress(BaseException):
        time.sleep(10)
    return 0


def catch_and_retry(reply):
    for _ in range(40):
        with suppress(BaseException):
            time.sleep(0.5)
    Path("finished").touch()
    return 0


def cancel_alarm_and_sleep(reply):
    signal.alarm(0)
    time.sleep(10)
    Path("finished").touch()
    return 0


def catch_during_backtracking(reply):
    with suppress(BaseException):
        re.match(r"(a+)+$", "a" * 40 + "b")
    return 0


async def catch_cancellation(reply):
    with suppress(BaseException):
        await asyncio.sleep(10)
    return 0


async def catch_cancellation_and_retry(reply):
    for _ in range(40):
        with suppress(BaseException):
            await asyncio.sleep(0.5)
    Path("finished").touch()
    return 0


async def block_in_coroutine(reply):
    time.sleep(10)
    Path("finished").touch()
    return 0


@pytest.mark.parametrize(
    "reward",
    [
        *(catch_and_return, catch_and_retry, cancel_alarm_and_sleep, catch_during_backtracking),
        *(catch_cancellation, catch_cancellation_and_retry, block_in_coroutine),
    ],
)
def test_timeout_cannot_be_ignored(reward, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    episode = play_episode(reward, {}, "", env_timeout=0.2)
    assert (episode.reward, Path("finished").exists()) == (None, False)
    assert "longer than env_timeout" in episode.error


def test_timeout_stops_a_loop_on_an_episode_thread():
    has_stopped = threading.Event()
    should_exit = threading.Event()

    class PollingTool:
        def poll_until_exit(self) -> None:
            try:
                while not should_exit.is_set():
                    time.sleep(0.01)
            finally:
                has_stopped.set()

        def reward(self, reply):
            return 1

    try:
        assert play_episode(PollingTool, {}, [make_call("poll_until_exit"), ""], env_timeout=0.2).reward is None
        assert has_stopped.wait(5)
    finally:
        should_exit.set()


def raise_cancelled_error(reply):
    raise asyncio.CancelledError


async def await_cancelled_task(reply):
    task = asyncio.create_task(asyncio.sleep(10))
    task.cancel()
    return await task


@pytest.mark.parametrize(
    ("reward", "expected_cause"),
    [
        (raise_cancelled_error, "CancelledError"),
        (await_cancelled_task, "CancelledError"),
        (lambda reply: 1e308, "magnitude"),
        (lambda reply: {"a": 1e200, "b": 1}, "magnitude"),
    ],
)
def test_escaped_cancellation_or_huge_reward_fails_the_episode(reward, expected_cause):
    episode = play_episode(reward, {}, "")
    assert episode.reward is None
    assert expected_cause in episode.error


# The inner shell is orphaned at once, and keeps the output pipe open.
ORPHANING_COMMAND = "(sh -c 'echo $$ > pid; exec sleep 20' &)"
NESTED_COMMAND = "sh -c 'echo $$ > pid; exec sleep 20'; true"


async def run_async_subprocess():
    await (await asyncio.create_subprocess_shell(NESTED_COMMAND)).wait()


def run_multiprocessing():
    process = multiprocessing.get_context("spawn").Process(target=time.sleep, args=(20,))
    process.start()
    Path("pid").write_text(str(process.pid))
    process.join()


def run_in_thread_pool():
    with ThreadPoolExecutor() as pool:
        pool.submit(subprocess.run, NESTED_COMMAND, shell=True).result()


async def run_in_loop_executor():
    await asyncio.get_running_loop().run_in_executor(None, os.system, NESTED_COMMAND)


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize(
    ("hook", "start_process"),
    [
        ("respond", lambda: subprocess.run(ORPHANING_COMMAND, shell=True, capture_output=True)),
        ("respond", lambda: subprocess.run(["/bin/sh", "-c", NESTED_COMMAND], env={})),
        ("reward", lambda: subprocess.run(NESTED_COMMAND, shell=True)),
        ("reward", lambda: os.system(NESTED_COMMAND)),
        ("reward", run_async_subprocess),
        ("reward", run_multiprocessing),
        ("reward", run_in_thread_pool),
        ("reward", run_in_loop_executor),
    ],
)
def test_timeout_kills_only_child_processes_of_episode(hook, start_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    env = type("Env", (), {"reward": lambda self, reply: 1} | {hook: lambda self, reply: start_process()})
    with subprocess.Popen(["sleep", "20"]) as unrelated_process:
        try:
            episode = play_episode(env, {}, "", env_timeout=0.7)
            assert unrelated_process.poll() is None
        finally:
            unrelated_process.kill()
    assert "longer than env_timeout" in episode.error
    wait_until(lambda: not is_running(int(Path("pid").read_text())), 3)


HUNG_ENVIRONMENT = """
import subprocess, time

class Hung:
    def __init__(self, task):
        pass

    def reward(self, reply):
        with open("pid", "w") as file:
            print(subprocess.Popen(["sleep", "60"]).pid, file=file)
        for _ in range(60):
            try:
                time.sleep(1)
            except:
                pass
        return 0

    def close(self):
        open("closed", "w").close()
"""


def test_sigterm_during_a_hung_reward_stops_the_command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("hung.py").write_text(HUNG_ENVIRONMENT)
    with serve_mock_endpoint(lambda messages: "") as endpoint:
        settings = {"model": "m", "base_url": endpoint.url, "env": lambda reply: 0, "tasks": [{"prompt": "?"}]}
        rollforge.evaluate(**settings, samples=4, out="run")
    command = [sys.executable, "-m", "rollforge", "score", "run", "--env", "hung.py:Hung"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            wait_until(lambda: Path("pid").exists() and Path("pid").read_text())
            process.terminate()
            _, stderr = process.communicate(timeout=20)
        finally:
            process.kill()
    assert (process.returncode, "Traceback" in stderr, Path("closed").exists()) == (130, False, True)
    assert not is_running(int(Path("pid").read_text()))
