"""Reads a CSV or TSV file: detects its delimiter and header, and yields its rows as text."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

from rollforge.errors import InputError
from rollforge.utils.decimal_marks import (
    NumberStyle,
    classify_number,
    detect_decimal_mark,
    is_comma_style,
    parse_comma_style_cell,
)
from rollforge.utils.files import MAX_ROW_CHARACTERS, Readable, make_row_too_long_error, open_text
from rollforge.utils.text import normalize_name

type Record = tuple[int, list[str]]  # the line on which a row ends, and its cells

_MAX_COLUMNS = 100_000
_HEADER_SEARCH_ROWS = 20  # the header is within this many rows of the start
_SNIFFED_CHARACTERS = 200  # per row, after each cell is reduced to one character
_MAX_NAME_CHARACTERS = 1000
_SAMPLED_CELLS = 20_000  # sampled to detect a numeric data set's decimal mark
_DELIMITERS = "\t;,|"  # the sniffer prefers earlier ones; a comma is the most likely to be part of a name
_NO_DELIMITER = "\N{INFORMATION SEPARATOR ONE}"
_DELIMITERS_TO_COMMA = str.maketrans(dict.fromkeys(_DELIMITERS, ","))
_CELL = re.compile(r"""(?:[^,;\t|\n"]++|"[^"]*+"|")++""")


@dataclass(frozen=True)
class CsvTable:
    """The dialect and header of a CSV or TSV file, from which its rows can be read repeatedly."""

    path: Readable
    delimiter: str
    header: list[str]  # "" for an unnamed column
    header_line: int
    keeps_indentation: bool = False  # false if the header is padded, since spaces then align the columns

    @classmethod
    def from_path(cls, path: Readable, count_known_names: Callable[[list[str]], int]) -> "CsvTable":
        """Detect the file's delimiter and header.

        The header is the first row for which `count_known_names` finds names. Rows above it are a title, and are
        skipped.
        """
        leading_rows = _read_leading_rows(path)
        if not leading_rows:
            return cls(path, _NO_DELIMITER, [], 0)
        leading_rows = leading_rows[_find_header_index(leading_rows, count_known_names) :]
        delimiter = _sniff_delimiter(path, [lines for lines, _ in leading_rows])
        line, cells = next(_iter_records(path, delimiter, leading_rows[0][0].start))
        if len(cells) > _MAX_COLUMNS:
            raise InputError(f"{path}, line {line} has more columns than the limit, {_MAX_COLUMNS:,}.")
        names = [cell.strip() for cell in cells]
        for name, count in Counter(normalize_name(name) for name in names if name).items():
            if count > 1:
                raise InputError(
                    f"{path}, line {line}: the header names '{name}' {count} times. Give each column its own name."
                )
        with open_text(path) as file:
            header_text = next(islice(file, line - 1, None))
        is_padded = re.search(f"^ | {re.escape(delimiter)}|{re.escape(delimiter)} ", header_text) is not None
        return cls(path, delimiter, names, line, keeps_indentation=not is_padded)

    def iter_rows(self) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield each row with its location. Only decimal commas in a semicolon-delimited file are converted."""
        file_name = str(self.path)
        header = self.header
        column_count = max((column_number for column_number, name in enumerate(header, 1) if name), default=0)
        names = [normalize_name(name) for name in header[:column_count]]
        first_name = header[0].casefold() if header else ""
        has_unnamed_columns = "" in header
        for line, cells in self._iter_data_records():
            location = f"{file_name}, line {line}"
            if len(cells) != column_count and (len(cells) < column_count or "".join(cells[column_count:]).strip()):
                raise self._make_cell_count_error(location, len(cells), column_count)
            if (
                column_count > 1
                and cells[0].strip().casefold() == first_name
                and [*map(normalize_name, cells[:column_count])] == names
            ):
                raise InputError(f"{location} repeats the header, as in concatenated files. Remove it.")
            row = dict(zip(header, cells, strict=False))
            if has_unnamed_columns:
                row.pop("", None)
            yield location, self._convert_decimal_commas(row, location) if self.delimiter == ";" else row

    @cached_property
    def comma_columns(self) -> set[str]:
        """The columns that use decimal commas, detected from the first rows. For data sets with only numeric cells."""
        columns_by_mark: dict[str | None, set[str]] = {",": set(), ".": set(), None: set()}
        for name, cell in self._iter_numeric_cells(max_rows=_SAMPLED_CELLS // len(self.header) + 2):
            columns_by_mark[detect_decimal_mark(cell)].add(name)
        return set(self.header) - columns_by_mark["."] if columns_by_mark[","] - columns_by_mark["."] else set()

    @cached_property
    def _number_styles(self) -> dict[str, set[NumberStyle]]:
        """The number styles that occur in each column, over the entire table."""
        styles: dict[str, set[NumberStyle]] = {name: set() for name in self.header}
        for name, cell in self._iter_numeric_cells():
            styles[name].add(classify_number(cell))
        return styles

    def _iter_numeric_cells(self, max_rows: int | None = None) -> Iterator[tuple[str, str]]:
        """Yield the column name and the stripped text of each cell that ends in a digit."""
        for _, cells in islice(self._iter_data_records(), max_rows):
            for name, cell in zip(self.header, map(str.strip, cells), strict=False):
                if cell[-1:].isdigit():
                    yield name, cell

    def _convert_decimal_commas(self, row: dict[str, str], location: str) -> dict[str, str]:
        """Convert cells like `3,5` to `3.5` in `row`, in columns where commas are not list or thousands separators."""
        for name, cell in row.items():
            if is_comma_style(number := cell.strip()):
                column_styles = self._number_styles[name]
                try:
                    row[name] = parse_comma_style_cell(number, column_styles) or cell
                except ValueError as error:
                    raise InputError(f"{location}, field '{name}': {error}") from None
        return row

    def _make_cell_count_error(self, location: str, cell_count: int, column_count: int) -> InputError:
        return InputError(
            f"{location} has {cell_count} cells, but the header (line {self.header_line}: "
            f"{self.delimiter.join(self.header)[:80]}) has {column_count}. Every row needs a cell for each "
            f"column, and a cell that holds {self.delimiter!r} needs double quotes."
        )

    def _iter_data_records(self) -> Iterator[Record]:
        return _iter_records(self.path, self.delimiter, self.header_line, self.keeps_indentation)


def _read_leading_rows(path: Readable) -> list[tuple[range, list[str]]]:
    """Return the zero-based line range and non-empty cells of each leading row.

    Cells are split at any delimiter, since a title row has no dialect.
    """
    rows: list[tuple[range, list[str]]] = []
    try:
        for end, cells in islice(_iter_records(path, None), _HEADER_SEARCH_ROWS):
            cells = cells[: _MAX_COLUMNS + 1]
            start = max(end - 1 - "".join(cells).count("\n"), rows[-1][0].stop if rows else 0)
            rows.append((range(start, end), [*filter(str.strip, cells)]))
    except InputError:
        if not rows:  # otherwise the error is raised when that row is read
            raise
    return rows


def _find_header_index(rows: list[tuple[range, list[str]]], count_known_names: Callable[[list[str]], int]) -> int:
    """Return the index of the header among the leading `rows`."""
    widths = [len(cells) for _, cells in rows]
    known_counts = [
        count_known_names([cell for cell in cells if len(cell) <= _MAX_NAME_CHARACTERS]) for _, cells in rows
    ]
    for index, count in enumerate(known_counts):
        # A single known name directly below a row that is at least as wide may be a data value.
        may_be_value = (
            index and rows[index - 1][0].stop == rows[index][0].start and widths[index - 1] >= widths[index] > 1
        )
        if count > bool(may_be_value):
            next_index = min(index + 1, len(rows) - 1)  # a title such as "Question, week 3" also has a known name
            is_title = known_counts[next_index] > count and (
                widths[next_index] > widths[index] or known_counts[next_index] == widths[next_index]
            )
            return next_index if is_title else index
    # No name is known. Leading single-cell rows are a title, unless single-cell rows also occur later.
    multi_cell_indices = [index for index, width in enumerate(widths) if width > 1]
    return (
        multi_cell_indices[0]
        if multi_cell_indices and len(multi_cell_indices) == len(rows) - multi_cell_indices[0]
        else 0
    )


def _sniff_delimiter(path: Readable, spans: list[range]) -> str:
    """Return the delimiter, detected from `spans`, the line ranges of the header and the first rows.

    Each cell is reduced to one letter, since prose, apostrophes and JSON mislead the sniffer. The candidates are the
    delimiters that occur in the header, so a single column needs no quotes.
    """
    rows = []
    consumed_lines = 0
    with open_text(path) as file:
        for span in spans:
            text = "".join(islice(file, span.start - consumed_lines, span.stop - consumed_lines))
            consumed_lines = span.stop
            rows.append(_CELL.sub("x", text.rstrip("\n"), count=_SNIFFED_CHARACTERS)[:_SNIFFED_CHARACTERS])
    if not (candidates := [delimiter for delimiter in _DELIMITERS if delimiter in rows[0]]):
        return _NO_DELIMITER
    from clevercsv import Detector

    # With one candidate, sniff only the header: short rows could hide the delimiter, and are reported when read.
    dialect = Detector().detect("\n".join(rows if candidates[1:] else rows[:1]), delimiters=candidates)
    if not (dialect and dialect.delimiter):
        raise InputError(
            f"{path}, line {spans[0].stop}: the columns may be separated by {' or '.join(map(repr, candidates))}. "
            "Put double quotes around each name that holds one of these."
        )
    return str(dialect.delimiter)


def _restore_indentation(cells: list[str], lines: list[str], delimiter: str) -> list[str]:
    """Return `cells` with leading spaces restored from the raw `lines`. A single space is part of the delimiter."""
    raw_cells = next(csv.reader(lines, delimiter=delimiter))
    if len(raw_cells) != len(cells):
        return cells
    return [
        raw if cell and raw.startswith("  ") and raw.lstrip(" ") == cell else cell
        for raw, cell in zip(raw_cells, cells, strict=True)
    ]


def _iter_records(
    path: Readable, delimiter: str | None, skipped_lines: int = 0, keeps_indentation: bool = False
) -> Iterator[Record]:
    """Yield the last line number and the cells of each non-empty row.

    If `delimiter` is None, any delimiter ends a cell and stray quotes are accepted.
    """
    remaining_characters = MAX_ROW_CHARACTERS
    last_line = skipped_lines
    record_lines: list[str] = []

    def iter_lines() -> Iterator[str]:
        nonlocal remaining_characters
        while line := file.readline(remaining_characters + 1):
            if (remaining_characters := remaining_characters - len(line)) < 0:
                raise make_row_too_long_error(
                    f"{path}, line {last_line + 1}", advice=" Look there for a quote that is not closed."
                )
            line = line.lstrip("\ufeff")  # concatenated files keep their byte-order marks
            record_lines.append(line)
            yield line if delimiter else line.translate(_DELIMITERS_TO_COMMA)

    csv.field_size_limit(MAX_ROW_CHARACTERS)
    with open_text(path) as file:
        for _ in range(skipped_lines):
            file.readline()
        reader = csv.reader(iter_lines(), delimiter=delimiter or ",", skipinitialspace=True, strict=bool(delimiter))
        try:
            for cells in reader:
                remaining_characters = MAX_ROW_CHARACTERS
                last_line = skipped_lines + reader.line_num
                if any(map(str.strip, cells)):
                    is_indented = keeps_indentation and f"{delimiter}  " in f"{delimiter}{''.join(record_lines)}"
                    yield (
                        last_line,
                        _restore_indentation(cells, record_lines, delimiter or ",") if is_indented else cells,
                    )
                record_lines.clear()
        except csv.Error as error:
            raise InputError(
                f"{path}, line {last_line + 1}: not a valid table. Check its quotes: a cell that begins with one "
                'must be quoted entirely, with its inner quotes doubled, as in """Hi"" means what?".'
            ) from error
