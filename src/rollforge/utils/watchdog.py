"""Interrupts synchronous code at a deadline, or when the process is asked to stop.

The main thread is interrupted by a signal. Other threads, and code that catches that interruption, are interrupted
at the next iteration of any loop on their stack.
"""

import math
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from traceback import walk_stack
from types import CodeType, FrameType

from rollforge.utils.call_table import record_heartbeat

GRACE_SECONDS = 1.0  # for interrupted code to clean up, before it is interrupted again
_POLL_SECONDS = 0.05
_MAX_TIMER_SECONDS = 1e8  # what setitimer accepts on every platform
_SIGNAL = signal.SIGVTALRM  # graders such as math-verify use SIGALRM
_MONITORING_TOOL_ID = 4  # not reserved for debuggers, coverage, profilers or optimizers

_calls_by_thread: dict[int, "WatchedCall"] = {}
_has_calls = threading.Event()
_watchdog_thread: threading.Thread | None = None
_stop_time = math.inf


class CallInterrupted(BaseException):
    """Raised inside a watched call. It is not an Exception, so that `except Exception` does not catch it."""


class WatchedCall:
    """One call, to be interrupted at `deadline` (of `time.monotonic`) and, if `is_stoppable`, by `request_stop`.

    `on_expiry` is called on the watchdog's thread, every GRACE_SECONDS for as long as the call is overdue.
    """

    def __init__(self, deadline: float, on_expiry: Callable[[], None], *, is_stoppable: bool) -> None:
        self.deadline = deadline
        self.is_breaking_loops = False
        self._on_expiry = on_expiry
        self._is_stoppable = is_stoppable
        self._last_interrupt_time = -math.inf
        self._last_expiry_time = -math.inf

    def run_function[Result](self, function: Callable[[], Result]) -> Result:
        """Call `function` on this thread, and return its result."""
        thread_id = threading.get_ident()
        is_main_thread = thread_id == threading.main_thread().ident
        outer_call = _calls_by_thread.get(thread_id)
        _start_watchdog(is_main_thread)
        _calls_by_thread[thread_id] = self
        try:
            if not _has_calls.is_set():
                _has_calls.set()
            if is_main_thread:
                self.set_cpu_timer()
            return function()
        finally:
            del _calls_by_thread[thread_id]
            if is_main_thread:
                signal.setitimer(signal.ITIMER_VIRTUAL, 0)
            if outer_call:
                _calls_by_thread[thread_id] = outer_call

    def get_remaining_seconds(self) -> float:
        """Return the seconds until the deadline or a requested stop. The result is negative once that has passed."""
        deadline = min(self.deadline, _stop_time) if self._is_stoppable else self.deadline
        return deadline - time.monotonic()

    def set_cpu_timer(self) -> None:
        """Set a CPU timer to signal at the deadline, in case a regex match holds the GIL and stalls the watchdog."""
        seconds = min(max(self.get_remaining_seconds(), _POLL_SECONDS), _MAX_TIMER_SECONDS)
        signal.setitimer(signal.ITIMER_VIRTUAL, seconds, _POLL_SECONDS)

    def break_loops(self, code_objects: Iterable[CodeType]) -> None:
        """Raise CallInterrupted whenever this call starts another iteration of a loop in `code_objects`."""
        monitoring = sys.monitoring
        if monitoring.get_tool(_MONITORING_TOOL_ID) is None:
            monitoring.use_tool_id(_MONITORING_TOOL_ID, "rollforge")
            monitoring.register_callback(_MONITORING_TOOL_ID, monitoring.events.JUMP, _handle_jump)
        self.is_breaking_loops = True
        for code in code_objects:
            monitoring.set_local_events(_MONITORING_TOOL_ID, code, monitoring.events.JUMP)

    def check_deadline(self) -> None:
        """Raise CallInterrupted if the deadline has passed, at most once in GRACE_SECONDS."""
        now = time.monotonic()
        if self.get_remaining_seconds() <= 0 and now - self._last_interrupt_time >= GRACE_SECONDS:
            self._last_interrupt_time = now
            raise CallInterrupted

    def interrupt_overdue_call(self, thread_id: int) -> None:
        """Interrupt the call on the thread `thread_id` if its deadline has passed. Runs on the watchdog thread."""
        overdue_seconds = -self.get_remaining_seconds()
        if overdue_seconds < 0:
            return
        is_main_thread = thread_id == threading.main_thread().ident
        if is_main_thread:
            signal.pthread_kill(thread_id, _SIGNAL)
        if overdue_seconds > GRACE_SECONDS or not is_main_thread:
            self.break_loops(_list_watched_code_objects(thread_id))
        if time.monotonic() - self._last_expiry_time >= GRACE_SECONDS:
            self._last_expiry_time = time.monotonic()
            self._on_expiry()


def request_stop(delay_seconds: float = 0) -> None:
    """Interrupt every stoppable call after `delay_seconds`. A signal handler may call this."""
    global _stop_time
    _stop_time = min(_stop_time, time.monotonic() + delay_seconds)
    if call := _calls_by_thread.get(threading.main_thread().ident or 0):
        call.set_cpu_timer()


def clear_stop_request() -> None:
    """Cancel an earlier `request_stop`."""
    global _stop_time
    _stop_time = math.inf


def is_stop_due() -> bool:
    """Return whether a stop was requested and its delay has elapsed."""
    return time.monotonic() >= _stop_time


def get_call_deadline(thread_id: int) -> float | None:
    """Return the deadline of the watched call on the thread `thread_id`, or None if there is none."""
    call = _calls_by_thread.get(thread_id)
    return call.deadline if call else None


def _start_watchdog(is_main_thread: bool) -> None:
    global _watchdog_thread
    # The handler stays installed, since a pending signal would otherwise terminate the process.
    if is_main_thread and signal.getsignal(_SIGNAL) is not _handle_signal:
        signal.signal(_SIGNAL, _handle_signal)
    if _watchdog_thread is None or not _watchdog_thread.is_alive():
        _watchdog_thread = threading.Thread(target=_watch_calls, name="rollforge-watchdog", daemon=True)
        _watchdog_thread.start()


def _watch_calls() -> None:
    """Run the watchdog thread's loop, which interrupts overdue calls and sleeps while there are none."""
    while True:
        time.sleep(_POLL_SECONDS)
        record_heartbeat()
        _has_calls.clear()
        if _calls_by_thread:
            _has_calls.set()
        for thread_id, call in _calls_by_thread.copy().items():
            call.interrupt_overdue_call(thread_id)
        _has_calls.wait()


def _list_watched_code_objects(thread_id: int) -> list[CodeType]:
    """Return the code object of each frame that is inside `WatchedCall.run_function` on the thread `thread_id`."""
    code_objects: list[CodeType] = []
    if innermost_frame := sys._current_frames().get(thread_id):
        for frame, _ in walk_stack(innermost_frame):
            if frame.f_code is WatchedCall.run_function.__code__:
                return code_objects
            code_objects.append(frame.f_code)
    return []


def _handle_signal(_signal_number: int, frame: FrameType | None) -> None:
    call = _calls_by_thread.get(threading.get_ident())
    if call and frame and frame.f_globals is not globals():
        call.check_deadline()


def _handle_jump(_code: CodeType, offset: int, destination_offset: int) -> None:
    """Raise CallInterrupted at a backward jump, if this thread's call is being interrupted."""
    call = _calls_by_thread.get(threading.get_ident())
    if call and call.is_breaking_loops and destination_offset <= offset:
        raise CallInterrupted
