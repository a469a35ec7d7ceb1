"""The backbone of Llama, Mistral, Qwen 2 and Qwen 3 as fused kernels, for training, prefill and decoding.

A layer is two autograd functions, one on each side of the attention. They pass on the float32 residual stream together
with the last block's output, the update, which the next norm kernel adds to it.
"""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from torch.autograd import Function
from torch.nn.functional import embedding
from torch.utils.checkpoint import checkpoint

from rollforge.models.attention import AttentionMetadata, AttentionParams
from rollforge.models.backends.cuda.norm_kernels import add_and_normalize, backpropagate_norm
from rollforge.models.backends.cuda.rotary_kernels import RotaryParams, apply_rotary, backpropagate_rotary
from rollforge.models.backends.cuda.swiglu_kernels import apply_swiglu, backpropagate_swiglu
from rollforge.models.backends.cuda.weights import ComputeWeights, LinearWeight
from rollforge.models.matmul import get_gradient_buffer
from rollforge.models.parallel.tensor import embed_split_tokens
from rollforge.models.vision.injection import merge_image_features

if TYPE_CHECKING:
    from rollforge.models.parallel.model_parallel import ModelParallel

# An allowlist: a probe cannot detect behavior that needs large values or far positions, such as OLMo's clipping.
_SUPPORTED_ARCHITECTURES = {"llama", "mistral", "qwen2", "qwen3"}


def supports_fused_decoder(config: Any) -> bool:
    """Return whether `FusedDecoder` implements the architecture of the transformers `config`."""
    return config.model_type in _SUPPORTED_ARCHITECTURES and config.hidden_act == "silu"


class FusedDecoder:
    """Runs a Llama-style backbone on its compute weights, bypassing its modules."""

    def __init__(
        self,
        backbone: Any,
        weights: ComputeWeights,
        attention_params: dict[nn.Module, AttentionParams],
        parallel: "ModelParallel | None" = None,
    ) -> None:
        """`attention_params` maps each attention layer to the parameters that it passes to `AttentionMetadata`."""
        self._embedding = backbone.embed_tokens
        self._embedding_table = weights.make_linear_weight(backbone.embed_tokens).weight
        self._rotary_embedding = backbone.rotary_emb
        self._parallel = parallel
        all_reduce = parallel.tensor_group.all_reduce if parallel else nn.Identity().forward
        self._layers = [
            _FusedLayer(layer, weights, attention_params[layer.self_attn], all_reduce) for layer in backbone.layers
        ]
        self._final_norm = _Norm(backbone.norm, weights)
        is_trainable = any(parameter.requires_grad for parameter in backbone.parameters())
        self._gradient_anchor = weights.gradient_anchor if is_trainable else None
        self.activation_bytes_per_token = _count_activation_bytes(backbone, weights.dtype)

    def compute_hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata, recompute: bool
    ) -> Tensor:
        """Return the last hidden states, [tokens, hidden_size]. `recompute` enables activation checkpointing."""
        update = merge_image_features(self._embed_tokens(token_ids))
        residual = torch.zeros_like(update, dtype=torch.float32)
        cos, sin = (table[0].contiguous() for table in self._rotary_embedding(residual, positions[None]))
        for layer in self._layers:
            inputs = (residual, update, cos, sin, attention_metadata)
            if recompute:
                residual, update = checkpoint(layer.forward, *inputs, use_reentrant=False, preserve_rng_state=False)
            else:
                residual, update = layer.forward(*inputs)
        return _FinalNorm.apply(residual, update, self._final_norm)  # type: ignore[no-any-return]

    def _embed_tokens(self, token_ids: Tensor) -> Tensor:
        look_up = partial(_Embedding.apply, self._gradient_anchor, self._embedding_table, self._embedding)
        if self._parallel is None or self._parallel.tensor_group.size == 1:
            return look_up(token_ids)  # type: ignore[no-any-return]
        group = self._parallel.tensor_group
        return embed_split_tokens(group, group.get_slice(self._embedding.num_embeddings), look_up, token_ids)


def _count_activation_bytes(backbone: Any, dtype: torch.dtype) -> int:
    """Return the bytes per token that a forward pass saves, plus one layer's gradients in the backward pass."""
    config = backbone.config
    attention = backbone.layers[0].self_attn
    # From the weights, of which tensor parallelism leaves this rank a slice.
    query_size = len(attention.q_proj.weight)
    key_size = len(attention.k_proj.weight)
    intermediate_size = len(backbone.layers[0].mlp.up_proj.weight)
    # Both norms' outputs, the qkv projection, the attention output, and the gate, up and SwiGLU outputs.
    element_count = 2 * config.hidden_size + 2 * query_size + 2 * key_size + 3 * intermediate_size
    if hasattr(attention, "q_norm"):
        element_count += query_size + key_size
    float32_count = 2 * config.hidden_size + config.num_attention_heads  # the residual stream and the log-sum-exp
    return int((len(backbone.layers) + 1) * (element_count * dtype.itemsize + 4 * float32_count))


class _Norm:
    """An RMSNorm module's parameter, and its float32 scale at a stable address."""

    def __init__(self, module: Any, weights: ComputeWeights) -> None:
        self.parameter = module.weight
        self.scale = weights.concatenate_parameters([module.weight], torch.float32)
        self.epsilon = module.variance_epsilon

    def add_and_normalize(self, residual: Tensor, update: Tensor) -> tuple[Tensor, Tensor]:
        """Return `residual + update` and its normalization."""
        return add_and_normalize(residual, update, self.scale, self.epsilon)

    def backpropagate(
        self, total_gradient: Tensor, normalized_gradient: Tensor, total: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Accumulate the scale's gradient, and return the gradients of `residual` and `update`."""
        residual_gradient, update_gradient, scale_gradient = backpropagate_norm(
            total_gradient, normalized_gradient, total, self.scale, self.epsilon, self.parameter.requires_grad
        )
        if scale_gradient is not None:
            get_gradient_buffer(self.parameter).add_(scale_gradient)
        return residual_gradient, update_gradient


class _FusedLayer:
    """The compute weights of one decoder layer."""

    def __init__(
        self,
        layer: Any,
        weights: ComputeWeights,
        attention_params: AttentionParams,
        all_reduce: Callable[[Tensor], Tensor],
    ) -> None:
        """`all_reduce` sums a row-wise layer's output, or its gradient, over the tensor-parallel ranks."""
        attention = layer.self_attn
        self.all_reduce = all_reduce
        self._attention = attention
        self._attention_params = attention_params
        self.input_norm = _Norm(layer.input_layernorm, weights)
        self.qkv = weights.make_linear_weight(attention.q_proj, attention.k_proj, attention.v_proj)
        self.output = weights.make_linear_weight(attention.o_proj)
        self.mlp_norm = _Norm(layer.post_attention_layernorm, weights)
        self.gate_up = weights.make_linear_weight(layer.mlp.gate_proj, layer.mlp.up_proj)
        self.down = weights.make_linear_weight(layer.mlp.down_proj)
        self.head_norms = []
        if hasattr(attention, "q_norm"):
            self.head_norms = [_Norm(attention.q_norm, weights), _Norm(attention.k_norm, weights)]
        self.rotary_params = RotaryParams(
            head_count=len(attention.q_proj.weight) // attention.head_dim,
            kv_head_count=len(attention.k_proj.weight) // attention.head_dim,
            head_dim=attention.head_dim,
            query_scale=self.head_norms[0].scale if self.head_norms else None,
            key_scale=self.head_norms[1].scale if self.head_norms else None,
            epsilon=attention.config.rms_norm_eps,
        )

    def forward(
        self, residual: Tensor, update: Tensor, cos: Tensor, sin: Tensor, attention_metadata: AttentionMetadata
    ) -> tuple[Tensor, Tensor]:
        """Return the next layer's residual stream and update, both [tokens, hidden_size]."""
        residual, query, key, value = _BeforeAttention.apply(residual, update, cos, sin, self)
        attended = attention_metadata.compute_attention(self._attention, query, key, value, self._attention_params)
        return _AfterAttention.apply(residual, attended.flatten(1), self)  # type: ignore[no-any-return]


def _keep_if_trained(weight: LinearWeight, inputs: Tensor) -> Tensor | None:
    """Return `inputs` if the gradient of `weight` needs them, and otherwise None."""
    return inputs if weight.requires_grad else None


class _Embedding(Function):
    """Looks up `token_ids` in `table`, the compute weight of the embedding `module`."""

    @staticmethod
    def forward(ctx: Any, _gradient_anchor: Tensor | None, table: Tensor, module: Any, token_ids: Tensor) -> Tensor:
        ctx.token_ids = token_ids
        ctx.module = module
        return embedding(token_ids, table)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, ...]:
        module = ctx.module
        if module.weight.requires_grad:
            gradient = gradient.float()
            if module.padding_idx is not None:
                gradient = gradient.masked_fill((ctx.token_ids == module.padding_idx)[:, None], 0)
            # This sorts the indices, whereas `index_add_` uses atomics, which are not reproducible.
            get_gradient_buffer(module.weight).index_put_((ctx.token_ids,), gradient, accumulate=True)
        return None, None, None, None


class _BeforeAttention(Function):
    """The input norm, the qkv projection and the rotary embedding. Returns the residual, query, key and value."""

    @staticmethod
    def forward(
        ctx: Any, residual: Tensor, update: Tensor, cos: Tensor, sin: Tensor, layer: _FusedLayer
    ) -> tuple[Tensor, ...]:
        total, normalized = layer.input_norm.add_and_normalize(residual, update)
        qkv = layer.qkv.compute_outputs(normalized)
        ctx.layer = layer
        ctx.save_for_backward(
            total, _keep_if_trained(layer.qkv, normalized), qkv if layer.head_norms else None, cos, sin
        )
        return total, *apply_rotary(qkv, cos, sin, layer.rotary_params)

    @staticmethod
    def backward(
        ctx: Any, total_gradient: Tensor, query_gradient: Tensor, key_gradient: Tensor, value_gradient: Tensor
    ) -> tuple[Tensor | None, ...]:
        layer: _FusedLayer = ctx.layer
        total, normalized, qkv, cos, sin = ctx.saved_tensors
        qkv_gradient, scale_gradients = backpropagate_rotary(
            (query_gradient, key_gradient, value_gradient), qkv, cos, sin, layer.rotary_params
        )
        if scale_gradients is not None and layer.head_norms[0].parameter.requires_grad:
            for norm, scale_gradient in zip(layer.head_norms, scale_gradients.sum(0), strict=True):
                get_gradient_buffer(norm.parameter).add_(scale_gradient)
        normalized_gradient = layer.qkv.backpropagate(qkv_gradient, normalized)
        return *layer.input_norm.backpropagate(total_gradient, normalized_gradient, total), None, None, None


class _AfterAttention(Function):
    """The output projection, the second norm and the MLP. Returns the residual and the MLP's output."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, attended: Tensor, layer: _FusedLayer) -> tuple[Tensor, Tensor]:
        update = layer.all_reduce(layer.output.compute_outputs(attended))
        total, normalized = layer.mlp_norm.add_and_normalize(residual, update)
        gate_up = layer.gate_up.compute_outputs(normalized)
        activations = apply_swiglu(gate_up)
        ctx.layer = layer
        ctx.save_for_backward(
            _keep_if_trained(layer.output, attended),
            total,
            _keep_if_trained(layer.gate_up, normalized),
            gate_up,
            _keep_if_trained(layer.down, activations),
        )
        return total, layer.all_reduce(layer.down.compute_outputs(activations))

    @staticmethod
    def backward(ctx: Any, total_gradient: Tensor, output_gradient: Tensor) -> tuple[Tensor, Tensor, None]:
        layer: _FusedLayer = ctx.layer
        attended, total, normalized, gate_up, activations = ctx.saved_tensors
        output_gradient = layer.all_reduce(output_gradient)
        gate_up_gradient = backpropagate_swiglu(layer.down.backpropagate(output_gradient, activations), gate_up)
        normalized_gradient = layer.gate_up.backpropagate(gate_up_gradient, normalized)
        residual_gradient, update_gradient = layer.mlp_norm.backpropagate(total_gradient, normalized_gradient, total)
        return residual_gradient, layer.output.backpropagate(layer.all_reduce(update_gradient), attended), None


class _FinalNorm(Function):
    """Normalizes `residual + update`."""

    @staticmethod
    def forward(ctx: Any, residual: Tensor, update: Tensor, norm: _Norm) -> Tensor:
        total, normalized = norm.add_and_normalize(residual, update)
        ctx.norm = norm
        ctx.save_for_backward(total)
        return normalized

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        (total,) = ctx.saved_tensors
        return *ctx.norm.backpropagate(torch.zeros_like(total), gradient, total), None
