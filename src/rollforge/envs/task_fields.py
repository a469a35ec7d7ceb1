"""Rejects a task if a field intended as model input is used by neither the prompt nor the environment's code."""

import inspect
import re
from collections.abc import Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType, ModuleType
from typing import Any

from rollforge.config.rollout import PromptSettings, TaskSettings
from rollforge.data.fields import Fields, format_ignore_hint, has_value
from rollforge.data.unused_fields import (
    is_absent_from,
    require_message_keys_read,
    require_template_kwargs_applied,
    selects_fields,
)
from rollforge.envs.base import Environment
from rollforge.errors import InputError
from rollforge.types import Task
from rollforge.user_code.fingerprint import get_referenced_values, get_source_paths, is_library_object

_CONTEXT_FIELDS = ("context", "passage", "documents", "history")
# The built-in graders read some of these, and build their own prompts from others.
_PROMPT_PARTS = (*_CONTEXT_FIELDS, "question", "input", "options", "choices")
_CHECKED_FIELDS = (*_PROMPT_PARTS, "chat_template_kwargs")


def require_task_fields_used(task: Task, environment: Environment, settings: TaskSettings) -> None:
    """Raise InputError if `task` has unused template variables, message keys or prompt fields."""
    row = task.row if isinstance(task.row, Fields) else Fields(task.row)
    require_message_keys_read(task.messages, task.origin)
    if not row.select_present(_CHECKED_FIELDS):  # the common case
        return
    if isinstance(settings, PromptSettings):
        require_template_kwargs_applied(row, settings, task.origin)
    # In NeMo Gym's layout, every field outside the request is the verifier's. A server's code cannot be inspected.
    if "responses_create_params" in row or environment.source is None:
        return
    is_builtin = str(getattr(environment.source, "__module__", "")).startswith("rollforge.envs.builtin.")
    builds_prompt = not is_builtin and task.original and row.get("prompt") != task.original.get("prompt")
    if builds_prompt or selects_fields(settings.prompt_template):
        return
    for name in row.select_present(_CONTEXT_FIELDS if is_builtin else _PROMPT_PARTS):
        if not has_value(row[name]) or not is_absent_from(row[name], task.messages):
            continue
        if name not in _collect_identifiers(environment) and f"{{{name}}}" not in str(
            getattr(settings, "env_args", "")
        ):
            raise InputError(
                f"{task.origin}, field '{name}' would not reach the model: it is not in the prompt, and "
                f"{environment.name} does not name it. Add it, as in --prompt-template '{{{name}}} {{prompt}}', or "
                f"give {format_ignore_hint(name)}."
            )


@lru_cache(maxsize=32)
def _collect_identifiers(environment: Environment) -> set[str]:
    """Return the words in the names and strings of the user's code for `environment`, in lower case."""
    return set(re.findall(r"\w+", " ".join(_iterate_strings(environment.source, {})).lower()))


def _iterate_strings(value: Any, visited: dict[int, Any]) -> Iterator[str]:
    """Yield the names, string constants and module sources that are reachable from `value` in the user's code."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, ModuleType) and not is_library_object(value):
        yield from (path.read_text(errors="replace") for path in get_source_paths(value))
    elif id(value) not in visited and (not is_library_object(value) or _is_wrapper(value)):
        visited[id(value)] = value  # the reference keeps the id from being reused
        for child in _list_children(value):
            yield from _iterate_strings(child, visited)


def _is_wrapper(value: Any) -> bool:
    """Return whether `value` was defined inside a library function, and so may be a closure over the user's code."""
    return "<locals>" in getattr(value, "__qualname__", "") or bool(getattr(value, "__closure__", None))


def _list_children(value: Any) -> list[Any]:
    """Return the objects that `value` references, except lists and dicts of rows, which contain every field name."""
    if isinstance(value, CodeType):
        return [*value.co_varnames, *value.co_names, *value.co_consts]
    if isinstance(value, FunctionType):
        return [value.__code__, *(value.__defaults__ or ()), *get_referenced_values(value).values()]
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords.values()]
    if isinstance(value, staticmethod | classmethod) or inspect.ismethod(value):
        return [value.__func__]
    if isinstance(value, tuple | list | frozenset):
        return [item for item in value if not isinstance(item, dict)]
    if isinstance(value, type):
        classes = [base for base in value.__mro__ if base is value or not is_library_object(base)]
        return [member for base in classes for name, member in vars(base).items() if name != "tasks"]
    return [type(value)] if callable(value) else []
