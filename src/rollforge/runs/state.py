"""The state of a training loop: it logs steps, writes checkpoints and resumes from the last one."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import zip_longest
from pathlib import Path
from typing import Any, Protocol

from rollforge.config.job import LoopSettings
from rollforge.errors import RollforgeError, WorkerLostError, make_divergence_error
from rollforge.runs.background_checkpoints import BackgroundCheckpointWriter
from rollforge.runs.checkpoints import TrainerState, recover_trainer_state, require_resumable, write_checkpoint
from rollforge.runs.directory import BEST, EVAL_EPISODES, EVAL_METRICS, METRICS, MODEL, SUPERSEDED, RunDirectory
from rollforge.runs.evaluation_logs import get_retained_log_lengths, get_reward_change_step, supersede_evaluations
from rollforge.runs.resume import find_reward_changes
from rollforge.runs.trackers import Tracker, detach_copied_trackers, open_trackers
from rollforge.types import Metrics
from rollforge.utils.checksums import Checksums
from rollforge.utils.files import delete_directory, fsync_path
from rollforge.utils.progress import Progress

_CHECKPOINT_INTERVAL_SECONDS = 600


class Checkpointable(Protocol):
    """A learner whose state can be saved to a checkpoint and restored from it."""

    @property
    def updates_begun(self) -> int:
        """The last step whose update has started. The weights are consistent only if that step has finished."""
        ...

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write the tensors into `directory`, and return the files' checksums."""
        ...

    def load_checkpoint(self, directory: Path, step: int) -> None:
        """Restore the tensors from `directory`, the checkpoint of `step`."""
        ...


class CheckpointExtension(Protocol):
    """State outside the learner, such as a curriculum's, that is part of every checkpoint."""

    def save_checkpoint(self, directory: Path) -> Checksums:
        """Write the state into `directory`, and return the files' checksums."""
        ...

    def load_checkpoint(self, directory: Path) -> None:
        """Restore the state from `directory`."""
        ...


@contextmanager
def open_run_state(
    directory: RunDirectory,
    settings: LoopSettings,
    fingerprints: Mapping[str, str],
    learner: Checkpointable,
    progress: Progress,
    format_metrics: Callable[[Metrics], str],
) -> Iterator["RunState"]:
    """Truncate the logs to the last valid checkpoint, record `settings`, and yield the `RunState`.

    The caller must then call `RunState.restore_checkpoint`. `format_metrics` formats a step's metrics for the progress
    output.
    """
    require_resumable(directory, settings.total_steps)
    trainer_state = recover_trainer_state(directory, progress)
    detach_copied_trackers(directory)
    with open_trackers(settings.track, directory, settings.to_record(), trainer_state.step) as trackers:
        _rewind_records(directory, trainer_state, find_reward_changes(directory, settings, fingerprints), progress)
        if (directory.path / MODEL).exists():
            progress.log_warning(
                f"{directory.path / MODEL} will be replaced by the model at step {settings.total_steps}."
            )
        directory.write_metadata(settings.to_record(), fingerprints)
        yield RunState(
            directory,
            settings,
            learner,
            progress,
            trackers=trackers,
            format_metrics=format_metrics,
            saved_state=trainer_state,
        )


def _rewind_records(
    directory: RunDirectory, trainer_state: TrainerState, reward_changes: list[str], progress: Progress
) -> None:
    """Move the records that are not valid at `trainer_state` to superseded/."""
    superseded_path = directory.path / SUPERSEDED
    if directory.rewind_logs(get_retained_log_lengths(directory, trainer_state)):
        progress.log_info(f"What was logged after step {trainer_state.step} is now in {superseded_path}.")
    if not trainer_state.step and (directory.path / BEST).exists():  # it may come from other settings
        delete_directory(directory.path / BEST)
    if trainer_state.step and reward_changes:
        progress.log_warning(
            f"Steps from {trainer_state.step + 1} on use the new code: {' and '.join(reward_changes)}."
        )
        if directory.get_log_lengths()[EVAL_METRICS]:
            progress.log_warning(
                f"Earlier held-out scores are not comparable. They and {BEST}/ move to {superseded_path}."
            )
        supersede_evaluations(directory, trainer_state.step)


class RunState:
    """Tracks the current step of a run, and writes its metrics, checkpoints and tracker updates."""

    def __init__(
        self,
        directory: RunDirectory,
        settings: LoopSettings,
        learner: Checkpointable,
        progress: Progress,
        trackers: Sequence[Tracker],
        format_metrics: Callable[[Metrics], str],
        saved_state: TrainerState,
    ) -> None:
        self.directory = directory
        self.settings = settings
        self.learner = learner
        self.progress = progress
        self.trackers = trackers
        self._format_metrics = format_metrics
        self.trainer_state = TrainerState()
        self.extensions: list[CheckpointExtension] = []
        self.background_writer: BackgroundCheckpointWriter | None = None  # if set, for the periodic checkpoints
        self._reported_checkpoint_step = saved_state.step
        self._saved_state = saved_state
        self._last_evaluated_step = max((line["step"] for line in directory.read_records(EVAL_METRICS)), default=None)

    def restore_checkpoint(self, evaluate_baseline: Callable[[], None]) -> None:
        """Load the last checkpoint. If the reward has changed, first evaluate the starting weights under it."""
        if not self._saved_state.step:
            return
        if self._last_evaluated_step is None and get_reward_change_step(self.directory):
            evaluate_baseline()
        checkpoint = self.directory.list_checkpoints()[-1]
        self.learner.load_checkpoint(checkpoint, self._saved_state.step)
        for extension in self.extensions:
            extension.load_checkpoint(checkpoint)
        self.trainer_state = self._saved_state
        self.progress.log_info(f"Resuming after step {self.trainer_state.step}.")

    @contextmanager
    def track_steps(self) -> Iterator[range]:
        """Yield the range of remaining steps, and show a progress bar.

        If the block is interrupted or raises, the finished steps are checkpointed first, provided the weights are
        valid.
        """
        self._last_save_time = time.perf_counter()
        self._start_time = self._last_save_time - self.trainer_state.elapsed
        try:
            with self.progress.show_bar(self.trainer_state.step, self.settings.total_steps):
                yield range(self.trainer_state.step + 1, self.settings.total_steps + 1)
            self.wait_for_checkpoint()
        except (KeyboardInterrupt, Exception) as error:
            # After divergence, a full disk or a lost shard, no valid checkpoint can be written.
            if self.background_writer:
                self.background_writer.close(has_lost_worker=isinstance(error, WorkerLostError))
            if type(error) is RollforgeError or isinstance(error, WorkerLostError):
                raise
            if self.directory.get_last_checkpoint_step() < self.trainer_state.step == self.learner.updates_begun:
                self.progress.log_info(f"Saving step {self.trainer_state.step} before stopping.")
                try:
                    self.save_checkpoint()
                except WorkerLostError as save_error:
                    self.progress.log_warning(f"It could not be saved. {save_error}")
            raise

    def finish_step(self, step: int, row_counts: Sequence[int], metrics: Metrics, is_logged: bool = True) -> None:
        """Advance to `step`, log `metrics` if `is_logged`, and save a checkpoint if one is due.

        `row_counts` has the number of rows that each learner has trained on since the last call. Raise RollforgeError
        if a loss is not finite.
        """
        elapsed = time.perf_counter() - self._start_time
        for name, value in metrics.items():
            if name.endswith("loss") and not math.isfinite(value):
                raise make_divergence_error(f"At step {step} the {name} is {value}")
        if is_logged:
            self.directory.append_records(METRICS, [{"step": step, "elapsed": elapsed, **metrics}])
        self.progress.advance(step - self.trainer_state.step)
        total_row_counts = [sum(pair) for pair in zip_longest(self.trainer_state.rows, row_counts, fillvalue=0)]
        self.trainer_state = replace(
            self.trainer_state,
            step=step,
            elapsed=elapsed,
            rows=total_row_counts,
            log_lengths=self.directory.get_log_lengths(),
        )
        if is_logged:
            step_label = f"step {step:>{len(str(self.settings.total_steps))}}/{self.settings.total_steps}"
            self.progress.log_info(
                f"{step_label}  {self._format_metrics(metrics)}  {self.progress.estimate_remaining_time()} left"
            )
            self.send_to_trackers(step, metrics)
        interval = self.settings.checkpoint_every
        is_checkpoint_due = (
            step % interval == 0
            if interval
            else time.perf_counter() - self._last_save_time >= _CHECKPOINT_INTERVAL_SECONDS
        )
        if self.background_writer:
            self.background_writer.raise_write_error()
        if is_checkpoint_due and self.background_writer and step < self.settings.total_steps:
            self.background_writer.start_checkpoint(self.trainer_state, self._save_extensions)
            self._last_save_time = time.perf_counter()
        elif is_checkpoint_due or step == self.settings.total_steps:
            self.save_checkpoint()

    def build_summary(self) -> dict[str, Any]:
        """Return the fields of summary.json that all training runs share."""
        paths = {"out": str(self.directory.path), "model": str(self.directory.path / MODEL)}
        return {"steps": self.trainer_state.step, "rows_per_learner": self.trainer_state.rows, **paths}

    @property
    def is_evaluated(self) -> bool:
        """Whether the current step's evaluation is already logged."""
        return self._last_evaluated_step == self.trainer_state.step

    def is_evaluation_due(self, interval: int | None) -> bool:
        """Return whether the current step is a multiple of `interval`, or 0 without one, and is not yet evaluated.

        Return False at the last step, which is always evaluated separately.
        """
        step = self.trainer_state.step
        return (
            step < self.settings.total_steps
            and not self.is_evaluated
            and (step % interval == 0 if interval else step == 0)
        )

    def record_evaluation(self, metrics: Metrics) -> None:
        """Log an evaluation's metrics, which marks it as complete."""
        if (self.directory.path / EVAL_EPISODES).exists():
            fsync_path(self.directory.path / EVAL_EPISODES)
        self.directory.append_records(EVAL_METRICS, [{"step": self.trainer_state.step, **metrics}])
        self._last_evaluated_step = self.trainer_state.step
        self.send_to_trackers(self.trainer_state.step, metrics)

    def send_to_trackers(self, step: int, metrics: Metrics) -> None:
        """Send `metrics` to every tracker. A tracker's exception is logged once, and not raised."""
        for tracker in self.trackers:
            try:
                tracker(step, metrics)
            except Exception as error:  # a failure of a tracker's server must not end the run
                self.progress.log_once(f"A tracker failed with {type(error).__name__}. {METRICS} still has every step.")

    def save_checkpoint(self) -> None:
        """Write the checkpoint of the current step."""
        self.wait_for_checkpoint()
        write_checkpoint(self.directory, self.trainer_state, self._save_tensors, self.settings.keep_checkpoints)
        self._last_save_time = time.perf_counter()

    def wait_for_checkpoint(self) -> None:
        """Wait until any checkpoint that is being written in the background is complete. Raise its error."""
        if self.background_writer:
            self.background_writer.wait_for_checkpoint()

    def find_new_checkpoint(self) -> Path | None:
        """Return the newest checkpoint, unless it was restored or an earlier call has returned it."""
        step = self.directory.get_last_checkpoint_step()
        if step <= self._reported_checkpoint_step:
            return None
        self._reported_checkpoint_step = step
        return self.directory.list_checkpoints()[-1]

    def _save_tensors(self, checkpoint: Path) -> Checksums:
        return self.learner.save_checkpoint(checkpoint) | self._save_extensions(checkpoint)

    def _save_extensions(self, checkpoint: Path) -> Checksums:
        checksums: Checksums = {}
        for extension in self.extensions:
            checksums |= extension.save_checkpoint(checkpoint)
        return checksums
