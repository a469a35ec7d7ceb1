"""Compares the built-in graders with NeMo Gym's, on generated completions and on its example rollouts."""

import pytest
from support.grader_cases import (
    assert_only_listed_differences,
    generate_function_call_cases,
    generate_math_cases,
    generate_mcqa_cases,
    generate_structured_output_cases,
    grade_with_math_verify,
    read_listed_differences,
    score_requests,
)
from support.nemo_gym_graders import grade_with_nemo_gym, read_example_rollouts
from support.nemo_gym_servers import SKIP_REASON
from support.rule_grader_cases import generate_xml_and_csv_cases

pytestmark = pytest.mark.skipif(bool(SKIP_REASON), reason=str(SKIP_REASON))

MATH_CONFIG = {
    "should_use_judge": False,
    "judge_model_server": {"type": "responses_api_models", "name": "unused"},
    "judge_responses_create_params": {"input": []},
    "library_verifier_timeout_seconds": 300,  # it counts wall time
}
# The server forks for each answer. Without this, each child would build the parser's tables again.
MATH_WARM_UP = r"""
verifier = app.math_metric((app.LatexExtractionConfig(),), (app.ExprExtractionConfig(), app.LatexExtractionConfig()))
for text in [r"\frac{1}{8}", r"2\sqrt{3}", r"2 \cdot \pi", "(x-1)(x+1)", "x^2 - 1", "2x-y+1=0", "(1,-2)", r"1.5\%"]:
    app._run_math_verify(verifier, "x+1", r"\boxed{" + text + "}")
"""
MCQA_MODES = ["strict_single_letter_boxed", "lenient_boxed", "lenient_answer_colon", "lenient_answer_colon_md"]


def test_math_rewards_differ_from_peers_only_as_documented(tmp_path):
    cases = generate_math_cases(2000)
    requests = [case.request for case in cases]
    rewards = score_requests(tmp_path, "math", requests)
    peer_rewards = {
        "NeMo Gym": grade_with_nemo_gym("math_with_judge", requests, MATH_CONFIG, MATH_WARM_UP, concurrency=4),
        "math-verify": list(map(grade_with_math_verify, cases)),
    }
    for peer in peer_rewards:
        assert_only_listed_differences(cases, rewards, peer_rewards[peer], read_listed_differences("math", peer))


def test_mcqa_rewards_differ_from_nemo_gym_only_as_documented(tmp_path):
    cases = []
    rewards = []
    peer_rewards = []
    for mode in MCQA_MODES:
        mode_cases = generate_mcqa_cases(mode, 1000)
        requests = [case.request for case in mode_cases]
        (tmp_path / mode).mkdir()
        cases += mode_cases
        rewards += score_requests(tmp_path / mode, "mcqa", requests, env_args={"grading_mode": mode})
        peer_rewards += grade_with_nemo_gym("mcqa", requests, {"grading_mode": mode})
    assert_only_listed_differences(cases, rewards, peer_rewards, read_listed_differences("mcqa", "NeMo Gym"))


@pytest.mark.parametrize(
    ("env", "server", "generate_cases"),
    [
        ("function_call", "xlam_fc", generate_function_call_cases),
        ("structured_output", "structured_outputs", generate_structured_output_cases),
    ],
)
def test_structured_rewards_differ_from_nemo_gym_only_as_documented(env, server, generate_cases, tmp_path):
    cases = generate_cases(2000) + (generate_xml_and_csv_cases() if env == "structured_output" else [])
    requests = [case.request for case in cases]
    rewards = score_requests(tmp_path, env, requests)
    peer_rewards = grade_with_nemo_gym(server, requests)
    assert_only_listed_differences(cases, rewards, peer_rewards, read_listed_differences(env, "NeMo Gym"))


@pytest.mark.parametrize(("env", "server"), [("mcqa", "mcqa"), ("function_call", "xlam_fc")])
def test_example_rollouts_get_same_rewards_as_nemo_gym(env, server, tmp_path):
    requests, _ = read_example_rollouts(server)
    assert score_requests(tmp_path, env, requests) == grade_with_nemo_gym(server, requests)


def test_math_example_rollouts_match_recorded_rewards(tmp_path):
    # Without its judge, NeMo Gym rejects one right answer, an identity with the exponent 4033, that it recorded as 1.
    requests, recorded_rewards = read_example_rollouts("math_with_judge")
    assert score_requests(tmp_path, "math", requests, env_args={"seconds": 60}) == recorded_rewards
