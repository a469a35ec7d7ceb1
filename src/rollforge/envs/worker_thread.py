"""The threads that run episodes' synchronous calls."""

import asyncio
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any


@dataclass(frozen=True, slots=True)
class CallOutcome:
    """The result or exception of a call. Setting SystemExit directly on a future would stop the event loop."""

    result: Any = None
    error: BaseException | None = None

    def get_result(self) -> Any:
        """Return the result, or raise the exception."""
        if self.error is not None:
            raise self.error
        return self.result


def capture_outcome(function: Callable[[], Any]) -> CallOutcome:
    """Call `function`, and return its result or its exception, including any BaseException."""
    try:
        return CallOutcome(result=function())
    except BaseException as error:
        return CallOutcome(error=error)


def set_outcome(future: asyncio.Future[CallOutcome], outcome: CallOutcome) -> None:
    """Resolve `future` with `outcome`, unless it was cancelled."""
    if not future.cancelled():
        future.set_result(outcome)


class WorkerThread:
    """A daemon thread, so that a call that never returns cannot keep the process alive."""

    def __init__(self) -> None:
        self._jobs: SimpleQueue[tuple[Callable[[], Any], asyncio.Future[CallOutcome]] | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run_jobs, name="rollforge-episode", daemon=True)
        self._thread.start()

    def submit(self, function: Callable[[], Any]) -> asyncio.Future[CallOutcome]:
        """Queue `function` on the thread, and return a future for its outcome."""
        future: asyncio.Future[CallOutcome] = asyncio.get_running_loop().create_future()
        self._jobs.put((function, future))
        return future

    def get_cpu_time(self) -> float:
        """Return the thread's CPU time in seconds, or 0 on a platform that does not report it."""
        if not hasattr(time, "pthread_getcpuclockid") or self._thread.ident is None:
            return 0.0
        return time.clock_gettime(time.pthread_getcpuclockid(self._thread.ident))

    def shut_down(self) -> None:
        """Stop the thread after its current call returns."""
        self._jobs.put(None)

    def _run_jobs(self) -> None:
        while job := self._jobs.get():
            function, future = job
            outcome = capture_outcome(function)
            with suppress(RuntimeError):  # the loop has closed
                future.get_loop().call_soon_threadsafe(set_outcome, future, outcome)


class IdleThreads(list[WorkerThread]):
    """An event loop's pool of worker threads that are not assigned to an episode."""

    async def close(self) -> None:
        """Shut down every idle thread."""
        for thread in self:
            thread.shut_down()
