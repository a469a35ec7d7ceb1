"""Converts the decimal commas of Arrow text columns: of one column, or of a CSV file one block at a time."""

from collections.abc import Iterable
from typing import Any

from pyarrow import compute

from rollforge.data.csv_reader import CsvTable
from rollforge.errors import InputError
from rollforge.offline_rl.data.columns.errors import InvalidValue, RowLocator
from rollforge.offline_rl.data.spaces import Path
from rollforge.utils.decimal_marks import AMBIGUOUS_COMMA_MESSAGE, COMMA_GROUPED_STYLE, COMMA_STYLE, THOUSANDS_SEPARATOR

_MIXED_MARKS_MESSAGE = "but other cells have decimal commas. Write all in one way, with no thousands separator."


class DecimalMarks:
    """Tracks which columns use decimal commas. The format is detected from the first rows; later rows must match."""

    def __init__(self, table: CsvTable, used_columns: Iterable[str]) -> None:
        used_columns = list(dict.fromkeys(used_columns))
        self._comma_columns = (
            [] if table.delimiter == "," else [name for name in used_columns if name in table.comma_columns]
        )
        self._undecided_columns = used_columns if table.delimiter == ";" and not table.comma_columns else []
        self._ambiguous_cell = ""
        self._has_commas = False

    def convert_decimal_commas(self, columns: dict[str, Any], locate_row: RowLocator) -> dict[str, Any]:
        """Replace decimal commas in `columns` with points, in place. Raise InputError if the two marks are mixed."""
        for name in self._comma_columns:
            cells = columns[name]
            is_comma_style = compute.match_substring_regex(cells, COMMA_STYLE)
            if (row := _find_first_decimal_point(cells, compute.invert(is_comma_style))) >= 0:
                raise InputError(
                    f"{locate_row(row)}, field '{name}': {cells[row].as_py()!r} has a decimal point, "
                    f"{_MIXED_MARKS_MESSAGE}"
                )
            with_decimal_points = compute.replace_substring(
                compute.replace_substring_regex(cells, THOUSANDS_SEPARATOR, ""), ",", "."
            )
            columns[name] = compute.if_else(is_comma_style, with_decimal_points, cells)
        # Without an unambiguous decimal point, a later 0,5 implies that 1.200 is 1200.
        for name in self._undecided_columns:
            cells = columns[name]
            is_comma_style = compute.match_substring_regex(cells, COMMA_STYLE)
            if _find_first_decimal_point(cells, compute.invert(is_comma_style)) >= 0:
                self._undecided_columns = []
                return columns
            if not self._ambiguous_cell and (row := _find_first_decimal_point(cells, is_comma_style)) >= 0:
                self._ambiguous_cell = f"{locate_row(row)}, field '{name}': {cells[row].as_py()!r}"
            self._has_commas |= _has_substring(cells.filter(is_comma_style), ",")
        if self._undecided_columns and self._ambiguous_cell and self._has_commas:
            raise InputError(f"{self._ambiguous_cell} may have a decimal point, {_MIXED_MARKS_MESSAGE}")
        return columns


def resolve_commas(cells: Any, raw_cells: Any, path: Path) -> Any:
    """Return `cells` with thousands separators removed, or with decimal commas replaced by points.

    Raise InvalidValue, quoting the cell from `raw_cells`, if the column's commas are ambiguous.
    """
    with_comma = cells.filter(compute.match_substring(cells, ","))
    are_grouped = compute.all(compute.match_substring_regex(with_comma, COMMA_GROUPED_STYLE)).as_py()
    if are_grouped and _has_substring(with_comma, "."):  # 1,250.5 shows that the commas separate thousands
        return compute.replace_substring(cells, ",", "")
    if len(with_comma) and (are_grouped or _has_substring(cells, ".")):
        row = compute.index(cells, with_comma[0]).as_py()
        raise InvalidValue(row, f"{raw_cells[row].as_py()!r} {AMBIGUOUS_COMMA_MESSAGE}", path)
    return compute.replace_substring(cells, ",", ".")


def _has_substring(cells: Any, text: str) -> bool:
    return bool(compute.any(compute.match_substring(cells, text)).as_py())


def _find_first_decimal_point(cells: Any, mask: Any) -> int:
    """Return the first row in `mask` whose cell is a number with a decimal point, or -1 if there is none."""
    rows = compute.indices_nonzero(compute.and_(mask, compute.match_substring(cells, ".")))
    matches = rows.filter(compute.match_substring_regex(cells.take(rows), r"^[-+]?[0-9]*[.][0-9]+$"))
    return int(matches[0].as_py()) if len(matches) else -1
