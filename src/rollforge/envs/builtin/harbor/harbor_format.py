"""Converts the files of a Harbor task directory to a `TerminalTask`, and selects its sandbox provider."""

import os
import posixpath
import re
import stat
import sys
from collections.abc import Mapping
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path

from rollforge.envs.builtin.harbor.dockerfile import HostLayout, interpret_dockerfile, parse_instructions
from rollforge.envs.builtin.harbor.files import FileEntry, FileTree, compute_tree_digest, select_subtree
from rollforge.envs.builtin.harbor.task import (
    DEFAULT_WORKING_DIRECTORY,
    HOST_PROVIDER,
    SandboxSpec,
    TaskOptions,
    TerminalTask,
    find_container_provider,
)
from rollforge.envs.builtin.harbor.task_config import EnvironmentTable, NetworkMode, TaskConfig, parse_task_config
from rollforge.errors import InputError
from rollforge.utils.log import warn_once

_CANARY_HEADER = re.compile(r"\A([ \t]*(<!--.*canary.*-->|#.*canary.*)[ \t]*(\n|\Z))*([ \t]*\n)*", re.IGNORECASE)
_VARIABLE_REFERENCE = re.compile(r"\$\{([^}:]+)(?::-(.*))?\}")
_GENERIC_IMAGE = re.compile(r"(docker\.io/)?(library/)?(ubuntu|debian|python|alpine|bash)([:@].*)?")
_DOWNLOAD_COMMAND = re.compile(
    r"^[^#\n]*?\b(apt(-get)? .*\b(update|install)|pip3? install|uvx|npm (install|ci)"
    r"|(curl|wget|git clone) .*https://\S*)",
    re.MULTILINE,
)
_COMPOSE_FILES = ("docker-compose.yaml", "docker-compose.yml")
_SYSTEM_DIRECTORIES = {"", "bin", "dev", "etc", "lib", "lib64", "opt", "home", "proc", "sbin", "sys", "usr", "packages"}
_RESERVED_DIRECTORIES = {"tests", "solution", "harness", *Path(sys.base_prefix).parts[1:2]}


def load_harbor_task(tree: FileTree, directory: Path | None, options: TaskOptions) -> TerminalTask:
    """Return the task whose files are `tree`, read from `directory`. Raise InputError if it cannot be run exactly."""
    tree = _resolve_links(tree, directory)
    if "task.toml" not in tree:
        raise InputError("task.toml is missing.")
    config = parse_task_config(tree["task.toml"].read_bytes())
    instruction = _read_instruction(tree)
    agent_sandbox = _build_sandbox_spec(tree, directory, "environment", config.environment, options)
    verifier_table = config.verifier.environment or config.environment
    verifier_sandbox, tests = _build_verifier(tree, directory, config, agent_sandbox, options)
    verifier_sandbox = replace(
        verifier_sandbox,
        env=verifier_sandbox.env | _resolve_variables(config.verifier.env, options),
        network=_resolve_network(config.verifier.network_mode or verifier_table.network_mode, options),
    )
    network = _resolve_network(config.agent.network_mode or config.environment.network_mode, options)
    script = tests["test.sh"].read_text() if tests else ""
    if options.network is None and (match := _DOWNLOAD_COMMAND.search(script)):
        raise InputError(
            f"tests/test.sh runs `{match[1][:80]}`, but the sandbox has no network. Install the tests' dependencies in "
            "the image, or set 'network' in env_args: true to allow it, or false to run the tests regardless."
        )
    packages = list_host_packages(script, options) if not verifier_sandbox.has_image else ()
    solution = select_subtree(tree, "solution")
    if "solve.sh" in solution and b"\r" in solution["solve.sh"].read_bytes().partition(b"\n")[0]:
        raise InputError("solution/solve.sh has Windows line endings, which bash cannot run. Convert them to LF.")
    task = TerminalTask(
        instruction=instruction,
        digest=compute_tree_digest(tree),
        agent_sandbox=replace(agent_sandbox, network=network, packages=() if agent_sandbox.has_image else packages),
        verifier_sandbox=replace(verifier_sandbox, packages=packages),
        tests=tests,
        solution=solution,
        solution_env=_resolve_variables(config.solution.env, options),
        agent_timeout=config.agent.timeout_sec,
        verifier_timeout=config.verifier.timeout_sec,
        artifacts=["/logs/artifacts", *(artifact.source for artifact in config.artifacts), *options.artifacts],
        copies_workspace=not config.verifier.is_separate,
    )
    return replace(task, artifacts=[_validate_artifact(path, agent_sandbox) for path in task.artifacts])


def list_host_packages(test_script: str, options: TaskOptions) -> tuple[str, ...]:
    """Return the Python distributions to mount in a sandbox without an image: pytest, if `test_script` runs it."""
    if not re.search(r"^[^#\n]*\bpytest\b", test_script, re.MULTILINE):
        return options.packages
    if find_spec("pytest") is None:
        raise InputError("its tests run pytest from Rollforge's environment, which lacks it. Run: pip install pytest")
    return ("pytest", *options.packages)


def _read_instruction(tree: FileTree) -> str:
    if "instruction.md" not in tree:
        raise InputError("instruction.md is missing.")
    try:
        text = tree["instruction.md"].read_bytes().decode("utf-8-sig").replace("\r\n", "\n")
    except UnicodeDecodeError as error:
        raise InputError(f"instruction.md is not UTF-8: {error}") from None
    instruction = _CANARY_HEADER.sub("", text)
    if not instruction.strip() or "\0" in instruction:
        raise InputError("instruction.md is empty, or is not UTF-8 text.")
    return instruction


def _resolve_links(tree: FileTree, directory: Path | None) -> FileTree:
    """Replace each symbolic link outside `environment/` by its target, which must be a file of the task."""
    resolved_tree = dict(tree)
    for path, entry in tree.items():
        is_environment_file = path.startswith("environment/") and path != "environment/Dockerfile"
        if directory is None or not stat.S_ISLNK(entry.mode) or is_environment_file:
            continue
        target = (directory / path).resolve()
        if not target.is_relative_to(directory.resolve()) or not target.is_file():
            raise InputError(f"{path} is a symbolic link to {target}, which is not a file of the task.")
        resolved_tree[path] = FileEntry(target, target.stat().st_mode)
    return resolved_tree


def _build_verifier(
    tree: FileTree, directory: Path | None, config: TaskConfig, agent_sandbox: SandboxSpec, options: TaskOptions
) -> tuple[SandboxSpec, FileTree]:
    """Return the verifier's sandbox and the tests to upload, which are none if its image contains them."""
    tests = select_subtree(tree, "tests")
    table = config.verifier.environment
    if config.verifier.is_separate and ((table and table.docker_image) or "Dockerfile" in tests):
        table = table or config.environment.model_copy(update={"docker_image": None})
        return _build_sandbox_spec(tree, directory, "tests", table, options), {}
    if "test.sh" not in tests:
        raise InputError("tests/test.sh is missing.")
    script = tests["test.sh"].read_bytes()
    if not script.strip():
        raise InputError("tests/test.sh is empty.")
    if b"\r\n" in script:
        raise InputError("tests/test.sh has Windows line endings, which bash cannot run. Convert them to LF.")
    if table is None:
        return agent_sandbox, tests
    table = table.model_copy(update={"docker_image": config.environment.docker_image})
    return _build_sandbox_spec(tree, directory, "environment", table, options), tests


def _build_sandbox_spec(
    tree: FileTree, directory: Path | None, context_name: str, table: EnvironmentTable, options: TaskOptions
) -> SandboxSpec:
    """Return the sandbox that `table` and the task's subdirectory `context_name` define."""
    context = select_subtree(tree, context_name)
    if any(name in context for name in _COMPOSE_FILES):
        raise InputError(f"{context_name}/ has a Docker Compose file, but multi-container tasks are not supported.")
    has_dockerfile = "Dockerfile" in context
    if has_dockerfile and "ENTRYPOINT" in dict(parse_instructions(context["Dockerfile"].read_text())):
        raise InputError(f"{context_name}/Dockerfile has an ENTRYPOINT, but background services are not supported.")
    limits = {"max_memory_bytes": table.memory_mb, "max_disk_bytes": table.storage_mb}
    needs_image = bool(has_dockerfile or table.docker_image)
    spec = SandboxSpec(
        provider=(needs_image and (options.provider or find_container_provider())) or HOST_PROVIDER,
        working_directory=table.workdir and posixpath.normpath(table.workdir),
        files={} if has_dockerfile or context_name == "tests" else context,
        env=_resolve_variables(table.env, options),
        limits={name: megabytes << 20 for name, megabytes in limits.items() if megabytes},
    )
    if spec.provider != HOST_PROVIDER:
        if table.docker_image:
            return replace(spec, image=table.docker_image)
        assert directory
        return replace(spec, dockerfile=directory / context_name / "Dockerfile")
    try:
        if context_name == "tests":
            raise InputError("its verifier has an image of its own")
        layout = interpret_dockerfile(context) if has_dockerfile else HostLayout()
        return _replace_image_with_host(spec, layout, table.docker_image or layout.base_image, options)
    except InputError as error:
        reason = "env_args selects bubblewrap" if options.provider else "neither Podman nor a Docker daemon was found"
        hint = f", and {reason}" if needs_image else ". Give it a Dockerfile"
        raise InputError(f"it needs a container, since {error}{hint}.") from None


def _replace_image_with_host(
    spec: SandboxSpec, layout: HostLayout, image: str | None, options: TaskOptions
) -> SandboxSpec:
    """Return `spec` with `layout` on the host's system files. Raise InputError if those cannot replace `image`."""
    if image and options.provider != HOST_PROVIDER and not _GENERIC_IMAGE.fullmatch(image):
        raise InputError(f"it uses the image {image}")
    working_directory = spec.working_directory or layout.working_directory or DEFAULT_WORKING_DIRECTORY
    for path, entry in {working_directory: None, **layout.files}.items():
        is_top_level_file = entry is not None and path.count("/") == 1 and not stat.S_ISDIR(entry.mode)
        if is_top_level_file or not _is_writable_on_host(path):
            raise InputError(f"it writes to {path}")
    if image and options.provider != HOST_PROVIDER:
        warn_once(
            f"Tasks that use the image {image} RUN WITHOUT IT, on this machine's programs and Python, since neither "
            "Podman nor a Docker daemon was found. Verify them with `rollforge env check`. To accept this, give "
            """--env-args '{"provider": "bubblewrap"}'."""
        )
    files = {**spec.files, **layout.files}
    return replace(spec, working_directory=working_directory, files=files, env=layout.env | spec.env)


def _is_writable_on_host(path: str) -> bool:
    return path.startswith("/") and path.split("/")[1] not in _SYSTEM_DIRECTORIES | _RESERVED_DIRECTORIES


def _validate_artifact(path: str, spec: SandboxSpec) -> str:
    """Return the normalized absolute form of the artifact `path`."""
    normalized = posixpath.normpath(posixpath.join(spec.working_directory or "", path))
    if not re.match(r"/[^/]", normalized) or re.match(r"/(tests|harness|logs$|logs/verifier)(/|$)", normalized):
        raise InputError(f"the artifact '{path}' should be an absolute path outside /tests and /logs/verifier.")
    if not spec.has_image and not _is_writable_on_host(normalized):
        raise InputError(f"it needs a container, since the artifact {path} is in a system directory.")
    return normalized


def _resolve_network(mode: NetworkMode, options: TaskOptions) -> bool:
    """Return whether a phase with the network policy `mode` has network access."""
    if mode != "no-network" and options.network is None:
        warn_once(
            "Some tasks permit network access, but run without it. Set 'network' in env_args to true or false, or "
            'network_mode = "no-network" under [environment] in task.toml.'
        )
    if mode == "allowlist" and options.network:
        raise InputError("its network_mode is 'allowlist', which cannot be enforced. Set 'network' to false.")
    return mode == "public" and bool(options.network)


def _resolve_variables(variables: Mapping[str, str], options: TaskOptions) -> dict[str, str]:
    """Expand the values `${NAME}` and `${NAME:-default}`. Only the host variables in `pass_env` are readable."""
    resolved = dict(variables)
    for name, value in variables.items():
        if not (match := _VARIABLE_REFERENCE.fullmatch(value)):
            continue
        if match[1] in options.pass_env and match[1] in os.environ:
            resolved[name] = os.environ[match[1]]
        elif match[2] is not None:
            resolved[name] = match[2]
        else:
            raise InputError(f"task.toml reads the variable {match[1]}. Set it, and list it in env_args' 'pass_env'.")
    return resolved
