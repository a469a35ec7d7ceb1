"""Triton kernels for one layer of an MLP ensemble: one launch for its forward pass, and one for its backward pass.

Tensors are float32, of shape [members, rows, columns] with contiguous matrices. Sizes are runtime arguments that are
never specialized, so each kernel compiles once per tile configuration.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A small product needs small tiles to occupy the GPU.
SMALL_TILES = {"block_m": 16, "block_n": 32, "block_k": 64, "precision": "ieee", "num_warps": 4, "num_stages": 3}
LARGE_TILES = {"block_m": 64, "block_n": 64, "block_k": 16, "precision": "ieee", "num_warps": 4, "num_stages": 3}
MIN_LARGE_ROW_COUNT = 2048  # summed over the members


@triton.jit
def _get_tile_indices(
    tile: tl.tensor, column_count: tl.tensor, block_m: tl.constexpr, block_n: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Return the [block_m, 1] row indices and the [1, block_n] column indices of `tile`, in row-major order."""
    tiles_per_row = tl.cdiv(column_count, block_n)
    rows = (tile // tiles_per_row) * block_m + tl.arange(0, block_m)
    columns = (tile % tiles_per_row) * block_n + tl.arange(0, block_n)
    return rows[:, None], columns[None, :]


@triton.jit
def _multiply_tiles(
    left: tl.tensor,
    left_mask: tl.tensor,
    left_stride: tl.tensor,
    right: tl.tensor,
    right_mask: tl.tensor,
    right_stride: tl.tensor,
    depth: tl.tensor,
    block_k: tl.constexpr,
    precision: tl.constexpr,
) -> tl.tensor:
    """Return the product of the rows that start at `left` and the columns that start at `right`, of length `depth`."""
    product = tl.zeros((left.shape[0], right.shape[1]), tl.float32)
    for start in range(0, depth, block_k):
        offsets = start + tl.arange(0, block_k)
        left_tile = tl.load(left + offsets[None, :] * left_stride, left_mask & (offsets[None, :] < depth), 0.0)
        right_tile = tl.load(right + offsets[:, None] * right_stride, right_mask & (offsets[:, None] < depth), 0.0)
        product = tl.dot(left_tile, right_tile, product, input_precision=precision)
    return product


@triton.jit(
    do_not_specialize=["member_stride", "row_count", "fan_in", "fan_out", "has_relu"],
    do_not_specialize_on_alignment=["inputs", "weight", "bias", "outputs"],
)
def _forward_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    outputs: tl.tensor,
    member_stride: tl.tensor,
    row_count: tl.tensor,
    fan_in: tl.tensor,
    fan_out: tl.tensor,
    has_relu: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    member = tl.program_id(1)
    rows, columns = _get_tile_indices(tl.program_id(0), fan_out, block_m, block_n)
    row_mask = rows < row_count
    column_mask = columns < fan_out
    input_rows = inputs + member * member_stride + rows * fan_in
    weight_columns = weight + member * fan_in * fan_out + columns
    values = _multiply_tiles(input_rows, row_mask, 1, weight_columns, column_mask, fan_out, fan_in, block_k, precision)
    values += tl.load(bias + member * fan_out + columns, column_mask, 0.0)
    if has_relu != 0:
        values = tl.where(values < 0, 0.0, values)  # unlike tl.maximum, it propagates NaN
    tl.store(outputs + (member * row_count + rows) * fan_out + columns, values, row_mask & column_mask)


@triton.jit
def _accumulate_weight_gradient(
    tile: tl.tensor,
    inputs: tl.tensor,
    gradient: tl.tensor,
    weight_gradient: tl.tensor,
    row_count: tl.tensor,
    fan_in: tl.tensor,
    fan_out: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    rows, columns = _get_tile_indices(tile, fan_out, block_m, block_n)
    row_mask = rows < fan_in
    column_mask = columns < fan_out
    values = _multiply_tiles(
        inputs + rows, row_mask, fan_in, gradient + columns, column_mask, fan_out, row_count, block_k, precision
    )
    pointers = weight_gradient + rows * fan_out + columns
    tl.store(pointers, values + tl.load(pointers, row_mask & column_mask, 0.0), row_mask & column_mask)


@triton.jit
def _accumulate_bias_gradient(
    tile: tl.tensor,
    gradient: tl.tensor,
    bias_gradient: tl.tensor,
    row_count: tl.tensor,
    fan_out: tl.tensor,
    block_n: tl.constexpr,
) -> None:
    columns = tile * block_n + tl.arange(0, block_n)
    column_mask = columns < fan_out
    sums = tl.zeros((64, block_n), tl.float32)
    for start in range(0, row_count, 64):
        rows = start + tl.arange(0, 64)[:, None]
        sums += tl.load(gradient + rows * fan_out + columns[None, :], (rows < row_count) & column_mask[None, :], 0.0)
    tl.store(bias_gradient + columns, tl.sum(sums, 0) + tl.load(bias_gradient + columns, column_mask, 0.0), column_mask)


@triton.jit
def _store_input_gradient(
    tile: tl.tensor,
    inputs: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    input_gradient: tl.tensor,
    row_count: tl.tensor,
    fan_in: tl.tensor,
    fan_out: tl.tensor,
    follows_relu: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    rows, columns = _get_tile_indices(tile, fan_in, block_m, block_n)
    row_mask = rows < row_count
    column_mask = columns < fan_in
    values = _multiply_tiles(
        gradient + rows * fan_out, row_mask, 1, weight + columns * fan_out, column_mask, 1, fan_out, block_k, precision
    )
    offsets = rows * fan_in + columns
    if follows_relu != 0:
        values = tl.where(tl.load(inputs + offsets, row_mask & column_mask, 0.0) <= 0, 0.0, values)
    tl.store(input_gradient + offsets, values, row_mask & column_mask)


@triton.jit(
    do_not_specialize=[
        "member_stride",
        "split_stride",
        "split_count",
        "row_count",
        "fan_in",
        "fan_out",
        "follows_relu",
    ],
    do_not_specialize_on_alignment=[
        "inputs",
        "weight",
        "gradient",
        "input_gradient",
        "weight_gradient",
        "bias_gradient",
    ],
)
def _backward_kernel(
    inputs: tl.tensor,
    weight: tl.tensor,
    gradient: tl.tensor,
    input_gradient: tl.tensor,
    weight_gradient: tl.tensor,
    bias_gradient: tl.tensor,
    member_stride: tl.tensor,
    split_stride: tl.tensor,
    split_count: tl.tensor,
    row_count: tl.tensor,
    fan_in: tl.tensor,
    fan_out: tl.tensor,
    follows_relu: tl.tensor,
    block_m: tl.constexpr,
    block_n: tl.constexpr,
    block_k: tl.constexpr,
    precision: tl.constexpr,
) -> None:
    """Compute one tile: of a split's weight or bias gradient for the first programs, and then of the input gradient."""
    program = tl.program_id(0)
    member = tl.program_id(1)
    inputs += member * member_stride
    gradient += member * row_count * fan_out
    weight_tile_count = tl.cdiv(fan_in, block_m) * tl.cdiv(fan_out, block_n)
    tiles_per_split = weight_tile_count + tl.cdiv(fan_out, block_n)
    if program < split_count * tiles_per_split:
        split = program // tiles_per_split
        tile = program % tiles_per_split
        rows_per_split = tl.cdiv(row_count, split_count)
        first_row = split * rows_per_split
        split_row_count = tl.minimum(rows_per_split, row_count - first_row)
        if tile < weight_tile_count:
            _accumulate_weight_gradient(
                tile,
                inputs + first_row * fan_in,
                gradient + first_row * fan_out,
                weight_gradient + split * split_stride + member * fan_in * fan_out,
                split_row_count,
                fan_in,
                fan_out,
                block_m,
                block_n,
                block_k,
                precision,
            )
        else:
            _accumulate_bias_gradient(
                tile - weight_tile_count,
                gradient + first_row * fan_out,
                bias_gradient + split * split_stride + member * fan_out,
                split_row_count,
                fan_out,
                block_n,
            )
    else:
        _store_input_gradient(
            program - split_count * tiles_per_split,
            inputs,
            weight + member * fan_in * fan_out,
            gradient,
            input_gradient + member * row_count * fan_in,
            row_count,
            fan_in,
            fan_out,
            follows_relu,
            block_m,
            block_n,
            block_k,
            precision,
        )


def compute_layer_outputs(inputs: Tensor, weight: Tensor, bias: Tensor, has_relu: bool) -> Tensor:
    """Return `inputs @ weight + bias`, followed by a ReLU if `has_relu`. The members of `inputs` may share storage."""
    member_count, row_count, fan_in = inputs.shape
    fan_out = weight.shape[2]
    outputs = inputs.new_empty(member_count, row_count, fan_out)
    tiles = _select_tiles(inputs)
    grid = (triton.cdiv(row_count, tiles["block_m"]) * triton.cdiv(fan_out, tiles["block_n"]), member_count)
    with torch.cuda.device_of(inputs):
        _forward_kernel[grid](
            inputs, weight, bias, outputs, inputs.stride(0), row_count, fan_in, fan_out, int(has_relu), **tiles
        )
    return outputs


def backpropagate_layer(
    inputs: Tensor,
    weight: Tensor,
    gradient: Tensor,
    parameter_gradients: tuple[Tensor, Tensor] | None,
    input_gradient: Tensor | None,
    follows_relu: bool,
) -> None:
    """Backpropagate `gradient` through a layer, and through the ReLU that produced `inputs` if `follows_relu`.

    `input_gradient` is overwritten. `parameter_gradients` are the weight's and the bias's, of shape [splits, elements]
    with one split stride. The rows are partitioned into splits, each of which accumulates into its own slice.
    """
    member_count, row_count, fan_in = inputs.shape
    fan_out = weight.shape[2]
    tiles = _select_tiles(inputs)
    weight_gradient, bias_gradient = parameter_gradients or (weight, weight)  # not accessed without splits
    split_count = len(weight_gradient) if parameter_gradients else 0
    program_count = split_count * (triton.cdiv(fan_in, tiles["block_m"]) + 1) * triton.cdiv(fan_out, tiles["block_n"])
    if input_gradient is not None:
        program_count += triton.cdiv(row_count, tiles["block_m"]) * triton.cdiv(fan_in, tiles["block_n"])
    with torch.cuda.device_of(inputs):
        _backward_kernel[program_count, member_count](
            inputs,
            weight,
            gradient,
            gradient if input_gradient is None else input_gradient,
            weight_gradient,
            bias_gradient,
            inputs.stride(0),
            weight_gradient.stride(0),
            split_count,
            row_count,
            fan_in,
            fan_out,
            int(follows_relu),
            **tiles,
        )


def _select_tiles(inputs: Tensor) -> dict[str, object]:
    return LARGE_TILES if inputs.shape[0] * inputs.shape[1] >= MIN_LARGE_ROW_COUNT else SMALL_TILES
