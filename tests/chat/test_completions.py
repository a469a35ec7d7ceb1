"""Tests the inputs of graders and the learner for reasoning, prefilled prompts and oversized prompts."""

from datetime import date
from unittest.mock import patch

import pytest
from support.model_families import tokenize_conversation
from support.scripted_sampling import sample_turns
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer, read_lines, save_tiny_model
from support.trl_templates import TEMPLATE_NAMES, get_renderer

import rollforge
from rollforge import InputError
from rollforge.chat.encoder import TextEncoder
from rollforge.chat.length_filter import filter_tasks_by_length
from rollforge.chat.loading import load_renderer
from rollforge.chat.loss_mask import ConversationTokenizer
from rollforge.chat.renderer import Renderer
from rollforge.config.rollout import PromptSettings
from rollforge.data.conversations import Conversation, parse_conversations
from rollforge.data.fields import Fields
from rollforge.types import Task
from rollforge.utils.reasoning import get_final_text

QUESTION = {"role": "user", "content": "What is 2 * 3?"}
PUBLISHED_TEMPLATES = [name for name in TEMPLATE_NAMES if not name.endswith("_training") and "_v" not in name]


def make_assistant_message(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def split_at_loss_mask(renderer, sequence):
    """Return the text before the first trained token, and the text from there on, all of which must be trained."""
    start = sequence.trained.index(1)
    assert all(sequence.trained[start:])
    return renderer.decode_tokens(sequence.token_ids[:start]), renderer.decode_tokens(sequence.token_ids[start:])


@pytest.mark.parametrize("template_name", ["qwen3_5_think", "deepseek_r1_distill", "olmo3_think", "glm5"])
def test_tag_that_the_template_opened_is_restored_for_format_rewards(template_name):
    from trl.rewards import think_format_reward

    (turn,) = sample_turns(get_renderer(template_name), [QUESTION], ["Double 3.\n</think>\n\n6<|endoftext|>"])
    assert think_format_reward([[turn.message]]) == [1.0]


@pytest.mark.parametrize(
    ("template_name", "completion"),
    [
        ("gemma4_v5", "<|channel>thought\nNot 5.\n<channel|>6<turn|>"),
        ("mistral_medium_3_5", "[THINK]Not 5.[/THINK]6</s>"),
    ],
)
def test_special_reasoning_tokens_are_preserved_in_next_prompt(template_name, completion):
    renderer = get_renderer(template_name)
    first, second = sample_turns(renderer, [QUESTION], [completion, "Yes."], [[QUESTION]])
    assert completion.startswith(first.message["content"])
    assert "Not 5." in first.message["content"]
    history = [QUESTION, make_assistant_message("6", reasoning_content="Not 5."), QUESTION]
    expected = renderer.tokenizer.apply_chat_template(history, add_generation_prompt=True)["input_ids"]
    assert second.sequence.token_ids[: second.prompt_tokens] == expected


@pytest.mark.parametrize("template_name", ["qwen3_5_nothink", "gemma4_v10", "laguna"])
def test_reasoning_in_a_row_replaces_the_empty_reasoning_of_the_prompt(template_name):
    renderer = get_renderer(template_name)
    messages = [QUESTION, make_assistant_message("6", reasoning_content="Double 3.")]
    (sequence,) = tokenize_conversation(renderer, messages)
    expected = renderer.tokenizer.apply_chat_template(messages, tokenize=False)
    assert renderer.decode_tokens(sequence.token_ids) == expected.rstrip()


@pytest.mark.parametrize("thinking", ["Double 3.", [{"type": "text", "text": "Double 3."}]])
def test_thinking_part_is_trained_in_template_syntax(thinking):
    parts = [{"type": "thinking", "thinking": thinking}, {"type": "text", "text": "6"}]
    row = Fields({"messages": [QUESTION, make_assistant_message(parts)]})
    renderer = get_renderer("mistral_medium_3_5")
    ((sequence,),) = ConversationTokenizer(renderer).tokenize_batch(
        parse_conversations(row, "row 1", PromptSettings(model="x"))
    )
    assert split_at_loss_mask(renderer, sequence)[1] == "[THINK]Double 3.[/THINK]6</s>"
    assert renderer.tokenizer.convert_tokens_to_ids("[THINK]") in sequence.token_ids


@pytest.mark.parametrize("template_name", PUBLISHED_TEMPLATES)
def test_prefill_is_continued_as_in_transformers_and_is_not_trained(template_name):
    renderer = get_renderer(template_name)
    prompt = [QUESTION, make_assistant_message("The product is")]
    (sequence,) = tokenize_conversation(renderer, [*prompt, make_assistant_message(" 6.")], first_trained=2)
    prompt_text, completion = split_at_loss_mask(renderer, sequence)
    assert completion.startswith(" 6.")

    if QUESTION["content"] not in renderer.tokenizer.apply_chat_template([QUESTION], tokenize=False):
        parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in prompt]
    else:
        parts = prompt
    assert prompt_text == renderer.tokenizer.apply_chat_template(parts, continue_final_message=True, tokenize=False)

    first, second = sample_turns(renderer, prompt, [completion, "Yes."], [[QUESTION]], prefill_index=1)
    assert (first.sequence.token_ids, first.sequence.trained) == (sequence.token_ids, sequence.trained)
    assert first.message["content"].rstrip() == " 6."
    assert renderer.decode_tokens(second.sequence.token_ids).count("The product is 6.") == 1


@pytest.mark.parametrize("template_name", ["qwen3", "qwen3_5_think", "qwen3_5_nothink", "deepseek_r1_distill"])
@pytest.mark.parametrize(("completion", "expected"), [(" 5", "<think> 5"), (" 5.</think>6", " 5.</think>6")])
def test_prefill_can_open_the_reasoning(template_name, completion, expected):
    renderer = get_renderer(template_name)
    (turn,) = sample_turns(renderer, [QUESTION, make_assistant_message("<think>\nNot")], [completion], prefill_index=1)
    prompt_text = split_at_loss_mask(renderer, turn.sequence)[0]
    assert prompt_text.endswith("<think>\nNot")
    assert prompt_text.count("think>") == 1
    assert turn.message["content"] == expected


@pytest.mark.parametrize("template_name", ["gemma4_v5", "mistral_medium_3_5", "gptoss"])
def test_unclosed_think_tag_in_a_prefill_is_reasoning_for_every_family(template_name):
    renderer = get_renderer(template_name)
    prompt = [QUESTION, make_assistant_message("<think>Not")]
    (turn,) = sample_turns(renderer, prompt, [" 5"], prefill_index=1)
    assert get_final_text(turn.message["content"]) == ""
    expected = renderer.tokenizer.apply_chat_template(prompt, continue_final_message=True, tokenize=False)
    assert split_at_loss_mask(renderer, turn.sequence)[0] == expected


@pytest.mark.parametrize("template_name", PUBLISHED_TEMPLATES)
def test_reasoning_field_of_a_prefill_reaches_the_prompt(template_name):
    renderer = get_renderer(template_name)
    prompt = [QUESTION, make_assistant_message("The product is", reasoning_content="Double three.")]
    (turn,) = sample_turns(renderer, prompt, [" 6."], prefill_index=1)
    prompt_text = split_at_loss_mask(renderer, turn.sequence)[0]
    assert prompt_text.count("Double three.") == 1
    assert prompt_text.endswith("The product is")


def test_prefill_that_starts_tool_call_is_rejected():
    tools = [{"type": "function", "function": {"name": "multiply", "parameters": {}}}]
    renderer = get_renderer("qwen2_5").copy_with_prefill(1)
    with pytest.raises(InputError, match="starts a tool call"):
        renderer.encode_prompt([QUESTION, make_assistant_message('<tool_call>\n{"name": "')], tools)


@pytest.mark.parametrize("template_name", ["qwen2_5", "qwen3", "qwen3_5_think", "glm5", "gemma4_v10", "gptoss"])
def test_prose_that_mentions_reasoning_tags_is_trained_unchanged(template_name):
    renderer = get_renderer(template_name)
    content = "Put it between <think> and </think> first."
    (sequence,) = tokenize_conversation(renderer, [QUESTION, make_assistant_message(content)])
    assert content in split_at_loss_mask(renderer, sequence)[1]
    text_before = renderer.decode_tokens(sequence.token_ids).partition(content)[0]
    assert text_before.count("<think>") == text_before.count("</think>")


@pytest.mark.parametrize(
    ("env", "fields", "prefill", "right_completion", "wrong_completion"),
    [
        ("math", {"answer": "6"}, "It is \\boxed{", "6}, not 5", "5}, not 6"),
        ("structured_output", {"schema": {"required": ["product"]}}, '{"', 'product": 6}', 'sum": 5}'),
        ("mcqa", {"choices": ["5", "6"], "answer": "B"}, "\\boxed{", "B}", "A}"),
    ],
)
def test_builtin_grader_reads_the_prefill_with_its_continuation(
    env, fields, prefill, right_completion, wrong_completion, tiny_model, tmp_path
):
    tasks = [{"prompt": [QUESTION, make_assistant_message(prefill)], **fields}]
    rewards = []
    for index, completion in enumerate([right_completion, wrong_completion]):
        output_directory = tmp_path / str(index)
        with patch.object(Renderer, "decode_completion", return_value=completion):
            rollforge.evaluate(model=tiny_model, env=env, tasks=tasks, max_new_tokens=1, out=output_directory)
        rewards += [episode["reward"] for episode in read_lines(output_directory / "episodes.jsonl")]
    assert rewards == [1, 0]


def test_prefill_keeps_system_message_that_template_would_drop():
    renderer = get_renderer("mistral_nemo")
    prompt = [{"role": "system", "content": "Be brief."}, QUESTION, make_assistant_message("It is")]
    (turn,) = sample_turns(renderer, prompt, [" 6</s>"], prefill_index=2)
    assert split_at_loss_mask(renderer, turn.sequence)[0].endswith("Be brief.\n\nWhat is 2 * 3?[/INST]It is")


def test_training_continues_a_prefill_and_rewards_only_the_completion(tiny_model, tmp_path):
    scored_completions = []

    def reward(reply):
        scored_completions.append(reply)
        return len(reply)

    tasks = [{"prompt": [QUESTION, make_assistant_message("The product is")]}]
    settings = {"steps": 1, "prompts_per_step": 1, "group_size": 2, "max_new_tokens": 4, "out": tmp_path / "run"}
    rollforge.train(model=tiny_model, env=reward, tasks=tasks, **settings)
    expected_ids = make_byte_tokenizer().encode("<|user|>What is 2 * 3?<|end|>\n<|assistant|>The product is")
    episodes = read_lines(tmp_path / "run/episodes.jsonl")
    assert len(episodes) == 2
    for episode in episodes:
        (sequence,) = episode["sequences"]
        assert sequence["token_ids"][: sequence["trained"].index(1)] == expected_ids
        assert episode["messages"][-1]["content"] in scored_completions
    assert not any("product" in reply for reply in scored_completions)


@pytest.fixture
def get_encoded_character_count():
    """A function that returns the number of characters passed to the encoder so far."""
    with patch.object(TextEncoder, "encode_batch", autospec=True, side_effect=TextEncoder.encode_batch) as encode_batch:
        yield lambda: sum(len(text) for call in encode_batch.call_args_list for text in call.args[1])


OVERSIZED = {"role": "user", "content": "Many words. " * 100_000}


def test_oversized_task_is_filtered_without_encoding(get_encoded_character_count):
    renderer = Renderer(make_byte_tokenizer(), day=date(2020, 1, 1), context_tokens=60_000)
    at_limit_message = {"role": "user", "content": "x" * 59_995}  # with the template's four tokens, exactly the limit
    tasks = [Task(str(index), [message], {}, "") for index, message in enumerate([OVERSIZED, at_limit_message])]
    result = filter_tasks_by_length(tasks, renderer, None)
    assert (result.too_long, result.accepted, result.max_length) == (tasks[:1], tasks[1:], 59_999)
    assert get_encoded_character_count() < 250_000


def test_oversized_message_ends_an_episode_without_encoding_it(get_encoded_character_count):
    renderer = Renderer(make_byte_tokenizer(), day=date(2020, 1, 1), context_tokens=1000)
    assert sample_turns(renderer, [OVERSIZED], ["6<|end|>"]) == [None]
    assert sample_turns(renderer, [QUESTION], ["6<|end|>"], [[OVERSIZED]])[1] is None
    assert get_encoded_character_count() < 100_000


@pytest.mark.parametrize(
    "messages", [[OVERSIZED, make_assistant_message("6")], [QUESTION, make_assistant_message(OVERSIZED["content"])]]
)
def test_oversized_example_is_too_long_without_encoding_it(messages, get_encoded_character_count):
    tokenizer = ConversationTokenizer(Renderer(make_byte_tokenizer(), day=date(2020, 1, 1)), max_tokens=1000)
    ((sequence,),) = tokenizer.tokenize_batch([Conversation("", messages)])
    assert len(sequence.token_ids) > 1000
    assert any(sequence.trained)
    assert get_encoded_character_count() < 300_000


def test_template_that_drops_question_is_rejected_with_model_name(tmp_path):
    save_tiny_model(tmp_path / "mute", tokenizer=make_byte_tokenizer(CHAT_TEMPLATE.replace("m.content", "m.text")))
    with pytest.raises(InputError, match=r"chat template of model '.*mute' does not write the user's message"):
        load_renderer(PromptSettings(model=tmp_path / "mute"))
