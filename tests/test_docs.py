"""Run each documentation page's commands and snippets in order, in one directory, with a tiny model and one step.

Servers and Ray are real, listen on loopback, and run until the page's next section. Third-party endpoints are mocked.
Commands that need vLLM or NeMo Gym are only parsed; `make test-vllm` and `make test-peers` run those.
"""

import inspect
import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
import urllib.request
import zipfile
from contextlib import ExitStack, suppress
from pathlib import Path
from string import Template

import pytest
from ruamel.yaml import YAML
from support.language_jobs import make_dataset_rows, write_rows
from support.mock_endpoint import serve_mock_endpoint
from support.offline_datasets import RECORDED_DIRECTORY
from support.servers import wait_until

import rollforge
from rollforge.cli.flags import reject_unknown_arguments
from rollforge.cli.main import main
from rollforge.cli.parser import build_parser
from rollforge.cli.reference import build_settings_reference
from rollforge.cluster.placement import Node
from rollforge.cluster.ray_session import open_ray_session
from rollforge.recipes.loader import BUILTIN_RECIPES_DIRECTORY

ROOT = Path(__file__).parents[1]
PACKAGE = ROOT / "src/rollforge"
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
PAGES_TESTED_ELSEWHERE = {"other-trainers.md", "topologies.md"}  # in tests/serve/test_topologies.py
EXTERNAL_SERVER_PATTERN = re.compile(r"--sampler vllm|--env http\S+ .*--serve-port")
CONTROL_COMMAND_PATTERN = re.compile(r"logs/|rllib-out|runs/pump")
# The groups are the file name in an optional caption, the language and the code.
CODE_BLOCK_PATTERN = re.compile(r"(?:^`([\w.]+)`[^\n]*:\n\n)?^```(\w*)\n(.*?)^```", re.S | re.M)
CHAT_REQUEST_BODY = json.dumps({"messages": [{"role": "user", "content": "Hello."}], "max_tokens": 2}).encode()
AGENT_SCRIPT = f"""#!{sys.executable}
import sys, urllib.request
print(urllib.request.urlopen(sys.argv[2] + "/chat/completions", {CHAT_REQUEST_BODY!r}).read())
"""


@pytest.fixture
def example_files(job, monkeypatch):
    """Create the files, programs and environment variables that the pages refer to."""
    monkeypatch.setattr("rollforge.offline_rl.evaluation.fqe._MAX_UPDATES", 50)
    shutil.copytree(job["model"], "tiny")
    write_rows("chats.jsonl", make_dataset_rows("sft", 30))
    for name in ("prompts.jsonl", "sums.jsonl"):
        shutil.copy("tasks.jsonl", name)
    for name in ("tasks.csv", "problems.csv"):
        Path(name).write_text("prompt,answer\n" + "".join(f"What is {n} and 1?,{n + 1}\n" for n in range(10)))
    Path("quiz.csv").write_text("question,A,B,answer\nIs it?,yes,no,A\n")
    Path("reward.py").write_text("def reward(reply, task):\n    return len(reply)\n")
    Path("recipe.yaml").write_text("env: sums")
    Path("gym").mkdir()
    request = {"input": [{"role": "user", "content": "Is it?\nA: yes\nB: no"}]}
    write_rows(
        "gym/mcqa.jsonl",
        [{"responses_create_params": request, "options": [{"A": "yes"}, {"B": "no"}], "expected_answer": "A"}],
    )
    with zipfile.ZipFile(RECORDED_DIRECTORY / "rllib_old_json_fragments_pendulum.zip") as archive:
        archive.extractall("rllib-out")
    rollforge.convert_data("rllib-out", out="pendulum-v0", env="gymnasium:Pendulum-v1")
    for name in ("logs", "other-logs"):
        shutil.copytree("pendulum-v0", name)
    Path("my-agent").write_text(AGENT_SCRIPT)
    Path("my-agent").chmod(0o755)
    monkeypatch.setenv("PATH", str(Path.cwd()), prepend=os.pathsep)
    monkeypatch.setenv("MY_KEY", "a-key")
    monkeypatch.setenv("no_proxy", "*")


def find_consecutive_free_ports():
    """Return two consecutive ports that are free on loopback."""
    while True:
        with suppress(OSError, OverflowError), socket.create_server(("127.0.0.1", 0)) as first_socket:
            port = first_socket.getsockname()[1]
            socket.create_server(("127.0.0.1", port + 1)).close()
            return port, port + 1


class PageRunner:
    """Executes a page's code blocks, and registers the servers that they start on `exit_stack`."""

    def __init__(self, exit_stack):
        self.exit_stack = exit_stack
        self.ports = find_consecutive_free_ports()
        self.shell_variables = {}
        self.python_globals = {"__name__": "__main__", "observation": [1.0, 0.0, 0.0]}

    def run_block(self, file_name, language, code):
        """Write `code` to `file_name` if the block has one, and otherwise execute it according to `language`."""
        code = re.sub(r"HuggingFaceTB/[\w-]+", "tiny", code)
        code = re.sub(r"\b800([01])\b", lambda match: str(self.ports[int(match[1])]), code)
        if file_name:
            Path(file_name).write_text(code)
        elif language == "python":
            self.run_python(code)
        elif language == "yaml" and "policy_model" not in YAML(typ="safe").load(code):  # a key of NeMo Gym's config
            Path("recipe.yaml").write_text(code)
            self.run_command(["train", "recipe.yaml"])
        elif language == "csv":
            Path("table.csv").write_text(code)
            self.run_command(["data", "inspect", "table.csv"])
        elif language == "sh":
            self.run_shell(code)

    def run_shell(self, script):
        """Run the variable assignments and `rollforge` commands in `script`, and skip every other line."""
        for line in script.replace("\\\n", "").splitlines():
            arguments = shlex.split(Template(line).safe_substitute(self.shell_variables), comments=True)
            if len(arguments) == 1 and "=" in arguments[0]:
                name, value = arguments[0].split("=", 1)
                self.shell_variables[name] = value
            elif arguments and arguments[0].endswith("rollforge"):
                self.run_command(arguments[1:])

    def run_python(self, code):
        """Execute `code`, and run one episode of each environment that it defines."""
        if "os.execv" in code:
            self.start_server(["-c", code.replace("/path/to/.venv/bin", str(Path(sys.executable).parent))])
            return
        if '"runs/reward_model"' in code:
            rollforge.train(algo="reward_model", model="tiny", data=make_dataset_rows("dpo", 2), steps=1)
        previous_globals = dict(self.python_globals)
        exec(code, self.python_globals)
        for name, value in list(self.python_globals.items()):
            is_environment = name == "reward" or (inspect.isclass(value) and hasattr(value, "reward"))
            if is_environment and value is not previous_globals.get(name):
                tasks = None if hasattr(value, "tasks") else "tasks.jsonl"
                summary = rollforge.evaluate(env=value, model="tiny", tasks=tasks, limit=1, max_new_tokens=2)
                assert (summary["episodes"], summary["failed"]) == (1, 0)

    def run_command(self, arguments):
        """Run `rollforge` with `arguments`, adapted to the test's resources, and assert that it succeeds."""
        parser = build_parser()
        reject_unknown_arguments(parser, parser.parse_known_args(arguments)[1])
        if EXTERNAL_SERVER_PATTERN.search(" ".join(arguments)):
            return
        if "--base-url" in arguments:
            endpoint = self.exit_stack.enter_context(serve_mock_endpoint(lambda _: "2"))
            arguments = [*arguments, "--base-url", endpoint.url]
        if "--learners" in arguments or arguments[0] == "sweep":  # their processes start slowly, and have other tests
            arguments = [*arguments, "--dry-run"]
        if "--cluster" in arguments:  # an existing Ray connection takes precedence over the address
            self.exit_stack.enter_context(open_ray_session(None, Node("127.0.0.1", 4, 0)))
            arguments = [*arguments, "--cluster", "127.0.0.1:1"]
        command = arguments[0]
        if command == "view":
            rollforge.train("quickstart", model="tiny", steps=1, eval_tasks="tasks.jsonl")
        if command == "serve" or (command == "view" and "--export" not in arguments):
            self.start_server(["-m", "rollforge", *arguments, "--port", str(self.ports[0])])
        else:
            assert main(arguments + build_size_overrides(arguments)) == 0, arguments

    def start_server(self, python_arguments):
        """Start a server process, and assert that it responds at the URL that it prints."""
        log_path = Path("server.log")
        with log_path.open("w") as log_file:
            process = subprocess.Popen([sys.executable, *python_arguments], stderr=log_file)
        self.exit_stack.enter_context(process)
        self.exit_stack.callback(process.terminate)
        url_pattern = re.compile(rf"http://127\.0\.0\.1:{self.ports[0]}[^\s,]*")
        wait_until(lambda: process.poll() is not None or url_pattern.search(log_path.read_text()), seconds=120)
        assert process.poll() is None, log_path.read_text()
        url = url_pattern.search(log_path.read_text())[0]
        if url.endswith("/v1"):
            request = urllib.request.Request(f"{url}/chat/completions", CHAT_REQUEST_BODY)
        else:
            request = urllib.request.Request(url)
        with urllib.request.urlopen(request, timeout=60) as response:
            assert response.status == 200


def build_size_overrides(arguments):
    """Return flags that override those in `arguments`, so that the command runs quickly and without the Hub."""
    command = arguments[0]
    if command not in ("train", "sweep", "eval"):
        return []
    overrides = ["--samples", "2"] if command == "eval" else ["--steps", "1"]
    if "--online-steps" in arguments:
        overrides += ["--online-steps", "2", "--eval-samples", "1", "--steps", str(int("--data" in arguments))]
    if not CONTROL_COMMAND_PATTERN.search(" ".join(arguments)):
        overrides += ["--max-new-tokens", "2"]
        if "--model" not in arguments:
            overrides += ["--model", "tiny"]
    if command == "eval" and (BUILTIN_RECIPES_DIRECTORY / "eval" / f"{arguments[1]}.yaml").exists():
        overrides += ["--tasks", "problems.csv"]  # replaces the recipe's Hub data set
    return overrides


def extract_inline_code(page):
    """Return the inline code spans of `page`, excluding fenced code blocks."""
    return re.findall(r"`([^`]+)`", re.sub(r"```.*?```", "", page.read_text(), flags=re.S))


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if "```" in page.read_text() and page.name not in PAGES_TESTED_ELSEWHERE],
    ids=lambda page: page.name,
)
@pytest.mark.usefixtures("fork_server")
def test_commands_and_snippets_run(example_files, page):
    with ExitStack() as exit_stack:
        runner = PageRunner(exit_stack)
        for section in re.split(r"^## ", page.read_text(), flags=re.M):
            for file_name, language, code in CODE_BLOCK_PATTERN.findall(section):
                runner.run_block(file_name, language, code)
            exit_stack.close()


def test_settings_reference_is_up_to_date():
    assert (ROOT / "docs/settings.md").read_text() == build_settings_reference(), "Run `make docs`."


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_flags_and_functions_exist(page):
    vllm_flags = {"--enable-mixed-moe-lora-format", "--logprobs-mode", "--no-enable-chunked-prefill"}
    setting_flags = set(re.findall(r"`(--[\w-]+)`", build_settings_reference()))
    valid_flags = {"--help", "--json", "--no-open", *setting_flags, *vllm_flags}
    spans = extract_inline_code(page)
    command_text = " ".join(span for span in spans if span.startswith(("--", "rollforge ")))
    assert set(re.findall(r"--[a-z][\w-]*", command_text)) - valid_flags == set()
    api_names = {match[1] for span in spans if (match := re.match(r"rollforge\.(\w+)(\(|$)", span))}
    entry_point_groups = {"environments", "sandbox_providers"}
    assert api_names - {*rollforge.__all__, *entry_point_groups} == set()


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_documented_source_paths_exist(page):
    """Resolve source paths against the package and the repository root.

    Pages also name the user's files, so only paths with a source prefix are checked, except in architecture.md.
    """
    source_prefixes = ("src/", "tests/", "benchmarks/", *(f"{entry.name}/" for entry in PACKAGE.iterdir()))
    paths = [span for span in extract_inline_code(page) if re.fullmatch(r"[\w./*-]+(\.py|\.js|/)", span)]
    source_paths = [path for path in paths if path.startswith(source_prefixes) or page.name == "architecture.md"]
    assert [path for path in source_paths if not [*PACKAGE.glob(path), *ROOT.glob(path)]] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_and_anchors_resolve(page):
    prose = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.S)
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
            assert anchor in anchors, path
