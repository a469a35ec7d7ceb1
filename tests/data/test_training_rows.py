"""Tests of which conversations a training row yields, and which ambiguous rows are rejected."""

import io
import json
from contextlib import closing

import pandas as pd
import pyarrow as pa
import pytest
from PIL import Image
from pyarrow import parquet
from support.tiny_models import make_byte_tokenizer

import rollforge
from rollforge import InputError, load_images
from rollforge.cli.main import main
from rollforge.config.evaluation import CheckSettings
from rollforge.config.train import TrainSettings
from rollforge.data.examples import read_examples
from rollforge.data.record_store import RecordStore
from rollforge.envs.mixture import EnvMixture

QUESTION = {"role": "user", "content": "Weather?"}
ANSWER = {"role": "assistant", "content": "Rain."}


def read_conversations(data, algo="sft", **options):
    settings = TrainSettings(model="unused", algo=algo, data=data, **options)
    with closing(RecordStore()) as store:
        examples = read_examples(settings.data, store, settings, "data")
        return [side for index in range(len(examples)) for side in examples[index]]


def read_tasks(rows, **options):
    settings = CheckSettings(env=lambda reply: 0, tasks=rows, **options)
    return list(EnvMixture(settings).load_tasks(settings.tasks, "train", settings))


def list_contents(conversation):
    return [message["content"] for message in conversation.messages]


def list_trained_contents(data, algo="sft", **options):
    return [
        message["content"]
        for conversation in read_conversations(data, algo, **options)
        for index, message in enumerate(conversation.messages)
        if conversation.is_trained(index)
    ]


def make_call_row(arguments, name="forecast", **fields):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    return {"messages": [QUESTION, {"role": "assistant", "content": "", "tool_calls": [call]}], **fields}


def list_functions(data, **options):
    conversations = read_conversations(data, **options)
    return [call["function"] for side in conversations for call in side.messages[-1].get("tool_calls", ())]


FUNCTION = {"name": "forecast", "arguments": {"city": "Oslo"}}


@pytest.mark.parametrize(
    "message",
    [
        {"role": "assistant", "tool_calls": [{"function": FUNCTION}]},
        {"role": "assistant", "content": "", "toolCalls": [FUNCTION]},
        {"role": "assistant", "content": "", "tool_call": FUNCTION},
        {"role": "assistant", "content": None, "tool_calls": json.dumps([FUNCTION])},
        {"role": "assistant", "content": "", "tool_calls": [{"name": "forecast", "args": {"city": "Oslo"}}]},
        {"from": "function_call", "value": json.dumps(FUNCTION)},
        {"from": "function_call", "value": FUNCTION},
    ],
)
def test_tool_call_is_parsed_in_any_format(message):
    assert list_functions([{"messages": [QUESTION, message]}]) == [FUNCTION]


@pytest.mark.parametrize(
    ("messages", "error"),
    [
        ([QUESTION, ANSWER | {"tool_calls": [{"name": "forecast", "city": "Oslo"}]}], "under 'arguments'"),
        ([QUESTION | {"tool_calls": [FUNCTION]}, ANSWER], "a user message has tool calls"),
        ([QUESTION, ANSWER | {"function_calls": "forecast(city='Oslo')"}], "'function_calls', which is not read"),
        ([QUESTION, {"type": "function_call", "call_id": "c", "arguments": "{}"}], "needs a 'name'"),
        ([QUESTION, ANSWER | {"mask": 1}], "'mask' is ambiguous"),
        ([QUESTION, ANSWER | {"loss_mask": 0.5}], "'loss_mask' should be 0 or 1"),
        ([QUESTION, ANSWER | {"loss_mask": 0, "weight": 1}], "disagree"),
        ([QUESTION | {"trainable": True}, ANSWER], "asks to train a user message"),
    ],
)
def test_message_that_would_lose_data_is_rejected(messages, error):
    with pytest.raises(InputError, match=error):
        read_conversations([{"messages": messages}])


@pytest.mark.parametrize(
    "flag",
    [{"weight": "0"}, {"Weight": 0}, {"loss_mask": 0}, {"trainable": "FALSE"}, {"train": False}, {"masked": True}],
)
def test_loss_flag_excludes_message_from_loss(flag):
    messages = [QUESTION, {"role": "assistant", "content": "Snow."} | flag, QUESTION, ANSWER | {"weight": "1.0"}]
    assert list_trained_contents([{"messages": messages}]) == ["Rain."]


@pytest.mark.parametrize(
    ("row", "field"),
    [
        ({"messages": [QUESTION, ANSWER, QUESTION, ANSWER], "loss_mask": [0, 0, 0, 1]}, "loss_mask"),
        ({"messages": [QUESTION, ANSWER, QUESTION], "response": "Hail."}, "response"),
        ({"messages": [{"role": "system", "content": "Be kind."}, QUESTION, ANSWER], "system": "Be brief."}, "system"),
        ({"prompt": "Who won?", "context": "Oslo beat Bergen.", "completion": "Oslo"}, "context"),
        (
            {"prompt": "In Oslo?", "chosen": [QUESTION, ANSWER], "rejected": [QUESTION, ANSWER | {"content": "?"}]},
            "prompt",
        ),
        ({"prompt": "Weather?", "reasoning_content": "Clouds.", "completion": "Rain."}, "reasoning_content"),
        ({"text": "Oslo beat Bergen.", "question": "Who won?"}, "question"),
    ],
)
def test_unused_field_is_rejected_unless_ignored(row, field):
    with pytest.raises(InputError, match=f"""row 1.*'{field}'.*--columns '{{"{field}": ""}}'"""):
        read_conversations([row])
    assert len(read_conversations([row], columns={field: ""})) == 1


def test_task_with_conflicting_prompts_is_rejected():
    assert read_tasks([{"prompt": "Weather?", "messages": [QUESTION, ANSWER]}])[0].messages == [QUESTION]
    with pytest.raises(InputError, match="both 'prompt' and 'messages'"):
        read_tasks([{"prompt": "Weather?", "messages": [{"role": "system", "content": "Be brief."}, QUESTION]}])


def test_infinite_argument_is_not_stored_as_null():
    assert list_functions([make_call_row({"limit": float("inf")})])[0]["arguments"] == '{"limit": Infinity}'


def test_pair_with_common_prefix_keeps_question_field():
    sides = {"chosen": "Steps:\n1. Boil.\n2. Pour.", "rejected": "Steps:\n1. Boil.\n2. Wait."}
    chosen, _ = read_conversations([{"system": "Be exact.", "problem": "Make tea."} | sides], "dpo")
    assert list_contents(chosen) == ["Be exact.", "Make tea.", sides["chosen"]]
    with pytest.raises(InputError, match="row 1 has no 'prompt'"):
        read_conversations([{"Frage": "Make tea."} | sides], "dpo")


def test_transcript_pair_with_metadata_parses_as_documents():
    prompt = "\n\nHuman: Tea?\n\nAssistant: "
    chosen, _ = read_conversations([{"topic": "drinks", "chosen": f"{prompt}Yes.", "rejected": f"{prompt}No."}], "dpo")
    assert chosen.prompt == prompt


@pytest.mark.parametrize(
    "columns", [{}, {"prompt": "instruction", "completion": "output"}, {"prompt": "input", "completion": "output"}]
)
def test_alpaca_prompt_joins_instruction_and_input(columns):
    rows = [{"instruction": "Reverse the word.", "input": "stop", "output": "pots"}]
    (conversation,) = read_conversations(rows, columns=columns)
    assert list_contents(conversation) == ["Reverse the word.\n\nstop", "pots"]
    assert read_tasks(rows, columns=columns)[0].messages == conversation.messages[:1]


def test_prompt_template_includes_alpaca_input_once():
    rows = [{"instruction": "Reverse:", "input": "stop", "output": "pots"}]
    for template in ("{instruction} {input}", "{prompt} {input}"):
        (task,) = read_tasks(rows, columns={"prompt": "instruction"}, prompt_template=template)
        assert task.messages[0]["content"] == "Reverse: stop"
    with pytest.raises(InputError, match=r"prompt_template has no \{input\}"):
        read_tasks(rows, prompt_template="Q: {instruction}")


def make_labeled_rows(completions, labels):
    return [
        {"prompt": f"Question {index}?", "completion": completion, "label": label}
        for index, (completion, label) in enumerate(zip(completions, labels, strict=True))
    ]


@pytest.mark.parametrize("labels", [(True, False), ("TRUE", "FALSE"), ("good", "Bad")])
def test_completion_labeled_bad_is_skipped(labels):
    rows = make_labeled_rows(["Oak", "Owl", "Elm", "Eel"], labels * 2)
    assert list_trained_contents(rows) == ["Oak", "Elm"]


@pytest.mark.parametrize("labels", [(1, 0), ("1", "0"), (1.0, 0.0), (1, -1), ("Yes", "no")])
def test_binary_label_filters_rows_only_if_declared_or_prompts_repeat(labels):
    rows = make_labeled_rows(["Oak", "Owl", "Elm", "Eel"], labels * 2)
    assert list_trained_contents([row | {"prompt": "Name a tree."} for row in rows]) == ["Oak", "Elm"]
    assert list_trained_contents(rows, columns={"label": "label"}) == ["Oak", "Elm"]
    with pytest.raises(InputError, match="row 2, field 'label' is ambiguous"):
        read_conversations(rows)


def test_yes_no_completion_is_filtered_when_prompt_has_both_labels():
    rows = [{"prompt": "Is 7 odd?", "completion": text, "label": text == "yes"} for text in ("yes", "no")]
    assert list_trained_contents(rows) == ["yes"]


@pytest.mark.parametrize(
    "completions",
    [("yes", "no", "no"), ("True.", "It is false.", "No, it is even."), ("spam", "ham", "ham"), (True, False, False)],
)
def test_ambiguous_label_is_rejected_unless_mapped_or_ignored(completions):
    rows = make_labeled_rows(completions, (True, False, False))
    with pytest.raises(InputError, match="row 2, field 'label' is ambiguous"):
        read_conversations(rows)
    assert len(read_conversations(rows, columns={"label": ""})) == 3
    assert len(read_conversations(rows, columns={"label": "label"})) == 1


def test_label_stays_ambiguous_with_one_duplicate_prompt():
    rows = make_labeled_rows(["Yes, it is.", "No, it is not."] * 5, [1, 0] * 5)
    with pytest.raises(InputError, match="'label' is ambiguous"):
        read_conversations([*rows, rows[1] | {"prompt": rows[0]["prompt"]}])


def test_episode_file_keeps_system_field_and_loss_flags_and_rejects_media(tmp_path):
    path = tmp_path / "log.jsonl"
    messages = [QUESTION, ANSWER | {"loss_mask": 0}, QUESTION, ANSWER]
    row = {"task_id": "a", "reward": 1, "system": "Be brief.", "messages": messages}
    path.write_text(json.dumps(row))
    (conversation,) = read_conversations(str(path))
    assert (list_contents(conversation)[0], list_trained_contents(str(path))) == ("Be brief.", ["Rain."])
    path.write_text(json.dumps(row | {"image": "sky.png"}))
    with pytest.raises(InputError, match="field 'image' holds media"):
        read_conversations(str(path))


@pytest.mark.parametrize("env", ["math", "mcqa", "sums"])
def test_builtin_environment_keeps_image_in_prompt(env):
    image = Image.new("RGB", (3, 2))
    row = {"question": "How many?", "options": ["1", "2"], "answer": "A" if env == "mcqa" else "1", "image": image}
    settings = CheckSettings(env=env, tasks=[row | {"prompt": "How many?"} if env == "sums" else row])
    (task,) = EnvMixture(settings).load_tasks(settings.tasks, "train", settings)
    assert [image.size for image in load_images(task.messages[-1]["content"])] == [(3, 2)]


def test_class_label_filters_no_rows():
    rows = [{"prompt": "Is 7 odd?", "label": True}, {"prompt": "Is 8 odd?", "label": False}]
    assert list_trained_contents(rows, columns={"completion": "label"}) == ["True", "False"]
    assert len(read_conversations(make_labeled_rows(["a", "b", "c"], [0, 1, 2]))) == 3
    assert len(read_conversations([{"text": "Dull.", "label": 0}, {"text": "Fun.", "label": 1}])) == 2


def test_ranked_completions_yield_all_pairs():
    ranks = {"Snow.": 2, "Rain.": 0, "Hail.": "1"}
    completions = [{"rank": rank, "completion": [ANSWER | {"content": text}]} for text, rank in ranks.items()]
    rows = [{"context": [QUESTION], "completions": completions}]
    assert list_trained_contents(rows, "dpo") == ["Rain.", "Hail.", "Rain.", "Snow.", "Hail.", "Snow."]
    assert list_trained_contents(rows, "sft") == ["Rain."]
    with pytest.raises(InputError, match="two entries of different 'rank'"):
        read_conversations([{"context": [QUESTION], "completions": completions[:1] * 2}], "dpo")


def test_algorithm_name_is_case_insensitive(tmp_path):
    steps = [{"obs": 0.5 * step, "action": 0.25 * step} for step in range(2)]
    pd.DataFrame(steps).to_csv(tmp_path / "log.csv", index=False)
    (tmp_path / "recipe.yaml").write_text("algo: Bc\ndata: log.csv\nsteps: 1\nhidden: [4]\n")
    rollforge.train(tmp_path / "recipe.yaml", out=tmp_path / "run", device="cpu", quiet=True)
    assert "algo: bc\n" in (tmp_path / "run/config.yaml").read_text()


def write_parquet(directory, rows):
    parquet.write_table(pa.Table.from_pylist(rows), directory / "rows.parquet")
    return str(directory / "rows.parquet")


def make_tools(unit_type, required):
    properties = {"city": {"type": "string"}, "unit": {"type": unit_type}}
    return json.dumps([{"name": "forecast", "parameters": {"properties": properties, "required": required}}])


def test_parquet_null_argument_is_resolved_by_tool_schema(tmp_path):
    def read_arguments(tools):
        rows = [make_call_row({"city": "Oslo", "unit": unit}, tools=tools) for unit in (None, "C")]
        return list_functions(write_parquet(tmp_path, rows))[0]["arguments"]

    assert read_arguments(make_tools(["string", "null"], ["city", "unit"])) == {"city": "Oslo", "unit": None}
    assert read_arguments(make_tools("string", ["city"])) == {"city": "Oslo"}
    for tools in (make_tools(["string", "null"], ["city"]), None):
        with pytest.raises(InputError, match=r"row 1, field 'messages': the argument 'unit' .* is ambiguous"):
            read_arguments(tools)


def test_arrow_padding_is_removed_from_a_mapped_column_and_from_python_tables(tmp_path):
    rows = [make_call_row({"city": "Oslo"}), make_call_row({"zone": 3}, name="clock")]
    expected = [FUNCTION, {"name": "clock", "arguments": {"zone": 3}}]
    path = write_parquet(tmp_path, [{"chat": row["messages"]} for row in rows])
    for source in (path, parquet.read_table(path), pd.read_parquet(path)):
        assert list_functions(source, columns={"messages": "chat"}) == expected


def encode_png():
    buffer = io.BytesIO()
    Image.new("RGB", (2, 2)).save(buffer, "PNG")
    return buffer.getvalue()


@pytest.mark.parametrize(
    "fields",
    [
        {"image_2": {"bytes": None, "path": "cat"}},
        {"imageUrl": "https://example.invalid/cat"},
        {"audio": "bark.wav"},
        {"videos": '["run.mp4"]'},
        {"file_name": "scans/cat.JPG"},
        {"exhibit": "data:image/png;base64,AAAA"},
        {"exhibit": {"bytes": encode_png(), "path": None}},
        {"exhibit": [Image.new("RGB", (2, 2))]},
        {"exhibit": {"array": [0.0, 0.5], "sampling_rate": 16000}},
        {"multi_modal_data": {"image": ["cat.png"]}},
        {"extra_info": {"image_path": "cat.png"}},
        {"prompt": [QUESTION | {"images": ["AAAA"]}]},
        {"prompt": [QUESTION | {"content": [{"type": "text", "text": "Hi", "audio": "bark.wav"}]}]},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_row_with_media_is_rejected(fields):
    row = {"prompt": "What is it?", "completion": "A cat."} | fields
    for read in (read_tasks, read_conversations):
        with pytest.raises(InputError, match="Audio and video are not supported, and images are read only from"):
            read([row])


def test_row_that_only_mentions_media_is_accepted():
    fields = {"image": None, "images": [], "video": "[]", "has_image": "no", "docker_image": "python:3.14"}
    row = {"prompt": "Rename cat.png.", "path": "cat.png", "answer": "dog.png", "image_caption": "A cat."} | fields
    assert read_tasks([row])[0].row == row


@pytest.mark.parametrize(
    "fields",
    [
        {"image": "python:3.12-slim"},
        {"image_name": "builds/repo.x86_64.flask.1fd52536"},
        {"image": "localhost:5000/tasks/build@sha256:0a1b"},
        {"requires_image": "false"},
    ],
)
def test_container_image_is_not_treated_as_media(fields):
    assert len(read_tasks([{"prompt": "Fix the build."} | fields])) == 1


def test_document_url_is_not_treated_as_media():
    assert len(read_conversations([{"text": "A map.", "url": "https://example.invalid/wiki/File:Map.png"}])) == 1


def test_system_field_accepts_message_object():
    row = {"system": {"role": "system", "content": "Be brief."}, "prompt": "Weather?", "completion": "Rain."}
    for system in (row["system"], [row["system"]], json.dumps(row["system"])):
        assert list_contents(read_conversations([row | {"system": system}])[0]) == ["Be brief.", "Weather?", "Rain."]
    with pytest.raises(InputError, match="field 'system' is a list of texts"):
        read_conversations([row | {"system": ["Be brief."]}])


@pytest.mark.parametrize(
    "keys", [{"thought": "Clouds."}, {"functions": "[forecast]"}, {"reasoning_details": [{"text": "Clouds."}]}]
)
def test_unknown_message_content_key_is_rejected(keys):
    with pytest.raises(InputError, match=f"a message has '{next(iter(keys))}', which is not read"):
        read_conversations([{"messages": [QUESTION, ANSWER | keys]}])


@pytest.mark.parametrize("name", ["functions", "function"])
def test_functions_field_is_parsed_as_tools(name):
    function = {"name": "forecast", "description": "Daily.", "parameters": {"type": "object", "properties": {}}}
    assert read_tasks([{"prompt": "Weather?", name: [function]}])[0].tools == [
        {"type": "function", "function": function}
    ]
    assert read_tasks([{"prompt": "Weather?", name: "def forecast(): ..."}])[0].tools == []


def test_parquet_schema_keeps_null_default_and_drops_padding(tmp_path):
    properties = [
        {"unit": {"type": "string", "default": None}, "days": {"type": "integer", "default": 1}},
        {"unit": {"type": "string"}, "days": {"type": "integer"}},
    ]
    schemas = [{"properties": properties[0], "required": []}, {"properties": properties[1], "required": ["unit"]}]
    rows = [{"messages": [QUESTION, ANSWER], "tools": [{"name": "f", "parameters": schema}]} for schema in schemas]
    parquet.write_table(pa.Table.from_pylist(rows), tmp_path / "rows.parquet")
    conversations = read_conversations(str(tmp_path / "rows.parquet"))
    assert [conversation.tools[0]["function"]["parameters"] for conversation in conversations] == schemas


def test_structured_content_parses_to_reasoning_and_text():
    thinking = {"type": "thinking", "thinking": [{"type": "text", "text": "Clouds."}]}
    message = {"role": "assistant", "content": [thinking, {"type": "text", "text": "Rain."}]}
    (conversation,) = read_conversations([{"messages": [QUESTION, message]}])
    assert conversation.messages[-1] == ANSWER | {"reasoning_content": "Clouds."}


def test_prompt_accepts_prefill_and_rejects_finished_conversation():
    (task,) = read_tasks([{"prompt": [QUESTION, ANSWER]}], prompt_template="Q: {prompt}")
    assert task.messages == [QUESTION | {"content": "Q: Weather?"}, ANSWER]
    for columns in ({}, {"prompt": "messages"}):
        with pytest.raises(InputError, match="ends with an assistant completion"):
            read_tasks([{"messages": [QUESTION, ANSWER]}], columns=columns)


def test_episode_with_reward_error_is_excluded_from_sft_and_never_chosen(tmp_path):
    outcomes = [("Rain.", 1, None), ("Crash.", 0, "ValueError"), ("Snow.", -1, None), ("Hail.", -2, None)]
    episodes = [
        {"task_id": "a", "messages": [QUESTION, ANSWER | {"content": text}], "reward": reward, "reward_error": error}
        for text, reward, error in outcomes
    ]
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, episodes)))
    rollforge.convert_data(tmp_path / "log.jsonl", tmp_path / "rollouts.jsonl")
    assert json.loads((tmp_path / "rollouts.jsonl").read_text().splitlines()[1])["reward_error"] == "ValueError"
    for name in ("log.jsonl", "rollouts.jsonl"):
        assert list_trained_contents(str(tmp_path / name), min_reward=-1) == ["Rain.", "Snow."]
        assert list_trained_contents(str(tmp_path / name), "dpo") == ["Rain.", "Hail."]


def test_tokens_command_shows_bad_label_as_untrained(tmp_path, capsys):
    make_byte_tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "model/config.json").write_text('{"model_type": "llama"}')
    rows = [*make_labeled_rows(["Oak", "Owl"], [True, False]), {"prompt": "Is 8 odd?", "label": False}]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    assert main(["tokens", str(tmp_path / "rows.json"), "--model", str(tmp_path / "model"), "--json"]) == 0
    output_rows = json.loads(capsys.readouterr().out)["rows"]
    assert [(any(row["trained"]), row["left_out"]) for row in output_rows] == [
        (True, False),
        (False, True),
        (False, False),
    ]
