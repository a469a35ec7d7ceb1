"""AdamW, implemented with PyTorch's fused kernel.

`torch.optim` is not used: it imports the compiler, which takes over a second, and its Python overhead exceeds the step
time of a small network.
"""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager

import torch
from torch import Tensor

EPSILON = 1e-8
DEFAULT_BETAS = (0.9, 0.999)

# The CUDA kernel takes up to 36 tensors per launch, and gives a thread block up to 65,536 elements of one of them.
_MAX_SLICE_COUNT = 32
_SLICE_SIZE_MULTIPLE = 2048  # the elements that a thread block processes at once
_MAX_SLICE_SIZE = 65536


class AdamW:
    """Updates `tensors` in place. Weight decay applies only to tensors with more than one dimension."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        lr: float,
        weight_decay: float,
        betas: tuple[float, float] = DEFAULT_BETAS,
        excluded_indices: Collection[int] = (),
        offload: bool = False,
    ) -> None:
        """`excluded_indices` are those of the tensors that a subclass updates instead.

        With `offload`, the moments are in host memory, and those of one tensor at a time are copied to the device.
        """
        self._offload = offload
        self.tensors = list(tensors)
        self.lr = lr
        self._betas = betas
        self.moments: list[list[Tensor]] = []
        self._step_count = torch.zeros((), device=tensors[0].device)
        self._is_static = False
        self._slice_size: int | None = None
        self._indices_by_decay: dict[float, list[int]] = {}
        for index, tensor in enumerate(tensors):
            if index not in excluded_indices:
                self._indices_by_decay.setdefault(weight_decay if tensor.dim() > 1 else 0.0, []).append(index)
        if tensors[0].is_cuda:  # micro-batches and the KV cache are sized from the free memory, in the first step too
            self._get_or_allocate_moments()

    def prepare_for_capture(self, step_count: Tensor) -> None:
        """Make `step` read the float32 scalar `step_count` instead of its argument, so that a graph can replay it.

        A small network is also updated in slices, which spreads it over more thread blocks.
        """
        self._step_count = step_count
        self._is_static = True
        element_count = sum(tensor.numel() for tensor in self.tensors)
        slice_size = _SLICE_SIZE_MULTIPLE * math.ceil(element_count / (_MAX_SLICE_COUNT * _SLICE_SIZE_MULTIPLE))
        if slice_size < _MAX_SLICE_SIZE and all(tensor.is_contiguous() for tensor in self.tensors):
            self._slice_size = slice_size

    def step(
        self, gradients: Sequence[Tensor], step_count: int, lr_fraction: float = 1, grad_scale: Tensor | None = None
    ) -> None:
        """Apply one update at `lr * lr_fraction`. `step_count`, which counts from 1, sets the bias correction.

        The gradients are first divided in place by `grad_scale`, a float32 scalar on their device.
        """
        if not self._is_static:
            self._step_count.fill_(step_count)
        tensor_lists = [self.tensors, list(gradients), *self._get_or_allocate_moments()]
        lr = self.lr * lr_fraction
        for decay, indices in self._indices_by_decay.items():
            if self._offload:
                for index in indices:
                    with self._upload_moments(index) as moments:
                        group = [self.tensors[index], gradients[index], *moments]
                        self._run_kernel([[tensor] for tensor in group], lr, decay, grad_scale)
            elif len(indices) == len(self.tensors):
                self._run_kernel(tensor_lists, lr, decay, grad_scale)
            else:
                group_lists = [[tensor_list[index] for index in indices] for tensor_list in tensor_lists]
                self._run_kernel(group_lists, lr, decay, grad_scale)

    def _run_kernel(self, tensor_lists: list[list[Tensor]], lr: float, decay: float, grad_scale: Tensor | None) -> None:
        """Update in place the weights and moments in `tensor_lists`: weights, gradients, and the two moments."""
        if self._slice_size:
            tensor_lists = [_slice_tensors(tensor_list, self._slice_size) for tensor_list in tensor_lists]
        tensors, gradients, exp_avgs, exp_avg_sqs = tensor_lists
        torch._fused_adamw_(
            tensors,
            gradients,
            exp_avgs,
            exp_avg_sqs,
            [],
            [self._step_count] * len(tensors),
            lr=lr,
            beta1=self._betas[0],
            beta2=self._betas[1],
            weight_decay=decay,
            eps=EPSILON,
            amsgrad=False,
            maximize=False,
            grad_scale=grad_scale,
        )

    @contextmanager
    def _upload_moments(self, index: int) -> Iterator[list[Tensor]]:
        """Yield the two moments of tensor `index` on its device, and store their new values afterwards."""
        stored_moments = [moments[index] for moments in self.moments]
        device = self.tensors[index].device
        moments = [moment.to(device, non_blocking=True, copy=self._offload) for moment in stored_moments]
        yield moments
        if self._offload:
            for stored_moment, moment in zip(stored_moments, moments, strict=True):
                stored_moment.copy_(moment, non_blocking=True)

    def iter_state(self) -> Iterator[tuple[str, int, Tensor]]:
        """Yield the name, the parameter index and the tensor of each moment."""
        if self._offload and self.tensors[0].is_cuda:  # the last step's copies to the host may still be running
            torch.cuda.synchronize(self.tensors[0].device)
        for name, moments in zip(("exp_avg", "exp_avg_sq"), self._get_or_allocate_moments(), strict=True):
            yield from ((name, index, moment) for index, moment in enumerate(moments))

    def _get_or_allocate_moments(self) -> list[list[Tensor]]:
        # On a CPU, allocated lazily, so that the moments reuse the memory freed by the first step's activations.
        self.moments = self.moments or self._allocate_moments()
        return self.moments

    def _allocate_moments(self) -> list[list[Tensor]]:
        return [self._allocate_zeros(self.tensors) for _ in range(2)]

    def _allocate_zeros(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        if not self._offload:
            return allocate_zeros_like(tensors)
        return [torch.zeros_like(tensor, device="cpu", pin_memory=tensor.is_cuda) for tensor in tensors]


def allocate_zeros_like(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Return a zero tensor like each of `tensors`. On CUDA, one launch fills many of them."""
    zeros = [torch.empty_like(tensor) for tensor in tensors]
    torch._foreach_zero_(zeros)
    return zeros


def _slice_tensors(tensors: Sequence[Tensor], slice_size: int) -> list[Tensor]:
    return [view for tensor in tensors for view in tensor.view(-1).split(slice_size)]
