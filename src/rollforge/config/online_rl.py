"""The settings of online fine-tuning for a control policy."""

from typing import Annotated

from rollforge.config.algorithm import Fraction, UsedBy
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS
from rollforge.config.base import Count, MutableOnResume, Positive, Settings, StepCount, define_setting

_USED_BY_PPO = UsedBy(*(name for name, spec in CONTROL_ALGORITHMS.items() if spec.is_tuned_by_ppo))
_USED_OFF_POLICY = UsedBy(*(name for name, spec in CONTROL_ALGORITHMS.items() if not spec.is_tuned_by_ppo))


class OnlineSettings(Settings):
    """The settings of the online steps. They may be added to a finished offline run."""

    online_steps: Annotated[StepCount, MutableOnResume] = define_setting(
        0, "Number of steps in env to train on, after the offline steps. bc and marwil continue with PPO."
    )
    env_workers: Annotated[int, MutableOnResume] = define_setting(
        0, "Number of CPU actors that step the online_envs copies. At 0, they run in this process.", ge=0, le=4096
    )
    online_envs: Annotated[Count, MutableOnResume] = define_setting(
        10, "Number of copies of env that online training steps together.", le=65536
    )
    round_steps: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Environment steps that are collected between updates. Default: 2000 for PPO, and otherwise 100."
    )
    update_ratio: Annotated[Positive, MutableOnResume, _USED_OFF_POLICY] = define_setting(
        1.0, "CQL, IQL: the number of updates per environment step."
    )
    offline_fraction: Annotated[float | None, MutableOnResume, _USED_OFF_POLICY] = define_setting(
        None,
        "CQL, IQL: the fraction of each online batch that comes from data. Default: its share of all transitions, "
        "limited to 0.5..0.95.",
        ge=0,
        lt=1,
    )
    replay_size: Annotated[Count, MutableOnResume, _USED_OFF_POLICY] = define_setting(
        1_000_000, "CQL, IQL: the number of latest online transitions to keep."
    )
    epochs_per_round: Annotated[Count, MutableOnResume, _USED_BY_PPO] = define_setting(
        10, "PPO: the number of passes over each round's transitions."
    )
    gae_lambda: Annotated[Fraction, MutableOnResume, _USED_BY_PPO] = define_setting(0.95, "PPO: GAE's lambda.")
    target_kl: Annotated[Positive, MutableOnResume, _USED_BY_PPO] = define_setting(
        0.02, "PPO: the KL divergence per round to which the learning rate adapts, up to lr."
    )
    exploration_std: Annotated[Positive, MutableOnResume, _USED_BY_PPO] = define_setting(
        0.1, "PPO: the minimum initial standard deviation of a continuous action, whose range is -1..1.", le=1
    )


# These affect the result, so they are fixed once an online step has been checkpointed.
ONLINE_TRAINING_SETTINGS = [name for name in OnlineSettings.model_fields if name not in ("online_steps", "env_workers")]
