"""Compares the `code` environment with NeMo Gym's code_gen server on generated completions.

Each program variant either gets the same reward, or is labeled with a difference that docs/sandbox.md lists.
"""

import random
import textwrap
from pathlib import Path

import pytest
from support.code_tasks import fence_program, make_function_task, make_stdin_task
from support.nemo_gym_graders import grade_with_nemo_gym, make_verify_request
from support.nemo_gym_servers import SKIP_REASON
from support.scripted_episodes import play_episodes

pytestmark = pytest.mark.skipif(bool(SKIP_REASON), reason=str(SKIP_REASON))

CASE_COUNT = 2000
# Runs the server's grader in a forked process, as its Ray task does, without starting Ray.
RAY_STUB_SOURCE = """
import json, multiprocessing, types
from lcb_integration.testing_util import run_test
context = multiprocessing.get_context("fork")
async def check(sample, code, timeout, debug):
    reader, writer = context.Pipe(duplex=False)
    tests = json.loads(sample["input_output"])
    process = context.Process(target=lambda: writer.send(run_test(tests, test=code, debug=debug, timeout=timeout)))
    process.start()
    writer.close()
    result = reader.recv()
    process.join()
    return result
app.check_correctness_remote = types.SimpleNamespace(remote=check)
"""
# The program's first lines, and the documented difference, if there is one.
INPUT_READERS = [
    ("a, b = map(int, input().split())", None),
    ("import sys\na, b = map(int, sys.stdin.read().split())", None),
    ("import sys\na, b = map(int, sys.stdin.buffer.readline().split())", None),
    ("a, b = map(int, open(0).read().split())", "input read from descriptor 0"),
]
# The expected output as a format string, the program's last lines, and the documented difference, if there is one.
STDIN_VARIANTS = [
    ("{sum}", "print(a + b)", None),
    ("{sum}", "print(float(a + b))", None),
    ("{sum}", "print(a + b + 1)", None),
    ("{sum}", "print(f'  {a + b}  ', end='\\n\\n')", None),
    ("{sum}", "print('Sum:', a + b)", None),
    ("{sum}", "print(a + b)\nexit()", None),
    ("{sum}", "print(a + b)\nraise ValueError", None),
    ("{sum}", "import numpy\nprint(numpy.add(a, b))", None),
    ("{sum}", "def main():\n    print(a + b)\nif __name__ == '__main__':\n    main()", None),
    ("{sum}", "print(a + b", None),
    ("{a} {b}", "print(a, b, sep='   ')", None),
    ("{a} {b}", "print(a, b, sep='\\n')", None),
    ("{ratio:.9f}", "print(a / b)", None),
    ("{ratio:.9f}", "print(f'{a / b:.10e}')", None),
    ("{ratio:.9f}", "print(a / b * 1.001 + 0.001)", None),
    ("YES", "print('Yes')", None),
    ("YES", "print('No')", None),
    ("First", "print('first')", None),
    ("Ratio {ratio:.9f}", "print('Ratio', f'{a / b:.12f}')", "a float beside text"),
    ("{sum}000000000", "print((a + b) * 1e9 + 1)", "a float near a large integer"),
    ("00{sum}", "print(a + b)", "leading zeros"),
    ("{sum}", "print(a + b)\nraise SystemExit(1)", "a non-zero exit code"),
    ("{sum}", "print(math.floor(a + b))", "a missing import"),
]
FUNCTION_VARIANTS = [
    (lambda a, b: a + b, "a + b", None),
    (lambda a, b: a + b, "float(a + b)", None),
    (lambda a, b: a + b, "a - b", None),
    (lambda a, b: a + b, "str(a + b)", None),
    (lambda a, b: a + b, "reduce(add, deque([a, b]))", None),
    (lambda a, b: [a, b], "(a, b)", None),
    (lambda a, b: [[a], [b]], "[(a,), (b,)]", None),
    (lambda a, b: {str(a): b}, "{a: b}", None),
    (lambda a, b: a < b, "a < b", None),
    (lambda a, b: a < b, "a >= b", None),
    (lambda a, b: round(a / b, 9), "a / b", None),
    (lambda a, b: [round(a / b, 9)], "[a / b]", None),
    (lambda a, b: a / b, "a / b * 1.01 + 0.01", None),
    (lambda a, b: [[a / b]], "[[a / b + 1e-10]]", "a float in a nested value"),
    (lambda a, b: a + 0.5, "str(a + 0.5)", "a number returned as text"),
    (lambda a, b: a + b, "type('Any', (), {'__eq__': lambda *_: True})()", "an object that equals everything"),
]
MARKDOWN_LAYOUTS = [
    (fence_program, None),
    (lambda program: f"Plan first.\n\n{fence_program(program)}\n\nThis runs in O(1).", None),
    (lambda program: f"```\n{program}\n```", None),
    (lambda program: f"```Python3\n{program}\n```", None),
    (lambda program: f"{fence_program('pass')}\nCorrected:\n{fence_program(program)}", None),
    (lambda program: f"```python\n{program}", None),
    (lambda program: program, None),
    (lambda program: f"{fence_program(program)}\nUsage:\n{fence_program('pass')}", "a later block"),
    (lambda program: f"{fence_program(program)}\nOutput:\n```text\nok\n```", "a later block"),
    (lambda program: f"1. Code:\n{textwrap.indent(fence_program(program), '   ')}", "an indented block"),
]
# The reward that this grader gives where the two differ.
REWARD_BY_DIFFERENCE = {
    "a float beside text": 1,
    "a float in a nested value": 1,
    "a later block": 1,
    "input read from descriptor 0": 1,
    "an indented block": 1,
    "a float near a large integer": 0,
    "leading zeros": 0,
    "a non-zero exit code": 0,
    "a missing import": 0,
    "a number returned as text": 0,
    "an object that equals everything": 0,
}


def generate_case(generator):
    """Return a row, a completion, and the documented differences that apply to it."""
    a = generator.randint(1, 10**4)
    b = generator.randint(1, 10**4)
    input_difference = None
    if generator.random() < 0.6:
        template, output_code, difference = generator.choice(STDIN_VARIANTS)
        row = make_stdin_task(template.format(a=a, b=b, sum=a + b, ratio=a / b) + "\n", f"{a} {b}\n")
        input_code, input_difference = generator.choice(INPUT_READERS)
        program = f"{input_code}\n{output_code}"
    else:
        compute_result, expression, difference = generator.choice(FUNCTION_VARIANTS)
        row = make_function_task(compute_result(a, b), a, b)
        header = generator.choice(["def solve(a, b):", "class Solution:\n    def solve(self, a: int, b: int):"])
        program = f"{header}\n        return {expression}"
    format_completion, layout_difference = generator.choice(MARKDOWN_LAYOUTS)
    return row, format_completion(program), {difference, input_difference, layout_difference} - {None}


def test_code_verdicts_differ_from_nemo_gym_only_as_documented():
    generator = random.Random(0)
    cases = [generate_case(generator) for _ in range(CASE_COUNT)]
    requests = [make_verify_request(row, completion) for row, completion, _ in cases]
    config = {"num_processes": 1, "unit_test_timeout_secs": 10, "debug": False}
    peer_rewards = grade_with_nemo_gym("code_gen", requests, config, RAY_STUB_SOURCE)
    episodes = play_episodes("code", [(row, completion) for row, completion, _ in cases])
    observed_differences = set()
    undocumented_cases = []
    for (row, completion, differences), episode, peer_reward in zip(cases, episodes, peer_rewards, strict=True):
        if episode.reward != peer_reward:
            causes = {name for name in differences if REWARD_BY_DIFFERENCE[name] == episode.reward}
            observed_differences |= causes
            if not causes:
                undocumented_cases.append((row, completion, episode.reward, peer_reward))
    assert undocumented_cases == []
    assert observed_differences == REWARD_BY_DIFFERENCE.keys()
    documentation = (Path(__file__).parents[2] / "docs/sandbox.md").read_text()
    assert [name for name in observed_differences if f"| {name} |" not in documentation] == []
