"""Connects episodes to MCP servers through the official SDK. Importing this module requires the `mcp` extra."""

import asyncio
import contextvars
import os
import ssl
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from functools import cache
from typing import Any, Literal
from urllib.parse import urlsplit

import httpx2
import mcp_types
import orjson
from mcp import Client, MCPError, StdioServerParameters, stdio_client
from mcp.client.streamable_http import streamable_http_client
from mcp.shared.exceptions import ConnectionClosedError

from rollforge.envs.mcp_config import McpServerConfig
from rollforge.envs.tools import format_tool_result
from rollforge.errors import EpisodeError, sanitize_message
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.network import is_loopback
from rollforge.utils.system import raise_open_file_limit

# Runs the server "$@" with its stderr in the file $0. The shell's own stderr is the read end of a pipe. When the write
# end closes, also because this process was killed, a background shell kills the server's process group.
_LAUNCH_SCRIPT = '(read -r line <&2; rm -f "$0"; kill -KILL 0) </dev/null >/dev/null & exec "$@" 2>>"$0"'
_MAX_STDERR_BYTES = 2000
_MAX_EVENT_BYTES = 64 << 20
_CONNECT_TIMEOUT_SECONDS = 30
# The SDK reports an HTTP error without a JSON-RPC body, such as a gateway's 503, with this message.
_HTTP_ERROR_MESSAGE = "Server returned an error response"
_TRANSPORT_ERROR_CODES = (mcp_types.PARSE_ERROR, mcp_types.INVALID_REQUEST, mcp_types.METHOD_NOT_FOUND)
_HANDSHAKE_REJECTION_CODES = (mcp_types.UNSUPPORTED_PROTOCOL_VERSION, mcp_types.METHOD_NOT_FOUND)


class McpConnection:
    """A connection to one server. A background task owns it, since the SDK must close it in the task that opened it."""

    def __init__(self, name: str, config: McpServerConfig) -> None:
        self.name = name
        self.config = config
        self.is_lost = False
        self._client: Client | None = None
        self._tools: list[mcp_types.Tool] = []
        self._failure_cause = "the connection was closed"
        self._stderr_tail = ""
        self._http_error = ""  # the status of the last POST if it failed, which the SDK does not report
        self._ready_event = asyncio.Event()  # also set if the connection fails
        self._close_event = asyncio.Event()
        # An empty context, so that a shared server is not tracked as a child process of its first episode.
        self._task = asyncio.create_task(self._run_connection(), context=contextvars.Context())

    async def list_tools(self) -> list[dict[str, Any]]:
        """Wait for the connection, and return the declarations of the selected tools. Raise EpisodeError on failure."""
        await self._ready_event.wait()
        if self._client is None:
            raise self._make_failure("could not be opened", self._failure_cause)
        server_names = [tool.name for tool in self._tools]
        selected_names = server_names if self.config.tools is None else self.config.tools
        if unknown_names := [name for name in selected_names if name not in server_names]:
            raise EpisodeError(
                f"The MCP server '{self.name}' has no tool '{unknown_names[0]}' (it has: {', '.join(server_names)}).",
                retry=False,
            )
        return [
            {
                "name": self.config.tool_prefix + tool.name,
                "description": tool.description,
                "parameters": tool.input_schema,
            }
            for tool in self._tools
            if tool.name in selected_names
        ]

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Return the tool's result or its error as text. Raise EpisodeError if the server is lost."""
        if self._client is None:
            raise self._make_failure("was lost", self._failure_cause)
        try:
            result = await self._client.call_tool(name.removeprefix(self.config.tool_prefix), arguments)
        except Exception as error:
            if isinstance(error, MCPError) and not _is_transport_error(error):
                return f"Error: {error.message}"
            await self.close()  # this reads the server's stderr
            raise self._make_failure(f"was lost in a call to {name}", _describe_error(error)) from None
        text = "\n".join(map(_format_content_block, result.content))
        if not text and result.structured_content is not None:
            text = orjson.dumps(result.structured_content).decode()
        return f"Error: {text}" if result.is_error and not text.startswith("Error") else text

    async def close(self) -> None:
        """Close the connection, and wait until a stdio server has exited."""
        self.is_lost = True
        self._close_event.set()
        if not self._ready_event.is_set() and not self._task.cancelling():
            self._task.cancel()
        await asyncio.wait([self._task])

    async def _run_connection(self) -> None:
        """Hold the connection until `close`. The handshake is preferred, since only it gives an HTTP session."""
        try:
            try:
                await self._hold_client("legacy")
            except Exception as error:
                cause = _unwrap_error(error)
                if self._client or not (isinstance(cause, MCPError) and cause.code in _HANDSHAKE_REJECTION_CODES):
                    raise
                await self._hold_client("auto")
        except Exception as error:
            self._failure_cause = _describe_error(error)
        finally:
            self.is_lost = True
            self._client = None
            self._ready_event.set()

    async def _hold_client(self, mode: Literal["legacy", "auto"]) -> None:
        transport = self._open_http_transport() if self.config.url else self._open_stdio_transport()
        async with Client(transport, mode=mode, cache=None, validate_tool_results=False) as client:
            page = await client.list_tools()
            self._tools = list(page.tools)
            while page.next_cursor:
                page = await client.list_tools(cursor=page.next_cursor)
                self._tools += page.tools
            self._client = client
            self._ready_event.set()
            await self._close_event.wait()

    @asynccontextmanager
    async def _open_stdio_transport(self) -> AsyncIterator[Any]:
        """Start the server. The SDK passes it HOME, LOGNAME, PATH, SHELL, TERM and USER, besides `config.env`."""
        config = self.config
        raise_open_file_limit()
        read_descriptor, write_descriptor = os.pipe()
        with (
            os.fdopen(write_descriptor, "wb"),
            os.fdopen(read_descriptor) as parent_pipe,
            tempfile.NamedTemporaryFile(prefix="rollforge-mcp-") as stderr_file,
        ):
            parameters = StdioServerParameters(
                command="/bin/sh",
                args=["-c", _LAUNCH_SCRIPT, stderr_file.name, *map(str, [config.command, *config.args])],
                env={name: str(value) for name, value in config.env.items()},
                cwd=config.cwd,
            )
            try:
                async with stdio_client(parameters, errlog=parent_pipe) as streams:
                    yield streams
            finally:
                with suppress(OSError):  # the file is shorter
                    stderr_file.seek(-_MAX_STDERR_BYTES, os.SEEK_END)
                self._stderr_tail = stderr_file.read().decode(errors="replace").strip()

    @asynccontextmanager
    async def _open_http_transport(self) -> AsyncIterator[Any]:
        url = str(self.config.url)
        async with (
            httpx2.AsyncClient(
                headers=self.config.headers,
                timeout=httpx2.Timeout(None, connect=_CONNECT_TIMEOUT_SECONDS),  # env_timeout limits the calls
                limits=httpx2.Limits(max_connections=None),
                verify=_get_tls_context(),
                event_hooks={"response": [self._record_http_status]},
                trust_env=not is_loopback(urlsplit(url).hostname or ""),
            ) as http_client,
            streamable_http_client(
                url, http_client=http_client, max_sse_event_size=_MAX_EVENT_BYTES, keep_open_on_network_error=True
            ) as streams,
        ):
            yield streams

    async def _record_http_status(self, response: httpx2.Response) -> None:
        if response.request.method == "POST":
            self._http_error = f"HTTP {response.status_code} {response.reason_phrase}" if response.is_error else ""

    def _make_failure(self, event: str, cause: str) -> EpisodeError:
        if self._http_error:
            cause += f" ({self._http_error})"
        stderr_text = f"\nIts stderr ends with:\n{self._stderr_tail}" if self._stderr_tail else ""
        return EpisodeError(sanitize_message(f"The MCP server '{self.name}' {event}: {cause}{stderr_text}"))


class _SharedConnections(dict[str, McpConnection]):
    """An event loop's connections to servers with `shared`, by name and configuration."""

    async def close(self) -> None:
        """Close every connection."""
        await asyncio.gather(*(connection.close() for connection in self.values()))


def open_connection(name: str, config: McpServerConfig) -> McpConnection:
    """Start connecting to a server, or return the live connection to a shared one."""
    if not config.shared:
        return McpConnection(name, config)
    connections = get_loop_resource(_SharedConnections, _SharedConnections)
    key = name + config.model_dump_json()
    if key not in connections or connections[key].is_lost:
        connections[key] = McpConnection(name, config)
    return connections[key]


@cache
def _get_tls_context() -> ssl.SSLContext:
    """Return one TLS context for all connections, since loading the certificates is slow."""
    return httpx2.create_ssl_context()


def _is_transport_error(error: MCPError) -> bool:
    """Return whether `error` comes from the connection or the protocol, and not from the tool."""
    is_http_error = error.message == _HTTP_ERROR_MESSAGE
    return is_http_error or isinstance(error, ConnectionClosedError) or error.code in _TRANSPORT_ERROR_CODES


def _unwrap_error(error: BaseException) -> BaseException:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return error


def _describe_error(error: BaseException) -> str:
    error = _unwrap_error(error)
    return f"{type(error).__name__}: {error}"


def _format_content_block(block: Any) -> str:
    """Return the text of a result's block, or its image's reference. Other binary content becomes a notice."""
    if block.type == "image":
        return format_tool_result({"type": "image", "data": f"data:{block.mime_type};base64,{block.data}"})
    content = block.resource if block.type == "resource" else block
    if hasattr(content, "text"):
        return str(content.text)
    if block.type == "resource_link":
        return f"[resource {block.name}: {block.uri}]"
    return f"[{content.mime_type or 'binary'} content is not shown]"
