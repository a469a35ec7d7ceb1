"""The `code` environment: Python programs, graded by running unit tests in the sandbox."""

import base64
import json
import re
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields, require_field
from rollforge.envs.builtin.code_blocks import find_code_blocks
from rollforge.envs.builtin.code_outputs import match_output, match_value
from rollforge.envs.builtin.common import add_default_prompt, decode_json_field, select_example_split
from rollforge.errors import InputError
from rollforge.sandbox.bubblewrap import build_sandbox_command
from rollforge.sandbox.grader_pool import read_script_source, validate_cpu_limit
from rollforge.sandbox.mounts import is_package_installed
from rollforge.sandbox.runner import run_program
from rollforge.types import Row, Score, Split
from rollforge.utils.reasoning import get_final_text

_DEFAULT_PACKAGES = ("numpy", "sortedcontainers")
_MAX_UNPACKED_BYTES = 512 << 20
_READS_INPUT = re.compile(r"\binput\s*\(|\bstdin\b|\bopen\(\s*0|\bfileinput\b|\bos\.read\b")
_EXAMPLES: list[Row] = [
    {
        "question": "Read two integers from one line, and print their product.",
        "unit_tests": {"inputs": ["3 4\n", "-2 8\n"], "outputs": ["12\n", "-16\n"]},
        "solution": "a, b = map(int, input().split())\nprint(a * b)",
    },
    {
        "question": "Write a function evens(numbers) that returns the even numbers of a list, in order.",
        "unit_tests": {"fn_name": "evens", "inputs": [[[1, 2, 3, 4]], [[7]]], "outputs": [[2, 4], []]},
        "solution": "def evens(numbers):\n    return [n for n in numbers if n % 2 == 0]",
    },
    {
        "question": "Read a line, and print its words in reverse order.",
        "unit_tests": {"inputs": ["one two three\n", "solo\n"], "outputs": ["three two one\n", "solo\n"]},
        "solution": "print(*reversed(input().split()))",
    },
]


@dataclass(frozen=True)
class _TestCase:
    stdin: str  # for a function, a JSON list of its arguments
    expected: Any  # the output, or the function's return value


class Code:
    """Python, run in the sandbox. It must pass every test, on standard input or as the function `fn_name`."""

    keeps_its_own_time = True
    requires_sandbox = True

    def __init__(self, task: Row, seconds: float = 10.0, tolerance: float = 1e-6, packages: Sequence[str] = ()) -> None:
        self.function_name, self.test_cases = _read_tests(task)
        self.solution = task.get("solution")
        self.seconds = seconds
        self.tolerance = tolerance
        self.packages = (*_DEFAULT_PACKAGES, *packages)

    @staticmethod
    def tasks(split: Split) -> list[Row]:
        """Return the example tasks of `split`."""
        return select_example_split(_EXAMPLES, split)

    @staticmethod
    def prepare(
        row: Fields, settings: EnvSettings, seconds: float = 10.0, tolerance: float = 1e-6, packages: Sequence[str] = ()
    ) -> Fields:
        """Validate `env_args` and the row's `unit_tests`, and add a default prompt."""
        validate_cpu_limit(seconds)
        if not isinstance(tolerance, int | float) or not 0 <= tolerance < 1:
            raise InputError(f"tolerance in env_args should be at least 0 and below 1, but is {tolerance!r}.")
        if isinstance(packages, str):
            raise InputError(f'packages is {packages!r}, but should be a list of names, such as ["scipy"].')
        for name in (*_DEFAULT_PACKAGES, *packages):
            if not is_package_installed(name):
                raise InputError(f"Programs may import {name!r}, which is not installed. Run: pip install {name}")
        _read_tests(row)
        return add_default_prompt(row, "Answer with Python in a fenced code block.", settings)

    async def reward(self, reply: str) -> Score:
        """Return 1 if the program in the completion passes every test case, and 0 otherwise."""
        code = _select_program(get_final_text(reply), self.function_name)
        if code is None:
            return Score(0, parsed=False)
        for test_case in self.test_cases:
            if not await self._run_test(code, test_case):
                return Score(0)
        return Score(1)

    def examples(self) -> dict[str, str]:
        """Return example completions for `env check`."""
        programs = {"wrong": "print('no')", "malformed": "def (", "exits early": "import os\nos._exit(0)"}
        if self.solution:
            programs["right"] = self.solution
        return {name: f"```python\n{program}\n```" for name, program in programs.items()}

    async def _run_test(self, code: str, test_case: _TestCase) -> bool:
        """Return whether `code` passes `test_case`."""
        stdin = json.dumps({"code": code, "function": self.function_name}) + "\n" + test_case.stdin
        command = build_sandbox_command(read_script_source("run_solution"), packages=self.packages)
        result = await run_program(command, stdin.encode(), self.seconds)
        if result.error_message:
            return False
        if not self.function_name:
            return match_output(result.output, test_case.expected, self.tolerance)
        try:
            return match_value(_parse_json(result.output), test_case.expected, self.tolerance)
        except (ValueError, RecursionError):
            return False


def _select_program(text: str, function_name: str | None) -> str | None:
    """Return the last code block in `text` that defines `function_name` or reads stdin. Usage examples often follow it.

    If no block does, return the last one. Blocks that are excerpts of an earlier block are skipped.
    """
    blocks = _remove_excerpts(find_code_blocks(text, "python", "py", "python3"))
    pattern = _READS_INPUT
    if function_name:
        name = re.escape(function_name)
        pattern = re.compile(rf"^[ \t]*+(def[ \t]++{name}\b|{name}[ \t]*+=)", re.MULTILINE)
    candidates = [block for block in blocks if pattern.search(block)] or blocks
    return candidates[-1] if candidates else None


def _remove_excerpts(blocks: list[str]) -> list[str]:
    """Return `blocks` without those that repeat up to half of the previous one, as a line-by-line explanation does."""
    programs: list[str] = []
    previous_lines: set[str] = set()
    for block in blocks:
        lines = {line.strip() for line in block.splitlines()} - {""}
        if not (lines <= previous_lines and 2 * len(lines) <= len(previous_lines)):
            programs.append(block)
            previous_lines = lines
    return programs


def _read_tests(row: Row) -> tuple[str | None, list[_TestCase]]:
    """Return the name of the function to call, if any, and the row's test cases."""
    tests = decode_json_field(require_field(row, "unit_tests"))
    if not isinstance(tests, dict):
        tests = {}
    if tests.get("packed"):
        tests = tests | _unpack_tests(tests["packed"])
    inputs = tests.get("inputs")
    outputs = tests.get("outputs")
    if not (isinstance(inputs, list) and isinstance(outputs, list) and 0 < len(inputs) == len(outputs)):
        raise InputError("'unit_tests' should contain the lists 'inputs' and 'outputs', of equal length and not empty.")
    function_name = tests.get("fn_name") or None
    make_test_case = _make_function_test if function_name else _make_stdin_test
    return function_name, list(map(make_test_case, inputs, outputs))


def _unpack_tests(packed: str) -> dict[str, Any]:
    """Decode NeMo Gym's LiveCodeBench tests: JSON, compressed with zlib and encoded in base64."""
    try:
        return dict(json.loads(zlib.decompressobj().decompress(base64.b64decode(packed), _MAX_UNPACKED_BYTES)))
    except (ValueError, TypeError, RecursionError, zlib.error) as error:
        raise InputError(
            f"'unit_tests.packed' should be base64 of zlib-compressed JSON of at most {_MAX_UNPACKED_BYTES >> 20} MiB: "
            f"{error}"
        ) from error


def _make_stdin_test(test_input: Any, test_output: Any) -> _TestCase:
    return _TestCase(_join_lines(test_input), _join_lines(test_output))


def _make_function_test(test_input: Any, test_output: Any) -> _TestCase:
    """Build a test case for a function call.

    `test_input` is a list of arguments, or text with one JSON value per line. In the second case, `test_output` is JSON
    text too.
    """
    try:
        if isinstance(test_input, list):
            return _TestCase(json.dumps(test_input), test_output)
        arguments = "[" + ",".join(line for line in test_input.split("\n") if line.strip()) + "]"
        _parse_json(arguments)
        return _TestCase(arguments, _parse_json(test_output))
    except (AttributeError, TypeError, ValueError, RecursionError) as error:
        raise InputError(
            "With 'fn_name', each of 'inputs' should be a list of arguments, or text with one JSON value per line "
            f"whose output is JSON text. The input is {test_input!r:.80} and the output is {test_output!r:.80}."
        ) from error


def _parse_json(text: str) -> Any:
    """Parse JSON with integers as Decimal, since `int` rejects more than 4,300 digits."""
    return json.loads(text, parse_int=Decimal)


def _join_lines(value: Any) -> str:
    return "\n".join(map(str, value)) if isinstance(value, list) else str(value)
