"""Builds rows and completions for the `code` environment."""

import json


def fence_program(program):
    return f"```python\n{program}\n```"


def make_stdin_task(output, stdin=""):
    return {"verifier_metadata": {"unit_tests": {"inputs": [stdin], "outputs": [output]}}}


def make_function_task(result, *arguments):
    """Return a row in LiveCodeBench's layout that calls the function `solve`."""
    tests = {"fn_name": "solve", "inputs": ["\n".join(map(json.dumps, arguments))], "outputs": [json.dumps(result)]}
    return {"verifier_metadata": {"unit_tests": tests}}
