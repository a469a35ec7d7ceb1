"""Tests that every model-facing text in a row reaches the token ids with the right loss mask, in every file format.

Rows are generated with a unique marker in each message, call, argument and prompt field. A marker's first letter gives
its expected mask: T in trained tokens, P in untrained ones.
"""

import csv
import json
import random
import re
from contextlib import closing
from datetime import date
from itertools import count, groupby

import pandas as pd
import pyarrow as pa
import pytest
from pyarrow import parquet
from support.model_families import make_family_renderer
from support.tiny_models import make_byte_tokenizer

from rollforge import InputError
from rollforge.chat.loss_mask import ConversationTokenizer
from rollforge.chat.renderer import Renderer
from rollforge.config.evaluation import CheckSettings
from rollforge.config.train import TrainSettings
from rollforge.data.examples import read_examples
from rollforge.data.record_store import RecordStore
from rollforge.envs.mixture import EnvMixture

MARKER = re.compile(r"[TP]\d{4}x")
LOSS_FLAGS = [("weight", 0, 1), ("weight", "0", "1"), ("loss_mask", 0, 1), ("trainable", False, True)]
ROW_COUNT = 4


class RowGenerator:
    """Generates the rows of one file. They use the same keys and types, so that Arrow gives each column one type."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.indices = count()
        self.loss_flag = self.random.choice(LOSS_FLAGS)
        self.has_text_arguments = self.random.random() < 0.5
        self.has_parts = self.random.random() < 0.3
        self.argument_key = self.random.choice(["arguments", "arguments", "parameters", "args"])
        self.question_key = self.random.choice(["prompt", "question", "problem", "instruction"])
        self.reasoning_key = self.random.choice(["reasoning_content", "thinking", "reasoning"])

    def make_marker(self, is_trained=False):
        return f"{'T' if is_trained else 'P'}{next(self.indices):04}x"

    def make_text(self, is_trained=False):
        prefix = self.random.choice(["", "Zoë: ", '"a", b; ', "```python\nx = 1\n", "[1] ", "{x} "])
        return prefix + self.make_marker(is_trained)

    def sample_boolean(self, probability=0.5):
        return self.random.random() < probability

    def make_message(self, role, is_trained=False):
        if self.has_parts:
            return {"role": role, "content": [{"type": "text", "text": self.make_text(is_trained)} for _ in range(2)]}
        return {"role": role, "content": self.make_text(is_trained)}

    def make_function(self, is_trained):
        arguments = {self.make_marker(is_trained): self.make_marker(is_trained) for _ in range(2)}
        encoded = json.dumps(arguments) if self.has_text_arguments else arguments
        return {"name": self.make_marker(is_trained), self.argument_key: encoded}

    def make_tools(self):
        schema = {"type": "object", "properties": {self.make_marker(): {"type": "string"}}}
        key = self.random.choice(["parameters", "input_schema"])
        return [{"name": self.make_marker(), "description": self.make_marker(), key: schema}]

    def make_system_field(self):
        return {"system": self.make_text()} if self.sample_boolean() else {}

    def make_history(self):
        roles = ["system"] if self.sample_boolean() else []
        if self.sample_boolean():
            roles += ["user", "assistant"]
        roles.append("user")
        return [self.make_message(role) for role in roles]

    def make_final_message(self):
        message = self.make_message("assistant", True)
        if self.has_parts and self.sample_boolean():
            message["content"].insert(0, {"type": "thinking", "thinking": self.make_marker(True)})
        elif self.sample_boolean():
            message[self.reasoning_key] = self.make_marker(True)
        return message

    def make_openai_row(self):
        system_message = self.make_message("system")
        messages = [system_message] if self.sample_boolean() else []
        messages.append(self.make_message("user"))
        for _ in range(self.random.randrange(3)):
            is_trained = self.sample_boolean(0.7)
            key, masked, unmasked = self.loss_flag
            flag = {key: unmasked if is_trained else masked} if not is_trained or self.sample_boolean() else {}
            if self.sample_boolean(0.3):
                messages += [self.make_message("assistant", is_trained) | flag, self.make_message("user")]
                continue
            calls = [{"function": self.make_function(is_trained)} for _ in range(self.random.randint(1, 2))]
            body = {"tool_calls": calls} if self.sample_boolean(0.8) else {"function_call": calls[0]["function"]}
            content = self.random.choice([{}, {"content": None}, self.make_message("assistant", is_trained)])
            messages += [{"role": "assistant"} | content | body | flag, self.make_message("tool")]
        tools_key = self.random.choice(["tools", "functions"])
        return {"messages": [*messages, self.make_final_message()], tools_key: self.make_tools()}

    def make_sharegpt_row(self):
        turns = [{"from": "human", "value": self.make_text()}]
        for _ in range(self.random.randrange(3)):
            is_trained = self.sample_boolean()
            call = {"from": "function_call", "value": json.dumps(self.make_function(is_trained))}
            turns += [call | {"weight": int(is_trained)}, {"from": "observation", "value": self.make_text()}]
        turns.append({"from": "gpt", "value": self.make_text(True)})
        return {"conversations": turns, "tools": json.dumps(self.make_tools())} | self.make_system_field()

    def make_responses_items(self, is_trained):
        def make_item(role, part_type, is_trained):
            return {
                "type": "message",
                "role": role,
                "content": [{"type": part_type, "text": self.make_text(is_trained)}],
            }

        arguments = json.dumps({self.make_marker(is_trained): self.make_marker(is_trained)})
        return [
            make_item("user", "input_text", False),
            make_item("assistant", "output_text", is_trained),
            {"type": "function_call", "call_id": "c", "name": self.make_marker(is_trained), "arguments": arguments},
            {"type": "function_call_output", "call_id": "c", "output": self.make_text()},
        ]

    def make_responses_row(self):
        reasoning = {"type": "reasoning", "summary": [{"type": "summary_text", "text": self.make_marker(True)}]}
        final = {"type": "message", "role": "assistant", "content": [{"type": "text", "text": self.make_text(True)}]}
        return {"messages": [*self.make_responses_items(True), reasoning, final]}

    def make_anthropic_row(self):
        def make_part(is_trained=False):
            return {"type": "text", "text": self.make_text(is_trained)}

        arguments = {self.make_marker(True): self.make_marker(True)}
        call = {"type": "tool_use", "id": "c", "name": self.make_marker(True), "input": arguments}
        result = {"type": "tool_result", "tool_use_id": "c", "content": [make_part()]}
        turns = [[make_part()], [make_part(True), call], [result], [make_part(True)]]
        messages = [{"role": ("user", "assistant")[index % 2], "content": parts} for index, parts in enumerate(turns)]
        return {"system": [make_part()], "messages": messages, "tools": self.make_tools()}

    def make_text_completion_row(self):
        return {"prompt": self.make_text(), "completion": self.make_text(True)} | self.make_system_field()

    def make_message_completion_row(self):
        return {"prompt": self.make_history(), "completion": [self.make_final_message()]}

    def make_alpaca_task(self):
        history = [[self.make_text(), self.make_text()] for _ in range(self.random.randrange(2))]
        row = {
            "instruction": self.make_text(),
            "input": self.make_text() if self.sample_boolean() else "",
            "history": history,
        }
        return row | self.make_system_field()

    def make_alpaca_row(self):
        return self.make_alpaca_task() | {"output": self.make_text(True)}

    def make_dolly_row(self):
        return {"instruction": self.make_text(), "context": self.make_text(), "response": self.make_text(True)}

    def make_document_row(self):
        return {"text": f"Once {self.make_text(True)}"}

    def make_text_pair_row(self):
        prefix = self.random.choice(["", "Sure.\nHere it is:\n"])
        sides = {name: prefix + self.make_text(True) for name in ("chosen", "rejected")}
        return {self.question_key: self.make_text()} | sides

    def make_message_pair_row(self):
        return {"prompt": self.make_history()} | {name: [self.make_final_message()] for name in ("chosen", "rejected")}

    def make_full_pair_row(self):
        history = self.make_history()
        return {name: [*history, self.make_final_message()] for name in ("chosen", "rejected")}

    def make_transcript_pair_row(self):
        prompt = f"\n\nHuman: {self.make_marker()}\n\nAssistant: "
        return {"chosen": f"{prompt}a {self.make_marker(True)}", "rejected": f"{prompt}b {self.make_marker(True)}"}

    def make_openai_pair_row(self):
        sides = {name: [self.make_final_message()] for name in ("preferred_output", "non_preferred_output")}
        return {"input": {"messages": self.make_history(), "tools": self.make_tools()}} | sides

    def make_ranked_pair_row(self):
        ranks = self.random.sample(range(3), self.random.randint(2, 3))
        completions = [{"rank": rank, "completion": [self.make_final_message()]} for rank in ranks]
        return {"context": self.make_history(), "completions": completions}

    def make_text_task(self):
        return {self.question_key: self.make_text()} | self.make_system_field()

    def make_message_task(self):
        return {self.random.choice(["prompt", "messages"]): self.make_history(), "tools": self.make_tools()}

    def make_nemo_gym_task(self):
        request = {"input": self.make_responses_items(False), "instructions": self.make_text()}
        return {"responses_create_params": request | {"tools": self.make_tools()}}


def write_table(path, rows, delimiter, encode):
    names = list(dict.fromkeys(name for row in rows for name in row))
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, names, delimiter=delimiter)
        writer.writeheader()
        for row in rows:
            writer.writerow({name: cell if isinstance(cell, str) else encode(cell) for name, cell in row.items()})
    return str(path)


def iterate_sources(directory, rows):
    """Yield the name of each format, and the rows as a source in that format."""
    table = pa.Table.from_struct_array(pa.array(rows))
    parquet.write_table(table, directory / "rows.parquet")
    (directory / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (directory / "rows.json").write_text(json.dumps(rows, indent=1))
    for suffix in ("jsonl", "json", "parquet"):
        yield suffix, str(directory / f"rows.{suffix}")
    yield "csv", write_table(directory / "rows.csv", rows, ",", json.dumps)
    yield "semicolons", write_table(directory / "rows.csv", rows, ";", json.dumps)
    yield "tsv with Python literals", write_table(directory / "rows.tsv", rows, "\t", repr)
    yield "list", rows
    yield "Arrow", table
    yield "pandas", pd.DataFrame(rows)
    yield "pandas from Parquet", pd.read_parquet(directory / "rows.parquet")


@pytest.fixture(scope="module")
def renderers():
    """One renderer whose template has no tool syntax, and one that has a native syntax and drops earlier reasoning."""
    return [Renderer(make_byte_tokenizer(), day=date(2020, 5, 6)), make_family_renderer("qwen3")]


def collect_markers(renderer, sequences):
    """Return the markers in the trained tokens, and those in the untrained tokens."""
    markers = {0: set(), 1: set()}
    for sequence in sequences:
        for is_trained, pairs in groupby(zip(sequence.token_ids, sequence.trained, strict=True), lambda pair: pair[1]):
            text = renderer.decode_tokens([token_id for token_id, _ in pairs])
            assert "null" not in text and "None" not in text, text
            markers[is_trained].update(MARKER.findall(text))
    return markers[1], markers[0]


def read_conversations(source, algo):
    settings = TrainSettings(model="unused", algo=algo, data=source)
    with closing(RecordStore()) as store:
        examples = read_examples(settings.data, store, settings, "data")
        return [side for index in range(len(examples)) for side in examples[index]]


def list_layouts(suffix):
    return [name.removeprefix("make_") for name in vars(RowGenerator) if name.endswith(suffix)]


@pytest.mark.parametrize("layout", list_layouts("_row"))
def test_training_row_markers_have_expected_loss_mask(tmp_path, renderers, layout):
    for seed in range(4):
        generator = RowGenerator(f"{layout} {seed}")
        renderer = renderers[seed % 2]
        rows = [getattr(generator, f"make_{layout}")() for _ in range(ROW_COUNT)]
        expected = set(MARKER.findall(json.dumps(rows)))
        for name, source in iterate_sources(tmp_path, rows):
            conversations = read_conversations(source, "dpo" if "pair" in layout else "sft")
            sequences = [
                sequence
                for conversation_sequences in ConversationTokenizer(renderer).tokenize_batch(conversations)
                for sequence in conversation_sequences
            ]
            trained, untrained = collect_markers(renderer, sequences)
            assert trained == {marker for marker in expected if marker[0] == "T"}, (name, seed)
            assert trained | untrained == expected, (name, seed)


@pytest.mark.parametrize("layout", list_layouts("_task"))
def test_task_markers_appear_in_prompt(tmp_path, renderers, layout):
    for seed in range(4):
        generator = RowGenerator(f"{layout} {seed}")
        renderer = renderers[seed % 2]
        rows = [getattr(generator, f"make_{layout}")() for _ in range(ROW_COUNT)]
        for name, source in iterate_sources(tmp_path, rows):
            settings = CheckSettings(env=lambda reply: 0, tasks=source)
            tasks = EnvMixture(settings).load_tasks(settings.tasks, "train", settings)
            for row, task in zip(rows, tasks, strict=True):
                prompt = renderer.decode_tokens(renderer.encode_prompt(task.messages, task.tools))
                assert set(MARKER.findall(prompt)) == set(MARKER.findall(json.dumps(row))), (name, seed)


@pytest.mark.parametrize("layout", list_layouts("_row"))
def test_extra_prompt_field_is_tokenized_or_row_is_rejected(renderers, layout):
    generator = RowGenerator(layout)
    renderer = renderers[0]
    names = ["prompt", "system", "system_prompt", "documents", "image"]
    if layout in ("text_completion_row", "alpaca_row", "dolly_row", "document_row", "text_pair_row"):
        names += ["question", "instruction", "input", "context", "passage", "options", "history"]
    for name in names:
        marker = generator.make_marker()
        row = {name: marker} | getattr(generator, f"make_{layout}")()
        if row[name] != marker:
            continue
        try:
            conversations = read_conversations([row], "dpo" if "pair" in layout else "sft")
        except InputError as error:
            assert "row 1" in str(error)
            continue
        sequences = [
            sequence
            for conversation_sequences in ConversationTokenizer(renderer).tokenize_batch(conversations)
            for sequence in conversation_sequences
        ]
        assert set.union(*collect_markers(renderer, sequences)) == set(MARKER.findall(json.dumps(row))), name
