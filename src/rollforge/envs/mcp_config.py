"""Parses an environment's `mcp_servers`, which has the `mcpServers` format of MCP clients' configuration files."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator

from rollforge.errors import InputError, suggest_closest_name
from rollforge.utils.secrets import register_secrets

_VARIABLE_REFERENCE = re.compile(r"\$\{(?:env:)?(?P<name>\w+)(?::-(?P<default>[^}]*))?\}")


class McpServerConfig(BaseModel):
    """How to start a stdio server, or how to reach a Streamable HTTP server."""

    model_config = ConfigDict(extra="forbid", frozen=True, coerce_numbers_to_str=True)

    transport: Literal["stdio", "http", "streamable-http", "streamable_http", "streamableHttp"] | None = Field(
        None, validation_alias=AliasChoices("type", "transport")
    )
    command: str | Path | None = None
    args: list[str | Path] = []
    env: dict[str, str | Path] = {}
    cwd: str | Path | None = None
    url: str | None = Field(None, pattern="^https?://")
    headers: dict[str, str] = {}
    disabled: bool = False
    tools: list[str] | None = None  # the tools to offer; None offers all
    tool_prefix: str = ""
    shared: bool = False  # one connection for all the episodes of a process

    @field_validator("env", "headers")
    @classmethod
    def _expand_variables(cls, values: Mapping[str, Any]) -> dict[str, str]:
        expanded = {name: _VARIABLE_REFERENCE.sub(_read_variable, str(value)) for name, value in values.items()}
        return register_secrets(expanded)

    @model_validator(mode="after")
    def _check_transport(self) -> Self:
        is_stdio = self.command is not None
        if is_stdio == (self.url is not None) or self.command == "":
            raise ValueError("it needs either a command or a url")
        if self.transport and is_stdio != (self.transport == "stdio"):
            raise ValueError(f"the type {self.transport} needs a {'url' if is_stdio else 'command'}")
        other_transport_fields = ["headers"] if is_stdio else ["args", "env", "cwd"]
        if unused_names := [name for name in other_transport_fields if getattr(self, name)]:
            raise ValueError(f"{unused_names[0]} does not apply to a server with a {'command' if is_stdio else 'url'}")
        return self


def parse_mcp_servers(servers: Any) -> dict[str, McpServerConfig]:
    """Return the enabled servers by name. Raise InputError if `servers` is invalid."""
    if isinstance(servers, Mapping) and "mcpServers" in servers:
        servers = servers["mcpServers"]
    if not isinstance(servers, Mapping) or not all(isinstance(server, Mapping) for server in servers.values()):
        raise InputError(
            'mcp_servers should map each server\'s name to its configuration, as in {"files": {"command": "npx", '
            '"args": [...]}, "search": {"url": "http://localhost:8000/mcp"}}.'
        )
    configs = {}
    for name, server in servers.items():
        if server.get("disabled") is True:
            continue
        try:
            configs[str(name)] = McpServerConfig.model_validate(server)
        except ValidationError as error:
            detail = error.errors()[0]
            location = ".".join(map(str, ["mcp_servers", name, *detail["loc"][:1]]))
            message = f"{detail['msg'].removeprefix('Value error, ')}."
            if detail["type"] == "extra_forbidden":
                hint = suggest_closest_name(str(detail["loc"][0]), McpServerConfig.model_fields) or " Remove it."
                message = f"unknown key.{hint}"
            raise InputError(f"{location}: {message}") from None
    return configs


def _read_variable(reference: re.Match[str]) -> str:
    value = os.environ.get(reference["name"], reference["default"])
    if value is None:
        raise ValueError(f"the environment variable {reference['name']} is not set")
    return str(value)
