"""Runs the local policy with a sampler that returns fixed completions, truncated at the first stop token."""

import asyncio

from rollforge.rollout.policy import PolicyRequest
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.types import CompletionOutput, SamplingParams


class ScriptedSampler:
    def __init__(self, completions):
        self._completions = iter(completions)

    async def sample_completion(self, request):
        ids = next(self._completions)
        stop_index = next((index for index, token in enumerate(ids) if token in request.sampling.stop_ids), None)
        if stop_index is None:
            return CompletionOutput(ids, [-1.0] * len(ids), "length", 0)
        return CompletionOutput(ids[: stop_index + 1], [-1.0] * (stop_index + 1), "stop", 0)


def sample_turns(renderer, prompt, completions, responses=(), tools=(), **request_fields):
    """Return a turn for each completion, given as text or ids. `responses` holds the messages after each turn."""
    completions = [renderer.encoder.encode_text(item) if isinstance(item, str) else item for item in completions]
    policy = TokenPolicy(renderer, ScriptedSampler(completions), SamplingParams(4096, stop_ids=renderer.stop_ids))
    messages = list(prompt)
    turns = []
    for response in [*responses, []]:
        turn = asyncio.run(
            policy.generate_turn(PolicyRequest(list(messages), tools, 0, list(turns), True, **request_fields))
        )
        turns.append(turn)
        messages += [turn and turn.message, *response]
    return turns
