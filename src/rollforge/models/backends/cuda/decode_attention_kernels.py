"""The Triton kernels of paged decode attention.

The first kernel attends to ranges of cached tokens, and writes a partial result for each: a normalized output and its
log-sum-exp. The second merges a row's partial results with its new token, and appends that token to the cache.
A query is one head of one row.
"""

import triton
import triton.language as tl

from rollforge.models.kv_cache import BLOCK_SIZE

_BLOCK_SIZE = tl.constexpr(BLOCK_SIZE)
# The initial maximum score. It is finite, so that a query with no visible key gets a weight of 0, not NaN.
_MIN_SCORE = tl.constexpr(-1e30)


@triton.constexpr_function
def pad_dimension(size: int) -> int:
    """Return `size` rounded up to a power of two, and to the minimum dimension of `tl.dot`."""
    return max(16, 1 << (size - 1).bit_length())


@triton.jit
def _load_cache_pointers(addresses_ptr: tl.tensor, DTYPE: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Return the pointers to a layer's keys and values. The alignment hint enables 16-byte accesses."""
    keys_ptr = tl.load(addresses_ptr).to(tl.pointer_type(DTYPE))
    values_ptr = tl.load(addresses_ptr + 1).to(tl.pointer_type(DTYPE))
    return tl.multiple_of(keys_ptr, 16), tl.multiple_of(values_ptr, 16)


@triton.jit
def _compute_cache_indices(
    blocks: tl.tensor, tokens: tl.tensor, kv_head: tl.tensor, KV_HEAD_COUNT: tl.constexpr
) -> tl.tensor:
    """Return the int64 indices of `tokens` in a cache tensor that is viewed as [-1, head_dim]."""
    return (blocks.to(tl.int64) * KV_HEAD_COUNT + kv_head) * _BLOCK_SIZE + tokens % _BLOCK_SIZE


@triton.jit
def _load_vectors(
    base_ptr: tl.tensor, offsets: tl.tensor, is_valid: tl.tensor, DIM: tl.constexpr, PADDED_DIM: tl.constexpr
) -> tl.tensor:
    """Return the vectors of length DIM at `offsets`, [offsets, PADDED_DIM], with zeros for invalid entries."""
    dims = tl.arange(0, PADDED_DIM)[None, :]
    return tl.load(base_ptr + offsets[:, None] + dims, mask=is_valid[:, None] & (dims < DIM), other=0.0)


@triton.jit
def _scale_scores(raw_scores: tl.tensor, scale: tl.tensor, SOFTCAP: tl.constexpr) -> tl.tensor:
    scores = raw_scores * scale
    if SOFTCAP is not None:
        scores = SOFTCAP * (2 * tl.sigmoid(scores * (2 / SOFTCAP)) - 1)  # tanh(x) = 2 sigmoid(2x) - 1
    return scores


@triton.jit
def _attend_to_split(
    pointers: tl.tensor,
    query_strides: tl.tensor,
    scale: tl.tensor,
    max_partial_count: tl.tensor,
    kv_head: tl.tensor,
    first_row: tl.tensor,
    end_row: tl.tensor,
    query_tile: tl.tensor,
    start: tl.tensor,
    end: tl.tensor,
    split: tl.tensor,
    split_count: tl.tensor,
    partial_index: tl.tensor,
    QUERY_TILE_SIZE: tl.constexpr,
    TOKEN_TILE_SIZE: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEADS_PER_KV_HEAD: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Attend from one tile of the queries of rows [first_row, end_row) to one split of the tokens [start, end)."""
    query_ptr, keys_ptr, values_ptr, block_table_ptr, positions_ptr, partial_outputs_ptr, partial_lses_ptr = pointers
    query_head_stride, query_row_stride = query_strides
    PADDED_KEY_DIM: tl.constexpr = pad_dimension(KEY_DIM)
    PADDED_VALUE_DIM: tl.constexpr = pad_dimension(VALUE_DIM)

    query_indices = query_tile * QUERY_TILE_SIZE + tl.arange(0, QUERY_TILE_SIZE)
    rows = first_row + query_indices // HEADS_PER_KV_HEAD
    heads = kv_head * HEADS_PER_KV_HEAD + query_indices % HEADS_PER_KV_HEAD
    is_query = rows < end_row
    query_offsets = heads * query_head_stride + rows * query_row_stride
    queries = _load_vectors(query_ptr, query_offsets, is_query, KEY_DIM, PADDED_KEY_DIM)
    if WINDOW is not None:
        window_starts = tl.load(positions_ptr + rows, mask=is_query, other=2**30).to(tl.int32) - WINDOW + 1
        start = tl.minimum(tl.maximum(start, tl.min(window_starts, 0)), end)
    TILE_BLOCK_COUNT: tl.constexpr = TOKEN_TILE_SIZE // _BLOCK_SIZE
    start_block = start // _BLOCK_SIZE
    end_block = tl.cdiv(end, _BLOCK_SIZE)
    split_block_count = tl.cdiv(end_block - start_block, split_count * TILE_BLOCK_COUNT) * TILE_BLOCK_COUNT
    start_block += split * split_block_count
    end_block = tl.minimum(start_block + split_block_count, end_block)

    token_offsets = tl.arange(0, TOKEN_TILE_SIZE)
    block_indices = start_block + token_offsets // _BLOCK_SIZE
    blocks = tl.load(block_table_ptr + block_indices, mask=block_indices < end_block, other=0)
    max_scores = tl.full([QUERY_TILE_SIZE], _MIN_SCORE, tl.float32)
    weight_sums = tl.zeros([QUERY_TILE_SIZE], tl.float32)
    outputs = tl.zeros([QUERY_TILE_SIZE, PADDED_VALUE_DIM], tl.float32)
    for first_block in range(start_block, end_block, TILE_BLOCK_COUNT):
        tokens = first_block * _BLOCK_SIZE + token_offsets
        is_token = tokens < end
        cache_indices = _compute_cache_indices(blocks, token_offsets, kv_head, KV_HEAD_COUNT)
        # Loading the block ids one iteration ahead leaves all pipeline stages to the keys and values.
        block_indices = first_block + TILE_BLOCK_COUNT + token_offsets // _BLOCK_SIZE
        blocks = tl.load(block_table_ptr + block_indices, mask=block_indices < end_block, other=0)
        keys = _load_vectors(keys_ptr, cache_indices * KEY_DIM, is_token, KEY_DIM, PADDED_KEY_DIM)
        values = _load_vectors(values_ptr, cache_indices * VALUE_DIM, is_token, VALUE_DIM, PADDED_VALUE_DIM)

        scores = _scale_scores(tl.dot(queries, tl.trans(keys), input_precision="ieee"), scale, SOFTCAP)
        scores = tl.where(is_token[None, :], scores, float("-inf"))
        if WINDOW is not None:
            scores = tl.where(tokens[None, :] >= window_starts[:, None], scores, float("-inf"))
        new_max_scores = tl.maximum(max_scores, tl.max(scores, 1))
        corrections = tl.exp(max_scores - new_max_scores)
        weights = tl.exp(scores - new_max_scores[:, None])
        weight_sums = weight_sums * corrections + tl.sum(weights, 1)
        outputs = tl.dot(weights.to(values.dtype), values, outputs * corrections[:, None], input_precision="ieee")
        max_scores = new_max_scores

    weight_sums = tl.where(weight_sums == 0, 1.0, weight_sums)
    partials = (rows.to(tl.int64) * (KV_HEAD_COUNT * HEADS_PER_KV_HEAD) + heads) * max_partial_count + partial_index
    tl.store(partial_lses_ptr + partials, max_scores + tl.log(weight_sums), mask=is_query)
    value_dims = tl.arange(0, PADDED_VALUE_DIM)[None, :]
    tl.store(
        partial_outputs_ptr + partials[:, None] * VALUE_DIM + value_dims,
        outputs * (1 / weight_sums)[:, None],
        mask=is_query[:, None] & (value_dims < VALUE_DIM),
    )


@triton.jit(
    do_not_specialize=["block_table_stride", "max_prefix_split_count", "max_partial_count", "min_split_length"],
    do_not_specialize_on_alignment=[
        "addresses_ptr",
        "block_tables_ptr",
        "positions_ptr",
        "group_starts_ptr",
        "group_ends_ptr",
        "shared_lengths_ptr",
    ],
)
def compute_partial_attention(
    query_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    group_starts_ptr: tl.tensor,
    group_ends_ptr: tl.tensor,
    shared_lengths_ptr: tl.tensor,
    partial_outputs_ptr: tl.tensor,
    partial_lses_ptr: tl.tensor,
    partial_counts_ptr: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    block_table_stride: tl.tensor,
    scale: tl.tensor,
    max_prefix_split_count: tl.tensor,
    max_partial_count: tl.tensor,
    min_split_length: tl.tensor,
    PREFIX_QUERY_TILE_SIZE: tl.constexpr,
    TOKEN_TILE_SIZE: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEADS_PER_KV_HEAD: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    WINDOW: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Write each row's partial results, first the shared prefix's and then its suffix's, and their count.

    The grid is [splits, rows, kv_heads]. The programs of all rows in a group divide its (query tile, prefix split)
    pairs among themselves. Each program then attends to one split of its own row's suffix.
    """
    split = tl.program_id(0)
    row = tl.program_id(1)
    kv_head = tl.program_id(2)
    split_count = tl.num_programs(0)
    position = tl.load(positions_ptr + row).to(tl.int32)
    group_start = tl.load(group_starts_ptr + row)
    group_end = tl.load(group_ends_ptr + row)
    shared_length = tl.load(shared_lengths_ptr + row)
    keys_ptr, values_ptr = _load_cache_pointers(addresses_ptr, query_ptr.dtype.element_ty)
    block_table_ptr = block_tables_ptr + row.to(tl.int64) * block_table_stride
    pointers = (query_ptr, keys_ptr, values_ptr, block_table_ptr, positions_ptr, partial_outputs_ptr, partial_lses_ptr)

    prefix_length = shared_length
    suffix_length = position - shared_length
    if WINDOW is not None:
        prefix_length = tl.minimum(prefix_length, WINDOW - 1)  # an upper bound that is equal across the group
        suffix_length = tl.minimum(suffix_length, WINDOW - 1)
    group_size = group_end - group_start
    query_tile_count = tl.cdiv(group_size * HEADS_PER_KV_HEAD, PREFIX_QUERY_TILE_SIZE)
    prefix_split_count = tl.minimum(group_size * split_count // query_tile_count, max_prefix_split_count)
    prefix_split_count = tl.minimum(prefix_split_count, tl.cdiv(prefix_length, min_split_length))
    suffix_split_count = tl.minimum(split_count, tl.cdiv(suffix_length, min_split_length))
    if (split == 0) & (kv_head == 0):
        tl.store(partial_counts_ptr + row, prefix_split_count + suffix_split_count)

    index_in_group = (row - group_start) * split_count + split
    prefix_split = index_in_group // query_tile_count
    if prefix_split < prefix_split_count:
        _attend_to_split(
            pointers,
            (query_head_stride, query_row_stride),
            scale,
            max_partial_count,
            kv_head,
            first_row=group_start,
            end_row=group_end,
            query_tile=index_in_group % query_tile_count,
            start=shared_length - prefix_length,
            end=shared_length,
            split=prefix_split,
            split_count=prefix_split_count,
            partial_index=prefix_split,
            QUERY_TILE_SIZE=PREFIX_QUERY_TILE_SIZE,
            TOKEN_TILE_SIZE=TOKEN_TILE_SIZE,
            KV_HEAD_COUNT=KV_HEAD_COUNT,
            HEADS_PER_KV_HEAD=HEADS_PER_KV_HEAD,
            KEY_DIM=KEY_DIM,
            VALUE_DIM=VALUE_DIM,
            WINDOW=WINDOW,
            SOFTCAP=SOFTCAP,
        )
    if split < suffix_split_count:
        _attend_to_split(
            pointers,
            (query_head_stride, query_row_stride),
            scale,
            max_partial_count,
            kv_head,
            first_row=row,
            end_row=row + 1,
            query_tile=0,
            start=position - suffix_length,
            end=position,
            split=split,
            split_count=suffix_split_count,
            partial_index=prefix_split_count + split,
            QUERY_TILE_SIZE=pad_dimension(HEADS_PER_KV_HEAD),
            TOKEN_TILE_SIZE=TOKEN_TILE_SIZE,
            KV_HEAD_COUNT=KV_HEAD_COUNT,
            HEADS_PER_KV_HEAD=HEADS_PER_KV_HEAD,
            KEY_DIM=KEY_DIM,
            VALUE_DIM=VALUE_DIM,
            WINDOW=WINDOW,
            SOFTCAP=SOFTCAP,
        )


@triton.jit(
    do_not_specialize=["block_table_stride", "max_partial_count"],
    do_not_specialize_on_alignment=["addresses_ptr", "block_tables_ptr", "positions_ptr"],
)
def merge_partial_attention(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    sinks_ptr: tl.tensor,
    output_ptr: tl.tensor,
    addresses_ptr: tl.tensor,
    block_tables_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    partial_outputs_ptr: tl.tensor,
    partial_lses_ptr: tl.tensor,
    partial_counts_ptr: tl.tensor,
    query_head_stride: tl.tensor,
    query_row_stride: tl.tensor,
    key_head_stride: tl.tensor,
    key_row_stride: tl.tensor,
    value_head_stride: tl.tensor,
    value_row_stride: tl.tensor,
    block_table_stride: tl.tensor,
    scale: tl.tensor,
    max_partial_count: tl.tensor,
    PARTIAL_TILE_SIZE: tl.constexpr,
    KV_HEAD_COUNT: tl.constexpr,
    HEADS_PER_KV_HEAD: tl.constexpr,
    KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    SOFTCAP: tl.constexpr,
) -> None:
    """Merge a query's new token, sink and partial results, and cache the new token. The grid is [heads, rows]."""
    head = tl.program_id(0)
    row = tl.program_id(1).to(tl.int64)
    kv_head = head // HEADS_PER_KV_HEAD
    query_index = row * (KV_HEAD_COUNT * HEADS_PER_KV_HEAD) + head
    partial_count = tl.load(partial_counts_ptr + row)
    position = tl.load(positions_ptr + row)
    keys_ptr, values_ptr = _load_cache_pointers(addresses_ptr, query_ptr.dtype.element_ty)
    key_dims = tl.arange(0, pad_dimension(KEY_DIM))
    value_dims = tl.arange(0, pad_dimension(VALUE_DIM))
    is_key_dim = key_dims < KEY_DIM
    is_value_dim = value_dims < VALUE_DIM
    query = tl.load(query_ptr + head * query_head_stride + row * query_row_stride + key_dims, is_key_dim, 0.0)
    key = tl.load(key_ptr + kv_head * key_head_stride + row * key_row_stride + key_dims, is_key_dim, 0.0)
    value = tl.load(value_ptr + kv_head * value_head_stride + row * value_row_stride + value_dims, is_value_dim, 0.0)
    block = tl.load(block_tables_ptr + row * block_table_stride + position // _BLOCK_SIZE)

    max_score = _scale_scores(tl.sum(query.to(tl.float32) * key.to(tl.float32), 0), scale, SOFTCAP)
    weight_sum = tl.full([], 1.0, tl.float32)
    output = value.to(tl.float32)
    for tile_start in range(0, partial_count, PARTIAL_TILE_SIZE):
        partial_indices = tile_start + tl.arange(0, PARTIAL_TILE_SIZE)
        is_partial = partial_indices < partial_count
        partials = query_index * max_partial_count + partial_indices
        lses = tl.load(partial_lses_ptr + partials, mask=is_partial, other=float("-inf"))
        partial_outputs = _load_vectors(
            partial_outputs_ptr, partials * VALUE_DIM, is_partial, VALUE_DIM, pad_dimension(VALUE_DIM)
        )
        new_max_score = tl.maximum(max_score, tl.max(lses, 0))
        correction = tl.exp(max_score - new_max_score)
        weights = tl.exp(lses - new_max_score)
        weight_sum = weight_sum * correction + tl.sum(weights, 0)
        output = output * correction + tl.sum(partial_outputs * weights[:, None], 0)
        max_score = new_max_score
    if sinks_ptr is not None:
        weight_sum += tl.exp(tl.load(sinks_ptr + head).to(tl.float32) - max_score)
    tl.store(output_ptr + query_index * VALUE_DIM + value_dims, output / weight_sum, mask=is_value_dim)

    if head % HEADS_PER_KV_HEAD == 0:
        cache_index = _compute_cache_indices(block, position, kv_head, KV_HEAD_COUNT)
        tl.store(keys_ptr + cache_index * KEY_DIM + key_dims, key, mask=is_key_dim)
        tl.store(values_ptr + cache_index * VALUE_DIM + value_dims, value, mask=is_value_dim)
