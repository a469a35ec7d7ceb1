"""The `Backend` for float32 on a CPU."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from rollforge.errors import RollforgeError
from rollforge.models.attention import AttentionMetadata
from rollforge.models.backends.base import Backend
from rollforge.models.backends.cpu.activation_cache import ActivationCache, MlpActivations
from rollforge.models.backends.cpu.decoder import SUPPORTED_ARCHITECTURES, CpuDecoder
from rollforge.models.backends.cpu.matmul import get_numba_kernels
from rollforge.models.backends.cpu.modules import CpuKernels
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.language_model import LanguageModel
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.packing import PackedBatch, plan_packed_batches
from rollforge.models.packing_check import PROBE_SEQUENCE, ProbeAttention, is_close
from rollforge.models.prefill_attention import PrefillBatch
from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.metadata import RecurrentMetadata

if TYPE_CHECKING:
    from rollforge.models.backends.cpu.packed_decoder import PackedDecoder


class CpuBackend(Backend):
    """Decodes with Numba kernels and `CpuDecoder` where they apply, and caches the sampler's MLP activations."""

    def __init__(self, kernels: CpuKernels) -> None:
        self._kernels = kernels
        self.decoder: CpuDecoder | None = None
        self.packed_decoder: PackedDecoder | None = None
        self.activation_cache: ActivationCache | None = None  # written by the sampler and read by the learner

    def make_view(self) -> Backend:
        """Return a backend with the same module kernels, and no decoder or activation cache."""
        return CpuBackend(self._kernels)

    @torch.inference_mode()
    def prepare_decoding(self, model: LanguageModel) -> None:
        """Compile the Numba kernels, and set `decoder` if `CpuDecoder` reproduces the model's hidden states."""
        if get_numba_kernels(model.head.weight):
            from rollforge.models.backends.cpu.numba_attention import compile_attention_kernel

            compile_attention_kernel()
            if model.state_shapes:
                from rollforge.models.backends.cpu.recurrence import compile_recurrence_kernels

                compile_recurrence_kernels()
        backbone = get_text_backbone(model.network)
        if backbone.config.model_type not in SUPPORTED_ARCHITECTURES or model.is_quantized:
            return
        token_ids, positions, attention = _make_probe_inputs(model)
        expected = model.compute_hidden_states(token_ids, positions, attention)
        decoder = CpuDecoder(backbone, self._kernels.get_effective_weight, attention.params_by_layer)
        if is_close(decoder.compute_hidden_states(*_make_probe_inputs(model))[0], expected, 2e-5):
            self.decoder = decoder

    @torch.inference_mode()
    def freeze_weights(self, model: LanguageModel) -> None:
        """Replace the model's modules with `PackedDecoder` if it applies. Call `prepare_decoding` first."""
        backbone = get_text_backbone(model.network)
        is_supported = self.decoder and not model.adapter and backbone.config.hidden_act == "silu"
        if not is_supported or not get_numba_kernels(model.head.weight):
            return
        from rollforge.models.backends.cpu.numba_prefill import compile_prefill_kernel  # imports Numba
        from rollforge.models.backends.cpu.packed_decoder import PackedDecoder

        compile_prefill_kernel()
        token_ids, positions, attention = _make_probe_inputs(model)
        expected = model.head(model.compute_hidden_states(token_ids, positions, attention))
        self.decoder = None
        self.packed_decoder = PackedDecoder(backbone, model.head, attention.params_by_layer)
        model.head.forward = self.packed_decoder.compute_logits
        if not is_close(model.head(model.compute_hidden_states(*_make_probe_inputs(model))), expected, 2e-4):
            raise RollforgeError("The packed CPU kernels change the logits. Set NUMBA_DISABLE_JIT=1 to disable them.")

    def run_backbone(
        self, model: LanguageModel, token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata
    ) -> Tensor:
        """Return the last hidden states, [tokens, hidden_size], from `PackedDecoder` if the weights are frozen."""
        if self.packed_decoder:
            return self.packed_decoder.compute_hidden_states(token_ids, positions, attention_metadata)
        return super().run_backbone(model, token_ids, positions, attention_metadata)

    def run_decode_step(self, model: LanguageModel, batch: DecodeBatch, record_activations: bool) -> Tensor:
        """Decode one token for each sequence in `batch`, and return the hidden states, [sequences, hidden_size].

        With `record_activations`, add the MLP outputs to the activation cache, if it is active.
        """
        attention: AttentionMetadata
        if get_numba_kernels(model.head.weight):
            from rollforge.models.backends.cpu.attention import NumbaDecodeAttention

            attention = NumbaDecodeAttention(batch)
        else:
            attention = self.make_decode_attention(batch)
        inputs = (batch.token_ids, batch.rotary_positions, attention)
        if self.packed_decoder:
            return self.packed_decoder.compute_hidden_states(*inputs)
        cache = self.activation_cache if record_activations else None
        if self.decoder:
            hidden_states, activations = self.decoder.compute_hidden_states(*inputs)
        else:
            with self._collect_activations(cache is not None) as activations:
                hidden_states = model.compute_hidden_states(*inputs)
        if cache and activations:
            cache.record_decode_step(batch, activations)
        return hidden_states

    def make_paged_prefill_attention(self, batch: PrefillBatch) -> AttentionMetadata:
        if not self.packed_decoder:
            return super().make_paged_prefill_attention(batch)
        from rollforge.models.backends.cpu.attention import NumbaPrefillAttention

        return NumbaPrefillAttention(batch)

    def make_decode_recurrence(self, model: LanguageModel, batch: StateBatch) -> RecurrentMetadata:
        if numba_kernels := get_numba_kernels(model.head.weight):
            from rollforge.models.backends.cpu.recurrence import NumbaDecodeRecurrence

            numba_kernels.sync_thread_count()
            return NumbaDecodeRecurrence(batch)
        return super().make_decode_recurrence(model, batch)

    def start_activation_cache(self) -> None:
        """Start an empty activation cache."""
        self.activation_cache = ActivationCache()

    @contextmanager
    def record_prefill(self, packed_batches: Sequence[PackedBatch]) -> Iterator[None]:
        """Return a context that adds the MLP activations of `packed_batches` to the cache, if it is active."""
        cache = self.activation_cache
        with self._collect_activations(cache is not None) as activations:
            yield
        if cache and activations:
            start = 0
            for packed_batch in packed_batches:
                end = start + len(packed_batch)
                cache.record_prefill(packed_batch, [layer.slice_rows(start, end) for layer in activations])
                start = end

    def replay_activations(self, packed_batch: PackedBatch) -> AbstractContextManager[None]:
        """Return a context in which the MLPs reuse the cached activations of `packed_batch`, if all are cached."""
        activations = self.activation_cache.get_activations(packed_batch) if self.activation_cache else None
        return self._kernels.replay_activations(activations) if activations else nullcontext()

    def invalidate_weight_caches(self) -> None:
        """Drop the activation cache."""
        self.activation_cache = None

    def _collect_activations(self, enabled: bool) -> AbstractContextManager[list[MlpActivations]]:
        """Return a context that yields one forward pass's MLP activations, or an empty list unless `enabled`."""
        return self._kernels.record_activations() if enabled else nullcontext([])


def _make_probe_inputs(model: LanguageModel) -> tuple[Tensor, Tensor, ProbeAttention]:
    """Return the token ids, the positions and a new attention for PROBE_SEQUENCE."""
    (packed_batch,) = plan_packed_batches([PROBE_SEQUENCE], [0], max_tokens=len(PROBE_SEQUENCE))
    token_ids, positions = model.to_tensor(packed_batch.token_ids), model.to_tensor(packed_batch.positions)
    return token_ids, positions, ProbeAttention(packed_batch)
