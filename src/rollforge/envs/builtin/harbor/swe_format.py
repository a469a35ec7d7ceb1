"""Converts a SWE row, with `FAIL_TO_PASS` and `PASS_TO_PASS`, to a `TerminalTask`, and parses its test log."""

import hashlib
import io
import os
import posixpath
import re
import shlex
import subprocess
from functools import lru_cache
from pathlib import Path

from rollforge.data.fields import get_first_field, has_value
from rollforge.data.literals import decode_cell
from rollforge.envs.builtin.harbor.files import (
    DIRECTORY,
    FileEntry,
    FileTree,
    compute_tree_digest,
    make_text_file,
    read_tree,
)
from rollforge.envs.builtin.harbor.harbor_format import list_host_packages
from rollforge.envs.builtin.harbor.task import (
    HOST_PROVIDER,
    SandboxSpec,
    TaskOptions,
    TerminalTask,
    find_container_provider,
)
from rollforge.errors import InputError
from rollforge.types import Row

IMAGE_FIELDS = ("docker_image", "image_name", "image")
_DEFAULT_WORKING_DIRECTORY = "/testbed"
_CONDA_SETUP = "if [ -d /opt/miniconda3/envs/testbed ]; then . /opt/miniconda3/bin/activate testbed; fi"
_PATCHED_PATH = re.compile(r"^(?:--- a|\+\+\+ b)/([^\t\r\n]+)", re.MULTILINE)
_COLOR_CODE = re.compile(r"\x1b\[[\d;]*m")
_PYTEST_STATUS = "(?P<status>PASSED|FAILED|ERROR|XFAIL)"
_RESULT_PATTERNS = (
    re.compile(rf"^{_PYTEST_STATUS} (?P<name>\S+::[^\s\[]+(\[.*?\](?= - |$))?)( .*)?$", re.MULTILINE),  # pytest -rA
    re.compile(rf"^(?P<name>\S+::.+?) {_PYTEST_STATUS}\b", re.MULTILINE),  # pytest -v
    re.compile(r"^(?P<name>.+?) \.\.\. (?P<status>ok|FAIL|ERROR|expected failure)$", re.MULTILINE),  # unittest -v
    re.compile(r"^(?P<status>FAIL|ERROR): (?P<name>.+)$", re.MULTILINE),  # unittest's summary
)
_PASSING_STATUSES = ("PASSED", "XFAIL", "ok", "expected failure")


def load_swe_task(row: Row, options: TaskOptions) -> TerminalTask:
    """Return the task of the SWE `row`. Raise InputError if a field is missing or invalid."""
    instruction = get_first_field(row, "problem_statement", "prompt")
    if not isinstance(instruction, str) or not instruction.strip():
        raise InputError("it has no 'problem_statement'.")
    failing_tests = _read_test_names(row, "FAIL_TO_PASS")
    if not failing_tests:
        raise InputError("its FAIL_TO_PASS is empty, so an empty attempt would solve it.")
    required_tests = failing_tests + _read_test_names(row, "PASS_TO_PASS")
    test_files = list(dict.fromkeys(name.partition("::")[0] for name in required_tests if "::" in name))
    test_command = _read_text(row, "test_command", "test_cmd")
    if not test_command and not all("::" in name for name in required_tests):
        raise InputError("it has no 'test_command', and its tests are not pytest node ids such as test_a.py::test_b.")
    test_command = test_command or f"python -m pytest -rA {shlex.join(test_files)}"
    test_patch = _read_text(row, "test_patch")
    tests = {"test.sh": make_text_file(f"#!/bin/bash\n{test_command}\n")}
    if test_patch:
        tests = _build_patch_files("test.sh", test_patch, test_command)
    patch = _read_text(row, "patch")
    solution = _build_patch_files("solve.sh", patch, "") if patch else {}
    spec = _build_sandbox_spec(row, test_command, options)
    definition = repr((spec.image, spec.working_directory, spec.setup_command, required_tests))
    definition += "".join(map(compute_tree_digest, (spec.files, tests, solution)))
    return TerminalTask(
        instruction=instruction,
        digest=hashlib.sha256(definition.encode()).hexdigest(),
        agent_sandbox=spec,
        verifier_sandbox=spec,
        tests=tests,
        solution=solution,
        verifier_timeout=1800,
        artifacts=options.artifacts,
        protected_paths=[".git", *test_files, *_PATCHED_PATH.findall(test_patch)],
        required_tests=required_tests,
        resets_git_history=True,
    )


def parse_test_log(log: str) -> dict[str, bool]:
    """Return whether each test in `log` passed and never failed, by each of its names."""
    text = _COLOR_CODE.sub("", log)
    results: dict[str, bool] = {}
    for pattern in _RESULT_PATTERNS:
        for match in pattern.finditer(text):
            # SWE-bench cuts a node id at its first space, and Python before 3.11 omits the method in parentheses.
            name = match["name"]
            aliases = {name, name.split()[0] if "::" in name else re.sub(r"^(\w+)( \(.*)\.\1\)$", r"\1\2)", name)}
            for alias in aliases:
                results[alias] = results.get(alias, True) and match["status"] in _PASSING_STATUSES
    return results


def _read_test_names(row: Row, field: str) -> list[str]:
    names = decode_cell(row[field]) if has_value(row.get(field)) else []
    if not isinstance(names, list | tuple) or not all(isinstance(name, str) for name in names):
        raise InputError(f"its {field} should be a list of test names, or the JSON text of one.")
    return [name.strip() for name in names]


def _read_text(row: Row, *fields: str) -> str:
    """Return the first non-empty one of `fields`, or "". Raise InputError if it is not text."""
    value = get_first_field(row, *fields)
    if has_value(value) and not isinstance(value, str):
        raise InputError(f"its {fields[0]} should be text, but is {value!r:.80}.")
    return value if isinstance(value, str) else ""


def _build_patch_files(script_name: str, patch: str, command: str) -> dict[str, FileEntry]:
    """Return `patch`, and a script that applies it and then runs `command`."""
    script = f'#!/bin/bash\ngit apply "$(dirname "$0")/change.patch" || exit\n{command}\n'
    return {script_name: make_text_file(script), "change.patch": make_text_file(patch.removesuffix("\n") + "\n")}


def _build_sandbox_spec(row: Row, test_command: str, options: TaskOptions) -> SandboxSpec:
    image = _read_text(row, *IMAGE_FIELDS)
    working_directory = posixpath.normpath(_read_text(row, "workdir") or _DEFAULT_WORKING_DIRECTORY)
    if not re.match(r"/[^/]", working_directory):
        raise InputError(f"its workdir should be an absolute path below /, but is {working_directory!r}.")
    files: FileTree = {}
    if image:
        provider = options.provider or find_container_provider()
        if provider in (None, HOST_PROVIDER):
            raise InputError(f"it needs Podman or a Docker daemon, since its repository is in the image {image}.")
    elif row.get("repo") and Path(row["repo"]).is_dir():
        provider = HOST_PROVIDER
        repository = Path(row["repo"]).resolve()
        files = _read_commit(repository, str(row["base_commit"])) if row.get("base_commit") else read_tree(repository)
    else:
        raise InputError(f"it needs a 'docker_image', or a 'repo' that is a local directory, not {row.get('repo')!r}.")
    return SandboxSpec(
        provider=str(provider),
        image=image or None,
        working_directory=working_directory,
        files=files,
        packages=() if image else list_host_packages(test_command, options),
        network=bool(options.network),
        setup_command=_read_text(row, "setup_command") or _CONDA_SETUP,
    )


@lru_cache(maxsize=16)
def _read_commit(repository: Path, commit: str) -> FileTree:
    """Return the files of `commit`, without the history, which may contain the solution."""
    if not re.fullmatch(r"[0-9a-f]{7,64}", commit):
        raise InputError(f"its base_commit should be a commit hash, but is {commit!r}.")
    # `git archive` would omit or rewrite the files that have the attributes export-ignore and export-subst.
    records = _run_git(repository, ["ls-tree", "-r", "-t", "-z", commit]).split(b"\0")[:-1]
    entries = [record.partition(b"\t") for record in records]
    object_ids = [header.split()[2] for header, _, _ in entries if b" blob " in header]
    blobs = io.BytesIO(_run_git(repository, ["cat-file", "--batch=%(objectsize)"], b"\n".join(object_ids)))
    tree = {}
    for header, _, path in entries:
        if b" blob " in header:
            if not (size := blobs.readline().strip()).isdigit():
                raise InputError(f"{repository} lacks the content of {os.fsdecode(path)} at {commit}.")
            content = blobs.read(int(size) + 1)[:-1]  # a newline follows it
            tree[os.fsdecode(path)] = FileEntry(content, int(header.split()[0], 8))
        elif not path.endswith(b"/"):  # in a subdirectory of a repository, the listing starts with "./"
            tree[os.fsdecode(path)] = DIRECTORY
    return tree


def _run_git(repository: Path, arguments: list[str], stdin: bytes = b"") -> bytes:
    """Return the output of git in `repository`. Raise InputError if it fails."""
    command = ["git", "-C", str(repository), *arguments]
    try:
        result = subprocess.run(command, input=stdin, capture_output=True, check=False)
    except FileNotFoundError:
        raise InputError("its base_commit needs the program git, which is not on PATH.") from None
    if result.returncode != 0:
        reason = result.stderr.decode(errors="replace").strip()
        raise InputError(f"git cannot read its base_commit in {repository}: {reason}")
    return result.stdout
