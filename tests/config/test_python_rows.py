"""In-memory tables and lists as the values of task and data settings."""

import datasets
import pandas as pd
import pyarrow as pa
import pytest

from rollforge import InputError
from rollforge.config.train import TrainSettings
from rollforge.recipes.loader import resolve_settings

ROWS = [{"prompt": "a", "answer": "007", "level": 1}, {"prompt": "b", "answer": None, "level": 2}]


def build_settings(**overrides):
    return resolve_settings(TrainSettings, None, {"model": "m"} | overrides)


@pytest.mark.parametrize("table", [pd.DataFrame, pa.Table.from_pylist, datasets.Dataset.from_list, list])
@pytest.mark.parametrize("name", ["tasks", "eval_tasks", "data", "eval_data"])
def test_table_is_converted_to_rows(table, name):
    assert repr(getattr(build_settings(**{name: table(ROWS)}), name)) == repr(ROWS)


@pytest.mark.parametrize("container_type", [list, pd.Series])
def test_strings_become_prompts_and_file_names_are_rejected(container_type):
    assert build_settings(tasks=container_type(["a", "b"])).tasks == [{"prompt": "a"}, {"prompt": "b"}]
    with pytest.raises(InputError, match="should be one file"):
        build_settings(tasks=container_type(["a.csv", "b.csv"]))
