"""A child process whose pipes are read only on demand, so that unread output blocks its writer."""

import asyncio
import os
import signal
import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

_CHUNK_BYTES = 1 << 16
_MAX_POLL_SECONDS = 0.05
_EXIT_TIMEOUT_SECONDS = 60


class PipedProcess:
    """Starts `command` in a new session, with non-blocking pipes. `env` of None inherits the variables."""

    def __init__(self, command: Sequence[str], env: Mapping[str, str] | None, pass_fds: Sequence[int] = ()) -> None:
        pipe = subprocess.PIPE
        self._process = subprocess.Popen(
            command,
            stdin=pipe,
            stdout=pipe,
            stderr=pipe,
            env=env,
            cwd="/",
            start_new_session=True,
            bufsize=0,
            pass_fds=pass_fds,
        )
        assert self._process.stdin and self._process.stdout and self._process.stderr
        self.pid = self._process.pid
        self._stdin = self._process.stdin
        self._stdout = self._process.stdout
        self._stderr = self._process.stderr
        for stream in (self._stdin, self._stdout, self._stderr):
            os.set_blocking(stream.fileno(), False)
        os.fchmod(self._stderr.fileno(), 0o622)  # a command may run as another user, and reopen /dev/stderr

    async def write(self, data: bytes) -> None:
        """Write `data` to stdin. Raise EOFError if the process has closed it."""
        loop = asyncio.get_running_loop()
        remaining = memoryview(data)
        while remaining:
            try:
                remaining = remaining[os.write(self._stdin.fileno(), remaining) :]
            except BlockingIOError:
                await _wait_until_ready(self._stdin.fileno(), loop.add_writer, loop.remove_writer)
            except BrokenPipeError:
                raise EOFError("the process closed its stdin") from None

    async def read_stdout(self) -> bytes:
        """Return the next chunk of stdout. Raise EOFError at its end."""
        return await _read_chunk(self._stdout.fileno())

    async def read_stderr(self) -> bytes:
        """Return the next chunk of stderr. Raise EOFError at its end."""
        return await _read_chunk(self._stderr.fileno())

    def read_error_message(self) -> str:
        """Return the end of the unread stderr, without waiting."""
        return (self._stderr.read(_CHUNK_BYTES) or b"").decode(errors="replace").strip()[-1000:] or "no error message"

    async def request_exit(self) -> None:
        """Write the line "exit" and call `close`. A forked child of this process could keep stdin open."""
        with suppress(EOFError):
            await self.write(b"exit\n")
        await self.close()

    async def close(self) -> None:
        """Close the pipes and wait for the process to exit. After a timeout, kill its process group."""
        for stream in (self._stdin, self._stdout, self._stderr):
            stream.close()
        loop = asyncio.get_running_loop()
        start_time = loop.time()
        while self._process.poll() is None:
            elapsed_seconds = loop.time() - start_time
            if elapsed_seconds > _EXIT_TIMEOUT_SECONDS:
                self.kill()
            await asyncio.sleep(min(max(elapsed_seconds / 4, 0.001), _MAX_POLL_SECONDS))

    def kill(self) -> None:
        """Kill the process group."""
        if self._process.returncode is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signal.SIGKILL)


async def _read_chunk(descriptor: int) -> bytes:
    loop = asyncio.get_running_loop()
    await _wait_until_ready(descriptor, loop.add_reader, loop.remove_reader)  # which also lets other sandboxes run
    if chunk := os.read(descriptor, _CHUNK_BYTES):
        return chunk
    raise EOFError("the process closed its output")


async def _wait_until_ready(
    descriptor: int, add_callback: Callable[..., Any], remove_callback: Callable[..., Any]
) -> None:
    ready = asyncio.Event()
    add_callback(descriptor, ready.set)
    try:
        await ready.wait()
    finally:
        remove_callback(descriptor)
