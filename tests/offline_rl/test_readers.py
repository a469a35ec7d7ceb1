"""The readers of each dataset format, and their handling of invalid and malicious files."""

import json
import pickle
import shutil
import zipfile

import fsspec
import h5py
import minari
import msgpack
import numpy as np
import pyarrow as pa
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import parquet
from support.offline_datasets import (
    RECORDED_DIRECTORY,
    list_transitions,
    make_table_rows,
    pack_pickle,
    read_dataset,
    write_csv,
    write_lines,
)

import rollforge
from rollforge import InputError
from rollforge.offline_rl.data import dataset as dataset_module
from rollforge.offline_rl.data.env_spec import EnvSpec
from rollforge.offline_rl.data.readers import safe_pickle
from rollforge.offline_rl.data.spaces import iter_leaves


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(
    ("name", "episodes", "steps", "mean_return", "terminated", "repeats"),
    [
        ("rllib_episodes_cartpole", 6, 2288, 381.333, 4, 0),
        ("rllib_episodes_chunked_pendulum", 3, 600, -121.683, 0, 0),
        ("rllib_episodes_duplicated_pendulum", 3, 600, -116.464, 0, 3),
        ("rllib_old_dataset_parquet_pendulum", 3, 600, -206.197, 0, 0),
        ("rllib_old_json_fragments_pendulum", 3, 600, -206.197, 0, 0),
    ],
)
def test_rllib_recordings_report_expected_counts(name, episodes, steps, mean_return, terminated, repeats):
    shutil.unpack_archive(RECORDED_DIRECTORY / f"{name}.zip", "recording")
    for source in ("recording", "rec*/**/*.*", RECORDED_DIRECTORY / f"{name}.zip"):
        report = rollforge.inspect_data(source)
        counts = [report[key] for key in ("episodes", "steps", "terminated", "repeats_dropped")]
        assert counts == [episodes, steps, terminated, repeats]
        assert report["mean_return"] == pytest.approx(mean_return, abs=1e-3)


def test_rllib_formats_yield_same_transitions():
    complete = read_dataset(RECORDED_DIRECTORY / "rllib_episodes_cartpole.zip")
    uncompressed, compressed = (
        read_dataset(RECORDED_DIRECTORY / f"rllib_columns_{form}_cartpole.zip") for form in ("plain", "packed")
    )
    assert list_transitions(uncompressed) == list_transitions(compressed)
    assert len(uncompressed) > 100
    assert all(step in list_transitions(complete) for step in list_transitions(uncompressed)[::20])


def test_joined_episode_chunks_match_pendulum_dynamics():
    dataset = read_dataset(RECORDED_DIRECTORY / "rllib_episodes_chunked_pendulum.zip")
    observations = dataset.observations[0][dataset.rows]
    next_observations = dataset.observations[0][dataset.next_rows]
    assert dataset.unit_actions
    torque = 2 * dataset.actions[:, 0].clip(-1, 1)
    np.testing.assert_allclose(
        next_observations[:, 2], (observations[:, 2] + 0.75 * observations[:, 1] + 0.15 * torque).clip(-8, 8), atol=1e-4
    )


def test_d3rlpy_truncated_episodes_lack_final_observations():
    dataset = read_dataset(RECORDED_DIRECTORY / "d3rlpy_cartpole.h5")
    assert (len(dataset), len(dataset.lengths), dataset.terminated.sum(), (~dataset.has_outcome).sum()) == (
        1421,
        6,
        4,
        2,
    )
    assert dataset.action_space == spaces.Discrete(2)


NESTED_SPACE = spaces.Dict(
    {
        "camera": spaces.Box(0, 255, (32, 32, 3), np.uint8),
        "pair": spaces.Tuple([spaces.Discrete(3, start=1), spaces.Box(-1, 1, (2, 2))]),
        "gears": spaces.MultiDiscrete([2, 4]),
    }
)


def write_minari(directory, data_format, jpeg):
    NESTED_SPACE.seed(0)
    storage = MinariStorage.new(
        directory / "data", NESTED_SPACE, spaces.Box(-2, 2, (1,)), data_format=data_format, jpeg_encoding=jpeg
    )
    for index in range(11):
        samples = [NESTED_SPACE.sample() for _ in range(3)]
        observations = {key: np.stack([sample[key] for sample in samples]) for key in ("camera", "gears")}
        observations["pair"] = tuple(np.stack([sample["pair"][part] for sample in samples]) for part in (0, 1))
        actions = np.full((2, 1), index / 10, np.float32)
        episode = EpisodeBuffer(
            id=index,
            observations=observations,
            actions=actions,
            rewards=[index, 1.0],
            terminations=[False, index % 2 == 0],
            truncations=[False, index % 2 == 1],
            infos={},
        )
        storage.update_episodes([episode])
    return list(storage.get_episodes(range(11)))


@pytest.mark.parametrize(
    ("data_format", "jpeg"), [("hdf5", True), ("hdf5", False), ("arrow", True), ("parquet", False)]
)
def test_minari_reader_matches_minari_library(tmp_path, data_format, jpeg):
    (tmp_path / "set-v0").mkdir()
    episodes = write_minari(tmp_path / "set-v0", data_format, jpeg)
    dataset = read_dataset("set-v0")
    assert (dataset.observation_space, dataset.unit_actions, dataset.terminated.sum()) == (NESTED_SPACE, False, 6)
    assert dataset.returns.tolist() == [index + 1 for index in range(11)]
    for index, episode in enumerate(episodes):
        rows = [*dataset.rows[2 * index : 2 * index + 2], dataset.next_rows[2 * index + 1]]
        for table, (_, expected) in zip(dataset.observations, iter_leaves(episode["observations"]), strict=True):
            np.testing.assert_array_equal(table[rows], expected)


def test_converted_dataset_loads_in_minari(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path / "sets"))
    (tmp_path / "set-v0").mkdir()
    episodes = write_minari(tmp_path / "set-v0", "arrow", False)
    rollforge.convert_data("set-v0", "sets/nested-v0")
    for episode, expected in zip(minari.load_dataset("nested-v0"), episodes, strict=True):
        np.testing.assert_equal(episode.observations, expected["observations"])
        np.testing.assert_equal(episode.terminations, expected["terminations"])

    source = RECORDED_DIRECTORY / "rllib_episodes_chunked_pendulum.zip"
    rollforge.convert_data(source, "sets/swing-v0")
    actions = np.concatenate([episode.actions for episode in minari.load_dataset("swing-v0")])
    np.testing.assert_allclose(actions, 2 * read_dataset(source).actions.clip(-1, 1), atol=1e-6)
    with pytest.raises(InputError, match="already exists"):
        rollforge.convert_data(source, "sets/swing-v0")
    with pytest.raises(InputError, match="--action-bounds"):
        rollforge.convert_data(RECORDED_DIRECTORY / "rllib_old_json_fragments_pendulum.zip", "sets/unknown-v0")
    assert not list(tmp_path.glob("sets/unknown*"))


def test_conversion_preserves_transitions():
    rollforge.convert_data(RECORDED_DIRECTORY / "d3rlpy_cartpole.h5", "copy")
    assert list_transitions(read_dataset("copy")) == list_transitions(
        read_dataset(RECORDED_DIRECTORY / "d3rlpy_cartpole.h5")
    )


def write_hdf5(name, **arrays):
    with h5py.File(name, "w") as file:
        file.update(arrays)
    return name


FLAT_ARRAYS = {"observations": np.arange(5.0)[:, None], "actions": np.full((5, 1), 0.5), "rewards": np.ones((5, 1))}


@pytest.mark.parametrize(
    ("extra_columns", "settings"),
    [
        ({"timeouts": [0, 0, 0, 1, 0]}, {}),
        ({"episode_terminals": [0.0, 1, 0, 1, 0]}, {"dones": "truncated"}),
        ({"episode_terminals": [0.0, 1, 0, 1, 0]}, {}),
        ({}, {"max_episode_steps": 2}),
    ],
)
def test_flat_hdf5_distinguishes_timeouts_from_terminals(extra_columns, settings):
    dataset = read_dataset(
        write_hdf5("flat.hdf5", **FLAT_ARRAYS, terminals=[0, 1, 0, 0, 0], **extra_columns), **settings
    )
    assert [(step[3], step[4]) for step in list_transitions(dataset)] == [
        ([1], False),
        (None, True),
        ([3], False),
        (None, False),
        (None, False),
    ]


def test_hdf5_external_link_is_rejected():
    write_hdf5("secret.hdf5", **FLAT_ARRAYS)
    write_hdf5("log.hdf5", **FLAT_ARRAYS | {"rewards": h5py.ExternalLink("secret.hdf5", "rewards")})
    with pytest.raises(InputError, match="is a link"):
        read_dataset("log.hdf5")


def test_all_table_formats_yield_same_transitions(monkeypatch):
    monkeypatch.setattr(dataset_module, "BLOCK_BYTES", 128)  # so that episodes cross blocks
    rows = make_table_rows()
    expected = list_transitions(read_dataset(write_csv("plain.csv", rows)))
    assert expected[2] == ([0.5, -2.5], [1.25], 2.5, None, True)
    assert expected[3] == ([1.0, -0.5], [0.25], 0.5, [1.25, -1.5], False)
    vector_rows = [
        {"obs": [row["obs_0"], row["obs_1"]]} | {k: v for k, v in row.items() if "obs" not in k} for row in rows
    ]
    arrays = {name: np.array([row[name] for row in vector_rows]) for name in vector_rows[0]}
    parquet.write_table(pa.Table.from_pylist(vector_rows), "listed.parquet", row_group_size=2)
    np.savez("arrays.npz", **arrays)
    with fsspec.open("memory://bucket/logs/a.csv", "w") as remote, open("plain.csv") as local:  # noqa: PTH123
        remote.write(local.read())
    sources = [
        write_csv("listed.csv", vector_rows),
        write_csv("printed.csv", [row | {"obs": str(np.array(row["obs"]))} for row in vector_rows]),
        write_lines("rows.jsonl", vector_rows),
        [write_csv("part-1.csv", rows[:4]), write_csv("part-2.csv", rows[4:])],
        write_csv("by-time.csv", sorted(rows, key=lambda row: -row["obs_1"])),
        write_csv("no-ids.csv", [{k: v for k, v in row.items() if k != "episode"} for row in rows]),
        "listed.parquet",
        "arrays.npz",
        "memory://bucket/logs/*.csv",
        arrays,
        vector_rows,
    ]
    for source in sources:
        assert list_transitions(read_dataset(source)) == expected, source


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,,,,\r\n\r\n",
        lambda text: text.replace(",", ";").replace(".", ","),
        lambda text: text.replace(",", "\t").upper(),
        lambda text: text.replace(",", " , ").replace("True", "1").replace("False", "0"),
        lambda text: "Pumpe 3, Größe 2\n\n" + text,
        lambda text: text.replace("\n", ",\n"),
    ],
)
def test_csv_dialects_yield_same_transitions(tmp_path, resave):
    expected = list_transitions(read_dataset(write_csv("plain.csv", make_table_rows())))
    (tmp_path / "größe [1].csv").write_text(resave((tmp_path / "plain.csv").read_text()), newline="")
    assert list_transitions(read_dataset("größe [1].csv")) == expected


@pytest.mark.parametrize(("first", "last"), [("1.200;1;2", "1;1;0,5"), ("1.200;1;0,5", "2.5;1;1")])
def test_mixed_decimal_marks_after_sampled_rows_are_rejected(tmp_path, monkeypatch, first, last):
    monkeypatch.setattr("rollforge.data.csv_reader._SAMPLED_CELLS", 3)
    (tmp_path / "log.csv").write_text("\n".join(["obs;action;reward", *[first] * 9, last]))
    with pytest.raises(InputError, match="decimal point, but other cells have decimal commas"):
        read_dataset("log.csv")


def test_column_mapping_applies_and_reports_unused_columns():
    write_csv("log.csv", [{"Speed": 2.0, "angle": 1.0, "torque": 0.5, "gain": 1.0, "note": "ok"}])
    dataset = read_dataset("log.csv", columns={"obs": ["angle", "speed"], "action": "torque", "reward": "gain"})
    assert list_transitions(dataset) == [([1, 2], [0.5], 1, None, False)]
    assert any("not used: note" in warning for warning in dataset.warnings)
    with pytest.raises(InputError, match=r"has no 'obs' \(its fields: Speed, angle"):
        read_dataset("log.csv")


def test_numbered_columns_are_sorted_numerically():
    row = {f"obs_{index}": float(index) for index in (10, 2, 1, 0)} | {"action": 1, "reward": 0, "action_prob": 0.5}
    assert list_transitions(read_dataset(write_csv("log.csv", [row])))[0][:2] == ([0, 1, 2, 10], 1)


@pytest.mark.parametrize("field", ["obs_1", "action", "reward", "terminated", "episode"])
@pytest.mark.parametrize("bad", [float("nan"), float("inf"), None])
def test_invalid_value_error_names_file_row_and_field(field, bad):
    rows = [{name: float(value) for name, value in row.items()} for row in make_table_rows()]
    rows[4][field] = None if field == "episode" else bad
    parquet.write_table(pa.Table.from_pylist(rows), "log.parquet")
    for source, location in [
        (write_csv("log.csv", rows), "line 6"),
        (write_lines("log.jsonl", rows), "line 5"),
        ("log.parquet", "row 5"),
    ]:
        with pytest.raises(InputError, match=f"{source}, {location}, field '{field}'"):
            read_dataset(source)


def make_sample_batch(**extra_columns):
    columns = {"obs": [[0.0], [1.0]], "new_obs": [[1.0], [2.0]], "actions": [0, 1], "rewards": [1.0, 1.0]}
    return {"type": "SampleBatch", **columns, "eps_id": [2**63 + 1] * 2} | extra_columns


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (make_sample_batch(rewards=[1.0, float("nan")]), "line 2, step 2, field 'rewards': it is nan"),
        (make_sample_batch(obs=pack_pickle(np.array([[0], [np.inf]]))), "line 2, step 2, field 'obs': it is inf"),
        (make_sample_batch(obs=[[0.0], [1.0, 2.0]]), "line 2, step 2, field 'obs': it has shape"),
        (make_sample_batch(obs=[[0.0]]), "line 2, step 1, field 'obs': it has 1 values, for 2 actions"),
        (make_sample_batch(obs=pack_pickle(np.zeros((2, 3)))), "line 2, step 1, field 'obs': its shape"),
        (
            make_sample_batch(obs=pack_pickle(np.zeros((2, 1)))[:60]),
            "line 2, field 'obs': the packed value is truncated",
        ),
        (make_sample_batch(obs=pack_pickle(np.array([{}, {}]))), "only arrays of numbers"),
        ({"type": "MultiAgentBatch", "policy_batches": {"a": [1]}}, "it should map policy ids to batches"),
    ],
)
def test_invalid_sample_batch_error_names_location(line, message):
    with pytest.raises(InputError, match=message):
        read_dataset(write_lines("log.json", [make_sample_batch(), line]))


def test_dict_action_space_is_inferred_from_leaf_types():
    rows = [{"obs": [0.0], "action": {"gear": 1, "gas": [0.3]}, "reward": 1.0}] * 4
    parquet.write_table(pa.Table.from_pylist(rows), "log.parquet")
    dataset = read_dataset("log.parquet")
    assert dataset.action_space == spaces.Dict(gas=spaces.Box(-np.inf, np.inf, (1,)), gear=spaces.Discrete(2))
    assert dataset.actions.tolist() == [[0.3, 1]] * 4


def test_ragged_ambiguous_and_corrupt_files_are_rejected(tmp_path):
    header = "obs,action,reward\n"
    for name, content, message in [
        ("a.csv", header + "1,2,3\n\n1,2\n", "a.csv, line 4 has 2 cells"),
        ("b.csv", header + '"[1, 2]",2,3\n"[1]",2,3\n', "b.csv, line 3, field 'obs': it has 1 values"),
        ("c.csv", header + '1,2,"1,250"\n', "decimal comma or a thousands separator"),
        ("d.csv", header + "1,2,3\n1,left,3\n", "line 3, field 'action': 'left' is not a number"),
        ("h.csv", header + "1,2,(3)\n", "'\\(3\\)' is not a number"),
        ("e.csv", header, "holds no steps"),
        ("f.json", json.dumps(make_sample_batch()) + '\n{"type": "Sam', "f.json, line 2"),
        *((f"g.{suffix}", "not that", f"g.{suffix} is damaged") for suffix in ("parquet", "h5", "zip", "npz")),
    ]:
        (tmp_path / name).write_text(content)
        with pytest.raises(InputError, match=message):
            read_dataset(name)


class MaliciousPickle:
    def __reduce__(self):
        return open, ("ran", "w")


def test_pickled_code_is_never_executed(tmp_path):
    write_lines("old.json", [make_sample_batch(obs=pack_pickle(MaliciousPickle()))])
    cells = {"eps_id": ["a"], "obs": [pack_pickle(MaliciousPickle())], "actions": [1], "rewards": [1.0]}
    parquet.write_table(pa.table(cells), "columns.parquet")
    parquet.write_table(
        pa.table({"type": ["MultiAgentBatch"], "policy_batches": [pickle.dumps(MaliciousPickle())]}), "old.parquet"
    )
    with zipfile.ZipFile(RECORDED_DIRECTORY / "rllib_episodes_cartpole.zip") as archive:
        cell = parquet.read_table(pa.BufferReader(archive.read(archive.namelist()[0])))["item"][0].as_py()
    state = msgpack.unpackb(cell)
    state["observations"]["data"][1] = {
        b"nd": True,
        b"kind": b"O",
        b"shape": [4],
        b"data": pickle.dumps(MaliciousPickle()),
    }
    parquet.write_table(pa.table({"item": [msgpack.packb(state)]}), "episodes.parquet")
    np.savez("arrays.npz", obs=np.array([MaliciousPickle()]), action=[1], reward=[1])
    for name in ("old.json", "columns.parquet", "old.parquet", "episodes.parquet", "arrays.npz"):
        with pytest.raises(InputError, match=f"{name}.*(never code|pickle)"):
            read_dataset(name)
    assert not (tmp_path / "ran").exists()


def test_decompression_bombs_are_rejected(monkeypatch):
    monkeypatch.setattr(safe_pickle, "MAX_UNPACKED_BYTES", 1 << 20)
    with pytest.raises(InputError, match="more than the limit"):
        read_dataset(write_lines("log.json", [make_sample_batch(obs=pack_pickle(np.zeros((2, 1 << 20))))]))
    with pytest.raises(InputError, match="slot is out of range"):
        safe_pickle.load_pickle(b"\x80\x02Nr\xff\xff\xff\x7f.")
    with zipfile.ZipFile("log.zip", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("log.json", bytes(257 << 20))
    with pytest.raises(InputError, match="would unpack to 257 MiB"):
        read_dataset("log.zip")
    with h5py.File(write_hdf5("log.h5", actions=[1], rewards=[1]), "a") as file:
        file.create_dataset("observations", (1, 1 << 40), "f4", chunks=(1, 1024))
    with pytest.raises(InputError, match="more than the limit"):
        read_dataset("log.h5")


@given(
    st.sampled_from(["<f4", ">f8", "<i8", "u1", "?"]),
    st.lists(st.integers(1, 3), min_size=1, max_size=3),
    st.sampled_from([2, 4, 5]),
    st.booleans(),
    st.integers(0, 3),
)
def test_packed_array_round_trips(dtype, shape, protocol, transposed, seed):
    array = np.random.default_rng(seed).integers(0, 3, shape).astype(dtype)
    array = array.T if transposed else array
    np.testing.assert_array_equal(safe_pickle.unpack_value(pack_pickle(array, protocol)), array, strict=True)


def test_flattened_rllib_observations_are_unflattened():
    space = spaces.Dict({"b": spaces.Discrete(3), "a": spaces.Box(-9, 9, (2,))})
    flat = [spaces.flatten(space, {"a": np.array([step, 5], np.float32), "b": step}).tolist() for step in range(3)]
    dataset = read_dataset(
        write_lines("log.json", [make_sample_batch(obs=flat[:2], new_obs=flat[1:])]), EnvSpec("env", space)
    )
    assert [table[dataset.next_rows].tolist() for table in dataset.observations] == [[[1, 5], [2, 5]], [1, 2]]
