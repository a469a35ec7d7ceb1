"""Finds the option that a completion chooses in a multiple-choice task."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from string import ascii_uppercase

from rollforge.envs.builtin.common import find_last_box_list

type Options = dict[str, str]  # label -> text

_MAX_ANSWER_CHARACTERS = 2000
_MAX_ANSWER_LINES = 20
_ANSWER_LABEL = r"(?P<mention>\b(?:this|that|the|your) )?answer[*_ ]{0,9}:"
_LINE = re.compile(rf"(?:[*_\s]|\$\$|\\\[)*+([^\n]{{0,{_MAX_ANSWER_CHARACTERS}}})")
_MARKUP = re.compile(r"\\(?:boxed|fbox|text[a-z]*|math[a-z]+|mbox|boldsymbol|bf|rm|left|right)\b|\\[()\[\]]|[{}$*`\"]")
_LATEX_SPACE = re.compile(r"\\[ ,;:!]|\\q?quad\b|~|(?<![^\W_])_+|_+(?![^\W_])")
_INTRODUCTION = r"(?i:(?:option|choice|letter)\b[ :]*)?"
_LABEL = r"(?P<label>[^\W_]+)"
_LEADING_LABEL = re.compile(rf"[\s(\[<'「【]*(?i:answer\b[ :]*)?{_INTRODUCTION}[\s(\[]*(?P<label>[A-Za-z]+|\d+|\w)")
_LIST_ITEM = re.compile(
    r"[\s)\].]*+(?P<separator>(?:[\s,;(?-]|[/|&+\\、]|\b(?:or|and|vs|to|maybe|possibly|perhaps)\b)*+)"
    rf"{_INTRODUCTION}[(\[]?{_LABEL}(?P<continuation>[-'. ][a-z])?"
)
_LATER_ITEM = re.compile(rf"(?:\b(?:or|and)|[,;/|]) \(?{_INTRODUCTION}{_LABEL}[:).](?: |$)")
_WORD = re.compile(
    r"(?P<negation>(?:\bnot|(?<=n)'t(?: be)?|\bthan|\binstead of|\bexcept|\b[Aa]nything but) (?:option )?\(?)?"
    r"\b(?P<label>[A-Za-z]+|\d+)\b",
    re.ASCII,
)
# "A" and "I" are also English words, unless one of these follows.
_LABEL_CONTINUATION = re.compile(r"(?! [a-z])(?!'[a-z])| (?:is|was|seems|because|since|as|or|and|but)\b")
# The first four letters of the Arabic and Bengali translations of MMLU.
_TRANSLATED_LABELS = dict(zip("أبجدঅবডঢ", "ABCD" * 2, strict=True))


def remove_markup(text: str) -> str:
    """Return `text` without LaTeX and Markdown formatting, with single spaces."""
    text = _MARKUP.sub("", unicodedata.normalize("NFKC", text[:_MAX_ANSWER_CHARACTERS]))
    return " ".join(_LATEX_SPACE.sub(" ", text).split())


def _normalize_text(text: str) -> str:
    return remove_markup(text).casefold().removesuffix(".")


def _read_box_list(text: str, parse_box: Callable[[str], str | None]) -> str | None:
    """Return the label that `parse_box` finds in the last box of `text`, or None if boxes in its list conflict."""
    labels = [parse_box(remove_markup(box)) for box in find_last_box_list(text)]
    return labels[-1] if len(set(labels) - {None}) == 1 else None


class ChoiceExtractor:
    """Extracts the chosen option from a completion.

    Each `extract_` method returns the option's label, or None if the text chooses no option or several.
    """

    def __init__(self, options: Options, answer_prefix: str | None = None) -> None:
        self._options = options
        self._labels = {label: label for label in options}
        if all(label.isdecimal() for label in options):  # B can only mean the second option
            self._labels |= dict(zip(ascii_uppercase, options, strict=False))
        self._labels |= {name: label for name, label in _TRANSLATED_LABELS.items() if label in options}
        self._prefix = re.escape(unicodedata.normalize("NFKC", answer_prefix)) if answer_prefix else None

    def extract_boxed_label(self, text: str) -> str | None:
        """Return the uppercase option label at the start of the last box in `text`."""
        return _read_box_list(text, self._parse_box)

    def _parse_box(self, box: str) -> str | None:
        """Return the label at the start of `box`, or None if there is none or it starts a list of options."""
        match = _LEADING_LABEL.match(box)
        if not match or not (label := self._labels.get(match["label"])):
            return None
        suffix = box[match.end() :]
        if not suffix.strip(" )]>'.」】"):
            return label
        if self._match_option_text(box) not in (None, label):  # "E. coli" is another option's text
            return None
        is_delimited = re.match(r" ?[:).\]]|\s*[-\N{EN DASH}\N{EM DASH}] | \(", suffix)
        has_option_text = self._remove_option_text(label, suffix) != suffix
        return label if (is_delimited or has_option_text) and not self._has_alternative_option(label, suffix) else None

    def extract_boxed_label_or_text(self, text: str) -> str | None:
        """Return the label for the last box in `text`, which contains a label or the text of exactly one option."""
        return _read_box_list(
            text, lambda box: self._parse_box(box) or self._match_option_text(box) or self._search_option_text(box)
        )

    def extract_first_answer_line(self, text: str) -> str | None:
        """Return the option label on the line after the first "Answer:" in `text`."""
        return self._read_answer_lines(text, _ANSWER_LABEL, from_end=False)

    def extract_last_answer_line(self, text: str) -> str | None:
        """Return the label after the last "Answer:" or answer prefix in `text`. With a prefix, fall back to a box."""
        if not self._prefix:
            return self._read_answer_lines(text, _ANSWER_LABEL, from_end=True)
        label = self._read_answer_lines(text, f"(?P<prefix>{self._prefix})|{_ANSWER_LABEL}", from_end=True)
        return label or self.extract_boxed_label(text)

    def extract_after_prefix(self, text: str) -> str | None:
        """Return the option label on the line after the last answer prefix in `text`, if the task defines a prefix."""
        return self._read_answer_lines(text, f"(?P<prefix>{self._prefix})", from_end=True) if self._prefix else None

    def extract_by_patterns(self, text: str, patterns: Sequence[re.Pattern[str]]) -> str | None:
        """Return the label in the last match of the first of `patterns` that captures a label or option text."""
        for pattern in patterns:
            for match in reversed(list(pattern.finditer(text))):
                group = next((index for index, value in enumerate(match.groups(), 1) if value), 0)
                captured = remove_markup(match[group])
                suffix = text[match.end(group) : match.end(group) + _MAX_ANSWER_CHARACTERS].partition("\n")[0]
                if len(captured) == 1 and re.match(r"[a-zA-Z]", suffix) and not match[group][-1].isspace():
                    continue  # the first letter of a word, as in "Answer: Both"
                if label := self._labels.get(captured.strip("().").upper()) or self._match_option_text(captured):
                    return None if self._has_alternative_option(label, remove_markup(f".{suffix}")[1:]) else label
                break
        return None

    def _read_answer_lines(self, text: str, marker_pattern: str, from_end: bool) -> str | None:
        """Return the label on the line after the first match of `marker_pattern`, or the last with `from_end`."""
        text = unicodedata.normalize("NFKC", text)
        markers = list(re.finditer(marker_pattern, text, re.IGNORECASE))
        for marker in (markers[::-1] if from_end else markers)[:_MAX_ANSWER_LINES]:
            line = _LINE.match(text, marker.end())
            answer = remove_markup(line[1] if line else "").lstrip(": ")
            if label := self._parse_answer(answer):
                return label
            # "Why this answer: ..." explains a choice. "Answer: none" or "Answer: B or C" replaces it.
            if marker.lastgroup not in ("mention", "prefix") or self._list_labels(answer):
                return None
        return None

    def _parse_answer(self, answer: str) -> str | None:
        """Return the label of the single option that `answer` matches by label or by text, or None."""
        if label := self._labels.get(answer.strip("()[]. ").upper()) or self._match_option_text(answer):
            return label
        match = _LEADING_LABEL.match(answer)
        if match and (label := self._labels.get(match["label"].upper())):
            suffix = answer[match.end() :]
            if self._remove_option_text(label, suffix) != suffix or not _is_part_of_prose(match["label"], suffix):
                return None if self._has_alternative_option(label, suffix) else label
        elif match and re.fullmatch("[A-Z]", match["label"]):
            suffix = answer[match.end() :]
            if not _is_part_of_prose(match["label"], suffix):
                return None  # a letter that is not an option
        if label := self._match_option_text(re.split(r"[.,;] | because | since ", answer)[0]):
            return label if self._search_option_text(answer) == label else None
        labels = self._list_labels(answer)
        return labels.pop() if len(labels) == 1 else None

    def _list_labels(self, answer: str) -> set[str]:
        """Return the uppercase option labels that occur in `answer`, except negated ones."""
        return {
            self._labels[word["label"]]
            for word in _WORD.finditer(answer)
            if word["label"] in self._labels
            and not word["negation"]
            and not _is_part_of_prose(word["label"], answer[word.end() :])
        }

    def _has_alternative_option(self, label: str, suffix: str) -> bool:
        """Return whether `suffix`, the text after `label`, adds another option, as in "B/A" or "B. red or C. blue"."""
        suffix = self._remove_option_text(label, suffix)
        if item := _LIST_ITEM.match(suffix):
            has_conjunction = bool(item["separator"].strip(" ,;(?-"))
            # After a comma or a period alone, a label may start a clause: "B, A is wrong".
            starts_clause = item["continuation"] and not suffix.startswith((" or ", " and "), item.end("label"))
            if self._labels.get(item["label"].upper(), label) != label and (has_conjunction or not starts_clause):
                return True
            if has_conjunction and not starts_clause and re.fullmatch("[A-Z]", item["label"]):
                return item["label"] != label  # also a letter that is not an option
            if has_conjunction and self._search_option_text(suffix) not in (None, label):
                return True
        return any(self._labels.get(item["label"], label) != label for item in _LATER_ITEM.finditer(suffix))

    def _remove_option_text(self, label: str, suffix: str) -> str:
        """Return `suffix`, the text after `label`, with the text of that option removed from its start."""
        if not suffix or not (option_text := remove_markup(self._options[label]).removesuffix(".")):
            return suffix
        delimited = suffix.lstrip(" :.)]-,(\N{EN DASH}\N{EM DASH}")
        for candidate in (delimited, suffix.lstrip(" :.)]")):  # an option's text may itself start with - or (
            remainder = candidate[len(option_text) :]
            if candidate[: len(option_text)].casefold() == option_text.casefold() and not remainder[:1].isalnum():
                return remainder
        return suffix

    def _match_option_text(self, answer: str) -> str | None:
        """Return the label of the option whose normalized text equals `answer`, or None."""
        answer = _normalize_text(answer)
        matches = (label for label, text in self._options.items() if answer and _normalize_text(text) == answer)
        return next(matches, None)

    def _search_option_text(self, answer: str) -> str | None:
        """Return the label of the only option whose text occurs in `answer` at word boundaries, and is not negated."""
        answer = _normalize_text(answer)
        labels = []
        for label, text in sorted(self._options.items(), key=lambda option: -len(option[1])):
            if text := _normalize_text(text):
                pattern = rf"(?<![a-z0-9-])(?<!\d[./])(?<!not ){re.escape(text)}(?![a-z0-9]|[./]\d)"
                answer, count = re.subn(pattern, " ", answer)  # so that "dark red" does not also count as "red"
                if count:
                    labels.append(label)
        return labels[0] if len(labels) == 1 else None


def _is_part_of_prose(label: str, suffix: str) -> bool:
    """Return whether `label`, followed by `suffix`, is prose and not an option: "A good guess", "I think", "B-cell"."""
    if re.match(r"['.]?[a-z0-9]|-\w\w|[A-Z]", suffix):
        return True
    return label in ("A", "I", "a", "i") and not _LABEL_CONTINUATION.match(suffix)
