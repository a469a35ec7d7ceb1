"""A server's open sessions, with a capacity limit, idle expiry and idempotent requests."""

import asyncio
import secrets
import time
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, field
from typing import Any

from prometheus_client import Counter, Gauge, Summary

from rollforge.config.serve import ServeEnvSettings
from rollforge.envs.base import Environment, EnvSession
from rollforge.errors import EpisodeError, RewardError
from rollforge.openai_api.http_errors import HttpError
from rollforge.rollout.reward_floor import MAX_ERRORS_WITHOUT_SCORE, RewardFloor
from rollforge.serve.middleware import AccessMiddleware, log_internal_error
from rollforge.types import Message, Score, Task, ToolSchema


@dataclass(frozen=True, slots=True)
class _Outcome:
    """A request's HTTP status and result. It stores no exception, whose traceback would retain the request body."""

    status: int
    value: Any


# By idempotency key. A finished request keeps only its outcome.
type _OutcomeCache = dict[str, asyncio.Task[_Outcome] | _Outcome]

_MAX_OUTCOMES_PER_SESSION = 64
_MAX_CLOSED_SESSIONS = 20_000  # their final outcome stays cached
_REJECTED_STATUSES = (410, 429, 503)  # the operation did not run, so a retry may run it
_CLOSED_MARKER_KEY = "\n"  # cannot collide with an Idempotency-Key header


@dataclass(eq=False)
class OpenSession:
    """The server's state for one open session."""

    task: Task
    session: EnvSession | None = None
    exit_stack: AsyncExitStack = field(default_factory=AsyncExitStack)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)  # serializes the session's requests
    last_used_time: float = field(default_factory=time.monotonic)
    outcomes: _OutcomeCache = field(default_factory=dict)
    output_messages: list[Message] = field(default_factory=list)  # for a client that sends only its latest turn
    mcp_token: str | None = None


class SessionManager:
    """Opens, scores, closes and expires the sessions of one server process."""

    def __init__(self, environment: Environment, settings: ServeEnvSettings, middleware: AccessMiddleware) -> None:
        self._environment = environment
        self._middleware = middleware
        self._max_sessions = settings.max_sessions
        self._idle_timeout = settings.session_seconds
        self._retries = settings.retries
        self._floor = RewardFloor()  # over all rewards that this server has computed
        self._reward_error_count = 0
        self.open_sessions: dict[str, OpenSession] = {}
        self._closed_outcomes: OrderedDict[str, _OutcomeCache] = OrderedDict()
        self._active_rollout_count = 0
        registry = middleware.registry
        gauge = Gauge("rollforge_sessions", "Open sessions.", registry=registry)
        gauge.set_function(lambda: len(self.open_sessions) + self._active_rollout_count)
        self._expired_counter = Counter(
            "rollforge_sessions_expired", "Sessions closed for being idle.", registry=registry
        )
        self._reward_summary = Summary(
            "rollforge_reward", "The rewards of the episodes that were scored.", registry=registry
        )

    async def run_idempotent(self, session_id: str, key: str | None, operation: Callable[[], Awaitable[Any]]) -> Any:
        """Run `operation` and return its result.

        With an idempotency `key`, it completes even if the client disconnects, and a retry gets the cached outcome.
        """
        if key is None:
            outcome = await _capture_outcome(operation)
        else:
            entry = self.open_sessions.get(session_id)
            outcomes = entry.outcomes if entry else self._get_closed_outcomes(session_id)
            if (cached := outcomes.get(key)) is None:
                cached = outcomes[key] = asyncio.create_task(_run_and_cache_outcome(operation, outcomes, key))
                if len(outcomes) > _MAX_OUTCOMES_PER_SESSION:
                    del outcomes[next(iter(outcomes))]
            outcome = cached if isinstance(cached, _Outcome) else await asyncio.shield(cached)
        if outcome.status != 200:
            raise HttpError(outcome.status, outcome.value)
        return outcome.value

    def _get_closed_outcomes(self, session_id: str) -> _OutcomeCache:
        """Return the outcome cache of a session that is not open, creating it if needed and evicting the oldest."""
        outcomes = self._closed_outcomes.setdefault(session_id, {})
        if len(self._closed_outcomes) > _MAX_CLOSED_SESSIONS:
            self._closed_outcomes.popitem(last=False)
        return outcomes

    def reject_if_draining(self) -> None:
        """Raise a 503 HttpError if the server is shutting down."""
        if self._middleware.is_draining:
            raise HttpError(503, "The server is shutting down, and accepts no new episodes.")

    def _check_capacity(self) -> None:
        if len(self.open_sessions) + self._active_rollout_count >= self._max_sessions:
            raise HttpError(429, "Too many sessions are open.")

    async def run_rollout(self, run_episode: Callable[[], Awaitable[dict[str, Any]]]) -> dict[str, Any]:
        """Run a server-side episode and return its rollout record. It counts toward `max_sessions`."""
        self.reject_if_draining()
        self._check_capacity()
        self._active_rollout_count += 1
        try:
            rollout = await run_episode()
        finally:
            self._active_rollout_count -= 1
        if "reward_error" in rollout:
            return rollout | {"reward": self._count_reward_error()}
        self._observe_reward(rollout["reward"])
        return rollout

    async def open_session(self, session_id: str, task: Task) -> None:
        """Open a session for `task`. Do nothing if `session_id` is already open for the same task."""
        if entry := self.open_sessions.get(session_id):
            if entry.task.id != task.id:  # otherwise a model that reaches this route could choose its task
                raise HttpError(409, "This session has another task.")
            return await self.run_in_session(session_id, lambda _: asyncio.sleep(0))  # type: ignore[no-any-return]
        if _CLOSED_MARKER_KEY in self._closed_outcomes.get(session_id, ()):
            raise HttpError(410, "This session has been closed.")
        self.reject_if_draining()
        return await self._create_session(session_id, task)

    async def _create_session(self, session_id: str, task: Task) -> None:
        self._check_capacity()
        self._closed_outcomes.pop(session_id, None)  # a client that reuses its cookie must not get the previous reward
        entry = self.open_sessions[session_id] = OpenSession(task)
        try:
            async with entry.lock:
                entry.session = await entry.exit_stack.enter_async_context(self._environment.open_session(task))
                entry.last_used_time = time.monotonic()
        except BaseException:
            del self.open_sessions[session_id]
            raise

    async def run_in_session(
        self, session_id: str, operation: Callable[[EnvSession], Awaitable[Any]], close_after: bool = False
    ) -> Any:
        """Run `operation` on the session under its lock. Raise a 410 HttpError if the session is not open."""
        if entry := self.open_sessions.get(session_id):
            async with entry.lock:
                if entry.session and self.open_sessions.get(session_id) is entry:
                    try:
                        return await operation(entry.session)
                    finally:
                        entry.last_used_time = time.monotonic()
                        if close_after:
                            await self._destroy_session(session_id, entry)
        raise HttpError(410, "The server has no such session. It has ended or expired, or the server was restarted.")

    async def call_tool(self, session_id: str, name: str, arguments: Any) -> Any:
        """Run the tool `name` in an open session, and return its result."""
        return await self.run_in_session(session_id, lambda session: session.call_tool(name, arguments))

    async def list_tools(self, session_id: str) -> list[ToolSchema]:
        """Return the tools that an open session runs."""

        async def get_tools(session: EnvSession) -> list[ToolSchema]:
            return self._environment.tool_schemas if session.tools is None else session.tools

        return await self.run_in_session(session_id, get_tools)  # type: ignore[no-any-return]

    async def list_task_tools(self, task: Task) -> list[ToolSchema]:
        """Return the tools of an episode of `task`, from a temporary session if each session lists its tools."""
        if not self._environment.has_session_tools:
            return task.tools
        session_id = secrets.token_hex(16)
        await self._create_session(session_id, task)
        try:
            return await self.list_tools(session_id)
        finally:
            await self.close_session(session_id)

    async def _destroy_session(self, session_id: str, entry: OpenSession) -> None:
        del self.open_sessions[session_id]
        for key in [key for key, cached in entry.outcomes.items() if isinstance(cached, _Outcome)]:
            del entry.outcomes[key]  # only the request that closes the session can still be retried
        if entry.outcomes:
            self._closed_outcomes.pop(session_id, None)
            self._closed_outcomes[session_id] = entry.outcomes
            self._get_closed_outcomes(session_id)  # evicts the oldest entry if the cache is full
        await entry.exit_stack.aclose()

    async def score_session(self, session_id: str, completion: str, messages: Sequence[Message]) -> Score:
        """Score the episode, close the session, and return the score."""
        score: Score = await self.run_in_session(
            session_id, lambda session: session.compute_score(completion, messages), close_after=True
        )
        self._observe_reward(score.reward)
        return score

    async def compute_score_with_floor(
        self, session_id: str, compute_score: Callable[[], Awaitable[Score]], *, can_retry: bool
    ) -> tuple[Score, dict[str, str]]:
        """Return `(score, extra_fields)` from `compute_score`, for NeMo Gym's routes.

        `extra_fields` is empty on success. After a RewardError it has `reward_error`, and the score is the reward
        floor. With `can_retry`, `compute_score` is first retried up to `retries` times.
        """
        for _ in range(self._retries if can_retry else 0):
            with suppress(RewardError):
                return await compute_score(), {}
        try:
            return await compute_score(), {}
        except RewardError as error:
            return await self.close_with_floor_score(session_id, error)

    async def close_with_floor_score(self, session_id: str, error: RewardError) -> tuple[Score, dict[str, str]]:
        """Close the session, and return the reward floor as its score with a `reward_error` field."""
        await self.close_session(session_id)
        fields = {"reward_error": log_internal_error(error)}
        return Score(self._count_reward_error(), parsed=False), fields

    def _count_reward_error(self) -> float:
        """Count a reward error, and return the reward floor.

        Raise EpisodeError after MAX_ERRORS_WITHOUT_SCORE errors with no score, so that no client trains only on zeros.
        """
        self._reward_error_count += 1
        if self._reward_error_count >= MAX_ERRORS_WITHOUT_SCORE and not self._floor.score_count:
            raise EpisodeError(f"All {self._reward_error_count} episodes had a reward error.", retry=False)
        return self._floor.reward

    def _observe_reward(self, reward: float) -> None:
        self._reward_summary.observe(reward)
        self._floor.add_score("", reward, {})

    async def grade_completion(self, task: Task, completion: str, messages: Sequence[Message]) -> Score:
        """Score a single-turn `completion` without tools. Draining allows this, since it is already sampled."""
        session_id = secrets.token_hex(16)
        await self._create_session(session_id, task)
        return await self.score_session(session_id, completion, messages)

    async def grade_group(
        self, task: Task, completions: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        """Score all single-turn episodes of a group in one call of the reward, and return each score or error."""
        session_id = secrets.token_hex(16)
        await self._create_session(session_id, task)
        results: list[Score | RewardError] = await self.run_in_session(
            session_id, lambda session: session.score_group(completions, conversations), close_after=True
        )
        for result in results:
            if isinstance(result, Score):
                self._observe_reward(result.reward)
        return results

    async def close_session(self, session_id: str, permanently: bool = False) -> None:
        """Close a session without scoring it. `permanently` also rejects a delayed request to open it."""
        try:
            with suppress(HttpError):
                await self.run_in_session(session_id, lambda _: asyncio.sleep(0), close_after=True)
        except Exception as error:  # no client is waiting for this result
            log_internal_error(error)
        if permanently:
            self._get_closed_outcomes(session_id)[_CLOSED_MARKER_KEY] = _Outcome(200, None)

    async def expire_idle_sessions(self) -> None:
        """Close sessions that have been idle for `session_seconds`, until cancelled."""
        close_tasks: set[asyncio.Task[None]] = set()  # run concurrently, so that a slow cleanup blocks no other
        while True:
            await asyncio.sleep(min(self._idle_timeout / 4, 30))
            cutoff_time = time.monotonic() - self._idle_timeout
            expired_ids = [
                session_id
                for session_id, entry in self.open_sessions.items()
                if entry.last_used_time < cutoff_time and not entry.lock.locked()
            ]
            for session_id in expired_ids:
                self._expired_counter.inc()
                close_tasks.add(task := asyncio.create_task(self.close_session(session_id)))
                task.add_done_callback(close_tasks.discard)


async def _run_and_cache_outcome(
    operation: Callable[[], Awaitable[Any]], outcomes: _OutcomeCache, key: str
) -> _Outcome:
    """Run `operation` and cache its outcome under `key`, unless the request was rejected before it ran."""
    outcome = await _capture_outcome(operation)
    if outcome.status in _REJECTED_STATUSES:
        outcomes.pop(key, None)
    elif key in outcomes:
        outcomes[key] = outcome
    return outcome


async def _capture_outcome(operation: Callable[[], Awaitable[Any]]) -> _Outcome:
    """Run `operation`, and return its result or exception as an `_Outcome`."""
    try:
        return _Outcome(200, await operation())
    except HttpError as http_error:
        return _Outcome(http_error.status, http_error.detail)
    except Exception as error:
        detail = {"msg": log_internal_error(error), "retry": not isinstance(error, EpisodeError) or error.retry}
        if isinstance(error, RewardError):
            detail["reward_error"] = True
        return _Outcome(500, detail)
