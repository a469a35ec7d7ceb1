"""Resolves the `model` setting, which may name a run directory, to the weights that should be loaded."""

import os
from functools import cache
from pathlib import Path

from rollforge.errors import InputError, suggest_closest_name
from rollforge.runs.directory import (
    ADAPTER,
    BEST,
    CHECKPOINTS,
    CHECKSUMS,
    CONFIG,
    MANIFEST,
    MODEL,
    POLICY,
    RunDirectory,
    open_run,
    read_json,
)

_SNAPSHOT_PATTERNS = ("*.json", "*.jinja", "*.txt", "*.model", "model*.safetensors", "adapter_model.safetensors")


def is_control_model(model: object) -> bool:
    """Return whether `model` is the path of a control policy, or of a run that contains one."""
    path = Path(model).expanduser() if isinstance(model, str | Path) else None
    return path is not None and any(os.path.isfile(directory / POLICY) for directory in (path, path / MODEL))  # noqa: PTH113


def find_policy_directory(model: str | Path) -> Path:
    """Return the directory that contains policy.json: `model` itself, or model/ if `model` is a run directory."""
    path = Path(model).expanduser()
    if RunDirectory(path).is_run:
        _require_current_model(open_run(path))
    if not is_control_model(path):
        is_checkpoint = path.is_dir() and path.resolve().parent.name == CHECKPOINTS
        cause = " It is a checkpoint of a language model, or from an earlier release." if is_checkpoint else ""
        directory = path if path.is_dir() else path.parent
        if not cause and (names := sorted(child.name for child in directory.glob("*/") if is_control_model(child))):
            cause = f" These subdirectories of {directory} do: {', '.join(names)[:300]}."
        raise InputError(f"{model} holds no control policy.{cause}")
    return path if (path / POLICY).exists() else path / MODEL


def reject_missing_policy(model: object) -> None:
    """Raise InputError if `model` is a missing checkpoint or agent of a control run, or the directory of those.

    Such a path would otherwise be taken for a language model.
    """
    if not isinstance(model, str | Path):
        return
    path = Path(model).expanduser()
    prefixes = ("step-", "agent-")
    if os.path.isdir(path):  # noqa: PTH112
        directory = path
    elif path.name.startswith(prefixes):
        directory = path.parent
    else:
        return
    if any(is_control_model(child) for prefix in prefixes for child in directory.glob(f"{prefix}*/")):
        find_policy_directory(model)


def resolve_model_source(model: str) -> str:
    """Return the path or Hub id that transformers should load for `model`, which may be a run directory.

    For `NAME@REVISION`, download that revision from the Hub, and return its directory in the Hub's cache.
    """
    name, revision = split_revision(model)
    if revision is not None:
        return _download_revision(name, revision)
    if is_control_model(model):
        raise InputError(f"model is '{model}', which holds a control policy and not a language model.")
    run = RunDirectory(model)
    if run.is_run:
        _require_current_model(open_run(model))
        return str(run.path / MODEL)
    if not run.path.is_dir() and not _is_possible_hub_id(model):
        suggestion = suggest_closest_name(run.path.name, (sibling.name for sibling in run.path.parent.glob("*/")))
        raise InputError(
            f"model is '{model}', which is not a directory. "
            f"Give a Hugging Face Hub id, a model directory or a run directory.{suggestion}"
        )
    return model


def split_revision(model: str) -> tuple[str, str | None]:
    """Return the Hub id and the revision in `model`, or `model` and None unless it has the form `NAME@REVISION`."""
    name, separator, revision = model.partition("@")
    if separator and not os.path.exists(model) and _is_possible_hub_id(name):  # noqa: PTH110
        return name, revision
    return model, None


@cache  # so that a branch resolves to one commit in a process
def _download_revision(name: str, revision: str) -> str:
    from huggingface_hub import snapshot_download

    if not revision:
        raise InputError(f"model is '{name}@', but a commit, tag or branch should follow the @.")
    try:
        return snapshot_download(
            name, revision=revision, allow_patterns=list(_SNAPSHOT_PATTERNS), ignore_patterns=["*/*"]
        )
    except Exception as error:  # the hub's errors share no base class
        raise InputError(f"Revision '{revision}' of model '{name}' could not be downloaded: {error}") from error


def find_owning_run(model: str | Path) -> tuple[RunDirectory, str]:
    """Return the candidate run directory of the path `model`, and the name of its subdirectory with the weights."""
    path = Path(model).expanduser().resolve()
    if path.name in (MODEL, BEST, ADAPTER) and not RunDirectory(path).is_run:
        return RunDirectory(path.parent), path.name
    if path.parent.name == CHECKPOINTS and (path / POLICY).exists() and not RunDirectory(path).is_run:
        return RunDirectory(path.parent.parent), f"{CHECKPOINTS}/{path.name}"
    return RunDirectory(path), MODEL


def verify_run_weights(model: str | Path) -> None:
    """If `model` is a run or a model within one, raise InputError unless its weights match their checksums."""
    run, name = find_owning_run(model)
    if not run.is_run:
        return
    directory = run.path / name
    if name == BEST or name.startswith(CHECKPOINTS):
        checksums = read_json(directory / CHECKSUMS) if (directory / CHECKSUMS).exists() else {}
        remedy = f"Restore it, or use the final model in {run.path / MODEL}."
    else:
        checksums = run.read_manifest().get("exports", {}).get(name, {})
        remedy = f"Export it again with `rollforge train {run.path / CONFIG}`."
    if expected := {file: checksum for file, checksum in checksums.items() if file.endswith(".safetensors")}:
        from rollforge.utils.checksums import find_checksum_mismatch

        if damage := find_checksum_mismatch(directory, expected):
            raise InputError(
                f"{directory} is damaged: {damage}. {remedy} If you edited the weights, copy them out of the run."
            )


def _require_current_model(run: RunDirectory) -> None:
    """Raise InputError if `run` has no model/ directory, or is unfinished, in which case model/ is stale."""
    model_path = run.path / MODEL
    if not model_path.is_dir():
        raise InputError(f"The run {run.path} has no model yet. Finish it with the command that began it.")
    if not run.is_finished:
        raise InputError(
            f"The run {run.path} is unfinished, and {model_path} is from before it was extended. Finish it with "
            f"`rollforge train {run.path / CONFIG}`, or name {model_path} to use that earlier model."
        )


def _is_possible_hub_id(model: str) -> bool:
    """Return whether `model` could be a Hugging Face Hub id, as opposed to a local path."""
    path = Path(model)
    if path.exists() or model.startswith((".", "/", "runs/")) or model.count("/") > 1:
        return False
    return "/" not in model or not any(path.parent.glob(f"*/{MANIFEST}"))  # a sibling of runs is a mistyped run
