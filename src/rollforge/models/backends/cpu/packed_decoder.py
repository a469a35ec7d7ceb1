"""The forward pass of a frozen Llama-style model, with packed weights and fused Numba kernels."""

from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.distributed.device import release_freed_memory
from rollforge.models.attention import AttentionMetadata, AttentionParams
from rollforge.models.backends.cpu.attention import NumbaAttention, NumbaPrefillAttention
from rollforge.models.backends.cpu.numba_kernels import sync_thread_count
from rollforge.models.backends.cpu.packed_kernels import apply_rms_norm, apply_swiglu, rotate_heads
from rollforge.models.backends.cpu.packed_linear import FloatArray, PackedLinear, WeightPacker
from rollforge.models.packing import Indices


@dataclass(frozen=True, slots=True)
class _PackedLayer:
    """The weights of one decoder layer."""

    attention: nn.Module  # identifies the layer to `AttentionMetadata`
    attention_params: AttentionParams
    attention_norm: FloatArray
    query_key_value: PackedLinear
    head_norms: FloatArray  # [query and key heads, head_dim], or no rows without QK-norm
    attention_output: PackedLinear
    mlp_norm: FloatArray
    gate_up: PackedLinear
    down: PackedLinear


class PackedDecoder:
    """Runs prefill, decode and the LM head of a model that `CpuDecoder` reproduces and whose activation is SiLU."""

    def __init__(self, backbone: Any, head: Any, attention_params: dict[nn.Module, AttentionParams]) -> None:
        """Pack the weights. Each layer's original matrices are freed, so the modules of `backbone` no longer run."""
        self._backbone = backbone
        config = backbone.config
        self._epsilon = float(config.rms_norm_eps)
        self._head_counts = [config.num_attention_heads, config.num_key_value_heads]  # queries, keys
        self._head_offsets = list(accumulate(self._head_counts))
        self._intermediate_size = config.intermediate_size
        self._final_norm = backbone.norm.weight.detach().numpy()
        packer = WeightPacker([*_get_linears(backbone), head])
        self._layers = []
        for layer in backbone.layers:
            self._layers.append(self._pack_layer(layer, packer, attention_params[layer.self_attn]))
            for linear in _get_linears(layer):
                linear.weight = None
            release_freed_memory()
        self._head = packer.pack_linears(head)

    def _pack_layer(self, layer: Any, packer: WeightPacker, attention_params: AttentionParams) -> _PackedLayer:
        attention, mlp = layer.self_attn, layer.mlp
        head_norms = np.empty((0, attention.head_dim), np.float32)
        if hasattr(attention, "q_norm"):
            scales = torch.stack([attention.q_norm.weight, attention.k_norm.weight]).detach().numpy()
            head_norms = scales.repeat(self._head_counts, axis=0)
        return _PackedLayer(
            attention=attention,
            attention_params=attention_params,
            attention_norm=layer.input_layernorm.weight.detach().numpy(),
            query_key_value=packer.pack_linears(attention.q_proj, attention.k_proj, attention.v_proj),
            head_norms=head_norms,
            attention_output=packer.pack_linears(attention.o_proj),
            mlp_norm=layer.post_attention_layernorm.weight.detach().numpy(),
            gate_up=packer.pack_linears(mlp.gate_proj, mlp.up_proj),
            down=packer.pack_linears(mlp.down_proj),
        )

    def compute_hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata
    ) -> Tensor:
        """Return the last hidden states, [tokens, hidden_size], for `token_ids` and `positions` of shape [tokens].

        All layers share one buffer for keys and values, so `attention_metadata` must copy those that it needs later.
        In a prefill, the last layer only caches the keys and values of the tokens that are not sampled from, and their
        hidden states are zero.
        """
        thread_count = sync_thread_count()
        epsilon = self._epsilon
        embeddings = self._backbone.embed_tokens(token_ids).detach()
        token_count, hidden_size = embeddings.shape
        cos, sin = (table[0].contiguous().numpy() for table in self._backbone.rotary_emb(embeddings, positions[None]))
        first_layer = self._layers[0]
        residual = first_layer.down.allocate_output(token_count)
        residual[:, :hidden_size] = embeddings.numpy()
        normed = np.empty((token_count, hidden_size), np.float32)
        projections = first_layer.query_key_value.allocate_output(token_count)
        gate_up = first_layer.gate_up.allocate_output(token_count)
        intermediate = np.empty((token_count, self._intermediate_size), np.float32)
        heads = projections[:, : first_layer.query_key_value.out_features].reshape(token_count, -1, cos.shape[1])
        query, key, value = np.split(heads.swapaxes(0, 1), self._head_offsets)
        rotated_head_count = len(query) + len(key)
        output_rows: Indices | slice = slice(None)
        for layer in self._layers:
            apply_rms_norm(residual, layer.attention_norm, epsilon, normed)
            layer.query_key_value.write_output(normed, projections, thread_count)
            rotate_heads(projections, rotated_head_count, cos, sin, layer.head_norms, epsilon)
            if layer is self._layers[-1] and isinstance(attention_metadata, NumbaPrefillAttention):
                output_rows = attention_metadata.output_indices
                attention_metadata = attention_metadata.select_output_tokens()
                query, residual = query[:, output_rows], residual[output_rows]
                normed, gate_up, intermediate = (buffer[: len(residual)] for buffer in (normed, gate_up, intermediate))
            attended = _compute_attention(attention_metadata, layer, query, key, value)
            layer.attention_output.write_output(attended, residual, thread_count, accumulate=True)
            apply_rms_norm(residual, layer.mlp_norm, epsilon, normed)
            layer.gate_up.write_output(normed, gate_up, thread_count)
            apply_swiglu(gate_up, intermediate)
            layer.down.write_output(intermediate, residual, thread_count, accumulate=True)
        apply_rms_norm(residual, self._final_norm, epsilon, normed)
        hidden_states = np.zeros((token_count, hidden_size), np.float32)
        hidden_states[output_rows] = normed
        return torch.from_numpy(hidden_states)

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the LM head's output, [tokens, vocab_size], for `hidden_states` of shape [tokens, hidden_size]."""
        logits = self._head.allocate_output(len(hidden_states))
        self._head.write_output(hidden_states.contiguous().numpy(), logits, sync_thread_count())
        return torch.from_numpy(logits[:, : self._head.out_features])


def _compute_attention(
    attention: AttentionMetadata, layer: _PackedLayer, query: FloatArray, key: FloatArray, value: FloatArray
) -> FloatArray:
    """Return the attention output, [tokens, heads * head_dim]. Input shapes are as in `AttentionMetadata`."""
    if isinstance(attention, NumbaAttention):
        output = attention.attend_to_arrays(layer.attention, query, key, value, layer.attention_params)
    else:
        tensors = torch.from_numpy(query), torch.from_numpy(key), torch.from_numpy(value)
        output = attention.compute_attention(layer.attention, *tensors, layer.attention_params).contiguous().numpy()
    return output.reshape(len(output), output.shape[1] * output.shape[2])


def _get_linears(module: nn.Module) -> list[Any]:
    return [child for child in module.modules() if isinstance(child, nn.Linear)]
