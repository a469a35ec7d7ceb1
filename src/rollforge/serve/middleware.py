"""Middleware for every route: authentication, request limits, metrics and error redaction."""

import asyncio
import hmac
import ipaddress
import logging
import secrets
import socket
import time
import traceback
from collections.abc import Awaitable, Callable
from typing import Any

import orjson
from aiohttp import web
from prometheus_client import CONTENT_TYPE_LATEST, CollectorRegistry, Counter, Gauge, ProcessCollector, generate_latest

from rollforge.config.serve import MAX_BODY_BYTES, READ_TIMEOUT_SECONDS, TOKEN_VARIABLE, ServerSettings
from rollforge.envs.remote.server_pool import TOKEN_CHALLENGE
from rollforge.errors import EpisodeError, InputError, RollforgeError
from rollforge.openai_api.http_errors import HttpError, parse_json_body
from rollforge.openai_api.transport import read_header_variable
from rollforge.serve.host_header import is_local_or_numeric
from rollforge.utils.log import log_message
from rollforge.utils.network import is_loopback
from rollforge.utils.secrets import redact_secrets

type Handler = Callable[[web.Request], Awaitable[web.StreamResponse]]
type ErrorFormatter = Callable[[HttpError, str], tuple[int, Any]]  # (error, request path) -> (status, body)

LIVE_ROUTES = ("/", "/livez")
READY_ROUTES = ("/health", "/healthz", "/readyz")
_MIN_TOKEN_LENGTH = 16


def make_validation_error(message: str, *location: str | int) -> HttpError:
    """Return a 422 error in FastAPI's format for the body field at `location`."""
    return HttpError(422, [{"loc": ["body", *location], "msg": message, "type": "value_error"}])


def make_json_response(value: Any, status: int = 200) -> web.Response:
    """Return `value` as a JSON response. Objects that JSON cannot represent are converted to strings."""
    return web.Response(body=orjson.dumps(value, default=str), status=status, content_type="application/json")


async def read_json_body(request: web.Request) -> dict[str, Any]:
    """Return the request body as a JSON object. Raise HttpError if it is invalid or the read times out."""
    try:
        async with asyncio.timeout(None if request.content.is_eof() else READ_TIMEOUT_SECONDS):
            return parse_json_body(await request.read() or b"{}")
    except TimeoutError:
        raise HttpError(408, f"The body did not arrive within {READ_TIMEOUT_SECONDS} seconds.") from None
    except HttpError as error:
        raise make_validation_error(str(error)) from None
    except (web.RequestPayloadError, ConnectionError):
        raise make_validation_error("The body is truncated, or does not match its Content-Encoding.") from None


def read_required_token(settings: ServerSettings) -> str:
    """Return the bearer token that clients must send, or "" if none is set.

    Raise InputError if it is too short, or if a non-loopback `host` has neither a token nor `allow_network`.
    """
    token = read_header_variable(TOKEN_VARIABLE)
    if token and len(token) < _MIN_TOKEN_LENGTH:
        raise InputError(f"{TOKEN_VARIABLE} should have at least {_MIN_TOKEN_LENGTH} characters.")
    if not (token or settings.allow_network or is_loopback(settings.host)):
        raise InputError(
            f"host is {settings.host}, which other machines can reach. Set {TOKEN_VARIABLE} to a secret, here and for "
            "the clients. For clients that send none, such as NeMo Gym's, name their network with --allow-network."
        )
    return token


class AccessMiddleware:
    """Authorizes, limits and counts requests, and converts exceptions to error responses."""

    def __init__(self, settings: ServerSettings, format_error: ErrorFormatter | None = None) -> None:
        """Use `format_error` to format errors, or FastAPI's format by default."""
        self._settings = settings
        self._token = read_required_token(settings)
        self._allowed_hosts = {name.lower() for name in (settings.host, socket.gethostname(), *settings.allow_host)}
        self._format_error = format_error or (lambda error, path: (error.status, {"detail": error.detail}))
        self.is_draining = False
        self.in_flight_count = 0
        self.registry = CollectorRegistry()
        self._request_counter = Counter(
            "rollforge_requests", "Completed requests.", ["route", "status"], registry=self.registry
        )
        self._duration_counter = Counter("rollforge_request_seconds", "Time spent on requests.", registry=self.registry)
        Gauge("rollforge_requests_under_way", "Requests in flight.", registry=self.registry).set_function(
            lambda: self.in_flight_count
        )
        ProcessCollector(registry=self.registry)

    def create_application(self) -> web.Application:
        """Return an application with this middleware, the health routes and `/metrics`."""
        application = web.Application(middlewares=[self._dispatch_request], client_max_size=MAX_BODY_BYTES)
        application.add_routes([web.get(path, self._handle_health) for path in (*LIVE_ROUTES, *READY_ROUTES)])
        application.add_routes([web.get("/metrics", self._handle_metrics)])
        return application

    async def drain_requests(self, has_open_sessions: Callable[[], bool], is_aborted: Callable[[], bool]) -> None:
        """Wait until no request is in flight and no session is open, for at most `drain_seconds`."""
        self.is_draining = True
        deadline = time.monotonic() + self._settings.drain_seconds
        while (self.in_flight_count or has_open_sessions()) and time.monotonic() < deadline and not is_aborted():
            await asyncio.sleep(0.05)

    async def _handle_health(self, request: web.Request) -> web.Response:
        if self.is_draining and request.path in READY_ROUTES:
            return make_json_response({"status": "draining"}, 503)
        return make_json_response({"status": "ok"})

    async def _handle_metrics(self, request: web.Request) -> web.Response:
        return web.Response(body=generate_latest(self.registry), headers={"Content-Type": CONTENT_TYPE_LATEST})

    @web.middleware
    async def _dispatch_request(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        start_time = time.perf_counter()
        self.in_flight_count += 1
        try:
            self._check_request(request)
            response = await handler(request)
        except HttpError as error:
            response = self._make_error_response(error, request)
        except web.HTTPException as error:
            response = self._make_error_response(HttpError(error.status, error.reason), request)
            if "Allow" in error.headers:
                response.headers["Allow"] = error.headers["Allow"]
        except Exception as error:
            response = self._make_error_response(HttpError(500, log_internal_error(error)), request)
        finally:
            self.in_flight_count -= 1
        # Set cookies on errors too, because NeMo Gym keeps only those of the latest response.
        for name, value in request.get("cookies", {}).items():
            response.set_cookie(name, value, httponly=True, samesite="Strict")
        resource = request.match_info.route.resource
        self._request_counter.labels(resource.canonical if resource else "", response.status).inc()
        self._duration_counter.inc(time.perf_counter() - start_time)
        return response

    def _make_error_response(self, error: HttpError, request: web.Request) -> web.Response:
        status, body = self._format_error(error, request.path)
        response = make_json_response(body, status)
        if error.sends_challenge:
            response.headers["WWW-Authenticate"] = TOKEN_CHALLENGE
        if error.status == 429:
            response.headers["Retry-After"] = "1"
        if error.status == 408:
            response.force_close()
        return response

    def _check_request(self, request: web.Request) -> None:
        """Raise HttpError if `request` comes from a web page, is unauthorized or exceeds a limit."""
        # Browsers send these headers with every POST and cross-site request. No legitimate client is a web page.
        if "Origin" in request.headers or request.headers.get("Sec-Fetch-Site", "none") != "none":
            raise HttpError(403, "Requests from web pages are refused.")
        if request.path not in (*LIVE_ROUTES, *READY_ROUTES):
            self._authorize_request(request)
            if self.in_flight_count > self._settings.max_requests:
                raise HttpError(429, "Too many requests are in flight (max_requests).")
        if (request.content_length or 0) > MAX_BODY_BYTES:
            raise HttpError(413, "The body is larger than the limit, 16 MiB.")

    def _authorize_request(self, request: web.Request) -> None:
        """Raise HttpError unless `request` has the bearer token, or an allowed peer address and Host header."""
        if self._token:
            # Anthropic's clients send their key in X-Api-Key.
            for name, expected in (("Authorization", f"Bearer {self._token}"), ("X-Api-Key", self._token)):
                if hmac.compare_digest(request.headers.get(name, "").encode(errors="replace"), expected.encode()):
                    return
        peer = ipaddress.ip_address(request.remote or "0.0.0.0")
        peer = getattr(peer, "ipv4_mapped", None) or peer
        if not (
            any(peer in network for network in self._settings.allow_network) or (peer.is_loopback and not self._token)
        ):
            raise HttpError(401, "A bearer token is required.", sends_challenge=True)
        host = request.headers.get("Host", "localhost")
        if not (is_local_or_numeric(host) or host.partition(":")[0].lower() in self._allowed_hosts):
            detail = "Without a token, use this server's IP address, or add this host name to --allow-host."
            raise HttpError(403, detail, sends_challenge=bool(self._token))


def log_internal_error(error: BaseException | str) -> str:
    """Log `error` under a random id, and return a client message that contains only that id.

    The cause is not sent to the client, because it may contain a path, a key or an expected answer.
    """
    if isinstance(error, str | EpisodeError | RollforgeError):
        text = str(error)
    else:
        text = "".join(traceback.format_exception(error))
    error_id = secrets.token_hex(4)
    log_message(logging.ERROR, f"Error {error_id}: {redact_secrets(text)}")
    return f"The request failed on the server. Its log has the cause, as error {error_id}."
