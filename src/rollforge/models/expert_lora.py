"""LoRA on the stacked weights of a mixture's experts, with separate factors for each expert.

Hooks give the experts module its merged weights for the duration of a call, so it runs any implementation unchanged.
"""

from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from rollforge.models.layer_hooks import replace_parameters


class ExpertLora:
    """The adapter of one experts module. Its factors are that module's `lora_A` and `lora_B`, by weight name.

    A is [experts, rank, in_features], and B is [experts, out_features, rank].
    """

    def __init__(
        self, module: Any, weight_names: list[str], rank: int, scale: float, generator: torch.Generator
    ) -> None:
        self.module = module
        self.weight_names = weight_names
        self.is_enabled = True
        self.caches_weights = False  # whether to retain the merged weights between calls without gradients
        self._scale = scale
        self._is_transposed = getattr(module, "is_transposed", False)
        self._merged_weights: dict[str, Tensor] = {}
        self._replacements = ExitStack()
        module.lora_A = nn.ParameterDict()
        module.lora_B = nn.ParameterDict()
        for name in weight_names:
            weight = module.get_parameter(name)
            expert_count, out_features, in_features = (weight.mT if self._is_transposed else weight).shape
            bound = in_features**-0.5  # as for a linear layer
            lora_a = torch.empty(expert_count, rank, in_features).uniform_(-bound, bound, generator=generator)
            module.lora_A[name] = nn.Parameter(lora_a)
            module.lora_B[name] = nn.Parameter(torch.zeros(expert_count, out_features, rank))
        module.register_forward_pre_hook(self._install_merged_weights)
        module.register_forward_hook(self._restore_base_weights, always_call=True)

    def merge_weight(self, weight: Tensor, lora_a: Tensor, lora_b: Tensor) -> Tensor:
        """Return `weight + scale * B @ A` for every expert, in the layout and dtype of `weight`."""
        left, right = (lora_a.mT, lora_b.mT) if self._is_transposed else (lora_b, lora_a)
        with torch.autocast(weight.device.type, enabled=False):
            return torch.baddbmm(weight, left.to(weight.dtype), right.to(weight.dtype), alpha=self._scale)

    def invalidate_weight_caches(self) -> None:
        """Drop the retained merged weights, after A and B have changed."""
        self._merged_weights.clear()

    def _install_merged_weights(self, module: Any, _inputs: object) -> None:
        if not self.is_enabled:
            return
        merged_weights = self._merged_weights if self.caches_weights and not torch.is_grad_enabled() else {}
        for name in self.weight_names:
            if name not in merged_weights:
                weight = getattr(module, name)
                merged_weights[name] = self.merge_weight(weight, module.lora_A[name], module.lora_B[name])
        replacements = {(module, name): weight for name, weight in merged_weights.items()}
        self._replacements.enter_context(replace_parameters(replacements))

    def _restore_base_weights(self, _module: nn.Module, _inputs: object, _output: object) -> None:
        self._replacements.close()


def get_peft_prefix(module_name: str, weight_names: list[str], weight_name: str) -> str:
    """Return the name of peft's layer for `weight_name`. peft wraps the module once for each of `weight_names`."""
    outer_wrapper_count = len(weight_names) - 1 - weight_names.index(weight_name)
    return module_name + ".base_layer" * outer_wrapper_count


def flatten_factors(lora_a: Tensor, lora_b: Tensor) -> tuple[Tensor, Tensor]:
    """Return the factors in peft's layout: [experts * rank, in_features] and [out_features, rank * experts]."""
    return lora_a.flatten(0, 1), lora_b.permute(1, 2, 0).flatten(1)


def unflatten_factors(lora_a: Tensor, lora_b: Tensor, expert_count: int) -> tuple[Tensor, Tensor]:
    """Invert `flatten_factors`."""
    return lora_a.unflatten(0, (expert_count, -1)), lora_b.unflatten(1, (-1, expert_count)).permute(2, 0, 1)
