"""Tests of parsing sampled tool calls in each model family's syntax, and of the stop tokens that end them."""

import json
from datetime import date

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.model_families import tokenize_conversation
from support.scripted_sampling import sample_turns
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer
from support.trl_templates import get_renderer, make_tokenizer

from rollforge import InputError
from rollforge.chat.renderer import Renderer
from rollforge.data.tool_calls import make_tool_call

QUESTION = {"role": "user", "content": "Is it raining?"}
RESULT = {"role": "tool", "tool_call_id": "c00000000", "name": "weather", "content": "Dry."}
CALL = {"role": "assistant", "content": "", "tool_calls": [make_tool_call("c00000000", "weather", {"city": "Oslo"})]}
GEMMA_CALL = '<|tool_call>call:weather{city:<|"|>Oslo<|"|>}<tool_call|>'


def make_tools(parameters=None):
    parameters = parameters or {"type": "object", "properties": {"city": {"type": "string"}}}
    return [{"type": "function", "function": {"name": "weather", "description": "Rain.", "parameters": parameters}}]


def sample_message(renderer, completion, tools=None):
    (turn,) = sample_turns(renderer, [QUESTION], [completion], tools=tools or make_tools())
    return turn.message


def get_arguments(message):
    return [call["function"]["arguments"] for call in message.get("tool_calls", ())]


def get_trained_text(renderer, sequence):
    return renderer.decode_tokens(
        [token for token, is_trained in zip(sequence.token_ids, sequence.trained, strict=True) if is_trained]
    )


@pytest.mark.parametrize("template_name", ["glm4moe", "glm5"])
def test_glm_completion_does_not_stop_after_first_call(template_name):
    calls = [f"<tool_call>weather<arg_key>city</arg_key><arg_value>{city}</arg_value></tool_call>" for city in "AB"]
    message = sample_message(get_renderer(template_name), "</think>" + "".join(calls) + "<|observation|>")
    assert get_arguments(message) == [{"city": "A"}, {"city": "B"}]


@pytest.mark.parametrize(
    ("schema", "text", "expected"),
    [
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "10115", "10115"),
        ({"anyOf": [{"type": "string"}, {"type": "null"}]}, "None", None),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "true", "true"),
        ({"oneOf": [{"type": "string"}, {"type": "array"}]}, "['a', None]", ["a", None]),
        ({"type": ["string", "null"]}, "1.10", "1.10"),
        ({"type": "STRING"}, "12", "12"),
        ({"type": "str"}, "12", "12"),
        ({"type": "str, optional"}, "12", "12"),
        ({"type": "Optional[str]"}, "null", None),
        ({"type": "List[str]"}, "['12']", ["12"]),
        ({"enum": ["1", "2"]}, "2", "2"),
        ({"const": "false"}, "false", "false"),
        ({"$ref": "#/$defs/Code"}, "404", "404"),
        ({"allOf": [{"$ref": "#/$defs/Code"}]}, "404", "404"),
        ({"$ref": "#/$defs/Cycle"}, "404", 404),
        ({"type": "integer"}, "-4", -4),
        ({"type": "boolean"}, "False", False),
        ({"type": "object"}, "{'a': True}", {"a": True}),
        ({"type": "number"}, "NaN", "NaN"),
        ({}, "1,2", "1,2"),
        ({}, '"quoted"', '"quoted"'),
        (True, "4", 4),
    ],
)
def test_unquoted_argument_is_converted_to_schema_type(schema, text, expected):
    definitions = {"Code": {"type": "string"}, "Cycle": {"$ref": "#/$defs/Cycle"}}
    tools = make_tools({"type": "object", "properties": {"x": schema}, "$defs": definitions})
    completion = f"<tool_call>\n<function=weather>\n<parameter=x>\n{text}\n</parameter>\n</function>\n</tool_call>"
    message = sample_message(get_renderer("qwen3_5_nothink"), completion + "<|im_end|>", tools)
    assert json.dumps(get_arguments(message)) == json.dumps([{"x": expected}])


def test_xlam_parameter_list_provides_argument_types():
    tools = make_tools({"city": {"type": "str", "description": "A postcode."}, "type": {"type": "int"}})
    arguments = "<arg_key>city</arg_key><arg_value>10115</arg_value><arg_key>type</arg_key><arg_value>2</arg_value>"
    message = sample_message(get_renderer("glm5"), f"</think><tool_call>weather{arguments}</tool_call><|user|>", tools)
    assert get_arguments(message) == [{"city": "10115", "type": 2}]


@pytest.mark.parametrize(
    ("template_name", "completion"),
    [
        ("gemma4_v5", GEMMA_CALL + "<|tool_response>"),
        ("gemma4_v5", f"<|channel>thought\nNot {GEMMA_CALL}\n<channel|>{GEMMA_CALL}<|tool_response>"),
        ("lfm2_2_5_v4", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|><|im_end|>'),
        ("lfm2_2_5", "<|tool_call_start|>[weather(city='Oslo')]<|tool_call_end|>One moment.<|im_end|>"),
        ("lfm2_v3", '<|tool_call_start|>[weather(city="Oslo")]<|tool_call_end|><|im_end|>'),
        ("olmo3_instruct_v2", '<function_calls>weather(city="Oslo")</function_calls><|im_end|>'),
        ("mistral_medium_3_5", '[THINK]Look.[/THINK][TOOL_CALLS]weather[ARGS]{"city": "Oslo"}</s>'),
    ],
)
def test_native_call_is_parsed_and_its_episode_continues(template_name, completion):
    renderer = get_renderer(template_name)
    first, second = sample_turns(renderer, [QUESTION], [completion, "No."], [[RESULT]], make_tools())
    assert get_arguments(first.message) == [{"city": "Oslo"}]
    assert "Dry." in renderer.decode_tokens(second.sequence.token_ids).partition(completion)[2]


@pytest.mark.parametrize(
    ("template_name", "completion"),
    [
        ("gemma4_v5", "<|tool_call>call:weather{city:Oslo}<tool_call|><|tool_response>"),
        ("gemma4_v5", '<|tool_call>call:weather{city:<|"|>Oslo}<tool_call|><|tool_response>'),
        ("lfm2_2_5_v4", '<|tool_call_start|>[weather("Oslo")]<|tool_call_end|><|im_end|>'),
        ("lfm2_2_5_v4", "<|tool_call_start|>[weather(city=open('x'))]<|tool_call_end|><|im_end|>"),
        ("minicpm5", '<function name="weather"><param name="city">Oslo</function><|im_end|>'),
    ],
)
def test_malformed_native_call_is_reported(template_name, completion):
    message = sample_message(get_renderer(template_name), completion)
    assert message["malformed_call"]
    assert "tool_calls" not in message


def test_escapes_are_decoded_except_in_literal_quote_style():
    completion = r"""<|tool_call_start|>[weather(a="x\ny", b='C:\new')]<|tool_call_end|><|im_end|>"""
    assert get_arguments(sample_message(get_renderer("lfm2_2_5"), completion)) == [{"a": "x\ny", "b": "C:\\new"}]


def test_call_inside_unfinished_reasoning_is_ignored():
    message = sample_message(get_renderer("gemma4_v5"), f"<|channel>thought\nPerhaps {GEMMA_CALL}<turn|>")
    assert message == {"role": "assistant", "content": f"<|channel>thought\nPerhaps {GEMMA_CALL}"}


def test_gemma_continues_its_turn_after_text_and_a_call():
    renderer = get_renderer("gemma4_v5", enable_thinking=True)
    completions = [f"<|channel>thought\nLook.\n<channel|>One moment.{GEMMA_CALL}<|tool_response>"]
    completions += [f"Again.\n<channel|>Once more.{GEMMA_CALL}<|tool_response>", "Dry then.\n<channel|>No.<turn|>"]
    turns = sample_turns(renderer, [QUESTION], completions, [[RESULT], [RESULT]], make_tools())
    assert [turn.forked for turn in turns] == [False, False, False]
    assert renderer.decode_tokens(turns[-1].sequence.token_ids).endswith(
        "<tool_response|><|channel>thought\nDry then.\n<channel|>No.<turn|>"
    )


def test_forked_gemma_episode_gets_an_open_turn():
    renderer = get_renderer("gemma4_v10")
    completions = [f"One moment.{GEMMA_CALL}<|tool_response>", "No.<turn|>"]
    _, second = sample_turns(renderer, [QUESTION], completions, [[RESULT]], make_tools())
    assert second.forked
    assert renderer.decode_tokens(second.sequence.token_ids).endswith(
        "<|turn>model\n<|channel>thought\n<channel|>No.<turn|>"
    )


@pytest.mark.parametrize(
    ("variables", "expected_answer"), [({}, "No.<turn|>"), ({"enable_thinking": True}, "<channel|>No.<turn|>")]
)
def test_gemma_trains_its_answer_outside_the_thought_channel(variables, expected_answer):
    renderer = get_renderer("gemma4_v10", **variables)
    messages = [QUESTION, CALL, RESULT, {"role": "assistant", "content": "No."}]
    sequences = tokenize_conversation(renderer, messages, tools=make_tools())
    trained_text = "".join(get_trained_text(renderer, sequence) for sequence in sequences)
    assert trained_text == GEMMA_CALL + "<|tool_response>" + expected_answer
    last_text = renderer.decode_tokens(sequences[-1].token_ids)
    assert last_text.count("<|channel>") == last_text.count("<channel|>")


def test_prompt_with_unsupported_parallel_calls_is_rejected():
    two_calls = CALL | {"tool_calls": CALL["tool_calls"] * 2}
    with pytest.raises(InputError, match="one call per message"):
        get_renderer("gptoss").encode_prompt([QUESTION, two_calls, RESULT, RESULT], make_tools())


def test_response_template_keeps_reasoning_in_content():
    from trl.chat_template_utils import add_response_schema

    renderer = Renderer(add_response_schema(make_tokenizer("lfm2_2_5")), day=date(2020, 1, 1))
    completion = "<think>Look.</think><|tool_call_start|>[weather(metric=False)]<|tool_call_end|><|im_end|>"
    message = sample_message(renderer, completion)
    assert (message["content"], get_arguments(message)) == ("<think>Look.</think>", [{"metric": False}])


def test_response_template_parses_a_syntax_that_is_not_built_in():
    calls = (
        "{% for c in m.tool_calls or [] %}RUN {{ c.function.name }} {{ c.function.arguments | tojson }};{% endfor %}"
    )
    tokenizer = make_byte_tokenizer(CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls))
    call_field = {"open_pattern": r"RUN (?P<name>\w+) ", "close": ";", "repeats": True, "content": "json"}
    call_field["transform"] = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
    fields = {"tool_calls": call_field, "content": {"close": "<|end|>", "content": "text"}}
    tokenizer.response_template = {"start_anchor": "<|assistant|>", "fields": fields}
    message = sample_message(Renderer(tokenizer, day=date(2020, 1, 1)), 'RUN weather {"city": "Oslo"};<|end|>')
    assert get_arguments(message) == [{"city": "Oslo"}]


SYNTAX_PIECES = [*"{}[](),:='\"\\\n <>&é", "None", "true", "12", "a=", "</think>", "\\n", "#"]
strings = st.lists(st.sampled_from(SYNTAX_PIECES), max_size=5).map("".join)
values = st.recursive(
    st.none() | st.booleans() | st.integers(-99, 99) | st.just(1e-07) | strings,
    lambda children: (
        st.lists(children, max_size=2) | st.dictionaries(st.sampled_from(["k", "a b", "None"]), children, max_size=2)
    ),
    max_leaves=4,
)
NEW_SYNTAX_TEMPLATES = [
    *("gemma4_v5", "lfm2_2_5_v4", "lfm2_v3", "olmo3_instruct_v2"),
    *("minicpm5", "deepseekv4_1_flash", "muse_spark", "inkling"),
]


@pytest.mark.parametrize("template_name", NEW_SYNTAX_TEMPLATES)
@settings(max_examples=20, derandomize=True)
@given(arguments=st.dictionaries(st.sampled_from(["x", "from", "file-path"]), values, max_size=3))
def test_arguments_round_trip(template_name, arguments):
    renderer = get_renderer(template_name)
    properties = {key: {"type": "string"} if isinstance(value, str) else {} for key, value in arguments.items()}
    tools = make_tools({"type": "object", "properties": properties})
    message = CALL | {"tool_calls": [make_tool_call("c00000000", "weather", arguments)] * 2}
    (sequence,) = tokenize_conversation(renderer, [QUESTION, message], tools=tools)
    parsed = sample_message(renderer, sequence.token_ids[sequence.trained.index(1) :], tools)
    assert json.dumps(get_arguments(parsed), sort_keys=True) == json.dumps([arguments] * 2, sort_keys=True)


@pytest.mark.parametrize("template_name", NEW_SYNTAX_TEMPLATES)
@settings(max_examples=20, derandomize=True)
@given(data=st.data())
def test_corrupted_call_parses_to_serializable_message(template_name, data):
    renderer = get_renderer(template_name)
    (sequence,) = tokenize_conversation(renderer, [QUESTION, CALL], tools=make_tools())
    completion = get_trained_text(renderer, sequence)
    start = data.draw(st.integers(0, len(completion) - 1))
    completion = completion[:start] + data.draw(strings) + completion[start + data.draw(st.integers(0, 4)) :]
    message = sample_message(renderer, completion)
    assert all(isinstance(arguments, dict) for arguments in get_arguments(message))
    assert json.loads(json.dumps(message)) == message


POSTCODE_SCHEMA = {"properties": {"city": {"type": "string"}}}


@pytest.mark.parametrize(
    "parameters",
    [
        {"$ref": "#/$defs/Query", "$defs": {"Query": POSTCODE_SCHEMA}},
        {"type": "object", "allOf": [POSTCODE_SCHEMA]},
        {"oneOf": [{"properties": {"latitude": {"type": "number"}}}, POSTCODE_SCHEMA]},
        {"type": "object", "properties": {"city": {"type": "enum", "enum": ["75001", "75002"]}}},
        {"type": "object", "properties": {"city": {"pattern": "^[0-9]{5}$"}}},
        {"city": {"type": "str"}, "properties": {"type": "list"}},
    ],
)
def test_digits_stay_a_string_under_an_indirect_schema(parameters):
    completion = "<tool_call>\n<function=weather>\n<parameter=city>\n75001\n</parameter>\n</function>\n</tool_call>"
    message = sample_message(get_renderer("qwen3_coder"), completion + "<|im_end|>", make_tools(parameters))
    assert get_arguments(message) == [{"city": "75001"}]
