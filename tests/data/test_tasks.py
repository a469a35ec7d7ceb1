"""Tests of loading tasks from files, applying prompt templates, holding out tasks and sampling them."""

import json

import pyarrow
import pyarrow.parquet
import pytest

from rollforge import InputError
from rollforge.config.evaluation import CheckSettings
from rollforge.data.task_sampler import TaskSampler
from rollforge.data.task_store import split_held_out
from rollforge.envs.mixture import EnvMixture

ROWS = [{"prompt": 'Bond, "James"; é?\nNumber?', "answer": "007"}, {"prompt": "Sodium's 記号?", "answer": "NA"}]
LINES = "\n".join(json.dumps(row, ensure_ascii=False) for row in ROWS)
TABLE = 'prompt{0}answer\n"Bond, ""James""; é?\nNumber?"{0}007\nSodium\'s 記号?{0}NA\n'


def load_tasks(source, **options):
    settings = CheckSettings(env=lambda reply, task: 0, tasks=source, **options)
    return list(EnvMixture(settings).load_tasks(settings.tasks, "train", settings))


def write_file(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return tmp_path / name


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("t.jsonl", LINES),
        ("t.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n") + "\r\n"),
        ("t.json", LINES),
        ("t.json", "\ufeff" + json.dumps(ROWS, indent=2)),
        ("t.csv", TABLE.format(",")),
        ("t.csv", TABLE.format(", ")),
        ("t.csv", "\ufeff" + TABLE.format(";").replace("\n", "\r\n") + ";\r\n\r\n"),
        ("t.csv", TABLE.format(",").replace("prompt,answer", " Prompt , ANSWER")),
        ("tâches.tsv", TABLE.format("\t")),
    ],
)
def test_tasks_load_from_common_file_variants(tmp_path, name, content):
    tasks = load_tasks(write_file(tmp_path, name, content))
    assert [(task.messages, task.row["answer"]) for task in tasks] == [
        ([{"role": "user", "content": row["prompt"]}], row["answer"]) for row in ROWS
    ]


def test_single_column_table_loads(tmp_path):
    tasks = load_tasks(write_file(tmp_path, "t.csv", 'prompt\nWhat is 2 + 2?\n"Name one; or two, even"\n'))
    assert [task.row["prompt"] for task in tasks] == ["What is 2 + 2?", "Name one; or two, even"]


def test_parquet_messages_load_without_null_keys(tmp_path):
    prompt = [{"role": "system", "content": "s", "name": None}, {"role": "user", "content": "u", "name": "n"}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist([{"prompt": prompt}]), tmp_path / "t.parquet")
    assert load_tasks(tmp_path / "t.parquet")[0].messages == [{"role": "system", "content": "s"}, prompt[1]]


def test_large_integer_is_read_exactly(tmp_path):
    assert (
        load_tasks(write_file(tmp_path, "t.jsonl", json.dumps({"prompt": "p", "answer": 3**50})))[0].row["answer"]
        == 3**50
    )


def test_nemo_gym_row_loads_with_instructions_as_system_message():
    parts = [{"type": "input_text", "text": "Pick "}, {"type": "input_text", "text": "one"}]
    request = {"input": [{"role": "user", "content": parts}], "instructions": "Be brief."}
    (task,) = load_tasks([{"responses_create_params": request, "expected_answer": "B"}])
    assert [message["content"] for message in task.messages] == ["Be brief.", "Pick one"]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("t.jsonl", "", "has no rows"),
        ("t.jsonl", '{"prompt": "a"}\n\n{"prompt": ', "line 3, column 12: not valid JSON"),
        ("t.jsonl", '{"Frage": "a"}', r"line 1 has no 'prompt' \(its fields: Frage\).*'\{Frage\}'"),
        ("t.jsonl", '{"question": "a", "context": "b"}', "has no 'prompt'"),
        ("t.jsonl", '{"prompt": " "}', "line 1, field 'prompt' is empty"),
        ("t.jsonl", '{"prompt": {"a": 4}}', "should be text or a list of chat messages"),
        ("t.jsonl", '["a"]', "a row is an object"),
        ("t.jsonl", '{"prompt": [{"role": "usr", "content": "a"}]}', "Did you mean 'user'"),
        ("t.jsonl", '{"prompt": [{"role": "user"}]}', "message 1: 'content' should be text"),
        ("t.jsonl", '{"prompt": [{"role": "assistant", "content": "a"}]}', "ends with an assistant completion"),
        ("t.jsonl", '{"prompt": "\\ud83d"}', "surrogate"),
        ("t.jsonl", '{"prompt": "a", "x": ' + "[" * 100 + "]" * 100 + "}", "nested deeper"),
        ("t.jsonl", "[" * 100_000, "nested deeper"),
        ("t.jsonl", "x" * (17 << 20), "longer than the limit"),
        ("t.csv", "prompt\né".encode("cp1252"), "not UTF-8"),
        ("t.csv", "prompt,answer\na,1\nb,2\nc, d,3\n", "line 4 has 3 cells"),
        ("t.csv", 'prompt,answer\n"a,1\nb,2\n', "Check its quotes"),
        ("t.csv", "prompt,Prompt\na,b\n", "names 'prompt' 2 times"),
        ("t.csv", "a,b\n1,2\n".encode("utf-16-le"), "has no 'prompt'"),
        ("t.parquet", "text", "not a readable Parquet file"),
        ("t.xlsx", "", "should end in"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_invalid_file_is_rejected_with_location_and_cause(tmp_path, name, content, message):
    with pytest.raises(InputError, match=message) as error_info:
        load_tasks(write_file(tmp_path, name, content))
    assert name in str(error_info.value)


def test_prompt_template_substitutes_fields_and_preserves_other_braces():
    template = '{question} Use \\boxed{} or \\text{cm} or {"a": 1}.'
    (task,) = load_tasks([{"question": "{answer}?", "answer": "4"}], prompt_template=template, system_prompt="S")
    assert [message["content"] for message in task.messages] == ["S", template.replace("{question}", "{answer}?")]
    with pytest.raises(InputError, match=r"no field 'questoin'.*Did you mean 'question'"):
        load_tasks([{"question": "q"}], prompt_template="{questoin}")


def test_task_system_message_overrides_system_prompt():
    prompt = [{"role": "system", "content": "own"}, {"role": "user", "content": "u"}]
    (task,) = load_tasks([{"prompt": prompt}], system_prompt="other", prompt_template="Q: {prompt}")
    assert [message["content"] for message in task.messages] == ["own", "Q: u"]


def test_row_ids_are_used_only_if_unique():
    assert [task.id for task in load_tasks([{"prompt": "a", "id": 7}, {"prompt": "b", "id": "x"}])] == ["7", "x"]
    assert [task.id for task in load_tasks([{"prompt": "a", "id": 7}, {"prompt": "b", "id": 7}])] == ["0", "1"]


def test_held_out_split_shares_no_prompt_with_training():
    train, held_out = split_held_out(load_tasks([{"prompt": f"q{index % 20}"} for index in range(60)]), 0.25, seed=0)
    assert (len(train), len(held_out)) == (45, 15)
    assert not {task.row["prompt"] for task in train} & {task.row["prompt"] for task in held_out}


@pytest.mark.parametrize("per_step", [1, 3, 14])
def test_each_epoch_is_a_different_permutation_of_tasks(per_step):
    stream = [
        task for step in range(1, 22) for task in next(TaskSampler([(range(7), 1)], per_step, 3).iter_from_step(step))
    ]
    epochs = [tuple(stream[start : start + 7]) for start in (0, 7, 14)]
    assert all(sorted(epoch) == list(range(7)) for epoch in epochs)
    assert len(set(epochs)) == 3


def test_columns_setting_maps_field_names():
    (task,) = load_tasks([{"Frage": "q", "Antwort": "a"}], columns='{"prompt": "frage", "answer": "Antwort"}')
    assert (task.messages[0]["content"], task.row["answer"]) == ("q", "a")
    with pytest.raises(InputError, match="row 1: it has no 'text', which columns names"):
        load_tasks([{"prompt": "q"}], columns={"prompt": "text"})


def test_hub_source_loads_through_datasets_library(tmp_path, monkeypatch):
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    (tmp_path / "set").mkdir()
    write_file(tmp_path / "set", "test.jsonl", LINES)
    assert [dict(task.row) for task in load_tasks(f"hf:{tmp_path / 'set'}:test")] == ROWS
    with pytest.raises(InputError, match="could not be loaded"):
        load_tasks(f"hf:{tmp_path / 'set'}:train")


def test_pools_are_sampled_by_weight_regardless_of_size():
    steps = TaskSampler([("ab", 3), ("vwxyz", 1)], 4, seed=0).iter_from_step(1)
    assert [sum(task in "ab" for task in next(steps)) for _ in range(5)] == [3] * 5


def test_latex_argument_matching_field_name_is_rejected():
    with pytest.raises(InputError, match="To keep it as text"):
        load_tasks([{"prompt": "6*7?", "answer": "42"}], prompt_template=r"{prompt} Use \boxed{answer}.")
    with pytest.raises(InputError, match="no field 'questoin'"):
        load_tasks([{"question": "q"}], prompt_template=r"Solve:\n{questoin}")


@pytest.mark.parametrize("write", [json.dumps, repr])
def test_serialized_messages_in_prompt_are_parsed(write):
    messages = [{"role": "developer", "content": "s"}, {"role": "user", "content": "it's"}]
    assert load_tasks([{"prompt": write(messages)}])[0].messages == [{"role": "system", "content": "s"}, messages[1]]
