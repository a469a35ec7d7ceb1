"""The `format` environment: lines that match a regular expression, or a set of required markers."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, AliasChoices, BaseModel, BeforeValidator, Field

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, is_filled
from rollforge.envs.builtin.common import add_default_prompt, decode_json_field, parse_model, select_example_split
from rollforge.errors import InputError
from rollforge.sandbox.grader_pool import grade_in_worker, validate_cpu_limit
from rollforge.types import Row, Score, Split

_FLAT_FIELDS = ("regex", "min_matches", "expected_markers", "marker_regex")
_EXAMPLES: list[Row] = [
    {"prompt": "List two fruits as bullets.", "regex": "^[-*] .", "min_matches": 2, "example": "- fig\n- plum"},
    {
        "prompt": "Source [2] says that tin melts at 232 C. State this fact, and cite its source.",
        "expected_markers": ["[2]"],
        "marker_regex": r"\[\d+\]",
        "example": "Tin melts at 232 C [2].",
    },
    {"prompt": "Write a Markdown heading about rivers.", "regex": "^#+ .", "example": "# Rivers"},
]


def _parse_string_list(value: Any) -> Any:
    """Return a single string as a list. A table stores a list as JSON text, but `[2]` is a marker or a pattern."""
    if not isinstance(value, str):
        return value
    decoded = decode_json_field(value)
    return decoded if isinstance(decoded, list) and all(isinstance(item, str) for item in decoded) else [value]


def _validate_patterns(patterns: list[str]) -> list[str]:
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"{pattern!r:.80} is not a regular expression: {error}") from None
    return patterns


_Strings = Annotated[list[str], BeforeValidator(_parse_string_list)]
_Patterns = Annotated[_Strings, AfterValidator(_validate_patterns)]


class _Verifier(BaseModel):
    """A row's format rule, under NeMo Gym's field names or the flat ones."""

    type: Literal["regex", "inline_prose", "string_match"] | None = None
    regex: _Patterns = Field([], validation_alias=AliasChoices("regex", "verify_regex"))
    min_matches: int = Field(1, ge=0, validation_alias=AliasChoices("min_matches", "verify_min_matches"))
    expected_markers: _Strings = []
    marker_regex: _Patterns = Field([], validation_alias=AliasChoices("marker_regex", "patterns"))

    @property
    def checks_lines(self) -> bool:
        return self.type != "string_match" and bool(self.regex)

    @property
    def checks_markers(self) -> bool:
        return self.type in (None, "string_match") and bool(self.expected_markers or self.marker_regex)


class Format:
    """Text with enough lines that match a regular expression, or with exactly the expected markers."""

    keeps_its_own_time = True

    def __init__(self, task: Row, seconds: float = 10.0) -> None:
        self.verifier = _parse_verifier(task)
        self.example = task.get("example")
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split(_EXAMPLES, split)

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings, seconds: float = 10.0) -> Fields:
        """Validate `seconds` and the row's rule, and add a default prompt."""
        validate_cpu_limit(seconds)
        _parse_verifier(row)
        return add_default_prompt(row, settings=settings)

    async def reward(self, final_text: str) -> Score:
        """Return 1 if the text satisfies the row's rule, and 0 otherwise."""
        if not final_text.strip():
            return Score(0, parsed=False)
        verifier = self.verifier
        if verifier.checks_lines:
            line_count = await self._match_text(final_text, "lines", verifier.regex)
            if line_count is None or line_count < verifier.min_matches:
                return Score(0)
        if not verifier.checks_markers:
            return Score(1)
        return Score(
            bool(await self._match_text(final_text, "markers", verifier.marker_regex, verifier.expected_markers))
        )

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        example = self.example or ("" if self.verifier.checks_lines else " ".join(self.verifier.expected_markers))
        return {"right": example} if example else {}

    async def _match_text(self, text: str, *arguments: Any) -> Any:
        return await grade_in_worker("text_match", text, *arguments, control_answer="a", cpu_seconds=self.seconds)


def _parse_verifier(row: Row) -> _Verifier:
    fields = decode_json_field(get_first_field(row, "verifier") or {name: row.get(name) for name in _FLAT_FIELDS})
    if isinstance(fields, dict):
        fields = {name: value for name, value in fields.items() if is_filled(value)}
    verifier = parse_model(_Verifier, fields, "its format rule")
    if not verifier.checks_lines and not verifier.checks_markers:
        raise InputError("it has no format rule. Give 'regex', 'expected_markers' or NeMo Gym's 'verifier'.")
    return verifier
