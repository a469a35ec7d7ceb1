"""Attributes child processes to the episode that started them, so that a timeout can kill them.

The standard library has no hook for this, so importing this module wraps `Popen.__init__`, `Process.start`, `os.system`
and `ThreadPoolExecutor.submit`. Outside an episode's calls, the wrappers only delegate.
"""

import os
import secrets
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import ContextVar
from functools import wraps
from multiprocessing.process import BaseProcess
from typing import TYPE_CHECKING, Any

from rollforge.utils.resource_scope import CURRENT_RESOURCE_SCOPE

if TYPE_CHECKING:
    import psutil

# Descendants inherit it, so it identifies those that were orphaned, as by `sh -c "job &"`.
_TAG_VARIABLE = "ROLLFORGE_EPISODE"
_POPEN_ENV_INDEX = 10


class ChildProcesses:
    """The processes that were started while this object was the value of CURRENT_CHILD_PROCESSES."""

    def __init__(self) -> None:
        self.pids: set[int] = set()
        self._tag: str | None = None

    def register_start(self) -> str:
        """Record that a process is about to start, and return the tag to set in its environment variables."""
        self._tag = self._tag or secrets.token_hex(8)
        return self._tag

    def kill(self) -> None:
        """Kill the processes and all their descendants."""
        if self._tag is None:
            return
        import psutil

        current_process = psutil.Process()
        roots = [child for child in current_process.children(recursive=True) if self._is_direct_child(child)]
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                is_newer = process != current_process and process.create_time() >= current_process.create_time()
                if is_newer and process.environ().get(_TAG_VARIABLE) == self._tag:
                    roots.append(process)
        processes = list(roots)
        for root in roots:
            with suppress(psutil.Error):
                processes += root.children(recursive=True)
        for process in processes:
            with suppress(psutil.Error):
                process.kill()

    def _is_direct_child(self, process: "psutil.Process") -> bool:
        import psutil

        with suppress(psutil.Error):  # the shell of `os.system` has the tag only in its command line
            return process.pid in self.pids or f"{_TAG_VARIABLE}={self._tag}" in " ".join(process.cmdline())
        return False


CURRENT_CHILD_PROCESSES: ContextVar[ChildProcesses | None] = ContextVar("child_processes", default=None)


def _wrap_popen_init(initialize: Callable[..., None]) -> Callable[..., None]:
    """Wrap `Popen.__init__` to tag the new process and record its pid."""

    @wraps(initialize)
    def initialize_with_tracking(popen: subprocess.Popen[Any], *arguments: Any, **keywords: Any) -> None:
        if (children := CURRENT_CHILD_PROCESSES.get()) is None:
            initialize(popen, *arguments, **keywords)
            return
        tag = children.register_start()
        variables = os.environ if keywords.get("env") is None else keywords["env"]
        if variables and len(arguments) <= _POPEN_ENV_INDEX:  # an empty environment stays empty
            keywords["env"] = {**variables, _TAG_VARIABLE: tag}
        initialize(popen, *arguments, **keywords)
        children.pids.add(popen.pid)

    return initialize_with_tracking


def _wrap_process_start(start: Callable[[BaseProcess], None]) -> Callable[[BaseProcess], None]:
    """Wrap multiprocessing's `Process.start` to record the new process's pid."""

    @wraps(start)
    def start_with_tracking(process: BaseProcess) -> None:
        start(process)
        if (children := CURRENT_CHILD_PROCESSES.get()) and process.pid:
            children.register_start()
            children.pids.add(process.pid)

    return start_with_tracking


def _wrap_system(system: Callable[[Any], int]) -> Callable[[Any], int]:
    """Wrap `os.system` to export the episode's tag in the shell command."""

    @wraps(system)
    def run_command_with_tracking(command: Any) -> int:
        if children := CURRENT_CHILD_PROCESSES.get():
            command = f"export {_TAG_VARIABLE}={children.register_start()}; {os.fsdecode(command)}"
        return system(command)

    return run_command_with_tracking


def _wrap_submit(submit: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap `ThreadPoolExecutor.submit` to propagate the episode's context variables to the pool's thread."""

    @wraps(submit)
    def submit_with_tracking(executor: Any, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        children = CURRENT_CHILD_PROCESSES.get()
        resource_scope = CURRENT_RESOURCE_SCOPE.get()

        def run_with_tracking() -> Any:  # a pool's threads do not inherit the context, and may serve many episodes
            token = CURRENT_CHILD_PROCESSES.set(children)
            scope_token = CURRENT_RESOURCE_SCOPE.set(resource_scope)
            try:
                return function(*arguments, **keywords)
            finally:
                CURRENT_CHILD_PROCESSES.reset(token)
                CURRENT_RESOURCE_SCOPE.reset(scope_token)

        # InterpreterPoolExecutor pickles its jobs, so it cannot run a closure.
        is_interpreter_pool = type(executor).__module__ == "concurrent.futures.interpreter"
        if children and not is_interpreter_pool:
            return submit(executor, run_with_tracking)
        return submit(executor, function, *arguments, **keywords)

    return submit_with_tracking


subprocess.Popen.__init__ = _wrap_popen_init(subprocess.Popen.__init__)  # type: ignore[method-assign]
BaseProcess.start = _wrap_process_start(BaseProcess.start)  # type: ignore[method-assign,assignment]
ThreadPoolExecutor.submit = _wrap_submit(ThreadPoolExecutor.submit)  # type: ignore[method-assign]
os.system = _wrap_system(os.system)  # type: ignore[assignment]
