"""Writes prompts to the KV cache in chunks, computing each shared prefix once and skipping cached blocks."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from rollforge.distributed.transfers import upload_array
from rollforge.inference.prefill_states import PrefillStates, make_prefill_recurrence
from rollforge.inference.routing_cache import RoutingCache
from rollforge.inference.sampler import SequenceState
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache
from rollforge.models.language_model import LanguageModel
from rollforge.models.packing import Indices, PackedBatch, plan_packed_batches
from rollforge.models.prefill_attention import PrefillBatch, PrefillSpan
from rollforge.models.recurrent.metadata import RecurrentMetadata, use_recurrent_metadata
from rollforge.models.recurrent.state_cache import StateCache
from rollforge.models.vision.image_keys import has_image_keys

# A forward pass copies its cached prefixes one layer at a time, so they may exceed its token budget by this factor.
_PREFIX_BUDGET_FACTOR = 16


@dataclass(frozen=True, slots=True)
class PrefillRequest:
    """A group of sequences with the same context, `token_ids`, and the blocks that will hold it."""

    token_ids: tuple[int, ...]
    sequences: list[SequenceState]
    shared_blocks: list[int]  # all blocks but the last
    matched_count: int  # this many of `shared_blocks` are cached, or are written by an earlier request
    last_blocks: list[int]  # one per sequence, since each appends to its own copy
    states: PrefillStates = field(default_factory=PrefillStates)  # has slots only for a hybrid model

    @property
    def start(self) -> int:
        """The first position to compute. A hybrid model computes matched blocks again if they have no snapshot."""
        return (self.states.start_count if self.states.sequence_slots else self.matched_count) * BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class _Chunk:
    """The positions [start, end) of `request` that one forward pass computes. `start` is at a block boundary."""

    request: PrefillRequest
    start: int
    end: int

    @property
    def is_last(self) -> bool:
        return self.end == len(self.request.token_ids)


def prefill_requests(
    model: LanguageModel,
    cache: KVCache,
    state_cache: StateCache,
    routing_cache: RoutingCache,
    requests: Sequence[PrefillRequest],
    record_activations: bool,
) -> Tensor:
    """Write `requests` to the caches, and return the hidden state of each one's last token, [requests, hidden_size].

    With `record_activations`, the model's backend may retain activations for the learner.
    """
    # No activations are retained for a backward pass, so the budget can exceed the learner's.
    max_tokens = 2 * model.default_micro_batch_tokens // BLOCK_SIZE * BLOCK_SIZE
    passes = _split_into_passes(requests, max_tokens)
    return torch.cat(
        [_run_pass(model, cache, state_cache, routing_cache, chunks, record_activations) for chunks in passes]
    )


def _split_into_passes(requests: Sequence[PrefillRequest], max_tokens: int) -> Iterator[list[_Chunk]]:
    """Yield the chunks of each forward pass, in order. A request is split only if it exceeds `max_tokens` alone."""
    chunks: list[_Chunk] = []
    token_count = 0
    prefix_token_count = 0
    prefix_ends: set[int] = set()  # the last block of each prefix
    for request in requests:
        for start, end in _iter_chunk_ranges(request, max_tokens):
            is_full = token_count + end - start > max_tokens or prefix_token_count > _PREFIX_BUDGET_FACTOR * max_tokens
            if chunks and is_full:
                yield chunks
                chunks = []
                token_count = 0
                prefix_token_count = 0
                prefix_ends.clear()
            chunks.append(_Chunk(request, start, end))
            token_count += end - start
            if start and (prefix_end := request.shared_blocks[start // BLOCK_SIZE - 1]) not in prefix_ends:
                prefix_ends.add(prefix_end)
                prefix_token_count += start
    yield chunks


def _iter_chunk_ranges(request: PrefillRequest, max_tokens: int) -> Iterator[tuple[int, int]]:
    """Yield each chunk's start and end. None ends within a run of image keys, which may attend to each other."""
    token_ids = request.token_ids
    start = request.start
    while start < len(token_ids):
        end = start + max_tokens
        while end < len(token_ids) and token_ids[end - 1] < 0 and token_ids[end] < 0:
            end += BLOCK_SIZE
        yield start, min(end, len(token_ids))
        start = end


def _group_by_cached_prefix(chunks: Sequence[_Chunk]) -> dict[tuple[int, ...], list[int]]:
    """Return the indices of `chunks`, by the leading blocks that were written before their forward pass."""
    unwritten_blocks: set[int] = set()
    groups: dict[tuple[int, ...], list[int]] = {}
    for chunk_index, chunk in enumerate(chunks):
        blocks = chunk.request.shared_blocks
        cached_count = chunk.start // BLOCK_SIZE
        while cached_count and blocks[cached_count - 1] in unwritten_blocks:
            cached_count -= 1
        groups.setdefault(tuple(blocks[:cached_count]), []).append(chunk_index)
        unwritten_blocks.update(blocks[chunk.start // BLOCK_SIZE : chunk.end // BLOCK_SIZE])
    return groups


def _pack_chunks(chunks: Sequence[_Chunk]) -> tuple[list[PackedBatch], Indices, list[Indices]]:
    """Return one packed batch per cached prefix, the blocks of those prefixes, and each chunk's token indices."""
    packed_batches = []
    prefix_blocks: list[int] = []
    token_indices: dict[int, Indices] = {}
    offset = 0
    for blocks, chunk_indices in _group_by_cached_prefix(chunks).items():
        contexts = [chunks[index].request.token_ids[: chunks[index].end] for index in chunk_indices]
        (packed_batch,) = plan_packed_batches(contexts, [0] * len(contexts), sys.maxsize, len(blocks) * BLOCK_SIZE)
        for context_index, path in packed_batch.paths.items():
            chunk_index = chunk_indices[context_index]
            token_indices[chunk_index] = offset + path[chunks[chunk_index].start - packed_batch.start :]
        packed_batches.append(packed_batch)
        prefix_blocks += blocks
        offset += len(packed_batch)
    return packed_batches, np.array(prefix_blocks, np.int64), [token_indices[index] for index in range(len(chunks))]


def _plan_writes(chunk: _Chunk, token_indices: Indices) -> Iterator[Indices]:
    """Yield arrays of shape [3, writes]: the index of a token in the forward pass, and its block and offset."""
    request = chunk.request
    blocks = np.array(request.shared_blocks[chunk.start // BLOCK_SIZE : chunk.end // BLOCK_SIZE], dtype=np.int64)
    shared_indices, last_indices = np.split(token_indices, [len(blocks) * BLOCK_SIZE])
    writes = np.stack([shared_indices, blocks.repeat(BLOCK_SIZE), np.arange(len(shared_indices)) % BLOCK_SIZE])
    yield writes[:, max(request.matched_count * BLOCK_SIZE - chunk.start, 0) :]
    if chunk.is_last:
        copies = np.broadcast_arrays(last_indices, np.array(request.last_blocks)[:, None], np.arange(len(last_indices)))
        yield np.stack(copies).reshape(3, -1)


def _make_recurrence(
    model: LanguageModel,
    state_cache: StateCache,
    packed_batches: Sequence[PackedBatch],
    indexed_chunks: Sequence[tuple[_Chunk, Indices]],
) -> RecurrentMetadata | None:
    """Return the metadata of a hybrid model's recurrent layers in one forward pass, or None for any other model."""
    if not model.state_shapes:
        return None
    chunks = [chunk for chunk, _ in indexed_chunks]
    # A packed batch starts where its first chunk does.
    first_chunks = [chunks[chunk_indices[0]] for chunk_indices in _group_by_cached_prefix(chunks).values()]
    source_slots = [chunk.request.states.get_source_slot(chunk.start) for chunk in first_chunks]
    writes = [
        chunk.request.states.plan_writes(chunk.start, indices, chunk.is_last) for chunk, indices in indexed_chunks
    ]
    return make_prefill_recurrence(model, state_cache, packed_batches, source_slots, writes)


def _run_pass(
    model: LanguageModel,
    cache: KVCache,
    state_cache: StateCache,
    routing_cache: RoutingCache,
    chunks: Sequence[_Chunk],
    record_activations: bool,
) -> Tensor:
    """Run `chunks` in one forward pass. Return the last hidden state of each request that ends in it."""
    packed_batches, prefix_blocks, token_indices = _pack_chunks(chunks)
    indexed_chunks = list(zip(chunks, token_indices, strict=True))
    arrays = [
        np.concatenate([packed_batch.token_ids for packed_batch in packed_batches]),
        np.concatenate([model.compute_rotary_positions(packed_batch) for packed_batch in packed_batches]),
        np.array([indices[-1] for chunk, indices in indexed_chunks if chunk.is_last], dtype=np.int64),
        prefix_blocks,
        np.concatenate([writes for pair in indexed_chunks for writes in _plan_writes(*pair)], 1).ravel(),
    ]
    uploaded = upload_array(np.concatenate(arrays), model.device.torch_device)
    token_ids, positions, last_indices, prefixes, writes = uploaded.split_with_sizes([len(array) for array in arrays])
    has_images = any(map(has_image_keys, packed_batches))
    spans = [
        PrefillSpan(chunk.start, indices, [*chunk.request.shared_blocks, chunk.request.last_blocks[0]])
        for chunk, indices in indexed_chunks
    ]
    batch = PrefillBatch(packed_batches, spans, prefixes, writes.view(3, -1), last_indices, cache)
    attention = model.backend.make_paged_prefill_attention(batch)
    with (
        use_recurrent_metadata(_make_recurrence(model, state_cache, packed_batches, indexed_chunks)),
        model.backend.record_prefill(packed_batches) if record_activations else nullcontext(),
        model.routing.record_experts() if model.routing else nullcontext() as get_expert_ids,
    ):
        hidden_states = model.compute_hidden_states(token_ids, positions, attention, has_images)
    if get_expert_ids:
        sources, blocks, offsets = batch.writes.unbind()
        routing_cache.write_slots(blocks * BLOCK_SIZE + offsets, get_expert_ids()[sources])
    return hidden_states.index_select(0, last_indices)
