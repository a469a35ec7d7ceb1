"""Reads user-supplied text and YAML files, and writes files atomically."""

import copy
import io
import math
import os
import re
import shutil
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import IO, Any, Protocol

from ruamel.yaml import YAML, AliasEvent, CollectionEndEvent, CollectionStartEvent
from ruamel.yaml.constructor import SafeConstructor
from ruamel.yaml.error import MarkedYAMLError, YAMLError

from rollforge.errors import InputError, RollforgeError, suggest_closest_name

_MAX_SETTINGS_CHARACTERS = 1 << 20
_MAX_YAML_NODES = 50_000
MAX_ROW_CHARACTERS = 16 << 20
MAX_NESTING_DEPTH = 64
PARTIAL_SUFFIX = ".partial"
_BACKUP_SUFFIX = f".backup{PARTIAL_SUFFIX}"


class Readable(Protocol):
    """An object with the `open` method of a Path: a local file, or a file in an object store."""

    def open(self, *, encoding: str) -> IO[Any]: ...


@contextmanager
def open_text(path: Readable) -> Iterator[IO[str]]:
    """Open `path` as UTF-8 text, skipping a byte order mark. Raise InputError if it cannot be read or decoded."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text. Save it again as UTF-8 (in Excel, 'CSV UTF-8').") from error
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror or error}.") from error


def make_not_found_error(path: Path) -> InputError:
    """Return the error for a `path` that is not a file. It suggests the most similar name in the parent directory."""
    if path.is_dir():
        return InputError(f"{path} is a directory, not a file.")
    suggestion = suggest_closest_name(path.name, (sibling.name for sibling in path.parent.glob("*")))
    return InputError(f"{path} does not exist.{suggestion}")


def make_row_too_long_error(location: str, max_length: int = MAX_ROW_CHARACTERS, advice: str = "") -> InputError:
    """Return the error for a row at `location` that is longer than `max_length`, followed by `advice`."""
    return InputError(f"{location} is longer than the limit for a row, {max_length >> 20} MiB.{advice}")


def format_nesting_error() -> str:
    """Return the end of the error message for a value that is nested deeper than MAX_NESTING_DEPTH."""
    return f"nested deeper than the limit, {MAX_NESTING_DEPTH} levels."


def read_settings_text(path: Path) -> str:
    """Read a recipe or chat template as UTF-8. Raise InputError if it exceeds _MAX_SETTINGS_CHARACTERS."""
    with open_text(path) as file:
        text = file.read(_MAX_SETTINGS_CHARACTERS + 1)
    if len(text) > _MAX_SETTINGS_CHARACTERS:
        raise InputError(f"{path} is larger than the limit for settings, 1 MiB.")
    return text


def read_yaml(
    path: Path, scalars_as_strings: bool = False, *, allow_aliases: bool = False, has_boolean_words: bool = False
) -> Any:
    """Parse a YAML file. With `scalars_as_strings`, numbers, dates and booleans are loaded as strings.

    Raise InputError for invalid YAML, nesting deeper than MAX_NESTING_DEPTH, or an alias. With `allow_aliases`, an
    alias is rejected only if it is recursive, or expands the document beyond _MAX_YAML_NODES. With
    `has_boolean_words`, unquoted yes, no, on and off are booleans, as in YAML 1.1 and PyYAML.
    """
    text = read_settings_text(path)
    return copy.deepcopy(_parse_yaml(text, path, scalars_as_strings, allow_aliases, has_boolean_words))


@lru_cache(maxsize=4)  # a run reads its config.yaml several times, and the pure-Python parser is slow
def _parse_yaml(text: str, path: Path, scalars_as_strings: bool, allow_aliases: bool, has_boolean_words: bool) -> Any:
    try:
        depth = 0
        for event in YAML(typ="safe", pure=True).parse(text):
            if isinstance(event, CollectionStartEvent):
                depth += 1
            elif isinstance(event, CollectionEndEvent):
                depth -= 1
            if depth > MAX_NESTING_DEPTH:
                raise InputError(f"{path} is {format_nesting_error()}")
            # A few lines of aliases can expand to gigabytes.
            if isinstance(event, AliasEvent) and not allow_aliases:
                raise InputError(f"{path}, line {event.start_mark.line + 1}: replace the YAML alias with its value.")
        if allow_aliases and _count_expanded_nodes(YAML(typ="safe", pure=True).parse(text)) > _MAX_YAML_NODES:
            raise InputError(f"{path} has a recursive alias, or expands to more than {_MAX_YAML_NODES:,} values.")
        yaml = YAML(typ="safe", pure=True)
        yaml.Constructor = _StringScalarConstructor if scalars_as_strings else _LeadingZeroConstructor
        if has_boolean_words:
            yaml.Constructor = _BooleanWordConstructor
        return yaml.load(text)
    except MarkedYAMLError as error:  # its text quotes the line and the values, which may be secret
        cause = re.sub(r"(?s) with value .*|(?<= tag) .*|(?<= tag handle) .*", "", error.problem or "")
        raise InputError(
            f"{path}, line {error.problem_mark.line + 1}: not valid YAML ({cause}). Indent with spaces, "
            "put a space after each colon, and quote strings that contain ': ' or start with a symbol such as {."
        ) from None
    except (YAMLError, ValueError, TypeError, KeyError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from error


def _count_expanded_nodes(events: Iterable[Any]) -> float:
    """Return the number of nodes in the YAML `events` with aliases expanded. It is infinite for a recursive alias."""
    size_by_anchor: dict[str | None, float] = {}
    open_collections = []
    node_count = 0.0
    for event in events:
        if isinstance(event, AliasEvent):
            node_count += size_by_anchor.get(event.anchor, 1)
        elif isinstance(event, CollectionStartEvent):
            open_collections.append((event.anchor, node_count))
            size_by_anchor[event.anchor] = math.inf
            node_count += 1
        elif isinstance(event, CollectionEndEvent):
            anchor, start_count = open_collections.pop()
            size_by_anchor[anchor] = node_count - start_count
        else:
            node_count += 1
        if node_count > _MAX_YAML_NODES:
            break
    return node_count


class _LeadingZeroConstructor(SafeConstructor):
    """Loads integers with leading zeros as strings."""

    def construct_integer(self, node: Any) -> object:
        """Keep a value such as 007 as a string, since it may be an id or an answer. A numeric setting parses it."""
        return node.value if re.fullmatch(r"0[0-9]+", node.value) else self.construct_yaml_int(node)


class _BooleanWordConstructor(_LeadingZeroConstructor):
    """Loads the booleans of YAML 1.1."""

    def construct_string(self, node: Any) -> object:
        """Return a boolean for an unquoted yes, no, on or off, and otherwise the string."""
        text = self.construct_yaml_str(node)
        if node.style or text.lower() not in ("yes", "no", "on", "off"):
            return text
        return text.lower() in ("yes", "on")


class _StringScalarConstructor(SafeConstructor):
    """Loads numbers, dates and booleans as strings."""


_LeadingZeroConstructor.add_constructor("tag:yaml.org,2002:int", _LeadingZeroConstructor.construct_integer)
_BooleanWordConstructor.add_constructor("tag:yaml.org,2002:str", _BooleanWordConstructor.construct_string)
for _tag in ("int", "float", "bool", "timestamp"):
    _StringScalarConstructor.add_constructor(f"tag:yaml.org,2002:{_tag}", SafeConstructor.construct_yaml_str)


def dump_yaml(values: dict[str, Any]) -> str:
    """Serialize `values` as YAML without line folding."""
    yaml = YAML(pure=True)
    text = io.StringIO()
    yaml.width = _MAX_SETTINGS_CHARACTERS  # no folded lines
    yaml.dump(values, text)
    return text.getvalue()


@contextmanager
def translate_write_errors(path: Path) -> Iterator[None]:
    """Convert an OSError from the block, such as a full disk, to a RollforgeError that names `path`."""
    try:
        yield
    except OSError as error:
        raise RollforgeError(
            f"Could not write {path}: {error.strerror or error}. Previously saved files are intact. "
            "Free some disk space or fix the directory, and run the same command again."
        ) from error


@contextmanager
def write_atomically(path: Path) -> Iterator[Path]:
    """Yield a temporary path for a file or directory, which replaces `path` once it is complete and synced to disk.

    An existing directory at `path` is deleted last, and is restored if the replacement is interrupted.
    """
    temporary_path = path.with_name(path.name + PARTIAL_SUFFIX)
    backup_path = path.with_name(path.name + _BACKUP_SUFFIX)
    with translate_write_errors(path):
        _restore_backup(backup_path)
        _remove_path(temporary_path)
        try:
            yield temporary_path
            for part in [*(temporary_path.rglob("*") if temporary_path.is_dir() else ()), temporary_path]:
                fsync_path(part)
            if path.is_dir():
                path.rename(backup_path)
            temporary_path.replace(path)
            fsync_path(path.parent)
        finally:
            _restore_backup(backup_path)
            _remove_path(temporary_path)


def _restore_backup(backup_path: Path) -> None:
    """Rename `backup_path` to its original path if that does not exist, and otherwise delete `backup_path`."""
    if not backup_path.exists():
        return
    path = backup_path.with_name(backup_path.name.removesuffix(_BACKUP_SUFFIX))
    if path.exists():
        delete_directory(backup_path)
    else:
        backup_path.rename(path)


def delete_directory(directory: Path) -> None:
    """Delete `directory` recursively. It is renamed first, so a crash leaves no partial directory at that path."""
    temporary_path = directory.with_name(f"{directory.name}.old{PARTIAL_SUFFIX}")
    _remove_path(temporary_path)
    shutil.rmtree(directory.rename(temporary_path))


def open_temporary_file() -> IO[bytes]:
    """Open an anonymous temporary file, which is deleted when the process exits.

    Unless TMPDIR is set, it is in /var/tmp, because /tmp is often a tmpfs in memory.
    """
    directory = "/var/tmp" if "TMPDIR" not in os.environ and os.access("/var/tmp", os.W_OK) else None
    return tempfile.TemporaryFile(dir=directory)


def make_disk_full_error(description: str, error: OSError) -> RollforgeError:
    """Return the error for a failed write to a file from `open_temporary_file`. `description` names the data."""
    return RollforgeError(f"No room for {description} ({error.strerror}). Set TMPDIR to a larger disk.")


def restore_backups(directory: Path) -> None:
    """Roll back the atomic replacements in `directory` that a killed process left incomplete."""
    for backup_path in list(directory.glob(f"*{_BACKUP_SUFFIX}")):
        _restore_backup(backup_path)


def delete_partial_files(directory: Path, name_pattern: str = "*") -> None:
    """Delete the temporary files that a killed process left for the entries that match `name_pattern`."""
    restore_backups(directory)
    for temporary_path in directory.glob(name_pattern + PARTIAL_SUFFIX):
        _remove_path(temporary_path)


def fsync_path(path: Path) -> None:
    """Flush a file or directory to disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_path(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
