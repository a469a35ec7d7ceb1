"""`/mcp` on an environment's server, through the official MCP client."""

import asyncio
import json
import re

import httpx2
import pytest
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from support.servers import start_env_server

from rollforge import EpisodeError
from rollforge.envs.mcp_client import McpConnection
from rollforge.envs.mcp_config import McpServerConfig

TOKEN = "a-token-of-enough-characters"
AUTHORIZATION = {"Authorization": f"Bearer {TOKEN}"}
ROW = {"responses_create_params": {"input": "Go."}, "tool_name": "multiply"}
LIST_REQUEST = {"jsonrpc": "2.0", "id": 1, "method": "tools/list"}
ENV_SOURCE = '''
class Product:
    def __init__(self, task):
        self.task, self.total = task, 1

    @staticmethod
    def tasks(split):
        return [{"prompt": "Go.", "tool_name": "scale"}]

    def look_up(self) -> str:
        """Lose the connection."""
        raise ConnectionResetError("the secret is 1234")

    def list_tools(self):
        return [{"name": self.task["tool_name"], "parameters": {"properties": {"factor": {"type": "integer"}}}}]

    def call_tool(self, name, arguments):
        self.total *= arguments["factor"]
        return self.total

    def reward(self, messages):
        calls = [call["function"]["name"] for message in messages for call in message.get("tool_calls", ())]
        return self.total if calls == ["multiply"] else 0
'''


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    path = tmp_path_factory.mktemp("mcp") / "product.py"
    path.write_text(ENV_SOURCE)
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setenv("ROLLFORGE_TOKEN", TOKEN)
        with start_env_server(f"{path}:Product") as server:
            yield server


def seed_session(server):
    """Return the MCP headers and the cookie of a new session."""
    _, body, headers = server.send_request("/seed_session", ROW, **AUTHORIZATION)
    assert (body["mcp"]["server_name"], body["mcp"]["url_path"]) == ("Product", "/mcp")
    return body["mcp"]["headers"] | AUTHORIZATION, headers["Set-Cookie"].partition(";")[0]


@pytest.mark.parametrize("mode", ["legacy", "auto", "2026-07-28"])
def test_official_client_calls_the_tools_of_its_session(server, mode):
    async def call_tools(headers, factor):
        async with (
            httpx2.AsyncClient(headers=headers, trust_env=False, timeout=120) as http_client,
            Client(streamable_http_client(f"{server.url}/mcp", http_client=http_client), mode=mode) as client,
        ):
            assert [tool.name for tool in (await client.list_tools()).tools] == ["look_up", "multiply"]
            results = [await client.call_tool("multiply", {"factor": value}) for value in (factor, "x", factor)]
            with pytest.raises(MCPError, match="Server returned an error response"):
                await client.call_tool("look_up")
            return [(result.content[0].text, result.is_error) for result in results]

    call = {"type": "function_call", "name": "mcp__Product__multiply", "call_id": "1", "arguments": "{}"}
    for factor, (headers, cookie) in zip((2, 3), [seed_session(server), seed_session(server)], strict=True):
        assert asyncio.run(call_tools(headers, factor)) == [
            (str(factor), False),
            ("Error: wrong arguments for multiply: factor: 'x' is not of type 'integer'", True),
            (str(factor**2), False),
        ]
        verify_body = ROW | {"response": {"output": [call]}}
        assert server.send_request("/verify", verify_body, Cookie=cookie, **AUTHORIZATION)[1]["reward"] == factor**2
        assert server.send_request("/mcp", LIST_REQUEST, **headers)[0] == 410


@pytest.mark.parametrize(
    ("headers", "message"),
    [
        ({}, "A bearer token is required. (HTTP 401"),
        (AUTHORIZATION, "POST a task row to /seed_session"),
        (AUTHORIZATION | {"X-NeMo-Gym-Session-Token": "unknown"}, "names no open session"),
    ],
)
def test_mcp_client_reports_why_it_was_rejected(server, headers, message):
    async def list_tools():
        await McpConnection("product", McpServerConfig(url=f"{server.url}/mcp", headers=headers)).list_tools()

    with pytest.raises(EpisodeError, match=re.escape(message)):
        asyncio.run(list_tools())


def test_mcp_route_applies_the_servers_guards(server):
    headers, cookie = seed_session(server)
    session_token = headers["X-NeMo-Gym-Session-Token"]
    assert server.send_request("/mcp", LIST_REQUEST, **headers | {"Authorization": "Bearer other"})[0] == 401
    assert server.send_request("/mcp", LIST_REQUEST, **headers, Origin="http://localhost")[0] == 403
    assert server.send_request("/mcp", b"{}", **headers, Content_Length=17 << 20)[0] == 413
    assert server.send_request("/mcp", LIST_REQUEST, **AUTHORIZATION, Cookie=cookie)[0] == 400
    score_body = {"session": session_token, "reply": "", "messages": []}
    assert server.send_request("/rollforge/score", score_body, **AUTHORIZATION)[0] == 410


def test_nemo_gym_routes_list_and_call_a_sessions_tools(server):
    row = json.loads(server.send_request("/rollforge/tasks/train.jsonl", **AUTHORIZATION)[1])
    assert [tool["name"] for tool in row["responses_create_params"]["tools"]] == ["look_up", "scale"]
    _, cookie = seed_session(server)
    assert server.send_request("/multiply", {"factor": 7}, Cookie=cookie, **AUTHORIZATION)[:2] == (200, "7")
