"""Continues an off-policy objective on batches that mix logged and online transitions."""

from dataclasses import replace

import numpy as np
import torch

from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.learner.learner import Learner
from rollforge.learner.objective import MetricSums
from rollforge.offline_rl.data.spaces import Array
from rollforge.offline_rl.replay_buffer import ReplayBuffer, TransitionBatch
from rollforge.utils.seeds import derive_seed

# The bounds of the default. With half of each batch from the first few online transitions, a policy can collapse.
_MIN_OFFLINE_FRACTION = 0.5
_MAX_OFFLINE_FRACTION = 0.95


class MixedUpdater:
    """Samples `offline_fraction` of each batch from `logged_buffer`, if any, and the rest from online transitions."""

    def __init__(
        self, learner: Learner, settings: ControlTrainSettings, logged_buffer: ReplayBuffer | None, local_rows: slice
    ) -> None:
        self.learner = learner
        self._settings = settings
        self._logged_buffer = logged_buffer
        self._local_rows = local_rows

    def run_round(self, online_buffer: ReplayBuffer, new_step_count: int) -> MetricSums:
        """Run `update_ratio` updates for each new step, and return the last one's metrics and the counts."""
        update_count = max(1, round(self._settings.update_ratio * new_step_count))
        for remaining in reversed(range(update_count)):
            batch = self.sample_batch(online_buffer, self.learner.updates_begun + 1)
            metrics = self.learner.run_update(replace(batch, is_logged=not remaining))
        return {**metrics, "updates": update_count, "rows": update_count * self._settings.batch_size}

    def sample_batch(self, online_buffer: ReplayBuffer, update: int) -> TransitionBatch:
        """Return this learner's rows of the batch of `update`. Rows are drawn uniformly, with replacement."""
        settings = self._settings
        rng = np.random.default_rng(derive_seed(settings.seed, "online batch", update))
        global_steps = rng.integers(len(online_buffer.dataset), size=settings.batch_size)
        logged_count = 0
        if self._logged_buffer:
            fraction = settings.offline_fraction
            if fraction is None:
                logged_size = len(self._logged_buffer.dataset)
                fraction = logged_size / (logged_size + len(online_buffer.dataset))
                fraction = min(max(fraction, _MIN_OFFLINE_FRACTION), _MAX_OFFLINE_FRACTION)
            logged_count = min(round(fraction * settings.batch_size), settings.batch_size - 1)
            global_steps[:logged_count] = rng.choice(self._logged_buffer.usable_steps, logged_count)
        steps_by_buffer = np.split(global_steps[self._local_rows], [max(0, logged_count - self._local_rows.start)])
        parts = [
            self._gather_tensors(buffer, steps)
            for buffer, steps in zip((self._logged_buffer, online_buffer), steps_by_buffer, strict=True)
            if buffer and (len(steps) or (buffer is online_buffer and not len(steps_by_buffer[0])))
        ]
        obs, next_obs, (actions, rewards, discounts, *returns) = (
            [torch.cat(tensors) for tensors in zip(*groups, strict=True)] for groups in zip(*parts, strict=True)
        )
        return TransitionBatch(
            obs=obs,
            actions=actions,
            rewards=rewards,
            discounts=discounts,
            next_obs=next_obs,
            step=update,
            size=settings.batch_size,
            local_rows=self._local_rows,
            seed=settings.seed,
            returns=returns[0] if returns else None,
        )

    def _gather_tensors(self, buffer: ReplayBuffer, steps: Array) -> list[list[torch.Tensor]]:
        """Return the tensors of obs, those of next_obs, and the actions, rewards, discounts and any returns."""
        columns = [buffer.get_actions(steps), *buffer.get_rewards_and_discounts(steps)]
        if self._settings.algorithm_spec.is_calibrated_online:
            columns.append(buffer.get_returns(steps))
        return [list(buffer.get_step_observations(steps)), list(buffer.get_next_observations(steps)), columns]
