"""Extracts fenced code blocks from model-generated Markdown."""

import re
import textwrap
from collections.abc import Iterator

# Models also open a block at the end of a line of prose, which CommonMark does not allow.
_OPENING_FENCE = re.compile(r"(?:[^`]*+(?=`)|[ \t]*+)(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<language>[\w+#-]*+)[^`]*+")
_ONE_LINE_BLOCK = re.compile(r"[^`]*+```(?P<language>\w++) (?P<body>[^`]++)```[^`]*+")


def find_code_blocks(text: str, *languages: str) -> list[str]:
    """Return the closed blocks labeled with one of `languages`, in order, or the unlabeled blocks if there are none."""
    blocks = list(_parse_blocks(text))
    labeled_blocks = [body for language, body in blocks if language in languages]
    return labeled_blocks or [body for language, body in blocks if not language]


def _parse_blocks(text: str) -> Iterator[tuple[str, str]]:
    """Yield each closed block's lower-case language and its body, without the indentation of an enclosing list item."""
    opening = None
    body: list[str] = []
    for line in text.replace("\r\n", "\n").split("\n"):
        if opening is None:
            if block := _ONE_LINE_BLOCK.fullmatch(line):
                yield block["language"].lower(), _join_dedented_lines([block["body"]])
            opening = _OPENING_FENCE.fullmatch(line)
            body = []
            continue
        fence = opening["fence"]
        content = line.strip()
        if content.startswith(fence):
            yield opening["language"].lower(), _join_dedented_lines(body)
            opening = None
        elif content.endswith(fence) and content.count(fence) == 1 and not content.startswith("#"):
            yield opening["language"].lower(), _join_dedented_lines([*body, line.rstrip().rstrip(fence[0])])
            opening = None
        else:
            body.append(line)


def _join_dedented_lines(lines: list[str]) -> str:
    return textwrap.dedent("".join(f"{line}\n" for line in lines))
