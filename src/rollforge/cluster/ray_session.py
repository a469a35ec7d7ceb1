"""Starts a private Ray instance, or connects to a running cluster."""

import logging
import os
import secrets
import signal
import site
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import psutil

from rollforge.cluster.placement import Node
from rollforge.errors import InputError, RollforgeError
from rollforge.utils.extras import require_extra

_AUTH_TOKEN = secrets.token_hex(32)  # one per process, since Ray reads it only once
_RAY_ENV_VARS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",  # which would upload the working directory
    "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0",
}


@contextmanager
def open_ray_session(address: str | None, local_node: Node | None) -> Iterator[Any]:
    """Yield the `ray` module, connected to `address`, or to a private instance with the resources of `local_node`.

    If the calling program has already initialized Ray, that connection is used.
    """
    require_extra("Running on more than one device or process", "ray")
    with ExitStack() as stack:
        stack.enter_context(_override_env_vars(_RAY_ENV_VARS))
        import ray

        if not ray.is_initialized():
            stack.callback(_shut_down_ray, ray)
            with _preserve_sigterm_handler():
                if address:
                    _connect_to_cluster(ray, address)
                else:
                    assert local_node
                    _start_private_ray(ray, local_node, stack)
        yield ray


def _start_private_ray(ray: Any, local_node: Node, stack: ExitStack) -> None:
    """Start a Ray instance that binds to loopback, requires a token, contacts no other host and exits with this
    process.
    """
    from ray._private import ray_constants

    temporary_directory = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="rf-", dir="/tmp", ignore_cleanup_errors=True)
    )
    stack.callback(_shut_down_ray, ray)
    # Without this file in HOME, Ray queries the cloud metadata addresses to detect the provider.
    Path(temporary_directory, "ray_bootstrap_config.yaml").write_text("{}")
    private_env_vars = {
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": _AUTH_TOKEN,
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    # Ray runs its workers at a low priority, so on a busy machine a learner could starve, and be reported lost.
    stack.enter_context(_override_env_vars(private_env_vars | {"RAY_worker_niceness": "0"}))
    stack.callback(setattr, ray_constants, "ENABLE_RAY_CLUSTER", ray_constants.ENABLE_RAY_CLUSTER)
    ray_constants.ENABLE_RAY_CLUSTER = False  # read at import; False makes Ray bind to loopback
    existing_children = set(psutil.Process().children(recursive=True))
    with _override_env_vars({"HOME": temporary_directory, "PYTHONUSERBASE": site.getuserbase()}):
        try:
            ray.init(
                "local",
                num_cpus=int(local_node.cores),
                num_gpus=local_node.gpus,
                object_store_memory=256 << 20,
                include_dashboard=False,
                logging_level=logging.ERROR,
                _temp_dir=temporary_directory,
            )
        except Exception as error:  # Ray raises a plain Exception when its fixed start-up timeout expires
            raise RollforgeError(
                f"Ray did not start: {error} If this machine is overloaded, repeat the command when it is less busy."
            ) from error
    _start_cleanup_watchdog(
        temporary_directory, set(psutil.Process().children(recursive=True)) - existing_children, stack
    )


def _start_cleanup_watchdog(temporary_directory: str, processes: set[psutil.Process], stack: ExitStack) -> None:
    """Start a shell that kills Ray's agents and deletes `temporary_directory` if this process dies.

    The agents would otherwise linger for minutes, trying to report their parent's death. The shell waits on a pipe,
    which closes however this process exits.
    """
    agent_pids = []
    for process in processes:
        with suppress(psutil.Error):
            if "agent" in " ".join(process.cmdline()[:3]).lower():
                agent_pids.append(str(process.pid))
    script = 'read _; kill -KILL "$@" 2>/dev/null; sleep 1; rm -rf "$0"'
    watchdog = subprocess.Popen(
        ["sh", "-c", script, temporary_directory, *agent_pids], stdin=subprocess.PIPE, start_new_session=True
    )
    stack.enter_context(watchdog)
    stack.callback(watchdog.kill)


def _connect_to_cluster(ray: Any, address: str) -> None:
    try:
        if address != "auto":  # fail fast: Ray itself would retry for minutes
            parts = urlsplit(f"//{address}")
            socket.create_connection((parts.hostname, parts.port), timeout=10).close()
        ray.init(address, logging_level=logging.ERROR)
    except Exception as error:  # Ray raises many different exception types
        raise InputError(
            f"Cannot connect to cluster {address}: {error}. Run this command on one of its nodes. "
            "If it requires a token, set RAY_AUTH_MODE=token and RAY_AUTH_TOKEN."
        ) from error


def _shut_down_ray(ray: Any) -> None:
    with suppress(Exception):
        ray.shutdown()


@contextmanager
def _override_env_vars(values: Mapping[str, str]) -> Iterator[None]:
    """Set environment variables to `values`, and restore them on exit."""
    previous_values = {name: os.environ.get(name) for name in values}
    os.environ.update(values)
    try:
        yield
    finally:
        for name, value in previous_values.items():
            if value is None:
                os.environ.pop(name, None)
            else:
                os.environ[name] = value


@contextmanager
def _preserve_sigterm_handler() -> Iterator[None]:
    """Restore the SIGTERM handler on exit. Ray installs one that exits before a checkpoint can be saved."""
    handler = signal.getsignal(signal.SIGTERM)
    try:
        yield
    finally:
        if threading.current_thread() is threading.main_thread() and handler is not None:
            signal.signal(signal.SIGTERM, handler)
