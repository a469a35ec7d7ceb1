"""Reads and validates the tasks and datasets of a language model run, before any model is loaded."""

from dataclasses import dataclass, field, replace

from rollforge.config.eval_sets import DEFAULT_SET
from rollforge.config.train import TrainSettings
from rollforge.data.examples import ExampleSet, read_examples
from rollforge.data.record_store import RecordStore
from rollforge.data.task_sampler import hash_prompt
from rollforge.data.task_store import split_held_out
from rollforge.envs.mixture import EnvMixture
from rollforge.errors import InputError
from rollforge.types import Task


@dataclass
class TrainingInputs:
    """The environments, tasks and examples of a run, with the fingerprints that a resumed run must match."""

    mixture: EnvMixture  # empty if the run has no env
    tasks: list[Task] = field(default_factory=list)
    held_out_tasks: dict[str, list[Task]] = field(default_factory=dict)  # by validation set; the default may be empty
    examples: ExampleSet | None = None
    held_out_examples: dict[str, ExampleSet] = field(default_factory=dict)  # by validation set
    fingerprints: dict[str, str] = field(default_factory=dict)
    _record_stores: list[RecordStore] = field(default_factory=list)

    def create_record_store(self) -> RecordStore:
        """Return a new record store, which `close` will close."""
        self._record_stores.append(RecordStore())
        return self._record_stores[-1]

    def close(self) -> None:
        """Close all record stores."""
        for store in self._record_stores:
            store.close()

    def count_leaked_prompts(self) -> int:
        """Return the number of distinct held-out prompts that also occur in the training set."""
        held_out_hashes = {hash_prompt(task.messages) for tasks in self.held_out_tasks.values() for task in tasks}
        for examples in self.held_out_examples.values():
            held_out_hashes.update(examples.prompt_hashes.tolist())
        train_hashes = (
            self.examples.prompt_hashes if self.examples else (hash_prompt(task.messages) for task in self.tasks)
        )
        return len(held_out_hashes.intersection(train_hashes)) if held_out_hashes else 0


def read_inputs(settings: TrainSettings) -> TrainingInputs:
    """Load the training and held-out tasks or examples. Raise InputError if they are invalid or missing."""
    mixture = EnvMixture(settings)
    inputs = TrainingInputs(mixture)
    if settings.eval_tasks is not None:
        held_out = mixture.load_explicit_tasks(settings.eval_tasks, settings)
    else:
        is_disjoint = bool(settings.data) or (settings.tasks is None and not settings.eval_fraction)
        has_named_tasks = any(eval_set.tasks for eval_set in settings.eval_sets.values())
        held_out = mixture.load_builtin_held_out_tasks(settings, is_disjoint and not has_named_tasks)
    inputs.held_out_tasks[DEFAULT_SET] = list(held_out)
    inputs.fingerprints = {"eval_tasks": held_out.fingerprint, "env": mixture.compute_code_fingerprint()}
    _read_eval_sets(inputs, settings)
    if settings.data:
        _read_data(inputs, settings)
    else:
        _read_tasks(inputs, settings)
    if settings.eval_every and not (any(inputs.held_out_tasks.values()) or inputs.held_out_examples):
        raise InputError("eval_every needs a held-out set. Give --eval-fraction, --eval-tasks or --eval-data.")
    return inputs


def _read_eval_sets(inputs: TrainingInputs, settings: TrainSettings) -> None:
    """Load `eval_sets`. A task's id is prefixed with its set's name, since all sets share the run's logs."""
    fingerprints = []
    for name, eval_set in sorted(settings.eval_sets.items()):
        if eval_set.tasks:
            task_set = inputs.mixture.load_explicit_tasks(eval_set.tasks, settings, f"eval_sets.{name}.tasks")
            inputs.held_out_tasks[name] = [replace(task, id=f"{name}/{task.id}") for task in task_set]
            fingerprints.append(f"{name}/tasks:{task_set.fingerprint}")
        if eval_set.data:
            examples = read_examples(eval_set.data, inputs.create_record_store(), settings, f"eval_sets.{name}.data")
            inputs.held_out_examples[name] = examples
            fingerprints.append(f"{name}/data:{examples.fingerprint}")
    inputs.fingerprints["eval_sets"] = ",".join(fingerprints)


def _read_tasks(inputs: TrainingInputs, settings: TrainSettings) -> None:
    task_set = inputs.mixture.load_tasks(settings.tasks, "train", settings)
    inputs.tasks = list(task_set)
    inputs.fingerprints["tasks"] = task_set.fingerprint
    if settings.eval_fraction:
        inputs.tasks, inputs.held_out_tasks[DEFAULT_SET] = split_held_out(
            inputs.tasks, settings.eval_fraction, settings.seed
        )
    if envs_without_tasks := inputs.mixture.environments.keys() - {task.env for task in inputs.tasks}:
        raise InputError(
            f"No task to train on belongs to env '{min(envs_without_tasks)}'. Give it tasks, or leave it out."
        )


def _read_data(inputs: TrainingInputs, settings: TrainSettings) -> None:
    if settings.env and not any(inputs.held_out_tasks.values()):
        raise InputError(
            f"With {settings.base_algorithm}, env is used only for evaluation, but has no tasks. Give --eval-tasks."
        )
    inputs.examples = read_examples(settings.data, inputs.create_record_store(), settings, "data")
    inputs.fingerprints |= {"data": inputs.examples.fingerprint, "eval_data": ""}
    if settings.eval_data:
        inputs.held_out_examples[DEFAULT_SET] = read_examples(
            settings.eval_data, inputs.create_record_store(), settings, "eval_data"
        )
        inputs.fingerprints["eval_data"] = inputs.held_out_examples[DEFAULT_SET].fingerprint
    elif settings.eval_fraction:
        inputs.examples, inputs.held_out_examples[DEFAULT_SET] = inputs.examples.split_held_out(
            settings.eval_fraction, settings.seed
        )
