"""`rollforge import`, which converts a NeMo RL recipe or a TRL config to a recipe."""

import textwrap
from pathlib import Path
from typing import Any

from rollforge.errors import InputError
from rollforge.recipes.importing.importer import import_recipe
from rollforge.utils.console import escape_control_characters
from rollforge.utils.files import dump_yaml, write_atomically
from rollforge.utils.log import log_info


def run_command(file: str, out: str | None, trainer: str | None, accept: list[str], **overrides: Any) -> dict[str, Any]:
    """Import `file`, write the recipe to `out` if it is given, and return the settings and the omitted keys."""
    overrides = {name: value for name, value in overrides.items() if value is not None}
    result = import_recipe(Path(file).expanduser(), overrides, trainer, accept)
    if out:
        out_path = Path(out).expanduser()
        if out_path.exists():
            raise InputError(f"out is {out}, which already exists. Choose another name.")
        with write_atomically(out_path) as temporary_path:
            temporary_path.write_text(_format_recipe(result), encoding="utf-8")
    return result | {"out": out}


def print_result(result: dict[str, Any]) -> None:
    """Print the recipe, or the omitted keys if the recipe is in a file."""
    if result["out"]:
        log_info("\n".join([*_format_omissions(result), "", f"The recipe is in {result['out']}."]))
    else:
        print(_format_recipe(result), end="")


def _format_recipe(result: dict[str, Any]) -> str:
    """Return the recipe as YAML, with the omitted keys in comments."""
    comments = "".join(f"# {line}\n" for line in _format_omissions(result))
    return f"{dump_yaml(result['settings'])}\n{comments}"


def _format_omissions(result: dict[str, Any]) -> list[str]:
    """Return lines that list the omitted keys, grouped by reason."""
    keys_by_reason: dict[str, list[str]] = {}
    for key, reason in result["omitted"].items():
        keys_by_reason.setdefault(reason, []).append(key)
    lines = [f"Not carried over from {result['source']}, or only in part:"]
    for reason, keys in keys_by_reason.items():
        text = " ".join(escape_control_characters(f"{', '.join(keys)}: {reason}.").split())
        lines += textwrap.wrap(text, 116, initial_indent="- ", subsequent_indent="  ", break_on_hyphens=False)
    return lines
