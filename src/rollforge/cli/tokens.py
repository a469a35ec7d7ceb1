"""`rollforge tokens`, which shows each row's token ids and loss mask, and warnings about the chat template."""

import sys
from collections.abc import Iterator
from functools import cache
from importlib import import_module
from itertools import islice
from typing import Any

from rich.text import Text

from rollforge.chat.prefill import find_prefill_index
from rollforge.config.rollout import PromptSettings
from rollforge.data.conversations import Conversation, parse_conversations
from rollforge.data.fields import Fields
from rollforge.data.labels import LabelFilter
from rollforge.data.messages import build_prompt_messages, parse_row_tools
from rollforge.data.rows import read_fields
from rollforge.errors import InputError, add_error_location
from rollforge.images.references import find_message_references
from rollforge.recipes.loader import resolve_settings
from rollforge.types import TokenSequence
from rollforge.utils.console import create_plain_console, escape_control_characters

_DEFAULT_DISPLAY_ROW_COUNT = 5


def run_command(file: str, limit: int | None, **overrides: Any) -> dict[str, Any]:
    """Tokenize the first `limit` rows of `file`, and return their token ids and loss masks."""
    settings = resolve_settings(PromptSettings, None, overrides)
    if limit is not None and limit < 1:
        raise InputError(f"--limit is {limit}, but it should be at least 1.")
    numbered_conversations, left_out_rows = _read_conversations(file, limit, settings)
    if not numbered_conversations:
        raise InputError(f"{file} has no rows.")

    if not any(find_message_references(conversation.messages) for _, conversation in numbered_conversations):
        _import_transformers_without_torch()
    from rollforge.chat.length_filter import get_prompt_token_limit
    from rollforge.chat.loading import load_renderer
    from rollforge.chat.loss_mask import ConversationTokenizer
    from rollforge.chat.template_checks import find_template_pitfalls

    renderer = load_renderer(settings)
    max_prompt_tokens = get_prompt_token_limit(renderer, settings.max_prompt_tokens)
    tokenizer = ConversationTokenizer(renderer)
    decode_token = cache(lambda token_id: renderer.decode_tokens([token_id]))
    rows = []
    tokenized = tokenizer.tokenize_batch([conversation for _, conversation in numbered_conversations])
    for (row_number, conversation), sequences in zip(numbered_conversations, tokenized, strict=True):
        with add_error_location(conversation.location):
            if not sequences:
                prefill_index = find_prefill_index(conversation.messages)
                prompt = renderer.copy_with_prefill(prefill_index).render_text(
                    conversation.messages, conversation.tools
                )
                sequences = [TokenSequence.from_prompt(renderer.encode_text(prompt))]
        for sequence in sequences:
            prompt_length = [*sequence.trained, 1].index(1)
            exceeds_context = len(sequence.token_ids) > (renderer.context_tokens or 2**63)
            rows.append(
                {
                    "row": row_number,
                    "token_ids": sequence.token_ids,
                    "trained": [0] * len(sequence.trained) if row_number in left_out_rows else sequence.trained,
                    "left_out": row_number in left_out_rows,
                    "tokens": list(map(decode_token, sequence.token_ids)),
                    "too_long": prompt_length > max_prompt_tokens or exceeds_context,
                }
            )
    return {
        "rows": rows,
        "stop_ids": sorted(renderer.stop_ids),
        "traps": find_template_pitfalls(renderer),
        "limit": limit,
    }


def _import_transformers_without_torch() -> None:
    """Import transformers with PyTorch hidden, since importing PyTorch takes two thirds of this command's time.

    transformers then cannot load a model, so this does nothing unless the process runs only this command.
    """
    if sys.argv[1:2] == ["tokens"] and "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
        try:
            import_module("transformers")  # it caches whether PyTorch is available
        finally:
            del sys.modules["torch"]


def _read_conversations(
    file: str, limit: int | None, settings: PromptSettings
) -> tuple[list[tuple[int, Conversation]], set[int]]:
    """Return each conversation or task prompt in `file` with its row number, and the rows with an invalid label."""

    def read_rows() -> Iterator[tuple[str, Fields]]:
        return read_fields(file, settings.columns, template=settings.prompt_template)

    label_filter = LabelFilter(
        lambda: ((row, parse_conversations(row, location, settings)) for location, row in read_rows()), settings
    )
    numbered_conversations: list[tuple[int, Conversation]] = []
    left_out_rows = set()
    for row_number, (location, row) in enumerate(islice(read_rows(), limit), 1):
        conversations = parse_conversations(row, location, settings)
        if len(conversations) == 1 and label_filter.is_rejected(row, conversations[0]):
            left_out_rows.add(row_number)
        if not conversations:
            prompt = build_prompt_messages(row, location, settings.system_prompt, settings.prompt_template)
            conversations = [Conversation(location, prompt, len(prompt), parse_row_tools(row, location))]
        numbered_conversations += [(row_number, conversation) for conversation in conversations]
    return numbered_conversations, left_out_rows


def print_result(result: dict[str, Any]) -> None:
    """Print each row's tokens with the loss mask highlighted, then the stop ids and the chat template warnings."""
    console = create_plain_console()
    displayed_rows = [row for row in result["rows"] if row["row"] <= (result["limit"] or _DEFAULT_DISPLAY_ROW_COUNT)]
    for row in displayed_rows:
        suffix = ""
        if row["left_out"]:
            suffix = ", left out by its label"
        elif row["too_long"]:
            suffix = ", too long for training"
        console.print(
            f"Row {row['row']}: {len(row['trained'])} tokens, {sum(row['trained'])} trained{suffix}", style="bold"
        )
        line = Text()
        for token, token_id, trained in zip(row["tokens"], row["token_ids"], row["trained"], strict=True):
            line.append(escape_control_characters(token).replace("\n", "\\n"), "bold green" if trained else "")
            if trained:
                line.append(f"[{token_id}*]", "green")
            else:
                line.append(f"[{token_id}]", "dim")
            if "\n" in token:
                line.append("\n")
        console.print(line, end="\n\n")
    if omitted_count := result["rows"][-1]["row"] - displayed_rows[-1]["row"]:
        console.print(f"{omitted_count} more rows are not shown. Use --limit or --json.")
    console.print("A * and green mark the trained tokens. For a task, those are whatever the model samples next.")
    console.print(f"Stop ids: {', '.join(map(str, result['stop_ids'])) or 'none'}")
    for name, explanation in result["traps"].items():
        console.print(f"Pitfall ({name}): {escape_control_characters(explanation)}")
