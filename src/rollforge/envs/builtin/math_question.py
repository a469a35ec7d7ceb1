"""Parses the values in a math question, to distinguish a completion's answer from restated inputs."""

import re
from dataclasses import dataclass
from functools import cached_property

from rollforge.envs.builtin.math_notation import normalize_notation

_NUMBER_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine", "ten")
_TIME_UNIT = r"(?:second|minute|hour|day|night|week|month|year)"
_DURATION = re.compile(rf" (?:\w+ )?{_TIME_UNIT}s?\b")
_DURATION_REQUEST = re.compile(
    r"\b(?:how (?:long|soon|old|often|fast|quickly)|time|duration|when (?:will|would|does|did|is)"
    rf"|(?:many|number of) (?:\w+ ){{0,2}}{_TIME_UNIT}s|(?:which|what) {_TIME_UNIT}|in {_TIME_UNIT}s)\b",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Question:
    """The text of a math task's user messages."""

    text: str

    @cached_property
    def _values(self) -> set[str]:
        text = re.sub(r"(?<=\d),(?=\d{3})", "", normalize_notation(self.text)).lower()
        tokens = set(re.findall(r"\d+(?:\.\d+)?%?|[a-z]+", text))
        numerals = {token for token in tokens if token[0].isdigit()}
        return numerals | {str(value) for value, word in enumerate(_NUMBER_WORDS) if word in tokens}

    def has_value(self, expression: str) -> bool:
        """Return whether `expression` is a number that occurs in the question, in digits or as a word."""
        value = expression.strip("$").replace(",", "")
        return value in self._values

    def is_unrequested_duration(self, suffix: str) -> bool:
        """Return whether `suffix`, the text after a number, is a time unit that the question does not request."""
        return bool(_DURATION.match(suffix)) and not _DURATION_REQUEST.search(self.text)
