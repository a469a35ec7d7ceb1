"""The `math` environment: mathematical answers, compared symbolically with math-verify."""

import re
from collections.abc import Sequence

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    find_last_boxed,
    get_expected_answer,
    select_example_split,
)
from rollforge.envs.builtin.math_extraction import extract_answer, normalize_answer
from rollforge.envs.builtin.math_notation import remove_scale_words
from rollforge.envs.builtin.math_question import Question
from rollforge.errors import InputError
from rollforge.sandbox.grader_pool import grade_in_worker, validate_cpu_limit
from rollforge.types import Message, Row, Score, Split
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.text import format_as_text

_SCIENTIFIC = re.compile(r"-?\d+(\.\d+)?[eE][-+]?\d{1,2}")
_INTEGER = re.compile(r"[-+]?(?:[1-9]\d{0,2}(?:,\d{3}){1,4}|\d{1,15})")
_ARITHMETIC_PREFIX = re.compile(r"^(?:[a-zA-Z]|[-+*\d ]+) ?= ?")  # the left side of "x = 7" or "3 + 4 = 7"
_LATEX_TEXT = re.compile(r"\\(?:text[a-z]*|mbox|mathrm|begin|end)\s*\{[^{}]*\}|\\[a-zA-Z]+")
_MAX_ANSWER_WORDS = 11
_EXAMPLES = [
    ("A tray holds 6 rows of 7 buns. Five are eaten. How many are left?", "37"),
    ("What is three quarters plus one eighth, as a fraction?", r"\frac{7}{8}"),
    ("A rope of 2,400 cm is cut in half. How many centimetres long is each piece?", "1200"),
    ("Expand (x + 2)(x - 2).", "x^2 - 4"),
    ("What is the diagonal of a square of side 3?", r"3\sqrt{2}"),
    ("The temperature falls from 4 degrees by 11 degrees. What is it now?", "-7"),
]


class Math:
    """A mathematical answer, compared by math-verify: the last box, else the stated answer, else the last value."""

    keeps_its_own_time = True

    def __init__(self, task: Row, seconds: float = 10.0) -> None:
        self.expected = _parse_expected_answer(task)
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split([{"question": question, "answer": answer} for question, answer in _EXAMPLES], split)

    @staticmethod
    def prepare(row: Fields, seconds: float = 10.0, settings: EnvSettings | None = None) -> Fields:
        """Validate `seconds` and the row's expected answer, and add a default prompt."""
        validate_cpu_limit(seconds)
        _parse_expected_answer(row)
        return add_default_prompt(row, r"Put your final answer in \boxed{}.", settings)

    async def reward(self, reply: str, messages: Sequence[Message] = ()) -> Score:
        """Return 1 if the completion's answer equals the expected answer, and 0 otherwise."""
        text = get_final_text(reply)
        question = Question(" ".join(message["content"] for message in messages if message["role"] == "user"))
        score = await self._grade_text(text, question)
        if not score.reward and (unscaled_text := remove_scale_words(text, question.text)) != text:
            unscaled_score = await self._grade_text(unscaled_text, question)
            return unscaled_score if unscaled_score.reward else score
        return score

    async def _grade_text(self, text: str, question: Question) -> Score:
        """Extract the answer from `text`, and score it against the expected answer."""
        answer = extract_answer(text, self.expected, question)
        if not answer:
            return Score(0, parsed=False)
        value = _ARITHMETIC_PREFIX.sub("", answer)
        if _INTEGER.fullmatch(value) and _INTEGER.fullmatch(self.expected):  # the common case needs no worker
            actual, expected = (int(numeral.replace(",", "")) for numeral in (value, self.expected))
            return Score(actual == expected, str(actual))
        if _SCIENTIFIC.fullmatch(self.expected) or _SCIENTIFIC.fullmatch(value):
            # A spreadsheet's or a program's 1e-3, which math-verify reads as e - 3.
            score = await self._compare_answers(_expand_scientific(value), _expand_scientific(self.expected))
            if score.reward:
                return score
        return await self._compare_answers(answer, self.expected)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        return {"right": rf"So \boxed{{{self.expected}}}.", "wrong": r"So \boxed{-987654321}.", "malformed": r"\boxed{"}

    async def _compare_answers(self, answer: str, expected: str) -> Score:
        """Compare two LaTeX answers in a grader process. An answer that exceeds the CPU or memory limit scores 0."""
        result = await grade_in_worker(
            "math_answers", answer, expected, control_answer=expected, cpu_seconds=self.seconds
        )
        if result is None:
            return Score(0, answer)
        is_equal, canonical_answer = result
        return Score(is_equal, canonical_answer, parsed=canonical_answer is not None)


def _expand_scientific(text: str) -> str:
    return format_as_text(float(text)) if _SCIENTIFIC.fullmatch(text) else text


def _parse_expected_answer(row: Row) -> str:
    """Return the row's answer as LaTeX. Raise InputError if no completion could be compared with it."""
    answer = get_expected_answer(row, "expected_answer", "answer", "solution")
    if isinstance(answer, str) and answer.startswith('["'):
        answer = decode_json_field(answer) or answer
    if isinstance(answer, list | tuple):
        if len(answer) != 1:
            raise InputError(
                f"its expected answer is the list {format_as_text(answer)[:120]}, which could mean alternatives, a "
                "set or a tuple. Write it as one string, such as '(1, 2)'."
            )
        (answer,) = answer
    text = format_as_text(answer)
    text = find_last_boxed(text) or text.rpartition("####")[2]
    expected = normalize_answer(text)
    if not expected or answer is None:
        raise InputError("its expected answer is empty.")
    word_count = len(re.findall(r"(?<!\S)[a-zA-Z]{2,}(?![^\s.,:])", _LATEX_TEXT.sub("", text)))
    is_sentence = word_count > 2 and text.rstrip().endswith(".") and re.search(r"\d", text)
    if is_sentence or word_count > _MAX_ANSWER_WORDS:
        raise InputError(
            f"its expected answer is prose, with no \\boxed{{}} or #### to mark the result: {text.strip()[:120]!r}. "
            "Give the result alone, or use --env judge."
        )
    return expected
