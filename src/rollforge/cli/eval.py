"""`rollforge eval`, the command-line form of `rollforge.evaluate`."""

from typing import Any

from rollforge.api.evaluate import evaluate as run_command
from rollforge.evaluation.summary import format_summary
from rollforge.utils.console import create_plain_console, escape_control_characters

__all__ = ["print_result", "run_command"]


def print_result(summary: dict[str, Any]) -> None:
    """Print an evaluation's summary, and how to retry its failed episodes."""
    if "tasks" in summary:
        text = f"{format_summary(summary)}\nThe episodes are in {summary['out']}."
    else:
        from rollforge.offline_rl.evaluation.evaluator import format_control_summary

        text = format_control_summary(summary)
    if summary["failed"]:
        text += f"\nTo retry the failed episodes, give the same command with --out {summary['out']}."
    create_plain_console().print(escape_control_characters(text))
