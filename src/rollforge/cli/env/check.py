"""`rollforge env check`, the command-line form of `rollforge.check_environment`."""

from typing import Any

from rollforge.evaluation.env_check import check_environment as run_command
from rollforge.utils.console import create_plain_console, escape_control_characters

__all__ = ["print_result", "run_command"]


def print_result(result: dict[str, Any]) -> None:
    """Print each task's rewards, the errors, and whether the check passed."""
    lines = []
    for task in result["tasks"]:
        rewards = (
            f"{name} {'failed' if value is None else format(value, 'g')}" for name, value in task["rewards"].items()
        )
        lines.append(f"task {task['task_id']}: {', '.join(rewards)}")
    lines += _deduplicate_errors(result["problems"])
    lines.append("Passed." if result["passed"] else "Failed.")
    create_plain_console().print(escape_control_characters("\n".join(lines)))


def _deduplicate_errors(messages: list[str]) -> list[str]:
    """Merge the `messages` that have the same traceback, which is the text after the first line.

    One bug in an environment usually raises for every completion of every task.
    """
    messages_by_cause: dict[str, list[str]] = {}
    for message in messages:
        messages_by_cause.setdefault(message.partition("\n")[2] or message, []).append(message)
    return [
        f"{first}\n{len(duplicates)} more failed in the same way." if duplicates else first
        for first, *duplicates in messages_by_cause.values()
    ]
