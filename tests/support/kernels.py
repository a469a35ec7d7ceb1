"""The device and dtypes of the kernel tests: a GPU if there is one, and otherwise Triton's interpreter on the CPU."""

import os

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = torch.device("cuda" if torch.cuda.is_available() and not IS_INTERPRETED else "cpu")
# The interpreter computes wrong results in bfloat16.
DTYPES = [torch.float32, torch.float16 if IS_INTERPRETED else torch.bfloat16]
RELATIVE_TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}

requires_gpu = pytest.mark.skipif(DEVICE.type != "cuda", reason="needs a GPU")


def assert_close_in_norm(actual, expected, dtype):
    """Assert that the L2 error of `actual`, relative to the norm of `expected`, is within the tolerance of `dtype`."""
    assert actual.shape == expected.shape
    expected = expected.detach().double().cpu()
    relative_error = float((actual.detach().double().cpu() - expected).norm() / expected.norm())
    assert relative_error <= RELATIVE_TOLERANCES[dtype], f"the relative error is {relative_error:.2e}"
