"""Tests of findings: the diagnostics that are computed from a run's metrics and episodes."""

import io
import random
import re
import traceback

import orjson
import pytest
from safetensors.torch import load_file, save_file
from support.offline_datasets import FAST_TRAINING_SETTINGS, make_slider_dataset
from support.tiny_models import save_tiny_model
from support.viewer_runs import HEALTHY_METRICS, make_episode

import rollforge
from rollforge.config.algorithm import UsedBy
from rollforge.config.algorithm_specs import ONLINE_ALGORITHMS
from rollforge.config.evaluation import EvalSettings
from rollforge.config.offline_rl import ControlEvalSettings, ControlTrainSettings
from rollforge.config.train import TrainSettings
from rollforge.runs.directory import EPISODES, EVAL_EPISODES, EVAL_METRICS, METRICS
from rollforge.runs.findings import compute_evaluation_findings, compute_training_findings
from rollforge.viewer.runs import RunIndex

LANGUAGE_SETTINGS = TrainSettings(model="m", env="sums").to_record()
CQL_SETTINGS = ControlTrainSettings(algo="cql").to_record()


def make_log_opener(**records):
    """Return a function that opens each named list of `records` as an in-memory JSONL file."""
    files = {name: b"".join(orjson.dumps(record) + b"\n" for record in lines) for name, lines in records.items()}
    return lambda name: io.BytesIO(files.get(name, b""))


def compute_synthetic_findings(settings, steps=100, rewards=(), **curves):
    """Return the findings for synthetic metrics. Each curve maps training progress in (0, 1] to a value, with 10%
    noise.
    """
    noise = random.Random(0)
    lines = []
    for step in range(1, steps + 1):
        values = {name: curve(step / steps) for name, curve in curves.items()}
        values = values if "critics" in settings else HEALTHY_METRICS | values
        lines.append({"step": step} | {name: value * noise.uniform(0.9, 1.1) for name, value in values.items()})
    return compute_training_findings(
        settings, make_log_opener(**{METRICS: lines, EPISODES: [make_episode(reward=reward) for reward in rewards]})
    )


@pytest.mark.parametrize(
    ("settings", "curves", "title", "advice"),
    [
        (
            LANGUAGE_SETTINGS,
            {"equal_group_share": lambda t: 0.9 * t},
            "Most groups have equal rewards",
            "sampling_rounds (now 1)",
        ),
        (
            LANGUAGE_SETTINGS,
            {"cut_share": lambda t: 0.8},
            "Most completions are truncated",
            "Raise max_new_tokens (now 256).",
        ),
        (
            LANGUAGE_SETTINGS,
            {"cut_share": lambda t: 0.8, "turns": lambda t: 4},
            "Most completions are truncated",
            "max_turns (now 10)",
        ),
        (LANGUAGE_SETTINGS, {"entropy": lambda t: 2 * 0.01**t}, "Entropy has collapsed", "lr (now 5e-06)"),
        (LANGUAGE_SETTINGS, {"logprob_gap": lambda t: 0.04 * t}, "The log-prob gap is growing", "precision (now auto)"),
        (
            LANGUAGE_SETTINGS | {"max_staleness": 4},
            {"logprob_gap": lambda t: t},
            "The log-prob gap is growing",
            "staleness (now 4)",
        ),
        (
            LANGUAGE_SETTINGS | {"sampler": "vllm", "importance_cap": 0},
            {"logprob_gap": lambda t: 0.2},
            "The log-prob gap is large",
            "importance_cap (now 0)",
        ),
        (
            LANGUAGE_SETTINGS,
            {"entropy": lambda t: 2 if t < 0.015 else 0.01},
            "Entropy has collapsed",
            "kl (now 0)",
        ),  # immediately
        (
            LANGUAGE_SETTINGS,
            {"reward": lambda t: t if t < 0.8 else 0.3},
            "The reward has fallen",
            "Lower lr (now 5e-06)",
        ),
        (LANGUAGE_SETTINGS, {"failed": lambda t: 3}, "Many episodes fail", "env_timeout (now 600)"),
        (CQL_SETTINGS, {"q": lambda t: 300 * t}, "Q-values are diverging", "raise cql_weight (now 1)"),
        (CQL_SETTINGS, {"q": lambda t: -300 * t}, "Q-values are diverging", "lower cql_weight (now 1)"),
        (CQL_SETTINGS, {"q": lambda t: 1e5}, "Q-values are diverging", "critic_lr (now 0.001)"),
        (
            CQL_SETTINGS,
            {"q": lambda t: 900 * t**3 * (-1) ** round(100 * t)},
            "Q-values are diverging",
            "tau (now 0.01)",
        ),
    ],
)
def test_each_unhealthy_curve_gives_one_finding_that_names_a_setting(settings, curves, title, advice):
    (finding,) = compute_synthetic_findings(settings, **curves)
    assert finding.title == title
    assert advice in finding.advice
    assert "steps 81 to 100" in finding.evidence


@pytest.mark.parametrize(
    ("settings", "curves"),
    [
        (LANGUAGE_SETTINGS, {"cut_share": lambda t: 1 - t, "equal_group_share": lambda t: 1 - t}),  # recovered
        (LANGUAGE_SETTINGS, {"reward": lambda t: t}),
        (LANGUAGE_SETTINGS, {"reward": lambda t: -200}),
        (LANGUAGE_SETTINGS, {"reward": lambda t: float(t in (0.1, 0.15, 0.3))}),  # rare successes
        (LANGUAGE_SETTINGS, {"entropy": lambda t: 1.5 - t}),
        (LANGUAGE_SETTINGS, {"entropy": lambda t: 0.05}),
        (LANGUAGE_SETTINGS, {"logprob_gap": lambda t: 1e-4 * t}),  # rounding
        (LANGUAGE_SETTINGS, {"logprob_gap": lambda t: 0.015 + 5 * (t == 1)}),  # bfloat16, and one spike
        (LANGUAGE_SETTINGS | {"algo": "distill"}, {"equal_group_share": lambda t: 1}),
        (LANGUAGE_SETTINGS | {"algo": "own.py:Ppo"}, {"equal_group_share": lambda t: 1, "value_loss": lambda t: 1}),
        (CQL_SETTINGS, {"q": lambda t: 60 * t, "entropy": lambda t: 0.6 - 2 * t}),
        (CQL_SETTINGS, {"q": lambda t: 200 * (1 - 0.001**t)}),  # sparse rewards, converged
    ],
)
def test_healthy_run_has_no_findings(settings, curves):
    assert compute_synthetic_findings(settings, **curves) == []


CONVERGED_CURVES = {"equal_group_share": lambda t: 0.9 * t, "entropy": lambda t: 2 * 0.001**t}
STUCK_TITLES = ["Most groups have equal rewards", "Entropy has collapsed"]


@pytest.mark.parametrize(
    ("reward", "rewards", "titles", "expected_text"),
    [
        (lambda t: 0.2 + 0.7 * t, (0, 1), ["Most tasks are solved"], "give harder tasks"),
        (lambda t: -9 + 8 * t, (-10, 0), ["Most tasks are solved"], "As is usual by then"),
        (lambda t: 0.2 + 0.7 * t, (0, 1, 10), STUCK_TITLES, "Lower lr"),  # learned only the smaller reward
        (lambda t: 0.2 * t, (0, 0.2), STUCK_TITLES, "Lower lr"),  # for example, only a format reward
        (lambda t: 0, (0,), STUCK_TITLES, "has stayed near 0."),
        (lambda t: -1, (-1,), STUCK_TITLES, "Lower lr"),
        (lambda t: 0.95, (0, 1), STUCK_TITLES, "entirely correct, so give harder tasks"),
    ],
)
def test_solved_run_is_distinguished_from_stuck_run(reward, rewards, titles, expected_text):
    results = compute_synthetic_findings(LANGUAGE_SETTINGS, rewards=rewards, reward=reward, **CONVERGED_CURVES)
    assert [(finding.title, finding.is_warning) for finding in results] == [
        (title, title in STUCK_TITLES) for title in titles
    ]
    assert expected_text in str(results[0])


def test_quickstart_metrics_give_no_warning():
    """The metrics are from the noisiest of three real quickstart runs."""
    columns = {
        "reward": ".19 .41 .31 .31 .5 .81 .66 .62 .41 .88 .84 .72 1 .72 .97 .91 .97 1 .41 .25",
        "equal_group_share": ".25 0 .5 .5 .5 .5 .5 .25 .25 .5 .5 .75 1 .75 .75 .75 .75 1 .75 1",
        "entropy": "1.2 1.6 1.1 1 .9 .38 .26 .24 .38 .12 .08 .057 .014 .068 .063 .043 .016 .0035 .082 .03",
    }
    lines = [
        {"step": index + 1} | {name: float(column.split()[index]) for name, column in columns.items()}
        for index in range(20)
    ]
    (finding,) = compute_training_findings(LANGUAGE_SETTINGS, make_log_opener(**{METRICS: lines}))
    assert (finding.title, finding.is_warning) == ("Most tasks are solved", False)


def test_findings_of_long_run_use_first_middle_and_last_steps():
    curves = {"reward": lambda t: min(t, 1 - t), "entropy": lambda t: 2 if t < 0.001 else 0.01}
    fallen, truncated, collapsed = compute_synthetic_findings(
        LANGUAGE_SETTINGS, 5000, cut_share=lambda t: t > 0.996, **curves
    )
    assert re.search(r"steps 4,981 to 5,000, down from 0\.(4[89]|5)", fallen.evidence)
    assert (truncated.title, collapsed.title) == ("Most completions are truncated", "Entropy has collapsed")


@pytest.mark.parametrize("invalid_value", [float("nan"), float("inf"), 1e308])
def test_non_finite_metric_is_reported(invalid_value):
    (finding,) = compute_synthetic_findings(
        CQL_SETTINGS, q=lambda t: invalid_value if t > 0.5 else 1, reward=lambda t: 0
    )
    assert str(finding).startswith("Some metrics are not finite. In the last steps that is true of q. Lower lr")


def extract_setting_names(results):
    return {name for finding in results for name in re.findall(r"\b[a-z]+(?:_[a-z]+)+|\w+(?= \(now )", finding.advice)}


@pytest.mark.parametrize("algo", ONLINE_ALGORITHMS)
def test_advice_names_only_settings_used_by_algorithm(algo):
    settings = LANGUAGE_SETTINGS | {"algo": algo, "teacher": "big" if algo == "distill" else None}
    unhealthy_curves = {
        "failed": lambda t: 3,
        "cut_share": lambda t: 1,
        "turns": lambda t: 2,
        "logprob_gap": lambda t: t,
    }
    results = compute_synthetic_findings(settings, reward=lambda t: 1 - t, **unhealthy_curves, **CONVERGED_CURVES)
    results += compute_synthetic_findings(
        settings | {"sampler": "vllm", "max_staleness": 1}, equal_group_share=lambda t: 1, **unhealthy_curves
    )
    names = extract_setting_names(results)
    assert len(names) >= 8
    for name in names:
        assert all(
            algo in mark.algorithms for mark in TrainSettings.model_fields[name].metadata if type(mark) is UsedBy
        )


@pytest.mark.parametrize(
    "settings", [EvalSettings(model="m", env="sums", base_url="http://localhost/v1"), ControlEvalSettings(model="m")]
)
def test_evaluation_advice_names_only_evaluation_settings(settings):
    results = compute_evaluation_findings(
        settings.to_record(), {}, make_log_opener(**{EPISODES: [{"reward": None}, {"reward": 1}]})
    )
    assert set() < extract_setting_names(results) <= set(type(settings).model_fields)


@pytest.mark.parametrize("is_held_out", [False, True])
def test_run_with_all_episodes_failed_reports_cause(job, is_held_out):
    def raise_key_error(reply, task):
        raise KeyError("town")

    with pytest.raises(rollforge.RollforgeError, match="KeyError: 'town'"):
        rollforge.train(
            **job | {"env": raise_key_error, "retries": 0} | ({"eval_tasks": "tasks.jsonl"} if is_held_out else {})
        )
    (finding,) = RunIndex("run").by_name["run"].compute_findings()
    assert (finding.title, "held-out" in finding.evidence) == ("Every episode failed", is_held_out)
    assert "KeyError: 'town'" in finding.evidence


def get_findings(directory):
    (run,) = RunIndex(str(directory)).by_name.values()
    return run.compute_findings()


def test_non_finite_logits_are_reported_until_the_run_is_resumed(job, tmp_path):
    weights_path = save_tiny_model(tmp_path / "broken") / "model.safetensors"
    weights = load_file(weights_path)
    save_file(weights | {"model.norm.weight": weights["model.norm.weight"] * float("inf")}, weights_path)
    with pytest.raises(rollforge.RollforgeError, match="not finite"):
        rollforge.train(**job | {"model": tmp_path / "broken", "steps": 1})
    (finding,) = get_findings("run")
    assert finding.title == "The run ended with an error"
    assert "logits are not finite" in finding.evidence

    rollforge.train(**job | {"steps": 1})
    assert not (tmp_path / "run/fatal_error.json").exists()


def test_control_run_divergence_is_reported_after_rejected_resume(tmp_path):
    settings = FAST_TRAINING_SETTINGS | {
        "algo": "iql",
        "data": make_slider_dataset(3),
        "out": tmp_path,
        "steps": 50,
        "critic_lr": 1e30,
    }
    with pytest.raises(rollforge.RollforgeError, match=r"finite|diverged") as raised:
        rollforge.train(**settings | {"log_every": 1})
    with pytest.raises(rollforge.InputError, match="another run"):
        rollforge.train(**settings | {"batch_size": 32})
    assert get_findings(tmp_path)[0].evidence == str(raised.value)


@pytest.mark.parametrize("failing_step", [0, 10, 20])
def test_held_out_failures_are_reported_with_their_cause(failing_step):
    error = "ConnectionError: the judge is down\nSee the status page."
    episodes = [
        make_episode(step, group, reward=None, error=error)
        if step == failing_step and group
        else make_episode(step, group)
        for step in (0, 10, 20)
        for group in range(4)
    ]
    metrics = [{"step": step, "eval_reward": 1} for step in (0, 10, 20)]
    (finding,) = compute_training_findings(
        LANGUAGE_SETTINGS, make_log_opener(**{EVAL_EPISODES: episodes, EVAL_METRICS: metrics})
    )
    assert finding.evidence.startswith(f"75% of the held-out episodes failed at step {failing_step} ")
    assert "ConnectionError: the judge is down" in finding.evidence


def test_reward_errors_are_reported_wherever_they_occur():
    episodes = [make_episode(reward=0.0, reward_error="ValueError: no digit"), *[make_episode()] * 3]
    metrics = [{"step": step, "episodes": 400, "reward_errors": int(step == 7)} for step in range(1, 101)]
    (training,) = compute_training_findings(
        LANGUAGE_SETTINGS, make_log_opener(**{METRICS: metrics, EPISODES: episodes})
    )
    (held_out,) = compute_training_findings(LANGUAGE_SETTINGS, make_log_opener(**{EVAL_EPISODES: episodes}))
    (unfinished,) = compute_evaluation_findings({}, {}, make_log_opener(**{EPISODES: episodes}))
    summary = {"failed_share": 0, "episodes": 4, "reward_errors": 1}
    (finished,) = compute_evaluation_findings({}, summary, make_log_opener(**{EPISODES: episodes}))
    for finding, expected_subject in [
        (training, "under 1% of the episodes in step 7"),
        (held_out, "25% of the held-out episodes at step 1"),
        (unfinished, "25% of the episodes among the last 4"),
        (finished, "25% of the episodes in this evaluation"),
    ]:
        assert expected_subject in finding.evidence
        assert finding.evidence.endswith("ValueError: no digit.")


def test_reward_errors_and_held_out_failures_of_a_real_run_are_reported(job):
    def reward(reply, task):
        if task["answer"] == "unreachable":
            raise ConnectionError("the grader is down\nSee the status page.")
        return 1 / (sum(reply.encode()) % 2)

    held_out_tasks = [{"prompt": f"Say {index}.", "answer": "unreachable" if index > 0 else "0"} for index in range(4)]
    settings = {"eval_tasks": held_out_tasks, "eval_samples": 8, "eval_temperature": 1, "retries": 0, "steps": 2}
    rollforge.train(**job | settings | {"env": reward})
    evidence_by_metric = {finding.metric: finding.evidence for finding in get_findings("run")}
    assert "ZeroDivisionError" in evidence_by_metric["reward_errors"]
    assert "ZeroDivisionError" in evidence_by_metric["eval_reward_errors"]
    assert re.match(r"75% of the held-out .*ConnectionError: the grader is down", evidence_by_metric["eval_failed"])


def raise_multiline_error():
    raise ValueError("quota exceeded\n  for project 7\nMore information is online")


def raise_chained_error():
    try:
        {}["model"]
    except KeyError:
        raise_multiline_error()


def raise_grouped_error():
    try:
        raise_multiline_error()
    except ValueError as error:
        raise ExceptionGroup("in a task", [error]) from None


@pytest.mark.parametrize(
    ("raise_error", "expected_prefix"),
    [
        (raise_multiline_error, ""),
        (raise_chained_error, ""),
        (raise_grouped_error, "ExceptionGroup: in a task (1 sub-exception) "),
    ],
)
def test_multiline_error_is_summarized_from_its_start(raise_error, expected_prefix):
    with pytest.raises(Exception, match=r"quota exceeded|in a task") as raised:
        raise_error()
    error = "".join(traceback.format_exception(raised.value))
    (finding,) = compute_training_findings(
        LANGUAGE_SETTINGS, make_log_opener(**{EPISODES: [make_episode(reward=None, error=error)]})
    )
    assert finding.evidence.endswith(
        f": {expected_prefix}ValueError: quota exceeded for project 7 More information is online."
    )


def test_rounding_does_not_hide_the_change_that_a_finding_reports():
    lines = [{"step": step, "reward": 2.0004 if step <= 80 else 1.9997} for step in range(1, 101)]
    (finding,) = compute_training_findings(LANGUAGE_SETTINGS, make_log_opener(**{METRICS: lines}))
    assert finding.evidence == "It is 1.9997 in steps 81 to 100, down from 2.0004."


def test_truncation_finding_suppresses_duplicate_unparsed_finding():
    def get_titles(**fractions):
        return [
            finding.title
            for finding in compute_evaluation_findings({}, {"failed_share": 0} | fractions, make_log_opener())
        ]

    assert get_titles(cut_share=0.8, unparsed_share=0.8) == ["Most completions are truncated"]
    assert get_titles(cut_share=0.1, unparsed_share=0.8) == ["Most completions have no answer"]


def test_training_prints_findings_and_saves_tokenizer(job, capsys):
    rollforge.train(**job | {"env": lambda reply, task: 1.0, "steps": 2})
    (run,) = RunIndex("run").by_name.values()
    assert [finding.title for finding in run.compute_findings()] == [
        "Most completions are truncated",
        "Most groups have equal rewards",
    ]
    stderr = capsys.readouterr().err
    assert all(str(finding) in stderr for finding in run.compute_findings())
    assert "rollforge view run" in stderr
    assert run.resolve_contained_path("tokenizer.json")


@pytest.mark.parametrize("is_unstable", [False, True])
def test_q_divergence_is_reported_only_for_unstable_training(tmp_path, capsys, is_unstable):
    unstable_settings = {"cql_weight": 0, "critics": 1, "tau": 1, "critic_lr": 0.03} if is_unstable else {}
    settings = (
        FAST_TRAINING_SETTINGS | {"quiet": False, "steps": 300, "log_every": 10, "candidates": 1} | unstable_settings
    )
    rollforge.train(algo="cql", data=make_slider_dataset(3), out=tmp_path / "run", **settings)
    assert ("Q-values are diverging" in capsys.readouterr().err) == is_unstable
