"""Selects the provider of a `Sandbox` by name."""

import pkgutil
import shutil
from functools import cache
from importlib import metadata

from rollforge.errors import InputError, suggest_closest_name
from rollforge.sandbox.config import SandboxConfig
from rollforge.sandbox.providers.base import SandboxProvider

ENTRY_POINT_GROUP = "rollforge.sandbox_providers"
_BUILTIN_PROVIDERS = {
    "bubblewrap": "rollforge.sandbox.providers.bubblewrap:BubblewrapProvider",
    "podman": "rollforge.sandbox.providers.container:PodmanProvider",
    "docker": "rollforge.sandbox.providers.container:DockerProvider",
    "apptainer": "rollforge.sandbox.providers.apptainer:ApptainerProvider",
}


def create_provider(name: str | None, config: SandboxConfig) -> SandboxProvider:
    """Return the provider `name` for one sandbox. None selects the default for `config`."""
    return _load_provider_class(name or _select_default_provider(config))(config)


def _select_default_provider(config: SandboxConfig) -> str:
    if not config.has_image:
        return "bubblewrap"
    if config.image and config.image.endswith(".sif"):
        return "apptainer"
    for name in ("podman", "docker", "apptainer"):
        if shutil.which(name):
            return name
    raise InputError("Sandbox: an image needs podman, docker or apptainer, and none of them is on PATH.")


@cache
def _load_provider_class(name: str) -> type[SandboxProvider]:
    if name in _BUILTIN_PROVIDERS:
        provider_class = pkgutil.resolve_name(_BUILTIN_PROVIDERS[name])
    else:
        entry_points = metadata.entry_points(group=ENTRY_POINT_GROUP)
        if name not in entry_points.names:
            names = [*_BUILTIN_PROVIDERS, *sorted(entry_points.names)]
            raise InputError(
                f"Sandbox: there is no provider {name!r}.{suggest_closest_name(name, names)} "
                f"Providers: {', '.join(names)}."
            )
        provider_class = entry_points[name].load()
    if not isinstance(provider_class, type) or not issubclass(provider_class, SandboxProvider):
        raise InputError(f"Sandbox: the provider {name!r} is {provider_class!r}, not a subclass of SandboxProvider.")
    return provider_class
