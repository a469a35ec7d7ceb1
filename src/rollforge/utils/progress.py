"""Reports a job's progress: log messages and, in a terminal or a notebook, a progress bar."""

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from datetime import timedelta

from rollforge.types import Episode
from rollforge.utils.console import create_plain_console, is_stderr_terminal
from rollforge.utils.log import log_info, log_message, log_warning
from rollforge.utils.notebook import NotebookBar, is_notebook_kernel

_MAX_LOGGED_ERRORS = 5
_TRACEBACK_FRAME = re.compile(r'^  File ".*", line \d+', re.MULTILINE)


class Progress:
    """Logs a job's messages and shows its progress bar. With `quiet`, it writes nothing to stderr."""

    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._logged_messages: set[str] = set()
        self._error_locations: defaultdict[str, set[str]] = defaultdict(set)

    def log_info(self, text: str) -> None:
        """Log `text` at the INFO level."""
        log_info(text, quiet=self._quiet)

    def log_warning(self, text: str) -> None:
        """Log `text` at the WARNING level, for a condition that needs user action."""
        log_warning(text, quiet=self._quiet)

    def log_once(self, text: str, level: int = logging.WARNING) -> None:
        """Log `text` at `level`, unless this method has already logged it."""
        if text not in self._logged_messages:
            self._logged_messages.add(text)
            log_message(level, text, quiet=self._quiet)

    @contextmanager
    def show_bar(self, done: int, total: int) -> Iterator[None]:
        """Show a progress bar for `total` items, of which `done` are already complete, until the block ends."""
        self._initial_count = done
        self.done = done
        self.total = total
        self._start_time = time.perf_counter()
        self._update_bar: Callable[[], None] = lambda: None
        if not self._quiet and is_notebook_kernel():
            with closing(NotebookBar(done, total)) as notebook_bar:
                self._update_bar = lambda: notebook_bar.set_count(self.done)
                yield
            return
        if self._quiet or not is_stderr_terminal():
            yield
            return
        from rich import progress as rich_progress

        bar = rich_progress.Progress(
            rich_progress.SpinnerColumn(),
            rich_progress.BarColumn(),
            rich_progress.MofNCompleteColumn(),
            rich_progress.TimeElapsedColumn(),
            console=create_plain_console(stderr=True),
            transient=True,
            refresh_per_second=2,
            redirect_stdout=False,
        )
        task_id = bar.add_task("", total=total, completed=done)
        self._update_bar = lambda: bar.update(task_id, completed=self.done)
        with bar:
            yield

    def advance(self, count: int = 1) -> None:
        """Mark `count` more items as complete."""
        self.done += count
        self._update_bar()

    def estimate_remaining_time(self) -> timedelta:
        """Return the remaining time, extrapolated from the mean time per item since `show_bar`."""
        seconds_per_item = (time.perf_counter() - self._start_time) / (self.done - self._initial_count)
        return timedelta(seconds=round(seconds_per_item * (self.total - self.done)))

    def log_failure(self, episode: Episode) -> None:
        """Log the failure or reward error of `episode`, if it is the first of its type at that user code location."""
        if episode.error is not None:
            self._log_error("failed, and is left out", episode.task_id, episode.error)
        elif episode.reward_error is not None:
            self._log_error("had a reward error, and is scored at the floor", episode.task_id, episode.reward_error)

    def _log_error(self, outcome: str, task_id: str, error: str) -> None:
        logged_locations = self._error_locations[outcome]
        location = "".join(_TRACEBACK_FRAME.findall(error)) or error
        if location not in logged_locations and len(logged_locations) < _MAX_LOGGED_ERRORS:
            logged_locations.add(location)
            self.log_warning(f"An episode of task {task_id} {outcome}:\n{error}")
