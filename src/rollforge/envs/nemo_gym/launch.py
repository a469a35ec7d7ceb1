"""Starts `server_host` on a thread of this process, or in a worker process that cannot outlive this one."""

import asyncio
import importlib.util
import json
import re
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from contextlib import AsyncExitStack, suppress
from functools import cache
from pathlib import Path
from typing import Any

from rollforge.envs.nemo_gym import server_host
from rollforge.envs.nemo_gym.server_host import LoadError

# Signals work only on the main thread, math_verify's timeouts use them, and the rest changes the whole process.
_PROCESS_STATE_PATTERN = re.compile(rb"\b((import|from) (signal|math_verify|multiprocessing)|chdir|sys\.path)\b")
_MAX_LOG_TAIL_BYTES = 2000

type StartedServer = tuple[dict[str, Any], Callable[[], object]]  # its description, and a function that stops it


def launch_server(request: dict[str, Any], python: str | None) -> StartedServer:
    """Start the server in the interpreter `python`, or in this one if it is None. Raise LoadError on failure."""
    if python is None and not importlib.util.find_spec("nemo_gym"):
        raise LoadError(
            "nemo_gym is not importable. Install the package nemo-gym in a virtual environment, and name its "
            'interpreter in env_args, as in {"python": "gym-venv/bin/python"}.'
        )
    if python is None and _can_share_process(server_host.find_server_directory(request["name"])):
        description, stop_server = _start_in_process(request | {"is_worker": False})
    else:
        description, stop_server = _start_worker(request | {"is_worker": True}, python or sys.executable)
    if "error" in description:
        stop_server()
        raise LoadError(description["error"])
    return description, stop_server


def _can_share_process(directory: Path) -> bool:
    """Return whether the server neither uses process-wide state nor imports its modules by ambiguous bare names."""
    paths = server_host.list_source_paths(directory)
    module_names = "|".join(re.escape(path.relative_to(directory).parts[0].removesuffix(".py")) for path in paths)
    bare_import_pattern = re.compile(rf"^\s*(import|from) ({module_names})\b".encode(), re.MULTILINE)
    sources = (path.read_bytes() for path in paths)
    return not any(_PROCESS_STATE_PATTERN.search(source) or bare_import_pattern.search(source) for source in sources)


@cache
def _get_server_loop() -> asyncio.AbstractEventLoop:
    """Return the event loop of all in-process servers. NeMo Gym's global HTTP client is bound to a single loop."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="nemo-gym", daemon=True).start()
    return loop


def _start_in_process(request: dict[str, Any]) -> StartedServer:
    loop = _get_server_loop()
    stack = AsyncExitStack()
    description = asyncio.run_coroutine_threadsafe(server_host.start_server(request, stack), loop).result()
    return description, lambda: asyncio.run_coroutine_threadsafe(stack.aclose(), loop)


def _start_worker(request: dict[str, Any], python: str) -> StartedServer:
    if Path(python).expanduser().is_dir():
        interpreter = Path(python, "bin", "python")
        raise LoadError(f"python in env_args is the directory '{python}'. Name a program, such as '{interpreter}'.")
    with tempfile.TemporaryFile() as log_file:
        command = [str(Path(python).expanduser()), "-I", server_host.__file__]
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log_file, start_new_session=True
            )
        except OSError as error:
            raise LoadError(f"python in env_args is '{python}', which cannot be run: {error.strerror}.") from None
        assert process.stdin
        assert process.stdout
        request_pipe = process.stdin

        def stop_worker() -> None:
            with suppress(BrokenPipeError):
                request_pipe.close()
            try:
                process.wait(timeout=1)
            except subprocess.TimeoutExpired:  # a forked child of this process may hold the pipe open
                process.kill()
                process.wait()

        with process.stdout:
            with suppress(BrokenPipeError):
                request_pipe.write(json.dumps(request).encode() + b"\n")
                request_pipe.flush()
            result_line = process.stdout.readline()
        with suppress(ValueError):
            return json.loads(result_line), stop_worker
        log_file.seek(0)
        log_tail = (result_line + log_file.read())[-_MAX_LOG_TAIL_BYTES:].decode(errors="replace")
        return {"error": f"{python} did not start the server. Its output ends with:\n{log_tail}"}, stop_worker
