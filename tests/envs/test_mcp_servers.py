"""Environments whose tools come from MCP servers, over stdio and Streamable HTTP."""

import json
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from threading import Thread

import psutil
import pytest
import uvicorn
from starlette.responses import JSONResponse, Response
from support import mcp_counter
from support.scripted_episodes import get_tool_results, make_call, play_episode, play_episodes
from support.servers import wait_until

from rollforge.errors import InputError

STDIO_SERVER = {"command": sys.executable, "args": [mcp_counter.__file__]}


class RowServers:
    def __init__(self, task):
        self.mcp_servers = task["servers"]

    def reward(self, final_text):
        return 1


def is_running(pid):
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    return False


@pytest.fixture
def http_server():
    """Yield the counter's URL, and the requests' headers. A call with an amount of 503 gets that HTTP status."""
    application = mcp_counter.make_counter_server().streamable_http_app(json_response=True)
    request_headers = []

    async def handle_request(scope, receive, send):
        if scope["type"] != "http" or scope["method"] != "POST":
            return await application(scope, receive, send)
        request_headers.append({name.decode(): value.decode() for name, value in scope["headers"]})
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        body = b"".join(message["body"] for message in messages)
        if b'"amount":503' in body:
            return await Response(status_code=503)(scope, receive, send)
        if b'"initialize"' in body and "x-reject-handshake" in request_headers[-1]:
            error = {"code": -32022, "message": "Unsupported protocol version"}
            return await JSONResponse({"jsonrpc": "2.0", "id": None, "error": error}, 400)(scope, receive, send)

        async def replay_message():
            return messages.pop(0) if messages else await receive()

        return await application(scope, replay_message, send)

    server = uvicorn.Server(uvicorn.Config(handle_request, log_level="critical", timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = Thread(target=server.run, args=([listener],))
        thread.start()
        yield f"http://127.0.0.1:{listener.getsockname()[1]}/mcp", request_headers
        server.should_exit = True
        thread.join()


def test_stdio_server_is_private_to_an_episode_and_gets_only_named_variables(monkeypatch):
    monkeypatch.setenv("NAMED_API_KEY", "named-value")
    monkeypatch.setenv("OTHER_API_KEY", "other-value")
    row = {"servers": {"mcpServers": {"counter": STDIO_SERVER | {"env": {"KEY": "${NAMED_API_KEY}", "A": "${B:-c}"}}}}}
    calls = [make_call("add", amount=amount) for amount in (2, 3, -1, "x")]
    episode, crashed_episode = play_episodes(
        RowServers, [(row, [[*calls, make_call("inspect_process")], ""]), (row, [calls[0], make_call("crash"), ""])]
    )
    *results, report = get_tool_results(episode)
    assert results == [
        "total=2",
        "total=5",
        "Error executing tool add: amount is negative",
        "Error: wrong arguments for add: amount: 'x' is not of type 'integer'",
    ]
    assert (episode.reward, episode.tools[0]["function"]["description"]) == (1, "Add to the counter.")
    variables = json.loads(report)["variables"]
    assert (variables["KEY"], variables["A"]) == ("named-value", "c")
    assert not variables.keys() & {"NAMED_API_KEY", "OTHER_API_KEY"}
    wait_until(lambda: not any(map(is_running, json.loads(report)["pids"])))
    assert (get_tool_results(crashed_episode), crashed_episode.reward) == (["total=2"], None)
    assert "The MCP server 'counter' was lost in a call to crash" in crashed_episode.error
    assert crashed_episode.error.endswith("out of memory")


def test_shared_server_serves_all_episodes_with_selected_and_prefixed_tools():
    server = STDIO_SERVER | {"shared": True, "tools": ["add"], "tool_prefix": "counter_"}
    row = {"servers": {"counter": server, "unused": {"disabled": True}}}
    episodes = play_episodes(RowServers, [(row, [make_call("counter_add", amount=1), ""])] * 3)
    assert sorted(get_tool_results(episode)[0] for episode in episodes) == ["total=1", "total=2", "total=3"]
    assert [tool["function"]["name"] for tool in episodes[0].tools] == ["counter_add"]


def test_unresponsive_server_dies_after_a_timeout_and_after_its_client_is_killed(tmp_path):
    def make_row(pid_path):
        return {"servers": {"silent": {"command": "sh", "args": ["-c", f"echo $$ > {pid_path}; exec sleep 600"]}}}

    episode = play_episode(RowServers, make_row(tmp_path / "timed_out"), "", env_timeout=1)
    assert "took longer than env_timeout" in episode.error
    assert not is_running(int((tmp_path / "timed_out").read_text()))
    pid_path = tmp_path / "orphaned"
    program = (
        "from support.scripted_episodes import play_episode\n"
        f"class Silent:\n mcp_servers = {make_row(pid_path)['servers']}\n def reward(self, reply): return 1\n"
        "play_episode(Silent, {}, '')"
    )
    with subprocess.Popen([sys.executable, "-c", program], cwd=Path(__file__).parents[1]) as client:
        try:
            wait_until(lambda: pid_path.exists() and pid_path.read_text(), 120)
        finally:
            client.kill()
    wait_until(lambda: not is_running(int(pid_path.read_text())))


def test_http_server_gets_headers_and_one_session_per_episode(http_server, monkeypatch):
    url, request_headers = http_server
    monkeypatch.setenv("COUNTER_KEY", "secret-value")
    row = {"servers": {"counter": {"type": "http", "url": url, "headers": {"Authorization": "Bearer ${COUNTER_KEY}"}}}}
    episode, failed_episode = play_episodes(RowServers, [(row, [make_call("add", amount=n), ""]) for n in (2, 503)])
    assert (get_tool_results(episode), episode.reward) == (["total=2"], 1)
    assert (get_tool_results(failed_episode), failed_episode.reward) == ([], None)
    assert "was lost in a call to add" in failed_episode.error
    assert {headers["authorization"] for headers in request_headers} == {"Bearer secret-value"}
    assert len({headers.get("mcp-session-id") for headers in request_headers} - {None}) == 2


def test_server_without_the_handshake_uses_the_stateless_revision(http_server):
    url, request_headers = http_server
    row = {"servers": {"counter": {"url": url, "headers": {"X-Reject-Handshake": "yes"}}}}
    assert get_tool_results(play_episode(RowServers, row, [make_call("add", amount=2), ""])) == ["total=2"]
    assert request_headers[-1]["mcp-protocol-version"] == "2026-07-28"


def test_server_that_cannot_be_opened_is_an_infrastructure_failure():
    with socket.socket() as unused_socket:
        unused_socket.bind(("127.0.0.1", 0))
        servers = [{"command": "no-such-program"}, {"url": f"http://127.0.0.1:{unused_socket.getsockname()[1]}/mcp"}]
        episodes = play_episodes(RowServers, [({"servers": {"broken": server}}, "") for server in servers])
    for episode, expected_cause in zip(episodes, ["no-such-program: not found", "ConnectError"], strict=True):
        assert episode.reward is None
        assert episode.error.startswith("The MCP server 'broken' could not be opened")
        assert expected_cause in episode.error


@pytest.mark.parametrize(
    ("members", "expected_error"),
    [
        ({"mcp_servers": ["npx"]}, "should map each server's name to its configuration"),
        ({"mcp_servers": {"a": {}}}, "mcp_servers.a: it needs either a command or a url"),
        ({"mcp_servers": {"a": {"command": "x", "arg": []}}}, "mcp_servers.a.arg: unknown key. Did you mean 'args'"),
        ({"mcp_servers": {"a": {"command": ""}}}, "mcp_servers.a: it needs either a command or a url"),
        ({"mcp_servers": {"a": {"type": "sse", "url": "http://localhost"}}}, "mcp_servers.a.type: Input should be"),
        ({"mcp_servers": {"a": {"command": "x", "headers": {"A": "b"}}}}, "headers does not apply"),
        ({"mcp_servers": {"a": {"command": "x", "env": {"A": "${UNSET_NAME}"}}}}, "UNSET_NAME is not set"),
        ({"mcpServers": {"a": {"command": "x"}}}, "Did you mean 'mcp_servers'"),
    ],
)
def test_invalid_configuration_is_rejected_before_the_run(members, expected_error):
    with pytest.raises(InputError, match=expected_error):
        play_episode(type("Invalid", (), {"reward": RowServers.reward} | members), {}, "")
