"""The client fails over from a frozen environment server to a healthy one, but not from a slow one."""

import signal
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from support.scripted_episodes import play_episodes
from support.servers import start_env_server, wait_until

ENVIRONMENTS = '''
import ctypes, os, time

class Graded:
    def __init__(self, task):
        self.seconds = task["seconds"]

    def reward(self, reply):
        with open(type(self).__name__, "a") as log:
            print(os.getpid(), file=log)
        time.sleep(self.seconds)
        return 1

class Deadlocked:
    def reward(self, reply):
        """The first call locks a mutex twice, in C and without the GIL. No signal handler can run."""
        if not os.path.exists("Deadlocked"):
            with open("Deadlocked", "w") as log:
                print(os.getpid(), file=log)
            mutex = ctypes.create_string_buffer(64)
            for _ in range(2):
                ctypes.CDLL(None).pthread_mutex_lock(mutex)
        return 1

class Interactive(Graded):
    async def add(self, amount: int) -> int:
        """Return the amount."""
        return amount
'''
SCRIPT = [{"name": "add", "arguments": {"amount": 1}}, "done"]


@pytest.fixture(autouse=True)
def environments_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLFORGE_TOKEN", raising=False)
    Path("environments.py").write_text(ENVIRONMENTS)


@pytest.fixture
def short_timeouts(monkeypatch):
    monkeypatch.setattr("rollforge.envs.remote.liveness._PROBE_INTERVAL_SECONDS", 0.2)
    monkeypatch.setattr("rollforge.envs.remote.liveness._PROBE_TIMEOUT_SECONDS", 4)


def read_grader_pids(name):
    return [int(line) for line in Path(name).read_text().split()] if Path(name).exists() else []


def run_episodes_with_frozen_server(name, script):
    """Send SIGSTOP to the first of two servers during a reward. Return the episodes and both servers."""
    env = f"environments.py:{name}"
    with (
        start_env_server(env, "--env-timeout", 30) as frozen,
        start_env_server(env, "--env-timeout", 30) as healthy,
        ThreadPoolExecutor() as pool,
    ):
        cases = [({"seconds": 1}, script)] * 4
        episodes = pool.submit(play_episodes, f"{frozen.url},{healthy.url}", cases, retries=1, env_timeout=30)
        wait_until(lambda: frozen.process.pid in read_grader_pids(name), 60)
        frozen.process.send_signal(signal.SIGSTOP)
        try:
            return episodes.result(), frozen, healthy
        finally:
            frozen.process.send_signal(signal.SIGCONT)


def test_episodes_fail_over_from_frozen_server(capsys):
    with ThreadPoolExecutor() as pool:
        results = list(pool.map(run_episodes_with_frozen_server, ["Graded", "Interactive"], ["done", SCRIPT]))
    notices = capsys.readouterr().err
    for episodes, frozen, healthy in results:
        assert [episode.reward for episode in episodes] == [1] * 4
        assert f"{frozen.url} has not answered /livez for 15 s. Its episodes fail over to {healthy.url}." in notices


@pytest.mark.usefixtures("short_timeouts")
def test_server_that_is_blocked_by_slow_reward_keeps_its_episodes(capsys):
    with start_env_server("environments.py:Graded", "--workers", 2) as server, ThreadPoolExecutor() as pool:
        episodes = pool.submit(play_episodes, server.env, [({"seconds": 7}, "done")])
        wait_until(lambda: read_grader_pids("Graded"), 60)
        assert server.send_request("/rollforge")[0] == 200  # queued until the reward returns
        assert episodes.result()[0].reward == 1
    assert len(read_grader_pids("Graded")) == 1
    assert "has not answered" not in capsys.readouterr().err


@pytest.mark.usefixtures("short_timeouts")
def test_episodes_fail_over_from_deadlocked_server(capsys):
    env = "environments.py:Deadlocked"
    with start_env_server(env, "--env-timeout", 2) as deadlocked, start_env_server(env, "--env-timeout", 2) as healthy:
        try:
            (episode,) = play_episodes(f"{deadlocked.url},{healthy.url}", [({}, "done")], env_timeout=2)
        finally:
            deadlocked.process.kill()
    assert (episode.reward, read_grader_pids("Deadlocked")) == (1, [deadlocked.process.pid])
    assert f"Its episodes fail over to {healthy.url}." in capsys.readouterr().err


def test_blocked_server_responds_to_probe_over_tls():
    options = "-newkey rsa:2048 -nodes -subj /CN=localhost -addext subjectAltName=IP:127.0.0.1"
    subprocess.run(f"openssl req -x509 {options} -keyout key -out cert".split(), check=True, capture_output=True)
    context, probe_context = (ssl.create_default_context(cafile="cert") for _ in range(2))
    probe_context.set_alpn_protocols(["http/1.1", "rollforge-liveness"])
    row = {"prompt": "?", "seconds": 6, "response": {"output": []}}
    with (
        start_env_server("environments.py:Graded", "--tls-cert", "cert", "--tls-key", "key") as server,
        ThreadPoolExecutor() as pool,
    ):
        verification = pool.submit(server.send_request, "/verify", row, context=context)
        wait_until(lambda: read_grader_pids("Graded"))
        queued_request = pool.submit(server.send_request, "/rollforge", context=context)
        assert server.send_request("/livez", context=probe_context)[:2] == (200, {"status": "ok"})
        assert not verification.done()
        assert (verification.result()[1]["reward"], queued_request.result()[0]) == (1, 200)


@pytest.mark.usefixtures("short_timeouts")
def test_only_server_is_awaited_with_notice(capsys):
    notices = []

    def has_notice():
        notices.append(capsys.readouterr().err)
        return "No other server is healthy" in "".join(notices)

    with start_env_server("environments.py:Graded") as server, ThreadPoolExecutor() as pool:
        episodes = pool.submit(play_episodes, server.url, [({"seconds": 1}, "done")])
        wait_until(lambda: read_grader_pids("Graded"))
        server.process.send_signal(signal.SIGSTOP)
        try:
            wait_until(has_notice)
        finally:
            server.process.send_signal(signal.SIGCONT)
        assert episodes.result()[0].reward == 1
    assert len(read_grader_pids("Graded")) == 1
