"""The client for a NeMo Gym resources server.

Its routes are not idempotent, so an episode restarts when a response is lost.
"""

import math
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from typing import Any

from rollforge.data.fields import Fields
from rollforge.data.nemo_gym import build_request, build_response, get_failure_cause, parse_verdict_answer
from rollforge.data.row_images import embed_row_images
from rollforge.data.tool_calls import try_parse_json
from rollforge.envs.base import Environment, EnvSession
from rollforge.envs.remote.server_pool import HttpResponse, ServerPool
from rollforge.envs.tools import format_tool_result, is_image_content
from rollforge.errors import EpisodeError, RewardError
from rollforge.types import Message, Row, Score, Split, Task

_RESERVED_ROUTES = {"seed_session", "verify", "close_session", "aggregate_metrics"}


class NemoGymEnvironment(Environment):
    """A proxy for an environment on NeMo Gym resources servers.

    With `is_step_based`, episodes use /reset and /step. Otherwise they use /seed_session, tool routes and /verify.
    """

    is_interactive = True  # each row declares its tools

    def __init__(self, pool: ServerPool, is_step_based: bool, name: str | None) -> None:
        self.name = name or "nemo_gym"
        self.tool_schemas = []
        self.has_respond_hook = is_step_based
        self._pool = pool
        self._session_factory: Callable[[ServerPool, ExitStack, Task], _NemoGymSession] = (
            _SteppedSession if is_step_based else VerifiedSession
        )

    def list_builtin_rows(self, split: Split) -> list[Row]:
        """Return no rows, since a resources server does not serve tasks."""
        return []

    def prepare(self, row: Row) -> Fields:
        """Return a copy of `row`."""
        return Fields(row)

    def compute_fingerprint(self, was_named: bool) -> str:
        """Return "", since a NeMo Gym server does not report a version of its code."""
        return ""

    @asynccontextmanager
    async def open_session(self, task: Task) -> AsyncIterator[EnvSession]:
        """Open a session for one episode of `task` on any reachable server, and yield it."""

        async def try_open_session() -> _NemoGymSession:
            with ExitStack() as attempt_stack:
                session = self._session_factory(self._pool, attempt_stack, task)
                await session.open_episode()
                stack.push(attempt_stack.pop_all())
                return session

        with ExitStack() as stack:
            session = await self._pool.call_with_retries(try_open_session)
            try:
                yield session
            finally:
                await session.close()


class _NemoGymSession(EnvSession):
    """The base class for one episode on a NeMo Gym server, which identifies the session by its cookies."""

    def __init__(self, pool: ServerPool, stack: ExitStack, task: Task) -> None:
        self._pool = pool
        self._server = stack.enter_context(pool.acquire_server())
        self._task = task
        self._request = build_request(task.messages, task.tools, task.row.get("responses_create_params"))
        self._row = embed_row_images(dict(task.row)) | {"responses_create_params": self._request}
        self._cookies: dict[str, str] = {}
        self._refused_connection_count = self._server.refused_connection_count
        self._server.start_restart_monitor()

    async def open_episode(self) -> None:
        """Create the session on the server."""
        raise NotImplementedError

    async def close(self) -> None:
        """Release the session on the server. The default does nothing, since the /verify protocol has no such route."""

    async def score_group(
        self, replies: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        """Raise NotImplementedError. `scores_groups` is always false, since NeMo Gym has no group rewards."""
        raise NotImplementedError

    async def _send_request(self, path: str, payload: Any) -> HttpResponse:
        """POST `payload` with the session's cookies. Raise EpisodeError if the server restarted during the episode."""
        headers = {"Cookie": "; ".join(f"{name}={value}" for name, value in self._cookies.items())}
        response = await self._pool.post_json(self._server, path, payload, headers if self._cookies else {})
        # A restarted server would silently treat the session cookie as a new session.
        if self._server.refused_connection_count != self._refused_connection_count and self._cookies:
            raise EpisodeError(f"{self._server.url} was restarted, and has lost the episode's state.")
        self._cookies = self._cookies | response.cookies
        self._refused_connection_count = self._server.refused_connection_count
        return response

    async def _fetch_result(self, path: str, payload: Any) -> dict[str, Any]:
        """POST `payload` and return the response's JSON object. Raise EpisodeError for any other response."""
        response = await self._send_request(path, payload)
        if response.status != 200 or not isinstance(result := response.json(), dict):
            text = response.body.decode(errors="replace")[:500]
            raise EpisodeError(
                f"{self._server.url}{path} returned HTTP {response.status}: {text}", retry=response.status >= 500
            )
        return result

    def _check_grading_result(self, result: Row) -> None:
        if cause := get_failure_cause(result):
            raise EpisodeError(f"{self._server.url} could not grade the episode: {cause}")
        if reward_error := result.get("reward_error"):
            raise RewardError(str(reward_error), retry=False)

    def _build_response_payload(self, messages: Sequence[Message]) -> dict[str, Any]:
        """Return the task's row with `messages` added as a Responses API object under `response`."""
        return self._row | {"response": build_response(messages, self._request)}


class VerifiedSession(_NemoGymSession):
    """An episode that calls each tool at the route of the same name, and is scored once by /verify."""

    async def open_episode(self) -> None:
        """Create the session with /seed_session."""
        await self._fetch_result("/seed_session", self._row)

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Run the tool `name` on the server and return its result. An invalid call returns an error message."""
        tool_names = [tool["function"]["name"] for tool in self._task.tools]
        if name not in tool_names or name in _RESERVED_ROUTES or not name.replace("-", "_").isidentifier():
            return format_tool_result(
                f"Error: there is no tool '{name[:80]}'. Tools: {', '.join(tool_names) or 'none'}."
            )
        if not isinstance(arguments, dict):
            return f"Error: wrong arguments for {name}: the arguments should be a JSON object"
        text = (await self._send_request(f"/{name}", arguments)).body.decode(errors="replace")
        parts = try_parse_json(text) if '"input_image"' in text else None
        return format_tool_result(parts if is_image_content(parts) else text)

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Send the messages that follow the prompt to /verify, and return the score."""
        result = await self._fetch_result("/verify", self._build_response_payload(messages[len(self._task.messages) :]))
        self._check_grading_result(result)
        named_rewards = {
            name: _parse_reward(value) for name, value in _get_object_field(result, "reward_components").items()
        }
        reward = _parse_reward(result.get("reward"))
        extracted_answer, is_parsed = parse_verdict_answer(result)
        return Score(reward, extracted_answer, parsed=is_parsed, rewards=named_rewards)


class _SteppedSession(_NemoGymSession):
    """A Gym-style episode: /reset returns the first observation, and /step takes a full turn and returns a reward."""

    async def open_episode(self) -> None:
        """Create the session with /reset, and store its observation in `opening_messages`."""
        result = await self._fetch_result("/reset", self._row)
        self.opening_messages = _build_observation_messages(result)
        self._total_reward = 0.0
        self._requires_close = bool(_get_object_field(result, "info").get("supports_explicit_close"))
        self._last_step_message: Message | None = None

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Raise NotImplementedError. `handle_turn` sends the tool calls to the server together with their turn."""
        raise NotImplementedError

    async def handle_turn(self, message: Message) -> list[Message]:
        """Send one assistant turn to /step. Return the next messages, or an empty list if the episode has ended."""
        self._last_step_message = message
        result = await self._fetch_result("/step", self._build_response_payload([message]))
        self._check_grading_result(result)
        self._total_reward += _parse_reward(result.get("reward"))
        if result.get("terminated") or result.get("truncated"):
            return []
        try:
            tool_messages = [
                {
                    "role": "tool",
                    "tool_call_id": tool_output["call_id"],
                    "content": format_tool_result(tool_output["output"]),
                }
                for tool_output in _get_object_field(result, "info").get("tool_outputs") or []
            ]
        except (KeyError, TypeError):
            raise EpisodeError("Each of the server's tool_outputs should have a call_id and an output.") from None
        return [*tool_messages, *_build_observation_messages(result)] or [{"role": "user", "content": ""}]

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Return the sum of the step rewards.

        A truncated final completion is sent as a step too, as NeMo Gym's agent does. Otherwise the model could avoid a
        negative reward by exceeding the token limit.
        """
        if messages[-1]["role"] == "assistant" and messages[-1] is not self._last_step_message:
            await self.handle_turn({name: value for name, value in messages[-1].items() if name != "tool_calls"})
        return Score(self._total_reward)

    async def close(self) -> None:
        """Call /close if the server declared `supports_explicit_close`."""
        if self._requires_close:
            with suppress(EpisodeError):
                await self._send_request("/close", {})


def _build_observation_messages(result: Mapping[str, Any]) -> list[Message]:
    observation = result.get("observation")
    return [{"role": "user", "content": format_tool_result(observation)}] if observation else []


def _get_object_field(result: Mapping[str, Any], name: str) -> dict[str, Any]:
    if not isinstance(value := result.get(name) or {}, dict):
        raise EpisodeError(f"The server's {name} should be an object, but is {str(value)[:80]}.")
    return value


def _parse_reward(value: Any) -> float:
    if not isinstance(value, int | float) or not math.isfinite(value):
        raise RewardError(f"A reward should be a finite number, but the server returned {str(value)[:80]}.")
    return float(value)
