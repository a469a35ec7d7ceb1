"""NeMo Gym's protocol, as implemented by the environment server and by the client."""

import asyncio
import json
import secrets
import socket
from pathlib import Path

import pytest
from aiohttp import web
from support.mock_endpoint import serve_application, serve_mock_endpoint
from support.scripted_episodes import make_call, play_episodes
from support.servers import COUNTER_SOURCE, start_env_server

from rollforge.data.tool_calls import parse_tool_schemas
from rollforge.envs.remote.nemo_gym import NemoGymEnvironment
from rollforge.envs.remote.server_pool import ServerPool
from rollforge.rollout.policy import ScriptedPolicy
from rollforge.rollout.runner import EpisodeRunner
from rollforge.types import Task, Turn
from rollforge.utils.aio import open_event_loop


@pytest.fixture(autouse=True)
def counter_env_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("ROLLFORGE_TOKEN", raising=False)
    Path("counter.py").write_text(COUNTER_SOURCE)


ROW = {"responses_create_params": {"input": "Count to 2.", "temperature": None}, "target": 2}


def make_response(text):
    return {"output": [{"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": text}]}]}


def get_cookie(http_response):
    return http_response[2]["Set-Cookie"].split(";")[0]


def test_session_is_identified_by_cookie():
    with start_env_server("counter.py:Counter") as server:
        cookie, other = (get_cookie(server.send_request("/seed_session", ROW)) for _ in range(2))
        assert server.send_request("/add", {"amount": 2}, Cookie=cookie)[1] == "2"
        assert server.send_request("/ng-rollout/0-1/add", {"amount": 5}, Cookie=other)[1] == "5"
        assert server.send_request("/add", {"amount": None}, Cookie=cookie)[1].startswith("Error: wrong arguments")
        # Under NeMo Gym's agent a model can reach this route. It must not be able to choose its task.
        rejected = server.send_request("/seed_session", ROW | {"target": 5}, Cookie=other)
        assert (rejected[0], get_cookie(rejected)) == (409, other)
        rollouts = [
            server.send_request("/verify", ROW | {"response": make_response("")}, Cookie=session)[1]
            for session in (cookie, other)
        ]
        expected_fields = {"reward_components": {"reached": 1, "brief": 1}, "response": make_response("")}
        assert rollouts[0] == {
            "responses_create_params": ROW["responses_create_params"],
            "reward": 2,
            **expected_fields,
        }
        assert (
            server.send_request("/verify", ROW | {"response": make_response("again")}, Cookie=cookie)[1]["reward"] == 2
        )  # as a retry
        assert server.send_request("/add", {"amount": 1}, Cookie=cookie)[0] == 410
        assert server.send_request("/close_session", {"resources_session_id": "x"}, Cookie=cookie)[:2] == (
            200,
            {"resources_session_id": "x"},
        )
        metrics = server.send_request(
            "/aggregate_metrics", {"verify_responses": [rollout | {"_ng_task_index": 0} for rollout in rollouts]}
        )[1]
        assert (metrics["key_metrics"], metrics["group_level_metrics"][0]["num_rollouts"]) == ({"mean/reward": 1.5}, 2)
        assert metrics["agent_metrics"]["std/reward"] == pytest.approx(0.5**0.5)


def test_model_cannot_call_protocol_routes_as_tools():
    with start_env_server("counter.py:Counter") as server:
        cookie = get_cookie(server.send_request("/seed_session", ROW))
        typed = {"resources_session_id": "x", "task_data": {"target": 0}}
        attempts = [
            ("/verify", {"prompt": "?", "target": 0, "response": make_response("")}, 409),
            ("/step", {"response": make_response("")}, 409),
            ("/seed_session", typed, 409),
            ("/rollforge/prepare", {"rows": [{"target": 2}]}, 403),
            ("/rollforge/tasks/train", {}, 405),
            ("/no_such_tool", {}, 404),
            ("/add", b"{", 422),
        ]
        for path, body, status in attempts:
            http_response = server.send_request(path, body, Cookie=cookie)
            assert (path, http_response[0], get_cookie(http_response)) == (path, status, cookie)
        keys = ["9", "1", "9", "1", "5"]  # a client may have several calls in flight, with arbitrary keys
        assert [server.send_request("/add", {"amount": 1}, Cookie=cookie, Idempotency_Key=key)[1] for key in keys] == [
            *"12123"
        ]


def test_model_that_closes_its_own_session_gets_floor():
    call = {"type": "function_call", "call_id": "c", "name": "close_session", "arguments": "{}"}
    with start_env_server("counter.py:Counter") as server:
        cookie = get_cookie(server.send_request("/seed_session", ROW))
        server.send_request("/close_session", {}, Cookie=cookie)
        status, verdict, _ = server.send_request("/verify", ROW | {"response": {"output": [call]}}, Cookie=cookie)
    assert (status, verdict.get("reward"), "reward_error" in verdict) == (200, 0, True)


def test_reused_cookie_does_not_get_reward_of_another_task():
    final_body = ROW | {"response": make_response(""), "_ng_task_index": 0}
    with start_env_server("counter.py:Counter") as server:
        cookie = get_cookie(server.send_request("/seed_session", ROW))
        for forged_fields in ({"target": 0}, {"Target": 0}):  # as a model might, under NeMo Gym's agent
            server.send_request("/close_session", {}, Cookie=cookie)
            row = {"responses_create_params": ROW["responses_create_params"]} | forged_fields
            assert server.send_request("/seed_session", row, Cookie=cookie)[0] == 200
            assert server.send_request("/verify", final_body, Cookie=cookie)[0] == 409
        assert (
            server.send_request(
                "/verify", {key: value for key, value in final_body.items() if key != "target"}, Cookie=cookie
            )[1]["reward"]
            == 2
        )
        assert [server.send_request(path, ROW, Cookie=cookie)[0] for path in ("/seed_session", "/close_session")] == [
            200,
            200,
        ]
        assert server.send_request("/verify", final_body, Cookie=cookie)[0] == 410


def test_client_chosen_session_id_is_idempotent_and_closes_permanently():
    seed = {"resources_session_id": "a", "episode_id": {}, "task_id": {}, "task_data": {"secret": 3}}
    with start_env_server("guess_number") as server:
        first, repeated = (server.send_request("/seed_session", seed) for _ in range(2))
        assert (first[1], get_cookie(first)) == ({"resources_session_id": "a"}, get_cookie(repeated))
        other = server.send_request("/seed_session", seed | {"task_data": {"secret": 4}})
        assert (other[0], get_cookie(other) == get_cookie(first)) == (409, False)
        final_body = {"secret": 3, "responses_create_params": {"input": "?"}, "response": make_response("3")}
        assert server.send_request("/verify", final_body, Cookie=get_cookie(first))[1]["reward"] == 1  # `respond` ran
        for name, is_seeded in (("b", True), ("c", False)):
            session_fields = {"resources_session_id": name}
            assert not is_seeded or server.send_request("/seed_session", seed | session_fields)[0] == 200
            assert [server.send_request("/close_session", session_fields)[:2] for _ in range(2)] == [
                (200, session_fields)
            ] * 2
            assert server.send_request("/seed_session", seed | session_fields)[0] == 410
        assert "rollforge_sessions 0.0" in server.send_request("/metrics")[1]


def test_reset_and_step_routes_run_multi_turn_episode():
    with start_env_server("counter.py:Counter", "--max-turns", 3) as server:
        row = json.loads(server.send_request("/rollforge/tasks/train.jsonl")[1].splitlines()[0])
        assert [tool["name"] for tool in row["responses_create_params"]["tools"]] == ["add"]
        add_call_response = {
            "output": [{"type": "function_call", "call_id": "c", "name": "add", "arguments": '{"amount": 2}'}]
        }
        for last_text, end_field in (("", "terminated"), ("wait", "truncated")):
            cookie = get_cookie(server.send_request("/reset", row))
            turns = [
                (add_call_response, "a"),
                (add_call_response, "a"),
                (make_response("wait"), "b"),
                (make_response(last_text), "c"),
                (make_response(last_text), "c"),
            ]
            steps = [
                server.send_request("/step", row | {"response": turn, "_ng_step_request_id": key}, Cookie=cookie)[1]
                for turn, key in turns
            ]
            assert steps[0]["info"] == steps[1]["info"] == {"tool_outputs": [{"call_id": "c", "output": "2"}]}
            assert (steps[2]["observation"], steps[2]["reward"], steps[3] == steps[4]) == ("Go on.", 0, True)
            assert (steps[3][end_field], steps[3]["reward"]) == (True, 1 + 1 / (1 + len(last_text)))


def test_run_route_completes_episode_and_forwards_token_ids():
    async def respond_with_token_ids(request):
        is_first = len((await request.json())["messages"]) == 1
        calls = [{"id": "c", "function": {"name": "add", "arguments": '{"amount": 2}'}}] if is_first else None
        choice = {"message": {"content": "" if is_first else "ok", "tool_calls": calls}, "token_ids": [7 + is_first]}
        choice["logprobs"] = {"content": [{"logprob": -0.5}]}
        return web.json_response({"choices": [choice], "prompt_token_ids": [1] if is_first else [1, 8, 2]})

    with (
        serve_mock_endpoint(None, respond_with_token_ids) as model,
        start_env_server("counter.py:Counter", "--base-url", model.url, "--model", "m", "--max-sessions", 1) as server,
    ):
        rollout = server.send_request("/run", ROW)[1]
        assert (
            server.send_request("/run", ROW | {"responses_create_params": {"input": "?", "temperature": "hot"}})[0]
            == 422
        )
        for choice, status in (({"type": "function", "name": "add"}, 200), ("none", 200), ({"name": "other"}, 422)):
            create_params = {"input": "?", "tool_choice": choice, "parallel_tool_calls": False}
            assert server.send_request("/run", ROW | {"responses_create_params": create_params})[0] == status
        assert [server.send_request(path, ROW)[0] for path in ("/seed_session", "/run")] == [200, 429]
    required_choice = {"type": "function", "function": {"name": "add"}}
    assert [request_body.get("tool_choice") for request_body in model.requests] == [
        None,
        None,
        required_choice,
        None,
        "none",
        "none",
    ]
    assert [request_body.get("parallel_tool_calls") for request_body in model.requests] == [None] * 2 + [False] * 4
    output = rollout["response"]["output"]
    assert [item["type"] for item in output] == ["function_call", "function_call_output", "message"]
    assert [item.get("generation_token_ids") for item in output] == [[8], None, [7]]
    assert (output[2]["prompt_token_ids"], output[2]["generation_log_probs"]) == ([1, 8, 2], [-0.5])
    assert model.requests[1]["messages"][1]["generation_token_ids"] == [8]
    assert (rollout["reward_components"]["reached"], "target" in rollout) == (1, False)


def serve_mock_resources_server(handlers):
    """Serve a NeMo Gym resources server. Each handler receives the session's state and the request body."""
    states = {}
    application = web.Application()

    async def handle_request(request):
        name = request.cookies.get("Any___name", str(len(states)))
        result = handlers[request.path](states.setdefault(name, {}), await request.json())
        if result is None:
            request.transport.close()
        response = web.json_response(result)
        response.set_cookie("Any___name", name)
        return response

    async def handle_openapi(_):
        return web.json_response({"paths": dict.fromkeys(handlers, "")})

    application.add_routes(
        [web.get("/openapi.json", handle_openapi), *(web.post(path, handle_request) for path in handlers)]
    )
    return serve_application(application)


def test_lost_response_restarts_episode_and_undeclared_tools_are_rejected():
    calls = []

    def handle_add(state, body):
        state["count"] += body["amount"]
        calls.append(state["count"])
        return {"count": state["count"]} if len(calls) > 1 else None

    def handle_verify(state, body):
        failure = {"_ng_failure_class": "judge_failed"} if body["response"]["output"][-1]["content"][0]["text"] else {}
        return {"reward": float(state["count"])} | failure

    handlers = {
        "/seed_session": lambda state, _: state.update(count=0) or {},
        "/add": handle_add,
        "/verify": handle_verify,
    }
    row = {"tools": [{"name": "add"}, {"name": "verify"}]}
    with serve_mock_resources_server(handlers) as url:
        script = [make_call("add", amount=3), make_call("seed_session"), make_call("verify"), ""]
        (episode,) = play_episodes(url, [(row, script)], retries=1)
        (failed_episode,) = play_episodes(url, [(row, "hard")])
    assert (episode.reward, episode.retries, calls) == (3, 1, [3, 3])
    assert [message["content"][:17] for message in episode.messages[2::2]] == [
        '{"count": 3}',
        *["Error: there is n"] * 2,
    ]
    assert (failed_episode.reward, "judge_failed" in failed_episode.error) == (None, True)


def test_server_restart_between_requests_retries_episode(monkeypatch):
    """NeMo Gym's servers treat a lost session as a new one and grade it, so the client must detect the restart."""
    getaddrinfo = socket.getaddrinfo  # on most machines localhost has two addresses
    monkeypatch.setattr(
        socket,
        "getaddrinfo",
        lambda _, *args, **kwargs: [
            info for octet in (1, 2) for info in getaddrinfo(f"127.0.0.{octet}", *args, **kwargs)
        ],
    )
    counts = {}
    with socket.create_server(("127.0.0.1", 0)) as free_socket:
        address = free_socket.getsockname()

    async def handle_request(request):
        name = request.cookies.get("name") or secrets.token_hex(4)
        counts[name] = counts.get(name, 0) + (request.path == "/add")
        response = web.json_response({"reward": counts[name]})
        response.set_cookie("name", name)
        return response

    async def start_server():
        runner = web.ServerRunner(web.Server(handle_request))
        await runner.setup()
        await web.TCPSite(runner, *address).start()
        return runner

    class RestartingPolicy(ScriptedPolicy):
        async def generate_turn(self, request):
            if len(request.previous_turns) == 1:
                await self.server.cleanup()
                counts.clear()
                await asyncio.sleep(1.2)
                self.server = await start_server()
            return await super().generate_turn(request)

    async def run_episode():
        policy = RestartingPolicy.from_script([make_call("add"), ""])
        policy.server = await start_server()
        environment = NemoGymEnvironment(ServerPool(f"http://localhost:{address[1]}", 60), False, "")
        task = Task("0", [{"role": "user", "content": "?"}], {}, "", "env", parse_tool_schemas([{"name": "add"}], ""))
        try:
            return await EpisodeRunner({"env": environment}, 10, 1).run_episode(policy, task, 0)
        finally:
            await policy.server.cleanup()

    with open_event_loop() as run_coroutine:
        episode = run_coroutine(run_episode())
    assert (episode.reward, episode.retries) == (1, 1)


def test_client_runs_episode_on_reset_step_server():
    def handle_step(state, body):
        text = body["response"]["output"][0]["content"][0]["text"]
        return {"observation": f"You said {text}.", "reward": 0.5, "terminated": text == "stand"}

    with serve_mock_resources_server(
        {"/reset": lambda *_: {"observation": "You hold 12."}, "/step": handle_step}
    ) as url:
        (episode,) = play_episodes(url, [({}, ["hit", "stand", "never"])])
    assert [message["content"] for message in episode.messages] == [
        "?",
        "You hold 12.",
        "hit",
        "You said hit.",
        "stand",
    ]
    assert episode.reward == 1


def test_truncated_completion_is_sent_as_step():
    async def run_episode(url):
        policy = ScriptedPolicy([Turn({"role": "assistant", "content": "Well, perhaps"}, "length")])
        environment = NemoGymEnvironment(ServerPool(url, 60), True, "")
        task = Task("0", [{"role": "user", "content": "?"}], {}, "", "env")
        return await EpisodeRunner({"env": environment}, 10, 0).run_episode(policy, task, 0)

    handlers = {"/reset": lambda *_: {}, "/step": lambda *_: {"reward": -1, "terminated": True}}
    with serve_mock_resources_server(handlers) as url, open_event_loop() as run_coroutine:
        assert run_coroutine(run_episode(url)).reward == -1


def test_malformed_step_response_fails_only_its_episode():
    handlers = {"/reset": lambda *_: {}, "/step": lambda _, body: {"reward": 0, "info": body["info"]}}
    with serve_mock_resources_server(handlers) as url:
        episodes = play_episodes(url, [({"info": info}, "hit") for info in ("text", {"tool_outputs": [{}]})])
    assert ["info should be" in episodes[0].error, "tool_outputs" in episodes[1].error] == [True, True]
