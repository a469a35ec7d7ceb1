"""The LM head on a GPU: a matrix product in the compute dtype with float32 logits, and fused log-prob kernels.

The logits are never rounded to bfloat16, whose spacing at typical logits is 0.125: the sampler and the learner would
round differently, and their log-probs would disagree by that much.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd import Function

from rollforge.models.backends.cuda.weights import LinearWeight
from rollforge.models.matmul import multiply_to_float32

FORWARD_TILE_SIZE = 4096
FORWARD_WARP_COUNT = 8
BACKWARD_TILE_SIZE = 4096
BACKWARD_WARP_COUNT = 8


def apply_head(head: LinearWeight, hidden_states: Tensor) -> Tensor:
    """Return the float32 output of `head`, [tokens, vocab_size], for `hidden_states`, [tokens, hidden_size]."""
    if not torch.is_grad_enabled():
        return multiply_to_float32(hidden_states.to(head.weight.dtype), head.weight.T)
    return _HeadOutput.apply(_prepare_input(head, hidden_states), head)  # type: ignore[no-any-return]


def compute_target_logprobs(
    head: LinearWeight,
    hidden_states: Tensor,
    target_ids: Tensor,
    *,
    temperature: float,
    logit_scale: float,
    logit_cap: float | None,
) -> Tensor:
    """Return the log-prob of each target, [tokens], under the head's scaled and capped logits at `temperature`."""
    # Triton would compile another variant for an integer.
    transform = (float(logit_scale), float(logit_cap) if logit_cap else None, 1 / temperature)
    inputs = _prepare_input(head, hidden_states)
    return _TargetLogprob.apply(inputs, head, target_ids.contiguous(), transform)  # type: ignore[no-any-return]


def _prepare_input(head: LinearWeight, hidden_states: Tensor) -> Tensor:
    """Return `hidden_states` in the compute dtype. Autograd does not see `head`, so this requires its gradient."""
    inputs = hidden_states.to(head.weight.dtype)
    return inputs.detach().requires_grad_() if head.requires_grad and not inputs.requires_grad else inputs


def _backpropagate_head(head: LinearWeight, output_gradient: Tensor, inputs: Tensor) -> Tensor:
    head.accumulate_gradients(output_gradient, inputs)
    # cuBLAS may split the sum over the vocabulary, and would round its parts to the dtype of the result.
    return multiply_to_float32(output_gradient, head.weight).to(inputs.dtype)


class _HeadOutput(Function):
    @staticmethod
    def forward(ctx: Any, inputs: Tensor, head: LinearWeight) -> Tensor:
        ctx.head = head
        ctx.save_for_backward(inputs)
        return multiply_to_float32(inputs, head.weight.T)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        (inputs,) = ctx.saved_tensors
        return _backpropagate_head(ctx.head, gradient.to(inputs.dtype), inputs), None


class _TargetLogprob(Function):
    """Each pass reads the head's output once. The backward pass writes its gradient directly in the compute dtype."""

    @staticmethod
    def forward(
        ctx: Any, inputs: Tensor, head: LinearWeight, target_ids: Tensor, transform: tuple[float, float | None, float]
    ) -> Tensor:
        outputs = multiply_to_float32(inputs, head.weight.T)
        row_count, vocab_size = outputs.shape
        logprobs = outputs.new_empty(row_count)
        log_totals = outputs.new_empty(row_count)
        with torch.cuda.device_of(outputs):
            _compute_logprobs_kernel[(row_count,)](
                outputs,
                target_ids,
                logprobs,
                log_totals,
                *transform,
                vocab_size=vocab_size,
                tile_size=FORWARD_TILE_SIZE,
                num_warps=FORWARD_WARP_COUNT,
            )
        ctx.head = head
        ctx.transform = transform
        ctx.save_for_backward(inputs, outputs, target_ids, log_totals)
        return logprobs

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        inputs, outputs, target_ids, log_totals = ctx.saved_tensors
        row_count, vocab_size = outputs.shape
        output_gradient = torch.empty_like(outputs, dtype=inputs.dtype)
        with torch.cuda.device_of(outputs):
            _compute_output_gradient_kernel[(row_count * triton.cdiv(vocab_size, BACKWARD_TILE_SIZE),)](
                outputs,
                target_ids,
                log_totals,
                gradient.contiguous(),
                output_gradient,
                *ctx.transform,
                vocab_size=vocab_size,
                tile_size=BACKWARD_TILE_SIZE,
                num_warps=BACKWARD_WARP_COUNT,
            )
        return _backpropagate_head(ctx.head, output_gradient, inputs), None, None, None


@triton.jit
def _compute_scores(
    outputs: tl.tensor, logit_scale: tl.tensor, logit_cap: tl.tensor, inverse_temperature: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Return the logits divided by the temperature, and their derivative with respect to the head's `outputs`."""
    logits = outputs * logit_scale
    derivative = logit_scale * inverse_temperature
    if logit_cap is not None:
        tanh = 1 - 2 / (tl.exp(2 * logits / logit_cap) + 1)
        logits = tanh * logit_cap
        derivative = derivative * (1 - tanh * tanh)
    return logits * inverse_temperature, derivative


@triton.jit(do_not_specialize=["target_ids"])
def _compute_logprobs_kernel(
    outputs: tl.tensor,
    target_ids: tl.tensor,
    logprobs: tl.tensor,
    log_totals: tl.tensor,
    logit_scale: tl.tensor,
    logit_cap: tl.tensor,
    inverse_temperature: tl.tensor,
    vocab_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """Write one row's target log-prob and its log-sum-exp."""
    row = tl.program_id(0).to(tl.int64)
    row_outputs = outputs + row * vocab_size
    maximum = tl.full((), float("-inf"), tl.float32)
    total = tl.zeros((), tl.float32)
    for start in range(0, vocab_size, tile_size):
        columns = start + tl.arange(0, tile_size)
        tile = tl.load(row_outputs + columns, columns < vocab_size, other=0.0)
        scores = _compute_scores(tile, logit_scale, logit_cap, inverse_temperature)[0]
        scores = tl.where(columns < vocab_size, scores, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, 0))
        total = total * tl.exp(maximum - new_maximum) + tl.sum(tl.exp(scores - new_maximum), 0)
        maximum = new_maximum
    target_id = tl.load(target_ids + row)
    # A target outside the vocabulary gets a NaN log-prob, which stops the run.
    target = tl.load(row_outputs + target_id, (target_id >= 0) & (target_id < vocab_size), other=float("nan"))
    target_score = _compute_scores(target, logit_scale, logit_cap, inverse_temperature)[0]
    tl.store(logprobs + row, target_score - maximum - tl.log(total))
    tl.store(log_totals + row, maximum + tl.log(total))


@triton.jit(do_not_specialize=["target_ids", "logprob_gradients"])
def _compute_output_gradient_kernel(
    outputs: tl.tensor,
    target_ids: tl.tensor,
    log_totals: tl.tensor,
    logprob_gradients: tl.tensor,
    output_gradients: tl.tensor,
    logit_scale: tl.tensor,
    logit_cap: tl.tensor,
    inverse_temperature: tl.tensor,
    vocab_size: tl.constexpr,
    tile_size: tl.constexpr,
) -> None:
    """Write the gradient of one tile of one row of `outputs`."""
    tile_count: tl.constexpr = (vocab_size + tile_size - 1) // tile_size
    row = (tl.program_id(0) // tile_count).to(tl.int64)
    columns = tl.program_id(0) % tile_count * tile_size + tl.arange(0, tile_size)
    offsets = row * vocab_size + columns
    tile = tl.load(outputs + offsets, columns < vocab_size, other=0.0)
    scores, derivative = _compute_scores(tile, logit_scale, logit_cap, inverse_temperature)
    is_target = columns == tl.load(target_ids + row).to(tl.int32)
    score_gradients = is_target.to(tl.float32) - tl.exp(scores - tl.load(log_totals + row))
    gradients = score_gradients * (derivative * tl.load(logprob_gradients + row))
    tl.store(output_gradients + offsets, gradients.to(output_gradients.dtype.element_ty), columns < vocab_size)
