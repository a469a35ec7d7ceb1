"""The base class of the language model objectives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.learner.batching import LocalBatch
from rollforge.learner.objective import Phase
from rollforge.models.language_model import LanguageModel
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.sampler_records import KeptSetBatch
from rollforge.models.token_scorer import make_detached_loss_error
from rollforge.types import Metrics

type AllReduceSum = Callable[[list[float]], list[float]]  # sums each value over all ranks
type CustomLoss = Callable[[Any, Any], Tensor]  # a loss function that is passed to `Trainer.forward_backward`


class LanguageObjective:
    """Holds an objective's models and phases. A subclass implements `compute_metrics` or `backward`.

    Attributes:
        model: The policy.
        settings: The run's settings. `settings.algo_args` holds the arguments of a custom objective.
        score_tokens: `compute_token_logprobs` with the run's micro-batch settings.
        custom_loss: The function that replaces the objective's loss in the current backward pass, if there is one.
    """

    accepts_custom_loss = False
    accepts_token_advantages = False

    def __init__(self, model: LanguageModel, settings: TrainSettings) -> None:
        self.model = model
        self.settings = settings
        self.trained_models = {"policy": model}
        self.custom_loss: CustomLoss | None = None
        self.frozen_models: list[LanguageModel] = []
        self.phases = [Phase(model.network, self.backward, settings.lr)]
        self.score_tokens = partial(
            compute_token_logprobs,
            micro_batch_tokens=settings.micro_batch_tokens,
            recompute=settings.activation_checkpointing,
        )

    @property
    def networks(self) -> dict[str, nn.Module]:
        """The trained networks, keyed by their prefix in checkpoints."""
        return {name: model.network for name, model in self.trained_models.items()}

    def find_untrained_models(self) -> list[LanguageModel]:
        """Return the models in this objective's attributes, such as a reference, that share no trained network."""
        models = {value.network: value for value in vars(self).values() if isinstance(value, LanguageModel)}
        return [model for network, model in models.items() if network not in self.networks.values()]

    def prepare_batches(self, local_batches: Sequence[LocalBatch], all_reduce_sum: AllReduceSum) -> Sequence[Any]:
        """Return the argument of `backward` for each minibatch. This runs before the step's first update.

        Args:
            local_batches: This rank's part of each minibatch.
            all_reduce_sum: Sums a list of floats over all ranks.
        """
        return local_batches

    def backward(self, batch: Any) -> Metrics:
        """Accumulate the gradient of this rank's part of the loss, and return its part of each metric."""
        return self.compute_metrics(batch, compute_gradients=True)

    def compute_metrics(self, batch: Any, compute_gradients: bool = False) -> Metrics:
        """Return this rank's part of the loss and of each metric, already divided by the global count.

        Args:
            batch: One result of `prepare_batches`.
            compute_gradients: Whether to also accumulate the gradient of the loss.
        """
        raise NotImplementedError

    def get_loss_denominator(self, local_batch: LocalBatch) -> int:
        """Return the count over which the loss is averaged. It weights batches whose gradients are accumulated."""
        return local_batch.trained_tokens

    def call_loss(self, method: CustomLoss, method_name: str, values: Tensor, argument: object) -> Tensor:
        """Return the unreduced losses of `values` from `custom_loss` if it is set, and otherwise from `method`."""
        if self.custom_loss:
            return require_unreduced_losses(self.custom_loss(values, argument), values, "loss")
        return require_unreduced_losses(method(values, argument), values, f"algo: {method_name}")

    def after_update(self, step: int) -> None:
        """Set the trained models' weights version to `step`, and invalidate their caches."""
        for model in self.trained_models.values():
            model.invalidate_weight_caches(step)

    def to_float_tensor(self, values: Any) -> Tensor:
        """Return `values` as a float32 tensor on the policy's device."""
        return self.model.device.upload(torch.tensor(values, dtype=torch.float32))

    def read_kept_sets(self, local_batch: LocalBatch) -> KeptSetBatch | None:
        """Return the tokens that the sampler kept for each trained token, or None without `top_p` and `top_k`."""
        if not self.settings.is_truncated:
            return None
        return KeptSetBatch.from_sequences(local_batch.sequences, self.model.device.torch_device)

    def get_episode_indices(self, local_batch: LocalBatch) -> Tensor:
        """Return the index in `local_batch.episodes` of each trained token's episode, [trained_tokens]."""
        token_counts = [sample.count_trained_tokens() for sample in local_batch.episodes]
        return self.model.to_tensor(np.arange(len(token_counts)).repeat(token_counts))


def require_unreduced_losses(losses: object, inputs: Tensor, label: str) -> Tensor:
    """Return `losses`, the result of the function `label`.

    Raise InputError unless it has the shape of `inputs`, and has a gradient if they do.
    """
    if not isinstance(losses, Tensor) or losses.shape != inputs.shape:
        actual = f"shape {tuple(losses.shape)}" if isinstance(losses, Tensor) else type(losses).__name__
        raise InputError(
            f"{label} should return a tensor with the shape of its first argument, {tuple(inputs.shape)}, but "
            f"returned {actual}. Do not reduce the loss: the mean is taken over the entire step."
        )
    if inputs.requires_grad and not losses.requires_grad:
        raise make_detached_loss_error(label)
    return losses


def sum_by_index(indices: Tensor, values: Tensor, size: int) -> Tensor:
    """Return a tensor of shape [size] whose entry i is the sum of the `values` for which `indices` is i."""
    if values.is_cuda:  # there, `index_add` sums in an unpredictable order
        return values.new_zeros(size).index_put((indices,), values, accumulate=True)
    return values.new_zeros(size).index_add(0, indices, values)
