"""The interface between a `Sandbox` and the program that isolates it."""

import shutil
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path

from rollforge.errors import InputError
from rollforge.sandbox.config import DEFAULT_WORKING_DIRECTORY, SandboxConfig
from rollforge.sandbox.piped_process import PipedProcess


class SandboxProvider(ABC):
    """Owns the files and the processes of one sandbox. The shell and file transfer are built on `start_process`.

    The methods run on an event loop that all sandboxes share, so they must not block. The sandbox must also be
    destroyed if this process is killed.

    Attributes:
        config: The arguments of `Sandbox`.
        working_directory: The shell's initial directory. `create` may change it to the image's.
        temporary_paths: The writable directories that `Sandbox.restart` empties, in addition to `writable_paths`.
        ulimit_options: The limits that the shell sets, as options of bash's `ulimit`.
    """

    def __init__(self, config: SandboxConfig) -> None:
        self.config = config
        self.working_directory = config.working_directory or DEFAULT_WORKING_DIRECTORY
        self.temporary_paths = ["/tmp"]
        self.ulimit_options = f"-c 0 -d {config.max_memory_bytes // 1024} -f {config.max_disk_bytes // 1024}"

    @abstractmethod
    async def create(self) -> None:
        """Create the file system. Raise InputError if the provider cannot work, and EpisodeError if it may later."""

    @abstractmethod
    async def start_process(self, command: Sequence[str]) -> PipedProcess:
        """Start `command` as process 1 of a new PID namespace with an empty /dev/shm. It is the same in every call."""

    @abstractmethod
    async def kill_processes(self) -> None:
        """Kill every process in the sandbox and wait for them to exit. The files are kept."""

    @abstractmethod
    async def destroy(self) -> None:
        """Kill every process and delete the files. This is also called if `create` failed or was never called."""


def find_program(name: str) -> str:
    """Return the absolute path of the program `name`. Raise InputError if it is not installed."""
    if path := shutil.which(name):
        return str(Path(path).absolute())
    raise InputError(f"The sandbox needs the program {name}, which is not on PATH.")
