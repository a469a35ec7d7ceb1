"""The client for `rollforge serve env`. Every session request is idempotent, so any of them can be retried."""

import asyncio
import hashlib
import secrets
import sqlite3
import time
import weakref
from collections.abc import AsyncIterator, Iterable, Iterator, Sequence
from contextlib import ExitStack, asynccontextmanager, suppress
from itertools import islice
from typing import Any

import orjson

from rollforge.data.fields import Fields
from rollforge.data.row_images import embed_row_images
from rollforge.envs.base import Environment, EnvSession
from rollforge.envs.remote.server_pool import HttpResponse, ServerPool, ServerState, UnreachableError, encode_payload
from rollforge.errors import EpisodeError, InputError, RecoverableError, RewardError
from rollforge.images.references import store_image
from rollforge.types import Message, Row, Score, Split, Task

PROTOCOL_VERSION = 1
NATIVE_ROUTE_PREFIX = "/rollforge"  # the routes that mirror EnvSession's methods, as opposed to NeMo Gym's routes
_MAX_BATCH_ROWS = 256
_MAX_BATCH_BYTES = 4 << 20
_FAILOVER_TIMEOUT_SECONDS = 30  # how long an episode waits for an unreachable server if the pool has others
_CLOSE_TIMEOUT_SECONDS = 5


class ServedEnvironment(Environment):
    """A proxy for an environment on one or more Rollforge servers.

    Args:
        pool: The servers, which must all serve the same environment.
        metadata: The first server's response to GET NATIVE_ROUTE_PREFIX.
        name: Overrides the environment's name, unless it is None.
    """

    def __init__(self, pool: ServerPool, metadata: dict[str, Any], name: str | None) -> None:
        first_server, *other_servers = pool.servers
        if metadata.get("protocol") != PROTOCOL_VERSION:
            raise InputError(
                f"env {first_server.url} uses protocol version {metadata.get('protocol')}, and this client uses "
                f"{PROTOCOL_VERSION}. Install the same release of Rollforge on both."
            )
        for server in other_servers:
            if pool.send_blocking_request(NATIVE_ROUTE_PREFIX, server=server).json() != metadata:
                raise InputError(
                    f"env {server.url} does not serve the same environment as {first_server.url}. They need the "
                    "same code, env_args, seed, columns and env_timeout."
                )
        pool.pin_fingerprint(metadata["fingerprint"])
        pool.timeout = max(pool.timeout, metadata["env_timeout"])
        self.pool = pool
        self.name = name or metadata["name"]
        self._fingerprint: str = metadata["fingerprint"]
        self.tool_schemas = metadata["tools"]
        self.is_interactive = metadata["is_interactive"]
        self.has_agent = metadata["has_agent"]
        self.has_session_tools = metadata.get("has_session_tools", False)
        self.has_slow_tools = metadata.get("has_slow_tools", False)
        self.max_turns = metadata.get("max_turns")
        self.scores_groups = metadata.get("scores_groups", False)
        self.has_prepare_hook = metadata["prepares"]
        self.has_respond_hook = metadata["responds"]
        self._row_cache = _PreparedRowCache(pool) if self.has_prepare_hook else None

    def list_builtin_rows(self, split: Split) -> list[Row]:
        """Return the rows of the served environment's `tasks` hook for `split`."""
        response = self.pool.send_blocking_request(f"{NATIVE_ROUTE_PREFIX}/tasks/{split}")
        return list(_parse_setup_response(response)["rows"])

    def prefetch_rows(self, rows: Iterator[tuple[str, Fields]]) -> Iterator[tuple[str, Fields]]:
        """Yield the (location, row) pairs unchanged, preparing them in batches to avoid a round trip per row."""
        while batch := list(islice(rows, _MAX_BATCH_ROWS)):
            if self._row_cache:
                with suppress(EpisodeError):  # `prepare` raises it again, and its caller adds the row's location
                    self._row_cache.prefetch_rows(row for _, row in batch)
            yield from batch

    def prepare(self, row: Row) -> Fields:
        """Return `row` after the served environment's `prepare` hook. Raise InputError if it is invalid."""
        try:
            return Fields(self._row_cache.get_prepared_row(row) if self._row_cache else row)
        except EpisodeError as error:
            raise InputError(str(error)) from None

    def compute_fingerprint(self, was_named: bool) -> str:
        """Return the server's digest of its code and of the settings that determine rewards."""
        return self._fingerprint

    @asynccontextmanager
    async def open_session(self, task: Task) -> AsyncIterator[EnvSession]:
        """Yield a session for one episode of `task`, and close it on the server if it was not scored."""
        with ExitStack() as stack:
            session = _ServedSession(self, task, stack)
            try:
                if self.is_interactive:
                    session.tools = (await session.send_first_request("open", {})).get("tools")
                yield session
            finally:
                await session.close()


class _PreparedRowCache:
    """An on-disk cache of the server's `prepare` results, since a run reads its tasks more than once."""

    def __init__(self, pool: ServerPool) -> None:
        self._pool = pool
        self._database = sqlite3.connect("", check_same_thread=False)
        self._database.execute("create table results (row_hash blob primary key, result blob)")
        weakref.finalize(self, self._database.close)

    def get_prepared_row(self, row: Row) -> Row:
        """Return the prepared row, requesting it on a cache miss. Raise InputError if the server rejected it."""
        encoded_row = encode_payload(embed_row_images(row))
        encoded_result = self._get_cached_result(encoded_row)
        if encoded_result is None:
            self._fetch_results([encoded_row])
            encoded_result = self._get_cached_result(encoded_row)
        result = orjson.loads(encoded_result)
        if "problem" in result:
            raise InputError(result["problem"])
        return dict(result["row"])

    def prefetch_rows(self, rows: Iterable[Row]) -> None:
        """Request and cache the results of the `rows` that are not cached yet."""
        encoded_rows = map(encode_payload, map(embed_row_images, rows))
        self._fetch_results([encoded for encoded in encoded_rows if self._get_cached_result(encoded) is None])

    def _get_cached_result(self, encoded_row: bytes) -> Any:
        record = self._database.execute(
            "select result from results where row_hash = ?", [_hash_row(encoded_row)]
        ).fetchone()
        return record and record[0]

    def _fetch_results(self, encoded_rows: list[bytes]) -> None:
        """Send `encoded_rows` to the server and cache the results. A batch above _MAX_BATCH_BYTES is halved."""
        if len(encoded_rows) > 1 and sum(map(len, encoded_rows)) > _MAX_BATCH_BYTES:
            middle = len(encoded_rows) // 2
            self._fetch_results(encoded_rows[:middle])
            self._fetch_results(encoded_rows[middle:])
        elif encoded_rows:
            payload = {"rows": list(map(orjson.Fragment, encoded_rows))}
            response = self._pool.send_blocking_request(f"{NATIVE_ROUTE_PREFIX}/prepare", payload)
            results = _parse_setup_response(response)["rows"]
            records = zip(map(_hash_row, encoded_rows), map(orjson.dumps, results), strict=True)
            self._database.executemany("insert or replace into results values (?, ?)", records)


class _ServedSession(EnvSession):
    """One episode on a server. A non-interactive episode is a single request."""

    def __init__(self, environment: ServedEnvironment, task: Task, stack: ExitStack) -> None:
        self._environment = environment
        self._pool = environment.pool
        self._stack = stack
        self._task = task
        self._session_id = secrets.token_hex(16)
        self._request_count = 0
        self._server: ServerState | None = None  # set while the session may be open on that server

    async def send_first_request(self, route: str, payload: dict[str, Any]) -> Any:
        """Send the task and `payload` to any reachable server, and return the parsed response.

        A failed attempt may have opened the session on another server, where it eventually expires.
        """
        task_payload = {
            "session": self._session_id,
            "task_id": self._task.id,
            "row": embed_row_images(self._task.original or self._task.row),
        }
        is_opening = route == "open"

        async def send_attempt() -> HttpResponse:
            with ExitStack() as stack:
                server = stack.enter_context(self._pool.acquire_server())
                headers = {} if is_opening else {"Idempotency-Key": "0"}  # opening is already idempotent
                self._server = server if is_opening else None  # set first, so that a cancelled open is closed
                response = await self._pool.post_json(
                    server, f"{NATIVE_ROUTE_PREFIX}/{route}", task_payload | payload, headers
                )
                if self._server:
                    self._stack.push(stack.pop_all())
                return response

        return _parse_response(await self._pool.call_with_retries(send_attempt))

    async def call_tool(self, name: str, arguments: Any) -> str:
        """Run the tool `name` on the server, and return its result."""
        result = await self._send_request("call", {"name": name, "arguments": arguments})
        return str(_receive_text(result))

    async def respond_to_completion(self, reply: str) -> str | None:
        """Return the environment's response to a completion without tool calls. None ends the episode."""
        if not self._environment.has_respond_hook:
            return None
        return _receive_text(await self._send_request("respond", {"reply": reply}))

    async def compute_score(self, reply: str, messages: Sequence[Message]) -> Score:
        """Return the episode's score. This also closes the session on the server."""
        payload = {"reply": reply, "messages": messages}
        if self._server:
            result = await self._send_request("score", payload)
        else:
            result = await self.send_first_request("grade", payload)
        score = Score(**result)
        self._server = None
        return score

    async def score_group(
        self, replies: Sequence[str], conversations: Sequence[Sequence[Message]]
    ) -> list[Score | RewardError]:
        """Score several episodes of this task in one request, and return a score or an error for each."""
        response = await self.send_first_request("grade_group", {"replies": replies, "conversations": conversations})
        return [
            RewardError(result["reward_error"]) if "reward_error" in result else Score(**result)
            for result in response["results"]
        ]

    async def close(self) -> None:
        """Close the session on the server if it is still open. If that fails, the session eventually expires."""
        if self._server:
            with suppress(EpisodeError, TimeoutError):
                async with asyncio.timeout(_CLOSE_TIMEOUT_SECONDS):
                    await self._pool.post_json(
                        self._server, f"{NATIVE_ROUTE_PREFIX}/close", {"session": self._session_id}, {}
                    )

    async def _send_request(self, route: str, payload: dict[str, Any]) -> Any:
        """Send `payload` to the session's server with retries, and return the parsed response."""
        server = self._server
        assert server
        self._request_count += 1
        path = f"{NATIVE_ROUTE_PREFIX}/{route}"
        headers = {"Idempotency-Key": str(self._request_count)}
        first_failure_time = 0.0

        async def send_attempt() -> HttpResponse:
            nonlocal first_failure_time
            try:
                return await self._pool.post_json(server, path, {"session": self._session_id} | payload, headers)
            except UnreachableError as error:
                first_failure_time = first_failure_time or time.monotonic()
                has_timed_out = time.monotonic() - first_failure_time > _FAILOVER_TIMEOUT_SECONDS
                if (error.is_server_down or has_timed_out) and len(self._pool.servers) > 1:
                    raise EpisodeError(str(error)) from None  # the episode is retried on another server
                raise

        return _parse_response(await self._pool.call_with_retries(send_attempt))


def _receive_text(result: dict[str, Any]) -> str | None:
    """Return the `text` of a response, and store the images that it references."""
    try:
        for data_url in result.get("images", ()):
            store_image(data_url)
    except InputError as error:
        raise EpisodeError(f"The environment's server sent an invalid image: {error}", retry=False) from None
    text: str | None = result["text"]
    return text


def _hash_row(encoded_row: bytes) -> bytes:
    return hashlib.blake2b(encoded_row, digest_size=16).digest()


def _parse_setup_response(response: HttpResponse) -> Any:
    """Parse the response to a request that precedes the episodes. An error status other than 412 raises InputError."""
    if response.status not in (200, 412):
        raise InputError(_format_error_detail(response))
    return _parse_response(response)


def _parse_response(response: HttpResponse) -> Any:
    """Return the JSON body of an HTTP 200 response.

    Raises:
        RecoverableError: The status is 412: the server was restarted with a different environment.
        RewardError: The body marks the failure as a reward error.
        EpisodeError: The status is any other error.
    """
    if response.status == 412:
        raise RecoverableError(_format_error_detail(response))
    body = response.json()
    if response.status == 200:
        return body
    detail = body.get("detail") if isinstance(body, dict) else None
    if isinstance(detail, dict):
        error_type = RewardError if detail.get("reward_error") else EpisodeError
        raise error_type(_format_error_detail(response), retry=bool(detail.get("retry")))
    # 410 means that the server no longer has the session, for example after a restart.
    raise EpisodeError(_format_error_detail(response), retry=response.status in (410, 500))


def _format_error_detail(response: HttpResponse) -> str:
    """Return the messages in the `detail` of an error response, joined with semicolons."""
    body = response.json()
    detail = body.get("detail") if isinstance(body, dict) else body
    items = detail if isinstance(detail, list) else [detail]
    return "; ".join(str(item.get("msg") if isinstance(item, dict) else item) for item in items)
