"""Serves the page and its data on loopback. Requests are short, so they are handled sequentially.

Any local user and any web page can reach loopback, so every route is prefixed with a random key.
"""

import asyncio
import hmac
import math
import secrets
import time
from collections.abc import Callable
from contextlib import suppress

from aiohttp import web
from pydantic import ValidationError

from rollforge.config.serve import ServerSettings
from rollforge.openai_api.http_errors import HttpError
from rollforge.serve.host_header import is_local_or_numeric
from rollforge.serve.listener import get_server_url, open_listener, start_application
from rollforge.serve.middleware import Handler, make_json_response
from rollforge.utils.aio import open_event_loop, set_event_on_signals
from rollforge.viewer.episode_search import (
    Query,
    Record,
    search_episodes,
    to_full_episode,
    to_list_row,
    to_scatter_point,
)
from rollforge.viewer.html import render_page
from rollforge.viewer.images import read_preview_url
from rollforge.viewer.peer_user import is_same_user
from rollforge.viewer.runs import EPISODE_LOGS, RunIndex, RunReader
from rollforge.viewer.terminal_findings import FindingsReporter
from rollforge.viewer.tokens import make_token_annotator

_REFRESH_INTERVAL_SECONDS = 3
_PAGE_ROWS = 100
_EPISODE_FORMATTERS: dict[str, Callable[[Record], object]] = {
    "rows": to_list_row,
    "whole": to_full_episode,
    "points": to_scatter_point,
}
_HEADERS = {
    "Cache-Control": "no-store",
    "Content-Security-Policy": "frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def serve_page(
    runs: RunIndex, port: int, findings_reporter: FindingsReporter, on_ready: Callable[[str, str], None]
) -> str:
    """Serve the viewer until a stop signal arrives, and return its URL.

    `on_ready` receives that URL and a one-time URL that redirects to it. The second is for a browser's command line,
    which other users can read.
    """
    settings = ServerSettings(port=port)
    key = secrets.token_hex(16)
    one_time_token = secrets.token_hex(16)
    listener = open_listener(settings)
    origin = get_server_url(settings, listener)
    url = f"{origin}/{key}/"

    async def serve_requests() -> None:
        runner = await start_application(_create_application(runs, key, one_time_token), settings, listener)
        stop_event = asyncio.Event()
        set_event_on_signals(stop_event)
        on_ready(url, f"{origin}/{one_time_token}")
        while not stop_event.is_set():
            for run in runs.refresh_state():
                start_time = time.monotonic()
                findings_reporter.report_new_findings(run)
                await asyncio.sleep(min(time.monotonic() - start_time, 0.2))  # serve requests between runs
                if stop_event.is_set():
                    break
            with suppress(TimeoutError):
                await asyncio.wait_for(stop_event.wait(), _REFRESH_INTERVAL_SECONDS)
        await runner.cleanup()

    with listener, open_event_loop() as run_coroutine:
        run_coroutine(serve_requests())
    return url


def _create_application(runs: RunIndex, key: str, one_time_token: str) -> web.Application:
    """Return the aiohttp application, with all routes under `/{key}/`."""
    html = render_page()
    one_time_paths = {f"/{one_time_token}"}

    def parse_request(request: web.Request) -> tuple[RunReader, Query]:
        """Return the requested run and the query. A run is looked up by name, never resolved as a path."""
        if (run := runs.by_name.get(request.query.get("run", ""))) is None:
            raise HttpError(404, "There is no such run.")
        try:
            return run, Query.model_validate(
                {name: value for name, value in request.query.items() if name not in ("run", "log")}
            )
        except ValidationError as error:
            first_error = error.errors()[0]
            raise HttpError(400, f"{first_error['loc'][0]}: {first_error['msg']}.") from None

    async def handle_page(request: web.Request) -> web.Response:
        return web.Response(text=html, content_type="text/html")

    async def handle_run_list(request: web.Request) -> web.Response:
        return make_json_response({"folder": runs.name, "runs": [run.get_list_entry() for run in runs.refresh_state()]})

    async def handle_run_details(request: web.Request) -> web.Response:
        run, query = parse_request(request)
        return make_json_response(run.get_details((query.first_step, query.last_step)))

    async def handle_episode_search(request: web.Request) -> web.Response:
        run, query = parse_request(request)
        form = request.match_info["form"]
        if (log := EPISODE_LOGS.get(request.query.get("log", "episodes"))) is None:
            raise HttpError(404, "There is no such log.")
        run.load_settings()
        format_episode = make_token_annotator(run, log) if query.tokens else _EPISODE_FORMATTERS[form]
        max_items = math.inf if form == "points" else _PAGE_ROWS
        with run.open_file(log) as file:
            result = search_episodes(file, query, format_episode, max_items, is_ordered=run.is_training)
        return make_json_response(result)

    async def handle_image(request: web.Request) -> web.Response:
        run, _ = parse_request(request)
        return make_json_response({"url": read_preview_url(run, request.match_info["image_hash"])})

    def authorize_request(request: web.Request) -> None:
        """Raise HttpError 403 unless the host, origin and key are valid. Redirect the owner or a one-time URL."""
        server_origin = f"http://{request.host}"
        is_page = "/api/" not in request.path  # a cross-site link may open the page, but not the API
        if not is_local_or_numeric(request.host):
            raise HttpError(403, "Address this server as localhost or by its IP address.")
        is_cross_origin = request.headers.get("Sec-Fetch-Site", "none") not in ("none", "same-origin")
        if request.headers.get("Origin", server_origin) != server_origin or (is_cross_origin and not is_page):
            raise HttpError(403, "Requests from other web pages are refused.")
        if (
            request.path in one_time_paths
            or _is_matching_secret(request.path, f"/{key}")
            or (request.path == "/" and _is_owner_request(request))
        ):
            one_time_paths.discard(request.path)
            raise web.HTTPFound(f"/{key}/", headers=_HEADERS)
        if not _is_matching_secret(request.path[: len(key) + 2], f"/{key}/"):
            raise HttpError(403, "Open the full URL that rollforge view printed. It changes with each start.")

    @web.middleware
    async def enforce_access_control(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            authorize_request(request)
            response = await handler(request)
        except HttpError as http_error:
            response = make_json_response({"detail": http_error.detail}, http_error.status)
        response.headers.update(_HEADERS)
        return response

    application = web.Application(middlewares=[enforce_access_control])
    routes = {
        "": handle_page,
        "api/runs": handle_run_list,
        "api/run": handle_run_details,
        "api/{form:rows|whole|points}": handle_episode_search,
        "api/image/{image_hash:[0-9a-f]+}": handle_image,
    }
    application.add_routes(web.get(f"/{key}/{path}", handler) for path, handler in routes.items())
    return application


def _is_owner_request(request: web.Request) -> bool:
    """Return whether the request comes from the operating system user who runs the server."""
    client_address = request.get_extra_info("peername")
    server_address = request.get_extra_info("sockname")
    return (
        bool(client_address) and client_address[0] == "127.0.0.1" and is_same_user(client_address[1], server_address[1])
    )


def _is_matching_secret(candidate: str, secret: str) -> bool:
    return hmac.compare_digest(candidate.encode(errors="replace"), secret.encode())
