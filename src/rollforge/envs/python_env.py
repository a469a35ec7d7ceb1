"""An in-process environment: lists tasks and opens one session per episode. See docs/environments.md."""

import copy
import inspect
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from typing import Any

from rollforge.config.rollout import EnvSettings
from rollforge.data.answers import make_answers_comparable, select_completion_type
from rollforge.data.fields import Fields
from rollforge.data.row_images import call_with_loaded_images, load_row_images
from rollforge.envs.base import Environment
from rollforge.envs.executor import HookExecutor
from rollforge.envs.hooks import RewardMethod, check_hooks, check_mcp_servers
from rollforge.envs.reward_function import make_environment_class
from rollforge.envs.session import PythonSession, RewardBinder
from rollforge.envs.signatures import get_named_parameters, get_signature
from rollforge.envs.tools import collect_tools
from rollforge.errors import EpisodeError, InputError, suggest_closest_name
from rollforge.types import Message, Row, Split, Task
from rollforge.user_code.fingerprint import compute_code_fingerprint
from rollforge.utils.secrets import register_secrets
from rollforge.utils.seeds import derive_seed

_CONFIGURABLE_HOOKS = ("__init__", "tasks", "prepare")
_SELF_TIMED_TIMEOUT_SECONDS = 86_400  # replaces env_timeout for a class with `keeps_its_own_time`


class PythonEnvironment(Environment):
    """Wraps a user's environment class or reward function.

    `__init__`, `tasks` and `prepare` receive each key of `arguments` that matches a parameter's name. They also receive
    `seed` and `settings` if they have parameters with those names.
    """

    def __init__(self, source: Any, name: str, arguments: Mapping[str, Any], settings: EnvSettings) -> None:
        self.name = name
        self._seed = settings.seed
        register_secrets(arguments)  # a worker receives its settings already validated
        self.cls: Any = make_environment_class(source, name)
        check_hooks(self.cls, name)
        self._reward_method = RewardMethod(self.cls, name)
        if getattr(self.cls, "requires_sandbox", False):
            from rollforge.sandbox.bubblewrap import require_sandbox

            require_sandbox()
        is_self_timed = getattr(self.cls, "keeps_its_own_time", False)
        self._timeout_seconds = _SELF_TIMED_TIMEOUT_SECONDS if is_self_timed else settings.env_timeout
        self.source = source
        self._is_builtin = inspect.isclass(source) and source.__module__.startswith("rollforge.envs.")
        self.has_agent = inspect.isfunction(getattr(self.cls, "agent", None))
        self._tools = {} if self.has_agent else collect_tools(self.cls)  # an agent declares its own tools
        self.scores_groups = hasattr(self.cls, "_reward_group")  # as `trl_rewards` defines it
        self.tool_schemas = [tool.schema for tool in self._tools.values()]
        self.has_prepare_hook = hasattr(self.cls, "prepare")
        self.has_respond_hook = hasattr(self.cls, "respond")
        self._has_mcp_servers = not self.has_agent and check_mcp_servers(self.cls, name)
        self.has_session_tools = self._has_mcp_servers or (not self.has_agent and hasattr(self.cls, "call_tool"))
        self.is_interactive = bool(self._tools) or self.has_session_tools or self.has_respond_hook or self.has_agent
        is_slow_by_default = self.has_agent or self._has_mcp_servers or _refers_to_sandbox(self.cls)
        self.has_slow_tools = self.is_interactive and bool(getattr(self.cls, "has_slow_tools", is_slow_by_default))
        turn_hook_names = [*self._tools, "call_tool", "respond"]
        turn_hooks = [getattr(self.cls, hook) for hook in turn_hook_names if hasattr(self.cls, hook)]
        if self.has_agent:
            turn_hooks.append(self.cls.agent)
        self._is_threaded = not all(map(inspect.iscoroutinefunction, turn_hooks))
        self._derives_task_seeds = "seed" not in arguments
        self._keywords_by_hook = self._bind_hook_arguments(arguments, settings)

    def list_builtin_rows(self, split: Split) -> list[Row]:
        """Return the rows of the class's `tasks`. If that has no parameter `split`, they are all for training."""
        if not hasattr(self.cls, "tasks"):
            return []
        parameters = get_named_parameters(self.cls.tasks)
        keywords = self._keywords_by_hook["tasks"] | ({"split": split} if "split" in parameters else {})
        for name, parameter in parameters.items():
            if name not in keywords and parameter.default is parameter.empty:
                raise InputError(
                    f"{self.name}.tasks takes '{name}', which env_args does not give. If it is for 'train' or "
                    "'held_out', name it `split`."
                )
        if "split" not in parameters and split != "train":
            return []
        positional = [
            keywords.pop(name, parameter.default)
            for name, parameter in parameters.items()
            if parameter.kind == parameter.POSITIONAL_ONLY
        ]
        try:
            rows: Iterable[Row] | None = self.cls.tasks(*positional, **keywords)
            return list(rows or ())
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self.name}.tasks({split!r}) raised {type(error).__name__}: {error}") from error

    def prepare(self, row: Row) -> Fields:
        """Return a copy of `row` after the `prepare` hook, which may add a prompt. An invalid row raises InputError."""
        row = Fields(row)  # a copy, which `prepare` may change
        if not self.has_prepare_hook:
            return row
        hook = partial(self.cls.prepare, **self._keywords_by_hook["prepare"])
        try:
            prepared = hook(row) if self._is_builtin else call_with_loaded_images(hook, row)
        except InputError:
            raise
        except Exception as error:
            raise InputError(f"{self.name} cannot use this row: {type(error).__name__}: {error}") from error
        return row if prepared is None or prepared is row else Fields(prepared)

    def compute_fingerprint(self, was_named: bool) -> str:
        """Return the digest of the user's code, or "" for a built-in environment."""
        return compute_code_fingerprint(self.source, was_named)

    @asynccontextmanager
    async def open_session(self, task: Task) -> AsyncIterator[PythonSession]:
        """Instantiate the environment for one episode of `task`, and yield its session.

        The session is always closed. If both the episode and the cleanup fail, the episode's exception propagates.
        """
        # A copy, so that an episode that changes its task cannot change the next one's.
        constructor_arguments = [copy.deepcopy(task.row)] if self.cls.__init__ is not object.__init__ else []
        reply_type: type[str] = str
        if constructor_arguments and not self._is_builtin:
            constructor_arguments[0] = load_row_images(constructor_arguments[0])
            # With tools or turns, a field such as `target` is more likely state than an answer to compare with text.
            make_answers_comparable(constructor_arguments[0], include_ambiguous=not self.is_interactive)
            # A TRL function may dispatch on the exact type of a completion, which is either text or messages.
            reply_type = select_completion_type(constructor_arguments[0], include_unnamed=not self.scores_groups)
        executor = HookExecutor(self._timeout_seconds, threaded=self._is_threaded, trusted=self._is_builtin)
        bind_reward: RewardBinder = partial(self._reward_method.bind_arguments, reply_type)
        if self._is_builtin:
            bind_reward = partial(_bind_with_prefill, bind_reward, task.messages)
        session = self._create_session(executor, bind_reward)
        keywords = self._keywords_by_hook["__init__"]
        if "seed" in keywords and self._derives_task_seeds:  # one seed per task, since a group's episodes are compared
            keywords = keywords | {"seed": derive_seed(self._seed, task.id) % 2**32}
        try:
            await session.open_episode(
                partial(self.cls, *constructor_arguments, **keywords),
                task.row,
                is_wrapper=not inspect.isclass(self.source),
            )
            if self.has_session_tools:
                await session.load_tools(self._has_mcp_servers)
            yield session
        except BaseException:
            with suppress(EpisodeError):
                await session.close()
            raise
        await session.close()

    def _create_session(self, executor: HookExecutor, bind_reward: RewardBinder) -> PythonSession:
        if not self.has_agent:
            return PythonSession(self._tools, executor, bind_reward)
        from rollforge.envs.agent_session import AgentSession  # imported lazily, since it imports aiohttp

        return AgentSession(executor, bind_reward)

    def _bind_hook_arguments(self, arguments: Mapping[str, Any], settings: EnvSettings) -> dict[str, dict[str, Any]]:
        """Return the keyword arguments of each configurable hook. Raise InputError for an unknown or invalid one."""
        defaults = {"seed": settings.seed, "settings": settings}
        names_by_hook = {
            hook: list(get_named_parameters(getattr(self.cls, hook))) if hasattr(self.cls, hook) else []
            for hook in _CONFIGURABLE_HOOKS
        }
        # What remains after the parameters for the instance, the row and the split comes from `arguments`.
        names_by_hook["__init__"] = names_by_hook["__init__"][2:]
        names_by_hook["prepare"] = names_by_hook["prepare"][1:]
        names_by_hook["tasks"] = [name for name in names_by_hook["tasks"] if name != "split"]
        accepted_names = {name for names in names_by_hook.values() for name in names}
        self.argument_names = accepted_names
        # In a mixture, a key of `env_args` may belong to another environment.
        shared_names = set(settings.env_args) if len(settings.env) > 1 else set()
        if unknown_names := arguments.keys() - accepted_names - shared_names:
            name = next(iter(unknown_names))
            accepted_text = ", ".join(sorted(accepted_names - defaults.keys())) or "none"
            raise InputError(
                f"env '{self.name}' has no argument '{name}' (it takes: {accepted_text})."
                f"{suggest_closest_name(name, accepted_names)}"
            )
        for hook in _CONFIGURABLE_HOOKS:
            if not names_by_hook[hook]:
                continue
            for name, parameter in get_signature(getattr(self.cls, hook)).parameters.items():
                is_flag = isinstance(parameter.default, bool) or parameter.annotation in (bool, "bool")
                if is_flag and isinstance(text := arguments.get(name), str):  # the string "no" is truthy
                    raise InputError(f"env '{self.name}' takes '{name}' as true or false, but got the string {text!r}.")
        values = {**defaults, **arguments}
        keywords = {
            hook: {name: values[name] for name in names if name in values} for hook, names in names_by_hook.items()
        }
        try:
            if self.cls.__init__ is not object.__init__:
                get_signature(self.cls).bind({}, **keywords["__init__"])
        except TypeError as error:
            raise InputError(
                f"env '{self.name}' is instantiated as {self.cls.__name__}(task, **env_args), but: {error}."
            ) from None
        return keywords


def _bind_with_prefill(
    bind_reward: RewardBinder, prompt: Sequence[Message], reply: str, messages: Sequence[Message]
) -> tuple[list[Any], dict[str, Any]]:
    """Call `bind_reward` with the prefill of `prompt`, which may open a box or code block, prepended to `reply`."""
    continues_prefill = prompt and prompt[-1]["role"] == "assistant" and len(messages) == len(prompt) + 1
    return bind_reward(prompt[-1]["content"] + reply if continues_prefill else reply, messages)


def _refers_to_sandbox(cls: type) -> bool:
    """Return whether the code of one of the methods of `cls` contains the name `Sandbox`."""
    methods = [value for base in cls.__mro__ for value in vars(base).values() if inspect.isfunction(value)]
    return any("Sandbox" in method.__code__.co_names for method in methods)
