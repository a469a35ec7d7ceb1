"""Decides whether a command resumes the run in a directory, by comparing settings and fingerprints."""

import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import date
from itertools import count
from pathlib import Path
from typing import Any

from rollforge.config.base import LocalFile, MutableOnResume
from rollforge.config.job import JobSettings
from rollforge.config.recipe_paths import resolve_run_paths, strip_directories
from rollforge.errors import InputError, RollforgeError
from rollforge.runs.directory import (
    INPUT_PREFIX,
    MODIFIED_INPUTS,
    PYTHON_VERSION,
    SUMMARY,
    RunDirectory,
    is_control_run,
    is_training_run,
    read_json,
)
from rollforge.runs.fatal_error import record_fatal_error
from rollforge.runs.input_changes import monitor_inputs
from rollforge.runs.online_changes import find_online_changes
from rollforge.utils.log import log_warning
from rollforge.utils.secrets import FINGERPRINT_PREFIX

type Fingerprints = dict[str, str]

_CHANGE_MESSAGES = {
    "tasks": "the content of tasks has changed",
    "eval_tasks": "the content of eval_tasks has changed",
    "data": "the content of data has changed",
    "eval_data": "the content of eval_data has changed",
    "eval_sets": "the names or the content of eval_sets have changed",
    "algo": "the objective's code has changed",
    "renderer": "the model's tokenizer or chat template has changed",
    "encoder": "the encoder's code has changed",
    "prompts": "the prompts' token ids have changed, through the model's tokenizer or the chat template",
    "env": "the environment's code has changed",
    "model": "the starting weights of model, critic or teacher have changed",
    "model_config": "the model's configuration files have changed",
    "precision": "precision has changed, or auto now means another one",
}
_CODE_SETTINGS = ("env", "algo", "encoder")


@contextmanager
def claim_run_directory[RunSettings: JobSettings](
    name: str,
    settings: RunSettings,
    fingerprints: Fingerprints,
    fingerprint_inputs: Callable[[], Fingerprints] = dict,
    has_custom_loop: bool = False,
) -> Iterator[tuple[RunDirectory, RunSettings]]:
    """Lock the run's directory, and yield it with the resolved settings.

    Without `out`, the directory is the first of runs/NAME, runs/NAME-2, ... that is unused or contains this run.
    `fingerprint_inputs` returns digests of the files and values that the user's code reads. These digests, and those of
    secret settings, are added to `fingerprints`. No fingerprint covers a custom loop, so with `has_custom_loop` a run
    is resumed only with an explicit `out`.
    """
    initial_inputs = fingerprint_inputs()
    fingerprints |= settings.fingerprint_secrets() | initial_inputs
    if settings.out:
        directory = RunDirectory(settings.out)
    else:
        directory = _choose_default_directory(name, settings, fingerprints, has_custom_loop)
    with directory.acquire_lock():
        require_same_run(directory, settings, fingerprints)
        stored = directory.read_effective_settings() or {}
        if is_training_run(stored) and not is_training_run(settings.to_record()):
            # An unfinished first step may have left episodes, which the evaluation would count.
            directory.rewind_logs({})
        resolved: dict[str, object] = {"out": str(directory.path)}
        if getattr(settings, "template_date", "") is None:
            stored_date = stored.get("template_date")
            resolved["template_date"] = date.fromisoformat(str(stored_date)) if stored_date else date.today()
        _report_uncompared_inputs(directory, settings, fingerprints)
        try:
            with record_fatal_error(directory), monitor_inputs(directory, initial_inputs, fingerprint_inputs):
                yield directory, settings.model_copy(update=resolved)
        except (KeyboardInterrupt, RollforgeError) as error:
            with suppress(RollforgeError):  # a damaged directory must not mask the original exception
                if settings.out is None and _has_endpoint_results(directory, settings):
                    error.add_note(f"To resume this evaluation, add --out {directory.path}. Without it, it restarts.")
            raise


def require_same_run(directory: RunDirectory, settings: JobSettings, fingerprints: Mapping[str, str]) -> None:
    """Raise InputError, listing the differences, if `directory` contains the results of a different run."""
    if differences := _find_differences(directory, settings, fingerprints):
        raise InputError(
            f"{directory.path} holds another run: {'; '.join(differences)}. "
            "Undo that to resume it, or choose another --out."
        )


def find_reward_changes(directory: RunDirectory, settings: JobSettings, fingerprints: Mapping[str, str]) -> list[str]:
    """Describe each change to the environment's or the objective's code and inputs since the run's last attempt."""
    names = _find_changed_fingerprints(directory, settings, fingerprints)
    return [_describe_change(name) for name in names if _is_reward_fingerprint(name)]


def _choose_default_directory(
    name: str, settings: JobSettings, fingerprints: Mapping[str, str], has_custom_loop: bool
) -> RunDirectory:
    """Return the first of runs/NAME, runs/NAME-2, ... that is unused or that this command can resume.

    Finished evaluations are skipped, since no fingerprint covers everything that a reward reads.
    """
    name = re.sub(r"[^\w+.-]|^\.", "_", name)  # it may come from a server
    is_training = is_training_run(settings.to_record())
    for index in count(1):
        directory = RunDirectory(Path("runs", name if index == 1 else f"{name}-{index}"))
        if not is_training and directory.is_run and directory.is_finished:
            continue
        if has_custom_loop and directory.is_run:
            continue
        differences = _find_differences(directory, settings, fingerprints)
        if not differences and not _has_endpoint_results(directory, settings):
            return directory
        is_correction = is_training and differences == find_reward_changes(directory, settings, fingerprints)
        if (is_correction or not differences) and not directory.is_finished:
            reason = differences[0] if differences else "the weights behind base_url may have changed"
            log_warning(
                f"{directory.path} is not resumed, because {reason}. To resume it, give --out {directory.path}.",
                quiet=settings.quiet,
            )
    raise AssertionError("unreachable")


def _has_endpoint_results(directory: RunDirectory, settings: JobSettings) -> bool:
    """Return whether `directory` has results and the model is an endpoint.

    No fingerprint covers an endpoint's weights, so such a run is resumed only with an explicit `out`.
    """
    return bool(getattr(settings, "base_url", None)) and directory.is_run and directory.has_results


def _report_uncompared_inputs(directory: RunDirectory, settings: JobSettings, fingerprints: Mapping[str, str]) -> None:
    """Log a warning for each changed input that is accepted because it also changed during an earlier attempt."""
    if not directory.is_run or not directory.has_results:
        return
    recorded = directory.read_fingerprints()
    for name in directory.read_manifest().get(MODIFIED_INPUTS, ()):
        if name in recorded and recorded[name] != fingerprints.get(name):
            log_warning(
                f"{name.removeprefix(INPUT_PREFIX)} changed while {directory.path} ran, so it is treated as a cache "
                "or a log. If it affects the reward, choose another --out.",
                quiet=settings.quiet,
            )


def _find_differences(directory: RunDirectory, settings: JobSettings, fingerprints: Mapping[str, str]) -> list[str]:
    """Describe each difference that prevents resuming `directory`. A directory without results has none."""
    stored = directory.read_effective_settings()
    record = _normalize_json(settings.to_record())
    if stored is None or not directory.has_results:
        return []
    stored = _normalize_json(stored)
    if is_training_run(stored) != is_training_run(record):
        return ["one trains and the other evaluates"]
    if strip_directories(stored.get("algo")) != strip_directories(record.get("algo")):
        return [f"algo was {stored['algo']!r} and is now {record['algo']!r}"]
    if is_control_run(stored) != is_control_run(record):
        return ["one is of a language model and the other of a control policy"]
    if stored.keys() & {"scored_from", "converted_from"}:
        return ["its episodes were taken from elsewhere"]
    has_explicit_out = settings.out is not None
    growable_names = ["samples", "limit"]
    if not has_explicit_out:  # with `out`, lowering `steps` ends the run early
        growable_names.append("epochs" if record.get("epochs") else "steps")
    differences = [
        f"{name} was {stored.get(name) or 'not set'}, and can only grow"
        for name in growable_names
        if (stored.get(name) or math.inf) > (record.get(name) or math.inf)
    ]
    differences += find_online_changes(stored, record, directory.get_last_checkpoint_step())
    differences += _find_changed_settings(directory, settings, stored, record)
    changed = _find_changed_fingerprints(directory, settings, fingerprints)
    if has_explicit_out and is_training_run(stored) and not directory.is_finished:  # so that a reward can be corrected
        changed = [name for name in changed if not _is_reward_fingerprint(name)]
    return differences + [_describe_change(name) for name in changed]


def _find_changed_settings(
    directory: RunDirectory, settings: JobSettings, stored: dict[str, Any], record: dict[str, Any]
) -> list[str]:
    """Describe each immutable setting whose value in `record` differs from the one in `stored`."""
    settings_class = type(settings)
    stored = {name: stored.get(name, _normalize_json(settings_class.model_fields[name].default)) for name in record}
    if stored.get("env") == "judge" and not stored["env_args"].get("model"):
        # Earlier releases used the evaluated model as the judge by default, so naming it changes nothing.
        stored["env_args"] = stored["env_args"] | {"model": stored["model"]}
    absolute_stored = resolve_run_paths(stored, settings_class, directory.get_working_directories())
    absolute_record = resolve_run_paths(record, settings_class, [Path.cwd()])
    path_names = settings.get_marked_fields(LocalFile)  # their content is compared by fingerprint
    if settings.out is None or "model" not in directory.read_fingerprints():  # an endpoint's model has only a name
        path_names.discard("model")
    mutable_names = _get_mutable_settings(directory, settings, stored, record)
    differences = []
    for name, value in record.items():
        is_same = stored[name] == value or absolute_stored[name] == absolute_record[name]
        is_moved = name in path_names and strip_directories(stored[name]) == strip_directories(value)
        if not (is_same or is_moved or name in mutable_names or (name, value) == ("template_date", None)):
            differences.append(f"{name} was {_format_value(stored[name])} and is now {_format_value(value)}")
    return differences


def _get_mutable_settings(
    directory: RunDirectory, settings: JobSettings, stored: dict[str, Any], record: dict[str, Any]
) -> set[str]:
    """Return the settings that may differ from the stored ones."""
    mutable_names = settings.get_marked_fields(MutableOnResume)
    has_explicit_out = settings.out is not None
    if is_training_run(record):
        return mutable_names if has_explicit_out or not directory.is_finished else mutable_names - {"precision"}
    is_auto = "auto" in (stored.get("precision"), record.get("precision"))
    if not (has_explicit_out and is_auto and "precision" in directory.read_fingerprints()):  # the fingerprint decides
        mutable_names.discard("precision")
    # base_url may change only for a run that `out` names and that still has episodes to request.
    has_episodes_left = not directory.is_finished or read_json(directory.path / SUMMARY).get("failed")
    if not (has_explicit_out and stored.get("base_url") and record.get("base_url") and has_episodes_left):
        mutable_names.discard("base_url")
    return mutable_names


def _find_changed_fingerprints(
    directory: RunDirectory, settings: JobSettings, fingerprints: Mapping[str, str]
) -> list[str]:
    """Return the names of the `fingerprints` that differ from those recorded in `directory`.

    Only names present in both are compared: callers add some after loading the model, and older runs lack others.
    """
    if not directory.is_run:
        return []
    recorded = directory.read_fingerprints()
    if settings.out is not None:
        for name in directory.read_manifest().get(MODIFIED_INPUTS, ()):
            recorded.pop(name, None)
    if "model" in fingerprints and "[" not in recorded.get("model", "["):  # it may predate the vision weights' hash
        fingerprints = {**fingerprints, "model": re.sub(r"\[\w+\]", "", fingerprints["model"])}
    names = [name for name, digest in fingerprints.items() if recorded.get(name, digest) != digest]
    mutable_names = settings.get_marked_fields(MutableOnResume)
    names = [
        name
        for name in names
        if not (
            name.startswith(FINGERPRINT_PREFIX) and name.removeprefix(FINGERPRINT_PREFIX).split(".")[0] in mutable_names
        )
    ]
    if settings.out is not None and directory.read_manifest().get("python") != PYTHON_VERSION:
        # A function or class is fingerprinted by its bytecode, which differs between versions of Python.
        # An explicit `out` is taken as confirmation that the code is unchanged.
        in_memory = [name for name in _CODE_SETTINGS if _is_python_object(getattr(settings, name, None))]
        for name in set(names) & set(in_memory):
            log_warning(
                f"{directory.path} may come from another version of Python, so the code of {name} cannot be compared.",
                quiet=settings.quiet,
            )
        if in_memory:
            names = [name for name in names if name not in in_memory and not name.startswith(INPUT_PREFIX)]
    return names


def _is_python_object(code: object) -> bool:
    return any(callable(entry.env) for entry in code) if isinstance(code, list) else callable(code)


def _is_reward_fingerprint(name: str) -> bool:
    return name in ("env", "algo") or name.startswith((INPUT_PREFIX, FINGERPRINT_PREFIX))


def _describe_change(name: str) -> str:
    if name.startswith(INPUT_PREFIX):
        return f"{name.removeprefix(INPUT_PREFIX)}, which your code uses, has changed"
    if name.startswith(FINGERPRINT_PREFIX):
        return f"the hidden value of {name.removeprefix(FINGERPRINT_PREFIX)} has changed"
    return _CHANGE_MESSAGES[name]


def _normalize_json(value: Any) -> Any:
    """Return `value` as run.json would store it: with lists for tuples, and text for keys and dates."""
    return json.loads(json.dumps(value, default=str))


def _format_value(value: object) -> str:
    if isinstance(value, list) and all(isinstance(entry, dict) for entry in value):
        return repr([{key: item for key, item in entry.items() if item} for entry in value])
    return repr(value)
