"""The recurrent layers' part of a decode step, in plain PyTorch."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import silu

from rollforge.models.recurrent.metadata import L2_NORM_EPSILON, ScanInputs
from rollforge.models.recurrent.state_cache import StateCache


@dataclass(frozen=True, slots=True)
class StateBatch:
    """Where each row of a decode step reads and writes its states. A padding row uses `SCRATCH_SLOT`.

    The two slots of a row are equal, unless the previous state is to be kept. No row writes another row's slots.
    """

    cache: StateCache
    source_slots: Tensor  # int64 [rows]
    target_slots: Tensor  # int64 [rows]


class DecodeRecurrence:
    """The `RecurrentMetadata` of a decode step, with static shapes and no host synchronization.

    It refers to the cache's current tensors, so a captured step that uses it is invalid once the cache moves.
    """

    def __init__(self, batch: StateBatch) -> None:
        self._batch = batch

    def compute_convolution(self, layer: nn.Conv1d, inputs: Tensor, apply_silu: bool) -> Tensor:
        """Append `inputs`, [rows, channels], to the rows' windows, and return the convolution of the same shape."""
        cached = self._batch.cache.get_layer(layer)
        windows = torch.cat([cached.index_select(0, self._batch.source_slots), inputs.float()[:, None]], 1)
        cached.index_put_((self._batch.target_slots,), windows[:, 1:])
        outputs = (windows * layer.weight.squeeze(1).T).sum(1)
        if layer.bias is not None:
            outputs = outputs + layer.bias
        return (silu(outputs) if apply_silu else outputs).to(inputs.dtype)

    def compute_scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        """Advance each row's state by one token, and return the output, [rows, value_heads, value_dim]."""
        cached = self._batch.cache.get_layer(layer)
        key_heads, key_dim = inputs.key.shape[1:]
        # Each is [rows, key_heads, value heads per key head or 1, 1, dim or 1].
        query, key, value, log_decay, strength = (
            tensor.float().reshape(len(tensor), key_heads, tensor.shape[1] // key_heads, 1, -1)
            for tensor in inputs.tensors
        )
        states = cached.index_select(0, self._batch.source_slots).unflatten(1, (key_heads, -1)).mul_(log_decay.exp())
        with torch.autocast(states.device.type, enabled=False):
            if inputs.uses_delta_rule:
                query = _normalize(query) * key_dim**-0.5
                key = _normalize(key)
                value = value - key @ states
            states.addcmul_(key.mT, value * strength)
            outputs: Tensor = query @ states
        cached.index_put_((self._batch.target_slots,), states.flatten(1, 2))
        return outputs.view(inputs.value.shape).to(inputs.value.dtype)


def _normalize(vectors: Tensor) -> Tensor:
    return vectors * (vectors.square().sum(-1, keepdim=True) + L2_NORM_EPSILON).rsqrt()
