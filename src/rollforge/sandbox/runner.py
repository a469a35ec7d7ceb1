"""Runs one sandboxed program on one input, with limits on its CPU time and its output."""

import asyncio
import os
import select
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from tempfile import TemporaryFile
from threading import Event

import psutil

from rollforge.errors import EpisodeError
from rollforge.sandbox.bubblewrap import MAX_OUTPUT_BYTES
from rollforge.utils.aio import get_loop_resource
from rollforge.utils.system import count_usable_cores

_START_TIMEOUT_SECONDS = 120
_POLL_INTERVAL_SECONDS = 0.25
_CHUNK_BYTES = 1 << 16


@dataclass(frozen=True)
class ProgramResult:
    """The stdout of a sandboxed program, and the reason that it failed, if it did."""

    output: str
    error_message: str | None  # set if the program exited with an error or exceeded a limit


async def run_program(command: list[str], stdin: bytes, seconds: float) -> ProgramResult:
    """Run a command from `build_sandbox_command`, at most one per core at a time.

    `seconds` limits the CPU time of all the program's processes plus the time for which all of them are blocked, so
    the verdict does not depend on the machine's load.

    Raises:
        EpisodeError: The sandbox did not start. Model-written code is sent on `stdin` only after the start, so it
            cannot cause this failure.
    """
    cancelled = Event()
    future = get_loop_resource(_RunnerPool, _RunnerPool).submit(_run_process, command, stdin, seconds, cancelled)
    try:
        return await asyncio.wrap_future(future)
    finally:
        cancelled.set()


def _run_process(command: list[str], stdin: bytes, seconds: float, cancelled: Event) -> ProgramResult:
    """Start the sandbox, wait for its startup line, and run the program. This call blocks."""
    with (
        TemporaryFile() as start_log,
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=start_log, env={}, start_new_session=True
        ) as process,
    ):
        assert process.stdout
        try:
            # The program may run as another user, and reopen /dev/stdout.
            os.fchmod(process.stdout.fileno(), 0o622)
            poller = select.poll()
            poller.register(process.stdout)
            if not poller.poll(_START_TIMEOUT_SECONDS * 1000) or not os.read(process.stdout.fileno(), 1):
                start_log.seek(0)
                cause = start_log.read().decode(errors="replace").strip()[-300:]
                raise EpisodeError(f"The sandbox did not start: {cause or 'it gave no output'}.")
            return _communicate_with_limits(process, stdin, seconds, cancelled)
        finally:
            process.kill()  # which ends every process inside the sandbox


def _communicate_with_limits(
    process: subprocess.Popen[bytes], stdin: bytes, seconds: float, cancelled: Event
) -> ProgramResult:
    """Write `stdin` and read stdout until the sandbox exits or exceeds a limit."""
    assert process.stdin and process.stdout
    os.set_blocking(process.stdin.fileno(), False)
    poller = select.poll()
    poller.register(process.stdin, select.POLLOUT)
    poller.register(process.stdout, select.POLLIN)
    clock = _ProgramClock(process.pid)
    pending_input = memoryview(stdin)
    output = bytearray()
    while clock.read_seconds() <= seconds and not cancelled.is_set():
        for descriptor, _ in poller.poll(_POLL_INTERVAL_SECONDS * 1000):
            if descriptor != process.stdout.fileno():
                try:
                    pending_input = pending_input[os.write(descriptor, pending_input[:_CHUNK_BYTES]) :]
                except BrokenPipeError:
                    pending_input = pending_input[:0]
                if not pending_input:
                    poller.unregister(descriptor)
                    process.stdin.close()
            elif chunk := os.read(descriptor, _CHUNK_BYTES):
                output += chunk
            else:  # bubblewrap holds the pipe open until it exits
                exit_code = process.wait()
                error_message = f"it exited with code {exit_code}" if exit_code else None
                return ProgramResult(output.decode(errors="replace"), error_message)
        if len(output) > MAX_OUTPUT_BYTES:
            return ProgramResult("", f"its output exceeded {MAX_OUTPUT_BYTES >> 20} MiB")
    return ProgramResult("", f"it ran for more than {seconds:g} s")


class _ProgramClock:
    """Sums a process tree's CPU time and its blocked time. Time spent waiting to be scheduled on a core is excluded."""

    def __init__(self, pid: int) -> None:
        self._pid = pid
        self._sample_time = time.monotonic()
        self._cpu_seconds = 0.0
        self._total_seconds = 0.0

    def read_seconds(self) -> float:
        """Return the accumulated time in seconds, sampling the process tree at most once per poll interval."""
        now = time.monotonic()
        if now - self._sample_time >= _POLL_INTERVAL_SECONDS:
            cpu_seconds = 0.0
            is_runnable = False
            for process in psutil.Process(self._pid).children(recursive=True):
                with suppress(psutil.Error):
                    times = process.cpu_times()
                    cpu_seconds += times.user + times.system + times.children_user + times.children_system
                    is_runnable |= process.status() == psutil.STATUS_RUNNING
            if cpu_seconds > self._cpu_seconds:
                self._total_seconds += cpu_seconds - self._cpu_seconds
            elif cpu_seconds < self._cpu_seconds or not is_runnable:  # it falls when a child exits unaccounted
                self._total_seconds += _POLL_INTERVAL_SECONDS
            self._cpu_seconds = cpu_seconds
            self._sample_time = now
        return self._total_seconds


class _RunnerPool(ThreadPoolExecutor):
    """An event loop's thread pool for `_run_process`, with one thread per usable core."""

    def __init__(self) -> None:
        super().__init__(count_usable_cores())

    async def close(self) -> None:
        """Cancel the queued programs, and wait for the running ones."""
        self.shutdown(cancel_futures=True)
