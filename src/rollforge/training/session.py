"""The running components of a language model run, and the operations that involve several of them."""

import asyncio
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from rollforge.cluster.learner_group import LearnerGroup
from rollforge.config.train import TrainSettings
from rollforge.data.curriculum import Curriculum
from rollforge.learner.lr_schedule import find_anchor
from rollforge.rollout.turn_journal import TurnJournal
from rollforge.runs.checkpoints import compute_checkpoint_id
from rollforge.runs.directory import ADAPTER, METRICS, MODEL, SUMMARY
from rollforge.runs.exports import write_exports
from rollforge.runs.state import RunState
from rollforge.training.batch_stream import BatchSource
from rollforge.training.summary import summarize_run
from rollforge.training.validation import Validator
from rollforge.training.weight_sync import WeightSync
from rollforge.training.workers import LearnerWorker
from rollforge.types import Metrics
from rollforge.utils.aio import RunCoroutine

_REQUEST_GRACE_SECONDS = 0.05


@dataclass
class TrainingSession:
    """Coordinates the learners, the samplers and the validator. A restart creates a new session."""

    run: RunState
    settings: TrainSettings
    learners: LearnerGroup[LearnerWorker]
    weight_sync: WeightSync
    source: BatchSource
    curriculum: Curriculum | None
    validator: Validator
    run_coroutine: RunCoroutine
    export_model: Callable[[Path], None]
    export_adapter: Callable[[Path], None]
    too_long_count: int
    journal: TurnJournal | None
    sampler_id: str  # identifies the initial weights, the device and the precision
    is_in_training_mode: bool = False

    def restore_checkpoint(self) -> None:
        """Load the latest checkpoint, if there is one, and start sampling from its weights."""
        self.run.restore_checkpoint(self._evaluate_baseline)
        self._continue_lr_schedule()
        self.weight_sync.publish_weights(self.run.trainer_state.step)
        self.resume_sampling()

    def _evaluate_baseline(self) -> None:
        self.weight_sync.publish_weights(0)
        self.resume_sampling()
        self.run_validation()

    def _continue_lr_schedule(self) -> None:
        """Anchor the schedule at the last logged learning rate if `steps` has changed since the checkpoint."""
        trainer_state = self.run.trainer_state
        if not trainer_state.step or self.settings.lr_schedule == "constant":
            return
        (last_metrics,) = deque(self.run.directory.read_records(METRICS), maxlen=1)
        anchor = find_anchor(trainer_state.step, last_metrics["lr"], self.settings, trainer_state.lr_anchor)
        if anchor != trainer_state.lr_anchor:
            self.run.progress.log_info(f"steps has changed, so the learning rate decays from {last_metrics['lr']:.3g}.")
        self.run.trainer_state = replace(trainer_state, lr_anchor=anchor)
        self.learners.broadcast_call(LearnerWorker.set_lr_anchor, anchor)

    def enter_training_mode(self) -> None:
        """Pause the samplers that share the learners' devices."""
        if not self.is_in_training_mode and self.weight_sync.pool.replicas[0].is_colocated:
            # Pending requests sample first, so that their environments run during the update.
            self.run_coroutine(asyncio.sleep(_REQUEST_GRACE_SECONDS if self.settings.max_staleness else 0))
            self.run_coroutine(self.weight_sync.pool.pause_sampling())
            self.weight_sync.release_sampler_memory()
        self.is_in_training_mode = True

    def leave_training_mode(self) -> None:
        """Allow sampling between a backward pass and its update. The accumulated gradients are retained."""
        if self.is_in_training_mode:
            self.learners.broadcast_call(LearnerWorker.prepare_for_sampling)
            self.weight_sync.wake_samplers(self.run.trainer_state.step)
            self.resume_sampling()

    def resume_sampling(self) -> None:
        """Resume the samplers, whose weights must be ready."""
        if self.journal:
            self.journal.select_weights(self._compute_weights_id())
        self.run_coroutine(self.weight_sync.pool.resume_sampling())
        self.is_in_training_mode = False

    def _compute_weights_id(self) -> str | None:
        """Return an id of the current weights, or None if a resumed run would have to recompute them."""
        step = self.run.trainer_state.step
        # Before the first step, the directory may be reused with other settings, such as a quantization.
        checkpoint_id = compute_checkpoint_id(self.run.directory, step) if step else repr(self.settings.to_record())
        return checkpoint_id and f"{self.sampler_id} {checkpoint_id}"

    def run_validation(self) -> Metrics:
        """Evaluate the current weights, and record and return the metrics, which are empty without a validation set."""
        self.leave_training_mode()
        metrics = self.validator.run_validation(self.run)
        if self.validator.tasks and not self.settings.max_staleness:
            # A run that resumes here has no cached prefixes, and must round the next step in the same way.
            self.run_coroutine(self.weight_sync.pool.clear_prefix_caches())
        return metrics

    def write_results(self, extra_summary: dict[str, Any]) -> None:
        """Export the model and any adapter, and then write the summary, which marks the run as finished."""
        directory = self.run.directory
        writers: dict[str, Callable[[Path], object]] = {MODEL: self.export_model}
        if self.settings.lora_rank:
            writers[ADAPTER] = self.export_adapter
        write_exports(directory, writers)
        summary = self.run.build_summary() | summarize_run(directory, self.too_long_count, self.settings)
        directory.write_json(SUMMARY, summary | extra_summary)
        if self.journal:
            self.journal.delete_records()
