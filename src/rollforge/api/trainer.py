"""`rollforge.Trainer`, which exposes the steps of a language model run to a user's loop."""

import weakref
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from types import TracebackType
from typing import Any, Self

from rollforge.api.train import open_inputs, open_training_job, resolve_job
from rollforge.cluster.runtime import open_runtime
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.training.callbacks import CallbackList
from rollforge.training.trainer import LanguageTrainer


class Trainer(LanguageTrainer):
    """Trains a language model one call at a time, on the same code path and placement as `train`.

    It loads the model, resumes the run in `out` if there is one, and evaluates the initial weights. Use it as a context
    manager, or call `close` when finished.

    Args:
        recipe: The name of a built-in recipe, or the path of a YAML file.
        tokenizer: The tokenizer of a model object, or its name. The default is the one in the model's checkpoint.
        callbacks: Objects with any of the methods `on_step(trainer, metrics)`, `on_evaluation(trainer, metrics)` and
            `on_checkpoint(trainer, directory)`. A plain function is an `on_step`.
        **overrides: Any setting of `train` for a language model. `model` may also be a transformers or peft model
            object, which receives the trained weights at each `save`.

    Attributes:
        settings: The resolved settings.
        out: The run directory.
        step_count: The number of finished steps.
        is_done: Whether the run has taken `steps` steps, or early stopping or `request_stop` has ended it.

    Raises:
        InputError: A setting, file or row is invalid, `out` contains a different run, or a call is out of order.
    """

    def __init__(
        self,
        recipe: str | Path | None = None,
        *,
        tokenizer: Any = None,
        callbacks: Sequence[object] = (),
        **overrides: Any,
    ) -> None:
        hooks = CallbackList(callbacks)
        settings, self._model_object = resolve_job(recipe, overrides, tokenizer)
        if not isinstance(settings, TrainSettings):
            raise InputError("Trainer is for language models. For a control policy, call rollforge.train.")
        if settings.dry_run:
            raise InputError("dry_run is for rollforge.train, not for a Trainer.")
        with ExitStack() as stack:
            inputs = stack.enter_context(open_inputs(settings))
            job = stack.enter_context(open_training_job(settings, inputs, recipe, has_custom_loop=True))
            runtime = stack.enter_context(open_runtime(job.settings, job.run_directory))
            if runtime.ray:
                stack.callback(runtime.ray.release_workers)
            session = job.open_session(runtime, stack, skip_if_complete=False)
            assert session
            super().__init__(session, stack, hooks)
            self._stack = stack.pop_all()
        # A trainer that is never closed still releases its workers and its lock.
        self._finalizer = weakref.finalize(self, self._stack.close)

    def save(self) -> dict[str, Any]:
        """Write a checkpoint, evaluate, export the model to `out`/model, and copy its weights into a model object.

        Training can continue afterwards.

        Returns:
            The run's summary, as from `train`.
        """
        summary = super().save()
        if self._model_object:
            self._model_object.load_trained_weights(self.out)
        return summary

    def close(self) -> None:
        """Call `save` unless the finished steps are already saved, and release the workers and the run directory."""
        self.__exit__(None, None, None)

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, error_type: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Close the trainer. After an exception, only a checkpoint is written."""
        if not self._finalizer.detach():
            return
        try:
            if error:
                self._stack.__exit__(error_type, error, traceback)
                return
            with self._stack:
                if self.step_count and self._has_valid_state() and not self._run.directory.is_finished:
                    self.save()
        finally:
            self._release_session()
