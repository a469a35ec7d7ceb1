"""The base class and shared building blocks of the control objectives."""

import copy
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from rollforge.learner.objective import MetricSums, Phase
from rollforge.offline_rl.models.networks import Actor
from rollforge.offline_rl.replay_buffer import TransitionBatch

type Loss = tuple[Tensor, dict[str, Tensor]]  # this learner's terms of the loss and of the other metrics

_MIN_AVERAGING_RATE = 0.002


class Schedule:
    """A scalar function of the step. A CUDA graph would record a Python number as a constant, so it reads a tensor."""

    def __init__(self, compute_value: Callable[[int], float]) -> None:
        self.compute_value = compute_value
        self.static_value: Tensor | None = None  # if set, `StaticInputs` writes each step's value into it

    def get_value(self, step: int) -> float | Tensor:
        """Return the value at `step`, which must be the current step."""
        return self.compute_value(step) if self.static_value is None else self.static_value


class ControlObjective:
    """Base class of the control objectives.

    The exported policy is an exponential moving average of the actor, which smooths the noise of the last updates.

    An update is replayed as a CUDA graph. It must not synchronize with the host, and may depend on the step only
    through `schedules`, `get_stage` and the batch's `sample_noise`.
    """

    lookahead: ClassVar[int | None] = 1  # see ReplayBuffer
    needs_autograd: ClassVar[bool] = False  # for anything other than a trainable encoder

    def __init__(self, actor: Actor, phases: Sequence[Phase], **extra_networks: nn.Module) -> None:
        self.actor = actor
        self.phases = phases
        self.average = TargetNetwork(actor)
        self.networks = {"actor": actor, "average": self.average.network, **extra_networks}
        self._averaging_rate = Schedule(lambda step: max(_MIN_AVERAGING_RATE, 10 / (step + 9)))
        self.schedules = [self._averaging_rate]

    def get_stage(self, step: int) -> int:
        """Return the index of the training stage at `step`. All steps of a stage run the same operators."""
        return 0

    def after_update(self, step: int) -> None:
        """Update the actor's moving average after optimizer step `step`."""
        self.average.soft_update(self._averaging_rate.get_value(step))


def make_autograd_phase(
    network: nn.Module,
    name: str,
    compute_loss: Callable[[TransitionBatch], Loss],
    lr: float,
    after: Callable[[MetricSums], None] | None = None,
) -> Phase:
    """Return a phase that differentiates `compute_loss` with autograd and reports the loss as the metric `name`."""

    def backward(batch: TransitionBatch) -> MetricSums:
        loss, metrics = compute_loss(batch)
        loss.backward()
        return {name: loss.detach(), **metrics}

    return Phase(network, backward, lr, after)


def make_closed_form_phase(
    network: nn.Module,
    backward: Callable[[Any], MetricSums],
    lr: float,
    after: Callable[[MetricSums], None] | None = None,
) -> Phase:
    """Return a phase that trains `network` with `backward`, which computes gradients in closed form.

    `backward` uses `Mlp.compute_outputs_and_vjp` instead of autograd.
    """
    return Phase(network, torch.no_grad()(backward), lr, after)


def backpropagate_cloning_loss(actor: Actor, batch: TransitionBatch, weights: Tensor | None = None) -> MetricSums:
    """Accumulate the gradient of -E[weights * log pi(a|s)], and return the metrics if the batch is logged.

    `weights` has shape [rows], and defaults to 1.
    """
    # Shape [rows or 1, 1], normalized by the global batch size.
    row_weights = batch.obs[0].new_full((1, 1), 1 / batch.size) if weights is None else weights[:, None] / batch.size
    actor.backpropagate_cloning_loss(batch.obs, batch.actions, row_weights)
    if not batch.is_logged:
        return {}
    loss = -(row_weights[:, 0] * actor.compute_cloning_logprob(batch.obs, batch.actions)).sum()
    return {"loss": loss} if weights is None else {"loss": loss, "weight": batch.compute_partial_mean(weights)}


class TargetNetwork[Network: nn.Module]:
    """A frozen copy of a network that tracks it by Polyak averaging."""

    def __init__(self, source: Network) -> None:
        self.network: Network = copy.deepcopy(source).requires_grad_(False)
        self._target_parameters: list[Tensor] = list(self.network.parameters())
        self._source_parameters: list[Tensor] = list(source.parameters())

    def soft_update(self, rate: float | Tensor) -> None:
        """Update each parameter in place to `(1 - rate) * target + rate * source`."""
        with torch.no_grad():
            # On CUDA, the multi-tensor kernel would run a flat MLP on only a few thread blocks.
            for target, source in zip(self._target_parameters, self._source_parameters, strict=True):
                target.lerp_(source, rate)


class Scalar(nn.Module):
    """A scalar parameter, wrapped in a module so that checkpoints store it."""

    def __init__(self, value: float, learned: bool = True) -> None:
        super().__init__()
        self.value = nn.Parameter(torch.tensor(value), requires_grad=learned)
