"""The child process that trains one cell of a sweep. Its argument is the file descriptor for its error message."""

import json
import os
import signal
import sys
import threading


def run_cell() -> int:
    """Train with the arguments on the first line of stdin, and return the exit code."""
    line = sys.stdin.buffer.readline()
    if sys.platform == "linux":
        from rollforge.cli.supervisor import fork_supervised_process

        if (exit_code := fork_supervised_process()) is not None:
            return exit_code
    threading.Thread(target=_exit_with_parent, name="rollforge-parent", daemon=True).start()

    import rollforge
    from rollforge.cli.main import handle_sigterm_as_sigint

    try:
        with handle_sigterm_as_sigint():
            rollforge.train(**json.loads(line))
    except rollforge.RollforgeError as error:
        os.write(int(sys.argv[1]), str(error).encode(errors="replace"))
        return error.exit_code
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0


def _exit_with_parent() -> None:
    """Kill this process when stdin closes, so that a killed sweep leaves no process that holds a run's lock."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGKILL)


if __name__ == "__main__":
    sys.exit(run_cell())
