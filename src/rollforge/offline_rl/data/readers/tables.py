"""Reads CSV, Parquet and JSON tables with one row per step, including RLlib's columnar format."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import islice
from typing import Any

from rollforge.data.csv_reader import CsvTable
from rollforge.data.parquet_reader import iter_record_batches
from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.errors import RowLocator
from rollforge.offline_rl.data.columns.matching import ID_FIELDS, ColumnOptions, match_columns
from rollforge.offline_rl.data.dataset import BLOCK_BYTES
from rollforge.offline_rl.data.readers.sources import SourceFile
from rollforge.offline_rl.data.steps import SourceInfo, StepBatch, build_steps, convert_rows_to_columns
from rollforge.utils.files import MAX_ROW_CHARACTERS

_JSON_BLOCK_ROWS = 1024


def parse_table_steps(
    columns: Mapping[str, Any], options: ColumnOptions, file_format: str, file: SourceFile, locate_row: RowLocator
) -> StepBatch:
    """Return one block of a table as a StepBatch, detecting RLlib's columnar format."""
    matched = match_columns(columns, options, str(file), is_row_per_step=True)
    if {"obs", "actions"} <= columns.keys() and ("eps_id" in columns or {"new_obs", "terminateds"} <= columns.keys()):
        source_info = SourceInfo(
            f"RLlib columns ({file_format})", is_rllib=True, by_rllib_policy="action_dist_inputs" in columns
        )
    else:
        source_info = SourceInfo(f"{file_format} table", is_table=True)
    return build_steps(columns, matched, source_info, locate_row, options)


def read_json_rows(rows: Iterable[tuple[str, Any]], options: ColumnOptions, file: SourceFile) -> Iterator[StepBatch]:
    """Yield batches of steps from (location, row) pairs."""
    remaining = iter(rows)
    while block := list(islice(remaining, _JSON_BLOCK_ROWS)):
        columns = convert_rows_to_columns([row for _, row in block])
        yield parse_table_steps(columns, options, "JSON", file, [location for location, _ in block].__getitem__)


def read_csv(file: SourceFile, options: ColumnOptions) -> Iterator[StepBatch]:
    """Yield batches of steps from a CSV file. Arrow parses it, and Python's slower reader supplies line numbers."""
    import pyarrow as pa
    from pyarrow import compute, csv

    from rollforge.offline_rl.data.columns.decimal_marks import DecimalMarks

    table = CsvTable.from_path(file, lambda cells: _count_fields(cells, options))
    rows_read = 0
    if not table.header:
        return
    matched = match_columns(filter(None, table.header), options, str(file), is_row_per_step=True)
    decimal_marks = DecimalMarks(
        table, [name for field, names in matched.items() if field not in ID_FIELDS for name in names]
    )
    column_keys = [str(index) for index in range(len(table.header))]

    def handle_ragged_row(row: Any) -> str:
        return "error" if row.text.strip(f' \t"{table.delimiter}') else "skip"

    def locate_row(row: int) -> str:
        return next(islice(table.iter_rows(), rows_read + row, None))[0]

    try:
        with file.open() as stream:
            for batch in csv.open_csv(
                stream,
                csv.ReadOptions(
                    block_size=MAX_ROW_CHARACTERS // 4, skip_rows=table.header_line, column_names=column_keys
                ),
                csv.ParseOptions(
                    delimiter=table.delimiter, newlines_in_values=True, invalid_row_handler=handle_ragged_row
                ),
                csv.ConvertOptions(column_types=dict.fromkeys(column_keys, pa.string())),
            ):
                cells = [compute.utf8_trim_whitespace(column) for column in batch.columns]
                if compute.any(compute.equal(cells[0], "")).as_py():
                    is_nonempty = compute.not_equal(compute.binary_join_element_wise(*cells, ""), "")
                    cells = [column.filter(is_nonempty) for column in cells]
                if len(cells[0]):
                    columns = {name: column for name, column in zip(table.header, cells, strict=True) if name}
                    yield parse_table_steps(
                        decimal_marks.convert_decimal_commas(columns, locate_row), options, "CSV", file, locate_row
                    )
                    rows_read += len(cells[0])
    except pa.ArrowInvalid:
        # Python's reader locates the error, or accepts syntax that Arrow rejects, such as a space before a quote.
        for steps in read_json_rows(islice(table.iter_rows(), rows_read, None), options, file):
            steps.source_info.format = steps.source_info.format.replace("JSON", "CSV")
            yield steps


def _count_fields(cells: list[str], options: ColumnOptions) -> int:
    """Return the number of step fields that the header `cells` match, or 0 if a required field is missing."""
    try:
        return len(match_columns(cells, options, "", is_row_per_step=True))
    except InputError:
        return 0


def iter_parquet_batches(file: SourceFile) -> Iterator[tuple[dict[str, Any], RowLocator]]:
    """Yield the columns of each record batch, with a function that gives the location of a row."""
    from rollforge.offline_rl.data.columns.arrow import extract_columns

    first_row = 1
    with file.open() as stream:
        for batch in iter_record_batches(stream, str(file), BLOCK_BYTES):
            yield extract_columns(batch), lambda row, first_row=first_row: f"{file}, row {first_row + row}"  # type: ignore[misc]
            first_row += batch.num_rows
