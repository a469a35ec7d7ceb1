"""The `Backend` for NVIDIA GPUs. Importing this module imports Triton."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from rollforge.distributed.cuda_graph import CudaGraphPool, GraphCaptureError
from rollforge.models.attention import AttentionMetadata, AttentionParams
from rollforge.models.backends.base import Backend
from rollforge.models.backends.cuda.decode_attention import TritonDecodeAttention
from rollforge.models.backends.cuda.decode_recurrence import TritonDecodeRecurrence
from rollforge.models.backends.cuda.decoder import FusedDecoder, supports_fused_decoder
from rollforge.models.backends.cuda.fla_scan import select_segment_scan
from rollforge.models.backends.cuda.head import apply_head, compute_target_logprobs
from rollforge.models.backends.cuda.modules import Forwards, make_cached_forwards
from rollforge.models.backends.cuda.probe import verify_decoding
from rollforge.models.backends.cuda.sampling import sample_tokens
from rollforge.models.backends.cuda.tree_attention import FusedPrefillAttention, FusedTreeAttention
from rollforge.models.backends.cuda.weights import ComputeWeights, LinearWeight
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.language_model import Backbone, LanguageModel
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.packing import Indices, PackedBatch
from rollforge.models.parallel.plan import find_split_linear_layers
from rollforge.models.recurrent.chunked_scan import SegmentScan
from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.metadata import RecurrentMetadata
from rollforge.models.sampling import KeptSets, SamplingBatch
from rollforge.models.tree_attention import PastKeyValues, TreeAttention
from rollforge.utils.log import log_info


class CudaBackend(Backend):
    """Runs Triton kernels on cached compute weights. It also runs on a CPU, in Triton's interpreter.

    `FusedDecoder` runs the architectures that it supports, and any other runs its own modules. If FSDP2 gathers one
    layer at a time, the modules also keep their own weights, since a cached copy would not be sharded.
    """

    has_static_shapes = True

    def __init__(
        self, model: LanguageModel, attention_params: dict[nn.Module, AttentionParams], logit_tolerance: float
    ) -> None:
        """Create the compute weights of `model`, and make its modules use them.

        `attention_params` maps each attention layer to the parameters that it passes to `AttentionMetadata`.
        `logit_tolerance` is the relative error that `prepare_decoding` accepts.
        """
        backbone = get_text_backbone(model.network)
        self._logit_tolerance = logit_tolerance
        self.graph_pool = CudaGraphPool(model.device.torch_device) if _supports_graphs(model) else None
        self.weights = ComputeWeights(model)
        self.segment_scan_planner = select_segment_scan(model)
        self.decoder: FusedDecoder | None = None
        self._head_weight: LinearWeight | None = None
        self._forwards: Forwards = {}
        if model.sharding and model.sharding.trains_by_layer:
            return
        modules = [] if isinstance(model, Backbone) else [model.head]  # a scalar head runs in float32
        if modules and type(model.head) is nn.Linear and model.head.bias is None:
            self._head_weight = self.weights.make_linear_weight(model.head)
        if supports_fused_decoder(backbone.config) and not _has_split_output_bias(model) and not model.is_quantized:
            self.decoder = FusedDecoder(backbone, self.weights, attention_params, model.parallel)
            self.activation_bytes_per_token = self.decoder.activation_bytes_per_token
        else:
            modules += backbone.modules()
        self._forwards = make_cached_forwards(modules, self.weights)
        for module, forward in self._forwards.items():
            module.forward = forward

    def restore_modules(self) -> None:
        """Undo the changes to the model's modules, so that another backend can run them."""
        for module in self._forwards:
            del module.forward

    def get_head_weight(self, model: LanguageModel) -> LinearWeight | None:
        """Return the current compute weight of the LM head, or None if `model.head` must be called instead."""
        if isinstance(model, Backbone):
            return None
        self.weights.refresh_copies()
        return self._head_weight

    def apply_head(self, model: LanguageModel, hidden_states: Tensor) -> Tensor:
        head = self.get_head_weight(model)
        return apply_head(head, hidden_states) if head else super().apply_head(model, hidden_states)

    def compute_target_logprobs(
        self, model: LanguageModel, hidden_states: Tensor, target_ids: Tensor, temperature: float
    ) -> Tensor:
        head = self.get_head_weight(model)
        if head is None:
            return super().compute_target_logprobs(model, hidden_states, target_ids, temperature)
        return compute_target_logprobs(
            head,
            hidden_states,
            target_ids,
            temperature=temperature,
            logit_scale=model.logit_scale,
            logit_cap=model.logit_cap,
        )

    def run_backbone(
        self, model: LanguageModel, token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata
    ) -> Tensor:
        """Return the last hidden states, [tokens, hidden_size], in the compute dtype or in float32."""
        if self.decoder and model.sharding and not model.sharding.is_gathered:
            raise RuntimeError("The model's weights are sharded. Call model.sharding.gather_weights() first.")
        self.weights.refresh_copies()
        if self.decoder is None or (model.sharding and model.is_adapter_disabled):
            return super().run_backbone(model, token_ids, positions, attention_metadata)
        with torch.cuda.device_of(token_ids):  # Triton launches on the current device
            return self.decoder.compute_hidden_states(token_ids, positions, attention_metadata, model.is_checkpointing)

    def sample_tokens(
        self, logits: Tensor, batch: SamplingBatch, kept_sets: KeptSets | None = None
    ) -> tuple[Tensor, Tensor]:
        return sample_tokens(logits, batch, kept_sets)

    def make_tree_attention(
        self, packed_batch: PackedBatch, past_key_values: PastKeyValues, retain_kv: bool
    ) -> TreeAttention:
        return FusedTreeAttention(packed_batch, past_key_values, retain_kv)

    def make_prefill_attention(self, packed_batches: Sequence[PackedBatch]) -> AttentionMetadata:
        return FusedPrefillAttention(packed_batches)

    def plan_segment_scan(self, segments: Sequence[Indices], device: torch.device) -> SegmentScan:
        return self.segment_scan_planner(segments, device)

    def make_decode_recurrence(self, model: LanguageModel, batch: StateBatch) -> RecurrentMetadata:
        return TritonDecodeRecurrence(batch)

    def list_weight_copies(self) -> list[Tensor]:
        return self.weights.list_copies()

    def invalidate_weight_caches(self) -> None:
        """Refresh the compute weights before their next use. FSDP2 has not gathered the new weights yet."""
        self.weights.is_stale = True

    def prepare_decoding(self, model: LanguageModel) -> None:
        """Compile and verify a decode step. If that fails, replace the backend of `model` with the reference."""
        verify_decoding(model, self._logit_tolerance)

    def make_decode_attention(self, batch: DecodeBatch) -> AttentionMetadata:
        return TritonDecodeAttention(batch)

    def capture_step[T](self, function: Callable[[], T]) -> Callable[[], T]:
        """Return a function that replays `function` as a CUDA graph, or `function` if it cannot be captured."""
        if self.graph_pool is None:
            return function
        self.weights.refresh_copies()
        try:
            replay_graph = self.graph_pool.capture(function)
        except GraphCaptureError as error:
            self.graph_pool = None
            log_info(f"Decoding without CUDA graphs, which is slower. {str(error).splitlines()[0]}")
            return function

        def replay_with_current_weights() -> T:
            self.weights.refresh_copies()
            return replay_graph()

        return replay_with_current_weights


def _has_split_output_bias(model: LanguageModel) -> bool:
    """Return whether a row-wise layer has a bias, which `FusedDecoder` would add on every tensor-parallel rank."""
    if model.parallel is None or model.parallel.tensor_group.size == 1:
        return False
    return any(dim == 1 and layer.bias is not None for layer, dim in find_split_linear_layers(model.network).items())


def _supports_graphs(model: LanguageModel) -> bool:
    """Return False if a decode step of `model` is known to read tensors that move, or to synchronize with the host."""
    if model.device.is_cpu or (model.parallel and model.parallel.sampler_group.size > 1):
        return False
    # FSDP2 reallocates the gathered parameters in every step, and only `FusedDecoder` never reads them.
    config = model.network.config.get_text_config()
    if model.sharding and (model.sharding.trains_by_layer or not supports_fused_decoder(config)):
        return False
    # These rotary embeddings select their frequencies on the host, from the largest position.
    rope_types = [str(getattr(module, "rope_type", "")) for module in model.network.modules()]
    return not any("dynamic" in rope_type or "longrope" in rope_type for rope_type in rope_types)
