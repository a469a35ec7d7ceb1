"""Reads a Hugging Face data set, named as hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT."""

from collections.abc import Collection, Iterator
from typing import Any

from rollforge.errors import InputError
from rollforge.utils.arrow_nulls import remove_padding
from rollforge.utils.extras import require_extra

HUB_PREFIX = "hf:"


def read_hub_rows(source: str, columns: Collection[str]) -> Iterator[tuple[str, Any]]:
    """Yield each row with its location, without the nulls that Arrow pads nested objects with."""
    parts = source.removeprefix(HUB_PREFIX).split(":")
    if len(parts) not in (2, 3) or not all(parts):
        raise InputError(
            f"'{source}' should be hf:NAME:SPLIT or hf:NAME:CONFIG:SPLIT, as in hf:openai/gsm8k:main:test."
        )
    require_extra("A hub data set", "datasets")
    from datasets import load_dataset

    try:
        rows = load_dataset(*parts[:-1], split=parts[-1])
    except Exception as error:  # the hub's errors and the library's share no base class
        raise InputError(f"{source} could not be loaded: {error}") from error
    yield from remove_padding(
        lambda: ((f"{source}, row {row_number}", row) for row_number, row in enumerate(rows, 1)), columns
    )
