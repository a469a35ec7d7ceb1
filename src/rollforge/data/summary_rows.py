"""Rejects spreadsheet rows that are not data: totals below the table, and units below its header."""

import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

from rollforge.data.fields import is_filled
from rollforge.errors import InputError
from rollforge.types import Row
from rollforge.utils.text import parse_number

type ReadRows = Callable[[], Iterable[tuple[str, Row]]]

# The patterns serve both Python's regular expressions and Arrow's.
_TOTAL = (
    r"(?:\S+ (?:\S\d* )?)?(?:sub-?)?tota(?:ls?|ux|le|al|lt)|(?:gesamt|zwischen)?summe|gesamt(?:ergebnis)?|insgesamt|"
    r"suma|somme|razem|toplam|итого|всего|合计|合計|总计|總計|総計|小计|小計|합계"
)
_STATISTIC = r"sum|average|avg\.?|mean|median|count|min(?:imum)?|max(?:imum)?|std|mittelwert|durchschnitt|moyenne|平均"
_LABEL_SUFFIX = r"(?: ?\(.*\))? ?:?\s*$"
TOTAL_LABEL = rf"(?i)^\s*(?:{_TOTAL}){_LABEL_SUFFIX}"
SUMMARY_LABEL = rf"(?i)^\s*(?:{_TOTAL}|{_STATISTIC}){_LABEL_SUFFIX}"

_MIN_ROWS_ABOVE_TOTALS = 3  # with fewer, a row equals the sum of the others by chance too often
_MAX_LABEL_LENGTH = 40
_SUMMARY_LABEL = re.compile(SUMMARY_LABEL)
_STARTS_WITH_TOTAL = re.compile(rf"(?i)\s*(?:{_TOTAL})\b")
_SUBTOTAL_LABEL = re.compile(rf"(?i)\s*(?:sub-?total|grand total|zwischensumme){_LABEL_SUFFIX}")
_UNIT = re.compile(
    r"[(\[][^\d()\[\]]{1,16}\d?[)\]]|[-\N{EN DASH}%$€£]|°[CF]?|(?:[kcmµ]?(?:m|g|s|l|W|Wh|J|N|Pa|V|Hz)[23²³]?/?){1,2}|"
    r"km/h|h|min|sec|bar|USD|EUR|(?i:text|str|string|int|integer|float|number|numeric|units?|points)"
)
_NUMBER_DECORATION = re.compile(r"[\s$€£%]|,(?=\d{3}\b)")


def reject_summary_rows(read_rows: ReadRows) -> Iterator[tuple[str, Row]]:
    """Yield the rows. Raise InputError at a row of units or subtotals, and after the last row if it holds totals."""
    previous: tuple[str, Row] | None = None
    last: tuple[str, Row] | None = None
    label_location = ""  # the location of the first trailing row with a summary label
    used_labels: set[str] = set()  # labels of rows that precede data, which are therefore data too
    trailing_labels: set[str] = set()
    for index, (location, row) in enumerate(read_rows()):
        if index == 1 and last and _is_units_row(last[1], row):
            raise InputError(
                f"{last[0]} looks like a row of units or types, not like data. Remove it, or use a JSONL file if it "
                "is data."
            )
        if (label := _find_summary_label(row)) and _SUBTOTAL_LABEL.match(label):
            raise _make_totals_error(location)
        if label and index and label not in used_labels:
            label_location = label_location or location
            trailing_labels.add(label)
        elif label or trailing_labels:
            used_labels |= {*trailing_labels, label or ""}
            trailing_labels.clear()
            label_location = ""
        previous, last = last, (location, row)
        yield last
    if label_location:
        raise _make_totals_error(label_location)
    if previous and last and _has_different_shape(last[1], previous[1]) and _has_column_sums(last[1], read_rows):
        raise _make_totals_error(last[0])


@dataclass
class ColumnTotal:
    """The sum of a column's values, and how many of them are non-zero."""

    total: float = 0.0
    nonzero_count: int = 0


def is_totals_row(values: Sequence[float], columns: Sequence[ColumnTotal], row_count: int, min_matches: int) -> bool:
    """Return whether each value is the sum or the mean of the `row_count` values above it in its column.

    At least `min_matches` values must be sums of several non-zero terms.
    """
    if row_count < _MIN_ROWS_ABOVE_TOTALS:
        return False
    # A spreadsheet sums its cells before they are rounded for export. Several columns rule out a chance match.
    tolerance = 1e-2 if min_matches > 1 and len(values) > 2 else 1e-4
    match_count = 0
    for value, column in zip(values, columns, strict=True):
        is_mean = math.isclose(value, column.total / row_count, rel_tol=1e-2, abs_tol=1e-9)
        if not (is_mean or math.isclose(value, column.total, rel_tol=tolerance, abs_tol=1e-9)):
            return False
        if not is_mean and column.nonzero_count >= _MIN_ROWS_ABOVE_TOTALS:
            match_count += 1
    return match_count >= min_matches


def _make_totals_error(location: str) -> InputError:
    return InputError(
        f"{location} looks like a row of totals, not like data. Remove it, or use a JSONL file if it is data."
    )


def _parse_amount(cell: object) -> float | None:
    """Return the number in `cell`, ignoring currency symbols, percent signs and thousands separators, or None."""
    if isinstance(cell, str):
        cell = _NUMBER_DECORATION.sub("", cell) if len(cell) <= _MAX_LABEL_LENGTH else None
    return None if isinstance(cell, bool) else parse_number(cell)


def _find_summary_label(row: Row) -> str | None:
    """Return the summary label in `row`, such as `Total`, if all its other non-empty cells are numbers."""
    labels = []
    for cell in row.values():
        if isinstance(cell, str) and len(cell) > _MAX_LABEL_LENGTH:
            return None
        if isinstance(cell, str) and not cell.isdecimal() and _SUMMARY_LABEL.match(cell):
            labels.append(cell)
    if not labels or any(
        is_filled(cell) and cell not in labels and _parse_amount(cell) is None for cell in row.values()
    ):
        return None
    return labels[0].strip().casefold()


def _is_units_row(first: Row, second: Row) -> bool:
    """Return whether every non-empty cell of `first` is a unit, and at least one is above a number in `second`."""
    cells = {name: cell for name, cell in first.items() if is_filled(cell)}
    if not all(isinstance(cell, str) and _UNIT.fullmatch(cell.strip()) for cell in cells.values()):
        return False
    return any(_parse_amount(second.get(name)) is not None for name in cells)


def _has_different_shape(last: Row, previous: Row) -> bool:
    """Return whether `last` resembles a totals row, or lacks a value or a number where `previous` has one."""
    if all(_parse_amount(cell) is not None or _STARTS_WITH_TOTAL.match(str(cell)) for cell in last.values()):
        return True
    return any(
        (is_filled(previous_cell) and not is_filled(last.get(name)))
        or (_parse_amount(previous_cell) is not None and _parse_amount(last.get(name)) is None)
        for name, previous_cell in previous.items()
    )


def _has_column_sums(last: Row, read_rows: ReadRows) -> bool:
    """Return whether the numbers in the `last` row are the sums or means of their columns. This rereads all rows."""
    amounts = {name: amount for name, cell in last.items() if (amount := _parse_amount(cell)) is not None}
    if not amounts:
        return False
    columns = {name: ColumnTotal() for name in amounts}
    row_count = 0
    for (_, row), _ in pairwise(read_rows()):
        row_count += 1
        for name, column in columns.items():
            amount = _parse_amount(row.get(name)) or 0.0
            column.total += amount
            column.nonzero_count += int(amount != 0)
    # A row that has only numbers is like any other, so one matching column is not enough.
    min_matches = 2 if len(amounts) == len(last) else 1
    return is_totals_row(list(amounts.values()), list(columns.values()), row_count, min_matches)
