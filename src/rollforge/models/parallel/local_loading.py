"""Keeps only one rank's shard of each weight that is computed while a model loads, and is therefore not memory-mapped.

transformers stacks the experts that a checkpoint stores separately, and merging an adapter changes most other matrices.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

from torch import nn

from rollforge.config.mesh import MeshShape
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.errors import InputError
from rollforge.models.adapter_files import merge_adapter_directory
from rollforge.models.layer_hooks import get_decoder_layers, is_expert_module
from rollforge.models.parallel.layout import NO_SPLIT, ShardLayout
from rollforge.models.parallel.plan import Split, plan_splits
from rollforge.models.placeholders import convert_to_placeholder, expand_placeholder, get_retained_values
from rollforge.runs.adapter_paths import read_adapter_metadata


def keep_local_experts(world: ProcessGroupContext, mesh_shape: MeshShape) -> AbstractContextManager[object]:
    """Return a context in which loaded expert weights become placeholders. All ranks must load the same model."""

    def convert_expert_weight(module: nn.Module, _name: str, parameter: nn.Parameter | None) -> None:
        if parameter is None or parameter.is_meta or parameter.dim() != 3 or not is_expert_module(module):
            return
        if not get_retained_values(parameter):  # a placeholder may be registered again
            layout = ShardLayout.create(parameter.shape, Split(0, mesh_shape.expert), world, mesh_shape)
            convert_to_placeholder(parameter, layout)

    return nn.modules.module.register_module_parameter_registration_hook(convert_expert_weight)


def merge_adapter_into_shards(network: Any, source: str, world: ProcessGroupContext, mesh_shape: MeshShape) -> None:
    """Merge the adapter in `source`, and convert each decoder weight to a placeholder as soon as it is merged."""
    if quantization := read_adapter_metadata(source).get("quantization"):
        raise InputError(
            f"The adapter '{source}' was trained on {quantization} weights, which several learners cannot load. "
            "Use the model/ directory of its run, or merge the adapter with rollforge export."
        )
    splits = plan_splits(network, mesh_shape)
    decoder_parameters = set(nn.ModuleList(get_decoder_layers(network)).parameters())
    layouts = {
        parameter: ShardLayout.create(parameter.shape, splits.get(name, NO_SPLIT), world, mesh_shape)
        for name, parameter in network.named_parameters()
        if parameter in decoder_parameters and parameter.dim() > 1
    }

    @contextmanager
    def expand_weights(module: nn.Module) -> Iterator[None]:
        parameters = [parameter for parameter in module.parameters(recurse=False) if parameter in layouts]
        for parameter in parameters:
            expand_placeholder(parameter)
        yield
        for parameter in parameters:
            convert_to_placeholder(parameter, layouts[parameter])

    merge_adapter_directory(network, source, expand_weights)
