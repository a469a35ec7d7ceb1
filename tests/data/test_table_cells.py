"""Tests that ambiguous cells are left unchanged, and that a spreadsheet's summary rows are not read as data."""

import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer
from minari.dataset.minari_storage import MinariStorage
from pyarrow import parquet
from support.offline_datasets import read_dataset
from support.scripted_episodes import assert_rewards

from rollforge import InputError
from rollforge.config.evaluation import CheckSettings
from rollforge.data.rollouts import read_episodes
from rollforge.envs.mixture import EnvMixture


def write_file(directory, text, name="table.csv"):
    (directory / name).write_text(text, encoding="utf-8")
    return str(directory / name)


def read_tasks(source, **options):
    settings = CheckSettings(env=lambda reply: 0, tasks=source, **options)
    return list(EnvMixture(settings).load_tasks(settings.tasks, "train", settings))


@pytest.mark.parametrize("answers", [["2.718"], ["4,7"], ["2.718", "4,7"], ["1.414", "0,25"], ["10.100.200"]])
@pytest.mark.parametrize("other_cell", ["0,75", "1.200,5", "0.75", "text"])
def test_cell_is_unchanged_regardless_of_other_columns(tmp_path, answers, other_cell):
    text = "prompt;answer;difficulty\n" + "".join(f"Why?;{answer};{other_cell}\n" for answer in answers)
    assert [task.row["answer"] for task in read_tasks(write_file(tmp_path, text))] == answers


def test_csv_indentation_is_preserved_and_alignment_is_removed(tmp_path):
    pd.DataFrame([{"prompt": "def f():", "body": "    return 1"}]).to_csv(tmp_path / "table.csv", index=False)
    assert read_tasks(str(tmp_path / "table.csv"))[0].row["body"] == "    return 1"
    assert read_tasks(write_file(tmp_path, "prompt, body\nHi,     there\n"))[0].row["body"] == "there"


def test_dotted_path_selects_nested_value(tmp_path):
    row = {"info": {"Question": "Why?"}, "answers": {"text": ["So.", "Thus."]}, "a.b": "literal"}
    parquet.write_table(pa.Table.from_pylist([row]), tmp_path / "rows.parquet")
    pd.DataFrame([row]).to_csv(tmp_path / "rows.csv", index=False)
    for name in ("rows.parquet", "rows.csv"):
        columns = {"answer": "answers.text.1", "note": "a.b"}
        (task,) = read_tasks(str(tmp_path / name), columns=columns, prompt_template="Q: {info.question}")
        assert (task.messages[0]["content"], task.row["answer"], task.row["note"]) == ("Q: Why?", "Thus.", "literal")
    with pytest.raises(InputError, match=r"no field 'info\.questoin'"):
        read_tasks([row | {"prompt": "Why?"}], prompt_template="{prompt} {info.questoin}")


def test_verl_ground_truth_is_used_as_expected_answer():
    truth = {"style": "rule", "ground_truth": "12"}
    rows = [{"answer": truth}, {"reward_model": truth}, {"reward_model": json.dumps(truth)}]
    assert_rewards("math", [(row, rf"\boxed{{{number}}}", int(number == 12)) for row in rows for number in (12, 13)])


TASKS = "prompt,answer,points\nTwo and two?,4,1\nTwo and three?,5,2\nThree and three?,6,2\n"


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (TASKS + "Total,15,5\n", "line 5 looks like a row of totals"),
        (TASKS + "\nGrand Total:,,5\nAverage,5,1.67\n", "line 6 looks like a row of totals"),
        (TASKS + "Total of week 3,15,5\n", "line 5 looks like a row of totals"),
        (TASKS + "Summe,,5\n", "line 5 looks like a row of totals"),
        (TASKS + "Yhteensä,,5\n", "line 5 looks like a row of totals"),
        (TASKS + "Subtotal,15,5\nFour and four?,8,1\n", "line 5 looks like a row of totals"),
        (TASKS.replace("\n", "\n(text),kg,-\n", 1), "line 2 looks like a row of units"),
    ],
)
def test_task_table_with_totals_or_units_is_rejected(tmp_path, text, error):
    with pytest.raises(InputError, match=error):
        read_tasks(write_file(tmp_path, text))


@pytest.mark.parametrize(
    "text",
    [
        TASKS + "What is the total?,15,5\n",
        TASKS + "Find the total,12,1\n",
        "prompt,answer\nhouse,Haus\ntotal,Summe?\n",
        "prompt,answer\nsum,3\ntotal,5\nhouse,5\nsum,3\n",
        "prompt,answer\n(1+2),3\n(2+2),4\n",
    ],
)
def test_tasks_that_resemble_totals_or_units_are_read(tmp_path, text):
    assert len(read_tasks(write_file(tmp_path, text))) == text.count("\n") - 1


STEPS = [[1.5, 0.5, 1.0], [2.5, 0.25, 2.0], [2.0, 0.75, 0.5], [3.0, 0.5, 1.5]]
TOTALS = np.sum(STEPS, axis=0).tolist()


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("timestamp", ["09:00", "09:01", "09:02", "09:03", "Total"]),
        ("note", ["", "", "", "", "Average"]),
        ("episode", ["a", "a", "b", "b", "TOTAL"]),
        ("step", ["0", "1", "2", "3", "Sum"]),
    ],
)
def test_labeled_totals_row_is_rejected_or_skipped(tmp_path, name, cells):
    frame = pd.DataFrame([*STEPS, [9.0, 1.0, 5.0]], columns=["obs", "action", "reward"]).assign(**{name: cells})
    frame.to_csv(tmp_path / "log.csv", index=False)
    frame.to_parquet(tmp_path / "log.parquet")
    for path in (str(tmp_path / "log.csv"), str(tmp_path / "log.parquet")):
        with pytest.raises(InputError, match=f"field '{name}': it labels a row of totals"):
            read_dataset(path)
        assert read_dataset(path, skip_bad_rows=True).rewards.tolist() == [step[2] for step in STEPS]


def test_unlabeled_totals_row_is_rejected(tmp_path):
    frame = pd.DataFrame([*STEPS, TOTALS], columns=["obs", "action", "reward"])
    frame.to_csv(tmp_path / "log.csv", index=False)
    for source in (frame, str(tmp_path / "log.csv")):
        with pytest.raises(InputError, match=r"(row 5|line 6) looks like a row of totals"):
            read_dataset(source)


def test_category_named_like_statistic_is_read_as_data(tmp_path):
    frame = pd.DataFrame(STEPS, columns=["obs", "action", "reward"])
    frame.assign(fan=["Min", "Max", "Max", "Max"], grade=["Good", "Good", "Poor", "Average"], meter="Total").to_csv(
        tmp_path / "log.csv", index=False
    )
    assert len(read_dataset(str(tmp_path / "log.csv")).rewards) == len(STEPS)


@pytest.mark.parametrize("data_format", ["arrow", "parquet", "hdf5"])
@pytest.mark.parametrize(
    ("shape", "high"), [((32, 32, 1), 255), ((32, 36, 4), 255), ((32, 32, 3), 1), ((32, 32), 1), ((3, 32, 32), 255)]
)
def test_minari_images_that_are_not_jpeg_are_read(tmp_path, data_format, shape, high):
    image_space = spaces.Box(0, high, shape, np.uint8, seed=0)
    space = spaces.Tuple([image_space, spaces.Box(0, 255, (32, 32, 3), np.uint8, seed=0)])
    storage = MinariStorage.new(tmp_path / "data", space, spaces.Discrete(2), data_format=data_format)
    observations = tuple(np.stack([part.sample() for _ in range(3)]) for part in space)
    buffer = EpisodeBuffer(0, None, None, observations, [0, 1], [1.0, 2.0], [False, True], [False, False], {})
    storage.update_episodes([buffer])
    (episode,) = storage.get_episodes([0])
    dataset = read_dataset(str(tmp_path))
    for table, expected in zip(dataset.observations, episode["observations"], strict=True):
        np.testing.assert_array_equal(table[[*dataset.rows, dataset.next_rows[-1]]], expected)


@pytest.mark.parametrize("depth", [70, 3000, 40_000, 400_000])
def test_every_reader_rejects_deep_nesting(tmp_path, depth):
    nested = "[" * depth + "1" + "]" * depth
    message = f'{{"role": "user", "content": "Why?", "extra": {nested}}}'
    quoted = f"[{message}]".replace('"', '""')
    call = {"type": "function_call", "call_id": "c", "name": "f", "arguments": "{}"}
    rollout = json.dumps({"responses_create_params": {"input": "Why?"}, "response": {"output": [call]}, "reward": 1})
    cases = [
        (read_tasks, "rows.jsonl", f'{{"prompt": "Why?", "extra": {nested}}}'),
        (read_tasks, "rows.json", f'[\n{{"prompt": "Why?", "extra": {nested}}}]'),
        (read_tasks, "rows.jsonl", "[" * depth),
        (read_tasks, "rows.csv", f'messages\n"{quoted}"'),
        (read_tasks, "rows.csv", f"prompt,tools\nWhy?,{nested}"),
        (read_tasks, "rows.csv", f'responses_create_params\n"{{""input"": {quoted}}}"'),
        (read_dataset, "log.jsonl", f'{{"obs": {nested}, "action": 0, "reward": 0}}'),
        (read_dataset, "log.jsonl", f'{{"obs": 1, "action": 0, "reward": 0, "time": {nested}}}'),
        (read_dataset, "log.json", f'[\n{{"obs": 1, "action": 0, "reward": 0, "episode": {nested}}}]'),
        (read_dataset, "log.csv", f"obs,action,reward\n{nested},0,0"),
        (read_episodes, "log.jsonl", f'{{"task_id": "a", "messages": [{message}], "reward": 1}}'),
        (read_episodes, "log.jsonl", f'{rollout[:-1]}, "agent_ref": {nested}}}'),
    ]
    for reader, name, text in cases:
        with pytest.raises(
            InputError, match=r"(line|row) \d.*(nested deeper than the limit|should be an? (list|object))"
        ):
            list(reader(write_file(tmp_path, text, name)))


def test_totals_of_rounded_cells_are_rejected():
    steps = np.random.default_rng(0).random((12, 3))
    frame = pd.DataFrame([*steps, steps.sum(axis=0)], columns=["obs", "action", "reward"]).round(2)
    with pytest.raises(InputError, match="row 13 looks like a row of totals"):
        read_dataset(frame)


def test_episode_subtotal_rows_are_skipped(tmp_path):
    rows = [*STEPS[:2], [4.0, 0.75, 3.0], *STEPS[2:], [5.0, 1.25, 2.0]]
    frame = pd.DataFrame(rows, columns=["obs", "action", "reward"])
    frame.assign(episode=["a", "a", "a Total", "b", "b", "b Total"]).to_csv(tmp_path / "log.csv", index=False)
    assert read_dataset(str(tmp_path / "log.csv"), skip_bad_rows=True).rewards.tolist() == [step[2] for step in STEPS]


@pytest.mark.parametrize("cells", [["", "max", "", ""], ["", "", "Max", "Max"]])
def test_statistic_name_in_sparse_column_is_read_as_data(tmp_path, cells):
    pd.DataFrame(STEPS, columns=["obs", "action", "reward"]).assign(note=cells).to_csv(
        tmp_path / "log.csv", index=False
    )
    assert len(read_dataset(str(tmp_path / "log.csv")).rewards) == len(STEPS)
