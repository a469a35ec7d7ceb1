"""`rollforge data inspect`, the command-line form of `rollforge.inspect_data`."""

from typing import Any

from rollforge.api.data import inspect_data as run_command
from rollforge.evaluation.rollout_files import format_episodes_report
from rollforge.offline_rl.data.report import format_dataset_report
from rollforge.utils.console import create_plain_console, escape_control_characters

__all__ = ["print_result", "run_command"]


def print_result(report: dict[str, Any]) -> None:
    """Print the report on a control data set or on a language model's episodes."""
    text = format_dataset_report(report) if "action_space" in report else format_episodes_report(report)
    create_plain_console().print(escape_control_characters(text))
