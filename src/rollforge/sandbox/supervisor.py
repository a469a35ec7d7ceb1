"""The host's side of the protocol of `scripts/supervisor.sh`, which runs commands in a persistent shell."""

import asyncio
import re
import secrets
import shlex
import string
from dataclasses import dataclass
from functools import cache

from rollforge.sandbox.piped_process import PipedProcess
from rollforge.sandbox.providers.base import SandboxProvider
from rollforge.sandbox.scripts import read_shell_script

_KILLED_EXIT_CODE = 137
_MIN_CHECK_SECONDS = 0.01
_MAX_CHECK_SECONDS = 0.5
_INTERRUPT_TIMEOUT_SECONDS = 10
_MAX_DISCARDED_BYTES = 64 << 20  # a command that exceeds max_output_bytes by this much is killed
_MAX_MARKER_BYTES = 64
_MAX_ERROR_BYTES = 4096


@dataclass(frozen=True)
class CommandResult:
    """The outcome of `Sandbox.exec`.

    Attributes:
        output: stdout and stderr, interleaved and decoded as UTF-8. Invalid bytes become U+FFFD.
        exit_code: The command's exit code, which is 137 if it was killed.
        timed_out: Whether the command was killed at its timeout.
        truncated: Whether the middle of the output was omitted.
    """

    output: str
    exit_code: int
    timed_out: bool = False
    truncated: bool = False

    def __str__(self) -> str:
        if self.exit_code == 0:
            return self.output
        separator = "\n" if self.output and not self.output.endswith("\n") else ""
        return self.output + separator + ("[timed out]" if self.timed_out else f"[exit code {self.exit_code}]")


@dataclass(frozen=True)
class Response:
    """The stdout, the exit code and the stderr of a function of the supervisor."""

    data: bytes
    exit_code: int
    error_message: str


class _OutputBuffer:
    """Retains the first and the last bytes of an output, `max_bytes` in total."""

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._data = bytearray()
        self.discarded_bytes = 0

    def append(self, data: bytes) -> None:
        self._data += data
        if (excess_bytes := len(self._data) - self._max_bytes) > 0:
            middle = self._max_bytes // 2
            del self._data[middle : middle + excess_bytes]
            self.discarded_bytes += excess_bytes

    def decode(self) -> str:
        middle = self._max_bytes // 2
        notice = f"\n[{self.discarded_bytes} bytes omitted]\n".encode() if self.discarded_bytes else b""
        return (self._data[:middle] + notice + self._data[middle:]).decode(errors="replace")


@cache
def get_supervisor_command() -> list[str]:
    """Return the command that a provider runs as process 1 of the sandbox."""
    source = read_shell_script("supervisor")
    # Bash lists variable names without a subprocess only by prefix.
    variable_names = " ".join(f'"${{!{prefix}@}}"' for prefix in string.ascii_letters + "_")
    return ["bash", "--norc", "--noprofile", "-c", source.replace("@VARIABLE_NAMES@", variable_names)]


class Supervisor:
    """Sends requests to one supervisor process.

    Attributes:
        process: The provider's process, whose pipes lead to the supervisor.
        is_broken: Whether the supervisor has exited or is in an unknown state, and must be replaced.
    """

    def __init__(self, process: PipedProcess) -> None:
        self.process = process
        self.is_broken = True
        self._token = secrets.token_hex(8)
        self._marker_pattern = re.compile(rb"\x1e%b:(\d{1,12}):(\d{1,3})\x1e" % self._token.encode())
        self._request_index = 0
        self._unparsed_output = b""
        self._is_command_running = False

    async def start_shell(self, provider: SandboxProvider) -> None:
        """Wait for the supervisor to start, and start its shell. Raise EOFError if it exits instead."""
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in provider.config.env.items())
        directories = [*provider.temporary_paths, *provider.config.writable_paths]
        await self._send_request(
            "configure", self._token, provider.working_directory, provider.ulimit_options, exports, *directories
        )
        greeting = b""
        while not greeting.endswith(b"ready\n"):
            greeting += await self.process.read_stdout()
        while await self._read_output(_OutputBuffer(0)) is None:  # discard the provider's warnings
            pass
        self.is_broken = False

    async def run_command(self, command: str, timeout: float, max_output_bytes: int) -> CommandResult:
        """Run `command` in the shell. If this is cancelled, the caller must call `interrupt_command`."""
        output = _OutputBuffer(max_output_bytes)
        self._request_index += 1
        exit_code = None
        timed_out = False
        try:
            async with asyncio.timeout(timeout):
                await self._send_request("run_command", self._request_index, command)
                self._is_command_running = True
                exit_code = await self._wait_for_command(output)
        except TimeoutError:
            timed_out = True
        except EOFError:
            self.is_broken = True
        if exit_code is None:
            await self.interrupt_command(output)
            exit_code = _KILLED_EXIT_CODE
        return CommandResult(output.decode(), exit_code, timed_out=timed_out, truncated=output.discarded_bytes > 0)

    async def interrupt_command(self, output: _OutputBuffer | None = None) -> None:
        """Kill the running command, if there is one, and append the rest of its output to `output`."""
        if self.is_broken or not self._is_command_running:
            return
        try:
            async with asyncio.timeout(_INTERRUPT_TIMEOUT_SECONDS):
                self._request_index += 1  # the command's own marker must not end the wait
                await self._send_request("interrupt_command", self._request_index)
                while await self._read_output(output or _OutputBuffer(0)) is None:
                    pass
        except (TimeoutError, EOFError):
            self.is_broken = True

    async def call_function(self, *arguments: object, stdin: bytes | None = None, max_bytes: int = 0) -> Response:
        """Call a function of the supervisor. Raise EOFError if it exits, or sends more than `max_bytes` of data."""
        self._request_index += 1
        if stdin is not None:
            arguments = ("receive", len(stdin), *arguments)
        await self._send_request("respond", self._request_index, *arguments)
        self.is_broken = True  # until the response is complete
        await self.process.write(stdin or b"")
        data = bytearray()
        while len(data) <= max_bytes + _MAX_ERROR_BYTES:
            data += await self.process.read_stdout()
            marker = self._marker_pattern.search(data, max(len(data) - _MAX_ERROR_BYTES, 0))
            if marker and data.endswith(b"\x1e\x1e", marker.end()):
                self.is_broken = False
                error_message = data[marker.end() : -2].decode(errors="replace")
                return Response(bytes(data[: marker.start()]), int(marker[2]), error_message)
        raise EOFError("the response is malformed")

    async def _send_request(self, *arguments: object) -> None:
        was_broken = self.is_broken
        self.is_broken = True  # if only a part is written
        await self.process.write(shlex.join(map(str, arguments)).encode(errors="replace") + b"\0")
        self.is_broken = was_broken

    async def _wait_for_command(self, output: _OutputBuffer) -> int | None:
        """Return the running command's exit code, or None once its output is too long to keep reading."""
        loop = asyncio.get_running_loop()
        check_seconds = _MIN_CHECK_SECONDS
        check_time = loop.time() + check_seconds
        while output.discarded_bytes <= _MAX_DISCARDED_BYTES:
            try:
                async with asyncio.timeout_at(check_time):
                    if (exit_code := await self._read_output(output)) is not None:
                        return exit_code
            except TimeoutError:  # a shell that has exited writes no marker
                await self._send_request("check_shell", self._request_index)
                check_seconds = min(2 * check_seconds, _MAX_CHECK_SECONDS)
                check_time = loop.time() + check_seconds
        return None

    async def _read_output(self, output: _OutputBuffer) -> int | None:
        """Move one chunk to `output`, and return the exit code if it has the current request's marker."""
        data = self._unparsed_output + await self.process.read_stderr()
        while marker := self._marker_pattern.search(data):
            output.append(data[: marker.start()])
            data = data[marker.end() :]
            if int(marker[1]) == self._request_index:
                self._unparsed_output = data
                self._is_command_running = False
                return int(marker[2])
        marker_start = data.rfind(b"\x1e", -_MAX_MARKER_BYTES)  # the chunk may end inside a marker
        parsed_bytes = len(data) if marker_start < 0 else marker_start
        output.append(data[:parsed_bytes])
        self._unparsed_output = data[parsed_bytes:]
        return None
