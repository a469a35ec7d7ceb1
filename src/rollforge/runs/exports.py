"""Writes a run's final model, and verifies the exported files of a finished run."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollforge.errors import RollforgeError
from rollforge.runs.directory import MODEL, SUMMARY, RunDirectory, read_json
from rollforge.utils.checksums import compute_checksums, find_checksum_mismatch
from rollforge.utils.files import write_atomically
from rollforge.utils.progress import Progress


def write_exports(directory: RunDirectory, writers: Mapping[str, Callable[[Path], object]]) -> None:
    """Write each subdirectory of `directory` that is a key of `writers`, replacing it, and record the checksums."""
    for name in directory.read_manifest().get("exports", {}):
        if (directory.path / name).exists() and _find_export_corruption(directory, name):
            directory.supersede_entry(directory.path / name, f"modified-{name}")  # it may be the user's own edit
    directory.update_manifest(exports={})
    checksums = {}
    for name, write in writers.items():
        with write_atomically(directory.path / name) as temporary_path:
            write(temporary_path)
            checksums[name] = compute_checksums(temporary_path)
    directory.update_manifest(exports=checksums)


def is_run_complete(directory: RunDirectory, steps: int, export_names: Sequence[str], progress: Progress) -> bool:
    """Return whether the run has finished `steps` steps, and its exported subdirectories are intact."""
    finished_steps = None
    with suppress(RollforgeError):  # the summary is missing or damaged, and is written again
        finished_steps = read_json(directory.path / SUMMARY).get("steps")
    if finished_steps != steps:
        return False
    for name in export_names:
        if damage := _find_export_corruption(directory, name):
            progress.log_warning(
                f"{directory.path / name} is exported again from the last checkpoint, because {damage}."
            )
            return False
    progress.log_info(f"This run has already taken its {steps} steps.")
    return True


def read_summary(directory: RunDirectory) -> dict[str, Any]:
    """Return the training summary in `directory`, with its paths updated in case the run was copied or moved."""
    return read_json(directory.path / SUMMARY) | {"out": str(directory.path), "model": str(directory.path / MODEL)}


def _find_export_corruption(directory: RunDirectory, name: str) -> str | None:
    if not (directory.path / name).is_dir():
        return "it is missing"
    return find_checksum_mismatch(directory.path / name, directory.read_manifest().get("exports", {}).get(name))
