"""Generates docs/settings.md from the commands' flags: `python -m rollforge.cli.reference`."""

import argparse
from collections.abc import Iterator

from rollforge.cli.parser import build_parser

_INTRODUCTION = """# Settings

This page is generated from the settings by `make docs`. Each is a flag (`--group-size 8`) and, for `train` and `eval`,
a recipe key (`group_size: 8`) and a Python keyword. Every command also takes `--json`.
"""


def build_settings_reference() -> str:
    """Return the Markdown reference of every command's flags."""
    return "\n".join([_INTRODUCTION, *_iter_sections(build_parser(), {})])


def _iter_sections(parser: argparse.ArgumentParser, command_by_flag: dict[tuple[str, str], str]) -> Iterator[str]:
    """Yield the Markdown blocks for `parser` and its subcommands.

    `command_by_flag` maps a flag and its help text to the first command that has them. Later commands refer to it.
    """
    command = parser.prog.removeprefix("rollforge ")
    shared_flags: dict[str, list[str]] = {}
    tables = []
    for group in parser._action_groups:
        rows = []
        for action in group._group_actions:
            if isinstance(action, argparse._SubParsersAction):
                for subparser in action.choices.values():
                    yield from _iter_sections(subparser, command_by_flag)
            elif action.option_strings and action.dest not in ("help", "json", "version"):
                flag = action.option_strings[0]
                help_text = str(action.help).replace("%%", "%")
                if (first_command := command_by_flag.setdefault((flag, help_text), command)) == command:
                    rows.append(f"| `{flag}` | {help_text.replace('|', '&#124;').replace('<', '&lt;')} |\n")
                else:
                    shared_flags.setdefault(first_command, []).append(f"`{flag}`")
        heading = "Flag" if group.title == "options" else f"Flag, {group.title}"
        if rows:
            tables.append(f"| {heading} | Meaning |\n| --- | --- |\n{''.join(rows)}")
    if tables or shared_flags:
        yield f"## {command}\n"
        yield from tables
        yield from (f"As for `{first_command}`: {', '.join(flags)}.\n" for first_command, flags in shared_flags.items())


if __name__ == "__main__":
    print(build_settings_reference(), end="")
