"""Assembles a control training run, executes it and exports the policy."""

from contextlib import ExitStack, closing
from functools import partial
from typing import TYPE_CHECKING, Any

from rollforge.cluster.learner_group import open_learner_workers, start_learners
from rollforge.cluster.runtime import open_runtime
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.envs.registry import resolve_code_reference
from rollforge.errors import InputError
from rollforge.offline_rl.data.memory_map import save_memory_mapped
from rollforge.offline_rl.data.report import build_dataset_report
from rollforge.offline_rl.device_selection import resolve_auto_device
from rollforge.offline_rl.inputs import ControlInputs, load_control_inputs
from rollforge.offline_rl.per_agent import train_each_agent
from rollforge.offline_rl.simulator import Simulator
from rollforge.offline_rl.summary import format_step_metrics, format_summary, summarize_logs
from rollforge.runs.directory import BEST, MODEL, SUMMARY, RunDirectory
from rollforge.runs.exports import is_run_complete, read_summary, write_exports
from rollforge.runs.findings import format_findings
from rollforge.runs.resume import claim_run_directory
from rollforge.user_code.fingerprint import compute_code_fingerprint
from rollforge.utils.aio import open_event_loop
from rollforge.utils.progress import Progress

if TYPE_CHECKING:
    from rollforge.offline_rl.evaluation.validation import FqeValidator


def train_control(settings: ControlTrainSettings, name: str | None) -> dict[str, Any]:
    """Train a control policy on `settings.data` and then for any online steps, and return the run's summary.

    A new policy's dataset is validated before PyTorch is imported. `name` is the default name of the run directory.
    """
    if settings.data is None and (settings.steps or settings.model is None):
        raise InputError(
            f"data (--data) is required: {settings.algo} learns from logged episodes. "
            "Only --model with --online-steps and no offline steps needs none."
        )
    if settings.data is None and (settings.eval_data is not None or settings.eval_fraction):
        raise InputError("eval_data and eval_fraction need data (--data). Online training is validated in env.")
    settings.reject_unused_settings(str(settings.algo))
    if settings.per_agent:
        return train_each_agent(settings, name, train_control)
    progress = Progress(settings.quiet)
    with ExitStack() as stack:
        simulator = stack.enter_context(closing(Simulator(settings))) if settings.env is not None else None
        inputs = load_control_inputs(settings, simulator, progress)
        if settings.dry_run:
            from rollforge.offline_rl.dry_run import plan_control_run

            return plan_control_run(resolve_auto_device(settings, inputs.dataset), inputs)
        fingerprints = _compute_fingerprints(settings, inputs, simulator)
        run_directory, settings = stack.enter_context(
            claim_run_directory(
                name or str(settings.algo), settings, fingerprints, simulator.fingerprint_inputs if simulator else dict
            )
        )
        progress.log_info(f"The run directory is {run_directory.path}.")
        if not is_run_complete(run_directory, settings.total_steps, [MODEL], progress):
            _run_training(settings, run_directory, inputs, simulator, fingerprints, progress)
        summary = read_summary(run_directory)
    progress.log_info(format_summary(run_directory.path, summary))
    progress.log_info(format_findings(run_directory))
    return summary


def _compute_fingerprints(
    settings: ControlTrainSettings, inputs: ControlInputs, simulator: Simulator | None
) -> dict[str, str]:
    datasets = {"data": inputs.dataset, "eval_data": inputs.held_out}
    fingerprints = {name: dataset.fingerprint if dataset else "" for name, dataset in datasets.items()}
    if inputs.warm_start:
        fingerprints["model"] = inputs.warm_start.fingerprint
    if settings.encoder is not None:
        encoder = resolve_code_reference(settings.encoder, "encoder")
        fingerprints["encoder"] = compute_code_fingerprint(encoder, isinstance(settings.encoder, str))
    if simulator:
        fingerprints["env"] = simulator.fingerprint
    return fingerprints


def _run_training(
    settings: ControlTrainSettings,
    run_directory: RunDirectory,
    inputs: ControlInputs,
    simulator: Simulator | None,
    fingerprints: dict[str, str],
    progress: Progress,
) -> None:
    """Run the training loop, restarting it after worker failures, then write the policy and the summary."""
    from rollforge.offline_rl.online.collector import Collector
    from rollforge.offline_rl.online.env_group import open_env_group
    from rollforge.offline_rl.online.trainer import OnlineTrainer
    from rollforge.offline_rl.online.worker import OnlineLearner
    from rollforge.offline_rl.trainer import OfflineTrainer, compute_held_out_agreement
    from rollforge.offline_rl.worker import ControlLearner
    from rollforge.runs.state import RunState, open_run_state

    def run_attempt() -> tuple[RunState, Any]:
        with ExitStack() as stack:
            run_coroutine = stack.enter_context(open_event_loop())
            workers = stack.enter_context(open_learner_workers(runtime, run_coroutine))
            learner_class = ControlLearner
            create_trainer: Any = OfflineTrainer
            if settings.online_steps and simulator:
                envs = stack.enter_context(open_env_group(settings, simulator, runtime, run_coroutine))
                collector = Collector(envs, settings.online_envs, settings.seed, progress)
                learner_class = OnlineLearner
                create_trainer = partial(OnlineTrainer, collector=collector)
            learners = start_learners(
                runtime, workers, run_coroutine, learner_class, worker_settings, worker_dataset, inputs.warm_start
            )
            with open_run_state(run_directory, settings, fingerprints, learners, progress, format_step_metrics) as run:
                trainer = create_trainer(
                    run=run,
                    settings=settings,
                    learners=learners,
                    make_encoder=resolve_code_reference(settings.encoder, "encoder"),
                    simulator=simulator,
                    held_out=inputs.held_out,
                    fqe_validator=fqe_validator,
                )
                trainer.run_training()
            return run, trainer.load_current_policy()

    fqe_validator = None if simulator else _create_fqe_validator(settings, inputs, progress)
    worker_settings = settings.model_copy(update={"data": None, "eval_data": None, "env": None, "env_args": {}})
    worker_dataset = inputs.dataset
    with open_runtime(resolve_auto_device(settings, inputs.dataset), run_directory) as runtime:
        if inputs.dataset and settings.has_remote_learners:
            worker_dataset = save_memory_mapped(inputs.dataset, runtime.scratch_directory)
        run, policy = runtime.run_with_restarts(run_attempt, progress)
    write_exports(run_directory, {MODEL: policy.save_policy})
    summary = run.build_summary() | summarize_logs(run_directory, settings)
    if inputs.dataset:
        summary["data"] = build_dataset_report(inputs.dataset)
    if inputs.held_out:
        summary |= compute_held_out_agreement(policy, inputs.held_out)
    run_directory.write_json(SUMMARY, summary)


def _create_fqe_validator(
    settings: ControlTrainSettings, inputs: ControlInputs, progress: Progress
) -> "FqeValidator | None":
    """Return the validator for the run's validation data, or None if it has none that FQE can use."""
    from rollforge.offline_rl.evaluation.validation import FqeValidator, find_fqe_obstacle

    if inputs.fqe_dataset is None:
        return None
    if obstacle := find_fqe_obstacle(inputs.fqe_dataset):
        progress.log_warning(f"There is no FQE estimate and no {BEST}/, because {obstacle}.")
        return None
    return FqeValidator(inputs.fqe_dataset, settings.seed, settings.max_episode_steps)
