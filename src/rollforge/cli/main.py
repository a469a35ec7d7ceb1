"""The `rollforge` command. It parses the arguments, runs a subcommand, prints the result and sets the exit code."""

import json
import os
import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stdout
from importlib import import_module
from types import FrameType

from rollforge.cli.flags import reject_unknown_arguments
from rollforge.cli.parser import build_parser
from rollforge.errors import RollforgeError
from rollforge.utils.console import escape_control_characters
from rollforge.utils.hub_environment import configure_hub_environment
from rollforge.utils.watchdog import request_stop


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command in `argv`, or in `sys.argv` if it is None.

    Return the exit code: 0 on success, 1 on failure, 2 for invalid input and 130 after an interrupt.
    """
    parser = build_parser()
    try:
        namespace, unknown_arguments = parser.parse_known_args(argv)
        arguments = vars(namespace)
        parser = arguments.pop("parser", parser)
        reject_unknown_arguments(parser, unknown_arguments)
        if "module" not in arguments:
            parser.print_help()
            return 2
        return _dispatch_command(arguments.pop("module"), arguments.pop("json"), arguments)
    except RollforgeError as error:
        message = "\n".join([str(error), *getattr(error, "__notes__", ())])
        print(f"error: {escape_control_characters(message)}", file=sys.stderr)
        return error.exit_code
    except KeyboardInterrupt as handle_sigterm:
        notes = getattr(handle_sigterm, "__notes__", ["To resume a run, give the same command again."])
        print(f"\nStopped. {escape_control_characters(' '.join(notes))}", file=sys.stderr)
        return 128 + signal.SIGINT


def _dispatch_command(module_name: str, as_json: bool, arguments: dict[str, object]) -> int:
    """Run the command in the module `module_name`, print its result, and return the exit code.

    The module defines `run_command`, which returns the object that `--json` prints, and `print_result`, which prints
    that object as text.
    """
    configure_hub_environment()
    command = import_module(module_name)
    with handle_sigterm_as_sigint(), _redirect_stdout_to_stderr() if as_json else nullcontext():
        result = command.run_command(**arguments)
    if as_json:
        print(json.dumps(result))
    else:
        command.print_result(result)
    return 0 if result.get("passed", True) else 1


@contextmanager
def _redirect_stdout_to_stderr() -> Iterator[None]:
    """Redirect stdout at the file descriptor level, so that user code and subprocesses cannot corrupt the JSON."""
    sys.stdout.flush()
    saved_descriptor = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved_descriptor, 1)
        os.close(saved_descriptor)


@contextmanager
def handle_sigterm_as_sigint() -> Iterator[None]:
    """Treat SIGTERM as SIGINT within the block. Schedulers send SIGTERM before they preempt a machine."""

    def handle_sigterm(_: int, frame: FrameType | None) -> None:
        handler = signal.getsignal(signal.SIGINT)  # an event loop may have replaced the default
        if not callable(handler):  # SIGINT is ignored, as in a background job
            request_stop()  # in case user code catches the KeyboardInterrupt
            handler = signal.default_int_handler
        handler(signal.SIGINT, frame)

    previous_handler = signal.signal(signal.SIGTERM, handle_sigterm)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)
