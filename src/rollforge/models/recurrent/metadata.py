"""The two operations through which a recurrent layer mixes tokens: a causal convolution and a scan.

The scan keeps one state `S`, [key_dim, value_dim], per value head. Each token decays it, writes to it and reads it:

    S = exp(log_decay) * S
    S = S + write_strength * outer(key, value - key @ S)    with the delta rule (Gated DeltaNet)
    S = S + write_strength * outer(key, value)              without it (Mamba-2)
    output = query @ S

With the delta rule, `query` and `key` are first L2-normalized, and `query` is divided by `sqrt(key_dim)`.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor, nn

L2_NORM_EPSILON = 1e-6  # added to the squared norm


@dataclass(frozen=True, slots=True)
class ScanInputs:
    """The per-token inputs of a scan. Each key head serves `value_heads // key_heads` consecutive value heads."""

    query: Tensor  # [tokens, key_heads, key_dim]
    key: Tensor  # [tokens, key_heads, key_dim]
    value: Tensor  # [tokens, value_heads, value_dim]
    log_decay: Tensor  # float32 [tokens, value_heads]
    write_strength: Tensor  # float32 [tokens, value_heads]
    uses_delta_rule: bool

    @property
    def tensors(self) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        return self.query, self.key, self.value, self.log_decay, self.write_strength


class RecurrentMetadata(Protocol):
    """Defines which tokens of a flattened batch precede which, and where the layers' states are read and written."""

    def compute_convolution(self, layer: nn.Conv1d, inputs: Tensor, apply_silu: bool) -> Tensor:
        """Return the causal depthwise convolution `layer` of `inputs`. Both are [tokens, channels]."""

    def compute_scan(self, layer: nn.Module, inputs: ScanInputs) -> Tensor:
        """Return the scan's output, with the shape and dtype of `inputs.value`."""


_current_metadata: ContextVar[RecurrentMetadata | None] = ContextVar("recurrent_metadata", default=None)


@contextmanager
def use_recurrent_metadata(metadata: RecurrentMetadata | None) -> Iterator[None]:
    """Route the recurrent layers of every forward pass in this context through `metadata`."""
    token = _current_metadata.set(metadata)
    try:
        yield
    finally:
        _current_metadata.reset(token)


def get_recurrent_metadata() -> RecurrentMetadata:
    """Return the metadata of the enclosing `use_recurrent_metadata`. Raise RuntimeError if there is none."""
    metadata = _current_metadata.get()
    if metadata is None:
        raise RuntimeError("A packed forward pass of a hybrid model must run within use_recurrent_metadata().")
    return metadata
