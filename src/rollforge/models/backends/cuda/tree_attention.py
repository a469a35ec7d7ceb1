"""Fused attention over packed batches on a GPU. Importing this module imports Triton."""

import math
from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor, nn
from torch.autograd import Function
from torch.autograd.function import once_differentiable

from rollforge.models.attention import AttentionParams
from rollforge.models.backends.cuda import tree_attention_kernels as kernels
from rollforge.models.backends.cuda.tree_attention_plan import MAX_TILE_SIZE, TileSchedule, TreeMask
from rollforge.models.packing import PackedBatch
from rollforge.models.tree_attention import PastKeyValues, PrefillAttention, TreeAttention
from rollforge.models.vision.image_keys import has_image_keys


class LaunchConfig(NamedTuple):
    query_tile_size: int
    key_tile_size: int
    warp_count: int
    stage_count: int


class KernelConfigs(NamedTuple):
    output: LaunchConfig
    query_gradient: LaunchConfig
    kv_gradients: LaunchConfig


# For 16-bit dtypes with a head_dim of up to 128, on GPUs with at least _LARGE_SHARED_MEMORY_BYTES.
LARGE_TILES = KernelConfigs(LaunchConfig(128, 64, 8, 3), LaunchConfig(128, 64, 8, 3), LaunchConfig(64, 128, 8, 3))
# The others fit in 99 KiB of shared memory.
MEDIUM_TILES = KernelConfigs(LaunchConfig(64, 32, 4, 2), LaunchConfig(32, 32, 4, 2), LaunchConfig(32, 32, 4, 2))
FLOAT32_TILES = KernelConfigs(LaunchConfig(32, 16, 8, 1), LaunchConfig(16, 16, 8, 1), LaunchConfig(16, 16, 8, 1))
# Every query attends to a shared prefix, so the gradients of its keys are split across programs. Each program gets at
# most 1 / KV_GRADIENT_PROGRAM_COUNT of the kernel's work.
KV_GRADIENT_PROGRAM_COUNT = 384
_LARGE_SHARED_MEMORY_BYTES = 163 * 1024
_SUM_BLOCK_SIZE = 1024


class FusedTreeAttention(TreeAttention):
    """A `TreeAttention` with one kernel launch for the forward pass of a layer."""

    def __init__(self, packed_batch: PackedBatch, past_key_values: PastKeyValues, retain_kv: bool) -> None:
        super().__init__(packed_batch, past_key_values, retain_kv)
        self._launcher = _KernelLauncher([packed_batch])

    def attend_to_keys(self, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams) -> Tensor:
        if attention_params.has_bidirectional_images and has_image_keys(self.packed_batch):  # the kernels are causal
            return super().attend_to_keys(query, key, value, attention_params)
        return self._launcher.compute_attention(query, key, value, attention_params)


class FusedPrefillAttention:
    """The equivalent of `PrefillAttention`, with one kernel launch per layer for all packed batches."""

    def __init__(self, packed_batches: Sequence[PackedBatch]) -> None:
        self._launcher = _KernelLauncher(packed_batches)
        self._image_attention = PrefillAttention(packed_batches) if any(map(has_image_keys, packed_batches)) else None

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Return the attention output. Shapes are as in `PrefillAttention`."""
        if attention_params.has_bidirectional_images and self._image_attention:  # the kernels are causal
            return self._image_attention.compute_attention(layer, query, key, value, attention_params)
        return self._launcher.compute_attention(
            query.transpose(0, 1), key.transpose(0, 1), value.transpose(0, 1), attention_params
        )


class _KernelLauncher:
    """Launches the kernels for one mask. Its schedules are planned on first use, and shared by all layers."""

    def __init__(self, packed_batches: Sequence[PackedBatch]) -> None:
        self._mask = TreeMask.from_packed_batches(packed_batches)
        self._schedules: dict[tuple[object, ...], TileSchedule] = {}

    def compute_attention(self, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams) -> Tensor:
        """Return the differentiable attention output. All tensors are [tokens, heads, head_dim]."""
        query_count = len(self._mask.query_positions)
        key_count = len(self._mask.key_positions)
        if (len(query), len(key), len(value)) != (query_count, key_count, key_count):
            raise ValueError(
                f"query, key and value have {len(query)}, {len(key)} and {len(value)} tokens, "
                f"but the packed batches have {query_count} queries and {key_count} keys"
            )
        inputs = [tensor if tensor.stride(2) == 1 else tensor.contiguous() for tensor in (query, key, value)]
        output: Tensor = _Attention.apply(*inputs, attention_params.sinks, attention_params, self)
        return output

    def get_schedule(
        self, config: LaunchConfig, window: int | None, device: torch.device, kv_head_count: int | None = None
    ) -> TileSchedule:
        """Return the schedule by query tile or, with `kv_head_count`, the load-balanced schedule by key tile."""
        cache_key = (config.query_tile_size, config.key_tile_size, window, device, kv_head_count)
        if cache_key not in self._schedules:
            is_full, is_partial = self._mask.classify_tiles(config.query_tile_size, config.key_tile_size, window)
            if kv_head_count is None:
                schedule = self._mask.plan_schedule(is_full, is_partial, 1, device)
            else:
                item_count = triton.cdiv(KV_GRADIENT_PROGRAM_COUNT, kv_head_count)
                schedule = self._mask.plan_schedule(is_full.T, is_partial.T, item_count, device)
            self._schedules[cache_key] = schedule
        return self._schedules[cache_key]


class _Attention(Function):
    """Attention with gradients for the query, key and value, all [tokens, heads, head_dim], and the sinks."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        sinks: Tensor | None,
        attention_params: AttentionParams,
        launcher: _KernelLauncher,
    ) -> Tensor:
        query_count, head_count, _ = query.shape
        output = query.new_empty(query_count, head_count, value.shape[2])
        logsumexp = query.new_zeros(head_count, query_count + -query_count % MAX_TILE_SIZE, dtype=torch.float32)
        config = _select_configs(query, value).output
        schedule = launcher.get_schedule(config, attention_params.window, query.device)
        tensors = (None if sinks is None else sinks.contiguous(), output, logsumexp)
        _launch_kernel(
            kernels.compute_output, head_count, (query, key, value), tensors, attention_params, config, schedule
        )
        ctx.save_for_backward(query, key, value, sinks, output, logsumexp)
        ctx.attention_params = attention_params
        ctx.launcher = launcher
        return output

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, output_gradient: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, sinks, output, logsumexp = ctx.saved_tensors
        inputs = (query, key, value)
        params = ctx.attention_params
        query_count, head_count, _ = query.shape
        kv_head_count = key.shape[1]
        configs = _select_configs(query, value)
        output_gradient = output_gradient.contiguous()

        config = configs.query_gradient
        schedule = ctx.launcher.get_schedule(config, params.window, query.device)
        query_gradient = query.new_empty(query.shape)
        delta = torch.zeros_like(logsumexp)
        tensors = (output, output_gradient, query_gradient, delta, logsumexp)
        _launch_kernel(kernels.compute_query_gradient, head_count, inputs, tensors, params, config, schedule)

        config = configs.kv_gradients
        schedule = ctx.launcher.get_schedule(config, params.window, query.device, kv_head_count)
        key_partials, value_partials = (
            states.new_empty(len(schedule.work_items), config.key_tile_size, *states.shape[1:], dtype=torch.float32)
            for states in (key, value)
        )
        tensors = (output_gradient, key_partials, value_partials, delta, logsumexp)
        _launch_kernel(kernels.compute_partial_kv_gradients, kv_head_count, inputs, tensors, params, config, schedule)
        key_gradient = _sum_partials(key_partials, schedule, like=key)
        value_gradient = _sum_partials(value_partials, schedule, like=value)

        sink_gradient = None
        if ctx.needs_input_grad[3]:
            sink_weights = torch.exp2(sinks.float()[:, None] * math.log2(math.e) - logsumexp[:, :query_count])
            sink_gradient = -(sink_weights * delta[:, :query_count]).sum(1).to(sinks.dtype)
        return query_gradient, key_gradient, value_gradient, sink_gradient, None, None


def _launch_kernel(
    kernel: Any,
    grid_head_count: int,
    inputs: tuple[Tensor, Tensor, Tensor],
    tensors: Sequence[Any],
    attention_params: AttentionParams,
    config: LaunchConfig,
    schedule: TileSchedule,
) -> None:
    """Launch `kernel` on the query, key and value in `inputs`. `tensors` are the next arguments, to `logsumexp`."""
    query, key, value = inputs
    query_count, head_count, key_dim = query.shape
    key_count, kv_head_count, value_dim = value.shape
    with torch.cuda.device_of(query):
        kernel[grid_head_count, len(schedule.work_items)](
            query,
            *query.stride()[:2],
            key,
            *key.stride()[:2],
            value,
            *value.stride()[:2],
            *tensors,
            statistics_stride=tensors[-1].stride(0),
            work_items=schedule.work_items,
            inner_tiles=schedule.inner_tiles,
            mask=(schedule.query_starts, schedule.query_counts, schedule.key_positions, schedule.query_positions),
            query_count=query_count,
            key_count=key_count,
            HEADS=head_count,
            GROUP_SIZE=head_count // kv_head_count,
            SCALE=attention_params.scale,
            SOFTCAP=attention_params.softcap or None,
            WINDOW=attention_params.window,
            KEY_DIM=key_dim,
            PADDED_KEY_DIM=_pad_head_dim(key_dim),
            VALUE_DIM=value_dim,
            PADDED_VALUE_DIM=_pad_head_dim(value_dim),
            QUERY_TILE=config.query_tile_size,
            KEY_TILE=config.key_tile_size,
            num_warps=config.warp_count,
            num_stages=config.stage_count,
            enable_fp_fusion=True,
        )


def _sum_partials(partials: Tensor, schedule: TileSchedule, like: Tensor) -> Tensor:
    """Return the sum of each key tile's `partials`, in the shape and dtype of `like`, [keys, kv_heads, head_dim]."""
    _, tile_size, kv_head_count, head_dim = partials.shape
    row_size = kv_head_count * head_dim
    gradient = like.new_empty(like.shape)
    grid = (len(schedule.item_offsets) - 1, math.ceil(tile_size * row_size / _SUM_BLOCK_SIZE))
    with torch.cuda.device_of(partials):
        kernels.sum_partials[grid](
            partials, schedule.item_offsets, gradient, len(like), row_size, tile_size, _SUM_BLOCK_SIZE
        )
    return gradient


@cache
def _pad_head_dim(head_dim: int) -> int:
    """Return the smallest tile width that holds `head_dim` and that `tl.dot` accepts."""
    return max(16, int(triton.next_power_of_2(head_dim)))


def _select_configs(query: Tensor, value: Tensor) -> KernelConfigs:
    """Return the largest tiles that fit in registers and shared memory, for the dtype and head_dim of the inputs."""
    if query.dtype == torch.float32:
        return FLOAT32_TILES
    if max(query.shape[2], value.shape[2]) <= 128 and _has_large_shared_memory(query.device):
        return LARGE_TILES
    return MEDIUM_TILES


@cache
def _has_large_shared_memory(device: torch.device) -> bool:
    if device.type != "cuda":  # Triton's interpreter
        return True
    return bool(torch.cuda.get_device_properties(device).shared_memory_per_block_optin >= _LARGE_SHARED_MEMORY_BYTES)
