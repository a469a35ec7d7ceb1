"""Compares two mathematical answers with math-verify."""

import re
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from itertools import product
from typing import Any

import sympy
from math_verify import LatexExtractionConfig, parse, verify

_WITH_UNITS = LatexExtractionConfig()
_WITHOUT_UNITS = LatexExtractionConfig(normalization_config=replace(_WITH_UNITS.normalization_config, units=False))
# math-verify would delete these as units: a final variable (2t, x + c), or a word and the numbers after it.
_NOT_A_UNIT = re.compile(
    r"(?:[-+=<>] *[a-z]|(?<![a-zA-Z])(?:[tcd]|ab|bc)|\\pi +[a-z])$|\\(?:text|mbox|math)[a-z]*\{[^\d]*+(?<![-^{])\d"
)
_UNIT_LETTER = "([cdghlmost])"  # the single letters that math-verify deletes as units
_ATTACHED_LETTER = re.compile(rf"(?<=[\d}}]){_UNIT_LETTER}$")
_FINAL_LETTER = re.compile(
    rf"(?<![a-zA-Z\\]){_UNIT_LETTER}(?= *(?:\\text\{{[^{{}}\d]*\}})?$)|\\(?:text|mathrm)\{{ ?{_UNIT_LETTER}\}}$"
)
# math-verify ignores a number's base, and a.m. or p.m. Either may be omitted, but must not differ.
_QUALIFIERS = (re.compile(r"^[\dA-F.]+_\{?(\d+)\}?$"), re.compile(r"(?i)(?<![a-z\\])([ap])\.?m\b\.?\}?$"))
_EQUALITY = re.compile(r"(?<![<>!])=|\\approx")
_PERCENT = re.compile(r"\\?%")
_DECIMAL_COMMA = re.compile(r"(?![1-9]\d{0,2},\d{3}$|-[1-9]\d{0,2},\d{3}$)(-?\d+)(?:,|\{,\})(\d+)")
_ROUNDING_TOLERANCE = 0.05  # the largest relative error of rounding to two significant digits
_MAX_CANONICAL_CHARACTERS = 200


def grade(answer: str, expected_answer: str) -> tuple[bool, str | None]:
    """Return whether `answer` equals `expected_answer`, and its canonical form (None if it cannot be parsed)."""
    if not _parse_latex(expected_answer):
        raise ValueError(f"the expected answer {expected_answer[:200]!r} cannot be parsed")
    if _has_conflicting_qualifiers(answer, expected_answer):
        return False, answer[:_MAX_CANONICAL_CHARACTERS]
    expected_answer = _ATTACHED_LETTER.sub(r"{\1}", expected_answer)  # 2m is a product, and 2 m is a length
    variants = _list_variants(_protect_final_variable(answer, expected_answer), expected_answer)
    if not _parse_latex(variants[0]):
        return False, None
    for expected_variant, variant in product(_list_interpretations(expected_answer, answer), variants):
        if _match_expressions(_parse_latex(expected_variant), _parse_latex(variant)):
            return True, _format_canonical(_parse_latex(variant)[0])
    return False, _format_canonical(_parse_latex(variants[0])[0])


def _has_conflicting_qualifiers(answer: str, expected_answer: str) -> bool:
    """Return whether the answers have different number bases, or one is a.m. and the other p.m."""
    for pattern in _QUALIFIERS:
        actual = pattern.search(answer)
        expected = pattern.search(expected_answer)
        if actual and expected and actual[1].lower() != expected[1].lower():
            return True
    return False


def _protect_final_variable(answer: str, expected_answer: str) -> str:
    """Wrap the last letter of `answer` in braces if it is a variable in `expected_answer`, to prevent unit parsing."""
    match = _FINAL_LETTER.search(answer)
    if not match:
        return answer
    letter = match[1] or match[2]
    variables = {str(symbol) for symbol in getattr(_parse_latex(expected_answer)[0], "free_symbols", ())}
    if letter not in variables or not re.search(r"[\d}] *$", answer[: match.start()]):
        return answer
    return f"{answer[: match.start()]}{{{letter}}}{answer[match.end() :]}"


def _list_variants(answer: str, expected_answer: str) -> list[str]:
    """Return the equivalent notations of `answer` to compare with `expected_answer`, the primary one first."""
    variants = [answer]
    sides = _EQUALITY.split(answer)
    if len(sides) > 1 and "," not in answer and not _EQUALITY.search(expected_answer):
        # In "x = 1/3 = 0.333" either side is the answer, if the last one is the other one rounded.
        if re.fullmatch(r"[a-zA-Z]", sides[-1].strip()):  # 20 = x
            variants.append(sides[-2])
        if r"\approx" in answer:
            variants = [sides[-1]]
        if _match_within_tolerance(_parse_latex(sides[-2]), _parse_latex(sides[-1])):
            variants.append(sides[-2])
    return [
        interpretation for variant in variants for interpretation in _list_interpretations(variant, expected_answer)
    ]


def _list_interpretations(text: str, other_text: str) -> list[str]:
    """Return `text` and its alternative interpretations, given `other_text`: 12.5% can be 12.5, and 3,5 can be 3.5."""
    if _PERCENT.search(text) and not _PERCENT.search(other_text):
        return [text, _PERCENT.sub("", text)]
    if (match := _DECIMAL_COMMA.fullmatch(text)) and "," not in other_text:
        return [text, f"{match[1]}.{match[2]}"]
    return [text]


@lru_cache(maxsize=64)
def _parse_latex(text: str) -> list[Any]:
    """Return the SymPy expression, if `text` parses, followed by its normalized text."""
    text = text.strip()
    if re.fullmatch(r"(?i)true|false|-?\d(\.\d+)?e[-+]\d\d", text):  # 1e-05 as programs print it, where 2e-1 is algebra
        text = text.upper()
    config = _WITHOUT_UNITS if _NOT_A_UNIT.search(text) else _WITH_UNITS
    # The worker has its own CPU time limit. math-verify's timeouts count wall time.
    results = parse(rf"\boxed{{{text}}}", [config], parsing_timeout=None)
    return ["".join(result.split()) if isinstance(result, str) else result for result in results]


def _match_expressions(expected: list[Any], actual: list[Any]) -> bool:
    if not expected or not actual:
        return False
    if isinstance(actual[0], sympy.FiniteSet) and isinstance(expected[0], sympy.Expr):  # "1/2 or 0.5" is one value
        return all(_match_expressions(expected, [element]) for element in actual[0].args)
    if _is_unsolved_equation(actual[0]) and isinstance(expected[0], sympy.Expr):
        return False  # math-verify would compare its right side
    expects_interval = isinstance(expected[0], sympy.Interval)  # which an inequality may state
    is_equal = verify(expected, actual, timeout_seconds=None, allow_set_relation_comp=expects_interval)
    return bool(is_equal) and not _is_rounding_false_positive(expected[0], actual[0])


def _is_unsolved_equation(expression: Any) -> bool:
    """Return whether `expression` is an unsolved equation such as 2x + 3 = 7 or x - y = 0.

    An equation such as x + y = 7 is excluded, since it may specify the value of a sum.
    """
    if not (isinstance(expression, sympy.Eq) and isinstance(expression.lhs, sympy.Add) and expression.lhs.free_symbols):
        return False
    return bool(expression.rhs == 0 or any(term.is_number for term in expression.lhs.args))


def _is_rounding_false_positive(expected: Any, actual: Any) -> bool:
    """Return whether math-verify matches `expected` and `actual` only because it rounds to six decimal places."""
    expected_value = _evaluate_number(expected)
    actual_value = _evaluate_number(actual)
    if expected_value is None or actual_value is None:
        return False
    magnitude = max(abs(expected_value), abs(actual_value))
    return bool(1e-3 * magnitude < abs(expected_value - actual_value) and magnitude < 1e-3)


def _match_within_tolerance(exact: list[Any], rounded: list[Any]) -> bool:
    """Return whether two parsed answers are numbers that are equal within _ROUNDING_TOLERANCE."""
    if not exact or not rounded:
        return False
    exact_value = _evaluate_number(exact[0])
    rounded_value = _evaluate_number(rounded[0])
    if exact_value is None or rounded_value is None:
        return False
    return bool(abs(exact_value - rounded_value) <= _ROUNDING_TOLERANCE * abs(exact_value))


def _evaluate_number(expression: Any) -> Any:
    """Return the finite numerical value of `expression`, or None if it has none."""
    with suppress(ArithmeticError, AttributeError, TypeError, ValueError, NotImplementedError):
        if isinstance(expression, sympy.Expr) and expression.is_number:
            value = sympy.N(expression.doit(), 30)
            return value if value.is_finite else None
    return None


def _format_canonical(expression: Any) -> str:
    """Return a canonical string for `expression`, which is identical for equal answers, for majority voting."""
    value = _evaluate_number(expression)
    if value is None:
        return str(expression)[:_MAX_CANONICAL_CHARACTERS]
    return f"{float(value):.15g}" if value.is_real and abs(value) < 1e300 else str(value)


# The first call compiles patterns and builds the tables of the parser. That must not count against any answer.
grade(r"\frac{1}{4}", "0.25")
