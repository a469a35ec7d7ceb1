"""Weights as a sequence of byte chunks of bounded size. A tensor may span several chunks."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

PROTOCOL_VERSION = 1
_SEGMENT_ALIGNMENT = 64
_CHECKSUM_BLOCK_BYTES = 4096


class ChecksumError(Exception):
    """A chunk's bytes differ from those that were sent."""


@dataclass(frozen=True)
class Manifest:
    """The description of one transfer, which precedes its chunks."""

    version: int
    frozen_fingerprint: str | None = None  # of the initial weights, if the receiver must already have some of them
    aliases: dict[str, str] = field(default_factory=dict)  # a tied tensor's name, to the name under which it is sent
    is_adapter: bool = False  # whether the tensors are low-rank updates of the receiver's checkpoint
    base_model_prefix: str = ""  # which the names in that checkpoint may lack


@dataclass(frozen=True)
class Segment:
    """A range of the flattened tensor `name`, and its position in a chunk."""

    name: str
    dtype: str
    shape: list[int]
    first_element: int
    element_count: int
    byte_offset: int

    @property
    def elements(self) -> slice:
        """The range within the flattened tensor."""
        return slice(self.first_element, self.first_element + self.element_count)

    @property
    def is_last(self) -> bool:
        """Whether this segment completes its tensor."""
        return self.first_element + self.element_count == torch.Size(self.shape).numel()

    def view_values(self, data: Tensor) -> Tensor:
        """Return this segment's elements, [element_count], as a view of the chunk's bytes `data`."""
        dtype = getattr(torch, self.dtype)
        return data[self.byte_offset : self.byte_offset + self.element_count * dtype.itemsize].view(dtype)


@dataclass(frozen=True)
class Chunk:
    """The description of a chunk. Its bytes are in shared memory, in `delta`, or else follow in a broadcast."""

    index: int
    segments: list[Segment]
    byte_count: int
    checksum: int
    shared_path: str | None = None
    delta: dict[str, Any] | None = None

    def verify_checksum(self, data: Tensor) -> None:
        """Raise ChecksumError unless `data` has this chunk's checksum."""
        if (checksum := compute_checksum(data)) != self.checksum:
            raise ChecksumError(
                f"Weight chunk {self.index}, which starts in {self.segments[0].name}, was corrupted in transfer: its "
                f"checksum is {checksum:08x}, but {self.checksum:08x} was sent."
            )


def compute_checksum(data: Tensor) -> int:
    """Return the CRC-32 of the 64-bit sums of each 4 KiB block of the bytes `data`.

    The sums run at memory speed on the device that has the bytes, so a GPU copies only 0.2% of them to the host.
    """
    blocks = data.view(torch.int64).view(-1, _CHECKSUM_BLOCK_BYTES // 8)
    block_sums = blocks.numpy().sum(1) if data.is_cpu else blocks.sum(1).cpu().numpy()  # see `copy_values`
    return zlib.crc32(block_sums.tobytes())


def copy_values(destination: Tensor, source: Tensor) -> None:
    """Copy `source` into the contiguous `destination`, both [element_count], converting its device and dtype.

    In host memory NumPy does it, on one thread. A sender and a receiver run at once on the same cores, where each of
    PyTorch's parallel regions would wait for a thread that the other process has displaced.
    """
    if destination.is_cpu and source.is_cpu and destination.dtype == source.dtype:
        destination.view(torch.uint8).numpy()[:] = source.contiguous().view(torch.uint8).numpy()
    else:
        destination.copy_(source)


def split_into_chunks(
    tensors: Iterable[tuple[str, Tensor, torch.dtype]], max_bytes: int
) -> Iterator[tuple[list[tuple[Segment, Tensor]], int]]:
    """Yield each chunk's segments with their source elements, and its size in bytes.

    `tensors` has each tensor's name, values and the dtype to send. `max_bytes` must be a multiple of 4096.
    """
    sources: list[tuple[Segment, Tensor]] = []
    byte_offset = 0
    for name, tensor, dtype in tensors:
        elements = tensor.reshape(-1)
        first_element = 0
        while first_element < len(elements):
            element_count = min(len(elements) - first_element, (max_bytes - byte_offset) // dtype.itemsize)
            segment = Segment(
                name=name,
                dtype=str(dtype).removeprefix("torch."),
                shape=list(tensor.shape),
                first_element=first_element,
                element_count=element_count,
                byte_offset=byte_offset,
            )
            sources.append((segment, elements[segment.elements]))
            first_element += element_count
            byte_offset = _round_up(byte_offset + element_count * dtype.itemsize, _SEGMENT_ALIGNMENT)
            if byte_offset == max_bytes:
                yield sources, byte_offset
                sources = []
                byte_offset = 0
    if sources:
        yield sources, _round_up(byte_offset, _CHECKSUM_BLOCK_BYTES)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
