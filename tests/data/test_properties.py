"""Property tests: data round-trips through every file format, and a corrupt file raises only InputError."""

import csv
import io
import json
from contextlib import suppress
from dataclasses import dataclass
from functools import reduce
from itertools import pairwise
from operator import getitem
from unittest.mock import patch

import h5py
import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from support.offline_datasets import (
    list_transitions,
    make_table_rows,
    pack_pickle,
    read_dataset,
    write_csv,
    write_lines,
)

import rollforge
from rollforge import InputError
from rollforge.data import json_reader
from rollforge.data.messages import parse_messages
from rollforge.data.rollouts import read_episodes
from rollforge.data.rows import read_fields, read_rows


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("dossier é 記")


@dataclass
class CsvDialect:
    """The CSV format options with which a spreadsheet application may export a table."""

    delimiter: str
    quoting: int
    newline: str
    byte_order_mark: str
    title_rows: list
    case_variant: int
    has_empty_rows: bool

    def write(self, path, header, rows):
        text = io.StringIO()
        writer = csv.writer(text, delimiter=self.delimiter, quoting=self.quoting, lineterminator="\n")
        names = [(name, name.upper(), f" {name.title()} ")[self.case_variant] for name in header]
        empty = [[], [""] * len(header)] if self.has_empty_rows else []
        writer.writerows([*self.title_rows, names, *rows[:1], *empty, *rows[1:], *empty])
        path.write_text(self.byte_order_mark + text.getvalue(), encoding="utf-8", newline=self.newline)
        return str(path)

    def format_number(self, value):
        if isinstance(value, bool):
            return (str(value), str(value).upper(), str(int(value)))[self.case_variant]
        return str(value).replace(".", "," if self.delimiter == ";" else ".")


csv_dialects = st.builds(
    CsvDialect,
    st.sampled_from(",;\t|"),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.sampled_from(["", "\ufeff"]),
    st.sampled_from([[], [["Quiz, week 3; draft"]], [["Größe", "", ""], []], [["By", "Zoë"], ["On", "1.2.2024"], []]]),
    st.integers(0, 2),
    st.booleans(),
)
pieces = st.sampled_from([",", ", ", ";", "\t", "|", '"', "'", "\n", "\\", "記", "é", "NA", "007", "prompt", "#", "="])
cells = st.lists(pieces | st.text("abc xyz", max_size=5), max_size=6).map(lambda parts: "q" + "".join(parts))


@settings(max_examples=100)
@given(csv_dialects, st.integers(1, 3), st.lists(st.lists(cells, min_size=3, max_size=3), min_size=1, max_size=25))
def test_csv_text_round_trips_in_any_dialect(directory, dialect, width, rows):
    header = ["prompt", "answer", "note"][:width]
    rows = [row[:width] for row in rows]
    path = dialect.write(directory / "t.csv", header, rows)
    assert [[row[name] for name in header] for _, row in read_fields(path, {})] == rows


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=20) | cells,
    lambda child: st.lists(child, max_size=3) | st.dictionaries(cells, child, max_size=3),
    max_leaves=6,
)
json_tables = st.lists(st.dictionaries(cells, json_values, min_size=1, max_size=3), min_size=1, max_size=5)


@given(json_tables, st.sampled_from([None, 1]), st.booleans(), st.booleans(), st.integers(4, 40))
def test_json_round_trips_with_any_chunk_size(directory, rows, indent, is_array, escapes, chunk_characters):
    values = [json.dumps(item, indent=indent, ensure_ascii=escapes) for item in ([rows] if is_array else rows)]
    (directory / "t.json").write_text("\n\n".join(values), encoding="utf-8-sig", newline="\r\n")
    with patch.object(json_reader, "_CHUNK_CHARACTERS", chunk_characters):
        assert [row for _, row in read_rows(directory / "t.json")] == rows


@given(json_tables, st.sampled_from([None, 1]), st.integers(4, 40), st.data())
def test_json_error_location_matches_standard_parser(directory, rows, indent, chunk_characters, data):
    text = json.dumps(rows, indent=indent)
    index = data.draw(st.sampled_from([index for index, character in enumerate(text) if character == '"']))
    (directory / "t.json").write_text(text := f"{text[:index]}\0{text[index:]}")
    with pytest.raises(json.JSONDecodeError, match=r"line \d+ column \d+") as expected:
        json.loads(text)
    expected_location = f"line {expected.value.lineno}, column {expected.value.colno}:"
    with (
        patch.object(json_reader, "_CHUNK_CHARACTERS", chunk_characters),
        pytest.raises(InputError, match=expected_location),
    ):
        list(read_rows(directory / "t.json"))


@given(st.lists(st.text() | cells, min_size=1, max_size=4), st.sampled_from([json.dumps, repr, np.array]), csv_dialects)
def test_conversation_round_trips_through_csv_cell(directory, contents, write, dialect):
    messages = [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(contents)]
    ((location, row),) = read_fields(dialect.write(directory / "t.csv", ["messages"], [[str(write(messages))]]), {})
    assert parse_messages(row["messages"], location) == messages


numbers = st.integers(-4000 * 8, 4000 * 8).map(lambda eighths: eighths / 8)  # exact in float32, and some like 1.125
steps = st.tuples(st.lists(numbers, min_size=2, max_size=2), numbers, numbers)
episode_lists = st.lists(st.tuples(st.lists(steps, min_size=1, max_size=4), st.booleans()), min_size=1, max_size=4)


def make_step_rows(episodes):
    """Return one row per step. The first observation value is a timestamp, so that no two episodes are equal."""
    return [
        {"episode": episode_index, "obs": [episode_index + index / 4, *obs], "action": action, "reward": reward}
        | {
            "terminated": is_terminated and index == len(episode) - 1,
            "truncated": not is_terminated and index == len(episode) - 1,
        }
        for episode_index, (episode, is_terminated) in enumerate(episodes)
        for index, (obs, action, reward) in enumerate(episode)
    ]


def list_expected_transitions(rows):
    next_observations = [
        next_row["obs"] if next_row["episode"] == row["episode"] else None for row, next_row in pairwise(rows)
    ]
    return [
        (row["obs"], [row["action"]], row["reward"], next_observation, row["terminated"])
        for row, next_observation in zip(rows, [*next_observations, None], strict=True)
    ]


@given(episode_lists, csv_dialects)
def test_dataset_round_trips_through_csv(directory, episodes, dialect):
    rows = make_step_rows(episodes)
    header = ["episode", "obs_0", "obs_1", "obs_2", "action", "reward", "terminated", "truncated"]
    flat = [[row["episode"], *row["obs"], *(row[name] for name in header[4:])] for row in rows]
    path = dialect.write(directory / "log.csv", header, [list(map(dialect.format_number, row)) for row in flat])
    assert list_transitions(read_dataset(path)) == list_expected_transitions(rows)


@settings(max_examples=15)
@given(episode_lists, st.integers(1, 5))
def test_dataset_round_trips_through_other_formats(tmp_path_factory, episodes, batch_size):
    rows = make_step_rows(episodes)
    directory = tmp_path_factory.mktemp("log")
    arrays = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    parquet.write_table(pa.Table.from_pylist(rows), directory / "a.parquet", row_group_size=batch_size)
    np.savez(directory / "a.npz", **arrays)
    (directory / "a.json").write_text(json.dumps(rows, indent=1))
    with h5py.File(directory / "a.h5", "w") as file:
        d4rl = ("episode", "observations", "actions", "rewards", "terminals", "timeouts")
        file.update(zip(d4rl, arrays.values(), strict=True))
    rllib = dict(
        zip(("eps_id", "obs", "actions", "rewards", "terminateds", "truncateds"), arrays.values(), strict=True)
    )
    batches = [
        {"type": "SampleBatch"}
        | {name: pack_pickle(values[start : start + batch_size]) for name, values in rllib.items()}
        for start in range(0, len(rows), batch_size)
    ]
    write_lines(directory / "a.jsonl", rows)
    write_lines(directory / "rllib.json", batches)
    rollforge.convert_data(directory / "a.npz", directory / "minari")
    for path in directory.iterdir():
        transitions = list_transitions(read_dataset(str(path), action_scale="env"))
        assert [step[:3] + step[4:] for step in transitions] == [
            step[:3] + step[4:] for step in list_expected_transitions(rows)
        ], path
        assert all(
            step[4] or step == expected
            for step, expected in zip(transitions, list_expected_transitions(rows), strict=True)
        ), path


@pytest.fixture(scope="module")
def valid_files(directory):
    """The contents of one valid data set in each format, by file suffix."""
    rows = [row | {"prompt": "Why, Zoë?"} for row in make_table_rows()]
    write_csv(directory / "w.csv", rows)
    write_lines(directory / "w.jsonl", rows)
    (directory / "w.json").write_text(json.dumps(rows, indent=1))
    parquet.write_table(pa.Table.from_pylist(rows), directory / "w.parquet")
    np.savez(directory / "w.npz", obs=np.eye(3), action=[0, 1, 0], reward=[1, 1, 1])
    return {path.suffix: path.read_bytes() for path in directory.glob("w.*")}


insertions = st.sampled_from([b'"', b"\n", b",", b";", b"[", b"{", b"null", b"1e999", b"\0"]) | st.binary(max_size=2)


@pytest.mark.parametrize("suffix", [".csv", ".jsonl", ".json", ".parquet", ".npz"])
@given(edits=st.lists(st.tuples(st.integers(0, 10**4), st.sampled_from([0, 1, 9, 10**4]), insertions), max_size=3))
def test_corrupt_file_is_read_or_rejected_with_file_name(directory, valid_files, suffix, edits):
    content = valid_files[suffix]
    path = directory / f"damaged{suffix}"
    for index, deleted_count, inserted_bytes in edits:
        index %= len(content) + 1
        content = content[:index] + inserted_bytes + content[index + deleted_count :]
    path.write_bytes(content)
    with suppress(InputError):
        assert all(isinstance(row, dict) for _, row in read_rows(path))
    try:
        dataset = read_dataset(str(path))
    except InputError as error:
        assert path.name in str(error)
    else:
        assert np.isfinite(dataset.rewards).all()
        assert dataset.lengths.sum() == len(dataset.actions) > 0


def iter_key_paths(value, path=()):
    """Yield the key path of every value nested in `value`."""
    if isinstance(value, dict | list):
        for key, child in value.items() if isinstance(value, dict) else enumerate(value):
            yield (*path, key)
            yield from iter_key_paths(child, (*path, key))


_QUESTION = {"role": "user", "content": "Why?"}
_ANSWER = {"role": "assistant", "content": "So."}
_CALL = {"type": "function_call", "call_id": "c", "name": "add", "arguments": "{}"}
_SEQUENCE = {"token_ids": [1, 2], "trained": [0, 1], "logprobs": [0.0, -0.5]}
LOGGED_RECORDS = [
    {
        "task_id": "a",
        "sample": 0,
        "messages": [_QUESTION, _ANSWER],
        "reward": 0.5,
        "error": None,
        "sequences": [_SEQUENCE],
    },
    {
        "responses_create_params": {"input": [_QUESTION]},
        "response": {"output": [_CALL, {"type": "function_call_output", "call_id": "c", "output": "3"}, _ANSWER]},
        "reward": 0.5,
    },
]


@pytest.mark.parametrize("line", LOGGED_RECORDS, ids=["episodes", "nemo_gym"])
@given(data=st.data(), value=json_values)
def test_mutated_episode_is_read_faithfully_or_rejected_with_location(directory, line, data, value):
    path = directory / "logged.jsonl"
    write_lines(path, [line])
    (original,) = read_episodes(str(path))
    assert (original.reward, original.messages[-1]["content"]) == (0.5, "So.")
    mutated_line = json.loads(json.dumps(line))
    key_path = data.draw(st.sampled_from(list(iter_key_paths(mutated_line))))
    reduce(getitem, key_path[:-1], mutated_line)[key_path[-1]] = value
    write_lines(path, [line, mutated_line])
    try:
        first, second = read_episodes(str(path))
    except InputError as error:
        assert "logged.jsonl, line 2" in str(error)
        return
    assert first == original
    assert (second.reward is None) == bool(second.error)

    # The mutation changes only the field that it is in.
    if key_path[0] not in ("reward", "error"):
        assert second.reward == original.reward
    elif second.reward is not None:
        assert second.reward == float(mutated_line["reward"])
    if key_path[0] not in ("messages", "responses_create_params", "response"):
        assert second.messages == original.messages
    if key_path[0] != "sequences":
        assert second.sequences == original.sequences

    # Text in the content of the final message is read verbatim.
    final_content_paths = [("messages", 1, "content"), ("response", "output", 2, "content")]
    if key_path in final_content_paths and isinstance(value, str):
        assert second.messages == [*original.messages[:-1], _ANSWER | {"content": value}]
