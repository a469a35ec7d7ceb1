"""Triton kernels for attention over a `TreeMask`, after FlashAttention-2 (Dao, 2023). None of them uses atomics.

Queries, keys and values are [tokens, heads, head_dim] with a contiguous last dimension. Outputs and gradients are
contiguous. `logsumexp`, in base 2, and `delta`, the dot product of the output and its gradient, are [heads, tokens],
with rows padded with zeros to a multiple of the tile size.

Each kernel loops over its fully visible tiles without a mask, and then over its partly visible ones. An iteration loads
the next tile's index, so that the pipelined loads of a tile do not wait for its own index.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _load_work_item(work_items: tl.tensor) -> tuple[tl.tensor, ...]:
    """Return the program's outer tile, its item index, and the start, masked start and end of its inner tiles."""
    item = work_items + tl.program_id(1) * 5
    return tl.load(item), tl.load(item + 1), tl.load(item + 2), tl.load(item + 3), tl.load(item + 4)


@triton.jit
def _load_tile(
    pointer: tl.tensor,
    stride: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    ROWS: tl.constexpr,
    DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    MASKED: tl.constexpr,
) -> tl.tensor:
    """Return [ROWS, PADDED_DIM] from row `start` on, with zeros past `DIM` and, if `MASKED`, past row `count`."""
    rows = tl.arange(0, ROWS)[:, None]
    columns = tl.arange(0, PADDED_DIM)[None, :]
    pointers = pointer + start.to(tl.int64) * stride + (rows * stride + columns)
    if MASKED:
        tile = tl.load(pointers, (rows < count - start) & (columns < DIM), 0.0)
    elif DIM < PADDED_DIM:
        tile = tl.load(pointers, columns < DIM, 0.0)
    else:
        tile = tl.load(pointers)
    return tile


@triton.jit
def _store_tile(
    pointer: tl.tensor,
    tile: tl.tensor,
    head: tl.tensor,
    start: tl.tensor,
    count: tl.tensor,
    HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Store `tile` from row `start` on, in one head of a contiguous tensor [count, HEADS, DIM]."""
    rows = tl.arange(0, tile.shape[0])[:, None]
    columns = tl.arange(0, tile.shape[1])[None, :]
    pointers = pointer + (start.to(tl.int64) * HEADS + head) * DIM + (rows * (HEADS * DIM) + columns)
    tl.store(pointers, tile.to(pointer.dtype.element_ty), (rows < count - start) & (columns < DIM))


@triton.jit
def _compute_scores(
    left: tl.tensor, right: tl.tensor, SCALE: tl.constexpr, SOFTCAP: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the soft-capped dot products of the rows of `left` and `right`, and the derivative of the cap.

    The caller multiplies the scores by `SCALE`, which fuses with its subtraction of the maximum.
    """
    scores = tl.dot(left, tl.trans(right), input_precision="ieee")
    derivative = 1.0
    if SOFTCAP is not None:
        tanh = 2 * tl.sigmoid(scores * (2 * SCALE / SOFTCAP)) - 1
        scores = tanh * (SOFTCAP / SCALE)
        derivative = 1 - tanh * tanh
    return scores, derivative


@triton.jit
def _compute_visibility(queries: tl.tensor, keys: tl.tensor, mask: tl.tensor, WINDOW: tl.constexpr) -> tl.tensor:
    """Return whether each query attends to each key, in the broadcast shape of the indices `queries` and `keys`."""
    query_starts, query_counts, key_positions, query_positions = mask
    # A negative offset wraps around, so one unsigned comparison tests both ends of the range.
    offsets = queries - tl.load(query_starts + keys)
    is_visible = offsets.to(tl.uint32, bitcast=True) < tl.load(query_counts + keys).to(tl.uint32, bitcast=True)
    if WINDOW is not None:
        is_visible &= tl.load(query_positions + queries) - WINDOW < tl.load(key_positions + keys)
    return is_visible


@triton.jit(do_not_specialize=["query_count", "key_count"])
def compute_output(
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    sinks: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    statistics_stride: tl.tensor,
    work_items: tl.tensor,
    inner_tiles: tl.tensor,
    mask: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Write `output` and `logsumexp`. The grid is [heads, query tiles]."""
    head = tl.program_id(0).to(tl.int64)
    query += head * query_head_stride
    key += head // GROUP_SIZE * key_head_stride
    value += head // GROUP_SIZE * value_head_stride
    outer_tile, _, start, masked_start, end = _load_work_item(work_items)
    query_start = outer_tile * QUERY_TILE
    queries = query_start + tl.arange(0, QUERY_TILE)
    query_tile = _load_tile(query, query_stride, query_start, query_count, QUERY_TILE, KEY_DIM, PADDED_KEY_DIM, True)

    # The softmax starts with the sink's term. Without a sink, that term vanishes at the first visible key.
    maximum = tl.full([QUERY_TILE], -1e30, tl.float32)
    if sinks is not None:
        maximum = tl.zeros([QUERY_TILE], tl.float32) + tl.load(sinks + head).to(tl.float32) * LOG2_E
    total = tl.full([QUERY_TILE], 1.0, tl.float32)
    accumulator = tl.zeros([QUERY_TILE, PADDED_VALUE_DIM], tl.float32)
    inner_tile = tl.load(inner_tiles + start)
    for MASKED in tl.static_range(2):
        for entry in range(masked_start if MASKED else start, end if MASKED else masked_start):
            key_start = inner_tile * KEY_TILE
            inner_tile = tl.load(inner_tiles + entry + 1)
            key_tile = _load_tile(key, key_stride, key_start, key_count, KEY_TILE, KEY_DIM, PADDED_KEY_DIM, MASKED)
            scores = _compute_scores(query_tile, key_tile, SCALE, SOFTCAP)[0]
            if MASKED:
                keys = key_start + tl.arange(0, KEY_TILE)
                is_visible = _compute_visibility(queries[:, None], keys[None, :], mask, WINDOW)
                scores = tl.where(is_visible, scores, float("-inf"))
            new_maximum = tl.maximum(maximum, tl.max(scores, 1) * (SCALE * LOG2_E))
            weights = tl.exp2(scores * (SCALE * LOG2_E) - new_maximum[:, None])
            correction = tl.exp2(maximum - new_maximum)
            maximum = new_maximum
            total = total * correction + tl.sum(weights, 1)
            value_tile = _load_tile(
                value, value_stride, key_start, key_count, KEY_TILE, VALUE_DIM, PADDED_VALUE_DIM, MASKED
            )
            accumulator *= correction[:, None]
            accumulator = tl.dot(weights.to(value_tile.dtype), value_tile, accumulator, input_precision="ieee")
    _store_tile(output, accumulator * (1 / total)[:, None], head, query_start, query_count, HEADS, VALUE_DIM)
    tl.store(logsumexp + head * statistics_stride + queries, maximum + tl.log2(total), queries < query_count)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def compute_query_gradient(
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    output: tl.tensor,
    output_gradient: tl.tensor,
    query_gradient: tl.tensor,
    delta: tl.tensor,
    logsumexp: tl.tensor,
    statistics_stride: tl.tensor,
    work_items: tl.tensor,
    inner_tiles: tl.tensor,
    mask: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Write `query_gradient` and `delta`. The grid is [heads, query tiles]."""
    head = tl.program_id(0).to(tl.int64)
    query += head * query_head_stride
    key += head // GROUP_SIZE * key_head_stride
    value += head // GROUP_SIZE * value_head_stride
    output += head * VALUE_DIM
    output_gradient += head * VALUE_DIM
    outer_tile, _, start, masked_start, end = _load_work_item(work_items)
    query_start = outer_tile * QUERY_TILE
    queries = query_start + tl.arange(0, QUERY_TILE)
    query_tile = _load_tile(query, query_stride, query_start, query_count, QUERY_TILE, KEY_DIM, PADDED_KEY_DIM, True)
    output_tile = _load_tile(
        output, HEADS * VALUE_DIM, query_start, query_count, QUERY_TILE, VALUE_DIM, PADDED_VALUE_DIM, True
    )
    gradient_tile = _load_tile(
        output_gradient, HEADS * VALUE_DIM, query_start, query_count, QUERY_TILE, VALUE_DIM, PADDED_VALUE_DIM, True
    )
    row_delta = tl.sum(output_tile.to(tl.float32) * gradient_tile.to(tl.float32), 1)
    tl.store(delta + head * statistics_stride + queries, row_delta, queries < query_count)
    row_logsumexp = tl.load(logsumexp + head * statistics_stride + queries)

    accumulator = tl.zeros([QUERY_TILE, PADDED_KEY_DIM], tl.float32)
    inner_tile = tl.load(inner_tiles + start)
    for MASKED in tl.static_range(2):
        for entry in range(masked_start if MASKED else start, end if MASKED else masked_start):
            key_start = inner_tile * KEY_TILE
            inner_tile = tl.load(inner_tiles + entry + 1)
            key_tile = _load_tile(key, key_stride, key_start, key_count, KEY_TILE, KEY_DIM, PADDED_KEY_DIM, MASKED)
            value_tile = _load_tile(
                value, value_stride, key_start, key_count, KEY_TILE, VALUE_DIM, PADDED_VALUE_DIM, MASKED
            )
            scores, cap_derivative = _compute_scores(query_tile, key_tile, SCALE, SOFTCAP)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - row_logsumexp[:, None])
            if MASKED:
                keys = key_start + tl.arange(0, KEY_TILE)
                weights = tl.where(_compute_visibility(queries[:, None], keys[None, :], mask, WINDOW), weights, 0.0)
            weight_gradients = tl.dot(gradient_tile, tl.trans(value_tile), input_precision="ieee")
            score_gradients = weights * (weight_gradients - row_delta[:, None]) * cap_derivative
            accumulator = tl.dot(score_gradients.to(key_tile.dtype), key_tile, accumulator, input_precision="ieee")
    _store_tile(query_gradient, accumulator * SCALE, head, query_start, query_count, HEADS, KEY_DIM)


@triton.jit(do_not_specialize=["query_count", "key_count"])
def compute_partial_kv_gradients(
    query: tl.tensor,
    query_stride: tl.tensor,
    query_head_stride: tl.tensor,
    key: tl.tensor,
    key_stride: tl.tensor,
    key_head_stride: tl.tensor,
    value: tl.tensor,
    value_stride: tl.tensor,
    value_head_stride: tl.tensor,
    output_gradient: tl.tensor,
    key_partials: tl.tensor,
    value_partials: tl.tensor,
    delta: tl.tensor,
    logsumexp: tl.tensor,
    statistics_stride: tl.tensor,
    work_items: tl.tensor,
    inner_tiles: tl.tensor,
    mask: tl.tensor,
    query_count: tl.tensor,
    key_count: tl.tensor,
    HEADS: tl.constexpr,
    GROUP_SIZE: tl.constexpr,
    SCALE: tl.constexpr,
    SOFTCAP: tl.constexpr,
    WINDOW: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    PADDED_VALUE_DIM: tl.constexpr,
    QUERY_TILE: tl.constexpr,
    KEY_TILE: tl.constexpr,
) -> None:
    """Write each work item's term of the key and value gradients. The grid is [kv_heads, work items].

    `key_partials` and `value_partials` are [work items, KEY_TILE, kv_heads, head_dim].
    """
    kv_head = tl.program_id(0).to(tl.int64)
    key += kv_head * key_head_stride
    value += kv_head * value_head_stride
    outer_tile, item_index, start, masked_start, end = _load_work_item(work_items)
    key_start = outer_tile * KEY_TILE
    keys = key_start + tl.arange(0, KEY_TILE)
    key_tile = _load_tile(key, key_stride, key_start, key_count, KEY_TILE, KEY_DIM, PADDED_KEY_DIM, True)
    value_tile = _load_tile(value, value_stride, key_start, key_count, KEY_TILE, VALUE_DIM, PADDED_VALUE_DIM, True)

    key_gradient = tl.zeros([KEY_TILE, PADDED_KEY_DIM], tl.float32)
    value_gradient = tl.zeros([KEY_TILE, PADDED_VALUE_DIM], tl.float32)
    inner_tile = tl.load(inner_tiles + start)
    for MASKED in tl.static_range(2):
        first_step = (masked_start if MASKED else start) * GROUP_SIZE
        # One flat loop over query tiles and the group's heads keeps the software pipeline full.
        for step in range(first_step, (end if MASKED else masked_start) * GROUP_SIZE):
            head = kv_head * GROUP_SIZE + step % GROUP_SIZE
            query_start = inner_tile * QUERY_TILE
            inner_tile = tl.load(inner_tiles + (step + 1) // GROUP_SIZE)
            queries = query_start + tl.arange(0, QUERY_TILE)
            query_tile = _load_tile(
                query + head * query_head_stride, query_stride, query_start, query_count,
                QUERY_TILE, KEY_DIM, PADDED_KEY_DIM, MASKED,
            )  # fmt: skip
            gradient_tile = _load_tile(
                output_gradient + head * VALUE_DIM, HEADS * VALUE_DIM, query_start, query_count,
                QUERY_TILE, VALUE_DIM, PADDED_VALUE_DIM, MASKED,
            )  # fmt: skip
            scores, cap_derivative = _compute_scores(key_tile, query_tile, SCALE, SOFTCAP)  # [keys, queries]
            row_logsumexp = tl.load(logsumexp + head * statistics_stride + queries)
            row_delta = tl.load(delta + head * statistics_stride + queries)
            weights = tl.exp2(scores * (SCALE * LOG2_E) - row_logsumexp[None, :])
            if MASKED:
                weights = tl.where(_compute_visibility(queries[None, :], keys[:, None], mask, WINDOW), weights, 0.0)
            value_gradient = tl.dot(weights.to(key_tile.dtype), gradient_tile, value_gradient, input_precision="ieee")
            weight_gradients = tl.dot(value_tile, tl.trans(gradient_tile), input_precision="ieee")
            score_gradients = weights * (weight_gradients - row_delta[None, :]) * cap_derivative
            key_gradient = tl.dot(score_gradients.to(key_tile.dtype), query_tile, key_gradient, input_precision="ieee")
    row = item_index * KEY_TILE
    _store_tile(key_partials, key_gradient * SCALE, kv_head, row, row + KEY_TILE, HEADS // GROUP_SIZE, KEY_DIM)
    _store_tile(value_partials, value_gradient, kv_head, row, row + KEY_TILE, HEADS // GROUP_SIZE, VALUE_DIM)


@triton.jit(do_not_specialize=["key_count"])
def sum_partials(
    partials: tl.tensor,
    item_offsets: tl.tensor,
    gradient: tl.tensor,
    key_count: tl.tensor,
    ROW_SIZE: tl.constexpr,
    KEY_TILE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Sum each key tile's `partials`, [work items, KEY_TILE, ROW_SIZE], into `gradient`, [key_count, ROW_SIZE].

    The grid is [key tiles, blocks per tile].
    """
    tile = tl.program_id(0)
    offsets = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    is_element = offsets < tl.minimum(key_count - tile * KEY_TILE, KEY_TILE) * ROW_SIZE
    item_start = tl.load(item_offsets + tile)
    partials += item_start.to(tl.int64) * (KEY_TILE * ROW_SIZE)
    total = tl.zeros([BLOCK], tl.float32)
    for _ in range(item_start, tl.load(item_offsets + tile + 1)):
        total += tl.load(partials + offsets, is_element, 0.0)
        partials += KEY_TILE * ROW_SIZE
    gradient += tile.to(tl.int64) * (KEY_TILE * ROW_SIZE)
    tl.store(gradient + offsets, total.to(gradient.dtype.element_ty), is_element)
