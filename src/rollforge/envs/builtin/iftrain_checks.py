"""The 29 instruction types that IFTrain adds to IFEval's, and that NeMo Gym's training data uses."""

import re
from collections.abc import Callable
from itertools import pairwise
from typing import Annotated

from pydantic import NonNegativeInt, PositiveInt, StringConstraints

from rollforge.envs.builtin.ifeval_checks import (
    Phrase,
    Relation,
    avoids_words,
    compare_count,
    count_occurrences,
    has_keyword_frequency,
    has_letter_frequency,
    has_paragraph_count,
    split_sections,
)
from rollforge.envs.builtin.instruction_text import split_sentences, split_tokens, split_words

_SeveralWords = Annotated[str, StringConstraints(pattern=r"\S\s+\S+\s+\S")]


def _is_copy(text: str, prompt_to_repeat: Phrase) -> bool:
    return text.strip().lower() == prompt_to_repeat.strip().lower()


def _is_repeated_copy(text: str, prompt_to_repeat: Phrase, N: PositiveInt) -> bool:
    copies = text.split("******")
    return len(copies) == N and all(_is_copy(copy, prompt_to_repeat) for copy in copies)


def _is_copied_span(text: str, prompt_to_repeat: str, n_start: NonNegativeInt, n_end: NonNegativeInt) -> bool:
    """Accept the span with its last index, as the prompt asks, or without it, as the original checker does."""
    return any(_is_copy(text, prompt_to_repeat[n_start:end]) for end in (n_end, n_end + 1))


def _has_phrase_variants(text: str, phrase: _SeveralWords, small_n: PositiveInt) -> bool:
    """Return whether `phrase` occurs `small_n` times, each with exactly one inner word replaced."""
    first_word, *inner_words, last_word = phrase.split()
    pattern = rf"{re.escape(first_word)} ((?:\S++ ){{{len(inner_words)}}}){re.escape(last_word)}"
    variants = [variant.split() for variant in re.findall(pattern, text)]
    return len(variants) == small_n and all(sum(map(str.__ne__, variant, inner_words)) == 1 for variant in variants)


def _has_hyphenated_sentences(text: str) -> bool:
    return text.strip().split("-") == split_sentences(text.replace("-", " "))


def _avoids_consecutive_initials(text: str) -> bool:
    initials = [ord(word.lower()[0]) for word in text.split()]
    return all(second - first != 1 for first, second in pairwise(initials))


def _has_bracketed_words(text: str) -> bool:
    return all(word[0] == "[" and word[-1] == "]" for word in text.split())


def _has_wrapped_bigrams(text: str) -> bool:
    words = text.split()
    bigrams = list(zip(words[::2], words[1::2], strict=False))
    return bool(bigrams) and all(first.startswith("<<") and second.endswith(">>") for first, second in bigrams)


def _has_keyword_once(text: str, keyword: Phrase) -> bool:
    return count_occurrences(text, keyword) == 1


def _has_incrementing_keywords(text: str, keyword1: Phrase, keyword2: Phrase) -> bool:
    return count_occurrences(text, keyword1) == 1 and count_occurrences(text, keyword2) == 2


def _avoids_keyword(text: str, keyword: Phrase, instruction: str = "") -> bool:
    """`instruction` is the text that `keyword` was drawn from, and does not affect the result."""
    return avoids_words(text, [keyword])


def _starts_with_word(text: str, first_word: Phrase) -> bool:
    return text.split()[0].lower() == first_word.lower()


def _ends_with_word(text: str, last_word: Phrase) -> bool:
    return re.sub(r"\W", "", text.split()[-1]).lower() == re.sub(r"\W", "", last_word).lower()


def _starts_sentences_with_word(text: str, first_word: Phrase) -> bool:
    return all(_starts_with_word(sentence, first_word) for sentence in split_sentences(text))


def _ends_sentences_with_word(text: str, last_word: Phrase) -> bool:
    return all(_ends_with_word(sentence, last_word) for sentence in split_sentences(text))


def _has_few_lowercase_words(text: str, N: NonNegativeInt) -> bool:
    return len(re.findall(r"\b[a-z]++\b", text)) <= N


def _has_letter_count(text: str, N: NonNegativeInt, relation: Relation) -> bool:
    return compare_count(len(re.findall(r"[a-zA-Z]", text)), relation, N)


def _has_composition(text: str, n_sent: PositiveInt, n_words: PositiveInt) -> bool:
    """Return whether `text` has three paragraphs of `n_sent` sentences of `n_words` words."""
    paragraphs = split_sections(text, r"\* ?\* ?\*")
    word_counts = [[len(split_words(sentence)) for sentence in split_sentences(part)] for part in paragraphs]
    return len(paragraphs) == 3 and all(len(counts) == n_sent and set(counts) == {n_words} for counts in word_counts)


def _has_unique_words(text: str) -> bool:
    words = split_words(text)
    return len(words) == len(set(words))


def _has_keyword_at_position(text: str, keyword: Phrase, n: PositiveInt, m: PositiveInt) -> bool:
    """Return whether `keyword` is word `m` of sentence `n`, both counted from 1."""
    sentences = split_sentences(text)
    return len(sentences) >= n and split_words(sentences[n - 1])[m - 1 : m] == [keyword]


def _starts_and_ends_with_same_word(text: str) -> bool:
    tokens = split_tokens(text.lower())
    return len(tokens) > 1 and tokens[0] == tokens[-1] and tokens[0][0].isalnum()


IFTRAIN_CHECKS: dict[str, Callable[..., bool]] = {
    "copy:copy": _is_copy,
    "copy:copying_simple": _is_copy,
    "copy:copying_multiple": _is_repeated_copy,
    "copy:repeat_phrase": _has_phrase_variants,
    "new:copy_span_idx": _is_copied_span,
    "detectable_format:sentence_hyphens": _has_hyphenated_sentences,
    "detectable_format:square_brackets": _has_bracketed_words,
    "detectable_format:bigram_wrapping": _has_wrapped_bigrams,
    "keywords:no_adjacent_consecutive": _avoids_consecutive_initials,
    "keywords:word_once": _has_keyword_once,
    "keywords:word_count_different_numbers": has_keyword_frequency,
    "keywords:exclude_word_harder": _avoids_keyword,
    "keywords:palindrome": lambda text: any(len(word) > 1 and word == word[::-1] for word in split_words(text.lower())),
    "keywords:keyword_specific_position": _has_keyword_at_position,
    "keywords:start_end": _starts_and_ends_with_same_word,
    "paragraphs:paragraphs": lambda text: has_paragraph_count(text, 2),
    "paragraphs:paragraphs2": lambda text: len(split_sections(text, r"\n\n")) == 2,
    "first_word:first_word_answer": _starts_with_word,
    "first_word:first_word_sent": _starts_sentences_with_word,
    "last_word:last_word_answer": _ends_with_word,
    "last_word:last_word_sent": _ends_sentences_with_word,
    "punctuation:punctuation_dot": lambda text: "." not in text,
    "punctuation:punctuation_exclamation": lambda text: "!" not in text,
    "letters:letter_counting": _has_letter_count,
    "letters:letter_counting2": has_letter_frequency,
    "count:lowercase_counting": _has_few_lowercase_words,
    "count:counting_composition": _has_composition,
    "count:count_unique": _has_unique_words,
    "count:count_increment_word": _has_incrementing_keywords,
}
