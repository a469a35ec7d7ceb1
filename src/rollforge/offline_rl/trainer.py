"""The offline RL training loop: runs updates in chunks, records metrics and evaluates periodically."""

import time
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import torch

from rollforge.cluster.learner_group import LearnerGroup
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.distributed.process_group import partition_rows
from rollforge.offline_rl.data.dataset import OfflineDataset
from rollforge.offline_rl.evaluation.evaluator import require_finished_episode
from rollforge.offline_rl.evaluation.memory_features import remove_memory
from rollforge.offline_rl.evaluation.validation import FqeValidator
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.models.policy_files import build_policy
from rollforge.offline_rl.rollout import ControlRunner
from rollforge.offline_rl.simulator import Simulator
from rollforge.offline_rl.worker import ControlLearner
from rollforge.runs.best_model import update_best_model
from rollforge.runs.directory import EVAL_EPISODES
from rollforge.runs.state import RunState
from rollforge.types import Metrics
from rollforge.utils.interrupts import defer_interrupts

_CHUNK_SECONDS = 1.0  # the target duration of a chunk of updates, during which Ctrl-C is deferred


@dataclass
class OfflineTrainer:
    """Runs the training loop in the driver process: dispatches updates to the learners and evaluates the policy."""

    run: RunState
    settings: ControlTrainSettings
    learners: LearnerGroup[ControlLearner]
    make_encoder: Any
    simulator: Simulator | None
    held_out: OfflineDataset | None
    fqe_validator: FqeValidator | None

    def run_training(self) -> None:
        """Resume from the last checkpoint, if any, and train until the run's last step."""
        self.run.restore_checkpoint(self.run_validation)
        if self.run.is_evaluation_due(self.settings.eval_every):
            self.run_validation()
        with self.run.track_steps():
            self.run_steps()
        if not self.run.is_evaluated:
            self.run_validation()

    def run_steps(self) -> None:
        """Run the updates that remain until `settings.steps`, with the evaluations between them."""
        settings = self.settings
        step = self.run.trainer_state.step
        max_updates = 1
        row_slices = partition_rows(settings.batch_size, settings.learners)
        while step < settings.steps:
            periods = (settings.log_every, settings.eval_every, settings.checkpoint_every or settings.steps)
            update_count = min(max_updates, settings.steps - step, *(period - step % period for period in periods))
            step = step + update_count
            start_time = time.perf_counter()
            with defer_interrupts() as begin_deferring:
                metrics = self.learners.run_update([update_count] * settings.learners, step, begin_deferring)
                max_updates = max(1, int(_CHUNK_SECONDS * update_count / (time.perf_counter() - start_time)))
                is_logged = step % settings.log_every == 0 or step in (1, settings.steps)
                self.run.finish_step(
                    step, [update_count * (rows.stop - rows.start) for rows in row_slices], metrics, is_logged
                )
            if self.run.is_evaluation_due(settings.eval_every):
                self.run_validation()

    def load_current_policy(self) -> ControlPolicy:
        """Fetch the current weights from the learners, and return them as a policy on the CPU."""
        metadata, tensors = self.learners.broadcast_call(ControlLearner.serialize_policy)
        return build_policy(metadata, tensors, self.make_encoder)

    def run_validation(self) -> None:
        """Evaluate the current policy in the simulator and on the held-out dataset, and update the logs and best/.

        Every evaluation uses the same initial states, so a change in return reflects a change in the policy.
        """
        if not (self.simulator or self.held_out):
            return
        step = self.run.trainer_state.step
        policy = self.load_current_policy()
        metrics = {}
        if self.simulator:
            runner = ControlRunner(self.simulator, policy, self.settings.seed)
            episodes = [
                {"step": step, **vars(episode)} for episode, _ in runner.run_episodes(range(self.settings.eval_samples))
            ]
            self.run.directory.append_records(EVAL_EPISODES, episodes)
            require_finished_episode(episodes)
            returns = [episode["reward"] for episode in episodes if episode["reward"] is not None]
            metrics["eval_reward"] = fmean(returns)
            self.run.progress.log_info(
                f"Mean return at step {step}: {fmean(returns):.5g}, over {len(returns)} episodes."
            )
        if self.held_out and step:
            metrics |= (agreement := compute_held_out_agreement(policy, self.held_out))
            self.run.progress.log_info(
                "  ".join(f"{name} at step {step}: {value:.4g}" for name, value in agreement.items())
            )
        if self.fqe_validator and (step or self.settings.model):
            metrics["eval_fqe"] = self.fqe_validator.estimate_return(policy)
            self.run.progress.log_info(f"Discounted return at step {step}, by FQE: {metrics['eval_fqe']:.5g}.")
        if (best_metric := "eval_reward" if self.simulator else "eval_fqe") in metrics:
            update_best_model(self.run.directory, {"step": step} | metrics, best_metric, 1, policy.save_policy)
        if metrics:
            self.run.record_evaluation(metrics)


@torch.no_grad()
def compute_held_out_agreement(policy: ControlPolicy, dataset: OfflineDataset) -> Metrics:
    """Return the policy's accuracy on the logged categories, and its root mean square error on continuous values.

    A step counts as accurate if all of its categorical parts match.
    """
    policy, dataset = remove_memory(policy, dataset)
    layout = policy.action_layout
    match_count = 0
    squared_error = 0.0
    for block, observation in policy.iter_observations(dataset):
        predicted = policy.actions.to_dataset_actions(policy.get_greedy_action(observation)).cpu().numpy()
        errors = (predicted - dataset.actions[block]).reshape(len(predicted), -1)
        match_count += int((errors[:, layout.categorical_columns] == 0).all(1).sum())
        squared_error += float((errors[:, layout.continuous_columns] ** 2).sum())
    metrics = {}
    if len(layout.categorical_columns):
        metrics["held_out_accuracy"] = match_count / len(dataset)
    if value_count := len(dataset) * len(layout.continuous_columns):
        metrics["held_out_action_error"] = (squared_error / value_count) ** 0.5
    return metrics
