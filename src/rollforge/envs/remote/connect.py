"""Detects which protocol an environment server implements, and creates the matching client."""

from rollforge.config.rollout import EnvEntry, EnvSettings
from rollforge.envs.base import Environment
from rollforge.envs.remote.client import NATIVE_ROUTE_PREFIX, ServedEnvironment
from rollforge.envs.remote.nemo_gym import NemoGymEnvironment
from rollforge.envs.remote.nemo_gym_agent import NemoGymAgent
from rollforge.envs.remote.openenv import OpenEnvEnvironment
from rollforge.envs.remote.server_pool import ServerPool
from rollforge.errors import EpisodeError, InputError

_AGENT_RUN_TIMEOUT_SECONDS = (
    86_400  # for one /run request, which includes the generation time that env_timeout excludes
)


def connect_environment(urls: str, entry: EnvEntry, settings: EnvSettings) -> Environment:
    """Return a client for the comma-separated `urls`: servers of Rollforge or OpenEnv, or NeMo Gym's servers or agents.

    Raise InputError if the first server is unreachable or implements none of these protocols.
    """
    pool = ServerPool(urls, settings.env_timeout)
    if entry.args:
        raise InputError(f"env {urls} is a server, so its env_args must be passed to the command that starts it.")
    try:
        metadata_response = pool.send_blocking_request(NATIVE_ROUTE_PREFIX)
        if metadata_response.status == 200:
            return ServedEnvironment(pool, metadata_response.json(), entry.name)
        if metadata_response.status in (403, 429, 500, 502, 503, 504):
            body = metadata_response.body[:300].decode(errors="replace")
            raise InputError(f"env {urls} returned HTTP {metadata_response.status}: {body}")
        openapi_response = pool.send_blocking_request("/openapi.json")
        paths = openapi_response.json().get("paths", {}) if openapi_response.status == 200 else {}
    except (EpisodeError, AttributeError, KeyError):
        paths = {}
    if "/schema" in paths and "/metadata" in paths:
        return OpenEnvEnvironment(pool, entry.name, settings)
    if "/step" in paths or "/verify" in paths:
        is_step_based = "/step" in paths and "/reset" in paths
        return NemoGymEnvironment(pool, is_step_based, entry.name)
    if "/run" not in paths:
        raise InputError(
            f"env {urls} is neither `rollforge serve env`, an OpenEnv server, nor a NeMo Gym resources server or agent."
        )
    if not getattr(settings, "serve_port", None):
        raise InputError(
            f"env {urls} is a NeMo Gym agent, which calls the model itself. Give eval or train a --serve-port, and "
            "point the agent's model server at it. Or give the address of its resources server."
        )
    return NemoGymAgent(ServerPool(urls, _AGENT_RUN_TIMEOUT_SECONDS), entry.name, settings.env_timeout)
