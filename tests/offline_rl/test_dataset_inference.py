"""Inference of the episode boundaries, terminations, spaces and action scales that a dataset does not declare."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from support.offline_datasets import list_transitions, make_table_rows, read_dataset, write_csv, write_lines

from rollforge import InputError
from rollforge.offline_rl.data.dataset import compute_discounted_sums
from rollforge.offline_rl.data.env_spec import EnvSpec


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make_columns_with_dones(lengths):
    ends = np.isin(np.arange(1, sum(lengths) + 1), np.cumsum(lengths))
    return {"obs": np.arange(len(ends)), "action": np.zeros(len(ends)), "reward": np.ones(len(ends)), "dones": ends}


@pytest.mark.parametrize(
    ("lengths", "settings", "terminated", "expected_message"),
    [
        ([4, 2, 4], {}, [False, True, False], "time limit in the 2 episodes of 4 steps"),
        ([4, 2, 2], {}, [True, True, True], "taken as termination"),
        ([1, 1], {}, [True, True], "taken as termination"),
        ([4, 2, 2], {"max_episode_steps": 4}, [False, True, True], "time limit"),
        ([4, 2, 4], {"dones": "terminated"}, [True, True, True], ""),
        ([4, 2, 3], {"dones": "truncated"}, [False, False, False], ""),
    ],
)
def test_dones_column_is_inferred_as_termination_or_time_limit(lengths, settings, terminated, expected_message):
    dataset = read_dataset(make_columns_with_dones(lengths), **settings)
    assert (dataset.lengths.tolist(), dataset.terminated[dataset.starts[1:] - 1].tolist()) == (lengths, terminated)
    assert expected_message in dataset.inferred[0]


def test_terminated_flag_overrides_truncated_flag():
    dataset = read_dataset({"obs": [0.0, 1.0], "action": [0], "reward": [1], "terminated": [True], "truncated": [True]})
    assert dataset.terminated.tolist() == [True]


def test_single_truncated_step_yields_one_transition():
    dataset = read_dataset({"obs": [[0], [1]], "action": [0], "reward": [1], "truncated": [True]})
    assert list_transitions(dataset) == [([0], 0, 1, [1], False)]


def test_next_observation_does_not_cross_episode_boundary():
    dataset = read_dataset({"obs": [0.0, 1, 7, 8], "action": [0, 0, 0], "reward": [1, 1, 1], "truncated": [0, 1, 0]})
    assert [step[3] for step in list_transitions(dataset)] == [[1], None, [8]]


@pytest.mark.parametrize("omitted_columns", [(), ("terminated", "truncated")])
def test_deduplication_keeps_distinct_episodes_with_same_id(omitted_columns):
    rows = [{name: value for name, value in row.items() if name not in omitted_columns} for row in make_table_rows()]
    once = read_dataset(write_csv("a.csv", rows))
    for source in (write_csv("twice.csv", rows * 2), ["a.csv", write_csv("copy.csv", rows)]):
        assert list_transitions(read_dataset(source)) == list_transitions(once)
        assert read_dataset(source).repeats_dropped == 3
    both = read_dataset(["a.csv", write_csv("b.csv", [row | {"reward": 9} for row in rows])])
    assert (sorted(both.lengths), both.repeats_dropped) == ([2, 2, 3, 3, 4, 4], 0)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=4), st.randoms(use_true_random=False), st.booleans())
def test_interleaved_and_duplicated_chunks_are_joined(lengths, rng, numbered):
    """Mimic RLlib's recorder, in which each write repeats all earlier rows."""
    episode_order = [episode for episode, length in enumerate(lengths) for _ in range(length)]
    rng.shuffle(episode_order)
    rows = []
    for index, episode in enumerate(episode_order):
        time = episode_order[:index].count(episode)
        step = {"obs": [episode, time], "next_obs": [episode, time + 1], "action": 0, "reward": 1}
        rows.append(
            step
            | {"episode": f"e{episode}", "terminated": time == lengths[episode] - 1}
            | ({"t": time} if numbered else {})
        )
    dataset = read_dataset(rows[: rng.randrange(len(rows) + 1)] + rows)
    assert sorted(list_transitions(dataset)) == sorted(list_transitions(read_dataset(rows)))
    assert sorted(dataset.lengths) == sorted(lengths)


def test_recurring_state_is_not_deduplicated():
    rows = [{"episode": 0, "obs": 0, "next_obs": 0, "action": 0, "reward": 1}] * 5
    assert read_dataset(rows).lengths.tolist() == [5]


def test_shuffled_transitions_keep_next_observations():
    dataset = read_dataset({"obs": [5.0, 1, 3], "next_obs": [6.0, 2, 4], "action": [0, 0, 0], "reward": [1, 1, 1]})
    assert ([step[3] for step in list_transitions(dataset)], dataset.lengths.tolist()) == ([[6], [2], [4]], [1, 1, 1])


@given(st.lists(st.integers(1, 9), min_size=1, max_size=5))
def test_discounted_sums_match_reference_loop(lengths):
    values = np.random.default_rng(0).normal(size=sum(lengths))
    steps_left = np.concatenate([np.arange(length, 0, -1) for length in lengths])
    expected = [sum(0.9**k * values[index + k] for k in range(count)) for index, count in enumerate(steps_left)]
    np.testing.assert_allclose(compute_discounted_sums(values, steps_left, 0.9), expected)


def make_columns_with_actions(actions):
    return {"obs": np.arange(len(actions)), "action": actions, "reward": np.ones(len(actions))}


def test_action_type_is_inferred_as_discrete_or_continuous():
    assert isinstance(read_dataset(make_columns_with_actions([[20.0], [30.0], [40.0]])).action_space, spaces.Box)
    assert isinstance(
        read_dataset(write_csv("a.csv", [{"obs": 1, "action": "20.0", "reward": 1}])).action_space, spaces.Box
    )
    assert isinstance(
        read_dataset(make_columns_with_actions([20, 30]), action_type="continuous").action_space, spaces.Box
    )
    assert read_dataset(
        make_columns_with_actions([0.0, 1.0]), EnvSpec("env", None, spaces.Discrete(4))
    ).action_space == spaces.Discrete(4)
    dataset = read_dataset(make_columns_with_actions([0, 2, 3]))
    assert dataset.action_space == spaces.Discrete(4)
    assert "Only 3 of the 4 actions" in dataset.warnings[0]
    for ambiguous_actions in (list(range(100)), [[1, 2], [3, 4]]):
        with pytest.raises(InputError, match="--action-type"):
            read_dataset(make_columns_with_actions(ambiguous_actions))
    with pytest.raises(InputError, match=r"row 2, field 'action': it is 4, which is not in Discrete\(4\)"):
        read_dataset(make_columns_with_actions([0, 4]), EnvSpec("env", None, spaces.Discrete(4)))


def write_rllib_batch(actions, recorded):
    count = len(actions)
    columns = {"obs": [[0.0]] * count, "actions": np.reshape(actions, (-1, 1)).tolist(), "rewards": [1.0] * count}
    extra_columns = {"action_dist_inputs": [[0, 0]] * count} if recorded else {}
    return write_lines("log.json", [{"type": "SampleBatch", **columns, **extra_columns}])


WITHIN_ONE, OVERSHOOTING, WITHIN_TWO = (np.linspace(-bound, bound, 50) for bound in (1, 1.4, 2))


@pytest.mark.parametrize(
    ("actions", "recorded", "bounds", "is_unit"),
    [
        (WITHIN_ONE, False, (-2, 2), True),
        (WITHIN_ONE, False, None, True),
        (WITHIN_ONE, True, (-0.4, 0.4), True),
        (WITHIN_ONE, True, (0, 100), True),
        (OVERSHOOTING, True, (-2, 2), True),
        (OVERSHOOTING, True, None, True),
        (WITHIN_TWO, False, (-2, 2), False),
        (WITHIN_TWO, True, (-2, 2), False),
        (0.4 * WITHIN_ONE, True, (-0.4, 0.4), False),
        ([1.5] * 8, False, (-2, 2), False),
        ([20.0, 50, 80], False, None, False),
        ([20.0, 50, 80], True, (0, 100), False),
        (OVERSHOOTING, False, (-2, 2), None),
        (WITHIN_TWO, False, None, None),
        (WITHIN_TWO, True, None, None),
        (np.tile(WITHIN_ONE, 2) / 2, False, (-2, 2), None),
        ([*WITHIN_TWO, 2.01], False, (-2, 2), False),
        (9000 * WITHIN_ONE, True, (-2, 2), None),
        (9000 * WITHIN_ONE, True, None, None),
    ],
)
def test_rllib_action_scale_is_inferred_unless_ambiguous(actions, recorded, bounds, is_unit):
    path = write_rllib_batch(actions, recorded)
    if is_unit is None:
        with pytest.raises(InputError, match="--action-scale"):
            read_dataset(path, action_bounds=bounds)
        assert read_dataset(path, action_bounds=bounds, action_scale="unit").unit_actions
    else:
        assert read_dataset(path, action_bounds=bounds).unit_actions == is_unit


def test_non_rllib_actions_use_environment_units():
    assert not read_dataset(make_columns_with_actions(WITHIN_ONE), action_bounds=(-2, 2)).unit_actions
    with pytest.raises(InputError, match="far outside the bounds"):
        read_dataset(make_columns_with_actions(WITHIN_ONE), action_bounds=(10, 11))


def test_sources_with_different_action_scales_are_rejected():
    with pytest.raises(InputError, match="action units differ"):
        read_dataset(
            [write_rllib_batch(WITHIN_ONE, True), write_csv("b.csv", [{"obs_0": 0.0, "action": 2.0, "reward": 1}])]
        )


def make_columns(**columns):
    count = len(next(iter(columns.values())))
    return {"obs": np.arange(count, dtype=float), "action": [0] * count, "reward": [1] * count} | columns


@pytest.mark.parametrize("times", [[20.5, 19.1, 22.3, 18.0], [22, 23, 0, 1], [7, 7, 7, 8], ["9:00", "9:01", "", "x"]])
def test_non_counter_t_column_is_ignored(times):
    columns = make_columns(episode=[0] * 4, obs=[1.0, 1, 1, 2])
    assert list_transitions(read_dataset(columns | {"t": times})) == list_transitions(read_dataset(columns))


def test_step_numbers_order_rows_and_split_at_gaps():
    shuffled = read_dataset(make_columns(episode=[0] * 3, step=[2, 0, 1]))
    assert [step[0] for step in list_transitions(shuffled)] == [[1], [2], [0]]
    dataset = read_dataset(make_columns(episode=[0] * 5, t=[0, 1, 2, 50, 51]))
    assert [step[3] for step in list_transitions(dataset)] == [[1], [2], None, [4], None]
    assert "Gaps in the step numbers, each of which splits its episode: 1." in dataset.warnings[0]


def test_reused_episode_ids_are_not_merged():
    ids = [0, 0, 0, 1, 1, 1]
    assert read_dataset(make_columns(episode=ids * 2)).lengths.tolist() == [3] * 4
    assert (
        read_dataset([make_columns(episode=ids), make_columns(episode=ids, reward=[2] * 6)]).lengths.tolist() == [3] * 4
    )
    files = [write_csv(f"{n}.csv", [{"episode": 0, "obs": n, "action": 0, "reward": 1}] * 2) for n in (1, 2)]
    assert read_dataset(files).lengths.tolist() == [2, 2]


def test_interleaved_rows_with_recurring_state_are_retained():
    dataset = read_dataset(
        make_columns(episode=[0, 1, 0, 1, 1, 1], obs=[0, 0, 1, 0, 0, 1], terminated=[0, 0, 1, 0, 0, 1])
    )
    assert dataset.lengths.tolist() == [2, 4]


def test_max_episode_steps_splits_dataset_without_truncation_flags():
    assert read_dataset(make_columns(done=[0] * 10), max_episode_steps=5).lengths.tolist() == [5, 5]


def test_in_memory_rows_keep_keys_absent_from_first_row():
    row = {"obs": [0.0, 1, 2], "action": 0, "reward": np.ones(1), "is_last": False}
    dataset = read_dataset([row, row | {"terminated": True}])
    assert (dataset.terminated.tolist(), dataset.lengths.tolist()) == ([False, True], [2])
    assert any("not used: is_last" in warning for warning in dataset.warnings)
    with pytest.raises(InputError, match="row 2, field 'reward'"):
        read_dataset(make_columns(reward=[[1, 2], [1, 2, 3]]))


def test_npz_with_final_observation_is_read_across_blocks(monkeypatch):
    monkeypatch.setattr("rollforge.offline_rl.data.dataset.BLOCK_BYTES", 128)
    for order in "CF":
        arrays = make_columns(action=[0] * 7, obs=np.arange(16.0).reshape(8, 2).copy(order))
        np.savez_compressed("log.npz", **arrays)
        assert list_transitions(read_dataset("log.npz")) == list_transitions(read_dataset(arrays))
