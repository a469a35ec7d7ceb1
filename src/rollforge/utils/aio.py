"""Runs coroutines from synchronous code, on one event loop with the lifetime of the run."""

import asyncio
import math
import signal
from collections.abc import Callable, Collection, Coroutine, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from threading import Thread
from typing import Any, Protocol, cast

from rollforge.utils.interrupts import defer_interrupts
from rollforge.utils.watchdog import clear_stop_request, is_stop_due, request_stop

type RunCoroutine = Callable[[Coroutine[Any, Any, Any]], Any]


class _Closable(Protocol):
    async def close(self) -> None: ...


_resources: dict[asyncio.AbstractEventLoop, dict[Hashable, _Closable]] = {}


@contextmanager
def open_event_loop() -> Iterator[RunCoroutine]:
    """Open an event loop, and yield a function that runs a coroutine on it and returns the result.

    The loop runs on the calling thread, which graders that use signals require. If that thread already runs a loop, as
    in a notebook, the new loop runs on a background thread.
    """
    if not _is_loop_running():
        with _open_runner() as runner:
            yield partial(_run_interruptible_coroutine, runner.get_loop())
        return
    with open_background_loop() as loop:
        yield partial(_run_background_coroutine, loop)


def _run_background_coroutine[Result](
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Result]
) -> Result:
    """Run `coroutine` on another thread's `loop`. KeyboardInterrupt cancels it, and is raised after its cleanup."""
    tasks: list[Any] = []

    async def run_as_task() -> Result:
        tasks.append(asyncio.current_task())
        return await coroutine

    try:
        return asyncio.run_coroutine_threadsafe(run_as_task(), loop).result()
    except KeyboardInterrupt:
        asyncio.run_coroutine_threadsafe(cancel_tasks(tasks), loop).result()
        raise


def _run_interruptible_coroutine[Result](
    loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, Result]
) -> Result:
    """Run `coroutine` on `loop`. SIGINT cancels it, and KeyboardInterrupt is raised after the loop has stopped.

    asyncio's default handler raises inside the loop if the task has just finished, and the loop's next run then stops
    early.
    """
    task = loop.create_task(coroutine)

    def cancel_task() -> None:
        loop.call_soon_threadsafe(task.cancel)
        request_stop()  # an environment's code may be blocking the loop

    try:
        with defer_interrupts(cancel_task) as start_deferring:
            if signal.getsignal(signal.SIGINT) is signal.default_int_handler:  # otherwise a custom handler is installed
                start_deferring()
            return loop.run_until_complete(task)
    except asyncio.CancelledError:
        if is_stop_due():
            raise KeyboardInterrupt from None
        raise
    finally:
        clear_stop_request()


@contextmanager
def open_background_loop() -> Iterator[asyncio.AbstractEventLoop]:
    """Yield an event loop that runs on a daemon thread until the block ends."""
    loop = asyncio.new_event_loop()
    stop_event = asyncio.Event()

    def run_loop() -> None:
        with _open_runner(lambda: loop) as runner:
            runner.run(stop_event.wait())

    thread = Thread(target=run_loop, name="rollforge-loop", daemon=True)
    thread.start()
    try:
        yield loop
    finally:
        loop.call_soon_threadsafe(stop_event.set)
        thread.join()


def start_thread[*Arguments, Result](
    function: Callable[[*Arguments], Result], *arguments: *Arguments
) -> Future[Result]:
    """Run `function(*arguments)` in a new thread, and return the future of its result."""
    executor = ThreadPoolExecutor(1)
    future = executor.submit(function, *arguments)
    executor.shutdown(wait=False)
    return future


async def start_task[Result](coroutine: Coroutine[Any, Any, Result]) -> asyncio.Task[Result]:
    """Schedule `coroutine` as a background task, which makes progress whenever the loop runs. Return the task."""
    return asyncio.create_task(coroutine)


async def await_task[Result](task: asyncio.Task[Result]) -> Result:
    """Return the result of `task`. This wraps the task in a coroutine, which `RunCoroutine` requires."""
    return await task


async def run_on_loop[Result](coroutine: Coroutine[Any, Any, Result], loop: asyncio.AbstractEventLoop) -> Result:
    """Run `coroutine` on another thread's `loop` and return its result. Cancellation propagates to it."""
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


async def gather_or_cancel[Result](coroutines: Iterable[Coroutine[Any, Any, Result]]) -> list[Result]:
    """Run `coroutines` concurrently and return their results in order.

    The first exception cancels the other tasks, and is raised after they have finished their cleanup.
    """
    try:
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(coroutine) for coroutine in coroutines]
    except ExceptionGroup as errors:
        raise errors.exceptions[0] from None
    return [task.result() for task in tasks]


async def wait_with_timeout[Result](future: asyncio.Future[Result], seconds: float) -> Result:
    """Return the result of `future`, or raise TimeoutError after `seconds`.

    The timeout is counted in one-second intervals, which excludes time during which the event loop is blocked.
    """
    for _ in range(int(seconds)):
        if (await asyncio.wait([future], timeout=1))[0]:
            return future.result()
    raise TimeoutError(f"no answer in {seconds:g} s")


async def cancel_tasks(tasks: Collection[asyncio.Task[Any]]) -> None:
    """Cancel `tasks` and wait for them to finish, ignoring their exceptions."""
    for task in tasks:
        if not task.cancelling():
            task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def set_event_on_signals(event: asyncio.Event, drain_seconds: float = math.inf) -> None:
    """Set `event` on SIGINT or SIGTERM, for the lifetime of the running loop. Servers use this to shut down.

    Environment code that is still running after `drain_seconds` is interrupted, since it may be blocking the loop.
    """
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(signal_number, event.set)
        # asyncio learns of the signal through its wakeup descriptor, so its own handler does nothing.
        signal.signal(signal_number, lambda *_: request_stop(drain_seconds))


def get_loop_resource[Resource: _Closable](key: Hashable, create: Callable[[], Resource]) -> Resource:
    """Return the running loop's resource for `key`, such as a connection pool, and create it on first use.

    The resource is closed when the loop shuts down.
    """
    resources = _resources.setdefault(asyncio.get_running_loop(), {})
    if key not in resources:
        resources[key] = create()
    return cast(Resource, resources[key])


@contextmanager
def _open_runner(loop_factory: Callable[[], asyncio.AbstractEventLoop] | None = None) -> Iterator[asyncio.Runner]:
    with asyncio.Runner(loop_factory=loop_factory) as runner:
        try:
            yield runner
        finally:
            runner.run(_shut_down_loop())


async def _shut_down_loop() -> None:
    """Cancel all other tasks, and then close the loop's resources, which the tasks' cleanup may still need."""
    await cancel_tasks([task for task in asyncio.all_tasks() if task is not asyncio.current_task()])
    for resource in _resources.pop(asyncio.get_running_loop(), {}).values():
        await resource.close()


def _is_loop_running() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
