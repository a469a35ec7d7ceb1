"""Prints untrusted text, from a task or a model, so that the terminal does not interpret it."""

import os
import re
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console

_CONTROL_CHARACTER = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_control_characters(text: str) -> str:
    """Replace each control character in `text`, except newline and tab, with its backslash escape."""
    return _CONTROL_CHARACTER.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def truncate_to_line(text: str, width: int) -> str:
    """Return `text` escaped to a single line of at most `width` characters."""
    text = escape_control_characters(text).replace("\n", "\\n")
    return text if len(text) <= width else text[: width - 3] + "..."


def is_stderr_terminal() -> bool:
    """Return whether rich treats stderr as a terminal. It is imported only if a variable overrides its detection."""
    if "FORCE_COLOR" in os.environ or "TTY_COMPATIBLE" in os.environ:
        return create_plain_console(stderr=True).is_terminal
    return sys.stderr is not None and sys.stderr.isatty()


def create_plain_console(*, stderr: bool = False) -> "Console":
    """Return a rich Console with markup, emoji, highlighting and line wrapping disabled."""
    from rich.console import Console  # importing rich takes 40 ms, which a job without a terminal does not need

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False, soft_wrap=True)
