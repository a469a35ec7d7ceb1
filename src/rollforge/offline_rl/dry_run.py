"""`--dry-run` for a control run: its placement and an estimate of each learner's memory."""

import math
from typing import Any

from rollforge.cluster.dry_run import report_plan
from rollforge.cluster.runtime import plan_placement
from rollforge.config.offline_rl import ControlTrainSettings
from rollforge.offline_rl.data.dataset import PARTITION_STEPS
from rollforge.offline_rl.device_selection import count_actions_per_row
from rollforge.offline_rl.inputs import ControlInputs


def plan_control_run(settings: ControlTrainSettings, inputs: ControlInputs) -> dict[str, Any]:
    """Report and return the run's placement and the estimated memory of each learner, without training."""
    from rollforge.distributed.device import Device
    from rollforge.distributed.process_group import ProcessGroupContext
    from rollforge.offline_rl.worker import ControlLearner

    placement = plan_placement(settings)
    learner = ControlLearner(ProcessGroupContext(Device.select("cpu")), settings, inputs.dataset, inputs.warm_start)
    row_count = -(-settings.batch_size // settings.learners)
    state_bytes = sum(shard.tensor.nbytes for shard in learner.learner.iter_state())
    actions_per_row = count_actions_per_row(settings, learner.policy.metadata.network_config.is_discrete)
    frame_size = sum(math.prod(leaf.shape) for leaf in learner.policy.observations.leaves)
    frame_count = 1 + settings.history + settings.recurrent * -(-settings.burn_in // settings.sequence_length)
    observation_size = frame_count * frame_size
    if settings.recurrent:
        observation_size += frame_count * settings.recurrent_size
    row_bytes = 12 * settings.critics * actions_per_row * sum(settings.hidden) + 32 * observation_size
    learner_bytes = state_bytes * 4 // 3 + row_count * row_bytes + 64 * min(len(inputs.dataset or ()), PARTITION_STEPS)
    if not settings.algorithm_spec.is_tuned_by_ppo:
        learner_bytes += min(settings.online_steps, settings.replay_size) * (12 * frame_size + 128)
    lines = [f"Networks: replicated, with up to {row_count} rows of each batch on a learner."]
    return report_plan(settings, placement, {"learner": learner_bytes}, lines)
