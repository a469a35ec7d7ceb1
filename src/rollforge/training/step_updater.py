"""Runs the updates of one step on one rank: `epochs_per_step` passes over the minibatches, and each phase of each."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from rollforge.algorithms.base import CustomLoss, LanguageObjective
from rollforge.learner.batching import LocalBatch
from rollforge.learner.learner import Learner
from rollforge.learner.objective import MetricSums
from rollforge.types import Metrics

_EMPTY_PART_WEIGHT = 2**-20  # the learner divides by the weight, and scaling by a power of 2 is exact


@dataclass(frozen=True)
class _Part:
    """The part of one minibatch that came from one `forward_backward` call."""

    batch: Any  # from the objective's `prepare_batches`
    loss: CustomLoss | None
    weight: int  # the denominator of its loss, which is 0 if it is empty on all ranks


class StepUpdater:
    """Computes the policy's gradient for a step's first update as batches are added, and runs the rest afterwards."""

    def __init__(self, learner: Learner, objective: LanguageObjective, epoch_count: int) -> None:
        self._learner = learner
        self._objective = objective
        self._epoch_count = epoch_count
        # The policy's phase runs first. A critic's gradient is then never in memory together with the policy's.
        self._phase_indices = sorted(
            range(len(objective.phases)),
            key=lambda index: objective.phases[index].network is not objective.model.network,
        )
        self._parts_by_minibatch: defaultdict[int, list[_Part]] = defaultdict(list)
        self._first_metrics: list[MetricSums] = []  # of each part of the first minibatch

    def add_batches(
        self, minibatches: Sequence[LocalBatch], batches: Sequence[Any], loss: CustomLoss | None
    ) -> Metrics:
        """Add the prepared `batches` to the step, backpropagate the first, and return its metrics."""
        for index, (local_batch, batch) in enumerate(zip(minibatches, batches, strict=True)):
            weight = self._objective.get_loss_denominator(local_batch)
            self._parts_by_minibatch[index].append(_Part(batch, loss, weight))
        metrics = self._accumulate_part(
            self._phase_indices[0], self._parts_by_minibatch[0][-1], self._learner.updates_begun + 1
        )
        self._first_metrics.append(metrics)
        return {name: float(value) for name, value in metrics.items()}

    def discard_batches(self) -> None:
        """Discard the added batches and their gradients."""
        self._parts_by_minibatch.clear()
        self._first_metrics.clear()
        self._learner.discard_gradients()

    def run_updates(self, lr_fraction: float, before_weight_change: Callable[[], None]) -> Metrics:
        """Run all updates of the step. Return each metric's mean over them, or its maximum if it is named `*_max`."""
        updates = list(self._parts_by_minibatch.values()) * self._epoch_count
        step = self._learner.updates_begun + 1
        metrics_by_update = []
        for update_index, parts in enumerate(updates):
            is_empty = not any(part.weight for part in parts)
            metrics_by_phase = {}
            for phase_index in self._phase_indices:
                if update_index == 0 and phase_index == self._phase_indices[0]:
                    part_metrics = self._first_metrics
                else:
                    part_metrics = [self._accumulate_part(phase_index, part, step) for part in parts]
                metrics_by_phase[phase_index] = self._learner.apply_gradients(
                    phase_index,
                    average_metrics(part_metrics, None if is_empty else [part.weight for part in parts]),
                    before_weight_change,
                    step,
                    (step - 1) * len(updates) + update_index + 1,
                    0 if is_empty else lr_fraction,  # momentum alone would otherwise change the weights
                )
            self._objective.after_update(step)
            if not is_empty or update_index == 0:
                in_phase_order = [metrics_by_phase[index] for index in sorted(metrics_by_phase)]
                metrics_by_update.append({name: value for metrics in in_phase_order for name, value in metrics.items()})
        self.discard_batches()
        return average_metrics(metrics_by_update)

    def _accumulate_part(self, phase_index: int, part: _Part, step: int) -> MetricSums:
        self._objective.custom_loss = part.loss
        try:
            weight = part.weight or _EMPTY_PART_WEIGHT
            return self._learner.accumulate_gradients(phase_index, part.batch, step, weight)
        finally:
            self._objective.custom_loss = None


def average_metrics(all_metrics: Sequence[MetricSums], weights: Iterable[float] | None = None) -> Metrics:
    """Return each metric's mean, weighted by `weights` if given, or its maximum if it is named `*_max`."""
    weights_by_name = defaultdict[str, list[float]](list)
    values_by_name = defaultdict[str, list[float]](list)
    for metrics, weight in zip(all_metrics, weights or [1] * len(all_metrics), strict=True):
        for name, value in metrics.items():
            if weight:
                weights_by_name[name].append(weight)
                values_by_name[name].append(float(value))
    return {name: _reduce_values(name, values, weights_by_name[name]) for name, values in values_by_name.items()}


def _reduce_values(name: str, values: list[float], weights: list[float]) -> float:
    if name.endswith("_max"):
        return max(values)
    return fmean(values, weights if len(set(weights)) > 1 else None)  # weighting a single value would round it
