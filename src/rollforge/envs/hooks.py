"""Validates the hooks of an environment class before the run, and binds the arguments of its `reward`."""

import inspect
from collections.abc import Sequence
from difflib import SequenceMatcher, get_close_matches
from typing import Any

from rollforge.data.answers import is_answer_name
from rollforge.envs.reward_function import PROMPT_NAMES, ROW_NAMES, reject_misspelled_final_text
from rollforge.envs.signatures import SCALAR_TYPES, get_named_parameters, get_signature, get_type_name
from rollforge.errors import InputError, add_error_location
from rollforge.types import Message
from rollforge.user_code.references import find_assigned_attributes, find_used_members, get_member_function
from rollforge.utils.extras import require_extra
from rollforge.utils.reasoning import get_final_text

_STATIC_HOOKS = {"tasks": "tasks(split)", "prepare": "prepare(row)"}
_HOOK_NAMES = ("tasks", "prepare", "start", "respond", "agent", "reward", "close", "examples")
_HOOK_SYNONYMS = {
    "start": ("setup", "set_up", "on_start"),
    "close": ("aclose", "cleanup", "clean_up", "teardown", "tear_down", "on_close"),
}
_FLAG_NAMES = ("has_slow_tools", "keeps_its_own_time", "requires_sandbox")
_MIN_SIMILARITY = 0.75
_MIN_SIMILARITY_BY_NAME_ALONE = 0.8
_REWARD_ARGUMENTS = ("reply", "final_text", "messages")


class RewardMethod:
    """Binds the arguments of an environment class's `reward` by parameter name.

    A first parameter with an undocumented name receives `reply`. An unsupported signature raises InputError.
    """

    def __init__(self, cls: type, environment_name: str) -> None:
        method = getattr(cls, "reward", None)
        parameters = _get_call_parameters(cls, "reward") if callable(method) else []
        self._sources: list[tuple[inspect.Parameter, str]] = []
        has_reply = any(parameter.name in ("reply", "final_text") for parameter in parameters)
        is_valid = bool(parameters)
        for parameter in parameters:
            is_field = parameter.name in (*ROW_NAMES, *PROMPT_NAMES) or is_answer_name(parameter.name)
            if parameter.name in _REWARD_ARGUMENTS:
                self._sources.append((parameter, parameter.name))
            elif parameter is parameters[0] and not has_reply and _is_reply_candidate(method, parameter):
                reject_misspelled_final_text([parameter.name], environment_name)
                self._sources.append((parameter, "reply"))
            elif parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                is_valid &= parameter.default is not parameter.empty and not (is_field and parameter.default is None)
        if not is_valid or not self._sources:
            raise InputError(
                f"env '{environment_name}' needs a method reward(self, reply), which may also name final_text and "
                "messages. The task goes to __init__(self, task)."
            )
        self._first_parameter = parameters[0]

    def bind_arguments(
        self, reply_type: type[str], reply: str, messages: Sequence[Message]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Return the positional and keyword arguments of `reward`, with text converted to `reply_type`."""
        positional: list[Any] = []
        keywords: dict[str, Any] = {}
        for parameter, source in self._sources:
            if source == "messages":
                value: Any = [dict(message) for message in messages]
            else:
                value = reply_type(get_final_text(reply) if source == "final_text" else reply)
            is_first = parameter is self._first_parameter and parameter.kind != parameter.KEYWORD_ONLY
            if is_first or parameter.kind == parameter.POSITIONAL_ONLY:
                positional.append(value)
            else:
                keywords[parameter.name] = value
        return positional, keywords


def check_hooks(cls: Any, environment_name: str) -> None:
    """Raise InputError if a hook of `cls` is misspelled, or has a parameter that would receive the wrong argument."""
    label = f"env '{environment_name}'"
    _check_spelling(cls, label)
    for hook, expected_signature in _STATIC_HOOKS.items():
        if hasattr(cls, hook) and not _is_static_method(cls, hook):
            raise InputError(
                f"{label} should have {expected_signature} as a @staticmethod, since it is called without an instance."
            )
    for hook in ("__init__", "prepare"):
        if get_member_function(getattr(cls, hook, None)) and (parameters := _get_call_parameters(cls, hook)):
            name = parameters[0].name
            type_name = get_type_name(getattr(cls, hook), parameters[0])
            is_field = type_name != "dict" and (is_answer_name(name) or name in ("prompt", "seed"))
            if is_field or type_name in SCALAR_TYPES:
                raise InputError(
                    f"{label}: the first parameter of {hook}, '{name}', would get the whole row. Name it `task`, and "
                    "read the fields from it."
                )
    if get_member_function(getattr(cls, "respond", None)) and "final_text" in get_named_parameters(cls.respond):
        raise InputError(f"{label} should have respond(self, reply). Only reward can take final_text.")
    if not inspect.isfunction(getattr(cls, "agent", None)):
        _check_tool_hooks(cls, label)
    else:
        if not _accepts_base_url(cls):
            raise InputError(f"{label} should have agent(self, base_url), or agent(self, base_url, messages).")
        if hasattr(cls, "respond"):
            raise InputError(f"{label} has both agent and respond. An agent takes every turn, so remove one.")


def check_mcp_servers(cls: Any, environment_name: str) -> bool:
    """Return whether `cls` defines `mcp_servers`, or assigns it in a method.

    Raise InputError if the class attribute is invalid or misspelled, or if the MCP SDK is not installed.
    """
    methods = [member for base in cls.__mro__ for member in vars(base).values() if inspect.isfunction(member)]
    is_assigned = any("mcp_servers" in find_assigned_attributes(method) for method in methods)
    if not (is_assigned or hasattr(cls, "mcp_servers")):
        for name in ("mcpServers", "mcp_server"):
            if isinstance(getattr(cls, name, None), dict) and name not in find_used_members(cls):
                raise InputError(f"env '{environment_name}' has '{name}', which is unused. Did you mean 'mcp_servers'?")
        return False
    from rollforge.envs.mcp_config import parse_mcp_servers

    servers = getattr(cls, "mcp_servers", None)
    if callable(servers):
        raise InputError(f"env '{environment_name}' should have mcp_servers as an attribute or a property.")
    if servers and not inspect.isdatadescriptor(servers) and not get_member_function(servers):
        with add_error_location(f"env '{environment_name}'"):
            if parse_mcp_servers(servers):
                require_extra("mcp_servers", "mcp")
    return True


def _check_tool_hooks(cls: Any, label: str) -> None:
    """Raise InputError if `list_tools` or `call_tool` has the wrong parameters, or if only the first is defined."""
    if hasattr(cls, "list_tools") and not hasattr(cls, "call_tool"):
        raise InputError(f"{label} has list_tools, so it needs call_tool(self, name, arguments) to run those tools.")
    for hook, parameter_names in (("list_tools", []), ("call_tool", ["name", "arguments"])):
        if not hasattr(cls, hook):
            continue
        try:
            inspect.Signature(_get_call_parameters(cls, hook)).bind(*parameter_names)
        except TypeError:
            raise InputError(f"{label} should have {hook}({', '.join(['self', *parameter_names])}).") from None


def _check_spelling(cls: type, label: str) -> None:
    """Raise InputError if a member of `cls` resembles a hook in name and signature, and its class lacks that hook."""
    for base in cls.__mro__[:-1]:
        for name, member in vars(base).items():
            if name.startswith("_") or name in _HOOK_NAMES or name in _FLAG_NAMES:
                continue
            if isinstance(member, bool):
                intended_names = get_close_matches(name.lower(), _FLAG_NAMES, cutoff=_MIN_SIMILARITY)
            elif callable(method := getattr(cls, name, None)) and get_member_function(method):
                intended_names = [hook for hook in _HOOK_NAMES if _is_similar_to_hook(cls, name, hook)]
            else:
                continue
            subclasses = cls.__mro__[: cls.__mro__.index(base) + 1]
            for intended_name in intended_names:
                is_defined = any(intended_name in vars(subclass) for subclass in subclasses)
                if not is_defined and name not in find_used_members(cls):
                    raise InputError(
                        f"{label} has '{name}', which is not a hook. Did you mean '{intended_name}'? If not, give it "
                        "a name that is less similar."
                    )


def _is_similar_to_hook(cls: type, name: str, hook: str) -> bool:
    """Return whether the method `name` looks like a misspelling of `hook`.

    Signatures are compared as well as names, since `restart`, `clone` and `task` are valid tool names.
    """
    method = getattr(cls, name)
    parameter_names = list(get_named_parameters(method))
    parameter_names = parameter_names[1:] if parameter_names[:1] == ["self"] else parameter_names
    first_name = next(iter(parameter_names), None)
    similarity = SequenceMatcher(None, name.lower(), hook).ratio()
    is_similar = similarity >= _MIN_SIMILARITY or sorted(name.lower()) == sorted(hook)
    is_related = is_similar or hook.removesuffix("s") in name.lower()
    return_type = str(get_signature(method).return_annotation).lower()
    is_unannotated = return_type == str(inspect.Signature.empty)
    match hook:
        case "tasks":
            return (is_similar and _is_static_method(cls, name)) or (is_related and first_name == "split")
        case "prepare":
            return (is_similar and _is_static_method(cls, name)) or (is_related and first_name in ROW_NAMES)
        case "respond" | "reward":
            is_text = first_name in _REWARD_ARGUMENTS
            is_near_match = similarity >= _MIN_SIMILARITY_BY_NAME_ALONE and len(parameter_names) == 1
            return (is_related and is_text) or is_near_match
        case "agent":
            return is_related and first_name == "base_url"
        case "examples":
            return is_similar and first_name is None and (is_unannotated or "dict" in return_type)
    is_variant = (is_similar and name != "restart") or name in _HOOK_SYNONYMS[hook]
    return is_variant and first_name is None and (is_unannotated or return_type == "none")


def _is_reply_candidate(method: Any, parameter: inspect.Parameter) -> bool:
    """Return whether the name and annotation of `parameter` allow it to receive the completion text."""
    if parameter.kind == parameter.VAR_KEYWORD or parameter.name in (*ROW_NAMES, *PROMPT_NAMES):
        return False
    return get_type_name(method, parameter) not in ("dict", "list", "int", "float", "bool")


def _accepts_base_url(cls: Any) -> bool:
    arguments = ["base_url"] if _is_static_method(cls, "agent") else ["self", "base_url"]
    keywords: dict[str, Any] = {"messages": []} if "messages" in get_named_parameters(cls.agent) else {}
    try:
        get_signature(cls.agent).bind(*arguments, **keywords)
    except TypeError:
        return False
    return True


def _get_call_parameters(cls: type, name: str) -> list[inspect.Parameter]:
    """Return a method's parameters without `self`."""
    parameters = list(get_signature(getattr(cls, name)).parameters.values())
    has_self = (
        not _is_static_method(cls, name) and parameters and parameters[0].kind != inspect.Parameter.VAR_POSITIONAL
    )
    return parameters[1:] if has_self else parameters


def _is_static_method(cls: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(cls, name, None), staticmethod | classmethod)
