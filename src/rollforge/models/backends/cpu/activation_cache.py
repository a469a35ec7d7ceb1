"""MLP activations recorded during sampling, so that the learner does not recompute them.

Given an MLP's output, the learner's forward pass skips that MLP, and its backward pass recomputes the gate and up
projections on demand. This saves one of the three matrix multiplications, and about as much memory as the cache uses.
While prompts make up at least half of the tokens and capacity remains, their gate and up projections are cached too,
which saves the other two. For a layer's experts, the first projection is always cached with the output. Attention,
routers and the LM head are always recomputed, so `logprob_gap` still compares two separate computations.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import groupby

import torch
from torch import Tensor

from rollforge.models.decode_attention import DecodeBatch, DecodedSequence
from rollforge.models.packing import PackedBatch

_ROOT_NODE = 0
_MISSING_NODE = -1
_MAX_CACHE_BYTES = 1 << 30  # beyond this, tokens are not recorded and the learner recomputes them


@dataclass(slots=True)
class MlpActivations:
    """The tensors of one layer's MLP in one forward pass."""

    output: Tensor  # [tokens, hidden_size], followed for experts by their ids and first projections
    # Contiguous token spans, as (offset, gate projection, up projection). Tensors are [intermediate_size, tokens].
    intermediates: list[tuple[int, Tensor, Tensor]] = field(default_factory=list)

    def slice_rows(self, start: int, end: int) -> "MlpActivations":
        """Return the activations of tokens [start, end). `intermediates` must be empty or cover every token."""
        intermediates = [
            (0, gate_output[:, start:end], up_output[:, start:end]) for _, gate_output, up_output in self.intermediates
        ]
        return MlpActivations(self.output[start:end], intermediates)


class ActivationCache:
    """A prefix tree with one node per token that the sampler processed. It is valid for one weights version."""

    def __init__(self) -> None:
        self._children: dict[tuple[int, int], int] = {}
        self._outputs: dict[int, Tensor] = {}  # node -> the layers' concatenated outputs
        self._output_widths: list[int] = []
        self._prefills: list[Sequence[MlpActivations]] = []
        self._prefill_locations: dict[int, tuple[int, int]] = {}  # node -> (index in _prefills, token offset)
        self._last_nodes: dict[tuple[DecodedSequence, int], int] = {}  # of the last decode step, by position
        self._output_bytes = 0
        self._intermediate_bytes = 0

    def record_decode_step(self, batch: DecodeBatch, activations: Sequence[MlpActivations]) -> None:
        """Add each token of `batch` as a child of its sequence's previous token, with its per-layer `activations`."""
        token_outputs = self._iter_token_outputs(activations)
        self._maybe_evict_intermediates()
        find_node = cache(self._find_node)  # a group has one prompt
        nodes = {}
        rows = zip(batch.sequences, batch.token_ids.tolist(), batch.positions.tolist(), strict=True)
        for sequence, token_id, position in rows:
            parent = self._last_nodes.get((sequence, position - 1)) or find_node(sequence.context[:position])
            nodes[sequence, position] = self._get_or_add_child(parent, token_id, next(token_outputs, None))
        self._last_nodes = nodes

    def record_prefill(self, packed_batch: PackedBatch, activations: Sequence[MlpActivations]) -> None:
        """Record the prefill of `packed_batch`. `activations` has one entry per layer."""
        self._intermediate_bytes += sum(
            2 * gate_output.nbytes for layer in activations for _, gate_output, _ in layer.intermediates
        )
        nodes = self._walk_tree(packed_batch, self._iter_token_outputs(activations))
        if all(layer.intermediates for layer in activations):
            self._prefill_locations |= {node: (len(self._prefills), offset) for offset, node in enumerate(nodes)}
            self._prefills.append(
                [MlpActivations(layer.output.new_empty(0), layer.intermediates) for layer in activations]
            )
        self._maybe_evict_intermediates()

    def get_activations(self, packed_batch: PackedBatch) -> Sequence[MlpActivations] | None:
        """Return each layer's activations for `packed_batch`, or None if any of its tokens is not cached."""
        nodes = self._walk_tree(packed_batch, iter(()))
        if _MISSING_NODE in nodes:
            return None
        outputs = torch.stack([self._outputs[node] for node in nodes]).split_with_sizes(self._output_widths, 1)
        activations = [MlpActivations(output) for output in outputs]
        # Consecutive tokens form a span if they come from the same prefill and have the same shift in offset.
        locations = [self._prefill_locations.get(node) for node in nodes]

        def get_span_key(index: int) -> tuple[int, int] | None:
            location = locations[index]
            return None if location is None else (location[0], location[1] - index)

        for span_key, span in groupby(range(len(nodes)), get_span_key):
            if span_key is None:
                continue
            prefill_index, shift = span_key
            indices = list(span)
            for layer, cached in zip(activations, self._prefills[prefill_index], strict=True):
                ((_, gate_output, up_output),) = cached.slice_rows(
                    indices[0] + shift, indices[-1] + shift + 1
                ).intermediates
                layer.intermediates.append((indices[0], gate_output, up_output))
        return activations

    def _maybe_evict_intermediates(self) -> None:
        """Drop the cached gate and up projections if the cache is full or prompts are under half of its tokens."""
        if self._output_bytes + self._intermediate_bytes > _MAX_CACHE_BYTES or len(self._outputs) > 2 * len(
            self._prefill_locations
        ):
            self._prefills = []
            self._prefill_locations = {}

    def _iter_token_outputs(self, activations: Sequence[MlpActivations]) -> Iterator[Tensor]:
        """Return an iterator over each token's concatenated MLP outputs. It is empty if the cache is full."""
        outputs = [layer.output for layer in activations]
        self._output_bytes += sum(output.nbytes for output in outputs)
        self._output_widths = [output.shape[1] for output in outputs]
        return iter(torch.cat(outputs, 1) if self._output_bytes <= _MAX_CACHE_BYTES else ())

    def _find_node(self, token_ids: Sequence[int]) -> int:
        """Return the node of the last token of `token_ids`, or _MISSING_NODE if that sequence is not cached."""
        node = _ROOT_NODE
        for token_id in token_ids:
            node = self._children.get((node, token_id), _MISSING_NODE)
        return node

    def _walk_tree(self, packed_batch: PackedBatch, token_outputs: Iterator[Tensor]) -> list[int]:
        """Return the node of each token in `packed_batch`, adding missing nodes while `token_outputs` has items."""
        path = [self._find_node(packed_batch.prefix.tolist())]
        nodes = []
        for token_id, position in zip(packed_batch.token_ids.tolist(), packed_batch.positions.tolist(), strict=True):
            del path[position - packed_batch.start + 1 :]
            path.append(self._get_or_add_child(path[-1], token_id, next(token_outputs, None)))
            nodes.append(path[-1])
        return nodes

    def _get_or_add_child(self, node: int, token_id: int, output: Tensor | None) -> int:
        if (node, token_id) not in self._children and node != _MISSING_NODE and output is not None:
            child = self._children[node, token_id] = len(self._children) + 1
            self._outputs[child] = output
        return self._children.get((node, token_id), _MISSING_NODE)
