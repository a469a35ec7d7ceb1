"""Frozen linear layers, repacked into the order in which `multiply_packed` reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn import functional

from rollforge.models.backends.cpu.packed_kernels import multiply_packed
from rollforge.models.backends.cpu.packed_tile import PANEL_WIDTH, VECTOR_LANES

type FloatArray = NDArray[np.float32]

_CACHE_LINE_BYTES = 64
_CHUNK_ROWS = 64 * PANEL_WIDTH  # bounds the temporary tensors of an LM head


@dataclass(frozen=True, slots=True)
class PackedLinear:
    """One or more linear layers with the same input, whose outputs are concatenated."""

    weight: NDArray[Any]  # in the layout that packed_tile.py describes
    bias: FloatArray | None
    out_features: int

    def allocate_output(self, row_count: int) -> FloatArray:
        """Return an uninitialized output buffer. Its columns beyond `out_features` are padding."""
        return torch.empty(row_count, len(self.weight) * PANEL_WIDTH).numpy()  # unlike NumPy's, cache-line aligned

    def write_output(self, rows: FloatArray, out: FloatArray, thread_count: int, accumulate: bool = False) -> None:
        """Write the output for `rows` into `out`, which is from `allocate_output`, or add it with `accumulate`."""
        multiply_packed(rows, self.weight, out, accumulate, thread_count)
        if self.bias is not None:
            out[:, : self.out_features] += self.bias


class WeightPacker:
    """Packs weights consecutively into one allocation, for which NumPy requests huge pages.

    The storage is bfloat16 if that represents every weight exactly, which halves the memory traffic of a decode step.
    """

    def __init__(self, linears: Sequence[Any]) -> None:
        """Reserve memory for `linears`, which are float32 `nn.Linear` layers."""
        weights = [linear.weight.detach() for linear in linears]
        self._is_bfloat16 = all(_is_exact_in_bfloat16(weight) for weight in weights)
        element_count = sum((len(weight) + PANEL_WIDTH) * weight.shape[1] for weight in weights)
        memory = np.empty(element_count * (2 if self._is_bfloat16 else 4) + _CACHE_LINE_BYTES, np.uint8)
        self._free_memory = memory[-memory.ctypes.data % _CACHE_LINE_BYTES :]

    def pack_linears(self, *linears: Any) -> PackedLinear:
        """Return `linears` as one packed layer. Either all of them have a bias or none has."""
        weights = [linear.weight.detach() for linear in linears]
        weight = torch.cat(weights) if len(weights) > 1 else weights[0]
        out_features, in_features = weight.shape
        word_count, dtype = (VECTOR_LANES, np.int32) if self._is_bfloat16 else (PANEL_WIDTH, np.float32)
        panel_count = -(-out_features // PANEL_WIDTH)
        memory, self._free_memory = np.split(self._free_memory, [4 * panel_count * in_features * word_count])
        packed = memory.view(dtype).reshape(panel_count, in_features, word_count)
        destinations = torch.from_numpy(packed).split(_CHUNK_ROWS // PANEL_WIDTH)
        for destination, rows in zip(destinations, weight.split(_CHUNK_ROWS), strict=True):
            destination.copy_(self._convert_to_words(rows).mT)
        bias = None if linears[0].bias is None else torch.cat([linear.bias.detach() for linear in linears]).numpy()
        return PackedLinear(packed, bias, out_features)

    def _convert_to_words(self, rows: Tensor) -> Tensor:
        """Convert weight `rows` to [panels, words, in_features], padding the last panel with zeros."""
        if padding := -len(rows) % PANEL_WIDTH:
            rows = functional.pad(rows, (0, 0, 0, padding))
        panels: Tensor = rows.unflatten(0, (-1, PANEL_WIDTH))
        if not self._is_bfloat16:
            return panels
        low, high = panels.view(torch.int32).chunk(2, 1)
        return (low >> 16).bitwise_and_(0xFFFF).bitwise_or_(high)


def _is_exact_in_bfloat16(weight: Tensor) -> bool:
    """Return whether the low 16 bits of every element of the float32 `weight` are zero."""
    return not np.bitwise_or.reduce(weight.view(torch.int32).numpy(), axis=None) & 0xFFFF
