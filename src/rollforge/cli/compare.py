"""`rollforge compare`, which compares two evaluations, or many runs grouped over seeds."""

from typing import Any

from rollforge.evaluation.compare import compare, format_comparison
from rollforge.evaluation.compare_groups import format_groups
from rollforge.utils.console import create_plain_console


def run_command(runs: list[str], metric: str | None) -> dict[str, Any]:
    """Return the comparison of `runs`."""
    return compare(*runs, metric=metric)


def print_result(result: dict[str, Any]) -> None:
    """Print the comparison of two evaluations, or the table of groups."""
    create_plain_console().print(format_groups(result) if "groups" in result else format_comparison(result))
