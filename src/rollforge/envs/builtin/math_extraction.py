"""Finds the answer in a completion for a mathematical task, as LaTeX."""

import re

from rollforge.envs.builtin.common import find_last_box_list, find_last_tagged_answer
from rollforge.envs.builtin.math_notation import normalize_notation
from rollforge.envs.builtin.math_question import Question

# Without a box, only this much text is searched: the end of the completion, or what follows "the answer is".
_MAX_SEARCHED_CHARACTERS = 4000

# The grammar of an expression within prose, after normalize_notation.
_BRACES = r"\{(?:[^{}]|\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\})*+\}"
_INTEGER = r"(?:\d{1,3}(?:,\d{3})++(?!\d)|\d++)"
_DECIMALS = r"(?:\.\d++|\.(?=\\(?:overline|bar))|,\d\d?(?!,?\d))"
_NUMBER = rf"(?:{_INTEGER}{_DECIMALS}?|(?<![\w.])\.\d++)(?:[eE][-+]?\d++)?"
_LETTER = r"[a-zA-ZÀ-ɏ]"
_VARIABLE = rf"(?<!{_LETTER})(?<!{_LETTER}')(?:[xyz]{{2,3}}|abc?|ac|bc|[a-zA-Z])(?!'?{_LETTER})"
_DELIMITED = (
    r"\$\$[^$]++\$\$|\\\((?:(?!\\[()]).)++\\\)|\\\[(?:(?!\\[\[\]]).)++\\\]"
    rf"|\$(?:{_BRACES}|(?! [a-z]{{2,}}[ ,.])[^$\n])++\$(?!\d)"  # the text between two prices is not a formula
)
_COMMAND = r"\\(?:sqrt\[\d\]|[a-zA-Z]++)"
_OPERATOR = r"(?:[<>!]=|[-+/^_=<>]|\*(?!\*))"
_SIMPLE_ATOM = rf"(?:\$?{_NUMBER}|{_COMMAND}|{_BRACES}|{_VARIABLE}|\\?%)"
_INNER_BRACKETS = rf"[(\[](?:{_SIMPLE_ATOM}|{_OPERATOR}|[ ,!])++[)\]]"
_BRACKETS = rf"(?:[(\[]|\\\{{)(?:{_SIMPLE_ATOM}|{_OPERATOR}|[ ,!]|{_INNER_BRACKETS})++(?:[)\]]|\\\}})"
_ABSOLUTE_VALUE = rf"\|-?{_SIMPLE_ATOM}++(?: ?{_OPERATOR} ?{_SIMPLE_ATOM}++)*+\|"
# An exclamation mark is a factorial only before an operator. A colon between digits is a time or a ratio.
_TERM = rf"(?:{_DELIMITED}|{_BRACKETS}|{_ABSOLUTE_VALUE}|{_SIMPLE_ATOM}|(?<=\d)(?::(?=\d)|!(?= ?[-+*/=][ \d])))++"
# After a space, a term is a factor if it cannot be a unit or a word: 4 \sqrt{2} and 2 x, but not 5 m.
_SPACED_FACTOR = r" ++(?=\\[a-zA-Z]|[xyzi]\b(?!'|\.\w)|[a-z] [-+=] )"
_FUNCTION = rf"(?:\\[a-zA-Z]++(?:_\d++|_{_BRACES})? ++(?=[-\d(\[]|{_VARIABLE}))"  # its argument follows a space
_OPERAND = rf"{_FUNCTION}*+[-+]?{_TERM}"
_EXPRESSION = re.compile(
    rf"(?:(?<![\w)])[-+]|(?<!{_LETTER}))(?![-+]){_OPERAND}(?:(?: *+{_OPERATOR} *+|{_SPACED_FACTOR}){_OPERAND})*+",
    re.DOTALL,
)
_UNIT_EXPONENT = re.compile(r"(?:(?<=\d )m|(?<![\\a-zA-Z])(?:[cmkd]m|ft|in|yd|mi|units?)|(?<=m)/s)\^\{?-?[123]\}?")
_RANGE = re.compile(r"^\d+-(?=\d+$)")
_DELIMITERS = re.compile(r"(?<!\\)\\[()\[\]]|\$")
_HAS_VALUE = re.compile(r"(?<![_\d])(?<!_\{)\d|\\(?:pi|infty|emptyset|varnothing)\b")
_ASSIGNMENT = re.compile(r"[^=]*|[a-zA-Z](?:_\{?\w\}?)? *=[^=]*")

_NEGATION = re.compile(
    r"(?:\bnot|n't(?: be)?|\b(?:rather|less|fewer|more|greater) than|\binstead of)[ *]+$", re.IGNORECASE
)
_BOLD_START = re.compile(r"\w \*\*$")
_CONJUNCTION = re.compile(r"\**(?P<unit> [a-z]+)?\**,? \(?(?P<word>or|and)(?: maybe| perhaps| possibly)? \**")
_COMMA = re.compile(r"\**[,;] ?\**| ")

_STATEMENT = re.compile(
    r"(?<!find the )(?<!get the )(?<!check the )(?<!verify the )(?<!if the )(?<!whether the )"
    r"\banswer[ *_\"]{0,9}(?:[:=]|(?:to [^.:\n]{1,60}? )?(?:is|(?:would|should|must|will) be)\b"
    r"(?! (?:(?:in)?correct|right|wrong|valid|consistent|reasonable|verified|confirmed|found|obtained|not)\b))"
    r"|^#### *(?=[-$\d][^a-z\n]*$)|^[#* ]{0,9}(?:final )?answer[* ]{0,9}$|答案[是为:]"
    r"|\b(?:antwort|respuesta|réponse|resposta|risposta|ответ)[ *]{0,9}(?::|(?:ist|lautet|est?|é|è)\b)",
    re.IGNORECASE | re.MULTILINE,
)
_FIRST_STEP = re.compile(r"[\s*]*+(?:1[.)] |[A-Z][a-z]*[ ,'])")
_LATER_STEP = re.compile(r"(?:\. |\n)\s*+(?:2[.)] |(?:So|Therefore|Thus|Hence|Then|Finally)\b)")
_FILLER = re.compile(r"(?:[\s*_`:,~\"]|(?:about|approximately|exactly|roughly|equal to|therefore|thus|just)\b)*")
_SENTENCE_END = re.compile(r"[.!?]\**\s|\n")
_CONCLUSION = re.compile(r"\b(?:so|therefore|thus|hence|makes?|making|gives?|giving|leaves|leaving|equals|total)\b|=")
_EXPLANATION = re.compile(r"\b(?:because|since|as|given|when|if)\b| \(")
_MODIFIER = re.compile(
    r"(?<!results )(?<!result )(?<!resulting )"
    r"\b(?:(?:in|after|per|within|during|across|among|over)(?: the| all)?|(?:at|for|from|on|of) (?:the|all)) $"
)
_PREPOSITION = re.compile(
    r"(?<!results )(?<!result )(?<!resulting )"
    r"\b(?:in|after|per|within|during|across|among|over|for|from|on|with|out of)(?: the| all| those| these)? $"
)
_STATED_RANGE = re.compile(rf"^(\$?{_NUMBER}) to (?=\$?{_NUMBER}(?! ?(?:dec|sig|place|d\.?p|s\.?f)))")
_TRAILING_WORDS = re.compile(r"(?<=[\d}%])(?: (?!(?:not|than|xyz|abc)\b)[a-z]{3,})+\.?$")
_STARTS_WITH_WORDS = re.compile(r"(?:\\text\{ ?)?[A-Za-z]{2,}[ :]")
_TEXT_COMMAND = re.compile(r"\\text\{([^{}]*)\}")
_WRAPPED = re.compile(r"\\(?:text|textbf|mathbf|mathrm|boldsymbol)\{([^{}]*\d[^{}]*)\}")


def extract_answer(text: str, expected_answer: str, question: Question) -> str | None:
    """Return the answer in `text`: the last box, <answer> tag, answer statement or expression, in order of priority.

    `expected_answer` only determines the type of answer to search for: a number, any value, or also a word or a
    variable.
    """
    needs_value = bool(_HAS_VALUE.search(expected_answer))
    if boxed := ", ".join(find_last_box_list(text)):
        is_number = re.fullmatch(rf"-?{_NUMBER}", expected_answer)
        return (is_number and _extract_from_boxed_sentence(boxed)) or normalize_answer(boxed)
    text = re.split(r"\\boxed\s*\{(?!\s*\})", text, maxsplit=1)[0]  # a box that is never closed was truncated
    if (tagged := find_last_tagged_answer(text)) is not None:
        return _extract_stated_answer(tagged, needs_value, question)
    if statements := list(_STATEMENT.finditer(text)):
        stated = text[statements[-1].end() :]
        # A completion may open with "Answer:" and then work towards its result.
        opens_completion = not text[: statements[-1].start()].strip(" *#\n")
        is_preamble = opens_completion and _is_step_by_step_solution(stated)
        if not is_preamble and (answer := _extract_stated_answer(stated, needs_value, question)):
            return answer
    return _extract_last_expression(_normalize_prose(text[-_MAX_SEARCHED_CHARACTERS:]), needs_value, question)


def normalize_answer(answer: str) -> str:
    """Return the isolated `answer`, such as the content of a box, as LaTeX without delimiters or trailing words."""
    answer = _DELIMITERS.sub("", normalize_notation(answer)).strip(" *`\t\r\n").removesuffix(".")
    if wrapped := _WRAPPED.fullmatch(answer):
        answer = wrapped[1].strip()
    return _TRAILING_WORDS.sub("", answer)


def _extract_from_boxed_sentence(boxed: str) -> str | None:
    """Return the only value in a box that starts with words, such as "She has 18 left"."""
    if not _STARTS_WITH_WORDS.match(boxed) or len(boxed) > _MAX_SEARCHED_CHARACTERS:
        return None
    sentence = " ".join(_TEXT_COMMAND.sub(r" \1 ", boxed).split())
    expressions = _find_expressions(_normalize_prose(sentence), needs_value=True)
    return normalize_answer(expressions[0][0]) if len(expressions) == 1 else None


def _normalize_prose(text: str) -> str:
    return _UNIT_EXPONENT.sub("unit", normalize_notation(text))


def _is_step_by_step_solution(text: str) -> bool:
    """Return whether `text` starts with a sentence of prose or a numbered step, and has a later step."""
    return bool(_FIRST_STEP.match(text) and _LATER_STEP.search(text[:_MAX_SEARCHED_CHARACTERS]))


def _extract_stated_answer(text: str, needs_value: bool, question: Question) -> str | None:
    """Return the answer in the text that follows "the answer is" or "Answer:"."""
    text = _normalize_prose(text.lstrip()[:_MAX_SEARCHED_CHARACTERS])
    text = _STATED_RANGE.sub(r"\1 or ", text[_find_filler_end(text) :])
    expressions = _find_expressions(text, needs_value)
    starts_with_expression = bool(expressions) and expressions[0].start() == 0
    sentence_end = _SENTENCE_END.search(text, expressions[0].end() if starts_with_expression else 0)
    sentence = text[: sentence_end.start()] if sentence_end else text
    expressions = [expression for expression in expressions if expression.start() < len(sentence)]
    if not expressions:
        later_answer = _extract_last_expression(text, needs_value, question) if needs_value else None
        return later_answer or normalize_answer(re.split(r", | \(", sentence)[0]) or None
    return _join_list(text, expressions, _choose_expression(sentence, expressions, question))


def _find_filler_end(text: str) -> int:
    filler = _FILLER.match(text)
    return filler.end() if filler else 0


def _choose_expression(sentence: str, expressions: list[re.Match[str]], question: Question) -> int:
    """Return the index in `expressions` of the final answer in `sentence`."""
    explanation = _EXPLANATION.search(sentence, expressions[0].end())
    end = explanation.start() if explanation else len(sentence)
    indices = [index for index, expression in enumerate(expressions) if expression.start() < end]
    starts_with_expression = expressions[0].start() == 0
    bold_indices = [index for index in indices if _has_preceding_match(_BOLD_START, expressions[index])]
    if bold_indices and not starts_with_expression:
        return bold_indices[-1]
    if len(indices) > 2:  # a conclusion is drawn from at least two values
        for conclusion in reversed(list(_CONCLUSION.finditer(sentence, expressions[1].end(), end))):
            if later_indices := [index for index in indices if expressions[index].end() > conclusion.end()]:
                return later_indices[0]
    if starts_with_expression:
        return 0
    main_indices = [index for index in indices if not _has_preceding_match(_MODIFIER, expressions[index])]
    if all(question.has_value(expressions[index][0]) for index in main_indices):  # "He reads the 90 pages in 6 days"
        main_indices = indices
    return main_indices[_find_last_result([expressions[index] for index in main_indices], question)]


def _find_last_result(expressions: list[re.Match[str]], question: Question) -> int:
    """Return the index of the last of `expressions` that is not a qualifier of an earlier one.

    In "She earns $45 for 5 hours", 5 is a qualifier of 45 if `question` does not contain 45, and either contains 5 or
    requests no duration.
    """
    for index in range(len(expressions) - 1, -1, -1):
        expression = expressions[index]
        is_in_question = question.has_value(expression[0])
        is_irrelevant = is_in_question or question.is_unrequested_duration(expression.string[expression.end() :])
        if not (index and is_irrelevant and _has_preceding_match(_PREPOSITION, expression)):
            return len(expressions) - 1 if is_in_question else index
    raise ValueError("expressions is empty")


def _extract_last_expression(text: str, needs_value: bool, question: Question) -> str | None:
    """Return the result in the last sentence of `text` that has an expression. Bold expressions take precedence."""
    expressions = _find_expressions(text, needs_value)
    if not expressions:
        return None if needs_value else normalize_answer(text) or None
    for index in range(len(expressions) - 1, -1, -1):
        if _has_preceding_match(_BOLD_START, expressions[index]):
            return _join_list(text, expressions, index)
        if index and _SENTENCE_END.search(text, expressions[index - 1].end(), expressions[index].start()):
            break
    result_index = index + _find_last_result(expressions[index:], question)
    return _RANGE.sub("", _join_list(text, expressions, result_index))


def _find_expressions(text: str, needs_value: bool) -> list[re.Match[str]]:
    """Return the candidate answer expressions in `text`, excluding negated ones and the words "a" and "I"."""
    return [
        expression
        for expression in _EXPRESSION.finditer(text)
        if (_HAS_VALUE.search(expression[0]) if needs_value else not _is_word(expression))
        and not _has_preceding_match(_NEGATION, expression)
    ]


def _is_word(expression: re.Match[str]) -> bool:
    following_text = expression.string[expression.end() : expression.end() + 2]
    return expression[0] in ("a", "A", "I") and bool(re.fullmatch(r" [a-z]", following_text))


def _has_preceding_match(pattern: re.Pattern[str], expression: re.Match[str]) -> bool:
    return bool(pattern.search(expression.string, max(0, expression.start() - 25), expression.start()))


def _join_list(text: str, expressions: list[re.Match[str]], index: int) -> str:
    """Return `expressions[index]` joined with the rest of its list, so that "3 or 4" matches neither 3 nor 4."""
    first_index = index
    last_index = index
    while first_index > 0 and _is_list_pair(text, expressions[first_index - 1], expressions[first_index]):
        first_index -= 1
    while last_index + 1 < len(expressions) and _is_list_pair(
        text, expressions[last_index], expressions[last_index + 1]
    ):
        last_index += 1
    items = expressions[first_index : last_index + 1]
    # A single comma usually separates clauses, as in "On day 3, 18 remain".
    if len(items) == 2 and _COMMA.fullmatch(text, items[0].end(), items[1].start()):
        is_introduced = not items[0].start() or text[: items[0].start()].rstrip(" *").endswith(("are", ":"))
        starts_clause = re.match(r" [a-z]", text[items[1].end() : items[1].end() + 2])
        if (starts_clause or not is_introduced) and not all("=" in item[0] for item in items):
            items = [expressions[index]]
    return ", ".join(normalize_answer(item[0]) for item in items)


def _is_list_pair(text: str, left: re.Match[str], right: re.Match[str]) -> bool:
    """Return whether `left` and `right` are adjacent items of one list in `text`."""
    if not all(_ASSIGNMENT.fullmatch(_DELIMITERS.sub("", item[0]).strip()) for item in (left, right)):
        return False  # consecutive steps of a calculation
    if conjunction := _CONJUNCTION.fullmatch(text, left.end(), right.start()):
        # "120 minutes or 2 hours" restates one value, and "3 cats or 4 cats" offers two.
        return not conjunction["unit"] or (
            conjunction["word"] == "or" and text[right.end() :].lstrip("*").startswith(conjunction["unit"])
        )
    return bool(_COMMA.fullmatch(text, left.end(), right.start()))
