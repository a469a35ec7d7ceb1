"""The expert ids of the tokens in the KV cache, so that a cached prefix keeps the routing that computed it."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from rollforge.distributed.transfers import upload_array
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache

if TYPE_CHECKING:
    from rollforge.inference.prefill import PrefillRequest


class RoutingCache:
    """One row of expert ids, [routers, experts_per_token], for each slot: `block * BLOCK_SIZE + offset`."""

    def __init__(self, kv_cache: KVCache) -> None:
        self._kv_cache = kv_cache
        self._expert_ids = torch.empty(0)

    def write_slots(self, slots: Tensor, expert_ids: Tensor) -> None:
        """Store `expert_ids`, [tokens, routers, experts_per_token], at the distinct `slots`, [tokens]."""
        missing_count = self._kv_cache.block_count * BLOCK_SIZE - len(self._expert_ids)
        if missing_count > 0:
            new_rows = expert_ids.new_zeros(missing_count, *expert_ids.shape[1:])
            self._expert_ids = torch.cat([self._expert_ids, new_rows]) if len(self._expert_ids) else new_rows
        self._expert_ids[slots] = expert_ids

    def read_contexts(self, requests: Sequence["PrefillRequest"]) -> tuple[Tensor, list[range]]:
        """Return the expert ids that the records of the prefilled `requests` lack, and each sequence's rows in them."""
        slots = [np.empty(0, np.int64)]
        spans = []
        row_count = 0
        for request in requests:
            length = len(request.token_ids)
            blocks = np.array([*request.shared_blocks, request.last_blocks[0]], np.int64)
            spans_by_start: dict[int, range] = {}
            for sequence in request.sequences:
                start = sequence.request.record_start
                if start is None:
                    start = length
                elif sequence.token_ids:  # it was preempted, and has the records of its earlier positions
                    start = length - 1
                if start not in spans_by_start:
                    positions = np.arange(start, length)
                    slots.append(blocks[positions // BLOCK_SIZE] * BLOCK_SIZE + positions % BLOCK_SIZE)
                    spans_by_start[start] = range(row_count, row_count + len(positions))
                    row_count += len(positions)
                spans.append(spans_by_start[start])
        return self._expert_ids[upload_array(np.concatenate(slots), self._expert_ids.device)], spans
