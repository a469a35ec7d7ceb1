"""`rollforge score`, which computes new rewards for stored episodes."""

from typing import Any

from rollforge.evaluation.rescore import score as run_command
from rollforge.evaluation.summary import format_summary
from rollforge.utils.console import create_plain_console, escape_control_characters

__all__ = ["print_result", "run_command"]


def print_result(summary: dict[str, Any]) -> None:
    """Print the summary of the rescored episodes."""
    create_plain_console().print(escape_control_characters(format_summary(summary)))
