"""The Triton MLP kernels against PyTorch's autograd in float64."""

import pytest
import torch
from support.kernel_compilation import compile_launches
from support.kernels import DEVICE, assert_close_in_norm

from rollforge.offline_rl.models import fused_mlp, mlp_kernels
from rollforge.offline_rl.models.fused_mlp import FusedMlp, fuse_mlps
from rollforge.offline_rl.models.mlp import Mlp


def compute_reference_outputs(mlp, flat_parameters, inputs):
    values = inputs
    for index, (weight, _, bias) in enumerate(mlp.split_layers(flat_parameters)):
        values = (values.relu() if index else values) @ weight + bias
    return values


@pytest.mark.gpu_suite
@pytest.mark.parametrize(
    ("sizes", "member_count", "row_count", "to_weights", "to_inputs"),
    [
        ((17, 70, 33, 6), 1, 20, True, False),
        ((1, 20, 1), 2, 1, True, True),
        ((3, 20, 1), 2, 17, False, True),
        ((5, 70, 2), 2, 131, True, True),  # large tiles, and two splits of unequal length
    ],
)
def test_outputs_and_gradients_match_autograd(sizes, member_count, row_count, to_weights, to_inputs, monkeypatch):
    monkeypatch.setattr(mlp_kernels, "MIN_LARGE_ROW_COUNT", 200)
    monkeypatch.setattr(fused_mlp, "ROWS_PER_SPLIT", 100)
    torch.manual_seed(0)
    mlp = FusedMlp(sizes[0], sizes[1:-1], sizes[-1], member_count).to(DEVICE).requires_grad_(to_weights)
    mlp.values.grad = torch.ones_like(mlp.values)
    inputs = torch.randn(sizes[0], row_count, device=DEVICE).T.requires_grad_(to_inputs)
    gradient = torch.randn(member_count, sizes[-1], row_count, device=DEVICE).mT
    reference_parameters = mlp.values.detach().double().requires_grad_()
    reference_inputs = inputs.detach().double().requires_grad_()
    expected = compute_reference_outputs(mlp, reference_parameters, reference_inputs)
    expected.backward(gradient.double())

    outputs = mlp(inputs)
    outputs.backward(gradient)

    assert_close_in_norm(outputs, expected, torch.float32)
    assert_close_in_norm(mlp.values.grad, 1 + reference_parameters.grad * to_weights, torch.float32)
    if to_inputs:
        assert_close_in_norm(inputs.grad, reference_inputs.grad, torch.float32)


@pytest.mark.gpu_suite
def test_relu_propagates_nan():
    outputs = FusedMlp(1, [4], 1).to(DEVICE)(torch.tensor([[torch.nan], [1]], device=DEVICE))
    assert outputs.isnan().flatten().tolist() == [True, False]


@pytest.mark.gpu_suite
def test_only_narrow_networks_are_fused():
    networks = [Mlp(3, [width], 1).to(DEVICE) for width in (512, 513)]
    fuse_mlps(networks)
    assert [type(network) for network in networks] == [FusedMlp, Mlp]


def test_probe_rejects_wrong_kernel(monkeypatch):
    monkeypatch.setattr(mlp_kernels, "backpropagate_layer", lambda *_: None)
    network = Mlp(3, [4], 1).to(DEVICE)
    with pytest.raises(AssertionError, match="not close"):
        fuse_mlps([network])
    assert type(network) is Mlp


def launch_kernels():
    for member_count, row_count, output_size in [(1, 256, 6), (2, 256, 1), (2, 31 * 256, 1)]:
        outputs = FusedMlp(23, [256, 256], output_size, member_count)(torch.zeros(row_count, 23))
        outputs.backward(outputs.detach())


def test_each_kernel_compiles_once_per_tile_configuration_without_spills():
    kernels = compile_launches(launch_kernels)
    assert len(kernels) == 2 * 2 * 2  # kernels, tile configurations and compute capabilities
    assert [kernel.stack_bytes for kernel in kernels] == [0] * len(kernels)
