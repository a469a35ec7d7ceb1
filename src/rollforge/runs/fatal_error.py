"""Records the exception that ended a run in its directory, where the viewer reads it."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from rollforge.errors import InputError, RollforgeError
from rollforge.runs.directory import FATAL_ERROR, SUMMARY, RunDirectory
from rollforge.utils.secrets import redact_secrets

_MAX_MESSAGE_LENGTH = 100_000


@contextmanager
def record_fatal_error(directory: RunDirectory) -> Iterator[None]:
    """Delete the previous attempt's error record, and write a new one if the block raises in an unfinished run.

    The caller must hold the lock on `directory`. An `InputError` that prevents resuming preserves the previous record.
    """
    path = directory.path / FATAL_ERROR
    previous_record = path.read_bytes() if path.is_file() else None
    path.unlink(missing_ok=True)
    initial_log_lengths = directory.get_log_lengths()
    try:
        yield
    except Exception as error:
        with suppress(OSError, RollforgeError):  # a full disk must not mask the original exception
            if previous_record and isinstance(error, InputError) and directory.get_log_lengths() == initial_log_lengths:
                path.write_bytes(previous_record)
            elif not (directory.path / SUMMARY).exists():
                message = str(error) if isinstance(error, RollforgeError) else traceback.format_exc()
                directory.write_json(FATAL_ERROR, {"error": redact_secrets(message)[:_MAX_MESSAGE_LENGTH]})
        raise
