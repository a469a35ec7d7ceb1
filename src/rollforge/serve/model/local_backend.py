"""Serves requests with a policy that samples token ids, in this process or through vLLM."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

import orjson

from rollforge.data.messages import apply_system_prompt
from rollforge.errors import EpisodeError, InputError
from rollforge.openai_api.constraints import OutputConstraints
from rollforge.openai_api.http_errors import HttpError
from rollforge.openai_api.requests import Json, make_context_length_error, parse_chat_request
from rollforge.rollout.history_matching import restore_returned_turn, strip_token_fields
from rollforge.rollout.policy import PolicyRequest
from rollforge.types import Message, Turn
from rollforge.utils.aio import gather_or_cancel
from rollforge.utils.seeds import derive_seed

if TYPE_CHECKING:
    from rollforge.rollout.token_policy import Sampler, TokenPolicy

# Receives a choice's index, and a function that returns its partial message.
type ProgressCallback = Callable[[int, Callable[[], Message]], None]

_MAX_BYTES_PER_TOKEN = 64  # bounds the average, to reject an oversized prompt before tokenizing it
RAW_LOGPROBS_MESSAGE = (
    "Token ids and log-probs are returned only at temperature 0 or 1, without top_p or top_k. For other requests, "
    "start vLLM with --logprobs-mode processed_logprobs."
)
_FORCED_TOKENS_MESSAGE = (
    "logprobs and return_token_ids cannot mark the tokens that thinking_token_budget or --max-thinking-tokens forces. "
    "Read the message's prompt_token_ids, generation_token_ids and generation_log_probs, or remove the limit."
)


@dataclass(frozen=True)
class LocalBackend:
    """Generates turns with `policy`, whose token limit is the maximum that a request may set.

    `default_max_new_tokens` applies to a request without a token limit.
    """

    name: str
    policy: "TokenPolicy"
    default_max_new_tokens: int
    system_prompt: str | None = None
    unseeded_sampler: "Sampler | None" = None  # for requests without a seed, if seeding has a cost
    has_processed_logprobs: bool = True  # False for a vLLM whose log-probs ignore temperature, top_p and top_k

    def decode_tokens(self, token_ids: list[int]) -> str:
        """Return the text of `token_ids`."""
        return self.policy.renderer.decode_tokens(token_ids)

    async def generate_turns(self, chat_body: Json, on_progress: ProgressCallback | None) -> list[Turn]:
        """Return one turn per requested choice. Raise HttpError for an invalid request or output."""
        is_prefilled = chat_body.get("continue_final_message") is True
        if is_prefilled:  # parse_chat_request rejects these fields
            chat_body = chat_body | {"continue_final_message": None, "add_generation_prompt": None}
        chat_request = parse_chat_request(chat_body, validates_output=True)
        if is_prefilled and chat_request.messages[-1]["role"] != "assistant":
            raise HttpError(422, "continue_final_message needs an assistant message at the end of messages.")
        constraints = OutputConstraints.from_request(chat_body, chat_request.overrides.required_tool)
        if constraints.text_validator:  # streamed text could not be retracted if validation failed
            on_progress = None
        input_messages = apply_system_prompt(chat_request.messages, self.system_prompt)
        context_tokens = self.policy.renderer.context_tokens
        if (
            context_tokens
            and len(orjson.dumps([strip_token_fields(input_messages), chat_request.tools]))
            > _MAX_BYTES_PER_TOKEN * context_tokens
        ):
            raise make_context_length_error()
        variables = dict(chat_request.overrides.variables)
        if isinstance(chat_body.get("reasoning_effort"), str):
            variables = {"reasoning_effort": chat_body["reasoning_effort"]} | variables
        try:
            policy = replace(self.policy, renderer=self.policy.renderer.copy_with_variables(variables))
        except InputError as error:
            raise HttpError(422, str(error)) from None
        stop_strings = policy.sampling.stop_strings + chat_request.overrides.stop_strings
        messages, previous_turn = restore_returned_turn(
            policy.renderer, input_messages, chat_request.tools, stop_strings
        )
        if self.unseeded_sampler and chat_request.seed is None:
            policy = replace(policy, sampler=self.unseeded_sampler)
        seed = secrets.randbits(63) if chat_request.seed is None else chat_request.seed
        overrides = replace(
            chat_request.overrides,
            max_new_tokens=chat_request.overrides.max_new_tokens or self.default_max_new_tokens,
            variables={},
        )

        sampling = policy.resolve_sampling(overrides)
        is_unprocessed = sampling.temperature in (0, 1) and not sampling.is_truncated
        has_valid_logprobs = self.has_processed_logprobs or is_unprocessed
        if chat_body.get("logprobs") or chat_body.get("return_token_ids"):
            if not has_valid_logprobs:
                raise HttpError(422, RAW_LOGPROBS_MESSAGE)
            if sampling.max_thinking_tokens:
                raise HttpError(422, _FORCED_TOKENS_MESSAGE)

        async def generate_choice(index: int) -> Turn:
            request = PolicyRequest(
                messages=messages,
                tools=chat_request.tools,
                seed=derive_seed(seed, index),
                previous_turns=[previous_turn] if previous_turn else [],
                may_continue=False,
                overrides=replace(overrides, on_partial_message=on_progress and partial(on_progress, index)),
            )
            if is_prefilled:
                request = replace(request, previous_turns=[], prefill_index=len(messages) - 1)
            try:
                turn = await policy.generate_turn(request)
            except (EpisodeError, InputError) as error:  # the chat template or the sampler rejected the messages
                if "context length" in str(error):
                    raise make_context_length_error() from None
                raise HttpError(422, str(error)) from None
            if turn is None:
                raise make_context_length_error()
            constraints.validate_turn(turn)
            for call in turn.message.get("tool_calls", ()):
                # Clients assume that the id is unique, and Mistral's templates require nine characters.
                call["id"] = secrets.token_hex(5)[:9]
            return turn if has_valid_logprobs else replace(turn, sequence=None)

        return await gather_or_cancel(map(generate_choice, range(chat_request.choice_count)))
