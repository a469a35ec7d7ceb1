"""Off-policy evaluation: estimates a policy's discounted return from a dataset that another policy collected."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rollforge.config.offline_rl import ControlEvalSettings
from rollforge.errors import InputError
from rollforge.evaluation.statistics import compute_standard_error, compute_t_quantile
from rollforge.offline_rl.data.dataset import OfflineDataset, compute_timesteps
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.evaluation.fqe import ENSEMBLE_SIZE, Fqe
from rollforge.offline_rl.evaluation.importance_sampling import Estimate, ImportanceWeights
from rollforge.offline_rl.evaluation.memory_features import remove_memory
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.utils.progress import Progress

_MIN_RELIABLE_SAMPLE_SIZE = 30
_MIN_INITIAL_STATES = 10
_MAX_STEPS = 10_000_000  # the estimators hold several arrays with a value for each step in memory
_ESTIMATOR_LABELS = {"is": "IS", "wis": "WIS", "dr": "doubly robust", "fqe": "FQE"}


def estimate_value(
    policy: ControlPolicy,
    dataset: OfflineDataset,
    settings: ControlEvalSettings,
    time_limit: int | None,
    progress: Progress,
) -> dict[str, Any]:
    """Return a summary with the IS, WIS, doubly robust and FQE estimates of the policy's value.

    All four estimate the discounted return from the dataset's initial states, up to the time limit. Raise InputError if
    the dataset has no complete episodes, or has an impossible action probability.
    """
    if dataset.is_shuffled:
        raise InputError(
            "Estimates need complete episodes, but the rows of data are not consecutive steps. Add an episode column."
        )
    gamma = settings.gamma or policy.metadata.gamma
    horizon = time_limit or (int(dataset.lengths.max()) if _find_truncated_episodes(dataset).any() else None)
    total_episode_count = len(dataset.lengths)
    policy, dataset = remove_memory(policy, dataset.sample_episodes(_MAX_STEPS))
    is_discrete = not len(policy.action_layout.continuous_columns)
    temperature = settings.temperature
    if temperature is None:
        temperature = float(not is_discrete and dataset.logprobs is not None)
    actions = policy.scale_logged_actions(dataset)
    timesteps = compute_timesteps(dataset.starts)
    warnings = []
    rewards = np.where(timesteps < (horizon or math.inf), dataset.rewards, 0)

    fqe = Fqe(policy, dataset, actions, gamma=gamma, horizon=horizon, temperature=temperature, seed=settings.seed)
    with progress.show_bar(0, fqe.updates):
        fqe.fit_critic(progress.advance)
    start_values = fqe.compute_initial_values()
    member_means = start_values.mean(1)
    episode_means = start_values.mean(0)
    margin = compute_t_quantile(ENSEMBLE_SIZE - 1) * math.hypot(
        member_means.std(ddof=1), compute_standard_error(episode_means.tolist()) or 0
    )
    value = float(episode_means.mean())
    unavailable = Estimate(None, None)
    sample_size = None
    estimates = {
        "is": unavailable,
        "wis": unavailable,
        "dr": unavailable,
        "fqe": Estimate(value, [value - margin, value + margin]),
    }

    if len(dataset.lengths) < total_episode_count:
        warnings.append(
            f"The dataset has more than {_MAX_STEPS:,} steps, so the estimates use a random sample of "
            f"{len(dataset.lengths):,} of its {total_episode_count:,} episodes."
        )
    if len(dataset.lengths) < _MIN_INITIAL_STATES:
        warnings.append(
            f"The value is averaged over the dataset's initial states, and there are only {len(dataset.lengths)}. "
            "--max-episode-steps splits a dataset without an episode column into more episodes."
        )
    if dataset.logprobs is None:
        warnings.append("The dataset has no action_prob or action_logp, which every estimator but FQE needs.")
    elif not (is_discrete or temperature):
        warnings.append("A greedy continuous policy has no density, so only FQE applies. Give --temperature 1.")
    else:
        impossible_steps = np.flatnonzero(dataset.logprobs == -np.inf)
        if impossible_steps.size or (is_discrete and dataset.logprobs.max() > 1e-4):
            step = int(impossible_steps[0] if impossible_steps.size else dataset.logprobs.argmax())
            raise InputError(
                f"data, step {step + 1}, field 'action_prob': it is {math.exp(dataset.logprobs[step]):.4g}, "
                "which cannot be the probability of an action that was taken."
            )
        weights = ImportanceWeights(
            _compute_target_logprobs(policy, dataset, actions, temperature) - dataset.logprobs, dataset.starts, gamma
        )
        sample_size = weights.effective_sample_size
        estimates |= {
            "is": weights.estimate_ordinary(rewards),
            "wis": weights.estimate_weighted_return(rewards),
            "dr": weights.estimate_weighted_return(fqe.compute_td_errors(), episode_means),
        }
        if sample_size < _MIN_RELIABLE_SAMPLE_SIZE:
            warnings.append(
                f"The effective sample size is below {_MIN_RELIABLE_SAMPLE_SIZE}, so IS, "
                "WIS and doubly robust are unreliable."
            )
        if short_episode_count := int((_find_truncated_episodes(dataset) & (dataset.lengths < (horizon or 0))).sum()):
            warnings.append(
                f"{short_episode_count} episodes were truncated before the time limit. "
                "IS and WIS omit their later rewards."
            )
    estimator = "dr" if sample_size is not None and sample_size >= _MIN_RELIABLE_SAMPLE_SIZE else "fqe"
    return {
        "episodes": len(dataset.lengths),
        "failed": 0,
        "mean_reward": estimates[estimator].value,
        "interval": estimates[estimator].interval,
        "estimator": estimator,
        "estimates": {name: vars(estimate) for name, estimate in estimates.items()},
        "effective_sample_size": sample_size,
        "logged_value": float((rewards * gamma**timesteps).sum() / len(dataset.lengths)),
        "gamma": gamma,
        "time_limit": horizon,
        "temperature": temperature,
        "notes": warnings,
        "fqe_values": {"members": member_means.tolist(), "episodes": episode_means.tolist()},
    }


def _find_truncated_episodes(dataset: OfflineDataset) -> Array:
    is_truncated: Array = ~dataset.terminated[dataset.starts[1:] - 1]
    return is_truncated


@torch.no_grad()
def _compute_target_logprobs(
    policy: ControlPolicy, dataset: OfflineDataset, actions: Tensor, temperature: float
) -> Array:
    """Return the policy's log-prob of each logged action, as a density in the dataset's action units."""
    parts = []
    for block, observation in policy.iter_observations(dataset):
        block_actions = actions[block]
        if not temperature:
            is_equal = policy.actor.get_greedy_action(observation) == block_actions
            parts.append(is_equal.view(len(is_equal), -1).all(1).float().log())
        elif policy.metadata.network_config.is_discrete:
            logprobs = policy.actor.compute_logprob(
                observation, block_actions.clamp(max=policy.actions.size - 1), temperature
            )
            parts.append(logprobs.where(block_actions < policy.actions.size, -math.inf))
        else:
            parts.append(policy.actor.compute_logprob(observation, block_actions, temperature))
    return (torch.cat(parts).cpu().double() - policy.compute_log_jacobian(dataset.unit_actions)).numpy()


def format_estimates(summary: dict[str, Any]) -> str:
    """Format the summary of `estimate_value` as a table for the terminal."""
    mode = f"sampling at temperature {summary['temperature']:g}" if summary["temperature"] else "acting greedily"
    limit = f", over at most {summary['time_limit']} steps" if summary["time_limit"] else ""
    lines = [f"The return of the policy {mode}, discounted by {summary['gamma']:g}{limit}:"]
    for name, estimate in summary["estimates"].items():
        value = "none" if estimate["value"] is None else f"{estimate['value']:.5g}"
        interval = "95% interval {:.5g} to {:.5g}".format(*estimate["interval"]) if estimate["interval"] else ""
        lines.append(f"  {_ESTIMATOR_LABELS[name]:<15}{value:>11}  {interval}".rstrip())
    lines.append(f"  {'logged policy':<15}{summary['logged_value']:>11.5g}")
    if summary["effective_sample_size"] is not None:
        lines.append(
            f"Effective sample size: {summary['effective_sample_size']:.1f} of {summary['episodes']} episodes."
        )
    return "\n".join(lines + summary["notes"])
