"""Builds a model's renderer from its configuration and tokenizer files, without loading weights."""

from collections.abc import Callable
from datetime import date
from functools import cache
from pathlib import Path
from typing import Any

from transformers import AutoConfig, AutoTokenizer, GenerationConfig

from rollforge.chat.image_processor import create_image_processor
from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_QUESTION, ChatTemplate
from rollforge.config.rollout import PromptSettings
from rollforge.errors import InputError
from rollforge.runs.adapter_paths import count_adapter_tokens, resolve_base_source, resolve_tokenizer_source
from rollforge.runs.model_paths import resolve_model_source
from rollforge.utils.files import read_settings_text


def load_renderer(settings: PromptSettings) -> Renderer:
    """Return the renderer for `settings.model`. Raise InputError if its tokenizer or chat template is unusable."""
    weights_source = resolve_model_source(settings.model)
    source = resolve_base_source(weights_source)
    template = _read_template_text(settings.chat_template) if settings.chat_template else None
    try:
        config = AutoConfig.from_pretrained(source, trust_remote_code=False)
        tokenizer: Any = AutoTokenizer.from_pretrained(
            resolve_tokenizer_source(weights_source), trust_remote_code=False
        )
    except Exception as error:  # the hub's errors and the tokenizers library's share no base class
        raise InputError(
            f"model '{settings.model}' could not be loaded. "
            f"Pass a hub name, a model directory or a run directory. {error}"
        ) from error
    if not hasattr(tokenizer, "backend_tokenizer") or not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model '{settings.model}' has no usable tokenizer. Its directory needs a tokenizer.json.")
    image_processor = create_image_processor(source, config, settings.processor_kwargs)
    if settings.processor_kwargs and image_processor is None:
        raise InputError(f"processor_kwargs is set, but model '{settings.model}' does not read images.")
    if template is None and image_processor and not tokenizer.chat_template:
        template = image_processor.read_chat_template()
    if template is not None:
        tokenizer.chat_template = template
    vocabulary_size = getattr(config.get_text_config(), "vocab_size", None)
    if vocabulary_size:
        resized_token_count = len(tokenizer) if getattr(settings, "resize_embeddings", False) else 0
        vocabulary_size = max(vocabulary_size, resized_token_count, count_adapter_tokens(weights_source))
    renderer = Renderer(
        tokenizer,
        day=settings.template_date or date.today(),
        variables=settings.chat_template_kwargs,
        declared_stop_ids=_read_stop_ids(source, config),
        context_tokens=_get_context_length(config.get_text_config()),
        vocabulary_size=vocabulary_size,
        template_name="chat_template" if settings.chat_template else f"the chat template of model '{settings.model}'",
        image_processor=image_processor,
    )
    _validate_template(renderer.template, settings)
    _validate_boolean_variables(renderer.template)
    return renderer


def make_lazy_decoder(settings: PromptSettings) -> Callable[[list[int]], str]:
    """Return a decode function that loads the tokenizer on first use. A sampler decodes only to find stop strings."""
    get_renderer = cache(lambda: load_renderer(settings))
    return lambda token_ids: get_renderer().decode_tokens(token_ids)


def _validate_template(template: ChatTemplate, settings: PromptSettings) -> None:
    """Raise InputError, with the template's name, if it omits the user's message from the prompt."""
    if settings.chat_template:
        if PROBE_QUESTION["content"] not in template.render_messages([PROBE_QUESTION], add_generation_prompt=True):
            raise InputError("chat_template does not write the user's message. It should loop over `messages`.")
    elif (prompt := template.try_render(PROBE_QUESTION, add_generation_prompt=True)) and PROBE_QUESTION[
        "content"
    ] not in prompt:
        raise InputError(
            f"the chat template of model '{settings.model}' does not write the user's message. "
            "Pass another with --chat-template."
        )


def _validate_boolean_variables(template: ChatTemplate) -> None:
    """Raise InputError if a boolean template variable is a string such as "no".

    YAML 1.2 parses `no` as a string, and any non-empty string is true in a template.
    """
    for name, value in template.variables.items():
        if isinstance(value, str) and value.lower() in ("no", "off", "false"):
            actual_prompt, true_prompt, false_prompt = (
                template.copy_with_variables({name: candidate}).try_render(PROBE_QUESTION, add_generation_prompt=True)
                for candidate in (value, "yes", False)
            )
            if actual_prompt == true_prompt != false_prompt:
                raise InputError(f"chat_template_kwargs has {name} as the text '{value}', which is true. Write false.")


def _read_template_text(setting: str) -> str:
    """Return `setting` if it is Jinja source, and otherwise the contents of the file that it names."""
    if "{{" in setting or "{%" in setting:
        return setting
    return read_settings_text(Path(setting))


def _read_stop_ids(source: str, config: Any) -> set[int]:
    """Return the EOS ids in the model's config and generation config. No other generation setting is read."""
    declared = [getattr(model_config, "eos_token_id", None) for model_config in (config, config.get_text_config())]
    try:
        declared.append(GenerationConfig.from_pretrained(source).eos_token_id)
    except (OSError, ValueError) as error:
        if Path(source, "generation_config.json").exists():  # the file is optional, but may hold stop ids
            raise InputError(f"{source}/generation_config.json cannot be read: {error}") from error
    return {stop_id for ids in declared if ids is not None for stop_id in (ids if isinstance(ids, list) else [ids])}


def _get_context_length(config: Any) -> int | None:
    """Return the model's context length in tokens, or None if its config has no limit."""
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Beyond this length LongRoPE changes the frequencies of every position, so a completion would be trained with
        # different frequencies than it was sampled with.
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    limit = getattr(config, "max_position_embeddings", None)
    return limit if isinstance(limit, int) and limit > 0 else None
