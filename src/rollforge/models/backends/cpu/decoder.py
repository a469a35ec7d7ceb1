"""A CPU decode step for the most common architectures, with a minimal number of PyTorch calls.

Each layer's weights evict everything else from the CPU caches, so even a small call costs about 10 microseconds, and
the transformers modules make about 100 calls per layer. Here the buffers and their views are allocated once for all
layers.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from rollforge.models.attention import AttentionMetadata, AttentionParams
from rollforge.models.backends.cpu import matmul
from rollforge.models.backends.cpu.activation_cache import MlpActivations

# An allowlist: a probe cannot detect behavior that needs large values or far positions, such as OLMo's clipping.
SUPPORTED_ARCHITECTURES = {"llama", "mistral", "qwen2", "qwen3"}


class CpuDecoder:
    """Runs the decode step of a Llama-style backbone directly on its weights, bypassing its modules."""

    def __init__(
        self, backbone: Any, get_weight: Callable[[Any], Tensor], attention_params: dict[nn.Module, AttentionParams]
    ) -> None:
        """Create a decoder for `backbone`.

        `attention_params` maps each attention layer to the parameters that it passes to `AttentionMetadata`.
        """
        self._backbone = backbone
        self._get_weight = get_weight
        self._attention_params = attention_params

    def compute_hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata
    ) -> tuple[Tensor, list[MlpActivations]]:
        """Return the last hidden states, [tokens, hidden_size], and each layer's MLP output.

        `token_ids` and `positions` are [tokens]. The key and value buffers are reused across layers, so
        `attention_metadata` must copy any tensor that it retains.
        """
        backbone = self._backbone
        residual = backbone.embed_tokens(token_ids)
        norm = _BufferedRmsNorm(residual, backbone.config.rms_norm_eps)
        attention_output = torch.empty_like(residual)
        buffers = _AttentionBuffers(backbone.config, *backbone.rotary_emb(residual, positions[None]))
        gate_output, up_output = torch.empty(2, len(residual), backbone.config.intermediate_size)
        outputs = list(torch.empty(len(backbone.layers), *residual.shape))
        for layer, output in zip(backbone.layers, outputs, strict=True):
            attention, mlp = layer.self_attn, layer.mlp
            normed = norm(layer.input_layernorm.weight)
            for linear, buffer in zip(
                (attention.q_proj, attention.k_proj, attention.v_proj), buffers.projections, strict=True
            ):
                self._apply_linear(linear, normed, buffer)
            residual += self._apply_linear(
                attention.o_proj,
                buffers.compute_attention(attention, attention_metadata, self._attention_params[attention]),
                attention_output,
            )
            normed = norm(layer.post_attention_layernorm.weight)
            intermediate = mlp.act_fn.forward(self._apply_linear(mlp.gate_proj, normed, gate_output))
            intermediate *= self._apply_linear(mlp.up_proj, normed, up_output)
            residual += self._apply_linear(mlp.down_proj, intermediate, output)
        return norm(backbone.norm.weight), [MlpActivations(output) for output in outputs]

    def _apply_linear(self, linear: Any, inputs: Tensor, out: Tensor) -> Tensor:
        """Write `linear(inputs)` into `out`, [tokens, out_features], and return it."""
        weight, bias = self._get_weight(linear), linear.bias
        if kernels := matmul.get_numba_kernels(weight, len(inputs)):
            kernels.multiply_transposed(inputs, weight, out)
        else:
            out.copy_(matmul.multiply_matrices(inputs, weight.T))
        return out if bias is None else out.add_(bias)


class _BufferedRmsNorm:
    """RMSNorm of the current contents of `residual`, [tokens, hidden_size]. Each result overwrites the previous one."""

    def __init__(self, residual: Tensor, epsilon: float) -> None:
        self._residual = residual
        self._normed = torch.empty_like(residual)
        self._epsilon = torch.tensor(epsilon)

    def __call__(self, scale: Tensor) -> Tensor:
        norm = torch.linalg.vector_norm(self._residual, dim=-1, keepdim=True)
        inverse_rms = torch.addcmul(self._epsilon, norm, norm, value=1 / len(scale)).rsqrt_()
        return torch.mul(self._residual, inverse_rms, out=self._normed).mul_(scale)


class _AttentionBuffers:
    """Query, key and value buffers shared by all layers. The caller writes a layer's projections to `projections`."""

    def __init__(self, config: Any, cos: Tensor, sin: Tensor) -> None:
        _, token_count, head_dim = cos.shape
        counts = [config.num_attention_heads, config.num_key_value_heads, config.num_key_value_heads]
        queries, keys, values = (torch.empty(token_count, count, head_dim) for count in counts)
        self.projections = [tensor.flatten(1) for tensor in (queries, keys, values)]
        self._unrotated = (queries, keys)
        rotated = (torch.empty_like(queries), torch.empty_like(keys))
        self._inputs = [tensor.transpose(0, 1) for tensor in (*rotated, values)]
        # RoPE: each half of a head times the cosine, plus the other half times the signed sine.
        self._cos = cos[0, :, None]
        sin = sin[0, :, None, : head_dim // 2]
        self._rotations = [
            (
                source,
                destination,
                list(zip(destination.chunk(2, -1), source.chunk(2, -1)[::-1], (-sin, sin), strict=True)),
            )
            for source, destination in zip(self._unrotated, rotated, strict=True)
        ]

    def compute_attention(
        self, attention: Any, attention_metadata: AttentionMetadata, attention_params: AttentionParams
    ) -> Tensor:
        """Apply QK-norm and RoPE to the buffers, and return the attention output, [tokens, heads * head_dim]."""
        if "q_norm" in attention._modules:
            for buffer, norm in zip(self._unrotated, (attention.q_norm, attention.k_norm), strict=True):
                buffer.copy_(norm.forward(buffer))
        for source, destination, cross_terms in self._rotations:
            torch.mul(source, self._cos, out=destination)
            for half, other_half, sin in cross_terms:
                half.addcmul_(other_half, sin)
        query, key, value = self._inputs
        return (
            attention_metadata.compute_attention(attention, query, key, value, attention_params).flatten(1).contiguous()
        )
