"""The setting that names environment variables to forward to Ray workers. Only the names are ever stored."""

import os
import re
from collections.abc import Iterable
from typing import Annotated

from pydantic import BeforeValidator

from rollforge.config.base import MutableOnResume, Settings, define_setting, ensure_list
from rollforge.errors import InputError


def _validate_names(value: object) -> object:
    """Return `value` as a list. Raise InputError, without quoting the entry, if one is not a variable's name."""
    names = ensure_list(value)
    for name in names if isinstance(names, list | tuple) else []:
        if not (isinstance(name, str) and re.fullmatch(r"[A-Za-z_][A-Za-z0-9_]*", name)):
            raise InputError("forward_env takes a variable's name, such as HF_TOKEN, without a value. Export it first.")
        if name == "CUDA_VISIBLE_DEVICES":
            raise InputError("forward_env cannot have CUDA_VISIBLE_DEVICES, because Ray assigns each worker's GPUs.")
    return names


class ForwardedEnvSettings(Settings):
    """The environment variables that workers receive from this process."""

    forward_env: Annotated[list[str], BeforeValidator(_validate_names), MutableOnResume] = define_setting(
        [], "The name of an environment variable to set on every Ray worker. Repeat the flag for several."
    )


def read_forwarded_env(names: Iterable[str]) -> dict[str, str]:
    """Return the values of the environment variables `names`. Raise InputError if one is not set."""
    try:
        return {name: os.environ[name] for name in names}
    except KeyError as error:
        raise InputError(f"forward_env has {error.args[0]}, but that environment variable is not set.") from None
