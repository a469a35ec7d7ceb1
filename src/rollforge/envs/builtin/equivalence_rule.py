"""The `equivalence_rule` environment: the entire completion, compared with the expected text."""

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, require_field
from rollforge.envs.builtin.common import add_default_prompt, require_choice, select_example_split
from rollforge.errors import InputError
from rollforge.sandbox.grader_pool import grade_in_worker, validate_cpu_limit
from rollforge.types import Row, Score, Split
from rollforge.utils.text import format_as_text

_RULES = ("exact", "seq_match", "weighted_seq_match")
_PREFIX_LENGTH = 10
_PREFIX_WEIGHT = 0.15
_EXAMPLES = ["The ferry leaves at noon.", "Salt raises the boiling point.", "Owls hunt at night."]


class EquivalenceRule:
    """Text that equals the expected text, ignoring case and whitespace, or its similarity to that text."""

    keeps_its_own_time = True

    def __init__(self, task: Row, grading_rule: str = "exact", seconds: float = 10.0) -> None:
        self.expected = _get_expected_text(task)
        self.rule = grading_rule
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        rows = [{"prompt": f"Repeat this sentence, and nothing else: {text}", "answer": text} for text in _EXAMPLES]
        return select_example_split(rows, split)

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings, grading_rule: str = "exact", seconds: float = 10.0) -> Fields:
        """Validate `env_args` and the row's expected answer, and add a default prompt."""
        require_choice("grading_rule", grading_rule, _RULES)
        validate_cpu_limit(seconds)
        _get_expected_text(row)
        return add_default_prompt(row, settings=settings)

    async def reward(self, final_text: str) -> Score:
        """Return 1 for equal text. Otherwise return 0, or the similarity under a `seq_match` rule."""
        text = _normalize_text(final_text)
        if self.rule == "exact" or not text:
            return Score(text == self.expected, parsed=bool(text))
        similarity = await self._compute_similarity(text, self.expected)
        if self.rule == "seq_match":
            return Score(similarity)
        prefix = self.expected[:_PREFIX_LENGTH]
        prefix_similarity = await self._compute_similarity(text[: len(prefix)], prefix)
        return Score((1 - _PREFIX_WEIGHT) * similarity + _PREFIX_WEIGHT * prefix_similarity)

    async def _compute_similarity(self, text: str, expected: str) -> float:
        ratio = await grade_in_worker(
            "text_match", text, "ratio", expected, control_answer="a", cpu_seconds=self.seconds
        )
        return ratio or 0.0


def _get_expected_text(row: Row) -> str:
    answer = require_field(row, "expected_answer", "answer")
    if isinstance(answer, dict | list) or not (text := _normalize_text(format_as_text(answer))):
        raise InputError(f"its expected answer should be text or a number, but is {answer!r:.120}.")
    return text


def _normalize_text(text: str) -> str:
    return " ".join(text.lower().split())
