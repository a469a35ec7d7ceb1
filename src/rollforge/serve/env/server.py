"""`rollforge serve env`: starts the workers, reports their URLs, and drains on SIGINT or SIGTERM."""

import asyncio
import multiprocessing
import os
import socket
from collections.abc import Callable
from contextlib import ExitStack
from multiprocessing.connection import wait
from typing import Any

from rollforge.config.serve import ServeEnvSettings
from rollforge.envs.base import Environment
from rollforge.envs.mixture import EnvMixture
from rollforge.envs.python_env import PythonEnvironment
from rollforge.errors import InputError, RollforgeError
from rollforge.recipes.loader import resolve_settings
from rollforge.serve.env.liveness import answer_probes_while_blocked
from rollforge.serve.env.mcp_routes import format_env_server_error
from rollforge.serve.env.nemo_gym_routes import propagate_session_cookie
from rollforge.serve.env.placement import deploy_environment
from rollforge.serve.env.routes import EnvironmentRoutes
from rollforge.serve.listener import get_server_url, load_tls_context, open_listener, start_application
from rollforge.serve.middleware import AccessMiddleware, read_required_token
from rollforge.serve.routing import add_routes
from rollforge.utils.aio import cancel_tasks, open_event_loop, set_event_on_signals


def serve_environment(env: Any, on_ready: Callable[[list[str]], None], **overrides: Any) -> None:
    """Serve `env` until a stop signal arrives, then drain and return. `on_ready` receives the workers' URLs."""
    settings = resolve_settings(ServeEnvSettings, None, overrides | {"env": env})
    read_required_token(settings)
    with ExitStack() as stack:
        # Listen before importing the environment, so that early clients wait in the backlog during a slow import.
        listeners = [
            stack.enter_context(open_listener(settings, worker_index)) for worker_index in range(settings.workers)
        ]
        environment = _load_single_environment(settings)
        urls = [get_server_url(settings, listener) for listener in listeners]
        if settings.workers == 1:
            _run_server(settings, environment, listeners[0], lambda: on_ready(urls))
        else:
            _supervise_workers(settings, listeners, lambda: on_ready(urls))


def _load_single_environment(settings: ServeEnvSettings) -> PythonEnvironment:
    (environment, *others) = EnvMixture(settings).environments.values()
    if others or not isinstance(environment, PythonEnvironment):
        raise InputError("env should be exactly one local environment, specified by name or as code.")
    return environment


def _run_server(
    settings: ServeEnvSettings, environment: PythonEnvironment, listener: socket.socket, on_ready: Callable[[], None]
) -> None:
    """Serve `environment` on `listener` in this process, until a stop signal arrives or the parent process exits."""

    async def run_main() -> None:
        async with deploy_environment(environment, settings) as deployed_environment:
            await serve_sessions(deployed_environment)

    async def serve_sessions(deployed_environment: Environment) -> None:
        middleware = AccessMiddleware(settings, format_env_server_error)
        stop_event = asyncio.Event()
        loop = asyncio.get_running_loop()
        routes = EnvironmentRoutes(deployed_environment, settings, middleware)
        application = middleware.create_application()
        application.middlewares.insert(0, propagate_session_cookie)
        add_routes(application, f"Rollforge environment {environment.name}", routes.list_routes())
        runner = await start_application(application, settings, listener)
        set_event_on_signals(stop_event, settings.drain_seconds)
        if parent := multiprocessing.parent_process():
            loop.add_reader(parent.sentinel, lambda: stop_event.set() if loop.remove_reader(parent.sentinel) else None)
        expiry_task = asyncio.create_task(routes.sessions.expire_idle_sessions())
        assert runner.server
        with answer_probes_while_blocked(listener, runner.server, load_tls_context(settings), settings.env_timeout):
            on_ready()
            await stop_event.wait()
            # A second signal aborts the drain, except in a worker, which both the terminal and its parent signal.
            stop_event.clear()
            await middleware.drain_requests(
                lambda: bool(routes.sessions.open_sessions), lambda: not parent and stop_event.is_set()
            )
        await runner.cleanup()
        await cancel_tasks([expiry_task])
        await asyncio.wait(
            [
                asyncio.create_task(routes.sessions.close_session(session_id))
                for session_id in [*routes.sessions.open_sessions, ""]
            ],
            timeout=10,
        )

    with open_event_loop() as run_coroutine:
        run_coroutine(run_main())


def _run_worker(settings: ServeEnvSettings, listener: socket.socket, ready_pipe: Any) -> None:
    _run_server(settings, _load_single_environment(settings), listener, lambda: ready_pipe.send(os.getpid()))


def _supervise_workers(
    settings: ServeEnvSettings, listeners: list[socket.socket], on_ready: Callable[[], None]
) -> None:
    """Run one worker process for each of `listeners`, and restart any worker that exits.

    Its socket remains open during the restart, so clients are delayed but not refused.
    """
    context = multiprocessing.get_context("spawn")
    workers: list[Any] = []

    def start_workers(worker_indices: list[int]) -> None:
        pipes = [context.Pipe(duplex=False) for _ in worker_indices]
        for worker_index, (_, sender) in zip(worker_indices, pipes, strict=True):
            workers[worker_index : worker_index + 1] = [
                context.Process(target=_run_worker, args=(settings, listeners[worker_index], sender))
            ]
            workers[worker_index].start()
            sender.close()
        try:
            for receiver, _ in pipes:
                receiver.recv()
        except EOFError:
            raise RollforgeError("A worker could not start. Its error is printed above.") from None

    try:
        start_workers(list(range(len(listeners))))
        on_ready()
        while exited_sentinels := wait([worker.sentinel for worker in workers]):
            start_workers(
                [worker_index for worker_index, worker in enumerate(workers) if worker.sentinel in exited_sentinels]
            )
    except KeyboardInterrupt:
        pass
    finally:
        for worker in workers:
            worker.terminate()
        for worker in workers:
            worker.join()
