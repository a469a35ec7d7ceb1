"""The `string_match` environment: a short answer, compared with the expected one after normalization."""

import re
import unicodedata
from decimal import Decimal

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field
from rollforge.envs.builtin.common import (
    add_default_prompt,
    find_last_boxed,
    get_expected_answer,
    require_choice,
    select_example_split,
)
from rollforge.errors import InputError
from rollforge.types import Row, Score, Split
from rollforge.utils.text import format_as_text, parse_boolean

_INSTRUCTIONS = {
    "final_answer": "End with 'Answer: ' and your answer.",
    "boxed": r"Put your answer in \boxed{}.",
    "last_line": "Put your answer alone on the last line.",
    "full_response": "Reply with the answer alone.",
}
_RELATIVE_TOLERANCE = Decimal("0.01")
_APPROXIMATE_REWARD = 0.98
_ANSWER_LINE = re.compile(r"answer\**+\s*+[:\N{FULLWIDTH COLON}](?:\s*+\*++(?=\s))?\s*+(.+)", re.IGNORECASE)
_DISPLAY_MATH_DELIMITERS = ("\\[", "$$")
_SUPERSCRIPT_START = re.compile(r"(?<=\d)(?=[⁰¹²³⁴-⁹])")
_TEXT_WRAPPER = re.compile(r"\\text\{([^{}]*+)\}")
_LATEX_MARKUP = re.compile(
    r"\\(?:boxed|text(?:bf|it|tt)?|math(?:rm|bf|it|sf|bb|cal)|emph|url)\{|\\[()\[\]]|\\?\$|\\[{}]|[{}]"
)
_SYMBOLS = {"^{\\circ}": "°", "^\\circ": "°", "\\circ": "°", "\\%": "%", "\\pi": "π", "\\sqrt": "√"}
_QUANTITY = re.compile(
    r"[£€]?(?P<number>[-+]?(?:(?:\d{1,3}(?:,\d{3})++|\d++)(?:\.\d*+)?|\.\d++)(?:e[-+]?\d{1,3})?)"
    r" ?(?P<unit>%|°|kg|[cmk]?m(?:\^?[23])?)?",
    re.ASCII,
)
_MAX_NUMBER_LENGTH = 1000
_LIST_SEPARATOR = re.compile(r"[,;]|\band\b")
_THOUSANDS_SEPARATOR = re.compile(r"(?<=\d),(?=\d{3}\b)")
_US_STATES = (
    "al alabama,ak alaska,az arizona,ar arkansas,ca california,co colorado,ct connecticut,de delaware,"
    "dc district of columbia,fl florida,ga georgia,hi hawaii,id idaho,il illinois,in indiana,ia iowa,ks kansas,"
    "ky kentucky,la louisiana,me maine,md maryland,ma massachusetts,mi michigan,mn minnesota,ms mississippi,"
    "mo missouri,mt montana,ne nebraska,nv nevada,nh new hampshire,nj new jersey,nm new mexico,ny new york,"
    "nc north carolina,nd north dakota,oh ohio,ok oklahoma,or oregon,pa pennsylvania,ri rhode island,"
    "sc south carolina,sd south dakota,tn tennessee,tx texas,ut utah,vt vermont,va virginia,wa washington,"
    "wv west virginia,wi wisconsin,wy wyoming"
)
_STATE_CODES = {entry[3:]: entry[:2] for entry in _US_STATES.split(",")}
_STATE_NAME = re.compile(rf"\b(?:{'|'.join(_STATE_CODES)})\b")
_EXAMPLES = [
    ("What is the capital of Peru?", "Lima"),
    ("How many meters are in a kilometer?", "1,000"),
    ("Which planet is closest to the Sun?", "Mercury"),
]


class StringMatch:
    """A short answer that equals the expected one, ignoring case, markup, units and list separators."""

    def __init__(self, task: Row, extraction_mode: str | None = None, case_sensitive: bool | None = None) -> None:
        self.expected = _get_expected_text(task)
        self.mode, self.is_case_sensitive = _resolve_options(task, extraction_mode, case_sensitive)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split([{"question": question, "answer": answer} for question, answer in _EXAMPLES], split)

    @staticmethod
    def prepare(
        row: Fields, settings: EnvSettings, extraction_mode: str | None = None, case_sensitive: bool | None = None
    ) -> Fields:
        """Validate the row's expected answer and options, and add a default prompt."""
        _get_expected_text(row)
        mode, _ = _resolve_options(row, extraction_mode, case_sensitive)
        return add_default_prompt(row, _INSTRUCTIONS[mode], settings)

    async def reward(self, final_text: str) -> Score:
        """Return 1 for an equal answer, 0.98 for a decimal within 1% of the expected number, and 0 otherwise."""
        answer = _extract_answer(final_text, self.mode, self.expected)
        if not answer:
            return Score(0, parsed=False)
        if self.is_case_sensitive:
            return Score(answer == self.expected, answer)
        answer = _normalize_answer(answer)
        expected = _normalize_answer(self.expected)
        reward = _compare_answers(answer, expected)
        return Score(reward, expected if reward == 1 else answer)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        template = {"final_answer": "Answer: %s", "boxed": r"\boxed{%s}"}.get(self.mode, "%s")
        return {"right": template % self.expected, "wrong": template % f"not {self.expected}"}


def _get_expected_text(row: Row) -> str:
    answer = get_expected_answer(row, "expected_answer", "answer")
    if isinstance(answer, list) or not (text := format_as_text(answer)):
        raise InputError(f"its expected answer should be text or a number, but is {answer!r:.120}.")
    return text


def _resolve_options(row: Row, extraction_mode: str | None, case_sensitive: bool | None) -> tuple[str, bool]:
    """Return the extraction mode and the case sensitivity, from `env_args` or else from the row."""
    mode = extraction_mode or get_first_field(row, "extraction_mode") or "final_answer"
    flag = get_first_field(row, "case_sensitive") if case_sensitive is None else case_sensitive
    is_case_sensitive = False if flag is None else parse_boolean(flag)
    if is_case_sensitive is None:
        raise InputError(f"case_sensitive should be true or false, but is {flag!r}.")
    return require_choice("extraction_mode", mode, _INSTRUCTIONS), is_case_sensitive


def _extract_answer(text: str, mode: str, expected: str) -> str:
    """Return the answer in `text`, or "" if there is none."""
    if mode == "full_response":
        return text.strip()
    if mode == "last_line":
        return text.strip().rpartition("\n")[2].strip()
    answers = _ANSWER_LINE.findall(text) if mode == "final_answer" else []
    if answers and (line := str(answers[-1]).strip()) not in _DISPLAY_MATH_DELIMITERS:
        # The expected answer may itself have asterisks or a final period, which otherwise are markup.
        return line if line == expected else line.lstrip("* ").rstrip(".*").strip()
    content = find_last_boxed(text) or ""
    wrapper = _TEXT_WRAPPER.fullmatch(content)
    return wrapper[1].strip() if wrapper else content


def _normalize_answer(text: str) -> str:
    """Return `text` in lower case, without enclosing quotes, final punctuation and LaTeX markup."""
    text = _SUPERSCRIPT_START.sub("^", text)  # NFKC would make an exponent another digit
    text = unicodedata.normalize("NFKC", text).lower().replace("\N{MINUS SIGN}", "-").replace("\\,", " ")
    if len(text) > 1 and text[0] == text[-1] and text[0] in "\"'":
        text = text[1:-1]
    text = text.rstrip(".!?") or text
    for command, symbol in _SYMBOLS.items():
        text = text.replace(command, symbol)
    is_markup_by_depth: list[bool] = []  # for each open brace, whether it belongs to a formatting command

    def replace_markup(match: re.Match[str]) -> str:
        token = match[0]
        if token in ("\\{", "\\}"):
            return token
        if token.endswith("{"):
            is_markup_by_depth.append(token != "{")
        elif token == "}":
            return "" if is_markup_by_depth and is_markup_by_depth.pop() else token
        return token if token == "{" else ""

    return " ".join(_LATEX_MARKUP.sub(replace_markup, text).split()) or text


def _compare_answers(answer: str, expected: str) -> float:
    """Return the reward for two normalized answers."""
    quantity = _parse_quantity(answer)
    expected_quantity = _parse_quantity(expected)
    if not quantity or not expected_quantity:
        return float(_split_items(answer) == _split_items(expected))
    value, unit = quantity
    expected_value, expected_unit = expected_quantity
    if unit and expected_unit and unit != expected_unit:
        return 0.0
    if value == expected_value:
        return 1.0
    are_integers = all(number == number.to_integral_value() for number in (value, expected_value))
    is_close = abs(value - expected_value) <= _RELATIVE_TOLERANCE * abs(expected_value)
    return _APPROXIMATE_REWARD if is_close and not are_integers else 0.0


def _parse_quantity(text: str) -> tuple[Decimal, str] | None:
    """Return the number in `text` and its unit, which may be empty, or None if `text` is not a quantity."""
    match = _QUANTITY.fullmatch(text) if len(text) <= _MAX_NUMBER_LENGTH else None
    return (Decimal(match["number"].replace(",", "")), (match["unit"] or "").replace("^", "")) if match else None


def _split_items(text: str) -> list[str]:
    """Return the words of `text` without list separators, with US states as postal codes."""
    text = _STATE_NAME.sub(lambda match: _STATE_CODES[match[0]], _THOUSANDS_SEPARATOR.sub("", text))
    return _LIST_SEPARATOR.sub(" ", text).split() or [text]
