"""The device buffer that holds a step's per-row inputs, so that one copy uploads all of them."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from rollforge.inference.running_batch import PADDING_TOKEN_SLOT, ROW_DTYPE, SAMPLING_FIELDS, Rows
from rollforge.inference.sampler import SequenceState
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.kv_cache import SCRATCH_BLOCK, KVCache
from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.state_cache import StateCache
from rollforge.models.sampling import SamplingBatch

_ROW_FIELDS = (
    "token_slots",
    "positions",
    "group_starts",
    "group_ends",
    "shared_lengths",
    "source_slots",
    "state_slots",
    *SAMPLING_FIELDS,
)
_ALIGNMENT_BYTES = 16  # Triton compiles another variant for a pointer that is not a multiple of this


class StepInputs:
    """Tensors at fixed addresses for `row_count` rows, with block tables of `table_width` columns."""

    def __init__(self, row_count: int, table_width: int, device: torch.device) -> None:
        self._row_count = row_count
        self._table_width = table_width
        fields = [(name, ROW_DTYPE[name], row_count) for name in _ROW_FIELDS]
        fields.append(("block_tables", np.dtype(np.int32), row_count * table_width))
        self._layout: dict[str, tuple[slice, np.dtype[Any]]] = {}
        byte_count = 0
        for name, dtype, element_count in fields:
            start = -(-byte_count // _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
            byte_count = start + element_count * dtype.itemsize
            self._layout[name] = slice(start, byte_count), dtype
        with torch.inference_mode(False):  # an inference tensor could not be written outside inference mode
            self._buffer = torch.empty(byte_count, dtype=torch.uint8, device=device)
            self._tensors = {
                name: self._buffer[span].view(getattr(torch, dtype.name))
                for name, (span, dtype) in self._layout.items()
            }
        self.token_slots = self._tensors["token_slots"]
        self._padding_rows = np.zeros(row_count, ROW_DTYPE)
        self._padding_rows["token_slots"] = PADDING_TOKEN_SLOT
        self._padding_rows["temperatures"] = 1
        self._padding_rows["top_ps"] = 1
        self._padding_rows["group_starts"] = np.arange(row_count)
        self._padding_rows["group_ends"] = np.arange(row_count) + 1

    def upload_rows(self, rows: Rows, block_tables: NDArray[np.int32]) -> None:
        """Queue a copy of `rows` and their `block_tables` to the device, followed by padding rows."""
        # A new pinned tensor for each step: PyTorch reuses its memory only after this copy has run.
        staging = torch.empty(len(self._buffer), dtype=torch.uint8, pin_memory=self._buffer.is_cuda)
        staging_bytes = staging.numpy()
        arrays = {name: staging_bytes[span].view(dtype) for name, (span, dtype) in self._layout.items()}
        row_count = len(rows)
        for name in _ROW_FIELDS:
            arrays[name][:row_count] = rows[name]
            arrays[name][row_count:] = self._padding_rows[name][row_count:]
        tables = arrays["block_tables"].reshape(self._row_count, self._table_width)
        width = min(self._table_width, block_tables.shape[1])
        tables[:row_count, :width] = block_tables[:, :width]
        tables[:row_count, width:] = SCRATCH_BLOCK
        tables[row_count:] = SCRATCH_BLOCK
        self._buffer.copy_(staging, non_blocking=True)

    def make_decode_batch(
        self, latest_token_ids: torch.Tensor, cache: KVCache, sequences: Sequence[SequenceState]
    ) -> DecodeBatch:
        """Return the batch whose token ids are the rows' slots of `latest_token_ids`."""
        tensors = self._tensors
        return DecodeBatch(
            token_ids=latest_token_ids.index_select(0, self.token_slots),
            positions=tensors["positions"],
            block_tables=tensors["block_tables"].view(self._row_count, self._table_width),
            group_starts=tensors["group_starts"],
            group_ends=tensors["group_ends"],
            shared_lengths=tensors["shared_lengths"],
            cache=cache,
            sequences=sequences,
        )

    def make_state_batch(self, cache: StateCache) -> StateBatch:
        return StateBatch(cache, self._tensors["source_slots"], self._tensors["state_slots"])

    def make_sampling_batch(self, is_truncated: bool) -> SamplingBatch:
        return SamplingBatch(**{name: self._tensors[name] for name in SAMPLING_FIELDS}, is_truncated=is_truncated)
