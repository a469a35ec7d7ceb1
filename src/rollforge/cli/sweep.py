"""`rollforge sweep`, the command-line form of `rollforge.sweep`."""

import json
from typing import Any

from rollforge.api.sweep import sweep
from rollforge.errors import InputError
from rollforge.evaluation.compare_groups import format_groups
from rollforge.utils.console import escape_control_characters
from rollforge.utils.text import normalize_name


def run_command(grid: list[str], **arguments: Any) -> dict[str, Any]:
    """Run the sweep. Each entry of `grid` is NAME=VALUE,VALUE or NAME=[a JSON list]."""
    axes: dict[str, list[Any]] = {}
    for entry in grid:
        name, _, text = entry.partition("=")
        name = normalize_name(name)
        if not text or name in axes:
            raise InputError(f"--grid {name} should be given once, with all its values, such as --grid lr=1e-5,2e-5.")
        try:
            axes[name] = json.loads(text) if text.startswith("[") else [value.strip() for value in text.split(",")]
        except (ValueError, RecursionError):
            raise InputError(f"--grid {name} begins with [, but is not a JSON list.") from None
    return sweep(grid=axes, **arguments)


def print_result(result: dict[str, Any]) -> None:
    """Print the final table and the failed runs, or the run directories of a dry run."""
    lines = [format_groups(result["comparison"])] if result["comparison"] else []
    lines += [f"Failed {path}: {error}" for path, error in result["failed"].items()]
    print(escape_control_characters("\n".join(lines or result["runs"])))
