"""The default environment for distillation, which needs prompts but no reward."""

from rollforge.types import Row


def unscored(reply: str, task: Row) -> float:
    """Return 0 for every completion."""
    return 0.0
