"""A stateful interpreter, as in a notebook. Its argument is the CPU time limit of one cell, in seconds.

It reads one JSON string of code per line from stdin, and writes an empty line to stdout after running it. The code's
output, the value of a final expression and any traceback go to stderr.
"""

import ast
import json
import linecache
import math
import os
import resource
import signal
import sys
import time
import traceback
import types
from typing import Any


class CellTimeout(BaseException):
    """A cell reached its CPU time limit. `except Exception` in the cell does not catch it."""


def run_cell(code: str, file_name: str, namespace: dict[str, Any]) -> None:
    """Execute `code` in `namespace`, and print the value of its last statement if that is an expression."""
    linecache.cache[file_name] = (len(code), None, code.splitlines(keepends=True), file_name)
    statements = ast.parse(code, file_name).body
    has_result = bool(statements) and isinstance(statements[-1], ast.Expr) and not code.rstrip().endswith(";")
    final_statements = [statements.pop()] if has_result else []
    exec(compile(ast.Module(statements, []), file_name, "exec"), namespace)
    if final_statements:
        exec(compile(ast.Interactive(final_statements), file_name, "single"), namespace)


def format_error(error: BaseException) -> str:
    """Return the traceback of `error`, from the first frame that is in a cell."""
    frame = error.__traceback__
    while frame and not frame.tb_frame.f_code.co_filename.startswith("<cell"):
        frame = frame.tb_next
    return "".join(traceback.format_exception(type(error), error, frame))


def raise_timeout(*_: object) -> None:
    """Interrupt the running cell."""
    raise CellTimeout


def serve_cells(cpu_seconds: float) -> None:
    """Run cells until stdin ends."""
    requests = os.fdopen(os.dup(0))
    response_descriptor = os.dup(1)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    interpreter_pid = os.getpid()
    main_module = sys.modules["__main__"] = types.ModuleType("__main__")  # so that pickle finds the cells' functions
    signal.signal(signal.SIGPROF, raise_timeout)
    hard_limit = resource.getrlimit(resource.RLIMIT_CPU)[1]
    for index, line in enumerate(requests, start=1):
        # Native code does not run signal handlers, so the kernel kills the process a little later.
        if hard_limit == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_CPU, (math.ceil(time.process_time() + cpu_seconds + 1), hard_limit))
        try:
            try:
                signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
                run_cell(json.loads(line), f"<cell {index}>", vars(main_module))
            finally:
                signal.setitimer(signal.ITIMER_PROF, 0)
        except CellTimeout:
            os.write(2, f"Timed out after {cpu_seconds:g} s of CPU time.\n".encode())
        except BaseException as error:
            print(format_error(error), end="", file=sys.__stderr__)
        if os.getpid() != interpreter_pid:  # the cell forked
            os._exit(0)
        os.write(response_descriptor, b"\n")


if __name__ == "__main__":
    serve_cells(float(sys.argv[1]))
