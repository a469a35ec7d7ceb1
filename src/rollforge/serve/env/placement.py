"""Runs a server's sessions in the server process, or on the actors of a Ray cluster."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from rollforge.config.serve import ServeEnvSettings
from rollforge.envs.base import Environment
from rollforge.utils.log import log_warning


@asynccontextmanager
async def deploy_environment(environment: Environment, settings: ServeEnvSettings) -> AsyncIterator[Environment]:
    """Yield `environment` itself or, if `env_workers` is set, a proxy that opens its sessions on Ray actors."""
    if not settings.env_workers:
        yield environment
        return
    from rollforge.cluster.env_pool import EnvironmentPool
    from rollforge.cluster.placement import Node
    from rollforge.cluster.ray_session import open_ray_session

    with open_ray_session(settings.cluster, Node("127.0.0.1", 1, 0)):  # the actors reserve no core
        from rollforge.cluster.ray_serving import ServingCluster

        cluster = ServingCluster(settings.cluster is not None, settings.forward_env)
        try:
            pool = EnvironmentPool(cluster, settings, settings.env_workers, log_warning)
            await pool.start()
            yield pool.wrap_environments({environment.name: environment})[environment.name]
        finally:
            cluster.release_workers()
