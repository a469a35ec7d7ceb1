"""Tests of loss masks for data set conversations, with published chat templates."""

from itertools import compress

import pytest
from support.model_families import FAMILIES, make_family_renderer

from rollforge import InputError
from rollforge.chat.loss_mask import ConversationTokenizer
from rollforge.data.conversations import Conversation
from rollforge.data.tool_calls import make_tool_call

SYSTEM = {"role": "system", "content": "Be brief."}
TOOLS = [
    {
        "type": "function",
        "function": {"name": "look_up", "description": "d", "parameters": {"type": "object", "properties": {}}},
    }
]


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text, **fields):
    return {"role": "assistant", "content": text, **fields}


def make_call_message(text="", count=1, **fields):
    return make_assistant_message(
        text,
        tool_calls=[make_tool_call(f"c0000000{index}", "look_up", {"n": index}) for index in range(count)],
        **fields,
    )


def get_trained_text(name, messages, tools=()):
    """Return the decoded tokens in the loss mask, and the logged warnings."""
    renderer = make_family_renderer(name)
    warnings = []
    sequences = ConversationTokenizer(renderer, log_warning=warnings.append).tokenize_batch(
        [Conversation("", messages, 0, list(tools))]
    )[0]
    ids = [token for sequence in sequences for token in compress(sequence.token_ids, sequence.trained)]
    return renderer.decode_tokens(ids), warnings


@pytest.mark.parametrize("name", [name for name in FAMILIES if name != "deepseek_r1_distill"])  # rejects tools
@pytest.mark.parametrize("system", [[], [SYSTEM]])
@pytest.mark.parametrize("extra_fields", [{}, {"text": "Let me look."}, {"reasoning_content": "I wonder."}])
def test_tool_trace_is_trained_and_dropped_text_logs_warning(name, system, extra_fields):
    result = {"role": "tool", "tool_call_id": "c00000000", "name": "look_up", "content": "Found."}
    messages = [
        *system,
        make_user_message("Q?"),
        make_call_message(**extra_fields),
        result,
        make_assistant_message("Done."),
    ]
    if system and name.startswith("mistral"):  # it renders the system text only in a final user message
        with pytest.raises(InputError, match="drops system message 1"):
            get_trained_text(name, messages, TOOLS)
        return
    text, warnings = get_trained_text(name, messages, TOOLS)
    assert text.count("look_up") == 1
    channel_header = "<|channel|>final<|message|>" if name == "gptoss" else ""
    assert text.endswith(channel_header + "Done." + FAMILIES[name].end_of_turn)
    assert "Found." not in text
    assert all(item in text or "is not trained" in "".join(warnings) for item in extra_fields.values())


@pytest.mark.parametrize("name", FAMILIES)
def test_reasoning_is_trained_identically_from_any_field(name):
    variants = [
        make_assistant_message("Yes.", reasoning="Hm."),
        make_assistant_message("Yes.", thinking="Hm."),
        make_assistant_message("<think>\nHm.\n</think>\n\nYes."),
        make_assistant_message("Hm.\n</think>\n\nYes."),
    ]
    (text,) = {
        get_trained_text(
            name, [make_user_message("Q?"), variant, make_user_message("So?"), make_assistant_message("No.")]
        )[0]
        for variant in variants
    }
    assert text.count("Hm.") == text.count("Yes.") == text.count("No.") == 1
    if name == "gptoss":
        assert "think>" not in text
    else:
        assert text.index("Hm.") < text.index("</think>") < text.index("Yes.")


@pytest.mark.parametrize("name", ["llama3_1", "gemma3", "qwen2_5", "phi3"])
def test_multi_turn_ids_match_full_rendering(name):
    messages = [
        item for index in range(5) for item in (make_user_message(f"Q{index}"), make_assistant_message(f"A{index}"))
    ]
    renderer = make_family_renderer(name)
    (sequence,) = ConversationTokenizer(renderer).tokenize_batch([Conversation("", messages)])[0]
    assert (
        sequence.token_ids
        == list(renderer.encode_prompt([*messages, make_user_message("More?")]))[: len(sequence.token_ids)]
    )
    assert get_trained_text(name, messages)[0] == "".join(f"A{index}{FAMILIES[name].end_of_turn}" for index in range(5))


def test_tool_call_dropped_by_template_is_rejected():
    with pytest.raises(InputError, match="does not write all of this message's tool calls"):
        get_trained_text("gptoss", [make_user_message("Q?"), make_call_message(count=2)], TOOLS)
