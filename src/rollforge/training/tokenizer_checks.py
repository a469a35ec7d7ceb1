"""Checks that a teacher, critic or sampler can read the policy's prompts, and sets a saved reward model's pad token."""

from collections.abc import Iterable
from itertools import chain
from pathlib import Path

from transformers import AutoConfig, AutoTokenizer

from rollforge.chat.image_processor import ImageProcessor
from rollforge.chat.loading import load_renderer
from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_QUESTION, PROBE_RESPONSE
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError, add_error_location
from rollforge.images.references import find_message_references
from rollforge.training.inputs import TrainingInputs
from rollforge.types import Task


def require_same_token_ids(renderer: Renderer, settings: TrainSettings, inputs: TrainingInputs) -> None:
    """Raise InputError unless the teacher and the critic use the policy's token ids, also for the images in `inputs`.

    Also lower `renderer.context_tokens` to the shortest context of these models.
    """
    for role, name in {"teacher": settings.teacher, "critic": settings.critic}.items():
        if name is None:
            continue
        other_renderer = load_renderer(settings.model_copy(update={"model": name}))
        policy_vocab = renderer.tokenizer.get_vocab()
        other_vocab = other_renderer.tokenizer.get_vocab()
        # Extra tokens in the other vocabulary, which a larger model of the same family may have, are never used.
        if differing_tokens := [
            token for token, token_id in policy_vocab.items() if other_vocab.get(token) != token_id
        ]:
            example_token = min(differing_tokens, key=policy_vocab.__getitem__)
            raise InputError(
                f"{role} '{name}' has a different vocabulary than model: {len(differing_tokens):,} of "
                f"{len(policy_vocab):,} tokens differ, such as {example_token!r}. Choose a {role} of the same family."
            )
        held_out_tasks = inputs.held_out_tasks.values() if role == "teacher" else ()  # validation runs no critic
        if renderer.image_processor:
            tasks = chain(inputs.tasks, *held_out_tasks)
            _require_same_layouts(renderer.image_processor, other_renderer.image_processor, f"{role} '{name}'", tasks)
        renderer.context_tokens = min(
            filter(None, [renderer.context_tokens, other_renderer.context_tokens]), default=None
        )


def _require_same_layouts(
    processor: ImageProcessor, other_processor: ImageProcessor | None, other_name: str, tasks: Iterable[Task]
) -> None:
    """Raise InputError unless both processors give each image in `tasks` the same tokens."""
    for task in tasks:
        for reference in find_message_references(task.messages):
            with add_error_location(task.origin):
                if other_processor is None:
                    raise InputError(f"it has an image, but {other_name} is not a supported vision-language model.")
                layout = processor.get_layout(reference)
                other_layout = other_processor.get_layout(reference)
                if layout != other_layout:
                    raise InputError(
                        f"its image has {layout.token_count} tokens for model, but {other_layout.token_count} or "
                        f"another layout for {other_name}. Both need the same processor."
                    )


def require_sampler_reads_images(settings: TrainSettings, inputs: TrainingInputs) -> None:
    """Raise InputError if the sampler is vLLM and a task has an image, before the server takes minutes to start."""
    if settings.sampler != "vllm":
        return
    for task in chain(inputs.tasks, *inputs.held_out_tasks.values()):
        if find_message_references(task.messages):
            raise InputError(f"{task.origin}: it has an image, but vLLM is sent only token ids. Use --sampler builtin.")


def save_padding(renderer: Renderer, directory: Path) -> None:
    """Give the reward model in `directory` a pad token that never ends a conversation.

    transformers scores the last token that is not the pad token, so any other choice would shift the scored position.
    """
    config = AutoConfig.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    final_token_ids = {
        *renderer.stop_ids,
        *renderer.encoder.encode_text(renderer.template.try_render(PROBE_QUESTION, PROBE_RESPONSE))[-1:],
    }
    candidates = [tokenizer.pad_token_id, *renderer.control_tokens]
    pad_token_id = next(
        (token_id for token_id in candidates if token_id is not None and token_id not in final_token_ids), None
    )
    config.get_text_config().pad_token_id = pad_token_id
    config.save_pretrained(directory)
    if pad_token_id is not None:
        tokenizer.pad_token = tokenizer.convert_ids_to_tokens(pad_token_id)
        tokenizer.save_pretrained(directory)
