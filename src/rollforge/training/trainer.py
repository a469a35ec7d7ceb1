"""The training loop of every language model algorithm, as calls that a user's loop can also make."""

import time
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from rollforge.algorithms.base import CustomLoss
from rollforge.cluster.runtime import open_runtime
from rollforge.errors import InputError, RollforgeError
from rollforge.runs.directory import EPISODES, EVAL_METRICS, METRICS
from rollforge.runs.exports import read_summary
from rollforge.runs.findings import format_findings
from rollforge.training.batch_stream import BatchStream
from rollforge.training.builder import TrainingJob
from rollforge.training.callbacks import CallbackList
from rollforge.training.early_stopping import find_early_stopping_reason
from rollforge.training.pending_step import PendingStep
from rollforge.training.rollout_source import record_step_episodes
from rollforge.training.session import TrainingSession
from rollforge.training.summary import format_run_summary
from rollforge.training.workers import LearnerWorker
from rollforge.types import Metrics
from rollforge.utils.interrupts import defer_interrupts

_MAX_TOKEN_MULT_PROB_ERROR = 1.05


def train_with_restarts(job: TrainingJob, callbacks: CallbackList) -> dict[str, Any]:
    """Train to the end, restarting from the last checkpoint if a worker is lost, and return the run's summary."""

    def run_attempt() -> None:
        with ExitStack() as stack:
            if session := job.open_session(runtime, stack, skip_if_complete=True):
                LanguageTrainer(session, stack, callbacks).train()

    with open_runtime(job.settings, job.run_directory) as runtime:
        runtime.run_with_restarts(run_attempt, job.progress)
    summary = read_summary(job.run_directory)
    job.progress.log_info(format_run_summary(job.run_directory, summary, job.settings))
    job.progress.log_info(format_findings(job.run_directory))
    return summary


class LanguageTrainer:
    """The steps of one session. `rollforge.Trainer` adds the construction from settings."""

    def __init__(self, session: TrainingSession, stack: ExitStack, callbacks: CallbackList) -> None:
        """Restore the latest checkpoint, and run any evaluation that is due. `stack` ends the loop when it closes."""
        self.settings = session.settings
        self.out = session.run.directory.path
        self._open_session: TrainingSession | None = session
        self._run = session.run
        self._callbacks = callbacks
        self._stop_reason: str | None = None
        self._has_abandoned_gradients = False
        session.restore_checkpoint()
        self._pending = PendingStep(self.step_count + 1, self.settings)
        self._stream = BatchStream(session.source, self.step_count + self._run.trainer_state.batch_offset)
        self._evaluate_if_due()
        if self.settings.early_stopping_evaluations and not self._run.directory.get_log_lengths()[EVAL_METRICS]:
            raise InputError(
                "early_stopping_evaluations needs a validation set: eval_tasks, eval_data or eval_fraction."
            )
        self._apply_early_stopping()
        stack.enter_context(self._run.track_steps())
        stack.callback(self._stream.cancel_prefetch)

    @property
    def step_count(self) -> int:
        """The number of finished steps, including those before the run was resumed."""
        return self._run.trainer_state.step

    @property
    def is_done(self) -> bool:
        """Whether the run has taken `steps` steps, or early stopping or `request_stop` has ended it."""
        return self.step_count >= self.settings.steps or self._stop_reason is not None

    def train(self) -> dict[str, Any]:
        """Call `step` until `is_done`, and return the result of `save`."""
        while not self.is_done:
            self.step()
        return self.save()

    def step(self) -> Metrics:
        """Call `collect`, `forward_backward` and `optimizer_step`, and return the step's metrics."""
        if self._pending.backward_count:
            raise InputError("step() cannot follow forward_backward(). Finish that step with optimizer_step().")
        if self._pending.step_batch is None:  # otherwise an earlier call failed after collecting it
            self._pending.step_batch = self.collect()
        self.forward_backward(self._pending.step_batch)
        return self.optimizer_step()

    def collect(self) -> list[Any]:
        """Return the next batch. Each call returns a new one, even within a step.

        Returns:
            For an online algorithm, the scored episodes to train on, with their advantages assigned. For a dataset
                algorithm, the tokenized examples.
        """
        session = self._get_session_for_step()
        self._evaluate_if_due()  # an interrupt may have ended the last attempt at it
        start_time = time.perf_counter()
        if not self.settings.data:
            session.leave_training_mode()
        batch = self._stream.read_batch(self.settings.steps - self.step_count)
        self._pending.add_collected_batch(batch)
        self._pending.seconds["read_seconds" if self.settings.data else "sample_seconds"] += (
            time.perf_counter() - start_time
        )
        return batch.items

    def forward_backward(self, batch: Iterable[Any], loss: CustomLoss | None = None) -> Metrics:
        """Accumulate the gradient of the loss on `batch`. The calls of one step are averaged as if they were one batch.

        Args:
            batch: Items from `collect`, which may be filtered, sliced or given other advantages.
            loss: Replaces the algorithm's loss. `loss(logprobs, tokens)` returns one loss per token. For preference
                pairs, `loss(chosen, rejected)` returns one per pair.

        Returns:
            The loss and the objective's other metrics on `batch` or, with `minibatches`, on its first minibatch.
        """
        session = self._get_session_for_step()
        pending = self._pending
        start_time = time.perf_counter()
        if not (loss is None or callable(loss)):
            raise InputError(f"loss is {loss!r}, but should be a function. Choose a built-in loss with algo.")
        items, minibatches = pending.partition_batch(batch, has_custom_loss=loss is not None)
        session.enter_training_mode()
        try:
            arguments_by_rank = [(rank_batches, loss) for rank_batches in zip(*minibatches, strict=True)]
            metrics = session.learners.run_backward(LearnerWorker.forward_backward, arguments_by_rank)
            pending.add_backward_pass(items, minibatches)
        except BaseException as error:
            if pending.backward_count:
                error.add_note(f"The step's {pending.backward_count} earlier forward_backward calls were discarded.")
            self._abandon_gradients()
            raise
        pending.seconds["train_seconds"] += time.perf_counter() - start_time
        return metrics

    def optimizer_step(self, lr: float | None = None) -> Metrics:
        """Finish the step: update the weights, log, and run any checkpoint, callback and evaluation that is due.

        With `minibatches`, `epochs_per_step` or a critic, this also runs the step's remaining updates.

        Args:
            lr: The learning rate of this step, instead of the setting. It needs `lr_schedule="constant"`.

        Returns:
            The step's metrics, as in metrics.jsonl.
        """
        session = self._get_session_for_step()
        if not self._pending.backward_count:
            raise InputError("optimizer_step() has no gradients to apply. Call forward_backward(batch) first.")
        if lr is not None and not (lr >= 0 and self.settings.lr_schedule == "constant"):
            raise InputError(f'optimizer_step(lr={lr}) needs a non-negative lr, and lr_schedule="constant".')
        batch_metrics = self._pending.compute_batch_metrics(len(session.validator.runner.environments) > 1)
        session.enter_training_mode()
        with defer_interrupts() as begin_deferral:
            begin_deferral()
            try:
                metrics = self._run_update(session, lr, batch_metrics)
            except BaseException:
                self._abandon_gradients()
                raise
        session.resume_sampling()
        if metrics.get("token_mult_prob_error", 1) > _MAX_TOKEN_MULT_PROB_ERROR and not metrics["staleness_max"]:
            self._run.progress.log_once(
                f"The sampler and the learner disagree on log-probs. See logprob_gap in {METRICS}."
            )
        self._callbacks.dispatch_event("on_step", self, dict(metrics))
        self._report_new_checkpoint()
        self._evaluate_if_due()
        return metrics

    def evaluate(self) -> Metrics:
        """Return the current weights' metrics on the validation set. Each step is evaluated and logged at most once."""
        if not (metrics := self._evaluate_once()):
            raise InputError("evaluate() needs a validation set: eval_tasks, eval_data or eval_fraction.")
        return metrics

    def save(self) -> dict[str, Any]:
        """Write a checkpoint, evaluate, export the model, and return the run's summary."""
        session = self._get_session()
        if not self.step_count:
            raise InputError("save() has nothing to write, since no step has finished.")
        self._run.wait_for_checkpoint()
        if self._run.directory.get_last_checkpoint_step() != self.step_count:
            self._run.save_checkpoint()
        self._report_new_checkpoint()
        self._evaluate_once()
        is_stopped = self._stop_reason is not None and self.step_count < self.settings.steps
        session.write_results({"stop_reason": self._stop_reason} if is_stopped else {})
        return read_summary(self._run.directory)

    def request_stop(self, reason: str = "request_stop() was called.") -> None:
        """Make `is_done` true, so that `train` saves the model and returns. The summary records `reason`."""
        if self._stop_reason is None:
            self._stop_reason = reason
            self._run.progress.log_info(f"Stopping after step {self.step_count}: {reason}")

    def _run_update(self, session: TrainingSession, lr: float | None, batch_metrics: Metrics) -> Metrics:
        """Log the pending step's episodes, update the weights, publish them to the samplers, and log the metrics."""
        run = self._run
        pending = self._pending
        start_time = time.perf_counter()
        # This moves aside the summary of an earlier `save`, and the episodes of a failed attempt at this step.
        episode_bytes = run.trainer_state.log_lengths.get(EPISODES, 0)
        run.directory.rewind_logs(run.directory.get_log_lengths() | {EPISODES: episode_bytes})
        if records := pending.build_episode_records():
            record_step_episodes(run.directory, run.progress, EPISODES, records, f"of step {pending.step}")
        if pending.has_unused_reward_changes():
            run.progress.log_once("Changing an episode's reward does not change its advantage. Set advantage too.")
        if not pending.collect_count:  # the prefetched rollouts would exceed max_staleness
            self._stream.cancel_prefetch()
        metrics = session.learners.run_update([lr] * self.settings.learners, pending.step, lambda: None)
        update_time = time.perf_counter()
        session.weight_sync.publish_weights(pending.step)
        pending.seconds["train_seconds"] += update_time - start_time
        seconds = pending.seconds | {"sync_seconds": time.perf_counter() - update_time}
        metrics |= batch_metrics | seconds | {"tokens_per_second": batch_metrics["tokens"] / sum(seconds.values())}
        run.trainer_state = replace(run.trainer_state, batch_offset=self._stream.collected_count - pending.step)
        if session.curriculum:
            session.curriculum.record_step(records, self._stream.collected_count)
        run.finish_step(pending.step, list(pending.row_counts.values()), metrics)
        self._pending = PendingStep(pending.step + 1, self.settings)
        return {"step": pending.step} | metrics

    def _evaluate_if_due(self) -> None:
        if self._run.is_evaluation_due(self.settings.eval_every):
            self._evaluate_once()

    def _evaluate_once(self) -> Metrics:
        """Return the metrics of the current step's evaluation, which runs unless it is already logged."""
        session = self._get_session()
        if self._run.is_evaluated:
            *_, record = self._run.directory.read_records(EVAL_METRICS)
            return record
        if metrics := session.run_validation():
            metrics = {"step": self.step_count} | metrics
            self._apply_early_stopping()
            self._callbacks.dispatch_event("on_evaluation", self, dict(metrics))
        return metrics

    def _apply_early_stopping(self) -> None:
        if reason := find_early_stopping_reason(self._run.directory, self.settings):
            self.request_stop(reason)

    def _report_new_checkpoint(self) -> None:
        if checkpoint := self._run.find_new_checkpoint():
            self._callbacks.dispatch_event("on_checkpoint", self, checkpoint)

    def _abandon_gradients(self) -> None:
        """Forget the step's backward passes. The learners may have failed, so they are told only at the next call."""
        self._pending.discard_backward_passes()
        self._has_abandoned_gradients = True

    def _has_valid_state(self) -> bool:
        return self._run.learner.updates_begun == self.step_count == self._pending.step - 1

    def _release_session(self) -> None:
        """Drop the references to the models, so that their memory is freed while the trainer is still in scope."""
        self._open_session = None
        del self._stream, self._run.learner

    def _get_session(self) -> TrainingSession:
        """Return the session. Raise an error if it is closed, or if a failure has left it between two steps."""
        session = self._open_session
        if session is None:
            raise InputError(f'This Trainer is closed. Create another with out="{self.out}" to resume its run.')
        if not self._has_valid_state():
            raise RollforgeError(
                f"Step {self._pending.step} failed partway, so the learners' state is invalid. Call close(), and "
                f'create another Trainer with out="{self.out}" to resume from the last checkpoint.'
            )
        if self._has_abandoned_gradients:
            session.learners.broadcast_call(LearnerWorker.discard_gradients)
            self._has_abandoned_gradients = False
        return session

    def _get_session_for_step(self) -> TrainingSession:
        session = self._get_session()
        if self.step_count >= self.settings.steps:
            raise InputError(
                f"The run has taken all of its {self.settings.steps} steps. To extend it, close this Trainer and "
                "create another with the same out and a larger steps."
            )
        return session
