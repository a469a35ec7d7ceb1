"""Creates and pools instances of the Gymnasium environment that the `env` setting names."""

import copy
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import gymnasium
from gymnasium.wrappers import TimeLimit

from rollforge.config.offline_rl import GYMNASIUM_PREFIX, SimulatorSettings
from rollforge.envs.registry import resolve_code_reference
from rollforge.errors import InputError, add_error_location
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.spaces import require_supported_spaces
from rollforge.user_code.fingerprint import compute_code_fingerprint
from rollforge.user_code.input_fingerprints import fingerprint_inputs

Env = gymnasium.Env[Any, Any]

_DEFAULT_MAX_EPISODE_STEPS = 100_000  # for an environment without a time limit, where an episode may never end


class Simulator:
    """A pool of instances of one environment, and the `EnvSpec` that describes them."""

    def __init__(self, settings: SimulatorSettings) -> None:
        self._settings = settings
        source = settings.env
        self.name = (
            source.removeprefix(GYMNASIUM_PREFIX)
            if isinstance(source, str)
            else str(getattr(source, "__name__", "env"))
        )
        is_registered = isinstance(source, str) and source.startswith(GYMNASIUM_PREFIX) and ".py:" not in source
        self._env_factory: Callable[..., Any] | None = None
        if not is_registered:
            self._env_factory = resolve_code_reference(self.name if isinstance(source, str) else source, "env")
        self.fingerprint = (
            compute_code_fingerprint(self._env_factory, isinstance(source, str)) if self._env_factory else ""
        )
        first_env = self._create_env()
        self._idle_envs = [first_env]
        self._open_env_ids = {id(first_env.unwrapped)}
        self._is_singleton = False
        with add_error_location(f"env {self.name}"):
            require_supported_spaces(first_env.observation_space, first_env.action_space)
        limit = first_env.get_wrapper_attr("_max_episode_steps")
        self.env_spec = EnvSpec(
            "env",
            first_env.observation_space,
            first_env.action_space,
            None if limit == _DEFAULT_MAX_EPISODE_STEPS else limit,
        )

    def fingerprint_inputs(self) -> dict[str, str]:
        """Return digests of the files and values that the environment's code and arguments refer to."""
        sources = [(self._env_factory, isinstance(self._settings.env, str))] if self._env_factory else []
        return fingerprint_inputs(sources, [self._settings.env_args])

    def acquire(self) -> Env | None:
        """Return an idle or new environment, or None if only one instance can exist and it is in use."""
        if self._idle_envs:
            return self._idle_envs.pop()
        if self._is_singleton and self._open_env_ids:
            return None
        try:
            env = self._create_env()
        except InputError:
            if not self._open_env_ids:
                raise
            env = None
        if env is None or id(env.unwrapped) in self._open_env_ids:
            self._is_singleton = True
            return None
        self._open_env_ids.add(id(env.unwrapped))
        return env

    def release(self, env: Env) -> None:
        """Return `env` to the pool for reuse."""
        self._idle_envs.append(env)

    def discard(self, env: Env) -> None:
        """Close `env` and remove it from the pool, ignoring any error."""
        self._open_env_ids.discard(id(env.unwrapped))
        with suppress(Exception):  # it may have just crashed
            env.close()

    def close(self) -> None:
        """Close every idle environment."""
        while self._idle_envs:
            self.discard(self._idle_envs.pop())

    def _create_env(self) -> Env:
        """Create an environment with a time limit. Raise InputError if that fails."""
        arguments = copy.deepcopy(self._settings.env_args)
        limit = self._settings.max_episode_steps
        try:
            if self._env_factory:
                env = self._env_factory(**arguments)
            else:
                env = gymnasium.make(
                    self.name, **{"max_episode_steps": limit, "disable_env_checker": True, **arguments}
                )
        except Exception as error:  # the user's code, or a simulator that is not installed
            raise InputError(f"env {self.name} could not be made: {type(error).__name__}: {error}") from error
        if not isinstance(env, gymnasium.Env) or not all(
            hasattr(env, f"{name}_space") for name in ("observation", "action")
        ):
            raise InputError(
                f"env {self.name} should give a gymnasium.Env with an observation_space and an action_space."
            )
        has_limit = env.has_wrapper_attr("_max_episode_steps")
        return (
            TimeLimit(env, limit or _DEFAULT_MAX_EPISODE_STEPS)
            if not has_limit or (limit and self._env_factory)
            else env
        )
