"""Rewrites plain-text and Unicode mathematics as the LaTeX that math-verify parses."""

import re
import unicodedata
from collections.abc import Callable

_SYMBOLS = str.maketrans(
    {code + 0xFEE0: code for code in range(ord("!"), ord("~") + 1)}  # full-width ASCII, from East Asian keyboards
    | {
        ord(character): replacement
        for character, replacement in {
            "\N{MINUS SIGN}": "-",
            "\N{EN DASH}": "-",
            "\N{NON-BREAKING HYPHEN}": "-",
            "\N{MULTIPLICATION SIGN}": r"\times ",
            "\N{MIDDLE DOT}": r"\cdot ",
            "\N{DOT OPERATOR}": r"\cdot ",
            "\N{DIVISION SIGN}": r"\div ",
            "\N{FRACTION SLASH}": "/",
            "\N{PLUS-MINUS SIGN}": r"\pm ",
            "\N{LESS-THAN OR EQUAL TO}": r"\le ",
            "\N{GREATER-THAN OR EQUAL TO}": r"\ge ",
            "\N{NOT EQUAL TO}": r"\ne ",
            "\N{ALMOST EQUAL TO}": r"\approx ",
            "\N{UNION}": r"\cup ",
            "\N{INFINITY}": r"\infty ",
            "\N{SQUARE ROOT}": r"\sqrt ",
            "\N{CUBE ROOT}": r"\sqrt[3] ",
            "\N{GREEK SMALL LETTER PI}": r"\pi ",
            "\N{GREEK SMALL LETTER THETA}": r"\theta ",
            "\N{IDEOGRAPHIC FULL STOP}": ". ",
            "\N{RIGHT SINGLE QUOTATION MARK}": "'",
        }.items()
    }
)
_SCALES = {"hundred": 2, "thousand": 3, "million": 6, "billion": 9, "trillion": 12}
_OPERATOR_WORDS = {"plus": "+", "minus": "-", "times": r"\times", "divided by": "/"}
_POWER_WORDS = {"squared": "^2", "cubed": "^3"}
_BOUND_WORDS = dict.fromkeys(("more", "greater", "higher", "above"), r"\ge") | dict.fromkeys(
    ("less", "fewer", "lower", "below"), r"\le"
)
_BOUND = rf"(?: [a-z]+)? or ({'|'.join(_BOUND_WORDS)})\b"
_TEXT_COMMAND = r"\\(?:text|mbox|mathrm)\s*\{"


def _format_superscript(match: re.Match[str]) -> str:
    return "^{" + unicodedata.normalize("NFKC", match[0]).replace("\N{MINUS SIGN}", "-") + "}"


def _format_vulgar_fraction(match: re.Match[str]) -> str:
    numerator, denominator = unicodedata.normalize("NFKC", match[0]).split("\N{FRACTION SLASH}")
    return rf"\frac{{{numerator}}}{{{denominator}}}"


# Applied in order. No pattern backtracks over an unbounded span, since a completion can be megabytes long.
_REWRITES: list[tuple[str, str | Callable[[re.Match[str]], str]]] = [
    (r"[⁺⁻]?[⁰¹²³⁴-⁹]+", _format_superscript),
    (r"[¼-¾⅐-⅞]", _format_vulgar_fraction),
    (r"<<[^<>\n]{1,200}>>", ""),  # GSM8K's calculator annotations
    (r"°(?: ?[CF]\b)?|[€£¥₹]|\\\$", ""),
    # Digit groups: 10{,}000, 10\,000, 10,\!000 and 10 000.
    (r"(?<=\d)(?:\{,\}|\\[,;: ] ?|,\\! ?|[\xa0\u2009\u202f])(?=\d{3}(?!\d))", ""),
    (r"(?<![\w.,^{}\\])(?<!\d )[1-9]\d{0,2}(?: \d{3}){1,6}(?![\d/])", lambda match: match[0].replace(" ", "")),
    (r"[\xa0\u2009\u202f]", " "),
    # Words that change a number's value are not units, even within \text{}.
    (
        rf"(?<=\d)(?:\\[, ]| )?(?P<opening>{_TEXT_COMMAND}) ?(?P<words>and a half|squared|cubed|"
        rf"(?:[a-z]+ )?or (?:{'|'.join(_BOUND_WORDS)}))\b(?P<closing>\}})?",
        lambda match: f" {match['words']}" + _keep_unbalanced_brace(match["opening"], match["closing"]),
    ),
    (r"(?<![\d.])(\d{1,9}) and a half\b", r"\1.5"),
    (rf"(?<![\w.,])(-?\d[\d,.]{{0,30}}%?){_BOUND}", lambda match: f"x {_BOUND_WORDS[match[2]]} {match[1]}"),
    (r"(?:(?<=[\d)])|(?<=\b[a-z]))(?:\*\*| \*\* )(?=-?[\d(])", "^"),
    (r"(?<=\d) to the power (?:of )?(?=-?\d)", "^"),
    (r"\^(-\d+|\d\d+)", r"^{\1}"),
    (r"\b(?:the )?square root of |(?<=\d )root (?=\d)", r"\\sqrt "),
    (r"(?<![a-zA-Z\\])(sqrt|sin|cos|tan|log|ln|(?<!of )pi)(?![a-zA-Z])", r"\\\1"),
    (r"\binfinity\b", r"\\infty"),
    (r"(\\sqrt(?:\[\d\])?) {0,2}(?:\(((?:[^()\n]|\([^()\n]{0,99}\)){1,99})\)|(\d+(?:\.\d+)?|[a-z]\b))", r"\1{\2\3}"),
    (
        rf"(?<=\d)(?: |(?:\\[, ]| )?({_TEXT_COMMAND}) ?)({'|'.join(_SCALES)})\b(\}})?",
        lambda match: rf" \times 10^{{{_SCALES[match[2]]}}}" + _keep_unbalanced_brace(match[1], match[3]),
    ),
    (rf"(?<=\d) ({'|'.join(_OPERATOR_WORDS)}) (?=\$?\d|\\[a-z])", lambda match: f" {_OPERATOR_WORDS[match[1]]} "),
    (r"(?<=\d) x (?=\$?\d)", r" \\times "),
    (r"(?:(?<=[\d)])|(?<=\b[xyz])) (squared|cubed)\b", lambda match: _POWER_WORDS[match[1]]),
    (r"\b(?:[Nn]egative|(?<=\bis )minus) (?=\d)", "-"),
    (r"(?<=\d) ?(?:percent|per cent)\b|(?<=\d) \\?%", "%"),
    (r"(?<![\w.^/])(\d{1,9}) (\d{1,9})/(\d{1,9})\b", r"\1\\frac{\2}{\3}"),  # a mixed number
]
_COMPILED_REWRITES = [(re.compile(pattern), replacement) for pattern, replacement in _REWRITES]


def _keep_unbalanced_brace(opening: str | None, closing: str | None) -> str:
    """Return the `opening` or `closing` delimiter of a LaTeX text command if only one was matched, else ""."""
    return "" if opening and closing else opening or closing or ""


def remove_scale_words(text: str, question: str) -> str:
    """Return `text` without the scale words that also occur in `question`, such as "million" in "how many million"."""
    words = [word for word in _SCALES if word in question.lower()]
    return re.sub(rf" ?\b(?:{'|'.join(words)})\b", "", text) if words else text


def normalize_notation(text: str) -> str:
    """Return `text`, which may include prose, with its mathematical notation in LaTeX."""
    if not text.isascii():
        text = text.translate(_SYMBOLS)
    for pattern, replacement in _COMPILED_REWRITES:
        text = pattern.sub(replacement, text)
    return text
