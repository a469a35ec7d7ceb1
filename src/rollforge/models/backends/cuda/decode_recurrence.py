"""The recurrent layers' part of a decode step, in Triton kernels that update the states in place.

They load the address of the states from the device, so the `StateCache` can grow or be freed under a captured graph.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.metadata import L2_NORM_EPSILON, ScanInputs

_CHANNEL_TILE_SIZE = 512
_STATE_TILE_ELEMENTS = 4096
_L2_NORM_EPSILON = tl.constexpr(L2_NORM_EPSILON)


class TritonDecodeRecurrence:
    """The `RecurrentMetadata` of a decode step. Shapes are as in `DecodeRecurrence`."""

    def __init__(self, batch: StateBatch) -> None:
        self._cache = batch.cache
        self._slots = (batch.source_slots, batch.target_slots)

    def compute_convolution(self, layer: nn.Conv1d, inputs: Tensor, apply_silu: bool) -> Tensor:
        row_count, channel_count = inputs.shape
        inputs = _make_rows_contiguous(inputs)
        outputs = inputs.new_empty(inputs.shape)
        kernel_size = layer.kernel_size[0]
        with torch.cuda.device_of(inputs):  # Triton launches on the current device
            _convolve_rows[(row_count, triton.cdiv(channel_count, _CHANNEL_TILE_SIZE))](
                inputs,
                layer.weight.contiguous(),
                layer.bias,
                self._cache.get_layer_address(layer),
                *self._slots,
                outputs,
                INPUT_STRIDE=inputs.stride(0),
                CHANNEL_COUNT=channel_count,
                CHANNEL_TILE_SIZE=_CHANNEL_TILE_SIZE,
                KERNEL_SIZE=kernel_size,
                PADDED_KERNEL_SIZE=triton.next_power_of_2(kernel_size),
                APPLY_SILU=apply_silu,
            )
        return outputs

    def compute_scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        query, key, value = map(_make_rows_contiguous, (inputs.query, inputs.key, inputs.value))
        row_count, value_heads, value_dim = value.shape
        _, key_heads, key_dim = key.shape
        outputs = value.new_empty(value.shape)
        padded_key_dim = triton.next_power_of_2(key_dim)
        value_tile_size = min(triton.next_power_of_2(value_dim), max(_STATE_TILE_ELEMENTS // padded_key_dim, 1))
        with torch.cuda.device_of(value):
            _scan_rows[(row_count * value_heads * triton.cdiv(value_dim, value_tile_size),)](
                query,
                key,
                value,
                inputs.log_decay.contiguous(),
                inputs.write_strength.contiguous(),
                self._cache.get_layer_address(layer),
                *self._slots,
                outputs,
                QUERY_STRIDE=query.stride(0),
                KEY_STRIDE=key.stride(0),
                VALUE_STRIDE=value.stride(0),
                KEY_HEADS=key_heads,
                VALUE_HEADS=value_heads,
                KEY_DIM=key_dim,
                PADDED_KEY_DIM=padded_key_dim,
                VALUE_DIM=value_dim,
                VALUE_TILE_SIZE=value_tile_size,
                USES_DELTA_RULE=inputs.uses_delta_rule,
            )
        return outputs


def _make_rows_contiguous(tensor: Tensor) -> Tensor:
    """Return `tensor` with any stride between its rows, and none within them."""
    return tensor if tensor[0].is_contiguous() else tensor.contiguous()


@triton.jit
def _load_state_pointer(address_ptr: tl.tensor) -> tl.tensor:
    """Return the pointer to a layer's states. The alignment hint enables 16-byte accesses."""
    return tl.multiple_of(tl.load(address_ptr).to(tl.pointer_type(tl.float32)), 16)


@triton.jit(do_not_specialize_on_alignment=["address_ptr"])
def _convolve_rows(
    inputs_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    address_ptr: tl.tensor,
    source_slots_ptr: tl.tensor,
    target_slots_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    INPUT_STRIDE: tl.constexpr,
    CHANNEL_COUNT: tl.constexpr,
    CHANNEL_TILE_SIZE: tl.constexpr,
    KERNEL_SIZE: tl.constexpr,
    PADDED_KERNEL_SIZE: tl.constexpr,
    APPLY_SILU: tl.constexpr,
) -> None:
    """Convolve one tile of a row's channels, and shift the row's input into its window."""
    WINDOW_SIZE: tl.constexpr = (KERNEL_SIZE - 1) * CHANNEL_COUNT
    row = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * CHANNEL_TILE_SIZE + tl.arange(0, CHANNEL_TILE_SIZE)
    is_channel = channels < CHANNEL_COUNT
    taps = tl.arange(0, PADDED_KERNEL_SIZE)[:, None]
    is_tap = (taps < KERNEL_SIZE) & is_channel[None, :]
    window_ptrs = _load_state_pointer(address_ptr) + taps * CHANNEL_COUNT + channels[None, :]
    source_ptrs = window_ptrs + tl.load(source_slots_ptr + row) * WINDOW_SIZE
    window = tl.load(source_ptrs, is_tap & (taps < KERNEL_SIZE - 1), 0.0)
    inputs = tl.load(inputs_ptr + row * INPUT_STRIDE + channels, is_channel, 0.0).to(tl.float32)
    window = tl.where(taps == KERNEL_SIZE - 1, inputs[None, :], window)
    tl.debug_barrier()  # a thread overwrites values that another one loads
    tl.store(window_ptrs + (tl.load(target_slots_ptr + row) * WINDOW_SIZE - CHANNEL_COUNT), window, is_tap & (taps > 0))
    weight = tl.load(weight_ptr + channels[None, :] * KERNEL_SIZE + taps, is_tap, 0.0).to(tl.float32)
    outputs = tl.sum(window * weight, 0)
    if bias_ptr is not None:
        outputs += tl.load(bias_ptr + channels, is_channel, 0.0).to(tl.float32)
    if APPLY_SILU:
        outputs *= tl.sigmoid(outputs)
    tl.store(outputs_ptr + row * CHANNEL_COUNT + channels, outputs, is_channel)


@triton.jit(do_not_specialize_on_alignment=["address_ptr"])
def _scan_rows(
    query_ptr: tl.tensor,
    key_ptr: tl.tensor,
    value_ptr: tl.tensor,
    log_decay_ptr: tl.tensor,
    write_strength_ptr: tl.tensor,
    address_ptr: tl.tensor,
    source_slots_ptr: tl.tensor,
    target_slots_ptr: tl.tensor,
    outputs_ptr: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    KEY_HEADS: tl.constexpr,
    VALUE_HEADS: tl.constexpr,
    KEY_DIM: tl.constexpr,
    PADDED_KEY_DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
    VALUE_TILE_SIZE: tl.constexpr,
    USES_DELTA_RULE: tl.constexpr,
) -> None:
    """Advance one tile of the columns of a head's state, which are independent of the other columns."""
    TILE_COUNT: tl.constexpr = (VALUE_DIM + VALUE_TILE_SIZE - 1) // VALUE_TILE_SIZE
    SLOT_SIZE: tl.constexpr = VALUE_HEADS * KEY_DIM * VALUE_DIM
    row_and_head = (tl.program_id(0) // TILE_COUNT).to(tl.int64)
    row = row_and_head // VALUE_HEADS
    head = row_and_head % VALUE_HEADS
    key_dims = tl.arange(0, PADDED_KEY_DIM)
    value_dims = tl.program_id(0) % TILE_COUNT * VALUE_TILE_SIZE + tl.arange(0, VALUE_TILE_SIZE)
    is_key_dim = key_dims < KEY_DIM
    is_value_dim = value_dims < VALUE_DIM
    key_offsets = head // (VALUE_HEADS // KEY_HEADS) * KEY_DIM + key_dims
    query = tl.load(query_ptr + row * QUERY_STRIDE + key_offsets, is_key_dim, 0.0).to(tl.float32)
    key = tl.load(key_ptr + row * KEY_STRIDE + key_offsets, is_key_dim, 0.0).to(tl.float32)
    value = tl.load(value_ptr + row * VALUE_STRIDE + head * VALUE_DIM + value_dims, is_value_dim, 0.0).to(tl.float32)

    is_state = is_key_dim[:, None] & is_value_dim[None, :]
    state_offsets = (head * KEY_DIM + key_dims[:, None]) * VALUE_DIM + value_dims[None, :]
    state_ptrs = _load_state_pointer(address_ptr) + state_offsets
    state = tl.load(state_ptrs + tl.load(source_slots_ptr + row) * SLOT_SIZE, is_state, 0.0)
    state *= tl.exp(tl.load(log_decay_ptr + row_and_head))
    if USES_DELTA_RULE:
        query *= tl.rsqrt((tl.sum(query * query, 0) + _L2_NORM_EPSILON) * KEY_DIM)
        key *= tl.rsqrt(tl.sum(key * key, 0) + _L2_NORM_EPSILON)
        value -= tl.sum(key[:, None] * state, 0)
    state += key[:, None] * (value * tl.load(write_strength_ptr + row_and_head))[None, :]
    tl.debug_barrier()  # several threads load each value of a small tile
    tl.store(state_ptrs + tl.load(target_slots_ptr + row) * SLOT_SIZE, state, is_state)
    tl.store(outputs_ptr + row_and_head * VALUE_DIM + value_dims, tl.sum(query[:, None] * state, 0), is_value_dim)
