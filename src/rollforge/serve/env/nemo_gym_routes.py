"""NeMo Gym's routes for an environment: seed, tools and verify; reset and step; and, with a model, run.

NeMo Gym's agent lets a model POST to any route with the session cookie, so no route may trust that cookie alone.
"""

import hmac
import re
import secrets
from dataclasses import replace
from functools import partial
from typing import Any

from aiohttp import web

from rollforge.config.serve import ServeEnvSettings
from rollforge.data.nemo_gym import get_last_completion, is_truncated, parse_response_messages
from rollforge.envs.base import Environment
from rollforge.errors import InputError, RewardError
from rollforge.images.parts import build_responses_content
from rollforge.images.references import find_references
from rollforge.openai_api.http_errors import HttpError
from rollforge.rollout.runner import run_environment_turn
from rollforge.serve.env import schemas
from rollforge.serve.env.mcp_routes import McpRoutes
from rollforge.serve.env.nemo_gym_agent import NemoGymAgentRunner, build_rollout_record
from rollforge.serve.env.nemo_gym_metrics import aggregate_metrics
from rollforge.serve.env.row_codec import RowCodec
from rollforge.serve.env.sessions import OpenSession, SessionManager
from rollforge.serve.middleware import Handler, make_json_response, make_validation_error
from rollforge.serve.routing import Route
from rollforge.types import Message, Score

type Body = dict[str, Any]

SESSION_COOKIE = "rollforge_session"
_SESSION_ID_FIELD = "resources_session_id"  # in NeMo Gym 0.7's typed requests, whose seed has no prompt
_REQUEST_FIELD = "responses_create_params"


class NemoGymRoutes:
    """The handlers of NeMo Gym's resources server protocol, and of its agent protocol if `base_url` is set."""

    def __init__(
        self, environment: Environment, settings: ServeEnvSettings, sessions: SessionManager, row_codec: RowCodec
    ) -> None:
        self._environment = environment
        self._sessions = sessions
        self._row_codec = row_codec
        self._agent = NemoGymAgentRunner(environment, settings) if settings.base_url else None
        has_tools = bool(environment.tool_schemas) or environment.has_session_tools
        self._mcp_routes = McpRoutes(environment.name, sessions) if has_tools else None
        self._max_turns = settings.max_turns
        self._secret = secrets.token_bytes(32)

    def list_routes(self) -> list[Route]:
        """Return the routes that apply to this environment, including one for each tool."""
        tools = {tool["function"]["name"]: tool["function"] for tool in self._environment.tool_schemas}
        routes = [
            Route(
                "/seed_session",
                self._handle_seed_session,
                "Open a session for a task, and set its cookie.",
                schemas.RowRequest,
            ),
            Route("/verify", self._handle_verify, "Score the episode, and end the session.", schemas.VerifyRequest),
            Route("/close_session", self._handle_close, "End the session with no score.", schemas.RowRequest),
            Route(
                "/aggregate_metrics",
                self._handle_aggregate_metrics,
                "Statistics of rollouts.",
                schemas.AggregateRequest,
            ),
            Route("/reverify_mode", self._handle_reverify_mode, "Whether /verify needs no session.", returns_text=True),
        ]
        if self._agent:
            routes.append(Route("/run", self._handle_run, "Run a full episode with the model.", schemas.RowRequest))
        if self._environment.has_respond_hook and not tools.keys() & {"reset", "step"}:
            routes += [
                Route("/reset", self._handle_reset, "Open a session for turn-by-turn stepping.", schemas.RowRequest),
                Route(
                    "/step",
                    self._handle_step,
                    "Run one turn. The final turn returns the reward.",
                    schemas.VerifyRequest,
                ),
                Route("/close", self._handle_close, "End the session with no score.", schemas.RowRequest),
            ]
        if self._mcp_routes:
            routes += self._mcp_routes.list_routes()
        if self._environment.has_session_tools:
            summary = "Call a tool that the session lists."
            routes.append(
                Route("/{tool}", self._handle_session_tool_call, summary, {"type": "object"}, returns_text=True)
            )
        reserved_paths = {route.path for route in routes}  # a tool with such a name is reachable by the native routes
        return routes + [
            Route(
                f"/{name}",
                partial(self._handle_tool_call, name),
                tool["description"],
                tool["parameters"],
                returns_text=True,
            )
            for name, tool in tools.items()
            if f"/{name}" not in reserved_paths
        ]

    async def _handle_seed_session(self, request: web.Request, body: Body) -> Body:
        is_typed = _SESSION_ID_FIELD in body
        session_id = self._resolve_session_id(request, body)
        if not self._environment.is_interactive:  # stateless: /verify receives the row with the response
            self._sessions.reject_if_draining()
            if not is_typed:
                self._row_codec.build_task(body, with_prompt_settings=False)
        else:
            row = body.get("task_data") if is_typed else body
            task = self._row_codec.build_task(row, with_prompt_settings=False, has_prompt=not is_typed)
            await self._sessions.open_session(session_id, task)
        request["cookies"] = {SESSION_COOKIE: session_id}
        response = _echo_session_id(body)
        if self._mcp_routes and (mcp_metadata := self._mcp_routes.build_metadata(session_id)):
            response["resources_tools" if is_typed else "mcp"] = mcp_metadata
        return response

    async def _handle_session_tool_call(self, request: web.Request, body: Body) -> Any:
        return await self._handle_tool_call(request.match_info["tool"], request, body)

    async def _handle_tool_call(self, tool_name: str, request: web.Request, body: Body) -> Any:
        session_id = _ensure_session_cookie(request)
        operation = partial(self._sessions.call_tool, session_id, tool_name, body)
        result = await self._sessions.run_idempotent(session_id, request.headers.get("Idempotency-Key"), operation)
        content = build_responses_content(result)
        return make_json_response(content) if isinstance(content, list) else content

    async def _handle_verify(self, request: web.Request, body: Body) -> Body:
        session_id = _ensure_session_cookie(request)
        row = _extract_row(body)
        output_messages = _parse_output_messages(body)
        _remove_tool_name_prefix(output_messages, f"mcp__{self._environment.name}__")
        open_session = self._get_matching_session(session_id, row)
        task = (
            open_session.task
            if open_session and open_session.task.messages
            else self._row_codec.build_task(row, with_prompt_settings=False)
        )
        completion = get_last_completion(output_messages)
        messages = task.messages + output_messages

        async def compute_score() -> Score:
            called_names = {
                call["function"]["name"] for message in output_messages for call in message.get("tool_calls", ())
            }
            if not open_session and called_names & {
                "close_session",
                "close",
            }:  # NeMo Gym's agent posts any call as a route
                raise RewardError("The model closed its own session.", retry=False)
            if (
                self._environment.has_respond_hook
                and output_messages
                and _is_text_completion(output_messages[-1])
                and not is_truncated(body["response"])
            ):
                # The environment has not received the final completion yet.
                await self._sessions.run_in_session(
                    session_id, lambda session: session.respond_to_completion(completion)
                )
            return await self._sessions.score_session(session_id, completion, messages)

        if self._environment.is_interactive:
            verify = partial(self._sessions.compute_score_with_floor, session_id, compute_score, can_retry=False)
            verdict, error_fields = await self._sessions.run_idempotent(session_id, "\nverify", verify)
        else:
            grade = partial(self._sessions.grade_completion, task, completion, messages)
            verdict, error_fields = await self._sessions.compute_score_with_floor(session_id, grade, can_retry=True)
        return {**build_rollout_record(row, task, body["response"], verdict), **error_fields}

    async def _handle_reset(self, request: web.Request, body: Body) -> Body:
        await self._handle_seed_session(request, body)
        return {"observation": None, "info": {"supports_explicit_close": True, "supports_step_idempotency": True}}

    async def _handle_step(self, request: web.Request, body: Body) -> Any:
        session_id = _ensure_session_cookie(request)
        turn = (_parse_output_messages(body) or [{"role": "assistant", "content": ""}])[-1]
        open_session = self._get_matching_session(session_id, _extract_row(body))
        is_turn_truncated = is_truncated(body["response"])

        async def run_step() -> Body:
            env_messages: list[Message] = []
            if not is_turn_truncated:
                env_messages = await self._sessions.run_in_session(
                    session_id, lambda session: run_environment_turn(session, turn)
                )
            output_messages = open_session.output_messages if open_session else []
            output_messages += [turn, *env_messages]
            if env_messages and sum(message["role"] == "assistant" for message in output_messages) < self._max_turns:
                outputs = [
                    {"call_id": message["tool_call_id"], "output": build_responses_content(message["content"])}
                    for message in env_messages
                    if message["role"] == "tool"
                ]
                observation = next((message["content"] for message in env_messages if message["role"] == "user"), None)
                if find_references(observation or ""):
                    raise HttpError(422, "respond returned an image, but the observation of /step can only be text.")
                return _build_step_result(0.0, observation=observation, info={"tool_outputs": outputs})
            score = await self._sessions.score_session(
                session_id, turn["content"], (open_session.task.messages if open_session else []) + output_messages
            )
            if env_messages or is_turn_truncated:
                return _build_step_result(score.reward, truncated=True)
            return _build_step_result(score.reward, terminated=True)

        async def run_step_with_reward_floor() -> Body:
            try:
                return await run_step()
            except RewardError as error:
                floor, error_fields = await self._sessions.close_with_floor_score(session_id, error)
                return _build_step_result(floor.reward, terminated=True, info=error_fields)

        idempotency_key = body.get("_ng_step_request_id") or request.headers.get("Idempotency-Key")
        return await self._sessions.run_idempotent(
            session_id, idempotency_key and str(idempotency_key)[:128], run_step_with_reward_floor
        )

    async def _handle_close(self, request: web.Request, body: Body) -> Body:
        await self._sessions.close_session(_ensure_session_cookie(request))
        if _SESSION_ID_FIELD in body:
            await self._sessions.close_session(self._resolve_session_id(request, body), permanently=True)
        return _echo_session_id(body)

    async def _handle_aggregate_metrics(self, request: web.Request, body: Body) -> Body:
        return aggregate_metrics(body["verify_responses"])

    async def _handle_run(self, request: web.Request, body: Body) -> Body:
        assert self._agent
        task = self._row_codec.build_task(body)
        task = replace(task, tools=await self._sessions.list_task_tools(task))
        return await self._sessions.run_rollout(partial(self._agent.run_episode, body, task))

    async def _handle_reverify_mode(self, request: web.Request, body: Body) -> str:
        return '"unsupported"' if self._environment.is_interactive else '"stateless"'

    def _resolve_session_id(self, request: web.Request, body: Body) -> str:
        """Return the session id: the cookie, or an HMAC of the client's `resources_session_id` if the body has one.

        Raise HttpError if the client's id would replace the cookie's open session.
        """
        cookie = _ensure_session_cookie(request)
        if _SESSION_ID_FIELD not in body:
            return cookie
        session_id = hmac.digest(self._secret, repr(body[_SESSION_ID_FIELD]).encode(), "sha256").hex()[:32]
        if session_id != cookie and cookie in self._sessions.open_sessions:
            raise HttpError(409, "This session has another task.")
        return session_id

    def _get_matching_session(self, session_id: str, row: Body) -> OpenSession | None:
        """Return the open session `session_id`, or None. Raise HttpError unless `row` matches the session's row.

        `row` matches if it is a superset of the session's row, or a subset that includes the request. A model therefore
        cannot trigger grading, or replace the session with one for a task that it generated.
        """
        open_session = self._sessions.open_sessions.get(session_id)
        original_row = open_session.task.original if open_session else None
        if original_row and not (
            _is_subset(original_row, row) or (row.get(_REQUEST_FIELD) and _is_subset(row, original_row))
        ):
            raise HttpError(409, "The body should contain the row that opened the session, and the response.")
        return open_session


@web.middleware
async def propagate_session_cookie(request: web.Request, handler: Handler) -> web.StreamResponse:
    """Return the request's session cookie with every response, including errors and an unknown tool's 404."""
    if SESSION_COOKIE in request.cookies:
        _ensure_session_cookie(request)
    return await handler(request)


def _ensure_session_cookie(request: web.Request) -> str:
    """Return the request's session cookie, or a new one if it is missing or invalid, and set it on the response."""
    if "cookies" not in request:
        cookie = request.cookies.get(SESSION_COOKIE, "")
        request["cookies"] = {SESSION_COOKIE: cookie if re.fullmatch("[0-9a-f]{32}", cookie) else secrets.token_hex(16)}
    return str(request["cookies"][SESSION_COOKIE])


def _extract_row(body: Body) -> Body:
    return {key: value for key, value in body.items() if key != "response"}


def _is_subset(subset: Body, row: Body) -> bool:
    """Return whether `row` has every field of `subset`, ignoring NeMo Gym's `_ng_` fields."""
    return all(row.get(key) == value for key, value in subset.items() if not key.startswith("_ng_"))


def _parse_output_messages(body: Body) -> list[Message]:
    try:
        return parse_response_messages(body["response"], "response.output")
    except InputError as error:
        raise make_validation_error(str(error), "response") from None


def _remove_tool_name_prefix(messages: list[Message], prefix: str) -> None:
    """Remove `prefix`, with which an MCP client qualifies tool names, from the calls and results in `messages`."""
    for message in messages:
        for record in (message, *(call["function"] for call in message.get("tool_calls", ()))):
            if isinstance(record.get("name"), str):
                record["name"] = record["name"].removeprefix(prefix)


def _is_text_completion(message: Message) -> bool:
    return message["role"] == "assistant" and "tool_calls" not in message


def _build_step_result(reward: float, **fields: Any) -> Body:
    return {"observation": None, "reward": reward, "terminated": False, "truncated": False, "info": {}} | fields


def _echo_session_id(body: Body) -> Body:
    return {_SESSION_ID_FIELD: body[_SESSION_ID_FIELD]} if _SESSION_ID_FIELD in body else {}
