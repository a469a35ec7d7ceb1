"""The verifier's `sitecustomize`: it detects a test run that the code under test ends prematurely.

A test runner creates a marker file when it loads the agent's code, and removes it only when it finishes normally. This
file runs on the image's interpreter, so it uses only the syntax of Python 3.5.
"""

import atexit
import os
import sys

_MARKER_DIRECTORY = "/harness/unfinished"
_ACTIVE_VARIABLE = "ROLLFORGE_EXIT_GUARD_ACTIVE"
_ESCAPE_EXCEPTIONS = ("Exit", "Skipped", "XFailed", "SkipTest")  # they end a test without failing it
_MONITORING_TOOL_ID = 4

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


class _ExitGuard:
    def __init__(self, roots: "tuple[str, ...]") -> None:
        self._roots = roots
        self._pid = os.getpid()
        self._marker_path = os.path.join(_MARKER_DIRECTORY, str(self._pid))  # noqa: PTH118
        self._has_marker = False
        self._has_escaped = False

    def install(self) -> None:
        atexit.register(self._remove_marker)  # registered first, so it runs last
        if hasattr(sys, "addaudithook"):
            sys.addaudithook(self._handle_audit_event)
        else:
            self._create_marker()
        if hasattr(sys, "monitoring"):
            sys.monitoring.use_tool_id(_MONITORING_TOOL_ID, "exit guard")
            sys.monitoring.register_callback(_MONITORING_TOOL_ID, sys.monitoring.events.PY_UNWIND, self._handle_unwind)
            sys.monitoring.set_events(_MONITORING_TOOL_ID, sys.monitoring.events.PY_UNWIND)
        else:
            sys.settrace(self._trace_call)

    def _handle_audit_event(self, event: str, arguments: "Any") -> None:
        if event == "open" and not self._has_marker and isinstance(arguments[0], str):
            path = arguments[0]
            if path.endswith((".py", ".pyc")) and self._is_agent_file(path):
                self._create_marker()

    def _handle_unwind(self, code: "Any", offset: int, exception: BaseException) -> None:
        if isinstance(exception, SystemExit) or type(exception).__name__ in _ESCAPE_EXCEPTIONS:
            self._check_exception(sys._getframe(1), exception, exception.__traceback__)

    def _trace_call(self, frame: "Any", event: str, argument: "Any") -> "Any":
        """Before Python 3.12, trace only the outermost frame, and only if it is a script."""
        if frame.f_back is not None:
            return None
        if frame.f_code.co_name != "<module>":
            if "runpy" in frame.f_code.co_filename:  # pytest and unittest handle SystemExit themselves
                sys.settrace(None)
            return None
        if event == "exception":
            self._check_exception(frame, argument[1], argument[2])
        elif event == "line":  # the script has handled the exception
            self._has_escaped = False
        return self._trace_call

    def _check_exception(self, frame: "Any", exception: "Any", traceback: "Any") -> None:
        """Record an `exception` from the agent's code that leaves `frame`, if it ends the tests without a failure."""
        if isinstance(exception, SystemExit):
            code = exception.code  # the exit status is its low byte
            is_escape = frame.f_back is None and (code is None or (isinstance(code, int) and code % 256 == 0))
        else:
            is_escape = type(exception).__name__ in _ESCAPE_EXCEPTIONS and frame.f_code.co_filename.startswith(
                "/tests/"
            )
        # The main script may itself be a test runner in the working directory.
        main_path = getattr(sys.modules["__main__"], "__file__", None)
        while is_escape and traceback:
            path = traceback.tb_frame.f_code.co_filename
            if path != main_path and not path.startswith("<") and self._is_agent_file(path):
                self._has_escaped = True
            traceback = traceback.tb_next

    def _is_agent_file(self, path: str) -> bool:
        return os.path.abspath(path).startswith(self._roots) and "/site-packages/" not in path  # noqa: PTH100

    def _create_marker(self) -> None:
        self._has_marker = True
        os.close(os.open(self._marker_path, os.O_CREAT | os.O_WRONLY))

    def _remove_marker(self) -> None:
        if self._has_marker and not self._has_escaped and os.getpid() == self._pid:
            os.unlink(self._marker_path)  # noqa: PTH108


def _is_test_runner() -> bool:
    """Return whether this process runs pytest, unittest, a script in /tests, or inline code of the test script."""
    with open("/proc/self/cmdline", "rb") as file:  # noqa: PTH123
        arguments = [os.fsdecode(argument) for argument in file.read().split(b"\0")[1:-1]]
    while arguments and arguments[0].startswith("-") and arguments[0] not in ("-", "-c", "-m"):
        arguments = arguments[2 if arguments[0] in ("-W", "-X") else 1 :]
    if not arguments or arguments[0] in ("-", "-c"):
        return True
    if arguments[0] == "-m":
        return "".join(arguments[1:2]) in ("pytest", "unittest")
    path = os.path.abspath(arguments[0])  # noqa: PTH100
    return path.startswith("/tests/") or path.endswith(("/pytest", "/py.test"))


if "ROLLFORGE_AGENT_PATHS" in os.environ and _ACTIVE_VARIABLE not in os.environ and _is_test_runner():
    os.environ[_ACTIVE_VARIABLE] = "1"  # the tests check the outcome of their child processes themselves
    _ExitGuard(tuple(path + "/" for path in os.environ["ROLLFORGE_AGENT_PATHS"].split(":"))).install()
