"""Records which files and values referenced by the user's code change during a run."""

import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress

from rollforge.errors import RollforgeError
from rollforge.runs.directory import MODIFIED_INPUTS, STATE_INPUTS, RunDirectory

_MIN_INTERVAL_SECONDS = 1
_MAX_TIME_FRACTION = 0.005  # of the run's time, for hashing the inputs again


class _InputMonitor:
    """Classifies each input whose digest differs from the one in `initial_inputs`.

    An input that is new, or changes before the first record is logged, goes in STATE_INPUTS. It is mutable state, such
    as a cache or a log, and is never compared. An input that changes later goes in MODIFIED_INPUTS. It may be state or
    an edit by the user, so its comparison is skipped only if `out` is set.
    """

    def __init__(
        self,
        directory: RunDirectory,
        initial_inputs: Mapping[str, str],
        fingerprint_inputs: Callable[[], Mapping[str, str]],
    ) -> None:
        self._directory = directory
        self._initial_inputs = initial_inputs
        self._fingerprint_inputs = fingerprint_inputs
        manifest = directory.read_manifest() if directory.is_run and directory.has_results else {}
        self._names = {key: set(manifest.get(key, ())) for key in (STATE_INPUTS, MODIFIED_INPUTS)}
        self._next_check_time: float | None = None

    def check_inputs_on_schedule(self) -> None:
        """Check the inputs on the first call, and then at intervals that limit hashing to _MAX_TIME_FRACTION."""
        start_time = time.monotonic()
        if self._next_check_time is None:
            self.check_inputs(STATE_INPUTS)
        elif start_time >= self._next_check_time:
            self.check_inputs(MODIFIED_INPUTS)
        else:
            return
        duration = time.monotonic() - start_time
        self._next_check_time = start_time + max(_MIN_INTERVAL_SECONDS, duration / _MAX_TIME_FRACTION)

    def check_inputs(self, key: str) -> None:
        """Add the names of the changed inputs to the list `key` in run.json."""
        try:
            current_inputs = self._fingerprint_inputs()
        except RuntimeError:  # another thread resized a container during the iteration
            return
        self._names[key] |= {name for name, _ in self._initial_inputs.items() - current_inputs.items()}
        self._names[STATE_INPUTS] |= current_inputs.keys() - self._initial_inputs.keys()
        self._names[MODIFIED_INPUTS] -= self._names[STATE_INPUTS]
        manifest = self._directory.read_manifest() if self._directory.is_run else {}
        values = {key: sorted(names) for key, names in self._names.items()}
        if "settings" in manifest and any(manifest.get(key, []) != names for key, names in values.items()):
            self._directory.update_manifest(**values)


@contextmanager
def monitor_inputs(
    directory: RunDirectory, initial_inputs: Mapping[str, str], fingerprint_inputs: Callable[[], Mapping[str, str]]
) -> Iterator[None]:
    """Classify changed inputs as `directory` appends records, so that the result survives SIGKILL, and on exit."""
    monitor = _InputMonitor(directory, initial_inputs, fingerprint_inputs)
    directory.before_append = monitor.check_inputs_on_schedule
    try:
        yield
    finally:
        directory.before_append = None
        with suppress(RollforgeError):  # a full disk must not mask the original exception
            monitor.check_inputs(MODIFIED_INPUTS)
