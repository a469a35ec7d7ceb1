"""Evaluates a language model on held-out tasks and data during training, and saves the best model."""

import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import chain
from pathlib import Path
from statistics import fmean

from rollforge.cluster.learner_group import LearnerGroup
from rollforge.config.eval_sets import DEFAULT_SET
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError, suggest_closest_name
from rollforge.learner.batching import LocalBatch, partition_episodes
from rollforge.rollout.batch import collect_episodes
from rollforge.rollout.metrics import compute_episode_metrics
from rollforge.rollout.runner import EpisodeRunner
from rollforge.rollout.token_policy import TokenPolicy
from rollforge.runs.best_model import update_best_model
from rollforge.runs.directory import EVAL_EPISODES
from rollforge.runs.state import RunState
from rollforge.training.dataset_source import DatasetSource
from rollforge.training.rollout_source import record_step_episodes
from rollforge.training.workers import LearnerWorker
from rollforge.types import Episode, Metrics, Task, filter_scored_episodes
from rollforge.utils.aio import RunCoroutine
from rollforge.utils.seeds import derive_seed

_RANKED_METRIC = re.compile(r"eval(?:_|/[^/]+/)(reward|loss|accuracy)(?:/.*)?", re.DOTALL)


@dataclass(frozen=True)
class _SetLoss:
    """The loss and any accuracy of a validation set with `row_count` examples or episodes."""

    metrics: Metrics
    row_count: int


def _average_over_sets(losses: list[_SetLoss]) -> Metrics:
    """Return the mean of each metric of `losses`, weighted by the sets' row counts."""
    if len(losses) < 2:
        return losses[0].metrics if losses else {}
    row_counts = [loss.row_count for loss in losses]
    return {name: fmean([loss.metrics[name] for loss in losses], row_counts) for name in losses[0].metrics}


def _format_metrics(metrics: Metrics) -> str:
    return ", ".join(f"{name} {value:.3f}" for name, value in metrics.items())


def get_best_metric(settings: TrainSettings, eval_metrics: Metrics) -> tuple[str, int]:
    """Return the name of the metric that ranks evaluations, and 1 if higher is better or -1 if lower is.

    Raise InputError if `eval_metrics` has no reward, loss or accuracy that is named `best_metric`.
    """
    name = settings.best_metric or ("eval_reward" if "eval_reward" in eval_metrics else "eval_loss")
    quantities = {metric: match[1] for metric in eval_metrics if (match := _RANKED_METRIC.fullmatch(metric))}
    if name not in quantities:
        raise InputError(
            f"best_metric is '{name}', but should be one of: {', '.join(quantities)}."
            f"{suggest_closest_name(name, quantities)}"
        )
    return name, -1 if quantities[name] == "loss" else 1


@dataclass
class Validator:
    """Computes the reward on held-out `tasks` and the loss on held-out `examples`, both keyed by validation set.

    `eval_QUANTITY` is over all sets. With `eval_sets`, each set also has `eval/NAME/QUANTITY`.
    """

    settings: TrainSettings
    learners: LearnerGroup[LearnerWorker]
    runner: EpisodeRunner
    policy: TokenPolicy
    tasks: dict[str, list[Task]]
    examples: dict[str, DatasetSource]
    export_model: Callable[[Path], None]
    run_coroutine: RunCoroutine

    def run_validation(self, run: RunState) -> Metrics:
        """Evaluate the current weights, and record and return the metrics. With `eval_every`, save the best model."""
        episodes_by_set = self._collect_eval_episodes(run)
        all_episodes = list(chain.from_iterable(episodes_by_set.values()))
        losses_by_set = self._compute_losses_by_set(episodes_by_set)
        totals = self._compute_reward_metrics(all_episodes) | _average_over_sets(list(losses_by_set.values()))
        if not totals:
            return {}
        step = run.trainer_state.step
        run.progress.log_info(f"Held out, at step {step}: {_format_metrics(totals)}")
        eval_metrics = {f"eval_{name}": value for name, value in totals.items()}
        if self.settings.eval_sets:
            for set_name in episodes_by_set | losses_by_set:
                set_metrics = self._compute_reward_metrics(episodes_by_set.get(set_name, []))
                if set_name in losses_by_set:
                    set_metrics |= losses_by_set[set_name].metrics
                run.progress.log_info(f"  {set_name}: {_format_metrics(set_metrics)}")
                eval_metrics |= {f"eval/{set_name}/{name}": value for name, value in set_metrics.items()}
        if self.settings.eval_every:
            best_metric, sign = get_best_metric(self.settings, {"step": step} | eval_metrics)
            update_best_model(run.directory, {"step": step} | eval_metrics, best_metric, sign, self.export_model)
        if "reward" in totals:
            eval_metrics["eval_failed"] = sum(episode.reward is None for episode in all_episodes)
            eval_metrics["eval_reward_errors"] = sum(episode.reward_error is not None for episode in all_episodes)
        run.record_evaluation(eval_metrics)
        return eval_metrics

    def _collect_eval_episodes(self, run: RunState) -> dict[str, list[Episode]]:
        """Sample and record each set's episodes. The seed is fixed, so rewards change only with the weights."""
        if not self.tasks:
            return {}
        settings = self.settings
        step = run.trainer_state.step
        temperature = settings.temperature if settings.eval_temperature is None else settings.eval_temperature
        policy = self.policy.with_temperature(temperature)
        seed = derive_seed(settings.seed, "held out")
        run.progress.log_info(f"Evaluating on {sum(map(len, self.tasks.values()))} held-out tasks.")
        episodes_by_set: dict[str, list[Episode]] = {}
        group_offset = 0
        # One set at a time, so that a set's seeds and reward floor do not depend on the others.
        for name, tasks in self.tasks.items():
            episodes_by_set[name] = self.run_coroutine(
                collect_episodes(self.runner, policy, tasks, settings.eval_samples, step, seed)
            )
            for episode in episodes_by_set[name]:
                episode.group += group_offset
            group_offset += len(tasks)
        # Logged after all sampling, so that an interrupt leaves no partial evaluation.
        for name, episodes in episodes_by_set.items():
            description = "of the held-out tasks" if name == DEFAULT_SET else f"of the validation set '{name}'"
            record_step_episodes(run.directory, run.progress, EVAL_EPISODES, episodes, description)
        return episodes_by_set

    def _compute_reward_metrics(self, episodes: list[Episode]) -> Metrics:
        """Return the mean reward, in total and by name, or nothing if there are no rewards."""
        if not (episodes and self.settings.is_scored):
            return {}
        metrics = compute_episode_metrics(episodes, is_mixture=len(self.runner.environments) > 1)
        return {name: value for name, value in metrics.items() if name.split("/")[0] == "reward"}

    def _compute_losses_by_set(self, episodes_by_set: dict[str, list[Episode]]) -> dict[str, _SetLoss]:
        """Return the loss on each set's examples or, with a teacher, on its episodes."""
        losses = {
            name: _SetLoss(self._compute_loss_metrics(examples.iter_all_batches()), examples.example_count)
            for name, examples in self.examples.items()
        }
        if self.settings.teacher:
            for name, episodes in episodes_by_set.items():
                scored = filter_scored_episodes(episodes)
                batches = [partition_episodes(scored, scored, self.settings.mesh_shape.data_parallel_size)]
                losses[name] = _SetLoss(self._compute_loss_metrics(batches), len(scored))
        return losses

    def _compute_loss_metrics(self, batches: Iterable[list[LocalBatch]]) -> Metrics:
        """Return `loss` and, for preference data, `accuracy`, summed over `batches` and ranks."""
        sums: Counter[str] = Counter()
        for local_batches in batches:
            for rank_metrics in self.learners.scatter_call(LearnerWorker.compute_metrics, local_batches):
                sums.update(rank_metrics)
        return {name: sums[name] for name in ("loss", "accuracy") if name in sums}
