"""A policy that combines a renderer and a sampler. Each turn extends the exact token ids of the previous turns."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from rollforge.chat.renderer import ContextLengthError, Renderer
from rollforge.config.rollout import RolloutSettings, SamplingSettings
from rollforge.errors import InputError, RewardError
from rollforge.images.references import find_message_references
from rollforge.rollout.policy import PolicyRequest
from rollforge.types import CompletionOutput, SampleRequest, SamplingOverrides, SamplingParams, TokenSequence, Turn
from rollforge.utils.reasoning import is_reasoning_open
from rollforge.utils.seeds import derive_seed
from rollforge.utils.text import find_first_substring


class Sampler(Protocol):
    """Generates a completion from token ids. It takes no text, so only the renderer tokenizes prompts."""

    async def sample_completion(self, request: SampleRequest) -> CompletionOutput:
        """Return the sampled token ids and their log-probabilities for `request`."""
        ...


@dataclass(frozen=True)
class TokenPolicy:
    """Renders messages to token ids, samples a completion, and parses it into a turn that can be trained on."""

    renderer: Renderer
    sampler: Sampler
    sampling: SamplingParams
    is_recorded: bool = False  # whether the turns' sequences carry the sampler's records, for the learner

    @classmethod
    def from_settings(
        cls, sampler: Sampler, renderer: Renderer, settings: RolloutSettings, temperature: float
    ) -> "TokenPolicy":
        """Create a policy with the sampling parameters of `settings`, and the stop ids of `renderer`."""
        return cls(renderer, sampler, build_sampling_params(settings, renderer, temperature))

    def with_temperature(self, temperature: float) -> "TokenPolicy":
        """Return a copy that samples at `temperature`."""
        return replace(self, sampling=replace(self.sampling, temperature=temperature))

    def resolve_sampling(self, overrides: SamplingOverrides) -> SamplingParams:
        """Return `sampling` with `overrides` applied. An override can lower `max_new_tokens` but not raise it."""
        defaults = self.sampling
        return SamplingParams(
            max_new_tokens=min(overrides.max_new_tokens or defaults.max_new_tokens, defaults.max_new_tokens),
            temperature=defaults.temperature if overrides.temperature is None else overrides.temperature,
            stop_ids=defaults.stop_ids,
            stop_strings=defaults.stop_strings + overrides.stop_strings,
            top_p=defaults.top_p if overrides.top_p is None else overrides.top_p,
            top_k=defaults.top_k if overrides.top_k is None else overrides.top_k,
            max_thinking_tokens=overrides.max_thinking_tokens or defaults.max_thinking_tokens,
        )

    async def generate_turn(self, request: PolicyRequest) -> Turn | None:
        """Sample one turn, or return None if the context is full. Raise RewardError if it cannot be rendered."""
        overrides = request.overrides
        try:
            renderer = self.renderer.copy_with_variables(overrides.variables).copy_with_prefill(request.prefill_index)
            context, forked = _build_context(renderer, request)
            call_prefix_ids = (
                [] if overrides.required_tool is None else renderer.encode_call_opening(overrides.required_tool)
            )
        except InputError as error:
            raise RewardError(
                f"Turn {len(request.previous_turns) + 1} cannot be rendered: {error}", retry=False
            ) from None
        if context is None:
            return None
        context = replace(context, images=find_message_references(request.messages))
        is_prefilled = request.prefill_index == len(request.messages) - 1
        prefill = request.messages[-1]["content"] if is_prefilled else None
        prompt_ids = context.token_ids
        if call_prefix_ids:
            context = context.append_context(call_prefix_ids)
        sampling = self.resolve_sampling(overrides)
        context_length = len(context.token_ids)
        if (
            max_context_length := renderer.context_tokens
        ) and context_length + sampling.max_new_tokens > max_context_length:
            if context_length >= max_context_length:
                return None
            sampling = replace(sampling, max_new_tokens=max_context_length - context_length)
        if sampling.max_thinking_tokens:
            sampling = _prepare_thinking_limit(sampling, renderer, context.token_ids, prefill)
        seed = derive_seed(request.seed, len(request.previous_turns))
        # If the reasoning is closed, a second request continues from the first one's KV cache.
        episode = request.seed if request.may_continue or sampling.max_thinking_tokens else None

        def report_progress(earlier_ids: list[int], token_ids: list[int]) -> None:
            assert overrides.on_partial_message
            overrides.on_partial_message(
                lambda: renderer.parse_partial_completion(
                    earlier_ids + token_ids, prompt_ids, request.tools, sampling.stop_strings, prefill
                )
            )

        async def sample_after(sequence: TokenSequence, params: SamplingParams, seed: int) -> CompletionOutput:
            earlier_ids = sequence.token_ids[len(prompt_ids) :]
            record_start = sequence.records[-1].end if sequence.records else 0
            sample_request = SampleRequest(
                tuple(sequence.token_ids),
                params,
                seed,
                episode,
                on_tokens=partial(report_progress, earlier_ids) if overrides.on_partial_message else None,
                images=tuple(sequence.images),
                record_start=record_start if self.is_recorded else None,
            )
            return await self.sampler.sample_completion(sample_request)

        completion = await sample_after(context, sampling, seed)
        sequence = context.append_completion(completion)
        sampled_tokens = len(completion.token_ids)
        if closing_ids := _find_forced_closing(completion, sampling, renderer, allows_calls=bool(request.tools)):
            sequence = sequence.append_forced_tokens(closing_ids)
            remaining_tokens = sampling.max_new_tokens - sampled_tokens - len(closing_ids)
            answer_sampling = replace(sampling, max_new_tokens=remaining_tokens, max_thinking_tokens=None)
            completion = await sample_after(sequence, answer_sampling, derive_seed(seed, "answer"))
            sequence = sequence.append_completion(completion)
            sampled_tokens += len(completion.token_ids)
        full_completion = replace(completion, token_ids=sequence.token_ids[len(prompt_ids) :])
        message = renderer.parse_completion(
            full_completion, prompt_ids, len(request.previous_turns), request.tools, sampling.stop_strings, prefill
        )
        if overrides.single_tool_call:
            del message.get("tool_calls", [])[1:]
        return Turn(
            message,
            stop_reason=completion.stop_reason,
            prompt_tokens=context_length,
            sampled_tokens=sampled_tokens,
            sequence=sequence,
            stop_string=find_first_substring(renderer.decode_completion(full_completion), sampling.stop_strings)
            if sampling.stop_strings
            else None,
            forked=forked,
        )


def build_sampling_params(settings: SamplingSettings, renderer: Renderer, temperature: float) -> SamplingParams:
    """Return the parameters that `settings` select. Raise InputError if no answer would fit after the reasoning."""
    if thinking_limit := settings.max_thinking_tokens:
        closing_length = len(renderer.reasoning_syntax.encode_closing())
        if thinking_limit + closing_length >= settings.max_new_tokens:
            raise InputError(
                f"max_thinking_tokens is {thinking_limit}, and closing the reasoning takes {closing_length} more "
                f"tokens, so no answer fits within max_new_tokens={settings.max_new_tokens}. Raise max_new_tokens."
            )
    return SamplingParams(
        max_new_tokens=settings.max_new_tokens,
        temperature=temperature,
        stop_ids=renderer.stop_ids,
        stop_strings=tuple(settings.stop),
        top_p=settings.top_p,
        top_k=settings.top_k,
        max_thinking_tokens=thinking_limit,
    )


def _prepare_thinking_limit(
    sampling: SamplingParams, renderer: Renderer, prompt_ids: list[int], prefill: str | None
) -> SamplingParams:
    """Return `sampling` with the prompt's open reasoning tag, or without its thinking limit if no answer would fit."""
    assert sampling.max_thinking_tokens
    if sampling.max_thinking_tokens + len(renderer.reasoning_syntax.encode_closing()) >= sampling.max_new_tokens:
        return replace(sampling, max_thinking_tokens=None)
    return replace(sampling, open_reasoning_tag=renderer.find_open_reasoning_tag(prompt_ids, prefill))


def _find_forced_closing(
    completion: CompletionOutput, sampling: SamplingParams, renderer: Renderer, allows_calls: bool
) -> list[int]:
    """Return the token ids that close the reasoning if the thinking limit has stopped `completion`, and else []."""
    if not sampling.max_thinking_tokens or completion.stop_reason != "length":
        return []
    text = sampling.open_reasoning_tag + renderer.decode_tokens(completion.token_ids)
    closing_ids = renderer.reasoning_syntax.encode_closing(text, allows_calls) if is_reasoning_open(text) else []
    return closing_ids if len(completion.token_ids) + len(closing_ids) < sampling.max_new_tokens else []


def _build_context(renderer: Renderer, request: PolicyRequest) -> tuple[TokenSequence | None, bool]:
    """Return the prompt token ids for `request`, and whether they fork from the earlier turns.

    The ids are None if encoding is skipped because the messages far exceed the model's context length.
    """
    parent_sequence = (
        request.previous_turns[request.parent_turn_index].sequence
        if request.previous_turns and request.parent_turn_index is not None
        else None
    )
    try:
        continuation_ids = (
            renderer.encode_continuation(parent_sequence, request.messages, request.tools) if parent_sequence else None
        )
        if parent_sequence and continuation_ids is not None:
            return parent_sequence.append_context(continuation_ids), False
        is_fork = bool(request.previous_turns)
        return TokenSequence.from_prompt(renderer.encode_prompt(request.messages, request.tools, is_fork)), is_fork
    except ContextLengthError:
        return None, False
