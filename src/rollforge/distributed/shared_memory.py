"""An all-reduce through shared memory, for ranks on one machine.

Over a socket, all-reducing a control network's gradient takes as long as computing it.
"""

import os
import select
import shutil
import socket
import tempfile
import zlib
from contextlib import ExitStack
from itertools import permutations
from pathlib import Path
from secrets import randbits
from weakref import finalize

import torch
from torch import Tensor

from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import CollectiveError

_MAX_SHARED_BYTES = 64 << 20
_MAX_WORLD_SIZE = 16  # each pair of ranks needs two pipes


class SharedMemoryAllReduce:
    """Each rank writes its tensor to shared memory, signals every peer through a pipe, and waits for their signals.

    It is double-buffered, so a rank that is one call ahead never overwrites what another rank is still reading.
    """

    @classmethod
    def try_create(cls, process_group: ProcessGroupContext, buffer: Tensor) -> "SharedMemoryAllReduce | None":
        """Set up an all-reduce for 1-D CPU tensors of the size of `buffer`. All ranks must call this.

        Return None on every rank if any rank is on another host, or if a size limit is exceeded. The backing files are
        unlinked once all ranks have opened them.
        """
        shared_bytes = 2 * process_group.world_size * buffer.nbytes
        if not (
            buffer.is_cpu and 1 < process_group.world_size <= _MAX_WORLD_SIZE and shared_bytes <= _MAX_SHARED_BYTES
        ):
            return None
        random_ids, host_hashes = process_group.all_gather([randbits(52), zlib.crc32(socket.gethostname().encode())]).T
        directory = Path(tempfile.gettempdir(), f"rollforge-{int(random_ids[0]):x}")
        with ExitStack() as stack:
            if process_group.rank == 0:
                directory.mkdir(0o700)
                stack.callback(shutil.rmtree, directory)
                (directory / "parts").write_bytes(bytes(shared_bytes))
                for sender, receiver in permutations(range(process_group.world_size), 2):
                    os.mkfifo(directory / f"{sender}-{receiver}")
            process_group.all_reduce_max(0)
            is_on_other_host = bool((host_hashes != host_hashes[0]).any()) or not directory.exists()
            return None if process_group.all_reduce_max(is_on_other_host) else cls(process_group, buffer, directory)

    def __init__(self, process_group: ProcessGroupContext, buffer: Tensor, directory: Path) -> None:
        rank = process_group.rank
        peer_ranks = [peer for peer in range(process_group.world_size) if peer != process_group.rank]
        mapped = torch.from_file(
            str(directory / "parts"), True, 2 * process_group.world_size * len(buffer), dtype=buffer.dtype
        )
        self._rank = rank
        self._buffer_sets = [buffer_set.unbind() for buffer_set in mapped.view(2, process_group.world_size, -1)]
        self._read_pipes = [os.open(directory / f"{peer}-{rank}", os.O_RDONLY | os.O_NONBLOCK) for peer in peer_ranks]
        self._write_pipes = [os.open(directory / f"{rank}-{peer}", os.O_WRONLY) for peer in peer_ranks]
        self._timeout_seconds = process_group.timeout_seconds
        self._pollers = {pipe: select.poll() for pipe in self._read_pipes}
        for pipe, poller in self._pollers.items():
            poller.register(pipe, select.POLLIN)
        for pipe in (*self._read_pipes, *self._write_pipes):
            finalize(self, os.close, pipe)
        process_group.all_reduce_max(0)

    def all_reduce_sum(self, buffer: Tensor) -> None:
        """Replace `buffer` in place with its sum over all ranks. Raise CollectiveError if a rank has exited."""
        self._buffer_sets.reverse()
        first, second, *remaining = rank_buffers = self._buffer_sets[0]
        rank_buffers[self._rank].copy_(buffer)
        try:
            for pipe in self._write_pipes:
                os.write(pipe, b".")
            if not all(map(self._wait_for_signal, self._read_pipes)):
                raise BrokenPipeError
        except BrokenPipeError as error:
            raise CollectiveError("Another learner has stopped.") from error
        torch.add(first, second, out=buffer)  # in rank order, for identical rounding on all ranks
        for rank_buffer in remaining:
            buffer.add_(rank_buffer)

    def _wait_for_signal(self, pipe: int) -> bool:
        """Read a signal from `pipe`. Return False if its writer has exited. Raise CollectiveError on timeout."""
        if not self._pollers[pipe].poll(1000 * self._timeout_seconds):
            raise CollectiveError(f"A learner waited {self._timeout_seconds:g} s for another (collective_timeout).")
        return bool(os.read(pipe, 1))
