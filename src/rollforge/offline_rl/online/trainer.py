"""The training loop of a run with online steps. After the offline updates, each environment step is a run step."""

from dataclasses import dataclass

import torch

from rollforge.cluster.learner_group import LearnerGroup
from rollforge.distributed.process_group import partition_rows
from rollforge.offline_rl.models.policy import ControlPolicy
from rollforge.offline_rl.online.collector import Collector
from rollforge.offline_rl.online.worker import OnlineLearner, OnlineRound
from rollforge.offline_rl.trainer import OfflineTrainer
from rollforge.utils.interrupts import defer_interrupts


@dataclass
class OnlineTrainer(OfflineTrainer):
    """Alternates between collecting a round of transitions in the driver process and updating from it."""

    learners: LearnerGroup[OnlineLearner]
    collector: Collector

    def __post_init__(self) -> None:
        self.run.extensions.append(self.collector)

    def run_steps(self) -> None:
        """Run the remaining offline updates, and then the remaining online rounds."""
        super().run_steps()
        settings = self.settings
        if self.run.trainer_state.step == settings.steps:
            self._save_checkpoint()  # the offline result, which online training then never overwrites
            if not self.run.is_evaluated:
                self.run_validation()
            self.run.progress.log_info(f"Training online, for {settings.online_steps:,} environment steps.")
        elif self._has_completed_period(settings.eval_every) and not self.run.is_evaluated:
            self.run_validation()
        self.learners.broadcast_call(OnlineLearner.start_online_training)
        policy = self.load_current_policy()
        while self.run.trainer_state.step < settings.total_steps:
            self._run_round(policy)
            if settings.checkpoint_every and self._has_completed_period(settings.checkpoint_every):
                self._save_checkpoint()
            if self._has_completed_period(settings.eval_every):
                self.run_validation()

    def run_validation(self) -> None:
        self.collector.release_singleton()
        super().run_validation()

    def _run_round(self, policy: ControlPolicy) -> None:
        """Load the learners' actor into `policy`, collect a round with it, and update from that round."""
        settings = self.settings
        tensors = self.learners.broadcast_call(OnlineLearner.serialize_actor)
        policy.actor.load_state_dict({name: torch.tensor(array) for name, array in tensors.items()})
        first_env_step = self.run.trainer_state.step - settings.steps
        env_steps = range(first_env_step, min(first_env_step + settings.steps_per_round, settings.online_steps))
        transitions, episode_metrics = self.collector.collect_transitions(policy, env_steps)
        step = settings.steps + env_steps.stop
        with defer_interrupts() as begin_deferring:
            rounds = [OnlineRound(step, transitions)] * settings.learners
            metrics = self.learners.run_update(rounds, step, begin_deferring)
            self.collector.commit_state()
            row_slices = partition_rows(int(metrics.pop("rows")), settings.learners)
            metrics |= {"env_steps": env_steps.stop, **episode_metrics}
            self.run.finish_step(step, [rows.stop - rows.start for rows in row_slices], metrics)

    def _has_completed_period(self, period: int) -> bool:
        """Return whether the latest round reached or passed a step that is a multiple of `period`."""
        step = self.run.trainer_state.step
        return step // period > (step - self.settings.steps_per_round) // period

    def _save_checkpoint(self) -> None:
        if self.run.directory.get_last_checkpoint_step() < self.run.trainer_state.step:
            self.run.save_checkpoint()
