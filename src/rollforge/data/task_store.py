"""Stores a run's tasks in its directory, serializes rows for fingerprints, and splits off held-out tasks."""

import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from itertools import compress
from typing import IO

import orjson

from rollforge.data.fields import Fields
from rollforge.data.tool_calls import try_parse_json
from rollforge.errors import InputError, RollforgeError
from rollforge.images.references import save_referenced_images
from rollforge.images.store import IMAGE_STORE
from rollforge.runs.directory import IMAGES, TASK_ROWS, RunDirectory
from rollforge.types import Row, Task
from rollforge.utils.files import fsync_path, translate_write_errors, write_atomically
from rollforge.utils.text import format_as_text, normalize_name

_ENCODER = json.JSONEncoder(default=str)  # unlike orjson, preserves large integers and NaN
_NORMALIZABLE_PREFIXES = "[{tTfF"
_LEADING_ID = re.compile(rb'\{"id": ?("(?:[^"\\]|\\.)*")')


def split_held_out(tasks: list[Task], fraction: float, seed: int) -> tuple[list[Task], list[Task]]:
    """Return the training and held-out tasks. Tasks with the same prompt are in the same split."""
    from rollforge.data.task_sampler import (  # imports NumPy, which evaluating an endpoint does not need
        compute_held_out_mask,
        hash_prompt,
    )

    is_held_out = compute_held_out_mask([hash_prompt(task.messages) for task in tasks], fraction, seed)
    return list(compress(tasks, ~is_held_out)), list(compress(tasks, is_held_out))


def serialize_row(row: Row) -> bytes:
    """Return a canonical serialization of `row` for fingerprints.

    It is the same for a CSV row, whose cells are all present and all text, as for the equivalent JSON row.
    """
    normalized_row = {
        name: value if type(value) is str and value[0] not in _NORMALIZABLE_PREFIXES else _normalize_value(value)
        for name, value in zip(_normalize_keys(*row), row.values(), strict=True)
        if value is not None and value != "" and value == value  # is_filled, inlined: a call doubles the time
    }
    try:
        return orjson.dumps(normalized_row, str, orjson.OPT_SORT_KEYS | orjson.OPT_NON_STR_KEYS)
    except TypeError:  # an integer above 2^64
        return json.dumps(normalized_row, sort_keys=True, default=str).encode()


@lru_cache(maxsize=64)
def _normalize_keys(*keys: str) -> Sequence[str]:
    """Return the normalized `keys`, or the original ones if normalizing makes two of them equal."""
    names = [normalize_name(str(key)) for key in keys]
    return names if len(set(names)) == len(names) else keys


def _normalize_value(value: object) -> object:
    """Return `value` in a form that is independent of the file format: scalars as text, and JSON text decoded."""
    if isinstance(value, int | float):
        value = format_as_text(value)
    if not isinstance(value, str):
        return value
    if value.lower() in ("true", "false"):
        return value.lower()
    return (try_parse_json(value) or value) if value[0] in "[{" else value


def store_tasks(run_directory: RunDirectory, tasks: Iterable[Task], name: str = TASK_ROWS) -> None:
    """Write `tasks` to the run directory, so that its episodes can be rescored without the original file."""
    with write_atomically(run_directory.path / name) as temporary_path, temporary_path.open("wb") as file:
        file.writelines(_serialize_task(task, run_directory) for task in tasks)


def iter_and_store_tasks(run_directory: RunDirectory, tasks: Iterable[Task]) -> Iterator[Task]:
    """Yield each task after appending it to the run directory, so the first episode does not wait for all writes.

    A run that has results resumes with the same tasks, and keeps those that are already stored.
    """
    path = run_directory.path / TASK_ROWS
    with translate_write_errors(path), path.open("a+b") as file:
        file.seek(0)
        stored_tasks = StoredTasks(file if run_directory.has_results else io.BytesIO(), str(path))
        file.truncate(stored_tasks.size)
        for task in tasks:
            if task.id not in stored_tasks:
                file.write(_serialize_task(task, run_directory))
                file.flush()
            yield task
        fsync_path(path)


def _serialize_task(task: Task, run_directory: RunDirectory) -> bytes:
    """Return the line that stores `task`, and write its images to `run_directory`."""
    row = task.original or task.row
    record = {"id": task.id, "env": task.env, "row": row, "messages": task.messages, "tools": task.tools}
    line = _ENCODER.encode(record).encode() + b"\n"
    save_referenced_images(line, run_directory.path / IMAGES)
    return line


@contextmanager
def open_stored_tasks(run_directory: RunDirectory, name: str = TASK_ROWS) -> Iterator["StoredTasks"]:
    """Yield the tasks in the run's file `name`. Raise InputError if it does not exist."""
    if not (path := run_directory.path / name).exists():
        raise InputError(f"{run_directory.path} has no {name}, so its tasks are unknown.")
    IMAGE_STORE.add_directory(run_directory.path / IMAGES)
    with path.open("rb") as file:
        yield StoredTasks(file, str(path))


class StoredTasks:
    """Looks up tasks by id, with only file offsets in memory. A last line truncated by a crash is ignored."""

    def __init__(self, file: IO[bytes], name: str) -> None:
        self._file = file
        self._name = name
        self._offsets: dict[str, int] = {}
        self.size = 0
        for line in file:
            if line.endswith(b"\n"):
                if not (id_match := _LEADING_ID.match(line)):
                    raise RollforgeError(f"{name} is damaged at line {len(self._offsets) + 1}.")
                self._offsets[orjson.loads(id_match[1])] = self.size
                self.size += len(line)

    def __contains__(self, task_id: str) -> bool:
        return task_id in self._offsets

    def __iter__(self) -> Iterator[Task]:
        return map(self.__getitem__, self._offsets)

    def __getitem__(self, task_id: str) -> Task:
        origin = f"{self._name}, task {task_id}"
        try:
            self._file.seek(self._offsets[task_id])
            record = json.loads(self._file.readline().decode())
        except (KeyError, ValueError) as error:
            raise RollforgeError(f"{origin} is damaged or missing.") from error
        return Task(task_id, record["messages"], Fields(record["row"]), origin, record["env"], record["tools"])
