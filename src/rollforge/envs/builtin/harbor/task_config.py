"""Parses a Harbor task's `task.toml`, and rejects the features that cannot be honoured."""

import re
import tomllib
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from rollforge.errors import InputError
from rollforge.utils.log import warn_once

type NetworkMode = Literal["public", "no-network", "allowlist"]
type _Seconds = Annotated[float, Field(gt=0, allow_inf_nan=False)]

_MEGABYTES_BY_UNIT = {"G": 1024, "M": 1, "K": 1 / 1024}
_UNSUPPORTED_KEYS = {
    "steps": "multi-step tasks",
    "gpus": "accelerators",
    "tpu": "accelerators",
    "mcp_servers": "a task's MCP servers",
    "skills_dir": "skills",
    "healthcheck": "background services",
    "collect": "collect hooks",
    "service": "Compose services",
    "exclude": "artifact filters",
}
_IGNORED_KEYS = {
    *("schema_version", "version", "task", "metadata", "source", "multi_step_reward_strategy"),
    *("build_timeout_sec", "cpus", "gpu_types", "allowed_hosts", "destination"),
}


class _Table(BaseModel):
    model_config = ConfigDict(extra="allow")

    @model_validator(mode="after")
    def _check_extra_keys(self) -> Self:
        for key, value in (self.model_extra or {}).items():
            if key in _UNSUPPORTED_KEYS and value and (key, value) != ("service", "main"):
                raise ValueError(f"it sets {key}, but {_UNSUPPORTED_KEYS[key]} are not supported")
            if key not in _UNSUPPORTED_KEYS and key not in _IGNORED_KEYS:
                warn_once(f"A task.toml has the unknown key '{key}', which is ignored.")
        return self


class EnvironmentTable(_Table):
    """`[environment]` or `[verifier.environment]`."""

    docker_image: str | None = None
    os: Literal["linux", "Linux"] = "linux"
    workdir: str | None = None
    memory_mb: int | None = None
    storage_mb: int | None = None
    env: dict[str, str] = {}
    network_mode: NetworkMode = "public"

    @model_validator(mode="before")
    @classmethod
    def _convert_legacy_keys(cls, table: Any) -> Any:
        if not isinstance(table, dict):
            return table
        table = dict(table)
        if table.pop("allow_internet", True) is False:
            table.setdefault("network_mode", "no-network")
        for name in ("memory", "storage"):
            if name not in table:
                continue
            if not (match := re.fullmatch(r"\s*(\d+\.?\d*)([GMK])\s*", str(table.pop(name)).upper())):
                raise ValueError(f"{name} should be a size such as '2G'")
            table.setdefault(f"{name}_mb", int(float(match[1]) * _MEGABYTES_BY_UNIT[match[2]]))
        return table


class _PhaseTable(_Table):
    user: str | int | None = None
    network_mode: NetworkMode | None = None

    @model_validator(mode="after")
    def _check_user(self) -> Self:
        if self.user not in (None, "root", 0, "0"):
            raise ValueError(f"it sets user to {self.user!r}, but commands cannot run as a specific user")
        return self


class _AgentTable(_PhaseTable):
    timeout_sec: _Seconds | None = None


class _VerifierTable(_PhaseTable):
    timeout_sec: _Seconds = 600
    env: dict[str, str] = {}
    environment_mode: Literal["shared", "separate"] | None = None
    environment: EnvironmentTable | None = None

    @property
    def is_separate(self) -> bool:
        """Whether the verifier receives only the artifacts."""
        return self.environment_mode == "separate" or self.environment is not None


class _SolutionTable(_Table):
    env: dict[str, str] = {}


class _ArtifactTable(_Table):
    source: str

    @model_validator(mode="before")
    @classmethod
    def _convert_path(cls, value: Any) -> Any:
        return {"source": value} if isinstance(value, str) else value


class TaskConfig(_Table):
    """The content of `task.toml`."""

    environment: EnvironmentTable = EnvironmentTable()
    agent: _AgentTable = _AgentTable()
    verifier: _VerifierTable = _VerifierTable()
    solution: _SolutionTable = _SolutionTable()
    artifacts: list[_ArtifactTable] = []


def parse_task_config(content: bytes) -> TaskConfig:
    """Parse the content of `task.toml`. Raise InputError if it is invalid or needs an unsupported feature."""
    try:
        return TaskConfig.model_validate(tomllib.loads(content.decode("utf-8-sig")))
    except ValidationError as error:
        first_error = error.errors()[0]
        location = ".".join(map(str, first_error["loc"])) or "top level"
        raise InputError(f"task.toml, {location}: {first_error['msg'].removeprefix('Value error, ')}.") from None
    except ValueError as error:
        raise InputError(f"task.toml is not valid TOML: {error}") from None
