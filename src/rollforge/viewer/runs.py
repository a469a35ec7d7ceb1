"""Finds and reads the runs in a directory. `RunReader.resolve_contained_path` confines every read to that directory."""

import hashlib
import io
import json
import math
import os
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from stat import S_ISLNK, S_ISREG
from typing import IO, Any

from rollforge.errors import InputError, RollforgeError
from rollforge.runs.directory import (
    CONFIG,
    EPISODES,
    EVAL_EPISODES,
    EVAL_METRICS,
    FATAL_ERROR,
    LOCK,
    MANIFEST,
    METRICS,
    SUMMARY,
    RunDirectory,
    is_control_run,
    is_training_run,
    read_json,
)
from rollforge.runs.finding_format import Finding
from rollforge.runs.findings import compute_evaluation_findings, compute_training_findings
from rollforge.runs.jsonl import is_number, parse_json_line
from rollforge.runs.metrics import is_finite, read_last_lines
from rollforge.runs.seed_groups import get_experiment_settings
from rollforge.utils.console import escape_control_characters, truncate_to_line
from rollforge.utils.secrets import redact_secrets, redact_settings, register_secrets
from rollforge.viewer.downsampling import DownsampledLog

EPISODE_LOGS = {"episodes": EPISODES, "held_out": EVAL_EPISODES}
MAX_SEARCH_DEPTH = 6
MAX_DIRECTORIES = 20_000
MAX_LOADED_BYTES = 16 << 20
_WATCHED_FILES = (MANIFEST, CONFIG, SUMMARY, METRICS, EVAL_METRICS, EPISODES, EVAL_EPISODES, FATAL_ERROR)
_ALL_STEPS = -math.inf, math.inf


class RunIndex:
    """The runs in or below a directory, by name. Raises InputError if there are none."""

    def __init__(self, directory: str) -> None:
        self.root = Path(os.path.realpath(Path(directory).expanduser()))
        if not os.path.isdir(self.root):  # noqa: PTH112  # Path.is_dir raises without permission
            raise InputError(f"{directory} is not a directory. Pass a run directory, or a parent such as runs/.")
        self.name = escape_control_characters(self.root.name)
        self.by_name: dict[str, RunReader] = {}
        if not self.refresh_state():
            raise InputError(
                f"{directory} contains no run: there is no {MANIFEST} in it or up to {MAX_SEARCH_DEPTH} levels below. "
                "Symbolic links to directories are not followed."
            )

    def refresh_state(self) -> list["RunReader"]:
        """Rescan the directory, and return its runs with the most recently modified first."""
        readers_by_path = {run.path: run for run in self.by_name.values()}
        runs = [readers_by_path.get(path) or RunReader(self.root, path) for path in self._iter_run_paths()]
        for run in runs:
            run.refresh_state()
        runs.sort(key=lambda run: (-run.modified_time, run.name))
        self.by_name = {run.name: run for run in runs}
        return runs

    def _iter_run_paths(self) -> Iterator[Path]:
        for count, (directory, subdirectories, files) in enumerate(os.walk(self.root)):
            if count >= MAX_DIRECTORIES:
                raise InputError(f"{self.root} has over {MAX_DIRECTORIES:,} directories. Pass one closer to the runs.")
            path = Path(directory)
            # A run has no manifest until its model has loaded.
            is_run = MANIFEST in files or set(files) - {FATAL_ERROR} == {LOCK}
            if is_run:
                yield path
            is_leaf = is_run or len(path.parts) - len(self.root.parts) >= MAX_SEARCH_DEPTH
            subdirectories[:] = [] if is_leaf else [name for name in subdirectories if not name.startswith(".")]


class RunReader:
    """Reads one run for the viewer, and caches each result until the files that it depends on change."""

    def __init__(self, root: Path, path: Path) -> None:
        self.root = root
        self.path = path
        self.name = escape_control_characters(path.name if path == root else path.relative_to(root).as_posix())
        self.file_stats: dict[str, tuple[int, int]] = {}  # (size, mtime_ns) of each readable file
        self._cache: dict[str, tuple[object, Any]] = {}
        # By step range. It holds the full range and the latest zoom.
        self._downsampled_logs: dict[tuple[float, float], dict[str, DownsampledLog]] = {}

    def resolve_contained_path(self, name: str) -> Path | None:
        """Return the real path of the run's file `name`, or None unless it is a regular file under `root`."""
        real = Path(os.path.realpath(self.path / name))
        return real if real.is_relative_to(self.root) and os.path.isfile(real) else None  # noqa: PTH113

    def open_file(self, name: str) -> IO[bytes]:
        """Open the run's file `name` for binary reading. A missing or unreadable file reads as empty."""
        if path := self.resolve_contained_path(name):
            with suppress(OSError):
                return path.open("rb")
        return io.BytesIO()

    def refresh_state(self) -> None:
        """Update the size and modification time of each watched file."""
        self.file_stats = {}
        for name in _WATCHED_FILES:
            with suppress(OSError):
                status = os.lstat(f"{self.path}/{name}")  # faster than resolving every path, with many runs
                if S_ISLNK(status.st_mode) and (path := self.resolve_contained_path(name)):
                    status = path.stat()
                if S_ISREG(status.st_mode):
                    self.file_stats[name] = status.st_size, status.st_mtime_ns

    @property
    def modified_time(self) -> float:
        return max((time for _, time in self.file_stats.values()), default=0) / 1e9

    @property
    def settings(self) -> dict[str, Any]:
        return self._load_document(CONFIG)[0]

    @property
    def summary(self) -> dict[str, Any]:
        return self._load_document(SUMMARY)[0]

    @property
    def is_training(self) -> bool:
        return METRICS in self.file_stats or is_training_run(self.settings)

    def load_settings(self) -> None:
        """Reload the settings if they changed. Call this before reading episodes, since it registers the secrets."""
        self._load_document(CONFIG)

    def compute_findings(self) -> list[Finding]:
        """Return the run's diagnostic findings."""
        return self._get_cached_result("findings", self._compute_findings, *_WATCHED_FILES)

    def get_list_entry(self) -> dict[str, Any]:
        """Return the run's entry in the run list. Its cost does not depend on the run's length."""
        return self._get_cached_result("listed", self._build_list_entry, *_WATCHED_FILES)

    def get_details(self, span: tuple[float, float] = _ALL_STEPS) -> dict[str, Any]:
        """Return the run's curves within `span`, with its settings, summary, findings and read errors.

        Each call reads more of the metrics, until `share_read` is 1.
        """
        logs = self._read_more_metrics(span)
        error_messages = [self._load_document(name)[1] for name in (CONFIG, SUMMARY)]
        error_messages += [
            f"{name} is not shown: it is not a readable file within the directory."
            for name in self._list_unreadable_files()
        ]
        if damaged_count := sum(log.damaged_lines for log in logs):
            error_messages.append(f"Damaged lines of metrics were left out: {damaged_count:,}.")
        if counts := [f"{name} ({count:,})" for log in logs for name, count in log.not_finite.items()]:
            error_messages.append(
                f"Values that are not finite are not drawn: {truncate_to_line(', '.join(counts), 300)}."
            )
        return self.get_list_entry() | {
            "curves": {name: curve for log in logs for name, curve in log.get_curves().items()},
            "share_read": min(log.fraction_read for log in logs),
            "is_training": self.is_training,
            "is_control": is_control_run(self.settings),
            "settings": {_format_value(name): _format_value(value) for name, value in self.settings.items()},
            "summary": dict(_flatten_summary(self.summary)),
            "findings": [asdict(finding) for finding in self.compute_findings()],
            "problems": [escape_control_characters(redact_secrets(message)) for message in error_messages if message],
        }

    def _get_cached_result[Value](self, cache_key: str, read: Callable[[], Value], *files: str) -> Value:
        """Return the result of `read`, cached under `cache_key` until one of `files` changes."""
        file_stats = [self.file_stats.get(name) for name in files]
        if cache_key not in self._cache or self._cache[cache_key][0] != file_stats:
            self._cache[cache_key] = file_stats, read()
        return self._cache[cache_key][1]  # type: ignore[no-any-return]

    def _load_document(self, name: str) -> tuple[dict[str, Any], str]:
        """Return the parsed settings or summary and an error message, which is empty on success."""
        files = (MANIFEST, CONFIG) if name == CONFIG else (name,)

        def parse_document() -> tuple[dict[str, Any], str]:
            try:
                # A missing config.yaml is not skipped, since that is an error in a run that has results.
                required_files = [file for file in files if file != CONFIG or os.path.lexists(self.path / file)]
                if not all(map(self._is_loadable_document, required_files)):
                    return {}, ""
                return self._read_settings() if name == CONFIG else read_json(self.path / name), ""
            except RollforgeError as error:
                return {}, str(error)
            except (KeyError, TypeError, ValueError, RecursionError):
                return {}, f"{' or '.join(files)} is damaged."

        return self._get_cached_result(name, parse_document, *files)

    def _read_settings(self) -> dict[str, Any]:
        """Return the redacted settings. config.yaml may contain plaintext secrets, which errors may also include."""
        raw_settings = RunDirectory(self.path).read_settings(redact=False) or {}
        settings = redact_settings(raw_settings)
        register_secrets([value for name, value in raw_settings.items() if value != settings[name]])
        return settings

    def _is_loadable_document(self, name: str) -> bool:
        if self.file_stats.get(name, (0, 0))[0] > MAX_LOADED_BYTES:
            raise InputError(f"{name} is larger than the limit, 16 MiB.")
        return self.resolve_contained_path(name) is not None

    def _list_unreadable_files(self) -> list[str]:
        present = (name for name in _WATCHED_FILES if os.path.lexists(self.path / name))
        return [
            name for name in present if not (self.resolve_contained_path(name) and os.access(self.path / name, os.R_OK))
        ]

    def _read_more_metrics(self, span: tuple[float, float]) -> list[DownsampledLog]:
        """Read the next chunks of the training and validation metrics within `span`, and return both logs."""
        if span not in self._downsampled_logs:
            self._downsampled_logs = {key: logs for key, logs in self._downsampled_logs.items() if key == _ALL_STEPS}
            self._downsampled_logs[span] = {METRICS: DownsampledLog(*span), EVAL_METRICS: DownsampledLog(*span)}
        for name, log in self._downsampled_logs[span].items():
            with self.open_file(name) as file:
                log.read_next_chunk(file)
        return list(self._downsampled_logs[span].values())

    def _build_list_entry(self) -> dict[str, Any]:
        with self.open_file(METRICS) as file:
            latest_metrics = (parse_json_line(b"".join(read_last_lines(file, 1)[0])) or {}) | self.summary
        headline_names = (
            name for name in ("mean_reward", "reward", "eval_after", "loss") if is_finite(latest_metrics.get(name))
        )
        return {
            "name": self.name,
            "seed": _format_value(self.settings.get("seed")),
            "seed_group": self._compute_seed_group(),
            "step": float(latest_metrics["step"]) if is_finite(latest_metrics.get("step")) else None,
            "headline": next(([name, float(latest_metrics[name])] for name in headline_names), None),
            "is_finished": SUMMARY in self.file_stats,
            "has_fatal_error": FATAL_ERROR in self.file_stats and SUMMARY not in self.file_stats,
            "written": self.modified_time,
            "version": str(list(self.file_stats.values())),
            "logs": [log for log, name in EPISODE_LOGS.items() if self.file_stats.get(name, (0, 0))[0]],
        }

    def _compute_seed_group(self) -> str | None:
        """Return a digest that is equal for the runs that differ only in their seed, or None without settings."""
        if self.settings:
            with suppress(RollforgeError, TypeError):
                settings = get_experiment_settings(self.settings, RunDirectory(self.path).read_fingerprints())
                return hashlib.sha256(json.dumps(settings, sort_keys=True, default=str).encode()).hexdigest()[:16]
        return None

    def _compute_findings(self) -> list[Finding]:
        if self.is_training:
            return compute_training_findings(self.settings, self.open_file)
        return compute_evaluation_findings(self.settings, self.summary, self.open_file)


def _format_value(value: object) -> str:
    return escape_control_characters(
        value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str, skipkeys=True)
    )


def _flatten_summary(values: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, float | str]]:
    """Yield a ("parent/child" name, value) pair for each leaf of `values`, with secrets redacted."""
    for name, value in values.items():
        if isinstance(value, dict) and prefix.count("/") < 4:
            yield from _flatten_summary(value, f"{prefix}{name}/")
        else:
            is_exact = is_number(value) and abs(value) < 2**53  # representable as a JavaScript number
            yield (
                escape_control_characters(redact_secrets(prefix + name)),
                value if is_exact else redact_secrets(_format_value(value)),
            )
