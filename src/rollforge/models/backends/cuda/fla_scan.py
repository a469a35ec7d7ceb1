"""Scans through the chunked kernels of flash-linear-attention, if it is installed and passes a start-up check."""

import math
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import accumulate

import numpy as np
import torch
from torch import Tensor

from rollforge.distributed.transfers import upload_array
from rollforge.models.language_model import LanguageModel
from rollforge.models.packing import Indices
from rollforge.models.recurrent.chunked_scan import PADDING_TOKEN, ChunkedScan, SegmentScanPlanner
from rollforge.models.recurrent.layers import ScanShape, find_recurrent_layers, get_scan_shape
from rollforge.models.recurrent.metadata import ScanInputs
from rollforge.utils.log import log_info, log_warning

_PROBE_SEGMENT_LENGTHS = (150, 64, 3)  # several chunks, exactly one, and part of one
# The relative error of a result or a gradient. A wrong layout, scale or state gives an error near 1.
_PROBE_TOLERANCE = 0.1


class FlaScan:
    """A `SegmentScan` whose rows are the segments, concatenated. Queries, keys and values must have a 16-bit dtype."""

    def __init__(self, segments: Sequence[Indices], device: torch.device) -> None:
        self.token_indices = np.concatenate(segments)
        offsets = np.cumsum([0, *map(len, segments)])
        # With the copy on the host, the library plans its chunks without waiting for the device.
        self._offsets = {"cu_seqlens": upload_array(offsets, device), "cu_seqlens_cpu": torch.from_numpy(offsets)}

    def scan_segments(
        self, inputs: ScanInputs, initial_states: Tensor | None, returns_states: bool
    ) -> tuple[Tensor, Tensor | None]:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule
        from fla.ops.simple_gla import chunk_simple_gla

        query, key, value, log_decay, strength = (tensor[None] for tensor in inputs.tensors)
        options = {"initial_state": initial_states, "output_final_state": returns_states, **self._offsets}
        if inputs.uses_delta_rule:
            outputs, states = chunk_gated_delta_rule(
                query, key, value, g=log_decay, beta=strength.to(value.dtype), use_qk_l2norm_in_kernel=True, **options
            )
        else:
            query, key = (tensor.repeat_interleave(value.shape[2] // key.shape[2], 2) for tensor in (query, key))
            value = (value * strength[..., None]).to(value.dtype)
            outputs, states = chunk_simple_gla(query, key, value, g=log_decay, scale=1.0, **options)
        return outputs.squeeze(0), states


def select_segment_scan(model: LanguageModel) -> SegmentScanPlanner:
    """Return `FlaScan` if it reproduces `ChunkedScan` in the shapes of the layers of `model`, or else `ChunkedScan`."""
    shapes = {shape for layer in find_recurrent_layers(model.network) if (shape := get_scan_shape(layer))}
    if not shapes or model.device.precision == "float32":  # the library multiplies float32 matrices in TF32
        return ChunkedScan
    if find_spec("fla") is None:
        log_info("The recurrent layers use PyTorch's kernels. To use flash-linear-attention's, install rollforge[fla].")
        return ChunkedScan
    has_gradients = any(parameter.requires_grad for parameter in model.network.parameters())
    try:
        for shape in shapes:
            expected = _run_probe(ChunkedScan, shape, model, has_gradients)
            for name, result in _run_probe(FlaScan, shape, model, has_gradients).items():
                error = float((result - expected[name]).norm() / expected[name].norm())
                if not error <= _PROBE_TOLERANCE:  # also if it is NaN
                    raise ValueError(f"the relative error of the {name} is {error:.2g}, above {_PROBE_TOLERANCE}.")
    except Exception as error:  # an import or a compilation may fail in any way
        log_warning(
            "The recurrent layers use PyTorch's slower kernels, because flash-linear-attention failed its start-up "
            f"check: {type(error).__name__}: {' '.join(str(error).split())[-300:]}"
        )
        return ChunkedScan
    return FlaScan


def _run_probe(
    plan_segment_scan: SegmentScanPlanner, shape: ScanShape, model: LanguageModel, has_gradients: bool
) -> dict[str, Tensor]:
    """Scan fixed random inputs. Return the outputs, the final states and any gradients, in float32 and by name."""
    device = model.device.torch_device
    generator = torch.Generator().manual_seed(0)

    def draw_normal(*sizes: int) -> Tensor:
        return torch.randn(sizes, generator=generator).to(device)

    *segment_starts, token_count = accumulate(_PROBE_SEGMENT_LENGTHS, initial=0)
    state_shape = (len(segment_starts), shape.value_heads, shape.key_dim, shape.value_dim)
    leaves = {
        "queries": draw_normal(token_count, shape.key_heads, shape.key_dim).to(model.device.dtype),
        "keys": draw_normal(token_count, shape.key_heads, shape.key_dim).to(model.device.dtype),
        "values": draw_normal(token_count, shape.value_heads, shape.value_dim).to(model.device.dtype),
        "decays": -draw_normal(token_count, shape.value_heads).abs() / 32,
        "write strengths": draw_normal(token_count, shape.value_heads).sigmoid(),
        "initial states": draw_normal(*state_shape) / math.sqrt(shape.key_dim if shape.uses_delta_rule else 1),
    }
    scan = plan_segment_scan(np.split(np.arange(token_count), segment_starts[1:]), device)
    is_token = scan.token_indices != PADDING_TOKEN
    with torch.set_grad_enabled(has_gradients), model.device.autocast():
        *token_tensors, initial_states = (leaf.requires_grad_() for leaf in leaves.values())
        # `PADDING_TOKEN` selects the row of zeros.
        rows = [torch.cat([tensor, torch.zeros_like(tensor[:1])])[scan.token_indices] for tensor in token_tensors]
        query, key, value, log_decay, strength = rows
        inputs = ScanInputs(query, key, value, log_decay, strength, shape.uses_delta_rule)
        outputs, states = scan.scan_segments(inputs, initial_states, returns_states=True)
        assert states is not None
        outputs = outputs[np.flatnonzero(is_token)[np.argsort(scan.token_indices[is_token])]].float()
    results = {"outputs": outputs, "final states": states}
    if has_gradients:
        output_gradients = [draw_normal(*result.shape) for result in results.values()]
        gradients = torch.autograd.grad(list(results.values()), list(leaves.values()), output_gradients)
        results |= {f"gradient of the {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}
    return {name: result.detach().float() for name, result in results.items()}
