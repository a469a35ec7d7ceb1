"""Writes checkpoints while training continues. Like any other, one becomes visible only when it is complete."""

from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Protocol

from rollforge.errors import RollforgeError
from rollforge.runs.checkpoints import TrainerState, write_checkpoint_index
from rollforge.runs.directory import RunDirectory
from rollforge.utils.aio import start_thread
from rollforge.utils.checksums import Checksums


class BackgroundCheckpointable(Protocol):
    """Learners that write a copy of their state in the background."""

    def start_checkpoint(self, directory: Path, /) -> Future[Checksums]:
        """Copy the tensors, start writing them into `directory`, and return the future checksums of the files."""
        ...

    def wait_for_checkpoint(self, checksums: Future[Checksums], /) -> None:
        """Wait until `checksums` has a result. Raise its exception."""
        ...


class BackgroundCheckpointWriter:
    """Has at most one checkpoint in progress, which a thread completes as soon as the learners have written it."""

    def __init__(self, directory: RunDirectory, learners: BackgroundCheckpointable, keep_count: int) -> None:
        self._directory = directory
        self._learners = learners
        self._keep_count = keep_count
        self._pending: tuple[Future[Checksums], Future[None]] | None = None  # the tensors, and the whole checkpoint

    def start_checkpoint(self, trainer_state: TrainerState, save_extensions: Callable[[Path], Checksums]) -> None:
        """Wait for the previous checkpoint, and start that of `trainer_state`. `save_extensions` runs at once."""
        self.wait_for_checkpoint()
        with ExitStack() as stack:
            checkpoint = stack.enter_context(self._directory.create_checkpoint(trainer_state.step, self._keep_count))
            extension_checksums = save_extensions(checkpoint)
            tensor_checksums = self._learners.start_checkpoint(checkpoint)
            open_checkpoint = stack.pop_all()

        def complete_checkpoint() -> None:
            with open_checkpoint:
                write_checkpoint_index(checkpoint, trainer_state, tensor_checksums.result() | extension_checksums)

        self._pending = tensor_checksums, start_thread(complete_checkpoint)

    def wait_for_checkpoint(self) -> None:
        """Wait until the checkpoint in progress, if there is one, is complete. Raise its error."""
        if self._pending:
            tensor_checksums, completion = self._pending
            with suppress(RollforgeError, OSError):  # `completion` raises it, with the checkpoint's path
                self._learners.wait_for_checkpoint(tensor_checksums)
            wait([completion])
            self.raise_write_error()

    def raise_write_error(self) -> None:
        """Raise the error of the last checkpoint, if it has failed."""
        if self._pending and (completion := self._pending[1]).done():
            self._pending = None
            completion.result()

    def close(self, has_lost_worker: bool) -> None:
        """After an error in training, complete the checkpoint in progress or, with a lost worker, abandon it."""
        if self._pending and has_lost_worker:
            self._pending[0].cancel()
            wait([self._pending[1]])
            self._pending = None
        with suppress(RollforgeError):  # the error in training is the one to report
            self.wait_for_checkpoint()
