"""One interface to a run's learners, whether there is one in this process or several on workers."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import AsyncExitStack, ExitStack, asynccontextmanager, contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Final, Protocol

from rollforge.cluster.runtime import ClusterRuntime
from rollforge.cluster.worker import Handle, LocalWorker, ObjectHost, Worker, gather_collective
from rollforge.errors import RecoverableError
from rollforge.types import Metrics
from rollforge.utils.aio import RunCoroutine, open_background_loop
from rollforge.utils.checksums import Checksums
from rollforge.utils.interrupts import defer_interrupts

if TYPE_CHECKING:
    from rollforge.distributed.process_group import ProcessGroupContext

LEARNER = "learner"
_UNKNOWN_UPDATE_COUNT = -1


class HostedLearner[Batch](Protocol):
    """The methods that `LearnerGroup` requires of each rank's learner."""

    def get_updates_begun(self) -> int:
        """Return the last step whose update has started to change the weights."""

    def run_update(self, local_batch: Batch, before_weight_change: Callable[[], None] = ..., /) -> Metrics:
        """Run one step's updates on `local_batch`, and return the metrics."""

    def save_checkpoint(self, directory: Path, /) -> Checksums:
        """Write this rank's part of a checkpoint to `directory`, and return the checksums of its files."""

    def load_checkpoint(self, directory: Path, step: int, /) -> None:
        """Restore the checkpoint of `step` from `directory`."""


class BackgroundSaver(Protocol):
    """The further members of a learner that can write a checkpoint while it trains."""

    pending_checkpoint: Future[Checksums]

    def start_checkpoint(self, directory: Path, /) -> None:
        """Copy this rank's part of a checkpoint, start writing it to `directory`, and set `pending_checkpoint`."""

    async def wait_for_checkpoint(self) -> Checksums:
        """Return the result of `pending_checkpoint`."""


class LearnerGroup[Learner: HostedLearner[Any]]:
    """Dispatches calls to one learner per worker. Methods are passed unbound, as to `Handle.call_method`."""

    def __init__(
        self, handles: Sequence[Handle[Learner]], run_coroutine: RunCoroutine, timeout: float | None = None
    ) -> None:
        """A learner counts as lost if it needs `timeout` seconds longer for a call than another."""
        self.handles: Final = handles
        self._timeout = timeout
        self._run_coroutine = run_coroutine
        self._updates_done = 0
        self._call_lock = asyncio.Lock()
        # Each is held while some of the ranks sample together, so that all ranks order their collectives alike.
        self.sampling_locks: list[asyncio.Lock] = []
        host = _get_same_thread_host(handles[0].worker)
        self._same_thread_learner: Learner | None = host.objects[LEARNER] if host else None

    @property
    def updates_begun(self) -> int:
        """The number of updates that the learners have started, or -1 if a remote update did not finish."""
        return self._same_thread_learner.get_updates_begun() if self._same_thread_learner else self._updates_done

    def broadcast_call[*Arguments, Result](
        self, method: Callable[[Learner, *Arguments], Result], *arguments: *Arguments
    ) -> Result:
        """Call `method` with the same `arguments` on every learner, and return the result of rank 0."""
        return self._call_learners(method, [arguments] * len(self.handles))[0]

    def scatter_call[Argument, Result](
        self, method: Callable[[Learner, Argument], Result], arguments_by_rank: Sequence[Argument]
    ) -> list[Result]:
        """Call `method` on each learner with its element of `arguments_by_rank`, and return the results by rank."""
        return self._call_learners(method, [(argument,) for argument in arguments_by_rank])

    def run_backward[*Arguments](
        self, method: Callable[[Learner, *Arguments], Metrics], arguments_by_rank: Sequence[tuple[*Arguments]]
    ) -> Metrics:
        """Call `method`, which accumulates gradients, on every learner, and return the metrics of rank 0."""
        if self._same_thread_learner:
            return self._call_learners(method, arguments_by_rank)[0]
        updates_done = self._updates_done
        with defer_interrupts() as begin_deferral:  # a remote call cannot be cancelled
            begin_deferral()
            if len(self.handles) > 1:  # if one learner fails, the others stay blocked in a collective
                self._updates_done = _UNKNOWN_UPDATE_COUNT
            metrics = self._call_learners(method, arguments_by_rank)[0]
            self._updates_done = updates_done
        return metrics

    def run_update[Batch](
        self: "LearnerGroup[HostedLearner[Batch]]",
        local_batches: Sequence[Batch],
        step: int,
        begin_deferral: Callable[[], None],
    ) -> Metrics:
        """Run the update of `step` on every learner, and return the metrics of rank 0.

        `begin_deferral` is called at the point after which an interrupt would leave the weights partially updated.
        """
        if self._same_thread_learner:
            return self._same_thread_learner.run_update(local_batches[0], begin_deferral)
        begin_deferral()
        self._updates_done = _UNKNOWN_UPDATE_COUNT
        try:
            metrics = self.scatter_call(HostedLearner.run_update, local_batches)[0]
        except RecoverableError:
            if len(self.handles) == 1:  # with several learners, the others would still be blocked in a collective
                self._updates_done = self.broadcast_call(HostedLearner.get_updates_begun)
            raise
        self._updates_done = step
        return metrics

    def save_checkpoint(self, checkpoint_directory: Path) -> Checksums:
        """Write every learner's state to `checkpoint_directory`, and return the checksums of all the files."""
        checksums_by_rank = self.scatter_call(
            HostedLearner.save_checkpoint, [checkpoint_directory.resolve()] * len(self.handles)
        )
        return {name: checksum for checksums in checksums_by_rank for name, checksum in checksums.items()}

    def start_checkpoint(self: "LearnerGroup[Any]", checkpoint_directory: Path) -> Future[Checksums]:
        """Start writing every learner's state, which may then change. Return the future checksums of the files.

        The future of remote learners completes only while the event loop runs, as in `wait_for_checkpoint`.
        """
        self.broadcast_call(BackgroundSaver.start_checkpoint, checkpoint_directory.resolve())
        if self._same_thread_learner:
            saver: BackgroundSaver = self._same_thread_learner
            return saver.pending_checkpoint

        async def collect_checksums() -> Checksums:
            calls = [handle.call_method(BackgroundSaver.wait_for_checkpoint) for handle in self.handles]
            results = await gather_collective(calls, self._timeout)
            return {name: checksum for checksums in results for name, checksum in checksums.items()}

        async def start_collecting() -> Future[Checksums]:
            return asyncio.run_coroutine_threadsafe(collect_checksums(), asyncio.get_running_loop())

        return self._run_coroutine(start_collecting())  # type: ignore[no-any-return]

    def wait_for_checkpoint(self, checksums: Future[Checksums]) -> None:
        """Run the event loop until `checksums`, from `start_checkpoint`, has a result. Raise its exception."""

        async def wait_for_future() -> None:
            await asyncio.shield(asyncio.wrap_future(checksums))

        self._run_coroutine(wait_for_future())

    def load_checkpoint(self, checkpoint_directory: Path, step: int) -> None:
        """Restore every learner from the checkpoint of `step` in `checkpoint_directory`."""
        self.broadcast_call(HostedLearner.load_checkpoint, checkpoint_directory.resolve(), step)
        self._updates_done = step

    def _call_learners[Result](
        self, method: Callable[..., Result], arguments_by_rank: Sequence[tuple[Any, ...]]
    ) -> list[Result]:
        """Call `method` on each learner with its tuple in `arguments_by_rank`, and return one result per tuple.

        With fewer tuples than learners, each goes to a group of consecutive ranks, whose first rank gives the result.
        """
        if self._same_thread_learner:
            return [getattr(self._same_thread_learner, method.__name__)(*arguments_by_rank[0])]
        group_size = len(self.handles) // len(arguments_by_rank)

        async def call_all_ranks() -> list[Result]:
            async with self.reserve_learners():
                calls = (
                    handle.call_method(method, *arguments_by_rank[rank // group_size])
                    for rank, handle in enumerate(self.handles)
                )
                return await gather_collective(calls, self._timeout)

        results: list[Result] = self._run_coroutine(call_all_ranks())
        return results[::group_size]

    @asynccontextmanager
    async def reserve_learners(self) -> AsyncIterator[None]:
        """Return a context in which no other task calls the learners, so that all ranks order collectives alike."""
        async with AsyncExitStack() as stack:
            for lock in (self._call_lock, *self.sampling_locks):
                await stack.enter_async_context(lock)
            yield


def _get_same_thread_host(worker: Worker) -> ObjectHost | None:
    """Return the `ObjectHost` of `worker` if it runs on this thread, and otherwise None.

    A learner on this thread is created and called outside the event loop, so that SIGINT interrupts it immediately.
    """
    return worker.host if isinstance(worker, LocalWorker) and worker.loop is None else None


@contextmanager
def open_learner_workers(runtime: ClusterRuntime, run_coroutine: RunCoroutine) -> Iterator[Sequence[Worker]]:
    """Yield one worker per learner: Ray actors for remote learners, and otherwise one worker in this process."""
    settings = runtime.settings
    if runtime.ray and settings.has_remote_learners:
        yield run_coroutine(runtime.ray.create_device_workers([f"Learner {rank}" for rank in range(settings.learners)]))
        return
    with ExitStack() as stack:
        # Asynchronous training runs the model on a separate thread, the only one that uses OpenMP.
        worker = LocalWorker(stack.enter_context(open_background_loop()) if settings.is_asynchronous else None)
        stack.callback(lambda: run_coroutine(worker.close()))
        yield [worker]


def start_learners[Learner: HostedLearner[Any], *Arguments](
    runtime: ClusterRuntime,
    workers: Sequence[Worker],
    run_coroutine: RunCoroutine,
    factory: Callable[["ProcessGroupContext", *Arguments], Learner],
    *arguments: *Arguments,
) -> LearnerGroup[Learner]:
    """Create a learner on each worker with `factory(process_group, *arguments)`, and return them as a group."""
    settings = runtime.settings
    first_worker = workers[0]
    precision = getattr(settings, "precision", "float32")
    rank_arguments: list[Any] = [None]
    if len(workers) > 1:
        addresses = run_coroutine(gather_collective([worker.get_address() for worker in workers]))
        rendezvous_file = runtime.scratch_directory / f"rendezvous-{uuid.uuid4().hex}"
        rank_arguments = [
            (rank, len(workers), rendezvous_file, address, settings.collective_timeout)
            for rank, address in enumerate(addresses)
        ]
    threads = None if first_worker.is_remote else settings.threads
    builders = [
        partial(
            _build_learner,
            (worker.device_name or settings.device, precision),
            threads,
            group_arguments,
            factory,
            arguments,
        )
        for worker, group_arguments in zip(workers, rank_arguments, strict=True)
    ]
    if host := _get_same_thread_host(first_worker):
        host.create_object(LEARNER, builders[0], ())
    else:
        pairs = zip(workers, builders, strict=True)
        run_coroutine(gather_collective([worker.create_object(LEARNER, build) for worker, build in pairs]))
    return LearnerGroup(
        [Handle[Learner](worker, LEARNER) for worker in workers], run_coroutine, settings.collective_timeout
    )


def _build_learner(
    device: tuple[str, str], threads: int | None, group_arguments: Any, factory: Callable[..., Any], arguments: Any
) -> Any:
    """On a worker, select the device, join the process group if there is one, and return the learner from `factory`."""
    import torch

    from rollforge.distributed.device import Device
    from rollforge.distributed.process_group import ProcessGroupContext, init_process_group

    if threads:
        torch.set_num_threads(threads)
    selected_device = Device.select(*device)
    return factory(
        init_process_group(selected_device, *group_arguments)
        if group_arguments
        else ProcessGroupContext(selected_device),
        *arguments,
    )
