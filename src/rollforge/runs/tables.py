"""`rollforge.load_run`, which reads the logs and settings of a run as Arrow tables."""

from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from itertools import batched
from pathlib import Path
from typing import Any

import orjson
import pyarrow as pa

from rollforge.errors import InputError, RollforgeError, suggest_closest_name
from rollforge.runs.directory import (
    EPISODES,
    EVAL_EPISODES,
    EVAL_METRICS,
    METRICS,
    SUMMARY,
    RunDirectory,
    open_run,
    read_json,
)
from rollforge.types import find_policy_turn_indices

_ROWS_PER_CHUNK = 1024  # only one chunk is in memory as Python objects
_LARGE_COLUMNS = ("messages", "sequences")
_SEQUENCES_KEY = b',"sequences":['  # the last key of an episode


def load_run(path: str | Path) -> "Run":
    """Open a run for reading. It may be of training or evaluation, of a language model or control, and still running.

    Args:
        path: The run directory.

    Raises:
        InputError: `path` is not a run directory.
    """
    return Run(open_run(path))


class Run:
    """A run's records as `pyarrow.Table`s, which have `to_pandas()` and `to_pylist()`. Each is read on first use.

    Attributes:
        path: The run directory.
        metrics: One row per logged training step.
        eval_metrics: One row per evaluation during training.
        episodes: One row per episode, with the text of its last `completion`, and a column per named reward.
        eval_episodes: The same for the validation episodes of a training run.
        settings: One row, with a column per setting. A list or a dictionary is JSON text.
        summary: The dictionary in summary.json, or None if the run is unfinished.
    """

    def __init__(self, directory: RunDirectory) -> None:
        self.path = directory.path
        self._directory = directory

    @cached_property
    def metrics(self) -> pa.Table:
        """One row per logged training step."""
        return _build_table(self._directory.read_records(METRICS))

    @cached_property
    def eval_metrics(self) -> pa.Table:
        """One row per evaluation during training."""
        return _build_table(self._directory.read_records(EVAL_METRICS))

    @cached_property
    def episodes(self) -> pa.Table:
        """One row per episode."""
        return self.read_episodes()

    @cached_property
    def eval_episodes(self) -> pa.Table:
        """One row per validation episode."""
        return self.read_episodes(held_out=True)

    @cached_property
    def settings(self) -> pa.Table:
        """One row, with a column per setting."""
        return _build_table([self._directory.read_effective_settings() or {}])

    @cached_property
    def summary(self) -> dict[str, Any] | None:
        """The content of summary.json, or None if the run is unfinished."""
        return read_json(self.path / SUMMARY) if self._directory.is_finished else None

    def read_episodes(
        self, columns: Collection[str] | None = None, steps: Collection[int] | None = None, held_out: bool = False
    ) -> pa.Table:
        """Read some columns or steps of the episodes. The file is streamed, so only the result must fit in memory.

        Args:
            columns: The columns to read. The default is all but `messages`, which is JSON text, and `sequences`, which
                has the token ids, loss masks and log-probs.
            steps: The steps to read, such as `range(90, 101)`. The default is all.
            held_out: Whether to read the validation episodes of a training run.

        Raises:
            InputError: No episode has one of `columns`.
        """
        names = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        path = self.path / (EVAL_EPISODES if held_out else EPISODES)
        available_names = set[str]()

        def iter_rows() -> Iterator[dict[str, Any]]:
            for episode in _iter_episodes(path, includes_sequences="sequences" in (names or ())):
                if steps is None or episode.get("step") in steps:
                    row = _flatten_episode(episode)
                    available_names.update(row)
                    selected_names = names or [name for name in row if name not in _LARGE_COLUMNS]
                    yield {name: row.get(name) for name in selected_names}

        table = _build_table(iter_rows())
        for name in names or ():
            if available_names and name not in available_names:
                raise InputError(f"No episode has the column '{name}'.{suggest_closest_name(name, available_names)}")
        return table


def _iter_episodes(path: Path, includes_sequences: bool) -> Iterator[dict[str, Any]]:
    """Yield the complete records in `path`. The token sequences, most of a line, are parsed only if needed."""
    if not path.exists():
        return
    with path.open("rb") as lines:
        for line_number, line in enumerate(lines, 1):
            if not line.endswith(b"\n"):  # it is still being written
                return
            end = -1 if includes_sequences else line.rfind(_SEQUENCES_KEY)
            try:
                yield orjson.loads(line[:end] + b"}" if end >= 0 and line.endswith(b"]}\n") else line)
            except orjson.JSONDecodeError as error:
                raise RollforgeError(f"{path} is damaged at line {line_number}: {error}") from error


def _flatten_episode(episode: dict[str, Any]) -> dict[str, Any]:
    """Add `completion` to `episode`, and replace its `rewards` with a column for each, named as in the metrics."""
    if "messages" in episode:
        turn_indices = find_policy_turn_indices(episode)
        episode["completion"] = episode["messages"][turn_indices[-1]].get("content") if turn_indices else None
    for name, value in episode.pop("rewards", {}).items():
        episode[f"reward/{name}"] = value
    return episode


def _build_table(rows: Iterable[dict[str, Any]]) -> pa.Table:
    """Return `rows` as a table that has every key as a column, with nulls where a row lacks it."""
    tables = []
    for chunk in batched(rows, _ROWS_PER_CHUNK):
        names = dict.fromkeys(name for row in chunk for name in row)
        tables.append(pa.table({name: _build_column(name, [row.get(name) for row in chunk]) for name in names}))
    return pa.concat_tables(tables, promote_options="permissive") if tables else pa.table({})


def _build_column(name: str, values: list[Any]) -> pa.Array:
    """Return `values` as an array. Lists and dictionaries have no fixed schema, so they become JSON text."""
    if name != "sequences" and not {list, dict}.isdisjoint(map(type, values)):
        values = [None if value is None else orjson.dumps(value, str).decode() for value in values]
    try:
        return pa.array(values)
    except OverflowError:  # an integer above 2^63, such as a seed
        return pa.array([None if value is None else str(value) for value in values])
