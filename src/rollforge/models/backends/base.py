"""The interface between a language model and its device-specific kernels, with a plain PyTorch implementation."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollforge.models.attention import AttentionMetadata, use_attention_metadata
from rollforge.models.decode_attention import DecodeAttention, DecodeBatch
from rollforge.models.grouped_decode_attention import GroupedDecodeAttention
from rollforge.models.head import select_target_logprobs
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.packing import Indices, PackedBatch
from rollforge.models.prefill_attention import PagedPrefillAttention, PrefillBatch
from rollforge.models.recurrent.chunked_scan import ChunkedScan, SegmentScan
from rollforge.models.recurrent.decode_recurrence import DecodeRecurrence, StateBatch
from rollforge.models.recurrent.metadata import RecurrentMetadata
from rollforge.models.sampling import KeptSets, SamplingBatch, sample_tokens
from rollforge.models.tree_attention import PastKeyValues, PrefillAttention, TreeAttention

if TYPE_CHECKING:
    from rollforge.models.language_model import LanguageModel


class Backend:
    """Runs the unmodified modules with PyTorch attention, on any device and in any precision.

    A subclass overrides the methods that it has faster kernels for, and must match these results up to rounding.
    `loading.prepare_model` selects the backend. Reusing the sampler's activations in the learner is optional.
    """

    # If True, decode steps are padded to a few shapes, go through `capture_step`, and overlap with the host's work.
    has_static_shapes = False
    activation_bytes_per_token: int | None = None  # None if the model's modules determine it

    def make_view(self) -> "Backend":
        """Return a backend for another model over the same network. It shares the kernels, but no cached results."""
        return self

    def prepare_decoding(self, model: "LanguageModel") -> None:
        """Compile and verify the decode kernels. Only a model that will sample needs this."""

    def freeze_weights(self, model: "LanguageModel") -> None:
        """Declare that `model` will only sample from now on. The backend may repack its weights and free them."""

    def run_backbone(
        self, model: "LanguageModel", token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata
    ) -> Tensor:
        """Return the last hidden states, [tokens, hidden_size], for `token_ids` and `positions` of shape [tokens]."""
        inputs = {"input_ids": token_ids[None], "position_ids": positions[None], "use_cache": False}
        with use_attention_metadata(attention_metadata):
            return get_text_backbone(model.network)(**inputs)[0].squeeze(0)  # type: ignore[no-any-return]

    def run_decode_step(self, model: "LanguageModel", batch: DecodeBatch, record_activations: bool) -> Tensor:
        """Write each row's new token to the KV cache, and return its hidden state, [rows, hidden_size].

        With `record_activations`, the backend may retain activations for `replay_activations`.
        """
        return model.compute_hidden_states(batch.token_ids, batch.rotary_positions, self.make_decode_attention(batch))

    def make_decode_attention(self, batch: DecodeBatch) -> AttentionMetadata:
        """Return the attention of a decode step over `batch`, which also writes the new keys and values."""
        if batch.positions.is_cpu and not self.has_static_shapes:
            return GroupedDecodeAttention(batch)
        return DecodeAttention(batch)

    def capture_step[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Return a faster equivalent of `function`, a decode step over static buffers.

        It may be run here. The result must stay valid when the weights change and when the KV cache moves.
        """
        return function

    def apply_head(self, model: "LanguageModel", hidden_states: Tensor) -> Tensor:
        """Return the head's float32 output, [tokens, vocab_size], before the model's logit scale and soft cap."""
        with model.device.autocast():
            return model.head(hidden_states).float()  # type: ignore[no-any-return]

    def compute_target_logprobs(
        self, model: "LanguageModel", hidden_states: Tensor, target_ids: Tensor, temperature: float
    ) -> Tensor:
        """Return the log-prob of each target, [tokens], at `temperature`. The result supports one backward pass."""
        return select_target_logprobs(model.compute_logits(hidden_states), target_ids, temperature)

    def sample_tokens(
        self, logits: Tensor, batch: SamplingBatch, kept_sets: KeptSets | None = None
    ) -> tuple[Tensor, Tensor]:
        """Return each row's token id and log-prob, as `sampling.sample_tokens` defines them, without synchronizing."""
        return sample_tokens(logits, batch, kept_sets)

    def make_tree_attention(
        self, packed_batch: PackedBatch, past_key_values: PastKeyValues, retain_kv: bool
    ) -> TreeAttention:
        """Return the attention for a training or scoring pass over `packed_batch`."""
        return TreeAttention(packed_batch, past_key_values, retain_kv)

    def make_prefill_attention(self, packed_batches: Sequence[PackedBatch]) -> AttentionMetadata:
        """Return the attention for one pass over `packed_batches`, which takes the inputs of `PrefillAttention`."""
        return PrefillAttention(packed_batches)

    def make_paged_prefill_attention(self, batch: PrefillBatch) -> AttentionMetadata:
        """Return the attention for a pass over `batch`, which also writes the new keys and values.

        With it, `run_backbone` may return arbitrary values for the tokens that are not in `batch.output_indices`.
        """
        return PagedPrefillAttention(self.make_prefill_attention(batch.packed_batches), batch)

    def plan_segment_scan(self, segments: Sequence[Indices], device: torch.device) -> SegmentScan:
        """Return the scan of a hybrid model's recurrent layers over `segments`, which are sorted longest first."""
        return ChunkedScan(segments, device)

    def make_decode_recurrence(self, model: "LanguageModel", batch: StateBatch) -> RecurrentMetadata:
        """Return the metadata with which a hybrid model's recurrent layers advance the states of `batch`."""
        return DecodeRecurrence(batch)

    def start_activation_cache(self) -> None:
        """Start retaining the activations that the sampler records, until `invalidate_weight_caches`."""

    def record_prefill(self, packed_batches: Sequence[PackedBatch]) -> AbstractContextManager[None]:
        """Return a context that may retain the activations of one forward pass over `packed_batches`, concatenated."""
        return nullcontext()

    def replay_activations(self, packed_batch: PackedBatch) -> AbstractContextManager[None]:
        """Return a context in which one forward pass over `packed_batch` may reuse retained activations."""
        return nullcontext()

    def list_weight_copies(self) -> list[Tensor]:
        """Return the tensors in which the backend keeps copies of the model's weights."""
        return []

    def invalidate_weight_caches(self) -> None:
        """Invalidate all cached values that depend on the weights. Call this after the weights change."""
