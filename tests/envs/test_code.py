"""Tests of grading in the `code` environment."""

import base64
import json
import zlib

import pytest
from support.code_tasks import fence_program, make_function_task, make_stdin_task
from support.scripted_episodes import assert_rewards, needs_sandbox, play_episode

from rollforge import InputError

pytestmark = needs_sandbox


def test_programs_are_graded_on_their_output():
    doubling_task = {"unit_tests": {"fn_name": "f", "inputs": [[2], "[1]"], "outputs": [4, "[1, 1]"]}}
    cases = [
        (
            make_stdin_task("3\n4", "1 2"),
            fence_program("print(1)")
            + "\n"
            + fence_program("print(sum(map(int, open(0).read().split())), ''); print(4.0)"),
            1,
        ),
        (make_stdin_task("3"), fence_program("print(3); raise ValueError"), 0),
        (make_stdin_task("3"), "print(3)", 0),
        (doubling_task, fence_program("def f(x: List[int]):\n    print('noise')\n    return x * 2"), 1),
        (doubling_task, fence_program("class Solution:\n    def f(self, x):\n        return x * 2"), 1),
        (doubling_task, fence_program("def f(x):\n    return 4"), 0),
        (
            {"unit_tests": {"fn_name": "merge", "inputs": [[1]], "outputs": [1]}},
            fence_program("class Solution:\n    merge = staticmethod(abs)"),
            1,
        ),
    ]
    assert_rewards("code", cases)


def test_deep_memoized_recursion_does_not_overflow_stack():
    program = "import functools, sys\nsys.setrecursionlimit(10**6)\n"
    program += "count = functools.cache(lambda n: n and count(n - 1) + 1)\nprint(count(200_000), __file__[-3:])"
    assert_rewards("code", [(make_stdin_task("200000 .py"), fence_program(program), 1)])


def test_code_block_that_quotes_previous_block_is_skipped():
    task = {"unit_tests": {"inputs": ["4"], "outputs": ["8"]}}
    program = fence_program("n = int(input())\nn *= 2\nprint(n)")
    cases = [("n = int(input())", 1), ("n = int(input())\nprint(n)", 0)]
    assert_rewards("code", [(task, f"{program}\nSee:\n{fence_program(code)}", reward) for code, reward in cases])


def test_printed_floats_have_a_tolerance_and_other_tokens_are_exact():
    cases = [
        ("0.142857143", "0.14285714285714285", 1),
        ("Case #1: 2.500000", "Case #1: 2.4999999999", 1),
        ("12345678.9", "1.23456789001e7", 1),
        ("2", "2.0000000001", 1),
        ("YES", "Yes", 1),
        ("0.142857143", "0.1429", 0),
        ("1000000007", "1000000008.0", 0),
        ("1" + "0" * 39 + "7", "1e40", 0),
        ("0011", "11", 0),
        ("1000", "1_000", 0),
        ("0.5", "nan", 0),
        ("# #", "#  #", 0),
        ("Alice", "alice", 0),
    ]
    assert_rewards(
        "code",
        [(make_stdin_task(expected), fence_program(f"print({text!r})"), reward) for expected, text, reward in cases],
    )
    rounded_cases = [(make_stdin_task("0.142857143"), fence_program("print(0.1429)"), 1)]
    assert_rewards("code", rounded_cases, env_args={"tolerance": 1e-4})


def test_returned_floats_have_a_tolerance_at_any_depth():
    cases = [
        (0.6, "0.1 + 0.2 + 0.3 + 1e-12", 1),
        ({"mean": [[0.3]]}, "{'mean': [(0.1 + 0.2,)]}", 1),
        ([1, 2], "__import__('numpy').array([1, 2])", 1),
        (4, "int(sqrt(16)) + pow(2, 0, 1)", 1),
        (0.6, "0.61", 0),
        (10**9, "1e9 + 1", 0),
        (0.5, "'0.5'", 0),
        (0.5, "float('nan')", 0),
    ]
    assert_rewards(
        "code",
        [
            (make_function_task(result, 0), fence_program(f"def solve(_):\n    return {expression}"), reward)
            for result, expression, reward in cases
        ],
    )


def test_program_is_extracted_from_markdown_variants():
    program = "n = int(input())\nif n:\n    print(n + 1)"
    indented = "\n".join(f"    {line}" for line in fence_program(program).split("\n"))
    completions = [
        f"- Solution:\n{indented}\n",
        f"{fence_program(program)}\nFor example:\n{fence_program('print(0)  # 4 gives 5')}",
        f"{fence_program('print(input())')}\nThat was wrong. Fixed:\n{fence_program(program)}\nOutput:\n```\n5\n```",
        f"Here it is: ```Python\n{program}```",
        f"~~~py\n{program}\n~~~",
        f"````python title=solution.py\n{program}\n````",
        fence_program(program).replace("\n", "\r\n"),
    ]
    task = make_stdin_task("5", "4")
    cases = [(task, completion, 1) for completion in completions]
    cases.append((task, f"{fence_program(program)}\nOr rather:\n{fence_program('print(input())')}", 0))
    cases.append((task, f"<think>{fence_program(program)}</think>I give up.", 0))
    usage = f"{fence_program('def solve(n): return -n')}\nCall it:\n{fence_program('assert solve(1) == -1')}"
    cases.append((make_function_task(-3, 3), usage, 1))
    assert_rewards("code", cases)


def test_programs_run_as_ordinary_modules():
    dataclass_source = "from dataclasses import dataclass\n@dataclass\nclass Box:\n    n: 'int'\n"
    cases = [
        (make_function_task(3, 3), fence_program(dataclass_source + "def solve(n): return Box(n).n"), 1),
        (make_stdin_task("1" + "0" * 5000), fence_program("print(10**5000)\nexit()"), 1),
        (make_stdin_task("400000", "x" * 400_000), fence_program("print(len(input()))"), 1),
    ]
    assert_rewards("code", cases)


def test_packed_tests_are_decoded_and_malformed_tests_are_rejected():
    packed = base64.b64encode(zlib.compress(json.dumps({"inputs": ["2"], "outputs": ["4"]}).encode())).decode()
    row = {"unit_tests": {"packed": packed, "fn_name": "solve"}}
    assert play_episode("code", row, fence_program("def solve(n): return n * n")).reward == 1
    with pytest.raises(InputError, match="one JSON value per line"):
        play_episode("code", {"unit_tests": {"fn_name": "solve", "inputs": ["two"], "outputs": ["4"]}}, "")
