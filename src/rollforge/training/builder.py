"""Assembles the components of a language model training run."""

import math
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import chain
from pathlib import Path

from rollforge.chat.length_filter import filter_tasks_by_length, format_too_long_warning
from rollforge.chat.loading import load_renderer
from rollforge.cluster.env_pool import EnvironmentPool
from rollforge.cluster.learner_group import LearnerGroup, open_learner_workers, start_learners
from rollforge.cluster.runtime import ClusterRuntime
from rollforge.cluster.sampler_group import start_sampler_groups
from rollforge.cluster.sampler_pool import SamplerPool
from rollforge.cluster.worker import LocalWorker
from rollforge.config.eval_sets import DEFAULT_SET
from rollforge.config.rollout import EnvEntry
from rollforge.config.train import TrainSettings
from rollforge.data.curriculum import Curriculum
from rollforge.data.examples import ExampleSet
from rollforge.data.task_sampler import TaskPools
from rollforge.data.task_store import store_tasks
from rollforge.envs.base import Environment
from rollforge.errors import InputError
from rollforge.models.export import copy_processor_files
from rollforge.models.loading import format_fallback_notice
from rollforge.models.parallel.mesh_check import require_supported_mesh
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.rollout.turn_journal import JournaledSampler, TurnJournal
from rollforge.runs.background_checkpoints import BackgroundCheckpointWriter
from rollforge.runs.checkpoints import require_resumable
from rollforge.runs.directory import ADAPTER, EVAL_TASK_ROWS, MODEL, TURN_JOURNAL, RunDirectory
from rollforge.runs.exports import is_run_complete
from rollforge.runs.model_paths import resolve_model_source
from rollforge.runs.resume import require_same_run
from rollforge.runs.state import open_run_state
from rollforge.serve.model.run_hooks import serve_policy_if_enabled
from rollforge.training.batch_stream import BatchSource
from rollforge.training.dataset_source import DatasetSource
from rollforge.training.inputs import TrainingInputs
from rollforge.training.rollout_source import RolloutSource
from rollforge.training.samplers import start_samplers
from rollforge.training.session import TrainingSession
from rollforge.training.summary import format_step_line
from rollforge.training.tokenizer_checks import require_same_token_ids, require_sampler_reads_images, save_padding
from rollforge.training.validation import Validator
from rollforge.training.weight_sync import WeightSync
from rollforge.training.workers import LearnerWorker
from rollforge.utils.aio import RunCoroutine, open_event_loop
from rollforge.utils.progress import Progress


class TrainingJob:
    """The state of a training run that persists across restarts: its renderer, tasks, datasets and fingerprints."""

    def __init__(self, settings: TrainSettings, run_directory: RunDirectory, inputs: TrainingInputs) -> None:
        """Render all prompts and examples, so that chat template errors are raised before a model is loaded."""
        self.settings = settings
        self.run_directory = run_directory
        self.mixture = inputs.mixture
        self.fingerprints = inputs.fingerprints
        self.progress = Progress(settings.quiet)
        self.progress.log_info(f"The run directory is {run_directory.path}.")
        self.renderer = load_renderer(settings)
        require_same_token_ids(self.renderer, settings, inputs)
        require_sampler_reads_images(settings, inputs)
        require_supported_mesh(settings)
        self.train_tasks = filter_tasks_by_length(inputs.tasks, self.renderer, settings.max_prompt_tokens)
        self.eval_tasks = {
            name: filter_tasks_by_length(tasks, self.renderer, settings.max_prompt_tokens)
            for name, tasks in inputs.held_out_tasks.items()
        }
        self.task_sets = [self.train_tasks, *self.eval_tasks.values()]
        if warning := format_too_long_warning(*self.task_sets):
            self.progress.log_warning(warning)
        self.examples: DatasetSource | None = None
        self.held_out_examples: dict[str, DatasetSource] = {}
        if inputs.examples:
            self._tokenize_examples(inputs.examples, inputs)
        if settings.epochs:
            self._resolve_steps(settings.epochs)
        if leaked_count := inputs.count_leaked_prompts():
            self.progress.log_warning(
                f"{leaked_count} held-out prompts are also trained on, so the held-out metrics overestimate "
                "generalization."
            )
        self.dataset_sources = [dataset for dataset in (self.examples, *self.held_out_examples.values()) if dataset]
        tasks_fingerprint = "".join(task_set.fingerprint for task_set in self.task_sets)
        datasets_fingerprint = "".join(dataset.fingerprint for dataset in self.dataset_sources)
        self.fingerprints["prompts"] = tasks_fingerprint + datasets_fingerprint
        self.fingerprints["renderer"] = self.renderer.compute_fingerprint()

    def _tokenize_examples(self, examples: ExampleSet, inputs: TrainingInputs) -> None:
        """Tokenize the training `examples` that the run will use, and all held-out examples of `inputs`."""
        settings = self.settings
        steps_per_epoch = -(-len(examples) // settings.batch_size)
        self.progress.log_info(f"{examples.description} One epoch is {steps_per_epoch:,} steps.")
        build_source = partial(DatasetSource, renderer=self.renderer, settings=settings, progress=self.progress)
        max_examples = len(examples) if settings.epochs else settings.steps * settings.batch_size
        self.examples = build_source(examples, inputs.create_record_store(), max_examples)
        for name, eval_examples in inputs.held_out_examples.items():
            self.progress.log_info(
                f"{len(eval_examples):,} examples are held out for validation, and {len(examples):,} remain."
                if name == DEFAULT_SET and settings.eval_fraction
                else eval_examples.description
            )
            self.held_out_examples[name] = build_source(eval_examples, inputs.create_record_store(), len(eval_examples))

    def _resolve_steps(self, epochs: float) -> None:
        """Set `steps` to cover `epochs` passes over the rows that are not too long. Raise InputError on a conflict."""
        settings = self.settings
        row_count = self.examples.example_count if self.examples else len(self.train_tasks.accepted)
        rows_per_step = settings.batch_size if self.examples else settings.prompts_per_step
        steps = max(1, math.ceil(round(epochs * row_count / rows_per_step, 9)))  # 1.1 * 100 is above 110 as a float
        description = f"epochs={epochs:g} of {row_count:,} rows is {steps:,} steps"
        if "steps" in settings.model_fields_set and settings.steps != steps:  # a run's config.yaml has both
            raise InputError(f"{description}, but steps is {settings.steps:,}. Give only one of them.")
        self.progress.log_info(f"{description}.")
        self.settings = settings.model_copy(update={"steps": steps})

    def open_session(self, runtime: ClusterRuntime, stack: ExitStack, skip_if_complete: bool) -> TrainingSession | None:
        """Start the workers and open the run's state, which `stack` closes.

        With `skip_if_complete`, return None, and change nothing, if the run has finished all its steps.
        """
        settings = self.settings
        run_directory = self.run_directory
        progress = self.progress
        worker_settings = settings.model_copy(
            update={"tasks": None, "eval_tasks": None, "data": [], "eval_data": [], "eval_sets": {}}
        )
        # A learner needs only the environments' names, not their code or arguments.
        env_entries = [EnvEntry.model_validate(name) for name in self.mixture.environments]
        learner_settings = worker_settings.model_copy(update={"env": env_entries, "env_args": {}})
        task_pools = self.mixture.build_pools(self.train_tasks.accepted)
        curriculum = self._build_curriculum(task_pools) if settings.curriculum else None
        run_coroutine = stack.enter_context(open_event_loop())
        local_worker = LocalWorker()
        stack.callback(lambda: run_coroutine(local_worker.close()))
        workers = stack.enter_context(open_learner_workers(runtime, run_coroutine))
        progress.log_info(f"Loading {settings.model}.")
        learners = start_learners(runtime, workers, run_coroutine, LearnerWorker, learner_settings)
        if not self._check_run_directory(learners, skip_if_complete):
            return None
        replicas = run_coroutine(
            start_sampler_groups(learners, settings.mesh_shape.sampler_group_size, local_worker)
            if settings.samples_in_rank_groups
            else start_samplers(runtime, learner_settings, workers, local_worker, self._compute_max_context_tokens())
        )
        pool = SamplerPool(replicas, progress.log_warning)
        weight_sync = WeightSync(
            settings,
            learners,
            pool,
            scratch_directory=runtime.scratch_directory,
            stop_ids=self.renderer.stop_ids,
            run_coroutine=run_coroutine,
        )
        runner = EpisodeRunner(
            self._start_environments(runtime, worker_settings, run_coroutine),
            settings.max_turns,
            settings.retries,
            settings.turn_barrier,
        )
        # Replayed turns change the sampler's batches, so a run that is reproducible bit for bit has no journal.
        is_reproducible = all(map(runner.uses_turn_barrier, runner.environments))
        journal = None if is_reproducible else TurnJournal(run_directory.path / TURN_JOURNAL)
        policy = TokenPolicy.from_settings(
            JournaledSampler(pool, journal) if journal else pool, self.renderer, settings, settings.temperature
        )
        source: BatchSource = self.examples or RolloutSource(
            settings=settings,
            directory=run_directory,
            progress=progress,
            learners=learners,
            runner=runner,
            policy=replace(policy, is_recorded=True),
            task_pools=task_pools,
            curriculum=curriculum,
            run_coroutine=run_coroutine,
        )
        export = partial(self._export_model, learners)
        validator = Validator(
            settings=settings,
            learners=learners,
            runner=runner,
            policy=policy,
            tasks={name: task_set.accepted for name, task_set in self.eval_tasks.items() if task_set.accepted},
            examples=self.held_out_examples,
            export_model=export,
            run_coroutine=run_coroutine,
        )
        if settings.algorithm_spec.precomputes_reference:  # from the initial weights, not a checkpoint's
            if not run_directory.list_checkpoints():  # make the directory a run before it holds reference.jsonl
                run_directory.write_metadata(settings.to_record(), self.fingerprints)
            for dataset in self.dataset_sources:
                dataset.compute_reference_logprobs(learners, run_directory, self.fingerprints["model"], progress)
        format_metrics = partial(format_step_line, settings)
        run = stack.enter_context(
            open_run_state(run_directory, settings, self.fingerprints, learners, progress, format_metrics)
        )
        if settings.async_checkpoint:
            run.background_writer = BackgroundCheckpointWriter(run_directory, learners, settings.keep_checkpoints)
        if curriculum:
            run.extensions.append(curriculum)
        if self.train_tasks.accepted:
            store_tasks(run_directory, self.train_tasks.accepted)
        if validator.tasks:
            store_tasks(run_directory, chain.from_iterable(validator.tasks.values()), EVAL_TASK_ROWS)
        if settings.env:
            self.renderer.store_tokenizer(run_directory)
        stack.enter_context(serve_policy_if_enabled(settings, policy, run_coroutine, progress.log_info))
        too_long_count = sum(len(task_set.too_long) for task_set in self.task_sets)
        too_long_count += sum(dataset.too_long_count for dataset in self.dataset_sources)
        return TrainingSession(
            run=run,
            settings=settings,
            learners=learners,
            weight_sync=weight_sync,
            source=source,
            curriculum=curriculum,
            validator=validator,
            run_coroutine=run_coroutine,
            export_adapter=partial(self._export_adapter, learners),
            export_model=export,
            too_long_count=too_long_count,
            journal=journal,
            sampler_id=self._sampler_id,
        )

    def _build_curriculum(self, task_pools: TaskPools) -> Curriculum:
        """Return a new curriculum, and log a warning if the run is too short for it to have an effect."""
        settings = self.settings
        curriculum = Curriculum(task_pools, settings)
        group_count = settings.steps * settings.prompts_per_step
        has_one_bucket_per_pool = curriculum.bucket_count == len(task_pools)
        estimate_count = len(self.train_tasks.accepted) if has_one_bucket_per_pool else curriculum.bucket_count
        if group_count < estimate_count:
            self.progress.log_warning(
                f"curriculum will have little effect: it estimates {estimate_count:,} pass rates from {group_count:,} "
                "groups. Set curriculum_fields to a field with few values that predicts difficulty."
            )
        return curriculum

    def _export_model(self, learners: LearnerGroup[LearnerWorker], output_directory: Path) -> None:
        learners.broadcast_call(
            LearnerWorker.export_model, output_directory.resolve(), self.renderer.stop_ids, self.settings.save_dtype
        )
        self.renderer.save_tokenizer(output_directory)
        copy_processor_files(resolve_model_source(self.settings.model), output_directory)
        if self.settings.algorithm_spec.has_scalar_head:
            save_padding(self.renderer, output_directory)

    def _export_adapter(self, learners: LearnerGroup[LearnerWorker], output_directory: Path) -> None:
        learners.broadcast_call(LearnerWorker.export_adapter, output_directory.resolve())
        self.renderer.save_tokenizer(output_directory)

    def _check_run_directory(self, learners: LearnerGroup[LearnerWorker], skip_if_complete: bool) -> bool:
        """Return whether to open the run. Raise InputError if the run directory cannot be resumed."""
        settings = self.settings
        run_directory = self.run_directory
        self.fingerprints["model"], device, fallback_reason = learners.broadcast_call(LearnerWorker.get_metadata)
        self._sampler_id = f"{self.fingerprints['model']} {device} {settings.sampler}"
        noun = "learners" if settings.learners > 1 else "learner"
        self.progress.log_info(f"{settings.learners} {noun}: {device}.{format_fallback_notice(fallback_reason)}")
        if settings.mesh_shape.is_model_parallel:
            self.progress.log_info(f"Mesh: {settings.mesh_shape.format_sizes()}.")
        require_same_run(run_directory, settings, self.fingerprints)
        stored_dtype = (run_directory.read_effective_settings() or {}).get("save_dtype", "float32")
        export_names = [MODEL, ADAPTER] if settings.lora_rank else [MODEL]
        may_skip = skip_if_complete and stored_dtype == settings.save_dtype
        if may_skip and is_run_complete(run_directory, settings.steps, export_names, self.progress):
            return False
        require_resumable(run_directory, settings.steps)
        return True

    def _start_environments(
        self, runtime: ClusterRuntime, settings: TrainSettings, run_coroutine: RunCoroutine
    ) -> Mapping[str, Environment]:
        """Return the environments by name, started on Ray actors if `settings.env_workers` is set."""
        if not (runtime.ray and settings.env_workers and settings.env):
            return self.mixture.environments
        pool = EnvironmentPool(runtime.ray, settings, settings.env_workers, self.progress.log_warning)
        run_coroutine(pool.start())
        return pool.wrap_environments(self.mixture.environments)

    def _compute_max_context_tokens(self) -> int | None:
        """Return the longest context that a sampler must support, or None if it is unbounded."""
        context_limit = self.renderer.context_tokens
        if self.settings.serve_port is not None or any(
            environment.is_interactive for environment in self.mixture.environments.values()
        ):
            return context_limit
        required_tokens = max(task_set.max_length for task_set in self.task_sets) + self.settings.max_new_tokens
        return min(required_tokens, context_limit or required_tokens)
