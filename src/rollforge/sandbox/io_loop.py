"""The event loop on which all sandboxes of a process do their I/O, so that none needs a thread of its own."""

import asyncio
import os
import threading
from collections.abc import Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any

from rollforge.utils.system import raise_open_file_limit

_lock = threading.RLock()  # reentrant, since garbage collection can close a sandbox at any allocation
_loop_by_pid: dict[int, asyncio.AbstractEventLoop] = {}  # a forked child does not inherit the loop's thread


def submit_coroutine[Result](coroutine: Coroutine[Any, Any, Result]) -> Future[Result]:
    """Schedule `coroutine` on the I/O loop, and return a thread-safe future for its result.

    It runs in an empty context, so that the caller's episode does not track the provider's processes as its children.
    """
    return Context().run(asyncio.run_coroutine_threadsafe, coroutine, _get_loop())


def _get_loop() -> asyncio.AbstractEventLoop:
    with _lock:
        if os.getpid() not in _loop_by_pid:
            raise_open_file_limit()
            loop = _loop_by_pid[os.getpid()] = asyncio.new_event_loop()
            threading.Thread(target=loop.run_forever, name="rollforge-sandbox", daemon=True).start()
        return _loop_by_pid[os.getpid()]
