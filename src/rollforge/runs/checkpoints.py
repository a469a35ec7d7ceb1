"""Writes checkpoints with checksums, and finds the newest valid checkpoint."""

import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from rollforge.errors import InputError, RollforgeError
from rollforge.runs.directory import MODEL, RunDirectory, get_checkpoint_step, read_json
from rollforge.utils.checksums import Checksums, compute_checksum, compute_checksums, find_checksum_mismatch
from rollforge.utils.progress import Progress

_STATE_FILE = "position.json"
_CHECKSUMS_FILE = "checksums.json"


@dataclass(frozen=True)
class TrainerState:
    """The non-tensor state of a checkpoint. It is replaced atomically after each step is logged."""

    step: int = 0
    elapsed: float = 0.0
    rows: list[int] = field(default_factory=list)  # the number of rows that each learner has trained on
    log_lengths: dict[str, int] = field(default_factory=dict)
    lr_anchor: tuple[int, float] | None = None  # see lr_schedule.py
    batch_offset: int = 0  # the number of collected batches minus `step`, which only a custom loop makes nonzero


def require_resumable(directory: RunDirectory, steps: int) -> None:
    """Raise InputError if the run in `directory` has exceeded `steps`, or has finished and has no checkpoint."""
    if (step := directory.get_last_checkpoint_step()) > steps:
        raise InputError(f"{directory.path} is at step {step}, past steps={steps}. Raise it or change --out.")
    if not step and (directory.path / MODEL).exists():
        raise InputError(
            f"{directory.path} has a model but no checkpoint to resume from. "
            f"To train that model further, give --model {directory.path / MODEL} and another --out."
        )
    if not step and directory.is_finished and directory.has_results:
        raise InputError(f"{directory.path} was finished, but has no model and no checkpoint. Choose another --out.")


def write_checkpoint(
    directory: RunDirectory, trainer_state: TrainerState, save_tensors: Callable[[Path], Checksums], keep_count: int
) -> None:
    """Write the checkpoint of `trainer_state.step`, and delete all but the newest `keep_count`.

    `save_tensors` writes its files into the directory that it receives, and returns their checksums.
    """
    with directory.create_checkpoint(trainer_state.step, keep_count) as checkpoint:
        write_checkpoint_index(checkpoint, trainer_state, save_tensors(checkpoint))


def write_checkpoint_index(checkpoint: Path, trainer_state: TrainerState, checksums: Checksums) -> None:
    """Write `trainer_state` into the directory `checkpoint`, and then the `checksums` of its other files."""
    (checkpoint / _STATE_FILE).write_text(json.dumps(asdict(trainer_state)))
    (checkpoint / _CHECKSUMS_FILE).write_text(json.dumps(checksums | compute_checksums(checkpoint, [_STATE_FILE])))


def recover_trainer_state(directory: RunDirectory, progress: Progress) -> TrainerState:
    """Return the state of the newest valid checkpoint in `directory`, and move newer, corrupt ones to superseded/."""
    damaged: dict[Path, str] = {}
    for checkpoint in reversed(directory.list_checkpoints()):
        if damage := find_checkpoint_corruption(checkpoint):
            damaged[checkpoint] = f"{checkpoint} is damaged: {damage}."
            continue
        for path, message in damaged.items():
            progress.log_warning(f"{message} It is now {directory.supersede_entry(path, f'damaged-{path.name}')}.")
        return TrainerState(**read_json(checkpoint / _STATE_FILE))
    if damaged:
        raise RollforgeError(
            f"{' '.join(damaged.values())} No intact checkpoint is left. Restore one, or start over with another --out."
        )
    return TrainerState()


def find_checkpoint_corruption(checkpoint: Path) -> str | None:
    """Return a description of the first damaged file in `checkpoint`, or None if it is intact."""
    try:
        checksums = read_json(checkpoint / _CHECKSUMS_FILE) if (checkpoint / _CHECKSUMS_FILE).exists() else None
        step = read_json(checkpoint / _STATE_FILE).get("step")
    except RollforgeError:
        return f"{_STATE_FILE} or {_CHECKSUMS_FILE} is unreadable"
    if step != get_checkpoint_step(checkpoint):
        return f"{_STATE_FILE} has step={step}"
    return find_checksum_mismatch(checkpoint, checksums)


def compute_checkpoint_id(directory: RunDirectory, step: int) -> str | None:
    """Return a digest of the newest checkpoint's content, or None unless it is that of `step` and has checksums."""
    if not step or directory.get_last_checkpoint_step() != step:
        return None
    checksums_path = directory.list_checkpoints()[-1] / _CHECKSUMS_FILE
    return compute_checksum(checksums_path) if checksums_path.exists() else None
