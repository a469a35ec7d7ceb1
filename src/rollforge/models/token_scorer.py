"""Runs the forward and backward passes of one `compute_token_logprobs` call.

Nothing here waits for the device, so on a GPU the host prepares each micro-batch while the previous one runs.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import zip_longest

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import embedding

from rollforge.distributed.transfers import upload_array
from rollforge.errors import InputError
from rollforge.models.head import LogitsReducer, select_target_logprobs
from rollforge.models.language_model import LanguageModel
from rollforge.models.micro_batches import MicroBatchLimits, get_lockstep_sharding
from rollforge.models.packing import Indices, PackedBatch, plan_packed_batches
from rollforge.models.sampler_records import RoutedInputs
from rollforge.models.tree_attention import PastKeyValues
from rollforge.types import TokenSequence
from rollforge.utils.tokens import count_distinct_tokens, find_trained_positions, select_positions

type TokenLoss = Callable[[Tensor, Tensor], Tensor]  # (values, token indices) -> scalar loss


@dataclass(frozen=True)
class ScoringOptions:
    """The arguments of `compute_token_logprobs` that define its result."""

    temperature: float = 1.0
    reducer: LogitsReducer | None = None
    loss: TokenLoss | None = None
    group_labels: Sequence[int] | None = None


class TokenScorer:
    """Plans the micro-batches of `sequences`. Running them fills `values`."""

    def __init__(
        self,
        model: LanguageModel,
        sequences: Sequence[TokenSequence],
        options: ScoringOptions,
        limits: MicroBatchLimits,
    ) -> None:
        self.model = model
        self.options = options
        self.limits = limits
        self.peak_token_count = 0  # of the largest micro-batch that has started
        all_positions = [find_trained_positions(sequence.trained) for sequence in sequences]
        scored_indices = [index for index, positions in enumerate(all_positions) if len(positions)]
        self.sequences = [sequences[index] for index in scored_indices]
        self.group_labels: list[int] = []
        if options.group_labels:
            labeled_positions = zip(options.group_labels, all_positions, strict=True)
            self.group_labels = [label for label, positions in labeled_positions if len(positions)]
        if any(sequence.trained[0] for sequence in self.sequences):
            raise ValueError("a sequence's first token cannot be trained: no earlier position predicts it")
        # The logits at position t - 1 score token t, so a sequence's last trained token is never an input.
        self.logit_positions = [all_positions[index] - 1 for index in scored_indices]
        pairs = zip(self.sequences, self.logit_positions, strict=True)
        self.input_ids = [_get_input_ids(model, sequence)[: positions[-1] + 1] for sequence, positions in pairs]
        self._routed_inputs = model.routing and RoutedInputs.from_sequences(
            self.sequences, self.input_ids, model.routing
        )
        if self._routed_inputs:  # `_replay_routing` converts each packed batch back to token ids
            self.input_ids = self._routed_inputs.keys
        token_counts = [len(positions) for positions in self.logit_positions]
        self.token_indices = np.split(np.arange(sum(token_counts)), np.cumsum(token_counts))  # per sequence
        value_shape = options.reducer.shape if options.reducer else ()
        self.values = torch.empty(sum(token_counts), *value_shape, device=model.device.torch_device)

    def plan_micro_batches(self) -> list[Callable[[], None]]:
        """Return one callable per micro-batch, which runs its forward pass and, with a loss, its backward pass."""
        max_tokens = self.limits.max_tokens
        if self.model.fallback_reason:
            return [partial(self._run_unpacked_sequence, index) for index in range(len(self.input_ids))]
        if len(set(self.group_labels)) < len(self.group_labels):
            packed_batches = list(self._pack_by_group_label(max_tokens))
        else:
            if get_lockstep_sharding(self.model):
                # A shared prefix runs its suffixes' passes as nested calls, which would desynchronize the ranks.
                prefix_limits = [0] * len(self.input_ids)
            else:
                prefix_limits = [int(positions[0]) for positions in self.logit_positions]
            packed_batches = plan_packed_batches(self.input_ids, prefix_limits, max_tokens)
        return [partial(self._run_packed_batch, packed_batch, {}) for packed_batch in packed_batches]

    def _pack_by_group_label(self, max_tokens: int) -> Iterator[PackedBatch]:
        """Yield packed batches that never split a label's sequences, even if those exceed `max_tokens`."""
        indices_by_label: defaultdict[int, list[int]] = defaultdict(list)
        for sequence_index, label in enumerate(self.group_labels):
            indices_by_label[label].append(sequence_index)
        bins: list[list[int]] = [[]]
        bin_tokens = 0
        for indices in sorted(indices_by_label.values(), key=lambda indices: self.input_ids[indices[0]]):
            token_count = count_distinct_tokens([self.input_ids[index] for index in indices])
            if bins[-1] and bin_tokens + token_count > max_tokens:
                bins.append([])
                bin_tokens = 0
            bins[-1] += indices
            bin_tokens += token_count
        for indices in bins:
            input_ids = [self.input_ids[index] for index in indices]
            (packed_batch,) = plan_packed_batches(input_ids, [0] * len(input_ids), sum(map(len, input_ids)))
            packed_batch.paths = {indices[index_in_bin]: path for index_in_bin, path in packed_batch.paths.items()}
            yield packed_batch

    def _begin_micro_batch(self, token_count: int) -> bool:
        """Record a micro-batch of `token_count` tokens, and return whether it uses activation checkpointing."""
        self.peak_token_count = max(self.peak_token_count, token_count)
        recompute = token_count > self.limits.max_stored_tokens
        if (sharding := get_lockstep_sharding(self.model)) and sharding.mesh_shape.expert > 1:
            # Recomputation sends the tokens to their experts again, so all ranks must take part.
            return bool(sharding.process_group.all_reduce_max(recompute))
        return recompute

    def _run_unpacked_sequence(self, sequence_index: int) -> None:
        model = self.model
        options = self.options
        input_ids = self.input_ids[sequence_index]
        with model.use_activation_checkpointing(self._begin_micro_batch(len(input_ids))):
            logits = model.compute_unpacked_logits(model.to_tensor(input_ids))
        logits = logits[model.to_tensor(self.logit_positions[sequence_index])]
        token_indices = model.to_tensor(self.token_indices[sequence_index])
        if options.reducer:
            values = options.reducer.reduce(logits, token_indices)
        else:
            target_ids = model.to_tensor(self._get_target_ids(sequence_index))
            values = select_target_logprobs(logits, target_ids, options.temperature)
        self.values[token_indices] = values.detach()
        if options.loss:
            options.loss(values, token_indices).backward()

    def _run_packed_batch(self, packed_batch: PackedBatch, past_key_values: PastKeyValues) -> None:
        """Run the forward and backward pass of `packed_batch` and, if it is a shared prefix, of its suffixes."""
        suffixes = packed_batch.suffixes
        # A shared prefix's activations stay in memory while its suffixes run.
        recompute = self._begin_micro_batch(len(packed_batch) + max(map(len, suffixes), default=0))
        packed_batch, routing_replay = self._replay_routing(packed_batch)
        with (
            routing_replay,
            self.model.use_activation_checkpointing(recompute),
            nullcontext() if recompute else self.model.backend.replay_activations(packed_batch),
        ):
            hidden_states, prefix_kv = self.model.run_packed_batch(
                packed_batch, past_key_values, retain_kv=bool(suffixes)
            )
        if not suffixes:
            self._run_head(packed_batch, hidden_states)
            return
        del hidden_states
        # Detach the shared prefix's keys, values and recurrent states. Each suffix accumulates gradients into them, and
        # the prefix's backward pass then runs once for all suffixes.
        detached_kv = {layer: tuple(map(_make_detached_leaf, tensors)) for layer, tensors in prefix_kv.items()}
        for suffix in suffixes:
            self._run_packed_batch(suffix, detached_kv)
        tensors = []
        gradients = []
        for layer in prefix_kv:
            for tensor, leaf in zip(prefix_kv[layer], detached_kv[layer], strict=True):
                if leaf.grad is not None:
                    tensors.append(tensor)
                    gradients.append(leaf.grad)
        if tensors:
            torch.autograd.backward(tensors, gradients)

    def _replay_routing(self, packed_batch: PackedBatch) -> tuple[PackedBatch, AbstractContextManager[None]]:
        """Return the batch to run for the planned `packed_batch`, and a context that selects the sampler's experts."""
        model = self.model
        if not (self._routed_inputs and model.routing):
            return packed_batch, nullcontext()
        packed_batch, expert_ids = self._routed_inputs.resolve_keys(packed_batch)
        local_ids = upload_array(expert_ids, model.device.torch_device)
        if model.parallel:
            local_ids = model.parallel.select_local_tokens(local_ids)
        return packed_batch, model.routing.replay_experts(local_ids)

    def _run_head(self, packed_batch: PackedBatch, hidden_states: Tensor) -> None:
        """Run the head in chunks on the rows of `hidden_states`, [tokens, hidden_size], that predict trained tokens."""
        loss = self.options.loss
        rows_per_chunk = self.limits.rows_per_chunk
        columns = [
            (
                path[self.logit_positions[index] - packed_batch.start],
                self.token_indices[index],
                self._get_target_ids(index),
            )
            for index, path in packed_batch.paths.items()
        ]
        rows, token_indices, target_ids = self.model.to_tensor(np.concatenate(columns, axis=1))
        # A group repeats its prompt's last row. Unlike `index_select`, this sums those gradients in a fixed order.
        selected_states = embedding(rows, hidden_states)
        state_chunks = [_make_detached_leaf(states) for states in selected_states.split(rows_per_chunk)]
        chunks = list(
            zip(state_chunks, token_indices.split(rows_per_chunk), target_ids.split(rows_per_chunk), strict=True)
        )
        if loss and self.group_labels:
            # The loss needs every chunk's values at once, but only the first chunks keep their autograd graph.
            retained_values = [self._score_chunk(*chunk) for chunk in chunks[: self.limits.retained_chunk_count]]
            with torch.no_grad():
                for chunk in chunks[len(retained_values) :]:
                    self._score_chunk(*chunk)
            gradients = compute_loss_gradient(loss, self.values[token_indices], token_indices)
            for chunk, gradient, values in zip_longest(chunks, gradients.split(rows_per_chunk), retained_values):
                (self._score_chunk(*chunk) if values is None else values).backward(gradient)
        else:
            for states, chunk_indices, chunk_target_ids in chunks:
                values = self._score_chunk(states, chunk_indices, chunk_target_ids)
                if loss:
                    loss(values, chunk_indices).backward()
        if loss:
            selected_states.backward(torch.cat([states.grad for states in state_chunks]))  # type: ignore[misc]

    def _score_chunk(self, hidden_states: Tensor, token_indices: Tensor, target_ids: Tensor) -> Tensor:
        """Compute one value per row of `hidden_states`, [tokens, hidden_size]. Store the values and return them."""
        if parallel := self.model.parallel:
            values = parallel.score_split_rows(self._compute_values, hidden_states, token_indices, target_ids)
        else:
            values = self._compute_values(hidden_states, token_indices, target_ids)
        self.values[token_indices] = values.detach()
        return values

    def _compute_values(self, hidden_states: Tensor, token_indices: Tensor, target_ids: Tensor) -> Tensor:
        if self.options.reducer:
            return self.options.reducer.reduce(self.model.compute_logits(hidden_states), token_indices)
        return self.model.compute_target_logprobs(hidden_states, target_ids, self.options.temperature)

    def _get_target_ids(self, sequence_index: int) -> Indices:
        token_ids = self.sequences[sequence_index].token_ids
        return select_positions(token_ids, self.logit_positions[sequence_index] + 1, np.int64)


def _get_input_ids(model: LanguageModel, sequence: TokenSequence) -> list[int]:
    """Return the token ids of `sequence`, with keys in place of its images' placeholders."""
    if not sequence.images:
        return sequence.token_ids
    return model.replace_image_placeholders(sequence.token_ids, sequence.images)


def compute_loss_gradient(loss: TokenLoss, values: Tensor, token_indices: Tensor) -> Tensor:
    """Return the gradient of `loss` with respect to `values`, without backpropagating into the model."""
    if not len(values):
        return values
    with torch.enable_grad():
        values = values.detach().requires_grad_()
        total = loss(values, token_indices)
        gradient = torch.autograd.grad(total, values, allow_unused=True)[0] if total.requires_grad else None
    if gradient is None:
        raise make_detached_loss_error("loss")
    return gradient


def make_detached_loss_error(label: str) -> InputError:
    """Return the error for the loss function `label`, whose result has no gradient with respect to the model."""
    return InputError(
        f"{label} returned a tensor without a gradient with respect to the model. Compute it from the first "
        "argument, without detach(), item(), torch.tensor() or no_grad(). For a zero loss, multiply that argument by 0."
    )


def _make_detached_leaf(tensor: Tensor) -> Tensor:
    return tensor.detach().requires_grad_(tensor.requires_grad)
