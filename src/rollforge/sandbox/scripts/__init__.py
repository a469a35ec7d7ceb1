"""Programs that run inside the sandbox or a grader process. They import nothing from Rollforge."""

import re
from functools import cache
from pathlib import Path


@cache
def read_shell_script(name: str) -> str:
    """Return the source of `{name}.sh` without comment lines and indentation, to be passed as a command's argument."""
    source = Path(__file__).with_name(f"{name}.sh").read_text(encoding="utf-8")
    return re.sub(r"(?m)^\s*(#.*\n)?", "", source)
