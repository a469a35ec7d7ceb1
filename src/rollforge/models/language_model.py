"""A causal language model, split into a backbone that runs on flattened batches and a head for selected positions."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from rollforge.distributed.device import Device
from rollforge.errors import InputError
from rollforge.models.attention import AttentionMetadata
from rollforge.models.backends.base import Backend
from rollforge.models.layer_hooks import get_decoder_layers, wrap_layers
from rollforge.models.lora import LoraAdapter
from rollforge.models.multimodal import get_text_backbone
from rollforge.models.packing import Indices, PackedBatch
from rollforge.models.recurrent.layers import StateShapes, get_state_shapes
from rollforge.models.recurrent.metadata import use_recurrent_metadata
from rollforge.models.recurrent.tree_recurrence import make_packed_recurrence
from rollforge.models.routing import Routing
from rollforge.models.tree_attention import PastKeyValues, TreeAttention
from rollforge.models.vision.encoder import VisionEncoder
from rollforge.models.vision.image_keys import has_image_keys

if TYPE_CHECKING:
    from rollforge.models.fsdp import FsdpState
    from rollforge.models.parallel.model_parallel import ModelParallel

# On a CPU, a larger micro-batch uses more memory and is no faster.
_DEFAULT_MICRO_BATCH_TOKENS = {"cpu": 1280, "cuda": 8192}


@dataclass
class LanguageModel:
    """A transformers model with its device, backend, sharding and adapter. The sampler and the learner share it."""

    network: Any  # a transformers model, whose attributes are too dynamic to type
    device: Device
    fallback_reason: str | None = None  # why the model cannot use sequence packing and the built-in engine
    cache_bytes_per_token: int = 0  # of the KV cache, over all layers
    version: int = 0  # the number of training steps applied to the weights
    backend: Backend = field(default_factory=Backend)
    sharding: "FsdpState | None" = None
    adapter: LoraAdapter | None = None
    routing: Routing | None = None  # if set, the engine records the selected experts, and scoring replays them
    vision: VisionEncoder | None = None  # set if the model reads images
    is_adapter_disabled: bool = False
    is_checkpointing: bool = False  # within `use_activation_checkpointing`, for a backend that bypasses the modules
    fingerprint: str = ""  # of the weights that were loaded
    # The micro-batch limits that out-of-memory errors have set, keyed by whether the pass computes gradients.
    token_limits: dict[bool, int] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        config = self.network.config.get_text_config()
        # Cohere multiplies its logits, Granite divides them and Gemma caps them.
        self.logit_scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        self.logit_cap = getattr(config, "final_logit_softcapping", None)

    @property
    def head(self) -> Any:
        """The LM head, whose weight is [vocab_size, hidden_size]."""
        return self.network.get_output_embeddings()

    @property
    def parallel(self) -> "ModelParallel | None":
        """The tensor, context and expert parallelism of the network, if it has any."""
        return self.sharding.parallel if self.sharding else None

    @property
    def vocab_size(self) -> int:
        """The number of logits per token. With tensor parallelism, `head` holds only a slice of them."""
        return self.parallel.vocab_size if self.parallel else len(self.head.weight)

    @property
    def is_quantized(self) -> bool:
        """Whether the backbone has quantized layers, so that a backend must call its modules."""
        return bool(self.adapter and self.adapter.quantized_layers)

    def get_backbone(self) -> "Backbone":
        """Return a view of this model that shares its weights and outputs hidden states instead of logits."""
        return Backbone(
            self.network,
            self.device,
            self.fallback_reason,
            backend=self.backend.make_view(),
            sharding=self.sharding,
            vision=self.vision,
        )

    @cached_property
    def state_shapes(self) -> StateShapes:
        """The shapes of one sequence's recurrent states. It is empty unless the model is a hybrid."""
        return get_state_shapes(self.network)

    @property
    def default_micro_batch_tokens(self) -> int:
        """The default token budget of a forward pass. On a GPU, `choose_limits` uses the free memory instead."""
        return _DEFAULT_MICRO_BATCH_TOKENS[self.device.torch_device.type]

    @property
    def activation_bytes_per_token(self) -> int:
        """The memory per token that a forward and backward pass needs without activation checkpointing."""
        byte_count = self.backend.activation_bytes_per_token or self._module_activation_bytes_per_token
        return byte_count // self.parallel.context_group.size if self.parallel else byte_count

    @cached_property
    def _module_activation_bytes_per_token(self) -> int:
        """The estimated activation memory per token, counting the input and output of every weight matrix."""
        experts_per_token = getattr(self.network.config.get_text_config(), "num_experts_per_tok", 1)
        embeddings = (self.network.get_input_embeddings().weight, self.head.weight)
        matrices = [
            parameter
            for parameter in get_text_backbone(self.network).parameters()
            if parameter.dim() > 1 and all(parameter is not embedding for embedding in embeddings)
        ]
        value_count = sum(
            sum(matrix.shape[-2:]) * (experts_per_token if matrix.dim() > 2 else 1) for matrix in matrices
        )
        if self.adapter:
            value_count += sum(
                layer.in_features + layer.out_features for layer in self.adapter.quantized_layers.values()
            )
        return 4 * value_count

    def prepare_decoding(self) -> None:
        """Compile and verify the backend's decode kernels. Only a model that will sample needs this."""
        self.backend.prepare_decoding(self)

    def start_activation_cache(self) -> None:
        """Let the backend retain activations during sampling, for reuse by the next update."""
        self.backend.start_activation_cache()

    def invalidate_weight_caches(self, version: int) -> None:
        """Set the weights version to `version`, and invalidate all caches derived from the previous weights."""
        self.version = version
        self.backend.invalidate_weight_caches()
        if self.adapter:
            self.adapter.invalidate_weight_caches()
        if self.vision:
            self.vision.invalidate_weight_caches()

    def replace_image_placeholders(self, token_ids: Sequence[int], references: Sequence[str]) -> list[int]:
        """Return `token_ids` with the keys of the images `references`. Raise InputError if the model reads none."""
        if self.vision is None:
            reason = f"it cannot use sequence packing, as {self.fallback_reason}" if self.fallback_reason else ""
            raise InputError(
                f"A prompt has an image, but {self.network.name_or_path} cannot read it: "
                f"{reason or 'it is not a supported vision-language model'}."
            )
        return self.vision.keys.replace_placeholders(token_ids, references)

    def compute_rotary_positions(self, packed_batch: PackedBatch) -> Indices:
        """Return the positions of `packed_batch` for `compute_hidden_states`. With M-RoPE, images shift them."""
        return self.vision.keys.compute_positions(packed_batch) if self.vision else packed_batch.positions

    def to_tensor(self, values: Indices | list[int]) -> Tensor:
        """Return `values` as an int64 tensor on the model's device."""
        return self.device.upload(torch.as_tensor(values, dtype=torch.int64))

    def compute_hidden_states(
        self, token_ids: Tensor, positions: Tensor, attention_metadata: AttentionMetadata, has_images: bool = False
    ) -> Tensor:
        """Return the last hidden states, [tokens, hidden_size], for `token_ids` and `positions` of shape [tokens].

        With `has_images`, `token_ids` may have image keys.
        """

        def run_backbone(ids: Tensor) -> Tensor:
            return self.backend.run_backbone(self, ids, positions, attention_metadata)

        if has_images and self.vision:
            return self._run_forward(partial(self.vision.run_with_images, run_backbone, token_ids))
        return self._run_forward(partial(run_backbone, token_ids))

    def _run_forward(self, forward: Callable[[], Tensor]) -> Tensor:
        """Return `forward()` under this model's autocast, adapter and sharding settings."""
        with (
            self.device.autocast(),
            self.adapter.disable() if self.adapter and self.is_adapter_disabled else nullcontext(),
        ):
            return self.sharding.run_forward(forward) if self.sharding else forward()

    def run_packed_batch(
        self, packed_batch: PackedBatch, past_key_values: PastKeyValues, retain_kv: bool
    ) -> tuple[Tensor, PastKeyValues]:
        """Return the hidden states of `packed_batch`, [tokens, hidden_size], and the retained keys and values.

        With `retain_kv`, these are `past_key_values` followed by the batch's. Otherwise they are empty.
        """
        attention = self.backend.make_tree_attention(packed_batch, past_key_values, retain_kv)
        if self.parallel and self.parallel.context_group.size > 1:
            token_ids = self.to_tensor(packed_batch.token_ids)
            positions = self.to_tensor(self.compute_rotary_positions(packed_batch))
            forward = partial(self.compute_hidden_states, has_images=has_image_keys(packed_batch))
            hidden_states = self.parallel.run_split_tokens(forward, token_ids, positions, attention)
        else:
            hidden_states = self.compute_packed_hidden_states(attention)
        return hidden_states, attention.retained_kv

    def compute_packed_hidden_states(self, attention: TreeAttention) -> Tensor:
        """Return the hidden states of `attention.packed_batch`. Recurrent states are kept with the keys and values."""
        token_ids = self.to_tensor(attention.packed_batch.token_ids)
        positions = self.to_tensor(self.compute_rotary_positions(attention.packed_batch))
        recurrence = None
        if self.state_shapes:
            recurrence = make_packed_recurrence(attention, self.backend.plan_segment_scan, self.device.torch_device)
        with use_recurrent_metadata(recurrence):
            return self.compute_hidden_states(token_ids, positions, attention, has_image_keys(attention.packed_batch))

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return float32 logits, [tokens, vocab_size], for `hidden_states` of shape [tokens, hidden_size]."""
        return self._gather_logits(self._compute_local_logits(hidden_states))

    def compute_target_logprobs(self, hidden_states: Tensor, target_ids: Tensor, temperature: float) -> Tensor:
        """Return the log-prob of each target, [tokens], at `temperature`. The result supports one backward pass."""
        if self.parallel and self.parallel.tensor_group.size > 1:
            local_logits = self._compute_local_logits(hidden_states)
            return self.parallel.select_target_logprobs(local_logits, target_ids, temperature)
        return self.backend.compute_target_logprobs(self, hidden_states, target_ids, temperature)

    def _gather_logits(self, local_logits: Tensor) -> Tensor:
        return self.parallel.gather_logits(local_logits) if self.parallel else local_logits

    def _compute_local_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the float32 logits of the rows of `head` that this rank holds."""
        logits = self.backend.apply_head(self, hidden_states)
        if self.logit_scale != 1:
            logits = logits * self.logit_scale
        return torch.tanh(logits / self.logit_cap) * self.logit_cap if self.logit_cap else logits

    def compute_unpacked_logits(self, token_ids: Tensor) -> Tensor:
        """Return the logits of one sequence, [tokens, vocab_size], from the unmodified transformers forward method."""
        logits = self._run_forward(lambda: self.network(input_ids=token_ids[None], use_cache=False).logits)
        return self._gather_logits(logits.squeeze(0).float())

    @contextmanager
    def use_activation_checkpointing(self, enabled: bool) -> Iterator[None]:
        """Return a context that checkpoints every decoder layer if `enabled`.

        The transformers option for this requires training mode, which would enable dropout.
        """
        layers = get_decoder_layers(self.network) if enabled else []
        self.is_checkpointing = enabled
        try:
            with wrap_layers(dict.fromkeys(layers, partial(checkpoint, use_reentrant=False))):
                yield
        finally:
            self.is_checkpointing = False


class Backbone(LanguageModel):
    """A language model without its head: the methods that return logits return the last hidden states instead."""

    @property
    def head(self) -> Any:
        """The input embeddings, whose row count sets the chunk size in `compute_token_logprobs`."""
        return self.network.get_input_embeddings()

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return `hidden_states` in float32, [tokens, hidden_size]."""
        return hidden_states.float()

    def compute_unpacked_logits(self, token_ids: Tensor) -> Tensor:
        """Return the last hidden states of one sequence, [tokens, hidden_size], passed through `compute_logits`."""
        hidden_states = self._run_forward(
            lambda: get_text_backbone(self.network)(input_ids=token_ids[None], use_cache=False)[0]
        )
        return self.compute_logits(hidden_states.squeeze(0))


class ValueModel(Backbone):
    """A critic or reward model: a one-label sequence classifier whose output, [tokens, 1], is read at any position."""

    @property
    def head(self) -> Any:
        """The scalar head, whose weight is [1, hidden_size]."""
        return self.network.score

    def compute_logits(self, hidden_states: Tensor) -> Tensor:
        """Return the values, [tokens, 1], for `hidden_states` of shape [tokens, hidden_size]."""
        return self.head(hidden_states.float())  # type: ignore[no-any-return]
