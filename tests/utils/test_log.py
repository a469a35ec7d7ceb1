"""Tests that each log message is written to stderr once, and reaches the application's handlers with its level."""

import logging
import subprocess
import sys
from logging.handlers import BufferingHandler

import pytest

from rollforge.utils.log import log_warning
from rollforge.utils.progress import Progress


@pytest.mark.parametrize(
    ("before_import", "after_import", "expected"),
    [
        ("", "", "50% done\nact\n"),
        ("logging.basicConfig(level='INFO')", "", "50% done\nact\n"),
        ("", "logging.config.dictConfig({'version': 1, 'root': {'level': 'ERROR'}})", "50% done\nact\n"),
        ("logging.getLogger('rollforge').setLevel('WARNING')", "", "act\n"),
        ("", "logging.getLogger('rollforge').setLevel('WARNING')", "act\n"),
    ],
)
def test_stderr_depends_only_on_rollforge_logger_level(before_import, after_import, expected):
    lines = ["import logging.config", before_import, "from rollforge.utils import log", after_import]
    script = "\n".join([*lines, "log.log_info('50% done')", "log.log_warning('act')"])
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr == expected


def test_application_handler_receives_escaped_records_of_quiet_job(monkeypatch, capsys):
    handler = BufferingHandler(capacity=10)
    logger = logging.getLogger("rollforge")
    monkeypatch.setattr(logger, "handlers", [*logger.handlers, handler])
    progress = Progress(quiet=True)
    progress.log_info("step \x1b[2J")
    progress.log_once("truncated")
    progress.log_once("truncated")
    records = [(record.levelname, record.getMessage()) for record in handler.buffer]
    assert records == [("INFO", "step \\x1b[2J"), ("WARNING", "truncated")]
    assert capsys.readouterr().err == ""


def test_message_is_printed_above_live_bar(monkeypatch, capsys):
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setenv("TERM", "xterm")
    message = "[red]x[/red] " * 20 + "end"
    with Progress(quiet=False).show_bar(0, 7):
        log_warning(message)
    before, after = capsys.readouterr().err.split(f"{message}\n")
    assert before.endswith("\x1b[2K")  # erases the bar's line
    assert "0/7" in after
