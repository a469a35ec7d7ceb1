"""Splits text into sentences and words, and detects its language, in linear time and without downloaded data."""

import re
from functools import cache
from typing import Any

_MAX_DETECTED_CHARACTERS = 10_000
_TOKEN = re.compile(r"\w++(?:[-./'\N{RIGHT SINGLE QUOTATION MARK}]\w++)*+|[^\w\s]")
_CLOSING_MARKS = "\"')]}*\N{RIGHT DOUBLE QUOTATION MARK}\N{RIGHT SINGLE QUOTATION MARK}"
_OPENING_MARKS = "\"'([{*\N{LEFT DOUBLE QUOTATION MARK}\N{LEFT SINGLE QUOTATION MARK}"
_ABBREVIATION = re.compile(
    r"(?:mrs?|ms|dr|prof|st|jr|sr|inc|ltd|co|corp|vs|gen|sen|rep|lt|col|ft|ave|jan|feb|aug|sept?|oct|nov|dec|ph\.d"
    r"|(?:[a-z]\.)*+[a-z]?)\.?",
    re.IGNORECASE,
)
# After an abbreviation, only a word that is rarely capitalized within a sentence starts a new one.
_SENTENCE_STARTER = re.compile(r"(?:The|This|These|It|He|She|They|We|But|However|In|If|There)\b")


def split_sentences(text: str) -> list[str]:
    """Split `text` after each `.`, `?` or `!` that precedes whitespace, except in an abbreviation or an ellipsis."""
    words = list(re.finditer(r"\S+", text))
    sentences = []
    start = 0
    for index, word in enumerate(words):
        if index == len(words) - 1 or _ends_sentence(word[0], words[index + 1][0]):
            sentences.append(text[start : word.end()].strip())
            start = word.end()
    return sentences


def _ends_sentence(word: str, next_word: str) -> bool:
    word = word.rstrip(_CLOSING_MARKS).lstrip(_OPENING_MARKS)
    if not word.endswith("."):
        return word.endswith(("?", "!"))
    if word.endswith("..") or (word != "." and _ABBREVIATION.fullmatch(word)):
        return bool(_SENTENCE_STARTER.match(next_word))
    return not (word[:-1].isdecimal() and next_word[0].islower())


def split_tokens(text: str) -> list[str]:
    """Return the words and the punctuation marks of `text`. A hyphenated word or a contraction is one word."""
    return _TOKEN.findall(text)


def split_words(text: str) -> list[str]:
    """Return the tokens of `text` that are not punctuation."""
    return [token for token in split_tokens(text) if token[0].isalnum()]


def list_languages() -> set[str]:
    """Return the ISO 639-1 codes that `detect_language` can return."""
    return {name.partition("-")[0] for name in _load_detector_factory().get_lang_list()}


def detect_language(text: str) -> str | None:
    """Return the ISO 639-1 code of the language of `text`, or None if it has no letters."""
    from langdetect import LangDetectException

    detector = _load_detector_factory().create()
    detector.append(text[:_MAX_DETECTED_CHARACTERS])
    try:
        return str(detector.detect()).partition("-")[0]
    except LangDetectException:
        return None


@cache
def _load_detector_factory() -> Any:
    from langdetect.detector_factory import PROFILES_DIRECTORY, DetectorFactory

    factory = DetectorFactory()
    factory.load_profile(PROFILES_DIRECTORY)
    factory.set_seed(0)  # the detector samples n-grams at random
    return factory
