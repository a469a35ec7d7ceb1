"""Multi-turn episodes at the level of token ids, with the chat templates of published models."""

import asyncio
import json
from datetime import date

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.model_families import FAMILIES, TEMPLATE_DIRECTORY, make_family_renderer
from support.tiny_models import REAL_MODEL, make_byte_tokenizer
from transformers import AutoTokenizer

from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_TOOL, PROBE_TOOL_CALL
from rollforge.config.evaluation import CheckSettings
from rollforge.envs.mixture import EnvMixture
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.types import CompletionOutput, SamplingParams

HERMES = '<tool_call>\n{"name":"add","arguments":{"amount":2}}\n</tool_call>'
MISTRAL = '[TOOL_CALLS][{"name": "add", "arguments": {"amount": 2}}]'
LLAMA = '{"name": "add", "parameters": {"amount": 2}}'
DEEPSEEK = (
    "<|tool▁calls▁begin|><|tool▁call▁begin|>function<|tool▁sep|>add\n"
    '```json\n{"amount": 2}\n```<|tool▁call▁end|><|tool▁calls▁end|>'
).replace("|", "\N{FULLWIDTH VERTICAL LINE}")
CALLS = dict.fromkeys(FAMILIES, HERMES) | {
    "llama3_1": LLAMA,
    "llama3_2": LLAMA,
    "mistral_7b_v0_3": MISTRAL,
    "mistral_nemo": MISTRAL,
    "deepseekv3": DEEPSEEK,
    "gptoss": "<|channel|>analysis<|message|>Add.<|end|><|start|>assistant"
    '<|channel|>commentary to=functions.add json<|message|>{"amount": 2}',
}


class AdditionEnv:
    def __init__(self, task):
        self.total = 0

    async def add(self, amount: int) -> str:
        """Adds."""
        self.total += amount
        return f"Now {self.total} <|im_end|>"

    async def reward(self, reply):
        return self.total


class DialogueEnv:
    async def respond(self, reply):
        return None if "bye" in reply else "Go on."

    async def reward(self, reply):
        return 0


class ScriptedSampler:
    """A sampler that returns fixed token ids and records the prompts that it receives."""

    def __init__(self, completions):
        self.completions = completions
        self.prompts = []

    async def sample_completion(self, request):
        self.prompts.append(list(request.prompt_ids))
        ids = self.completions[len(self.prompts) - 1]
        return CompletionOutput(ids, [-1.0] * len(ids), "stop", 0)


def run_episode(renderer, env, completions, prompt="hi", **settings):
    """Return the episode and its prompts. Assert that each sampled token is trained once, in its sampling context."""
    sampler = ScriptedSampler(
        [
            renderer.encoder.encode_text(completion) if isinstance(completion, str) else completion
            for completion in completions
        ]
    )
    settings = CheckSettings(env=env, tasks=[{"prompt": prompt}], **settings)
    mixture = EnvMixture(settings)
    (task,) = mixture.load_tasks(settings.tasks, "train", settings)
    policy = TokenPolicy(renderer, sampler, SamplingParams(100, stop_ids=renderer.stop_ids))
    episode = asyncio.run(EpisodeRunner(mixture.environments, 10, 0).run_episode(policy, task, 0))
    assert episode.error is None
    spans = []
    for sequence in episode.sequences:
        boundaries = [
            index
            for index, (previous, current) in enumerate(
                zip([0, *sequence.trained], [*sequence.trained, 0], strict=True)
            )
            if previous != current
        ]
        spans += [
            (sequence.token_ids[:start], sequence.token_ids[start:end])
            for start, end in zip(boundaries[::2], boundaries[1::2], strict=True)
        ]
    assert spans == list(zip(sampler.prompts, sampler.completions, strict=False))
    assert len(episode.sequences) == episode.forks + 1
    return episode, [renderer.decode_tokens(ids) for ids in sampler.prompts]


@pytest.fixture(scope="module")
def real_renderer():
    return Renderer(AutoTokenizer.from_pretrained(REAL_MODEL), day=date(2020, 1, 1))


def test_next_turn_extends_sampled_ids_and_masks_template_newline(real_renderer):
    assert real_renderer.encoder.encode_text("hello") == [28120]
    episode, prompts = run_episode(
        real_renderer,
        DialogueEnv,
        [[2797, 5365, 2], "bye<|im_end|>"],
        [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "hi"}],
    )
    (sequence,) = episode.sequences
    start = sequence.trained.index(1)
    assert (sequence.token_ids[start : start + 4], sequence.trained[start : start + 4]) == (
        [2797, 5365, 2, 198],
        [1, 1, 1, 0],
    )
    assert prompts[1] == real_renderer.decode_tokens(real_renderer.encode_prompt(episode.messages[:-1]))
    assert prompts[1].count("<|im_start|>system") == 1


@pytest.mark.parametrize("name", FAMILIES)
def test_episode_forks_only_if_template_rewrites_history(name):
    renderer = make_family_renderer(name, adds_bos=True)
    end = FAMILIES[name].end_of_turn
    reasoning_end = "</think>" if name.startswith("deepseek") else ""
    opening = {"gptoss": "<|channel|>final<|message|>", "mistral_7b_v0_3": " "}.get(name, "")
    episode, prompts = run_episode(
        renderer,
        DialogueEnv,
        [reasoning_end + opening + text + end for text in ("one", "two", "bye")],
    )
    assert prompts[2] == renderer.decode_tokens(renderer.encode_prompt(episode.messages[:-1]))
    assert (episode.forks > 0) == name.startswith(("gptoss", "deepseek"))
    assert episode.messages[-1]["content"].endswith("bye")
    assert "<|" not in episode.messages[-1]["content"]


def test_reasoning_dropped_by_template_forks_episode():
    episode, prompts = run_episode(
        make_family_renderer("qwen3"), DialogueEnv, ["<think>\nxx\n</think>\n\ny<|im_end|>", "bye<|im_end|>"]
    )
    assert episode.forks == 1
    assert "xx" not in prompts[1]


def test_reasoning_retained_across_tool_call_does_not_fork():
    episode, prompts = run_episode(
        make_family_renderer("qwen3"),
        AdditionEnv,
        [f"<think>\nxx {HERMES}\n</think>\n\n{HERMES}<|im_end|>", "ok<|im_end|>"],
    )
    assert (episode.forks, episode.reward) == (0, 2)
    assert prompts[1].count(HERMES) == 2


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "deepseek_r1_distill"])  # it rejects tools
def test_tool_calls_are_parsed_and_results_rendered_for_each_family(name):
    renderer = make_family_renderer(name)
    family = FAMILIES[name]
    end = family.other_stops or family.end_of_turn
    reasoning_end = "</think>" if name.startswith("deepseek") else ""
    call = reasoning_end + CALLS[name] + end
    episode, prompts = run_episode(renderer, AdditionEnv, [call, call, "Done." + family.end_of_turn])
    assert episode.reward == 4
    assert "Adds." in prompts[0]
    assert prompts[2].index("Now 2") < prompts[2].index("Now 4")


@pytest.mark.parametrize("name", ["qwen3_coder", "glm4moe", "mistral_medium_3_5", "deepseekv3_v5", "qwen3_5_think"])
def test_tool_call_round_trips_through_template_and_parser(name):
    renderer = Renderer(
        make_byte_tokenizer((TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")), day=date(2020, 1, 1)
    )
    question = {"role": "user", "content": "Trial question."}
    call_text = renderer.render_text([question, PROBE_TOOL_CALL], [], add_generation_prompt=False).rpartition(
        "Trial question."
    )[2]
    message = renderer.tool_parser.parse_message(call_text, "", str, [PROBE_TOOL], 0)
    assert [call["function"] for call in message["tool_calls"]] == [{"name": "trial_tool", "arguments": {"x": 1}}]


def test_default_tool_syntax_encodes_special_tokens_in_results_as_text(real_renderer):
    episode, prompts = run_episode(
        real_renderer,
        AdditionEnv,
        ['<tool_call>{"name": add}</tool_call><|im_end|>', HERMES + "<|im_end|>", "ok<|im_end|>"],
    )
    assert (episode.reward, episode.forks) == (2, 0)
    assert "write <tool_call>" in prompts[0]
    assert "could not be read" in prompts[1]
    assert prompts[2].endswith("<tool_response>Now 2 <|im_end|></tool_response><|im_end|>\n<|im_start|>assistant\n")
    assert episode.sequences[0].token_ids.count(2) == len(episode.messages) + 1


def test_unclosed_reasoning_opened_by_template_keeps_think_tag():
    renderer = make_family_renderer("deepseek_r1_distill")
    end = FAMILIES["deepseek_r1_distill"].end_of_turn
    assert run_episode(renderer, DialogueEnv, ["bye" + end])[0].messages[-1]["content"] == "<think>\nbye"


def test_episode_stops_at_context_length():
    episode, _ = run_episode(make_family_renderer("phi4", context_tokens=30), DialogueEnv, ["hello<|im_end|>"] * 9)
    assert (episode.stop_reason, episode.turns) == ("length", 1)


SYNTAX_FRAGMENTS = [
    "<tool_call>",
    "</tool_call>",
    "{",
    "}",
    "[",
    '"name"',
    '"arguments"',
    ":",
    '"add"',
    ",",
    "[TOOL_CALLS]",
    "1e999",
    '"\\ud800"',
]


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "mistral_nemo", "gptoss"])
@given(
    parts=st.lists(st.sampled_from(SYNTAX_FRAGMENTS + sorted(set(CALLS.values()))) | st.text(max_size=3), max_size=12)
)
def test_arbitrary_completion_parses_to_valid_message(name, parts):
    message = RENDERERS[name].tool_parser.parse_message("".join(parts), "", str, [PROBE_TOOL], 0)
    assert isinstance(message["content"], str)
    assert all(isinstance(call["function"]["arguments"], dict) for call in message.get("tool_calls", ()))
    json.dumps(message, ensure_ascii=False).encode()


RENDERERS = {name: make_family_renderer(name) for name in ("qwen2_5", "llama3_1", "mistral_nemo", "gptoss")}
