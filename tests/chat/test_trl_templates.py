"""Tests one conversation with reasoning, parallel calls, typed arguments and results, with every template in TRL.

The expected ids come from `apply_chat_template`, and the expected stop tokens from a table in this file.
"""

import json
from itertools import groupby

import pytest
from support.model_families import tokenize_conversation
from support.scripted_sampling import sample_turns
from support.trl_templates import DEEPSEEK_EOS, TEMPLATE_NAMES, get_renderer

from rollforge import InputError
from rollforge.data.tool_calls import make_tool_call, serialize_tool_arguments
from rollforge.utils.reasoning import split_message_reasoning

ARGUMENTS = {
    "postcode": "75001",
    "note": 'It\'s "late",\nsee C:\\new <b>',
    "nights": 3,
    "budget": 99.5,
    "breakfast": False,
    "guests": ["Zoë", {"age": 7, "cot": True}],
    "coupon": None,
}
PROPERTIES = {
    "postcode": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "note": {"type": "string"},
    "nights": {"type": "integer"},
    "budget": {"type": "number"},
    "breakfast": {"type": "boolean"},
    "guests": {"type": "array"},
    "coupon": {"type": "string", "nullable": True},
}
TOOLS = [
    {
        "type": "function",
        "function": {
            "name": name,
            "description": f"The {name} service.",
            "parameters": {
                "type": "object",
                "properties": {key: schema | {"description": key} for key, schema in properties.items()},
            },
        },
    }
    for name, properties in [("book_room", PROPERTIES), ("get_time", {})]
]
CALLS = [make_tool_call("c00000000", "book_room", ARGUMENTS), make_tool_call("c00000001", "get_time", {})]
QUESTION = {"role": "user", "content": "Book a room."}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning")
UNSUPPORTED_TOOL_TEMPLATES = [
    name for name in TEMPLATE_NAMES if name.startswith(("deepseek_r1_distill", "deepseekv3_v3"))
]

# By the longest prefix of a template's name: the token after a final completion and, if it differs, after calls.
STOP_TOKENS = {
    "cohere": "<|END_OF_TURN_TOKEN|>",
    "deepseek": DEEPSEEK_EOS,
    "diffusion_gemma": "<turn|> <|tool_response>",
    "gemma": "<end_of_turn>",
    "gemma4": "<turn|> <|tool_response>",
    "gemma4_v2": "<turn|>",
    "gemma4_v6": "<turn|>",
    "glm": "<|user|> <|observation|>",
    "gptoss": "<|return|> <|call|>",
    "idefics": "<end_of_utterance>",
    "inkling": "<|content_model_end_sampling|>",
    "laguna": "</assistant>",
    "llama3": "<|eot_id|>",
    "muse": "<|eot|>",
    "olmo3": "<|endoftext|>",
    **{f"olmo3_instruct{version}_training": "<|im_end|>" for version in ("", "_v2", "_v3")},
    "phi": "<|end|>",
    "phi4.": "<|im_end|>",
    "phi4_training": "<|im_end|>",
    "smolvlm": "<end_of_utterance>",
    **dict.fromkeys(["llava", "mistral", "tinyllama"], "</s>"),
    **dict.fromkeys(["lfm", "minicpm", "nemotron", "qwen", "smollm"], "<|im_end|>"),
}


def get_expected_stop_tokens(template_name):
    prefix = max((prefix for prefix in STOP_TOKENS if f"{template_name}.".startswith(prefix)), key=len)
    tokens = STOP_TOKENS[prefix].split()
    return tokens[0], tokens[-1]


def make_conversation(calls):
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": call["function"]["name"], "content": f"Result {index}."}
        for index, call in enumerate(calls)
    ]
    call_message = {"role": "assistant", "content": "", "tool_calls": calls}
    final_message = {"role": "assistant", "content": "It is booked."}
    return [
        QUESTION,
        call_message | dict.fromkeys(REASONING_FIELDS, "A room is needed."),
        *results,
        final_message | dict.fromkeys(REASONING_FIELDS, "That worked."),
    ]


def apply_template(tokenizer, messages, **options):
    """Return transformers' text, or "" if the template raises. Some require text arguments or content parts."""
    text_arguments = list(map(serialize_tool_arguments, messages))
    content_parts = [message | {"content": [{"type": "text", "text": message["content"]}]} for message in messages]
    for variant in (messages, text_arguments, content_parts):
        try:
            text = tokenizer.apply_chat_template(variant, tokenize=False, **options)
        except Exception:
            continue
        if QUESTION["content"] in text:
            return text
    return ""


def select_supported_calls(tokenizer):
    """Return both tool calls, or only one if the template of `tokenizer` does not render parallel calls."""
    single, parallel = (apply_template(tokenizer, make_conversation(calls)[:2]) for calls in (CALLS[:1], CALLS))
    return CALLS[:1] if "book_room" in single and "get_time" not in parallel else CALLS


def get_completions(sequences):
    """Return the token ids of each contiguous trained span in `sequences`."""
    return [
        [token_id for token_id, _ in span]
        for sequence in sequences
        for is_trained, span in groupby(zip(sequence.token_ids, sequence.trained, strict=True), lambda pair: pair[1])
        if is_trained
    ]


@pytest.mark.parametrize("template_name", UNSUPPORTED_TOOL_TEMPLATES)
def test_template_that_drops_calls_is_rejected_only_with_tools(template_name):
    renderer = get_renderer(template_name)
    tokenizer = renderer.tokenizer
    history = apply_template(tokenizer, make_conversation(CALLS)[:-1])
    assert "Result 0." in history
    assert "book_room" not in history
    for messages, tools in [([QUESTION], TOOLS), (make_conversation(CALLS)[:-1], [])]:
        with pytest.raises(InputError, match="a tool syntax of its own that is not supported"):
            renderer.encode_prompt(messages, tools)

    expected = apply_template(tokenizer, [QUESTION], add_generation_prompt=True)
    assert list(renderer.encode_prompt([QUESTION])) == tokenizer.encode(expected, add_special_tokens=False)
    (completion,) = get_completions(tokenize_conversation(renderer, [QUESTION, make_conversation([])[-1]]))
    assert renderer.decode_tokens(completion[-1:]) == DEEPSEEK_EOS
    (turn,) = sample_turns(renderer, [QUESTION], [completion])
    assert split_message_reasoning(turn.message) == ("That worked.", "It is booked.")


@pytest.mark.parametrize("template_name", [name for name in TEMPLATE_NAMES if name not in UNSUPPORTED_TOOL_TEMPLATES])
def test_conversation_matches_transformers_and_parses_back(template_name):
    renderer = get_renderer(template_name)
    tokenizer = renderer.tokenizer
    calls = select_supported_calls(tokenizer)
    messages = make_conversation(calls)
    listing = apply_template(tokenizer, [QUESTION], tools=TOOLS)
    history = apply_template(tokenizer, messages[:-1])
    supports_tools = "book_room" in history and "Result 0." in history
    tools = TOOLS if supports_tools and "The book_room service." in listing else []

    # Prompts have transformers' ids. A template without tool calls has no rendering of the rest to compare with.
    for prompt in [[QUESTION], messages[:-1]] if supports_tools else [[QUESTION]]:
        expected = apply_template(tokenizer, prompt, tools=tools or None, add_generation_prompt=True)
        assert list(renderer.encode_prompt(prompt, tools)) == tokenizer.encode(expected, add_special_tokens=False)

    # So does the training sequence, where the template keeps the reasoning and extends its generation prompt.
    expected = apply_template(tokenizer, messages, tools=tools or None)
    final_prompt = apply_template(tokenizer, messages[:-1], tools=tools or None, add_generation_prompt=True)
    final_stop, call_stop = get_expected_stop_tokens(template_name)
    if supports_tools and "That worked." in expected and expected.startswith(final_prompt):
        expected = expected[: expected.rindex("It is booked.")] + expected.rpartition("It is booked.")[1]
        expected_ids = tokenizer.encode(expected, add_special_tokens=False)
        assert tokenize_conversation(renderer, messages, tools=tools)[-1].token_ids[: len(expected_ids)] == expected_ids

    # Each completion has one stop token, at its end.
    completions = get_completions(tokenize_conversation(renderer, messages, tools=TOOLS))
    stops = [[renderer.decode_tokens([token]) for token in ids if token in renderer.stop_ids] for ids in completions]
    assert stops == [[call_stop], [final_stop]]
    assert all(ids[-1] in renderer.stop_ids for ids in completions)

    # A model that samples these completions produces the same messages.
    call_turn, final_turn = sample_turns(renderer, [QUESTION], completions, [messages[2:-1]], TOOLS)
    parsed_calls = [call["function"] for call in call_turn.message.get("tool_calls", ())]
    assert json.dumps(parsed_calls, sort_keys=True) == json.dumps([call["function"] for call in calls], sort_keys=True)

    call_reasoning = "A room is needed." if "A room is needed." in renderer.decode_tokens(completions[0]) else ""
    assert call_reasoning or "A room is needed." not in history
    assert [part.strip() for part in split_message_reasoning(call_turn.message)] == [call_reasoning, ""]
    assert [part.strip() for part in split_message_reasoning(final_turn.message)] == ["That worked.", "It is booked."]
    final_context = renderer.decode_tokens(final_turn.sequence.token_ids[: final_turn.prompt_tokens])
    assert all(final_context.count(f"Result {index}.") == 1 for index in range(len(calls)))
    if "A room is needed." in history:
        assert final_context.count("A room is needed.") == 1
