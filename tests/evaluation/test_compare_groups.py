"""`compare` on many runs, grouped over seeds."""

import pytest
from support.viewer_runs import create_run_directory

import rollforge
from rollforge.cli.main import main
from rollforge.errors import InputError
from rollforge.runs.directory import EVAL_METRICS, SUMMARY

REWARDS_BY_LR = {1e-5: [0.31, 0.42, 0.38], 1e-4: [0.52, 0.55, 0.61]}


def create_finished_run(path, reward, **settings):
    run_directory = create_run_directory(path, out=str(path), **settings)
    run_directory.append_records(EVAL_METRICS, [{"step": 0, "eval_reward": 0}, {"step": 9, "eval_reward": reward}])
    run_directory.write_json(SUMMARY, {"steps": 9})


@pytest.fixture
def sweep_directory(tmp_path):
    for lr, rewards in REWARDS_BY_LR.items():
        for seed, reward in enumerate(rewards):
            create_finished_run(tmp_path / f"lr={lr}" / f"seed={seed}", reward, lr=lr, seed=seed)
    return tmp_path


def test_intervals_match_scipy(sweep_directory):
    first, second = rollforge.compare(sweep_directory)["groups"]
    assert (first["settings"], second["settings"]) == ({"lr": 1e-5}, {"lr": 1e-4})
    # From confidence_interval() of scipy.stats.ttest_1samp and ttest_rel.
    assert first["interval"] == pytest.approx([0.231689, 0.508311], abs=1e-5)
    assert second["difference_interval"] == pytest.approx([0.058552, 0.321448], abs=1e-5)
    assert (first["difference"], second["difference"]) == (None, pytest.approx(0.19))


def test_unfinished_runs_and_repeated_seeds_are_excluded(sweep_directory, capsys):
    create_run_directory(sweep_directory / "unfinished", lr=1e-5, seed=3)
    create_finished_run(sweep_directory / "repeated", 1.0, lr=1e-5, seed=0)
    assert main(["compare", str(sweep_directory)]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[1].split()[:3] == ["1e-05", "3", "0.37"]
    assert "same settings and seed" in lines[3]
    assert "has not finished" in lines[4]


def test_difference_uses_only_common_seeds(sweep_directory):
    create_finished_run(sweep_directory / "more", 9.0, lr=1e-4, seed=7)
    group = rollforge.compare(sweep_directory)["groups"][1]
    assert (len(group["seeds"]), group["paired_seeds"], group["difference"]) == (4, 3, pytest.approx(0.19))


def test_missing_metric_or_run_is_rejected(sweep_directory):
    with pytest.raises(InputError, match="Did you mean 'eval_reward'"):
        rollforge.compare(sweep_directory, metric="eval_rewad")
    with pytest.raises(InputError, match="is not a run directory"):
        rollforge.compare(sweep_directory, sweep_directory / "missing")
