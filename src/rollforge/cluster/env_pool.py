"""Environments on CPU actors. An episode stays on one actor, and is retried if that actor is lost."""

import asyncio
import math
import time
from collections import Counter
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import (
    AbstractAsyncContextManager,
    AbstractContextManager,
    AsyncExitStack,
    asynccontextmanager,
    contextmanager,
    suppress,
)
from dataclasses import dataclass, field
from itertools import count
from typing import TYPE_CHECKING, Any

from rollforge.cluster.worker import Handle, gather_collective
from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields
from rollforge.envs.base import Environment, EnvSession
from rollforge.envs.mixture import EnvMixture
from rollforge.envs.python_env import PythonEnvironment
from rollforge.errors import EpisodeError, RecoverableError, RewardError, WorkerLostError
from rollforge.types import Message, Row, Score, Split, Task, ToolSchema

if TYPE_CHECKING:
    from rollforge.cluster.ray_cluster import ActorPool

_TARGET = "environments"
_MAX_START_ATTEMPTS = 3
_CRASH_LOOP_WINDOW_SECONDS = 120


class _SessionHost:
    """Holds the open environment sessions of one actor."""

    def __init__(self, settings: EnvSettings) -> None:
        self._environments = EnvMixture(settings).environments
        self._sessions: dict[int, tuple[AsyncExitStack, EnvSession]] = {}

    async def open_session(self, session_id: int, task: Task) -> list[ToolSchema] | None:
        """Open the session, and return its `tools`."""
        stack = AsyncExitStack()
        session = await stack.enter_async_context(self._environments[task.env].open_session(task))
        self._sessions[session_id] = stack, session
        return session.tools

    async def call_tool(self, session_id: int, name: str, arguments: Any) -> str:
        return await self._sessions[session_id][1].call_tool(name, arguments)

    async def respond_to_completion(self, session_id: int, reply: str) -> str | None:
        return await self._sessions[session_id][1].respond_to_completion(reply)

    async def compute_score(self, session_id: int, reply: str, messages: Sequence[Message]) -> Score:
        return await self._sessions[session_id][1].compute_score(reply, messages)

    async def score_group(
        self, session_id: int, replies: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        return await self._sessions[session_id][1].score_group(replies, conversations)

    async def close_session(self, session_id: int) -> None:
        await self._sessions.pop(session_id)[0].aclose()


@dataclass(eq=False)
class _WorkerSlot:
    """One worker slot of the pool. `start_task` resolves to its current host, and is replaced if the worker is lost."""

    index: int
    start_task: asyncio.Task[Handle[_SessionHost]]
    episode_count: int = 0
    isolation_lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class EnvironmentPool:
    """Distributes environment sessions over `size` actors, and replaces an actor that is lost."""

    def __init__(
        self, cluster: "ActorPool", settings: EnvSettings, size: int, log_warning: Callable[[str], None]
    ) -> None:
        self._cluster = cluster
        self._settings = settings
        self._size = size
        self._log_warning = log_warning
        self._slots: list[_WorkerSlot] = []
        self._session_ids = count()
        # If two actors are lost in quick succession, an episode may be crashing them. The affected episodes are then
        # retried one at a time, so that only the one that causes the crash fails.
        self._suspect_task_counts = Counter[str]()
        self._last_loss_times = [-math.inf, -math.inf]

    async def start(self) -> None:
        """Start all the workers, and wait until they have loaded their environments."""
        self._slots = [_WorkerSlot(index, self._start_worker(index)) for index in range(self._size)]
        await gather_collective([slot.start_task for slot in self._slots])

    def wrap_environments(self, environments: Mapping[str, Environment]) -> dict[str, Environment]:
        """Return `environments` with the sessions of each Python environment moved to the pool."""
        return {
            name: _PooledEnvironment(self, environment) if isinstance(environment, PythonEnvironment) else environment
            for name, environment in environments.items()
        }

    def _start_worker(self, index: int) -> asyncio.Task[Handle[_SessionHost]]:
        """Return a task that starts worker `index`, in up to `_MAX_START_ATTEMPTS` attempts."""

        async def start_worker_with_retries() -> Handle[_SessionHost]:
            for _ in range(_MAX_START_ATTEMPTS):
                worker = self._cluster.create_cpu_worker(
                    f"Environment worker {index}", index, self._settings.env_timeout
                )
                try:
                    return await worker.create_object(_TARGET, _SessionHost, self._settings)
                except WorkerLostError as error:
                    self._cluster.release_workers(worker)
                    cause = error
            raise RecoverableError(f"{cause}\nThe worker failed to start in {_MAX_START_ATTEMPTS} attempts.")

        return asyncio.create_task(start_worker_with_retries())

    @asynccontextmanager
    async def open_session(self, task: Task) -> AsyncIterator[EnvSession]:
        """Yield a session for `task` on the least loaded worker. Its calls raise EpisodeError if the worker is lost."""
        slot = min(self._slots, key=lambda slot: slot.episode_count)
        session_id = next(self._session_ids)
        is_suspect = task.id in self._suspect_task_counts
        self._suspect_task_counts -= Counter([task.id])
        slot.episode_count += 1
        async with AsyncExitStack() as stack:
            stack.callback(lambda: setattr(slot, "episode_count", slot.episode_count - 1))
            if is_suspect:
                await stack.enter_async_context(slot.isolation_lock)
            start_task = slot.start_task
            host = await asyncio.shield(start_task)

            @contextmanager
            def handle_worker_loss(is_closing: bool = False) -> Iterator[None]:
                """On WorkerLostError, replace the worker and raise EpisodeError."""
                try:
                    yield
                except WorkerLostError as error:
                    if slot.start_task is start_task:
                        self._log_warning(f"{error}\nIt is being replaced, and its episodes will be retried.")
                        self._cluster.release_workers(host.worker)
                        slot.start_task = self._start_worker(slot.index)
                        self._last_loss_times = [self._last_loss_times[1], time.monotonic()]
                    if (
                        not is_closing
                        and self._last_loss_times[1] - self._last_loss_times[0] < _CRASH_LOOP_WINDOW_SECONDS
                    ):
                        self._suspect_task_counts[task.id] += 1
                    raise EpisodeError(str(error)) from None

            with handle_worker_loss():
                tools = await host.call_method(_SessionHost.open_session, session_id, task)
            try:
                yield _PooledSession(host, session_id, handle_worker_loss, tools)
            except BaseException:
                with suppress(EpisodeError), handle_worker_loss(is_closing=True):
                    await host.call_method(_SessionHost.close_session, session_id)
                raise
            with handle_worker_loss(is_closing=True):
                await host.call_method(_SessionHost.close_session, session_id)


class _PooledEnvironment(Environment):
    """Opens the sessions of `environment` on the workers of `pool`. Tasks are still listed and prepared locally."""

    def __init__(self, pool: EnvironmentPool, environment: PythonEnvironment) -> None:
        self._pool = pool
        self._environment = environment
        self.name = environment.name
        self.source = environment.source
        self.argument_names = environment.argument_names
        self.tool_schemas = environment.tool_schemas
        self.is_interactive = environment.is_interactive
        self.has_agent = environment.has_agent
        self.has_session_tools = environment.has_session_tools
        self.has_slow_tools = environment.has_slow_tools
        self.max_turns = environment.max_turns
        self.has_prepare_hook = environment.has_prepare_hook
        self.has_respond_hook = environment.has_respond_hook
        self.scores_groups = environment.scores_groups

    def list_builtin_rows(self, split: Split) -> list[Row]:
        return self._environment.list_builtin_rows(split)

    def prepare(self, row: Row) -> Fields:
        return self._environment.prepare(row)

    def compute_fingerprint(self, was_named: bool) -> str:
        return self._environment.compute_fingerprint(was_named)

    def open_session(self, task: Task) -> AbstractAsyncContextManager[EnvSession]:
        return self._pool.open_session(task)


@dataclass(frozen=True)
class _PooledSession(EnvSession):
    """Forwards each call to the session `session_id` of `host`."""

    host: Handle[_SessionHost]
    session_id: int
    handle_worker_loss: Callable[[], AbstractContextManager[None]]
    tools: list[ToolSchema] | None = None

    async def call_tool(self, name: str, arguments: Any) -> str:
        with self.handle_worker_loss():
            return await self.host.call_method(_SessionHost.call_tool, self.session_id, name, arguments)

    async def respond_to_completion(self, reply: str) -> str | None:
        with self.handle_worker_loss():
            return await self.host.call_method(_SessionHost.respond_to_completion, self.session_id, reply)

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        with self.handle_worker_loss():
            return await self.host.call_method(_SessionHost.compute_score, self.session_id, reply, messages)

    async def score_group(
        self, replies: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        with self.handle_worker_loss():
            return await self.host.call_method(_SessionHost.score_group, self.session_id, replies, conversations)
