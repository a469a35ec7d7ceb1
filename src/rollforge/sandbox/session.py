"""The lifecycle of one sandbox: lazy start, serialized operations, recovery from a broken supervisor, and cleanup."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from rollforge.errors import EpisodeError, InputError
from rollforge.sandbox.config import SandboxConfig, is_inside, validate_list
from rollforge.sandbox.io_loop import submit_coroutine
from rollforge.sandbox.providers.base import SandboxProvider
from rollforge.sandbox.supervisor import CommandResult, Response, Supervisor, get_supervisor_command

_START_TIMEOUT_SECONDS = 120
_TRANSFER_TIMEOUT_SECONDS = 120


class SandboxSession:
    """Runs the operations of one sandbox on the I/O loop. Only the `call*` and `*_close` methods are thread-safe."""

    def __init__(self, config: SandboxConfig, provider: SandboxProvider) -> None:
        self.config = config
        self.provider = provider
        self._supervisor: Supervisor | None = None
        self._is_created = False
        self._has_started = False
        self._lock = asyncio.Lock()
        self._operations: set[asyncio.Task[Any]] = set()
        self._close_task: asyncio.Task[None] | None = None
        self._owner_pid = os.getpid()

    def call[Result](self, operation: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        """Run `operation` with exclusive use of the sandbox, and block until it returns."""
        future = submit_coroutine(self._run_operation(operation, arguments))
        try:
            return future.result()
        finally:
            future.cancel()  # if the wait was interrupted

    async def call_async[Result](self, operation: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
        """Like `call`, from any event loop."""
        return await asyncio.wrap_future(submit_coroutine(self._run_operation(operation, arguments)))

    def request_close(self) -> None:
        """Start closing the sandbox, without waiting."""
        if self._is_created and self._close_task is None and os.getpid() == self._owner_pid:
            submit_coroutine(self.close())

    async def close_async(self) -> None:
        """Close the sandbox from any event loop. Cancellation does not stop the cleanup."""
        await asyncio.shield(asyncio.wrap_future(submit_coroutine(self.close())))

    async def close(self) -> None:
        """Cancel the pending operations, and destroy the sandbox."""
        self._close_task = self._close_task or asyncio.create_task(self._destroy())
        await asyncio.shield(self._close_task)

    async def run_command(self, command: str, timeout: float) -> CommandResult:
        """Run `command` in the shell."""
        if not isinstance(command, str) or "\0" in command:
            raise ValueError("command should be a string without NUL characters.")
        supervisor = await self._get_supervisor()
        try:
            return await supervisor.run_command(command, timeout, self.config.max_output_bytes)
        finally:
            if self._close_task is None:
                await supervisor.interrupt_command()
                if supervisor.is_broken:
                    await self._stop_supervisor()

    async def call_function(self, *arguments: object, stdin: bytes | None = None, max_bytes: int = 0) -> Response:
        """Call a function of `scripts/supervisor.sh`. Raise OSError if it does not respond."""
        supervisor = await self._get_supervisor()
        try:
            async with asyncio.timeout(_TRANSFER_TIMEOUT_SECONDS):
                return await supervisor.call_function(*arguments, stdin=stdin, max_bytes=max_bytes)
        except (TimeoutError, EOFError):
            await self._stop_supervisor()
            raise OSError(f"The sandbox stopped responding in {arguments[0]}, so its processes were killed.") from None

    async def restart(self, keep: Sequence[str] | None) -> None:
        """Replace all processes, and empty the writable directories that are not in `keep`."""
        working_directory = self.provider.working_directory
        directories = list(dict.fromkeys([*self.provider.temporary_paths, *self.config.writable_paths]))
        keep = [working_directory] if keep is None else keep
        validate_list("keep", keep)
        for path in keep:
            if path not in (working_directory, *directories):
                raise InputError(
                    f"Sandbox: keep has {path!r}, which is not one of {[working_directory, *directories]}."
                )
        if working_directory != "/":
            directories.append(working_directory)
        # Clearing a directory would also remove a kept directory inside it.
        cleared = [directory for directory in directories if not any(is_inside(path, directory) for path in keep)]
        await self._stop_supervisor()
        response = await self.call_function("clear_directories", *sorted(cleared))
        if response.exit_code != 0:
            raise OSError(f"The sandbox could not clear {', '.join(cleared)}: {response.error_message}")

    async def _run_operation[Result](
        self, operation: Callable[..., Awaitable[Result]], arguments: tuple[Any, ...]
    ) -> Result:
        if self._close_task:
            raise RuntimeError("The sandbox is closed.")
        task = asyncio.current_task()
        assert task
        self._operations.add(task)
        try:
            async with self._lock:
                if not self._is_created:
                    await self._create()
                return await operation(*arguments)
        except asyncio.CancelledError:
            if self._close_task:
                raise RuntimeError("The sandbox is closed.") from None
            raise
        finally:
            self._operations.discard(task)

    async def _create(self) -> None:
        try:
            await self.provider.create()
        except BaseException:
            await self.provider.destroy()
            raise
        self._is_created = True

    async def _get_supervisor(self) -> Supervisor:
        """Return a working supervisor, and start one if necessary."""
        if self._supervisor and not self._supervisor.is_broken:
            return self._supervisor
        await self._stop_supervisor()
        supervisor = self._supervisor = Supervisor(await self.provider.start_process(get_supervisor_command()))
        try:
            async with asyncio.timeout(_START_TIMEOUT_SECONDS):
                await supervisor.start_shell(self.provider)
        except (TimeoutError, EOFError):
            # After the first start, a command may be the cause, and EpisodeError would exempt it from being scored.
            error_type = OSError if self._has_started else EpisodeError
            raise error_type(f"The sandbox did not start: {supervisor.process.read_error_message()}") from None
        self._has_started = True
        return supervisor

    async def _stop_supervisor(self) -> None:
        if self._supervisor:
            self._supervisor.is_broken = True
            await self.provider.kill_processes()
            await self._supervisor.process.close()
            self._supervisor = None

    async def _destroy(self) -> None:
        for task in self._operations:
            task.cancel()
        async with self._lock:
            await self.provider.destroy()
            if self._supervisor:
                await self._supervisor.process.close()
