"""Reads a Parquet file in batches of bounded size, whatever its row group size, and converts rows to JSON types."""

from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path
from typing import IO, Any

from rollforge.errors import InputError
from rollforge.types import Row
from rollforge.utils.files import MAX_ROW_CHARACTERS, make_row_too_long_error

_MAX_ROW_GROUP_BYTES = 4 << 30
_ROW_BATCH_BYTES = 1 << 16  # small, since dictionary-encoded text is copied for each row


def iter_record_batches(stream: IO[bytes], name: str, batch_bytes: int) -> Iterator[Any]:
    """Yield Arrow record batches of about `batch_bytes`. Raise InputError for a row group above 4 GiB."""
    from pyarrow import parquet

    reader = parquet.ParquetFile(stream, buffer_size=1 << 20, pre_buffer=False)
    groups = [reader.metadata.row_group(group_index) for group_index in range(reader.num_row_groups)]
    if any(group.total_byte_size > _MAX_ROW_GROUP_BYTES for group in groups):
        raise InputError(f"{name} has a row group that unpacks to more than the limit, 4 GiB.")
    for group_index, group in enumerate(groups):
        # pyarrow aborts the process if `column` reads corrupt metadata. Reading zero rows first raises instead.
        next(reader.reader.iter_batches(0, [group_index], use_threads=False), None)
        value_count = sum(group.column(column_index).num_values for column_index in range(group.num_columns))
        row_bytes = max(group.total_byte_size, 8 * value_count) // max(group.num_rows, 1) + 1
        if row_bytes > _MAX_ROW_GROUP_BYTES:
            raise InputError(f"{name} has rows that unpack to more than the limit, 4 GiB.")
        yield from reader.iter_batches(max(1, batch_bytes // row_bytes), [group_index], use_threads=False)


def read_parquet(path: Path) -> Iterator[tuple[str, Row]]:
    """Yield each row with its location. Raise InputError if the file is unreadable or a row is too large."""
    from pyarrow import ArrowException

    row_number = 0
    name = str(path)
    try:
        with path.open("rb") as stream:
            for batch in iter_record_batches(stream, name, _ROW_BATCH_BYTES):
                if len(set(names := batch.schema.names)) < len(names):
                    raise InputError(f"{name} has two columns named '{max(names, key=names.count)}'. Rename one.")
                if batch.nbytes > MAX_ROW_CHARACTERS:
                    for row_index in range(len(batch)):
                        if batch.slice(row_index, 1).nbytes > MAX_ROW_CHARACTERS:
                            raise make_row_too_long_error(f"{name}, row {row_number + row_index + 1}")
                for row in _convert_batch(batch):
                    row_number += 1
                    yield f"{name}, row {row_number}", row
    except (ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
        raise InputError(f"{path} is not a readable Parquet file: {error}") from error


def _convert_batch(batch: Any) -> Iterator[Row]:
    names = batch.schema.names
    rows = zip(*map(_convert_column, batch.columns), strict=True)
    return (dict(zip(names, values, strict=True)) for values in rows)


def _convert_column(column: Any) -> list[Any]:
    """Return an Arrow column as a list of Python values with JSON types."""
    import pyarrow as pa

    if pa.types.is_float32(column.type):  # otherwise 0.1 would become 0.10000000149
        column = column.cast(pa.string()).cast(pa.float64())
    has_nested_map = "map<" in str(column.type) and not pa.types.is_map(column.type)  # such as a call's arguments
    values: list[Any] = column.to_pylist(maps_as_pydicts="strict") if has_nested_map else column.to_pylist()
    if pa.types.is_decimal(column.type):
        return [value if value is None else _convert_decimal(value) for value in values]
    return values


def _convert_decimal(value: Decimal) -> int | float:
    return int(value) if value == int(value) else float(value)
