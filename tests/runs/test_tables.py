"""`load_run`, compared with the JSON files that it reads."""

import json
import tarfile
from pathlib import Path

import pytest
from support.tiny_models import read_lines

import rollforge

ARCHIVE = Path(__file__).parent.parent / "recorded/released_runs.tar.xz"


@pytest.fixture
def runs_directory(tmp_path):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(tmp_path, filter="data")
    return tmp_path / "runs"


def test_released_runs_of_every_type_convert_to_pandas(runs_directory, monkeypatch):
    monkeypatch.setattr("rollforge.runs.tables._ROWS_PER_CHUNK", 3)
    for directory in runs_directory.iterdir():
        run = rollforge.load_run(directory)
        for name in ("metrics", "eval_metrics", "episodes", "eval_episodes"):
            table = getattr(run, name)
            records = read_lines(path) if (path := directory / f"{name}.jsonl").exists() else []
            assert len(table.to_pandas()) == len(records)
            for row, record in zip(table.to_pylist(), records, strict=True):
                scalars = {key: value for key, value in record.items() if not isinstance(value, list | dict)}
                assert scalars.items() <= row.items()
        assert run.settings.to_pandas()["seed"].tolist() == [0]
        assert (run.summary is None) == directory.name.startswith("interrupted")


def test_read_episodes_selects_columns_and_steps(runs_directory):
    directory = runs_directory / "finished_sums"
    records = [record for record in read_lines(directory / "episodes.jsonl") if record["step"] == 2]
    with (directory / "episodes.jsonl").open("a") as file:
        file.write(json.dumps(records[0] | {"step": 7, "rewards": {"format": 0.5}}) + '\n{"step": 2, "unfinis')
    run = rollforge.load_run(directory)
    rows = run.read_episodes(["completion", "messages", "sequences"], steps=[2]).to_pylist()
    assert [row | {"messages": json.loads(row["messages"])} for row in rows] == [
        {
            "completion": record["messages"][-1]["content"],
            "messages": record["messages"],
            "sequences": record["sequences"],
        }
        for record in records
    ]
    assert run.episodes["reward/format"].to_pylist()[-2:] == [None, 0.5]
    with pytest.raises(rollforge.InputError, match="Did you mean 'reward'"):
        run.read_episodes(["rewrd"])


def test_directory_without_run_is_rejected(tmp_path):
    with pytest.raises(rollforge.InputError, match="is not a run directory"):
        rollforge.load_run(tmp_path)
