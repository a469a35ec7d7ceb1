"""Tests how rows become KTO's good and bad examples."""

from contextlib import closing

import pytest

from rollforge import InputError
from rollforge.config.train import TrainSettings
from rollforge.data.examples import read_examples
from rollforge.data.record_store import RecordStore

ROW = {"prompt": "Question?", "completion": "Answer."}


def read_labels(rows, **overrides):
    settings = TrainSettings(model="model", algo="kto", **overrides)
    with closing(RecordStore()) as store:
        examples = read_examples(rows, store, settings, "data")
        completions = [examples[index][0].messages[-1]["content"] for index in range(len(examples))]
    return completions, examples.advantages.tolist()


def test_labels_pairs_and_rewards_become_signed_labels():
    rows = [ROW | {"label": label} for label in (True, False, "good", "False", 1, 0)]
    rows += [ROW | {"kto_tag": False}, ROW | {"reward": 0.5}, ROW | {"reward": 0.4}]
    rows.append({"prompt": "Question?", "chosen": "Yes.", "rejected": "No."})
    completions, labels = read_labels(rows, min_reward=0.5)
    assert labels == [1, -1, 1, -1, 1, -1, -1, 1, -1, 1, -1]
    assert completions[-2:] == ["Yes.", "No."]


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ([{}], "has no 'label'"),
        ([{"reward": 1}], "give --min-reward"),
        ([{"label": 2}], "should be true or false, not '2'"),
        ([{"label": -1}, {"label": 0}], "both 0 and -1 occur"),
        ([{"label": True, "kto_tag": False}], "disagree"),
    ],
)
def test_missing_or_ambiguous_label_raises_input_error(fields, message):
    with pytest.raises(InputError, match=message):
        read_labels([ROW | row_fields for row_fields in fields])
