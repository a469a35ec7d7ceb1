"""Receives a transfer of weights in a sampler's process."""

import torch
from torch import Tensor

from rollforge.distributed.broadcast_group import BroadcastMember
from rollforge.errors import InputError, RecoverableError
from rollforge.inference.async_engine import AsyncEngine
from rollforge.inference.weight_transfer.chunks import ChecksumError, Chunk, Manifest, copy_values
from rollforge.inference.weight_transfer.shared_buffer import MappedBuffers
from rollforge.models.language_model import LanguageModel


class WeightReceiver(BroadcastMember):
    """The methods by which one sampler takes new weights. No sampling request may be in flight meanwhile."""

    async def begin_transfer(self, manifest: Manifest) -> int | None:
        """Prepare for the chunks of `manifest`. Return the version to which a delta can be applied, if there is one."""
        raise NotImplementedError

    async def load_chunk(self, chunk: Chunk) -> None:
        """Verify `chunk`, and load its tensors. Chunks arrive in order."""
        raise NotImplementedError

    async def finish_transfer(self) -> None:
        """Start sampling from the new weights."""
        raise NotImplementedError

    async def receive_broadcast(self, chunk: Chunk) -> Tensor:
        """Return the bytes of `chunk`, on this sampler's device."""
        data = torch.empty(chunk.byte_count, dtype=torch.uint8, device=self.torch_device)
        await self.wait_for_broadcast(self.start_broadcast(data))
        return data


class EngineWeightReceiver(WeightReceiver):
    """Copies each chunk directly into the parameters of the built-in engine's model."""

    def __init__(self, model: LanguageModel, engine: AsyncEngine) -> None:
        super().__init__(model.device.torch_device)
        self._model = model
        self._engine = engine
        self._parameters = dict(model.network.named_parameters())
        self._shared_buffers = MappedBuffers()

    async def begin_transfer(self, manifest: Manifest) -> None:
        if manifest.frozen_fingerprint not in (None, self._model.fingerprint):
            raise InputError("model has different weights on a sampler's node. Put it in a shared directory.")
        self._engine.clear_prefix_cache()
        self._version = manifest.version

    async def load_chunk(self, chunk: Chunk) -> None:
        if chunk.shared_path:
            data = self._shared_buffers.map_buffer(chunk.shared_path)[: chunk.byte_count].to(self.torch_device)
        else:
            data = await self.receive_broadcast(chunk)
        try:
            chunk.verify_checksum(data)
        except ChecksumError as error:
            raise RecoverableError(str(error)) from None
        for segment in chunk.segments:
            parameter = self._parameters.get(segment.name)
            if parameter is None or list(parameter.shape) != segment.shape:
                raise InputError(
                    f"A sampler's model has no {segment.name} of shape {segment.shape}, as the learners' has."
                )
            copy_values(parameter.detach().view(-1)[segment.elements], segment.view_values(data))

    async def finish_transfer(self) -> None:
        self._model.invalidate_weight_caches(self._version)
