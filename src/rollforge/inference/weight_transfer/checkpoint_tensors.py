"""Turns the chunks of a transfer into the complete tensors of a checkpoint, which is the form that vLLM loads."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from .chunks import Chunk, Manifest, Segment
from .deltas import ChunkHistory
from .shared_buffer import MappedBuffers

# An adapter's tensors have the name of the weight that they update, with these suffixes. The update is left @ right.
LEFT_SUFFIX = ":left"
RIGHT_SUFFIX = ":right"
FIRST_ROW_SUFFIX = ":first_row"  # of one base weight, by which a receiver with another checkpoint is detected


class TensorAssembler:
    """Verifies chunks, and joins their segments into new tensors on `device`."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._shared_buffers = MappedBuffers()
        self._history = ChunkHistory()
        self._tensor = torch.empty(0)

    def read_chunk(self, fields: dict[str, Any]) -> Iterator[tuple[str, Tensor]]:
        """Yield the tensors that the chunk with `fields` completes. Raise ChecksumError if it is corrupt."""
        chunk = Chunk(**{**fields, "segments": [Segment(**segment) for segment in fields["segments"]]})
        if chunk.delta:
            data = self._history.apply_delta(chunk.index, chunk.delta)
        else:
            data = self._shared_buffers.map_buffer(str(chunk.shared_path))[: chunk.byte_count]
        data = data.to(self._device)
        chunk.verify_checksum(data)
        for segment in chunk.segments:
            values = segment.view_values(data)
            if segment.first_element == 0:  # a copy, because vLLM keeps a tensor until its layer is complete
                self._tensor = values.new_empty(segment.shape)
            self._tensor.view(-1)[segment.elements] = values
            if segment.is_last:
                tensor = self._tensor
                self._tensor = torch.empty(0)
                yield segment.name, tensor


def add_aliases(tensors: Iterable[tuple[str, Tensor]], manifest: Manifest) -> Iterator[tuple[str, Tensor]]:
    """Yield `tensors`, and each tied one under its other names too. On a CPU, vLLM keeps a separate copy of a head."""
    for name, tensor in tensors:
        if name in manifest.aliases:
            continue
        yield name, tensor
        for alias, source_name in manifest.aliases.items():
            if source_name in (name, f"{manifest.base_model_prefix}.{name}"):
                yield alias, tensor


def merge_adapter(
    checkpoint: Iterable[tuple[str, Tensor]], adapter: dict[str, Tensor], manifest: Manifest
) -> Iterator[tuple[str, Tensor]]:
    """Yield the tensors of `checkpoint` plus the updates in `adapter`. Raise ValueError if it is for another model."""
    remaining = dict(adapter)
    for name, weight in checkpoint:
        full_name = name if name + LEFT_SUFFIX in remaining else f"{manifest.base_model_prefix}.{name}"
        if full_name + LEFT_SUFFIX not in remaining:
            yield name, weight
            continue
        left = remaining.pop(full_name + LEFT_SUFFIX)
        right = remaining.pop(full_name + RIGHT_SUFFIX)
        weight = weight.to(left.device)
        first_row = remaining.pop(full_name + FIRST_ROW_SUFFIX, None)
        if first_row is not None and not torch.equal(first_row.bfloat16(), weight[0].bfloat16()):
            raise ValueError(f"The server's checkpoint has other values in {name} than the model that is trained.")
        yield name, torch.addmm(weight.float(), left, right)
    if remaining:
        raise ValueError(f"The server's checkpoint has no weight for the adapter's {next(iter(remaining))}.")
