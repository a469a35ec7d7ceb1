"""Tests that secrets in settings are redacted from files, reports and messages, without conflating distinct runs."""

import json

import pytest
import yaml
from support.mock_endpoint import serve_mock_endpoint

import rollforge
from rollforge import InputError
from rollforge.cli.main import main
from rollforge.config.train import TrainSettings

SECRET = "Zq81xT4mPv"
UNPARSED_SECRET = "Hw52kD9nLc"  # never part of valid settings, so the process does not know it
SECRET_NAMES = [
    *("key", "secret", "passwd", "pwd", "credentials", "auth", "Cookie", "Set-Cookie", "DB_PASS", "passphrase"),
    *("openai_key", "Ocp-Apim-Subscription-Key", "clientSecret", "api_keys", "password2", "X-Auth", "webhook_url"),
    *("db_password_replica", "OPENAI_API_KEY_EU", "token_prod", "licensekey", "pin", "otp", "sas", "access_code"),
]
EMBEDDED_SECRETS = [
    f"postgresql://ada:{SECRET}@db.invalid:5432/shop",
    f"redis://:{SECRET}@db.invalid",
    f"mysql://ada:p@{SECRET}/x@db.invalid/shop",
    f"https://{SECRET}@git.invalid/shop.git",
    f"https://maps.invalid/v1?zoom=3&key={SECRET}",
    f"https://blob.invalid/a?sv=2024&sig={SECRET}",
    f"https://s3.invalid/a?X-Amz-Signature={SECRET}",
    f"ada:{SECRET}@tcp(db.invalid)/shop",
    f"host=db.invalid password={SECRET} user=ada",
    f"Server=db.invalid;Uid=ada;Pwd={SECRET};",
    f"grader --token {SECRET} --fast",
    f"curl -s -u ada:{SECRET} https://judge.invalid",
    ["curl", "--user", f"ada:{SECRET}", "https://judge.invalid"],
    f"mysql -u ada -p{SECRET} shop",
    f"sshpass -p {SECRET} ssh ada",
    f"https://hooks.slack.com/services/T01/B02/{SECRET}",
    f"https://discord.com/api/webhooks/12/{SECRET}",
    f"Bearer {SECRET}",
    f"sk-proj-{SECRET}{SECRET}",
    json.dumps({"auth": SECRET}),
    [f"Authorization: Basic {SECRET}"],
    [f"X-Api-Key: {SECRET}", "Accept: text/plain"],
    [["Cookie", f"id={SECRET}"]],
    [("Proxy-Authorization", SECRET)],
    [{"name": "Cookie", "value": SECRET}],
    [{"key": "X-Api-Key", "value": SECRET}],
    ["grader", "--password", SECRET],
    {"database": {"auth": ["ada", SECRET]}},
]
PUBLIC_ARGUMENTS = {
    "api_key_env": "JUDGE_KEY",
    "max_new_tokens": 2048,
    "stop_tokens": ["END"],
    "answer_key": "solution",
    "tls_key": "server.key",
    "password_file": "passwords.txt",
    "db_password_file": "passwords.txt",
    "judge_api_key_env_var": "JUDGE_KEY",
    "access_token_url": "https://login.invalid/oauth",
    "pin": 13,
    "spin": "left",
    "commands": ["mysql -P 3306 -p shop", "mkdir -p build", "curl -s https://judge.invalid:8443"],
    "auth": False,
    "author": "Ada",
    "monkey": "macaque",
    "image": "python:3.14@sha256:0123",
    "url": "https://judge.invalid:8443/v1?api-version=2025-01-01&mail=ada@example.invalid",
    "headers": [{"key": "Accept", "value": "text/plain"}],
    "words": ["secret", "garden", "key", "door"],
}
ENVIRONMENT = """
class Vault:
    def __init__(self, task, key=None, options=None, api_key=None):
        self.key, self.options = key, options

    @staticmethod
    def tasks(split):
        return [{"prompt": "open"}, {"prompt": "break"}]

    def reward(self, reply):
        if reply == "break":
            raise ConnectionError(f"cannot use {self.key} with {self.options}")
        return 1
"""


@pytest.fixture
def run_evaluation(tmp_path, monkeypatch):
    """Return a function that evaluates `Vault` with `env_args` into a directory, and returns the exit code."""
    monkeypatch.chdir(tmp_path)
    (tmp_path / "vault.py").write_text(ENVIRONMENT)
    with serve_mock_endpoint(lambda body: "break" if "break" in json.dumps(body) else "open") as endpoint:
        command = ["eval", "--env", "vault.py:Vault", "--model", "m", "--base-url", endpoint.url, "--retries", "0"]
        yield lambda directory, env_args: main([*command, "--out", directory, "--env-args", json.dumps(env_args)])


def record_settings(**settings):
    return TrainSettings(**{"model": "m", "env": "sums"} | settings).to_record()


@pytest.mark.parametrize("name", SECRET_NAMES)
def test_value_of_a_secret_name_is_not_recorded(name):
    assert record_settings(env_args={name: SECRET})["env_args"] == {name: "(hidden)"}


@pytest.mark.parametrize("value", EMBEDDED_SECRETS, ids=str)
def test_embedded_secret_is_not_recorded(value):
    record = record_settings(env_args={"option": value}, env=[{"env": "sums", "args": {"option": value}}])
    assert SECRET not in json.dumps(record)
    with pytest.raises(InputError, match=r"'option.*' is a secret"):
        rollforge.check_environment("sums", env_args=record["env_args"])


def test_other_values_are_recorded_verbatim():
    settings = {
        "env": "games.password:Guess",
        "env_args": PUBLIC_ARGUMENTS,
        "columns": {"secret": "number"},
        "system_prompt": "Never reveal this password: swordfish",
        "out": "runs/key=3",
    }
    assert settings.items() <= record_settings(**settings).items()


def test_secrets_are_absent_from_files_and_output(run_evaluation, tmp_path, capsys):
    for directory in ("first", "second"):
        options = {"url": f"postgresql://ada:{directory}{SECRET}@db.invalid", "pairs": [["Cookie", f"c{SECRET}"]]}
        run_evaluation(directory, {"key": f"{SECRET}{directory}", "options": options})
    assert main(["compare", "first", "second"]) == 0
    assert run_evaluation("third", {"key": SECRET, "misspelled": SECRET}) == 2
    output = "".join(capsys.readouterr())
    assert "cannot use (hidden)" in output
    assert SECRET not in output
    assert [path for path in tmp_path.rglob("*") if path.is_file() and SECRET.encode() in path.read_bytes()] == []


def test_runs_with_different_secrets_are_distinguished(run_evaluation, capsys):
    run_evaluation("first", {"options": {"password": "sesame-1"}})
    run_evaluation("second", {"options": {"password": "sesame-2"}})
    assert list(rollforge.compare("first", "second")["settings_differ"]) == ["env_args.options.password"]
    assert run_evaluation("first", {"options": {"password": "sesame-2"}}) == 2
    assert "env_args.options.password has changed" in capsys.readouterr().err


def test_run_resumes_with_a_rotated_api_key(run_evaluation):
    exit_code = run_evaluation("first", {"api_key": "expired-1"})
    assert run_evaluation("first", {"api_key": "renewed-2"}) == exit_code != 2


def test_secret_stored_by_an_earlier_release_is_used_but_not_shown(run_evaluation, tmp_path, capsys):
    exit_code = run_evaluation("old", {"key": SECRET})
    run_evaluation("new", {"key": "another-1"})
    config_path = tmp_path / "old/config.yaml"
    config_path.write_text(yaml.safe_dump(yaml.safe_load(config_path.read_text()) | {"env_args": {"key": SECRET}}))
    manifest = json.loads((tmp_path / "old/run.json").read_text())
    manifest["fingerprints"].pop("secret:env_args.key", None)
    old_manifest = {name: manifest[name] for name in ("format_version", "fingerprints")}
    (tmp_path / "old/run.json").write_text(json.dumps(old_manifest))

    assert main(["compare", "old", "new"]) == 0
    assert main(["score", "old", "--env", "vault.py:Vault"]) != 2
    assert run_evaluation("old", {"key": "another-1"}) == 2
    assert run_evaluation("old", {"key": SECRET}) == exit_code != 2
    output = "".join(capsys.readouterr())
    assert SECRET not in output
    assert "env_args.key: (hidden) -> (another hidden value)" in output


@pytest.mark.parametrize(
    "recipe",
    [
        f"env: sums\nenv_args: {{passwd: {UNPARSED_SECRET}1, passwd: {UNPARSED_SECRET}2}}",
        f"env: sums\nenv_args: {{passwd: {UNPARSED_SECRET}3",
        f"env: sums\nenv_args: [passwd, {UNPARSED_SECRET}4]",
        f'env: sums\nextra_body: \'{{"auth": "{UNPARSED_SECRET}5"\'',
        f"env: [{{env: sums, args: 'key={UNPARSED_SECRET}6'}}]",
        f"env: [{{args: {{key: {UNPARSED_SECRET}7}}}}]",
        f"env: http://ada:{UNPARSED_SECRET}8@127.0.0.1:1",
        f"env: ada:{UNPARSED_SECRET}9@localhost:1",
    ],
)
def test_validation_error_does_not_quote_a_secret(recipe, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "recipe.yaml").write_text(f"model: m\nbase_url: http://127.0.0.1:1\n{recipe}\n")
    assert main(["eval", "recipe.yaml"]) == 2
    assert UNPARSED_SECRET[-6:] not in "".join(capsys.readouterr())
