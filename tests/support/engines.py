"""Requests for the built-in engine, and a backend that imitates CUDA graphs on a CPU."""

import random
from dataclasses import replace
from functools import cache

from rollforge.inference.sampler import SequenceState
from rollforge.models.backends.base import Backend
from rollforge.types import SampleRequest, SamplingParams
from support.recurrences import slow_down_decays
from support.tiny_models import VOCABULARY_SIZE, make_tiny_network, make_tiny_policy

STOP_IDS = frozenset(range(0, VOCABULARY_SIZE, 40))
SYSTEM_PROMPT = tuple(range(100, 170))


def list_tensors(outputs):
    """Return the tensors in a decode step's `outputs`, including those of its kept sets."""
    token_ids, logprobs, kept_sets, expert_ids = outputs
    kept_tensors = [kept_sets.counts, kept_sets.token_ids, kept_sets.full_logprobs] if kept_sets else []
    return [token_ids, logprobs, *kept_tensors, *([] if expert_ids is None else [expert_ids])]


class StaticBackend(Backend):
    """Imitates CUDA graphs: capturing runs the step, and every replay overwrites the same outputs."""

    has_static_shapes = True

    def __init__(self):
        self.capture_count = 0
        self.replay_count = 0

    def capture_step(self, function):
        self.capture_count += 1
        outputs = function()

        def replay_step():
            self.replay_count += 1
            for output, result in zip(list_tensors(outputs), list_tensors(function()), strict=True):
                output.copy_(result)
            return outputs

        return replay_step


@cache
def get_shared_policy(architecture):
    model = make_tiny_policy(architecture)
    slow_down_decays(model.network)
    return model


@cache
def get_shared_network(architecture="llama"):
    return slow_down_decays(make_tiny_network(architecture))


def get_policy(architecture="llama", is_static=False):
    """Return a model whose weights must not be changed."""
    model = get_shared_policy(architecture)
    return replace(model, backend=StaticBackend()) if is_static else model


def make_requests(lengths, group_size=2, prefix=SYSTEM_PROMPT, episode=None, **sampling):
    rng = random.Random(2)
    params = SamplingParams(**{"max_new_tokens": 24, "temperature": 0.8, "stop_ids": STOP_IDS} | sampling)
    prompts = [
        (*prefix, index, *rng.choices(range(VOCABULARY_SIZE), k=length - 1)) for index, length in enumerate(lengths)
    ]
    return [
        SampleRequest(prompt, params, rng.getrandbits(64), episode) for prompt in prompts for _ in range(group_size)
    ]


def add_requests(engine, requests):
    sequences = [SequenceState(request, None) for request in requests]
    for sequence in sequences:
        engine.add_sequence(sequence)
    return sequences


def finish_sequences(engine, sequences):
    """Step until `sequences` finish, and return their outputs. The engine must report each of them exactly once."""
    remaining = {sequence for sequence in sequences if not sequence.stop_reason}
    while remaining:
        for sequence in engine.step():
            remaining.remove(sequence)
    return [sequence.to_output(0) for sequence in sequences]


def run_requests(engine, requests):
    return finish_sequences(engine, add_requests(engine, requests))


def get_token_ids(outputs):
    return [output.token_ids for output in outputs]
