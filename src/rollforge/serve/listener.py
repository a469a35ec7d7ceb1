"""Opens a server's listening socket, and starts its application with optional TLS."""

import errno
import socket
import ssl

from aiohttp import web

from rollforge.config.serve import IDLE_TIMEOUT_SECONDS, ServerSettings
from rollforge.errors import InputError
from rollforge.utils.http_logging import get_http_logger
from rollforge.utils.system import raise_open_file_limit

_BACKLOG = 4096


def open_listener(settings: ServerSettings, worker_index: int = 0) -> socket.socket:
    """Return a socket that listens on `settings.port + worker_index`, or on a free port if `settings.port` is 0."""
    load_tls_context(settings)  # fail early on an invalid certificate
    raise_open_file_limit()
    port = settings.port + worker_index if settings.port else 0
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    try:
        return socket.create_server((settings.host, port), family=family, backlog=_BACKLOG)
    except OSError as error:
        raise InputError(
            f"Port {port} of {settings.host} cannot be used: {_describe_bind_error(error)}. Choose another port."
        ) from None


def _describe_bind_error(error: OSError) -> str:
    return "address already in use" if error.errno == errno.EADDRINUSE else str(error.strerror)


def get_server_url(settings: ServerSettings, listener: socket.socket) -> str:
    """Return the URL of the server that listens on `listener`."""
    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    return f"{'https' if settings.tls_cert else 'http'}://{host}:{listener.getsockname()[1]}"


async def start_application(
    application: web.Application, settings: ServerSettings, listener: socket.socket, cancel_on_disconnect: bool = False
) -> web.AppRunner:
    """Serve `application` on `listener`, and return its runner.

    With `cancel_on_disconnect`, a request's handler is cancelled when its client disconnects.
    """
    runner = web.AppRunner(
        application,
        access_log=None,
        logger=get_http_logger(),
        shutdown_timeout=1,
        handler_cancellation=cancel_on_disconnect,
        keepalive_timeout=IDLE_TIMEOUT_SECONDS,
    )
    await runner.setup()
    await web.SockSite(runner, listener, ssl_context=load_tls_context(settings), backlog=_BACKLOG).start()
    return runner


def load_tls_context(settings: ServerSettings) -> ssl.SSLContext | None:
    """Return the TLS context for `tls_cert` and `tls_key`, or None if neither is set."""
    if not (settings.tls_cert or settings.tls_key):
        return None
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    try:
        context.load_cert_chain(settings.tls_cert or "", settings.tls_key)
    except OSError as error:
        raise InputError(f"tls_cert and tls_key should be a PEM certificate and its key: {error}") from error
    return context
