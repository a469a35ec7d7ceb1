"""`rollforge data convert`, the command-line form of `rollforge.convert_data`."""

from pathlib import Path
from typing import Any

from rollforge.api.data import convert_data
from rollforge.cli.data import inspect
from rollforge.errors import InputError
from rollforge.utils.console import create_plain_console, escape_control_characters


def run_command(data: list[str], out: str | None, **overrides: Any) -> dict[str, Any]:
    """Convert `data` to `out`. Without --out, the second of two paths is the output, unless it is an existing file."""
    if out is None:
        if len(data) != 2 or Path(data[1]).is_file():
            raise InputError(
                "out (--out) is required: a new directory, such as datasets/pump-v0, or for a language model's "
                "episodes a new file, such as rollouts.jsonl."
            )
        *data, out = data
    return convert_data(data, out, **overrides)


def print_result(report: dict[str, Any]) -> None:
    """Print the data set's report and the output path."""
    inspect.print_result(report)
    output_description = report.get("written") or "Minari data set"
    create_plain_console().print(escape_control_characters(f"The {output_description} is in {report['out']}."))
