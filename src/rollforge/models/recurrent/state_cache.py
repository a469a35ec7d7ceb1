"""The storage of the engine's recurrent states. `inference/state_manager.py` assigns its slots to sequences."""

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.distributed.transfers import upload_array
from rollforge.models.recurrent.layers import StateShapes

SCRATCH_SLOT = 0  # belongs to no sequence; padding rows read and write it


class StateCache:
    """Float32 states in `slot_count` slots per layer. Other slots than `SCRATCH_SLOT` start with arbitrary bits."""

    def __init__(self, shapes: StateShapes, device: torch.device) -> None:
        self.slot_count = 0
        self._shapes = shapes
        self._device = device
        self._layers: dict[nn.Module, Tensor] = {}
        with torch.inference_mode(False):  # an inference tensor could not be written outside inference mode
            self._all_addresses = torch.zeros(len(shapes), dtype=torch.int64, device=device)
            self._addresses = dict(zip(shapes, self._all_addresses[:, None].unbind(), strict=True))

    @property
    def allocated_bytes(self) -> int:
        return sum(states.nbytes for states in self._layers.values())

    def get_layer(self, layer: nn.Module) -> Tensor:
        """Return the states of `layer`, contiguous and [slots, *shape]."""
        return self._layers[layer]

    def get_layer_address(self, layer: nn.Module) -> Tensor:
        """Return the current `data_ptr` of the states of `layer`, as int64 [1] on their device.

        This tensor never moves, so a captured kernel that loads its pointer from it survives `grow` and `release`.
        """
        return self._addresses[layer]

    @torch.inference_mode(False)
    def grow(self, slot_count: int) -> None:
        """Raise the size to `slot_count` slots and keep the contents. Only one layer at a time is held twice."""
        for layer, shape in self._shapes.items():
            states = torch.empty(slot_count, *shape, dtype=torch.float32, device=self._device)
            if layer in self._layers:
                states[: self.slot_count] = self._layers[layer]
            states[SCRATCH_SLOT] = 0
            self._layers[layer] = states
        self.slot_count = slot_count
        addresses = np.array([states.data_ptr() for states in self._layers.values()], dtype=np.int64)
        self._all_addresses.copy_(upload_array(addresses, self._device))

    def release(self) -> None:
        """Free all states."""
        self.slot_count = 0
        self._layers.clear()
