"""Selecting a policy: loadable checkpoints, FQE validation, best/ and the comparison of two estimates."""

import json
from pathlib import Path

import numpy as np
import pytest
from support.offline_datasets import FAST_TRAINING_SETTINGS, Slider, make_slider_dataset, write_csv

import rollforge
from rollforge import InputError
from rollforge.evaluation.compare import format_comparison
from rollforge.offline_rl.evaluation import fqe, off_policy

OBSERVATIONS = np.linspace(-2, 2, 9, dtype=np.float32)[:, None]
SETTINGS = FAST_TRAINING_SETTINGS | {"algo": "iql", "gamma": 0.8, "tau": 0.1}


@pytest.fixture(autouse=True)
def use_temporary_directory_and_short_fits(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(fqe, "_MIN_UPDATES", 250)


def read_evaluations(run):
    return [json.loads(line) for line in Path(run, "eval_metrics.jsonl").read_text().splitlines()]


def test_checkpoint_acts_like_a_run_that_ends_at_its_step():
    data = make_slider_dataset(10)
    rollforge.train(**SETTINGS, data=data, steps=4, checkpoint_every=2, out="long")
    rollforge.train(**SETTINGS, data=data, steps=2, out="short")
    checkpoint = Path("long/checkpoints/step-000002")
    Path("long/summary.json").unlink()  # as while the run is in progress
    np.testing.assert_array_equal(*(rollforge.load_policy(path).act(OBSERVATIONS) for path in (checkpoint, "short")))
    returns = [rollforge.evaluate(model=path, env=Slider, samples=2)["mean_reward"] for path in (checkpoint, "short")]
    assert returns[0] == returns[1]
    weights_path = checkpoint / "policy.safetensors"
    weights_path.write_bytes(weights_path.read_bytes()[:-4] + bytes(4))
    with pytest.raises(InputError, match="does not match its checksum"):
        rollforge.load_policy(checkpoint)


def test_best_policy_has_the_highest_simulator_return():
    summary = rollforge.train(**SETTINGS, data=make_slider_dataset(10), steps=12, eval_every=3, env=Slider, out="run")
    assert summary["best"] == max(read_evaluations("run"), key=lambda metrics: metrics["eval_reward"])
    evaluation = rollforge.evaluate(model="run/best", env=Slider, samples=10)
    assert evaluation["mean_reward"] == pytest.approx(summary["best"]["eval_reward"])


def test_best_policy_has_the_highest_fqe_estimate_without_a_simulator():
    eval_data = make_slider_dataset(40, seed=1)
    settings = {"data": make_slider_dataset(40), "eval_data": eval_data, "steps": 20, "eval_every": 10}
    summary = rollforge.train(**SETTINGS, **settings, out="run")
    evaluations = read_evaluations("run")
    assert summary["eval_fqe"] == evaluations[-1]["eval_fqe"]
    assert summary["best"] == max(evaluations, key=lambda metrics: metrics["eval_fqe"])
    estimate = rollforge.evaluate(model="run/best", data=eval_data, temperature=0)["estimates"]["fqe"]
    assert estimate["value"] == pytest.approx(summary["best"]["eval_fqe"])


def test_validation_data_without_rewards_selects_no_policy(caplog):
    data = write_csv("log.csv", [{"obs": 0.5, "action": 0}, {"obs": 1.5, "action": 1}])
    summary = rollforge.train(algo="bc", data=data, eval_data=data, steps=1, out="run")
    assert "held_out_accuracy" in summary
    assert not Path("run/best").exists()
    assert "the validation data has no rewards" in caplog.text


def test_large_dataset_is_estimated_from_a_sample_that_does_not_depend_on_the_seed(monkeypatch):
    monkeypatch.setattr(off_policy, "_MAX_STEPS", 100)
    monkeypatch.setattr(fqe, "_MAX_UPDATES", 2)
    data = make_slider_dataset(40)  # of 10 steps each
    rollforge.train(**SETTINGS, data=data, steps=1, out="run")
    first, second = (rollforge.evaluate(model="run", data=data, seed=seed) for seed in (0, 1))
    assert first["episodes"] == 10
    assert first["logged_value"] == second["logged_value"]
    assert "a random sample of 10 of its 40 episodes" in first["notes"][0]


def test_compare_pairs_two_estimates():
    data = make_slider_dataset(60)
    rollforge.train(**SETTINGS, data=data, steps=1, out="untrained")
    rollforge.train(**SETTINGS, data=data, steps=200, out="trained")
    first, second = (
        rollforge.evaluate(model=model, data=data, temperature=0, out=f"{model}-estimate")
        for model in ("untrained", "trained")
    )
    result = rollforge.compare(first["out"], second["out"])
    assert result["difference"] == pytest.approx(second["mean_reward"] - first["mean_reward"])
    assert 0 < result["interval"][0] < result["difference"] < result["interval"][1]
    assert "estimated by FQE from 60 logged episodes" in format_comparison(result)
    assert rollforge.compare(first["out"], first["out"])["interval"] == [0, 0]

    for overrides, message in [
        ({"data": data, "gamma": 0.5}, r"gamma is 0\.8 in .* and 0\.5"),
        ({"data": make_slider_dataset(3)}, "estimated from different data"),
        ({"env": Slider, "samples": 1}, "is not an off-policy estimate"),
    ]:
        with pytest.raises(InputError, match=message):
            rollforge.compare(first["out"], rollforge.evaluate(model="trained", **overrides)["out"])
