"""The differentiable scan of independent segments, in plain PyTorch and float32.

Within a chunk of tokens the recurrence is unrolled into matrix products, so only the chunks run in sequence. See
"Gated Delta Networks: Improving Mamba2 with Delta Rule" (Yang, Kautz and Hatamizadeh, 2024), section 3.
"""

from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import threshold

from rollforge.models.packing import Indices
from rollforge.models.recurrent.metadata import L2_NORM_EPSILON, ScanInputs

PADDING_TOKEN = -1
_MAX_CHUNK_TOKENS = {"cpu": 32, "cuda": 64}
_MIN_LOG_DECAY = -30.0  # a smaller decay is 0, since its products could be denormal, which is slow


class SegmentScan(Protocol):
    """The plan for scanning the segments of one `ScanLevel`, which all layers of a forward pass share."""

    token_indices: Indices  # [rows]: the token in each row of the inputs and the output, or `PADDING_TOKEN`

    def scan_segments(
        self, inputs: ScanInputs, initial_states: Tensor | None, returns_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the output, [rows, value_heads, value_dim], and the final states if `returns_states`.

        States are float32 [segments, value_heads, key_dim, value_dim], and `initial_states` is None if all are zero.
        A padding row has a `log_decay` and a `write_strength` of 0.
        """


type SegmentScanPlanner = Callable[[Sequence[Indices], torch.device], SegmentScan]


class ChunkedScan:
    """A `SegmentScan` whose rows are every segment's first chunk, then every second chunk, and so on."""

    def __init__(self, segments: Sequence[Indices], device: torch.device) -> None:
        """Plan the scan of `segments`, which are sorted by decreasing length."""
        lengths = np.array([len(segment) for segment in segments])
        self._chunk_tokens = min(int(lengths[0]), _MAX_CHUNK_TOKENS[device.type])
        chunk_starts = np.arange(0, lengths[0], self._chunk_tokens)
        segment_counts = np.searchsorted(-lengths, -chunk_starts)  # of the segments that have each chunk
        self._segment_counts: list[int] = segment_counts.tolist()
        first_chunks = np.cumsum(segment_counts) - segment_counts
        chunks = np.full((segment_counts.sum(), self._chunk_tokens), PADDING_TOKEN)
        for segment_index, segment in enumerate(segments):
            steps, offsets = np.divmod(np.arange(len(segment)), self._chunk_tokens)
            chunks[first_chunks[steps] + segment_index, offsets] = segment
        self.token_indices = chunks.ravel()

    def scan_segments(
        self, inputs: ScanInputs, initial_states: Tensor | None, returns_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        key_heads = inputs.key.shape[1]
        states = None if initial_states is None else initial_states.unflatten(1, (key_heads, -1))
        outputs = []
        final_states: list[Tensor] = []
        with torch.autocast(inputs.key.device.type, enabled=False):
            steps = zip(*(tensor.split(self._segment_counts) for tensor in self._prepare_chunks(inputs)), strict=True)
            for step, next_count in zip(steps, [*self._segment_counts[1:], 0], strict=True):
                output, states = _scan_chunks(inputs.uses_delta_rule, states, returns_states or next_count > 0, *step)
                outputs.append(output)
                if states is not None and next_count < len(states):
                    states, finished_states = states.tensor_split([next_count])
                    if returns_states:
                        final_states.insert(0, finished_states)
        rows = torch.cat([output.flatten(1, 2).transpose(1, 2) for output in outputs]).flatten(0, 1)
        return rows, torch.cat(final_states).flatten(1, 2) if returns_states else None

    def _prepare_chunks(self, inputs: ScanInputs) -> tuple[Tensor, ...]:
        """Return the arguments of `_scan_chunks` for all chunks. None of them depends on a state."""
        size = self._chunk_tokens
        key_heads, key_dim = inputs.key.shape[1:]
        # Each is [chunks, key_heads, value heads per key head or 1, size, dim or 1].
        query, key, value, log_decay, strength = (
            tensor.float().reshape(len(tensor) // size, size, key_heads, tensor.shape[1] // key_heads, -1).movedim(1, 3)
            for tensor in inputs.tensors
        )
        causal = torch.ones(size, size, device=key.device).tril()
        # Sums over the tokens in (j, i], and not differences of cumulative sums, which would lose precision.
        pair_decays = _compute_decay(causal @ (log_decay * causal.tril(-1))) * causal
        read_scales = _compute_decay(log_decay.cumsum(-2))
        chunk_decays = read_scales[..., -1:, :]
        write_scales = pair_decays[..., -1, :, None]
        key = key.contiguous()
        if not inputs.uses_delta_rule:
            query = query.contiguous()
            attention = (query @ key.mT) * pair_decays
            return query, read_scales, key, value, strength, attention, write_scales, chunk_decays
        # The normalization is applied to the small matrices, and not to the queries and keys.
        readers = torch.cat([query, key], -2)
        inverse_norms = (torch.linalg.vector_norm(readers, dim=-1, keepdim=True).square() + L2_NORM_EPSILON).rsqrt()
        query_scales, key_scales = inverse_norms.chunk(2, -2)
        query_scales = query_scales * key_dim**-0.5
        query_products, key_products = ((readers @ key.mT) * key_scales.mT).chunk(2, -2)
        attention = query_products * query_scales * pair_decays
        # The decays are a similarity transform of the triangular system, so they can be applied to its inverse.
        system = key_products * (key_scales * strength)
        inverse = torch.linalg.solve_triangular(system, causal.triu(), upper=False, unitriangular=True)
        write_weights = inverse * pair_decays * strength.mT
        read_scales = torch.cat([read_scales * query_scales, read_scales * key_scales], -2)
        return readers, read_scales, key, value, write_weights, attention, write_scales * key_scales, chunk_decays


def _scan_chunks(
    uses_delta_rule: bool,
    states: Tensor | None,
    returns_states: bool,
    readers: Tensor,
    read_scales: Tensor,
    key: Tensor,
    value: Tensor,
    write_weights: Tensor,
    attention: Tensor,
    write_scales: Tensor,
    chunk_decays: Tensor,
) -> tuple[Tensor, Tensor | None]:
    """Advance each segment by one chunk. Return its output and, if `returns_states`, its new state.

    `readers` are the queries, followed by the keys if `uses_delta_rule`. `states` is None if all are zero.
    """
    reads = None if states is None else (readers @ states) * read_scales
    if uses_delta_rule and reads is not None:
        reads, predicted_values = reads.chunk(2, -2)
        value = value - predicted_values
    updates = write_weights @ value if uses_delta_rule else write_weights * value
    output = attention @ updates if reads is None else attention @ updates + reads
    if not returns_states:
        return output, None
    written_states = key.mT @ (updates * write_scales)
    return output, written_states if states is None else written_states.addcmul_(states, chunk_decays)


def _compute_decay(log_decay: Tensor) -> Tensor:
    return threshold(log_decay, _MIN_LOG_DECAY, -torch.inf).exp()
