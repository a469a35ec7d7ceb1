"""Types for expected answers that compare correctly with a completion, whether they were loaded as numbers or strings.

Each value keeps its base type, and a number equals its string form under `==`. Sets and dicts look up an item by a
single hash, which cannot match both 4 and "4", so hashing a numeric answer raises UnhashableAnswerError. Booleans, and
numbers in fields without an answer name, keep their exact type, and the completion's type implements `==` for them.
"""

import re
import traceback
from collections.abc import Callable, Iterator
from decimal import Decimal
from functools import lru_cache
from numbers import Integral, Number
from typing import Any, NoReturn

from rollforge.errors import InputError
from rollforge.types import Row
from rollforge.utils.text import format_as_text, normalize_name

_TRIMMED_FIELDS = ("answer", "expected_answer", "solution")
_ANSWER_NAME = re.compile(r"(^|_)(answer|solution|expected|gold|truth)s?$|^(expected|gold)_|^(ans|gt)$")
_AMBIGUOUS_ANSWER_NAME = re.compile(r"(^|_)(correct|label|reference|target|result|output)s?$")
_NUMBER = re.compile(r"[-+]?([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,3})?")
_IDENTIFIER_NAME = re.compile(r"(^|_)(id|idx|index|seed)s?$")
_BOOLEANS = {"true": True, "false": False}
_TEXT_METHODS = ("strip", "lower", "upper", "casefold", "replace", "split")


class UnhashableAnswerError(InputError, TypeError):
    """A numeric answer was hashed. It is also a TypeError, so that caches fall back as for any unhashable value."""


class _NumericAnswer:
    """A mixin for numbers that equal their text form and support common `str` methods."""

    def __eq__(self, other: object) -> bool:
        return _is_text_of_value(other, self) if isinstance(other, str) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal

    def __hash__(self) -> NoReturn:
        caller = traceback.extract_stack(limit=2)[0]
        raise UnhashableAnswerError(
            f"{caller.filename}, line {caller.lineno}: the task's answer {self} is a number, and a set or dict cannot "
            f"match it with both {self} and '{self}'. Convert it first: str(answer) to look it up among text, or "
            f"{'float' if isinstance(self, float) else 'int'}(answer) among numbers."
        )

    def __getattr__(self, name: str) -> Any:
        if name not in _TEXT_METHODS:
            raise AttributeError(f"the answer is a number, which has no attribute '{name}'")
        return getattr(str(self), name)


class _IntegerAnswer(_NumericAnswer, int):
    pass


class _FloatAnswer(_NumericAnswer, float):
    def __str__(self) -> str:
        return format_as_text(float(self))


class _TextAnswer(str):
    """A string that represents a number or a boolean, such as a CSV cell, so that `int(reply) == answer` is true."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if isinstance(other, bool) and not _NUMBER.fullmatch(self):
            return _is_text_of_value(self, other)
        if not isinstance(other, Number) or not _NUMBER.fullmatch(self):
            return super().__eq__(other)
        return (float(self) if isinstance(other, float) else Decimal(self)) == other

    def __ne__(self, other: object) -> bool:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal


class CompletionText(str):
    """A completion for a task with a numeric answer, so that `answer in reply` searches for the number's text."""

    __slots__ = ()

    def __contains__(self, part: object) -> bool:
        return super().__contains__(format_as_text(part) if isinstance(part, int | float) else part)  # type: ignore[operator]


def _preserve_string_type(method: Callable[..., Any]) -> Any:
    """Wrap a method of `str` so that the strings in its result have the type of `self`."""

    def call_method(self: str, /, *arguments: Any, **keywords: Any) -> Any:
        result = method(self, *arguments, **keywords)
        return type(self)(result) if isinstance(result, str) else type(result)(map(type(self), result))

    return call_method


class _ComparableCompletion(CompletionText):
    """A completion that equals the number or boolean that it represents, also after methods such as `strip`."""

    __slots__ = ()
    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        return _is_text_of_value(self, other) if isinstance(other, int | float) else super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        is_equal = self.__eq__(other)
        return is_equal if is_equal is NotImplemented else not is_equal

    strip = _preserve_string_type(str.strip)
    lstrip = _preserve_string_type(str.lstrip)
    rstrip = _preserve_string_type(str.rstrip)
    lower = _preserve_string_type(str.lower)
    upper = _preserve_string_type(str.upper)
    casefold = _preserve_string_type(str.casefold)
    replace = _preserve_string_type(str.replace)
    removeprefix = _preserve_string_type(str.removeprefix)
    removesuffix = _preserve_string_type(str.removesuffix)
    split = _preserve_string_type(str.split)
    rsplit = _preserve_string_type(str.rsplit)
    splitlines = _preserve_string_type(str.splitlines)
    partition = _preserve_string_type(str.partition)
    rpartition = _preserve_string_type(str.rpartition)


@lru_cache(maxsize=4096)
def is_answer_name(name: str, include_ambiguous: bool = True) -> bool:
    """Return whether a field or parameter called `name` contains the expected answer.

    Names such as `target` or `label` may instead refer to environment state, and match only with `include_ambiguous`.
    """
    name = normalize_name(name)
    return bool(_ANSWER_NAME.search(name) or (include_ambiguous and _AMBIGUOUS_ANSWER_NAME.search(name)))


def make_comparable_answer(answer: Any) -> Any:
    """Return `answer`, a scalar or a list (which is copied), with types for which a number equals its string form."""
    if type(answer) in (list, tuple):
        return type(answer)(map(_make_scalar_comparable, answer))
    return _make_scalar_comparable(answer)


def make_answers_comparable(row: Row, include_ambiguous: bool = True) -> Row:
    """Apply `make_comparable_answer` in place to the answers of `row` and of its nested dicts, and return `row`."""
    for name, value in row.items():
        if isinstance(value, str) and normalize_name(str(name)) in _TRIMMED_FIELDS:
            value = value.strip(" \N{NO-BREAK SPACE}") or value
        if isinstance(value, dict):
            make_answers_comparable(value, include_ambiguous)
        elif is_answer_name(str(name), include_ambiguous):
            row[name] = make_comparable_answer(value)
    return row


def select_completion_type(row: Row, include_unnamed: bool) -> type[str]:
    """Return the simplest completion type that compares correctly with `row`, after `make_answers_comparable`.

    With `include_unnamed`, any number or boolean is a candidate answer if no field has an unambiguous answer name.
    """
    cells = list(_iterate_cells(row))
    if any(is_answer_name(name, include_ambiguous=False) for name, _ in cells):
        include_unnamed = False
    for name, value in cells:
        may_be_answer = is_answer_name(name) or (include_unnamed and not _IDENTIFIER_NAME.search(name.lower()))
        if may_be_answer and type(value) in (bool, int, float):
            return _ComparableCompletion
    return CompletionText if any(isinstance(value, _NumericAnswer) for _, value in cells) else str


def _iterate_cells(row: Row) -> Iterator[tuple[str, object]]:
    """Yield each field's name with its value, or with each item of its list, in `row` and its nested dicts."""
    for name, value in row.items():
        if isinstance(value, dict):
            yield from _iterate_cells(value)
        else:
            for item in value if isinstance(value, list | tuple) else [value]:
                yield str(name), item


def _is_text_of_value(text: str, value: Any) -> bool:
    """Return whether `text` represents the number or boolean `value`."""
    text = str(text)
    if isinstance(value, bool):
        return _BOOLEANS.get(text.lower()) is value
    if isinstance(value, float) and _NUMBER.fullmatch(text):  # parsing lost the formatting of 2.50 and 4.0
        return float(text) == float(value)
    return text == str(value)


def _make_scalar_comparable(answer: Any) -> Any:
    if type(answer) is str:
        return _TextAnswer(answer) if _NUMBER.fullmatch(answer) or answer.lower() in _BOOLEANS else answer
    is_numpy = type(answer).__module__ == "numpy"
    if type(answer) is int or (is_numpy and isinstance(answer, Integral)):
        return _IntegerAnswer(answer)
    if type(answer) is float or (is_numpy and isinstance(answer, float)):
        return _FloatAnswer(answer)
    return answer
