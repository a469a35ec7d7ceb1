"""The default provider: the host's programs, read-only, and a size-limited tmpfs, without a daemon or root."""

import asyncio
import os
from collections.abc import Sequence
from functools import cache
from pathlib import Path

from rollforge.errors import InputError
from rollforge.sandbox.bubblewrap import can_switch_user, require_sandbox
from rollforge.sandbox.config import SandboxConfig, is_inside
from rollforge.sandbox.mounts import PACKAGES_DIRECTORY, Mounts, build_mount_arguments, get_interpreter, list_mounts
from rollforge.sandbox.piped_process import PipedProcess
from rollforge.sandbox.providers.base import find_program
from rollforge.sandbox.providers.holder import STAGING_DIRECTORY, HolderProvider
from rollforge.sandbox.seccomp import build_seccomp_filter

_ROOT_DIRECTORY = f"{STAGING_DIRECTORY}/root"
_HOME_DIRECTORY = "/home/sandbox"
_PROGRAMS_DIRECTORY = "/opt/sandbox/bin"
_RELOCATION_DIRECTORY = "/opt/sandbox/host"
_SHARED_MEMORY_BYTES = 64 << 20
_TOOL_PATHS = ("/usr/sbin", "/sbin", "/usr/libexec", "/usr/share", "/usr/include", "/etc/alternatives")
_NETWORK_PATHS = ("/etc/resolv.conf", "/etc/ssl/certs")
_GENERATED_FILES = {
    "/etc/passwd": f"sandbox:x:1000:1000::{_HOME_DIRECTORY}:/bin/bash\n",
    "/etc/group": "sandbox:x:1000:\n",
    "/etc/hosts": "127.0.0.1 localhost sandbox\n::1 localhost\n",
}
_ENVIRONMENT_VARIABLES = {
    "PATH": f"{_PROGRAMS_DIRECTORY}:/usr/bin:/bin:/usr/sbin:/sbin",
    "HOME": _HOME_DIRECTORY,
    "USER": "sandbox",
    "LANG": "C.UTF-8",
    "PYTHONPATH": PACKAGES_DIRECTORY,
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_NUM_THREADS": "1",
}


class BubblewrapProvider(HolderProvider):
    """Isolates a sandbox with Linux namespaces."""

    def __init__(self, config: SandboxConfig) -> None:
        super().__init__(config)
        if config.has_image:
            raise InputError("Sandbox: the provider 'bubblewrap' cannot run an image. Use podman, docker or apptainer.")
        self.temporary_paths.append(_HOME_DIRECTORY)
        self._writable_paths = sorted({self.working_directory, *self.temporary_paths, *config.writable_paths})
        for path in [*self._writable_paths, *config.mounts]:
            for directory in self._writable_paths:
                # A command could replace a parent directory of the nested mount point with a link.
                if is_inside(path, directory) and (path != directory or path in config.mounts):
                    raise InputError(f"Sandbox: {path} is inside the writable directory {directory}. Use another path.")
        self._storage_by_path: dict[str, str] = {}

    async def create(self) -> None:
        """Start the holder with the sandbox's root directory in it, and create the writable directories."""
        system_arguments = await asyncio.to_thread(
            _build_system_arguments, tuple(self.config.packages), self.config.network, tuple(self._writable_paths)
        )
        arguments = system_arguments.copy()
        arguments += build_mount_arguments(Mounts(dict(self.config.mounts), masked=[]), _ROOT_DIRECTORY)
        for path in ["/proc", "/dev", *self._writable_paths]:
            arguments += ["--dir", _ROOT_DIRECTORY + path]
        await self.start_holder(arguments)
        for index, path in enumerate(self._writable_paths):
            self._storage_by_path[path] = self.create_storage_directory(str(index))
        for path, content in _GENERATED_FILES.items():
            if not any(is_inside(path, target) for target in self.config.mounts):
                file = self.get_host_path(_ROOT_DIRECTORY + path)
                file.write_text(content, encoding="utf-8")
                file.chmod(0o644)

    async def start_process(self, command: Sequence[str]) -> PipedProcess:
        """Start bubblewrap in the holder's namespaces."""
        arguments = [*self.build_enter_command(), find_program("bwrap"), "--unshare-all", "--unshare-user"]
        arguments += ["--disable-userns", "--as-pid-1", "--new-session", "--cap-drop", "ALL"]
        arguments += ["--uid", "1000", "--gid", "1000", "--hostname", "sandbox", "--chdir", "/"]
        if self.config.network:
            arguments.append("--share-net")
        arguments += ["--ro-bind", _ROOT_DIRECTORY, "/", "--proc", "/proc", "--dev", "/dev"]
        arguments += ["--size", str(_SHARED_MEMORY_BYTES), "--tmpfs", "/dev/shm", "--remount-ro", "/dev"]
        for path, storage_directory in self._storage_by_path.items():
            arguments += ["--bind", storage_directory, path]
        seccomp_filter = build_seccomp_filter()
        read_descriptor, write_descriptor = os.pipe()
        os.write(write_descriptor, seccomp_filter)
        os.close(write_descriptor)
        try:
            arguments += ["--seccomp", str(read_descriptor), *command]
            return PipedProcess(arguments, env=_ENVIRONMENT_VARIABLES, pass_fds=[read_descriptor])
        finally:
            os.close(read_descriptor)


@cache
def _build_system_arguments(packages: tuple[str, ...], network: bool, writable_paths: tuple[str, ...]) -> list[str]:
    """Return the options that mount the system's programs, Python and `packages` below the sandbox's root."""

    def relocate_path(path: str) -> str:
        """Move `path` if a writable directory would hide it, as for a Python installation in /workspace."""
        is_hidden = any(is_inside(path, directory) for directory in writable_paths)
        return _RELOCATION_DIRECTORY + path if is_hidden else path

    require_sandbox()
    mounts = list_mounts(packages, can_switch_user())
    paths = _TOOL_PATHS + _NETWORK_PATHS if network else _TOOL_PATHS
    sources = {path: Path(path) for path in paths if Path(path).exists()} | mounts.read_only
    read_only = {relocate_path(target): source for target, source in sources.items()}
    arguments = build_mount_arguments(Mounts(read_only, list(map(relocate_path, mounts.masked))), _ROOT_DIRECTORY)
    for directory in ("/etc", _PROGRAMS_DIRECTORY):
        arguments += ["--dir", _ROOT_DIRECTORY + directory]
    interpreter = relocate_path(str(get_interpreter()))
    for name in ("python", "python3"):
        arguments += ["--symlink", interpreter, f"{_ROOT_DIRECTORY}{_PROGRAMS_DIRECTORY}/{name}"]
    return arguments
