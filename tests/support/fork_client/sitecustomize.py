"""Passes a Ray worker or a `rollforge` command to the server in `support.fork_server`, and exits with its code.

Python imports this module at start-up, before the command's own code. Other programs are not affected.
"""

import os
import sys


def run_on_fork_server(socket_path, arguments):
    import json
    import signal
    import socket

    # The descriptor that listed the directory is in the list, but closed.
    descriptors = [int(name) for name in os.listdir("/proc/self/fd") if os.path.lexists(f"/proc/self/fd/{name}")]  # noqa: PTH208
    connection = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    connection.connect(socket_path)
    request = {"arguments": arguments, "cwd": os.getcwd(), "env": dict(os.environ), "descriptors": descriptors}  # noqa: PTH109
    socket.send_fds(connection, [json.dumps(request).encode()], descriptors)
    pid = int(connection.recv(32))
    for signal_number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signal_number, lambda number, _: os.kill(pid, number))
    exit_code = int(connection.recv(32) or 1)
    if exit_code < 0:
        if exit_code != -signal.SIGKILL:
            signal.signal(-exit_code, signal.SIG_DFL)
        os.kill(os.getpid(), -exit_code)
    os._exit(exit_code)


_arguments = [argument for argument in sys.orig_argv[1:] if argument not in ("-P", "-u")]
if _arguments and (
    _arguments[0].endswith(("/default_worker.py", "/rollforge"))
    or (_arguments[0] == "-m" and _arguments[1].startswith("rollforge"))
):
    run_on_fork_server(os.environ["TEST_FORK_SERVER"], _arguments)
