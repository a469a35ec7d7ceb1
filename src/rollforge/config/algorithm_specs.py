"""Declares each built-in algorithm's objective, capabilities and default settings. Does not import PyTorch."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

UNSCORED_ENV = "rollforge.envs.builtin.unscored:unscored"  # the default env for distillation


@dataclass(frozen=True)
class AlgorithmSpec:
    """A language model algorithm. A custom objective has the spec of the built-in one that it extends."""

    objective: str  # module:Class, relative to rollforge.algorithms
    defaults: Mapping[str, Any] = field(default_factory=dict)  # the settings whose defaults differ from GRPO's
    is_online: bool = False  # trains on new rollouts from `env`, not on `data`
    is_policy_gradient: bool = False
    has_group_baseline: bool = False  # an advantage is relative to the other completions of the same task
    clips_ratio: bool = False  # uses PPO's clipped surrogate loss
    has_critic: bool = False
    has_teacher: bool = False
    trains_on_pairs: bool = False  # of a chosen and a rejected completion
    trains_on_labels: bool = False  # of completions that are each good or bad
    precomputes_reference: bool = False  # needs the initial model's log-probs of `data`
    weights_by_advantage: bool = False  # weights logged episodes instead of filtering them by reward
    has_scalar_head: bool = False  # the trained model outputs a score, and generates no completions


@dataclass(frozen=True)
class ControlAlgorithmSpec:
    """An offline RL algorithm for control."""

    objective: str  # module:factory, relative to rollforge.offline_rl.algorithms
    needs_rewards: bool = True
    samples_candidates: bool = False  # evaluates its critics on `candidates` sampled actions per row
    is_tuned_by_ppo: bool = False  # continues online with PPO, not with its own objective
    is_calibrated_online: bool = False  # its online batches have Monte Carlo returns


_make_policy_gradient_spec = partial(AlgorithmSpec, is_online=True, is_policy_gradient=True, clips_ratio=True)
_make_grouped_spec = partial(_make_policy_gradient_spec, has_group_baseline=True)

LANGUAGE_ALGORITHMS = {
    "grpo": _make_grouped_spec("grpo:Grpo"),
    "dr_grpo": _make_grouped_spec("grpo_variants:DrGrpo"),
    "dapo": _make_grouped_spec(
        "grpo_variants:Dapo", {"clip_high": 0.28, "dual_clip": 10, "sampling_rounds": 10, "overlong_share": 0.2}
    ),
    "gspo": _make_grouped_spec("grpo_variants:Gspo", {"clip_low": 3e-4, "clip_high": 4e-4}),
    "cispo": _make_grouped_spec("grpo_variants:Cispo", clips_ratio=False),
    "gdpo": _make_grouped_spec("grpo_variants:Gdpo"),
    "rloo": _make_grouped_spec("grpo_variants:Rloo", {"kl": 0.05}),
    "reinforce_pp": _make_policy_gradient_spec("reinforce_pp:ReinforcePlusPlus"),
    "ppo": _make_policy_gradient_spec(
        "ppo:Ppo", {"clip_high": 0.28, "dual_clip": 10, "epochs_per_step": 4}, has_critic=True
    ),
    "distill": AlgorithmSpec(
        "distill:Distill", {"group_size": 1, "lr": 2e-5, "env": UNSCORED_ENV}, is_online=True, has_teacher=True
    ),
    "sft": AlgorithmSpec("sft:Sft", {"lr": 2e-5}),
    "bc": AlgorithmSpec("sft:Sft", {"lr": 2e-5}),
    "marwil": AlgorithmSpec("sft:WeightedSft", {"lr": 2e-5, "beta": 1}, weights_by_advantage=True),
    "dpo": AlgorithmSpec("dpo:Dpo", {"lr": 1e-6}, trains_on_pairs=True, precomputes_reference=True),
    "kto": AlgorithmSpec("kto:Kto", {"lr": 1e-6}, trains_on_labels=True, precomputes_reference=True),
    "reward_model": AlgorithmSpec(
        "reward_model:BradleyTerry", {"lr": 2e-5}, trains_on_pairs=True, has_scalar_head=True
    ),
}
CONTROL_ALGORITHMS = {
    "bc": ControlAlgorithmSpec("bc:Bc", needs_rewards=False, is_tuned_by_ppo=True),
    "marwil": ControlAlgorithmSpec("marwil:Marwil", is_tuned_by_ppo=True),
    "cql": ControlAlgorithmSpec("cql:build_cql_objective", samples_candidates=True, is_calibrated_online=True),
    "iql": ControlAlgorithmSpec("iql:Iql"),
}

# The names with each capability, for `UsedBy` markers and help text. Other code reads the flags.
ONLINE_ALGORITHMS = [name for name, spec in LANGUAGE_ALGORITHMS.items() if spec.is_online]
DATASET_ALGORITHMS = [name for name, spec in LANGUAGE_ALGORITHMS.items() if not spec.is_online]
POLICY_GRADIENT_ALGORITHMS = [name for name, spec in LANGUAGE_ALGORITHMS.items() if spec.is_policy_gradient]
GROUPED_ALGORITHMS = [name for name, spec in LANGUAGE_ALGORITHMS.items() if spec.has_group_baseline]
CLIPPED_ALGORITHMS = [name for name, spec in LANGUAGE_ALGORITHMS.items() if spec.clips_ratio]
