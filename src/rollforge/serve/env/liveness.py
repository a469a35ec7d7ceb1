"""Responds to liveness probes from a thread while a synchronous reward or tool blocks the server's event loop."""

import asyncio
import selectors
import socket
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from threading import Event, Thread, get_ident
from typing import Any

from rollforge.envs.remote.liveness import LIVENESS_PATH, PROBE_PROTOCOL
from rollforge.utils.log import log_warning
from rollforge.utils.watchdog import get_call_deadline

_CHECK_INTERVAL_SECONDS = 0.5
_BLOCKED_SECONDS = 1.0
_GRACE_SECONDS = 3.0  # for an interrupted call to unwind
_READ_TIMEOUT_SECONDS = 2.0
_READ_BYTES = 8192
_HUNG_NOTICE = (
    f"A call has exceeded env_timeout and cannot be interrupted. {LIVENESS_PATH} is not answered until it returns."
)
_BODY = b'{"status":"ok"}'
_HEAD = b"HTTP/1.1 200 OK\r\nContent-Type: application/json\r\nContent-Length: %d\r\nConnection: close\r\n\r\n"
_RESPONSE = _HEAD % len(_BODY) + _BODY


@contextmanager
def answer_probes_while_blocked(
    listener: socket.socket, protocol_factory: Callable[[], Any], tls_context: ssl.SSLContext | None, timeout: float
) -> Iterator[None]:
    """Accept connections on `listener` from a thread whenever the running event loop is blocked.

    The thread responds to liveness probes, and queues other connections for the loop. It stops responding once a call
    exceeds its deadline, or other code blocks the loop for `timeout` seconds.
    """
    loop = asyncio.get_running_loop()
    loop_thread_id = get_ident()
    stop_event = Event()

    def monitor_loop() -> None:
        with suppress(RuntimeError, ValueError), selectors.DefaultSelector() as selector:  # the server has closed
            selector.register(listener, selectors.EVENT_READ)
            while not stop_event.wait(_CHECK_INTERVAL_SECONDS):
                has_run = Event()
                loop.call_soon_threadsafe(has_run.set)
                has_run.wait(_BLOCKED_SECONDS)
                deadline = time.monotonic() + timeout
                has_reported = False
                while not (has_run.is_set() or stop_event.is_set()):
                    deadline = get_call_deadline(loop_thread_id) or deadline
                    if time.monotonic() < deadline + _GRACE_SECONDS:
                        if selector.select(_CHECK_INTERVAL_SECONDS):
                            accept_connection()
                    else:
                        if not has_reported:
                            log_warning(_HUNG_NOTICE)
                            has_reported = True
                        has_run.wait(_CHECK_INTERVAL_SECONDS)

    def accept_connection() -> None:
        try:
            connection, _ = listener.accept()
        except OSError:  # the loop accepted it first, or no file descriptor is free
            stop_event.wait(0.05)
        else:
            Thread(target=route_connection, args=(connection,), daemon=True).start()

    def route_connection(connection: socket.socket) -> None:
        connection.settimeout(_READ_TIMEOUT_SECONDS)
        if _is_probe(connection, tls_context is not None):
            _send_probe_response(connection, tls_context)
            return
        with suppress(RuntimeError):  # the loop has closed
            asyncio.run_coroutine_threadsafe(
                loop.connect_accepted_socket(protocol_factory, connection, ssl=tls_context), loop
            )

    Thread(target=monitor_loop, name="rollforge-liveness", daemon=True).start()
    try:
        yield
    finally:
        stop_event.set()


def _is_probe(connection: socket.socket, uses_tls: bool) -> bool:
    """Peek at the first bytes of `connection`, and return whether they start a liveness probe."""
    try:
        head = connection.recv(_READ_BYTES, socket.MSG_PEEK)
    except OSError:
        return False
    return PROBE_PROTOCOL.encode() in head if uses_tls else head.startswith(f"GET {LIVENESS_PATH} ".encode())


def _send_probe_response(connection: socket.socket, tls_context: ssl.SSLContext | None) -> None:
    with suppress(OSError), connection:
        stream = tls_context.wrap_socket(connection, server_side=True) if tls_context else connection
        with stream:
            stream.recv(_READ_BYTES)
            stream.sendall(_RESPONSE)
