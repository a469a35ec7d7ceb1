"""Triton kernels that apply the optional per-head RMSNorm and the rotary embedding to the output of the qkv projection.

Each program handles all heads of one token. Element i of a head is rotated with element i + head_dim / 2.
"""

from dataclasses import dataclass

import torch
import triton
import triton.language as tl
from torch import Tensor

QUERY_ELEMENTS_PER_WARP = 512


@dataclass(frozen=True, slots=True)
class RotaryParams:
    """The head counts of one attention layer, and the scales, [head_dim], of its query and key norms if it has any."""

    head_count: int
    kv_head_count: int
    head_dim: int
    query_scale: Tensor | None
    key_scale: Tensor | None
    epsilon: float

    def get_kernel_constants(self) -> dict[str, int]:
        """Return the compile-time arguments of both kernels."""
        head_block = 1 << (self.head_count - 1).bit_length()
        half_block = 1 << (self.head_dim // 2 - 1).bit_length()
        return {
            "head_count": self.head_count,
            "kv_head_count": self.kv_head_count,
            "head_dim": self.head_dim,
            "head_block": head_block,
            "kv_head_block": 1 << (self.kv_head_count - 1).bit_length(),
            "half_block": half_block,
            "num_warps": min(max(2 * head_block * half_block // QUERY_ELEMENTS_PER_WARP, 1), 16),
        }


def apply_rotary(qkv: Tensor, cos: Tensor, sin: Tensor, params: RotaryParams) -> tuple[Tensor, Tensor, Tensor]:
    """Return the query, key and value, each a view of shape [heads or kv_heads, tokens, head_dim].

    `qkv` is [tokens, (heads + 2 * kv_heads) * head_dim], and `cos` and `sin` are [tokens, head_dim], all contiguous.
    Without norms, whose backward pass needs their inputs, `qkv` is overwritten.
    """
    token_count = len(qkv)
    rotated_count = params.head_count + params.kv_head_count
    heads = qkv.view(token_count, -1, params.head_dim)
    rotated = heads if params.query_scale is None else qkv.new_empty(token_count, rotated_count, params.head_dim)
    _rotary_kernel[(token_count,)](
        qkv,
        rotated,
        cos,
        sin,
        params.query_scale,
        params.key_scale,
        params.epsilon,
        rotated_stride=rotated.stride(0),
        **params.get_kernel_constants(),
    )
    rotated = rotated.transpose(0, 1)
    values = heads.transpose(0, 1)[rotated_count:]
    return rotated[: params.head_count], rotated[params.head_count : rotated_count], values


def backpropagate_rotary(
    gradients: tuple[Tensor, Tensor, Tensor], qkv: Tensor | None, cos: Tensor, sin: Tensor, params: RotaryParams
) -> tuple[Tensor, Tensor | None]:
    """Return the gradient of `qkv`, given `gradients` of the results of `apply_rotary`. Only norms need `qkv`.

    With norms, also return each token's gradient of the query and key scales, [tokens, 2, head_dim].
    """
    query_gradient, key_gradient, value_gradient = (
        gradient if gradient.stride(2) == 1 else gradient.contiguous() for gradient in gradients
    )
    token_count = len(cos)
    qkv_gradient = query_gradient.new_empty(
        token_count, (params.head_count + 2 * params.kv_head_count) * params.head_dim
    )
    scale_gradients = None
    if params.query_scale is not None:
        scale_gradients = cos.new_empty(token_count, 2, params.head_dim, dtype=torch.float32)
    _rotary_backward_kernel[(token_count,)](
        query_gradient,
        *query_gradient.stride()[:2],
        key_gradient,
        *key_gradient.stride()[:2],
        value_gradient,
        *value_gradient.stride()[:2],
        qkv,
        qkv_gradient,
        scale_gradients,
        cos,
        sin,
        params.query_scale,
        params.key_scale,
        params.epsilon,
        **params.get_kernel_constants(),
    )
    return qkv_gradient, scale_gradients


@triton.jit
def _load_halves(
    pointer: tl.tensor,
    head_stride: tl.tensor,
    count: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    half_block: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """Return the first and second halves of `count` heads in float32, each [block, half_block], padded with zeros."""
    heads = tl.arange(0, block)[:, None]
    columns = tl.arange(0, half_block)[None, :]
    mask = (heads < count) & (columns < head_dim // 2)
    pointers = pointer + heads.to(tl.int64) * head_stride + columns
    return tl.load(pointers, mask, 0.0).to(tl.float32), tl.load(pointers + head_dim // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store_halves(
    pointer: tl.tensor,
    first: tl.tensor,
    second: tl.tensor,
    count: tl.tensor,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    """Store the halves of `count` contiguous heads."""
    heads = tl.arange(0, block)[:, None]
    columns = tl.arange(0, half_block)[None, :]
    mask = (heads < count) & (columns < head_dim // 2)
    pointers = pointer + heads * head_dim + columns
    tl.store(pointers, first, mask)
    tl.store(pointers + head_dim // 2, second, mask)


@triton.jit
def _load_angles(
    cos_pointer: tl.tensor, sin_pointer: tl.tensor, token: tl.tensor, head_dim: tl.constexpr, half_block: tl.constexpr
) -> tuple[tl.tensor, ...]:
    columns = tl.arange(0, half_block)[None, :]
    mask = columns < head_dim // 2
    offsets = token * head_dim + columns
    return tl.load(cos_pointer + offsets, mask, 0.0), tl.load(sin_pointer + offsets, mask, 0.0)


@triton.jit
def _compute_inverse_rms(first: tl.tensor, second: tl.tensor, epsilon: tl.tensor, head_dim: tl.constexpr) -> tl.tensor:
    return tl.rsqrt(tl.sum(first * first + second * second, 1, keep_dims=True) / head_dim + epsilon)


@triton.jit
def _rotate_heads(
    source_pointer: tl.tensor,
    destination_pointer: tl.tensor,
    scale_pointer: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    count: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    first, second = _load_halves(source_pointer, head_dim, count, head_dim, block, half_block)
    if scale_pointer is not None:
        first_scale, second_scale = _load_halves(scale_pointer, 0, 1, head_dim, 1, half_block)
        inverse_rms = _compute_inverse_rms(first, second, epsilon, head_dim)
        first *= inverse_rms * first_scale
        second *= inverse_rms * second_scale
    # In place, a small tile is replicated across warps, and all of them must load it before one overwrites it.
    tl.debug_barrier()
    rotated_first = first * cos - second * sin
    rotated_second = second * cos + first * sin
    _store_halves(destination_pointer, rotated_first, rotated_second, count, head_dim, block, half_block)


@triton.jit
def _rotary_kernel(
    qkv_pointer: tl.tensor,
    rotated_pointer: tl.tensor,
    cos_pointer: tl.tensor,
    sin_pointer: tl.tensor,
    query_scale_pointer: tl.tensor,
    key_scale_pointer: tl.tensor,
    epsilon: tl.tensor,
    rotated_stride: tl.constexpr,
    head_count: tl.constexpr,
    kv_head_count: tl.constexpr,
    head_dim: tl.constexpr,
    head_block: tl.constexpr,
    kv_head_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _load_angles(cos_pointer, sin_pointer, token, head_dim, half_block)
    source = qkv_pointer + token * ((head_count + 2 * kv_head_count) * head_dim)
    destination = rotated_pointer + token * rotated_stride
    _rotate_heads(
        source, destination, query_scale_pointer, cos, sin, epsilon, head_count, head_dim, head_block, half_block
    )
    source += head_count * head_dim
    destination += head_count * head_dim
    _rotate_heads(
        source, destination, key_scale_pointer, cos, sin, epsilon, kv_head_count, head_dim, kv_head_block, half_block
    )


@triton.jit
def _backpropagate_heads(
    gradient_pointer: tl.tensor,
    head_stride: tl.tensor,
    qkv_pointer: tl.tensor,
    qkv_gradient_pointer: tl.tensor,
    qkv_offset: tl.tensor,
    scale_pointer: tl.tensor,
    scale_gradients_pointer: tl.tensor,
    scale_offset: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    epsilon: tl.tensor,
    count: tl.constexpr,
    head_dim: tl.constexpr,
    block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    rotated_first, rotated_second = _load_halves(gradient_pointer, head_stride, count, head_dim, block, half_block)
    first_gradient = rotated_first * cos + rotated_second * sin
    second_gradient = rotated_second * cos - rotated_first * sin
    if scale_pointer is not None:
        first, second = _load_halves(qkv_pointer + qkv_offset, head_dim, count, head_dim, block, half_block)
        inverse_rms = _compute_inverse_rms(first, second, epsilon, head_dim)
        first *= inverse_rms
        second *= inverse_rms
        first_sum = tl.sum(first_gradient * first, 0, keep_dims=True)
        second_sum = tl.sum(second_gradient * second, 0, keep_dims=True)
        _store_halves(scale_gradients_pointer + scale_offset, first_sum, second_sum, 1, head_dim, 1, half_block)
        first_scale, second_scale = _load_halves(scale_pointer, 0, 1, head_dim, 1, half_block)
        first_gradient *= first_scale
        second_gradient *= second_scale
        projection = tl.sum(first_gradient * first + second_gradient * second, 1, keep_dims=True) / head_dim
        first_gradient = (first_gradient - first * projection) * inverse_rms
        second_gradient = (second_gradient - second * projection) * inverse_rms
    _store_halves(
        qkv_gradient_pointer + qkv_offset, first_gradient, second_gradient, count, head_dim, block, half_block
    )


@triton.jit
def _rotary_backward_kernel(
    query_gradient_pointer: tl.tensor,
    query_head_stride: tl.tensor,
    query_token_stride: tl.tensor,
    key_gradient_pointer: tl.tensor,
    key_head_stride: tl.tensor,
    key_token_stride: tl.tensor,
    value_gradient_pointer: tl.tensor,
    value_head_stride: tl.tensor,
    value_token_stride: tl.tensor,
    qkv_pointer: tl.tensor,
    qkv_gradient_pointer: tl.tensor,
    scale_gradients_pointer: tl.tensor,
    cos_pointer: tl.tensor,
    sin_pointer: tl.tensor,
    query_scale_pointer: tl.tensor,
    key_scale_pointer: tl.tensor,
    epsilon: tl.tensor,
    head_count: tl.constexpr,
    kv_head_count: tl.constexpr,
    head_dim: tl.constexpr,
    head_block: tl.constexpr,
    kv_head_block: tl.constexpr,
    half_block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _load_angles(cos_pointer, sin_pointer, token, head_dim, half_block)
    query_offset = token * ((head_count + 2 * kv_head_count) * head_dim)
    key_offset = query_offset + head_count * head_dim
    _backpropagate_heads(
        query_gradient_pointer + token * query_token_stride, query_head_stride,
        qkv_pointer, qkv_gradient_pointer, query_offset,
        query_scale_pointer, scale_gradients_pointer, 2 * token * head_dim,
        cos, sin, epsilon, head_count, head_dim, head_block, half_block,
    )  # fmt: skip
    _backpropagate_heads(
        key_gradient_pointer + token * key_token_stride, key_head_stride,
        qkv_pointer, qkv_gradient_pointer, key_offset,
        key_scale_pointer, scale_gradients_pointer, (2 * token + 1) * head_dim,
        cos, sin, epsilon, kv_head_count, head_dim, kv_head_block, half_block,
    )  # fmt: skip
    source = value_gradient_pointer + token * value_token_stride
    first, second = _load_halves(source, value_head_stride, kv_head_count, head_dim, kv_head_block, half_block)
    destination = qkv_gradient_pointer + key_offset + kv_head_count * head_dim
    _store_halves(destination, first, second, kv_head_count, head_dim, kv_head_block, half_block)
