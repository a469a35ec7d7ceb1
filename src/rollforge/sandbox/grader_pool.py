"""Runs a grader in worker processes, with limits on its CPU time and memory.

A grader is a file in `scripts/` that imports nothing from Rollforge and defines `grade(answer, *task_arguments)`.
Arguments and results are sent as JSON.
"""

import asyncio
import json
import signal
import subprocess
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from rollforge.errors import EpisodeError, InputError, RewardError
from rollforge.sandbox.bubblewrap import MAX_MEMORY_BYTES, MAX_OUTPUT_BYTES, build_sandbox_command
from rollforge.utils.aio import cancel_tasks, get_loop_resource, wait_with_timeout
from rollforge.utils.system import count_usable_cores

_SCRIPTS_DIRECTORY = Path(__file__).with_name("scripts")
_MAX_WORKERS = 8
# A worker is killed if it sends nothing for this much wall time, plus a multiple of its CPU time limit.
_BASE_TIMEOUT_SECONDS = 120
_MAX_SLOWDOWN = 20
_CPU_LIMIT_EXIT_CODES = (-signal.SIGPROF, 128 + signal.SIGPROF)  # bubblewrap reports a signal as a shell does


@dataclass(frozen=True)
class _Response:
    """The outcome of one request to a worker."""

    status: Literal["ok", "raised", "over_limit", "died"]
    value: Any  # the grader's result if the status is "ok", and otherwise a description of the failure


def read_script_source(name: str) -> str:
    """Return the source code of `scripts/{name}.py`."""
    return (_SCRIPTS_DIRECTORY / f"{name}.py").read_text(encoding="utf-8")


def validate_cpu_limit(seconds: object) -> None:
    """Raise InputError unless the environment argument `seconds` is a positive number."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= 86_400:
        raise InputError(f"seconds in env_args should be a number above 0 and at most 86400, but is {seconds!r}.")


async def grade_in_worker(
    name: str,
    answer: str,
    *task_arguments: Any,
    control_answer: str,
    cpu_seconds: float,
    sandbox_packages: Sequence[str] = (),
) -> Any:
    """Run a grader on `answer` in a worker process.

    After any failure, the grader is run on `control_answer` to determine whether the task or the answer caused it.

    Args:
        name: The name of the grader's file in `scripts/`, without the extension.
        answer: The text extracted from the model's completion.
        *task_arguments: The grader's remaining arguments, which must be JSON-serializable.
        control_answer: An answer that does not come from the model.
        cpu_seconds: The CPU time limit for one call.
        sandbox_packages: If not empty, the grader runs in the sandbox, where it can import these distributions.

    Returns:
        The grader's result, or None if `answer` makes it crash or exceed its CPU time or memory limit.

    Raises:
        EpisodeError: The grader cannot start, stops responding, or also fails on `control_answer`.
        RewardError: The grader raises an exception on `answer` only.
    """
    pool = get_loop_resource((_WorkerPool, name), lambda: _WorkerPool(name, sandbox_packages))
    response = await pool.request_grade([answer, *task_arguments], cpu_seconds)
    if response.status == "ok":
        return response.value
    control = await pool.request_grade([control_answer, *task_arguments], cpu_seconds)
    if control.status != "ok":
        raise EpisodeError(
            f"The {name} grader fails for this task, whatever the completion: it {control.value}",
            retry=control.status == "died",
        )
    if response.status == "raised":
        raise RewardError(f"The {name} grader {response.value}", retry=False)
    return None


class _WorkerPool:
    """The worker processes of one grader, started on demand and reused."""

    def __init__(self, name: str, sandbox_packages: Sequence[str]) -> None:
        self._name = name
        self._sandbox_packages = sandbox_packages
        self._semaphore = asyncio.Semaphore(min(count_usable_cores(), _MAX_WORKERS))
        self._idle_workers: list[asyncio.subprocess.Process] = []

    async def request_grade(self, arguments: list[Any], cpu_seconds: float) -> _Response:
        """Return a worker's response. If the worker dies, the request is repeated once in a new one."""
        request = json.dumps([cpu_seconds, arguments], default=str).encode() + b"\n"
        async with self._semaphore:
            worker = self._idle_workers.pop() if self._idle_workers else await self._start_worker()
            response = await self._send_request(worker, request, cpu_seconds)
            if response.status == "died":  # a crash that the answer causes happens again, and a kill does not
                response = await self._send_request(await self._start_worker(), request, cpu_seconds)
        return response

    async def close(self) -> None:
        """Kill the idle workers."""
        for worker in self._idle_workers:
            await _kill_worker(worker)

    async def _start_worker(self) -> asyncio.subprocess.Process:
        call = f"serve_requests({self._name!r}, {read_script_source(self._name)!r}, {MAX_MEMORY_BYTES})"
        script = f"{read_script_source('worker_loop')}\n{call}"
        command = (
            build_sandbox_command(script, packages=tuple(self._sandbox_packages))
            if self._sandbox_packages
            else [sys.executable, "-P", "-c", script]
        )
        worker = await asyncio.create_subprocess_exec(
            *command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env={} if self._sandbox_packages else None,
            limit=MAX_OUTPUT_BYTES,
        )
        response = await self._read_response(worker, cpu_seconds=0)
        if response.status != "ok":
            await _kill_worker(worker)
            raise EpisodeError(
                f"The {self._name} grader could not start: it {response.value}", retry=response.status == "died"
            )
        return worker

    async def _send_request(self, worker: asyncio.subprocess.Process, request: bytes, cpu_seconds: float) -> _Response:
        """Send `request` and return the response. Afterward, return the worker to the pool or kill it if it failed."""
        assert worker.stdin
        worker.stdin.write(request)
        response = await self._read_response(worker, cpu_seconds)
        if response.status in ("ok", "raised"):
            self._idle_workers.append(worker)
        else:
            await _kill_worker(worker)
        return response

    async def _read_response(self, worker: asyncio.subprocess.Process, cpu_seconds: float) -> _Response:
        """Return the worker's next response. On a timeout or a cancellation, kill the worker and raise."""
        read_task = asyncio.ensure_future(_read_response_or_exit(worker, cpu_seconds))
        try:
            return await wait_with_timeout(read_task, _BASE_TIMEOUT_SECONDS + _MAX_SLOWDOWN * cpu_seconds)
        except BaseException as error:
            await cancel_tasks([read_task])
            await _kill_worker(worker)
            if isinstance(error, TimeoutError):
                raise EpisodeError(f"The {self._name} grader's worker was killed: {error}.") from None
            raise


async def _read_response_or_exit(worker: asyncio.subprocess.Process, cpu_seconds: float) -> _Response:
    """Return the worker's next response or, if it exited, a response that describes its exit code."""
    assert worker.stdout
    try:
        return _Response(*json.loads(await worker.stdout.readuntil(b"]\n")))
    except (ValueError, TypeError, asyncio.LimitOverrunError):
        return _Response("died", "sent a malformed response.")
    except asyncio.IncompleteReadError:
        exit_code = await worker.wait()
    if exit_code in _CPU_LIMIT_EXIT_CODES:
        return _Response("over_limit", f"used more than {cpu_seconds:g} s of CPU time (seconds in env_args).")
    return _Response("died", f"exited with code {exit_code}.")


async def _kill_worker(worker: asyncio.subprocess.Process) -> None:
    with suppress(ProcessLookupError):
        worker.kill()
    await worker.communicate()  # unlike wait(), this drains the pipes
