"""`rollforge train`, the command-line form of `rollforge.train`."""

from typing import Any

from rollforge.api.train import train as run_command

__all__ = ["print_result", "run_command"]


def print_result(summary: dict[str, Any]) -> None:
    """Print nothing, since the run has already reported its progress and results on stderr."""
