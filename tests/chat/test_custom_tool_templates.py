"""Tests of templates that TRL does not ship: a native tool syntax matches transformers' ids or is rejected."""

from datetime import date

import pytest
from support.model_families import tokenize_conversation
from support.scripted_sampling import sample_turns
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer, save_tiny_model

import rollforge
from rollforge import InputError
from rollforge.chat.renderer import Renderer
from rollforge.data.tool_calls import make_tool_call

QUESTION = {"role": "user", "content": "Is it raining?"}
CALL = {"role": "assistant", "content": "", "tool_calls": [make_tool_call("c00000000", "weather", {"city": "Oslo"})]}
RESULT = {"role": "tool", "tool_call_id": "c00000000", "name": "weather", "content": "Dry."}
PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}}}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Rain.", "parameters": PARAMETERS}}]
TOOL_LISTING = "{% if tools %}<|system|>Functions: {{ tools | tojson }}<|end|>\n{% endif %}"
HERMES_CALL = "<tool_call>{{ call.function | tojson }}</tool_call>"
ACTION_CALL = "Action: {{ call.function.name }} {{ call.function.arguments | tojson }}"


def make_template(call_source):
    calls = "{% for call in m.tool_calls or [] %}" + call_source + "{% endfor %}"
    return CHAT_TEMPLATE.replace("{{ m.content }}", "{{ m.content }}" + calls)


def make_renderer(template):
    tokenizer = make_byte_tokenizer()
    tokenizer.chat_template = template
    return Renderer(tokenizer, day=date(2020, 1, 1))


def test_separate_tool_use_template_is_used():
    renderer = make_renderer({"default": CHAT_TEMPLATE, "tool_use": TOOL_LISTING + make_template(HERMES_CALL)})
    tokenizer = renderer.tokenizer
    for messages, tools in [([QUESTION], None), ([QUESTION], TOOLS), ([QUESTION, CALL, RESULT], TOOLS)]:
        expected = tokenizer.apply_chat_template(messages, tools=tools, add_generation_prompt=True)["input_ids"]
        assert list(renderer.encode_prompt(messages, tools or ())) == expected

    (sequence,) = tokenize_conversation(renderer, [QUESTION, CALL], tools=TOOLS)
    completion = sequence.token_ids[sequence.trained.index(1) :]
    first, second = sample_turns(renderer, [QUESTION], [completion, "No."], [[RESULT]], TOOLS)
    assert first.message == CALL
    assert second.sequence.token_ids[: second.prompt_tokens] == expected


@pytest.mark.parametrize(
    "template",
    [
        pytest.param(make_template(ACTION_CALL), id="unknown syntax"),
        pytest.param(make_template("{% if tools %}" + ACTION_CALL + "{% endif %}"), id="calls only with tools"),
        pytest.param(make_template("<call>{{ call.id }} {{ call.function.arguments }}</call>"), id="name in the id"),
        pytest.param({"default": CHAT_TEMPLATE, "tool_use": make_template(ACTION_CALL)}, id="separate template"),
        pytest.param(TOOL_LISTING + CHAT_TEMPLATE, id="calls in the content"),
    ],
)
def test_unknown_tool_syntax_is_not_replaced_by_the_default(template):
    renderer = make_renderer(template)
    assert renderer.decode_tokens(renderer.encode_prompt([QUESTION])) == "<|user|>Is it raining?<|end|>\n<|assistant|>"
    for messages, tools in [([QUESTION], TOOLS), ([QUESTION, CALL, RESULT], [])]:
        with pytest.raises(InputError, match="a tool syntax of its own that is not supported"):
            renderer.encode_prompt(messages, tools)


def test_template_that_drops_results_keeps_its_call_syntax():
    call_source = "[TOOL_CALLS]{{ call.function.name }}[ARGS]{{ call.function.arguments | tojson }}"
    renderer = make_renderer(make_template(call_source).replace("in messages", "in messages if m.role != 'tool'"))
    (turn,) = sample_turns(renderer, [QUESTION], ['[TOOL_CALLS]weather[ARGS]{"city": "Oslo"}<|end|>'], tools=TOOLS)
    assert turn.message == CALL
    with pytest.raises(InputError, match="drops their results"):
        renderer.encode_prompt([QUESTION, CALL, RESULT], TOOLS)


def test_unknown_tool_syntax_is_rejected_with_model_name_before_sampling(tmp_path):
    class Forecast:
        def weather(self, city: str) -> str:
            """Return the forecast."""
            return "Dry."

        def reward(self, reply):
            return 1

    model = tmp_path / "action-model"
    save_tiny_model(model)
    (model / "chat_template.jinja").write_text(make_template(ACTION_CALL))
    with pytest.raises(InputError, match=r"the chat template of model '.*action-model' has a tool syntax"):
        rollforge.evaluate(model=str(model), env=Forecast, tasks=[{"prompt": "Rain?"}], out=tmp_path / "run")
