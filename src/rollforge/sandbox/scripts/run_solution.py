"""Runs a model's program on one test's input, in the sandbox. The expected output never enters the sandbox.

The first line of stdin is the job. The rest is the program's input, or a JSON list of the function's arguments.
"""

import json
import os
import sys
import types
from typing import Any

# Function-style problems are written for judges that import these modules and their names. Later modules take
# precedence: builtins restores the three-argument pow.
_PREIMPORTED_MODULES = (
    *("string", "re", "datetime", "collections", "heapq", "bisect", "copy", "math", "random", "statistics"),
    *("itertools", "functools", "operator", "io", "sys", "json", "builtins", "typing"),
)


def main() -> None:
    """Read the job from stdin, and run its code as a program or call its function."""
    job = json.loads(sys.stdin.buffer.readline())
    program_input = sys.stdin.buffer.read()
    os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
    # A regular file, since a program may read descriptor 0 itself, or ask for its size.
    with open("/tmp/input", "w+b") as file:  # noqa: PTH123
        file.write(b"" if job["function"] else program_input)
        file.seek(0)
        os.dup2(file.fileno(), 0)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.setrecursionlimit(50_000)
    sys.set_int_max_str_digits(0)
    module = types.ModuleType("solution" if job["function"] else "__main__")
    module.__file__ = "/tmp/solution.py"
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up by name
    if job["function"]:
        _call_function(job["code"], job["function"], json.loads(program_input), vars(module))
    else:
        exec(job["code"], vars(module))


def _call_function(code: str, name: str, arguments: list[Any], namespace: dict[str, Any]) -> None:
    """Print the function's return value as JSON, and discard what the function prints."""
    result_file = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    exec("\n".join(f"from {module} import *" for module in _PREIMPORTED_MODULES), namespace)
    exec("import " + ", ".join(_PREIMPORTED_MODULES), namespace)
    exec(code, namespace)
    solution_class = namespace.get("Solution")
    function = getattr(solution_class(), name) if solution_class and hasattr(solution_class, name) else namespace[name]
    result = function(*arguments)
    print(json.dumps(result, default=lambda array: array.tolist()), file=result_file, flush=True)


if __name__ == "__main__":
    main()
