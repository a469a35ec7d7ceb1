"""A worker hosts named objects and runs their methods: on this event loop, on a thread, or in another process."""

import asyncio
import inspect
from collections.abc import Awaitable, Callable, Iterable
from typing import Any, overload

from rollforge.errors import CollectiveError, WorkerLostError
from rollforge.utils.aio import run_on_loop

_ROOT_CAUSE_TIMEOUT_SECONDS = 5
_HOST_TARGET = ""


class ObjectHost:
    """A registry of objects whose methods are called by name. `_HOST_TARGET` names the host itself."""

    def __init__(self) -> None:
        self.objects: dict[str, Any] = {_HOST_TARGET: self}

    def create_object(self, target: str, factory: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
        """Store `factory(*arguments)` under the name `target`."""
        self.objects[target] = factory(*arguments)

    def create_dependent_object(self, target: str, factory: Callable[[Any], Any], source_target: str) -> None:
        """Store under the name `target` the result of `factory` on the object `source_target`."""
        self.objects[target] = factory(self.objects[source_target])

    async def close(self) -> None:
        """Remove every hosted object, and await its `close` method if it has one."""
        for target in list(self.objects)[1:]:
            if hasattr(hosted_object := self.objects.pop(target), "close"):
                await hosted_object.close()

    async def run(self, target: str, method: str, arguments: tuple[Any, ...]) -> Any:
        """Call `method` of the object `target`, and return its result, awaited if necessary."""
        result = getattr(self.objects[target], method)(*arguments)
        return await result if inspect.isawaitable(result) else result


class Worker:
    """The base class of a client of an `ObjectHost`, local or remote."""

    is_remote = False
    node_id = ""  # workers with the same id can share memory
    device_name: str | None = None  # cpu or cuda:N, if the cluster has assigned it a device

    async def dispatch(self, target: str, method: str, *arguments: Any) -> Any:
        """Call `method` of the hosted object `target` by name, and return its result. Use it through `Handle`."""
        raise NotImplementedError

    async def get_address(self) -> str:
        """Return the IP address of the worker's node."""
        raise NotImplementedError

    async def create_object[Hosted, *Arguments](
        self, target: str, factory: Callable[[*Arguments], Hosted], *arguments: *Arguments
    ) -> "Handle[Hosted]":
        """Run `factory(*arguments)` on the worker, host the result under the name `target`, and return its handle."""
        await Handle[ObjectHost](self, _HOST_TARGET).call_method(ObjectHost.create_object, target, factory, arguments)
        return Handle(self, target)

    async def close(self) -> None:
        """Close and remove every hosted object."""
        await Handle[ObjectHost](self, _HOST_TARGET).call_method(ObjectHost.close)


class Handle[Hosted]:
    """A typed reference to the object that `worker` hosts under the name `target`."""

    def __init__(self, worker: Worker, target: str) -> None:
        self.worker = worker
        self.target = target

    @overload
    async def call_method[*Arguments, Result](
        self, method: Callable[[Hosted, *Arguments], Awaitable[Result]], *arguments: *Arguments
    ) -> Result: ...

    @overload
    async def call_method[*Arguments, Result](
        self, method: Callable[[Hosted, *Arguments], Result], *arguments: *Arguments
    ) -> Result: ...

    async def call_method[*Arguments](self, method: Callable[[Hosted, *Arguments], Any], *arguments: *Arguments) -> Any:
        """Call `method` on the hosted object, and return its result, awaited if necessary.

        `method` is unbound, as in `handle.call_method(HostedLearner.save_checkpoint, directory)`, so that a type
        checker can check the call. Only its name is sent, so it may be a method of a base class or a protocol.
        """
        return await self.worker.dispatch(self.target, method.__name__, *arguments)

    async def create_dependent_object[Dependent](
        self, target: str, factory: Callable[[Hosted], Dependent]
    ) -> "Handle[Dependent]":
        """Run `factory` on the hosted object, host the result beside it as `target`, and return its handle."""
        host = Handle[ObjectHost](self.worker, _HOST_TARGET)
        await host.call_method(ObjectHost.create_dependent_object, target, factory, self.target)
        return Handle(self.worker, target)


class LocalWorker(Worker):
    """A worker in this process. With `loop`, its objects run on that loop's thread, concurrently with the caller."""

    def __init__(self, loop: asyncio.AbstractEventLoop | None = None) -> None:
        self.host = ObjectHost()
        self.loop = loop

    async def dispatch(self, target: str, method: str, *arguments: Any) -> Any:
        coroutine = self.host.run(target, method, arguments)
        return await (run_on_loop(coroutine, self.loop) if self.loop else coroutine)


async def gather_collective[Result](calls: Iterable[Awaitable[Result]], timeout: float | None = None) -> list[Result]:
    """Await `calls` that block on each other, and return their results in order.

    If one fails, the others may hang or fail as a consequence, so they are cancelled. The most likely root cause is
    raised: WorkerLostError takes precedence over CollectiveError, and any other error over both. WorkerLostError is
    also raised if a call is still running `timeout` seconds after the first has returned.
    """
    tasks = [asyncio.ensure_future(call) for call in calls]
    try:
        await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        pending = {task for task in tasks if not task.done()}
        if pending and not _collect_errors(tasks):
            _, pending = await asyncio.wait(pending, timeout=timeout, return_when=asyncio.FIRST_EXCEPTION)
        if pending and not _collect_errors(tasks):
            raise WorkerLostError(
                f"Learner {min(map(tasks.index, pending))} was still running a call {timeout:g} s after another had "
                "finished it (collective_timeout)."
            )
        while pending and all(isinstance(error, CollectiveError) for error in _collect_errors(tasks)):
            done, pending = await asyncio.wait(
                pending, timeout=_ROOT_CAUSE_TIMEOUT_SECONDS, return_when=asyncio.FIRST_COMPLETED
            )
            if not done:
                break
        if errors := _collect_errors(tasks):
            raise min(
                errors, key=lambda error: (isinstance(error, CollectiveError), isinstance(error, WorkerLostError))
            )
        return [task.result() for task in tasks]
    finally:
        for task in tasks:
            task.cancel()


def _collect_errors(tasks: Iterable[asyncio.Future[Any]]) -> list[BaseException]:
    return [error for task in tasks if task.done() and (error := task.exception())]
