"""Adapts a reward function to an environment's class. Its parameters are bound by name."""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from difflib import get_close_matches
from functools import partial
from typing import Any

from pydantic import TypeAdapter

from rollforge.data.answers import is_answer_name, make_comparable_answer
from rollforge.data.fields import format_field_names
from rollforge.envs.group_reward import is_group_reward, make_group_environment_class
from rollforge.envs.signatures import SCALAR_TYPES, get_named_parameters, get_signature, get_type_name
from rollforge.errors import InputError, suggest_closest_name
from rollforge.types import Message, Row
from rollforge.utils.reasoning import get_final_text
from rollforge.utils.text import format_as_text

ROW_NAMES = ("task", "row")
PROMPT_NAMES = ("prompt", "question")
_TEXT_NAMES = ("reply", "final_text")
_REPLY_ALIASES = ("completion", "response", "solution_str", "prediction", "generation", "output", "text")
_GENERIC_ALIASES = ("output", "text")  # these are also common column names
# Unlike `answer` or `model_output`, these names cannot refer to the model's completion.
_FIELD_NAME = re.compile(
    r"prompt|question|label|gt|(correct|expected|gold|ground_truth|reference|target|true|truth)(_\w+)?"
)
_VERL_FIELDS = ("data_source", "ground_truth", "extra_info")
_CONVERTERS: dict[str, Callable[[Any], Any]] = {
    "str": format_as_text,
    "int": lambda cell: int(format_as_text(cell)),
    "float": float,
    "bool": TypeAdapter(bool).validate_python,
}
_MISSING: Any = object()


def make_environment_class(function: Any, name: str) -> Any:
    """Return a class whose `reward` calls `function`. A class is returned unchanged, unless it scores groups."""
    if is_group_reward(function):
        return make_group_environment_class(function, name)
    if inspect.isclass(function):
        return function
    binding = _RewardBinding(function, name)

    class RewardFunction:
        """An environment whose `reward` delegates to the user's function."""

        def __init__(self, task: Row) -> None:
            self.task = task

        def reward(self, reply: str, messages: list[Message]) -> Any:
            return binding.call_function(reply, self.task, messages)

        if binding.depends_on_fields:  # without `prepare`, a served environment's client skips that request

            @staticmethod
            def prepare(row: Row) -> None:
                binding.bind_arguments("", row, [])

    RewardFunction.reward.__qualname__ = name
    if inspect.iscoroutinefunction(function):  # so that it is not first dispatched as a blocking call
        inspect.markcoroutinefunction(RewardFunction.reward)
    return RewardFunction


def reject_misspelled_final_text(parameter_names: list[str], environment_name: str) -> None:
    """Raise InputError if one of `parameter_names` is a likely misspelling of `final_text`.

    As the first parameter, it would otherwise receive the full completion, including the reasoning.
    """
    for name in get_close_matches("final_text", parameter_names, cutoff=0.85):
        raise InputError(f"env '{environment_name}' takes '{name}'. Did you mean 'final_text'?")


class _RewardBinding:
    """Binds the parameters of a reward function to arguments. Raises InputError if a binding is ambiguous."""

    def __init__(self, function: Any, name: str) -> None:
        self._function = function
        self._name = name
        declaration = _find_declaration(function, name)
        self._parameters = get_named_parameters(declaration)
        self._types = {key: get_type_name(declaration, parameter) for key, parameter in self._parameters.items()}
        self._row_names = [key for key in ROW_NAMES if self._types.get(key, "str") not in SCALAR_TYPES]
        self._partial_names = set(function.keywords) if isinstance(function, partial) else set()
        reserved_names = {*_TEXT_NAMES, "messages", *self._row_names, *self._partial_names}
        self._free_names = [key for key in self._parameters if key not in reserved_names]

        is_compute_score = getattr(getattr(function, "func", function), "__name__", None) == "compute_score"
        self._has_verl_signature = "solution_str" in self._parameters
        self._reads_score_key = self._has_verl_signature or is_compute_score
        self._requires_score_key = self._has_verl_signature and (is_compute_score or "data_source" in self._parameters)
        takes_keywords = any(
            parameter.kind == parameter.VAR_KEYWORD for parameter in get_signature(declaration).parameters.values()
        )
        self._takes_other_fields = takes_keywords and not self._row_names

        reject_misspelled_final_text(self._free_names[:1], name)
        self._reply_candidates = self._find_reply_candidates()
        if not self._reply_candidates and not self._parameters.keys() & {*_TEXT_NAMES, "messages"}:
            raise InputError(f"env '{name}' has no parameter for the completion. Write it as {name}(reply, task).")
        self.depends_on_fields = bool(self._free_names) and (
            self._free_names != self._reply_candidates or len(self._free_names) > 1 or "messages" in self._parameters
        )
        self._first_bindings: dict[str, str | None] = {}

    def call_function(self, reply: str, row: Row, messages: list[Message]) -> Any:
        """Return the function's reward, or an awaitable of it."""
        keywords = self.bind_arguments(reply, row, messages)
        positional = [
            keywords.pop(name, parameter.default)
            for name, parameter in self._parameters.items()
            if parameter.kind != parameter.KEYWORD_ONLY
        ]
        result = self._function(*positional, **keywords)
        if not self._reads_score_key:
            return result
        return self._await_score(result) if inspect.isawaitable(result) else self._extract_score(result)

    def bind_arguments(self, reply: str, row: Row, messages: list[Message]) -> dict[str, Any]:
        """Return the keyword arguments for `reply`, `row` and `messages`, omitting parameters that use defaults."""
        reply_name = self._require_consistent_binding("the completion", self._choose_reply_name(row))
        field_names = [name for name in self._free_names if name != reply_name]
        row_name = self._require_consistent_binding("the full row", self._choose_row_name(field_names, row))
        available_arguments = {"reply": reply, "messages": messages, reply_name: reply, row_name: row}
        available_arguments |= dict.fromkeys(self._row_names, row)
        if "final_text" in self._parameters:
            available_arguments["final_text"] = type(reply)(get_final_text(reply))
        arguments = {name: available_arguments[name] for name in self._parameters if name in available_arguments}
        for name in field_names:
            if name != row_name and (value := self._bind_field(name, row, messages)) is not _MISSING:
                arguments[name] = value
        if self._takes_other_fields:
            other_fields = {str(name): value for name, value in row.items()}
            if self._has_verl_signature:
                other_fields |= {name: self._get_field(name, row) for name in _VERL_FIELDS}
            bound_names = self._parameters.keys() | self._partial_names
            arguments |= {
                name: value for name, value in other_fields.items() if name not in bound_names and value is not _MISSING
            }
        return arguments

    def _find_reply_candidates(self) -> list[str]:
        """Return the parameter names that may receive `reply`: its aliases by priority, then the first parameter."""
        if self._parameters.keys() & _TEXT_NAMES:
            return []
        if self._has_verl_signature:
            return ["solution_str"]
        names = [name for name in self._free_names if self._types[name] != "dict"]
        has_messages = "messages" in self._parameters
        if not names or (has_messages and names[0] != next(iter(self._parameters))):
            return []
        required_names = [name for name in names if self._parameters[name].default is inspect.Parameter.empty]
        candidates = [name for name in _REPLY_ALIASES if name in (required_names or names)]
        first_name = names[0]
        is_field = _FIELD_NAME.fullmatch(first_name) or (has_messages and is_answer_name(first_name))
        if first_name not in candidates and not is_field:
            candidates.append(first_name)
        return [name for name in candidates if self._types[name] not in ("list", "int", "float", "bool")]

    def _choose_reply_name(self, row: Row) -> str | None:
        """Return the name of the completion parameter, preferring candidates that are not fields of `row`."""
        candidates = self._reply_candidates
        aliases = [name for name in candidates if name in _REPLY_ALIASES]
        absent_names = [name for name in candidates if name not in row]
        has_messages = "messages" in self._parameters
        if absent_names and (absent_names[0] in aliases or all(name in _GENERIC_ALIASES for name in aliases)):
            if has_messages and absent_names[0] not in aliases:  # it may be a field that the rows lack
                raise self._make_ambiguity_error(absent_names[:1])
            return absent_names[0]
        if not absent_names and len(aliases) == 1:
            return aliases[0]
        if not candidates or (has_messages and not aliases):
            return None
        if self._free_names == candidates and len(candidates) == 1:
            return candidates[0]
        raise self._make_ambiguity_error(candidates)

    def _choose_row_name(self, field_names: list[str], row: Row) -> str | None:
        """Return the only unbound parameter's name, if it is annotated as a mapping and is not a field of `row`."""
        names = [name for name in field_names if self._parameters[name].default is inspect.Parameter.empty]
        names = names or field_names
        if self._row_names or self._has_verl_signature or len(names) != 1:
            return None
        (name,) = names
        return name if self._types[name] == "dict" and name not in row and not is_answer_name(name) else None

    def _require_consistent_binding(self, argument: str, name: str | None) -> str | None:
        """Return `name`, the parameter bound to `argument`. Raise InputError if an earlier row bound another one."""
        first_binding = self._first_bindings.setdefault(argument, name)
        if name != first_binding:
            raise InputError(
                f"'{first_binding or name}' is a field of some rows only, so {self._name} would get {argument} as that "
                "parameter for the others. Add the field to every row, or name the parameters `reply` and `task`."
            )
        return name

    def _bind_field(self, name: str, row: Row, messages: list[Message]) -> Any:
        """Return the argument from `row` for the parameter `name`, or `_MISSING` to use its default."""
        default = self._parameters[name].default
        has_default = default is not inspect.Parameter.empty
        if has_default and self._is_option_parameter(name):
            return _MISSING
        value = self._get_field(name, row)
        if value is None and has_default:  # a null cell
            return _MISSING
        if value is not _MISSING:
            return self._convert_field(name, value)
        if name in PROMPT_NAMES:
            return next((message["content"] for message in reversed(messages) if message["role"] == "user"), "")
        if has_default and not self._is_misnamed_answer(name, row):
            return _MISSING
        if name == "extra_info" and self._has_verl_signature:
            return {}
        raise InputError(
            f"{self._name} takes '{name}', which is not one of the row's fields ({format_field_names(row)})."
            f"{suggest_closest_name(name, [*map(str, row), *_TEXT_NAMES, 'messages'])} Name its column in "
            "--columns, or take the whole row as `task`."
        )

    def _is_option_parameter(self, name: str) -> bool:
        """Return whether the parameter `name` uses its default even if the row has a field with the same name."""
        if self._has_verl_signature:
            return name not in _VERL_FIELDS
        return bool(self._row_names) and self._parameters[name].default is not None

    def _is_misnamed_answer(self, name: str, row: Row) -> bool:
        """Return whether the answer parameter `name` defaults to empty, and `row` has its answer in another field."""
        default = self._parameters[name].default
        is_empty = default is None or (isinstance(default, str) and not default)
        if not is_empty or not is_answer_name(name) or self._row_names or self._takes_other_fields:
            return False
        has_bound_answer = any(is_answer_name(other) and other in row for other in self._free_names)
        return not has_bound_answer and any(is_answer_name(str(field)) for field in row)

    def _get_field(self, name: str, row: Row) -> Any:
        """Return the field `name` of `row`, or `_MISSING`. verl's rows nest `ground_truth` under `reward_model`."""
        if name == "ground_truth" and name not in row and isinstance(nested := row.get("reward_model"), Mapping):
            return nested.get(name, _MISSING)
        return row.get(name, _MISSING)

    def _convert_field(self, name: str, value: Any) -> Any:
        """Convert `value` to the annotated type of the parameter `name`, or else to the type of its numeric default."""
        parameter = self._parameters[name]
        type_name = self._types[name]
        if type_name is None and isinstance(value, str) and isinstance(parameter.default, int | float):
            type_name = "bool" if isinstance(parameter.default, bool) else "float"
        is_cell = isinstance(value, str | int | float)
        if type_name in _CONVERTERS and not self._has_verl_signature:  # verl's functions are often annotated loosely
            is_optional = bool(re.search("None|Optional", str(parameter.annotation)))
            is_valid = is_optional if value is None else not isinstance(value, list | dict)
        else:
            is_valid = not (is_cell and type_name in ("list", "dict"))
        if is_cell and type_name in _CONVERTERS and type(value).__name__ != type_name:
            try:
                value = _CONVERTERS[type_name](value)
            except ValueError:
                is_valid = False
        if not is_valid:
            raise InputError(f"{self._name} takes '{name}' as {type_name}, but it is {value!r:.80}.")
        return make_comparable_answer(value) if is_answer_name(name) else value

    def _make_ambiguity_error(self, names: list[str]) -> InputError:
        """Return the error for parameters that could receive either the completion or a field."""
        return InputError(
            f"{self._name} takes {' and '.join(map(repr, names))}, which may be the model's text or a field of the "
            "row. Name the parameter for the model's text `reply` or `final_text`, and the others after the fields."
        )

    def _extract_score(self, result: Any) -> Any:
        """Return the `score` of a dict from verl's `compute_score`, whose other entries are diagnostics."""
        if not isinstance(result, Mapping):
            return result
        if "score" not in result and self._requires_score_key:
            raise InputError(f"{self._name} returned a dict with no 'score' (its keys: {format_field_names(result)}).")
        return result.get("score", result)

    async def _await_score(self, result: Awaitable[Any]) -> Any:
        return self._extract_score(await result)


def _find_declaration(function: Any, name: str) -> Any:
    """Return the callable whose signature is bound: `function`, or the wrapped one that receives its *args."""
    try:
        parameters = get_signature(function).parameters.values()
    except (TypeError, ValueError):
        raise InputError(
            f"env '{name}' should be a class, or a function like reward(reply, task), but is of type "
            f"{type(function).__name__}."
        ) from None
    variadic = next((parameter for parameter in parameters if parameter.kind == parameter.VAR_POSITIONAL), None)
    if variadic is None or len(get_named_parameters(function)) >= 2:
        return function
    captured = inspect.getclosurevars(function).nonlocals.values() if inspect.isfunction(function) else ()
    wrapped = [value for value in captured if inspect.isfunction(value) and value is not function]
    if len(wrapped) != 1:
        raise InputError(
            f"env '{name}' takes {variadic}, so its arguments cannot be bound by name. Name its parameters, as in "
            f"{name}(reply, task), or use functools.wraps in its decorator."
        )
    return _find_declaration(wrapped[0], name)
