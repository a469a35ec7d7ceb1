"""Yields the full tensors that a sampler needs, a few at a time. With a sharded model, all ranks must iterate."""

import re
from collections.abc import Iterable, Iterator
from itertools import groupby

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion

from rollforge.models.language_model import LanguageModel
from rollforge.models.lora import get_lora_factors

type TypedTensor = tuple[str, Tensor, torch.dtype]  # a name, its values, and the dtype in which they are sent


class PolicyTensors:
    """The tensors of `model`, with matrices in the serving dtype. Vectors and LoRA's factors stay in float32."""

    def __init__(self, model: LanguageModel) -> None:
        self._model = model
        network = model.network
        self._parameters: dict[str, Tensor] = (
            model.sharding.shards if model.sharding else dict(network.named_parameters())
        )
        first_names = {parameter: name for name, parameter in network.named_parameters()}
        self._tied_names: dict[str, str] = {
            name: first_names[parameter]
            for name, parameter in network.named_parameters(remove_duplicate=False)
            if name != first_names[parameter]
        }
        self.has_frozen_parameters = not all(parameter.requires_grad for parameter in self._parameters.values())

    def iter_trained_parameters(self, dtype: torch.dtype) -> Iterator[TypedTensor]:
        """Yield the parameters that training changes, under their names in the network."""
        for name, parameter in self._parameters.items():
            if parameter.requires_grad:
                sent_dtype = _choose_dtype(name, parameter, dtype)
                yield name, self.gather_parameter(name, sent_dtype), sent_dtype

    def iter_checkpoint_tensors(self, dtype: torch.dtype) -> Iterator[TypedTensor]:
        """Yield every tensor with any adapter merged, under its name and in its layout in the source's files."""
        from rollforge.models.fsdp import get_named_tensors  # which imports FSDP2

        adapter = self._model.adapter
        for _, names in groupby(self._parameters, _get_layer_prefix):
            tensors = {
                name: self.gather_parameter(
                    name, None if adapter else _choose_dtype(name, self._parameters[name], dtype)
                )
                for name in names
            }
            yield from self._convert_to_checkpoint(adapter.merge_state_dict(tensors) if adapter else tensors, dtype)
        named_tensors = get_named_tensors(self._model.network)
        buffer_names = named_tensors.keys() - self._parameters.keys() - self._tied_names.keys()
        buffers = {name: named_tensors[name] for name in sorted(buffer_names)}
        yield from self._convert_to_checkpoint(buffers, torch.float32)

    def iter_low_rank_updates(self) -> Iterator[tuple[str, Tensor, Tensor]]:
        """Yield the name of each adapted layer, and two factors whose product is the change in its weight."""
        assert self._model.adapter
        for layer, name in self._model.adapter.layers.items():
            lora_a, lora_b = (self.gather_parameter(f"{name}.lora_{letter}.default.weight") for letter in "AB")
            lora_b = lora_b * get_lora_factors(layer)[2]
            yield (name, lora_a.T, lora_b.T) if layer.fan_in_fan_out else (name, lora_b, lora_a)

    def find_adapted_checkpoint_names(self) -> dict[str, str] | None:
        """Return the checkpoint's weight for each adapted layer, or None unless the adapter is only such layers."""
        adapter = self._model.adapter
        trained_count = sum(parameter.requires_grad for parameter in self._parameters.values())
        if not adapter or trained_count != 2 * len(adapter.layers):
            return None
        renamed = self._find_checkpoint_names(f"{name}.weight" for name in adapter.layers.values())
        if len(renamed) < len(adapter.layers):
            return None
        return {name.removesuffix(".weight"): checkpoint_name for name, checkpoint_name in renamed.items()}

    def find_checkpoint_aliases(self) -> dict[str, str]:
        """Return the checkpoint name of each tied tensor, mapped to that of the tensor which is yielded."""
        renamed = self._find_checkpoint_names({*self._tied_names, *self._tied_names.values()})
        return {renamed[alias]: renamed[name] for alias, name in self._tied_names.items()}

    def gather_parameter(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Return the full parameter `name`. A sharded one is converted to `dtype` first, to shrink the all-gather."""
        if self._model.sharding:
            return self._model.sharding.gather_tensor(name, dtype)
        return self._parameters[name].detach()

    def _convert_to_checkpoint(self, tensors: dict[str, Tensor], dtype: torch.dtype) -> Iterator[TypedTensor]:
        for name, tensor in revert_weight_conversion(self._model.network, tensors).items():
            yield name, tensor, _choose_dtype(name, tensor, dtype)

    def _find_checkpoint_names(self, names: Iterable[str]) -> dict[str, str]:
        """Return the checkpoint name of each of the matrices `names` that transformers only renames when it loads."""
        renamed = {}
        for name in names:
            placeholder = torch.empty(1, 1, device="meta")
            try:
                converted = revert_weight_conversion(self._model.network, {name: placeholder})
            except (RuntimeError, ValueError, LookupError):  # the conversion splits it, or joins it with another
                continue
            for new_name, tensor in converted.items():
                if tensor is placeholder:
                    renamed[name] = new_name
        return renamed


def _choose_dtype(name: str, tensor: Tensor, serving_dtype: torch.dtype) -> torch.dtype:
    if not tensor.is_floating_point():
        return tensor.dtype
    is_matrix = tensor.numel() > max(tensor.shape, default=1)
    return serving_dtype if is_matrix and ".lora_" not in name else torch.float32


def _get_layer_prefix(name: str) -> str:
    """Return `name` up to its first index, such as model.layers.3, or else the name of its module."""
    match = re.match(r".*?\.\d+(?=\.)", name)
    return match[0] if match else name.rpartition(".")[0].partition(".lora_")[0].removesuffix(".base_layer")
