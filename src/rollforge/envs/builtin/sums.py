"""The `sums` environment: addition of two small integers, used in the quickstart."""

import re
from decimal import Decimal

from rollforge.data.fields import require_field
from rollforge.errors import InputError
from rollforge.types import Row, Score, Split
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.seeds import derive_seed
from rollforge.utils.text import format_as_text

_NUMBER = re.compile(r"-?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?")
_MAX_OPERAND = 20
_HELD_OUT_PAIR_COUNT = 48


class Sums:
    """Add two small numbers. The last number in the completion is its answer."""

    def __init__(self, task: Row) -> None:
        self.answer = _parse_expected_answer(task)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return one task for each ordered pair of operands in `split`."""
        # Split by unordered pair, so 3 + 4 is never trained on while 4 + 3 is held out.
        pairs = [(low, high) for high in range(1, _MAX_OPERAND + 1) for low in range(1, high + 1)]
        pairs.sort(key=lambda pair: derive_seed("sums", *pair))
        split_pairs = pairs[:_HELD_OUT_PAIR_COUNT] if split == "held_out" else pairs[_HELD_OUT_PAIR_COUNT:]
        return [
            {"id": f"{left}+{right}", "prompt": f"What is {left} + {right}?", "answer": str(left + right)}
            for pair in split_pairs
            for left, right in dict.fromkeys([pair, pair[::-1]])
        ]

    @staticmethod
    def prepare(row: Row) -> None:
        """Raise InputError unless the row's `answer` is a number."""
        _parse_expected_answer(row)

    def reward(self, reply: str) -> Score:
        """Return 1 if the last number in the completion equals the expected answer, and 0 otherwise."""
        numbers = _NUMBER.findall(get_final_text(reply).replace("\N{MINUS SIGN}", "-"))
        if not numbers:
            return Score(0, parsed=False)
        answer = numbers[-1].replace(",", "")
        return Score(Decimal(answer) == self.answer, answer)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        return {"right": f"It is {self.answer:f}.", "wrong": f"It is {self.answer + 1:f}."}


def _parse_expected_answer(row: Row) -> Decimal:
    text = format_as_text(require_field(row, "answer"))
    if not re.fullmatch(rf"{_NUMBER.pattern}(?:[eE][-+]?\d{{1,2}})?", text):
        raise InputError(f"its answer should be a number, but is {text[:80]!r}.")
    return Decimal(text.replace(",", ""))
