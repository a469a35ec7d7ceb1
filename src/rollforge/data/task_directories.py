"""Lists Harbor task directories as rows. A row has only the path, so it never contains the tests or the solution."""

from collections.abc import Iterator
from pathlib import Path

from rollforge.data.fields import Fields
from rollforge.errors import InputError

FILES_DIGEST_FIELD = "task_files_digest"  # `prepare` sets it, and the fingerprint of the tasks includes it


def read_task_directories(source: str) -> Iterator[tuple[str, Fields]]:
    """Yield the location and the row of the task in the directory `source`, or of each task below it."""
    root = Path(source).resolve()
    directories = sorted(_find_task_directories(root, set()))
    if not directories:
        raise InputError(f"{source} is a directory without a Harbor task (a task.toml). Give a task or a file of rows.")
    for directory in directories:
        task_id = root.name if directory == root else directory.relative_to(root).as_posix()
        yield str(directory), Fields({"id": task_id, "env": "harbor", "task_directory": str(directory)})


def _find_task_directories(directory: Path, ancestors: set[Path]) -> Iterator[Path]:
    """Yield incomplete tasks too, so that they are rejected instead of skipped."""
    if any((directory / name).exists() for name in ("task.toml", "instruction.md", "tests/test.sh")):
        yield directory
    elif directory.resolve() not in ancestors:  # a symbolic link may form a cycle
        for child in directory.iterdir():
            if child.is_dir() and not child.name.startswith("."):
                yield from _find_task_directories(child, ancestors | {directory.resolve()})
