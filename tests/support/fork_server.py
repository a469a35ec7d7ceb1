"""Starts Ray workers and `rollforge` commands as forks of a process that has imported PyTorch and transformers.

That saves about ten seconds per process. The process that the test started only forwards SIGINT and SIGTERM to the
fork, and mirrors its exit; if it is killed, so is the fork. Tests of imports or of process trees must not use this.
"""

import fcntl
import gc
import importlib
import json
import os
import runpy
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

_PRELOADED_MODULES = ["rollforge.training.workers", "transformers.models.llama.modeling_llama", "torch._dynamo"]
_MAX_DESCRIPTOR_COUNT = 64


@contextmanager
def start_fork_server():
    """Yield the environment variables under which child processes use a new fork server."""
    if sys.platform != "linux":
        yield {}
        return
    with (
        tempfile.TemporaryDirectory() as directory,
        socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as listener,
    ):
        listener.bind(f"{directory}/socket")
        listener.listen()
        command = [sys.executable, "-P", __file__, str(listener.fileno())]
        with subprocess.Popen(command, stdin=subprocess.PIPE, pass_fds=[listener.fileno()]):
            python_path = [str(Path(__file__).with_name("fork_client")), os.environ.get("PYTHONPATH")]
            yield {"TEST_FORK_SERVER": listener.getsockname(), "PYTHONPATH": ":".join(filter(None, python_path))}


def _accept_request(listener):
    """Serve until stdin closes. Return only in a fork, with the request that it should run and its descriptors."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork():
                continue
            listener.close()
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            message, descriptors, _, _ = socket.recv_fds(connection, 1 << 20, _MAX_DESCRIPTOR_COUNT)
            if pid := os.fork():
                for descriptor in descriptors:
                    os.close(descriptor)
                _report_exit(pid, connection)
            return json.loads(message), descriptors
    os._exit(0)


def _report_exit(pid, connection):
    """Send `pid` and later its exit code to `connection`, and exit. Kill the process if the connection closes."""

    def kill_on_disconnect():
        with suppress(OSError):
            connection.send(str(pid).encode())
            connection.recv(1)
        os.kill(pid, signal.SIGKILL)

    threading.Thread(target=kill_on_disconnect).start()
    exit_code = os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    with suppress(OSError):
        connection.send(str(exit_code).encode())
    os._exit(0)


def _run_request(request, descriptors):
    os.setpgid(0, 0)  # Ray kills a worker's process group
    # Move the descriptors above every target first, so that none is overwritten.
    first_free = max(request["descriptors"]) + 1
    copies = [fcntl.fcntl(descriptor, fcntl.F_DUPFD, first_free) for descriptor in descriptors]
    for descriptor in descriptors:
        os.close(descriptor)
    for copy, target in zip(copies, request["descriptors"], strict=True):
        os.dup2(copy, target)
        os.close(copy)
    sys.stdin = open(0, closefd=False)  # noqa: SIM115
    sys.stdout.reconfigure(line_buffering=True)
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    if request["arguments"][0] == "-m":
        sys.argv = request["arguments"][1:]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        sys.argv = request["arguments"]
        runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    for name in _PRELOADED_MODULES:
        importlib.import_module(name)
    gc.freeze()
    _run_request(*_accept_request(socket.socket(fileno=int(sys.argv[1]))))
