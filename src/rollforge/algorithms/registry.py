"""Resolves `algo` to a built-in algorithm's name or to an objective class. Does not import PyTorch itself."""

from pkgutil import resolve_name
from typing import Any

from rollforge.algorithms.overrides import check_overrides
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS, LANGUAGE_ALGORITHMS
from rollforge.envs.registry import resolve_code_reference
from rollforge.errors import InputError, suggest_closest_name

_OBJECTIVE_PATHS = {name: f"rollforge.algorithms.{spec.objective}" for name, spec in LANGUAGE_ALGORITHMS.items()}


def get_base_algorithm(algo: object) -> str:
    """Return `algo` if it is a built-in name, or else the name of the nearest built-in objective that it extends.

    Raise InputError if `algo` is unknown, extends no objective, or has an override that would be ignored.
    """
    algorithms = list(LANGUAGE_ALGORITHMS | CONTROL_ALGORITHMS)
    if isinstance(algo, str) and algo in algorithms:
        return algo
    if not (isinstance(algo, type) or ":" in str(algo)):
        suggestion = suggest_closest_name(str(algo).lower(), algorithms)
        raise InputError(
            f"algo is {algo!r}, but should be file.py:Class or one of: {', '.join(algorithms)}.{suggestion}"
        )
    names_by_path = {path: name for name, path in reversed(_OBJECTIVE_PATHS.items())}
    objective = resolve_code_reference(algo, "algo")
    for ancestor in getattr(objective, "__mro__", ()):
        if name := names_by_path.get(f"{ancestor.__module__}:{ancestor.__qualname__}"):
            check_overrides(objective, ancestor)
            return name
    raise InputError(
        f"algo is {algo!r}, which should be a class that extends an objective, such as {_OBJECTIVE_PATHS['grpo']}."
    )


def load_language_objective(algo: Any) -> Any:
    """Return the objective class for `algo`: a built-in name, a `file.py:Class` reference or a class."""
    if algo in LANGUAGE_ALGORITHMS:
        return resolve_name(_OBJECTIVE_PATHS[algo])
    return resolve_code_reference(algo, "algo")


def load_control_objective(name: str) -> Any:
    """Return the factory of the offline RL objective `name`."""
    return resolve_name(f"rollforge.offline_rl.algorithms.{CONTROL_ALGORITHMS[name].objective}")
