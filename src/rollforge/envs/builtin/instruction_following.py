"""The `instruction_following` environment: constraints on a completion that a program can verify, as in IFEval."""

import inspect
from collections.abc import Callable
from functools import cache, partial
from typing import Any

from pydantic import BaseModel, ConfigDict, create_model

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, require_field
from rollforge.envs.builtin.common import (
    add_default_prompt,
    decode_json_field,
    parse_model,
    require_choice,
    select_example_split,
)
from rollforge.envs.builtin.ifeval_checks import IFEVAL_CHECKS
from rollforge.envs.builtin.iftrain_checks import IFTRAIN_CHECKS
from rollforge.errors import InputError, suggest_closest_name
from rollforge.types import Row, Score, Split

CHECKS = IFEVAL_CHECKS | IFTRAIN_CHECKS
_GRADING_MODES = ("binary", "fraction")
_EXAMPLES: list[tuple[str, str, Row, str]] = [
    ("Describe rain. Include the word cloud.", "keywords:existence", {"keywords": ["cloud"]}, "It falls from a cloud."),
    ("Name a fruit. Wrap your reply in double quotes.", "startend:quotation", {}, '"Fig"'),
    (
        "List exactly two metals as bullets.",
        "detectable_format:number_bullet_lists",
        {"num_bullets": 2},
        "* tin\n* zinc",
    ),
]


class InstructionFollowing:
    """A completion that follows verifiable instructions on its length, keywords, format and language."""

    def __init__(self, task: Row, grading_mode: str | None = None, loose: bool = False) -> None:
        self.checks = _parse_checks(task)
        self.mode = _resolve_mode(task, grading_mode)
        self.is_loose = loose
        self.example = task.get("example")

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        rows = [
            {"prompt": prompt, "instruction_id_list": [instruction_id], "kwargs": [arguments], "example": example}
            for prompt, instruction_id, arguments, example in _EXAMPLES
        ]
        return select_example_split(rows, split)

    @staticmethod
    def prepare(row: Fields, settings: EnvSettings, grading_mode: str | None = None) -> Fields:
        """Validate the row's instruction ids, their arguments and the grading mode, and add a default prompt."""
        _parse_checks(row)
        _resolve_mode(row, grading_mode)
        return add_default_prompt(row, settings=settings)

    async def reward(self, final_text: str) -> Score:
        """Return whether every instruction is followed or, in the mode `fraction`, the fraction that is."""
        if not final_text.strip():
            return Score(0, parsed=False)
        variants = _list_loose_variants(final_text) if self.is_loose else [final_text]
        results = [any(map(check, variants)) for check in self.checks]
        return Score(all(results) if self.mode == "binary" else sum(results) / len(results))

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        return {"right": self.example} if self.example else {}


def _list_loose_variants(text: str) -> list[str]:
    """Return IFEval's loose variants of `text`: with and without its first line, its last line and its asterisks."""
    lines = text.split("\n")
    variants = [text, *("\n".join(part).strip() for part in (lines[1:], lines[:-1], lines[1:-1]))]
    variants += [variant.replace("*", "") for variant in variants]
    return [variant for variant in dict.fromkeys(variants) if variant.strip()]


def _resolve_mode(row: Row, grading_mode: str | None) -> str:
    mode = grading_mode or get_first_field(row, "grading_mode") or "binary"
    return require_choice("grading_mode", mode, _GRADING_MODES)


def _parse_checks(row: Row) -> list[Callable[[str], bool]]:
    """Return the row's checks, with their arguments bound. Raise InputError for an unknown id or invalid arguments."""
    instruction_ids = decode_json_field(require_field(row, "instruction_id_list"))
    if not isinstance(instruction_ids, list) or not instruction_ids:
        raise InputError("""'instruction_id_list' should be a non-empty list, such as ["punctuation:no_comma"].""")
    argument_sets = decode_json_field(get_first_field(row, "kwargs") or [None] * len(instruction_ids))
    if not isinstance(argument_sets, list) or len(argument_sets) != len(instruction_ids):
        raise InputError(f"'kwargs' should be a list of {len(instruction_ids)} objects, one for each instruction id.")
    checks: list[Callable[[str], bool]] = []
    for instruction_id, arguments in zip(map(str, instruction_ids), argument_sets, strict=True):
        if instruction_id not in CHECKS:
            hint = suggest_closest_name(instruction_id, CHECKS)
            raise InputError(f"the instruction id {instruction_id!r:.80} is unknown.{hint}")
        if isinstance(arguments, dict):  # a table has a null for each argument that only other instructions take
            arguments = {name: value for name, value in arguments.items() if value is not None}
        model = parse_model(_create_argument_model(instruction_id), arguments or {}, f"'kwargs' of {instruction_id}")
        checks.append(partial(CHECKS[instruction_id], **dict(model)))
    return checks


@cache
def _create_argument_model(instruction_id: str) -> type[BaseModel]:
    """Return a model of the parameters that the instruction's check takes after the text."""
    _, *parameters = inspect.signature(CHECKS[instruction_id]).parameters.values()
    fields: dict[str, Any] = {
        parameter.name: (parameter.annotation, ... if parameter.default is parameter.empty else parameter.default)
        for parameter in parameters
    }
    return create_model("Arguments", __config__=ConfigDict(extra="forbid"), **fields)
