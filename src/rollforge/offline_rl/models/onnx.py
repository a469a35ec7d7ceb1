"""Exports a policy and its scalers as an ONNX graph from observations to actions in the environment's units."""

import copy
import json
import logging
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from rollforge.errors import InputError
from rollforge.offline_rl.data.action_layout import is_composite
from rollforge.offline_rl.data.spaces import Path as LeafPath
from rollforge.offline_rl.data.spaces import (
    Space,
    TextCategory,
    UnusedPart,
    format_dotted_path,
    get_category_ranges,
    is_image,
    iter_leaves,
)
from rollforge.utils.extras import require_extra
from rollforge.utils.files import write_atomically


class _ExportedPolicy(nn.Module):
    """Maps the observation leaves in use and any state to each leaf of the action and the next state."""

    def __init__(self, policy: Any) -> None:
        super().__init__()
        self.policy = policy
        self._is_unused = [isinstance(space, UnusedPart) for _, space in iter_leaves(policy.observation_space)]

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        remaining = iter(inputs)
        leaves = [
            inputs[0].new_zeros(inputs[0].shape[0], dtype=torch.int64) if is_unused else next(remaining)
            for is_unused in self._is_unused
        ]
        actions, next_state = self.policy(leaves, next(remaining, None))
        outputs = [actions]
        if is_composite(self.policy.action_space):
            outputs = []
            for _, space, columns in self.policy.action_layout.leaves:
                values = actions[:, columns].reshape(-1, *space.shape)
                outputs.append(values if space.dtype.kind == "f" else values.round().long())
        return tuple(outputs) if next_state is None else (*outputs, next_state)


def export_onnx(policy: Any, path: Path) -> dict[str, Any]:
    """Write `policy` to `path`, and return the names, types and shapes of the graph's inputs and outputs.

    Every input and output has a leading batch dimension. Raise InputError if `path` exists.
    """
    require_extra("Exporting to ONNX", "onnx")
    if path.exists():
        raise InputError(f"{path} already exists, and is never overwritten. Remove it, or choose another path.")
    module = _ExportedPolicy(copy.deepcopy(policy).cpu()).eval()
    spaces_by_name = {
        _format_tensor_name("obs", keys): space
        for keys, space in iter_leaves(policy.observation_space)
        if not isinstance(space, UnusedPart)
    }
    inputs = {
        name: torch.zeros(2, *space.shape, dtype=_get_input_dtype(space)) for name, space in spaces_by_name.items()
    }
    action_names = [_format_tensor_name("action", leaf.path) for leaf in policy.action_layout.leaves]
    output_names = action_names
    if policy.state_size:
        inputs["state"] = torch.zeros(2, policy.state_size)
        output_names = [*action_names, "next_state"]
    batch_dim = torch.export.Dim("batch")
    examples = tuple(inputs.values())
    logging.getLogger("torch.onnx").setLevel(logging.ERROR)  # it warns about optional libraries that are not installed
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        # This call also raises the error for missing action bounds before the exporter can wrap it.
        outputs = dict(zip(output_names, module(*examples), strict=True))
        program: Any = torch.onnx.export(
            module,
            examples,
            input_names=list(inputs),
            output_names=output_names,
            dynamic_shapes=(tuple({0: batch_dim} for _ in examples),),
            verbose=False,
        )
    names = {"obs": policy.obs_names, "action": policy.action_names if policy.obs_names else []}
    names |= {name: space.labels for name, space in spaces_by_name.items() if isinstance(space, TextCategory)}
    program.model.metadata_props.update(
        {key: json.dumps(feature_names) for key, feature_names in names.items() if feature_names}
    )
    with write_atomically(path) as temporary_path:
        path.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.write_bytes(program.model_proto.SerializeToString())
    return {
        "out": str(path),
        "inputs": _describe_tensors(inputs),
        "output": ", ".join(action_names),
        "outputs": _describe_tensors(outputs),
        "names": names,
    }


def _format_tensor_name(field: str, path: LeafPath) -> str:
    return format_dotted_path((field, *path))


def _get_input_dtype(space: Space) -> torch.dtype:
    if get_category_ranges(space):
        return torch.int64
    return torch.uint8 if is_image(space) and space.dtype == "uint8" else torch.float32


def _describe_tensors(tensors: dict[str, Tensor]) -> dict[str, Any]:
    return {
        name: {"type": str(tensor.dtype).removeprefix("torch."), "shape": ["batch", *tensor.shape[1:]]}
        for name, tensor in tensors.items()
    }
