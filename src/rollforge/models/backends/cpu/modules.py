"""Replaces the forward methods of a model's modules with faster float32 CPU kernels. The weights are not copied.

A module is recognized by its output, not by its name: a replacement is installed only if it reproduces that output.
"""

import inspect
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd import Function

from rollforge.models.backends.cpu import matmul
from rollforge.models.backends.cpu.activation_cache import MlpActivations
from rollforge.models.backends.cpu.experts import forward_experts, supports_experts
from rollforge.models.lora import LoraAdapter
from rollforge.models.multimodal import get_text_backbone


class CpuKernels:
    """Installs the CPU kernels in a network's linear layers, MLPs, experts and RMSNorms, and records activations."""

    def __init__(self, network: nn.Module, head: nn.Module, adapter: LoraAdapter | None = None) -> None:
        self._adapter = adapter
        lora_layers = adapter.layers if adapter else {}
        lora_submodules = {submodule for layer in lora_layers for submodule in layer.modules()}
        text_modules = nn.ModuleList([get_text_backbone(network), head])
        linear_layers: set[Any] = {
            layer for layer in text_modules.modules() if type(layer) is nn.Linear
        } - lora_submodules
        linear_layers |= {layer for layer in lora_layers if type(layer.base_layer) is nn.Linear}
        self._recorded: list[MlpActivations] | None = None
        self._replayed: Iterator[MlpActivations] = iter(())
        for name, module in reversed(list(text_modules.named_modules())):  # children first
            if module in linear_layers:
                # Model code may require row-major outputs. Only Rollforge's code reads the head's output.
                module.forward = partial(self._forward_linear, module, module is not head)
            elif supports_experts(module):
                module.forward = partial(self._forward_experts, module)
            elif type(module) is nn.Embedding:
                module.sparse = True  # its rows are added into the dense `.grad`, with no table-sized temporary
            elif _is_gated_mlp(module, linear_layers) and "experts." not in name:  # an expert sees only some tokens
                hidden_size = module.get_submodule("gate_proj").in_features
                _replace_forward_if_equivalent(module, partial(self._forward_gated_mlp, module), hidden_size)
            elif epsilon := _get_rms_norm_epsilon(module):
                for offset in (0.0, 1.0):  # Gemma scales by 1 + weight
                    _replace_forward_if_equivalent(
                        module, partial(_forward_rms_norm, module, offset, epsilon), len(module.get_parameter("weight"))
                    )

    @contextmanager
    def record_activations(self) -> Iterator[list[MlpActivations]]:
        """Yield a list that collects each gated MLP's activations during one forward pass without gradients."""
        self._recorded = []
        try:
            yield self._recorded
        finally:
            self._recorded = None

    @contextmanager
    def replay_activations(self, activations: Sequence[MlpActivations]) -> Iterator[None]:
        """Make the gated MLPs return `activations`, in layer order, instead of computing their outputs."""
        self._replayed = iter(activations)
        try:
            yield
        finally:
            self._replayed = iter(())

    def get_effective_weight(self, layer: Any) -> Tensor:
        """Return the weight of a linear `layer`, [out_features, in_features], with any LoRA update merged in."""
        if self._adapter and layer in self._adapter.layers:
            return self._adapter.get_effective_weight(layer)
        return layer.weight  # type: ignore[no-any-return]

    def _forward_linear(self, module: Any, row_major: bool, inputs: Tensor) -> Tensor:
        outputs: Tensor
        if torch.is_grad_enabled():
            outputs = matmul.LinearFunction.apply(inputs, self.get_effective_weight(module))
        else:
            outputs = matmul.multiply_matrices(inputs, self.get_effective_weight(module).T)
        outputs = outputs.contiguous() if row_major else outputs
        return outputs if module.bias is None else outputs + module.bias

    def _forward_experts(
        self, module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor
    ) -> Tensor:
        if module._forward_hooks:  # with expert parallelism's hooks, its rows are not the pass's tokens
            return forward_experts(module, hidden_states, top_k_index, top_k_weights)
        cached = next(self._replayed, None)
        return forward_experts(module, hidden_states, top_k_index, top_k_weights, cached, self._recorded)

    def _forward_gated_mlp(self, module: Any, inputs: Tensor) -> Tensor:
        gate, up, down = module.gate_proj, module.up_proj, module.down_proj
        weights = map(self.get_effective_weight, (gate, up, down))
        cached = next(self._replayed, None)
        intermediates = []
        outputs: Tensor
        if cached or torch.is_grad_enabled():
            return matmul.GatedMlpFunction.apply(inputs, cached, module.act_fn, *weights)  # type: ignore[no-any-return]
        if matmul.get_numba_kernels(gate.weight, inputs.shape[:-1].numel()):
            outputs = down.forward(up.forward(inputs).mul_(module.act_fn(gate.forward(inputs))))
        else:
            outputs, gate_output, up_output = matmul.compute_gated_mlp(inputs, module.act_fn, *weights)
            intermediates = [(0, gate_output, up_output)]
        if self._recorded is not None:  # clone, because the model may later modify the output in place
            self._recorded.append(MlpActivations(outputs.flatten(0, -2).clone(), intermediates))
        return outputs


def _is_gated_mlp(module: nn.Module, linear_layers: set[Any]) -> bool:
    """Return whether `module` consists of bias-free gate, up and down projections and a parameter-free activation."""
    children = dict(module.named_children())
    activation = children.pop("act_fn", None)
    # Any other numeric attribute may be a clamp or a multiplier, which a probe with small inputs would not detect.
    numeric_attributes = {name for name, value in vars(module).items() if type(value) in (int, float)}
    return (
        children.keys() == {"gate_proj", "up_proj", "down_proj"}
        and all(child in linear_layers and child.bias is None for child in children.values())
        and activation is not None
        and not list(activation.parameters())
        and numeric_attributes <= {"hidden_size", "intermediate_size"}
    )


def _get_rms_norm_epsilon(module: nn.Module) -> float | None:
    """Return the epsilon of an RMSNorm module, or None for any other module."""
    weight = getattr(module, "weight", None)
    if type(module).__name__.endswith("RMSNorm") and isinstance(weight, nn.Parameter) and weight.dim() == 1:
        return getattr(module, "variance_epsilon", getattr(module, "eps", None))
    return None


@torch.no_grad()
def _replace_forward_if_equivalent(
    module: nn.Module, replacement: Callable[[Tensor], Tensor], hidden_size: Any
) -> None:
    """Set `module.forward` to `replacement` if both give the same output on a random [1, 3, hidden_size] input."""
    if len(inspect.signature(module.forward).parameters) != 1:
        return
    inputs = torch.randn(1, 3, hidden_size, generator=torch.Generator().manual_seed(0))
    expected = module(inputs)
    if (replacement(inputs) - expected).abs().max() <= 1e-5 * expected.abs().max():
        module.forward = replacement


def _forward_rms_norm(module: Any, offset: float, epsilon: float, inputs: Tensor) -> Tensor:
    """Return the RMSNorm of `inputs`, [..., hidden_size], scaled by `module.weight + offset`."""
    scale = module.weight + offset if offset else module.weight
    norm = torch.linalg.vector_norm(inputs.detach(), dim=-1, keepdim=True)
    inverse_rms = norm.square_().div_(len(scale)).add_(epsilon).rsqrt_()
    if not torch.is_grad_enabled():
        return (inputs * inverse_rms).mul_(scale)  # type: ignore[no-any-return]
    outputs: Tensor = _RMSNorm.apply(inputs, inverse_rms, scale)
    matmul.attach_factors(outputs, inputs, inverse_rms, scale)
    return outputs


class _RMSNorm(Function):
    """Computes `inputs * inverse_rms * scale`. The gradient of `inputs` includes the term through `inverse_rms`."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, inverse_rms: Tensor, scale: Tensor) -> Tensor:
        ctx.save_for_backward(inputs, inverse_rms, scale)
        return (inputs * inverse_rms).mul_(scale)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, Tensor]:
        # LayerNorm has a fused backward kernel and RMSNorm has none. At mean 0 they differ by one term, added back.
        inputs, inverse_rms, scale = ctx.saved_tensors
        mean = torch.zeros(inverse_rms.shape)
        inverse_rms = inverse_rms.contiguous()
        input_gradient, scale_gradient, _ = torch.ops.aten.native_layer_norm_backward(
            gradient, inputs, scale.shape, mean, inverse_rms, scale, None, [True, True, False]
        )
        mean_correction = (gradient @ scale).unsqueeze(-1).mul_(inverse_rms).div_(len(scale))
        return input_gradient.add_(mean_correction), None, scale_gradient
