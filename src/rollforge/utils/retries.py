"""Retries calls with the stamina library. The first attempt bypasses it, so a successful call never imports it."""

import random
import time
from collections.abc import Awaitable, Callable
from functools import cache, partial
from itertools import count
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from stamina.instrumentation import RetryDetails, RetryHook

_OPERATION_NAME = "rollforge"
_MAX_BACKOFF_EXPONENT = 64  # prevents a float overflow in a long outage


def compute_backoff(attempt_number: int, initial_seconds: float, max_seconds: float) -> float:
    """Return the exponential backoff after attempt `attempt_number`, from 1. Jitter shortens it by up to half."""
    exponent = min(attempt_number - 1, _MAX_BACKOFF_EXPONENT)
    return min(initial_seconds * 2.0**exponent, max_seconds) * random.uniform(0.5, 1)


async def call_with_retries[Result, Error: Exception](
    operation: Callable[[], Awaitable[Result]],
    error_type: type[Error],
    get_delay: Callable[[Error, int], float | None],
    max_attempts: int | None = None,
    timeout: float | None = None,
) -> Result:
    """Return `await operation()`, repeating it after each `error_type`. Raise the last error if no attempt succeeds.

    Args:
        get_delay: Receives each error and its attempt's number, from 1. It returns the seconds until the next attempt,
            or None to stop. It may raise another error instead.
        timeout: No attempt starts more than this many seconds after the first.
    """
    start_time = time.monotonic()
    try:
        return await operation()
    except error_type as error:
        first_error = error
    async for attempt in _create_retry_context(error_type, get_delay, max_attempts, timeout, start_time):
        with attempt:
            if attempt.num == 1:
                raise first_error
            result = await operation()
    return result


def call_blocking_with_retries[Result, Error: Exception](
    operation: Callable[[], Result],
    error_type: type[Error],
    get_delay: Callable[[Error, int], float | None],
    max_attempts: int | None = None,
    timeout: float | None = None,
) -> Result:
    """Return `operation()`, with the retries of `call_with_retries`."""
    start_time = time.monotonic()
    try:
        return operation()
    except error_type as error:
        first_error = error
    for attempt in _create_retry_context(error_type, get_delay, max_attempts, timeout, start_time):
        with attempt:
            if attempt.num == 1:
                raise first_error
            result = operation()
    return result


def _create_retry_context[Error: Exception](
    error_type: type[Error],
    get_delay: Callable[[Error, int], float | None],
    max_attempts: int | None,
    timeout: float | None,
    start_time: float,
) -> Any:
    """Return stamina's iterator of attempts, with `timeout` counted from `start_time`."""
    import stamina

    _disable_retry_logging()
    attempt_numbers = count(1)

    def get_backoff(error: BaseException) -> float | bool:
        delay = get_delay(error, next(attempt_numbers)) if isinstance(error, error_type) else None
        return False if delay is None else delay

    remaining_seconds = None if timeout is None else start_time + timeout - time.monotonic()
    return stamina.retry_context(get_backoff, max_attempts, remaining_seconds, name=_OPERATION_NAME)


@cache
def _disable_retry_logging() -> None:
    """Disable stamina's logging of Rollforge's retries. Its process-wide hooks remain enabled for user code."""
    from stamina.instrumentation import get_on_retry_hooks, set_on_retry_hooks

    def call_hook(hook: "RetryHook", details: "RetryDetails") -> Any:
        return None if details.name == _OPERATION_NAME else hook(details)

    set_on_retry_hooks([partial(call_hook, hook) for hook in get_on_retry_hooks()])
