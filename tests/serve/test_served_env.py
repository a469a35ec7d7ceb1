"""The environment server and its client, over the native protocol."""

import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.scripted_episodes import make_call, play_episodes
from support.servers import COUNTER_SOURCE, start_env_server, wait_until
from support.tiny_models import read_lines, read_run_record

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.cli.main import main
from rollforge.envs.remote.server_pool import ServerPool, UnreachableError

BARRIER_ENV_SOURCE = """
import asyncio

arrived, everyone = [], asyncio.Event()

class Crowd:
    async def meet(self) -> str:
        arrived.append(self)
        if len(arrived) == 1000:
            everyone.set()
        await asyncio.wait_for(everyone.wait(), 60)
        self.met = len(arrived)
        return ""

    async def reward(self, reply):
        return self.met
"""

MAZE_ENV_SOURCE = """
import random
from fractions import Fraction

class Maze:
    def __init__(self, task):
        self.task = task

    @staticmethod
    def tasks(split):
        odd = {"goal": (1, 2), "walls": {"a", "b"}, "costs": {1: Fraction(1, 2)}, "big": 10**30, "form": object()}
        return [{"prompt": "odd", "seen": [], **odd}, {"prompt": "plain", "seen": [], "goal": [1, 2]}]

    @staticmethod
    def prepare(row, seed):
        row["seen"].append(seed)
        return row | ({"prompt": str(random.random())} if "draws" in row else {"names": {1: random.random()}})

    def reward(self, reply):
        task = self.task
        is_whole = task["goal"] == (1, 2) and task["walls"] == {"a", "b"} and task["big"] == 10**30
        return (task["costs"][1] if is_whole else 0) + len(task["seen"])
"""


@pytest.fixture(autouse=True)
def counter_env_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLFORGE_TOKEN", raising=False)
    Path("counter.py").write_text(COUNTER_SOURCE)


def read_logged_values(name):
    return Path(name).read_text().split() if Path(name).exists() else []


def count_to_target(messages):
    target = int(messages[0]["content"].split()[-1][:-1])
    return "Done" if messages[-1]["content"] == str(target) else [("add", {"amount": 1})]


def test_reward_error_cause_appears_only_in_server_log():
    with start_env_server("counter.py:Counter") as server:
        failed, scored = play_episodes(server.env, [({"target": 0}, "crash"), ({"target": 0}, "")])
        assert (failed.reward, "1234" in failed.reward_error, scored.reward) == (0, False, 2)
        assert f"Error {failed.reward_error[-9:-1]}: Traceback" in server.stderr_text
        metrics = server.send_request("/metrics")[1].splitlines()
        assert {"rollforge_sessions 0.0", "rollforge_reward_count 1.0", "rollforge_reward_sum 2.0"} <= {*metrics}


def test_training_through_server_matches_local_training(job):
    with start_env_server(job["env"]) as server:
        rollforge.train(**job | {"env": server.env})
    rollforge.train(**job | {"out": "here"})
    assert read_run_record("run") == read_run_record("here")


def test_served_builtin_env_prepares_rows_and_lists_tasks():
    with start_env_server("mcqa") as server, serve_mock_endpoint(lambda _: "\\boxed{B}") as model:
        settings = {"model": "m", "base_url": model.url, "quiet": True}
        remote, local = (
            rollforge.evaluate(env=env, out=out, **settings) for env, out in ((server.env, "a"), ("mcqa", "b"))
        )
        assert remote | {"out": "b"} == local
        with pytest.raises(InputError, match=r"tasks, row 1: .*options"):
            rollforge.evaluate(env=server.env, tasks=[{"question": "?", "answer": "A"}], **settings)
        # Options that `prepare` shuffles must be shuffled once, however the row reaches the server.
        incorrect_answers = {f"Incorrect Answer {index}": f"not {index}" for index in (1, 2, 3)}
        rows = [{"Question": f"{index}?", "Correct Answer": "yes", **incorrect_answers} for index in range(300)]
        local_reward = rollforge.evaluate(env="mcqa", tasks=rows, out="c", **settings)["mean_reward"]
        assert 0 < rollforge.score("c", env=server.env, quiet=True)["mean_reward"] == local_reward
        before = count_prepare_requests(server)
        assert rollforge.evaluate(env=server.env, tasks=rows, out="d", **settings)["mean_reward"] == local_reward
        assert count_prepare_requests(server) - before == 2


def count_prepare_requests(server):
    return float(server.send_request("/metrics")[1].split('prepare",status="200"} ')[1].split()[0])


def test_served_env_grades_same_task_that_model_received():
    Path("maze.py").write_text(MAZE_ENV_SOURCE)
    with start_env_server("maze.py:Maze", "--workers", 2) as server, serve_mock_endpoint(lambda _: "") as model:
        settings = {"model": "m", "base_url": model.url, "quiet": True}
        rollforge.evaluate(env=server.env, samples=2, out="run", **settings)
        rewards = sorted((episode["task_id"], episode["reward"]) for episode in read_lines("run/episodes.jsonl"))
        assert rewards == [("0", 1.5)] * 2 + [("1", 1)] * 2
        row = json.loads(server.send_request("/rollforge/tasks/train.jsonl")[1].splitlines()[0]) | {
            "response": {"output": []}
        }
        assert (
            server.send_request("/verify", row)[1]["reward"],
            server.send_request("/verify", row | {"goal": [0]})[0],
        ) == (1.5, 422)
        with pytest.raises(InputError, match=r"row 1: Maze.prepare returned different prompts"):
            rollforge.evaluate(env=server.env, tasks=[{"draws": 1, "seen": []}], **settings)
        # One server prepares a row, and the other might grade it.
        with (
            start_env_server("maze.py:Maze", "--seed", 1) as other,
            pytest.raises(InputError, match="the same environment"),
        ):
            rollforge.evaluate(env=f"{server.url},{other.url}", **settings)


def test_server_timeout_applies_and_cancelled_open_leaves_no_session(monkeypatch):
    monkeypatch.setattr("rollforge.envs.remote.server_pool.OUTAGE_TIMEOUT_SECONDS", 0.1)
    post = ServerPool.post_json

    async def post_then_cancel_open(self, address, path, payload, headers):
        response = await post(self, address, path, payload, headers)
        if path.endswith("/open"):
            raise asyncio.CancelledError
        return response

    with start_env_server("counter.py:Counter") as server:
        cases = [({"target": 1, "seconds": 1}, [make_call("add", amount=1), ""])]
        assert play_episodes(server.env, cases, env_timeout=0.2)[0].reward == 2
        monkeypatch.setattr(ServerPool, "post_json", post_then_cancel_open)
        with pytest.raises(asyncio.CancelledError):
            play_episodes(server.env, cases)
        assert "rollforge_sessions 0.0" in server.send_request("/metrics")[1]


def test_evaluation_does_not_resume_after_server_code_changes():
    with serve_mock_endpoint(count_to_target) as model:
        settings = {"model": "m", "base_url": model.url, "quiet": True, "out": "run"}
        with start_env_server("counter.py:Counter") as first:
            rollforge.evaluate(env=first.env, limit=1, **settings)
        Path("counter.py").write_text(COUNTER_SOURCE.replace("1 / (1", "2 / (1"))
        with (
            start_env_server("counter.py:Counter", port=first.url.rpartition(":")[2]),
            pytest.raises(InputError, match="env"),
        ):
            rollforge.evaluate(env=first.env, **settings)


def test_server_supports_thousand_concurrent_sessions():
    Path("crowd.py").write_text(BARRIER_ENV_SOURCE)
    with start_env_server("crowd.py:Crowd") as server:
        assert [episode.reward for episode in play_episodes(server.env, [({}, [make_call("meet"), ""])] * 1000)] == [
            1000
        ] * 1000


def test_retried_request_does_not_run_tool_twice(monkeypatch):
    post = ServerPool.post_json
    seen = set()

    async def post_and_drop_first_response(self, address, path, payload, headers):
        if (key := (path, payload["session"], headers.get("Idempotency-Key"))) in seen:
            return await post(self, address, path, payload, headers)
        seen.add(key)
        await asyncio.wait([asyncio.ensure_future(post(self, address, path, payload, headers))], timeout=0.05)
        raise UnreachableError("lost")

    monkeypatch.setattr(ServerPool, "post_json", post_and_drop_first_response)
    with start_env_server("counter.py:Counter") as server:
        cases = [({"target": 2, "seconds": seconds}, [make_call("add", amount=1)] * 2 + [""]) for seconds in (0, 0.3)]
        assert [(episode.rewards["reached"], episode.retries) for episode in play_episodes(server.env, cases)] == [
            (1, 0)
        ] * 2
    assert (len(read_logged_values("calls")), len(read_logged_values("closed"))) == (4, 2)


def run_evaluation(env, model, **overrides):
    tasks = [{"target": 3, "seconds": 0.1}] * 12
    return rollforge.evaluate(env=env, model="m", base_url=model.url, tasks=tasks, out="run", quiet=True, **overrides)


def test_run_continues_after_server_restart():
    with (
        serve_mock_endpoint(count_to_target) as model,
        ThreadPoolExecutor() as pool,
        start_env_server("counter.py:Counter") as first,
    ):
        run = pool.submit(run_evaluation, first.env, model)
        wait_until(lambda: len(read_logged_values("calls")) > 12)
        first.process.kill()
        first.process.wait()
        with start_env_server("counter.py:Counter", port=first.url.rpartition(":")[2]):
            summary = run.result(60)
    assert (summary["episodes"], summary["rewards"]["reached"]) == (12, 1)
    assert max(episode["retries"] for episode in read_lines("run/episodes.jsonl")) == 1


def test_run_stops_when_server_restarts_with_different_code():
    with (
        serve_mock_endpoint(count_to_target) as model,
        ThreadPoolExecutor() as pool,
        start_env_server("counter.py:Counter") as first,
    ):
        run = pool.submit(run_evaluation, first.env, model)
        wait_until(lambda: read_logged_values("calls"))
        first.process.kill()
        first.process.wait()
        Path("counter.py").write_text(COUNTER_SOURCE.replace("1 / (1 +", "9 / (1 +"))
        port = first.url.rpartition(":")[2]
        with (
            start_env_server("counter.py:Counter", port=port),
            pytest.raises(RollforgeError, match="restarted with different code"),
        ):
            run.result(60)
    assert all(episode["reward"] is None or episode["reward"] <= 2 for episode in read_lines("run/episodes.jsonl"))


def test_client_waits_for_starting_server(monkeypatch, capsys):
    monkeypatch.setattr("rollforge.envs.remote.server_pool.STARTUP_TIMEOUT_SECONDS", 30)
    with socket.create_server(("127.0.0.1", 0)) as occupied_socket:
        port = occupied_socket.getsockname()[1]
        assert main(["serve", "env", "sums", "--port", str(port)]) == 2
        assert "address already in use" in capsys.readouterr().err
    with ThreadPoolExecutor() as pool:
        pending_episodes = pool.submit(play_episodes, f"http://127.0.0.1:{port}", [({"answer": "4"}, "4")])
        with start_env_server("sums", port=port):
            assert pending_episodes.result(60)[0].reward == 1


def test_workers_split_episodes_and_dead_worker_is_restarted():
    with (
        serve_mock_endpoint(count_to_target) as model,
        ThreadPoolExecutor() as pool,
        start_env_server("counter.py:Counter", "--workers", 2) as server,
    ):
        run = pool.submit(run_evaluation, server.env, model)
        wait_until(lambda: len(read_logged_values("calls")) >= 12)
        first_calls = read_logged_values("calls")[:12]
        psutil.Process(int(first_calls[0])).kill()
        assert (run.result(60)["episodes"], run.result()["rewards"]["reached"]) == (12, 1)
        assert (len(set(first_calls)), len(set(server.env.split(",")))) == (2, 2)
        children = psutil.Process(server.process.pid).children()
        server.process.kill()
    assert all(child.status() == psutil.STATUS_ZOMBIE for child in psutil.wait_procs(children, timeout=5)[1])


def test_prolonged_server_outage_stops_run(monkeypatch):
    monkeypatch.setattr("rollforge.envs.remote.server_pool.OUTAGE_TIMEOUT_SECONDS", 0.5)
    monkeypatch.setattr("rollforge.envs.remote.server_pool.STARTUP_TIMEOUT_SECONDS", 0.2)
    with serve_mock_endpoint(count_to_target) as model, start_env_server("counter.py:Counter") as server:
        threading.Thread(
            target=lambda: (wait_until(lambda: read_logged_values("calls")), server.process.kill())
        ).start()
        with pytest.raises(RollforgeError, match="When it is back"):
            run_evaluation(server.env, model)
        with pytest.raises(InputError, match="cannot be reached"):
            run_evaluation(server.env, model)
        with pytest.raises(InputError, match="is neither"):
            run_evaluation(model.url, model)


def test_sigterm_drains_open_sessions_and_rejects_new_ones():
    with start_env_server("counter.py:Counter", "--drain-seconds", 60) as server:
        session = {"session": "s" * 16, "task_id": "0", "row": {"target": 1}}
        assert server.send_request("/rollforge/open", session)[0] == 200
        server.process.send_signal(signal.SIGTERM)
        wait_until(lambda: server.send_request("/readyz")[0] == 503)
        assert (
            server.send_request("/livez")[0],
            server.send_request("/rollforge/open", session | {"session": "t" * 16})[0],
        ) == (
            200,
            503,
        )
        assert server.send_request("/rollforge/call", session | make_call("add", amount=1))[1] == {"text": "1"}
        assert server.send_request("/rollforge/score", session | {"reply": "", "messages": []})[1]["reward"] == 2
        assert server.process.wait(20) == 0


def test_sessions_are_limited_and_expire():
    with start_env_server("counter.py:Counter", "--max-sessions", 1, "--session-seconds", 1) as server:
        cookie = server.send_request("/seed_session", {"target": 1})[2]["Set-Cookie"].split(";")[0]
        status, _, headers = server.send_request("/seed_session", {"target": 2})
        assert (status, headers["Retry-After"]) == (429, "1")
        wait_until(lambda: read_logged_values("closed") == ["1"])
        assert server.send_request("/add", {"amount": 1}, Cookie=cookie)[0] == 410
        assert server.send_request("/seed_session", {"target": 2})[0] == 200


def test_nemo_gym_routes_return_floor_after_reward_error():
    Path("parsing.py").write_text("def reward(reply):\n    return int(reply)\n")

    def build_body(text):
        message = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}
        return {"responses_create_params": {"input": "?"}, "target": 1, "response": {"output": [message]}}

    with start_env_server("parsing.py:reward") as server:
        verdicts = [server.send_request("/verify", build_body(text))[1] for text in ("one", "-3", "two")]
    assert [(verdict.get("reward"), "reward_error" in verdict) for verdict in verdicts] == [
        (0, True),
        (-3, False),
        (-3, True),
    ]
    with start_env_server("counter.py:Counter") as server:
        cookie = server.send_request("/reset", build_body(""))[2]["Set-Cookie"].split(";")[0]
        step = server.send_request("/step", build_body("crash"), Cookie=cookie)[1]
    assert (step["reward"], step["terminated"], list(step["info"])) == (0, True, ["reward_error"])
