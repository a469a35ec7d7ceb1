"""Tests which errors are retried, when retries stop, and that the stamina library logs nothing."""

import asyncio
import subprocess
import sys
import time

import pytest

from rollforge.utils.retries import call_blocking_with_retries, call_with_retries, compute_backoff


@pytest.fixture(params=["async", "blocking"])
def call(request):
    def call_async(operation, *arguments, **options):
        async def run_operation():
            return operation()

        return asyncio.run(call_with_retries(run_operation, *arguments, **options))

    return call_async if request.param == "async" else call_blocking_with_retries


def make_operation(*errors):
    remaining_errors = list(errors)

    def run_operation():
        if remaining_errors:
            raise remaining_errors.pop(0)
        return "result"

    return run_operation


def test_get_delay_receives_each_error_with_its_attempt_number(call):
    failures = []

    def get_delay(error, attempt_number):
        failures.append((str(error), attempt_number))
        return 0

    assert call(make_operation(OSError("a"), OSError("b")), OSError, get_delay) == "result"
    assert failures == [("a", 1), ("b", 2)]


@pytest.mark.parametrize(
    ("delay", "options", "expected"),
    [(0, {}, "other type"), (0, {"max_attempts": 2}, "second"), (None, {}, "first"), (60, {"timeout": 30}, "first")],
)
def test_last_error_is_raised_when_retries_stop(call, delay, options, expected):
    operation = make_operation(OSError("first"), OSError("second"), ValueError("other type"))
    with pytest.raises((OSError, ValueError), match=expected):
        call(operation, OSError, lambda *_: delay, **options)


def test_timeout_includes_first_attempt(call):
    operation = make_operation(OSError())
    with pytest.raises(OSError):
        call(lambda: (time.sleep(0.05), operation()), OSError, lambda *_: 0, timeout=0.04)


def test_cancellation_during_retry_propagates():
    operation = make_operation(OSError())

    async def hang_after_failure():
        operation()
        await asyncio.Event().wait()

    with pytest.raises(TimeoutError):
        asyncio.run(asyncio.wait_for(call_with_retries(hang_after_failure, OSError, lambda *_: 0), 0.2))


def test_backoff_doubles_up_to_maximum():
    assert 2 <= compute_backoff(3, 1, 10) <= 4
    assert 5 <= compute_backoff(5000, 1, 10) <= 10


def test_stamina_is_imported_after_first_failure_and_logs_only_user_retries():
    script = """
import contextlib, sys
from rollforge.utils.retries import call_blocking_with_retries
call_blocking_with_retries(int, ValueError, lambda *_: 0)
assert "stamina" not in sys.modules
with contextlib.suppress(ValueError):
    call_blocking_with_retries(lambda: int("x"), ValueError, lambda *_: 0, max_attempts=3)
import stamina
with contextlib.suppress(ValueError):
    stamina.RetryingCaller(attempts=2, wait_max=0)(ValueError, int, "x")
"""
    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
    assert (process.stdout + process.stderr).count("stamina.retry_scheduled") == 1
