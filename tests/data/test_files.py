"""Tests of each rule in docs/files.md in isolation. test_properties.py tests them in combination."""

import copy
import json
import tracemalloc
from contextlib import closing
from decimal import Decimal

import pyarrow as pa
import pytest
from pyarrow import parquet
from support.offline_datasets import read_dataset
from support.scripted_episodes import assert_rewards

import rollforge
from rollforge import InputError
from rollforge.config.train import TrainSettings
from rollforge.data.answers import CompletionText, make_answers_comparable
from rollforge.data.examples import read_examples
from rollforge.data.fields import Fields
from rollforge.data.messages import build_prompt_messages, parse_messages
from rollforge.data.record_store import RecordStore
from rollforge.data.rows import read_fields, read_rows
from rollforge.data.task_store import iter_and_store_tasks, open_stored_tasks, serialize_row, store_tasks
from rollforge.data.tool_calls import make_tool_call
from rollforge.runs.directory import EPISODES, RunDirectory
from rollforge.types import Episode, Task

USER = {"role": "user", "content": "u"}
ASSISTANT = {"role": "assistant", "content": "4"}


@pytest.fixture
def read_text_rows(tmp_path):
    """A function that writes text to a file and returns the rows read from it."""

    def write_and_read_rows(text, name="t.csv", **columns):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return [row for _, row in read_fields(str(tmp_path / name), columns)]

    return write_and_read_rows


@pytest.mark.parametrize(
    "preamble", ["Quiz\n", "Quiz,\n,\n", "sep=,\n", "# By: Zoë\n# On: Monday\n", "Prompt\n", "In,Out\n", '"A" to "B"\n']
)
def test_rows_before_header_are_skipped(read_text_rows, preamble):
    assert read_text_rows(preamble + "prompt,answer\nquestion,answer\n") == [{"prompt": "question", "answer": "answer"}]


def test_header_with_unknown_names_is_detected(read_text_rows):
    expected = [{"kind": "question", "text": "Why?"}]
    assert read_text_rows("kind,text\nquestion,Why?\n") == expected
    assert read_text_rows("Week 3\n\nkind;text\nquestion;Why?\n") == expected
    assert read_text_rows("By,Zoë\n\nkind,text\nquestion,Why?\n", prompt="Text")[0]["prompt"] == "Why?"
    assert read_text_rows(",text\n0,Why?\n") == [{"text": "Why?"}]


def test_semicolon_delimiter_is_detected_despite_commas_in_header(read_text_rows):
    assert read_text_rows("prompt;Mass, kg\nHow heavy?;12\nAnd now?;7\n")[1] == {"prompt": "And now?", "Mass, kg": "7"}


def test_single_column_table_needs_no_quotes(read_text_rows):
    assert read_text_rows("prompt\nIf |x| = 2, what; then?\n") == [{"prompt": "If |x| = 2, what; then?"}]


def test_field_lookup_normalizes_whitespace_case_and_unicode():
    row = Fields({"Expected\xa0Answer\u200b": 1, "RE\u0301PONSE": 2, "a": 3, "A": 4})
    assert [row["expected_answer"], row.get("réponse"), row["a"], row["A"]] == [1, 2, 3, 4]


@pytest.mark.parametrize(
    ("typed", "converted"),
    [
        ("3,5 -0,25 1,250 1.200 1\xa0200,5 1,5E-03", "3.5 -0.25 1.250 1200 1200.5 1.5E-03"),
        ("3,5 007 NA 1.2.2024 192.168.100.200", "3,5 007 NA 1.2.2024 192.168.100.200"),
        ("3,5 0,5 007 NA 1.2.2024 192.168.100.200", "3.5 0.5 007 NA 1.2.2024 192.168.100.200"),
        ("3,5 0.5 1,250", "3,5 0.5 1,250"),
        ("3,5 1,2,3", "3,5 1,2,3"),
        ("1.250 7", "1.250 7"),
    ],
)
def test_decimal_commas_are_converted_only_in_unambiguous_semicolon_tables(read_text_rows, typed, converted):
    for delimiter, expected in ((";", converted), ("\t", typed)):
        rows = read_text_rows(
            f"prompt{delimiter}answer\n" + "".join(f"q{delimiter}{item}\n" for item in typed.split(" "))
        )
        assert [row["answer"] for row in rows] == expected.split(" ")


@pytest.mark.parametrize(
    ("text", "rewards"),
    [
        ("obs;action;reward\n0,5;1;21,375\n", [21.375]),
        ("obs\taction\treward\n0,5\t1\t21,375\n", [21.375]),
        ("obs;action;reward\n0,5;1;1.200\n1;1;1.200,5\n", [1200, 1200.5]),
        ('obs,action,reward\n0.5,1,"1,200"\n1,1,"1,200.5"\n', [1200, 1200.5]),
    ],
)
def test_dataset_decimal_mark_is_inferred_from_other_cells(tmp_path, text, rewards):
    (tmp_path / "log.csv").write_text(text)
    assert read_dataset(str(tmp_path / "log.csv")).rewards.tolist() == rewards


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("t.csv", "prompt;answer\nq;1,250\n", "line 2, field 'answer': '1,250' may have a decimal comma"),
        ("t.csv", "prompt,answer\nq,1\nprompt,answer\n", "line 3 repeats the header"),
        ("t.csv", 'prompt,answer\nq,1\n\ufeff"Prompt",ANSWER\n', "line 3 repeats the header"),
        ("t.csv", "prompt,answer\n" + "q\n" * 30, "line 2 has 1 cells"),
        ("t.csv", "prompt,my id,My_ID\nq,1,2\n", "names 'my_id' 2 times"),
        ("t.jsonl", '{"a": ' + "9" * 5000 + "}", "more digits than the limit"),
        ("t.csv", "prompt\n" + "x" * (17 << 20), "line 2 is longer than the limit"),
        ("t.csv", "x" * (17 << 20), "line 1 is longer than the limit"),
        (
            "t.csv",
            'prompt,answer\nq,1\n"q,1\n' + ("x" * 1023 + "\n") * (17 << 10),
            "line 3 .* quote that is not closed",
        ),
        ("t.csv", "prompt" + ",a" * 100_000, "more columns than the limit"),
        ("t.json", '[\n{"prompt": "' + "x" * (17 << 20) + '"}]', "line 2 is longer than the limit"),
        ("t.json", '[{"a": 1}, {"a": 2}', "line 1, column 20: not valid JSON"),
        ("t.json", '[{"a": 1}]\n[{"a": 2}]', "line 2, column 1: not valid JSON"),
        ("t.jsonl", '{"\\ud83d": 1}', "surrogate"),
    ],
    ids=lambda value: value[:25],
)
def test_ambiguous_or_oversized_file_is_rejected(read_text_rows, name, text, message):
    with pytest.raises(InputError, match=message):
        read_text_rows(text, name)


def test_oversized_parquet_row_is_rejected(tmp_path):
    parquet.write_table(pa.table({"prompt": ["q", "x" * (17 << 20)]}), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="row 2 is longer than the limit"):
        list(read_rows(tmp_path / "t.parquet"))


@pytest.mark.parametrize("suffix", ["jsonl", "json", "csv", "parquet"])
def test_memory_usage_is_bounded_below_file_size(tmp_path, suffix):
    path = tmp_path / f"t.{suffix}"
    rows = [{"prompt": f"{index} " + "word " * 2000} for index in range(2000)]
    if suffix == "parquet":
        parquet.write_table(pa.Table.from_pylist(rows), path, compression="none", write_batch_size=10)  # pages of 1 MB
    elif suffix == "csv":
        path.write_text("\n".join(["prompt", *(row["prompt"] for row in rows)]))
    else:
        path.write_text(json.dumps(rows) if suffix == "json" else "\n".join(map(json.dumps, rows)))
    next(read_rows(path))  # imports
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    try:
        arrow_bytes = [pa.total_allocated_bytes() - before for _ in read_rows(path)]
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert len(arrow_bytes) == len(rows)
    assert peak + max(arrow_bytes) < path.stat().st_size / 2


@pytest.mark.parametrize(
    ("cell", "expected"),
    [
        (json.dumps(ASSISTANT), [ASSISTANT]),
        (json.dumps([USER, ASSISTANT], indent=1), [USER, ASSISTANT]),
        (4, [ASSISTANT]),
        (4.0, [ASSISTANT]),
        ([ASSISTANT | {"content": 4}], [ASSISTANT]),
        ('[{"name": "add", "arguments": {}}]', None),
        ('[{"role": "engineer", "content": "bridges"}]', None),
        ('{"name": "Zoë", "role": "user"}', None),
        (json.dumps([USER]) + " is what the API takes.", None),
    ],
)
def test_completion_cell_parses_as_messages_number_or_text(cell, expected):
    assert parse_messages(cell, "cell", "assistant") == (expected or [ASSISTANT | {"content": cell}])


def test_invalid_serialized_messages_are_rejected():
    with pytest.raises(InputError, match="may have truncated it"):
        parse_messages(json.dumps([USER, ASSISTANT])[:-9], "cell")
    with pytest.raises(InputError, match="surrogate"):
        parse_messages(json.dumps([USER | {"content": "\ud83d"}]), "cell")


def test_prompt_is_found_beside_empty_prompt_columns():
    empty = {"prompt": "", "messages": "", "responses_create_params": ""}
    for filled in ({"messages": json.dumps([USER])}, {"responses_create_params": json.dumps({"input": [USER]})}):
        assert build_prompt_messages(Fields(empty | filled), "row", None, None) == [USER]


def make_evaluation_run(path, rows):
    run_directory = RunDirectory(path)
    path.mkdir()
    run_directory.write_metadata({"model": "m"}, {})
    store_tasks(run_directory, [Task(str(index), [USER], row, "") for index, row in enumerate(rows)])
    run_directory.append_records(EPISODES, [Episode("0", 0, 0, 0, [USER, ASSISTANT], reward=1.0)])
    return run_directory


def test_compare_pairs_equivalent_csv_and_json_tasks(tmp_path):
    first = make_evaluation_run(tmp_path / "a", [{"Prompt": "u", "answer": "4", "note": ""}])
    second = make_evaluation_run(tmp_path / "b", [{"answer": 4, "prompt": "u"}])
    assert rollforge.compare(first.path, second.path)["tasks"] == 1


def test_task_is_stored_once_before_it_is_yielded_after_crash(tmp_path):
    run_directory = make_evaluation_run(tmp_path / "run", [{}])
    tasks = [Task(name, [USER], {"n": 3**50}, "") for name in ("0", 'é"\\')]
    with (run_directory.path / "task_rows.jsonl").open("ab") as file:
        file.write(b'{"id": "cut sh')
    for count, task in enumerate(iter_and_store_tasks(run_directory, tasks), 1):
        with open_stored_tasks(run_directory) as stored:
            assert [item.id for item in stored] == [item.id for item in tasks[:count]]
            assert stored[task.id].row == ({"n": 3**50} if count > 1 else {})
    (run_directory.path / EPISODES).unlink()  # a run with no results may restart with other tasks
    assert list(iter_and_store_tasks(run_directory, tasks[:1])) == tasks[:1]
    with open_stored_tasks(run_directory) as stored:
        assert [item.row for item in stored] == [{"n": 3**50}]


def test_math_reward_accepts_any_numeric_answer_format():
    pairs = [
        (4.0, "4"),
        (1e-5, "0.00001"),
        ("1e-05", "0.00001"),
        ("\uff13.5", "3.5"),
        ("1\xa0200", "1200"),
        ("TRUE", "True"),
    ]
    assert_rewards("math", [({"answer": typed}, f"\\boxed{{{completion}}}", 1) for typed, completion in pairs])


@pytest.mark.parametrize("header", ["prompt", "text", "Frage"])
@pytest.mark.parametrize("preamble", ["", "Quiz\n", "Quiz, week 3\n\n", ",,\n;\n"])
def test_single_column_cells_are_not_mistaken_for_header(read_text_rows, header, preamble):
    cells = ["Answer, in one word: why?", "Read the question, answer, and stop", "a; b", "c; d"]
    rows = read_text_rows(preamble + "\n".join([header, *cells]), prompt=header)
    assert [row["prompt"] for row in rows] == cells


def test_template_placeholders_identify_header_in_any_script(tmp_path):
    template = "{प्रश्न} {re\u0301ponse} {max-len} \\frac{a+b}{c+d}"
    (tmp_path / "t.csv").write_text("Quiz, week 3, day 1\nप्रश्न,Réponse,Max Len\nq,question,3\n", encoding="utf-8")
    ((location, row),) = read_fields(str(tmp_path / "t.csv"), {}, template=template)
    assert build_prompt_messages(row, location, None, template)[0]["content"] == "q question 3 \\frac{a+b}{c+d}"


@pytest.mark.parametrize(("value", "message"), [("", "are empty"), (float("nan"), "no field 'x'")])
def test_empty_template_field_is_rejected(value, message):
    with pytest.raises(InputError, match=message):
        build_prompt_messages(Fields(x=value), "row", None, "Solve {x}")


def test_prompt_uses_numeric_question_and_row_system_message():
    expected = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "12"}]
    assert build_prompt_messages(Fields(Question=12.0, System="Be brief."), "row", "Other.", None) == expected
    with pytest.raises(KeyError, match=r"'solution' \(the row's fields: Question\)"):
        Fields(Question=1)["solution"]


def test_title_containing_known_name_is_skipped(read_text_rows):
    for delimiter in ",;":
        assert read_text_rows(f"Question, week 3\nprompt{delimiter}answer\nq{delimiter}1\n") == [
            {"prompt": "q", "answer": "1"}
        ]


@pytest.mark.parametrize(("first", "last", "converted"), [("0,3", "2,3,5", "0,3"), ("1.250", "2.000,5", "1250")])
def test_decimal_comma_detection_includes_last_row(read_text_rows, first, last, converted):
    assert read_text_rows(f"prompt;answer\nq;{first}\n" + "q;1\n" * 11_000 + f"q;{last}\n")[0]["answer"] == converted


def test_parquet_values_round_trip(tmp_path):
    calls = [make_tool_call("c", "add", {"x": 1}), make_tool_call("c", "find", {"word": "a"})]
    chats = [[USER, ASSISTANT | {"tool_calls": [call]}] for call in calls]
    numbers = {"answer": pa.array([0.1, 3], pa.float32()), "price": [Decimal("4.00"), Decimal("0.10")]}
    parquet.write_table(pa.table({"messages": chats, **numbers}), tmp_path / "t.parquet")
    assert [row for _, row in read_rows(tmp_path / "t.parquet")] == [
        {"messages": chats[0], "answer": 0.1, "price": 4},
        {"messages": chats[1], "answer": 3, "price": 0.1},
    ]
    parquet.write_table(pa.table([["a"], ["b"]], ["prompt", "prompt"]), tmp_path / "t.parquet")
    with pytest.raises(InputError, match="two columns named 'prompt'"):
        list(read_rows(tmp_path / "t.parquet"))


@pytest.mark.parametrize(
    "side", [repr([{"from": "gpt", "value": "4"}]), json.dumps({"weight": None, "content": "4", "role": "GPT"})]
)
def test_serialized_messages_parse_in_any_layout(side):
    assert parse_messages(side, "cell", "assistant") == [ASSISTANT]


def test_equivalent_csv_and_json_have_same_fingerprint(tmp_path):
    def compute_fingerprints(name, text):
        (path := tmp_path / name).write_text(text, encoding="utf-8")
        settings = TrainSettings(model="m", algo="sft", data=str(path))
        with closing(RecordStore()) as store:
            examples = read_examples(settings.data, store, settings, "data").fingerprint
        return [serialize_row(row) for _, row in read_rows(path)], examples

    row = {"messages": [USER, ASSISTANT], "expected_answer": 0.5, "is_hard": True, "level": 2.0, "completion": None}
    cell = json.dumps([dict(sorted(item.items())) for item in row["messages"]]).replace('"', '""')
    table = f'\ufeffQuiz\nLevel;Is Hard;Expected Answer;Messages;Completion\n2;TRUE;0,5;"{cell}";\n'
    assert compute_fingerprints("t.csv", table) == compute_fingerprints("t.jsonl", json.dumps(row))
    different = [{"a": "7"}, {"a": "007"}, {"a": "7", "A": "8"}, {"a": "9", "A": "8"}, {"b": "7"}, {"a": ["7"]}]
    assert len(set(map(serialize_row, different))) == len(different)


@pytest.mark.parametrize(("number", "text"), [(4, "4"), (4.0, "4"), (1e-5, "0.00001"), (3**50, str(3**50))])
def test_numeric_answer_equals_its_text(number, text):
    task = copy.deepcopy(make_answers_comparable(Fields(Answer=number, level=number)))
    answer = task["answer"]
    assert answer in CompletionText(f"It is {text}.") and answer not in CompletionText("No idea.")
    assert (text == answer) is True
    assert (answer != text) is False
    assert (answer == "9") is False
    assert f"{answer}" == answer.strip() == text
    assert (answer == number) is True
    assert answer * 2 == number * 2
    assert answer in [number]
    assert json.dumps(answer) == json.dumps(number) and type(task["level"]) is type(number)


def test_whitespace_is_stripped_only_from_answers():
    assert make_answers_comparable({"Answer": " 007\xa0", "prompt": "Say: "}) == {"Answer": "007", "prompt": "Say: "}
