"""Workers as Ray actors. Calls and results are pickled explicitly, so exceptions arrive without Ray's wrappers."""

import asyncio
import os
import re
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

import ray
from ray import cloudpickle
from ray.exceptions import RayError

from rollforge.cluster.code_shipping import CodeBundle
from rollforge.cluster.ray_liveness import ProcessLocation, get_process_location, submit_busy_check
from rollforge.cluster.worker import LocalWorker, Worker
from rollforge.errors import CollectiveError, EpisodeError, InputError, RollforgeError, WorkerLostError
from rollforge.utils.aio import open_background_loop, wait_with_timeout

_HEARTBEAT_TIMEOUT_SECONDS = 30
_START_TIMEOUT_SECONDS = 600  # Ray itself reports an actor that dies, or whose node does
_LIVENESS_INTERVAL_SECONDS = 5
_POLL_INTERVAL_SECONDS = 0.01
_BROKEN_COLLECTIVE = re.compile(r"gloo/|Gloo|NCCL|Connection (closed|reset) by peer|Broken pipe")


def _initialize_actor(environment: Mapping[str, str], code_bundle: CodeBundle) -> None:
    os.environ.update(environment)
    code_bundle.install_code()


async def _execute_call(worker: Worker, name: str, payload: bytes) -> bytes:
    """Run the pickled call in `payload` on `worker`, and return a pickled (result, exception) pair."""
    try:
        target, method, arguments = cloudpickle.loads(payload)
        return cloudpickle.dumps((await worker.dispatch(target, method, *arguments), None))  # type: ignore[no-any-return]
    except (RollforgeError, EpisodeError) as error:
        failure: Exception = error
    except Exception as error:
        is_collective_failure = isinstance(error, RuntimeError) and _BROKEN_COLLECTIVE.search(str(error))
        if isinstance(error, OSError):
            failure = RollforgeError(f"{name} could not read or write: {error}. Existing checkpoints are valid.")
        elif is_collective_failure and "memory" not in str(error):
            hint = " If a learner was only slow, raise collective_timeout." if "Timed out" in str(error) else ""
            failure = CollectiveError(f"{name} lost contact with the other learners: {error}{hint}")
        else:
            failure = RollforgeError(f"{name} failed:\n{traceback.format_exc().strip()}")
    return cloudpickle.dumps((None, failure))  # type: ignore[no-any-return]


class DeviceActor:
    """Hosts objects on a separate thread, so `get_location` responds whenever that thread releases the GIL."""

    def __init__(self, name: str, environment: Mapping[str, str], code_bundle: CodeBundle) -> None:
        _initialize_actor(environment, code_bundle)
        self._name = name
        self._thread = open_background_loop()
        self._worker = LocalWorker(self._thread.__enter__())

    async def run(self, payload: bytes) -> bytes:
        """Run a pickled call, and return a pickled (result, exception) pair."""
        return await _execute_call(self._worker, self._name, payload)

    async def set_env_vars(self, values: Mapping[str, str]) -> None:
        """Set environment variables of this process."""
        os.environ.update(values)

    async def get_location(self) -> ProcessLocation:
        """Return this process's location. It also serves as the heartbeat."""
        return get_process_location()


class MainThreadActor:
    """Hosts objects on the process's main thread, so a grader that uses signals works as it does without Ray.

    Ray runs only a synchronous actor on the main thread, so the caller polls it with `exchange_calls`.
    """

    def __init__(self, name: str, environment: Mapping[str, str], code_bundle: CodeBundle) -> None:
        _initialize_actor(environment, code_bundle)
        self._name = name
        self._worker = LocalWorker()
        self._loop = asyncio.new_event_loop()
        self._running_calls: dict[asyncio.Task[bytes], int] = {}

    def set_env_vars(self, values: Mapping[str, str]) -> None:
        """Set environment variables of this process."""
        os.environ.update(values)

    def get_location(self) -> ProcessLocation:
        """Return this process's location."""
        return get_process_location()

    def exchange_calls(self, calls: dict[int, bytes]) -> dict[int, bytes]:
        """Start `calls`, run the event loop for one poll interval, and return the finished results by call id."""
        for call_id, payload in calls.items():
            self._running_calls[self._loop.create_task(_execute_call(self._worker, self._name, payload))] = call_id
        done, _ = self._loop.run_until_complete(asyncio.wait(self._running_calls, timeout=_POLL_INTERVAL_SECONDS))
        return {self._running_calls.pop(task): task.result() for task in done}


class RayWorker(Worker):
    """The client of a `DeviceActor`. Its calls raise WorkerLostError if the actor dies or stops responding."""

    is_remote = True

    def __init__(self, actor: Any, name: str) -> None:
        self._actor = actor
        self.name = name
        self._location: ProcessLocation | None = None
        self._start_lock = asyncio.Lock()
        # Set before the first call. They are not arguments of the actor's constructor, which Ray's head node stores.
        self.forwarded_env: Mapping[str, str] = {}

    async def dispatch(self, target: str, method: str, *arguments: Any) -> Any:
        """Run the call on the actor. Raise its exception, or InputError if `arguments` cannot be pickled."""
        try:
            payload = cloudpickle.dumps((target, method, arguments))
        except Exception as error:  # for example, a closure over a lock or a connection
            raise InputError(
                f"env or encoder cannot be sent to another process ({error}). Specify it as file.py:name."
            ) from error
        try:
            result, failure = cloudpickle.loads(await self._send_payload(payload))
        except RayError as error:
            lines = [line.strip() for line in str(error).splitlines() if line.strip()]
            raise WorkerLostError(f"{self.name} was lost. {lines[-1][:500] if lines else ''}") from None
        if failure:
            raise failure
        return result

    async def get_address(self) -> str:
        """Wait for the actor to start, and return its node's IP address."""
        return (await self.get_location()).address

    async def get_location(self) -> ProcessLocation:
        """Wait for the actor to start, and return its location."""
        try:
            return await self._wait_for_start()
        except RayError as error:
            raise WorkerLostError(f"{self.name} did not start. {error}") from None

    async def set_visible_gpus(self, gpu_ids: Sequence[str]) -> None:
        """Show the actor `gpu_ids`, which include its assigned GPUs. It must not have initialized CUDA yet."""
        self.device_name = f"cuda:{gpu_ids.index((await self.get_location()).gpu_ids[0])}"
        reference = self._actor.set_env_vars.remote({"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)})
        try:
            await self._await_result(reference, _START_TIMEOUT_SECONDS)
        except RayError as error:
            raise WorkerLostError(f"{self.name} did not start. {error}") from None

    def kill(self) -> None:
        """Terminate the actor."""
        ray.kill(self._actor)

    async def _send_payload(self, payload: bytes) -> Any:
        location = await self._wait_for_start()
        future = _make_future(self._actor.run.remote(payload))
        while not (await asyncio.wait([future], timeout=_LIVENESS_INTERVAL_SECONDS))[0]:
            await self._check_liveness(location)
        return future.result()

    async def _wait_for_start(self) -> ProcessLocation:
        """Return the actor's location. Concurrent callers resume in order, so their calls are submitted in order."""
        async with self._start_lock:
            if self._location is None:
                if self.forwarded_env:
                    reference = self._actor.set_env_vars.remote(self.forwarded_env)
                    await self._await_result(reference, _START_TIMEOUT_SECONDS)
                self._location = await self._await_result(self._actor.get_location.remote(), _START_TIMEOUT_SECONDS)
            return self._location

    async def _check_liveness(self, location: ProcessLocation) -> None:
        """Wait for a heartbeat. Raise WorkerLostError if none comes and the process is stopped or idle.

        Importing PyTorch or loading weights can hold the GIL for minutes on a loaded machine, so another process on
        the node inspects an unresponsive actor.
        """
        heartbeat = _make_future(self._actor.get_location.remote())
        while True:
            with suppress(TimeoutError):
                await wait_with_timeout(heartbeat, _HEARTBEAT_TIMEOUT_SECONDS)
                return
            is_busy = _make_future(submit_busy_check(location))
            await asyncio.wait([heartbeat, is_busy], return_when=asyncio.FIRST_COMPLETED)
            if not heartbeat.done() and not is_busy.result():
                raise WorkerLostError(
                    f"{self.name} has not responded for {_HEARTBEAT_TIMEOUT_SECONDS:g} s, and is not running."
                )

    async def _await_result(self, reference: Any, timeout: float) -> Any:
        """Return the value of a Ray `reference`. Raise WorkerLostError after `timeout` seconds."""
        try:
            return await wait_with_timeout(_make_future(reference), timeout)
        except TimeoutError:
            raise WorkerLostError(f"{self.name} has not responded for {timeout:g} s.") from None


class PolledWorker(RayWorker):
    """The client of a `MainThreadActor`. One call may block the actor's thread for `call_timeout` seconds."""

    def __init__(self, actor: Any, name: str, call_timeout: float) -> None:
        super().__init__(actor, name)
        self._exchange_timeout = call_timeout + _HEARTBEAT_TIMEOUT_SECONDS
        self._call_ids = count()
        self._pending_calls: dict[int, bytes] = {}
        self._futures: dict[int, asyncio.Future[bytes]] = {}
        self._poll_task: asyncio.Task[None] | None = None

    async def _send_payload(self, payload: bytes) -> Any:
        call_id = next(self._call_ids)
        future = asyncio.get_running_loop().create_future()
        self._pending_calls[call_id] = payload
        self._futures[call_id] = future
        if self._poll_task is None or self._poll_task.done():
            self._poll_task = asyncio.create_task(self._poll_actor())
        return await future

    async def _poll_actor(self) -> None:
        """Send pending calls and collect results until no call is in flight. If the actor is lost, fail them all."""
        try:
            await self._wait_for_start()
            while self._futures:
                calls = self._pending_calls
                self._pending_calls = {}
                outcomes = await self._await_result(self._actor.exchange_calls.remote(calls), self._exchange_timeout)
                for call_id, outcome in outcomes.items():
                    if not (future := self._futures.pop(call_id)).done():
                        future.set_result(outcome)
        except (RayError, WorkerLostError) as error:
            futures = self._futures
            self._futures = {}
            self._pending_calls = {}
            for future in futures.values():
                if not future.done():
                    future.set_exception(error)


def _make_future(reference: Any) -> asyncio.Future[Any]:
    """Wrap a Ray `reference` in a future. Unlike `asyncio.wrap_future`, it logs no unretrieved exception."""
    loop = asyncio.get_running_loop()
    future: asyncio.Future[Any] = loop.create_future()

    def copy_result(source: Any) -> None:
        if error := source.exception():
            future.set_exception(error)
            future.exception()
        else:
            future.set_result(source.result())

    reference.future().add_done_callback(
        lambda source: loop.is_closed() or loop.call_soon_threadsafe(copy_result, source)
    )
    return future
