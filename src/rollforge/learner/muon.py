"""Muon (Jordan et al. 2024) for the backbone's weight matrices, and AdamW for the embeddings, the head and the rest."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from rollforge.learner.optimizer import AdamW

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState

_MOMENTUM = 0.95  # PyTorch's default, with Nesterov's correction


class Muon(AdamW):
    """Updates `tensors` in place, which are this rank's shards of the trainable parameters of `network`.

    A matrix's update is scaled to AdamW's root mean square, so one learning rate serves both optimizers. Its momentum
    is stored as `exp_avg`, and it has no `exp_avg_sq`.
    """

    def __init__(
        self,
        network: nn.Module,
        sharding: "FsdpState | None",
        tensors: Sequence[Tensor],
        lr: float,
        weight_decay: float,
        betas: tuple[float, float],
        offload: bool = False,
    ) -> None:
        parameters: dict[str, Any] = sharding.shards if sharding else dict(network.named_parameters())
        trainable_names = [name for name, parameter in parameters.items() if parameter.requires_grad]
        matrix_names = _find_backbone_matrices(network)
        self._sharding = sharding
        self._weight_decay = weight_decay
        self._matrix_names = {index: name for index, name in enumerate(trainable_names) if name in matrix_names}
        super().__init__(tensors, lr, weight_decay, betas, excluded_indices=self._matrix_names.keys(), offload=offload)

    def step(
        self, gradients: Sequence[Tensor], step_count: int, lr_fraction: float = 1, grad_scale: Tensor | None = None
    ) -> None:
        """Apply one update, as `AdamW.step` does. With sharded weights, all ranks must call this."""
        super().step(gradients, step_count, lr_fraction, grad_scale)
        lr = self.lr * lr_fraction
        for index, name in self._matrix_names.items():
            gradient = gradients[index] if grad_scale is None else gradients[index] / grad_scale
            with self._upload_moments(index) as (momentum, _):
                direction = gradient.lerp(momentum.lerp_(gradient, 1 - _MOMENTUM), _MOMENTUM)
            update = self._compute_local_update(name, direction, lr)
            self.tensors[index].mul_(1 - lr * self._weight_decay).add_(update)

    def iter_state(self) -> Iterator[tuple[str, int, Tensor]]:
        """Yield the name, the parameter index and the tensor of each moment that is in use."""
        for name, index, moment in super().iter_state():
            if name == "exp_avg" or index not in self._matrix_names:
                yield name, index, moment

    def _allocate_moments(self) -> list[list[Tensor]]:
        second_moment_templates = [
            tensor.new_empty(0) if index in self._matrix_names else tensor for index, tensor in enumerate(self.tensors)
        ]
        return [self._allocate_zeros(self.tensors), self._allocate_zeros(second_moment_templates)]

    def _compute_local_update(self, name: str, direction: Tensor, lr: float) -> Tensor:
        """Return this rank's shard of the update of the matrix `name`, given the same shard of its `direction`."""
        if self._sharding is None:
            return _compute_orthogonal_update(direction, lr)
        layout = self._sharding.layouts[name]
        # Orthogonalization mixes rows and columns, so every rank computes it for the full matrix.
        full_update = _compute_orthogonal_update(layout.gather_shards(direction), lr)
        return layout.select_shard(layout.select_slice(full_update))


def _compute_orthogonal_update(direction: Tensor, lr: float) -> Tensor:
    """Return the weight change of PyTorch's Muon for `direction`, a full matrix that already includes the momentum."""
    update = torch.zeros_like(direction)
    update.grad = direction
    torch.optim.Muon([update], lr, weight_decay=0, momentum=0, nesterov=False, adjust_lr_fn="match_rms_adamw").step()
    update.grad = None
    return update


def _find_backbone_matrices(network: Any) -> set[str]:
    """Return the names of the two-dimensional parameters of the backbone of `network`, except its embeddings."""
    modules = {module for module in network.base_model.modules() if not isinstance(module, nn.Embedding)}
    return {
        name
        for name, parameter in network.named_parameters()
        if parameter.dim() == 2 and network.get_submodule(name.rpartition(".")[0]) in modules
    }
