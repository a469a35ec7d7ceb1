"""The interface between an algorithm and the learner: its networks, and the ordered phases of one update."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor, nn

type MetricSums = Mapping[str, float | Tensor]


@dataclass(frozen=True)
class Phase:
    """One loss, with a separate optimizer for `network`.

    `backward` takes the local batch, accumulates the gradient of this rank's part of the loss into `.grad`, and returns
    this rank's part of each metric. `after` runs after the optimizer step with the reduced metrics, for statistics that
    must be identical on all ranks. If `backward` raises MicroBatchMemoryError, it is called again with zero gradients.
    """

    network: nn.Module
    backward: Callable[[Any], MetricSums]
    lr: float
    after: Callable[[MetricSums], None] | None = None


class Objective(Protocol):
    """The protocol that `Learner` requires of an algorithm."""

    @property
    def networks(self) -> Mapping[str, nn.Module]:
        """Every module that an update changes, by name. These are saved in checkpoints."""

    @property
    def phases(self) -> Sequence[Phase]:
        """The phases of one update, in execution order."""
        ...

    def after_update(self, step: int) -> None:
        """Update any derived state after all phases of an update in `step` have run."""
        ...
