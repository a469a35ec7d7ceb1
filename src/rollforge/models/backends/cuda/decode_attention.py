"""Decode attention over the paged KV cache, in two Triton launches per layer."""

from dataclasses import dataclass
from functools import cache

import torch
from torch import Tensor, nn

from rollforge.models.attention import AttentionParams
from rollforge.models.backends.cuda.decode_attention_kernels import (
    compute_partial_attention,
    merge_partial_attention,
    pad_dimension,
)
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.kv_cache import BLOCK_SIZE


@dataclass(frozen=True, slots=True)
class LaunchConfig:
    """The tunable parameters of the kernels. Tile sizes are for 16-bit heads of up to 128 dimensions."""

    token_tile_size: int = 64
    prefix_query_tile_size: int = 64
    warp_count: int = 4
    stage_count: int = 3
    programs_per_multiprocessor: int = 4
    max_split_count: int = 64
    min_split_length: int = 256  # in tokens
    # A batch that fills the GPU is still split, so that one long row does not delay the others.
    balancing_split_length: int = 2048
    max_balancing_split_count: int = 8


LAUNCH_CONFIG = LaunchConfig()
_BASE_VECTOR_BYTES = 256  # larger head vectors get proportionally smaller tiles
_MAX_PREFIX_SPLIT_RATIO = 8  # of prefix splits to suffix splits, which bounds the memory of the partial results
_PARTIALS_PER_MERGE_WARP = 8


class TritonDecodeAttention:
    """The `AttentionMetadata` of a decode step. Its launches depend only on the shapes in `batch`."""

    def __init__(self, batch: DecodeBatch) -> None:
        self._batch = batch

    def compute_attention(
        self, layer: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_params: AttentionParams
    ) -> Tensor:
        """Append `key` and `value` to the KV cache, and return the attention output, [rows, heads, value_dim].

        `query` is [heads, rows, key_dim]. `key` and `value` are [kv_heads, rows, key_dim or value_dim].
        """
        batch = self._batch
        config = LAUNCH_CONFIG
        _validate_inputs(query, key, value, *batch.cache.get_layer(layer))
        head_count, row_count, key_dim = query.shape
        kv_head_count, _, value_dim = value.shape
        heads_per_kv_head = head_count // kv_head_count
        split_count, max_prefix_split_count = _compute_split_counts(batch.block_tables, kv_head_count, config)
        max_partial_count = max_prefix_split_count + split_count
        tile_divisor = max(pad_dimension(max(key_dim, value_dim)) * query.element_size() // _BASE_VECTOR_BYTES, 1)
        merge_warp_count = 4 if split_count > _PARTIALS_PER_MERGE_WARP else 1

        output = query.new_empty(row_count, head_count, value_dim)
        partial_lses = query.new_empty(row_count, head_count, max_partial_count, dtype=torch.float32)
        common_arguments = {
            "query_ptr": query,
            "addresses_ptr": batch.cache.get_layer_addresses(layer),
            "block_tables_ptr": batch.block_tables,
            "positions_ptr": batch.positions.contiguous(),
            "partial_outputs_ptr": partial_lses.new_empty(*partial_lses.shape, value_dim),
            "partial_lses_ptr": partial_lses,
            "partial_counts_ptr": query.new_empty(row_count, dtype=torch.int32),
            "query_head_stride": query.stride(0),
            "query_row_stride": query.stride(1),
            "block_table_stride": batch.block_tables.stride(0),
            "scale": float(attention_params.scale),
            "max_partial_count": max_partial_count,
            "KV_HEAD_COUNT": kv_head_count,
            "HEADS_PER_KV_HEAD": heads_per_kv_head,
            "KEY_DIM": key_dim,
            "VALUE_DIM": value_dim,
            "SOFTCAP": float(attention_params.softcap) if attention_params.softcap else None,
        }
        with torch.cuda.device_of(query):
            compute_partial_attention[split_count, row_count, kv_head_count](
                **common_arguments,
                group_starts_ptr=batch.group_starts.contiguous(),
                group_ends_ptr=batch.group_ends.contiguous(),
                shared_lengths_ptr=batch.shared_lengths.contiguous(),
                max_prefix_split_count=max_prefix_split_count,
                min_split_length=config.min_split_length,
                # With at least one row per tile, a group has at least as many programs as query tiles.
                PREFIX_QUERY_TILE_SIZE=pad_dimension(
                    max(config.prefix_query_tile_size // tile_divisor, heads_per_kv_head)
                ),
                TOKEN_TILE_SIZE=pad_dimension(config.token_tile_size // tile_divisor),
                WINDOW=attention_params.window or None,
                num_warps=config.warp_count,
                num_stages=config.stage_count,
            )
            merge_partial_attention[head_count, row_count](
                **common_arguments,
                key_ptr=key,
                value_ptr=value,
                sinks_ptr=attention_params.sinks,
                output_ptr=output,
                key_head_stride=key.stride(0),
                key_row_stride=key.stride(1),
                value_head_stride=value.stride(0),
                value_row_stride=value.stride(1),
                PARTIAL_TILE_SIZE=_PARTIALS_PER_MERGE_WARP * merge_warp_count,
                num_warps=merge_warp_count,
            )
        return output


def _compute_split_counts(block_tables: Tensor, kv_head_count: int, config: LaunchConfig) -> tuple[int, int]:
    """Return the maximum number of splits of a row's suffix, and of a group's shared prefix."""
    row_count, table_width = block_tables.shape
    program_count = config.programs_per_multiprocessor * _count_multiprocessors(block_tables.device)
    occupancy_split_count = max(round(program_count / (row_count * kv_head_count)), 1)
    balancing_split_count = min(
        table_width * BLOCK_SIZE // config.balancing_split_length, config.max_balancing_split_count
    )
    return (
        min(max(occupancy_split_count, balancing_split_count), config.max_split_count),
        min(occupancy_split_count * _MAX_PREFIX_SPLIT_RATIO, config.max_split_count),
    )


def _validate_inputs(query: Tensor, key: Tensor, value: Tensor, cached_keys: Tensor, cached_values: Tensor) -> None:
    """Raise ValueError if the kernels, which see only raw addresses, would misread a tensor."""
    tensors = {"query": query, "key": key, "value": value, "cached keys": cached_keys, "cached values": cached_values}
    for name, tensor in tensors.items():
        if tensor.dtype != query.dtype or tensor.stride(-1) != 1:
            raise ValueError(
                f"Decode attention needs dtype {query.dtype} and a contiguous last dimension for {name}, "
                f"but got dtype {tensor.dtype} and strides {tensor.stride()}."
            )


@cache
def _count_multiprocessors(device: torch.device) -> int:
    """Return the number of streaming multiprocessors, or 1 for Triton's interpreter."""
    return torch.cuda.get_device_properties(device).multi_processor_count if device.type == "cuda" else 1
