"""The optimizer step of one rank. Each rank runs it on its local batch, and the weights stay in sync across ranks."""

import gc
import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import MicroBatchMemoryError, RecoverableError, make_divergence_error
from rollforge.learner.checkpoint import TensorShard, load_state, save_state
from rollforge.learner.gradients import ReplicatedGradients, ShardedGradients
from rollforge.learner.muon import Muon
from rollforge.learner.objective import MetricSums, Objective, Phase
from rollforge.learner.optimizer import DEFAULT_BETAS, AdamW
from rollforge.utils.aio import start_thread
from rollforge.utils.checksums import Checksums

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState


@dataclass(frozen=True)
class _AccumulatedGradients:
    """A weighted sum of gradients, divided by the last weight so that a backward pass needs no scaling."""

    tensors: list[Tensor]
    last_weight: float
    total_weight: float

    def compute_mean(self) -> list[Tensor]:
        """Scale `tensors` in place to the weighted mean, and return them."""
        if self.last_weight != self.total_weight:
            torch._foreach_mul_(self.tensors, self.last_weight / self.total_weight)
        return self.tensors


class Learner:
    """Runs an objective's phases, and owns their gradients and optimizers."""

    def __init__(
        self,
        objective: Objective,
        process_group: ProcessGroupContext | None = None,
        shardings: "Sequence[FsdpState]" = (),
        *,
        weight_decay: float = 0,
        betas: tuple[float, float] = DEFAULT_BETAS,
        uses_muon: bool = False,
        max_grad_norm: float | None = None,
        save_frozen_weights: bool = True,
        offload: bool = False,
    ) -> None:
        """Create one optimizer per phase. A network without an entry in `shardings` is replicated.

        `save_frozen_weights` also checkpoints parameters without gradients, such as those of a target network.
        `offload` keeps the optimizers' state in host memory.
        """
        self.objective = objective
        self.max_grad_norm = max_grad_norm
        self._save_frozen_weights = save_frozen_weights
        self._shardings = {sharding.network: sharding for sharding in shardings}
        self._process_group = process_group or ProcessGroupContext(Device.select("cpu"))
        self._gradients = [
            ShardedGradients(self._shardings[phase.network])
            if phase.network in self._shardings
            else ReplicatedGradients(phase.network, self._process_group)
            for phase in objective.phases
        ]
        self.optimizers = [
            Muon(
                phase.network,
                self._shardings.get(phase.network),
                gradients.weights,
                phase.lr,
                weight_decay,
                betas,
                offload,
            )
            if uses_muon
            else AdamW(gradients.weights, phase.lr, weight_decay, betas, offload=offload)
            for phase, gradients in zip(objective.phases, self._gradients, strict=True)
        ]
        self._accumulated: dict[int, _AccumulatedGradients] = {}  # by phase index
        self.updates_begun = 0  # incremented before any weight changes, so an interrupted update is detectable

    def run_update(
        self,
        batch: object,
        before_weight_change: Callable[[], None] = lambda: None,
        update_index: int = 0,
        update_count: int = 1,
        rate: float = 1,
    ) -> MetricSums:
        """Run update `update_index` of a step's `update_count` updates, and return the metrics reduced across ranks.

        `rate` multiplies the learning rates. `before_weight_change` is called before each optimizer step. A metric may
        be a tensor, so that a step that is not logged needs no device synchronization.
        """
        metrics: dict[str, float | Tensor] = {}
        step = self.updates_begun + 1 if update_index == 0 else self.updates_begun
        total_updates = (step - 1) * update_count + update_index + 1
        for phase_index in range(len(self.optimizers)):
            metrics |= self.accumulate_gradients(phase_index, batch, step)
            metrics |= self.apply_gradients(phase_index, metrics, before_weight_change, step, total_updates, rate)
        self.objective.after_update(step)
        return metrics

    def accumulate_gradients(self, phase_index: int, batch: object, step: int, weight: float = 1) -> MetricSums:
        """Run a phase's backward pass on `batch`, and return its metrics reduced across ranks.

        `apply_gradients` uses the mean gradient of the calls since the last update, weighted by the positive `weight`.
        """
        gradients = self._gradients[phase_index]
        previous = self._accumulated.pop(phase_index, None)
        try:
            if previous:
                torch._foreach_mul_(previous.tensors, previous.last_weight / weight)
                gradients.continue_update()
            else:
                gradients.begin_update()
            phase = self.objective.phases[phase_index]
            # A retry starts from zero gradients, which would lose those of the previous calls.
            tensors, metrics = gradients.all_reduce(
                phase.backward(batch) if previous else self._run_backward(phase, batch)
            )
        except (torch.OutOfMemoryError, MicroBatchMemoryError) as error:
            raise RecoverableError(
                f"Step {step} ran out of memory. Lower batch_size for control. For a language "
                "model, lower micro_batch_tokens, or give --activation-checkpointing or, with several learners, "
                "--gather layer."
            ) from error
        total_weight = weight + (previous.total_weight if previous else 0)
        self._accumulated[phase_index] = _AccumulatedGradients(tensors, weight, total_weight)
        return metrics

    def apply_gradients(
        self,
        phase_index: int,
        metrics: MetricSums,
        before_weight_change: Callable[[], None],
        step: int,
        total_updates: int,
        rate: float,
    ) -> MetricSums:
        """Clip a phase's accumulated gradients, and step its optimizer. Return `metrics` with any `grad_norm`.

        `total_updates` counts the run's updates, including this one.
        """
        gradients = self._gradients[phase_index]
        tensors = self._accumulated.pop(phase_index).compute_mean()
        grad_scale = None
        if self.max_grad_norm:
            norm = gradients.compute_norm(tensors)
            metrics = {**metrics, "grad_norm": norm}
            loss = float(metrics.get("loss", 0))
            if not (math.isfinite(loss) and math.isfinite(norm)):
                raise make_divergence_error(f"At step {step} the loss is {loss} and its gradient {norm}")
            if norm > self.max_grad_norm:
                clip_factor = self.max_grad_norm / (norm + 1e-6)
                if tensors[0].is_cuda:  # AdamW's kernel divides by grad_scale, which saves a pass
                    grad_scale = tensors[0].new_full((), 1 / clip_factor, dtype=torch.float32)
                else:
                    torch._foreach_mul_(tensors, clip_factor)
        before_weight_change()
        self.updates_begun = step
        self.optimizers[phase_index].step(tensors, total_updates, rate, grad_scale)
        del tensors
        gradients.end_update()
        if after := self.objective.phases[phase_index].after:
            after(metrics)
        return metrics

    def discard_gradients(self) -> None:
        """Discard the gradients that were accumulated since the last update."""
        self._accumulated.clear()
        for gradients in self._gradients:
            gradients.end_update()

    def _run_backward(self, phase: Phase, batch: object) -> MetricSums:
        """Return `phase.backward(batch)`, restarting it from zero gradients whenever its micro-batches have shrunk."""
        collective_count = self._process_group.count_collectives()
        while True:
            try:
                return phase.backward(batch)
            except MicroBatchMemoryError:
                if self._process_group.count_collectives() != collective_count:  # the other ranks would not repeat them
                    raise
            gc.collect()  # the failed attempt's tensors may be in reference cycles
            phase.network.zero_grad(set_to_none=False)

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write this rank's weights and optimizer state, and return the checksums.

        Raises:
            RollforgeError: A value is not finite.
        """
        return save_state(self._list_finite_state(), directory, self._process_group.rank)

    def start_checkpoint(self, directory: Path) -> Future[Checksums]:
        """Copy this rank's state to host memory, and write it in a thread as `save_checkpoint` would."""
        rank = self._process_group.rank
        copies = [
            replace(shard, tensor=shard.tensor.to("cpu", copy=True))
            for shard in self._list_finite_state()
            if shard.is_saved_by(rank)
        ]
        return start_thread(save_state, copies, directory, rank)

    def _list_finite_state(self) -> list[TensorShard]:
        shards = list(self.iter_state())
        if not all(torch.stack(shard.tensor.aminmax()).isfinite().all() for shard in shards if shard.tensor.numel()):
            raise make_divergence_error(f"After step {self.updates_begun} the weights contain inf or NaN")
        return shards

    def load_checkpoint(self, directory: Path, step: int) -> None:
        """Restore the weights and optimizer state from the checkpoint of `step` in `directory`."""
        for sharding in self._shardings.values():
            sharding.reshard_weights()
        load_state(self.iter_state(), directory)
        self.updates_begun = step

    def iter_state(self) -> Iterator[TensorShard]:
        """Yield this rank's shard of every weight and optimizer moment. A shared network is under its first name."""
        seen_network_ids: set[int] = set()
        for network_name, network in self.objective.networks.items():
            sharding = self._shardings.get(network)
            parameters: dict[str, Any] = sharding.shards if sharding else dict(network.named_parameters())
            phase_indices = [
                phase_index for phase_index, phase in enumerate(self.objective.phases) if phase.network is network
            ]
            trainable_names = [name for name, weight in parameters.items() if weight.requires_grad]
            if id(network) in seen_network_ids:
                continue
            seen_network_ids.add(id(network))
            saved_names = list(parameters) if self._save_frozen_weights else trainable_names
            for name in saved_names:
                weight = sharding.get_local_shard(name) if sharding else parameters[name].detach()
                yield _locate_shard(f"{network_name}.{name}", weight, sharding, name)
            for phase_index in phase_indices:
                for moment, index, tensor in self.optimizers[phase_index].iter_state():
                    name = trainable_names[index]
                    yield _locate_shard(
                        f"optimiser{phase_index}.{moment}.{network_name}.{name}", tensor, sharding, name
                    )


def _locate_shard(key: str, tensor: Tensor, sharding: "FsdpState | None", parameter_name: str) -> TensorShard:
    """Return `tensor` as the shard of the checkpoint entry `key`, which is laid out like `parameter_name`."""
    if sharding is None or parameter_name not in sharding.layouts:
        return TensorShard(key, tensor)
    is_duplicate = sharding.process_group.rank >= sharding.mesh_shape.count_fsdp_shards()
    return TensorShard(key, tensor, *sharding.layouts[parameter_name].offsets, is_duplicate=is_duplicate)
