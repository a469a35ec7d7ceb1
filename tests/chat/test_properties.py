"""Property tests of rendering conversations and parsing tool calls, with published chat templates."""

import json
import re
from datetime import date
from functools import cache
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_families import FAMILIES, TEMPLATE_DIRECTORY, make_family_renderer, tokenize_conversation
from support.tiny_models import make_byte_tokenizer

from rollforge import InputError
from rollforge.chat.loss_mask import ConversationTokenizer
from rollforge.chat.renderer import Renderer
from rollforge.chat.template import PROBE_QUESTION, PROBE_TOOL, PROBE_TOOL_CALL, PROBE_TOOL_RESULT
from rollforge.data.message_parser import parse_messages
from rollforge.data.responses_items import convert_items_to_messages, convert_messages_to_items
from rollforge.data.tool_calls import make_tool_call, serialize_tool_arguments

SPECIAL_STRINGS = [
    " ",
    "\n",
    "é",
    "記",
    "\U0001f600",
    "{{ 1 }}",
    "{% x %}",
    "\\",
    '"',
    "'",
    "<",
    "|>",
    "\ufdd0\ufdef",
    "\0",
]


@cache
def get_family_renderer(name):
    return make_family_renderer(name, day=date.today())


def make_text_strategy(*extra_pieces):
    return st.lists(st.sampled_from([*SPECIAL_STRINGS, *extra_pieces]) | st.text(max_size=3), max_size=5).map("".join)


def list_control_texts(name):
    """Return the text of each control token of the family `name`, and its two halves, which concatenate to it."""
    control_tokens = sorted(get_family_renderer(name).control_tokens.values())
    return [*control_tokens, *(text[:3] for text in control_tokens), *(text[3:] for text in control_tokens)]


def make_conversation(contents):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]


def add_sentinels(parts):
    """Wrap each part in letters, since some templates strip whitespace from messages."""
    return [f"T{index}{part}Z" for index, part in enumerate(parts)]


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=10)
@given(parts=st.lists(make_text_strategy(), min_size=1, max_size=5).filter(lambda parts: len(parts) % 2))
def test_prompt_ids_match_transformers(name, parts):
    renderer = get_family_renderer(name)
    messages = make_conversation(parts)
    expected = renderer.tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert list(renderer.encode_prompt(messages)) == expected


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=12)
@given(data=st.data())
def test_each_completion_is_trained_once_and_text_cannot_inject_control_tokens(name, data):
    renderer = get_family_renderer(name)
    turns = data.draw(st.integers(1, 4))
    contents = add_sentinels(
        data.draw(st.lists(make_text_strategy(*list_control_texts(name)), min_size=2 * turns, max_size=2 * turns))
    )
    sequences, baseline_sequences = (
        tokenize_conversation(renderer, make_conversation(variant))
        for variant in (contents, add_sentinels([""] * 2 * turns))
    )
    spans = [
        (sequence.token_ids[: match.start()], sequence.token_ids[match.start() : match.end()])
        for sequence in sequences
        for match in re.finditer("1+", "".join(map(str, sequence.trained)))
    ]
    assert len(spans) == turns
    for turn, (context, completion_ids) in enumerate(spans):
        assert context == list(renderer.encode_prompt(make_conversation(contents[: 2 * turn + 1])))
        assert renderer.decode_tokens(completion_ids[:-1]).endswith(contents[2 * turn + 1])
        assert [token in renderer.stop_ids for token in completion_ids] == [False] * (len(completion_ids) - 1) + [True]
    controls = [
        [[token for token in sequence.token_ids if token in renderer.control_tokens] for sequence in variant]
        for variant in (sequences, baseline_sequences)
    ]
    assert controls[0] == controls[1]


turn_specs = st.tuples(
    st.booleans(), st.sampled_from(["", "field", "tags"]), st.sampled_from([1, 1, 1, 0]), make_text_strategy()
)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=8)
@given(turns=st.lists(turn_specs, min_size=3, max_size=6))
def test_single_pass_rendering_matches_incremental_rendering(name, turns):
    messages = [PROBE_QUESTION]
    for has_calls, reasoning, weight, text in turns:
        message = {"role": "assistant", "content": f"T{text}Z", "weight": weight} | (
            PROBE_TOOL_CALL if has_calls else {}
        )
        message |= {"reasoning_content": "Hmm."} if reasoning == "field" else {}
        if reasoning == "tags":
            message["content"] = "<think>\nHmm.\n</think>\n\n" + message["content"]
        messages += [message, PROBE_TOOL_RESULT if has_calls else PROBE_QUESTION]

    def tokenize_or_get_error():
        try:
            return tokenize_conversation(get_family_renderer(name), messages[:-1], tools=[PROBE_TOOL])
        except InputError as error:
            return str(error)

    single_pass_result = tokenize_or_get_error()
    with patch.object(ConversationTokenizer, "_try_render_single_pass", return_value=None):
        assert single_pass_result == tokenize_or_get_error()


@pytest.mark.parametrize("name", ["qwen2_5", "llama3_1", "gemma3", "mistral_nemo", "phi4"])
def test_rendering_cost_is_linear_in_turn_count(name):
    renderer = get_family_renderer(name)
    messages = make_conversation(["Some words."] * 200)
    with (
        patch.object(renderer, "render_text", wraps=renderer.render_text) as render_text,
        patch.object(renderer.encoder, "encode_text", wraps=renderer.encoder.encode_text) as encode,
    ):
        (sequence,) = tokenize_conversation(renderer, messages)
    assert sum(len(call.args[0]) for call in render_text.call_args_list) < 2 * len(messages)
    assert sum(len(call.args[0]) for call in encode.call_args_list) < 2 * len(
        renderer.decode_tokens(sequence.token_ids)
    )


@cache
def get_tool_call_renderer(name):
    template = (TEMPLATE_DIRECTORY / f"{name}.jinja").read_text(encoding="utf-8")
    return (
        get_family_renderer(name) if name in FAMILIES else Renderer(make_byte_tokenizer(template), day=date(2020, 1, 1))
    )


syntax_texts = make_text_strategy(
    "<tool_call>", "</tool_call>", "</think>", "[TOOL_CALLS]", "}", "null", "12", "true", "```"
)
scalars = st.none() | st.booleans() | st.integers(-(2**53), 2**53) | st.floats(allow_nan=False, allow_infinity=False)
values = st.recursive(
    scalars | syntax_texts,
    lambda children: st.lists(children, max_size=2) | st.dictionaries(syntax_texts, children, max_size=2),
    max_leaves=4,
)
names = st.sampled_from(["x", "name", "arguments", "file_path"])
calls = st.lists(
    st.tuples(st.sampled_from(["add", "web.search", "get-time"]), st.dictionaries(names, values, max_size=3)),
    min_size=1,
    max_size=3,
)
SINGLE_CALL_TEMPLATES = ("llama3_1", "gptoss")
JSON_TYPES = {str: "string", bool: "boolean", int: "integer", float: "number", list: "array", dict: "object"}


@pytest.mark.parametrize(
    "name",
    [
        *SINGLE_CALL_TEMPLATES,
        *("qwen2_5", "qwen3", "gemma3", "mistral_nemo", "mistral_medium_3_5", "deepseekv3", "qwen3_coder", "glm4moe"),
    ],
)
@settings(max_examples=25)
@given(expected_calls=calls)
def test_rendered_tool_calls_parse_to_original_calls(name, expected_calls):
    renderer = get_tool_call_renderer(name)
    expected_calls = list(dict(expected_calls).items())[: 1 if name in SINGLE_CALL_TEMPLATES else None]
    tools = [
        {"type": "function", "function": {"name": tool, "description": "Does.", "parameters": infer_schema(arguments)}}
        for tool, arguments in expected_calls
    ]
    call_message = {
        "role": "assistant",
        "content": "",
        "tool_calls": [make_tool_call("c00000000", *call) for call in expected_calls],
    }
    full_text = renderer.render_text([PROBE_QUESTION, call_message], [], add_generation_prompt=False)
    completion = renderer.encoder.unescape_special_tokens(full_text.partition(PROBE_QUESTION["content"])[2])
    completion = completion.partition("<|end_header_id|>")[2] if name == "llama3_1" else completion
    message = renderer.tool_parser.parse_message(completion, "", str, tools, 0)
    parsed_calls = [(call["function"]["name"], call["function"]["arguments"]) for call in message.get("tool_calls", ())]
    assert json.dumps(parsed_calls, sort_keys=True) == json.dumps(
        expected_calls, sort_keys=True
    )  # JSON distinguishes true from 1


def infer_schema(arguments):
    types = {key: {"type": JSON_TYPES.get(type(value), "null")} for key, value in arguments.items()}
    return {"type": "object", "properties": types}


@pytest.mark.parametrize("name", ["qwen3", "qwen3_coder", "glm4moe", "deepseekv3"])
@pytest.mark.parametrize("value", ["</think>", "a <tool_call>b </think> c", None, True])
def test_arguments_containing_syntax_markers_round_trip(name, value):
    test_rendered_tool_calls_parse_to_original_calls.hypothesis.inner_test(name, [("add", {"x": value})])


@given(calls, syntax_texts, syntax_texts)
def test_tool_calls_round_trip_through_responses_items(expected_calls, content, result):
    call_message = {
        "role": "assistant",
        "content": content,
        "tool_calls": [make_tool_call("c", *call) for call in expected_calls],
    }
    messages = [PROBE_QUESTION, call_message, {"role": "tool", "tool_call_id": "c", "content": result}]
    items = json.loads(json.dumps(convert_messages_to_items(messages)))
    assert parse_messages(items, "input") == messages
    assert convert_items_to_messages(items) == list(map(serialize_tool_arguments, messages))
