"""The observations, masks and reset indices that a control policy accepts."""

import numpy as np
import pytest
from support.offline_datasets import FAST_TRAINING_SETTINGS, write_csv

import rollforge
from rollforge import InputError


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def train_policy(data, **overrides):
    """Return a policy after one update, and the warnings about `data`."""
    summary = rollforge.train(algo="bc", data=data, steps=1, out="run", **FAST_TRAINING_SETTINGS | overrides)
    return rollforge.load_policy("run"), " ".join(summary["data"]["problems"])


def make_rows(observations):
    return [{"episode": 0, "obs": obs, "action": index + 0.5, "reward": 1} for index, obs in enumerate(observations)]


@pytest.mark.parametrize("observations", [[{"x": 0.5, "y": 2.0}, {"x": -1.0, "y": 3.0}], [(0.5, 2.0), (-1.0, 3.0)]])
def test_list_of_nested_observations_is_a_batch(observations):
    policy, _ = train_policy(make_rows(observations))
    np.testing.assert_allclose(policy.act(observations), [policy.act(obs) for obs in observations], rtol=1e-5)


def test_list_of_table_rows_is_a_batch():
    rows = [{"obs_0": level, "action": level, "reward": 1} for level in (0.5, 1.5)]
    policy, _ = train_policy(write_csv("log.csv", rows))
    np.testing.assert_allclose(policy.act(rows)["action"], [policy.act(row)["action"] for row in rows], rtol=1e-5)
    with pytest.raises(InputError, match="none of its items may be a batch"):
        policy.act([{"obs_0": [0.5, 1.5]}])


def test_reset_rejects_integer_mask():
    policy, _ = train_policy(make_rows([0.5, 1.5, 2.5]), history=1)
    policy.act([[0.5]] * 3)
    with pytest.raises(InputError, match="rows repeats an index"):
        policy.reset([0, 0, 1])


def test_act_rejects_non_binary_mask():
    policy, _ = train_policy([{"obs": {"action_mask": [1, 1]}, "action": action, "reward": 1} for action in (0, 1)])
    with pytest.raises(InputError, match="action mask has the value -1"):
        policy.act({"action_mask": [1, -1]})


@pytest.mark.parametrize(
    ("row", "columns", "expected"),
    [
        ({"obs": {"x": 0.5, "action_mask": [1, 1]}, "action": 0.5}, {}, "because the actions are continuous"),
        ({"obs": {"x": 0.5, "action_mask": [1, 1]}, "action": 1}, {"obs": "obs.x"}, "--columns does not select it"),
        ({"obs": 0.5, "action_mask_0": 1, "action_mask_1": 1, "action": 1}, {}, "not part of the observation"),
    ],
)
def test_ignored_mask_is_reported(row, columns, expected):
    assert expected in train_policy([row | {"reward": 1}] * 2, columns=columns)[1]
