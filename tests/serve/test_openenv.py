"""An OpenEnv server as an environment.

The tests use a mock of the protocol. If ROLLFORGE_TEST_OPENENV names a Python with `openenv`, they use a real server.
"""

import os
import socket
import subprocess
from pathlib import Path

import pytest
from aiohttp import web
from support.mock_endpoint import serve_application
from support.scripted_episodes import get_tool_results, make_call, play_episode, play_episodes

from rollforge.config.evaluation import CheckSettings
from rollforge.envs.mixture import EnvMixture

ACTION_SCHEMA = {
    "description": "Add to the counter.",
    "type": "object",
    "properties": {"metadata": {"type": "object"}, "amount": {"type": "integer"}},
    "required": ["amount"],
    "additionalProperties": False,
}
ECHO_TOOL = {"name": "echo", "inputSchema": {"type": "object", "properties": {"text": {"type": "string"}}}}


def make_observation(fields, reward=None, done=False):
    return {"type": "observation", "data": {"observation": fields, "reward": reward, "done": done}}


def make_error(code, message):
    return {"type": "error", "data": {"code": code, "message": message}}


def respond_as_counter(state, message):
    match message:
        case {"type": "reset", "data": arguments}:
            state["total"] = 0
            text = f"{arguments.get('split')} {arguments.get('index')} {arguments['seed']}"
            return make_observation({"text": text, "metadata": {"answer": 3}})
        case {"type": "step", "data": {"amount": amount}} if amount >= 0:
            state["total"] += amount
            return make_observation({"text": f"total={state['total']}"}, amount / 4, state["total"] >= 3)
        case {"type": "step"}:
            return make_error("EXECUTION_ERROR", "amount is negative")
    return {"type": "mcp", "data": {"result": None, "error": {"message": "Environment does not support MCP"}}}


def respond_as_echo(state, message):
    match message:
        case {"type": "mcp"}:
            return {"type": "mcp", "data": {"result": {"tools": [ECHO_TOOL]}}}
        case {"data": {"type": "call_tool", "tool_name": "echo", "arguments": {"text": text}}}:
            result = {"content": [{"type": "text", "text": text}]} if text else None
            return make_observation({"result": result, "error": None if text else {"message": "text is empty"}})
    return make_observation({"metadata": {}})


def make_mock_application(respond, has_tasks):
    """Return a server with the default capacity of one session."""
    open_sockets = []

    async def handle_websocket(request):
        websocket = web.WebSocketResponse()
        await websocket.prepare(request)
        if open_sockets:
            await websocket.send_json(make_error("CAPACITY_REACHED", "Server at capacity."))
            return websocket
        open_sockets.append(websocket)
        state = {}
        while (message := await websocket.receive_json())["type"] != "close":
            await websocket.send_json(respond(state, message))
        open_sockets.clear()
        return websocket

    async def handle_request(request):
        match request.match_info["path"]:
            case "openapi.json":
                return web.json_response({"paths": {path: {} for path in ("/step", "/schema", "/metadata")}})
            case "schema":
                return web.json_response({"action": ACTION_SCHEMA})
            case "list_environments":
                return web.json_response(["mock"])
            case "mock/splits":
                return web.json_response([{"name": "train"}, {"name": "test"}], status=200 if has_tasks else 501)
            case "mock/num_tasks":
                return web.json_response({"num_tasks": 3 if (await request.json())["split"] == "train" else 1})
        raise web.HTTPNotFound

    application = web.Application()
    application.add_routes([web.get("/ws", handle_websocket), web.route("*", "/{path:.*}", handle_request)])
    return application


@pytest.fixture(scope="module")
def url():
    if python := os.environ.get("ROLLFORGE_TEST_OPENENV"):
        script = Path(__file__).parents[1] / "support/openenv_server.py"
        variables = os.environ | {"GRADIO_ANALYTICS_ENABLED": "False", "FASTMCP_CHECK_FOR_UPDATES": "off"}
        with socket.create_server(("127.0.0.1", 0)) as listener:
            command = [python, "-I", script, str(listener.fileno())]
            with subprocess.Popen(command, pass_fds=[listener.fileno()], env=variables) as process:
                yield f"http://127.0.0.1:{listener.getsockname()[1]}"
                process.terminate()
        return
    application = web.Application()
    application.add_subapp("/counter", make_mock_application(respond_as_counter, has_tasks=True))
    application.add_subapp("/echo", make_mock_application(respond_as_echo, has_tasks=False))
    with serve_application(application) as mock_url:
        yield mock_url


def test_episodes_wait_for_capacity_and_sum_their_step_rewards(url):
    calls = [make_call("step", amount=amount) for amount in (1, -1, "x", 2, 5)]
    cases = [({"reset": {"split": "test", "index": 2, "seed": 7}}, [*calls, ""]), ({}, [calls[0], "I stop."])]
    done_episode, stopped_episode = play_episodes(f"{url}/counter", cases)
    assert done_episode.messages[1] == {"role": "user", "content": "test 2 7"}
    assert get_tool_results(done_episode) == [
        "total=1",
        "Error: amount is negative",
        "Error: wrong arguments for step: amount: 'x' is not of type 'integer'",
    ]
    assert (done_episode.reward, done_episode.turns, stopped_episode.reward) == (0.75, 4, 0.25)
    (tool,) = done_episode.tools
    assert tool["function"]["description"] == "Add to the counter."
    assert list(tool["function"]["parameters"]["properties"]) == ["amount"]


def test_episodes_of_a_task_are_reset_with_the_same_seed(url):
    observations = [play_episode(f"{url}/counter", {}, "", seed=seed).messages[1]["content"] for seed in (0, 0, 1)]
    assert observations[0] == observations[1] != observations[2]


def test_mcp_environment_offers_its_own_tools(url):
    episode = play_episode(f"{url}/echo", {}, [make_call("echo", text="hi"), make_call("echo", text=""), ""])
    assert [tool["function"]["name"] for tool in episode.tools] == ["echo"]
    result, error = get_tool_results(episode)
    assert (result, error[:7], error.endswith("text is empty"), episode.reward) == ("hi", "Error: ", True, 0)


@pytest.mark.parametrize(
    ("name", "split", "expected_count", "expected_arguments"),
    [
        ("counter", "train", 3, {"split": "train", "index": 0}),
        ("counter", "held_out", 1, {"split": "test", "index": 0}),
        ("echo", "held_out", 100, {"seed": 1000}),
    ],
)
def test_builtin_tasks_are_the_servers_splits_or_seeds(url, name, split, expected_count, expected_arguments):
    settings = CheckSettings(env=f"{url}/{name}")
    tasks = list(EnvMixture(settings).load_tasks(None, split, settings))
    assert (len(tasks), tasks[0].row["reset"]) == (expected_count, expected_arguments)
