"""Enables sequence packing for a model if a probe shows that it reproduces the model's logits."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations import hub_kernels

from rollforge.models import attention
from rollforge.models.language_model import LanguageModel
from rollforge.models.layer_hooks import get_decoder_layers, replace_parameters, wrap_layers
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.network_reader import suppress_transformers_output
from rollforge.models.packing import PackedBatch, plan_packed_batches
from rollforge.models.recurrent.layers import HYBRID_LAYER_TYPES, install_recurrent_layers
from rollforge.models.tree_attention import TreeAttention

_SUPPORTED_LAYER_TYPES = {"full_attention", "sliding_attention"}

# The probe sequence shares a prefix with each neighbor and is packed after it, but must not be affected by it.
_NEIGHBOR_SEQUENCES = ([3, 4, 5, 6, 7, 8], [3, 4, 9, 11, 13, 12])
PROBE_SEQUENCE = [3, 4, 15, 14, 10]


def enable_fast_path(model: LanguageModel) -> None:
    """Switch `model`, whose precision must be float32, to packed attention, or else set its `fallback_reason`."""
    backbone = get_text_backbone(model.network)
    original_implementation = backbone.config._attn_implementation
    with use_float32_weights(model.network):
        model.fallback_reason = _find_unsupported_config(model) or _probe_packed_attention(model)
    if model.fallback_reason:
        backbone.set_attn_implementation(original_implementation)


def use_float32_weights(network: nn.Module) -> AbstractContextManager[None]:
    """Return a context in which 16-bit weights are converted to float32, for one layer at a time."""
    layers = get_decoder_layers(network)
    layer_modules = {module for layer in layers for module in layer.modules()}
    owners = {layer: list(layer.modules()) for layer in layers}
    owners |= {module: [module] for module in network.modules() if module not in layer_modules}
    wrappers = {}
    for owner, modules in owners.items():
        keys = [
            (module, name)
            for module in modules
            for name, parameter in module.named_parameters(recurse=False)
            if parameter.dtype != torch.float32
        ]
        if keys:
            wrappers[owner] = partial(_forward_in_float32, keys)
    return wrap_layers(wrappers)


def _forward_in_float32(
    keys: list[tuple[nn.Module, str]], forward: Callable[..., Any], /, *arguments: Any, **keywords: Any
) -> Any:
    """Call `forward` with float32 copies of the parameters that `keys` names."""
    # Some models cast the input of their head to the dtype of its weight.
    inputs = [value.float() if torch.is_tensor(value) and value.is_floating_point() else value for value in arguments]
    with replace_parameters({(module, name): getattr(module, name).float() for module, name in keys}):
        return forward(*inputs, **keywords)


def _find_unsupported_config(model: LanguageModel) -> str | None:
    """Return the reason why the model's config rules out packed attention, or None."""
    config = model.network.config.get_text_config()
    unsupported_types = set(getattr(config, "layer_types", None) or ()) - _SUPPORTED_LAYER_TYPES
    if model.state_shapes:
        unsupported_types -= HYBRID_LAYER_TYPES
    if unsupported_types:
        return f"it has {', '.join(sorted(unsupported_types))} layers"
    if getattr(config, "attention_chunk_size", None) or getattr(config, "index_topk", None):
        return "its attention is chunked or sparse"  # a short probe would not detect this
    return None


@contextmanager
def _use_pytorch_reference() -> Iterator[None]:
    """Make transformers ignore the installed kernel packages of recurrent layers, which are inexact in float32."""
    # It has no option for this, but ignores them during an export. It would also advise installing them.
    namespace = vars(hub_kernels)
    is_exporting = namespace.get("is_torchdynamo_exporting")
    namespace["is_torchdynamo_exporting"] = lambda: True
    try:
        with suppress_transformers_output():
            yield
    finally:
        namespace["is_torchdynamo_exporting"] = is_exporting


@torch.no_grad()
def _probe_packed_attention(model: LanguageModel) -> str | None:
    """Enable packed attention and compare its logits with the original ones. Return the reason for failure, or None."""
    with _use_pytorch_reference():
        expected = model.compute_unpacked_logits(model.to_tensor(PROBE_SEQUENCE))
    if expected.isnan().any():
        return "its logits are NaN"
    install_recurrent_layers(model.network)
    try:
        get_text_backbone(model.network).set_attn_implementation(attention.ATTENTION_IMPLEMENTATION)
        logits, logits_with_other_neighbor = (
            _compute_packed_logits(model, neighbor) for neighbor in _NEIGHBOR_SEQUENCES
        )
    except Exception as error:  # any architecture can be tried, and may fail in any way
        return f"it does not run on packed sequences ({type(error).__name__})"
    if not model.cache_bytes_per_token or not is_close(logits, logits_with_other_neighbor, 2e-5):
        return "it mixes tokens outside the attention interface of transformers"
    if not is_close(logits, expected, 2e-4):
        return "its output changes when sequences are packed"
    return None


def _compute_packed_logits(model: LanguageModel, neighbor: list[int]) -> Tensor:
    """Return the probe's logits, [tokens, vocab_size], when packed after `neighbor`. Set `cache_bytes_per_token`."""
    (packed_batch,) = plan_packed_batches(
        [neighbor, PROBE_SEQUENCE], [0, 0], max_tokens=len(neighbor) + len(PROBE_SEQUENCE)
    )
    attention_metadata = ProbeAttention(packed_batch)
    hidden_states = model.compute_packed_hidden_states(attention_metadata)
    retained_kv = attention_metadata.retained_kv
    kv_bytes = sum(tensor.nbytes for layer in attention_metadata.params_by_layer for tensor in retained_kv[layer])
    model.cache_bytes_per_token = kv_bytes // len(packed_batch)
    return model.compute_logits(hidden_states[packed_batch.paths[1]])


class ProbeAttention(TreeAttention):
    """Records each layer's parameters, and rejects a layer that attends twice, since KV caches are keyed by layer."""

    def __init__(self, packed_batch: PackedBatch) -> None:
        super().__init__(packed_batch, {}, retain_kv=True)
        self.params_by_layer: dict[nn.Module, attention.AttentionParams] = {}

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: attention.AttentionParams
    ) -> Tensor:
        if layer in self.retained_kv:
            raise NotImplementedError
        self.params_by_layer[layer] = attention_params
        return super().compute_attention(layer, query, key, value, attention_params)


def is_close(logits: Tensor, expected: Tensor, relative_tolerance: float) -> bool:
    """Return whether the maximum error is within `relative_tolerance` times the range of `expected`."""
    if logits.shape != expected.shape:
        return False
    return bool((logits - expected).abs().max() <= relative_tolerance * (expected.max() - expected.min()))
