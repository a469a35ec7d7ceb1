"""Tests of the built-in graders' inputs: the final text, the tool calls of every turn, and a row's context."""

import json

import pytest
from support.grader_cases import score_requests
from support.nemo_gym_graders import make_message_item, make_verify_request
from support.scripted_episodes import assert_rewards, make_call, needs_sandbox, play_episode
from support.servers import start_env_server

import rollforge

REASONING_FORMATS = [
    "<think>{}</think>{}",
    "{}</think>\n\n{}",
    "<|channel>thought\n{}<channel|>{}",
    "[THINK]{}[/THINK]{}",
    "<|channel|>analysis<|message|>{}<|end|><|start|>assistant<|channel|>final<|message|>{}",
]


@pytest.mark.parametrize(
    ("env", "row", "correct_answer"),
    [
        ("math", {"answer": "31"}, r"\boxed{31}"),
        ("sums", {"answer": "31"}, "31"),
        ("guess_number", {"secret": 31}, "31"),
        ("mcqa", {"options": ["iron", "tin"], "answer": "B"}, r"\boxed{B}"),
        ("structured_output", {"schema": {"type": "array"}}, "[31]"),
        pytest.param(
            "reasoning_gym",
            {"answer": "31", "metadata": {"source_dataset": "basic_arithmetic"}},
            "<answer>31</answer>",
            marks=needs_sandbox,
        ),
    ],
)
def test_reasoning_is_not_graded(env, row, correct_answer):
    cases = [(row, template.format(correct_answer, "I give up."), 0) for template in REASONING_FORMATS]
    cases += [(row, template.format("Try 5 or 6.", correct_answer), 1) for template in REASONING_FORMATS]
    assert_rewards(env, [*cases, (row, f"[THINK]{correct_answer}", 0)])


def make_call_items(name, **arguments):
    """Return the output items of a call and its result, as NeMo Gym's agent records them."""
    return [
        {"type": "function_call", "call_id": name, "name": name, "arguments": json.dumps(arguments)},
        {"type": "function_call_output", "call_id": name, "output": '{"detail": "Not Found"}'},
    ]


BOOK = make_call_items("book", seats=2)
PAY = make_call_items("pay", card="visa")
DONE = [make_message_item("Done.")]
EXPECTS_BOOK = {"expected_answers": [make_call("book", seats=2)]}
AFTER_BOOKING = {"responses_create_params": {"input": [{"role": "user", "content": "Book and pay."}, *BOOK]}}
ROLLOUTS = [
    (EXPECTS_BOOK, BOOK + DONE, 1),
    (EXPECTS_BOOK, PAY + BOOK[:1], 0),
    (EXPECTS_BOOK, BOOK + BOOK + DONE, 0),
    ({"expected_answers": [make_call("pay"), make_call("book")]}, BOOK + PAY + DONE, 1),
    ({"expected_answers": []}, BOOK + DONE, 0),
    (AFTER_BOOKING | {"expected_answers": [make_call("pay")]}, PAY + DONE, 1),
    (AFTER_BOOKING | EXPECTS_BOOK, DONE, 0),
]


def score_rollouts(directory, env, rollouts):
    return score_requests(directory, env, [make_verify_request(row, output) for row, output, _ in rollouts])


def test_score_counts_calls_of_every_turn(tmp_path):
    assert score_rollouts(tmp_path, "function_call", ROLLOUTS) == [reward for *_, reward in ROLLOUTS]


def test_verify_counts_calls_of_every_turn():
    with start_env_server("function_call") as server:
        responses = [server.send_request("/verify", make_verify_request(row, output))[1] for row, output, _ in ROLLOUTS]
    assert [response["reward"] for response in responses] == [reward for *_, reward in ROLLOUTS]


def test_structured_output_grades_tool_call_before_final_message(tmp_path):
    row = {"schema": {"required": ["seats"]}, "response_mode": "tool_call"}
    rollouts = [(row, BOOK + DONE, 1), (row, PAY + BOOK[:1], 0)]
    assert score_rollouts(tmp_path, "structured_output", rollouts) == [1, 0]


def test_nested_boolean_argument_does_not_match_integer():
    row = {"expected_answers": [make_call("set", flags={"on": [True]})]}
    assert_rewards(
        "function_call", [(row, [make_call("set", flags={"on": [value]})], value is True) for value in (True, 1)]
    )


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        ("function_call", {"expected_answers": [{"name": "book", "parameters": {"seats": 2}}]}, "'arguments'"),
        ("sums", {"answer": {"value": 3}}, "should be a number"),
    ],
)
def test_ungradable_row_raises_input_error(env, row, message):
    with pytest.raises(rollforge.InputError, match=message):
        play_episode(env, row, "3")


def test_valid_documents_are_accepted():
    subschemas = [{"properties": {name: {"type": "integer"}}} for name in ("width", "height")]
    price_row = {"schema": {"properties": {"price": {"multipleOf": 0.01}}}}
    pair_row = {"schema": {"required": ["a", "b"], "additionalProperties": {"type": "string"}}}
    cases = [
        ({"schema_str": json.dumps({"allOf": subschemas})}, '{"width": 1, "height": 2}', 1),
        (price_row, '{"price": 19.99}', 1),
        (price_row, '{"price": 19.995}', 0),
        (pair_row | {"schema_type": "yaml"}, "a: &name x\nb: *name", 1),
        (pair_row | {"schema_type": "yaml"}, "  a: x\n  b: y", 1),
        (pair_row | {"schema_type": "toml"}, "a = 2024-05-01\nb = 'x'", 1),
    ]
    assert_rewards("structured_output", cases)


@pytest.mark.parametrize(("env", "fields"), [("math", {"answer": 3}), ("mcqa", {"options": ["2", "3"], "answer": "B"})])
@pytest.mark.parametrize("template", [None, "Read: {context}\n{prompt}"])
def test_context_appears_in_prompt_exactly_once(env, fields, template):
    row = fields | {"prompt": None, "question": "How many owls?", "context": "Three owls sat.", "passage": ["At dusk."]}
    prompt = play_episode(env, row, "3", prompt_template=template).messages[0]["content"]
    assert [prompt.count(text) for text in ("Three owls sat.", "At dusk.", "How many owls?")] == [1, 1, 1]
