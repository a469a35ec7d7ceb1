"""Forward methods that make a network's own modules read cached compute weights, instead of casting in every call."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.autograd import Function

from rollforge.models.backends.cuda.weights import ComputeWeights, LinearWeight
from rollforge.models.layer_hooks import replace_parameters

type Forwards = dict[nn.Module, Callable[..., Any]]


def make_cached_forwards(modules: Iterable[Any], weights: ComputeWeights) -> Forwards:
    """Return a replacement `forward` for each linear layer, LoRA layer and group of experts among `modules`."""
    lora_layers = weights.adapter.layers if weights.adapter else {}
    lora_submodules = {submodule for layer in lora_layers for submodule in layer.modules()}
    forwards: Forwards = {}
    for module in modules:
        if module in lora_layers:
            is_linear = type(module.base_layer) is nn.Linear
        elif module in lora_submodules:
            continue
        else:
            is_linear = type(module) is nn.Linear
        if is_linear:
            forwards[module] = partial(_forward_linear, weights, weights.make_linear_weight(module))
        elif type(module).__name__.endswith(("Experts", "Conv1D")) and not hasattr(module, "lora_A"):
            copies = {
                name: weights.concatenate_parameters([parameter], weights.dtype)
                for name, parameter in module.named_parameters(recurse=False)
                if parameter.dim() > 1 and parameter.dtype != weights.dtype
            }
            if copies:
                forwards[module] = partial(_forward_with_copies, module, module.forward, copies)
    return forwards


def _forward_linear(weights: ComputeWeights, weight: LinearWeight, inputs: Tensor) -> Tensor:
    weights.refresh_copies()  # the LM head also runs without the backbone
    gradient_anchor = weights.gradient_anchor if weight.requires_grad else None
    rows = inputs.reshape(-1, inputs.shape[-1]).to(weights.dtype)
    outputs: Tensor = _Linear.apply(gradient_anchor, rows, weight)
    return outputs.view(*inputs.shape[:-1], outputs.shape[-1])


def _forward_with_copies(
    module: nn.Module, forward: Callable[..., Any], copies: dict[str, Tensor], *arguments: Any, **keywords: Any
) -> Any:
    """Call `forward` while the parameters of `module` that `copies` names are replaced by those copies."""
    casts = {(module, name): _CachedCast.apply(getattr(module, name), copy) for name, copy in copies.items()}
    with replace_parameters(casts):
        return forward(*arguments, **keywords)


class _Linear(Function):
    """Applies a `LinearWeight` to `inputs`, [tokens, in_features]."""

    @staticmethod
    def forward(ctx: Any, _gradient_anchor: Tensor | None, inputs: Tensor, weight: LinearWeight) -> Tensor:
        ctx.weight = weight
        ctx.save_for_backward(inputs if weight.requires_grad else None)
        return weight.compute_outputs(inputs)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor, None]:
        return None, ctx.weight.backpropagate(gradient, *ctx.saved_tensors), None


class _CachedCast(Function):
    """Returns `copy`, which equals `parameter` in the compute dtype, and passes the gradient to `parameter`."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor, copy: Tensor) -> Tensor:
        return copy.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient.float(), None
