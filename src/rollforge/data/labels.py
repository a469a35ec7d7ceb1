"""Detects whether a `label` column rates completions, as in KTO data, or is the class of the prompt."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from functools import cached_property

from rollforge.config.rollout import PromptSettings
from rollforge.data.conversations import Conversation
from rollforge.data.fields import PLACEHOLDER, Fields, format_ignore_hint, is_filled
from rollforge.data.task_sampler import hash_prompt
from rollforge.errors import InputError
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.text import normalize_category, normalize_name, parse_boolean, parse_number

type ParsedRows = Iterable[tuple[Fields, list[Conversation]]]

LABEL_FIELDS = ("label", "kto_tag")

_VERDICT_WORDS = {
    **dict.fromkeys(("good", "desirable", "chosen", "accepted", "correct", "right"), True),
    **dict.fromkeys(("bad", "undesirable", "rejected", "incorrect", "wrong"), False),
}
_CLASS_WORDS = {"positive": True, "negative": False}
_STATED_VERDICT = re.compile(r"^\W*([01])\W*$|\b(yes|no|true|false|(?:in)?correct|positive|negative)\b", re.IGNORECASE)
_MIN_AGREEMENT = 0.9  # the fraction of completions that state their own label, above which it looks like a class
_MIN_CONFLICT_FRACTION = 0.2  # below this, prompts with several labels may be duplicates with noisy classes
_MAX_TRACKED_VALUES = 2


class LabelFilter:
    """Identifies the rows of one source whose completion has a negative label."""

    def __init__(self, read_rows: Callable[[], ParsedRows], settings: PromptSettings) -> None:
        """`read_rows` is called at most once, when the first negative label is found."""
        self._read_rows = read_rows
        self._is_declared = "label" in map(normalize_name, settings.columns)
        inputs = [*settings.columns.values(), *PLACEHOLDER.findall(settings.prompt_template or "")]
        self._is_model_input = not self._is_declared and "label" in map(normalize_name, inputs)

    def is_rejected(self, row: Fields, conversation: Conversation) -> bool:
        """Return whether the `label` of `row` rejects its completion. Raise InputError if that is ambiguous."""
        if not row.has_any(*LABEL_FIELDS):
            return False
        if _parse_verdict(row.get("kto_tag")) is False:
            return True
        label = row.get("label")
        if self._is_model_input or not is_filled(label):
            return False
        verdict = _parse_verdict(label)
        if self._is_declared and verdict is None:
            raise InputError(
                f"{conversation.location}, field 'label' should be true or false, not {str(label)[:40]!r}."
            )
        return verdict is False and (self._is_declared or self._rates_completions)

    @cached_property
    def _rates_completions(self) -> bool:
        """Whether `label` rates completions, inferred from all rows. Raises InputError if that is ambiguous."""
        statistics = _LabelStatistics()
        for row, conversations in self._read_rows():
            if len(conversations) == 1 and is_filled(row.get("label")):
                statistics.add_row(row["label"], conversations[0])
        if statistics.has_conflicting_labels and statistics.is_binary:
            return True
        if statistics.has_documents:  # there is no completion to rate, so a number is a class
            cause = "the rows are documents" if statistics.has_false_word else None
        elif not statistics.is_binary:
            is_class = not (statistics.has_conflicting_labels or statistics.has_false_word)
            cause = None if is_class else "the column has more than two values"
        elif statistics.completions_state_labels:
            cause = "the completions only restate their labels"
        elif not statistics.has_verdict_word:
            cause = "its values may be either, and few prompts occur with both"
        else:
            return True
        if cause is None:
            return False
        raise InputError(
            f"{statistics.first_negative_location}, field 'label' is ambiguous: it may mark a bad completion or be the "
            f"row's class, since {cause}. To train on every row, give {format_ignore_hint('label')}. To leave out "
            """the rows labeled false, give --columns '{"label": "label"}'."""
        )


class LabelReader:
    """Reads the labels of one source for KTO, where they always rate the completions."""

    def __init__(self) -> None:
        self._numeric_labels: set[float | None] = set()

    def read_label(self, row: Fields, location: str) -> bool | None:
        """Return whether the row's completion is good, or None if it has no label. Raise InputError if invalid."""
        verdicts = set()
        for name in LABEL_FIELDS:
            if not is_filled(label := row.get(name)):
                continue
            if (verdict := _parse_verdict(label)) is None:
                raise InputError(f"{location}, field '{name}' should be true or false, not {str(label)[:40]!r}.")
            self._numeric_labels.add(parse_number(label))
            if {-1, 0} <= self._numeric_labels:
                raise InputError(f"{location}, field '{name}': both 0 and -1 occur, so 0 may not mean bad. Use one.")
            verdicts.add(verdict)
        if len(verdicts) > 1:
            raise InputError(f"{location}: the fields 'label' and 'kto_tag' disagree. Remove one.")
        return verdicts.pop() if verdicts else None


def _parse_verdict(label: object) -> bool | None:
    """Return True if `label` is positive, False if it is negative, and None for any other value."""
    if isinstance(label, str) and normalize_category(label) in _VERDICT_WORDS:
        return _VERDICT_WORDS[normalize_category(label)]
    return False if parse_number(label) == -1 else parse_boolean(label)


class _LabelStatistics:
    """Label statistics of one source, used to infer whether `label` rates completions or classifies prompts."""

    def __init__(self) -> None:
        self.first_negative_location = ""
        self.has_documents = False
        self.has_false_word = False
        self.has_verdict_word = False  # false, as in KTO data, or a word such as "bad"
        self._conflict_count = 0
        self._verdict_by_prompt: dict[int, bool | None] = {}
        self._numeric_negatives: set[float | None] = set()
        self._row_counts = Counter[bool | None]()
        self._agreement_counts = Counter[bool | None]()
        self._completions: dict[bool | None, set[str]] = {True: set(), False: set(), None: set()}

    def add_row(self, label: object, conversation: Conversation) -> None:
        """Update the statistics with one row's label and conversation."""
        verdict = _parse_verdict(label)
        self._row_counts[verdict] += 1
        if verdict is False:
            self.first_negative_location = self.first_negative_location or conversation.location
            self.has_false_word |= normalize_category(str(label)) == "false"
            self.has_verdict_word |= normalize_category(str(label)) in ("false", *_VERDICT_WORDS)
            self._numeric_negatives.add(parse_number(label))
        if conversation.text is not None:
            self.has_documents = True
            return
        if self._verdict_by_prompt.setdefault(hash_prompt(conversation.prompt), verdict) != verdict:
            self._conflict_count += 1
        message = conversation.messages[-1]
        completion = get_final_text(message["content"])
        if stated := _STATED_VERDICT.search(completion):
            word = (stated[1] or stated[2]).lower()
            self._agreement_counts[verdict] += int(_CLASS_WORDS.get(word, _parse_verdict(word)) == verdict)
        if len(self._completions[verdict]) < _MAX_TRACKED_VALUES:
            self._completions[verdict].add(normalize_category(completion) + str(message.get("tool_calls", "")))

    @property
    def has_conflicting_labels(self) -> bool:
        """Whether duplicate prompts have different labels, which implies that the labels rate the completions."""
        return self._conflict_count >= _MIN_CONFLICT_FRACTION * self._row_counts.total()

    @property
    def is_binary(self) -> bool:
        """Whether every label is positive or negative, and 0 and -1 do not both occur."""
        return not self._row_counts[None] and not {-1, 0} <= self._numeric_negatives

    @property
    def completions_state_labels(self) -> bool:
        """Whether completions restate their label as yes or no, or each label has exactly one distinct completion."""
        if all(
            self._agreement_counts[verdict] >= _MIN_AGREEMENT * count for verdict, count in self._row_counts.items()
        ):
            return True
        negatives, positives = self._completions[False], self._completions[True]
        is_repeated = self._row_counts.total() > 2
        return is_repeated and len(negatives) == len(positives) == 1 and negatives != positives
