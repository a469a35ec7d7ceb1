"""Seeded runs must reproduce the recorded curves. The tolerance allows for rounding differences between CPUs."""

import json

import pytest
from support.offline_datasets import RECORDED_DIRECTORY
from support.reference_runs import RUNS
from support.released_sampling import use_released_uniforms

from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS, LANGUAGE_ALGORITHMS

EXPECTED = json.loads((RECORDED_DIRECTORY / "reference_results.json").read_text())


@pytest.mark.parametrize("name", RUNS)
def test_seeded_run_matches_recorded_curves(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = {metric: pytest.approx(curve, rel=1e-3, abs=1e-4) for metric, curve in EXPECTED[name].items()}
    with use_released_uniforms():
        assert RUNS[name]() == expected


def test_every_algorithm_has_a_reference_run():
    assert {*LANGUAGE_ALGORITHMS, *(f"continuous_{algo}" for algo in CONTROL_ALGORITHMS)} <= EXPECTED.keys()
