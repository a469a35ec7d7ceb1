"""Table columns as industrial data loggers write them: costs, timestamps, categories and missing values."""

import json
from datetime import datetime, timedelta, timezone
from pathlib import Path

import numpy as np
import onnxruntime
import pandas
import pyarrow
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support.offline_datasets import FAST_TRAINING_SETTINGS, list_transitions, read_dataset, write_csv, write_lines

import rollforge
from rollforge import InputError
from rollforge.offline_rl.data.columns.categories import collect_categories

COLUMNS = {"obs": ["Level (m)", "Mode"], "action": "Pump"}


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_timestamped_rows(times, **extra_columns):
    return [
        {"Timestamp": time, "obs": index + 0.5, "action": 0.5, "cost": index} | extra_columns
        for index, time in enumerate(times)
    ]


def test_cost_column_is_subtracted_from_reward():
    rows = [{"obs": 1, "action": 0, "Energy cost": 2, "Yield": 5}]
    for columns, reward in [({"cost": "energy cost"}, -2), ({"cost": "energy cost", "reward": "yield"}, 3)]:
        assert read_dataset(rows, columns=columns).rewards.tolist() == [reward]
    assert "name it as cost" in read_dataset(rows, columns={"reward": "Energy cost"}).warnings[0]
    assert read_dataset([{"obs": 1, "action": 0, "cost": 2, "reward": 5}]).rewards.tolist() == [5]
    assert read_dataset({"obs": [1], "action": [0], "cost": np.array([2], np.uint8)}).rewards.tolist() == [-2]


def test_only_bc_accepts_dataset_without_rewards():
    path = write_csv("log.csv", [{"obs": index, "action": 0.5} for index in range(4)])
    assert rollforge.train(algo="bc", data=path, steps=1, **FAST_TRAINING_SETTINGS)["steps"] == 1
    with pytest.raises(InputError, match="as reward or as cost"):
        rollforge.train(algo="iql", data=path, steps=1, **FAST_TRAINING_SETTINGS)


# The timestamps cross noon and midnight, into a date whose day could be parsed as a month.
TIMESTAMPS = [datetime(2026, 3, 1, 11, 30) + timedelta(hours=hours) for hours in (0, 1, 2, 11, 12, 13, 14)]


@pytest.mark.parametrize(
    "timestamp_format",
    [
        "%d.%m.%Y %H:%M:%S",
        "%m/%d/%Y %I:%M %p",
        "%d/%m/%y %H:%M",
        "%Y-%m-%dT%H:%M:%S.%fZ",
        "%d-%b-%y %H:%M:%S,5",
        "%b %d, %Y %H:%M",
        "%s",
    ],
)
@pytest.mark.parametrize("newest_first", [False, True])
def test_timestamp_gap_ends_episode(timestamp_format, newest_first):
    rows = make_timestamped_rows(timestamp.strftime(timestamp_format) for timestamp in TIMESTAMPS)
    dataset = read_dataset(write_csv("log.csv", rows[::-1] if newest_first else rows))
    assert [step[3] for step in list_transitions(dataset)] == [[1.5], [2.5], None, [4.5], [5.5], [6.5], None]


def test_typed_zoned_and_split_timestamps_are_parsed():
    frame = pandas.DataFrame(make_timestamped_rows(TIMESTAMPS))
    frame.to_parquet("log.parquet")
    date_and_time_rows = [
        row | {"Day": row["Timestamp"].date(), "Timestamp": row["Timestamp"].time()}
        for row in make_timestamped_rows(TIMESTAMPS)
    ]
    zones = (timezone(timedelta(minutes=-90 * index)) for index in range(7))
    zoned = make_timestamped_rows(
        timestamp.astimezone(zone).isoformat() for timestamp, zone in zip(TIMESTAMPS, zones, strict=True)
    )
    days = make_timestamped_rows(f"{day:02}.03.2026" for day in (1, 2, 3, 20, 21, 22, 23))
    for data in (frame, "log.parquet", write_lines("zoned.jsonl", zoned), days):
        assert read_dataset(data).lengths.tolist() == [3, 4]
    dataset = read_dataset(write_csv("apart.csv", date_and_time_rows), columns={"time": ["Day", "Timestamp"]})
    assert dataset.lengths.tolist() == [3, 4]


def test_timestamps_split_episodes_only_at_gaps_or_resets():
    for times in (["soon"] * 4, [[1, 2]] * 4, [5] * 4, [0, 1, 4, 5.5]):
        assert read_dataset(make_timestamped_rows(times)).lengths.tolist() == [4]
    assert read_dataset(make_timestamped_rows([0, 1, 2, 50], terminated=False)).lengths.tolist() == [4]
    assert read_dataset(make_timestamped_rows([0, 1, 0, 1, 0, 1])).lengths.tolist() == [2, 2, 2]
    with pytest.raises(InputError, match="row 2, field 'Timestamp': it is not a timestamp"):
        read_dataset(make_timestamped_rows(["9:00", "soon"]), columns={"time": "Timestamp"})


@given(st.lists(st.sampled_from([None, None, "obs", "action", "cost"]), min_size=2, max_size=12), st.data())
def test_skipped_row_is_dropped_and_splits_episode(invalid_fields, data):
    """The rows of two episodes are interleaved."""
    rows = [
        {"episode": index % 2, "obs": index, "action": "on", "cost": 1.5} for index in range(len(invalid_fields) + 2)
    ]
    for row, field in zip(rows, invalid_fields, strict=False):
        if field:
            invalid_values = [None, ""] if field == "action" else [None, "", "Bad", float("nan")]
            row[field] = data.draw(st.sampled_from(invalid_values))
    valid_indices = [index for index, field in enumerate([*invalid_fields, None, None]) if not field]
    expected = [
        ([index], 0, -1.5, [index + 2] if index + 2 in valid_indices else None, False) for index in valid_indices
    ]
    for source in (rows, write_csv("log.csv", rows)):
        assert sorted(list_transitions(read_dataset(source, skip_bad_rows=True))) == expected
        if any(invalid_fields):
            with pytest.raises(InputError, match="--skip-bad-rows"):
                read_dataset(source)


def make_pump_rows(count=400):
    """Return rows in which the pump is ON only if the level exceeds 2 and the mode is not Service."""
    rng = np.random.default_rng(0)
    levels = rng.uniform(0, 4, count).round(2)
    modes = rng.choice(["run", "Service"], count)
    return [
        {"Batch": index // 4, "Level (m)": level, "Mode": mode, "Valve %": 20 * level, "Cost": 1.0}
        | {"Pump": "ON" if level > 2 and mode == "run" else "Off"}
        for index, (level, mode) in enumerate(zip(levels.tolist(), modes.tolist(), strict=True))
    ]


def test_categories_distinguish_sign_but_ignore_case_and_spacing():
    collect_categories(pyarrow.array(["Step 1", "Step -1", " step  1"]), categories := [])
    assert categories == ["Step -1", "Step 1"]


def test_category_indices_are_alphabetical_regardless_of_row_order(monkeypatch):
    monkeypatch.setattr("rollforge.offline_rl.data.readers.tables._JSON_BLOCK_ROWS", 2)
    cells = [("run", "stop"), ("run", "STOP"), ("Idle", "fast"), (" RUN", "n")]
    rows = [{"Level (m)": 1, "Mode": mode, "Pump": pump, "reward": 0} for mode, pump in cells]
    for data in (write_lines("log.jsonl", rows), write_csv("log.csv", rows), pandas.DataFrame(rows)):
        dataset = read_dataset(data, columns=COLUMNS)
        assert [step[:2] for step in list_transitions(dataset)] == [
            ([1, 0, 1], 2),
            ([1, 0, 1], 2),
            ([1, 1, 0], 0),
            ([1, 0, 1], 1),
        ]
        assert dataset.action_space == spaces.Discrete(3)
    with pytest.raises(InputError, match=r"row 65, field 'obs'.*more categories than the limit"):
        read_dataset([{"obs": f"B{index}", "action": 0, "reward": 0} for index in range(99)])


@pytest.mark.parametrize("action", [["Pump"], ["Valve %", "Pump"]])
def test_policy_accepts_and_returns_named_columns(action, monkeypatch):
    monkeypatch.setattr("rollforge.offline_rl.evaluation.fqe._MAX_UPDATES", 20)
    path = write_csv("log.csv", make_pump_rows())
    columns = COLUMNS | {"action": action, "episode": "Batch"}
    rollforge.train(algo="bc", data=path, columns=columns, steps=300, out="run", **FAST_TRAINING_SETTINGS)
    policy = rollforge.load_policy("run")
    observations = {"mode": ["run", "RUN", "Service"], "Level (m)": [3.5, 0.5, 3.5], "Other": "x"}
    actions = policy.act(observations)
    assert (list(actions), actions["Pump"].tolist()) == (action, ["ON", "Off", "Off"])
    assert actions.get("Valve %", np.array([70, 10, 70])) == pytest.approx([70, 10, 70], abs=4)
    assert policy.act(pandas.DataFrame(observations))["Pump"].tolist() == ["ON", "Off", "Off"]
    assert policy.act({"Mode": "run", "Level (m)": "3,5"})["Pump"] == "ON"
    for bad, message in [({"Mode": "off"}, "'off' is not one of: run, Service"), ({}, "has no 'Mode'")]:
        with pytest.raises(InputError, match=message):
            policy.act({"Level (m)": 1} | bad)

    # Another file reuses the policy's column mapping and category indices, even if it has fewer categories.
    service_rows = [dict(reversed(row.items())) for row in make_pump_rows() if row["Mode"] == "Service"]
    assert rollforge.evaluate(model="run", data=write_csv("other.csv", service_rows), quiet=True)["logged_value"] < -1
    with pytest.raises(InputError, match="line 2, field 'Mode': 'new' is not one of"):
        rollforge.evaluate(model="run", data=write_csv("new.csv", [service_rows[0] | {"Mode": "new"}]))

    if action[1:]:
        policy.export_onnx("policy.onnx")
        session = onnxruntime.InferenceSession(Path("policy.onnx").read_bytes())
        names = {key: json.loads(text) for key, text in session.get_modelmeta().custom_metadata_map.items()}
        assert names == {"obs": ["Level (m)", "Mode=run", "Mode=Service"], "action": ["Valve %", "Pump=Off", "Pump=ON"]}
        (outputs,) = session.run(None, {"obs": np.float32([[3.5, 1, 0], [0.5, 1, 0], [3.5, 0, 1]])})
        np.testing.assert_allclose(outputs, np.c_[actions["Valve %"], [0, 1, 1], [1, 0, 0]], atol=1e-4)
