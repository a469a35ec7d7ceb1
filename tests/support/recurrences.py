"""The recurrences of Gated DeltaNet and Mamba-2, one token at a time in float64, as a reference for the kernels."""

import torch
from torch import nn
from torch.nn.functional import conv1d, normalize, silu

from rollforge.models.recurrent.decode_recurrence import StateBatch
from rollforge.models.recurrent.layers import ScanShape, find_recurrent_layers
from rollforge.models.recurrent.metadata import ScanInputs
from rollforge.models.recurrent.state_cache import StateCache
from support.kernels import assert_close_in_norm


def slow_down_decays(network):
    """Return `network` with a long memory. Its initial decay is so fast that a wrong state would hardly matter."""
    for layer in find_recurrent_layers(network):
        if hasattr(layer, "A_log"):
            layer.A_log.data -= 5
    return network


def make_scan_inputs(token_count, shape, device="cpu", dtype=torch.float32):
    """Return random inputs with a slow decay. The queries, keys and values are views of one tensor, as in a layer."""
    widths = [shape.key_heads * shape.key_dim] * 2 + [shape.value_heads * shape.value_dim]
    query, key, value = torch.randn(token_count, sum(widths), device=device).to(dtype).split(widths, 1)
    return ScanInputs(
        query.unflatten(1, (shape.key_heads, -1)),
        key.unflatten(1, (shape.key_heads, -1)),
        value.unflatten(1, (shape.value_heads, -1)),
        log_decay=-torch.rand(token_count, shape.value_heads, device=device) / 10,
        write_strength=torch.rand(token_count, shape.value_heads, device=device),
        uses_delta_rule=shape.uses_delta_rule,
    )


def scan_token_by_token(inputs, state):
    """Return the outputs and the final state of one sequence. `state` is [value_heads, key_dim, value_dim], or 0."""
    queries, keys, values, log_decays, strengths = (tensor.double() for tensor in inputs.tensors)
    queries, keys = (tensor.repeat_interleave(values.shape[1] // keys.shape[1], 1) for tensor in (queries, keys))
    if inputs.uses_delta_rule:
        queries = normalize(queries, dim=-1) / queries.shape[-1] ** 0.5
        keys = normalize(keys, dim=-1)
    outputs = []
    for query, key, value, log_decay, strength in zip(queries, keys, values, log_decays, strengths, strict=True):
        state = log_decay.exp()[:, None, None] * state
        update = value - (key[:, :, None] * state).sum(1) if inputs.uses_delta_rule else value
        state = state + key[:, :, None] * (strength[:, None] * update)[:, None]
        outputs.append((query[:, :, None] * state).sum(1))
    return torch.stack(outputs), state


def assert_decode_step_matches(make_recurrence, uses_delta_rule, device, dtype):
    """Assert the outputs and states of a step in which one row updates its slot, and another keeps its old slot."""
    source_slots = [3, 1]
    target_slots = [3, 2]
    convolution = nn.Conv1d(520, 520, 4 if uses_delta_rule else 3, groups=520, bias=not uses_delta_rule).to(device)
    layer = nn.Identity()
    shape = ScanShape(2, 4, 100, 40, uses_delta_rule)
    cache = StateCache({convolution: (convolution.kernel_size[0] - 1, 520), layer: (4, 100, 40)}, device)
    cache.grow(4)
    expected_windows, expected_states = (cache.get_layer(key).normal_().double() for key in (convolution, layer))
    channels = torch.randn(2, 600, device=device).to(dtype)[:, :520]
    inputs = make_scan_inputs(2, shape, device, dtype)
    batch = StateBatch(cache, torch.tensor(source_slots, device=device), torch.tensor(target_slots, device=device))
    with torch.inference_mode():
        recurrence = make_recurrence(batch)
        convolved = recurrence.compute_convolution(convolution, channels, apply_silu=uses_delta_rule)
        outputs = recurrence.compute_scan(layer, inputs)

    convolution.double()
    for row, (source, target) in enumerate(zip(source_slots, target_slots, strict=True)):
        window = torch.cat([expected_windows[source], channels[row, None]])
        expected = conv1d(window.T, convolution.weight, convolution.bias, groups=520)[:, 0]
        assert_close_in_norm(convolved[row], silu(expected) if uses_delta_rule else expected, dtype)
        expected_windows[target] = window[1:]
        token = ScanInputs(*(tensor[row, None] for tensor in inputs.tensors), uses_delta_rule)
        expected, expected_states[target] = scan_token_by_token(token, expected_states[source])
        assert_close_in_norm(outputs[row], expected[0], dtype)
    assert_close_in_norm(cache.get_layer(convolution), expected_windows, torch.float32)
    assert_close_in_norm(cache.get_layer(layer), expected_states, torch.float32)
