"""The Numba matrix multiplication kernel, its threading and its fallback to BLAS."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support.tiny_models import load_numba_kernels

kernels = load_numba_kernels()
pytestmark = pytest.mark.skipif(not kernels, reason="needs Numba with OpenMP")


@settings(derandomize=True, deadline=None, max_examples=100)
@given(st.integers(1, 40), st.integers(1, 30), st.sampled_from([1, 7, 64, 1000, 1024, 1025, 2100, 3077]))
def test_matmul_is_correct_and_in_bounds_for_any_shape(rows, outputs, width):
    generator = torch.Generator().manual_seed(rows)
    inputs, weight = (torch.randn(count, width, generator=generator) for count in (rows, outputs))
    padded_output = torch.full((rows + 2, outputs), torch.nan)
    kernels.multiply_transposed(inputs, weight, padded_output[1:-1])
    torch.testing.assert_close(padded_output[1:-1].double(), inputs.double() @ weight.double().T, atol=1e-4, rtol=1e-5)
    assert padded_output[[0, -1]].isnan().all()


def test_nan_weight_affects_only_its_output_column():
    weight = torch.ones(9, 40)
    weight[4, 17] = torch.nan
    assert kernels.multiply_transposed(torch.ones(2, 40), weight, torch.empty(2, 9)).isnan().nonzero().tolist() == [
        [0, 4],
        [1, 4],
    ]


@pytest.mark.parametrize("threads", [1, 2])
def test_kernels_reuse_pytorch_threads_without_changing_thread_count(threads):
    script = f"""
import psutil, sys, torch
from rollforge.models.backends.cpu.matmul import multiply_matrices
torch.set_num_threads({threads})
weight, rows = torch.randn(1001, 300), torch.randn(17, 300)
expected = (rows @ weight.T).mul(torch.ones(9, 17, 1001))[0]
before = psutil.Process().num_threads()
with torch.inference_mode():
    torch.testing.assert_close(multiply_matrices(rows, weight.T), expected, atol=1e-4, rtol=0)
assert "numba" in sys.modules
print(torch.get_num_threads(), psutil.Process().num_threads() - before)
"""
    environment = os.environ | {"OPENBLAS_NUM_THREADS": "1"}
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, env=environment)
    assert (result.stdout, result.stderr) == (f"{threads} 0\n", "")


def test_matmul_uses_blas_when_numba_rejects_numpy_version():
    script = """
import numpy, torch
from rollforge.models.backends.cpu.matmul import multiply_matrices
numpy.__version__ = "9.0.0"
weight, rows = torch.randn(1001, 300), torch.randn(3, 300)
with torch.inference_mode():
    torch.testing.assert_close(multiply_matrices(rows, weight.T), rows @ weight.T, atol=1e-4, rtol=0)
"""
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert "Numba needs NumPy" in result.stderr
