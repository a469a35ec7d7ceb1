"""The `env` subcommands, and the text output of `eval`, `score` and `compare`."""

import io
import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.mock_endpoint import serve_mock_endpoint

import rollforge
from rollforge.cli.main import main
from rollforge.envs.registry import BUILTIN_ENVIRONMENTS


def test_env_new_output_passes_pytest_check_and_play(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["env", "new", "word-game"]) == 0
    assert len(Path("word_game.py").read_text().splitlines()) <= 30
    assert subprocess.run([sys.executable, "-m", "pytest", "-q", "test_word_game.py"], check=False).returncode == 0
    assert main(["env", "new", "word_game"]) == 2
    assert main(["env", "check", "word_game.py:WordGame"]) == 0
    monkeypatch.setattr("sys.stdin", io.StringIO('/add {"amount": 3}\nDone\n'))
    assert main(["env", "play", "word_game.py:WordGame", "--task", "2"]) == 0
    assert all(text in capsys.readouterr().out for text in ["tool: 3\n> Reward: 1"])
    Path("word_game.py").write_text(Path("word_game.py").read_text().replace("== self.target", "<= self.target"))
    assert main(["env", "check", "word_game.py:WordGame"]) == 1


def test_env_list_describes_every_builtin_environment(capsys):
    assert main(["env", "list", "--json"]) == 0
    environments = json.loads(capsys.readouterr().out)["environments"]
    described_names = {environment["name"] for environment in environments if environment["description"]}
    assert described_names == set(BUILTIN_ENVIRONMENTS)


def test_eval_score_and_compare_print_text_summaries(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    with serve_mock_endpoint(lambda _: r"\boxed{A} 1200") as endpoint:
        assert (
            main(
                ["eval", "--env", "math", "--env", "mcqa", "--model", "m", "--base-url", endpoint.url, "--samples", "2"]
            )
            == 0
        )
    assert main(["score", "runs/eval-math+mcqa", "--env", "math", "--env", "mcqa", "--out", "again"]) == 0
    assert main(["compare", "runs/eval-math+mcqa", "again"]) == 0
    out = capsys.readouterr().out
    assert all(
        text in out
        for text in ("Mean reward 0.250 (95% interval", "mcqa:\n  Mean reward 0.500", "pass@2", "Difference +0.000")
    )


@pytest.mark.parametrize(
    ("source", "field"),
    [
        ("def grade(reply, task):\n    return 0", "city"),
        (
            "class grade:\n    def reward(self, reply): return 0\n    def examples(self): return {'rihgt': 'a'}",
            "answer",
        ),
    ],
)
def test_env_check_fails_without_a_correct_answer(source, field, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("grading.py").write_text(source)
    Path("tasks.csv").write_text(f"prompt,{field}\nCapital of Peru?,Lima\n")
    assert main(["env", "check", "grading.py:grade", "--tasks", "tasks.csv"]) == 1
    output = capsys.readouterr().out
    assert "No right answer was tried for 'grade'" in output
    assert "Passed" not in output


@pytest.mark.parametrize("fields", [{"ground_truth": "Lima"}, {"reward_model": {"ground_truth": "Lima"}}])
def test_env_check_reads_answer_from_aliased_field(fields):
    result = rollforge.check_environment(
        lambda reply, ground_truth: reply == ground_truth, tasks=[{"prompt": "Capital of Peru?"} | fields]
    )
    assert result["passed"]
    assert result["tasks"][0]["rewards"]["right"] == 1
