"""Enables `CudaBackend` for a model if its kernels compile and reproduce the results of the model's own modules.

The rounding error of bfloat16 differs widely between models. So the tolerance of the logits is a multiple of the error
that the model's own modules have in that precision, against float32.
"""

import re
from collections import defaultdict
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from rollforge.models.backends.base import Backend
from rollforge.models.decode_attention import DecodeBatch
from rollforge.models.head import SCALAR_REDUCER, LogitsReducer
from rollforge.models.kv_cache import BLOCK_SIZE, KVCache
from rollforge.models.language_model import Backbone, LanguageModel
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.packing import Indices, PackedBatch, plan_packed_batches
from rollforge.models.packing_check import PROBE_SEQUENCE, ProbeAttention, use_float32_weights
from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.metadata import use_recurrent_metadata
from rollforge.models.recurrent.state_cache import SCRATCH_SLOT, StateCache
from rollforge.models.recurrent.token_tree import ZERO_STATE, TokenTree
from rollforge.models.recurrent.tree_recurrence import TreeRecurrence
from rollforge.models.sampling import SamplingBatch
from rollforge.models.tree_attention import PastKeyValues
from rollforge.types import SampleRequest, SamplingParams, TokenSequence
from rollforge.utils.log import log_warning

_MAX_ERROR_RATIO = 4
_MIN_TOLERANCE = 1e-3
# Relative to the modules' gradients in the same precision. A missing or misplaced term gives an error near 1.
_FLOAT32_GRADIENT_TOLERANCE = 0.01
_REDUCED_PRECISION_GRADIENT_TOLERANCE = 0.5
_COMPARED_LOGIT_COUNT = 64
# A sequence fills two blocks of the KV cache, and the first is shared.
_PROMPT_LENGTH = BLOCK_SIZE + 4
_COMPLETION_LENGTH = BLOCK_SIZE - 4
_DECODED_TOKEN_STRIDE = 3
_BLOCK_TABLE_WIDTH = 32


class KernelMismatchError(Exception):
    """A kernel's result differs from the reference by more than rounding explains."""


def enable_cuda_backend(model: LanguageModel) -> None:
    """Set the backend of `model`, which must support packing, to `CudaBackend`, or else log the reason why not."""
    sequences = _make_sequences(model)
    float32_model = replace(model, device=replace(model.device, precision="float32"))
    with use_float32_weights(model.network):
        expected_logits = _compute_logits(float32_model, sequences)
    rounding_error = _measure_logit_error(_compute_logits(model, sequences), expected_logits)
    tolerance = max(_MAX_ERROR_RATIO * rounding_error, _MIN_TOLERANCE)
    expected_gradients = _compute_gradients(model, sequences)
    try:
        install_cuda_backend(model, tolerance)
        _require_within("logits", _measure_logit_error(_compute_logits(model, sequences), expected_logits), tolerance)
        _verify_gradients(model, _compute_gradients(model, sequences), expected_gradients)
    except Exception as error:  # Triton or a C compiler may be missing, and a compilation may fail in any way
        _use_reference_kernels(model, error)
    _agree_on_backend(model)


def install_cuda_backend(model: LanguageModel, logit_tolerance: float = _MIN_TOLERANCE) -> None:
    """Set the backend of `model` to `CudaBackend`, without verifying it."""
    from rollforge.models.backends.cuda.backend import CudaBackend

    (packed_batch,) = plan_packed_batches([PROBE_SEQUENCE], [0], len(PROBE_SEQUENCE))
    attention = ProbeAttention(packed_batch)
    with torch.no_grad():
        model.compute_packed_hidden_states(attention)
    model.backend = CudaBackend(model, attention.params_by_layer, logit_tolerance)


def verify_decoding(model: LanguageModel, tolerance: float) -> None:
    """Switch `model` to the reference kernels unless captured decode steps reproduce its packed forward pass."""
    sequences = _make_sequences(model)
    expected_logits = _compute_logits(model, sequences)[::_DECODED_TOKEN_STRIDE]
    try:
        with model.device.disable_gradients():
            logits = _decode_logits(model, sequences)
            compared_logits = logits[:, :_COMPARED_LOGIT_COUNT]
            _require_within("decoded logits", _measure_logit_error(compared_logits, expected_logits), tolerance)
            _verify_sampling(model, logits)
    except Exception as error:
        _use_reference_kernels(model, error)
    _agree_on_backend(model)


def _agree_on_backend(model: LanguageModel) -> None:
    """Use the reference kernels on all ranks if one does, because the backend determines the order of collectives."""
    if model.sharding and model.parallel:
        is_reference = type(model.backend) is Backend
        if model.sharding.process_group.all_reduce_max(is_reference) and not is_reference:
            _use_reference_kernels(model, KernelMismatchError("they failed on another learner."))


def _use_reference_kernels(model: LanguageModel, error: Exception) -> None:
    """Switch `model` to the PyTorch backend, and log `error` as the reason."""
    if restore_modules := getattr(model.backend, "restore_modules", None):
        restore_modules()
    model.backend = Backend()
    # A Triton compilation error ends with its cause, after an excerpt of the source.
    message = " ".join(str(error).split())[-300:]
    log_warning(
        "Using the slower reference kernels, because the GPU kernels failed their start-up check: "
        f"{type(error).__name__}: {message}"
    )


def _require_within(name: str, error: float, tolerance: float) -> None:
    if not error <= tolerance:  # also if it is NaN
        raise KernelMismatchError(f"the relative error of the {name} is {error:.2g}, above {tolerance:.2g}.")


def _make_sequences(model: LanguageModel) -> list[TokenSequence]:
    """Return two sequences of random tokens that share a prompt."""
    vocabulary_size = model.get_backbone().vocab_size
    generator = np.random.default_rng(0)
    token_ids = generator.integers(min(vocabulary_size, 1000), size=_PROMPT_LENGTH + 2 * _COMPLETION_LENGTH)
    prompt, *completions = np.split(token_ids, [_PROMPT_LENGTH, _PROMPT_LENGTH + _COMPLETION_LENGTH])
    trained = [0] * _PROMPT_LENGTH + [1] * _COMPLETION_LENGTH
    return [TokenSequence(prompt.tolist() + completion.tolist(), trained, []) for completion in completions]


def _compute_logits(model: LanguageModel, sequences: list[TokenSequence]) -> Tensor:
    """Return the first logits that predict each trained token, [trained_tokens, compared_logits]."""
    logit_count = min(len(model.head.weight), _COMPARED_LOGIT_COUNT)
    reducer = LogitsReducer(lambda logits, _: logits[:, :logit_count], (logit_count,))
    return compute_token_logprobs(model, sequences, reducer=reducer)


def _decode_logits(model: LanguageModel, sequences: list[TokenSequence]) -> Tensor:
    """Return the logits that predict every `_DECODED_TOKEN_STRIDE`th trained token, [rows, vocab_size].

    All rows form one group. Each takes two decode steps, so that the second reads what the first wrote to the cache.
    """
    input_ids = [sequence.token_ids for sequence in sequences]
    (packed_batch,) = plan_packed_batches(input_ids, [0] * len(input_ids), sum(map(len, input_ids)))
    trained_indices = np.arange(0, len(sequences) * _COMPLETION_LENGTH, _DECODED_TOKEN_STRIDE)
    paths = np.stack([packed_batch.paths[index] for index in (trained_indices // _COMPLETION_LENGTH).tolist()])
    first_positions = _PROMPT_LENGTH - 2 + trained_indices % _COMPLETION_LENGTH
    row_count = len(paths)
    block_tables = np.zeros((row_count, _BLOCK_TABLE_WIDTH), dtype=np.int64)
    block_tables[:, 0] = 1
    block_tables[:, 1] = 2 + np.arange(row_count)

    retained_kv, state_cache = _prefill_rows(model, packed_batch, paths[np.arange(row_count), first_positions - 1])
    cache = KVCache(2 + row_count)
    rows, positions = np.nonzero(np.arange(paths.shape[1]) < first_positions[:, None])
    blocks = model.to_tensor(block_tables[rows, positions // BLOCK_SIZE])
    offsets = model.to_tensor(positions % BLOCK_SIZE)
    token_indices = model.to_tensor(paths[rows, positions])
    for layer, (keys, values) in retained_kv.items():
        cache.write_tokens(layer, blocks, offsets, keys[:, token_indices], values[:, token_indices])
    batch = DecodeBatch(
        token_ids=model.to_tensor([0] * row_count),
        positions=model.to_tensor(first_positions.tolist()),
        block_tables=model.to_tensor(block_tables).int(),
        group_starts=model.to_tensor([0] * row_count).int(),
        group_ends=model.to_tensor([row_count] * row_count).int(),
        shared_lengths=model.to_tensor([BLOCK_SIZE] * row_count).int(),
        cache=cache,
    )
    slots = model.to_tensor([SCRATCH_SLOT] * row_count)  # until after the capture, which also runs the step
    recurrence = None
    if model.state_shapes:
        recurrence = model.backend.make_decode_recurrence(model, StateBatch(state_cache, slots, slots))

    def decode_rows() -> Tensor:
        with use_recurrent_metadata(recurrence):
            return model.compute_logits(model.backend.run_decode_step(model, batch, record_activations=False))

    run_step = model.backend.capture_step(decode_rows)
    slots.copy_(model.to_tensor(SCRATCH_SLOT + 1 + np.arange(row_count)))
    for step_positions in (first_positions, first_positions + 1):
        batch.token_ids.copy_(model.to_tensor(packed_batch.token_ids[paths[np.arange(row_count), step_positions]]))
        batch.positions.copy_(model.to_tensor(step_positions))
        logits = run_step()
    return logits


def _prefill_rows(
    model: LanguageModel, packed_batch: PackedBatch, last_tokens: Indices
) -> tuple[PastKeyValues, StateCache]:
    """Return the keys and values of `packed_batch`, and a slot of recurrent states after each of `last_tokens`."""
    device = model.device.torch_device
    cache = StateCache(model.state_shapes, device)
    cache.grow(SCRATCH_SLOT + 1 + len(last_tokens))
    recurrence = TreeRecurrence(
        TokenTree([packed_batch], [ZERO_STATE], last_tokens.tolist()),
        model.backend.plan_segment_scan,
        device,
        read_states=cache.get_layer,
        write_states=lambda layer, states: cache.get_layer(layer)[SCRATCH_SLOT + 1 :].copy_(states),
    )
    attention = model.backend.make_tree_attention(packed_batch, {}, retain_kv=True)
    token_ids = model.to_tensor(packed_batch.token_ids)
    with use_recurrent_metadata(recurrence):  # with all heads of this rank, also under context parallelism
        model.compute_hidden_states(token_ids, model.to_tensor(packed_batch.positions), attention)
    return attention.retained_kv, cache


def _verify_sampling(model: LanguageModel, logits: Tensor) -> None:
    """Raise KernelMismatchError unless the sampling kernels return the log-probs of the tokens that they draw."""
    requests = [SampleRequest((), SamplingParams(1), seed) for seed in range(len(logits))]
    logprobs = logits.log_softmax(1)
    batch = SamplingBatch.from_requests(requests, [0] * len(requests), logits.device)
    token_ids, sampled_logprobs = model.backend.sample_tokens(logits, batch)
    errors = sampled_logprobs - logprobs.gather(1, token_ids[:, None])[:, 0]
    _require_within("sampled probabilities", float(errors.abs().max()), _MIN_TOLERANCE)


def _measure_logit_error(logits: Tensor, expected: Tensor) -> float:
    """Return the upper quartile of the tokens' relative errors. Rounding may reroute a few tokens to other experts."""
    return float((logits - expected).norm(dim=1).quantile(0.75) / expected.norm(dim=1).mean())


def _compute_gradients(model: LanguageModel, sequences: list[TokenSequence]) -> dict[str, Tensor]:
    """Return the log-probs, and each parameter's gradient of their sum, with matrices projected onto one vector."""
    is_trainable = any(parameter.requires_grad for parameter in model.network.parameters())
    if not is_trainable or (model.sharding and model.sharding.trains_by_layer):
        return {}
    reducer = SCALAR_REDUCER if isinstance(model, Backbone) else None
    try:
        values = compute_token_logprobs(
            model, sequences, reducer=reducer, loss=lambda values, _: values.sum(), recompute=False
        )
        gradients = {"log-probs": values}
        for name, parameter in model.network.named_parameters():
            gradient = parameter.grad
            if gradient is not None and gradient.dim() > 1:
                gradients[name] = gradient @ torch.arange(gradient.shape[-1], device=gradient.device).sin()
            elif gradient is not None:
                gradients[name] = gradient
        return gradients
    finally:
        model.network.zero_grad()


def _verify_gradients(model: LanguageModel, gradients: dict[str, Tensor], expected: dict[str, Tensor]) -> None:
    """Raise KernelMismatchError if the median error over the layers is too large for any kind of parameter."""
    errors_by_kind = defaultdict(list)
    for name, expected_gradient in expected.items():
        # LoRA's A has no gradient while B is zero.
        if expected_norm := float(expected_gradient.norm()):
            # The exact gradient of a key bias may be zero, so biases are compared together.
            kind = "biases" if name.endswith("bias") else re.sub(r"\.\d+\.", ".*.", name)
            errors_by_kind[kind].append(float((gradients.get(name, 0) - expected_gradient).norm()) / expected_norm)
    is_float32 = model.device.precision == "float32"
    tolerance = _FLOAT32_GRADIENT_TOLERANCE if is_float32 else _REDUCED_PRECISION_GRADIENT_TOLERANCE
    for kind, errors in errors_by_kind.items():
        _require_within(f"backward pass ({kind})", float(np.median(errors)), tolerance)
