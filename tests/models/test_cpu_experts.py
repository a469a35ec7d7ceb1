"""The CPU's grouped experts, compared with the eager implementation in transformers."""

import copy

import pytest
import torch
from support.tiny_models import make_tiny_network
from transformers import AutoConfig
from transformers.models.nemotron_h.modeling_nemotron_h import NemotronHExperts

from rollforge.models.backends.cpu.experts import forward_experts
from rollforge.models.layer_hooks import is_expert_module


def make_experts(architecture, **config_overrides):
    if architecture == "nemotron_h":  # its experts have no gate
        experts = NemotronHExperts(
            AutoConfig.for_model(architecture, hidden_size=32, n_routed_experts=4, moe_intermediate_size=16)
        )
    else:
        experts = next(filter(is_expert_module, make_tiny_network(architecture, **config_overrides).modules()))
    experts.config._experts_implementation = "eager"
    for parameter in experts.parameters():
        torch.nn.init.normal_(parameter, std=0.2)
    return experts


def make_inputs(token_count, hidden_size):
    """Return hidden states, expert indices and weights. Expert 1 gets no token."""
    indices = torch.tensor([0, 2, 3])[torch.rand(token_count, 3).topk(2).indices]
    return torch.randn(token_count, hidden_size), indices, torch.rand(token_count, 2)


@pytest.mark.parametrize("architecture", ["qwen3_moe", "gpt_oss", "nemotron_h"])
def test_outputs_and_accumulated_gradients_match_eager_experts(architecture):
    experts = make_experts(architecture)
    reference = copy.deepcopy(experts)
    for _ in range(2):  # the second pass adds to `.grad` in place
        states, indices, weights = make_inputs(9, 32)
        output_gradient = torch.randn(9, 32)
        results = []
        for forward in (lambda *inputs: forward_experts(experts, *inputs), reference):
            leaves = [tensor.clone().requires_grad_() for tensor in (states, weights)]
            outputs = forward(leaves[0], indices, leaves[1])
            outputs.backward(output_gradient)
            results.append([outputs, *(leaf.grad for leaf in leaves)])
        torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)
    for parameter, expected in zip(experts.parameters(), reference.parameters(), strict=True):
        torch.testing.assert_close(parameter.grad, expected.grad, atol=1e-4, rtol=1e-4)


def test_cached_activations_are_used_only_with_the_same_experts():
    experts = make_experts("qwen3_moe")
    states, indices, weights = make_inputs(9, 32)
    recorded = []
    with torch.no_grad():
        expected = forward_experts(experts, states, indices, weights, recorded=recorded)
    reordered = indices.flip(1), weights.flip(1)
    assert torch.equal(forward_experts(experts, torch.zeros_like(states), *reordered, *recorded), expected)
    gradients = [
        torch.autograd.grad(outputs.square().sum(), list(experts.parameters()))
        for outputs in (forward_experts(experts, states, *reordered, *recorded), experts(states, indices, weights))
    ]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)
    indices[0, 0] = 1
    torch.testing.assert_close(
        forward_experts(experts, states, indices, weights, *recorded), experts(states, indices, weights)
    )


@pytest.mark.parametrize("token_count", [1, 5, 50])
@torch.inference_mode()
def test_decoding_kernel_matches_eager_experts(token_count):
    experts = make_experts("qwen3_moe", hidden_size=132, moe_intermediate_size=131)
    inputs = make_inputs(token_count, 132)
    torch.testing.assert_close(forward_experts(experts, *inputs), experts(*inputs), atol=1e-4, rtol=1e-4)
