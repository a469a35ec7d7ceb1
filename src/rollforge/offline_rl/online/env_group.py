"""The copies of an environment that online training steps together, in this process or on Ray workers."""

import copy
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from rollforge.cluster.runtime import ClusterRuntime
from rollforge.cluster.worker import Handle, gather_collective
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.errors import InputError, WorkerLostError
from rollforge.offline_rl.simulator import Env, Simulator
from rollforge.utils.aio import RunCoroutine

_CALL_TIMEOUT_SECONDS = 3600


@dataclass(frozen=True, slots=True)
class EnvRequest:
    """A request to reset the copy `index` if `seed` is set, and then to apply `actions` in order."""

    index: int
    seed: int | None
    actions: Sequence[Any]


@dataclass(slots=True)
class EnvResponse:
    """The outcome of a request's last action or reset. `error` is the traceback if the environment raised."""

    observation: Any = None
    reward: float = 0.0
    terminated: bool = False
    truncated: bool = False
    error: str | None = None


class LocalEnvGroup:
    """Holds the copies `indices`, taken from the pool of `simulator`."""

    def __init__(self, simulator: Simulator, indices: Sequence[int]) -> None:
        self._simulator = simulator
        self._envs: dict[int, Env] = {}
        try:
            for index in indices:
                self._get_env(index)
        except InputError:
            self.release_envs()
            raise

    def run_requests(self, requests: Sequence[EnvRequest]) -> list[EnvResponse]:
        """Return the response to each request. A copy that raises is replaced by a new instance."""
        return [self._run_request(request) for request in requests]

    def release_singleton(self) -> bool:
        """Release the copies if the simulator has no other instance for an evaluation. Return whether it did."""
        if (spare_env := self._simulator.acquire()) is not None:
            self._simulator.release(spare_env)
            return False
        self.release_envs()
        return True

    def release_envs(self) -> None:
        """Return every copy to the simulator's pool."""
        while self._envs:
            self._simulator.release(self._envs.popitem()[1])

    async def close(self) -> None:
        """Close every instance. A worker calls this when it stops."""
        self.release_envs()
        self._simulator.close()

    def _get_env(self, index: int) -> Env:
        if index not in self._envs:
            if (env := self._simulator.acquire()) is None:
                raise InputError(
                    f"online_envs needs more instances of env {self._simulator.name} than can exist in one process. "
                    "Give --online-envs 1, or as many --env-workers as --online-envs."
                )
            self._envs[index] = env
        return self._envs[index]

    def _run_request(self, request: EnvRequest) -> EnvResponse:
        env = self._get_env(request.index)
        response = EnvResponse()
        try:
            if request.seed is not None:
                response = EnvResponse(env.reset(seed=request.seed)[0])
            for action in request.actions:
                observation, reward, terminated, truncated, _ = env.step(action)
                response = EnvResponse(observation, np.asarray(reward, float).item(), bool(terminated), bool(truncated))
            response.observation = copy.deepcopy(response.observation)  # an environment may modify it in place
        except Exception as error:  # the user's environment
            self._simulator.discard(self._envs.pop(request.index))
            return EnvResponse(error="".join(traceback.format_exception(error, limit=-2)).strip())
        return response


class RemoteEnvGroup:
    """Distributes the copies over workers, round-robin. The workers run a call's requests in parallel."""

    def __init__(self, handles: Sequence[Handle[LocalEnvGroup]], run_coroutine: RunCoroutine) -> None:
        self._handles = handles
        self._run_coroutine = run_coroutine

    def run_requests(self, requests: Sequence[EnvRequest]) -> list[EnvResponse]:
        """Return the response to each request. Raise WorkerLostError if a worker is lost."""
        requests_by_worker: dict[int, list[EnvRequest]] = {}
        for request in requests:
            requests_by_worker.setdefault(request.index % len(self._handles), []).append(request)
        calls = [
            self._handles[worker_index].call_method(LocalEnvGroup.run_requests, worker_requests)
            for worker_index, worker_requests in requests_by_worker.items()
        ]
        results = self._run_coroutine(gather_collective(calls))
        responses_by_worker = dict(zip(requests_by_worker, map(iter, results), strict=True))
        return [next(responses_by_worker[request.index % len(self._handles)]) for request in requests]

    def release_singleton(self) -> bool:
        """Return False, because evaluations run in another process than these copies."""
        return False


type EnvGroup = LocalEnvGroup | RemoteEnvGroup


@contextmanager
def open_env_group(
    settings: ControlTrainSettings, simulator: Simulator, runtime: ClusterRuntime, run_coroutine: RunCoroutine
) -> Iterator[EnvGroup]:
    """Yield `settings.online_envs` copies of the environment, on `settings.env_workers` workers or in this process."""
    if not settings.env_workers:
        group = LocalEnvGroup(simulator, range(settings.online_envs))
        try:
            yield group
        finally:
            group.release_envs()
        return
    assert runtime.ray is not None
    worker_settings = settings.model_copy(update={"data": None, "eval_data": None})
    workers = [
        runtime.ray.create_cpu_worker(f"Environment worker {index}", index, _CALL_TIMEOUT_SECONDS)
        for index in range(settings.env_workers)
    ]
    calls = [
        worker.create_object("envs", _create_worker_group, worker_settings, index)
        for index, worker in enumerate(workers)
    ]
    yield RemoteEnvGroup(run_coroutine(gather_collective(calls)), run_coroutine)
    with suppress(WorkerLostError):  # training has finished
        run_coroutine(gather_collective([worker.close() for worker in workers]))


def _create_worker_group(settings: ControlTrainSettings, worker_index: int) -> LocalEnvGroup:
    return LocalEnvGroup(Simulator(settings), range(worker_index, settings.online_envs, settings.env_workers))
