"""The `mcqa` environment: multiple-choice questions."""

import random
import re
from functools import lru_cache
from string import ascii_uppercase
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, require_field
from rollforge.data.messages import has_prompt
from rollforge.envs.builtin.choice_extraction import ChoiceExtractor, Options
from rollforge.envs.builtin.common import (
    decode_json_field,
    get_expected_answer,
    get_template_metadata,
    prepend_context,
    require_choice,
    select_example_split,
)
from rollforge.errors import InputError
from rollforge.types import Row, Score, Split
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.seeds import derive_seed
from rollforge.utils.text import format_as_text

_DEFAULT_MODE = "strict_single_letter_boxed"
_MODES = {
    _DEFAULT_MODE: ChoiceExtractor.extract_boxed_label,
    "lenient_boxed": ChoiceExtractor.extract_boxed_label_or_text,
    "lenient_answer_colon": ChoiceExtractor.extract_first_answer_line,
    "lenient_answer_colon_md": ChoiceExtractor.extract_last_answer_line,
}
_EXAMPLES = [
    ("Which gas do plants take in to make sugar?", ["Oxygen", "Carbon dioxide", "Nitrogen", "Argon"], "B"),
    ("Which of these numbers is prime?", ["21", "27", "29", "33"], "C"),
    ("Which ocean lies between Africa and Australia?", ["Indian", "Atlantic", "Arctic", "Pacific"], "A"),
    ("What does a barometer measure?", ["Wind speed", "Humidity", "Rainfall", "Air pressure"], "D"),
    ("How many sides has a hexagon?", ["Five", "Six", "Seven", "Eight"], "B"),
    ("Which of these is a mammal?", ["Shark", "Penguin", "Dolphin", "Turtle"], "C"),
]


class MultipleChoice:
    """A choice among lettered options, in any of NeMo Gym's grading modes."""

    def __init__(self, task: Row, grading_mode: str | None = None) -> None:
        self.options: Options = {letter: text for option in task["options"] for letter, text in option.items()}
        self.expected = task["expected_answer"]
        self.mode = grading_mode or task.get("grading_mode") or _DEFAULT_MODE
        self.patterns = _compile_output_patterns(task)
        self.extractor = ChoiceExtractor(self.options, get_template_metadata(task).get("answer_prefix"))

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split(
            [dict(zip(("question", "options", "answer"), row, strict=True)) for row in _EXAMPLES], split
        )

    @staticmethod
    def prepare(row: Fields, seed: int, grading_mode: str | None = None, settings: EnvSettings | None = None) -> Fields:
        """Convert the row to NeMo Gym's format: `options` as [{"A": text}, ...] and a label as `expected_answer`."""
        mode = grading_mode or row.get("grading_mode") or _DEFAULT_MODE
        require_choice("grading_mode", mode, _MODES)
        _compile_output_patterns(row)
        if isinstance(nested := row.get("question"), dict) and "stem" in nested:  # ARC's and CommonsenseQA's raw files
            row.update(nested, question=nested["stem"])
        options, expected = (
            _shuffle_gpqa_options(row, seed) if "Incorrect Answer 1" in row else _read_options_and_answer(row)
        )
        row["options"] = [{letter: text} for letter, text in options.items()]
        row["expected_answer"] = expected
        # An existing prompt is kept, unless it is a question that does not list the options.
        has_explicit_prompt = has_prompt(row)
        question = (
            row.get("prompt") if has_explicit_prompt else require_field(row, "question", "problem", "question_stem")
        )
        if isinstance(question, str) and not (
            has_explicit_prompt and all(text in question for text in options.values())
        ):
            listing = "\n".join(f"{letter}. {text}" for letter, text in options.items())
            noun = "number" if expected.isdecimal() else "letter"
            if "boxed" in mode:
                instruction = rf"Put the {noun} of your answer in \boxed{{}}."
            else:
                instruction = f"End with 'Answer: ' and a {noun}."
            question = question if has_explicit_prompt else prepend_context(row, question, settings)
            row["prompt"] = f"{question}\n\n{listing}\n\n{instruction}"
        return row

    async def reward(self, reply: str) -> Score:
        """Return 1 if the completion chooses the expected option, and 0 otherwise."""
        text = get_final_text(reply)
        label = (
            self.extractor.extract_by_patterns(text, self.patterns)
            or _MODES[self.mode](self.extractor, text)
            or self.extractor.extract_after_prefix(text)
        )
        return Score(label == self.expected, label, parsed=label is not None)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        wrong_label = next(letter for letter in self.options if letter != self.expected)
        template = r"\boxed{%s}" if "boxed" in self.mode else "Answer: %s"
        return {
            "right": template % self.expected,
            "wrong": template % wrong_label,
            "malformed": template % f"{self.expected} or {wrong_label}",
        }


def _compile_output_patterns(row: Row) -> list[re.Pattern[str]]:
    output_regex = get_template_metadata(row).get("output_regex") or []
    patterns = [output_regex] if isinstance(output_regex, str) else output_regex
    return [re.compile(pattern, re.IGNORECASE) for pattern in patterns]


def _shuffle_gpqa_options(row: Fields, seed: int) -> tuple[Options, str]:
    """Return the shuffled options and the correct label for a GPQA row, which has a "Correct Answer" column."""
    columns = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")
    texts = [format_as_text(require_field(row, column)) for column in columns]
    order = random.Random(derive_seed(seed, str(row.get("question")), *texts)).sample(range(4), 4)
    options = {letter: texts[index] for letter, index in zip("ABCD", order, strict=True)}
    return options, "ABCD"[order.index(0)]


@lru_cache(maxsize=64)
def _find_letter_columns(*columns: str) -> list[str]:
    """Return the letters from A to J that are column names."""
    names = Fields.fromkeys(columns)
    return [letter for letter in "ABCDEFGHIJ" if letter in names]


def _read_options(row: Fields) -> Options:
    """Return the row's options by label. Options without labels get letters."""
    options = decode_json_field(get_first_field(row, "options", "choices")) or {
        key: text for key in _find_letter_columns(*row) if (text := row[key]) not in (None, "")
    }
    pairs = _list_labeled_options(options)
    if len(pairs) < 2:
        raise InputError("it needs 2 to 26 options: a list in 'options' or 'choices', or columns A, B, C and so on.")
    labels = [format_as_text(label).strip("().:").upper() for label, _ in pairs]
    if len(set(labels)) < len(labels) or not all(re.fullmatch(r"\w|\d+|[IVX]+", label) for label in labels):
        raise InputError(f"its options' labels should be distinct letters or numbers, but are {str(labels)[:200]}.")
    return {label: format_as_text(text) for label, (_, text) in zip(labels, pairs, strict=True)}


def _list_labeled_options(options: Any) -> list[tuple[Any, Any]]:
    """Return (label, text) pairs, or an empty list if `options` has no known layout."""
    match options:
        case {"label": [*labels], "text": [*texts]}:
            return list(zip(labels, texts, strict=True)) if len(labels) == len(texts) else []
        case dict():
            return [(label, text) for label, text in options.items() if text is not None]
        case [{"label": _, "text": _}, *_]:
            return [(option["label"], option["text"]) for option in options]
        case [*items] if all(isinstance(item, dict) for item in items):
            return [pair for item in items for pair in _list_labeled_options(item)]
        case [*texts] if len(texts) <= len(ascii_uppercase):
            return list(zip(ascii_uppercase, texts, strict=False))
    return []


def _read_options_and_answer(row: Fields) -> tuple[Options, str]:
    """Return the options and the correct label. The row's answer is a label, an option's text or a zero-based index."""
    options = _read_options(row)
    answer = get_expected_answer(row, "expected_answer", "answer", "answerKey")
    text = format_as_text(answer)
    if (label := text.strip("().").upper()) in options:
        return options, label
    words = text.lower().split()
    label_by_text = next((label for label, option in options.items() if option.lower().split() == words), None)
    label_by_index = list(options)[int(text)] if text.isdecimal() and int(text) < len(options) else None
    # MMLU's answers are indices, and its options are often small numbers. Its column is named `choices`.
    if label_by_index and (
        not label_by_text or label_by_text == label_by_index or (isinstance(answer, int) and "choices" in row)
    ):
        return options, label_by_index
    if label_by_text and not label_by_index:
        return options, label_by_text
    reason = "could be an option's text or its zero-based index" if label_by_text else "is none of the options"
    raise InputError(f"the answer {answer!r} {reason}. Give its letter, one of {', '.join(options)}.")
