"""Sends metrics to TensorBoard, W&B or MLflow. Each library's usual configuration sets the destination.

A resumed run continues its existing entry in each. The libraries' telemetry is disabled unless the user enables it.
"""

import os
import re
import uuid
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from pathlib import Path
from typing import Any

from rollforge.errors import RollforgeError
from rollforge.runs.directory import RunDirectory
from rollforge.types import Metrics
from rollforge.utils.extras import require_extra
from rollforge.utils.files import write_atomically

type Tracker = Callable[[int, Metrics], object]

_MLFLOW_MAX_NAME_LENGTH = 250


def check_trackers(names: Sequence[str]) -> None:
    """Raise InputError if the library of one of the trackers `names` is not installed."""
    for name in names:
        require_extra(f"Tracking with {name}", name)


def detach_copied_trackers(directory: RunDirectory) -> None:
    """Delete the tracker ids if `directory` is a copy of a run, so that it does not log to the original's entries."""
    original_path = directory.read_manifest().get("path") if directory.is_run else None
    if original_path in (None, str(directory.path.resolve())):
        return
    for tracker in _OPENERS:
        id_path, original_id_path = directory.path / f"{tracker}.id", Path(original_path, f"{tracker}.id")
        if id_path.is_file() and original_id_path.is_file() and not id_path.samefile(original_id_path):
            id_path.unlink()


@contextmanager
def open_trackers(
    names: Sequence[str], directory: RunDirectory, config: dict[str, Any], resume_step: int
) -> Iterator[list[Tracker]]:
    """Start the trackers `names` and yield their logging functions. `resume_step` is the last finished step."""
    with ExitStack() as stack:
        trackers = []
        for name in dict.fromkeys(names):
            try:
                trackers.append(stack.enter_context(_OPENERS[name](directory, config, resume_step)))
            except Exception as error:  # each library has its own exception types, such as for a missing login
                raise RollforgeError(f"Tracking with {name} could not start: {error}") from error
        yield trackers


@contextmanager
def _open_tensorboard(directory: RunDirectory, config: dict[str, Any], resume_step: int) -> Iterator[Tracker]:
    from torch.utils.tensorboard import SummaryWriter

    def log_metrics(step: int, metrics: Metrics) -> None:
        for name, value in metrics.items():
            writer.add_scalar(name, value, step)
        writer.flush()

    with SummaryWriter(directory.path / "tensorboard", purge_step=resume_step + 1 if resume_step else 0) as writer:
        yield log_metrics


@contextmanager
def _open_wandb(directory: RunDirectory, config: dict[str, Any], resume_step: int) -> Iterator[Tracker]:
    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    import wandb

    with wandb.init(
        project=os.environ.get("WANDB_PROJECT", "rollforge"),
        name=directory.path.resolve().name,
        id=_get_or_create_run_id(directory, "wandb", lambda: uuid.uuid4().hex),
        resume="allow",
        dir=directory.path,
        config=config,
        allow_val_change=True,
    ) as run:
        # W&B drops repeated steps, and a resumed run repeats some, so the step is logged as a separate metric.
        run.define_metric("*", step_metric="step")
        yield lambda step, metrics: run.log({"step": step, **metrics})


@contextmanager
def _open_mlflow(directory: RunDirectory, config: dict[str, Any], resume_step: int) -> Iterator[Tracker]:
    os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")
    import mlflow

    def create_run() -> str:
        with mlflow.start_run(run_name=directory.path.resolve().name, nested=True) as run:
            mlflow.log_params(config)
            return str(run.info.run_id)

    with mlflow.start_run(_get_or_create_run_id(directory, "mlflow", create_run), nested=True):
        yield lambda step, metrics: mlflow.log_metrics(
            {_escape_mlflow_name(name): value for name, value in metrics.items()}, step=step
        )


def _escape_mlflow_name(name: str) -> str:
    """Return `name` as a valid MLflow metric name, since one invalid name makes MLflow reject the entire batch.

    Valid names are unchanged. `pass@1` becomes `pass_at_1`. Any other replacement adds a hash of `name` to avoid
    collisions.
    """
    name = name.replace("@", "_at_")
    components = [re.sub(r"[^\w.: -]|^\.{0,2}$", "_", component) for component in name.split("/")]
    escaped = "/".join(components)
    if escaped == name and len(name) <= _MLFLOW_MAX_NAME_LENGTH:
        return name
    suffix = f"_{zlib.crc32(name.encode(errors='replace')):08x}"
    return escaped[: _MLFLOW_MAX_NAME_LENGTH - len(suffix)] + suffix


def _get_or_create_run_id(directory: RunDirectory, tracker: str, create_id: Callable[[], str]) -> str:
    """Return the run id stored in the file `tracker`.id, which is first written from `create_id` if it is missing."""
    path = directory.path / f"{tracker}.id"
    if not path.exists():
        new_id = create_id()
        with write_atomically(path) as temporary_path:
            temporary_path.write_text(new_id)
    return path.read_text()


_OPENERS: dict[str, Callable[[RunDirectory, dict[str, Any], int], AbstractContextManager[Tracker]]] = {
    "tensorboard": _open_tensorboard,
    "wandb": _open_wandb,
    "mlflow": _open_mlflow,
}
