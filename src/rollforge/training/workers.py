"""The workers of a language model run: a learner on one device, and a sampler on a dedicated device."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import torch

from rollforge.algorithms.base import CustomLoss
from rollforge.algorithms.registry import load_language_objective
from rollforge.chat.loading import make_lazy_decoder
from rollforge.config.train import TrainSettings
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import InputError
from rollforge.inference.async_engine import AsyncEngine
from rollforge.inference.lockstep_engine import LockstepEngine
from rollforge.learner.batching import LocalBatch
from rollforge.learner.learner import Learner
from rollforge.learner.lr_schedule import Anchor, compute_lr_fraction
from rollforge.models.adapter_files import save_adapter
from rollforge.models.export import save_model
from rollforge.models.factory import load_sampler_model, load_trainable_model
from rollforge.models.language_model import LanguageModel
from rollforge.models.offload import OffloadedWeights
from rollforge.models.routing import Routing
from rollforge.models.sharded_export import export_sharded_model
from rollforge.runs.model_paths import resolve_model_source
from rollforge.training.step_updater import StepUpdater
from rollforge.types import CompletionOutput, Metrics, SampleRequest
from rollforge.utils.checksums import Checksums


class _EngineWorker:
    """A worker that serves sampling requests from its model with the built-in engine."""

    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        self.model = model
        self.sampler = AsyncEngine(model, make_lazy_decoder(settings), settings.cache_bytes)

    async def sample_many(self, requests: Sequence[SampleRequest]) -> list[CompletionOutput]:
        """Return one completion per request, generated with continuous batching."""
        return await asyncio.gather(*map(self.sampler.sample_completion, requests))

    def _enable_router_replay(self, settings: TrainSettings) -> None:
        if settings.router_replay and settings.algorithm_spec.is_online and settings.sampler == "builtin":
            self.model.routing = Routing.create_verified(self.model)

    def clear_prefix_cache(self) -> None:
        """Free the sampler's KV cache."""
        self.sampler.clear_prefix_cache()


class SamplerWorker(_EngineWorker):
    """A built-in sampler with a separate copy of the weights. With LoRA, it has the adapter too."""

    def __init__(self, device_name: str, settings: TrainSettings) -> None:
        device = Device.select(device_name, settings.precision)
        super().__init__(load_sampler_model(device, settings), settings)
        self.model.prepare_decoding()
        self._enable_router_replay(settings)


class LearnerWorker(_EngineWorker):
    """One rank of a run: its models, objective and optimizer, and a sampler that shares the policy's weights."""

    def __init__(self, process_group: ProcessGroupContext, settings: TrainSettings) -> None:
        self._process_group = process_group
        self._settings = settings
        objective_class = load_language_objective(settings.algo)
        super().__init__(
            load_trainable_model(settings.model, process_group, settings, settings.algorithm_spec.has_scalar_head),
            settings,
        )
        self._has_colocated_sampler = settings.sampler == "builtin" and settings.samples_on_learners
        self._lockstep_engine: LockstepEngine | None = None
        if settings.samples_in_rank_groups:
            self._lockstep_engine = LockstepEngine(self.model, make_lazy_decoder(settings), settings.cache_bytes)
        self._lr_anchor: Anchor | None = None
        self.objective = objective_class(self.model, settings)
        self._enable_router_replay(settings)  # only now, so that a reference copy of the policy routes by itself
        self._shardings = [model.sharding for model in self.objective.trained_models.values() if model.sharding]
        self.learner = Learner(
            self.objective,
            process_group,
            self._shardings,
            weight_decay=settings.weight_decay,
            betas=(settings.adam_beta1, settings.adam_beta2),
            uses_muon=settings.optimizer == "muon",
            max_grad_norm=settings.max_grad_norm,
            save_frozen_weights=False,
            offload=settings.offload,
        )
        idle_models = self.objective.find_untrained_models() if settings.offload else []
        self._idle_weights = [OffloadedWeights(model) for model in idle_models]
        self._updater = StepUpdater(self.learner, self.objective, settings.epochs_per_step)
        self.prepare_for_sampling()
        if self._has_colocated_sampler:
            self.model.prepare_decoding()

    def run_sampling_steps(
        self, new_requests: Mapping[int, SampleRequest], awaited_ids: Collection[int]
    ) -> dict[int, CompletionOutput | InputError]:
        """Sample together with the other ranks that hold slices of the policy, as `LockstepEngine.run_steps` does."""
        assert self._lockstep_engine
        return self._lockstep_engine.run_steps(new_requests, awaited_ids)

    def clear_prefix_cache(self) -> None:
        """Free the sampler's KV cache."""
        (self._lockstep_engine or self.sampler).clear_prefix_cache()

    def get_updates_begun(self) -> int:
        """Return the latest step whose optimizer update has started, and may therefore have modified the weights."""
        return self.learner.updates_begun

    def get_metadata(self) -> tuple[str, str, str | None]:
        """Return the fingerprint of the initial weights, the device's description and the model's `fallback_reason`."""
        models = [*self.objective.trained_models.values(), *self.objective.frozen_models]
        return "".join(model.fingerprint for model in models), str(self.model.device), self.model.fallback_reason

    def set_lr_anchor(self, anchor: Anchor | None) -> None:
        """Set the step and fraction from which the learning rate decays."""
        self._lr_anchor = anchor

    def start_activation_cache(self) -> None:
        """Record MLP activations during the next rollout, for reuse by the next update."""
        self.model.start_activation_cache()

    def forward_backward(self, minibatches: Sequence[LocalBatch], loss: CustomLoss | None = None) -> Metrics:
        """Add `minibatches` to the step, and return the metrics of the first. The weights stay in training mode."""
        self._prepare_for_training()
        batches = self.objective.prepare_batches(minibatches, self._all_reduce_sum)
        return self._updater.add_batches(minibatches, batches, loss)

    def discard_gradients(self) -> None:
        """Discard the step's `forward_backward` calls."""
        self._updater.discard_batches()

    def run_update(self, lr: float | None = None, before_weight_change: Callable[[], None] = lambda: None) -> Metrics:
        """Run the step's updates, at `lr` or else at the scheduled learning rate, and return the metrics."""
        settings = self._settings
        if lr is None:
            lr_fraction = compute_lr_fraction(self.learner.updates_begun + 1, settings, self._lr_anchor)
        else:
            lr_fraction = lr / settings.lr
        self.clear_prefix_cache()
        for weights in self._idle_weights:
            weights.restore_weights()
        for sharding in self._shardings:  # weights that were gathered for sampling would miss the update
            sharding.reshard_weights()
        metrics = self._updater.run_updates(lr_fraction, before_weight_change)
        self.prepare_for_sampling()
        return metrics | {"lr": lr_fraction * settings.lr}

    def compute_metrics(self, local_batch: LocalBatch) -> Metrics:
        """Return this rank's part of the loss and of each metric, without updating the weights."""
        with self._use_training_mode():
            (batch,) = self.objective.prepare_batches([local_batch], self._all_reduce_sum)
            return self.objective.compute_metrics(batch)  # type: ignore[no-any-return]

    def compute_reference_logprobs(self, local_batch: LocalBatch) -> list[float]:
        """Return the summed log-prob of each episode in `local_batch`, for DPO and KTO."""
        with self._use_training_mode():
            return self.objective.compute_reference_logprobs(local_batch)  # type: ignore[no-any-return]

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write this rank's part of a checkpoint to `directory`, and return the checksums of its files."""
        return self.learner.save_checkpoint(directory)

    def start_checkpoint(self, directory: Path) -> None:
        """Copy this rank's part of a checkpoint to host memory, and start writing it to `directory`."""
        self.pending_checkpoint = self.learner.start_checkpoint(directory)

    async def wait_for_checkpoint(self) -> Checksums:
        """Wait until the files of `start_checkpoint` are written, and return their checksums."""
        return await asyncio.wrap_future(self.pending_checkpoint)

    def load_checkpoint(self, directory: Path, step: int) -> None:
        """Restore the checkpoint of `step` from `directory`, and invalidate all caches."""
        self.clear_prefix_cache()
        self.learner.load_checkpoint(directory, step)
        self.objective.after_update(step)
        self.prepare_for_sampling()

    def export_model(
        self, directory: Path, stop_ids: Iterable[int], dtype_name: str = "float32", for_vllm: bool = False
    ) -> None:
        """Save the policy as a transformers model, with any adapter merged. All ranks must call this; rank 0 writes."""
        model = self.model
        source = resolve_model_source(self._settings.model)
        dtype = getattr(torch, dtype_name)

        def save_tensors(tensors: dict[str, torch.Tensor], output_directory: Path) -> None:
            tensors = model.adapter.merge_state_dict(tensors, dtype) if model.adapter else tensors
            if for_vllm:  # on a CPU, vLLM keeps its stale packed copy of a tied head unless the file contains the head
                tied_names = tensors.keys() & model.network.all_tied_weights_keys
                tensors |= {name: tensors[name].detach().clone() for name in tied_names}
            save_model(model.network, tensors, source, output_directory, stop_ids, dtype)

        if model.sharding:
            export_sharded_model(model.sharding, save_tensors, directory)
        else:
            save_tensors(model.network.state_dict(), directory)

    def export_adapter(self, directory: Path) -> None:
        """Save the LoRA adapter in peft's format. All ranks must call this; rank 0 writes."""
        model = self.model
        tensors = model.sharding.gather_trainable_tensors() if model.sharding else model.network.state_dict()
        if model.adapter and self._process_group.rank == 0:
            save_adapter(model.adapter, tensors, self._settings.model, directory)

    def _all_reduce_sum(self, values: list[float]) -> list[float]:
        table = self._process_group.all_gather(values)
        return table[:: self._settings.mesh_shape.batch_group_size].sum(0).tolist()  # once per local batch

    @contextmanager
    def _use_training_mode(self) -> Iterator[None]:
        self._prepare_for_training()
        yield
        self.prepare_for_sampling()

    def _prepare_for_training(self) -> None:
        """Free the prefix cache, and prepare the sharded weights for training."""
        self.clear_prefix_cache()
        for weights in self._idle_weights:
            weights.restore_weights()
        for sharding in self._shardings:
            sharding.prepare_for_training()

    def prepare_for_sampling(self) -> None:
        """Offload any idle models, and all-gather the policy's sharded weights if this rank samples from them."""
        for weights in self._idle_weights:
            weights.offload_weights()
        if self.model.sharding and self._has_colocated_sampler:
            self.model.sharding.gather_weights()
