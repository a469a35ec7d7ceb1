"""One episode of an environment that defines an `agent`, which receives a per-episode base URL on loopback."""

import asyncio
import socket
from collections.abc import Sequence
from functools import partial
from typing import Any

import orjson
from aiohttp import web

from rollforge.config.serve import MAX_BODY_BYTES
from rollforge.envs.agent_channel import OPEN_CHANNELS, START_AGENT_CALL, AgentChannel, AgentRequest, AgentResponse
from rollforge.envs.executor import HookExecutor
from rollforge.envs.session import PythonSession, RewardBinder, await_user_code
from rollforge.envs.signatures import get_named_parameters
from rollforge.errors import RewardError
from rollforge.openai_api.messages_writer import convert_error_response
from rollforge.openai_api.requests import ANTHROPIC_APIS, API_ROUTES, POLICY_NAME, build_model_entry
from rollforge.openai_api.responses import build_error_body
from rollforge.types import Message, Score
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.http_logging import get_http_logger


class AgentSession(PythonSession):
    """A session whose turns are the model requests of the environment's `agent` hook."""

    def __init__(self, executor: HookExecutor, bind_reward: RewardBinder) -> None:
        super().__init__({}, executor, bind_reward)
        self._channel = AgentChannel()
        self._has_model_state = True

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Start the agent or deliver a response to it, and return its next request as JSON ("" once it has finished).

        Only the time spent waiting for the agent counts toward `env_timeout`. The model's generation time does not.
        """

        async def poll_agent() -> str:
            return await self._channel.get_next_request(None if name == START_AGENT_CALL else arguments)

        if name == START_AGENT_CALL:
            self._channel.start(self._run_agent(arguments["messages"]))
        poll_agent.__qualname__ = self._instance.agent.__qualname__  # for the timeout error message
        return await self._executor.call_hook(poll_agent)  # type: ignore[no-any-return]

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Stop the agent, and score its return value, or `reply` if it returned None."""
        await self._channel.close()
        return await super().compute_score(reply if self._channel.result is None else self._channel.result, messages)

    async def close(self) -> None:
        """Stop the agent and run the environment's cleanup."""
        try:
            await self._channel.close()
        finally:
            await super().close()

    async def _run_agent(self, messages: list[Message]) -> str | None:
        """Call the `agent` hook with the episode's base URL, and return its final completion, if any."""
        relay_url = await get_loop_resource(_RelayServer, _RelayServer).get_url()
        base_url = f"{relay_url}/{self._channel.secret}/v1"
        hook = self._instance.agent
        keywords = {}
        if "messages" in get_named_parameters(hook):
            keywords["messages"] = [dict(message) for message in messages]
        result = await await_user_code(
            self._executor.call_without_timeout(partial(hook, base_url, **keywords)), RewardError
        )
        if not isinstance(result, str | None):
            raise RewardError(
                f"agent should return its final completion as a str, or None, not {type(result).__name__}."
            )
        return result and result.encode(errors="replace").decode()


def build_http_response(response: AgentResponse | None, api: str = "chat") -> web.Response:
    """Convert `response` to an aiohttp response for `api`. None, for an episode that has ended, becomes HTTP 410."""
    if response is None:
        status = 410
        error_body = build_error_body("The episode for this URL has ended or does not exist.", status)
    elif response["status"] != 200:
        status = response["status"]
        error_body = orjson.loads(response["body"])
    else:
        return web.Response(text=response["body"], content_type=response["content_type"])
    if api in ANTHROPIC_APIS:
        status, error_body = convert_error_response(status, error_body)
    return web.json_response(error_body, status=status)


class _RelayServer:
    """A loopback HTTP server, one per event loop, that forwards agents' requests to their channels.

    The request path must contain an open episode's secret, so web pages and other episodes cannot send requests.
    """

    def __init__(self) -> None:
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        application.add_routes(
            web.post("/{secret}" + path, partial(self._handle_model_request, api)) for path, api in API_ROUTES.items()
        )
        application.router.add_get("/{secret}/v1/models", self._handle_list_models)
        self._runner = web.AppRunner(
            application, access_log=None, logger=get_http_logger(), shutdown_timeout=1, handler_cancellation=True
        )
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._startup_task = asyncio.create_task(self._start_server())

    async def get_url(self) -> str:
        """Return the server's base URL, once it is listening."""
        await asyncio.shield(self._startup_task)
        return f"http://127.0.0.1:{self._listener.getsockname()[1]}"

    async def close(self) -> None:
        """Stop the server and close its socket."""
        await self._runner.cleanup()
        self._listener.close()

    async def _start_server(self) -> None:
        await self._runner.setup()
        await web.SockSite(self._runner, self._listener, backlog=4096).start()

    async def _handle_model_request(self, api: str, request: web.Request) -> web.Response:
        channel = OPEN_CHANNELS.get(request.match_info["secret"])
        if channel is None:
            return build_http_response(None, api)
        body = (await request.read()).decode(errors="replace")
        response = await channel.send_request(AgentRequest(api=api, body=body, is_nemo_gyms=False))
        return build_http_response(response, api)

    async def _handle_list_models(self, request: web.Request) -> web.Response:
        if request.match_info["secret"] not in OPEN_CHANNELS:
            return build_http_response(None)
        return web.json_response({"object": "list", "data": [build_model_entry(POLICY_NAME)]})
