"""The device and compute precision of a model. Trainable weights are always float32."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import psutil
import torch

from rollforge.errors import InputError

COLOCATED_VLLM_MEMORY_FRACTION = 0.3
_M_TRIM_THRESHOLD = -1  # from malloc.h
_M_MMAP_THRESHOLD = -3


@dataclass(frozen=True)
class Device:
    """A torch device, and the precision of the forward passes on it: "float32" or "bfloat16"."""

    torch_device: torch.device
    precision: str

    @classmethod
    def select(cls, device: str = "auto", precision: str = "auto") -> "Device":
        """Resolve the `device` and `precision` settings. Raise InputError if the CUDA device does not exist."""
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        torch_device = torch.device(device)
        if torch_device.type == "cuda" and (torch_device.index or 0) >= torch.cuda.device_count():
            cause = "nvidia-smi and CUDA_VISIBLE_DEVICES" if torch.version.cuda else "that PyTorch is a CUDA build"
            raise InputError(
                f"device is '{device}', but PyTorch finds {torch.cuda.device_count()} CUDA devices here. "
                f"Check {cause}, or use --device cpu."
            )
        if precision == "auto":
            has_native_bfloat16 = torch_device.type == "cuda" and torch.cuda.is_bf16_supported(
                including_emulation=False
            )
            precision = "bfloat16" if has_native_bfloat16 else "float32"
        return cls(torch_device, precision)

    @property
    def is_cpu(self) -> bool:
        return self.torch_device.type == "cpu"

    def upload(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return the CPU `tensor` on this device, without waiting for the work that is queued there."""
        return tensor if self.is_cpu else tensor.pin_memory().to(self.torch_device, non_blocking=True)

    @property
    def uses_gpu_kernels(self) -> bool:
        return self.torch_device.type == "cuda"

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of matrix multiplications and of the KV cache."""
        return getattr(torch, self.precision)  # type: ignore[no-any-return]

    @property
    def frozen_dtype(self) -> torch.dtype:
        """The dtype in which weight matrices that are not trained are stored."""
        return self.dtype if self.uses_gpu_kernels else torch.float32

    def get_storage_dtype(self, parameter: torch.Tensor) -> torch.dtype:
        """Return `frozen_dtype` for a frozen matrix, and float32 for any other `parameter`."""
        is_frozen_matrix = not parameter.requires_grad and parameter.numel() > max(parameter.shape, default=1)
        return self.frozen_dtype if is_frozen_matrix else torch.float32

    def will_round(self, parameter: torch.Tensor) -> bool:
        """Return whether `move_parameter` loses precision of `parameter`."""
        return self.get_storage_dtype(parameter) not in (parameter.dtype, torch.float32)

    def move_parameter(self, parameter: torch.Tensor) -> None:
        """Move `parameter` to this device in place, and convert it there to its storage dtype."""
        parameter.data = parameter.data.to(self.torch_device).to(self.get_storage_dtype(parameter))

    def autocast(self) -> AbstractContextManager[object]:
        """Return an autocast context that is enabled unless the precision is float32."""
        is_enabled = self.precision != "float32"
        return torch.autocast(self.torch_device.type, self.dtype if is_enabled else None, enabled=is_enabled)

    def disable_gradients(self) -> AbstractContextManager[object]:
        """Return the fastest context manager that disables gradient tracking at this device's precision."""
        # Inference mode is faster, but autocast does not cache weight casts under it.
        return torch.inference_mode() if self.precision == "float32" else torch.no_grad()

    @contextmanager
    def cache_autocast_weights(self) -> Iterator[None]:
        """Keep autocast's bfloat16 weight copies across forward passes. Use it only without gradients."""
        torch.autocast_increment_nesting()
        try:
            yield
        finally:
            torch.autocast_decrement_nesting()
            torch.clear_autocast_cache()

    def get_total_bytes(self) -> int:
        """Return the size of the device's memory."""
        if self.is_cpu:
            return get_total_memory_bytes()
        return int(torch.cuda.get_device_properties(self.torch_device).total_memory)

    def get_free_bytes(self, reserved_bytes: int = 0) -> int:
        """Return the device's available memory.

        For a CPU, this is 3/4 of the total memory minus `reserved_bytes`. It does not depend on the current usage, so a
        resumed run makes the same decisions.
        """
        if self.is_cpu:
            return max(get_total_memory_bytes() * 3 // 4 - reserved_bytes, 0)
        unused_by_torch = torch.cuda.memory_reserved(self.torch_device) - torch.cuda.memory_allocated(self.torch_device)
        return torch.cuda.mem_get_info(self.torch_device)[0] + unused_by_torch

    def __str__(self) -> str:
        if self.is_cpu:
            thread_count = torch.get_num_threads()
            name = f"CPU, {thread_count} {'threads' if thread_count > 1 else 'thread'}"
        else:
            name = torch.cuda.get_device_name(self.torch_device)
        return f"{name}, {self.precision}"


@cache
def get_total_memory_bytes() -> int:
    """Return the machine's physical memory, or the container's memory limit if that is lower."""
    limit_path = Path("/sys/fs/cgroup/memory.max")
    text = limit_path.read_text().strip() if limit_path.exists() else ""
    total: int = psutil.virtual_memory().total
    return min(total, int(text)) if text.isdigit() else total


def disable_malloc_trim() -> None:
    """Stop glibc from returning freed memory to the OS, which would cause page faults in every micro-batch."""
    _set_malloc_thresholds(trim_bytes=2**31 - 1, mmap_bytes=32 << 20)  # the maximums that glibc allows


def release_freed_memory() -> None:
    """Return glibc's free pages to the OS, which `disable_malloc_trim` stops it from doing by itself."""
    if malloc_trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        malloc_trim(ctypes.c_size_t(0))


def map_large_allocations() -> None:
    """Give each tensor above 256 KiB its own pages, which return to the OS as soon as it is freed.

    On the heap, FSDP2's short-lived buffers leave fragments that can double a learner's memory.
    """
    _set_malloc_thresholds(trim_bytes=16 << 20, mmap_bytes=256 << 10)


def _set_malloc_thresholds(trim_bytes: int, mmap_bytes: int) -> None:
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_TRIM_THRESHOLD, trim_bytes)
        mallopt(_M_MMAP_THRESHOLD, mmap_bytes)
