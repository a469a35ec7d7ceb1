"""Reads a JSONL file in bounded blocks, while another process may be appending to it or truncating it."""

from collections.abc import Iterator
from typing import IO, Any

import orjson

BLOCK_BYTES = 1 << 18
MAX_LINE_BYTES = 64 << 20  # a longer line is read in fragments, which count as invalid lines


def iter_blocks(file: IO[bytes], start: int, end: int) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of the lines that start in the byte range [`start`, `end`), each with the offset after it.

    An incomplete last line, which is still being written, is omitted.
    """
    while start < end:
        file.seek(start)
        block = file.read(min(BLOCK_BYTES, end - start) - 1)
        line_remainder = file.readline(MAX_LINE_BYTES)
        block += line_remainder
        if len(line_remainder) < MAX_LINE_BYTES:
            block = block[: block.rfind(b"\n") + 1]
        if not block:
            return
        start += len(block)
        yield block, start


def iter_blocks_reversed(file: IO[bytes], start: int, end: int) -> Iterator[tuple[bytes, int]]:
    """Yield blocks of lines from `end` back to `start`, each with its start offset.

    The first blocks are small. The lines within a block stay in file order.
    """
    window_bytes = BLOCK_BYTES // 64 + 1
    while start < end:
        window_start = max(start, end - window_bytes)
        line_start = find_line_start(file, window_start, end)
        block = b"".join(block for block, _ in iter_blocks(file, line_start, end))
        end = line_start if block else window_start
        yield block, end
        # The window grows further within a long line, which would otherwise be read many times.
        window_bytes = min(2 * window_bytes, BLOCK_BYTES if block else MAX_LINE_BYTES)


def find_line_start(file: IO[bytes], offset: int, end: int) -> int:
    """Return the offset of the first line at or after `offset`, capped at `end` so that long lines are not reread."""
    if not offset:
        return 0
    file.seek(offset - 1)
    return offset - 1 + len(file.readline(min(MAX_LINE_BYTES, end - offset + 1)))


def parse_json_line(line: bytes) -> dict[str, Any] | None:
    """Parse `line` as a JSON object. Return None if it is invalid or has another type."""
    try:
        record = orjson.loads(line.removeprefix(b"\xef\xbb\xbf"))
    except orjson.JSONDecodeError:
        return None
    return record if isinstance(record, dict) else None


def is_number(value: object) -> bool:
    """Return whether `value` is an int or a float. A bool is neither."""
    return type(value) in (int, float)
