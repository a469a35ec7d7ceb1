"""Shards a language model's weights, gradients and optimizer state across ranks with FSDP2.

FSDP2 is applied to a wrapper around each layer, not to the layer itself, so its hooks run only when a call goes through
the wrapper. This allows two modes:

- Gathered: the full weights are all-gathered once, and the model runs as on one device, with no communication. Ranks
may sample, or run different numbers of micro-batches. Gradients are reduce-scattered once, at the end of the step.
- By layer: each forward pass all-gathers one layer at a time, so a model of any size fits. All ranks must run the same
number of micro-batches.

With tensor or expert parallelism, a rank computes with a slice of some parameters, and FSDP2 shards each slice over the
ranks that compute with it. A layer then has one nested wrapper for each of those meshes.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

from rollforge.config.mesh import MeshShape
from rollforge.distributed.device import Device
from rollforge.distributed.process_group import ProcessGroupContext
from rollforge.models.layer_hooks import get_decoder_layers, wrap_layers
from rollforge.models.multimodal import get_vision_modules
from rollforge.models.parallel.layout import NO_SPLIT, ShardLayout, make_fsdp_mesh
from rollforge.models.parallel.model_parallel import ModelParallel
from rollforge.models.parallel.plan import plan_splits
from rollforge.models.placeholders import get_retained_values, keep_local_slice


class _FsdpUnit(nn.Module):
    """A wrapper that owns modules for FSDP2, and calls an arbitrary function under FSDP2's hooks."""

    def __init__(self, *modules: nn.Module) -> None:
        super().__init__()
        self.wrapped = nn.ModuleList(modules)

    def forward(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)


class FsdpState:
    """The FSDP2 units of one network, and whether its weights are currently gathered.

    Attributes:
        shards: Each parameter at rest, by name. It is a DTensor, unless no other rank holds a part of the same slice.
        layouts: The location of each shard in its full parameter. Replicated vision weights have none.
        parallel: The network's tensor, context and expert parallelism, if the mesh has any.
        has_spare_memory: Whether a CPU rank can afford the fragmentation of a heap that keeps freed memory.
    """

    def __init__(
        self,
        network: nn.Module,
        process_group: ProcessGroupContext,
        trains_by_layer: bool,
        mesh_shape: MeshShape | None = None,
        has_spare_memory: bool = False,
    ) -> None:
        """Move `network` to the device and shard it, one layer at a time. It may be memory-mapped, in any dtype."""
        self.network = network
        self.process_group = process_group
        self.trains_by_layer = trains_by_layer
        self.has_spare_memory = has_spare_memory
        self.mesh_shape = mesh_shape = mesh_shape or MeshShape(process_group.world_size)
        splits = plan_splits(network, mesh_shape)
        self.parallel = ModelParallel(network, process_group, mesh_shape) if mesh_shape.is_model_parallel else None
        vision_parameters = {parameter for module in get_vision_modules(network) for parameter in module.parameters()}
        for parameter in vision_parameters:
            process_group.device.move_parameter(parameter)
        self.layouts = {
            name: ShardLayout.create(parameter.shape, splits.get(name, NO_SPLIT), process_group, mesh_shape)
            for name, parameter in network.named_parameters()
            if parameter not in vision_parameters
        }
        self._source_shards = _find_source_shards(network, process_group.device)
        pending = {network.get_parameter(name): layout for name, layout in self.layouts.items()}
        self._layer_units = {layer: self._shard_module(layer, pending) for layer in get_decoder_layers(network)}
        inner_units = [unit for units in self._layer_units.values() for unit in units]
        # The root's parameters stay gathered after a forward pass, because the LM head is called separately.
        self._root_units = self._shard_module(network, pending, inner_units)
        self._units = [*self._root_units, *inner_units]
        self.is_gathered = False
        self.shards: dict[str, Any] = dict(network.named_parameters())
        names = {shard: name for name, shard in self.shards.items()}
        self._first_names = {name: names[shard] for name, shard in network.named_parameters(remove_duplicate=False)}
        with torch.no_grad():  # the first call tells FSDP2 which unit is the root
            self._root_units[0](lambda: None)
        self.reshard_weights()

    def _shard_module(
        self, module: nn.Module, pending: dict[nn.Parameter, ShardLayout], inner_units: list[Any] | None = None
    ) -> list[Any]:
        """Shard the parameters of `module` that are in `pending`, and return one unit per mesh, outermost first.

        With `inner_units`, the outermost unit is the root.
        """
        is_root = inner_units is not None
        parameters_by_count: defaultdict[int, set[nn.Parameter]] = defaultdict(set, {1: set()} if is_root else {})
        for parameter in module.parameters():
            if layout := pending.pop(parameter, None):
                keep_local_slice(parameter, layout)
                self.process_group.device.move_parameter(parameter)
                parameters_by_count[layout.split_group.size].add(parameter)
        units: list[Any] = []
        for split_count, parameters in sorted(parameters_by_count.items(), reverse=True):
            if split_count == 1 or split_count < self.mesh_shape.world_size:
                wrapper = _FsdpUnit(*(inner_units or ()), *units, module)
                units.insert(0, self._shard_unit(wrapper, parameters, split_count, reshard_after_forward=not is_root))
        return units

    def _shard_unit(
        self, wrapper: nn.Module, parameters: set[nn.Parameter], split_count: int, reshard_after_forward: bool
    ) -> Any:
        unit: Any = fully_shard(
            wrapper,
            mesh=make_fsdp_mesh(self.process_group, self.mesh_shape, split_count),
            reshard_after_forward=reshard_after_forward,
            ignored_params=set(wrapper.parameters()) - parameters,
        )
        unit.set_gradient_divide_factor(1.0)  # each rank's loss is already divided by the global count
        unit.set_force_sum_reduction_for_comms(True)
        return unit

    def gather_weights(self) -> None:
        """All-gather this rank's slices, which are the full weights without tensor or expert parallelism."""
        for unit in self._units:
            unit.unshard()
        self.is_gathered = True

    def run_forward(self, forward: Callable[[], Tensor]) -> Tensor:
        """Return `forward()`, all-gathering one layer at a time unless the weights are already gathered."""
        if self.is_gathered:
            return forward()
        # Each unit calls the next, and the last one calls the function.
        with wrap_layers({layer: partial(units[0], *units[1:]) for layer, units in self._layer_units.items() if units}):
            root, *inner_units = self._root_units
            return root(*inner_units, lambda: _copy_if_view(forward()))  # type: ignore[no-any-return]

    def prepare_for_training(self) -> None:
        """Reshard the weights if `trains_by_layer` is set, and otherwise all-gather them."""
        if self.trains_by_layer:
            self.reshard_weights()
        else:
            self.gather_weights()

    def begin_update(self) -> None:
        """Prepare for backward passes that add to the shards' gradients. In gathered mode, allocate zero gradients."""
        self._scale_gradients(self.mesh_shape.batch_group_size)  # `reduce_gradients` divides them again
        self.prepare_for_training()
        if self.trains_by_layer:
            return
        for name, parameter in self.network.named_parameters():
            if parameter is not self.shards[name]:  # the reduce-scatter needs every gradient on every rank
                parameter.grad = torch.zeros_like(parameter) if parameter.requires_grad else None

    def reduce_gradients(self) -> None:
        """Reduce-scatter the gradients into each shard's `.grad`, by running a dummy backward pass through the root."""
        self._root_units[0](
            torch.clone, torch.zeros((), device=self.process_group.device.torch_device, requires_grad=True)
        ).backward()
        self.reshard_weights()
        self._scale_gradients(1 / self.mesh_shape.batch_group_size)  # that many ranks computed each local loss

    def _scale_gradients(self, factor: float) -> None:
        gradients = [get_local_tensor(shard.grad) for shard in self.shards.values() if shard.grad is not None]
        if factor != 1 and gradients:
            torch._foreach_mul_(gradients, factor)

    def get_local_shard(self, name: str) -> Tensor:
        """Return the detached storage of this rank's shard of the parameter `name`."""
        return get_local_tensor(self.shards[name].detach())

    def gather_tensor(self, name: str, dtype: torch.dtype | None = None) -> Tensor:
        """Return the full parameter `name` on every rank, converted to `dtype`. All ranks must call this."""
        shard = self._source_shards[name] if name in self._source_shards else self.get_local_shard(name)
        shard = shard.to(self.process_group.device.torch_device, dtype)
        return self.layouts[name].gather_shards(shard) if name in self.layouts else shard

    def iter_state_dicts(self) -> Iterator[dict[str, Tensor]]:
        """Yield the full state dict in parts: all that is outside the decoder layers, and then each layer.

        All ranks must exhaust the iterator.
        """
        tensors = get_named_tensors(self.network)
        prefixes = tuple(f"{name}." for name, module in self.network.named_modules() if module in self._layer_units)
        outer_names = [name for name in tensors if not name.startswith(prefixes)]
        for names in (outer_names, *([name for name in tensors if name.startswith(prefix)] for prefix in prefixes)):
            gather_once = cache(self.gather_tensor)  # tied weights remain one tensor
            yield {
                name: gather_once(self._first_names[name]) if name in self._first_names else tensors[name]
                for name in names
            }

    def gather_trainable_tensors(self) -> dict[str, Tensor]:
        """Return the full trainable parameters under all their names. All ranks must call this."""
        tensors = {name: self.gather_tensor(name) for name, shard in self.shards.items() if shard.requires_grad}
        return {name: tensors[first_name] for name, first_name in self._first_names.items() if first_name in tensors}

    def reshard_weights(self) -> None:
        """Free the gathered weights, and keep only this rank's shards."""
        for unit in self._units:
            unit.reshard()
        self.is_gathered = False


def _find_source_shards(network: nn.Module, device: Device) -> dict[str, Tensor]:
    """Return the shards of the placeholders that `device` will round, if `network` is trained and so exported."""
    if not any(parameter.requires_grad for parameter in network.parameters()):
        return {}
    return {
        name: retained.local_shard
        for name, parameter in network.named_parameters()
        if (retained := get_retained_values(parameter)) and device.will_round(parameter)
    }


def get_local_tensor(tensor: Tensor) -> Tensor:
    """Return this rank's part of a DTensor, or else `tensor` itself."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def _copy_if_view(tensor: Tensor) -> Tensor:
    """Return `tensor`, or a copy if it is a view, on which FSDP2 cannot register its backward hook safely."""
    return tensor if tensor._base is None else tensor.clone()


def get_named_tensors(network: nn.Module) -> dict[str, Tensor]:
    """Return the parameters and persistent buffers by name. `state_dict()` would make FSDP2 reshard the weights."""
    tensors: dict[str, Tensor] = dict(network.named_parameters(remove_duplicate=False))
    for prefix, module in network.named_modules():
        buffers = module.named_buffers(prefix, recurse=False)
        tensors |= {
            name: buffer
            for name, buffer in buffers
            if name.rpartition(".")[2] not in module._non_persistent_buffers_set
        }
    return tensors
