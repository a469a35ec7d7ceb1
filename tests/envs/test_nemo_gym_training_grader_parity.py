"""Compares the training environments with NeMo Gym's servers, on generated completions and on its example data."""

import json
import random
from importlib.util import find_spec

import pytest
from support.grader_cases import assert_only_listed_differences, read_listed_differences, score_requests
from support.mock_endpoint import serve_mock_endpoint
from support.nemo_gym_graders import grade_with_nemo_gym, make_verify_request, read_example_rollouts
from support.nemo_gym_servers import NEMO_GYM_VENV, SKIP_REASON
from support.rule_grader_cases import (
    generate_nvarc_program_cases,
    generate_text_cases,
    generate_tool_call_cases,
)
from support.tiny_models import read_lines

import rollforge
from rollforge.config.evaluation import CheckSettings
from rollforge.envs.mixture import EnvMixture

pytestmark = pytest.mark.skipif(bool(SKIP_REASON), reason=str(SKIP_REASON))

TOOL_CALL_SERVER = "single_step_tool_use_with_argument_comparison"
SERVERS = {"tool_call": TOOL_CALL_SERVER, "format": "format_verification", "terminus": "terminus_judge"}
MODEL_REFERENCE = {"type": "responses_api_models", "name": "unused"}
JUDGE_CONFIG = {"judge_model_server": MODEL_REFERENCE, "judge_responses_create_params": {"input": []}}
TERMINUS_CONFIG = {"enable_string_similarity": True, "enable_llm_judge": False, "string_similarity_threshold": 0.9}
F1_CONFIG = dict.fromkeys(["parallel_tool_call_rewarding", "allow_subset", "allow_superset"], True)
# A judge that answers YES if the number after "criterion-" occurs after "answer-", in both servers' verdict formats.
RUBRIC_JUDGE = r"""
import re
from types import SimpleNamespace

async def call_judge(client, json, **arguments):
    text = json.input[-1].content
    is_met = re.search(r"criterion-(\d)", text)[1] in re.search(r"answer-(\d*)", text)[1]
    content = '[[YES]] {"result": "PASS"}' if is_met else '[[NO]] {"result": "FAIL"}'
    return SimpleNamespace(output=[SimpleNamespace(type="message", role="assistant", content=content)])

app.call_judge = call_judge
"""
# A judge that rates a response with its first character, and ranks a pair with the first one's second character.
PAIRWISE_JUDGE = """
async def compare_pair(self, history, *responses, **arguments):
    first, second = map(app.extract_output_text, responses)
    return float(first[0]), float(second[0]), float(first[1])

app.GenRMCompareResourcesServer._run_single_comparison = compare_pair
"""


@pytest.mark.parametrize("env", ["calendar", "equivalence_rule", "format", "nvarc", "string_match", "terminus"])
def test_text_rewards_differ_from_nemo_gym_only_as_documented(env, tmp_path):
    cases = generate_text_cases(env, 1000) + (generate_nvarc_program_cases() if env == "nvarc" else [])
    requests = [case.request for case in cases]
    peer_rewards = grade_with_nemo_gym(SERVERS.get(env, env), requests, TERMINUS_CONFIG if env == "terminus" else None)
    rewards = score_requests(tmp_path, env, requests, env_args={"packages": []} if env == "nvarc" else {})
    assert_only_listed_differences(cases, rewards, peer_rewards, read_listed_differences(env, "NeMo Gym"))


@pytest.mark.parametrize(
    ("agent_prefix", "config"),
    [
        ("", {}),
        ("search_pivot_", {"word_count_similarity_threshold": 0.3}),
        ("parallel_tool_calls_", F1_CONFIG | {"parallel_tool_call_reward_mode": "f1"}),
    ],
)
def test_tool_call_rewards_differ_from_nemo_gym_only_as_documented(agent_prefix, config, tmp_path):
    cases = generate_tool_call_cases(500, agent_prefix)
    requests = [case.request for case in cases]
    config = {"tool_call_comparator_config": {"word_count_similarity_threshold": 0.1} | config}
    peer_rewards = grade_with_nemo_gym(TOOL_CALL_SERVER, requests, config)
    rewards = score_requests(tmp_path, "tool_call", requests)
    assert_only_listed_differences(cases, rewards, peer_rewards, read_listed_differences("tool_call", "NeMo Gym"))


@pytest.mark.parametrize("rule", ["seq_match", "weighted_seq_match"])
def test_similarity_rewards_equal_nemo_gym(rule, tmp_path):
    requests = [case.request for case in generate_text_cases("equivalence_rule", 200) if not case.features]
    rewards = score_requests(tmp_path, "equivalence_rule", requests, env_args={"grading_rule": rule})
    assert rewards == pytest.approx(grade_with_nemo_gym("equivalence_rule", requests, {"grading_rule": rule}))


@pytest.mark.parametrize(("server", "mode"), [("multichallenge", "weighted"), ("inverse_if", "mean")])
def test_rubric_rewards_equal_nemo_gym_with_same_verdicts(server, mode, tmp_path):
    def generate_verdict(messages):
        case = json.loads(messages[-1]["content"])
        return "[[YES]]" if case["criterion"][-1] in case["response"] else "[[NO]]"

    def make_item(digit):
        if server == "inverse_if":
            return {"id": f"C{digit}", "criteria": f"criterion-{digit}"}
        return {"question": f"criterion-{digit}", "pass_criteria": rng.choice(["YES", "NO"]), "weight": digit}

    rng = random.Random(0)
    requests = [
        make_verify_request({"rubric": list(map(make_item, rng.sample(range(1, 10), 3)))}, f"answer-{index**3}")
        for index in range(100)
    ]
    config = JUDGE_CONFIG | {"aggregation_mode": mode}
    if server == "inverse_if":
        config |= {"default_judge_prompt_template": "{model_response} {criteria}", "default_judge_system_prompt": ""}
    with serve_mock_endpoint(generate_verdict) as endpoint:
        rewards = score_requests(tmp_path, "rubric", requests, env_args={"model": "judge", "base_url": endpoint.url})
    assert rewards == pytest.approx(grade_with_nemo_gym(server, requests, config, RUBRIC_JUDGE))


@pytest.mark.parametrize("strategy", ["circular", "all_pairs"])
def test_pairwise_rewards_equal_nemo_gym_with_same_verdicts(strategy, tmp_path):
    def generate_verdict(messages):
        first, second = (message["content"] for message in messages[-2:])
        return json.dumps({"score_1": int(first[0]), "score_2": int(second[0]), "ranking": int(first[1])})

    rng = random.Random(0)
    groups = [
        [make_verify_request({}, f"{rng.randint(1, 5)}{rng.randint(1, 6)}{'.' * rng.randrange(9)}") for _ in range(5)]
        for _ in range(20)
    ]
    records = [
        request | {"_ng_task_index": task_index, "_ng_rollout_index": rollout_index, "reward": 0}
        for task_index, group in enumerate(groups)
        for rollout_index, request in enumerate(group)
    ]
    (tmp_path / "rollouts.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    with serve_mock_endpoint(generate_verdict) as endpoint:
        arguments = {"model": "judge", "base_url": endpoint.url, "prompt_format": "genrm"}
        arguments |= {"comparison_strategy": strategy, "answer_length_penalty": 0.25}
        rollforge.score(
            tmp_path / "rollouts.jsonl", env="pairwise_judge", env_args=arguments, out=str(tmp_path / "run")
        )
    episodes = sorted(read_lines(tmp_path / "run/episodes.jsonl"), key=lambda item: (item["group"], item["sample"]))

    config = {"genrm_model_server": MODEL_REFERENCE, "genrm_responses_create_params": {"input": []}}
    config |= {"comparison_strategy": strategy, "group_answer_length_penalty_coeff": 0.25}
    requests = [
        {"conversation_history": [], "response_objs": [request["response"] for request in group]} for group in groups
    ]
    peer_rewards = grade_with_nemo_gym("genrm_compare", requests, config, PAIRWISE_JUDGE, route="compare")
    expected = [reward for group_rewards in peer_rewards for reward in group_rewards]
    assert [episode["reward"] for episode in episodes] == pytest.approx(expected)


@pytest.mark.parametrize("env", ["tool_call", "instruction_following", "calendar", "format", "nvarc"])
def test_example_rollouts_match_recorded_rewards(env, tmp_path):
    requests, recorded_rewards = read_example_rollouts(SERVERS.get(env, env))
    env_args = {}
    if env == "nvarc" and not find_spec("scipy"):  # one of its programs imports SciPy
        env_args["packages"] = []
        recorded_rewards[3] = 0
    assert score_requests(tmp_path, env, requests, env_args=env_args) == recorded_rewards


@pytest.mark.parametrize(
    ("env", "server"),
    [
        *SERVERS.items(),
        *((env, env) for env in ("instruction_following", "calendar", "nvarc", "string_match", "equivalence_rule")),
        ("rubric", "multichallenge"),
        ("rubric", "inverse_if"),
        ("pairwise_judge", "genrm_compare"),
        ("structured_output", "structured_outputs"),
    ],
)
def test_example_rows_load_unchanged(env, server):
    paths = list(NEMO_GYM_VENV.glob(f"lib/*/site-packages/resources_servers/{server}/data/*example.jsonl"))
    arguments = {"model": "judge", "base_url": "http://127.0.0.1:1"} if env in ("rubric", "pairwise_judge") else {}
    arguments |= {"packages": []} if env == "nvarc" else {}  # the default, SciPy, is optional
    settings = CheckSettings(env=env, env_args=arguments)
    task_counts = [len(list(EnvMixture(settings).load_tasks(str(path), "train", settings))) for path in paths]
    assert task_counts == [len(read_lines(path)) for path in paths] != []
