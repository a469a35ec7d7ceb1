"""An environment's native routes, which support every episode type and are idempotent, plus NeMo Gym's routes."""

import copy
import hashlib
from collections.abc import Awaitable, Callable
from dataclasses import asdict
from functools import partial
from typing import Any, get_args

import orjson
from aiohttp import web

from rollforge.config.serve import ServeEnvSettings
from rollforge.data.nemo_gym import build_request
from rollforge.data.row_images import embed_row_images
from rollforge.envs.base import Environment
from rollforge.envs.remote.client import NATIVE_ROUTE_PREFIX, PROTOCOL_VERSION
from rollforge.envs.remote.server_pool import FINGERPRINT_HEADER
from rollforge.errors import RewardError
from rollforge.images.references import find_references, make_data_url
from rollforge.openai_api.http_errors import HttpError
from rollforge.serve.env import schemas
from rollforge.serve.env.nemo_gym_routes import SESSION_COOKIE, NemoGymRoutes
from rollforge.serve.env.row_codec import RowCodec, to_json_value
from rollforge.serve.env.sessions import SessionManager
from rollforge.serve.middleware import AccessMiddleware, log_internal_error
from rollforge.serve.routing import Route
from rollforge.types import Split, Task

type Body = dict[str, Any]

_DETERMINISM_CHECK_ROWS = 16  # per request, to detect a nondeterministic `prepare`
_FINGERPRINT_MISMATCH_MESSAGE = (
    "The environment's server has restarted with different code, env_args, seed or columns, so its rewards may not be "
    "comparable. Restore its previous configuration, or rerun the training command to resume with the new one."
)


class EnvironmentRoutes:
    """The handlers of an environment's server."""

    def __init__(self, environment: Environment, settings: ServeEnvSettings, middleware: AccessMiddleware) -> None:
        self._environment = environment
        self._row_codec = RowCodec(environment, settings)
        self.sessions = SessionManager(environment, settings, middleware)
        self._nemo_gym_routes = NemoGymRoutes(environment, settings, self.sessions, self._row_codec)
        self._description = {
            "protocol": PROTOCOL_VERSION,
            "name": environment.name,
            "tools": environment.tool_schemas,
            "is_interactive": environment.is_interactive,
            "has_agent": environment.has_agent,
            "has_session_tools": environment.has_session_tools,
            "has_slow_tools": environment.has_slow_tools,
            "max_turns": environment.max_turns,
            "scores_groups": environment.scores_groups,
            "prepares": environment.has_prepare_hook or bool(settings.columns),
            "responds": environment.has_respond_hook,
            "env_timeout": settings.env_timeout,
            "fingerprint": _compute_fingerprint(environment, settings),
        }

    def list_routes(self) -> list[Route]:
        """Return NeMo Gym's routes and the native routes."""
        post_routes: list[tuple[str, Callable[[Body], Awaitable[Any]], str, Any]] = [
            ("prepare", self._prepare_rows, "Prepare rows. Return each result or error.", schemas.RowsRequest),
            ("open", self._open_session, "Open a session.", schemas.OpenRequest),
            ("call", self._call_tool, "Call a tool.", schemas.ToolCallRequest),
            (
                "respond",
                self._respond_to_completion,
                "Respond to a completion without tool calls.",
                schemas.RespondRequest,
            ),
            ("score", self._score_session, "Score the episode, and end the session.", schemas.ScoreRequest),
            ("grade", self._grade_completion, "Score a single-turn episode.", schemas.GradeRequest),
            ("close", self._close_session, "End a session with no score.", schemas.SessionRequest),
        ]
        if self._environment.scores_groups:
            post_routes.append(
                ("grade_group", self._grade_group, "Score a group's completions together.", schemas.GradeGroupRequest)
            )
        routes = [
            *self._nemo_gym_routes.list_routes(),
            Route(NATIVE_ROUTE_PREFIX, self._handle_describe_environment, "The environment's name and tools."),
        ]
        # Tasks hold expected answers, so these routes use GET: NeMo Gym's agent lets a model send any POST.
        for split in get_args(Split):
            path = f"{NATIVE_ROUTE_PREFIX}/tasks/{split}"
            jsonl_handler = partial(self._handle_list_nemo_gym_rows, split)
            routes.append(Route(path, partial(self._handle_list_tasks, split), "List the built-in tasks."))
            routes.append(Route(f"{path}.jsonl", jsonl_handler, "List them as NeMo Gym rows.", returns_text=True))
        return routes + [
            Route(f"{NATIVE_ROUTE_PREFIX}/{name}", partial(self._handle_idempotent_post, operation), summary, schema)
            for name, operation, summary, schema in post_routes
        ]

    async def _handle_describe_environment(self, request: web.Request, body: Body) -> Body:
        return self._description

    async def _handle_list_tasks(self, split: Split, request: web.Request, body: Body) -> Body:
        return {"rows": self._row_codec.encode_builtin_rows(split)}

    async def _handle_list_nemo_gym_rows(self, split: Split, request: web.Request, body: Body) -> str:
        lines = []
        for index, row in enumerate(self._row_codec.encode_builtin_rows(split)):
            if index < _DETERMINISM_CHECK_ROWS:
                self._row_codec.check_deterministic_prompt(row)
            task = self._row_codec.build_task(
                copy.deepcopy(row), with_prompt_settings=False
            )  # `prepare` may mutate row
            tools = await self.sessions.list_task_tools(task)
            create_params = build_request(task.messages, tools, row.get("responses_create_params"))
            lines.append(orjson.dumps(row | {"responses_create_params": create_params}, default=str).decode() + "\n")
        return "".join(lines)

    async def _handle_idempotent_post(
        self, operation: Callable[[Body], Awaitable[Any]], request: web.Request, body: Body
    ) -> Any:
        """Check the request's cookie and fingerprint, and run `operation` at most once per Idempotency-Key."""
        if SESSION_COOKIE in request.cookies:  # the request comes from a model, through NeMo Gym's agent
            raise HttpError(403, "This route is not a tool.")
        if request.headers.get(FINGERPRINT_HEADER) not in (None, self._description["fingerprint"]):
            raise HttpError(412, _FINGERPRINT_MISMATCH_MESSAGE)
        idempotency_key = request.headers.get("Idempotency-Key") if "session" in body else None
        return await self.sessions.run_idempotent(str(body.get("session")), idempotency_key, partial(operation, body))

    async def _prepare_rows(self, body: Body) -> Body:
        def prepare_row(index: int, row: Body) -> Body:
            try:
                if index < _DETERMINISM_CHECK_ROWS:
                    self._row_codec.check_deterministic_prompt(row)
                return {"row": to_json_value(embed_row_images(self._row_codec.prepare_row(row)))}
            except HttpError as error:
                return {"problem": error.detail[0]["msg"]}

        return {"rows": [prepare_row(index, row) for index, row in enumerate(body["rows"])]}

    async def _open_session(self, body: Body) -> Body:
        await self.sessions.open_session(body["session"], self._build_task(body))
        if not self._environment.has_session_tools:
            return {}
        return {"tools": await self.sessions.list_tools(body["session"])}

    async def _call_tool(self, body: Body) -> Body:
        return _build_text_response(await self.sessions.call_tool(body["session"], body["name"], body["arguments"]))

    async def _respond_to_completion(self, body: Body) -> Body:
        return _build_text_response(
            await self.sessions.run_in_session(
                body["session"], lambda session: session.respond_to_completion(body["reply"])
            )
        )

    async def _score_session(self, body: Body) -> Body:
        return asdict(await self.sessions.score_session(body["session"], body["reply"], body["messages"]))

    async def _grade_completion(self, body: Body) -> Body:
        self.sessions.reject_if_draining()  # the client fails over to another server, or waits for a restart
        return asdict(await self.sessions.grade_completion(self._build_task(body), body["reply"], body["messages"]))

    async def _grade_group(self, body: Body) -> Body:
        self.sessions.reject_if_draining()
        results = await self.sessions.grade_group(self._build_task(body), body["replies"], body["conversations"])
        return {
            "results": [
                {"reward_error": log_internal_error(result)} if isinstance(result, RewardError) else asdict(result)
                for result in results
            ]
        }

    async def _close_session(self, body: Body) -> Body:
        await self.sessions.close_session(body["session"], permanently=True)
        return {}

    def _build_task(self, body: Body) -> Task:
        row = self._row_codec.prepare_row(body["row"])
        return Task(id=body["task_id"], messages=[], row=row, origin="the row", env=self._environment.name)


def _build_text_response(text: str | None) -> Body:
    """Return the response that holds `text`, and the data URLs of the images that it references."""
    data_urls = list(map(make_data_url, dict.fromkeys(find_references(text or ""))))
    return {"text": text, "images": data_urls} if data_urls else {"text": text}


def _compute_fingerprint(environment: Environment, settings: ServeEnvSettings) -> str:
    """Return a hash of the code and settings that determine rewards.

    One server may prepare a row and another grade it, so their fingerprints must match.
    """
    (entry,) = settings.env
    code = environment.compute_fingerprint(was_named=isinstance(entry.env, str))
    parts = to_json_value([environment.name, code, settings.env_args | entry.args, settings.seed, settings.columns])
    return hashlib.sha256(orjson.dumps(parts, option=orjson.OPT_SORT_KEYS)).hexdigest()
