"""Evaluates a control policy by rollouts in a simulator, or by off-policy estimation from a dataset."""

from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, closing
from pathlib import Path
from statistics import fmean
from typing import Any

from rollforge.config.offline_rl import ControlEvalSettings
from rollforge.distributed.device import Device
from rollforge.envs.registry import resolve_code_reference
from rollforge.errors import InputError
from rollforge.evaluation.recorder import resume_evaluation
from rollforge.evaluation.statistics import compute_mean_interval, compute_standard_error
from rollforge.offline_rl.data.loader import load_dataset
from rollforge.offline_rl.data.report import build_dataset_report, format_dataset_report
from rollforge.offline_rl.data.spaces import TextCategory, UnusedPart, iter_leaves
from rollforge.offline_rl.evaluation.off_policy import estimate_value, format_estimates
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.policy_files import compute_policy_fingerprint
from rollforge.offline_rl.policy_loading import load_policy
from rollforge.offline_rl.rollout import ControlRunner
from rollforge.offline_rl.simulator import Simulator
from rollforge.rollout.reward_floor import raise_if_all_failed
from rollforge.runs.directory import EPISODES, FQE_VALUES, POLICY, SUMMARY, RunDirectory, read_json
from rollforge.runs.model_paths import find_policy_directory
from rollforge.runs.resume import claim_run_directory
from rollforge.user_code.fingerprint import compute_code_fingerprint
from rollforge.utils.checksums import compute_checksum
from rollforge.utils.console import truncate_to_line
from rollforge.utils.progress import Progress


def evaluate_control(settings: ControlEvalSettings) -> dict[str, Any]:
    """Evaluate `settings.model` on `settings.data` if it is set, or else in `settings.env`. Return the summary."""
    if settings.env is None and settings.data is None:
        raise InputError("Give --env gymnasium:ID to run the policy, or --data LOGS to estimate its value offline.")
    if settings.record and settings.data is not None:
        raise InputError("record and data cannot be combined: with data, no episode runs in env. Remove one of them.")
    progress = Progress(settings.quiet)
    fingerprints = {"model": compute_policy_fingerprint(find_policy_directory(settings.model))}
    fingerprints["model_config"] = compute_checksum(find_policy_directory(settings.model) / POLICY)
    if settings.encoder is not None:
        encoder = resolve_code_reference(settings.encoder, "encoder")
        fingerprints["encoder"] = compute_code_fingerprint(encoder, isinstance(settings.encoder, str))
    policy = load_policy(settings.model, encoder=settings.encoder, action_bounds=settings.action_bounds)
    policy.to(Device.select(settings.device).torch_device)
    if settings.env is None:
        return _evaluate_off_policy(settings, policy, None, fingerprints, progress)
    with closing(Simulator(settings)) as simulator:
        assert simulator.env_spec.action_space is not None
        policy.adopt_spaces(
            simulator.env_spec.observation_space, simulator.env_spec.action_space, f"env {simulator.name}"
        )
        if settings.data is not None:
            return _evaluate_off_policy(settings, policy, simulator.env_spec.time_limit, fingerprints, progress)
        fingerprints["env"] = simulator.fingerprint
        name = f"eval-{Path(settings.model).resolve().name}"
        with claim_run_directory(name, settings, fingerprints, simulator.fingerprint_inputs) as (
            run_directory,
            settings,
        ):
            _run_episodes(run_directory, settings, simulator, policy, fingerprints, progress)
            summary = summarize_returns(run_directory.read_records(EPISODES)) | {
                "out": str(run_directory.path),
                "record": settings.record,
            }
            run_directory.write_json(SUMMARY, summary)
            return summary


def _run_episodes(
    run_directory: RunDirectory,
    settings: ControlEvalSettings,
    simulator: Simulator,
    policy: ControlPolicy,
    fingerprints: dict[str, str],
    progress: Progress,
) -> None:
    """Run the episodes missing from `run_directory`, and write a Minari dataset if `settings.record` is set."""
    with ExitStack() as stack:
        write_trajectory = None
        if settings.record:
            from rollforge.offline_rl.data.minari_writer import open_minari_writer

            previous_summary = (
                read_json(run_directory.path / SUMMARY) if (run_directory.path / SUMMARY).exists() else {}
            )
            is_done = (previous_summary.get("record"), previous_summary.get("episodes")) == (
                settings.record,
                settings.samples,
            )
            if is_done and Path(settings.record).exists():
                return
            write_trajectory = stack.enter_context(
                open_minari_writer(Path(settings.record), *_get_spaces(simulator, policy))
            )
        run_directory.write_metadata(settings.to_record(), fingerprints)
        # The run directory stores only returns, so recording reruns every episode.
        completed_keys = resume_evaluation(run_directory, progress, settings.samples, rerun_all=bool(write_trajectory))
        finished_samples = {sample for _, sample in completed_keys}
        runner = ControlRunner(
            simulator,
            policy,
            seed=settings.seed,
            temperature=settings.temperature or 0,
            concurrency=settings.concurrency,
            keeps_steps=bool(write_trajectory),
        )
        with (
            run_directory.open_appender(EPISODES) as append_record,
            progress.show_bar(len(finished_samples), settings.samples),
        ):
            for episode, trajectory in runner.run_episodes(
                sample for sample in range(settings.samples) if sample not in finished_samples
            ):
                append_record({"task_id": simulator.name, **vars(episode)})
                progress.advance()
                if write_trajectory and trajectory:
                    write_trajectory(trajectory)
        require_finished_episode(run_directory.read_records(EPISODES))


def _get_spaces(simulator: Simulator, policy: ControlPolicy) -> list[Any]:
    """Return the spaces of recorded episodes, whose text and unused observation parts are encoded by the policy."""
    leaves = (leaf for _, leaf in iter_leaves(policy.observation_space))
    is_encoded = any(isinstance(leaf, TextCategory | UnusedPart) for leaf in leaves)
    observation_space = policy.observation_space if is_encoded else simulator.env_spec.observation_space
    return [observation_space, simulator.env_spec.action_space]


def require_finished_episode(episodes: Iterable[dict[str, Any]]) -> None:
    """Raise an error that quotes the first failure if every episode failed."""
    raise_if_all_failed([episode["error"] for episode in episodes], "episodes in env")


def _evaluate_off_policy(
    settings: ControlEvalSettings,
    policy: ControlPolicy,
    time_limit: int | None,
    fingerprints: dict[str, str],
    progress: Progress,
) -> dict[str, Any]:
    """Return the off-policy estimates for `settings.data`, reusing the stored summary if there is one."""
    dataset = load_dataset(settings.data, settings, policy.get_env_spec(time_limit))
    progress.log_info(format_dataset_report(build_dataset_report(dataset)))
    fingerprints["data"] = dataset.fingerprint
    name = f"estimate-{Path(settings.model).resolve().name}"
    with claim_run_directory(name, settings, fingerprints) as (run_directory, settings):
        if not (run_directory.path / SUMMARY).exists():
            run_directory.write_metadata(settings.to_record(), fingerprints)
            limit = settings.max_episode_steps or time_limit
            summary = estimate_value(policy, dataset, settings, limit, progress)
            run_directory.write_json(FQE_VALUES, summary.pop("fqe_values"))  # for `compare`
            run_directory.write_json(SUMMARY, summary | {"out": str(run_directory.path)})
        return read_json(run_directory.path / SUMMARY) | {"out": str(run_directory.path)}


def summarize_returns(episodes: Iterable[dict[str, Any]]) -> dict[str, Any]:
    """Return statistics of the finished episodes' returns, and the five most common causes of failure."""
    returns = []
    total_length = 0
    terminated_count = 0
    causes = Counter[str]()
    for episode in episodes:
        if episode["reward"] is None:
            causes[episode["error"].rpartition("\n")[2][:200]] += 1
        else:
            returns.append(episode["reward"])
            total_length += episode["length"]
            terminated_count += episode["terminated"]
    return {
        "episodes": len(returns),
        "failed": causes.total(),
        "mean_reward": fmean(returns),
        "interval": compute_mean_interval(returns),
        "standard_error": compute_standard_error(returns),
        "min_reward": min(returns),
        "max_reward": max(returns),
        "mean_length": total_length / len(returns),
        "terminated_share": terminated_count / len(returns),
        "failure_causes": dict(causes.most_common(5)),
    }


def format_control_summary(summary: dict[str, Any]) -> str:
    """Format the summary of `evaluate_control` for the terminal."""
    if "estimates" in summary:
        return format_estimates(summary)
    interval = " (95% interval {:.5g} to {:.5g})".format(*summary["interval"]) if summary["interval"] else ""
    lines = [
        f"Mean return {summary['mean_reward']:.5g}{interval}, over {summary['episodes']} episodes.",
        f"Returns run from {summary['min_reward']:.5g} to {summary['max_reward']:.5g}. The mean length is "
        f"{summary['mean_length']:.1f} steps, and {summary['terminated_share']:.0%} terminated.",
        *(f"{count} failed with: {truncate_to_line(cause, 200)}" for cause, count in summary["failure_causes"].items()),
    ]
    if summary["record"]:
        lines.append(f"The episodes are in {summary['record']}, as a Minari data set.")
    return "\n".join(lines)
