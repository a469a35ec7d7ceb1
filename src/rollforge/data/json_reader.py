"""Streams the values of a JSON file: JSON lines, the items of one array, or concatenated multi-line objects."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from rollforge.data.literals import exceeds_nesting_limit
from rollforge.errors import InputError
from rollforge.utils.files import MAX_ROW_CHARACTERS, Readable, format_nesting_error, make_row_too_long_error, open_text

_CHUNK_CHARACTERS = 1 << 16
_SPACE = re.compile(r"\s*")
_DECODER = json.JSONDecoder()  # not orjson, which would turn an integer above 2^64 into a float


def read_json(path: Readable, max_characters: int = MAX_ROW_CHARACTERS) -> Iterator[tuple[str, Any]]:
    """Yield each value with its location. Raise InputError if a value is invalid or exceeds `max_characters`.

    The format is detected from the content, since libraries write both formats under either file extension.
    """
    name = str(path)
    with open_text(path) as file:
        is_multiline = re.match(r"\s*(\[|\{\s*\n)", file.read(_CHUNK_CHARACTERS))
    with open_text(path) as file:
        if is_multiline:
            yield from _StreamingParser(file, name, max_characters)
        else:
            yield from _iter_json_lines(file, name, max_characters)


def _iter_json_lines(file: IO[str], name: str, max_characters: int) -> Iterator[tuple[str, Any]]:
    for line_number, line in enumerate(iter(lambda: file.readline(max_characters + 1), ""), 1):
        location = f"{name}, line {line_number}"
        if len(line) > max_characters:
            raise make_row_too_long_error(location, max_characters)
        text = line.lstrip("\ufeff").rstrip("\n")  # concatenated files keep their byte-order marks
        if text and not text.isspace():
            try:
                value, end = _DECODER.raw_decode(text, len(text) - len(text.lstrip()))
                if text[end:].strip():
                    raise json.JSONDecodeError("Extra data", text, end)
            except (ValueError, RecursionError) as error:
                raise _make_input_error(error, name, line_number) from None
            if exceeds_nesting_limit(text):
                raise InputError(f"{location}: {format_nesting_error()}")
            yield location, value


class _StreamingParser:
    """Parses JSON values from a file through a buffer, which grows until it contains a complete value.

    ijson cannot replace this: it rejects NaN and Infinity, and its C backend reports no error position, decodes a lone
    surrogate as "?", and either rejects integers above 2^63 or returns floats as Decimal.
    """

    def __init__(self, file: IO[str], name: str, max_characters: int) -> None:
        self._file = file
        self._name = name
        self._max_characters = max_characters
        self._buffer = ""
        self._position = 0
        self._line = 1  # the line and column at which the buffer starts
        self._column = 0

    def __iter__(self) -> Iterator[tuple[str, Any]]:
        values: Iterator[Any]
        if self._consume_character("["):
            values = self._iter_array_items()
        else:
            values = (self._parse_value() for _ in iter(self._peek_character, ""))
        for row_number, value in enumerate(values, 1):
            yield f"{self._name}, row {row_number}", value

    def _iter_array_items(self) -> Iterator[Any]:
        has_next = not self._consume_character("]")
        while has_next:
            yield self._parse_value()
            has_next = self._consume_character(",")
            if not has_next and not self._consume_character("]"):
                raise self._make_syntax_error(
                    json.JSONDecodeError("Expecting ',' or ']'", self._buffer, self._position)
                )
        if self._peek_character():
            raise self._make_syntax_error(json.JSONDecodeError("Extra data", self._buffer, self._position))

    def _parse_value(self) -> Any:
        self._peek_character()
        while True:
            start = self._position
            try:
                value, self._position = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                # The end of the buffer can only cause an error in a string or in the last few characters.
                may_be_truncated = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if may_be_truncated and len(self._buffer) - self._position > self._max_characters:
                    line = self._line + self._buffer.count("\n", 0, self._position)
                    raise make_row_too_long_error(f"{self._name}, line {line}", self._max_characters) from None
                if not (may_be_truncated and self._refill_buffer()):
                    raise self._make_syntax_error(error) from None
            except (ValueError, RecursionError) as error:
                line = self._line + self._buffer.count("\n", 0, self._position)
                raise _make_input_error(error, self._name, line) from None
            else:
                if exceeds_nesting_limit(self._buffer[start : self._position]):
                    line = self._line + self._buffer.count("\n", 0, start)
                    raise InputError(f"{self._name}, line {line}: {format_nesting_error()}")
                return value

    def _consume_character(self, character: str) -> bool:
        """Advance past `character` if it is next after any whitespace, and return whether it was."""
        is_next = self._peek_character() == character
        if is_next:
            self._position += 1
        return is_next

    def _peek_character(self) -> str:
        """Skip whitespace and return the next character without consuming it, or "" at the end of the file."""
        while True:
            self._position = _SPACE.match(self._buffer, self._position).end()  # type: ignore[union-attr]
            if self._position < len(self._buffer) or not self._refill_buffer():
                return self._buffer[self._position : self._position + 1]

    def _refill_buffer(self) -> bool:
        """Discard the consumed text and append the next chunk. Return False if nothing was read."""
        unread_length = len(self._buffer) - self._position
        read_size = min(max(_CHUNK_CHARACTERS, 3 * unread_length), self._max_characters + 1 - unread_length)
        if chunk := self._file.read(read_size):
            line_count = self._buffer.count("\n", 0, self._position)
            self._line += line_count
            if line_count:
                self._column = self._position - 1 - self._buffer.rfind("\n", 0, self._position)
            else:
                self._column += self._position
            self._buffer = self._buffer[self._position :] + chunk
            self._position = 0
        return bool(chunk)

    def _make_syntax_error(self, error: json.JSONDecodeError) -> InputError:
        return _make_input_error(error, self._name, self._line, self._column)


def _make_input_error(error: Exception, name: str, line: int, column: int = 0) -> InputError:
    """Convert a decoder error to an InputError. `line` and `column` are where the decoded text starts in the file."""
    # The decoder's recursion limit depends on the Python version, so a syntax error may come first.
    is_syntax_error_too_deep = isinstance(error, json.JSONDecodeError) and exceeds_nesting_limit(error.doc[: error.pos])
    if isinstance(error, RecursionError) or is_syntax_error_too_deep:
        return InputError(f"{name}, line {line}: {format_nesting_error()}")
    if not isinstance(error, json.JSONDecodeError):
        return InputError(f"{name}, line {line}: a number has more digits than the limit, 4,300. Put it in quotes.")
    error_column = error.colno + column if error.lineno == 1 else error.colno
    return InputError(
        f"{name}, line {line + error.lineno - 1}, column {error_column}: "
        f"not valid JSON ({error.msg}). The file should hold one object on each line, or one array of objects."
    )
