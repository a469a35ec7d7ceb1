"""The main loop of a grader's worker process. Each line of stdin is a request, and each line of stdout a response."""

import json
import os
import resource
import signal
import sys
import traceback
from contextlib import suppress
from typing import Any

_MAX_TRACEBACK_CHARACTERS = 2000


def serve_requests(name: str, source: str, max_memory_bytes: int) -> None:
    """Load the grader in `source`, then respond to each [cpu_seconds, arguments] request with [status, value]."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    # The default action ends the process, even inside a long call to C, and no except clause can catch it.
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    os.environ.update(OPENBLAS_NUM_THREADS="1", OMP_NUM_THREADS="1")  # each thread reserves address space
    with suppress(ValueError, OSError):  # macOS has no such limit, and a lower hard limit cannot be raised
        resource.setrlimit(resource.RLIMIT_AS, (max_memory_bytes, max_memory_bytes))
    responses = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # what the grader prints must not be read as a response

    grader: dict[str, Any] = {}
    try:
        exec(compile(source, name, "exec"), grader)
    except Exception as error:
        print(_format_exception(error), file=responses, flush=True)
        return
    print(json.dumps(["ok", None]), file=responses, flush=True)

    for line in sys.stdin:
        cpu_seconds, arguments = json.loads(line)
        signal.setitimer(signal.ITIMER_PROF, cpu_seconds)
        try:
            response = json.dumps(["ok", grader["grade"](*arguments)])
        except (MemoryError, RecursionError) as error:
            response = json.dumps(["over_limit", f"raised {type(error).__name__}."])
        except (Exception, SystemExit) as error:
            response = _format_exception(error)
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(response, file=responses, flush=True)


def _format_exception(error: BaseException) -> str:
    frames = "".join(traceback.format_tb(error.__traceback__))[-_MAX_TRACEBACK_CHARACTERS:]
    message = f"{type(error).__name__}: {error}"[:_MAX_TRACEBACK_CHARACTERS]
    return json.dumps(["raised", f"raised an exception.\nTraceback (most recent call last):\n{frames}{message}"])
