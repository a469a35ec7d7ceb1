"""Forward methods that make the recurrent layers of a transformers model call a `RecurrentMetadata`.

They use the layers' own submodules, so adapters and backends apply as usual. A layer is recognized by its class name,
and `packing_check` then verifies the result. The metadata reaches a layer in place of its padding mask, so a layer that
is recomputed during the backward pass still has it.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus
from torch.utils.checkpoint import checkpoint

from rollforge.models.attention import has_attention_metadata
from rollforge.models.layer_hooks import get_decoder_layers
from rollforge.models.recurrent.metadata import RecurrentMetadata, ScanInputs, get_recurrent_metadata

type StateShapes = dict[nn.Module, tuple[int, ...]]  # of one sequence, per convolution and per scan

# The names in `config.layer_types` of the layers that these models have besides attention.
HYBRID_LAYER_TYPES = {"linear_attention", "mamba", "conv", "mlp", "moe"}


@dataclass(frozen=True, slots=True)
class ScanShape:
    """The sizes of a layer's `ScanInputs`."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    uses_delta_rule: bool


class _MetadataMask:
    """The object that a recurrent layer receives as its `attention_mask`."""

    def __init__(self, metadata: RecurrentMetadata) -> None:
        self.metadata = metadata


def install_recurrent_layers(network: nn.Module) -> None:
    """Make the recurrent layers of `network` use the current `RecurrentMetadata` in packed forward passes."""
    for decoder_layer in get_decoder_layers(network):
        for layer in find_recurrent_layers(decoder_layer):
            layer.forward = partial(_dispatch_forward, layer)
            decoder_layer.register_forward_pre_hook(_pass_metadata, with_kwargs=True)


def find_recurrent_layers(network: nn.Module) -> list[Any]:
    """Return the supported recurrent layers of `network`."""
    return [module for module in network.modules() if type(module).__name__ in _FORWARDS]


def get_scan_shape(layer: Any) -> ScanShape | None:
    """Return the sizes of the scan of a recurrent `layer`, or None if it has only a convolution."""
    forward = _FORWARDS[type(layer).__name__]
    if forward is _forward_gated_delta_net:
        return ScanShape(layer.num_k_heads, layer.num_v_heads, layer.head_k_dim, layer.head_v_dim, uses_delta_rule=True)
    if forward is _forward_mamba2:
        return ScanShape(layer.n_groups, layer.num_heads, layer.ssm_state_size, layer.head_dim, uses_delta_rule=False)
    return None


def get_state_shapes(network: nn.Module) -> StateShapes:
    """Return the shapes of a sequence's float32 states. A convolution's state is its latest inputs, oldest first."""
    shapes: StateShapes = {}
    for layer in find_recurrent_layers(network):
        scan_shape = get_scan_shape(layer)
        convolution = layer.conv1d if scan_shape else layer.conv
        shapes[convolution] = (convolution.kernel_size[0] - 1, convolution.in_channels)
        if scan_shape:
            shapes[layer] = (scan_shape.value_heads, scan_shape.key_dim, scan_shape.value_dim)
    return shapes


def count_state_bytes(shapes: StateShapes) -> int:
    """Return the memory of one sequence's states."""
    return torch.float32.itemsize * sum(map(math.prod, shapes.values()))


def _pass_metadata(
    _decoder_layer: nn.Module, arguments: tuple[Any, ...], keywords: dict[str, Any]
) -> tuple[tuple[Any, ...], dict[str, Any]] | None:
    if not has_attention_metadata():
        return None
    return arguments, keywords | {"attention_mask": _MetadataMask(get_recurrent_metadata())}


def _dispatch_forward(layer: Any, hidden_states: Tensor, *arguments: Any, **keywords: Any) -> Any:
    """Return the output of `layer` for `hidden_states`, both [1, tokens, hidden_size] in a packed forward pass."""
    mask = keywords.get("attention_mask")
    if not isinstance(mask, _MetadataMask):
        return type(layer).forward(layer, hidden_states, *arguments, **keywords)
    return _FORWARDS[type(layer).__name__](layer, hidden_states.squeeze(0), mask.metadata).unsqueeze(0)


def _run_with_recomputation(function: Callable[..., Tensor], *inputs: Any) -> Tensor:
    """Return `function(*inputs)`, and retain only `inputs` for the backward pass.

    Between a layer's projections, the intermediate tensors are several times as large as those, and cheap to compute.
    """
    if not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)


def _forward_gated_delta_net(layer: Any, hidden_states: Tensor, metadata: RecurrentMetadata) -> Tensor:
    if hasattr(layer, "in_proj_qkvz"):  # Qwen3-Next interleaves the projections by key head
        *heads, gate, strength_logits, time_steps = layer.fix_query_key_value_ordering(
            layer.in_proj_qkvz(hidden_states)[None], layer.in_proj_ba(hidden_states)[None]
        )
        query_key_value = torch.cat([tensor.flatten(2) for tensor in heads], -1)
        projections = [tensor.squeeze(0) for tensor in (query_key_value, gate, strength_logits, time_steps)]
    else:
        linear_layers = (layer.in_proj_qkv, layer.in_proj_z, layer.in_proj_b, layer.in_proj_a)
        projections = [linear_layer(hidden_states) for linear_layer in linear_layers]
    outputs = _run_with_recomputation(_mix_gated_delta_net, layer, metadata, *projections)
    return layer.out_proj(outputs)  # type: ignore[no-any-return]


def _mix_gated_delta_net(
    layer: Any,
    metadata: RecurrentMetadata,
    query_key_value: Tensor,
    gate: Tensor,
    strength_logits: Tensor,
    time_steps: Tensor,
) -> Tensor:
    convolved = metadata.compute_convolution(layer.conv1d, query_key_value, apply_silu=True)
    query, key, value = convolved.split([layer.key_dim, layer.key_dim, layer.value_dim], -1)
    inputs = ScanInputs(
        query=query.unflatten(1, (-1, layer.head_k_dim)),
        key=key.unflatten(1, (-1, layer.head_k_dim)),
        value=value.unflatten(1, (-1, layer.head_v_dim)),
        log_decay=-layer.A_log.float().exp() * softplus(time_steps.float() + layer.dt_bias),
        write_strength=strength_logits.float().sigmoid(),
        uses_delta_rule=True,
    )
    outputs = metadata.compute_scan(layer, inputs).flatten(0, 1)
    return layer.norm(outputs, gate.reshape(outputs.shape)).view(len(gate), -1)  # type: ignore[no-any-return]


def _forward_mamba2(layer: Any, hidden_states: Tensor, metadata: RecurrentMetadata) -> Tensor:
    outputs = _run_with_recomputation(_mix_mamba2, layer, metadata, layer.in_proj(hidden_states))
    return layer.out_proj(outputs.to(hidden_states.dtype))  # type: ignore[no-any-return]


def _mix_mamba2(layer: Any, metadata: RecurrentMetadata, projections: Tensor) -> Tensor:
    """Run Mamba-2 as linear attention: `C` is the query, `B` the key, and `x` the value."""
    gate, value_key_query, time_steps = projections.split(
        [layer.intermediate_size, layer.conv_dim, layer.num_heads], -1
    )
    convolved = metadata.compute_convolution(layer.conv1d, value_key_query, apply_silu=True)
    key_width = layer.n_groups * layer.ssm_state_size
    value, key, query = convolved.split([layer.intermediate_size, key_width, key_width], -1)
    time_steps = softplus(time_steps.float() + layer.dt_bias).clamp(*layer.time_step_limit)
    inputs = ScanInputs(
        query=query.unflatten(1, (layer.n_groups, -1)),
        key=key.unflatten(1, (layer.n_groups, -1)),
        value=value.unflatten(1, (layer.num_heads, -1)),
        log_decay=-layer.A_log.float().exp() * time_steps,
        write_strength=time_steps,
        uses_delta_rule=False,
    )
    outputs = metadata.compute_scan(layer, inputs) + layer.D[:, None] * inputs.value
    return layer.norm(outputs.flatten(1), gate)  # type: ignore[no-any-return]


def _forward_short_convolution(layer: Any, hidden_states: Tensor, metadata: RecurrentMetadata) -> Tensor:
    outputs = _run_with_recomputation(_mix_short_convolution, layer, metadata, layer.in_proj(hidden_states))
    return layer.out_proj(outputs)  # type: ignore[no-any-return]


def _mix_short_convolution(layer: Any, metadata: RecurrentMetadata, projections: Tensor) -> Tensor:
    input_gate, output_gate, inputs = projections.chunk(3, -1)
    return output_gate * metadata.compute_convolution(layer.conv, input_gate * inputs, apply_silu=False)


_FORWARDS: dict[str, Callable[[Any, Tensor, RecurrentMetadata], Tensor]] = {
    "Qwen3_5GatedDeltaNet": _forward_gated_delta_net,
    "Qwen3_5MoeGatedDeltaNet": _forward_gated_delta_net,
    "Qwen3NextGatedDeltaNet": _forward_gated_delta_net,
    "NemotronHMamba2Mixer": _forward_mamba2,
    "BambaMixer": _forward_mamba2,
    "GraniteMoeHybridMambaLayer": _forward_mamba2,
    "Lfm2ShortConv": _forward_short_convolution,
    "Lfm2MoeShortConv": _forward_short_convolution,
}
