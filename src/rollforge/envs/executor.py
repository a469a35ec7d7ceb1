"""Calls one episode's user code, sync or async, within `env_timeout`."""

import asyncio
import inspect
import math
import time
import types
from collections.abc import Awaitable, Callable, Coroutine, Generator
from functools import partial
from typing import Any

from rollforge.envs.child_processes import CURRENT_CHILD_PROCESSES, ChildProcesses
from rollforge.envs.error_classification import format_user_traceback
from rollforge.envs.wait_clock import WaitClock
from rollforge.envs.worker_thread import CallOutcome, IdleThreads, WorkerThread, capture_outcome, set_outcome
from rollforge.errors import EpisodeError
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.call_table import add_call, get_episode_key, remove_call
from rollforge.utils.resource_scope import CURRENT_RESOURCE_SCOPE, ResourceScope
from rollforge.utils.watchdog import GRACE_SECONDS, CallInterrupted, WatchedCall, is_stop_due

_MIN_TIMER_SECONDS = 0.01


class HookExecutor:
    """Runs an episode's calls under a shared timeout, and kills its child processes if a call is interrupted.

    Args:
        seconds: The timeout for all of the episode's calls together.
        threaded: Run all sync calls on one thread dedicated to the episode, so that they may block and may keep
            thread-bound objects. Otherwise they run on the event loop's thread, where signals work.
        trusted: The code is part of Rollforge: it does not block, and it manages its own child processes.
    """

    def __init__(self, seconds: float, threaded: bool, trusted: bool) -> None:
        self._timeout = seconds
        self._remaining_seconds = seconds  # for all the episode's calls together
        self._is_threaded = threaded
        self._is_trusted = trusted
        self._is_cleaning_up = False
        self._was_cancelled = False
        self._episode_key = get_episode_key()
        self._thread: WorkerThread | None = None
        self._child_processes = ChildProcesses()
        self._resource_scope = ResourceScope()
        self._clock = get_loop_resource(WaitClock, WaitClock)

    async def call_hook(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Return the function's result, or raise its exception.

        Raise EpisodeError if the timeout expired, even if the function caught the interruption and returned.
        """
        self._check_interruption(function)
        try:
            result = await self._track_call(self._dispatch_call(function, partial(function, *arguments, **keywords)))
        except (Exception, CallInterrupted):
            self._check_interruption(function)
            raise
        self._check_interruption(function)
        return result

    async def call_without_timeout(self, function: Callable[[], Any]) -> Any:
        """Call a function that runs concurrently with the episode until it is cancelled, and return its result.

        A sync function runs on the episode's thread.
        """

        async def call_function() -> Any:
            if inspect.iscoroutinefunction(function):
                result = function()
            else:
                result = await self._run_on_thread(self._acquire_thread(), function)
            return await result if inspect.isawaitable(result) else result

        return await self._track_call(call_function())

    def begin_cleanup(self) -> None:
        """Reset the timeout for the cleanup calls, and allow them to run while the job is stopping."""
        self._remaining_seconds = self._timeout
        self._is_cleaning_up = True

    async def release_resources(self) -> None:
        """Return the episode's thread to the pool and close its sandboxes. If it was cancelled, kill its processes."""
        if self._was_cancelled:
            self._child_processes.kill()
        if self._thread:
            get_loop_resource(IdleThreads, IdleThreads).append(self._thread)
            self._thread = None
        await self._resource_scope.close()

    async def _track_call(self, call: Awaitable[Any]) -> Any:
        """Await `call`, tracking its child processes. Convert the exceptions that would stop the event loop."""
        task = asyncio.current_task()
        assert task
        cancel_count = task.cancelling()
        token = CURRENT_CHILD_PROCESSES.set(None if self._is_trusted else self._child_processes)
        scope_token = CURRENT_RESOURCE_SCOPE.set(self._resource_scope)
        try:
            return await call
        except asyncio.CancelledError as error:
            self._was_cancelled = True
            if task.cancelling() > cancel_count or is_stop_due():
                raise
            raise EpisodeError(format_user_traceback(error)) from None  # the user's code raised it
        except (Exception, CallInterrupted, KeyboardInterrupt, GeneratorExit):
            raise
        except BaseException as error:  # such as SystemExit
            raise RuntimeError(f"{type(error).__name__}: {error}").with_traceback(error.__traceback__) from None
        finally:
            CURRENT_CHILD_PROCESSES.reset(token)
            CURRENT_RESOURCE_SCOPE.reset(scope_token)

    async def _dispatch_call(self, function: Callable[..., Any], bound_call: Callable[[], Any]) -> Any:
        """Run `bound_call` inline, on the episode's thread or outside the loop, and await any awaitable result."""
        if self._is_trusted or inspect.iscoroutinefunction(function):
            result = bound_call()
        elif self._is_threaded:
            thread = self._acquire_thread()
            result = await self._wait_with_timeout(self._run_on_thread(thread, bound_call), thread.get_cpu_time)
        else:
            result = await self._run_outside_loop(bound_call)
        while inspect.isawaitable(result):
            result = await (self._wait_with_timeout(result) if self._is_trusted else self._await_user_code(result))
        return result

    def _check_stop_request(self) -> None:
        if is_stop_due() and not self._is_cleaning_up:
            self._was_cancelled = True
            raise asyncio.CancelledError

    def _check_interruption(self, function: Callable[..., Any]) -> None:
        """Raise CancelledError if the job is stopping, or EpisodeError if the timeout has expired."""
        self._check_stop_request()
        if self._remaining_seconds <= 0:
            self._child_processes.kill()
            name = getattr(function, "__qualname__", "the environment")
            raise EpisodeError(
                f"In {name}, the episode took longer than env_timeout, {self._timeout:g} s.", retry=False
            ) from None

    async def _wait_with_timeout(self, awaitable: Awaitable[Any], get_cpu_time: Callable[[], float] = float) -> Any:
        """Await `awaitable`, and deduct its wait clock time from the timeout. CPU time also triggers the timeout."""
        loop = asyncio.get_running_loop()
        timer: asyncio.TimerHandle

        def check_deadline() -> None:
            nonlocal timer
            used_seconds = max(self._clock.get_time() - start_time, get_cpu_time() - start_cpu_time)
            if used_seconds < self._remaining_seconds:
                delay = max(self._remaining_seconds - used_seconds, _MIN_TIMER_SECONDS)
                timer = loop.call_later(delay, check_deadline)
            else:
                self._remaining_seconds = 0
                timeout.reschedule(loop.time())

        with self._clock:
            start_time = self._clock.get_time()
            start_cpu_time = get_cpu_time()
            timer = loop.call_later(self._remaining_seconds, check_deadline)
            try:
                async with asyncio.timeout(None) as timeout:
                    return await awaitable
            finally:
                timer.cancel()
                self._remaining_seconds -= max(self._clock.get_time() - start_time, 0)

    def _run_blocking_call(
        self, function: Callable[[], Any], loops_to_break: list[types.CodeType] | None = None
    ) -> Any:
        """Call `function` on the event loop's thread, and deduct the elapsed time from only this episode's timeout."""
        start_time = time.monotonic()
        seconds = self._remaining_seconds if self._remaining_seconds > 0 else GRACE_SECONDS
        call = WatchedCall(start_time + seconds, self._child_processes.kill, is_stoppable=not self._is_cleaning_up)
        if loops_to_break:
            call.break_loops(loops_to_break)
        table_offset = add_call(self._episode_key, self._timeout, self._is_cleaning_up)
        try:
            return call.run_function(function)
        finally:
            remove_call(table_offset)
            elapsed_seconds = time.monotonic() - start_time
            self._remaining_seconds -= elapsed_seconds
            self._clock.exclude_blocked_time(elapsed_seconds)

    async def _run_outside_loop(self, function: Callable[[], Any]) -> Any:
        """Call `function` on this thread with the running event loop unset, so that it may call `asyncio.run`."""
        loop = asyncio.get_running_loop()
        future: asyncio.Future[CallOutcome] = loop.create_future()

        def run_cancellable_call() -> Any:
            self._check_stop_request()
            return self._run_blocking_call(function)

        def run_callback() -> None:
            asyncio._set_running_loop(None)
            try:
                outcome = capture_outcome(run_cancellable_call)
            finally:
                asyncio._set_running_loop(loop)
            if isinstance(outcome.error, KeyboardInterrupt):
                raise outcome.error
            set_outcome(future, outcome)

        callback = loop.call_soon(run_callback)
        try:
            return (await future).get_result()
        finally:
            callback.cancel()

    async def _await_user_code(self, awaitable: Awaitable[Any]) -> Any:
        """Run `awaitable` until it first suspends, so that no timer is created if it completes synchronously."""
        coroutine = _await_result(awaitable)
        try:
            pending = self._run_blocking_call(partial(coroutine.send, None))
        except StopIteration as stop:
            return stop.value
        return await self._wait_with_timeout(self._run_steps(coroutine, pending))

    @types.coroutine
    def _run_steps(
        self, coroutine: Coroutine[Any, Any, Any], pending: asyncio.Future[Any] | None
    ) -> Generator[Any, Any, Any]:
        """Run `coroutine`, suspended on `pending`, to completion in blocking steps that enforce cancellation."""
        grace_timer: asyncio.TimerHandle | None = None
        is_grace_period_over = False

        def end_grace_period() -> None:
            nonlocal is_grace_period_over, grace_timer
            is_grace_period_over = True
            grace_timer = asyncio.get_running_loop().call_later(GRACE_SECONDS, end_grace_period)
            if pending is not None:
                pending.cancel()

        try:
            while True:
                try:
                    step = partial(coroutine.send, (yield pending))
                except BaseException as error:
                    step = partial(coroutine.throw, error)
                    if grace_timer is None and (self._remaining_seconds <= 0 or is_stop_due()):
                        grace_timer = asyncio.get_running_loop().call_later(GRACE_SECONDS, end_grace_period)
                try:
                    pending = self._run_blocking_call(
                        step, _list_awaiting_code(coroutine) if is_grace_period_over else None
                    )
                except StopIteration as stop:
                    return stop.value
        finally:
            if grace_timer:
                grace_timer.cancel()

    def _acquire_thread(self) -> WorkerThread:
        """Remove and return the episode's thread, or an idle or new one. `_run_on_thread` reassigns it afterward."""
        idle_threads = get_loop_resource(IdleThreads, IdleThreads)
        thread = self._thread or (idle_threads.pop() if idle_threads else WorkerThread())
        self._thread = None
        return thread

    async def _run_on_thread(self, thread: WorkerThread, function: Callable[[], Any]) -> Any:
        """Return the result of `function`, run on `thread`. On cancellation, interrupt it and discard the thread."""
        child_processes = self._child_processes
        call = WatchedCall(math.inf, child_processes.kill, is_stoppable=False)

        def run_with_watchdog() -> Any:
            CURRENT_CHILD_PROCESSES.set(child_processes)
            CURRENT_RESOURCE_SCOPE.set(self._resource_scope)
            table_offset = add_call(self._episode_key, self._timeout, self._is_cleaning_up)
            try:
                return call.run_function(function)
            finally:
                remove_call(table_offset)

        self._clock.busy_thread_count += 1
        try:
            outcome = await thread.submit(run_with_watchdog)
        except asyncio.CancelledError:
            call.deadline = time.monotonic()
            thread.shut_down()
            child_processes.kill()
            self._child_processes = ChildProcesses()  # so that the still-blocked call does not kill cleanup's processes
            raise
        finally:
            self._clock.busy_thread_count -= 1
        self._thread = thread
        return outcome.get_result()


async def _await_result(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


def _list_awaiting_code(coroutine: Any) -> list[types.CodeType]:
    """Return the code of a suspended coroutine, and of each coroutine that it awaits."""
    code_objects = []
    while inspect.iscoroutine(coroutine):
        code_objects.append(coroutine.cr_code)
        coroutine = coroutine.cr_await
    return code_objects
