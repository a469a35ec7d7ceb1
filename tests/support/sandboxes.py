"""Helpers for the tests of `Sandbox`: process lookup, a minimal root file system, and running as another user."""

import os
import re
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager
from pathlib import Path

import psutil

import rollforge
from rollforge.sandbox.mounts import get_interpreter

IMAGE_PROGRAMS = ("bash", "cat", "chmod", "find", "head", "ls", "mkdir", "rm", "sleep", "tar", "xargs")
NOBODY_ID = 65534


def make_sleep_command():
    """Return a `sleep` command with a unique argument, by which `find_processes` identifies it."""
    return f"sleep 600.{secrets.randbelow(10**9)}"


def find_processes(command):
    """Return the host's live processes whose command line is `command`."""
    return [process for process in psutil.process_iter(["cmdline"]) if process.info["cmdline"] == command.split()]


def create_root_directory(directory):
    """Fill `directory` with IMAGE_PROGRAMS and their libraries, copied from the host."""
    for name in ("bin", "dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (directory / name).mkdir(parents=True)
    programs = [shutil.which(name) for name in IMAGE_PROGRAMS]
    for program in programs:
        shutil.copy(program, directory / "bin")
    libraries = subprocess.run(["ldd", *programs], capture_output=True, text=True, check=True).stdout
    for library in set(re.findall(r"/(\S+) \(0x", libraries)):
        (directory / library).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(f"/{library}", directory / library)
    (directory / "bin/sh").symlink_to("bash")


@contextmanager
def start_unprivileged_python(source):
    """Yield a Python process that runs `source` and is not root. It can import Rollforge and the standard library."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        Path(directory).chmod(0o755)
        package = Path(rollforge.__file__).parent
        for name in ("sandbox", "utils"):
            shutil.copytree(package / name, Path(directory, "rollforge", name))
        for path in package.glob("*.py"):
            shutil.copy(path, Path(directory, "rollforge"))
        identity = {"user": NOBODY_ID, "group": NOBODY_ID, "extra_groups": []} if os.getuid() == 0 else {}
        command = [get_interpreter(), "-c", source]
        with subprocess.Popen(command, cwd=directory, stdout=subprocess.PIPE, text=True, **identity) as process:
            try:
                yield process
            finally:
                process.kill()
