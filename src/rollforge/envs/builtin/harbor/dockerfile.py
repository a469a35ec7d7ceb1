"""Interprets the Dockerfiles that only copy files and set variables, so that they can run without an image."""

import fnmatch
import json
import posixpath
import re
import shlex
import stat
from dataclasses import dataclass, field

from rollforge.envs.builtin.harbor.files import DIRECTORY, FileEntry, FileTree, prefix_paths, select_subtree
from rollforge.errors import InputError

_METADATA_INSTRUCTIONS = ("LABEL", "MAINTAINER", "EXPOSE", "CMD")  # Harbor replaces CMD too


@dataclass
class HostLayout:
    """What a Dockerfile adds to its base image."""

    base_image: str | None = None
    working_directory: str | None = None
    files: dict[str, FileEntry] = field(default_factory=dict)  # by absolute path
    env: dict[str, str] = field(default_factory=dict)


def parse_instructions(text: str) -> list[tuple[str, str]]:
    """Return the (upper-case keyword, arguments) pairs of the Dockerfile `text`."""
    lines = [line for line in text.removeprefix("\ufeff").splitlines() if not re.match(r"\s*(#|$)", line)]
    joined_lines = re.sub(r"\\[ \t]*\n", "", "\n".join(lines)).splitlines()
    split_lines = [line.split(maxsplit=1) for line in joined_lines]
    return [(words[0].upper(), "".join(words[1:]).strip()) for words in split_lines]


def interpret_dockerfile(context: FileTree) -> HostLayout:
    """Return the layout of `context`'s Dockerfile. Raise InputError for an instruction that needs a real build."""
    if ".dockerignore" in context:
        raise InputError("it has a .dockerignore file")
    layout = HostLayout()
    for keyword, arguments in parse_instructions(context["Dockerfile"].read_text()):
        if keyword in _METADATA_INSTRUCTIONS:
            continue
        unsupported_error = InputError(f"its Dockerfile has `{keyword} {arguments[:80]}`")
        if "$" in arguments or "<<" in arguments or arguments.startswith("--"):
            raise unsupported_error
        try:
            words = json.loads(arguments) if arguments.startswith('["') else shlex.split(arguments)
        except ValueError:
            raise unsupported_error from None
        if keyword == "FROM" and words and layout.base_image is None:
            layout.base_image = words[0]
        elif keyword == "WORKDIR" and len(words) == 1:
            layout.working_directory = _resolve_path(layout, words[0])
            layout.files[layout.working_directory] = DIRECTORY
        elif keyword == "ENV" and words and all("=" in word for word in words):
            layout.env |= dict(word.split("=", 1) for word in words)
        elif keyword == "ENV" and len(words) == 2 and "=" not in words[0]:
            layout.env[words[0]] = words[1]
        elif keyword == "COPY" and len(words) >= 2:
            for source in words[:-1]:
                _copy_source(layout, context, source, words[-1])
        else:
            raise unsupported_error
    return layout


def _resolve_path(layout: HostLayout, path: str) -> str:
    return posixpath.normpath(posixpath.join(layout.working_directory or "/", path))


def _copy_source(layout: HostLayout, context: FileTree, pattern: str, destination: str) -> None:
    """Apply `COPY pattern destination` to `layout`."""
    target = _resolve_path(layout, destination)
    pattern = posixpath.normpath(f"/{pattern.lstrip('/')}")[1:]  # as in Docker, `..` cannot leave the context
    if not pattern:
        layout.files |= {target: DIRECTORY} | prefix_paths(context, target)
        return
    sources = [path for path in context if path.count("/") == pattern.count("/") and fnmatch.fnmatchcase(path, pattern)]
    if not sources:
        raise InputError(f"its Dockerfile copies '{pattern}', which is not in the build context")
    is_existing_directory = target in ("/", "/tmp") or layout.files.get(target) == DIRECTORY
    has_children = any(path.startswith(f"{target}/") for path in layout.files)
    is_directory = is_existing_directory or has_children or len(sources) > 1 or destination.endswith(("/", "."))
    for source in sources:
        entry = context[source]
        if stat.S_ISLNK(entry.mode):
            raise InputError(f"its Dockerfile copies the symbolic link '{source}'")
        if stat.S_ISDIR(entry.mode):
            layout.files |= {target: DIRECTORY} | prefix_paths(select_subtree(context, source), target)
        else:
            layout.files[posixpath.join(target, posixpath.basename(source)) if is_directory else target] = entry
