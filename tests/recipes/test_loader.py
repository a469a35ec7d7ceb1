"""Loading and validating recipes."""

from pathlib import Path

import pytest

from rollforge import InputError
from rollforge.config.evaluation import EvalSettings
from rollforge.config.train import TrainSettings
from rollforge.recipes.loader import BUILTIN_RECIPES_DIRECTORY, resolve_settings


def load_recipe_text(directory, text, **overrides):
    (directory / "recipe.yaml").write_bytes(text.encode())
    return resolve_settings(TrainSettings, directory / "recipe.yaml", {"model": "m"} | overrides)


@pytest.mark.parametrize("path", sorted(BUILTIN_RECIPES_DIRECTORY.glob("*/*.yaml")), ids=lambda path: path.stem)
def test_builtin_recipe_is_short_and_valid(path):
    assert len(path.read_text().splitlines()) < 20
    settings_class = {"train": TrainSettings, "eval": EvalSettings}[path.parent.name]
    assert resolve_settings(settings_class, path.stem, {"model": "m", "max_new_tokens": "3"}).max_new_tokens == 3


def test_recipe_accepts_bom_crlf_and_unnormalized_keys(tmp_path):
    text = "\ufeffenv: sums\r\nlr: 1e-5\r\nGroup-Size: '4'\r\nquiet: TRUE\r\nstop: no\r\nsystem_prompt: Réponds\r\n"
    settings = load_recipe_text(tmp_path, text)
    assert (settings.lr, settings.group_size, settings.quiet) == (1e-5, 4, True)
    assert (settings.stop, settings.system_prompt) == (["no"], "Réponds")


def test_yaml_scalars_are_coerced_to_setting_types(tmp_path):
    text = """
        env: sums
        out: 1.10
        stop: [007, 42, TRUE]
        system_prompt: 2024-03-15
        tasks: [{prompt: Agent?, answer: 007, level: 7}]
        lr: 0,001
        seed: 007
        Group Size: 4
        precision: Float32
    """
    settings = load_recipe_text(tmp_path, text, steps="1e3")
    assert (settings.out, settings.stop, settings.system_prompt) == ("1.10", ["007", "42", "TRUE"], "2024-03-15")
    assert settings.tasks == [{"prompt": "Agent?", "answer": "007", "level": 7}]
    assert (settings.lr, settings.seed, settings.group_size, settings.steps) == (0.001, 7, 4, 1000)
    assert settings.precision == "float32"


def test_relative_paths_resolve_against_recipe_directory(tmp_path):
    (tmp_path / "reward.py").touch()
    settings = load_recipe_text(tmp_path, "env: reward.py:reward\ntasks: elsewhere.jsonl")
    assert (Path(settings.env[0].env), settings.tasks) == (tmp_path / "reward.py:reward", "elsewhere.jsonl")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("stpes: 3", r"recipe.yaml: 'stpes' is not a setting. Did you mean 'steps'"),
        ("steps: 0", r"steps \(--steps\) is 0, but it should be greater than or equal to 1"),
        ("steps: true", "should be a number"),
        ("lr: .nan", "finite"),
        ("steps: 1,250", "no thousands separator"),
        ("prompt_template: {question}", "needs quotes"),
        ("env_args:\n\tsize: 3", "line 2: not valid YAML .*Indent with spaces"),
        ("env_args: '" + "[" * 5000 + "'", "nested deeper"),
        ("env_args: '" + '{"a":' * 99 + "1" + "}" * 99 + "'", "nested deeper"),
        ("stop: !!bool maybe", "not valid YAML"),
        ("env_args: {api-key: (hidden)}", "'api-key' is a secret"),
        ("tasks: (list given in Python)", "tasks was given in Python"),
        ("columns: prompt=Question", "should be a JSON object"),
        ("group_size: 1", "at least 2"),
        ("temperature: 0", "greater than 0"),
        ("eval_tasks: a.jsonl\neval_fraction: 0.1", "not both"),
        ("steps: 1\nsteps: 2", "duplicate key"),
        ("steps: [", "not valid YAML"),
        ("stop: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("a: &a [1]\nb: *a", "alias"),
        ("stop: " + "[" * 5000, "nested deeper"),
        ("#" * (2 << 20), "larger than the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_invalid_recipe_raises_input_error(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        load_recipe_text(tmp_path, text + "\nenv: sums").resolve_for_algorithm("grpo")


def test_secret_names_are_redacted_in_any_spelling():
    secrets = ["api-key", "HF-Token", "x-api-key", "secret_key", "github_token", "aws_secret_access_key", "authToken"]
    public_arguments = {"eos_token": "</s>", "sep_token": "[SEP]", "cost_per_token": 0.1, "max_tokens": 3, "secret": 7}
    settings = TrainSettings(model="m", env="sums", env_args=dict.fromkeys(secrets, "s3") | public_arguments)
    assert settings.to_record()["env_args"] == dict.fromkeys(secrets, "(hidden)") | public_arguments
