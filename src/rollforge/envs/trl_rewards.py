"""Adapts TRL-style reward functions, which take lists as keyword arguments and return a list, to an environment."""

import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence, Sized
from contextlib import suppress
from typing import Any, cast

from rollforge.data.fields import format_field_names
from rollforge.envs.group_reward import unwrap_single_result
from rollforge.envs.signatures import get_signature
from rollforge.errors import InputError, RewardError
from rollforge.types import Row

_BATCH_ARGUMENT_NAMES = ("prompts", "completions")


def is_trl_reward(function: Any) -> bool:
    """Return whether `function` is a TRL-style reward function: a non-class with a `completions` parameter."""
    with suppress(TypeError, ValueError):  # it has no signature
        return not inspect.isclass(function) and "completions" in get_signature(function).parameters
    return False


def trl_rewards(*functions: Callable[..., Any], weights: Sequence[float] | None = None) -> type:
    """Combine TRL-style reward functions into one environment, whose reward is their weighted sum.

    Each function is called once per group, with keyword arguments that are lists with one item per completion:
    `prompts`, `completions` and the fields of the task's row. A completion is a string if the prompt is a string, and
    otherwise a list of one assistant message. TRL's `completion_ids` and `trainer_state` are not passed.

    A function returns one reward per completion, and may be async. As in TRL, None or NaN omits that function's term
    from the sum. If every function omits a completion, that episode gets a reward error. Each weighted term is reported
    under the function's name; duplicate names get the function's one-based position as a suffix.

    Args:
        *functions: One or more reward functions, such as `def accuracy(completions, answer, **kwargs)`.
        weights: One weight per function, like TRL's `reward_weights`. The default is 1.0 for each.

    Returns:
        An environment class, to pass as `env` to `rollforge.train`, `rollforge.evaluate` or `rollforge.score`.

    Raises:
        InputError: `functions` is empty or contains a non-callable, or `weights` has a different length. The
            environment raises it later, when tasks are loaded, if a row lacks a field that a function requires.

    Example:
        >>> def brevity(completions, **kwargs):
        ...     return [-len(completion) for completion in completions]
        >>> env = rollforge.trl_rewards(brevity, weights=[0.001])
    """
    function_weights = [1.0] * len(functions) if weights is None else list(weights)
    if not functions or not all(map(callable, functions)) or len(function_weights) != len(functions):
        raise InputError("Call trl_rewards(first, second, weights=[1, 0.5]) with callables, and a weight for each one.")
    names = [_get_function_name(function) for function in functions]
    names = [name if names.count(name) == 1 else f"{name}_{index}" for index, name in enumerate(names, 1)]
    parameters = [list(get_signature(function).parameters.values()) for function in functions]

    def apply_weights(results: Sequence[Any], completion_count: int) -> list[dict[str, Any] | RewardError]:
        """Return each completion's weighted named rewards, from one list of results for each function."""
        named_rewards: list[dict[str, Any]] = [{} for _ in range(completion_count)]
        for name, weight, values in zip(names, function_weights, results, strict=True):
            if not isinstance(values, Sized) or len(values) != completion_count:
                raise ValueError(f"{name} should return a list of {completion_count} rewards, not {values!r:.200}")
            for rewards, value in zip(named_rewards, cast(Iterable[Any], values), strict=True):
                if value is not None and value == value:  # NaN counts as None, as in TRL
                    rewards[name] = weight * value
        message = f"On this completion, every reward function returned None: {', '.join(names)}"
        return [rewards or RewardError(message) for rewards in named_rewards]

    def call_functions(
        task: Row,
        replies: Sequence[str],
        conversations: Sequence[Sequence[Row]],
        postprocess: Callable[[list[Any]], Any],
    ) -> Any:
        """Call every function, and return the postprocessed weighted results (an awaitable if any is async)."""
        prompts = [task.get("prompt", list(messages[:-1])) for messages in conversations]
        completions = [
            reply if isinstance(prompt, str) else [{**messages[-1], "content": reply}]
            for prompt, reply, messages in zip(prompts, replies, conversations, strict=True)
        ]
        batch_arguments = {"prompts": prompts, "completions": completions}
        results = [
            function(**_build_keywords(function_parameters, task, batch_arguments))
            for function, function_parameters in zip(functions, parameters, strict=True)
        ]

        async def await_results() -> Any:
            values = [await result if inspect.isawaitable(result) else result for result in results]
            return postprocess(apply_weights(values, len(replies)))

        if any(map(inspect.isawaitable, results)):
            return await_results()
        return postprocess(apply_weights(results, len(replies)))

    class Rewards:
        def __init__(self, task: Row) -> None:
            self._task = task

        @staticmethod
        def prepare(row: Row) -> None:
            for name, function_parameters in zip(names, parameters, strict=True):
                for parameter in filter(_is_required_parameter, function_parameters):
                    if parameter.name not in _BATCH_ARGUMENT_NAMES and parameter.name not in row:
                        raise InputError(
                            f"{name} needs '{parameter.name}', but it gets only prompts, completions and the row's "
                            f"fields ({format_field_names(row)})."
                        )

        def reward(self, reply: str, messages: list[Row]) -> Any:
            return call_functions(self._task, [reply], [messages], unwrap_single_result)

        def _reward_group(self, replies: Sequence[str], conversations: Sequence[Sequence[Row]]) -> Any:
            return call_functions(self._task, replies, conversations, list)

    # The functions become members of a class in the user's module, so that the resume fingerprint covers them.
    members = {f"_part_{index}": staticmethod(function) for index, function in enumerate(functions)}
    Rewards._reward_group.__qualname__ = Rewards.reward.__qualname__ = ", ".join(names)  # for the timeout error
    hooks = {name: vars(Rewards)[name] for name in ("__init__", "prepare", "reward", "_reward_group")}
    module = getattr(functions[0], "__module__", None) or "__main__"
    return type("trl_rewards", (), hooks | members | {"__module__": module})


def _get_function_name(function: Callable[..., Any]) -> str:
    """Return the name of `function`, of the function that a partial wraps, or of a callable object's class."""
    return getattr(getattr(function, "func", function), "__name__", type(function).__name__)


def _is_required_parameter(parameter: inspect.Parameter) -> bool:
    is_variadic = parameter.kind in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    return parameter.default is parameter.empty and not is_variadic


def _build_keywords(
    parameters: Sequence[inspect.Parameter], task: Row, batch_arguments: Mapping[str, list[Any]]
) -> dict[str, list[Any]]:
    """Return one list for each keyword that the function takes, with an item for each completion."""
    declared_names = [parameter.name for parameter in parameters if parameter.kind != parameter.VAR_KEYWORD]
    extra_names = (
        [*batch_arguments, *(name for name in task if name != "prompt")]
        if len(declared_names) < len(parameters)
        else []
    )
    return {
        name: list(batch_arguments[name])
        if name in batch_arguments
        else [task[name]] * len(batch_arguments["completions"])
        for name in [*declared_names, *extra_names]
        if name in batch_arguments or name in task
    }
