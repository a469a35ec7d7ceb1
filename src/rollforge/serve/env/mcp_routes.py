"""`/mcp`: serves a session's tools over MCP's Streamable HTTP transport, through the official SDK.

A request names its session with a token from `/seed_session`. The token differs from the session's id, so an agent
that holds it can call tools, but cannot score or close the session.
"""

import asyncio
import secrets
from collections.abc import Awaitable, Callable, MutableMapping
from functools import partial
from importlib import metadata
from typing import Any

import orjson
from aiohttp import web

from rollforge.config.serve import MAX_BODY_BYTES
from rollforge.images.references import encode_base64, split_content
from rollforge.openai_api.http_errors import HttpError
from rollforge.serve.env.sessions import SessionManager
from rollforge.serve.routing import Route
from rollforge.utils.extras import is_installed

MCP_PATH = "/mcp"
SESSION_TOKEN_HEADER = "X-NeMo-Gym-Session-Token"
_SESSION_KEY = "rollforge.session_id"  # these keys are added to the ASGI scope
_ERROR_KEY = "rollforge.error"
_INVALID_REQUEST = -32600  # JSON-RPC's error code


class McpRoutes:
    """Issues session tokens, and passes `/mcp` requests to the SDK's ASGI application."""

    def __init__(self, server_name: str, sessions: SessionManager) -> None:
        self._server_name = server_name
        self._sessions = sessions
        self._session_ids_by_token: dict[str, str] = {}
        self._is_available = is_installed("mcp")
        self._manager: Any = None
        self._manager_task: asyncio.Task[None] | None = None  # cancelled when the event loop shuts down
        self._started_event = asyncio.Event()

    def list_routes(self) -> list[Route]:
        """Return the MCP route."""
        summary = f"MCP over Streamable HTTP. It needs the {SESSION_TOKEN_HEADER} header from /seed_session."
        return [Route(MCP_PATH, self._handle_request, summary, {"type": "object"})]

    def build_metadata(self, session_id: str) -> dict[str, Any] | None:
        """Return NeMo Gym's description of the MCP server for an open session, or None without the `mcp` extra."""
        entry = self._sessions.open_sessions.get(session_id)
        if not (entry and self._is_available):
            return None
        if entry.mcp_token is None:
            entry.mcp_token = secrets.token_hex(16)
            self._session_ids_by_token[entry.mcp_token] = session_id
            entry.exit_stack.callback(self._session_ids_by_token.pop, entry.mcp_token)
        headers = {SESSION_TOKEN_HEADER: entry.mcp_token}
        return {"server_name": self._server_name, "url_path": MCP_PATH, "transport": "http", "headers": headers}

    async def _handle_request(self, request: web.Request, body: dict[str, Any]) -> web.Response:
        if not self._is_available:
            raise HttpError(404, "/mcp needs the 'mcp' extra on the server. Run: pip install 'rollforge[mcp]'")
        if SESSION_TOKEN_HEADER not in request.headers:
            raise HttpError(
                400,
                f"/mcp needs the header {SESSION_TOKEN_HEADER}. POST a task row to /seed_session, and send the "
                "headers that it returns under mcp.headers.",
            )
        if not (session_id := self._session_ids_by_token.get(request.headers[SESSION_TOKEN_HEADER])):
            raise HttpError(410, "The token names no open session. It has ended or expired, or the server restarted.")
        if self._manager is None:
            self._manager = self._create_manager()
            self._manager_task = asyncio.create_task(self._run_manager())
        await self._started_event.wait()
        scope: dict[str, Any] = {_SESSION_KEY: session_id}
        response = await _call_asgi_application(self._manager.handle_request, scope, request, orjson.dumps(body))
        if _ERROR_KEY in scope:  # an HTTP error, which a client cannot mistake for the tool's result
            raise scope[_ERROR_KEY]
        return response

    async def _run_manager(self) -> None:
        async with self._manager.run():
            self._started_event.set()
            await asyncio.Event().wait()

    def _create_manager(self) -> Any:
        """Return the SDK's stateless session manager. The SDK is imported on first use, since that takes a second."""
        from mcp.server import Server
        from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
        from mcp_types import CallToolResult, ImageContent, ListToolsResult, TextContent, Tool

        def make_text_block(text: str) -> Any:
            return TextContent(type="text", text=text)

        def make_image_block(reference: str) -> Any:
            media_type, data = encode_base64(reference)
            return ImageContent(type="image", data=data, mime_type=media_type)

        async def list_tools(context: Any, parameters: Any) -> ListToolsResult:
            schemas = await self._run_operation(context, self._sessions.list_tools)
            functions = [schema["function"] for schema in schemas or ()]
            tools = [
                Tool(
                    name=function["name"],
                    description=function["description"],
                    input_schema={"type": "object"} | function["parameters"],
                )
                for function in functions
            ]
            return ListToolsResult(tools=tools)

        async def call_tool(context: Any, parameters: Any) -> CallToolResult:
            operation = partial(self._sessions.call_tool, name=parameters.name, arguments=parameters.arguments or {})
            text = await self._run_operation(context, operation) or ""
            blocks = split_content(text, make_text_block, make_image_block) or [make_text_block("")]
            return CallToolResult(content=blocks, is_error=text.startswith("Error: "))

        version = metadata.version("rollforge")
        server = Server(self._server_name, version=version, on_list_tools=list_tools, on_call_tool=call_tool)
        return StreamableHTTPSessionManager(
            server, json_response=True, stateless=True, max_request_body_size=MAX_BODY_BYTES
        )

    async def _run_operation(self, context: Any, operation: Callable[[str], Awaitable[Any]]) -> Any:
        """Return the result of `operation` for the request's session. On failure, store the error and return None."""
        scope = context.request.scope
        session_id = scope[_SESSION_KEY]
        try:
            return await self._sessions.run_idempotent(session_id, None, partial(operation, session_id))
        except HttpError as error:
            scope[_ERROR_KEY] = error
            return None


def format_env_server_error(error: HttpError, path: str) -> tuple[int, Any]:
    """Return the status and body of `error`. MCP clients show the message of a JSON-RPC error, and discard any other.

    A server error keeps FastAPI's format, since clients pass a JSON-RPC internal error to the model as a tool result.
    """
    if path.endswith(MCP_PATH) and error.status < 500:
        return error.status, {"jsonrpc": "2.0", "id": None, "error": {"code": _INVALID_REQUEST, "message": str(error)}}
    return error.status, {"detail": error.detail}


async def _call_asgi_application(
    application: Any, scope: dict[str, Any], request: web.Request, body: bytes
) -> web.Response:
    """Add the fields of `request` to `scope`, call `application` with `body`, and return its buffered response."""
    headers = [(name.lower(), value) for name, value in request.raw_headers if name.lower() != b"content-length"]
    scope |= {"type": "http", "method": request.method, "path": MCP_PATH, "query_string": b"", "headers": headers}
    incoming_messages: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
    incoming_messages.put_nowait({"type": "http.request", "body": body})
    outgoing_messages: list[MutableMapping[str, Any]] = []

    async def send_message(message: MutableMapping[str, Any]) -> None:
        outgoing_messages.append(message)

    await application(scope, incoming_messages.get, send_message)
    start_message, *body_messages = outgoing_messages
    return web.Response(
        status=start_message["status"],
        headers={name.decode(): value.decode() for name, value in start_message["headers"]},
        body=b"".join(message.get("body", b"") for message in body_messages),
    )
