"""Decides which parameters a mesh splits, from the model's own transformers plan. It needs no weights."""

import re
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from rollforge.config.mesh import MeshShape
from rollforge.errors import InputError
from rollforge.models.layer_hooks import is_expert_module
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.recurrent.layers import find_recurrent_layers

# These name layers that stay whole inside a split block. Their partial gradients are summed like any others.
_REPLICATED_STYLES = {"replicated_with_grad_allreduce", "mla_kv_a_proj"}
_SPLIT_DIMS = {"colwise": 0, "rowwise": 1}  # of a linear layer's weight


@dataclass(frozen=True)
class Split:
    """A parameter's division along `dim` over `count` consecutive ranks."""

    dim: int
    count: int


def plan_splits(network: Any, mesh_shape: MeshShape) -> dict[str, Split]:
    """Return the split of each parameter that has one, by name. Raise InputError if the model cannot take the mesh."""
    if mesh_shape.context > 1 and find_recurrent_layers(network):
        raise InputError(
            f"context_parallel is {mesh_shape.context}, but the model has recurrent or convolutional layers, which "
            "need all tokens on one rank."
        )
    _require_divisible_heads(network.config.get_text_config(), mesh_shape)
    splits: dict[Tensor, Split] = {}
    if mesh_shape.tensor > 1:
        splits |= _plan_tensor_splits(network, mesh_shape.tensor)
    if mesh_shape.expert > 1:
        splits |= _plan_expert_splits(network, mesh_shape.expert)
    return {name: splits[parameter] for name, parameter in network.named_parameters() if parameter in splits}


def find_expert_modules(network: Any) -> list[Any]:
    """Return the modules of the text decoder that hold a layer's experts."""
    return [module for module in get_text_backbone(network).modules() if is_expert_module(module)]


def find_split_linear_layers(network: Any) -> dict[Any, int]:
    """Return the linear and LoRA layers that tensor parallelism splits, each with the dimension of its weight.

    A block, such as an attention layer or an MLP, is split only if its plan consists of column-wise layers that feed
    row-wise ones. Any other block stays whole.
    """
    backbone = get_text_backbone(network)
    styles = network.config.get_text_config().base_model_tp_plan or {}
    blocks = defaultdict[str, dict[Any, str]](dict)
    for name, member in (*backbone.named_modules(), *backbone.named_parameters()):
        style = styles.get(re.sub(r"\.\d+(?=\.|$)", ".*", name))
        if style and style not in _REPLICATED_STYLES:
            blocks[name.rpartition(".")[0]][member] = style
    return {
        layer: _SPLIT_DIMS[style]
        for block in blocks.values()
        if set(block.values()) == _SPLIT_DIMS.keys()
        and all(type(_get_base_layer(layer)) is nn.Linear for layer in block)
        for layer, style in block.items()
    }


def has_plain_vocabulary(network: Any) -> bool:
    """Return whether the embedding and any LM head of `network` are tables that can be split by token id."""
    head = network.get_output_embeddings()
    return isinstance(network.get_input_embeddings(), nn.Embedding) and (head is None or type(head) is nn.Linear)


def _get_base_layer(layer: Any) -> Any:
    return getattr(layer, "base_layer", layer)


def _require_divisible_heads(config: Any, mesh_shape: MeshShape) -> None:
    if mesh_shape.batch_group_size == 1:
        return
    head_count = getattr(config, "num_attention_heads", None)
    kv_head_count = getattr(config, "num_key_value_heads", None)
    if kv_head_count and kv_head_count % mesh_shape.tensor:  # the stricter condition on tensor_parallel
        raise InputError(
            f"tensor_parallel is {mesh_shape.tensor}, but should divide the model's {kv_head_count} key-value heads."
        )
    if not head_count or head_count % mesh_shape.batch_group_size:
        raise InputError(
            f"tensor_parallel * context_parallel is {mesh_shape.batch_group_size}, but should divide the model's "
            f"{head_count or 0} attention heads."
        )


def _plan_tensor_splits(network: Any, count: int) -> dict[Tensor, Split]:
    layers = find_split_linear_layers(network)
    if not layers or not has_plain_vocabulary(network):
        raise InputError(
            f"tensor_parallel is {count}, but transformers has no plan that splits the layers of a "
            f"{network.config.model_type} model by heads and features. Use context_parallel or expert_parallel."
        )
    dims: dict[Tensor, int] = {}
    for layer, dim in layers.items():
        base_layer = _get_base_layer(layer)
        dims[base_layer.weight] = dim
        if dim == 0 and base_layer.bias is not None:
            dims[base_layer.bias] = 0
        if base_layer is not layer:  # only the LoRA factor that faces the split features is split
            dims |= dict.fromkeys((layer.lora_A if dim else layer.lora_B).parameters(), dim)
    for module in filter(None, (network.get_input_embeddings(), network.get_output_embeddings())):
        dims |= dict.fromkeys(module.parameters(), 0)
    return {parameter: Split(dim, count) for parameter, dim in dims.items()}


def _plan_expert_splits(network: Any, count: int) -> dict[Tensor, Split]:
    splits = {}
    for module in find_expert_modules(network):
        if module.num_experts % count:
            raise InputError(f"expert_parallel is {count}, but should divide the model's {module.num_experts} experts.")
        for name, parameter in module.named_parameters():
            if len(parameter) != module.num_experts:
                raise InputError(f"expert_parallel is {count}, but the experts' {name} does not have one row each.")
            splits[parameter] = Split(0, count)
    return splits
