"""The norm, rotary and SwiGLU kernels at real model shapes, against PyTorch in float64."""

import pytest
import torch
from support.kernel_compilation import compile_launches
from support.kernels import DEVICE, DTYPES, assert_close_in_norm
from support.recurrences import make_scan_inputs
from torch import nn
from torch.nn.functional import rms_norm, silu

from rollforge.models.backends.cuda.decode_recurrence import TritonDecodeRecurrence
from rollforge.models.backends.cuda.norm_kernels import add_and_normalize, backpropagate_norm
from rollforge.models.backends.cuda.rotary_kernels import RotaryParams, apply_rotary, backpropagate_rotary
from rollforge.models.backends.cuda.swiglu_kernels import apply_swiglu, backpropagate_swiglu
from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.layers import ScanShape
from rollforge.models.recurrent.state_cache import StateCache

HALF = DTYPES[1]
EPSILON = 1e-6


def make_input(*shape, dtype=HALF):
    """Return a random tensor, and a float64 copy that requires gradients."""
    tensor = torch.randn(*shape, device=DEVICE).to(dtype)
    return tensor, tensor.double().requires_grad_()


def test_norm_matches_pytorch():
    residual, expected_residual = make_input(11, 1536, dtype=torch.float32)
    update, expected_update = make_input(11, 1536)
    scale, expected_scale = make_input(1536, dtype=torch.float32)
    expected_total = expected_residual + expected_update
    expected_normalized = rms_norm(expected_total, [1536], expected_scale, EPSILON)
    total, normalized = add_and_normalize(residual, update, scale, EPSILON)
    assert_close_in_norm(total, expected_total, torch.float32)
    assert_close_in_norm(normalized, expected_normalized, HALF)
    output_gradients = [torch.randn_like(total), torch.randn_like(normalized)]
    torch.autograd.backward([expected_total, expected_normalized], [tensor.double() for tensor in output_gradients])
    gradients = backpropagate_norm(*output_gradients, total, scale, EPSILON, trains_scale=True)
    for gradient, expected in zip(gradients, (expected_residual, expected_update, expected_scale), strict=True):
        assert_close_in_norm(gradient, expected.grad, gradient.dtype)


def test_swiglu_matches_pytorch():
    gate_up, expected_gate_up = make_input(2, 2 * 8960)
    gate, up = expected_gate_up.chunk(2, 1)
    expected = silu(gate) * up
    activations = apply_swiglu(gate_up)
    assert_close_in_norm(activations, expected, HALF)
    gradient = torch.randn_like(activations)
    expected.backward(gradient.double())
    assert_close_in_norm(backpropagate_swiglu(gradient, gate_up), expected_gate_up.grad, HALF)


@pytest.mark.parametrize(
    ("head_count", "kv_head_count", "head_dim", "has_norms"),
    [(12, 2, 128, False), (32, 8, 128, True), (3, 1, 80, True)],
)
def test_rotary_matches_pytorch(head_count, kv_head_count, head_dim, has_norms):
    qkv, expected_qkv = make_input(3, (head_count + 2 * kv_head_count) * head_dim)
    scales, expected_scales = make_input(2, head_dim, dtype=torch.float32)
    angles = torch.randn(3, head_dim // 2, device=DEVICE).repeat(1, 2)
    cos, sin = angles.cos(), angles.sin()
    heads = expected_qkv.view(3, -1, head_dim).transpose(0, 1)
    expected = list(heads.split([head_count, kv_head_count, kv_head_count]))
    for index, scale in enumerate(expected_scales):
        states = rms_norm(expected[index], [head_dim], scale, EPSILON) if has_norms else expected[index]
        first, second = states.chunk(2, -1)
        expected[index] = states * cos + torch.cat([-second, first], -1) * sin
    params = RotaryParams(head_count, kv_head_count, head_dim, *(scales if has_norms else (None, None)), EPSILON)
    outputs = apply_rotary(qkv, cos, sin, params)
    for output, expected_output in zip(outputs, expected, strict=True):
        assert_close_in_norm(output, expected_output, HALF)
    gradients = tuple(torch.randn_like(output) for output in outputs)
    torch.autograd.backward(expected, [gradient.double() for gradient in gradients])
    qkv_gradient, scale_gradients = backpropagate_rotary(gradients, qkv if has_norms else None, cos, sin, params)
    assert_close_in_norm(qkv_gradient, expected_qkv.grad, HALF)
    if has_norms:
        assert_close_in_norm(scale_gradients.sum(0), expected_scales.grad, torch.float32)


def launch_layer_kernels():
    """Launch the kernels of Qwen2.5-1.5B, and the variants that Qwen3-8B with LoRA adds, at several token counts."""
    for token_count in (1, 16, 37):
        for width, trains_scale in ((1536, True), (4096, False)):
            scale = torch.empty(width)
            total, normalized = add_and_normalize(
                torch.empty(token_count, width), torch.empty(token_count, width, dtype=torch.bfloat16), scale, EPSILON
            )
            backpropagate_norm(total, normalized, total, scale, EPSILON, trains_scale)
        gate_up = torch.empty(token_count, 2 * 8960, dtype=torch.bfloat16)
        backpropagate_swiglu(apply_swiglu(gate_up), gate_up)
        angles = torch.empty(token_count, 128)
        for head_count, kv_head_count, scale in ((12, 2, None), (32, 8, torch.empty(128))):
            params = RotaryParams(head_count, kv_head_count, 128, scale, scale, EPSILON)
            qkv = torch.empty(token_count, (head_count + 2 * kv_head_count) * 128, dtype=torch.bfloat16)
            outputs = apply_rotary(qkv, angles, angles, params)
            backpropagate_rotary(outputs, None if scale is None else qkv, angles, angles, params)


def launch_recurrent_kernels():
    """Launch the decode kernels in the shapes of Qwen 3.5 and Nemotron-H, for several row counts."""
    for shape, has_bias in ((ScanShape(16, 32, 128, 128, True), False), (ScanShape(8, 64, 128, 80, False), True)):
        layer = nn.Conv1d(8192, 8192, 4, groups=8192, bias=has_bias)
        cache = StateCache({layer: (3, 8192)}, torch.device("cpu"))
        for row_count in (4, 16):
            slots = torch.zeros(row_count, dtype=torch.int64)
            recurrence = TritonDecodeRecurrence(StateBatch(cache, slots, slots))
            recurrence.compute_convolution(layer, torch.zeros(row_count, 8192, dtype=torch.bfloat16), apply_silu=True)
            recurrence.compute_scan(layer, make_scan_inputs(row_count, shape, "cpu", torch.bfloat16))


def launch_all_kernels():
    launch_layer_kernels()
    launch_recurrent_kernels()


def test_kernels_compile_once_per_model_without_spills():
    kernels = compile_launches(launch_all_kernels)
    assert sum(kernel.capability == 90 for kernel in kernels) == 14
    assert [kernel.name for kernel in kernels if kernel.stack_bytes] == []
