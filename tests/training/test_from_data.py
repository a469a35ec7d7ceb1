"""Training on datasets and logged episodes: input formats, loss masks and length limits."""

import csv
import json
import shutil
import tracemalloc
from functools import wraps
from pathlib import Path

import pytest
import torch
from support.language_jobs import make_dataset_rows, make_job_settings, make_preference_rows, write_rows
from support.tiny_models import (
    CHAT_TEMPLATE,
    compute_reference_logprobs,
    make_byte_tokenizer,
    make_tiny_network,
    read_lines,
    save_tiny_model,
)
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import rollforge
from rollforge import InputError
from rollforge.algorithms.dpo import Dpo
from rollforge.training.workers import LearnerWorker

TOKENIZER = make_byte_tokenizer()


@pytest.fixture
def train_on_data(job, monkeypatch):
    """A function that trains one step and returns its examples.

    Each is a text with the trained tokens in brackets or, with `raw`, the `TrainingSample` itself.
    """
    recorded_batches = []
    update = LearnerWorker.forward_backward

    @wraps(update)  # workers are called by method name
    def record_update(worker, minibatches, *args):
        recorded_batches.extend(minibatches)
        return update(worker, minibatches, *args)

    monkeypatch.setattr(LearnerWorker, "forward_backward", record_update)

    def run_training_step(data, algo="sft", raw=False, **overrides):
        recorded_batches.clear()
        shutil.rmtree("from-data", ignore_errors=True)
        settings = {"model": job["model"], "steps": 1, "batch_size": 1, "out": "from-data"} | overrides
        run_training_step.summary = rollforge.train(algo=algo, data=data, **settings)
        episodes = recorded_batches[0].episodes
        return (
            episodes if raw else [format_loss_mask(sequence) for episode in episodes for sequence in episode.sequences]
        )

    return run_training_step


def format_loss_mask(sequence):
    """Return the text of `sequence`, with its trained tokens in square brackets."""
    pairs = zip(sequence.token_ids, sequence.trained, strict=True)
    return "".join(
        f"[{TOKENIZER.decode(token_id)}]" if is_trained else TOKENIZER.decode(token_id)
        for token_id, is_trained in pairs
    ).replace("][", "")


def make_user_message(text):
    return {"role": "user", "content": text}


def make_assistant_message(text, **overrides):
    return {"role": "assistant", "content": text, **overrides}


RENDERED_PROMPT = "<|user|>Hi<|end|>\n<|assistant|>"


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [make_user_message("Hi"), make_assistant_message("4")]},
        {"Prompt": "Hi", "Completion": 4},
        {"prompt": [make_user_message("Hi")], "completion": [make_assistant_message("4")], "label": True},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "4"}]},
        {
            "messages": [make_user_message([{"type": "text", "text": "Hi"}]), make_assistant_message("4", weight=1)],
            "task_id": 7,
        },
        {"prompt": "Hi", "chosen": "4", "rejected": "5"},
        {
            "messages": [make_user_message("Hi"), make_assistant_message("4")],
            "completion": None,
            "chosen": None,
            "system": "",
        },
        {"conversations": [{"from": "human", "value": "Hi"}], "chosen": {"from": "gpt", "value": "4"}, "rejected": "5"},
    ],
)
def test_conversation_formats_give_same_tokens(train_on_data, row):
    assert train_on_data(write_rows("rows.jsonl", [row])) == [f"{RENDERED_PROMPT}[4<|end|>]"]


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": "Hi", "chosen": "4", "rejected": "5"},
        {
            "prompt": [make_user_message("Hi")],
            "chosen": [make_assistant_message("4")],
            "rejected": [make_assistant_message("5")],
        },
        {
            "chosen": [make_user_message("Hi"), make_assistant_message("4")],
            "rejected": [make_user_message("Hi"), make_assistant_message("5")],
        },
        {
            "prompt": "Hi",
            "chosen": [make_user_message("Hi"), make_assistant_message("4")],
            "rejected": [make_user_message("Hi"), make_assistant_message("5")],
        },
        {
            "input": {"messages": [make_user_message("Hi")]},
            "preferred_output": [make_assistant_message("4")],
            "non_preferred_output": [make_assistant_message("5")],
        },
    ],
)
def test_preference_formats_give_same_tokens(train_on_data, row):
    expected = [f"{RENDERED_PROMPT}[4<|end|>]", f"{RENDERED_PROMPT}[5<|end|>]"]
    assert train_on_data([row], "dpo") == expected
    with Path("rows.csv").open("w", newline="") as file:
        csv.writer(file).writerows(
            [row, [value if isinstance(value, str) else json.dumps(value) for value in row.values()]]
        )
    assert train_on_data("rows.csv", "dpo") == expected


def test_system_column_overrides_system_prompt(train_on_data):
    for row in (
        {"prompt": "Hi", "completion": "4"},
        {"messages": [make_user_message("Hi"), make_assistant_message("4")]},
    ):
        assert train_on_data([row | {"system": "S"}], system_prompt="other") == [
            f"<|system|>S<|end|>\n{RENDERED_PROMPT}[4<|end|>]"
        ]


@pytest.mark.parametrize("algo", ["sft", "marwil"])
def test_held_out_conversations_need_no_reward(train_on_data, algo):
    train_on_data(make_dataset_rows("marwil", 4), algo, min_reward=1, eval_data=make_dataset_rows("sft", 2))
    assert train_on_data.summary["eval_loss_before"] > 0


def test_plain_text_skips_chat_template(train_on_data):
    assert train_on_data([{"text": "Once."}]) == ["O[nce.</s>]"]
    assert train_on_data([{"chosen": "H: a A: b", "rejected": "H: a A: c"}], "dpo")[1] == "H: a A: [c</s>]"


def test_loss_mask_covers_only_assistant_turns_and_stop_tokens(train_on_data):
    messages = [
        make_user_message("4"),
        make_assistant_message("4"),
        make_user_message("ok"),
        make_assistant_message("no", weight=0),
        make_user_message("<|end|>"),
        make_assistant_message("yes"),
    ]
    (episode,) = train_on_data([{"messages": messages}], raw=True)
    assert format_loss_mask(episode.sequences[0]) == (
        "<|user|>4<|end|>\n<|assistant|>[4<|end|>]\n<|user|>ok<|end|>\n<|assistant|>no<|end|>\n"
        "<|user|><|end|><|end|>\n<|assistant|>[yes<|end|>]"
    )
    assert episode.sequences[0].token_ids.count(TOKENIZER.convert_tokens_to_ids("<|end|>")) == 6
    earlier = [make_user_message("a"), make_assistant_message("b"), make_user_message("c")]
    pair = {"chosen": [*earlier, make_assistant_message("d")], "rejected": [*earlier, make_assistant_message("e")]}
    assert [text.count("[") for text in train_on_data([pair], "dpo")] == [1, 1]


def test_loss_mask_includes_tool_calls_and_excludes_tool_results(train_on_data):
    function = {"name": "add", "arguments": '{"x": 1}'}
    modern = [
        make_assistant_message(None, tool_calls=[{"id": "1", "function": function}]),
        {"role": "tool", "content": "2"},
    ]
    older = [make_assistant_message(None, function_call=function), {"role": "function", "name": "add", "content": "2"}]
    (text,) = train_on_data(
        [
            {
                "messages": [make_user_message("Hi"), *modern, make_assistant_message("2")],
                "tools": [{"function": {"name": "add"}}],
            }
        ]
    )
    assert text.startswith('<|system|>You can call these tools:\n{"name": "add"')
    assert text.endswith(
        '[<tool_call>{"name": "add", "arguments": {"x": 1}}</tool_call><|end|>]\n'
        "<|user|><tool_response>2</tool_response><|end|>\n<|assistant|>[2<|end|>]"
    )
    assert train_on_data(
        [{"messages": [make_user_message("Hi"), *older, make_assistant_message("2")], "functions": [{"name": "add"}]}]
    ) == [text]


def test_reasoning_is_trained_unless_dropped_explicitly(train_on_data, capsys):
    row = {"messages": [make_user_message("Hi"), make_assistant_message("y", reasoning_content="x")]}
    assert train_on_data([row]) == [f"{RENDERED_PROMPT}[<think>\nx\n</think>\n\ny<|end|>]"]
    assert "no field for reasoning" in capsys.readouterr().err
    assert train_on_data([row], drop_reasoning=True) == [f"{RENDERED_PROMPT}[y<|end|>]"]
    thinking_template = CHAT_TEMPLATE.replace(
        "{{ m.content }}", "{% if m.thinking %}({{ m.thinking }}){% endif %}{{ m.content }}"
    )
    assert train_on_data([row], chat_template=thinking_template) == [f"{RENDERED_PROMPT}[(x)y<|end|>]"]

    stripping_template = CHAT_TEMPLATE.replace("m.content", "m.content.split('</think>')[-1]")
    row = {
        "messages": [
            make_user_message("Hi"),
            make_assistant_message("<think>x</think>y"),
            make_user_message("So?"),
            make_assistant_message("z"),
        ]
    }
    later = f"{RENDERED_PROMPT}y<|end|>\n<|user|>So?<|end|>\n<|assistant|>"
    assert train_on_data([row], chat_template=stripping_template) == [
        f"{RENDERED_PROMPT}[<think>x</think>y<|end|>]",
        f"{later}[z<|end|>]",
    ]
    think_prefix_template = stripping_template.replace("<|assistant|>{%", "<|assistant|><think>{%")
    assert (
        train_on_data([row], chat_template=think_prefix_template)[0] == f"{RENDERED_PROMPT}<think>[x</think>y<|end|>]"
    )


@pytest.mark.parametrize("algo", ["sft", "reward_model"])
@pytest.mark.parametrize("condition", ["false", "loop.first"])
def test_system_message_dropped_by_template_is_rejected(train_on_data, algo, condition):
    template = CHAT_TEMPLATE.replace("{{ m.content }}", f"{{{{ m.content if m.role != 'system' or {condition} }}}}")
    prompt = [make_user_message("Hi"), {"role": "system", "content": "Be brief."}, make_user_message("Well?")]
    with pytest.raises(InputError, match=r"row 1: the chat template drops system message"):
        train_on_data([{"prompt": prompt, "chosen": "a", "rejected": "b"}], algo, chat_template=template)


def test_overlong_example_is_skipped_and_counted(train_on_data):
    rows = [{"prompt": "Hi", "chosen": "a", "rejected": "b" * 30}, {"prompt": "Hi", "chosen": "c", "rejected": "d"}]
    assert (
        train_on_data(rows, "dpo", max_tokens=20, batch_size=2)
        == [f"{RENDERED_PROMPT}[c<|end|>]", f"{RENDERED_PROMPT}[d<|end|>]"] * 2
    )
    assert train_on_data.summary["examples_too_long"] == 1
    with pytest.raises(InputError, match="All 2 examples are too long"):
        train_on_data(rows, max_tokens=7)


@pytest.mark.parametrize(
    ("algo", "row", "message"),
    [
        ("sft", {"question": "a", "answer": "b"}, "line 2 has no completion to train on"),
        ("sft", {"messages": [make_user_message("Hi")]}, "line 2 has no completion to train on"),
        ("sft", {"prompt": "a", "completion": " "}, "line 2, field 'completion' is empty"),
        ("dpo", {"prompt": "a", "chosen": "b"}, "line 2, field 'rejected' is empty or missing"),
        ("dpo", {"prompt": "a", "completion": "b"}, "line 2 has no 'chosen' and 'rejected'"),
        ("dpo", {"query": "What is it?", "chosen": "b", "rejected": "c"}, "line 2 has no 'prompt'"),
        (
            "dpo",
            {
                "chosen": [make_user_message("a"), make_assistant_message("b")],
                "rejected": [make_user_message("c"), make_assistant_message("d")],
            },
            "need a common prompt",
        ),
        ("dpo", {"query": "天空", "chosen": "是蓝色", "rejected": "是绿色"}, "line 2 has no 'prompt'"),
        ("marwil", {"prompt": "a", "completion": "b"}, "line 2 has no 'reward'"),
        ("marwil", {"prompt": "a", "completion": "b", "reward": "nan"}, "line 2, field 'reward'"),
    ],
)
def test_invalid_row_is_reported_before_run_directory_is_created(train_on_data, algo, row, message):
    with pytest.raises(InputError, match=message):
        train_on_data(write_rows("rows.jsonl", [*make_dataset_rows(algo, 1), row]), algo)
    assert not Path("from-data").exists()


def test_packed_train_and_eval_losses_equal_unpacked_token_mean(train_on_data):
    rows = make_dataset_rows("sft", 7)
    episodes = train_on_data(rows, raw=True, batch_size=7)
    unpacked_logprobs = [
        compute_reference_logprobs(make_tiny_network(), record.sequences[0].token_ids, record.sequences[0].trained)
        for record in episodes
    ]
    assert read_lines("from-data/metrics.jsonl")[0]["loss"] == pytest.approx(
        -torch.cat(unpacked_logprobs).mean().item(), abs=1e-5
    )
    train_on_data(rows, batch_size=3, eval_data=rows)
    assert train_on_data.summary["eval_loss_before"] == pytest.approx(
        -torch.cat(unpacked_logprobs).mean().item(), abs=1e-5
    )


def test_dataset_is_not_loaded_into_memory(job):
    path = write_rows("large.jsonl", make_dataset_rows("sft", 1))
    rollforge.train(algo="sft", model=job["model"], data=path, steps=1, out="warm")
    write_rows(path, ({"prompt": f"{n} " + "word " * 1000, "completion": "4"} for n in range(4000)))
    tracemalloc.start()
    with pytest.raises(InputError, match="too long"):
        rollforge.train(algo="sft", model=job["model"], data=path, steps=1, eval_fraction=0.99, out="run")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < Path(path).stat().st_size / 4


def test_dpo_computes_reference_logprobs_once_across_resumes(job, monkeypatch):
    pairs = []
    compute_reference = Dpo.compute_reference_logprobs

    def record_pair_count(objective, local_batch):
        pairs.append(local_batch.rows)
        return compute_reference(objective, local_batch)

    monkeypatch.setattr(Dpo, "compute_reference_logprobs", record_pair_count)
    for steps in (1, 9, 12):
        rollforge.train(**make_job_settings("dpo", job) | {"steps": steps})
        with Path("run/reference.jsonl").open("a") as file:
            file.write('{"batch": "cut sh')
    assert pairs == [2, 2, 1]
    assert read_lines("run/metrics.jsonl")[0]["loss"] == pytest.approx(0.6931, abs=1e-4)


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "bloom"])
def test_reward_model_scores_match_transformers_and_environment(job, architecture):
    """The pad token ends every conversation here, which would make transformers read the token before it."""
    tokenizer = make_byte_tokenizer(CHAT_TEMPLATE.replace("<|end|>\n", "</s>"))
    base = str(save_tiny_model("base", architecture, tokenizer))
    rollforge.train(algo="reward_model", model=base, data=make_preference_rows(40), lr=1e-2, steps=8, out="rm")
    chats = [[make_user_message("Hi"), make_assistant_message(text)] for text in ("abc", "xyzzyxx")]
    inputs = AutoTokenizer.from_pretrained("rm/model").apply_chat_template(chats, padding=True, return_tensors="pt")
    expected_scores = AutoModelForSequenceClassification.from_pretrained("rm/model")(**inputs).logits[:, 0].tolist()
    score = rollforge.load_reward_model("rm")
    assert [*map(score, chats)] == pytest.approx(expected_scores, abs=1e-4)
    assert expected_scores[0] > expected_scores[1]

    rollforge.train(**job | {"env": "reward_model", "env_args": {"model": "rm"}, "steps": 1})
    assert all(episode["reward"] == score(episode["messages"]) for episode in read_lines("run/episodes.jsonl"))
    with pytest.raises(InputError, match="is a reward model"):
        rollforge.train(**job | {"model": "rm", "out": "refused"})
    with pytest.raises(InputError, match="is not a reward model"):
        rollforge.load_reward_model("run")


@pytest.fixture
def logged_episodes(job):
    """An evaluation run of 4 tasks x 4 samples. Its completions are random bytes, so retokenizing changes their ids."""
    settings = {name: job[name] for name in ("model", "env", "tasks", "max_new_tokens")}
    rollforge.evaluate(**settings, samples=4, seed=1, out="logged")  # with this seed, no two rewards are equal
    return read_lines("logged/episodes.jsonl")


def get_token_ids(episode):
    return episode["sequences"][0]["token_ids"] if isinstance(episode, dict) else episode.sequences[0].token_ids


@pytest.mark.parametrize(("algo", "min_reward"), [("sft", None), ("bc", 0.7)])
def test_behavior_cloning_uses_sampled_ids_of_episodes_above_min_reward(
    train_on_data, logged_episodes, algo, min_reward
):
    expected_episodes = [
        episode
        for episode in logged_episodes
        if episode["reward"] > (min_reward or sum(record["reward"] for record in logged_episodes) / 16)
    ]
    trained_episodes = train_on_data("logged", algo, raw=True, batch_size=len(expected_episodes), min_reward=min_reward)
    assert sorted(map(get_token_ids, trained_episodes)) == sorted(map(get_token_ids, expected_episodes))
    with pytest.raises(InputError, match="no episode with a reward of at least 2"):
        train_on_data("logged", min_reward=2)


def test_dpo_pairs_better_and_worse_episodes_of_one_task(train_on_data, logged_episodes):
    trained_episodes = [
        next(record for record in logged_episodes if get_token_ids(record) == get_token_ids(episode))
        for episode in train_on_data("logged", "dpo", True, batch_size=8)
    ]
    assert len({json.dumps(episode) for episode in trained_episodes}) == 16
    for better, worse in zip(trained_episodes[::2], trained_episodes[1::2], strict=True):
        assert (better["task_id"], better["reward"] > worse["reward"]) == (worse["task_id"], True)


def test_marwil_weights_episodes_by_per_task_advantage(train_on_data, logged_episodes):
    train_on_data("logged", "marwil", batch_size=16, beta=0.7, max_weight=2)
    means = [
        sum(record["reward"] for record in logged_episodes if record["task_id"] == episode["task_id"]) / 4
        for episode in logged_episodes
    ]
    advantages = torch.tensor([episode["reward"] - mean for episode, mean in zip(logged_episodes, means, strict=True)])
    weights = (0.7 * advantages / advantages.square().mean().sqrt()).exp().clamp(max=2)
    episode_logprobs = [
        compute_reference_logprobs(make_tiny_network(), get_token_ids(record), record["sequences"][0]["trained"])
        for record in logged_episodes
    ]
    expected = -torch.cat(
        [weight * logprobs for weight, logprobs in zip(weights, episode_logprobs, strict=True)]
    ).mean()
    assert read_lines("from-data/metrics.jsonl")[0]["loss"] == pytest.approx(expected.item(), abs=1e-4)


@pytest.mark.parametrize("change", ["template", "tokenizer", "nemo_gym"])
def test_incompatible_ids_are_retokenized_without_stop_token_after_truncation(train_on_data, logged_episodes, change):
    data = "logged"
    overrides = {"chat_template": CHAT_TEMPLATE + "{# another #}"} if change == "template" else {}
    if change == "tokenizer":
        overrides = {"model": str(save_tiny_model("other", tokenizer=make_byte_tokenizer(added=["<new>"])))}
    if change == "nemo_gym":
        rollforge.convert_data("logged", out=(data := "rollouts.jsonl"))
    trained_episodes = train_on_data(data, "marwil", raw=True, batch_size=16, **overrides)
    texts = [TOKENIZER.apply_chat_template(episode["messages"], tokenize=False)[:-1] for episode in logged_episodes]
    texts = [
        text.removesuffix("<|end|>") if record["stop_reason"] == "length" else text
        for text, record in zip(texts, logged_episodes, strict=True)
    ]
    assert sorted(TOKENIZER.decode(get_token_ids(episode)) for episode in trained_episodes) == sorted(texts)
    assert sorted(map(get_token_ids, trained_episodes)) != sorted(map(get_token_ids, logged_episodes))


def test_training_run_serves_as_dataset_with_env_for_evaluation(job, capsys):
    rollforge.train(**job)
    settings = {name: job[name] for name in ("model", "env", "max_new_tokens")}
    summary = rollforge.train(algo="marwil", data="run", steps=2, eval_tasks="tasks.jsonl", **settings)
    assert {"eval_before", "eval_after"} <= summary.keys()
    assert "4 held-out prompts are also trained on" in capsys.readouterr().err
    with pytest.raises(InputError, match=r"model \(--model\) is required"):
        rollforge.train(algo="bc", data="run")
