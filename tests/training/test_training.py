"""End-to-end GRPO training: results, model formats, prompt limits and reward failures."""

import asyncio
import json
import signal
from pathlib import Path
from statistics import fmean

import pytest
import torch
from safetensors.torch import load_file
from support.tiny_models import (
    REAL_MODEL,
    compute_reference_logprobs,
    make_byte_tokenizer,
    read_lines,
    read_run_record,
    save_tiny_model,
)
from transformers import AutoModelForCausalLM, AutoTokenizer

import rollforge
from rollforge import InputError, RollforgeError
from rollforge.envs.builtin.sums import Sums


def test_training_raises_held_out_reward_and_writes_complete_logs(job):
    held_out = [{"prompt": f"Say {word}", "answer": ""} for word in ("one", "two", "three", "four")]
    settings = {"env": "rewards.py:letters", "steps": 25, "lr": 1e-2, "group_size": 8, "eval_samples": 8}
    summary = rollforge.train(**job | settings, eval_tasks=held_out)

    assert summary["eval_after"] > summary["eval_before"] + 0.3
    assert (summary["steps"], summary["rows_per_learner"]) == (25, [25 * 2 * 8])
    assert json.loads(Path("run/summary.json").read_text()) == summary
    metrics = read_lines("run/metrics.jsonl")
    episodes = read_lines("run/episodes.jsonl")
    assert [line["step"] for line in metrics] == list(range(1, 26))
    assert max(line["logprob_gap_max"] for line in metrics) < 1e-4
    assert metrics[0]["reward"] == pytest.approx(fmean(episode["reward"] for episode in episodes[:16]))
    assert [episode["step"] for episode in read_lines("run/eval_episodes.jsonl")] == [0] * 32 + [25] * 32


def test_pretrained_model_trains_on_sampled_ids_and_loads_in_transformers(tmp_path):
    held_out = Sums.tasks("held_out")[:2]
    summary = rollforge.train("quickstart", steps=1, out=tmp_path, eval_tasks=held_out, device="cpu")
    initial_network = AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(summary["model"])
    for episode in read_lines(tmp_path / "episodes.jsonl")[::8] + read_lines(tmp_path / "eval_episodes.jsonl")[:2]:
        (sequence,) = episode["sequences"]
        prompt = tokenizer.apply_chat_template(episode["messages"][:-1], add_generation_prompt=True)["input_ids"]
        assert sequence["token_ids"][: sequence["trained"].index(1)] == prompt
        expected = compute_reference_logprobs(initial_network, sequence["token_ids"], sequence["trained"]).tolist()
        assert sequence["logprobs"][len(prompt) :] == pytest.approx(expected, abs=1e-4)
    trained_network = AutoModelForCausalLM.from_pretrained(summary["model"])
    assert trained_network.dtype == torch.float32
    assert 0 < (trained_network.lm_head.weight - initial_network.lm_head.weight).abs().max() < 3e-5


def test_quickstart_train_and_held_out_operand_pairs_are_disjoint():
    train, held_out = (
        {frozenset(row["id"].split("+")) for row in Sums.tasks(split)} for split in ("train", "held_out")
    )
    assert len(held_out) >= 40
    assert not train & held_out


@pytest.mark.parametrize("architecture", ["gpt2", "mixtral", "qwen3_moe", "gemma3_text", "lfm2"])
def test_exported_model_keeps_source_tensor_names_and_is_trainable(job, architecture):
    source = save_tiny_model(Path("source"), architecture)
    rollforge.train(**job | {"model": source, "steps": 2})
    before, after = (load_file(f"{directory}/model.safetensors") for directory in (source, "run/model"))
    assert before.keys() == after.keys()
    assert any(not torch.equal(before[name], after[name]) for name in before)
    rollforge.train(**job | {"model": "run", "out": "again", "steps": 1})
    assert read_lines("again/metrics.jsonl")[0]["logprob_gap_max"] < 1e-4


def test_export_preserves_tensor_names_without_base_model_prefix(job):
    source = save_tiny_model(Path("source"), "gpt2")
    AutoModelForCausalLM.from_pretrained(source).transformer.save_pretrained(source)  # as on the hub
    rollforge.train(**job | {"model": source, "steps": 1})
    assert load_file("source/model.safetensors").keys() == load_file("run/model/model.safetensors").keys()
    assert rollforge.train(**job | {"model": "run", "out": "again", "steps": 1})["steps"] == 1


@pytest.mark.parametrize("template", [None, "{{ bos_token }}{{ messages[0].content }}:", "{{ messages[0].content }}:"])
def test_train_and_eval_prompts_have_exactly_one_bos_token(job, template):
    source = save_tiny_model(Path("source"), tokenizer=make_byte_tokenizer(template, adds_bos=True))
    rollforge.train(**job | {"model": source, "steps": 2, "eval_tasks": "tasks.jsonl"})
    training, evaluation = (
        {
            tuple(sequence["token_ids"][: sequence["trained"].index(1)])
            for episode in read_lines(log_path)
            for sequence in episode["sequences"]
        }
        for log_path in ("run/episodes.jsonl", "run/eval_episodes.jsonl")
    )
    assert training == evaluation
    assert all(prompt[0] == 256 and prompt.count(256) == 1 for prompt in training)


@pytest.mark.parametrize("limit", [{"max_prompt_tokens": 30}, {}])
def test_overlong_prompt_is_skipped_and_counted(job, capsys, limit):
    source = save_tiny_model(Path("source"), "gpt2", max_position_embeddings=32)
    tasks = [{"prompt": "x" * length, "answer": ""} for length in (3, 26, 40)]
    summary = rollforge.train(**job | {"model": source, "tasks": tasks} | limit)
    assert summary["prompts_too_long"] == 1
    assert "tokens and is left out" in capsys.readouterr().err
    episodes = read_lines("run/episodes.jsonl")
    assert {episode["task_id"] for episode in episodes} == {"0", "1"}
    assert max(len(episode["sequences"][0]["token_ids"]) for episode in episodes) == 32
    with pytest.raises(InputError, match="All 1 prompts are too long"):
        rollforge.train(**job | {"model": source, "tasks": tasks[2:], "out": "none"} | limit)


@pytest.mark.parametrize("error", [KeyError("gone"), SystemExit(3), ConnectionResetError()])
def test_task_that_fails_for_every_completion_is_excluded_from_training(job, error):
    def reward(reply, task):
        if task["answer"] != "0":
            return 1 + len(reply)
        raise error

    summary = rollforge.train(**job | {"env": reward, "steps": 2})
    failed = [episode for episode in read_lines("run/episodes.jsonl") if episode["error"]]
    assert {(record["task_id"], record["reward"], record["advantage"], record["retries"]) for record in failed} == {
        ("0", None, None, 2)
    }
    assert (summary["failed"], summary["rows_per_learner"]) == (4, [12])
    assert min(line["reward"] for line in read_lines("run/metrics.jsonl")) >= 1


def test_failed_reward_is_retried_with_new_copy_of_task(job):
    calls = []

    def reward(reply, task):
        calls.append(task.pop("answer"))
        return 1 / (len(calls) - 1)

    assert rollforge.train(**job | {"env": reward, "steps": 1})["failed"] == 0
    assert sorted(episode["retries"] for episode in read_lines("run/episodes.jsonl")) == [0] * 7 + [1]


def test_step_with_only_failed_episodes_raises_with_user_traceback(job):
    Path("broken.py").write_text("def reward(reply, task):\n    return task['solution']\n")
    with pytest.raises(
        RollforgeError, match=r"(?s)All 8 episodes of step 1.*broken.py\", line 2.*'solution' .the row's fields"
    ):
        rollforge.train(**job | {"env": "broken.py:reward"})
    assert rollforge.train(**job)["steps"] == 4  # nothing was trained, so the run directory can be reused


def test_reward_runs_on_main_thread_and_can_use_signals_and_asyncio(job):
    def reward(reply, task):
        signal.signal(signal.SIGALRM, signal.getsignal(signal.SIGALRM))
        return asyncio.run(asyncio.sleep(0, len(reply)))

    assert rollforge.train(**job | {"env": reward, "steps": 1})["failed"] == 0


def test_async_reward_in_running_event_loop_matches_synchronous_run(job):
    async def compute_delayed_reward(reply, task):
        await asyncio.sleep(0.002 * (len(reply) % 3))
        return len(reply)

    async def run_notebook_cell():
        return rollforge.train(**job | {"env": {"env": compute_delayed_reward, "name": "length"}, "out": "notebook"})

    asyncio.run(run_notebook_cell())
    rollforge.train(**job | {"env": {"env": lambda reply, task: len(reply), "name": "length"}})
    assert read_run_record("notebook") == read_run_record("run")


def test_stop_strings_end_completions(job):
    rollforge.train(**job | {"stop": list("abcdefghijklmnop"), "max_new_tokens": 40, "steps": 1})
    letters = set(make_byte_tokenizer().encode("abcdefghijklmnop"))
    completions = [
        sequence["token_ids"][sequence["trained"].index(1) :]
        for episode in read_lines("run/episodes.jsonl")
        for sequence in episode["sequences"]
    ]
    assert any(completion[-1] in letters for completion in completions)
    assert not any(letters.intersection(completion[:-1]) for completion in completions)


def test_mismatched_vocab_size_raises_input_error(job):
    config = save_tiny_model(Path("source")) / "config.json"
    for vocab_size, message in [(310, "could not be loaded"), (200, "has only 200 tokens")]:
        config.write_text(json.dumps(json.loads(config.read_text()) | {"vocab_size": vocab_size}))
        with pytest.raises(InputError, match=message):
            rollforge.train(**job | {"model": "source"})


def test_system_prompt_dropped_by_template_is_rejected(job):
    with pytest.raises(InputError, match="line 1: the chat template drops system messages"):
        rollforge.train(**job, system_prompt="Rules.", chat_template="{{ messages[-1].content }}")


def test_model_with_missing_weights_is_rejected(job):
    source = save_tiny_model(Path("source"), "qwen2")
    AutoModelForCausalLM.from_pretrained(source).model.save_pretrained(source)
    with pytest.raises(InputError, match=r"lacks 1 of its weights, such as lm_head\.weight"):
        rollforge.train(**job | {"model": source})


def test_remote_code_in_model_directory_is_never_executed(job):
    source = save_tiny_model(Path("source"))
    (source / "custom.py").write_text("open('ran', 'w')")
    config = {"model_type": "custom", "auto_map": {"AutoConfig": "custom.C", "AutoModelForCausalLM": "custom.M"}}
    (source / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="could not be loaded"):
        rollforge.train(**job | {"model": source})
    assert not Path("ran").exists()
