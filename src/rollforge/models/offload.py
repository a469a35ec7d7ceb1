"""Moves the weights of a frozen model to host memory while it is idle."""

import torch
from torch import Tensor, UntypedStorage

from rollforge.models.language_model import LanguageModel


class OffloadedWeights:
    """Frees and refills the storages of `model`, so that its parameters and all views of them stay valid objects."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        self._host_copies: dict[UntypedStorage, Tensor] = {}  # made once, since the weights never change
        self._is_offloaded = False

    def offload_weights(self) -> None:
        """Free the device memory of the weights. The model cannot run until `restore_weights`."""
        if self._is_offloaded:
            return
        self._is_offloaded = True
        for storage in self._list_storages():
            if storage not in self._host_copies:
                data = _view_bytes(storage)
                host_copy = torch.empty(len(data), dtype=torch.uint8, pin_memory=data.is_cuda)
                self._host_copies[storage] = host_copy.copy_(data)
            storage.resize_(0)

    def restore_weights(self) -> None:
        """Copy the weights back to the device. With a sharded model, all ranks must call this."""
        if not self._is_offloaded:
            return
        self._is_offloaded = False
        for storage, host_copy in self._host_copies.items():
            _view_bytes(storage.resize_(len(host_copy))).copy_(host_copy, non_blocking=True)
        if self._model.sharding:
            self._model.sharding.prepare_for_training()

    def _list_storages(self) -> set[UntypedStorage]:
        """Return the storages of the weights and of the backend's copies. Gathered weights are freed instead."""
        if sharding := self._model.sharding:
            sharding.reshard_weights()
            weights = [sharding.get_local_shard(name) for name in sharding.shards]
        else:
            weights = list(self._model.network.parameters())
        storages = {tensor.untyped_storage() for tensor in (*weights, *self._model.backend.list_weight_copies())}
        return {storage for storage in storages if storage.resizable()}  # a memory-mapped file is not


def _view_bytes(storage: UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
