"""Tests of the rule-based training environments: their rewards, their row validation and their routing."""

import json

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support.grader_cases import score_requests
from support.rule_grader_cases import (
    TEXT_ENVIRONMENTS,
    generate_nvarc_program_cases,
    generate_text_cases,
    generate_tool_call_cases,
    generate_xml_and_csv_cases,
)
from support.scripted_episodes import assert_rewards, make_call, needs_sandbox, play_episode

from rollforge import InputError
from rollforge.config.evaluation import CheckSettings
from rollforge.envs.builtin import code
from rollforge.envs.mixture import EnvMixture
from rollforge.utils.log import warn_once

GRID_ROW = {"test_input": [[1]], "expected_output": [[2]]}
TERMINUS_ROW = {"expected_answer": {"analysis": "", "plan": "", "commands": []}}


def assert_case_rewards(directory, env, cases, **overrides):
    rewards = score_requests(directory, env, [case.request for case in cases], **overrides)
    assert rewards == [case.reward for case in cases]


@pytest.mark.parametrize("env", TEXT_ENVIRONMENTS)
def test_generated_completions_get_expected_rewards(env, tmp_path):
    assert_case_rewards(tmp_path, env, generate_text_cases(env, 150))


def test_tool_call_rule_follows_agent_name(tmp_path):
    prefixes = ("", "swe_pivot_", "search_pivot_", "parallel_tool_calls_")
    cases = [case for prefix in prefixes for case in generate_tool_call_cases(60, prefix)]
    assert_case_rewards(tmp_path, "tool_call", cases)


def test_xml_and_csv_documents_get_expected_rewards(tmp_path):
    assert_case_rewards(tmp_path, "structured_output", generate_xml_and_csv_cases())


@needs_sandbox
def test_nvarc_programs_get_expected_rewards(tmp_path):
    assert_case_rewards(tmp_path, "nvarc", generate_nvarc_program_cases(), env_args={"packages": []})


def test_exact_call_scoring_rejects_surplus_calls():
    call = make_call("find", city="Oslo")
    row = {"expected_action": call, "tools": [{"name": "find", "parameters": {}}]}
    cases = [(row, [[call]], 1), (row, [[call, call]], 0)]
    assert_rewards("tool_call", cases, env_args={"call_scoring": "exact"})


def test_expected_call_in_chat_completions_format_is_accepted():
    action = {"id": "1", "type": "function", "function": {"name": "find", "arguments": '{"city": "Oslo"}'}}
    row = {"expected_action": action, "tools": [{"name": "find"}]}
    assert_rewards("tool_call", [(row, [make_call("find", city="Oslo")], 1), (row, [make_call("find")], 0)])


def test_expected_action_from_parquet_has_no_null_padding(tmp_path):
    actions = [make_call("find", city="Oslo"), make_call("wait", minutes=3), {"type": "message"}]
    rows = [{"prompt": "?", "tools": [{"name": "find"}, {"name": "wait"}], "expected_action": call} for call in actions]
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "tasks.parquet")
    settings = CheckSettings(env="tool_call", tasks=str(tmp_path / "tasks.parquet"))
    tasks = EnvMixture(settings).load_tasks(settings.tasks, "train", settings)
    assert [task.row["expected_action"] for task in tasks] == actions


@pytest.mark.parametrize("env", ["tool_call", "function_call"])
def test_expected_call_to_undeclared_tool_logs_warning(env, capsys):
    warn_once.cache_clear()
    row = {"expected_calls": [make_call("find")]}
    play_episode(env, row | {"tools": [{"name": "find"}]}, "")
    assert not capsys.readouterr().err
    play_episode(env, row | {"tools": [{"name": "search"}]}, "")
    assert "a call to 'find', which is not one of its 'tools'" in capsys.readouterr().err
    play_episode(env, row, "")
    assert "have no 'tools'" in capsys.readouterr().err


@needs_sandbox
@pytest.mark.parametrize(
    ("env", "row", "package"),
    [
        ("nvarc", GRID_ROW | {"agent_mode": "inductive"}, "scipy"),
        ("code", {"unit_tests": {"inputs": [""], "outputs": ["1"]}}, "sortedcontainers"),
    ],
)
def test_missing_default_package_is_rejected(env, row, package, monkeypatch):
    monkeypatch.setattr(code, "is_package_installed", lambda name: name != package)
    with pytest.raises(InputError, match=f"pip install {package}"):
        play_episode(env, row, "")


def test_csv_number_has_only_ascii_digits():
    row = {"schema": {"properties": {"count": {"type": "integer"}}}, "schema_type": "csv"}
    cases = [(row, "count\n10", 1), (row, "count\n1_0", 0), (row, "count\n\N{ARABIC-INDIC DIGIT ONE}", 0)]
    assert_rewards("structured_output", cases)


def test_flat_format_row_applies_both_rules():
    row = {"regex": "^- ", "min_matches": "2", "expected_markers": "[2]", "marker_regex": r"\[\d\]"}
    assert_rewards("format", [(row, "- a\n- b [2]", 1), (row, "- a [2]", 0), (row, "- a [1]\n- b [2]", 0)])


def test_calendar_ignores_null_events_and_requires_text():
    assert_rewards("calendar", [({"exp_cal_state": {"0": None}}, "Noted.", 1), ({"exp_cal_state": {}}, "", 0)])


@pytest.mark.parametrize(
    ("env", "row"),
    [
        ("calendar", {"events": [{"duration": 30}]}),
        ("string_match", {"answer": "12.5", "extraction_mode": "full_response"}),
        ("string_match", {"answer": "12.5"}),
        ("nvarc", GRID_ROW),
        ("terminus", TERMINUS_ROW),
        ("structured_output", {"schema": {"type": "integer"}, "schema_type": "xml"}),
        ("structured_output", {"schema": {"type": "integer"}, "schema_type": "csv"}),
    ],
)
def test_degenerate_completions_score_zero(env, row):
    units = ['[{"a":', "[{}", "\\boxed{", "\\text{", "9", "1,000", "answer: ", " ", '"', "\x00", "<a>"]
    completions = [unit * 20_000 for unit in units] + ["1e999", "<a>" * 20_000 + "</a>" * 20_000]
    assert_rewards(env, [(row, completion, 0) for completion in completions])


def test_backtracking_pattern_exceeds_cpu_limit_and_scores_zero():
    row = {"regex": "^(a+)+$"}
    assert_rewards("format", [(row, "a" * 60 + "b", 0), (row, "aaa", 1)], env_args={"seconds": 0.2})


@pytest.mark.parametrize(
    ("env", "row", "message"),
    [
        ("tool_call", {"expected_action": {"name": "f", "args": {}}}, "'expected_action' should be a call"),
        ("tool_call", {"expected_action": {"type": "function_call_batch", "calls": []}}, "should be a call"),
        ("calendar", {"events": [{"duration": 30, "constraint": "around 2pm"}]}, "event 0 is invalid: its 'constr"),
        ("calendar", {"events": [{"duration": 30, "min_time": "25:00"}]}, "'25:00' is not a time"),
        ("calendar", {"events": [{"event_id": 1, "duration": 5}] * 2}, "each with its own 'event_id'"),
        ("calendar", {"events": [{"duration": 30, "constraints": "at 2pm"}]}, "Did you mean 'constraint'"),
        ("format", {"regex": "("}, "is not a regular expression"),
        ("format", {"verifier": {"type": "length"}}, "its format rule is invalid: type"),
        ("format", {"answer": "a"}, "it has no format rule"),
        ("string_match", {"answer": "a", "extraction_mode": "first"}, "extraction_mode is 'first'"),
        ("string_match", {"answer": ["a", "b"]}, "should be text or a number"),
        ("equivalence_rule", {"answer": {"a": 1}}, "should be text or a number"),
        ("nvarc", GRID_ROW | {"expected_output": [[1, 2], [3]]}, "'expected_output' should be a list of equally"),
        ("nvarc", {"test": [{"input": [[1]], "output": [[1]]}] * 2}, "'test' has 2 pairs"),
        ("terminus", {"expected_answer": json.dumps({"plan": ""})}, "analysis: Field required"),
        ("terminus", TERMINUS_ROW | {"metadata": {"harness": "other"}}, "harness is 'other'"),
    ],
)
def test_invalid_row_is_rejected_before_sampling(env, row, message):
    with pytest.raises(InputError, match=f"row 1: .*{message}"):
        play_episode(env, row, "")


def test_agent_ref_selects_counterpart():
    environments_by_agent = {
        "swe_pivot_single_step_tool_use_with_argument_comparison_agent": "tool_call",
        "instruction_following_simple_agent": "instruction_following",
        "calendar_simple_agent": "calendar",
        "citation_format_simple_agent": "format",
        "freeform_formatting_simple_agent": "format",
        "string_match_simple_agent": "string_match",
        "lc_equivalence_rule_simple_agent": "equivalence_rule",
        "terminus_judge_string_only_simple_agent": "terminus",
        "nvarc_inductive_simple_agent": "nvarc",
        "multichallenge_simple_agent": "rubric",
        "inverse_if_simple_agent": "rubric",
        "genrm_simple_agent_reasoning_off": "pairwise_judge",
        "equivalence_llm_judge_simple_agent": "judge",
    }
    mixture = EnvMixture(CheckSettings(env=sorted(set(environments_by_agent.values()))))
    routes = {agent: mixture.route_row({"agent_ref": {"name": agent}}).name for agent in environments_by_agent}
    assert routes == environments_by_agent


def test_user_environment_takes_precedence_over_absent_counterpart():
    def citation(reply):
        return 0

    mixture = EnvMixture(CheckSettings(env=[citation, "judge"]))
    assert mixture.route_row({"agent_ref": {"name": "citation_format_simple_agent"}}).name == "citation"
    with pytest.raises(InputError, match="'terminus_judge_simple_agent', which names none of"):
        mixture.route_row({"agent_ref": {"name": "terminus_judge_simple_agent"}})


def test_string_match_keeps_the_meaning_of_symbols():
    cases = [
        ("Lima", "**Final Answer:**\n\\[\n\\boxed{Lima}\n\\]", 1),
        ("Lima", "**Answer:** **Lima**.", 1),
        ("A*", "Answer: A*", 1),
        ("*args", "Answer: *args", 1),
        ("102", "Answer: 10²", 0),
        ("-5", "Answer: \N{MINUS SIGN}5", 1),
        ("12 km", "Answer: $12\\,\\text{km}$", 1),
    ]
    assert_rewards("string_match", [({"answer": answer}, completion, reward) for answer, completion, reward in cases])


def test_palindrome_has_several_letters():
    row = {"instruction_id_list": ["keywords:palindrome"], "kwargs": [{}]}
    assert_rewards("instruction_following", [(row, "This is a test", 0), (row, "Nice racecar.", 1)])


def test_xml_and_csv_values_are_validated_against_their_properties():
    def make_row(document_format, property_schema, required=("n",)):
        schema = {"properties": {"n": property_schema}, "required": list(required)}
        return {"schema": schema, "schema_type": document_format}

    integer = {"type": "integer"}
    pets = {"type": "array", "items": {"type": "object", "properties": {"name": {"type": "string"}, "age": integer}}}
    cases = [
        (make_row("xml", integer, required=()), "<p><n>old</n></p>", 0),
        (make_row("xml", integer, required=()), "<p>prose</p>", 0),
        (make_row("xml", integer, required=()), "<n>3</n>", 1),
        (make_row("csv", integer), "I cannot\ndo that", 0),
        (make_row("csv", integer), "n\n1", 1),
        (make_row("csv", integer), "n\nmany", 0),
        (make_row("csv", {"enum": [1, 2]}), "n\n1", 1),
        (make_row("xml", {"const": True}), "<p><n>true</n></p>", 1),
        (make_row("xml", {"allOf": [integer]}), "<p><n>3</n></p>", 1),
        (make_row("xml", pets), "<p><n><name>a</name></n></p>", 1),
    ]
    assert_rewards("structured_output", cases)
