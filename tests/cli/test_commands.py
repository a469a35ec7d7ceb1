"""The command line's help, validation, exit codes and output."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from support.language_jobs import make_dataset_rows, write_rows
from support.tiny_models import REAL_MODEL, format_flags, make_byte_tokenizer, read_run_record

import rollforge
from rollforge.cli.main import main
from rollforge.config.train import TrainSettings

REPORT_IMPORTS_SCRIPT = """
import sys
from rollforge.cli.main import main
try:
    code = main(sys.argv[1:])
finally:
    print("heavy:", sorted({"torch", "transformers"} & set(sys.modules)))
sys.exit(code)
"""


def run_in_subprocess(*arguments, script=("-m", "rollforge")):
    return subprocess.run([sys.executable, *script, *arguments], capture_output=True, text=True, check=False)


def test_help_lists_every_setting_without_importing_torch():
    result = run_in_subprocess("train", "--help", script=("-c", REPORT_IMPORTS_SCRIPT))
    assert result.returncode == 0
    assert all("--" + name.replace("_", "-") in result.stdout for name in TrainSettings.model_fields)
    assert "heavy: []" in result.stdout


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"stpes": 3}, "Did you mean '--steps'"),
        ({"steps": "many"}, "valid integer"),
        ({"algo": "gpro"}, "Did you mean 'grpo'"),
        ({"tasks": "task.jsonl"}, "Did you mean 'tasks.jsonl'"),
        ({"tasks": "bad.jsonl"}, "bad.jsonl, line 2 has no 'prompt'"),
        ({"eval_tasks": "bad.jsonl"}, "bad.jsonl, line 2"),
        ({"env": "rewards.py"}, "Did you mean 'rewards.py:letters'"),
        ({"env": "rewards.py:varid"}, "Did you mean 'varied'"),
        ({"env": "bad.py:reward"}, "bad.py, line 2: ModuleNotFoundError"),
        ({"env": "os:getcwd"}, "Write it as getcwd(reply, task)"),
        ({"model": "./nowhere"}, "not a directory"),
        ({"chat_template_kwargs": "{oops"}, "chat_template_kwargs"),
        ({"out": "tasks.jsonl"}, "cannot be used as a run directory"),
    ],
)
def test_invalid_input_exits_2_with_one_line_before_importing_torch(job, change, message):
    Path("bad.jsonl").write_text('{"prompt": "a"}\n{"topic": "b"}\n')
    Path("bad.py").write_text("import os\nimport not_installed\n")
    result = run_in_subprocess("train", *format_flags(job | change), script=("-c", REPORT_IMPORTS_SCRIPT))
    assert (result.returncode, result.stdout) == (2, "heavy: []\n")
    assert message in result.stderr
    assert len(result.stderr.splitlines()) == 1
    assert not Path("run").exists()


def test_cli_run_matches_python_api_and_prints_only_json(job):
    Path("noisy.py").write_text(
        "import os\nimport rewards\nprint('loading')\n"
        "def varied(reply, task):\n    print('x'); os.write(1, b'y')\n    return rewards.varied(reply, task)\n"
    )
    Path("recipe.yaml").write_text(json.dumps(job | {"steps": 99}))
    result = run_in_subprocess("train", "recipe.yaml", "--steps", "4", "--env", "noisy.py:varied", "--json")
    assert result.returncode == 0, result.stderr
    assert json.loads(result.stdout) == json.loads(Path("run/summary.json").read_text())
    assert all(text in result.stderr for text in ("step 4/4", "reward", "tokens/s", "left", "Next"))
    rollforge.train(**job | {"out": "python"})
    assert read_run_record("python") == read_run_record("run")


@pytest.mark.parametrize(
    ("command_line", "message"),
    [
        ('train quickstart --algo-args {"margin":1}', "algo_args is for a custom objective"),
        ("train quickstart --beta 0.04", "The weight of the KL penalty is kl"),
        ("train quickstart --learning-rate 0.1", "Here that is lr"),
        ('eval --env sums --model m --extra-body {"top_p":0.9}', "need base_url"),
        ("eval --env sums --model m --api responses", "need base_url"),
        ("eval --env sums --model a --model b", "--model is given twice"),
        ("train quickstart --tasks a.csv --tasks b.csv", "--tasks is given twice"),
        ("train quickstart --data a.csv", "give the file as --tasks"),
    ],
)
def test_unused_setting_is_rejected(command_line, message, capsys):
    assert main(command_line.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("directory", ["runs", "trials"])
def test_misspelled_run_directory_suggests_closest_name(job, directory, capsys):
    Path(directory, "first").mkdir(parents=True)
    Path(directory, "first/run.json").touch()
    assert main(["eval", "--env", "sums", "--model", f"{directory}/frist"]) == 2
    assert "Did you mean 'first'?" in capsys.readouterr().err


def test_data_flag_accepts_multiple_paths(job, capsys):
    files = [write_rows(f"{seed}.jsonl", make_dataset_rows("sft", 2, seed)) for seed in range(3)]
    assert main(["train", "--algo", "sft", "--model", job["model"], "--data", *files, "--steps", "1"]) == 0
    assert "6 examples" in capsys.readouterr().err


def test_runtime_failure_exits_1(job, capsys):
    Path("broken.py").write_text("def reward(reply, task):\n    return 1 / 0\n")
    assert main(["train", *format_flags(job | {"env": "broken.py:reward"})]) == 1
    assert "return 1 / 0" in capsys.readouterr().err


def test_control_characters_in_tasks_are_escaped(job, capsys):
    Path("odd.jsonl").write_text(json.dumps({"prompt": "\x1b[2J[bold]x[/nope]", "answer": "1"}))
    assert main(["train", *format_flags(job | {"steps": 1, "eval_tasks": "odd.jsonl"})]) == 0
    assert main(["tokens", "odd.jsonl", "--model", "run"]) == 0
    out, err = capsys.readouterr()
    assert "\\x1b[2J[bold]x[/nope]" in err
    assert "\x1b" not in out + err


def test_tokens_returns_ids_and_loss_mask_for_every_row_format(job, capsys):
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]
    rows = [
        {"prompt": "a"},
        {"messages": chat},
        {"prompt": "a", "completion": "b"},
        {"prompt": "a", "chosen": "b", "rejected": "c"},
    ]
    Path("rows.json").write_text(json.dumps(rows))
    assert main(["tokens", "rows.json", "--model", job["model"], "--json"]) == 0
    output_rows = json.loads(capsys.readouterr().out)["rows"]
    encode = make_byte_tokenizer().encode
    prompt = encode("<|user|>a<|end|>\n<|assistant|>")
    completions = [[], *(encode(text + "<|end|>") for text in "bbbc")]
    assert [row["token_ids"] for row in output_rows] == [prompt + completion for completion in completions]
    assert [row["trained"] for row in output_rows] == [
        [0] * len(prompt) + [1] * len(completion) for completion in completions
    ]


def test_tokens_prints_loss_mask_and_template_pitfalls(job, capsys):
    Path("rows.jsonl").write_text('{"prompt": "2+2?", "completion": "4"}')
    assert main(["tokens", "rows.jsonl", "--model", REAL_MODEL]) == 0
    out = capsys.readouterr().out
    assert all(
        text in out for text in ("<|im_start|>[1]system[9690]", "<|im_end|>[2*]", "pad_is_eos", "default_system")
    )


def test_doctor_reports_versions_extras_and_device(capsys):
    import torch

    assert main(["doctor", "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert torch.__version__.startswith(report["versions"]["torch"])
    assert report["optional"] == dict.fromkeys(
        ["tensorboard", "wandb", "mlflow", "datasets", "reasoning-gym", "onnx", "ray", "mcp", "mini-swe-agent"], True
    )
    assert main(["doctor"]) == 0
    assert report["device"] in capsys.readouterr().out
