"""The run directory, which contains the complete record of a run. docs/runs.md describes its entries.

The newest checkpoint is the source of truth. It stores each log's length, to which a resumed run truncates that log.
"""

import json
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

import orjson
from filelock import FileLock, Timeout

from rollforge.errors import InputError, RollforgeError
from rollforge.images.references import save_referenced_images
from rollforge.images.store import IMAGE_STORE
from rollforge.utils.files import (
    PARTIAL_SUFFIX,
    delete_directory,
    delete_partial_files,
    dump_yaml,
    fsync_path,
    read_yaml,
    translate_write_errors,
    write_atomically,
)
from rollforge.utils.secrets import fingerprint_secrets, redact_settings, register_secrets

FORMAT_VERSION = 1
PYTHON_VERSION = f"{sys.version_info.major}.{sys.version_info.minor}"
INPUT_PREFIX = "input:"  # of the fingerprint of a file or value that the user's code refers to

# Keys of run.json. See runs/input_changes.py.
STATE_INPUTS = "state_inputs"
MODIFIED_INPUTS = "modified_inputs"

# Entries of a run directory.
METRICS = "metrics.jsonl"
EPISODES = "episodes.jsonl"
EVAL_METRICS = "eval_metrics.jsonl"
EVAL_EPISODES = "eval_episodes.jsonl"
LOGS = (METRICS, EPISODES, EVAL_METRICS, EVAL_EPISODES)
MANIFEST = "run.json"
CONFIG = "config.yaml"
SUMMARY = "summary.json"
MODEL = "model"
CHECKPOINTS = "checkpoints"
TASK_ROWS = "task_rows.jsonl"
EVAL_TASK_ROWS = "eval_task_rows.jsonl"
SUPERSEDED = "superseded"
POLICY = "policy.json"
ADAPTER = "adapter"
BEST = "best"
BEST_EVALUATION = "evaluation.json"
REFERENCE = "reference.jsonl"
SCRATCH = ".scratch"
TURN_JOURNAL = ".turn_journal"
LOCK = ".lock"
TOKENIZER = "tokenizer.json"
IMAGES = "images"
FATAL_ERROR = "fatal_error.json"
CHECKSUMS = "checksums.json"  # within best/ or a checkpoint
FQE_VALUES = "fqe_values.json"
_OVERWRITTEN_ENTRIES = (
    *(*LOGS, TASK_ROWS, EVAL_TASK_ROWS, CONFIG, SUMMARY, REFERENCE, TOKENIZER),
    *(MODEL, CHECKPOINTS, ADAPTER, BEST),
)


class RunDirectory:
    """Reads and writes the files of one run.

    `before_append`, if it is set, is called before each record is appended to one of LOGS.
    """

    def __init__(self, path: str | Path) -> None:
        self.path = Path(path)
        self.before_append: Callable[[], None] | None = None

    @property
    def is_run(self) -> bool:
        """Whether the directory contains run.json."""
        return (self.path / MANIFEST).is_file()

    @property
    def is_finished(self) -> bool:
        """Whether the directory contains summary.json."""
        return (self.path / SUMMARY).exists()

    @property
    def has_results(self) -> bool:
        """Whether a training step has finished, or an evaluation has scored an episode."""
        if self.list_checkpoints() or self.get_log_lengths()[METRICS]:
            return True
        if not self.is_finished and not self.get_log_lengths()[EPISODES]:
            return False
        is_evaluation = not is_training_run(self.read_effective_settings() or {})
        scored = (episode["reward"] is not None for episode in self.read_records(EPISODES))
        return is_evaluation and ((self.is_finished and not self.get_log_lengths()[EPISODES]) or any(scored))

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Create and lock the directory for the block, and delete the temporary files of a killed process.

        The lock is an OS file lock, so even SIGKILL releases it. Raise InputError if another process has it, or if the
        directory is not a run and has entries that a run would overwrite.
        """
        if self.is_run:
            self.read_manifest()  # checks the format
        else:
            was_started = (self.path / LOCK).exists()  # by a run that was killed while loading its model
            for name in _OVERWRITTEN_ENTRIES if was_started else (*_OVERWRITTEN_ENTRIES, SCRATCH, FATAL_ERROR):
                if (self.path / name).exists():
                    raise InputError(f"{self.path} holds {name} but is not a Rollforge run. Choose another --out.")
        lock = FileLock(self.path / LOCK, blocking=False)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except Timeout:
            raise InputError(
                f"{self.path} is in use by another process, or by a Trainer that needs close(). "
                "Wait, or choose another --out."
            ) from None
        except OSError as error:
            raise InputError(f"{self.path} cannot be used as a run directory: {error.strerror}.") from error
        try:
            if self.is_run:
                with translate_write_errors(self.path):
                    delete_partial_files(self.path / CHECKPOINTS)
                    for name in (MODEL, ADAPTER, BEST):
                        delete_partial_files(self.path, f"{name}*")
                IMAGE_STORE.add_directory(self.path / IMAGES)
            yield
        finally:
            lock.release()

    def read_manifest(self) -> dict[str, Any]:
        """Return the content of run.json. Raise InputError if this release does not support its format."""
        manifest = read_json(self.path / MANIFEST)
        if "format_version" not in manifest:
            raise InputError(f"{self.path} holds {MANIFEST} but is not a Rollforge run. Choose another directory.")
        if manifest["format_version"] != FORMAT_VERSION:
            raise InputError(
                f"{self.path} has format version {manifest['format_version']}, and this release reads version "
                f"{FORMAT_VERSION}. Upgrade Rollforge, or choose another --out."
            )
        if not isinstance(manifest.get("fingerprints"), dict):
            raise InputError(f"{self.path / MANIFEST} is damaged. Restore it, or choose another --out.")
        return manifest

    def update_manifest(self, **values: Any) -> None:
        """Merge `values` into run.json."""
        self.write_json(MANIFEST, self.read_manifest() | values)

    def read_settings(self, redact: bool = True) -> dict[str, Any] | None:
        """Return the content of config.yaml, or None if the run was stopped before writing it.

        An older release may have stored secrets there, which are hidden unless `redact` is false.
        """
        if not self.is_run:
            return None
        self.read_manifest()  # checks the format
        settings = read_yaml(self.path / CONFIG) if (self.path / CONFIG).exists() else None
        if settings and isinstance(settings, dict):
            register_secrets(settings.get("env_args"))
            return redact_settings(settings) if redact else settings
        if self.list_checkpoints() or self.is_finished or any(self.get_log_lengths().values()):
            raise InputError(
                f"{self.path / CONFIG} is damaged or missing, so the results beside it cannot be checked. "
                "Restore it, or choose another --out."
            )
        return None

    def read_effective_settings(self) -> dict[str, Any] | None:
        """Return the settings that produced the results: the copy in run.json, since config.yaml may be edited."""
        settings = self.read_settings()
        return None if settings is None else dict(self.read_manifest().get("settings", settings))

    def read_fingerprints(self) -> dict[str, str]:
        """Return the recorded fingerprints, without those of inputs that the user's code uses as mutable state."""
        manifest = self.read_manifest()
        state_names = manifest.get(STATE_INPUTS, ())
        fingerprints = {name: digest for name, digest in manifest["fingerprints"].items() if name not in state_names}
        if "settings" not in manifest and (self.path / CONFIG).exists():  # an older release stored some secrets as text
            fingerprints |= fingerprint_secrets(self.read_settings(redact=False) or {})
        return fingerprints

    def get_working_directories(self) -> list[Path]:
        """Return the candidate base directories of the relative paths in config.yaml, most likely first.

        If the run was inside the working directory, both may since have been moved or copied together.
        """
        manifest = self.read_manifest()
        directories = [Path(path) for path in manifest.get("working_directories", [])]
        relative_path = self._get_relative_path(manifest)
        if relative_path is not None and relative_path.parts:
            parent, suffix = self.path.resolve().parent, relative_path.parent.parts
            if len(suffix) < len(parent.parts) and parent.parts[len(parent.parts) - len(suffix) :] == suffix:
                directories.insert(0, Path(*parent.parts[: len(parent.parts) - len(suffix)]))
        return directories

    def _get_relative_path(self, manifest: Mapping[str, Any]) -> Path | None:
        """Return the run's path relative to its working directory, from `manifest` or an older release's `out`."""
        path = manifest.get("relative_path")
        if "settings" not in manifest:
            with suppress(InputError):
                path = (self.read_settings() or {}).get("out")
        return Path(path) if isinstance(path, str) and not Path(path).is_absolute() else None

    def write_metadata(self, settings: dict[str, Any], fingerprints: Mapping[str, str]) -> None:
        """Write run.json and config.yaml. config.yaml omits `out`, so that running a copy never modifies this run."""
        manifest: dict[str, Any] = self.read_manifest() if self.is_run else {"format_version": FORMAT_VERSION}
        path = self.path.resolve()
        working_directory = Path.cwd()
        relative_path = self._get_relative_path(manifest)
        if path.is_relative_to(working_directory) and relative_path is None:
            relative_path = path.relative_to(working_directory)
        if "out" in settings:
            settings = settings | {"out": None}
        manifest |= {
            "fingerprints": dict(fingerprints),
            "settings": settings,
            "python": PYTHON_VERSION,
            "path": str(path),
            "relative_path": relative_path and str(relative_path),
            "working_directories": [*dict.fromkeys([str(working_directory), *manifest.get("working_directories", [])])],
        }
        self.write_json(MANIFEST, manifest)
        with write_atomically(self.path / CONFIG) as temporary_path:
            temporary_path.write_text(dump_yaml(settings), encoding="utf-8")

    def supersede_entry(self, path: Path, name: str) -> Path:
        """Move `path` to superseded/`name`, with a suffix if that exists, and return its new path."""
        candidates = (self.path / SUPERSEDED / (name if index == 1 else f"{name}-{index}") for index in count(1))
        destination = next(candidate for candidate in candidates if not candidate.exists())
        with translate_write_errors(destination):
            destination.parent.mkdir(exist_ok=True)
            return path.rename(destination)

    def write_json(self, name: str, content: object) -> None:
        """Write `content` atomically to the JSON file `name`."""
        with write_atomically(self.path / name) as temporary_path:
            temporary_path.write_text(json.dumps(content, indent=2) + "\n")

    def append_records(self, log_name: str, records: Iterable[object]) -> None:
        """Append `records` to the JSONL file `log_name`."""
        with self.open_appender(log_name) as append_record:
            for record in records:
                append_record(record)

    def read_records(self, log_name: str) -> Iterator[dict[str, Any]]:
        """Yield the records of the JSONL file `log_name`, omitting a last line that a crash truncated."""
        if (self.path / log_name).exists():
            with (self.path / log_name).open("rb") as lines:
                try:
                    yield from (orjson.loads(line) for line in lines if line.endswith(b"\n"))
                except orjson.JSONDecodeError as error:
                    raise RollforgeError(f"{self.path / log_name} is damaged: {error}") from error

    @contextmanager
    def open_appender(self, log_name: str) -> Iterator[Callable[[object], None]]:
        """Yield a function that appends a record to `log_name`, and flushes it so that it survives a process crash."""

        def append_record(record: object) -> None:
            if self.before_append and log_name in LOGS:
                self.before_append()
            line = orjson.dumps(record, option=orjson.OPT_APPEND_NEWLINE)
            save_referenced_images(line, self.path / IMAGES)
            with translate_write_errors(self.path / log_name):
                file.write(line)
                file.flush()

        with translate_write_errors(self.path / log_name):
            file = (self.path / log_name).open("ab")
        try:
            yield append_record
        finally:
            with translate_write_errors(self.path / log_name):
                file.close()

    def supersede_failures(self) -> None:
        """Move the failed episodes from episodes.jsonl to superseded/, so that they are retried."""
        if not self.get_log_lengths()[EPISODES]:
            return
        with write_atomically(self.path / EPISODES) as temporary_path, temporary_path.open("wb") as output_file:
            for episode in self.read_records(EPISODES):
                if episode["reward"] is None:
                    (self.path / SUPERSEDED).mkdir(exist_ok=True)
                    self.append_records(f"{SUPERSEDED}/{EPISODES}", [episode])
                else:
                    output_file.write(orjson.dumps(episode, option=orjson.OPT_APPEND_NEWLINE))

    def get_log_lengths(self) -> dict[str, int]:
        """Return the size in bytes of each of LOGS, which is 0 for a missing file."""
        return {
            log_name: (self.path / log_name).stat().st_size if (self.path / log_name).exists() else 0
            for log_name in LOGS
        }

    def rewind_logs(self, lengths: Mapping[str, int]) -> bool:
        """Truncate each log to its size in `lengths`, and return whether any records were removed.

        The removed records and summary.json are moved to superseded/. Raise InputError if a log is already shorter.
        """
        current_lengths = self.get_log_lengths()
        for log_name, length in current_lengths.items():
            if length < lengths.get(log_name, 0):
                raise InputError(
                    f"{self.path / log_name} is shorter than at the last checkpoint. Restore it to resume."
                )
        has_moved_records = False
        if (summary := self.path / SUMMARY).exists():
            name = "summary-damaged.json"
            with suppress(RollforgeError):
                name = f"summary-step-{read_json(summary).get('steps', 0)}.json"
            with translate_write_errors(summary):
                (self.path / SUPERSEDED).mkdir(exist_ok=True)
                summary.replace(self.path / SUPERSEDED / name)
        for log_name, length in current_lengths.items():
            retained_length = lengths.get(log_name, 0)
            if length > retained_length:
                has_moved_records = True
                superseded_path = self.path / SUPERSEDED / log_name
                with translate_write_errors(superseded_path), (self.path / log_name).open("r+b") as file:
                    superseded_path.parent.mkdir(exist_ok=True)
                    with superseded_path.open("ab") as destination:
                        file.seek(retained_length)
                        shutil.copyfileobj(file, destination)
                    file.truncate(retained_length)
        return has_moved_records

    def list_checkpoints(self) -> list[Path]:
        """Return the directories of the complete checkpoints, oldest first."""
        complete_paths = [path for path in (self.path / CHECKPOINTS).glob("step-*") if path.suffix != PARTIAL_SUFFIX]
        return sorted((path for path in complete_paths if path.name[5:].isdigit()), key=get_checkpoint_step)

    def get_last_checkpoint_step(self) -> int:
        """Return the step of the newest checkpoint, or 0."""
        return max(map(get_checkpoint_step, self.list_checkpoints()), default=0)

    @contextmanager
    def create_checkpoint(self, step: int, keep_count: int) -> Iterator[Path]:
        """Yield a temporary directory, which becomes the checkpoint of `step` when the block ends.

        The logs are synced to disk first. Afterwards, all but the newest `keep_count` checkpoints are deleted.
        """
        with write_atomically(self.path / CHECKPOINTS / f"step-{step:06d}") as temporary_path:
            for log_name, length in self.get_log_lengths().items():
                if length:
                    fsync_path(self.path / log_name)
            temporary_path.mkdir(parents=True)
            yield temporary_path
        for old_checkpoint in self.list_checkpoints()[:-keep_count]:
            delete_directory(old_checkpoint)


def get_checkpoint_step(checkpoint: Path) -> int:
    """Return the step in a checkpoint directory's name."""
    return int(checkpoint.name.removeprefix("step-"))


def is_training_run(settings: Mapping[str, Any]) -> bool:
    """Return whether a run's recorded `settings` are those of training, as opposed to an evaluation."""
    return "algo" in settings


def is_control_run(settings: Mapping[str, Any]) -> bool:
    """Return whether a run's recorded `settings` are for a control policy, as opposed to a language model."""
    return "max_episode_steps" in settings


def open_run(path: str | Path) -> RunDirectory:
    """Open an existing run for reading. Raise InputError if `path` is not a run in a supported format."""
    directory = RunDirectory(Path(path).expanduser())
    if not directory.is_run:
        raise InputError(f"{path} is not a run directory: it has no {MANIFEST}.")
    directory.read_manifest()  # checks the format
    IMAGE_STORE.add_directory(directory.path / IMAGES)
    return directory


def read_json(path: Path) -> dict[str, Any]:
    """Read a JSON object from `path`. Raise RollforgeError if the file is missing or invalid."""
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, ValueError, TypeError) as error:
        raise RollforgeError(f"{path} is damaged or missing: {error}") from error
