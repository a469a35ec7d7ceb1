"""Builds the bubblewrap command that runs Python with no network, no environment variables and no user files."""

import os
import random
import re
import shutil
import subprocess
from collections.abc import Mapping
from functools import cache
from pathlib import Path

from rollforge.errors import InputError
from rollforge.sandbox.mounts import PACKAGES_DIRECTORY, Mounts, build_mount_arguments, get_interpreter, list_mounts

MAX_MEMORY_BYTES = 2 << 30  # of address space, for each process
MAX_PROCESSES = 8  # threads included
MAX_OUTPUT_BYTES = 8 << 20
_SCRATCH_BYTES = 64 << 20
# Recursion through functools.cache uses the C stack. Python reads the limit at start-up, so a shell sets it first.
_SET_STACK_LIMIT = ["/bin/sh", "-c", 'ulimit -S -s 262144; exec "$@"', "sh"]
_MIN_BUBBLEWRAP_VERSION = (0, 8)  # for --size and --disable-userns
_UNPRIVILEGED_USER_IDS = range(2**30, 2**31)
_ENVIRONMENT_VARIABLES = {"PATH": "/usr/bin:/bin", "HOME": "/tmp", "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

# The kernel does not limit root's process count, so root switches to a user id that nothing else runs as. The empty
# line tells the parent that the sandbox has started.
_PRELUDE = """
import _thread, os, resource, sys
_thread.stack_size(16 << 20)  # the default is the main thread's limit, which would exhaust the address space
for name, limit in (("AS", {memory}), ("NPROC", {processes}), ("FSIZE", {scratch}), ("NOFILE", 256), ("CORE", 0)):
    resource.setrlimit(getattr(resource, "RLIMIT_" + name), (limit, limit))
sys.path.append({packages_directory!r})
namespace = {{"__name__": "__main__"}}
exec(sys.argv.pop(1), namespace)
if {switches_user}:
    os.setgroups([]); os.setgid({user_id}); os.setuid({user_id})
print(flush=True)
exec(compile(sys.argv.pop(1), "<sandbox>", "exec"), namespace)
"""
_PROBE_SCRIPT = "import decimal, fractions, json; print('ready')"


def build_sandbox_command(
    script: str,
    *,
    packages: tuple[str, ...] = (),
    files: Mapping[str, Path] | None = None,
    setup: str = "",
) -> list[str]:
    """Return the command that runs the Python source `script` in the sandbox. It first prints an empty line.

    Args:
        script: Python source code, which is executed as `__main__`.
        packages: Distributions that `script` may import, with their dependencies. Missing ones are ignored.
        files: Host files to mount read-only, by their path in the sandbox.
        setup: Trusted source that runs in `script`'s namespace before privileges are dropped, to open private `files`.

    Raises:
        InputError: The sandbox does not work on this machine.
    """
    require_sandbox()
    return _build_command(script, packages, files or {}, setup)


@cache
def diagnose_sandbox() -> str | None:
    """Return why the sandbox does not work on this machine, with the remedy, or None if it works."""
    if not (bubblewrap := shutil.which("bwrap")):
        return "bubblewrap is not installed. It needs Linux; on Debian or Ubuntu, run 'apt-get install bubblewrap'"
    version_text = subprocess.run([bubblewrap, "--version"], capture_output=True, text=True, check=False).stdout.strip()
    if tuple(map(int, re.findall(r"\d+", version_text))) < _MIN_BUBBLEWRAP_VERSION:
        return (
            f"{bubblewrap} is '{version_text}', and bubblewrap 0.8 or later is required. Debian 12, Ubuntu 24.04 and "
            "conda-forge have it: put a newer bwrap first on PATH"
        )
    probe = subprocess.run(
        _build_command(_PROBE_SCRIPT, packages=(), files={}, setup=""),
        capture_output=True,
        text=True,
        env={},
        check=False,
    )
    if probe.stdout.strip() == "ready":
        return None
    cause = probe.stderr.strip()[-300:]
    if re.search(r"namespace|uid map|RTM_NEWADDR|not permitted", cause):
        return f"bubblewrap may not create namespaces here ({cause}). Allow user namespaces; see docs/sandbox.md"
    return f"{get_interpreter()} did not start under bubblewrap ({cause})"


def require_sandbox() -> None:
    """Raise InputError if the sandbox does not work on this machine."""
    if error_message := diagnose_sandbox():
        raise InputError(f"This environment runs model-written code, which needs the sandbox, but {error_message}.")


def _build_command(script: str, packages: tuple[str, ...], files: Mapping[str, Path], setup: str) -> list[str]:
    switches_user = can_switch_user()
    command = [str(shutil.which("bwrap")), "--die-with-parent", "--new-session", "--cap-drop", "ALL"]
    command += ["--unshare-ipc", "--unshare-pid", "--unshare-net", "--unshare-uts", "--unshare-cgroup-try"]
    if switches_user:  # setuid clears these capabilities
        command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID", "--cap-add", "CAP_DAC_OVERRIDE"]
    else:
        command += ["--unshare-user", "--disable-userns"]
    command += ["--proc", "/proc", "--dev", "/dev", "--remount-ro", "/dev"]
    command += ["--size", str(_SCRATCH_BYTES), "--perms", "1777", "--tmpfs", "/tmp", "--chdir", "/tmp"]
    mounts = list_mounts(packages, switches_user)
    command += build_mount_arguments(Mounts(mounts.read_only | dict(files), mounts.masked))
    for name, value in _ENVIRONMENT_VARIABLES.items():
        command += ["--setenv", name, value]
    prelude = _PRELUDE.format(
        memory=MAX_MEMORY_BYTES,
        processes=MAX_PROCESSES,
        scratch=_SCRATCH_BYTES,
        packages_directory=PACKAGES_DIRECTORY,
        switches_user=switches_user,
        user_id=choose_unprivileged_user_id(),
    )
    interpreter = [str(get_interpreter()), "-I", "-B", "-X", "utf8"]
    return [*command, "--remount-ro", "/", *_SET_STACK_LIMIT, *interpreter, "-c", prelude, setup, script]


def choose_unprivileged_user_id() -> int:
    """Return a random user id that nothing else runs as."""
    return random.SystemRandom().choice(_UNPRIVILEGED_USER_IDS)


@cache
def can_switch_user() -> bool:
    """Return whether this process is root with the unprivileged user ids mapped, unlike in a rootless container."""
    if os.getuid() != 0:
        return False
    mappings = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return any(
        start <= _UNPRIVILEGED_USER_IDS.start and _UNPRIVILEGED_USER_IDS.stop <= start + count
        for start, _, count in mappings
    )
