"""Images on the fast path, against each family's own processor and forward pass."""

import asyncio
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from support.tiny_models import sample_requests
from support.vision_models import (
    VISION_FAMILIES,
    compute_vision_logprobs,
    encode_with_processor,
    make_image,
    make_processor,
    save_vision_model,
)
from transformers import AutoModelForImageTextToText

from rollforge.chat.loading import load_renderer
from rollforge.config.rollout import PromptSettings
from rollforge.distributed.device import Device
from rollforge.errors import InputError
from rollforge.images.references import find_message_references, store_image
from rollforge.inference.async_engine import AsyncEngine
from rollforge.models import language_model
from rollforge.models.loading import load_model, prepare_model
from rollforge.models.logprobs import compute_token_logprobs
from rollforge.models.network_reader import read_network
from rollforge.models.routing import Routing
from rollforge.models.vision.loading import enable_images, unfreeze_vision_encoder
from rollforge.types import CompletionOutput, SampleRequest, SamplerRecord, SamplingParams, TokenSequence

FIRST, SECOND = (store_image(make_image(seed)) for seed in range(2))  # of one size
TALL = store_image(make_image(2, width=16, height=40))
CONVERSATIONS = [
    [{"role": "user", "content": f"{FIRST}What is in this image?"}],
    [{"role": "user", "content": f"{SECOND}What is in this image?"}],
    [{"role": "user", "content": f"{FIRST}or{TALL}, or {SECOND}"}],
    [{"role": "user", "content": "No image."}],
]


class Family:
    """A tiny model's directory and renderer, and its reference: the transformers model and processor."""

    def __init__(self, directory, architecture, **config_overrides):
        self.source = save_vision_model(directory, architecture, **config_overrides)
        self.processor = make_processor(architecture)
        self.renderer = load_renderer(PromptSettings(model=self.source))
        self.reference = AutoModelForImageTextToText.from_pretrained(self.source, attn_implementation="eager")

    def load_policy(self, trains_vision=False):
        network = read_network(self.source)
        if trains_vision:
            unfreeze_vision_encoder(network)
        model = prepare_model(network, Device.select("cpu", "float32"))
        enable_images(model, self.source, {}, trains_vision)
        assert model.fallback_reason is None
        return model

    def make_request(self, messages, seed=0, max_new_tokens=5, **sampling):
        prompt_ids = self.renderer.encode_prompt(messages)
        images = tuple(find_message_references(messages))
        return SampleRequest(prompt_ids, SamplingParams(max_new_tokens, **sampling), seed, episode=seed, images=images)

    def compute_expected_logprobs(self, sequence):
        arguments = (sequence.token_ids, sequence.trained, sequence.images)
        return compute_vision_logprobs(self.reference, self.processor, *arguments)

    @torch.no_grad()
    def assert_samples_match(self, requests, completions):
        for request, completion in zip(requests, completions, strict=True):
            expected = self.compute_expected_logprobs(build_sequence(request, completion))
            torch.testing.assert_close(torch.tensor(completion.logprobs), expected, atol=1e-4, rtol=0)


def build_sequence(request, completion):
    sequence = TokenSequence.from_prompt(request.prompt_ids).append_completion(completion)
    return replace(sequence, images=list(request.images))


@pytest.fixture(scope="module")
def get_family(tmp_path_factory):
    return cache(lambda architecture: Family(tmp_path_factory.mktemp(architecture), architecture))


@pytest.fixture(params=VISION_FAMILIES)
def family(request, get_family):
    return get_family(request.param)


def test_images_of_one_size_share_no_prefix(get_family):
    """The scheduler, the prefix cache, the activation cache and the packer all compare token ids."""
    family = get_family("idefics3")
    model = family.load_policy()
    model.prepare_decoding()
    model.start_activation_cache()
    requests = [family.make_request(messages, temperature=0) for messages in CONVERSATIONS[:2]]
    assert requests[0].prompt_ids == requests[1].prompt_ids

    async def sample_in_order():
        engine = AsyncEngine(model, None, retain_all_prefixes=True)
        return [await engine.sample_completion(request) for request in requests]

    completions = asyncio.run(sample_in_order())
    family.assert_samples_match(requests, completions)
    family.assert_samples_match(requests, sample_requests(model, requests))
    sequences = [build_sequence(request, completions[0]) for request in requests]
    expected = [family.compute_expected_logprobs(sequence).detach() for sequence in sequences]
    assert (expected[0] - expected[1]).abs().max() > 1e-2
    torch.testing.assert_close(compute_token_logprobs(model, sequences), torch.cat(expected), atol=1e-4, rtol=0)
    assert model.vision.encoded_count == 2


def test_prompt_ids_match_processor(family):
    for messages in CONVERSATIONS[1:3]:
        expected = encode_with_processor(family.processor, messages)["input_ids"][0].tolist()
        assert list(family.renderer.encode_prompt(messages)) == expected


@pytest.mark.parametrize("trains_vision", [False, True])
def test_logprobs_and_gradients_match_forward_pass(family, trains_vision, monkeypatch):
    # With a trained encoder, small budgets also split prefills into chunks, and prompts into shared prefixes.
    if trains_vision:
        monkeypatch.setitem(language_model._DEFAULT_MICRO_BATCH_TOKENS, "cpu", 8)
    model = family.load_policy(trains_vision)
    model.start_activation_cache()
    conversations = CONVERSATIONS[2:3] if trains_vision else CONVERSATIONS
    requests = [family.make_request(messages, seed) for messages in conversations for seed in range(2)]
    completions = sample_requests(model, requests)
    sequences = list(map(build_sequence, requests, completions))
    weights = torch.randn(5 * len(sequences), generator=torch.Generator().manual_seed(0))

    logprobs = compute_token_logprobs(model, sequences, loss=lambda values, indices: values @ weights[indices])

    family.reference.zero_grad()
    expected = torch.cat([family.compute_expected_logprobs(sequence) for sequence in sequences])
    (expected @ weights).backward()
    sampled = torch.tensor([logprob for completion in completions for logprob in completion.logprobs])
    torch.testing.assert_close(sampled, expected.detach(), atol=1e-4, rtol=0)
    torch.testing.assert_close(logprobs, expected.detach(), atol=1e-4, rtol=0)
    assert model.vision.encoded_count == (6 if trains_vision else 3)
    for name, parameter in model.network.named_parameters():
        if parameter.requires_grad and (gradient := family.reference.get_parameter(name).grad) is not None:
            tolerance = 1e-4 * max(float(gradient.abs().max()), 1)
            torch.testing.assert_close(parameter.grad.to_dense(), gradient, atol=tolerance, rtol=0, msg=name)


@pytest.mark.parametrize("architecture", ["qwen3_vl", "qwen3_5", "gemma3"])
def test_later_turn_with_image_extends_cached_prefix(get_family, architecture):
    family = get_family(architecture)
    model = family.load_policy()
    first_request = family.make_request(CONVERSATIONS[0], max_new_tokens=20)
    suffix = family.make_request([{"role": "user", "content": f"And {TALL}?"}])

    async def sample_turns():
        engine = AsyncEngine(model, None)
        completion = await engine.sample_completion(first_request)
        prompt_ids = (*first_request.prompt_ids, *completion.token_ids, *suffix.prompt_ids)
        request = replace(suffix, prompt_ids=prompt_ids, images=(FIRST, TALL))
        return request, await engine.sample_completion(request)

    request, completion = asyncio.run(sample_turns())
    family.assert_samples_match([request], [completion])


def test_placeholder_is_never_sampled(get_family):
    family = get_family("idefics3")
    model = load_model(family.source, Device.select("cpu", "float32"))
    enable_images(model, family.source, {})
    placeholder_id = model.network.config.image_token_id
    bias = torch.zeros(len(model.head.weight)).index_fill(0, torch.tensor(placeholder_id), 8)
    options = [{}, {"temperature": 0}, {"top_k": 3}]
    requests = [family.make_request(CONVERSATIONS[0], seed, **sampling) for seed, sampling in enumerate(options)]
    with (
        model.head.register_forward_hook(lambda *arguments: arguments[2] + bias),
        family.reference.lm_head.register_forward_hook(lambda *arguments: arguments[2] + bias),
    ):
        completions = sample_requests(model, requests)
        assert all(placeholder_id not in completion.token_ids for completion in completions)
        family.assert_samples_match(requests[:2], completions[:2])


def test_quoted_placeholder_is_text(get_family):
    family = get_family("qwen3_vl")
    placeholder_id = family.reference.config.image_token_id
    plain, quoted = ([{"role": "user", "content": FIRST + text}] for text in ("", "<|image_pad|>"))
    placeholder_count = family.renderer.encode_prompt(plain).count(placeholder_id)
    assert family.renderer.encode_prompt(quoted).count(placeholder_id) == placeholder_count > 0


@pytest.mark.parametrize("architecture", ["idefics3", "qwen3_vl", "gemma4", "mistral3"])
def test_image_in_tool_result_is_rendered(get_family, architecture):
    family = get_family(architecture)
    call = {"id": "abcdefghi", "type": "function", "function": {"name": "look", "arguments": {}}}
    messages = [
        {"role": "user", "content": "Look."},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "abcdefghi", "name": "look", "content": f"Here: {TALL}"},
    ]
    placeholder_id = family.reference.config.image_token_id
    expected = encode_with_processor(family.processor, [{"role": "user", "content": TALL}])["input_ids"]
    assert family.renderer.encode_prompt(messages).count(placeholder_id) == (expected == placeholder_id).sum() > 0


def test_truncated_image_is_rejected(get_family):
    family = get_family("gemma3")
    request = family.make_request(CONVERSATIONS[0])
    end = request.prompt_ids.index(family.reference.config.image_token_id) + 3
    with pytest.raises(InputError, match=r"has 3 image tokens, but the model's processor gives its images \[16\]"):
        sample_requests(family.load_policy(), [replace(request, prompt_ids=request.prompt_ids[:end])])


def test_processor_kwargs_are_applied_and_validated(get_family):
    family = get_family("idefics3")
    renderer = load_renderer(PromptSettings(model=family.source, processor_kwargs={"do_image_splitting": False}))
    assert renderer.encode_prompt(CONVERSATIONS[0]).count(family.reference.config.image_token_id) == 4
    renderer = load_renderer(PromptSettings(model=family.source, processor_kwargs={"do_image_spliting": False}))
    with pytest.raises(InputError, match="Did you mean 'do_image_splitting'"):
        renderer.encode_prompt(CONVERSATIONS[0])


def test_image_whose_tokens_were_routed_differently_is_not_shared(tmp_path):
    """Gemma 4's image tokens attend to later ones, so the prefix tree must not branch within an image."""
    experts = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 8}
    family = Family(tmp_path, "gemma4", **experts)
    model = family.load_policy()
    model.routing = Routing.create_verified(model)
    request = family.make_request(CONVERSATIONS[0])
    position_count = len(request.prompt_ids)
    sequences = []
    for middle_experts in ([0, 1], [2, 3]):
        expert_ids = np.tile(np.uint8([0, 1]), (position_count, model.routing.router_count, 1))
        expert_ids[request.prompt_ids.index(model.network.config.image_token_id) + 48] = middle_experts
        records = (SamplerRecord(0, position_count, expert_ids=expert_ids.tobytes()),)
        sequences.append(build_sequence(request, CompletionOutput([7], [0.0], "stop", 0, records)))
    expected = torch.cat([compute_token_logprobs(model, [sequence]) for sequence in sequences])
    logprobs = compute_token_logprobs(model, sequences, micro_batch_tokens=32)  # with a pass for the shared prefix
    torch.testing.assert_close(logprobs, expected, atol=1e-5, rtol=0)
