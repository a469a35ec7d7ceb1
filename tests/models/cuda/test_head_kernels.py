"""The fused head, compared with autograd in float64."""

import pytest
import torch
from support.kernel_compilation import compile_launches
from support.kernels import DEVICE, DTYPES, IS_INTERPRETED, assert_close_in_norm, requires_gpu

from rollforge.models.backends.cuda.head import apply_head, compute_target_logprobs
from rollforge.models.matmul import accumulate_product

VOCAB_SIZES = [50, 4096 + 70 if IS_INTERPRETED else 151_936]
TRANSFORMS = [
    {"temperature": 1, "logit_scale": 1, "logit_cap": None},
    {"temperature": 0.7, "logit_scale": 0.5, "logit_cap": 3},
]


class Head:
    """The part of `LinearWeight` that the head uses."""

    requires_grad = True

    def __init__(self, weight):
        self.weight = weight
        self.gradient = torch.ones_like(weight, dtype=torch.float32)  # it must be added to, not overwritten

    def accumulate_gradients(self, output_gradient, inputs):
        accumulate_product(self.gradient, output_gradient.T, inputs)


def make_inputs(row_count, vocab_size, dtype, device=DEVICE):
    torch.manual_seed(0)
    head = Head(torch.randn(vocab_size, 32, device=device).to(dtype))
    hidden_states = torch.randn(row_count, 32, device=device).to(dtype).requires_grad_()
    target_ids = torch.randint(vocab_size, (row_count + 1,), device=device)[1:]  # not aligned to 16 bytes
    target_ids[-1] = vocab_size - 1
    return head, hidden_states, target_ids


def compute_reference_logprobs(outputs, target_ids, temperature, logit_scale, logit_cap):
    logits = outputs * logit_scale
    if logit_cap:
        logits = torch.tanh(logits / logit_cap) * logit_cap
    return (logits / temperature).log_softmax(-1).gather(-1, target_ids[:, None])[:, 0]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("vocab_size", VOCAB_SIZES)
@pytest.mark.parametrize("transform", TRANSFORMS)
@pytest.mark.parametrize("is_fused", [True, False])
def test_logprobs_and_gradients_match_autograd(is_fused, transform, vocab_size, dtype):
    head, hidden_states, target_ids = make_inputs(5, vocab_size, dtype)
    loss_weights = torch.randn(5, device=DEVICE) * 100
    states, weight = (tensor.detach().double().requires_grad_() for tensor in (hidden_states, head.weight))
    expected = compute_reference_logprobs(states @ weight.T, target_ids, **transform)
    expected.backward(loss_weights.double())

    if is_fused:
        actual = compute_target_logprobs(head, hidden_states, target_ids, **transform)
    else:
        actual = compute_reference_logprobs(apply_head(head, hidden_states), target_ids, **transform)
    actual.backward(loss_weights)

    # The tolerance is that of float32 for every dtype, because the logits are not rounded.
    torch.testing.assert_close(actual.double(), expected, atol=1e-4, rtol=0)
    assert_close_in_norm(hidden_states.grad, states.grad, dtype)
    assert_close_in_norm(head.gradient - 1, weight.grad, dtype)


def test_head_is_trained_when_hidden_states_are_frozen():
    head, hidden_states, target_ids = make_inputs(2, 50, torch.float32)
    frozen_states_head = Head(head.weight)
    compute_target_logprobs(head, hidden_states, target_ids, **TRANSFORMS[0]).sum().backward()
    compute_target_logprobs(frozen_states_head, hidden_states.detach(), target_ids, **TRANSFORMS[0]).sum().backward()
    assert torch.equal(frozen_states_head.gradient, head.gradient)


def test_target_outside_vocabulary_gives_nan():
    head, hidden_states, target_ids = make_inputs(2, 50, torch.float32)
    target_ids[0] = 50
    assert compute_target_logprobs(head, hidden_states, target_ids, **TRANSFORMS[0]).isnan().tolist() == [True, False]


@requires_gpu
def test_offsets_beyond_int32():
    head, hidden_states, target_ids = make_inputs(14_200, 151_936, torch.bfloat16)
    last_states = hidden_states[-4:].detach().requires_grad_()
    actual = compute_target_logprobs(head, hidden_states, target_ids, **TRANSFORMS[0])
    expected = compute_target_logprobs(head, last_states, target_ids[-4:], **TRANSFORMS[0])
    (actual.sum() + expected.sum()).backward()
    torch.testing.assert_close(actual[-4:], expected, atol=1e-4, rtol=0)
    assert_close_in_norm(hidden_states.grad[-4:], last_states.grad, torch.bfloat16)


def launch_at_qwen_vocabulary():
    for row_count in (1, 16):
        head, hidden_states, target_ids = make_inputs(row_count, 151_936, torch.bfloat16, "cpu")
        for transform in TRANSFORMS:
            compute_target_logprobs(head, hidden_states, target_ids, **transform).sum().backward()


def test_kernels_compile_with_vector_loads_and_without_spills():
    kernels = compile_launches(launch_at_qwen_vocabulary)
    assert len(kernels) == 2 * 4
    assert [kernel.name for kernel in kernels if kernel.stack_bytes or "ld.global.v4" not in kernel.ptx] == []
