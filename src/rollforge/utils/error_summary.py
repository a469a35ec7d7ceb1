"""Reduces a multi-line error message or a traceback to one line that names the cause."""

import re

from rollforge.utils.console import truncate_to_line

_CHAIN_SEPARATOR = re.compile(
    r"^(?:The above exception was the direct cause of the following exception"
    r"|During handling of the above exception, another exception occurred):$",
    re.MULTILINE,
)
_GROUP_MARGIN = re.compile(r"^ +(?:\+[-+ \d.]*$|[|+] ?)", re.MULTILINE)
_STACK_LINES = re.compile(
    r"(?:Exception Group )?Traceback \(most recent call last\):$"
    r'|^  (?:File ".*", line \d+.*|\[Previous line repeated .*)(?:\n    .*)*',
    re.MULTILINE,
)


def summarize_error(text: str, max_length: int = 200) -> str:
    """Return the start of the message in `text` as one printable line of at most `max_length` characters.

    Stack frames are omitted, and so are all exceptions of a chain except the last.
    """
    message = _CHAIN_SEPARATOR.split(text)[-1]
    if "+ Exception Group Traceback" in message:
        message = _GROUP_MARGIN.sub("", message)
    words = _STACK_LINES.sub("", message).split(maxsplit=max_length)
    return truncate_to_line(" ".join(words)[: max_length + 1], max_length)
