"""Streams rows from a JSONL, JSON, CSV, TSV or Parquet file. docs/files.md describes the formats."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import orjson

from rollforge.data.csv_reader import CsvTable
from rollforge.data.fields import PLACEHOLDER, Fields, apply_column_mapping
from rollforge.data.hub_reader import HUB_PREFIX, read_hub_rows
from rollforge.data.json_reader import read_json
from rollforge.data.parquet_reader import read_parquet
from rollforge.data.row_images import store_row_images
from rollforge.data.summary_rows import reject_summary_rows
from rollforge.errors import InputError
from rollforge.images.store import IMAGE_STORE
from rollforge.runs.directory import IMAGES
from rollforge.types import Row
from rollforge.utils.arrow_nulls import remove_padding
from rollforge.utils.files import MAX_NESTING_DEPTH, format_nesting_error, make_not_found_error
from rollforge.utils.text import normalize_name

type LocatedRow = tuple[str, Row]  # the row's location for error messages, and the row

_SUFFIXES = (".jsonl", ".ndjson", ".json", ".csv", ".tsv", ".parquet")
_HEADER_NAMES = (
    *("prompt", "messages", "conversations", "responses_create_params", "text", "completion", "chosen", "rejected"),
    *("question", "problem", "query", "answer", "expected_answer", "solution", "instruction", "completions"),
)
_NON_TEXT_TYPES = (int, float, bool, type(None))


def read_fields(
    source: str | Iterable[Row],
    columns: Mapping[str, str],
    name: str = "rows",
    template: str | None = None,
    reads_files: bool = True,
) -> Iterator[tuple[str, Fields]]:
    """Yield the location and the fields of each row, with the mapping `columns` applied.

    `source` is a path, a hub name, or rows passed from Python, which error messages call `name`. The names in `columns`
    and the placeholders of the prompt `template` help to identify a table's header. Images become references, but
    paths are read only with `reads_files`.
    """
    image_directory = get_image_directory(source) if reads_files else None
    if isinstance(source, str):
        if image_directory:  # the file may be from a run, whose rows hold references
            IMAGE_STORE.add_directory(image_directory / IMAGES)
        rows = read_rows(source, [*filter(None, columns.values()), *PLACEHOLDER.findall(template or "")])
    else:
        rows = validate_rows((f"{name}, row {row_number}", row) for row_number, row in enumerate(source, 1))
    for location, row in rows:
        try:
            fields = apply_column_mapping(row, columns) if columns else Fields(row)
            fields = store_row_images(fields, image_directory)
        except InputError as error:  # add_error_location would take as long as reading the row
            raise InputError(f"{location}: {error}") from error
        yield location, fields


def get_image_directory(source: str | Iterable[Row]) -> Path | None:
    """Return the directory to which the image paths in the rows of `source` are relative. A hub data set has none."""
    if not isinstance(source, str):
        return Path()
    return None if source.startswith(HUB_PREFIX) else Path(source).parent


def read_rows(source: str | Path, columns: Collection[str] = ()) -> Iterator[LocatedRow]:
    """Yield each row of a file or hub data set with its location. `columns` are extra names that identify a header."""
    if str(source).startswith(HUB_PREFIX):
        return validate_rows(read_hub_rows(str(source), columns))
    path = Path(source)
    try:
        if not path.is_file():
            raise make_not_found_error(path)
    except OSError as error:
        raise InputError(f"{str(path)[:200]} cannot be read: {error.strerror}.") from error
    match path.suffix.lower():
        case ".jsonl" | ".ndjson" | ".json":
            return validate_rows(read_json(path))
        case ".csv" | ".tsv":  # flat cells decoded from UTF-8 need no validation
            known_names = {*_HEADER_NAMES, *map(normalize_name, columns)}
            table = CsvTable.from_path(path, lambda cells: len(known_names.intersection(map(normalize_name, cells))))
            return reject_summary_rows(table.iter_rows)
        case ".parquet":
            return validate_rows(remove_padding(lambda: reject_summary_rows(lambda: read_parquet(path)), columns))
    raise InputError(f"{path}: the name should end in one of {', '.join(_SUFFIXES)}. Save a workbook as 'CSV UTF-8'.")


def validate_rows(rows: Iterable[tuple[str, Any]]) -> Iterator[LocatedRow]:
    """Yield `rows` unchanged. Raise InputError for one that is not a dict, or cannot be stored or tokenized."""
    for location, row in rows:
        if not isinstance(row, dict):
            raise InputError(f'{location}: a row is an object, such as {{"prompt": "..."}}, not {type(row).__name__}.')
        if _needs_full_validation(row) and find_value_error(row, 0):
            field, error_message = next(
                (key, message) for key in row if (message := find_value_error({key: row[key]}, 0))
            )
            raise InputError(f"{location}, field {field!r}: {error_message}")
        yield location, row


def _needs_full_validation(row: Row) -> bool:
    """Return False if a fast check proves that `row` is valid. It is five times as fast as `find_value_error`.

    The check serializes `row`: serialization fails on a lone surrogate, and the bracket count bounds the nesting depth.
    """
    try:
        text = orjson.dumps(row)
    except TypeError:
        return True
    return text.count(b"[") + text.count(b"{") >= MAX_NESTING_DEPTH


def find_value_error(value: object, depth: int = 1) -> str | None:
    """Return an error message if `value` has a lone surrogate or is nested too deeply, and None otherwise."""
    if isinstance(value, str):
        try:
            value.encode()
        except UnicodeEncodeError:
            return "the text holds half of a Unicode surrogate pair. Remove it or complete it."
    elif isinstance(value, (dict, list)):
        if depth >= MAX_NESTING_DEPTH:
            return format_nesting_error()
        for item in (*value, *value.values()) if isinstance(value, dict) else value:
            is_trivially_valid = item.isascii() if type(item) is str else type(item) in _NON_TEXT_TYPES  # fast path
            if not is_trivially_valid and (error_message := find_value_error(item, depth + 1)):
                return error_message
    return None
