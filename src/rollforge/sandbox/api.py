"""The public `Sandbox` class: a synchronous and an asynchronous interface to one sandbox session."""

import os
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Self

from rollforge.sandbox import transfer
from rollforge.sandbox.config import SandboxConfig, validate_positive_number
from rollforge.sandbox.io_loop import submit_coroutine
from rollforge.sandbox.providers.registry import create_provider
from rollforge.sandbox.session import SandboxSession
from rollforge.sandbox.supervisor import CommandResult
from rollforge.utils.resource_scope import register_resource

type HostPath = str | os.PathLike[str]


class Sandbox:
    """An isolated file system and a persistent bash shell, for commands that a model writes.

    It starts on first use. One that an environment creates during an episode is closed when the episode ends; otherwise
    call `close`, or use `with` or `async with`. Each method has a coroutine counterpart with the suffix `_async`, such
    as `exec_async`. Calls on one sandbox run one at a time. A relative path is relative to `working_directory`.

    Args:
        image: A local container image, or for Apptainer a `.sif` file or a directory. It must contain bash.
        dockerfile: A Dockerfile to build, with its directory as the context. The image is cached by content.
        provider: "bubblewrap", "podman", "docker", "apptainer", or a name in the entry point group
            `rollforge.sandbox_providers`. The default is bubblewrap, or with an image the first installed of the rest.
        working_directory: The shell's initial directory, which is writable. The default is the image's, or /workspace.
        writable_paths: Further writable directories, such as /tests and /logs. /tmp is always writable.
        mounts: Host files or directories to mount read-only, by their path in the sandbox.
        packages: Installed Python distributions that `python` can import, with their dependencies. Not for images.
        env: Environment variables to set. None of the caller's are passed.
        network: Whether commands can reach the network. Otherwise they have only a private loopback interface.
        timeout: The default time limit of a command, in seconds.
        max_memory_bytes: The memory limit of all processes together.
        max_processes: The limit on processes and threads.
        max_disk_bytes: The size limit of all written files together.
        max_output_bytes: The limit on a command's returned output. The middle of a longer one is omitted.

    Raises:
        InputError: An argument is invalid. On first use, also if the provider does not work on this machine.
    """

    def __init__(
        self,
        *,
        image: str | None = None,
        dockerfile: HostPath | None = None,
        provider: str | None = None,
        working_directory: str | None = None,
        writable_paths: Sequence[str] = (),
        mounts: Mapping[str, HostPath] | None = None,
        packages: Sequence[str] = (),
        env: Mapping[str, str] | None = None,
        network: bool = False,
        timeout: float = 60,
        max_memory_bytes: int = 2 << 30,
        max_processes: int = 256,
        max_disk_bytes: int = 1 << 30,
        max_output_bytes: int = 1 << 20,
    ) -> None:
        config = SandboxConfig(
            image=image,
            dockerfile=None if dockerfile is None else Path(dockerfile).absolute(),
            working_directory=working_directory,
            writable_paths=writable_paths,
            mounts={target: Path(source).absolute() for target, source in (mounts or {}).items()},
            packages=packages,
            env=dict(env or {}),
            network=network,
            timeout=timeout,
            max_memory_bytes=max_memory_bytes,
            max_processes=max_processes,
            max_disk_bytes=max_disk_bytes,
            max_output_bytes=max_output_bytes,
        )
        self._session = SandboxSession(config, create_provider(provider, config))
        register_resource(self._session.close_async)
        weakref.finalize(self, self._session.request_close).atexit = False  # at exit, the pipes close

    def exec(self, command: str, *, timeout: float | None = None) -> CommandResult:
        """Run `command` in the shell, with an empty stdin.

        The current directory, variables, functions and background jobs persist, also after `exit`. A timeout kills the
        processes that the command started, and restores the shell's state from before it.

        Returns:
            The result, with `output` (stdout and stderr, interleaved), `exit_code`, `timed_out` and `truncated`.
            `str(result)` is the output followed by any failure, which suits a tool's return value.
        """
        return self._session.call(self._session.run_command, command, self._resolve_timeout(timeout))

    def read_file(self, path: str, *, max_bytes: int = transfer.MAX_TRANSFER_BYTES) -> bytes:
        """Return the content of the regular file `path`. Raise OSError if it is missing or exceeds `max_bytes`."""
        return self._session.call(transfer.read_file, self._session, path, max_bytes)

    def write_file(self, path: str, content: str | bytes) -> None:
        """Write `content` to the file `path`, and create its parent directories. Raise OSError on failure."""
        self._session.call(transfer.write_file, self._session, path, content)

    def upload(self, source: HostPath, destination: str) -> None:
        """Copy the host's file `source` to the path `destination`, or the content of a directory into it."""
        self._session.call(transfer.upload, self._session, Path(source), destination)

    def download(self, source: str, destination: HostPath, *, max_bytes: int = transfer.MAX_TRANSFER_BYTES) -> None:
        """Copy the file `source` to the host's path `destination`, or the content of a directory into it.

        Symbolic links and special files in a directory are skipped. More than `max_bytes` raises OSError.
        """
        self._session.call(transfer.download, self._session, source, Path(destination), max_bytes)

    def restart(self, *, keep: Sequence[str] | None = None) -> None:
        """Kill every process, empty the writable directories except `keep`, and start a shell with the initial state.

        Call this before grading. `keep` defaults to the working directory. With an image, the files outside /tmp and
        `writable_paths` are kept too, including any that a command changed.
        """
        self._session.call(self._session.restart, keep)

    def close(self) -> None:
        """Kill every process and delete the files. Further calls, except of `close`, raise RuntimeError."""
        submit_coroutine(self._session.close()).result()

    async def exec_async(self, command: str, *, timeout: float | None = None) -> CommandResult:
        """Like `exec`. Cancellation kills the command as a timeout does."""
        return await self._session.call_async(self._session.run_command, command, self._resolve_timeout(timeout))

    async def read_file_async(self, path: str, *, max_bytes: int = transfer.MAX_TRANSFER_BYTES) -> bytes:
        """Like `read_file`."""
        return await self._session.call_async(transfer.read_file, self._session, path, max_bytes)

    async def write_file_async(self, path: str, content: str | bytes) -> None:
        """Like `write_file`."""
        await self._session.call_async(transfer.write_file, self._session, path, content)

    async def upload_async(self, source: HostPath, destination: str) -> None:
        """Like `upload`."""
        await self._session.call_async(transfer.upload, self._session, Path(source), destination)

    async def download_async(
        self, source: str, destination: HostPath, *, max_bytes: int = transfer.MAX_TRANSFER_BYTES
    ) -> None:
        """Like `download`."""
        await self._session.call_async(transfer.download, self._session, source, Path(destination), max_bytes)

    async def restart_async(self, *, keep: Sequence[str] | None = None) -> None:
        """Like `restart`."""
        await self._session.call_async(self._session.restart, keep)

    async def close_async(self) -> None:
        """Like `close`."""
        await self._session.close_async()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception_info: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception_info: object) -> None:
        await self.close_async()

    def _resolve_timeout(self, timeout: float | None) -> float:
        if timeout is None:
            return self._session.config.timeout
        validate_positive_number("timeout", timeout)
        return timeout
