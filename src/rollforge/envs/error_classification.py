"""Distinguishes infrastructure failures from exceptions that depend on the model's completion."""

import contextlib
import dis
import errno
import inspect
import socket
import traceback
from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from rollforge.types import Row

_INTERNAL_PATHS = (str(Path(__file__).parent.parent), contextlib.__file__)
_BLOCK_ENDING_OPNAMES = ("RETURN_VALUE", "RETURN_CONST", "RAISE_VARARGS", "RERAISE", "JUMP_FORWARD", "JUMP_BACKWARD")

# Client libraries are matched by name, since none of them is imported here.
_CONNECTION_CLASS_NAMES = frozenset(
    {
        *("ConnectionError", "APIConnectionError", "ClientConnectionError", "ClientPayloadError"),
        *("NetworkError", "RemoteProtocolError", "ProxyError", "ConnectTimeout", "ReadTimeout", "PoolTimeout"),
        *("WriteTimeout", "ReadTimeoutError", "ConnectTimeoutError", "ChunkedEncodingError", "IncompleteRead"),
        *("ConnectionFailure", "ConnectionClosed", "ConnectionDoesNotExistError", "ServiceUnavailable", "SSLError"),
    }
)
_NETWORK_PACKAGES = frozenset(
    {"socket", "ssl", "http", "urllib", "urllib3", "aiohttp", "httpx", "httpcore", "redis", "websockets"}
)
_INFRASTRUCTURE_ERRNOS = frozenset(
    {errno.ENETDOWN, errno.ENETUNREACH, errno.EHOSTDOWN, errno.EHOSTUNREACH, errno.ETIMEDOUT, errno.ENOTCONN}
)
_INFRASTRUCTURE_HTTP_STATUSES = frozenset({401, 402, 407, 408, 429, *range(500, 600)})
# Database drivers and gRPC use one class for a lost connection and for a bad query.
_AMBIGUOUS_CLASS_NAMES = frozenset({"OperationalError", "InterfaceError", "RpcError"})
_CONNECTION_PHRASES = (
    *("connection refused", "connection failed", "connection to server", "could not connect", "can't connect"),
    *("lost connection", "server closed the connection", "server has gone away", "statuscode.unavailable"),
)


def format_user_traceback(error: BaseException) -> str:
    """Return the traceback of `error` without the frames in Rollforge's modules."""
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_INTERNAL_PATHS)]
    return "".join(report.format()).strip()


def is_connection_error(error: BaseException) -> bool:
    """Return whether `error`, or any exception in its chain, indicates a lost connection or an unavailable service."""
    return any(map(_is_direct_connection_error, _walk_exceptions(error, set())))


def is_raised_before_reading_completion(error: BaseException, row: Row, reply: str) -> bool:
    """Return whether the reward raised `error` before it read any argument that does not come from the task's `row`.

    Such a reward fails on this task for every completion. If the bytecode analysis is inconclusive, return False.
    """
    traceback_entry = error.__traceback__
    while traceback_entry and traceback_entry.tb_frame.f_code.co_filename.startswith(_INTERNAL_PATHS):
        traceback_entry = traceback_entry.tb_next
    if traceback_entry is None:
        return False
    completion_names = _find_completion_parameters(traceback_entry.tb_frame, row, reply)
    if not completion_names:
        return False
    preceding_instructions = _find_preceding_instructions(traceback_entry.tb_frame.f_code, traceback_entry.tb_lasti)
    return not any(completion_names.intersection(names) for names in map(_list_variable_names, preceding_instructions))


def _find_preceding_instructions(code: CodeType, offset: int) -> list[dis.Instruction]:
    """Return each instruction of `code` from which control can flow to `offset`."""
    bytecode: Any = dis.Bytecode(code)
    instructions = list(bytecode)
    predecessors: defaultdict[int, list[int]] = defaultdict(list)
    for instruction, next_instruction in pairwise(instructions):
        if not instruction.opname.startswith(_BLOCK_ENDING_OPNAMES):
            predecessors[next_instruction.offset].append(instruction.offset)
    for instruction in instructions:
        if instruction.opcode in dis.hasjrel:
            predecessors[instruction.argval].append(instruction.offset)
    for handler in bytecode.exception_entries:
        predecessors[handler.target] += range(handler.start, handler.end)
    # `offset` may point into an instruction's inline cache.
    pending = [max(instruction.offset for instruction in instructions if instruction.offset <= offset)]
    reached = set()
    while pending:
        reached.add(current := pending.pop())
        pending += [previous for previous in predecessors[current] if previous not in reached]
    return [instruction for instruction in instructions if instruction.offset in reached]


def _find_completion_parameters(frame: FrameType, row: Row, reply: str) -> set[str]:
    """Return the parameter names of `frame`, except those that are bound to the task's `row` or one of its fields."""
    parameters = inspect.getargvalues(frame)
    names = {*parameters.args, *filter(None, [parameters.varargs, parameters.keywords])} - {"self", "task", "row"}
    return {name for name in names if not (name in row and str(frame.f_locals.get(name)) == str(row[name]) != reply)}


def _list_variable_names(instruction: dis.Instruction) -> tuple[str, ...]:
    if instruction.opname == "MAKE_CELL" or instruction.opcode not in (*dis.haslocal, *dis.hasfree):
        return ()
    return instruction.argval if isinstance(instruction.argval, tuple) else (instruction.argval,)


def _walk_exceptions(error: BaseException | None, visited_ids: set[int]) -> Iterator[BaseException]:
    """Yield `error` and, recursively, its cause, its context and the members of an exception group."""
    if error is None or id(error) in visited_ids:
        return
    visited_ids.add(id(error))
    yield error
    members = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for related_error in (error.__cause__, error.__context__, *members):
        yield from _walk_exceptions(related_error, visited_ids)


def _is_direct_connection_error(error: BaseException) -> bool:
    if isinstance(error, BrokenPipeError):  # a program that the model wrote can cause one, by exiting
        return _has_network_frame(error)
    if isinstance(error, socket.gaierror) or (isinstance(error, OSError) and error.errno in _INFRASTRUCTURE_ERRNOS):
        return True
    if isinstance(error, TimeoutError):  # a grader's time limit raises it too; "timed out" is `socket`'s message
        causes = _walk_exceptions(error, set())
        return error.args == ("timed out",) or any(map(_has_network_frame, causes))
    class_names = {base.__name__ for base in type(error).__mro__}
    if class_names & _AMBIGUOUS_CLASS_NAMES and not type(error).__module__.startswith("sqlite3"):
        return any(phrase in str(error).lower() for phrase in _CONNECTION_PHRASES)
    return bool(class_names & _CONNECTION_CLASS_NAMES) or _get_http_status(error) in _INFRASTRUCTURE_HTTP_STATUSES


def _has_network_frame(error: BaseException) -> bool:
    """Return whether the traceback of `error` has a frame in a networking package."""
    module_names = (str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__))
    return any(name.partition(".")[0] in _NETWORK_PACKAGES for name in module_names)


def _get_http_status(error: BaseException) -> int | None:
    for source in (error, getattr(error, "response", None)):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(source, name, None), int):
                return status
    return None
