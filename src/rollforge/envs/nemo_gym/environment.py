"""The environment `nemo_gym:NAME`: a NeMo Gym resources server that starts and stops with the run."""

import weakref
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, ValidationError

from rollforge.config.rollout import EnvEntry, EnvSettings
from rollforge.data.rows import read_fields
from rollforge.envs.nemo_gym.launch import launch_server
from rollforge.envs.nemo_gym.server_host import LoadError
from rollforge.envs.remote.nemo_gym import NemoGymEnvironment
from rollforge.envs.remote.server_pool import ServerPool
from rollforge.errors import InputError
from rollforge.openai_api.transport import read_api_key
from rollforge.types import Row, Split
from rollforge.utils.network import validate_url
from rollforge.utils.secrets import register_secret


class _Arguments(BaseModel):
    """The keys of `env_args` that a loaded server accepts."""

    model_config = ConfigDict(extra="forbid")

    python: str | None = None
    config: str | None = None
    overrides: dict[str, Any] = {}
    judge_base_url: str | None = None
    judge_model: str | None = None
    judge_api_key_env: str | None = None


class LoadedNemoGymServer(NemoGymEnvironment):
    """Runs the resources server `server_name` until this object is garbage collected or the process ends."""

    argument_names = frozenset(_Arguments.model_fields)

    def __init__(self, server_name: str, entry: EnvEntry, settings: EnvSettings) -> None:
        shared_arguments = {name: value for name, value in settings.env_args.items() if name in self.argument_names}
        try:
            arguments = _parse_arguments(shared_arguments | entry.args)
            request = {
                "name": server_name,
                "config": arguments.config,
                "overrides": arguments.overrides,
                "judge": _build_judge_config(arguments),
            }
            description, stop_server = launch_server(request, arguments.python)
        except LoadError as error:
            raise InputError(f"env '{entry.env}' cannot be loaded. {error}") from None
        weakref.finalize(self, stop_server)
        register_secret(description["secret"])  # it is part of the URL, which error messages contain
        pool = ServerPool(description["url"], settings.env_timeout)
        super().__init__(pool, description["is_step_based"], entry.name or server_name)
        self.is_interactive = description["is_interactive"]
        self.max_turns = description["max_turns"]
        self._example_path = Path(description["example_path"])
        self._fingerprint: str = description["fingerprint"]

    def list_builtin_rows(self, split: Split) -> list[Row]:
        """Return the server's example rows, which are the same for both splits."""
        if not self._example_path.is_file():
            return []
        return [row for _, row in read_fields(str(self._example_path), {}, self.name, None)]

    def compute_fingerprint(self, was_named: bool) -> str:
        """Return the digest of NeMo Gym's version, and of the server's source files and settings."""
        return self._fingerprint


def _parse_arguments(values: Mapping[str, Any]) -> _Arguments:
    try:
        return _Arguments.model_validate(values)
    except ValidationError as error:
        detail = error.errors()[0]
        raise LoadError(
            f"Its argument '{detail['loc'][0]}' is invalid: {detail['msg']}. It takes: "
            f"{', '.join(_Arguments.model_fields)}."
        ) from None


def _build_judge_config(arguments: _Arguments) -> dict[str, str] | None:
    """Return the settings of the model server that proxies the judge, or None if no judge is configured."""
    if not (arguments.judge_base_url or arguments.judge_model):
        return None
    if not (arguments.judge_base_url and arguments.judge_model):
        raise LoadError("A judge needs both judge_base_url and judge_model in env_args.")
    try:
        base_url = str(validate_url(arguments.judge_base_url))
    except ValueError as error:
        raise LoadError(f"judge_base_url is invalid: {error}.") from None
    api_key = read_api_key(base_url, arguments.judge_api_key_env)
    return {"base_url": base_url, "model": arguments.judge_model, "api_key": api_key or "unused"}
