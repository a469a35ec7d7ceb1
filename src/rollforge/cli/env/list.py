"""`rollforge env list`, which lists the built-in and installed environments."""

import inspect
from typing import Any

from rollforge.envs.registry import list_registered_environments, resolve_environment
from rollforge.errors import InputError
from rollforge.utils.console import create_plain_console, truncate_to_line


def run_command() -> dict[str, Any]:
    """Return the name, source and one-line description of each registered environment."""
    environments = []
    for name, source in sorted(list_registered_environments().items()):
        try:
            description = (inspect.getdoc(resolve_environment(name)[0]) or "").partition("\n")[0]
        except InputError as error:  # one broken package must not hide the others
            description = str(error)
        environments.append({"name": name, "source": source, "description": description})
    return {"environments": environments}


def print_result(result: dict[str, Any]) -> None:
    """Print one line for each environment."""
    for environment in result["environments"]:
        create_plain_console().print(truncate_to_line(f"{environment['name']:<19}{environment['description']}", 200))
