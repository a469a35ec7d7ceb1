"""The fallback engine: transformers' `generate` manages the model's cache, and Rollforge samples each token."""

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList

from rollforge.inference.sampler import SequenceState, sample_next_tokens
from rollforge.models.language_model import LanguageModel

_MAX_BATCH_SIZE = 32


class HfEngine:
    """An engine with the interface of `Engine`, for models that do not support packed attention."""

    def __init__(self, model: LanguageModel) -> None:
        self.model = model
        # Batched by prompt length, because padding would alter a recurrent state.
        self._waiting: dict[int, list[SequenceState]] = {}

    def add_sequence(self, sequence: SequenceState) -> None:
        """Queue `sequence` for a later step."""
        if images := sequence.request.images:
            self.model.replace_image_placeholders(sequence.context, images)  # raises, with the fallback's reason
        self._waiting.setdefault(len(sequence.context), []).append(sequence)

    def abort_requests(self) -> None:
        """Drop all waiting sequences."""
        self._waiting.clear()

    def step(self) -> list[SequenceState]:
        """Generate one batch of sequences to completion, and return them."""
        prompt_length, waiting = next(iter(self._waiting.items()))
        sequences = waiting[:_MAX_BATCH_SIZE]
        self._waiting[prompt_length] = waiting[_MAX_BATCH_SIZE:]
        if not self._waiting[prompt_length]:
            del self._waiting[prompt_length]

        def force_sampled_tokens(_: Tensor, logits: Tensor) -> Tensor:
            running_rows = [row for row, sequence in enumerate(sequences) if not sequence.stop_reason]
            sample_next_tokens(logits[running_rows], [sequences[row] for row in running_rows])
            sampled_ids = self.model.to_tensor([sequence.token_ids[-1] for sequence in sequences])
            return torch.zeros_like(logits).scatter_(-1, sampled_ids[:, None], 1)

        def is_batch_finished(token_ids: Tensor, _: Tensor) -> Tensor:
            return token_ids.new_full(
                (len(sequences),), all(sequence.stop_reason for sequence in sequences), dtype=torch.bool
            )

        prompts = torch.stack([self.model.to_tensor(list(sequence.context)) for sequence in sequences])
        max_new_tokens = max(sequence.request.sampling.max_new_tokens for sequence in sequences)
        with self.model.device.autocast():
            self.model.network.generate(
                input_ids=prompts,
                attention_mask=torch.ones_like(prompts),
                generation_config=GenerationConfig(max_new_tokens=max_new_tokens, do_sample=False),
                logits_processor=LogitsProcessorList([force_sampled_tokens]),
                stopping_criteria=StoppingCriteriaList([is_batch_finished]),
            )
        return sequences
