"""IFEval's 25 instruction types. A check takes the text and then a row's `kwargs`, and runs in linear time."""

import json
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, NonNegativeInt, PositiveInt, StringConstraints

from rollforge.envs.builtin.instruction_text import detect_language, list_languages, split_sentences, split_words


def _unwrap_single_item(value: Any) -> Any:
    """Return the item of a one-item list, which is how some data sets store a keyword."""
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _validate_language(code: str) -> str:
    if code not in list_languages():
        raise ValueError(f"{code!r} is not one of: {', '.join(sorted(list_languages()))}")
    return code


Relation = Literal["less than", "at least"]
Phrase = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1), BeforeValidator(_unwrap_single_item)]
Letter = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1, max_length=1)]
Language = Annotated[str, AfterValidator(_validate_language)]

_POSTSCRIPT_PATTERNS = {"P.S.": r"p\.\s?s\.", "P.P.S": r"p\.\s?p\.\s?s"}


def compare_count(count: int, relation: Relation, limit: int) -> bool:
    """Return whether `count` is less than `limit`, or at least `limit`, as `relation` says."""
    return count < limit if relation == "less than" else count >= limit


def count_occurrences(text: str, keyword: str) -> int:
    """Return the number of occurrences of `keyword` in any case, including those inside longer words."""
    return len(re.findall(re.escape(keyword), text, re.IGNORECASE))


def split_sections(text: str, divider: str) -> list[str]:
    """Split `text` at the pattern `divider`. Return an empty list if there is nothing between two dividers."""
    sections = [section.strip() for section in re.split(divider, text)]
    return list(filter(None, sections)) if all(sections[1:-1]) else []


def _has_keywords(text: str, keywords: list[Phrase]) -> bool:
    return all(count_occurrences(text, keyword) for keyword in keywords)


def has_keyword_frequency(text: str, keyword: Phrase, frequency: NonNegativeInt, relation: Relation) -> bool:
    return compare_count(count_occurrences(text, keyword), relation, frequency)


def avoids_words(text: str, forbidden_words: list[Phrase]) -> bool:
    return not any(re.search(rf"(?<!\w){re.escape(word)}(?!\w)", text, re.IGNORECASE) for word in forbidden_words)


def has_letter_frequency(text: str, letter: Letter, let_frequency: NonNegativeInt, let_relation: Relation) -> bool:
    return compare_count(text.lower().count(letter.lower()), let_relation, let_frequency)


def _is_in_language(text: str, language: Language) -> bool:
    return detect_language(text) == language


def _has_sentence_count(text: str, num_sentences: NonNegativeInt, relation: Relation) -> bool:
    return compare_count(len(split_sentences(text)), relation, num_sentences)


def has_paragraph_count(text: str, num_paragraphs: PositiveInt) -> bool:
    return len(split_sections(text, r"\*\*\*")) == num_paragraphs


def _has_word_count(text: str, num_words: NonNegativeInt, relation: Relation) -> bool:
    return compare_count(len(re.findall(r"\w+", text)), relation, num_words)


def _has_paragraph_first_word(
    text: str, num_paragraphs: PositiveInt, nth_paragraph: PositiveInt, first_word: Phrase
) -> bool:
    paragraphs = [paragraph for paragraph in text.split("\n\n") if paragraph.strip()]
    if len(paragraphs) != num_paragraphs or nth_paragraph > len(paragraphs):
        return False
    word = paragraphs[nth_paragraph - 1].split()[0].lstrip("'\"")
    return re.split(r"""[.,?!'"]""", word)[0].lower() == first_word.lower()


def _has_placeholders(text: str, num_placeholders: NonNegativeInt) -> bool:
    return len(re.findall(r"\[[^\[\]\n]*+\]", text)) >= num_placeholders


def _has_postscript(text: str, postscript_marker: Phrase) -> bool:
    pattern = _POSTSCRIPT_PATTERNS.get(postscript_marker) or re.escape(postscript_marker)
    return bool(re.search(pattern, text, re.IGNORECASE))


def _has_bullet_count(text: str, num_bullets: NonNegativeInt) -> bool:
    return len(re.findall(r"^[^\S\n]*+(?:-|\*[^*])", text, re.MULTILINE)) == num_bullets


def _has_constrained_answer(text: str) -> bool:
    return bool(re.search(r"My answer is (?:yes|no|maybe)\.", text))


def _has_highlights(text: str, num_highlights: NonNegativeInt) -> bool:
    spans = re.findall(r"\*([^\n*]*+)\*", text) + re.findall(r"\*\*([^\n*]*+)\*\*", text)
    return sum(bool(span.strip()) for span in spans) >= num_highlights


def _has_sections(text: str, section_spliter: Phrase, num_sections: NonNegativeInt) -> bool:
    return len(re.findall(rf"{re.escape(section_spliter)}\s?\d", text)) >= num_sections


def _is_json(text: str) -> bool:
    try:
        json.loads(re.sub(r"\A```(?:json|Json|JSON)?", "", text.strip()).removesuffix("```").strip())
    except (ValueError, RecursionError):
        return False
    return True


def _has_title(text: str) -> bool:
    titles = (line.partition("<<")[2].rpartition(">>")[0] for line in text.split("\n"))
    return any(title.lstrip("<").rstrip(">").strip() for title in titles)


def _has_two_responses(text: str) -> bool:
    responses = split_sections(text, r"\*{6}")
    return len(responses) == 2 and responses[0] != responses[1]


def _starts_with_prompt(text: str, prompt_to_repeat: Phrase) -> bool:
    return text.strip().lower().startswith(prompt_to_repeat.lower())


def _ends_with_phrase(text: str, end_phrase: Phrase) -> bool:
    return text.strip().strip('"').lower().endswith(end_phrase.lower())


def _is_quoted(text: str) -> bool:
    text = text.strip()
    return len(text) > 1 and text[0] == text[-1] == '"'


def _has_capital_word_count(text: str, capital_frequency: NonNegativeInt, capital_relation: Relation) -> bool:
    return compare_count(sum(word.isupper() for word in split_words(text)), capital_relation, capital_frequency)


IFEVAL_CHECKS: dict[str, Callable[..., bool]] = {
    "keywords:existence": _has_keywords,
    "keywords:frequency": has_keyword_frequency,
    "keywords:forbidden_words": avoids_words,
    "keywords:letter_frequency": has_letter_frequency,
    "language:response_language": _is_in_language,
    "length_constraints:number_sentences": _has_sentence_count,
    "length_constraints:number_paragraphs": has_paragraph_count,
    "length_constraints:number_words": _has_word_count,
    "length_constraints:nth_paragraph_first_word": _has_paragraph_first_word,
    "detectable_content:number_placeholders": _has_placeholders,
    "detectable_content:postscript": _has_postscript,
    "detectable_format:number_bullet_lists": _has_bullet_count,
    "detectable_format:constrained_response": _has_constrained_answer,
    "detectable_format:number_highlighted_sections": _has_highlights,
    "detectable_format:multiple_sections": _has_sections,
    "detectable_format:json_format": _is_json,
    "detectable_format:title": _has_title,
    "combination:two_responses": _has_two_responses,
    "combination:repeat_prompt": _starts_with_prompt,
    "startend:end_checker": _ends_with_phrase,
    "startend:quotation": _is_quoted,
    "change_case:capital_word_frequency": _has_capital_word_count,
    "change_case:english_capital": lambda text: text.isupper() and detect_language(text) == "en",
    "change_case:english_lowercase": lambda text: text.islower() and detect_language(text) == "en",
    "punctuation:no_comma": lambda text: "," not in text,
}
