"""Text and unused parts of observations, and multi-agent datasets."""

import json

import gymnasium
import minari
import msgpack
import numpy as np
import onnxruntime
import pyarrow as pa
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from pyarrow import parquet
from support.offline_datasets import FAST_TRAINING_SETTINGS, list_transitions, read_dataset, write_csv, write_lines

import rollforge
from rollforge import InputError

MISSIONS = ["go left", "2 right"]


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))


def train_policy(data, steps=60, **overrides):
    return rollforge.train(algo="bc", data=data, steps=steps, out="run", **FAST_TRAINING_SETTINGS | overrides)


class Mission(gymnasium.Env):
    """One step, whose reward is 1 if both values of the action are the index of the mission."""

    observation_space = spaces.Dict(heading=spaces.Discrete(4), mission=spaces.Text(9, charset="2 eghilfort"))
    action_space = spaces.MultiDiscrete([3, 2])

    def reset(self, seed=None, options=None):
        self.index = seed % 2
        return {"heading": 0, "mission": MISSIONS[self.index]}, {}

    def step(self, action):
        return {"heading": 1, "mission": MISSIONS[0]}, float((action == self.index).all()), True, False, {}


def write_mission_dataset(data_format="hdf5"):
    episodes = [
        EpisodeBuffer(
            observations={"heading": np.array([0, 1]), "mission": [mission] * 2},
            actions=np.array([[index, index]]),
            rewards=[1.0],
            terminations=[True],
            truncations=[False],
            infos={},
        )
        for index, mission in enumerate(MISSIONS)
    ]
    minari.create_dataset_from_buffers(
        "log-v0",
        episodes,
        observation_space=Mission.observation_space,
        action_space=Mission.action_space,
        data_format=data_format,
    )
    return "log-v0"


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("data_format", ["hdf5", "arrow"])
def test_text_is_a_category_in_training_acting_and_conversion(data_format):
    assert train_policy(write_mission_dataset(data_format), env=Mission)["eval_after"] == 1
    policy = rollforge.load_policy("run")
    assert policy.act({"heading": [0, 0], "mission": MISSIONS[::-1]}).tolist() == [[1, 1], [0, 0]]
    with pytest.raises(InputError, match="'stop', which does not occur in the training data"):
        policy.act({"heading": 0, "mission": "stop"})
    rollforge.convert_data("log-v0", "converted-v0")
    assert [episode.observations["mission"][0] for episode in minari.load_dataset("converted-v0")] == MISSIONS


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_columns_leaves_out_unselected_parts():
    data = write_mission_dataset()
    with pytest.raises(InputError, match=r"no part 'headin'.*heading"):
        train_policy(data, columns={"obs": ["headin"]})
    summary = train_policy(data, 2, env=Mission, columns={"obs": ["heading"]})
    assert summary["data"]["observation_space"] == "Dict(heading: Discrete(4), mission: unused)"
    policy = rollforge.load_policy("run")
    assert policy.act({"heading": 0, "mission": "stop"}).tolist() == policy.act({"heading": 0}).tolist()


def test_undeclared_text_and_unused_parts_in_onnx():
    rows = [
        {"obs": {"mode": mode, "note": {"free": f"text {index}"}}, "action": index % 2, "reward": 1}
        for index, mode in enumerate(["manual", "auto"] * 2)
    ]
    train_policy(write_lines("log.jsonl", rows), columns={"obs": "obs.mode"})
    assert list(rollforge.load_policy("run").export_onnx("policy.onnx")["inputs"]) == ["obs.mode"]
    session = onnxruntime.InferenceSession("policy.onnx")
    labels = json.loads(session.get_modelmeta().custom_metadata_map["obs.mode"])
    indices = np.array([labels.index(mode) for mode in ("auto", "manual", "auto")])
    assert session.run(None, {"obs.mode": indices})[0].tolist() == [1, 0, 1]
    rows[1]["obs"]["mode"] = "off"
    with pytest.raises(InputError, match=r"line 2, field 'obs\['mode'\]': 'off' does not occur in the training data"):
        rollforge.evaluate(model="run", data=write_lines("other.jsonl", rows), quiet=True)


def make_agent_rows():
    """Return two episodes in which two agents alternate. Agent `left` always takes action 0, and `right` action 1."""
    return [
        {"episode": episode, "agent": agent, "obs": 10.0 * episode + time, "action": action, "reward": action + 1}
        for episode in range(2)
        for time in range(3)
        for action, agent in enumerate(["left", "right"])
    ]


def write_agent_dataset(format_name):
    rows = make_agent_rows()
    if format_name == "csv":
        return write_csv("log.csv", [row | {"step": int(row["obs"]) % 10} for row in rows])
    episodes = [
        {
            agent: {name: [row[name] for row in rows[6 * episode + index : 6 * episode + 6 : 2]] for name in rows[0]}
            for index, agent in enumerate(["left", "right"])
        }
        for episode in range(2)
    ]
    if format_name == "batches":
        names = {"eps_id": "episode", "obs": "obs", "actions": "action", "rewards": "reward", "agent_index": "action"}
        batches = [
            {agent: {name: columns[source] for name, source in names.items()} for agent, columns in episode.items()}
            for episode in episodes
        ]
        return write_lines("log.json", [{"type": "MultiAgentBatch", "policy_batches": batch} for batch in batches])

    def encode_agent_episode(columns):
        buffers = {"observations": columns["obs"], "actions": columns["action"], "rewards": columns["reward"]}
        state = {name: {"data": data, "lookback": 0, "finalized": False} for name, data in buffers.items()}
        return state | {"id_": "", "t_started": 0, "is_terminated": False, "is_truncated": True}

    cells = [
        msgpack.packb(
            {
                "id_": str(index),
                "agent_episodes": [[name, encode_agent_episode(columns)] for name, columns in episode.items()],
            }
        )
        for index, episode in enumerate(episodes)
    ]
    parquet.write_table(pa.table({"item": cells}), "log.parquet")
    return "log.parquet"


@pytest.mark.parametrize("format_name", ["csv", "batches", "episodes"])
def test_each_agent_has_separate_episodes_and_can_be_selected(format_name):
    path = write_agent_dataset(format_name)
    assert read_dataset(path).returns.tolist() == [3, 6, 3, 6]
    assert list_transitions(read_dataset(path, agent="right"))[:3] == [
        ([0], 1, 2, [1], False),
        ([1], 1, 2, [2], False),
        ([2], 1, 2, None, False),
    ]
    with pytest.raises(InputError, match=r"no agent 'up' \(its agents: left"):
        read_dataset(path, agent="up")


def test_per_agent_trains_policies_with_different_spaces():
    rows = [row | {"obs": [row["obs"]] * (1 + row["action"])} for row in make_agent_rows()]
    summaries = train_policy(write_lines("log.jsonl", rows), 2, per_agent=True)["agents"]
    assert {agent: summary["data"]["mean_return"] for agent, summary in summaries.items()} == {"left": 3, "right": 6}
    assert rollforge.load_policy("run/agent-left").act([1.0]) == 0
    assert rollforge.load_policy("run/agent-right").act([1.0, 1.0]) == 1


def test_numbered_agent_columns_do_not_split_episodes():
    rows = [{"episode": 0, "obs": x, "action": 0, "reward": 1, "agent_0": x, "agent_1": -x} for x in (0.5, 1.5)]
    assert read_dataset(rows).lengths.tolist() == [2]


def test_several_agents_without_episode_column_are_rejected():
    rows = [{name: value for name, value in row.items() if name != "episode"} for row in make_agent_rows()]
    with pytest.raises(InputError, match=r"several agents \(left, right\), and no episode column"):
        read_dataset(rows)


@pytest.mark.parametrize(
    ("agents", "clock"),
    [
        (["ann"] * 3 + ["bob"] * 3, {}),
        (["ann", "bob"] * 3, {}),
        (["ann", "ann", "bob", "ann", "bob", "bob"], {"step": range(6)}),
        (["ann"] * 3 + ["bob"] * 3, {"date": ["2026-03-02"] * 6}),
        ([0.1, 0.2, 0.3, 0.4, 0.5, 0.6], {}),
    ],
)
def test_ambiguous_agent_column_must_be_confirmed_or_ignored(agents, clock):
    columns = {"episode": [0] * 6, "agent": agents, "obs": range(6), "action": [0] * 6, "reward": [1] * 6} | clock
    path = write_csv("log.csv", [{name: values[row] for name, values in columns.items()} for row in range(6)])
    with pytest.raises(InputError, match="the column 'agent' changes within an episode"):
        read_dataset(path)
    assert len(read_dataset(path, columns={"agent": "agent"}).lengths) > 1
    assert read_dataset(path, columns={"agent": ""}).lengths.tolist() == [6]


def test_agents_that_share_step_numbers_need_no_confirmation():
    rows = sorted((row | {"step": int(row["obs"]) % 10} for row in make_agent_rows()), key=lambda row: row["agent"])
    assert sorted(read_dataset(rows).returns.tolist()) == [3, 3, 6, 6]


def test_policy_stores_that_agent_column_is_ignored():
    path = write_csv("log.csv", make_agent_rows())
    train_policy(path, 1, columns={"agent": ""})
    assert read_dataset(path, rollforge.load_policy("run").get_env_spec(None)).lengths.tolist() == [6, 6]


def test_directory_of_agent_runs_lists_its_policies():
    train_policy(make_agent_rows(), 1, per_agent=True)
    for path in ("run", "run/agent-up"):
        with pytest.raises(InputError, match="subdirectories of run do: agent-left, agent-right"):
            rollforge.load_policy(path)
    with pytest.raises(InputError, match="subdirectories of run do"):
        rollforge.train(model="run", data=make_agent_rows())
    with pytest.raises(InputError, match="checkpoints do: step-000001"):
        rollforge.evaluate(model="run/agent-left/checkpoints/step-1", env=Mission)
