"""`rollforge serve model`. HTTP runs on a separate thread, so the server responds while the model computes."""

import asyncio
import socket
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from rollforge.config.serve import ServeModelSettings, ServerSettings
from rollforge.errors import RollforgeError
from rollforge.openai_api.transport import read_api_key
from rollforge.recipes.loader import resolve_settings
from rollforge.runs.model_paths import resolve_model_source, verify_run_weights
from rollforge.serve.listener import get_server_url, open_listener, start_application
from rollforge.serve.middleware import read_required_token
from rollforge.serve.model.proxy_backend import ProxyBackend
from rollforge.serve.model.routes import ModelBackend, ModelRoutes
from rollforge.utils.aio import open_background_loop, open_event_loop, set_event_on_signals


def serve_model(model: str, on_ready: Callable[[str], None], **overrides: Any) -> None:
    """Serve `model` until a stop signal arrives, then drain and return. `on_ready` receives the base URL."""
    settings = resolve_settings(ServeModelSettings, None, overrides | {"model": model})
    read_required_token(settings)
    if not settings.base_url:
        resolve_model_source(settings.model)
        verify_run_weights(settings.model)
    stop_event = asyncio.Event()
    fatal_errors: list[RollforgeError] = []

    def stop_with_error(error: RollforgeError) -> None:
        fatal_errors.append(error)
        stop_event.set()

    async def serve_requests() -> None:
        set_event_on_signals(stop_event)
        on_ready(f"{get_server_url(settings, listener)}/v1")
        await stop_event.wait()
        stop_event.clear()  # a second signal aborts the drain
        await routes.middleware.drain_requests(lambda: False, stop_event.is_set)

    with open_listener(settings) as listener, open_event_loop() as run_coroutine, ExitStack() as stack:
        backend: ModelBackend
        if url := settings.base_url:
            key = read_api_key(url, settings.api_key_env)
            backend = ProxyBackend(settings.model, url, key, settings.request_timeout, settings.extra_body)
        else:
            from rollforge.serve.model.loading import open_local_backend

            backend = stack.enter_context(open_local_backend(settings, run_coroutine, stop_with_error))
        routes = ModelRoutes(backend, settings)
        with run_http_server(routes, settings, listener):
            run_coroutine(serve_requests())
        if fatal_errors:
            raise fatal_errors[0]


@contextmanager
def run_http_server(routes: ModelRoutes, settings: ServerSettings, listener: socket.socket) -> Iterator[None]:
    """Serve `routes` on `listener` from a background thread inside the context."""
    with open_background_loop() as loop:
        startup = start_application(routes.create_application(), settings, listener, cancel_on_disconnect=True)
        runner = asyncio.run_coroutine_threadsafe(startup, loop).result()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
