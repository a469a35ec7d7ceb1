"""The HTTP transport for one environment's servers: load balancing, authentication and retries during an outage."""

import asyncio
import errno
import http.client
import socket
import ssl
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any
from urllib.parse import urlsplit

import aiohttp
import orjson

from rollforge.config.serve import TOKEN_VARIABLE
from rollforge.envs.remote.liveness import LivenessMonitor
from rollforge.errors import EpisodeError, InputError, RecoverableError
from rollforge.openai_api.transport import read_header_variable, read_response_body
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.network import validate_url
from rollforge.utils.retries import call_blocking_with_retries, call_with_retries, compute_backoff
from rollforge.utils.system import raise_open_file_limit

FINGERPRINT_HEADER = "Rollforge-Fingerprint"
# The WWW-Authenticate value by which a Rollforge server asks for the token. No other server is sent the token.
TOKEN_CHALLENGE = 'Bearer realm="rollforge"'
OUTAGE_TIMEOUT_SECONDS = 60.0
STARTUP_TIMEOUT_SECONDS = 5.0  # how long to retry a refused connection, for a server that is still starting
_STARTUP_POLL_INTERVAL_SECONDS = 0.1
_RESTART_POLL_INTERVAL_SECONDS = 0.5
# A crashed host sends no reset. With these options, where the platform has them, its connections fail within 30 s.
_KEEPALIVE_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 4, "TCP_USER_TIMEOUT": 30_000}
_INITIAL_BACKOFF_SECONDS = 0.05
_MAX_BACKOFF_SECONDS = 2.0
_RETRYABLE_STATUSES = (408, 429, 502, 503, 504)


@dataclass(eq=False)
class ServerState:
    """The load and health of one server in a pool."""

    url: str
    liveness: LivenessMonitor
    requires_token: bool = False
    episode_count: int = 0
    backoff_deadline: float = 0.0
    refused_connection_count: int = 0  # an increase implies that the server was restarted
    monitor_task: asyncio.Task[None] | None = None

    def start_restart_monitor(self) -> None:
        """Count refused connections in the background while the server has episodes.

        This detects the restart of a server that cannot report a lost session.
        """
        if self.monitor_task is None or self.monitor_task.done():
            self.monitor_task = asyncio.create_task(self._poll_connections())

    async def _poll_connections(self) -> None:
        url_parts = urlsplit(self.url)
        port = url_parts.port or (443 if url_parts.scheme == "https" else 80)
        while self.episode_count:
            await asyncio.sleep(_RESTART_POLL_INTERVAL_SECONDS)
            if await asyncio.to_thread(_is_connection_refused, url_parts.hostname, port):
                self.refused_connection_count += 1


@dataclass(frozen=True)
class HttpResponse:
    """A fully read HTTP response."""

    status: int
    body: bytes
    cookies: dict[str, str]

    def json(self) -> Any:
        """Return the decoded body. Raise EpisodeError if it is not JSON."""
        try:
            return orjson.loads(self.body)
        except orjson.JSONDecodeError:
            raise EpisodeError(f"The environment's server returned HTTP {self.status} without a JSON body.") from None


class UnreachableError(EpisodeError):
    """A request got no usable response. The server may or may not have executed it."""

    is_server_down = False  # the connection was refused, or the server is frozen


class ServerPool:
    """The servers at the comma-separated `urls`, which all serve one environment."""

    def __init__(self, urls: str, timeout: float) -> None:
        try:
            validated_urls = [str(validate_url(url.strip())) for url in urls.split(",")]
        except ValueError as error:
            raise InputError(f"env is an address, but {str(error).replace('api_key_env', TOKEN_VARIABLE)}.") from None
        monitors: list[LivenessMonitor] = []
        monitors += [LivenessMonitor(url, monitors) for url in validated_urls]
        self.servers = [ServerState(monitor.url, monitor) for monitor in monitors]
        raise_open_file_limit()
        self.timeout = timeout  # seconds that a server may spend on one request; may change before the first episode
        self._token = read_header_variable(TOKEN_VARIABLE)
        self._last_response_time = time.monotonic()
        self._headers = {"Content-Type": "application/json"}
        self._connections: dict[str, http.client.HTTPConnection] = {}

    def pin_fingerprint(self, fingerprint: str) -> None:
        """Send `fingerprint` with every request, so that a server restarted with another environment rejects them."""
        self._headers[FINGERPRINT_HEADER] = fingerprint
        for server in self.servers:
            server.liveness.probes_can_block = False  # only a Rollforge server has a fingerprint

    def send_blocking_request(self, path: str, payload: Any = None, server: ServerState | None = None) -> HttpResponse:
        """Send a GET, or a POST if `payload` is given, to `server` (by default, the first), and return the response.

        This is for requests that precede the episodes. Raise InputError if the server is unreachable.
        """
        server = server or self.servers[0]
        body = None if payload is None else encode_payload(payload)
        try:
            return call_blocking_with_retries(
                partial(self._send_blocking_attempt, server, path, body),
                ConnectionRefusedError,
                lambda *_: _STARTUP_POLL_INTERVAL_SECONDS,
                timeout=STARTUP_TIMEOUT_SECONDS,
            )
        except (OSError, http.client.HTTPException) as error:
            raise InputError(f"env {server.url} cannot be reached: {_describe_connection_error(error)}") from error

    def _send_blocking_attempt(self, server: ServerState, path: str, body: bytes | None) -> HttpResponse:
        """Return the response to one request. Resend it after a stale connection or a token challenge."""
        url_parts = urlsplit(server.url)
        connection_class = http.client.HTTPSConnection if url_parts.scheme == "https" else http.client.HTTPConnection
        cached_connection = self._connections.pop(server.url, None)
        connection = cached_connection or connection_class(url_parts.netloc, timeout=60)
        headers = self._headers | self._get_auth_headers(server)
        try:
            connection.request("GET" if body is None else "POST", url_parts.path + path, body, headers)
            raw_response = connection.getresponse()
            response = HttpResponse(raw_response.status, raw_response.read(), cookies={})
        except (OSError, http.client.HTTPException):
            connection.close()
            if cached_connection is None:
                raise
            return self._send_blocking_attempt(server, path, body)
        self._connections[server.url] = connection
        if self._handle_challenge(server, response, raw_response.getheader("WWW-Authenticate"), headers):
            return self._send_blocking_attempt(server, path, body)
        return response

    @contextmanager
    def acquire_server(self) -> Iterator[ServerState]:
        """Yield the healthy server with the lowest episode count, and increment that count until the context exits."""
        now = time.monotonic()
        server = min(
            self.servers,
            key=lambda candidate: (
                candidate.liveness.is_frozen,
                candidate.backoff_deadline > now,
                candidate.episode_count,
            ),
        )
        server.episode_count += 1
        try:
            yield server
        finally:
            server.episode_count -= 1

    async def post_json(self, server: ServerState, path: str, payload: Any, headers: Mapping[str, str]) -> HttpResponse:
        """POST `payload` to `path` once. Raise UnreachableError if `server` is down, unresponsive or overloaded."""
        session = get_loop_resource(self, self._create_http_session)
        liveness = server.liveness
        sent_headers = {**headers, **self._get_auth_headers(server)}
        try:
            async with liveness.track_request():
                url = server.url + path
                body = encode_payload(payload)
                async with session.post(url, data=body, headers=sent_headers, allow_redirects=False) as raw_response:
                    cookies = {name: cookie.coded_value for name, cookie in raw_response.cookies.items()}
                    response = HttpResponse(raw_response.status, await read_response_body(raw_response), cookies)
        except (aiohttp.ClientError, OSError) as error:
            cause = "it has frozen" if liveness.is_frozen else f"{type(error).__name__}: {error}"
            is_refused = getattr(error, "errno", None) == errno.ECONNREFUSED
            unreachable_error = UnreachableError(f"{server.url}{path} did not respond ({cause}).")
            unreachable_error.is_server_down = is_refused or liveness.is_frozen
            server.backoff_deadline = time.monotonic() + _MAX_BACKOFF_SECONDS
            if is_refused:
                server.refused_connection_count += 1
            raise unreachable_error from None
        if response.status in _RETRYABLE_STATUSES:
            server.backoff_deadline = time.monotonic() + _MAX_BACKOFF_SECONDS
            if response.status == 429:  # rate limiting is not an outage
                self._last_response_time = time.monotonic()
            raise UnreachableError(f"{server.url}{path} returned HTTP {response.status}.")
        self._last_response_time = time.monotonic()
        liveness.last_response_time = self._last_response_time
        if self._handle_challenge(server, response, raw_response.headers.get("WWW-Authenticate"), sent_headers):
            return await self.post_json(server, path, payload, headers)
        return response

    def record_response(self) -> None:
        """Record that a server has responded over another transport, so that the pool is not in an outage."""
        self._last_response_time = time.monotonic()

    def _get_auth_headers(self, server: ServerState) -> dict[str, str]:
        return {"Authorization": f"Bearer {self._token}"} if server.requires_token else {}

    def _handle_challenge(
        self, server: ServerState, response: HttpResponse, challenge: str | None, sent_headers: Mapping[str, str]
    ) -> bool:
        """Return whether to repeat the request with the token. Raise InputError for any other HTTP 401."""
        is_rollforge = challenge == TOKEN_CHALLENGE
        if is_rollforge and response.status in (401, 403) and self._token and "Authorization" not in sent_headers:
            server.requires_token = True
            return True
        if response.status != 401:
            return False
        if is_rollforge:
            raise InputError(
                f"env {server.url} asks for a token. Set {TOKEN_VARIABLE} to the one that it was started with."
            )
        raise InputError(
            f"env {server.url} answered HTTP 401, but it is not `rollforge serve env` of this release. "
            f"{TOKEN_VARIABLE} is sent to no other server."
        )

    async def call_with_retries[Result](self, attempt: Callable[[], Awaitable[Result]]) -> Result:
        """Return the result of the idempotent `attempt`, retrying UnreachableError with exponential backoff.

        Raises:
            RecoverableError: No server has responded for OUTAGE_TIMEOUT_SECONDS. This stops the run.
            UnreachableError: Other requests get responses, but this one has kept failing past the timeout.
        """
        first_failure_time = 0.0

        def get_delay(error: UnreachableError, attempt_number: int) -> float | None:
            nonlocal first_failure_time
            now = time.monotonic()
            # Measure from the first failure, since a slow tool may have run before it.
            first_failure_time = first_failure_time or now
            if now - max(first_failure_time, self._last_response_time) > OUTAGE_TIMEOUT_SECONDS:
                raise RecoverableError(f"{error} When it is back, give the same command again.") from None
            if now - first_failure_time > max(self.timeout, OUTAGE_TIMEOUT_SECONDS + 2 * _MAX_BACKOFF_SECONDS):
                return None
            return compute_backoff(attempt_number, _INITIAL_BACKOFF_SECONDS, _MAX_BACKOFF_SECONDS)

        return await call_with_retries(attempt, UnreachableError, get_delay)

    def _create_http_session(self) -> aiohttp.ClientSession:
        return aiohttp.ClientSession(
            # Shorter than uvicorn's, which would otherwise close a connection just as a tool call is sent on it.
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=3, socket_factory=_create_keepalive_socket),
            timeout=aiohttp.ClientTimeout(total=self.timeout + OUTAGE_TIMEOUT_SECONDS, sock_connect=15),
            cookie_jar=aiohttp.DummyCookieJar(),  # cookies are stored per episode
            headers=self._headers,
        )


def _describe_connection_error(error: Exception) -> str:
    if isinstance(error, ConnectionRefusedError):
        return "the connection was refused. Start the server first, as with `rollforge serve env`, or check the port."
    if isinstance(error, ssl.SSLError) and error.reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE"):
        return "the server does not support HTTPS. Try http://."
    return f"{error}."


def _create_keepalive_socket(address_info: Any) -> socket.socket:
    """Return a socket with TCP keepalive enabled, for an entry from `getaddrinfo`."""
    new_socket = socket.socket(*address_info[:3])
    new_socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE_OPTIONS.items():
        if hasattr(socket, name):
            new_socket.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return new_socket


def _is_connection_refused(host: str | None, port: int) -> bool:
    """Return whether `host` refuses a connection on `port`.

    This uses blocking sockets: for a name with several addresses, such as localhost, asyncio merges the errors into one
    without an errno.
    """
    try:
        socket.create_connection((host, port), _MAX_BACKOFF_SECONDS, all_errors=True).close()
    except ExceptionGroup as errors:
        return bool(errors.subgroup(ConnectionRefusedError)) and not errors.subgroup(TimeoutError)
    except OSError:  # name resolution failed
        pass
    return False


def encode_payload(payload: Any) -> bytes:
    """Serialize `payload` as JSON. Raise a non-retryable EpisodeError if that is impossible."""
    try:
        return orjson.dumps(payload, default=str, option=orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise EpisodeError(f"The task cannot be sent as JSON: {error}", retry=False) from None
