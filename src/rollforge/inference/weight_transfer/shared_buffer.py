"""Memory that the other processes of this user on this machine can map."""

import ctypes
import mmap
import os
import sys
import tempfile
from pathlib import Path
from typing import IO

import torch
from torch import Tensor


class SharedBuffer:
    """`byte_count` bytes, which another process maps with `MappedBuffers.map_buffer(path)`.

    On Linux the memory has no name in a file system. It is freed however the processes end, and it is not limited by
    the size of /dev/shm, which is 64 MiB in a default container.
    """

    def __init__(self, byte_count: int) -> None:
        self._file: IO[bytes]
        if sys.platform == "linux":
            libc = ctypes.CDLL(None, use_errno=True)  # some builds of Python have no os.memfd_create
            descriptor = libc.memfd_create(b"rollforge-weights", 1)  # MFD_CLOEXEC
            if descriptor < 0:
                raise OSError(ctypes.get_errno(), "memfd_create failed")
            self._file = os.fdopen(descriptor, "r+b")
            self.path = f"/proc/{os.getpid()}/fd/{descriptor}"
        else:
            self._file = tempfile.NamedTemporaryFile(prefix="rollforge-weights-")  # noqa: SIM115
            self.path = self._file.name
        self._file.truncate(byte_count)
        self.data = _map_file(self._file)

    def __del__(self) -> None:
        self._file.close()


class MappedBuffers:
    """Keeps shared buffers mapped between transfers, since mapping their pages again would cost as much as a copy."""

    def __init__(self) -> None:
        self._buffers: dict[str, tuple[int, Tensor]] = {}

    def map_buffer(self, path: str) -> Tensor:
        """Return the bytes of the `SharedBuffer` at `path`."""
        inode = Path(path).stat().st_ino  # a descriptor's number may have been reused
        if path not in self._buffers or self._buffers[path][0] != inode:
            with Path(path).open("r+b") as file:
                self._buffers[path] = inode, _map_file(file)
        return self._buffers[path][1]


def _map_file(file: IO[bytes]) -> Tensor:
    return torch.frombuffer(mmap.mmap(file.fileno(), 0), dtype=torch.uint8)
