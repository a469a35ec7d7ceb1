"""Loads the task that a row refers to: a Harbor directory, a generated task or a SWE instance."""

import sys
from pathlib import Path

from rollforge.envs.builtin.harbor.files import FileTree, read_tree
from rollforge.envs.builtin.harbor.generated import generate_task
from rollforge.envs.builtin.harbor.harbor_format import load_harbor_task
from rollforge.envs.builtin.harbor.swe_format import load_swe_task
from rollforge.envs.builtin.harbor.task import TaskOptions, TerminalTask
from rollforge.errors import InputError
from rollforge.types import Row

# The host directories that bubblewrap may mount.
_MOUNTED_DIRECTORIES = [
    *(Path("/usr", name) for name in ("bin", "sbin", "lib", "lib64", "libexec", "share", "include")),
    *(Path(sys.base_prefix, name).resolve() for name in ("lib", "lib64")),
]


def load_task(row: Row, options: TaskOptions) -> TerminalTask:
    """Return the task of `row`. Raise InputError if it is invalid, or cannot be run as it is defined."""
    if row.get("task_directory"):
        directory = Path(row["task_directory"]).resolve()
        return load_harbor_task(_read_task_directory(directory), directory, options)
    if row.get("generated_task"):
        return load_harbor_task(generate_task(str(row["generated_task"])), None, options)
    if row.get("FAIL_TO_PASS") is not None:
        return load_swe_task(row, options)
    raise InputError(
        "it has neither 'task_directory' nor 'FAIL_TO_PASS'. Give --tasks a Harbor task, a directory of them, or a "
        "file of SWE rows."
    )


def _read_task_directory(directory: Path) -> FileTree:
    if not (directory / "task.toml").is_file():
        raise InputError(f"{directory} has no task.toml.")
    if any(map(directory.is_relative_to, _MOUNTED_DIRECTORIES)):
        raise InputError(f"{directory} is in a system directory, where the agent could read the tests. Move it.")
    return read_tree(directory)
