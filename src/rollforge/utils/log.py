"""Logs messages on the `rollforge` logger, whose built-in handler writes them to stderr.

The logger does not propagate, so a configured root logger prints nothing twice. An application can set its level and
attach handlers. `quiet` silences only the built-in handler.
"""

import logging
import sys
from functools import cache

from rollforge.utils.console import escape_control_characters


class _StderrHandler(logging.Handler):
    """Writes to the current `sys.stderr`, which a live progress bar replaces to print messages above the bar."""

    def emit(self, record: logging.LogRecord) -> None:
        if sys.stderr is not None and not getattr(record, "quiet", False):
            sys.stderr.write(f"{self.format(record)}\n")
            sys.stderr.flush()


_logger = logging.getLogger("rollforge")
_logger.addHandler(_StderrHandler())
_logger.propagate = False
_logger.setLevel(_logger.level or logging.INFO)  # the application may have set a level before this import


def log_info(text: str, *, quiet: bool = False) -> None:
    """Log `text` at the INFO level. With `quiet`, it is not written to stderr."""
    log_message(logging.INFO, text, quiet=quiet)


def log_warning(text: str, *, quiet: bool = False) -> None:
    """Log `text` at the WARNING level, for a condition that needs user action. `quiet` suppresses it on stderr."""
    log_message(logging.WARNING, text, quiet=quiet)


@cache
def warn_once(message: str) -> None:
    """Log the warning `message`, unless this process already has."""
    log_warning(message)


def log_message(level: int, text: str, *, quiet: bool = False) -> None:
    """Log `text` at `level`, with its control characters escaped. With `quiet`, it is not written to stderr."""
    _logger.disabled = False  # by default, `logging.config.dictConfig` disables every logger that it does not name
    _logger.log(level, escape_control_characters(text), extra={"quiet": quiet})
