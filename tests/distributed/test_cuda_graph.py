"""Capture and replay of CUDA graphs."""

import pytest
import torch
from support.kernels import DEVICE, requires_gpu

from rollforge.distributed.cuda_graph import CudaGraphPool, GraphCaptureError

pytestmark = [pytest.mark.gpu_suite, requires_gpu]


def test_capture_applies_only_the_warm_up_calls():
    counter = torch.zeros((), device=DEVICE)
    replay_graph = CudaGraphPool(DEVICE).capture(lambda: counter.add_(1) * 10, warm_up_count=2)
    assert counter.item() == 2
    assert [replay_graph().item() for _ in range(2)] == [30, 40]


def test_lazy_capture_applies_each_call_once():
    counter = torch.zeros((), device=DEVICE)
    run_step = CudaGraphPool(DEVICE).capture_lazily(lambda: counter.add_(1) * 10, warm_up_count=2)
    assert [run_step().item() for _ in range(5)] == [10, 20, 30, 40, 50]


def test_pool_captures_in_and_outside_inference_mode():
    pool = CudaGraphPool(DEVICE)
    inputs = torch.ones((), device=DEVICE)
    with torch.inference_mode():
        assert pool.capture(lambda: inputs * 2)().item() == 2
    assert pool.capture(lambda: inputs * 3)().item() == 3


def test_device_is_usable_after_a_failed_capture():
    pool = CudaGraphPool(DEVICE)
    counter = torch.zeros((), device=DEVICE)
    with pytest.raises(GraphCaptureError, match="CUDA graph capture failed"):
        pool.capture(lambda: counter.add_(1).item(), warm_up_count=0)
    assert counter.item() == 0
    assert torch.rand(1, device=DEVICE).item() < 1
    assert pool.capture(lambda: counter + 5)().item() == 5
