"""The client for an OpenEnv server. Each episode is one WebSocket connection, and each tool call is one step."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from itertools import count
from typing import Any
from urllib.parse import quote

import aiohttp

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields
from rollforge.data.messages import has_prompt
from rollforge.data.tool_calls import try_parse_json
from rollforge.envs.base import Environment, EnvSession
from rollforge.envs.remote.server_pool import ServerPool, UnreachableError, encode_payload
from rollforge.envs.schema_tools import SchemaTool, build_schema_tools, validate_tool_call
from rollforge.envs.tools import format_tool_result
from rollforge.errors import EpisodeError, InputError, RewardError
from rollforge.types import Message, Row, Score, Split, Task
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.log import log_warning
from rollforge.utils.retries import compute_backoff
from rollforge.utils.seeds import derive_seed

type Json = dict[str, Any]

_DEFAULT_PROMPT = "Complete the task in the following observation by calling the tools."
_STEP_TOOL_NAME = "step"
_BUILTIN_SEEDS = {"train": range(1000), "held_out": range(1000, 1100)}  # for a server that lists no tasks
_SPLIT_NAMES = {"train": ("train",), "held_out": ("validation", "test")}  # in order of preference
_ACTION_ERROR_CODES = ("VALIDATION_ERROR", "EXECUTION_ERROR")
_MAX_MESSAGE_BYTES = 64 << 20
_CLOSE_TIMEOUT_SECONDS = 5


class _CapacityError(EpisodeError):
    """The server has no free session."""


class OpenEnvEnvironment(Environment):
    """A proxy for an environment on OpenEnv servers. A row's `reset` field holds the arguments of `reset`."""

    is_interactive = True
    has_session_tools = True
    has_prepare_hook = True

    def __init__(self, pool: ServerPool, name: str | None, settings: EnvSettings) -> None:
        self.name = name or "openenv"
        self.tool_schemas = []
        self._pool = pool
        self._seed = settings.seed
        self._timeout = settings.env_timeout
        self._has_reported_capacity = False
        action_schema = self._fetch_json("/schema")["action"]
        self._step_tool = _build_step_tool(action_schema)

    def list_builtin_rows(self, split: Split) -> list[Row]:
        """Return a row for each task that the server lists for `split`, or for a range of seeds if it lists none."""
        if self._pool.send_blocking_request("/list_environments").status == 200:
            prefix = f"/{quote(self._fetch_json('/list_environments')[0], safe='')}"
            if self._pool.send_blocking_request(f"{prefix}/splits").status != 501:
                return self._list_split_rows(prefix, split)
        return [{"reset": {"seed": seed}} for seed in _BUILTIN_SEEDS[split]]

    def prepare(self, row: Row) -> Fields:
        """Return a copy of `row`, with a default prompt if it has only `reset`."""
        row = Fields(row)
        if not isinstance(row.get("reset") or {}, dict):
            raise InputError(
                "its field 'reset' should be an object with the arguments of reset, such as {\"seed\": 1}."
            )
        return row if has_prompt(row) or "reset" not in row else Fields(row | {"prompt": _DEFAULT_PROMPT})

    def compute_fingerprint(self, was_named: bool) -> str:
        """Return "", since an OpenEnv server does not report a digest of its code."""
        return ""

    @asynccontextmanager
    async def open_session(self, task: Task) -> AsyncIterator[EnvSession]:
        """Reset the environment on a new connection, waiting while the servers are full, and yield the session."""
        # One seed per task, since a group's episodes are compared.
        reset_arguments = {"seed": derive_seed(self._seed, task.id) % 2**31} | (task.row.get("reset") or {})
        deadline = time.monotonic() + self._timeout

        async def try_open_session() -> _OpenEnvSession:
            async with AsyncExitStack() as attempt_stack:
                server = attempt_stack.enter_context(self._pool.acquire_server())
                session = _OpenEnvSession(await _connect_websocket(server.url), self._timeout)
                attempt_stack.push_async_callback(session.close)
                await session.open_episode(reset_arguments, self._step_tool)
                self._pool.record_response()
                stack.push_async_exit(attempt_stack.pop_all())
                return session

        async with AsyncExitStack() as stack:
            for attempt_number in count(1):
                try:
                    session = await self._pool.call_with_retries(try_open_session)
                    break
                except _CapacityError as error:
                    if time.monotonic() > deadline:
                        raise
                    self._report_capacity(error)
                    await asyncio.sleep(compute_backoff(attempt_number, 0.02, 0.5))
            yield session

    def _report_capacity(self, error: _CapacityError) -> None:
        if not self._has_reported_capacity:
            self._has_reported_capacity = True
            log_warning(f"{error} Episodes wait for a free session. Raise the server's max_concurrent_envs.")

    def _list_split_rows(self, prefix: str, split: Split) -> list[Row]:
        server_splits = self._fetch_json(f"{prefix}/splits")
        for split_name in _SPLIT_NAMES[split]:
            for server_split in server_splits:
                if server_split["name"] == split_name:
                    task_count = self._fetch_json(f"{prefix}/num_tasks", {"split": split_name})["num_tasks"]
                    return [{"reset": {"split": split_name, "index": index}} for index in range(task_count)]
        return []

    def _fetch_json(self, path: str, payload: Json | None = None) -> Any:
        response = self._pool.send_blocking_request(path, payload)
        if response.status != 200:
            raise InputError(f"env {self._pool.servers[0].url}{path} returned HTTP {response.status}.")
        return response.json()


class _OpenEnvSession(EnvSession):
    """One episode. It ends when a step is done or the model calls no tool, and its reward is the sum over its steps."""

    def __init__(self, websocket: aiohttp.ClientWebSocketResponse, timeout: float) -> None:
        self._websocket = websocket
        self._timeout = timeout
        self._tools_by_name: dict[str, SchemaTool] = {}
        self._is_mcp = False
        self._is_done = False
        self._total_reward = 0.0

    async def open_episode(self, reset_arguments: Json, step_tool: SchemaTool) -> None:
        """Reset the environment. Its tools are its MCP tools if it has any, and otherwise `step_tool`."""
        result = _get_result(await self._exchange_message("reset", reset_arguments))
        if observation := _format_observation(result["observation"]):
            self.opening_messages = [{"role": "user", "content": observation}]
        listing = await self._exchange_message("mcp", {"jsonrpc": "2.0", "id": 1, "method": "tools/list"})
        declarations = (listing["data"].get("result") or {}).get("tools")
        self._is_mcp = bool(declarations)
        tools = build_schema_tools(declarations, "The OpenEnv server's tools") if declarations else [step_tool]
        self._tools_by_name = {tool.schema["function"]["name"]: tool for tool in tools}
        self.tools = [tool.schema for tool in tools]

    async def handle_turn(self, message: Message) -> list[Message]:
        """Run the message's tool calls as steps. Return their results, or an empty list if the episode is done."""
        responses = await super().handle_turn(message)
        return [] if self._is_done else responses

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Take one step and return its observation. An invalid action or an exception is also returned as text."""
        if self._is_done:
            return "Error: the episode is done."
        try:
            action = validate_tool_call(self._tools_by_name, name, arguments)
        except ValueError as error:
            return format_tool_result(f"Error: {error}")
        if self._is_mcp:
            action = {"type": "call_tool", "tool_name": name, "arguments": action}
        response = await self._exchange_message("step", action)
        if response["type"] == "error" and response["data"].get("code") in _ACTION_ERROR_CODES:
            details = [str(detail.get("msg")) for detail in response["data"].get("errors") or ()]
            return format_tool_result(f"Error: {'; '.join(details) or response['data'].get('message')}")
        result = _get_result(response)
        reward = result.get("reward") or 0
        if not isinstance(reward, int | float) or not math.isfinite(reward):
            raise RewardError(f"A reward should be a finite number, but the server returned {str(reward)[:80]}.")
        self._total_reward += reward
        self._is_done = bool(result.get("done"))
        format_observation = _format_mcp_observation if self._is_mcp else _format_observation
        return format_observation(result["observation"])

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Return the sum of the step rewards."""
        return Score(self._total_reward)

    async def close(self) -> None:
        """End the session, and wait until the server has released it."""
        try:
            with suppress(aiohttp.ClientError, OSError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                    await self._websocket.send_str('{"type": "close"}')
                    await self._websocket.receive()
        finally:
            await self._websocket.close()

    async def _exchange_message(self, message_type: str, data: Json) -> Json:
        """Send one message and return the response. Raise EpisodeError if the connection is lost or times out."""
        try:
            async with asyncio.timeout(self._timeout):
                with suppress(aiohttp.ClientError, ConnectionError):  # a full server responds first, and disconnects
                    await self._websocket.send_str(encode_payload({"type": message_type, "data": data}).decode())
                frame = await self._websocket.receive()
        except TimeoutError:
            raise EpisodeError(
                f"The OpenEnv server's {message_type} took longer than env_timeout, {self._timeout:g} s.", retry=False
            ) from None
        if frame.type != aiohttp.WSMsgType.TEXT:
            raise EpisodeError(f"The OpenEnv server closed the connection during {message_type}.")
        match try_parse_json(frame.data):
            case {"type": str(), "data": dict()} as response:
                return dict(response)
        raise EpisodeError(f"The OpenEnv server's response to {message_type} is invalid: {frame.data[:200]}")


async def _connect_websocket(url: str) -> aiohttp.ClientWebSocketResponse:
    http_session = get_loop_resource(
        _connect_websocket, lambda: aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0))
    )
    try:
        return await http_session.ws_connect(f"{url}/ws", max_msg_size=_MAX_MESSAGE_BYTES)
    except (aiohttp.ClientError, OSError) as error:
        raise UnreachableError(f"{url}/ws did not respond ({type(error).__name__}: {error}).") from None


def _get_result(response: Json) -> Json:
    """Return the data of an observation message. Raise EpisodeError for any other response."""
    data: Json = response["data"]
    if response["type"] == "observation" and isinstance(data.get("observation"), dict):
        return data
    error_type = _CapacityError if data.get("code") == "CAPACITY_REACHED" else EpisodeError
    raise error_type(f"The OpenEnv server returned {data.get('code') or response['type']}: {data.get('message')}")


def _build_step_tool(action_schema: Json) -> SchemaTool:
    """Return a tool whose parameters are the action's fields, except `metadata`, which every action inherits."""
    parameters = {key: value for key, value in action_schema.items() if key not in ("title", "description")}
    if "properties" in parameters:
        parameters["properties"] = {
            name: value for name, value in parameters["properties"].items() if name != "metadata"
        }
    description = action_schema.get("description") or "Take one action, and return the observation."
    declaration = {"name": _STEP_TOOL_NAME, "description": description, "parameters": parameters}
    try:
        return build_schema_tools([declaration], "The OpenEnv server's action schema")[0]
    except EpisodeError as error:
        raise InputError(str(error)) from None


def _format_observation(observation: Json) -> str:
    """Return the observation's fields as JSON, or the text of its only field. `metadata` may hold the answer."""
    fields = {name: value for name, value in observation.items() if name != "metadata"}
    match list(fields.values()):
        case []:
            return ""
        case [str(text)]:
            return format_tool_result(text)
    return format_tool_result(fields)


def _format_mcp_observation(observation: Json) -> str:
    match observation:
        case {"error": {"message": message}}:
            return format_tool_result(f"Error: {message}")
        case {"result": {"content": [_, *_] as blocks}} if all("text" in block for block in blocks):
            return format_tool_result("\n".join(block["text"] for block in blocks))
        case {"result": result}:
            return format_tool_result(result)
    return _format_observation(observation)
