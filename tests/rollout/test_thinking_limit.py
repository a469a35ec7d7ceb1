"""`max_thinking_tokens`: where the reasoning is closed, with which tokens, and which of them are trained."""

import asyncio

import pytest
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer, read_lines, save_tiny_model
from support.trl_templates import get_renderer

import rollforge
from rollforge import InputError
from rollforge.config.serve import ServeModelSettings
from rollforge.inference.sampler import SequenceState
from rollforge.openai_api.http_errors import HttpError
from rollforge.openai_api.responses import get_turn_token_fields
from rollforge.rollout.history_matching import restore_returned_turn
from rollforge.rollout.policy import PolicyRequest
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.serve.model.loading import open_local_backend
from rollforge.types import SamplingParams
from rollforge.utils.aio import open_event_loop
from rollforge.utils.reasoning import split_message_reasoning

QUESTION = {"role": "user", "content": "Why?"}
TOOL = {"type": "function", "function": {"name": "look", "description": "Looks.", "parameters": {"type": "object"}}}


class ScriptedEngine:
    """Feeds fixed texts, each followed by the end of a turn, through the engines' stop conditions."""

    def __init__(self, renderer, texts):
        self._renderer = renderer
        self._texts = iter(texts)

    async def sample_completion(self, request):
        sequence = SequenceState(request, self._renderer.decode_tokens)
        for token_id in [*self._renderer.encoder.encode_text(next(self._texts)), self._renderer.end_of_turn_id]:
            if not sequence.stop_reason:
                sequence.append_token(token_id, -1.0)
        return sequence.to_output(0)


def sample_turn(renderer, texts, limit, messages=(QUESTION,), turns=(), tools=(), max_new_tokens=99, **request_fields):
    sampling = SamplingParams(max_new_tokens, stop_ids=renderer.stop_ids, max_thinking_tokens=limit)
    policy = TokenPolicy(renderer, ScriptedEngine(renderer, texts), sampling)
    return asyncio.run(policy.generate_turn(PolicyRequest(messages, tools, 0, turns, True, **request_fields)))


def decode_forced_tokens(renderer, turn):
    pairs = list(zip(turn.sequence.token_ids, turn.sequence.trained, strict=True))[turn.prompt_tokens :]
    return renderer.decode_tokens([token_id for token_id, is_trained in pairs if not is_trained])


@pytest.mark.parametrize(
    ("template", "opening", "closing"),
    [
        ("qwen3", "<think>\n", "\n</think>\n\n"),
        ("qwen3_5_think", "", "\n</think>\n\n"),
        ("gemma4", "<|channel>thought\n", "\n<channel|>"),
        ("gptoss", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
    ],
)
def test_reasoning_is_closed_at_the_limit_and_the_closing_is_not_trained(template, opening, closing):
    renderer = get_renderer(template, enable_thinking=True)
    limit = len(renderer.encoder.encode_text(opening)) + 4
    turn = sample_turn(renderer, [opening + "abcdefgh", "Yes."], limit)
    assert split_message_reasoning(turn.message) == ("abcd", "Yes.")
    assert decode_forced_tokens(renderer, turn) == closing
    assert (turn.stop_reason, turn.sampled_tokens, sum(turn.sequence.trained)) == ("stop", limit + 5, limit + 5)
    assert turn.sequence.find_completion_spans() == [slice(turn.prompt_tokens, len(turn.sequence.token_ids))]


def test_channel_is_left_open_for_a_tool_call():
    renderer = get_renderer("gptoss")
    texts = ["<|channel|>analysis<|message|>abcdefgh", "<|channel|>final<|message|>Yes."]
    assert decode_forced_tokens(renderer, sample_turn(renderer, texts, 14, tools=[TOOL])) == "<|end|><|start|>assistant"


@pytest.mark.parametrize("text", ["<think>a</think>A long answer.", "No reasoning in this answer."])
def test_completion_that_is_not_reasoning_at_the_limit_is_unchanged(text):
    renderer = get_renderer("qwen3")
    assert sample_turn(renderer, [text], 5) == sample_turn(renderer, [text], None)


def test_limit_waits_for_an_opening_tag_of_several_tokens():
    assert sample_turn(get_renderer("qwen3"), ["[THINK]abc", "Yes."], 2).message["content"] == "[THINK][/THINK]Yes."


def test_prefilled_reasoning_is_closed():
    messages = [QUESTION, {"role": "assistant", "content": "<think>\nFirst, "}]
    turn = sample_turn(get_renderer("qwen3"), ["abcdefgh", "Yes."], 4, messages, prefill_index=1)
    assert turn.message["content"] == "abcd\n</think>\n\nYes."


def test_forced_tokens_count_toward_max_new_tokens():
    turn = sample_turn(get_renderer("qwen3"), ["<think>abcdefgh", "A long answer."], 4, max_new_tokens=12)
    assert (turn.stop_reason, len(turn.sequence.token_ids) - turn.prompt_tokens) == ("length", 12)


def test_next_turn_extends_a_closed_completion():
    renderer = get_renderer("qwen2_5")
    first = sample_turn(renderer, ["<think>abcdefgh", "Yes."], 10)
    second = sample_turn(renderer, ["No."], 10, [QUESTION, first.message, QUESTION], [first])
    assert decode_forced_tokens(renderer, first)
    assert not second.forked
    assert len(second.sequence.find_completion_spans()) == 2


def test_returned_token_ids_put_forced_tokens_in_the_prompt():
    renderer = get_renderer("qwen2_5")
    turn = sample_turn(renderer, ["<think>abcdefgh", "Yes."], 10)
    fields = get_turn_token_fields(turn)
    assert renderer.decode_tokens(fields["generation_token_ids"]) == "Yes.<|im_end|>"
    assert fields["generation_log_probs"] == [-1] * 5
    _, restored_turn = restore_returned_turn(renderer, [QUESTION, turn.message | fields, QUESTION], (), ())
    assert restored_turn.sequence.token_ids == turn.sequence.token_ids


@pytest.fixture
def job(job, tmp_path):
    template = CHAT_TEMPLATE.replace("<|assistant|>{% endif %}", "<|assistant|><think>\n{% endif %}")
    model = save_tiny_model(tmp_path / "model", "qwen3_moe", make_byte_tokenizer(template))
    return job | {"model": str(model), "max_thinking_tokens": 3, "max_new_tokens": 18, "quiet": True}


def test_training_skips_forced_tokens_and_counts_one_turn(job):
    with rollforge.Trainer(**job | {"steps": 1, "top_p": 0.9, "top_k": 30}) as trainer:
        episodes = trainer.collect()
        for episode in episodes:
            episode.turn_advantages = [episode.advantage]
        trainer.forward_backward(episodes)
        assert trainer.optimizer_step()["logprob_gap_max"] < 1e-4
    closed = [episode for episode in read_lines("run/episodes.jsonl") if episode["sampled_tokens"] > 3]
    assert len(closed) > 4
    for episode in closed:
        assert episode["sequences"][0]["trained"][episode["prompt_tokens"] :][:15] == [1] * 3 + [0] * 11 + [1]


def test_evaluation_closes_reasoning_and_applies_top_k(job):
    names = ("model", "env", "tasks", "out", "max_thinking_tokens", "max_new_tokens", "device", "quiet")
    rollforge.evaluate(**{name: job[name] for name in names}, top_k=2, samples=3)
    closed = [episode for episode in read_lines("run/episodes.jsonl") if episode["sampled_tokens"] > 3]
    assert closed
    for episode in closed:
        assert "</think>\n\n" in episode["messages"][-1]["content"]
        assert min(episode["sequences"][0]["logprobs"]) > -2  # about -4 over the full vocabulary
    rollforge.convert_data("run", "rollouts.jsonl")
    for episode, rollout in zip(read_lines("run/episodes.jsonl"), read_lines("rollouts.jsonl"), strict=True):
        item = rollout["response"]["output"][-1]
        assert item["prompt_token_ids"] + item["generation_token_ids"] == episode["sequences"][0]["token_ids"]
        assert len(item["generation_token_ids"]) == episode["sampled_tokens"] - (3 if episode in closed else 0)


def test_server_applies_its_defaults_and_a_requests_overrides(job):
    settings = ServeModelSettings(model=job["model"], device="cpu", max_thinking_tokens=3, max_new_tokens=30, top_k=1)
    body = {"messages": [QUESTION], "seed": 0}
    with open_event_loop() as run_coroutine, open_local_backend(settings, run_coroutine, print) as backend:
        (default_turn,) = run_coroutine(backend.generate_turns(body, None))
        turns = run_coroutine(backend.generate_turns(body | {"n": 4, "top_k": -1, "thinking_token_budget": 5}, None))
        for name in ("logprobs", "return_token_ids"):
            with pytest.raises(HttpError, match="cannot mark the tokens"):
                run_coroutine(backend.generate_turns(body | {name: True}, None))
    assert set(default_turn.sequence.logprobs) == {0}
    turn = max(turns, key=lambda turn: turn.sampled_tokens)
    assert turn.sequence.trained[turn.prompt_tokens :][:6] == [1] * 5 + [0]
    assert min(turn.sequence.logprobs) < -2


@pytest.mark.parametrize(
    ("limit", "message"), [(18, "should be less than max_new_tokens"), (7, "closing the reasoning takes 11 more")]
)
def test_limit_without_room_for_an_answer_is_refused(job, limit, message):
    with pytest.raises(InputError, match=message):
        rollforge.train(**job | {"max_thinking_tokens": limit})
