"""Estimates the memory of one learner from the shapes of a run's models, which may be on the meta device."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rollforge.config.mesh import MeshShape
from rollforge.config.train import TrainSettings
from rollforge.distributed.device import COLOCATED_VLLM_MEMORY_FRACTION, Device
from rollforge.models.language_model import LanguageModel
from rollforge.models.layer_hooks import get_decoder_layers
from rollforge.models.micro_batches import get_max_chunk_rows
from rollforge.models.multimodal import get_vision_modules
from rollforge.models.parallel.plan import plan_splits

MAX_GATHERED_MEMORY_FRACTION = 0.6  # above this, gather=auto all-gathers one layer at a time
_FLOAT32_BYTES = 4
_MOMENT_BYTES = 8
_NF4_BYTES = 0.5625  # four bits, and a float32 scale for each block of 64
_BYTES_PER_LOGIT = 8  # a float32 logit and its gradient
_CUDA_CHUNK_ROWS = 2048  # a typical chunk of the head, whose size depends on the free memory


@dataclass(frozen=True)
class RankSizes:
    """The numbers of parameters of one model that a rank holds in each state."""

    sharded: int  # at rest
    sliced: int  # its tensor-parallel and expert-parallel slices, which are the full model without those
    gathered: int  # the part of `sliced` that is a second copy, because other ranks hold shards of it
    gathered_by_layer: int  # the part of `gathered` that is outside the decoder layers or in the two largest
    linear: int  # the weights of the decoder layers' linear layers, which quantization applies to

    @classmethod
    def from_network(cls, network: Any, mesh_shape: MeshShape) -> "RankSizes":
        """Count the parameters of the unsharded `network`. Raise InputError if it cannot take `mesh_shape`."""
        splits = plan_splits(network, mesh_shape)
        split_counts = {
            weight: splits[name].count if name in splits else 1 for name, weight in network.named_parameters()
        }
        replicated = set(nn.ModuleList(get_vision_modules(network)).parameters())

        def count_gathered(parameters: Iterable[Tensor]) -> int:
            return sum(
                weight.numel() // split_counts[weight]
                for weight in parameters
                if weight not in replicated and split_counts[weight] < mesh_shape.world_size
            )

        modules = nn.ModuleList(get_decoder_layers(network)).modules()
        shard_count = mesh_shape.count_fsdp_shards()
        layer_sizes = sorted(count_gathered(layer.parameters()) for layer in get_decoder_layers(network))
        gathered = count_gathered(split_counts)
        return cls(
            sharded=sum(weight.numel() // (1 if weight in replicated else shard_count) for weight in split_counts),
            sliced=sum(weight.numel() // count for weight, count in split_counts.items()),
            gathered=gathered,
            gathered_by_layer=gathered - sum(layer_sizes[:-2]),
            linear=sum(module.weight.numel() for module in modules if isinstance(module, nn.Linear)),
        )


@dataclass(frozen=True)
class RunModel:
    """One of a run's models. LoRA trains a model whose weights are frozen."""

    sizes: RankSizes
    is_trained: bool
    has_frozen_weights: bool


@dataclass(frozen=True)
class LearnerMemory:
    """One learner's memory in bytes. All but `host` are on its device."""

    weights: int
    gradients: int
    optimizer: int
    gathered: int  # all-gathered weights, their gradients, and a GPU's copies in the compute dtype
    sampling: int  # all that is in use while the device samples, without a KV cache of automatic size
    host: int  # offloaded

    @property
    def state(self) -> int:
        """The bytes in use during an update, without activations."""
        return self.weights + self.gradients + self.optimizer + self.gathered


def list_run_models(
    settings: TrainSettings, policy: RankSizes, critic: RankSizes | None = None, teacher: RankSizes | None = None
) -> list[RunModel]:
    """Return the models that `settings` loads, the policy first. A missing size is assumed to equal the policy's."""
    trained_sizes = [policy, critic or policy] if settings.algorithm_spec.has_critic else [policy]
    frozen_sizes = [teacher or policy] if settings.teacher else []
    if settings.kl and not settings.lora_rank:
        frozen_sizes.append(policy)
    return [
        *(RunModel(sizes, is_trained=True, has_frozen_weights=bool(settings.lora_rank)) for sizes in trained_sizes),
        *(RunModel(sizes, is_trained=False, has_frozen_weights=True) for sizes in frozen_sizes),
    ]


def estimate_learner_memory(
    models: Sequence[RunModel], settings: TrainSettings, device: Device, *, by_layer: bool, capacity: int
) -> LearnerMemory:
    """Return the memory of one learner whose device has `capacity` bytes. A LoRA adapter is too small to count."""

    def count_weight_bytes(model: RunModel, parameter_count: int) -> int:
        return parameter_count * (device.frozen_dtype.itemsize if model.has_frozen_weights else _FLOAT32_BYTES)

    def count_compute_copy_bytes(model: RunModel) -> int:
        is_copied = settings.learners > 1 or (
            model.is_trained and (settings.lora_rank or device.precision != "float32")
        )
        return device.dtype.itemsize * model.sizes.sliced if device.uses_gpu_kernels and is_copied else 0

    weights = gradients = gathered = resident = idle = 0
    for model in models:
        sizes = model.sizes
        gathered_count = sizes.gathered_by_layer if by_layer else sizes.gathered
        shard_bytes = count_weight_bytes(model, sizes.sharded)
        copy_bytes = 0 if by_layer else count_compute_copy_bytes(model)
        if settings.quantization and model.is_trained:
            shard_bytes -= count_weight_bytes(model, sizes.linear) - int(_NF4_BYTES * sizes.linear)
            copy_bytes = 0
        weights += shard_bytes
        gathered += count_weight_bytes(model, gathered_count) + copy_bytes
        if not model.has_frozen_weights:
            gradients += _FLOAT32_BYTES * sizes.sharded
            gathered += _FLOAT32_BYTES * gathered_count
        if model.is_trained:
            resident += shard_bytes + copy_bytes
        elif settings.offload:
            idle += shard_bytes + copy_bytes
        else:
            resident += shard_bytes + copy_bytes + count_weight_bytes(model, gathered_count)
    moments = gradients // _FLOAT32_BYTES * _MOMENT_BYTES
    offloaded_moments = moments if settings.offload and not device.is_cpu else 0
    policy = models[0]
    if settings.sampler == "builtin":
        sampler_bytes = count_weight_bytes(policy, policy.sizes.gathered) + (settings.cache_bytes or 0)
        if by_layer and device.precision != "float32" and not policy.has_frozen_weights:  # autocast's copies
            sampler_bytes += device.dtype.itemsize * policy.sizes.sliced
    else:
        sampler_bytes = int(COLOCATED_VLLM_MEMORY_FRACTION * capacity)
    return LearnerMemory(
        weights=weights,
        gradients=gradients,
        optimizer=moments - offloaded_moments,
        gathered=gathered,
        sampling=resident + moments - offloaded_moments + sampler_bytes if settings.samples_on_learners else 0,
        host=0 if device.is_cpu else offloaded_moments + idle,
    )


def count_micro_batch_tokens(network: Any, settings: TrainSettings, device: Device) -> int:
    """Return the size of a micro-batch, which has at least one sequence of the length that `settings` allows."""
    if settings.algorithm_spec.is_online:
        sequence_tokens = (settings.max_prompt_tokens or 0) + settings.max_new_tokens
    else:
        sequence_tokens = settings.max_tokens or 0
    token_budget = settings.micro_batch_tokens or LanguageModel(network, device).default_micro_batch_tokens
    return max(token_budget, sequence_tokens)


def estimate_activation_bytes(network: Any, settings: TrainSettings, device: Device, recompute: bool) -> int:
    """Return the activation memory of one micro-batch on one rank, with activation checkpointing if `recompute`."""
    model = LanguageModel(network, device)
    mesh_shape = settings.mesh_shape
    hidden_size = model.head.weight.shape[1]
    layer_count = max(1, len(get_decoder_layers(network)))
    layer_input_bytes = layer_count * hidden_size * _FLOAT32_BYTES
    token_bytes = model.activation_bytes_per_token * device.dtype.itemsize // _FLOAT32_BYTES
    # Tensor parallelism splits all but the hidden states, of which a layer keeps about four.
    unsplit_bytes = min(token_bytes, 4 * layer_count * hidden_size * device.dtype.itemsize)
    token_bytes = unsplit_bytes + (token_bytes - unsplit_bytes) // mesh_shape.tensor
    if recompute:
        token_bytes = layer_input_bytes + token_bytes // layer_count
    token_count = count_micro_batch_tokens(network, settings, device) // mesh_shape.context
    chunk_rows = get_max_chunk_rows(model) if device.is_cpu else _CUDA_CHUNK_ROWS
    logit_count = min(token_count, chunk_rows) * len(model.head.weight) // mesh_shape.tensor
    return int(token_count * token_bytes + _BYTES_PER_LOGIT * logit_count)
