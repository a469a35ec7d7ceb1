"""The `terminus` environment: the next JSON command batch of a recorded Terminus session. No command is executed."""

import json

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, require_field
from rollforge.data.tool_calls import try_parse_json
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    merge_metadata,
    parse_model,
    require_choice,
    require_number,
    select_example_split,
)
from rollforge.sandbox.grader_pool import grade_in_worker, validate_cpu_limit
from rollforge.types import Row, Score, Split

_INSTRUCTION = 'Reply with JSON alone: {"analysis": "...", "plan": "...", "commands": [{"keystrokes": "..."}]}'
_EXAMPLES = [("Print the working directory.", "pwd\n"), ("List the files.", "ls\n"), ("Print the date.", "date\n")]


class _StrictModel(BaseModel):
    model_config = ConfigDict(strict=True, extra="forbid")


class _CommandV1(_StrictModel):
    keystrokes: str
    is_blocking: bool
    timeout_sec: float


class _CommandV2(_StrictModel):
    keystrokes: str
    duration: float = 1.0


class _BatchV1(_StrictModel):
    state_analysis: str
    explanation: str
    commands: list[_CommandV1]
    task_complete: bool = Field(alias="is_task_complete")


class _BatchV2(_StrictModel):
    analysis: str
    plan: str
    commands: list[_CommandV2]
    task_complete: bool = False


type _Batch = _BatchV1 | _BatchV2
_BATCH_MODELS: dict[str, type[_Batch]] = {"terminus_1": _BatchV1, "terminus_2": _BatchV2}


class Terminus:
    """A Terminus command batch whose keystrokes are nearly those of the expected batch."""

    keeps_its_own_time = True

    def __init__(self, task: Row, threshold: float = 0.9, seconds: float = 10.0) -> None:
        self.expected = _parse_expected_batch(task)
        self.threshold = _resolve_threshold(task, threshold)
        self.seconds = seconds

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        rows = [
            {"question": question, "expected_answer": {"analysis": "", "plan": "", "commands": [{"keystrokes": keys}]}}
            for question, keys in _EXAMPLES
        ]
        return select_example_split(rows, split)

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings, threshold: float = 0.9, seconds: float = 10.0) -> Fields:
        """Validate `env_args` and the row's expected batch, and add a default prompt."""
        validate_cpu_limit(seconds)
        _resolve_threshold(row, threshold)
        is_current_format = isinstance(_parse_expected_batch(row), _BatchV2)
        return add_default_prompt(row, _INSTRUCTION if is_current_format else "", settings)

    async def reward(self, final_text: str) -> Score:
        """Return 1 if the batch is valid, ends the task if the expected one does, and has similar keystrokes."""
        try:
            batch = self.expected.model_validate(try_parse_json(final_text))
        except ValidationError:
            return Score(0, parsed=False)
        if self.expected.task_complete and not batch.task_complete:
            return Score(0)
        if bool(batch.commands) != bool(self.expected.commands):
            return Score(0)
        similarity = await grade_in_worker(
            "text_match",
            _join_keystrokes(batch),
            "ratio",
            _join_keystrokes(self.expected),
            True,
            control_answer="a",
            cpu_seconds=self.seconds,
        )
        return Score(similarity is not None and similarity >= self.threshold)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        return {"right": json.dumps(self.expected.model_dump(by_alias=True)), "malformed": '{"commands": []}'}


def _join_keystrokes(batch: _Batch) -> str:
    return "".join(command.keystrokes for command in batch.commands)


def _resolve_threshold(row: Row, default: float) -> float:
    threshold = decode_json_field(get_first_field(row, "threshold"))
    return require_number("threshold", default if threshold is None else threshold, 0, 1)


def _parse_expected_batch(row: Row) -> _Batch:
    fields = merge_metadata(row)
    harness = require_choice("harness", get_first_field(fields, "harness") or "terminus_2", _BATCH_MODELS)
    answer = decode_json_field(require_field(fields, "expected_answer"))
    return parse_model(_BATCH_MODELS[harness], answer, f"its {harness} 'expected_answer'")
