"""The request queue between an external agent and its episode.

The episode loop polls the agent's requests one at a time through the session's `call`, and passes the response to the
previous request with each poll. An agent therefore runs wherever its environment does, and needs no network route to
the trainer.
"""

import asyncio
import secrets
from collections.abc import Coroutine
from typing import Any, TypedDict

import orjson

from rollforge.errors import EpisodeError
from rollforge.utils.aio import cancel_tasks

# The values of `name` that an agent session's `call` accepts.
START_AGENT_CALL = "start"
DELIVER_RESPONSE_CALL = "answer"
OPEN_CHANNELS: dict[str, "AgentChannel"] = {}  # keyed by secret


class AgentRequest(TypedDict):
    """A model request from the agent: the API's name, the JSON body, and whether NeMo Gym sent it."""

    api: str
    body: str
    is_nemo_gyms: bool


class AgentResponse(TypedDict):
    """The HTTP response to an AgentRequest."""

    status: int
    content_type: str
    body: str
    is_cut: bool  # the episode reached a turn or token limit, which the agent may treat as an error


class AgentChannel:
    """Runs one episode's agent as a task, and queues its model requests for the episode loop."""

    def __init__(self) -> None:
        self.secret = secrets.token_hex(16)
        self.loop = asyncio.get_running_loop()
        self.result: Any = None  # the agent's return value, once it has finished
        self._requests: asyncio.Queue[str] = asyncio.Queue()
        self._pending_responses: list[asyncio.Future[AgentResponse | None]] = []  # in request order
        self._abandoned_responses: dict[str, asyncio.Future[AgentResponse | None]] = {}
        self._agent_task: asyncio.Task[Any] | None = None

    def start(self, agent: Coroutine[Any, Any, Any]) -> None:
        """Open the channel and run `agent` as a task. Raise EpisodeError if an agent was already started."""
        if self._agent_task:
            agent.close()
            raise EpisodeError("The episode's agent has already been started.", retry=False)
        OPEN_CHANNELS[self.secret] = self
        self._agent_task = asyncio.create_task(agent)
        self._agent_task.add_done_callback(lambda _: self._requests.put_nowait(""))

    async def send_request(self, request: AgentRequest) -> AgentResponse | None:
        """Queue `request` and return its response, or None if the episode has ended.

        A client that disconnects and repeats a request receives the response that it missed.
        """
        if self.secret not in OPEN_CHANNELS:
            return None
        request_json = orjson.dumps(request).decode()
        response_future = self._abandoned_responses.pop(request_json, None)
        if response_future is None:
            response_future = self.loop.create_future()
            self._pending_responses.append(response_future)
            self._requests.put_nowait(request_json)
        try:
            return await asyncio.shield(response_future)
        except asyncio.CancelledError:
            self._abandoned_responses[request_json] = response_future
            raise

    async def get_next_request(self, response: AgentResponse | None) -> str:
        """Deliver `response` to the oldest pending request, and return the next request as JSON.

        Return "" once the agent has finished. The agent's exception is re-raised here, unless an episode limit may have
        caused it.
        """
        if not self._agent_task or (response and not self._pending_responses):
            raise EpisodeError("The episode's agent is not waiting for a response.", retry=False)
        if response:
            self._pending_responses.pop(0).set_result(response)
        if not self._agent_task.done() and (request_json := await self._requests.get()):
            return request_json
        if self._agent_task.cancelled():
            raise EpisodeError("The agent was cancelled.")
        if not (response and response["is_cut"] and isinstance(self._agent_task.exception(), EpisodeError)):
            self.result = self._agent_task.result()
        return ""

    async def close(self) -> None:
        """Unregister the channel, resolve pending requests with None and cancel the agent."""
        OPEN_CHANNELS.pop(self.secret, None)
        while self._pending_responses:
            self._pending_responses.pop().set_result(None)
        await cancel_tasks([self._agent_task] if self._agent_task else [])
