"""The `python_math` environment: math problems, with a stateful Python interpreter as a tool."""

from collections.abc import Sequence
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.fields import Fields
from rollforge.data.messages import parse_row_tools
from rollforge.envs.builtin.math import Math
from rollforge.errors import InputError
from rollforge.sandbox.config import validate_list
from rollforge.sandbox.interpreter import PythonInterpreter
from rollforge.sandbox.mounts import is_package_installed
from rollforge.types import Row

_DEFAULT_PACKAGES = ("mpmath", "numpy", "scipy", "sympy")
_TOOL_NAME = "stateful_python_code_exec"
_TOOL_SCHEMA = {
    "type": "function",
    "function": {
        "name": _TOOL_NAME,
        "description": "Run Python code, and return its output and the value of a final expression. Variables persist.",
        "parameters": {"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]},
    },
}


class PythonMath(Math):
    """A mathematical answer, graded as in `math`, with a stateful Python interpreter in the sandbox as a tool."""

    requires_sandbox = True
    has_slow_tools = True

    def __init__(self, task: Row, seconds: float = 10.0, packages: Sequence[str] = ()) -> None:
        super().__init__(task, seconds)
        validate_list("packages", packages)
        default_packages = filter(is_package_installed, _DEFAULT_PACKAGES)
        self._interpreter = PythonInterpreter([*default_packages, *packages], cpu_seconds=seconds)

    @staticmethod
    def prepare(row: Fields, seconds: float = 10.0, settings: EnvSettings | None = None) -> Fields:
        """Validate the row as `math` does, and declare the tool unless the row does."""
        if (verifier_type := row.get("verifier_type")) not in (None, "", "math_with_judge"):
            raise InputError(f"its verifier_type is {verifier_type!r}, and python_math grades only 'math_with_judge'.")
        tool_names = [tool["function"]["name"] for tool in parse_row_tools(row, "its tools")]
        if not tool_names:
            row["tools"] = [_TOOL_SCHEMA]
        elif tool_names != [_TOOL_NAME]:
            raise InputError(f"its tools are {tool_names}, and python_math runs only '{_TOOL_NAME}'.")
        return Math.prepare(row, seconds, settings)

    async def call_tool(self, name: str, arguments: dict[str, Any]) -> str:
        """Run the code in `arguments`, and return its output."""
        return await self._interpreter.run_cell(arguments["code"])
