"""Filters out tasks whose prompts exceed the token limit. Prompts are never truncated."""

import hashlib
import sys
from array import array
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import batched

from rollforge.chat.prefill import find_prefill_index
from rollforge.chat.renderer import Renderer
from rollforge.errors import InputError, add_error_location
from rollforge.images.references import find_message_references
from rollforge.types import Task

_ENCODE_BATCH_SIZE = 256


@dataclass(frozen=True)
class LengthFilterResult:
    """Tasks partitioned by whether their prompts have at most `limit` tokens."""

    accepted: list[Task]
    too_long: list[Task]
    limit: int
    max_length: int  # the maximum prompt length in `kept`, in tokens
    fingerprint: str  # digest of the prompt ids in `kept`, so it covers the tokenizer and the template


def format_too_long_warning(*results: LengthFilterResult) -> str | None:
    """Return a warning that counts the tasks filtered out of `results`, or None if there are none."""
    tasks = [task for result in results for task in result.too_long]
    if not tasks:
        return None
    limit = results[0].limit
    first_location = tasks[0].origin
    if len(tasks) == 1:
        return f"The prompt at {first_location} is longer than {limit} tokens and is left out."
    return f"{len(tasks)} prompts are longer than {limit} tokens and are left out, the first at {first_location}."


def get_prompt_token_limit(renderer: Renderer, max_prompt_tokens: int | None) -> int:
    """Return `max_prompt_tokens`, capped at the context length of `renderer` minus one completion token."""
    context_limit = renderer.context_tokens - 1 if renderer.context_tokens else sys.maxsize
    return min(max_prompt_tokens or context_limit, context_limit)


def filter_tasks_by_length(tasks: list[Task], renderer: Renderer, max_prompt_tokens: int | None) -> LengthFilterResult:
    """Partition `tasks` by prompt length. Raise InputError if all exceed the limit.

    Every task is rendered, so a task that the template rejects also raises before training starts.
    """
    limit = get_prompt_token_limit(renderer, max_prompt_tokens)
    accepted = []
    too_long = []
    max_length = 0
    digest = hashlib.sha256()
    for task, ids in _encode_prompts(tasks, renderer, limit):
        if ids is None or len(ids) > limit:
            too_long.append(task)
        else:
            accepted.append(task)
            max_length = max(max_length, len(ids))
            digest.update(array("q", [len(ids), *ids]))
            digest.update("".join(find_message_references(task.messages)).encode())
    if too_long and not accepted:
        raise InputError(
            f"All {len(tasks)} prompts are too long, starting at {too_long[0].origin}: the limit is {limit} tokens. "
            "Shorten them, raise max_prompt_tokens, or use a model with a longer context."
        )
    return LengthFilterResult(
        accepted=accepted, too_long=too_long, limit=limit, max_length=max_length, fingerprint=digest.hexdigest()
    )


def _encode_prompts(tasks: list[Task], renderer: Renderer, limit: int) -> Iterator[tuple[Task, list[int] | None]]:
    """Yield each of `tasks` with its prompt token ids, or with None if encoding was skipped for exceeding `limit`."""
    for batch in batched(tasks, _ENCODE_BATCH_SIZE):
        texts = {}
        for index, task in enumerate(batch):
            with add_error_location(task.origin):
                text = renderer.copy_with_prefill(find_prefill_index(task.messages)).render_text(
                    task.messages, task.tools
                )
                text = renderer.encoder.expand_images(text)
            if not renderer.encoder.exceeds_token_limit(text, limit):
                texts[index] = text
        encoded = iter(renderer.encoder.encode_batch(list(texts.values())))
        for index, task in enumerate(batch):
            with add_error_location(task.origin):
                ids = renderer.prepend_bos(texts[index], next(encoded)) if index in texts else None
            yield task, ids
