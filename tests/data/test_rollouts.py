"""Tests of converting episodes to and from NeMo Gym rollout files. tests/serve/test_real_nemo_gym.py uses real ones."""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from support.mock_endpoint import serve_mock_endpoint
from support.servers import COUNTER_SOURCE
from support.tiny_models import read_lines

import rollforge
from rollforge import InputError
from rollforge.cli.main import main
from rollforge.data.rollouts import read_episodes

ADD = {"type": "function", "name": "add", "description": "", "parameters": {"type": "object", "properties": {}}}
REQUEST = {"input": [{"role": "user", "content": "Count to 2."}], "tools": [ADD], "temperature": None}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("counter.py").write_text(COUNTER_SOURCE)


def write_jsonl(name, rows):
    Path(name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return name


def make_text_item(content, **fields):
    return {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": content}], **fields}


def make_token_fields(prompt_ids, completion_ids):
    logprobs = [-0.5] * len(completion_ids)
    return {"prompt_token_ids": prompt_ids, "generation_token_ids": completion_ids, "generation_log_probs": logprobs}


def make_rollout(output, task=0, sample=0, **fields):
    indices = {"_ng_task_index": task, "_ng_rollout_index": sample}
    return {"responses_create_params": REQUEST, "response": {"output": output}, "reward": 1.0, **indices, **fields}


def make_add_call_items(amount, last_prompt=(1, 2, 3, 4)):
    return [
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]},
        {"type": "web_search_call", "id": "w"},
        make_text_item("Adding."),
        {"type": "function_call", "call_id": "c", "name": "add", "arguments": f'{{"amount": {amount}}}'}
        | make_token_fields([1], [2, 3]),
        {"type": "function_call_output", "call_id": "c", "output": f" {amount}"},
        make_text_item("Done", **make_token_fields(list(last_prompt), [5])),
    ]


def read_sorted_episodes(path):
    episodes = (replace(item, origin="") for item in read_episodes(path))
    return sorted(episodes, key=lambda item: (item.step, item.group, item.sample))


def test_rollout_parses_to_messages_and_sequences():
    unforked, forked = read_episodes(
        write_jsonl(
            "x.jsonl", [make_rollout(make_add_call_items(2), 7, 1), make_rollout(make_add_call_items(2, [1, 9]))]
        )
    )
    calls = [{"id": "c", "type": "function", "function": {"name": "add", "arguments": {"amount": 2}}}]
    assert unforked.messages[unforked.prompt_length :] == [
        {"role": "assistant", "content": "Adding.", "reasoning_content": "Hm.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": "c", "content": " 2", "name": "add"},
        {"role": "assistant", "content": "Done"},
    ]
    assert (unforked.task_id, unforked.sample, unforked.reward, unforked.tools[0]["function"]["name"]) == (
        "7",
        1,
        1,
        "add",
    )
    assert [(item.token_ids, item.trained, item.logprobs) for item in unforked.sequences] == [
        ([1, 2, 3, 4, 5], [0, 1, 1, 0, 1], [0, -0.5, -0.5, 0, -0.5])
    ]
    assert [(item.token_ids, item.trained) for item in forked.sequences] == [
        ([1, 2, 3], [0, 1, 1]),
        ([1, 9, 5], [0, 0, 1]),
    ]


def test_masked_or_failed_rollout_has_no_reward():
    write_jsonl(
        "x.jsonl", [make_rollout([make_text_item("a")]), make_rollout([], sample=1, reward=0.0, mask_sample=True)]
    )
    failures = [(0, "retried"), (2, "first"), (2, "last")]
    write_jsonl(
        "x_failures.jsonl",
        [{"_ng_task_index": 0, "_ng_rollout_index": index, "_ng_failure_class": cause} for index, cause in failures],
    )
    outcomes = [(item.sample, item.reward, item.error) for item in read_episodes("x.jsonl")]
    assert outcomes == [(0, 1, None), (1, None, "The sample was masked."), (2, None, "last")]
    report = rollforge.inspect_data("x.jsonl")
    assert [report[key] for key in ("episodes", "failed", "steps", "mean_return")] == [1, 2, 1, 1]


def test_score_reads_tasks_from_materialized_inputs():
    long_output = [
        item for _ in range(12) for item in (make_text_item("wait"), {"role": "user", "content": "Go on."})
    ] + make_add_call_items(2)
    write_jsonl(
        "x.jsonl",
        [
            make_rollout(make_add_call_items(2)),
            make_rollout(make_add_call_items(2), task=1),
            make_rollout(long_output, sample=1),
        ],
    )
    with pytest.raises(InputError, match=r"x.jsonl, task 0: .*target.*x_materialized_inputs.jsonl"):
        rollforge.score("x.jsonl", env="counter.py:Counter")
    write_jsonl("x_materialized_inputs.jsonl", [{"_ng_task_index": index, "target": 2 + index} for index in (0, 0, 1)])
    rollforge.score("x.jsonl", env="counter.py:Counter", out="scored", concurrency=1)
    assert [episode["rewards"]["reached"] for episode in read_lines("scored/episodes.jsonl")] == [1, 0, 1]


def test_training_run_round_trips_with_token_ids(job):
    Path("talk.py").write_text("class Talk:\n respond = lambda *_: 'More.'\n reward = lambda _, reply: len(reply)")
    options = {"env": "talk.py:Talk", "max_turns": 3, "max_new_tokens": 100, "steps": 3, "eval_tasks": "tasks.jsonl"}
    rollforge.train(**job | options)
    assert main(["data", "convert", "run", "--out", "gym/x.jsonl"]) == 0
    assert main(["data", "convert", "gym/x.jsonl", "back"]) == 0
    assert (
        read_sorted_episodes("run")
        == read_sorted_episodes("run/episodes.jsonl")
        == read_sorted_episodes("gym/x.jsonl")
        == read_sorted_episodes("back")
    )
    rollouts = read_lines("gym/x.jsonl")
    assert len({(item["_ng_task_index"], item["_ng_rollout_index"]) for item in rollouts}) == 24
    assert not any({"messages", "sequences"} & item["rollforge"]["episode"].keys() for item in rollouts)
    stripped_path = write_jsonl(
        "bare.jsonl", [{key: value for key, value in item.items() if key != "rollforge"} for item in rollouts]
    )
    stored = read_lines("run/episodes.jsonl")
    assert max(item["turns"] for item in stored) > 1
    for episode, line in zip(read_episodes(stripped_path), stored, strict=True):
        assert (episode.messages, episode.reward) == (line["messages"], line["reward"])
        for name in ("token_ids", "trained", "logprobs"):
            assert [getattr(item, name) for item in episode.sequences] == [item[name] for item in line["sequences"]]
    assert [item.row for item in read_episodes("run/eval_episodes.jsonl")][:4] == read_lines("tasks.jsonl")
    held_out = {str(line["step"]): line["eval_reward"] for line in read_lines("run/eval_metrics.jsonl")}
    assert rollforge.score("run/eval_episodes.jsonl", env="talk.py:Talk")["by_step"] == pytest.approx(held_out)
    with pytest.raises(InputError, match="row is unknown"):
        rollforge.score(write_jsonl("moved.jsonl", stored), env="talk.py:Talk")
    assert next(read_episodes(write_jsonl("run/merged.jsonl", [stored[0] | {"task_id": "99"}]))).row is None


def test_evaluation_with_tools_and_failures_round_trips():
    def generate_response(messages):
        if len(messages) == 1:
            return [("add", {"amount": 5})]
        return "crash" if "6" in messages[0]["content"] else "ok"

    Path("counter.py").write_text(COUNTER_SOURCE.replace("raise RuntimeError", "raise ConnectionError"))
    with serve_mock_endpoint(generate_response) as model:
        options = {"env": "counter.py:Counter", "quiet": True}
        summary = rollforge.evaluate(model="m", base_url=model.url, samples=2, out="run", **options)
    report = rollforge.convert_data("run", "x.jsonl")
    assert (report["episodes"], report["failed"], len(read_lines("x_failures.jsonl"))) == (2, 2, 2)
    (totals,) = json.loads(Path("x_aggregate_metrics.json").read_text())
    assert totals["agent_metrics"]["mean/reward"] == summary["mean_reward"]
    rollforge.convert_data("x.jsonl", "back")
    rollforge.convert_data("x.jsonl", "back.jsonl")
    assert read_sorted_episodes("run") == read_sorted_episodes("back") == read_sorted_episodes("back.jsonl")
    assert read_sorted_episodes("run")[0].tools[0]["function"]["name"] == "add"
    for source in ("x.jsonl", "back.jsonl", "run/episodes.jsonl"):
        assert rollforge.score(source, **options)["mean_reward"] == summary["mean_reward"]
    assert rollforge.compare("run", "back")["tasks"] == 1
    for source, out in (("run", "x.jsonl"), ("x.jsonl", "run"), ("x.jsonl", "x.jsonl"), ("x.jsonl", "counter.py")):
        with pytest.raises(InputError, match="exists already"):
            rollforge.convert_data(source, out)


@pytest.mark.parametrize(
    ("invalid_row", "cause"),
    [
        ({"prompt": "?"}, "is not a NeMo Gym rollout"),
        ([], "an episode is an object"),
        (make_rollout([make_text_item("a") | {"type": "Message"}]), "type is 'Message'"),
        (make_rollout("text"), "response.output"),
        (
            make_rollout([make_text_item("a", **make_token_fields([1], [2]) | {"generation_log_probs": []})]),
            "generation_log_probs",
        ),
        (make_rollout([make_text_item("a", **make_token_fields([1], [-2]))]), "generation_token_ids"),
        (make_rollout([], reward=float("nan")), "reward"),
        (make_rollout([], reward="good"), "reward"),
        (make_rollout([make_text_item("\ud800")]), "surrogate"),
        (make_rollout([], task=2**70), "group"),
        (make_rollout([], responses_create_params={"input": "?", "instructions": 3}), "responses_create_params"),
    ],
)
def test_invalid_row_is_reported_and_no_output_is_written(invalid_row, cause):
    write_jsonl("x.jsonl", [make_rollout([make_text_item("a")]), invalid_row])
    for out in ("back", "back.jsonl"):
        with pytest.raises(InputError, match=f"x.jsonl, line 2.*{cause}"):
            rollforge.convert_data("x.jsonl", out)
    assert not list(Path().glob("back*"))


def test_read_episodes_does_not_import_torch():
    code = "import sys, rollforge.data.rollouts as r; print(len([*r.read_episodes('x.jsonl')]), 'torch' in sys.modules)"
    write_jsonl("x.jsonl", [make_rollout(make_add_call_items(2))])
    assert subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout == "1 False\n"
