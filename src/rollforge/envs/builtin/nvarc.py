"""The `nvarc` environment: ARC puzzles, answered with the output grid or with a function that computes it."""

import json
import re
from collections.abc import Sequence
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, get_first_field, require_field
from rollforge.data.messages import has_prompt
from rollforge.envs.builtin.code import Code
from rollforge.envs.builtin.common import (
    decode_json_field,
    find_last_boxed,
    get_agent_name,
    require_choice,
    select_example_split,
)
from rollforge.errors import InputError
from rollforge.sandbox.bubblewrap import require_sandbox
from rollforge.types import Row, Score, Split

type Grid = list[list[int]]

_INSTRUCTIONS = {
    "transductive": r"Put the output grid in \boxed{}, with one row per line and spaces between the values.",
    "inductive": "Write a Python function transform(grid), which returns the output grid, in a fenced code block.",
}
_DEFAULT_PACKAGES = ("scipy",)  # without it, many correct programs would score 0
_NUMBER = re.compile(r"\b[0-9]{1,9}\b")
_EXAMPLE_GRIDS = [[[1, 2, 0], [0, 3, 0]], [[4, 0], [5, 6]], [[7, 0, 0], [8, 9, 0]]]


class Nvarc:
    """An ARC puzzle's exact output grid, as text or from a `transform` function that runs in the sandbox."""

    keeps_its_own_time = True

    def __init__(
        self,
        task: Row,
        agent_mode: str | None = None,
        seconds: float = 30.0,
        packages: Sequence[str] = _DEFAULT_PACKAGES,
    ) -> None:
        self.expected = _parse_grid(require_field(task, "expected_output"), "expected_output")
        self.code_grader = None
        if _resolve_mode(task, agent_mode) == "inductive":
            self.code_grader = Code(_build_code_task(task), seconds, tolerance=0, packages=packages)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`, whose rule is a horizontal reflection."""
        pairs = [{"input": grid, "output": [line[::-1] for line in grid]} for grid in _EXAMPLE_GRIDS]
        rows = [{"train": [other for other in pairs if other is not pair], "test": [pair]} for pair in pairs]
        return select_example_split(rows, split)

    @staticmethod
    def prepare(
        row: Fields,
        settings: EnvSettings,
        agent_mode: str | None = None,
        seconds: float = 30.0,
        packages: Sequence[str] = _DEFAULT_PACKAGES,
    ) -> Fields:
        """Validate `env_args` and the row's grids, and add a default prompt that shows the puzzle."""
        if get_first_field(row, "expected_output") is None and get_first_field(row, "test") is not None:
            test_pairs = _parse_pairs(row, "test")
            if len(test_pairs) != 1:
                raise InputError(f"'test' has {len(test_pairs)} pairs. Give each test pair its own row.")
            row["test_input"], row["expected_output"] = test_pairs[0]
        _parse_grid(require_field(row, "expected_output"), "expected_output")
        mode = _resolve_mode(row, agent_mode)
        if mode == "inductive":
            require_sandbox()
            Code.prepare(_build_code_task(row), settings, seconds, packages=packages)
        if not has_prompt(row):
            sections = [
                f"Input:\n{_format_grid(input_grid)}\nOutput:\n{_format_grid(output_grid)}"
                for input_grid, output_grid in _parse_pairs(row, "train")
            ]
            sections.append(f"Test input:\n{_format_grid(_parse_grid(require_field(row, 'test_input'), 'test_input'))}")
            row["prompt"] = "\n\n".join(
                ["Find the rule that maps each input grid to its output grid.", *sections, _INSTRUCTIONS[mode]]
            )
        return row

    async def reward(self, final_text: str) -> Score:
        """Return 1 if the completion's grid, or its function's result, is the expected grid, and 0 otherwise."""
        if self.code_grader:
            is_bare_code = "```" not in final_text and "def transform" in final_text
            return await self.code_grader.reward(f"```python\n{final_text}\n```" if is_bare_code else final_text)
        lines = (find_last_boxed(final_text) or final_text).splitlines()
        grid = [list(map(int, numbers)) for line in lines if (numbers := _NUMBER.findall(line))]
        if len(set(map(len, grid))) != 1:
            return Score(0, parsed=False)
        return Score(grid == self.expected)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        grids = {"right": self.expected, "wrong": self.expected * 2}
        if self.code_grader:
            return {name: f"```python\ndef transform(grid):\n    return {grid}\n```" for name, grid in grids.items()}
        return {name: rf"\boxed{{{_format_grid(grid)}}}" for name, grid in grids.items()}


def _resolve_mode(row: Row, agent_mode: str | None) -> str:
    """Return the row's mode, else `agent_mode` from `env_args`, else the mode in the name of the row's agent."""
    default_mode = "inductive" if "inductive" in get_agent_name(row) else "transductive"
    return require_choice("agent_mode", get_first_field(row, "agent_mode") or agent_mode or default_mode, _INSTRUCTIONS)


def _build_code_task(row: Row) -> Fields:
    """Return a task of the `code` environment that calls `transform` on the row's test input."""
    input_grid, output_grid = (_parse_grid(require_field(row, key), key) for key in ("test_input", "expected_output"))
    tests = {"fn_name": "transform", "inputs": [json.dumps(input_grid)], "outputs": [json.dumps(output_grid)]}
    return Fields(unit_tests=tests)


def _parse_pairs(row: Row, name: str) -> list[tuple[Grid, Grid]]:
    pairs = decode_json_field(require_field(row, name))
    if not isinstance(pairs, list) or not all(isinstance(pair, dict) for pair in pairs):
        raise InputError(f"'{name}' should be a list of objects, each with an 'input' grid and an 'output' grid.")
    return [
        (_parse_grid(pair.get("input"), f"{name}.input"), _parse_grid(pair.get("output"), f"{name}.output"))
        for pair in pairs
    ]


def _parse_grid(value: Any, name: str) -> Grid:
    grid = decode_json_field(value)
    is_list_of_rows = isinstance(grid, list) and all(isinstance(line, list) and line for line in grid)
    if (
        not is_list_of_rows
        or len(set(map(len, grid))) != 1
        or not all(type(cell) is int and 0 <= cell <= 9 for line in grid for cell in line)
    ):
        raise InputError(f"'{name}' should be a list of equally long lists of digits, but is {value!r:.80}.")
    return list(grid)


def _format_grid(grid: Grid) -> str:
    return "\n".join(" ".join(map(str, line)) for line in grid)
