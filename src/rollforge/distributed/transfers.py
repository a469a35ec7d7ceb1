"""Copies between the host and a device that do not wait for the device's queued work."""

from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor


def upload_array(array: NDArray[Any], device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. On a CPU, the two share memory."""
    tensor = torch.from_numpy(array)
    # PyTorch reuses a pinned allocation only after the copies that were queued from it have run.
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


class PendingDownload:
    """A copy of `tensors` to the host, queued behind the work that computes them. Later writes do not affect it."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._copies = [tensor.to("cpu", non_blocking=True, copy=True) for tensor in tensors]
        self._event = torch.cuda.current_stream(tensors[0].device).record_event() if tensors[0].is_cuda else None

    def wait_for_values(self) -> list[list[Any]]:
        """Wait for the copy, but not for work that was queued after it. Return each tensor as a list."""
        return [array.tolist() for array in self.wait_for_arrays()]

    def wait_for_arrays(self) -> list[NDArray[Any]]:
        """Wait as `wait_for_values` does, and return each tensor as an array."""
        if self._event is not None:
            self._event.synchronize()
        return [tensor.numpy() for tensor in self._copies]
