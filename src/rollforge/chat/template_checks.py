"""Detects template and tokenizer behavior that commonly breaks training, and describes how Rollforge handles it."""

from collections.abc import Iterator
from datetime import date

from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_QUESTION, PROBE_REASONING, PROBE_RESPONSE, PROBE_SYSTEM


def find_template_pitfalls(renderer: Renderer) -> dict[str, str]:
    """Return a description of each pitfall in the renderer's template and tokenizer, by name."""
    pitfalls = dict(_find_token_pitfalls(renderer))
    if not renderer.template.exists:
        return pitfalls | {"no_template": "There is no chat template. Messages are joined by blank lines."}
    return pitfalls | dict(_find_content_pitfalls(renderer)) | dict(_find_history_pitfalls(renderer))


def _find_token_pitfalls(renderer: Renderer) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each pitfall in the BOS, EOS and pad tokens."""
    tokenizer = renderer.tokenizer
    if renderer.bos_ids and renderer.template.exists:
        if (
            renderer.template.try_render(PROBE_QUESTION)
            .lstrip()
            .startswith(renderer.decode_tokens(renderer.bos_ids[:1]))
        ):
            yield "double_bos", "The template writes BOS and the tokenizer would add another. The model gets one."
        else:
            yield "missing_bos", "The tokenizer adds BOS but the template does not write it. The model gets one."
    if renderer.end_of_turn_id is not None and renderer.end_of_turn_id != tokenizer.eos_token_id:
        end_of_turn = renderer.decode_tokens([renderer.end_of_turn_id])
        yield (
            "end_of_turn_is_not_eos",
            f"A turn ends with {end_of_turn}, not {tokenizer.eos_token}. Both are stop tokens.",
        )
    if tokenizer.pad_token_id in renderer.stop_ids:
        yield "pad_is_eos", "The pad token is a stop token. Nothing is masked by id, so stopping is still trained."


def _find_content_pitfalls(renderer: Renderer) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each pitfall in how dates, system messages, content and tools are rendered."""
    template = renderer.template
    prompts_by_date = {
        template.copy_with_date(date(year, 2, 3)).try_render(PROBE_QUESTION, add_generation_prompt=True)
        for year in (2001, 2002)
    }
    without_system = template.try_render(PROBE_QUESTION)
    with_system = template.try_render(PROBE_SYSTEM, PROBE_QUESTION, add_generation_prompt=True)
    if len(prompts_by_date) > 1:
        yield "writes_date", "The template writes the date. A run pins it as template_date."
    if "system" in without_system.lower():
        yield "default_system_prompt", "The template adds a system block of its own to a chat that has none."
    if PROBE_SYSTEM["content"] not in with_system:
        yield "drops_system", "The template rejects or drops a system message."
    elif PROBE_SYSTEM["content"] not in template.try_render(PROBE_SYSTEM, PROBE_QUESTION, PROBE_RESPONSE):
        yield "drops_system", "The system message is dropped after a final completion, but is kept for training."
    if " Trial " not in template.try_render({"role": "user", "content": " Trial "}):
        yield "trims_content", "The template strips white space around a message."
    if renderer.tool_parser.is_unsupported:
        yield "unsupported_tools", "The template's own syntax for calls is not supported. Tools are refused."
    elif not renderer.tool_parser.is_native:
        yield "drops_tools", "The template has no syntax for calls and results. They are rendered as text turns."


def _find_history_pitfalls(renderer: Renderer) -> Iterator[tuple[str, str]]:
    """Yield the name and description of each pitfall in how earlier turns are rendered."""
    template = renderer.template
    syntax = renderer.reasoning_syntax
    inline_reasoning = {"content": syntax.tags.enclose_reasoning(PROBE_REASONING, PROBE_RESPONSE["content"])}
    response = PROBE_RESPONSE | ({syntax.field: PROBE_REASONING} if syntax.field else inline_reasoning)
    if PROBE_REASONING not in template.try_render(PROBE_QUESTION, response, PROBE_QUESTION, add_generation_prompt=True):
        yield "drops_reasoning", "The template drops reasoning from earlier completions."
    next_prompt = template.try_render(PROBE_QUESTION, PROBE_RESPONSE, PROBE_QUESTION, add_generation_prompt=True)
    previous_texts = (
        template.try_render(PROBE_QUESTION, add_generation_prompt=True),
        template.try_render(PROBE_QUESTION, PROBE_RESPONSE),
    )
    if not all(next_prompt.startswith(text) for text in previous_texts):
        yield "rewrites_history", "A new message changes the text before it, so a conversation may fork."
