"""Sizes micro-batches and the head's chunks from the device's memory, and shrinks them after an out-of-memory error.

Sizes that come from a measurement are rounded down coarsely, so that a resumed run almost always chooses the same ones.
"""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

from rollforge.models.language_model import LanguageModel
from rollforge.models.layer_hooks import get_decoder_layers
from rollforge.utils.log import log_warning

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState

# A larger micro-batch is no faster on a GPU. Below the lower bound, activation checkpointing is used instead.
_MAX_CUDA_TOKENS = 32_768
_MIN_CUDA_TOKENS = 1024
_MIN_TOKEN_LIMIT = 32  # an out-of-memory error at this limit is final
# Logits per chunk. On a CPU this stays under 32 MiB, above which malloc maps fresh pages for every request.
_MAX_CHUNK_LOGITS = {"cpu": 8_000_000, "cuda": 2**30}
# For a loss over full sequences, this many chunks keep their autograd graph. The others are recomputed.
_MAX_RETAINED_CHUNKS = {"cpu": 8, "cuda": 4}
_MAX_ACTIVATION_MEMORY_FRACTION = 0.6
_MAX_HEAD_MEMORY_FRACTION = 0.2
_BYTES_PER_LOGIT = 8  # a float32 logit and its gradient
_BYTES_PER_REDUCED_LOGIT = 48  # with the intermediate tensors of distillation's KL divergence


@dataclass(frozen=True)
class MicroBatchLimits:
    """The sizes that bound the memory of one `compute_token_logprobs` call. They change its result only by rounding."""

    max_tokens: int  # of a micro-batch, unless one sequence or one labeled group is longer
    max_stored_tokens: float  # a longer micro-batch uses activation checkpointing
    rows_per_chunk: int  # of the head
    retained_chunk_count: int


def choose_limits(
    model: LanguageModel,
    micro_batch_tokens: int | None,
    recompute: bool | None,
    *,
    has_gradients: bool,
    has_reducer: bool,
    retains_chunks: bool,
) -> MicroBatchLimits:
    """Return the limits for scoring with `model` now. `micro_batch_tokens` and `recompute` are automatic if None."""
    device_type = model.device.torch_device.type
    free_bytes = _get_free_bytes(model)
    bytes_per_token = model.activation_bytes_per_token
    if model.parallel:  # ranks that share a local batch must plan the same micro-batches
        free_bytes = model.parallel.batch_group.all_reduce_min(free_bytes)
        bytes_per_token = -model.parallel.batch_group.all_reduce_min(-bytes_per_token)
    fitting_tokens = _MAX_ACTIVATION_MEMORY_FRACTION * free_bytes / bytes_per_token
    retained_chunk_count = _MAX_RETAINED_CHUNKS[device_type]
    rows_per_chunk = get_max_chunk_rows(model)
    if model.device.is_cpu:
        max_tokens = micro_batch_tokens or model.default_micro_batch_tokens
    else:
        if not has_gradients:  # about two layers' activations exist at a time
            fitting_tokens *= max(1, len(get_decoder_layers(model.network)) // 2)
        fitting_tokens = _round_down_token_count(fitting_tokens)
        max_tokens = micro_batch_tokens or min(max(fitting_tokens, _MIN_CUDA_TOKENS), _MAX_CUDA_TOKENS)
        bytes_per_logit = _BYTES_PER_REDUCED_LOGIT if has_reducer else _BYTES_PER_LOGIT
        if retains_chunks:
            bytes_per_logit += retained_chunk_count * bytes_per_logit // 2
        fitting_rows = _MAX_HEAD_MEMORY_FRACTION * free_bytes / (bytes_per_logit * model.vocab_size)
        rows_per_chunk = _round_down_to_power_of_two(min(rows_per_chunk, fitting_rows))
    if token_limit := model.token_limits.get(has_gradients):
        max_tokens = min(max_tokens, token_limit)
        fitting_tokens = min(fitting_tokens, token_limit)
        rows_per_chunk = min(rows_per_chunk, token_limit // 8)
    max_stored_tokens = fitting_tokens
    if not has_gradients or recompute is False:
        max_stored_tokens = math.inf
    elif recompute:
        max_stored_tokens = 0
    return MicroBatchLimits(max_tokens, max_stored_tokens, max(1, rows_per_chunk // 8) * 8, retained_chunk_count)


def get_max_chunk_rows(model: LanguageModel) -> int:
    """Return the number of tokens whose logits the head computes at once, if memory allows."""
    return _MAX_CHUNK_LOGITS[model.device.torch_device.type] // model.vocab_size


def halve_token_limit(model: LanguageModel, failed_token_count: int, has_gradients: bool) -> bool:
    """Limit the later micro-batches of `model` to half of `failed_token_count`. Return False if no retry is possible.

    A micro-batch that cannot be split to the new limit uses activation checkpointing.
    """
    # Other ranks may already be waiting in a collective of the failed micro-batch.
    if model.parallel or get_lockstep_sharding(model) or model.token_limits.get(has_gradients) == _MIN_TOKEN_LIMIT:
        return False
    token_limit = model.token_limits[has_gradients] = max(failed_token_count // 2, _MIN_TOKEN_LIMIT)
    log_warning(f"A micro-batch ran out of memory. Continuing with micro_batch_tokens={token_limit}.")
    return True


def get_lockstep_sharding(model: LanguageModel) -> "FsdpState | None":
    """Return the FSDP state of `model` if all ranks must run the same number of forward passes, and otherwise None.

    That holds if every pass all-gathers the weights, or sends tokens to experts on other data-parallel ranks.
    """
    if model.sharding is None:
        return None
    parallel = model.parallel
    exchanges_tokens = parallel and parallel.batch_group.size % parallel.expert_group.size
    return model.sharding if exchanges_tokens or not model.sharding.is_gathered else None


def _get_free_bytes(model: LanguageModel) -> int:
    """Return the memory that the weights, the gradients and the optimizer's moments leave for activations."""
    if not model.device.is_cpu:  # they are already allocated
        return model.device.get_free_bytes()
    # A trainable parameter also has a gradient and two AdamW moments.
    parameters = model.network.parameters()
    reserved_bytes = sum((4 if parameter.requires_grad else 1) * parameter.nbytes for parameter in parameters)
    if model.sharding and model.sharding.is_gathered:  # all ranks may be on this machine
        reserved_bytes += reserved_bytes // 2 * model.sharding.process_group.world_size
    return model.device.get_free_bytes(reserved_bytes)


def _round_down_token_count(token_count: float) -> int:
    """Return the largest of 1, 2, 3, 4, 6, 8, 12, ... that does not exceed `token_count`, or else 1."""
    power = _round_down_to_power_of_two(token_count)
    return power + power // 2 if token_count >= 1.5 * power else power


def _round_down_to_power_of_two(value: float) -> int:
    return 1 << (max(1, int(value)).bit_length() - 1)
