"""The base of the providers without a daemon: a process that holds a sandbox's files and outlives its commands.

The holder is process 1 of a PID namespace, in a mount namespace with the host's files and a size-limited tmpfs. It
enforces the memory limit. When it exits, the kernel kills the sandbox's processes and frees the tmpfs.
"""

import os
import resource
from collections.abc import Sequence
from pathlib import Path

from rollforge.errors import EpisodeError
from rollforge.sandbox.bubblewrap import can_switch_user, choose_unprivileged_user_id
from rollforge.sandbox.config import SandboxConfig
from rollforge.sandbox.piped_process import PipedProcess
from rollforge.sandbox.providers.base import SandboxProvider, find_program
from rollforge.sandbox.scripts import read_shell_script

# Paths in the holder's mount namespace. Every Linux system has this mount point, and nothing in it is needed.
STAGING_DIRECTORY = "/dev/shm"
_STORAGE_DIRECTORY = f"{STAGING_DIRECTORY}/storage"
_HOST_PROC_DIRECTORY = f"{STAGING_DIRECTORY}/proc"


class HolderProvider(SandboxProvider):
    """A provider that starts its isolation program in the namespaces of `scripts/holder.sh`, and never as root."""

    def __init__(self, config: SandboxConfig) -> None:
        super().__init__(config)
        self.ulimit_options += f" -u {config.max_processes + 1}"  # the supervisor counts too
        self._user_id = self.choose_user_id() if can_switch_user() else None
        self._holder: PipedProcess | None = None
        self._holder_pid = 0
        self._is_kill_pending = False

    def choose_user_id(self) -> int:
        """Return the host's user id that commands run as if this process is root."""
        return choose_unprivileged_user_id()

    async def start_holder(self, mount_arguments: Sequence[str]) -> None:
        """Start the holder, with further mounts given as options of bubblewrap."""
        command = [find_program("bwrap"), "--unshare-pid", "--as-pid-1"]
        if self._user_id is None:
            command.append("--unshare-user")
        command += ["--dev-bind", "/", "/", "--proc", "/proc", "--tmpfs", STAGING_DIRECTORY]
        command += ["--bind", "/proc", _HOST_PROC_DIRECTORY]
        command += ["--size", str(self.config.max_disk_bytes), "--tmpfs", _STORAGE_DIRECTORY, *mount_arguments]
        command += [find_program("bash"), "--norc", "-c", read_shell_script("holder"), "holder"]
        command += [str(self.config.max_memory_bytes // 1024), str(resource.getpagesize() // 1024)]
        self._holder = PipedProcess([*command, _HOST_PROC_DIRECTORY], env={})
        try:
            self._holder_pid = int(await self._holder.read_stdout())
        except EOFError:
            raise EpisodeError(f"The sandbox did not start: {self._holder.read_error_message()}") from None

    def get_host_path(self, path: str) -> Path:
        """Return the path by which this process reaches the holder's `path`. It must not contain a command's files."""
        return Path(f"/proc/{self._holder_pid}/root{path}")

    def create_storage_directory(self, name: str) -> str:
        """Create a directory that commands can write, in the size-limited tmpfs. Return its path for the holder."""
        path = f"{_STORAGE_DIRECTORY}/{name}"
        self.get_host_path(path).mkdir()
        if self._user_id is not None:
            os.chown(self.get_host_path(path), self._user_id, self._user_id)
        return path

    def build_enter_command(self) -> list[str]:
        """Return the prefix that runs a command in the holder's namespaces, without privileges."""
        command = [find_program("nsenter"), "--target", str(self._holder_pid), "--mount", "--pid"]
        if self._user_id is None:
            return [*command, "--user", "--preserve-credentials"]
        return [*command, "--setuid", str(self._user_id), "--setgid", str(self._user_id)]

    async def kill_processes(self) -> None:
        """Have the holder kill all other processes in its PID namespace."""
        assert self._holder
        try:
            if not self._is_kill_pending:  # after a cancellation, the previous request's response is still unread
                self._is_kill_pending = True
                await self._holder.write(b"kill\n")
            await self._holder.read_stdout()
            self._is_kill_pending = False
        except EOFError:
            raise EpisodeError("The sandbox was killed from outside, and its files are lost.") from None

    async def destroy(self) -> None:
        """End the holder."""
        if holder := self._holder:
            self._holder = None
            await holder.request_exit()
