"""Cell parsing errors. Each stores a row index, which the caller converts to a file location."""

from collections.abc import Callable

from rollforge.errors import InputError
from rollforge.offline_rl.data.spaces import Path, format_leaf_name

type RowLocator = Callable[[int], str]  # a row's index in its block -> its location, for error messages


class InvalidValue(Exception):
    """A cell that cannot be parsed. `row` is its index in the block, and `path` identifies the leaf."""

    def __init__(self, row: int, cause: str, path: Path = ()) -> None:
        self.row = row
        self.cause = cause
        self.path = path

    def to_input_error(self, locate_row: RowLocator, field: str) -> InputError:
        """Return an InputError that names the row's location and `field`."""
        return InputError(f"{locate_row(self.row)}, field '{format_leaf_name(field, self.path)}': {self.cause}")


class MissingValue(InvalidValue):
    """A cell that is empty, not numeric or not finite."""

    def to_input_error(self, locate_row: RowLocator, field: str) -> InputError:
        """Return a MissingValueError that names the row's location and `field`."""
        return MissingValueError(str(super().to_input_error(locate_row, field)))


class MissingValueError(InputError):
    """An InputError for a `MissingValue`, with its file location. In a table, `skip_bad_rows` drops the row instead."""
