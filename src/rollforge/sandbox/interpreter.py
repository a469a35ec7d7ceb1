"""A stateful Python interpreter in a `Sandbox`."""

import json
import shlex
from collections.abc import Sequence

from rollforge.sandbox.api import Sandbox
from rollforge.sandbox.grader_pool import read_script_source

_MAX_OUTPUT_BYTES = 4000
_MAX_SLOWDOWN = 12  # the limit on a cell's wall time, as a multiple of its CPU time limit


class PythonInterpreter:
    """Runs cells of code that share their variables. The sandbox starts with the first cell.

    Args:
        packages: The distributions that the code may import.
        cpu_seconds: The CPU time limit of one cell.
    """

    def __init__(self, packages: Sequence[str], cpu_seconds: float) -> None:
        self._sandbox = Sandbox(
            packages=packages, timeout=_MAX_SLOWDOWN * cpu_seconds + 1, max_output_bytes=_MAX_OUTPUT_BYTES
        )
        self._cpu_seconds = cpu_seconds
        self._is_running = False

    async def run_cell(self, code: str) -> str:
        """Return what `code` prints, with the value of a final expression or a traceback."""
        command = ""
        if not self._is_running:
            source = read_script_source("python_interpreter")
            command = f"coproc PYTHON {{ exec python -u -c {shlex.quote(source)} {self._cpu_seconds}; }}; disown\n"
            self._is_running = True
        command += f"printf '%s\\n' {shlex.quote(json.dumps(code))} >&${{PYTHON[1]}} && read -r -u ${{PYTHON[0]}}"
        result = await self._sandbox.exec_async(command)
        output = result.output.removesuffix("\n")
        if result.exit_code == 0:
            return output
        self._is_running = False
        await self._sandbox.restart_async()
        cause = "timed out" if result.timed_out else "exited or exceeded a limit"
        return f"{output}\nThe interpreter {cause}, so its variables are lost.".lstrip("\n")
