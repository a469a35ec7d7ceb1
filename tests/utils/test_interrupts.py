"""SIGINT handling in the event loop that synchronous code uses."""

import asyncio
import signal

import pytest

from rollforge.utils.aio import open_event_loop


@pytest.fixture(autouse=True)
def _default_sigint_handler():
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores it
    yield
    signal.signal(signal.SIGINT, previous)


@pytest.mark.parametrize("sleep_seconds", [None, 60])
def test_event_loop_is_usable_after_sigint(sleep_seconds):
    async def raise_sigint():
        asyncio.get_running_loop().call_soon(signal.raise_signal, signal.SIGINT)
        if sleep_seconds:
            await asyncio.sleep(sleep_seconds)

    with open_event_loop() as run_coroutine:
        with pytest.raises(KeyboardInterrupt, match=r"^$"):
            run_coroutine(raise_sigint())
        assert run_coroutine(asyncio.sleep(0.01, "done")) == "done"
