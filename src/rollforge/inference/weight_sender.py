"""Packs the policy's weights into chunks, on each learner."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from rollforge.distributed.broadcast_group import BroadcastMember
from rollforge.errors import MissingWeightsError
from rollforge.inference.weight_transfer.checkpoint_tensors import FIRST_ROW_SUFFIX, LEFT_SUFFIX, RIGHT_SUFFIX
from rollforge.inference.weight_transfer.chunks import Chunk, Manifest, compute_checksum, copy_values, split_into_chunks
from rollforge.inference.weight_transfer.deltas import ChunkHistory
from rollforge.inference.weight_transfer.shared_buffer import SharedBuffer
from rollforge.models.language_model import LanguageModel
from rollforge.models.policy_tensors import PolicyTensors, TypedTensor

type Transport = Literal["shared_memory", "collective", "delta"]

CHUNK_BYTES = {"cpu": 64 << 20, "cuda": 256 << 20}
_MAX_DELTA_CHUNK_BYTES = 32 << 20  # a chunk is one HTTP request
_SLOT_COUNT = 2  # one chunk is packed while the samplers load the previous one


@dataclass(frozen=True)
class TransferPlan:
    """What one rank does in a transfer. A rank without `transports` only takes part in the all-gathers."""

    transports: frozenset[Transport]
    for_vllm: bool
    dtype_name: str | None  # the samplers' precision, if it may differ from the learners'
    uses_deltas: bool  # on any rank


class WeightSender(BroadcastMember):
    """Produces the chunks of a transfer, one per call. Its memory is two chunks and one layer, whatever the model."""

    def __init__(self, model: LanguageModel) -> None:
        super().__init__(model.device.torch_device)
        self._model = model
        self._tensors = PolicyTensors(model)
        self._shared_slots: list[SharedBuffer] = []
        self._history = ChunkHistory()
        self._history_version: int | None = None
        self._chunks: Iterator[Chunk | None] = iter(())
        self._version = 0
        self._is_full_delta = True

    def begin_transfer(self, plan: TransferPlan) -> tuple[Manifest, int | None]:
        """Start a transfer of the current weights. Return its manifest, and the version that a delta would update."""
        model = self._model
        dtype = getattr(torch, plan.dtype_name or model.device.precision)
        self._version = model.version
        if not plan.for_vllm:
            manifest = Manifest(model.version, model.fingerprint if self._tensors.has_frozen_parameters else None)
            tensors = self._tensors.iter_trained_parameters(dtype)
        else:
            manifest = Manifest(
                model.version,
                aliases=self._aliases,
                is_adapter=bool(self._adapted_names),
                base_model_prefix=model.network.base_model_prefix,
            )
            tensors = (
                self._iter_adapter_tensors(self._adapted_names)
                if self._adapted_names
                else self._tensors.iter_checkpoint_tensors(dtype)
            )
            if not model.device.is_cpu:  # a colocated server is about to wake, and needs this memory
                torch.cuda.empty_cache()
        self._chunks = self._iter_chunks(tensors, plan)
        return manifest, self._history_version

    def pack_next_chunk(self, is_full_delta: bool) -> Chunk | None:
        """Pack the next chunk, start any broadcast of it, and return it. Return None after the last chunk.

        It overwrites the chunk before the previous one, which all samplers must have loaded.
        """
        if self._model.version != self._version:
            raise MissingWeightsError("The weights were updated during a transfer.")
        self._is_full_delta = is_full_delta
        return next(self._chunks, None)

    def _iter_chunks(self, tensors: Iterator[TypedTensor], plan: TransferPlan) -> Iterator[Chunk | None]:
        chunk_bytes = CHUNK_BYTES[self.torch_device.type]
        if plan.uses_deltas:
            chunk_bytes = min(chunk_bytes, _MAX_DELTA_CHUNK_BYTES)
        if not plan.transports:
            yield from (None for _ in split_into_chunks(tensors, chunk_bytes))
            return
        self._shared_slots = self._shared_slots or [SharedBuffer(chunk_bytes) for _ in range(_SLOT_COUNT)]
        self._history_version = None
        for index, (sources, byte_count) in enumerate(split_into_chunks(tensors, chunk_bytes)):
            slot = self._shared_slots[index % _SLOT_COUNT]
            host_data = slot.data[:byte_count]
            data = host_data if self._model.device.is_cpu else torch.zeros_like(host_data, device=self.torch_device)
            for segment, values in sources:
                copy_values(segment.view_values(data), values)
            yield Chunk(
                index=index,
                segments=[segment for segment, _ in sources],
                byte_count=byte_count,
                checksum=compute_checksum(data),
                shared_path=slot.path,
                delta=self._send_bytes(index, data, host_data, plan.transports),
            )
        self._history_version = self._version

    def _send_bytes(
        self, index: int, data: Tensor, host_data: Tensor, transports: frozenset[Transport]
    ) -> dict[str, object] | None:
        """Make the bytes `data` of chunk `index` available on `transports`, and return their delta if it is one."""
        if "shared_memory" in transports and data is not host_data:
            host_data.copy_(data)
        if "collective" in transports:
            with suppress(MissingWeightsError):  # the other transports continue, and the receivers report the loss
                self.start_broadcast(data)
        return self._history.encode_delta(index, data, self._is_full_delta) if "delta" in transports else None

    def _iter_adapter_tensors(self, checkpoint_names: dict[str, str]) -> Iterator[TypedTensor]:
        first_layer = next(iter(checkpoint_names))
        first_row = self._tensors.gather_parameter(f"{first_layer}.base_layer.weight")[0]
        yield checkpoint_names[first_layer] + FIRST_ROW_SUFFIX, first_row, torch.float32
        for name, left, right in self._tensors.iter_low_rank_updates():
            yield checkpoint_names[name] + LEFT_SUFFIX, left, torch.float32
            yield checkpoint_names[name] + RIGHT_SUFFIX, right, torch.float32

    @cached_property
    def _aliases(self) -> dict[str, str]:
        return self._tensors.find_checkpoint_aliases()

    @cached_property
    def _adapted_names(self) -> dict[str, str] | None:
        return self._tensors.find_adapted_checkpoint_names()
