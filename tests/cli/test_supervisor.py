"""An uninterruptible call into C fails only its episode, and does not prevent the command from stopping."""

import json
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import psutil
import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.servers import wait_until

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the supervisor needs Linux")

ENVIRONMENTS = """
import hashlib, os, re, signal, subprocess, time

def start_child():
    with open("pids.partial", "w") as file:
        print(os.getpid(), subprocess.Popen(["sleep", "100"]).pid, file=file)
    os.rename("pids.partial", "pids")

def hold_gil(reply):
    signal.signal(signal.SIGALRM, signal.SIG_DFL)  # which raises unless this is the main thread
    if reply == "block":
        start_child()
        max(range(10**15))
    return 1

def release_gil(completions, **kwargs):
    if completions[0] == "block":
        start_child()
        hashlib.pbkdf2_hmac("sha512", b"a", b"b", 2**31 - 1)
    return [1] * len(completions)

class HoldsGilInThread:
    def respond(self, reply):
        if reply == "block":
            start_child()
            re.match(r"(x+x+)+y", "x" * 80)

    def reward(self, reply):
        return 1

class ClosesSlowly:
    def reward(self, reply):
        start_child()
        time.sleep(100)

    def close(self):
        time.sleep(0.5)
        open("closed", "w").close()

def return_zero(reply):
    return 0
"""


@pytest.fixture
def start_command(tmp_path, monkeypatch):
    """Return a function that starts a command. `eval` gets three tasks, and a model that echoes their prompts."""
    monkeypatch.chdir(tmp_path)
    Path("blocking.py").write_text(ENVIRONMENTS)
    Path("tasks.jsonl").write_text("".join(f'{{"prompt": "{prompt}"}}\n' for prompt in ("first", "block", "last")))
    with serve_mock_endpoint(lambda messages: messages[-1]["content"]) as endpoint, ExitStack() as stack:

        def start_process(command, name, *arguments):
            if command == "eval":
                arguments += ("--model", "m", "--base-url", endpoint.url, "--tasks", "tasks.jsonl")
            argv = [sys.executable, "-m", "rollforge", command, *arguments, "--env", f"blocking.py:{name}", "--json"]
            pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
            process = stack.enter_context(subprocess.Popen(argv, text=True, process_group=0, **pipes))
            stack.callback(process.kill)
            return process

        yield start_process


def read_pids():
    wait_until(Path("pids").exists, 60)
    return [int(pid) for pid in Path("pids").read_text().split()]


def get_status(pid):
    try:
        return psutil.Process(pid).status()
    except psutil.NoSuchProcess:
        return psutil.STATUS_ZOMBIE


def wait_for_exit(pids):
    wait_until(lambda: all(get_status(pid) == psutil.STATUS_ZOMBIE for pid in pids), 10)


def assert_only_blocking_episode_failed(process):
    stdout, stderr = process.communicate(timeout=60)
    assert process.returncode == 0, stderr
    summary = json.loads(stdout)
    episodes = [json.loads(line) for line in Path(summary["out"], "episodes.jsonl").read_text().splitlines()]
    outcomes = sorted((episode["group"], episode["reward"]) for episode in episodes)
    assert outcomes == [(0, 1), (1, None), (2, 1)]
    assert 'blocking.py", line' in stderr
    wait_for_exit(read_pids())


@pytest.mark.parametrize("name", ["release_gil", "HoldsGilInThread"])
def test_uninterruptible_call_fails_only_its_episode(start_command, name):
    assert_only_blocking_episode_failed(start_command("eval", name, "--env-timeout", "1"))


def test_score_restarts_after_uninterruptible_call(start_command):
    assert start_command("eval", "return_zero", "--out", "run").wait(60) == 0
    assert_only_blocking_episode_failed(start_command("score", "hold_gil", "run", "--env-timeout=1", "--out=scored"))


def test_sigterm_ends_an_uninterruptible_call(start_command):
    process = start_command("eval", "hold_gil")
    pids = read_pids()
    wait_until(lambda: psutil.Process(pids[0]).status() == psutil.STATUS_RUNNING, 10)
    process.terminate()
    _, stderr = process.communicate(timeout=30)
    assert (process.returncode, "Stopped." in stderr) == (130, True)
    wait_for_exit(pids)


def test_signal_to_the_process_group_is_delivered_once(start_command):
    process = start_command("eval", "ClosesSlowly", "--limit", "1")
    read_pids()
    os.killpg(process.pid, signal.SIGTERM)
    assert (process.wait(30), Path("closed").exists()) == (130, True)


def test_sigstop_sigcont_and_sigkill_reach_the_supervised_process(start_command):
    process = start_command("eval", "ClosesSlowly", "--limit", "1")
    pid, sleep_pid = read_pids()
    os.kill(sleep_pid, signal.SIGKILL)
    process.send_signal(signal.SIGSTOP)
    wait_until(lambda: get_status(pid) == psutil.STATUS_STOPPED, 10)
    time.sleep(1)  # longer than the supervisor's poll interval
    process.send_signal(signal.SIGCONT)
    wait_until(lambda: get_status(pid) == psutil.STATUS_SLEEPING, 10)
    process.kill()
    wait_for_exit([pid])
