"""Adapts a reward that takes all the completions of a group, as `final_texts` or `replies`, to an environment."""

import inspect
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

from rollforge.envs.signatures import get_named_parameters
from rollforge.envs.tools import collect_tools
from rollforge.errors import InputError, RewardError
from rollforge.types import Message, Row
from rollforge.utils.reasoning import get_final_text

_TEXT_LIST_NAMES = ("final_texts", "replies")
_ROW_NAMES = ("task", "row")
_INTERACTIVE_MEMBERS = ("respond", "agent", "call_tool", "mcp_servers")


def is_group_reward(source: Any) -> bool:
    """Return whether the function `source`, or the `reward` of the class `source`, takes a list of completions."""
    function: Any = getattr(source, "reward", None) if inspect.isclass(source) else source
    with suppress(TypeError, ValueError):  # it has no signature
        names = [name for name in get_named_parameters(function) if name not in ("self", "conversations", *_ROW_NAMES)]
        return bool(names) and names[0] in _TEXT_LIST_NAMES
    return False


def make_group_environment_class(source: Any, name: str) -> type:
    """Return a class with the hooks `_reward_group` and `reward`, which scores a group of one, that call `source`."""
    is_class = inspect.isclass(source)
    function = source.reward if is_class else source
    parameters = {key: value for key, value in get_named_parameters(function).items() if key != "self"}
    supported_names = (*_TEXT_LIST_NAMES, "conversations", *(() if is_class else _ROW_NAMES))
    for key, parameter in parameters.items():
        is_bound = key in supported_names and parameter.kind != parameter.POSITIONAL_ONLY
        if not is_bound and parameter.default is parameter.empty:
            raise InputError(
                f"env '{name}' scores a group, so its reward can take only these, by name: "
                f"{', '.join(supported_names)}. It takes '{key}'."
            )
    if is_class and "conversations" not in parameters and _is_interactive(source):
        raise InputError(
            f"env '{name}' scores a group on a new instance, which has none of the episodes' state. Have its reward "
            "take `conversations`, and read the turns and tool calls from them."
        )

    def call_reward(instance: Any, replies: Sequence[str], conversations: Sequence[Sequence[Message]]) -> Any:
        arguments: dict[str, Any] = {
            "replies": list(replies),
            "final_texts": [type(reply)(get_final_text(reply)) for reply in replies],
            "conversations": [[dict(message) for message in messages] for messages in conversations],
        }
        if not is_class:
            arguments |= dict.fromkeys(_ROW_NAMES, instance.task)
        reward = super(environment_class, instance).reward if is_class else source
        return reward(**{key: value for key, value in arguments.items() if key in parameters})

    def score_group(self: Any, replies: Sequence[str], conversations: Sequence[Sequence[Message]]) -> Any:
        return _map_result(call_reward(self, replies, conversations), lambda result: _parse_list(result, len(replies)))

    def score_single(self: Any, reply: str, messages: list[Message]) -> Any:
        return _map_result(score_group(self, [reply], [messages]), unwrap_single_result)

    for hook in (score_group, score_single):
        hook.__qualname__ = name  # for the timeout error
        if inspect.iscoroutinefunction(function):  # so that it is not first dispatched as a blocking call
            inspect.markcoroutinefunction(hook)
    members = {"reward": score_single, "_reward_group": score_group}
    environment_class: Any = type(name, (source if is_class else _TaskHolder,), members)
    return environment_class  # type: ignore[no-any-return]


def unwrap_single_result(results: list[Any]) -> Any:
    """Return the only item of `results`, or raise it if it is a RewardError."""
    (result,) = results
    if isinstance(result, RewardError):
        raise result
    return result


class _TaskHolder:
    """The base class of a group reward function's environment."""

    def __init__(self, task: Row) -> None:
        self.task = task


def _is_interactive(cls: type) -> bool:
    return any(hasattr(cls, member) for member in _INTERACTIVE_MEMBERS) or bool(collect_tools(cls))


def _parse_list(result: Any, completion_count: int) -> list[Any]:
    """Return `result` as a list. Raise ValueError unless it has one reward for each completion."""
    is_iterable = isinstance(result, Iterable) and not isinstance(result, str | Mapping)
    rewards = list(result) if is_iterable else []
    if len(rewards) != completion_count:
        raise ValueError(f"A group reward should be a list of {completion_count} rewards, not {reprlib.repr(result)}.")
    return rewards


def _map_result(result: Any, convert: Callable[[Any], Any]) -> Any:
    """Return `convert(result)` or, if `result` is awaitable, an awaitable of its converted value."""

    async def await_and_convert(awaitable: Awaitable[Any]) -> Any:
        return convert(await awaitable)

    return await_and_convert(result) if inspect.isawaitable(result) else convert(result)
