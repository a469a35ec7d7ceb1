"""Measures how long an episode waits for its calls, excluding delays that other episodes cause."""

import asyncio
import os
import time

_TICK_SECONDS = 0.05
_MAX_SECONDS_PER_TICK = 2 * _TICK_SECONDS  # a longer tick means that other code blocked the event loop


def _get_load_per_core() -> float:
    """Return how many runnable threads share each of the machine's cores, and at least 1."""
    try:
        return max(os.getloadavg()[0] / (os.cpu_count() or 1), 1)
    except (AttributeError, OSError):  # the platform does not report it
        return 1


class WaitClock:
    """A clock for one event loop. It stops while the loop is blocked, and divides CPU time among episode threads."""

    def __init__(self) -> None:
        self.busy_thread_count = 0
        self._waiter_count = 0
        self._seconds = 0.0
        self._timer: asyncio.TimerHandle | None = None
        self._start_tick()

    def get_time(self) -> float:
        """Return the clock's current value in seconds."""
        return self._seconds + self._get_seconds_since_tick()

    def exclude_blocked_time(self, seconds: float) -> None:
        """Subtract `seconds`, the duration for which one episode's code blocked the event loop, from the clock."""
        self._blocked_seconds += seconds

    def __enter__(self) -> None:
        """Keep the clock running until the matching exit."""
        if self._timer is None:
            self._schedule_tick()
        self._waiter_count += 1

    def __exit__(self, *_: object) -> None:
        self._waiter_count -= 1

    async def close(self) -> None:
        """Cancel the pending tick."""
        if self._timer:
            self._timer.cancel()

    def _get_seconds_since_tick(self) -> float:
        return min(max(time.monotonic() - self._tick_time - self._blocked_seconds, 0), _MAX_SECONDS_PER_TICK)

    def _start_tick(self) -> None:
        self._tick_time = time.monotonic()
        self._tick_cpu_time = time.process_time()
        self._blocked_seconds = 0.0

    def _schedule_tick(self) -> None:
        self._start_tick()
        self._timer = asyncio.get_running_loop().call_later(_TICK_SECONDS, self._advance_tick)

    def _advance_tick(self) -> None:
        """Add the elapsed tick to the clock, and schedule the next tick if any call is still waiting."""
        cpu_fraction = (time.process_time() - self._tick_cpu_time) / (time.monotonic() - self._tick_time)
        if self.busy_thread_count > 1:
            cpu_fraction *= _get_load_per_core()  # time spent waiting for a core is not idle time either
        cpu_fraction = min(cpu_fraction, 1)
        # Threads take turns holding the GIL, so each is charged an equal fraction of the CPU time.
        rate = 1 - cpu_fraction + cpu_fraction / max(self.busy_thread_count, 1)
        self._seconds += rate * self._get_seconds_since_tick()
        self._timer = None
        if self._waiter_count:
            self._schedule_tick()
