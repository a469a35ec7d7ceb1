"""A stored evaluation is reused only if its inputs are unchanged, and a run used as a model supplies its prompt
settings.
"""

import json
import shutil
from contextlib import contextmanager
from functools import cache, partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from recorded.record_runs import write_control_dataset
from support.mock_endpoint import serve_mock_endpoint
from support.tiny_models import format_flags, read_lines

import rollforge
from rollforge import InputError
from rollforge.cli import tokens
from rollforge.cli.main import main
from rollforge.config.serve import ServeModelSettings
from rollforge.recipes.loader import resolve_settings
from rollforge.runs.directory import RunDirectory

FILE_REWARD = "from pathlib import Path\ndef reward(reply):\n    return int({path}.read_text())\n"
PROMPTS = {"system_prompt": "Be exact.", "prompt_template": "Q: {prompt}", "chat_template_kwargs": {"tone": "dry"}}


@pytest.fixture
def evaluation(job):
    return {name: job[name] for name in ("model", "env", "tasks", "device")} | {"max_new_tokens": 2, "limit": 2}


def test_finished_evaluation_is_not_reused_from_default_directory(evaluation, monkeypatch):
    Path("external.py").write_text("import os\ndef reward(reply):\n    return int(os.environ['EXTERNAL_SCORE'])\n")
    for score in (1, 2):
        monkeypatch.setenv("EXTERNAL_SCORE", str(score))
        assert rollforge.evaluate(**evaluation | {"env": "external.py:reward"})["mean_reward"] == score
    monkeypatch.setenv("EXTERNAL_SCORE", "3")
    assert rollforge.evaluate("runs/eval-reward/config.yaml")["mean_reward"] == 3
    assert rollforge.evaluate("runs/eval-reward/config.yaml", out="runs/eval-reward")["mean_reward"] == 1


def test_endpoint_is_queried_again_unless_out_and_server_match(job):
    settings = {"model": "served", "env": "sums", "tasks": [{"prompt": "2 + 5?", "answer": "7"}]}
    with (
        serve_mock_endpoint(lambda messages: "6") as endpoint,
        serve_mock_endpoint(lambda messages: "7") as other_endpoint,
    ):
        first = rollforge.evaluate(**settings, base_url=endpoint.url)
        endpoint.generate_completion = lambda messages: "7"
        assert (first["mean_reward"], rollforge.evaluate(**settings, base_url=endpoint.url)["mean_reward"]) == (0, 1)
        assert rollforge.evaluate(**settings, base_url=endpoint.url, out=first["out"]) == first
        assert len(endpoint.requests) == 2
        with pytest.raises(InputError, match="base_url was"):
            rollforge.evaluate(**settings, base_url=other_endpoint.url, out=first["out"])


def test_interrupted_endpoint_evaluation_resumes_only_under_out(job, monkeypatch, capsys):
    write_json = RunDirectory.write_json

    def interrupt_on_summary(directory, name, content):
        if name == "summary.json":
            raise KeyboardInterrupt
        write_json(directory, name, content)

    Path("one.jsonl").write_text('{"prompt": "2 + 5?", "answer": "7"}\n')
    with serve_mock_endpoint(lambda messages: "6") as endpoint:
        settings = {"model": "served", "env": "sums", "tasks": "one.jsonl", "base_url": endpoint.url}
        with monkeypatch.context() as patch:
            patch.setattr(RunDirectory, "write_json", interrupt_on_summary)
            assert main(["eval", *format_flags(settings)]) == 130
        assert "Stopped. To resume this evaluation, add --out runs/eval-sums." in capsys.readouterr().err
        endpoint.generate_completion = lambda messages: "7"
        assert rollforge.evaluate(**settings, samples=2)["mean_reward"] == 1
        assert "weights behind base_url may have changed" in capsys.readouterr().err
        assert rollforge.evaluate(**settings, samples=2, out="runs/eval-sums")["mean_reward"] == 0.5


def test_interrupted_evaluation_resumes_in_default_directory(evaluation):
    out = rollforge.evaluate(**evaluation)["out"]
    Path(out, "summary.json").unlink()
    assert rollforge.evaluate(**evaluation)["out"] == out
    assert rollforge.evaluate(**evaluation, precision="bfloat16")["out"] != out


def test_finished_control_evaluation_is_not_reused_from_default_directory(job):
    write_control_dataset("CartPole-v1")
    rollforge.train(algo="bc", data="CartPole-v1.npz", steps=1, hidden=[4], out="run", device="cpu")
    settings = {"model": "run", "env": "gymnasium:CartPole-v1", "samples": 1}
    assert [rollforge.evaluate(**settings)["out"] for _ in range(2)] == ["runs/eval-run", "runs/eval-run-2"]


def test_changed_precision_is_rejected(evaluation):
    summary = rollforge.evaluate(**evaluation, out="stored")
    assert rollforge.evaluate(**evaluation, out="stored", precision="float32") == summary
    with pytest.raises(InputError, match="precision"):
        rollforge.evaluate(**evaluation, out="stored", precision="bfloat16")


def test_local_evaluation_is_not_reused_for_endpoint(evaluation):
    rollforge.evaluate(**evaluation, out="stored")
    with pytest.raises(InputError, match="base_url was None"):
        rollforge.evaluate(**evaluation, out="stored", base_url="http://127.0.0.1:9/v1")


@pytest.mark.parametrize("path", ["Path('scores/value.txt')", "(Path(__file__).parent / 'scores' / 'value.txt')"])
def test_changed_data_file_is_rejected(evaluation, path):
    evaluation |= {"env": "from_file.py:reward", "out": "stored"}
    Path("from_file.py").write_text(FILE_REWARD.format(path=path))
    Path("scores").mkdir()
    Path("scores/value.txt").write_text("1")
    rollforge.evaluate(**evaluation)
    Path("scores/value.txt").write_text("2")
    with pytest.raises(InputError, match=r"value\.txt, which your code uses, has changed"):
        rollforge.evaluate(**evaluation)


class Scorer:
    def __init__(self, value):
        self.value = value

    def __call__(self, reply):
        return self.value


def score_from_table(reply, table):
    return float(table[0])


def make_closure_reward(table):
    return lambda reply: float(table[0])


def make_summed_reward(scorers):
    return lambda reply: sum(scorer(reply) for scorer in scorers)


def make_configured_reward(arguments, config):
    return lambda reply: arguments.weight + config["offset"] + bool(config.get("api_key"))


def make_cached_reward(value):
    get_value = cache(lambda: value)
    return lambda reply: get_value()


@pytest.mark.parametrize(
    "make_reward",
    [
        Scorer,
        make_cached_reward,
        lambda value: Scorer(value).__call__,
        lambda value: make_summed_reward([Scorer(value), Scorer(0)]),
        lambda value: make_configured_reward(SimpleNamespace(weight=value), {"offset": 0}),
        lambda value: make_configured_reward(SimpleNamespace(weight=1), {"offset": value}),
        lambda value: make_closure_reward({0: value}),
        lambda value: make_closure_reward(np.array([value])),
        lambda value: partial(score_from_table, table=[value]),
    ],
)
def test_changed_value_in_callable_is_rejected(evaluation, make_reward):
    evaluation["out"] = "stored"
    summary = rollforge.evaluate(**evaluation | {"env": make_reward(1)})
    assert rollforge.evaluate(**evaluation | {"env": make_reward(1)}) == summary
    with pytest.raises(InputError, match="has changed"):
        rollforge.evaluate(**evaluation | {"env": make_reward(2)})


def test_unused_fields_and_api_keys_of_configuration_may_change(evaluation):
    for samples in (1, 2):
        config = {"offset": 0, "samples": samples, "api_key": f"rotated-{samples}"}
        reward = make_configured_reward(SimpleNamespace(weight=1, samples=samples), config)
        summary = rollforge.evaluate(**evaluation | {"env": reward, "out": "stored"}, samples=samples)
    assert summary["episodes"] == 4


def test_state_that_reward_writes_does_not_prevent_reuse(evaluation):
    calls = []
    Path("calls.txt").write_text("header\n")

    def reward(reply):
        calls.append(reply)
        with Path("calls.txt").open("a") as file:
            return file.write("call\n")

    for _ in range(3):
        rollforge.evaluate(**evaluation | {"env": reward, "out": "stored"})
    assert len(calls) == 2
    calls.clear()
    assert rollforge.evaluate(**evaluation | {"env": reward, "out": "stored"}, samples=2)["episodes"] == 4


def copy_after_first_record(monkeypatch, target_file_name, destination):
    """Simulate SIGKILL by copying the run directory to `destination` once `target_file_name` has a record."""
    open_appender = RunDirectory.open_appender

    @contextmanager
    def append_and_copy(directory, file_name):
        def add_and_copy(record):
            add(record)
            if file_name == target_file_name and not Path(destination).exists():
                shutil.copytree(directory.path, destination)

        with open_appender(directory, file_name) as add:
            yield add_and_copy

    monkeypatch.setattr(RunDirectory, "open_appender", append_and_copy)


def test_resume_after_kill_checks_reward_inputs_but_not_reward_state(evaluation, monkeypatch):
    def make_reward(weight):
        def reward(reply):
            with Path("calls.txt").open("a") as file:
                file.write("call\n")
            return weight * int(Path("value.txt").read_text())

        return reward

    Path("calls.txt").touch()
    Path("value.txt").write_text("1")
    copy_after_first_record(monkeypatch, "episodes.jsonl", "killed")
    rollforge.evaluate(**evaluation | {"env": make_reward(1)})
    evaluation["out"] = "killed"
    with pytest.raises(InputError, match=r"reward\.weight, which your code uses, has changed"):
        rollforge.evaluate(**evaluation | {"env": make_reward(2)})
    Path("value.txt").write_text("2")
    with pytest.raises(InputError, match=r"value\.txt, which your code uses, has changed"):
        rollforge.evaluate(**evaluation | {"env": make_reward(1)})
    Path("value.txt").write_text("1")
    assert rollforge.evaluate(**evaluation | {"env": make_reward(1)})["episodes"] == 2


def test_data_file_edited_during_training_is_not_treated_as_reward_state(job, monkeypatch, capsys):
    create_checkpoint = RunDirectory.create_checkpoint

    def edit_file_at_checkpoint(*arguments):
        Path("value.txt").write_text("2")
        return create_checkpoint(*arguments)

    job |= {"env": "from_file.py:reward", "out": None, "steps": 1}
    Path("from_file.py").write_text(FILE_REWARD.format(path="Path('value.txt')"))
    Path("value.txt").write_text("1")
    monkeypatch.setattr(RunDirectory, "create_checkpoint", edit_file_at_checkpoint)
    first = rollforge.train(**job)
    assert (first["last_reward"], rollforge.train(**job)["last_reward"]) == (1, 2)
    assert rollforge.train(**job | {"out": first["out"]})["last_reward"] == 1
    assert "value.txt changed while" in capsys.readouterr().err


def test_changed_data_file_starts_new_training_run(job):
    job |= {"env": "from_file.py:reward", "out": None, "steps": 1}
    Path("from_file.py").write_text(FILE_REWARD.format(path="Path('value.txt')"))
    for score in (1, 2):
        Path("value.txt").write_text(str(score))
        assert rollforge.train(**job)["last_reward"] == score


def test_run_used_as_model_supplies_its_prompt_settings(job, evaluation):
    template = "{{ tone }}{% for m in messages %}<|{{ m.role }}|>{{ m.content }}<|end|>{% endfor %}<|assistant|>"
    rollforge.train(
        **job | PROMPTS | {"steps": 1, "chat_template": template, "eval_tasks": "tasks.jsonl", "eval_every": 1}
    )
    (sequence,) = read_lines("run/eval_episodes.jsonl")[0]["sequences"]
    expected_ids = sequence["token_ids"][: sequence["trained"].index(1)]
    for model in ("run", "run/model", "run/best"):
        out = rollforge.evaluate(**evaluation | {"model": model, "limit": 1})["out"]
        (episode,) = read_lines(f"{out}/episodes.jsonl")
        assert episode["sequences"][0]["token_ids"][: episode["prompt_tokens"]] == expected_ids
    assert tokens.run_command("tasks.jsonl", 1, model="run")["rows"][0]["token_ids"] == expected_ids
    assert resolve_settings(ServeModelSettings, None, {"model": "run"}).system_prompt == "Be exact."

    overrides = {"model": "run", "limit": 1, "system_prompt": "", "prompt_template": "{prompt}!", "out": "cleared"}
    rollforge.evaluate(**evaluation | overrides)
    prompt = json.loads(Path("tasks.jsonl").read_text().splitlines()[0])["prompt"]
    assert read_lines("cleared/episodes.jsonl")[0]["messages"][:-1] == [{"role": "user", "content": f"{prompt}!"}]
