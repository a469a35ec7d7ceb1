"""The settings of offline RL for control: loading a data set, training on it, and evaluating a policy."""

import json
import os
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from rollforge.config.algorithm import UsedBy
from rollforge.config.algorithm_specs import CONTROL_ALGORITHMS, ControlAlgorithmSpec
from rollforge.config.base import (
    Count,
    JsonObject,
    LocalFile,
    MutableOnResume,
    NonNegative,
    PathString,
    Positive,
    Settings,
    StepCount,
    define_setting,
    parse_json_object,
)
from rollforge.config.job import JobSettings, LoopSettings
from rollforge.config.online_rl import OnlineSettings

GYMNASIUM_PREFIX = "gymnasium:"


def _parse_number_list(value: object) -> object:
    """Convert a string (256,256 or JSON), an array or a tuple to a list. Return any other value unchanged."""
    if isinstance(value, str):
        return json.loads(value if re.fullmatch(r"\s*\[[^]]*(\].*\])?\s*\]\s*", value) else f"[{value}]")
    if hasattr(value, "tolist"):
        return value.tolist()
    if type(value) is tuple:
        return [_parse_number_list(item) if hasattr(item, "tolist") else item for item in value]
    return value


def _parse_layer_sizes(value: object) -> object:
    return [value] if isinstance(value, int) else _parse_number_list(value)


def _coerce_data_paths(value: Any) -> Any:
    """Convert paths to strings, and a list of one path to that path. Raise ValueError for a URL with credentials."""
    if isinstance(value, list | tuple) and value and all(isinstance(item, str | os.PathLike) for item in value):
        paths = [_coerce_data_paths(item) for item in value]
        return paths[0] if len(paths) == 1 else paths
    if isinstance(value, str | os.PathLike):
        if re.search(r"://[^/]*:[^/]*@|://.*\?.*(sig|token|key)", str(value), re.IGNORECASE):
            raise ValueError("it is recorded in the run, so it may contain no password; use an environment variable")
        return os.path.expanduser(value)  # noqa: PTH111
    return value


def _parse_names(value: object) -> object:
    """Convert a comma-separated string, one integer or a list of integers to a list of strings."""
    if isinstance(value, str | int):
        return [name.strip() for name in str(value).split(",") if name.strip()]
    return [str(name) for name in value] if isinstance(value, list | tuple) else value


def _unwrap_single_item(value: object) -> object:
    return value[0] if isinstance(value, list) and len(value) == 1 else value


DatasetSource = Annotated[Any, AfterValidator(_coerce_data_paths)]  # paths, or arrays from Python
Bounds = Annotated[tuple[float | list[float], float | list[float]] | None, BeforeValidator(_parse_number_list)]
CodeReference = PathString | Callable[..., Any] | None
PositiveFraction = Annotated[float, Field(gt=0, le=1)]


class SimulatorSettings(Settings):
    """The settings of a Gymnasium environment."""

    env: Annotated[CodeReference, BeforeValidator(_unwrap_single_item), LocalFile] = define_setting(
        None, "gymnasium:ID, or a Gymnasium class or function as file.py:name or package.module:name."
    )
    env_args: JsonObject = define_setting({}, 'Arguments for the environment, such as {"g": 9.81}.')
    max_episode_steps: Count | None = define_setting(
        None,
        "The episode step limit of the simulator, and of a data set that marks no truncation. Default: the "
        "environment's limit.",
    )


class BoundsSettings(Settings):
    """The bounds of a continuous action space."""

    action_bounds: Bounds = define_setting(
        None,
        "The lower and upper action bounds, such as [-2, 2] or [[0, -1], [5, 1]], if they are not otherwise known.",
    )


class OfflineDatasetSettings(SimulatorSettings, BoundsSettings):
    """The settings that locate and interpret a data set of logged episodes."""

    data: Annotated[DatasetSource, LocalFile, MutableOnResume] = define_setting(
        None, "Logged episodes: a file, a directory, a glob or an object store URL."
    )
    columns: Annotated[dict[str, str | list[str]], BeforeValidator(parse_json_object)] = define_setting(
        {}, 'Maps fields to columns, such as {"obs": ["angle", "speed"], "action": "torque", "cost": "energy"}.'
    )
    agent: Annotated[list[str], BeforeValidator(_parse_names)] = define_setting(
        [], "The agents of a multi-agent data set to use, such as left,right. Default: all, with one shared policy."
    )
    skip_bad_rows: bool = define_setting(
        False, "Skip table rows that have an empty or invalid cell, and truncate the episode at each."
    )
    action_type: Literal["auto", "discrete", "continuous"] = define_setting(
        "auto", "auto, discrete or continuous. auto treats integers without a decimal point as discrete."
    )
    action_scale: Literal["auto", "env", "unit"] = define_setting(
        "auto", "auto, env (actions are in the environment's units) or unit (actions are normalized to -1..1)."
    )
    dones: Literal["auto", "terminated", "truncated"] = define_setting(
        "auto",
        "The meaning of a dones column that is the only end flag. auto: terminated, except at a maximum length that "
        "several episodes share.",
    )


class EncoderSettings(Settings):
    """The settings of a custom observation encoder."""

    encoder: Annotated[CodeReference, LocalFile] = define_setting(
        None,
        "A custom observation encoder, as file.py:name. It takes the observation space and returns a torch.nn.Module.",
    )


class ControlTrainSettings(OnlineSettings, LoopSettings, OfflineDatasetSettings, EncoderSettings):
    """The settings of `train` for a control policy."""

    command = "train"
    title = "control"

    model: Annotated[PathString | None, LocalFile] = define_setting(
        None, "A control run to start from, or its best/ or a checkpoint. It supplies algo and the network sizes."
    )
    steps: Annotated[StepCount, MutableOnResume] = define_setting(
        10_000, "Number of optimizer steps on data. It may be 0 with online_steps."
    )
    batch_size: Count = define_setting(
        256, "Global batch size: transitions per update, summed over all learners.", le=1 << 20
    )
    lr: NonNegative = define_setting(1e-3, "The policy's learning rate.")
    critic_lr: NonNegative = define_setting(
        1e-3, "The learning rate of value networks, critics and CQL's coefficients."
    )
    hidden: Annotated[tuple[Annotated[int, Field(ge=1, le=16384)], ...], BeforeValidator(_parse_layer_sizes)] = (
        define_setting((256, 256), "The widths of the hidden layers, such as 256,256.", min_length=1, max_length=64)
    )
    history: int = define_setting(
        0, "The number of past observations and actions that are stacked with the current observation.", ge=0, le=1024
    )
    recurrent: bool = define_setting(False, "Give each network a GRU over the episode's observations and actions.")
    recurrent_size: Count = define_setting(128, "With recurrent: the size of the GRU's hidden state.", le=16384)
    sequence_length: Count = define_setting(
        16, "With recurrent: the number of consecutive transitions in each training sequence.", le=4096
    )
    burn_in: int = define_setting(
        16,
        "With recurrent: the steps before a sequence that compute its initial state, without gradients.",
        ge=0,
        le=4096,
    )
    action_mask: str = define_setting(
        "auto", "The observation part that masks discrete actions, or none. auto: action_mask, if it exists."
    )
    per_agent: bool = define_setting(False, "Train a separate policy for each agent, in subdirectories of out.")
    gamma: PositiveFraction = define_setting(0.99, "The discount factor.")
    tau: Annotated[PositiveFraction, UsedBy("cql", "iql")] = define_setting(
        0.01, "CQL, IQL: the Polyak averaging coefficient of the target critics."
    )
    critics: Annotated[Count, UsedBy("cql", "iql")] = define_setting(
        2, "CQL, IQL: the number of critics. The minimum of their Q-values is used.", le=100
    )
    beta: Annotated[NonNegative, UsedBy("marwil", "iql")] = define_setting(
        1.0, "MARWIL, IQL: the inverse temperature of the advantage weights. 0 is behavior cloning."
    )
    max_weight: Annotated[Positive, UsedBy("marwil", "iql")] = define_setting(
        100.0, "MARWIL, IQL: the maximum advantage weight of a transition."
    )
    expectile: Annotated[float, UsedBy("iql")] = define_setting(
        0.9, "IQL: the expectile of Q that V learns.", gt=0, lt=1
    )
    cql_weight: Annotated[NonNegative, UsedBy("cql")] = define_setting(
        1.0, "CQL: the weight of the conservative penalty."
    )
    candidates: Annotated[Count, UsedBy("cql")] = define_setting(
        10, "CQL: the number of actions sampled from each of the three proposal distributions.", le=1000
    )
    bc_iters: Annotated[int, UsedBy("cql")] = define_setting(
        0, "CQL: the number of initial updates that train the policy by behavior cloning only.", ge=0
    )
    lagrangian: Annotated[bool, UsedBy("cql")] = define_setting(
        False, "CQL: tune the penalty's weight to keep the Q-value gap at lagrange_threshold."
    )
    lagrange_threshold: Annotated[float, UsedBy("cql")] = define_setting(
        1.0, "CQL: the target Q-value gap for lagrangian, in units of scaled rewards."
    )

    log_every: Annotated[Count, MutableOnResume] = define_setting(100, "Steps between logged metrics.")
    eval_every: Annotated[Count, MutableOnResume] = define_setting(1000, "Steps between evaluations.")
    eval_samples: Count = define_setting(10, "Number of episodes per evaluation in env.")
    eval_data: Annotated[DatasetSource, LocalFile, MutableOnResume] = define_setting(
        None, "Validation data. Without env, best/ is selected by fitted Q evaluation on it."
    )
    eval_fraction: float = define_setting(
        0.0, "The fraction of episodes to hold out for validation, instead of eval_data.", ge=0, lt=1
    )

    @property
    def algorithm_spec(self) -> ControlAlgorithmSpec:
        """The capabilities of `algo`."""
        return CONTROL_ALGORITHMS[str(self.algo)]

    @property
    def total_steps(self) -> int:
        """The run's last step. Each offline update and each online environment step counts as one."""
        return self.steps + self.online_steps

    @property
    def steps_per_round(self) -> int:
        """`round_steps`, or the algorithm's default."""
        return self.round_steps or (2000 if self.algorithm_spec.is_tuned_by_ppo else 100)

    @property
    def needs_ray(self) -> bool:
        """Whether any learner or environment worker runs as a Ray actor."""
        return self.has_remote_learners or self.env_workers > 0

    @model_validator(mode="after")
    def _validate_online_settings(self) -> Self:
        if not self.online_steps:
            if not self.steps:
                raise ValueError("steps and online_steps are both 0, so nothing would be trained")
            for name, field in OnlineSettings.model_fields.items():
                if getattr(self, name) != field.default:
                    raise ValueError(f"{name} is {getattr(self, name)}, but it applies only with online_steps")
        elif self.env is None:
            raise ValueError("online_steps needs env, the environment to train in")
        elif self.per_agent:
            raise ValueError("online_steps needs a single policy, so give agent instead of per_agent")
        elif self.env_workers > self.online_envs:
            raise ValueError(f"env_workers={self.env_workers} exceeds online_envs={self.online_envs}")
        return self

    @model_validator(mode="after")
    def _validate_eval_source(self) -> Self:
        if self.eval_data is not None and self.eval_fraction:
            raise ValueError("give eval_data or eval_fraction, not both")
        return self

    @model_validator(mode="after")
    def _validate_memory(self) -> Self:
        if self.history and self.recurrent:
            raise ValueError("give history or recurrent, not both")
        if self.recurrent and self.batch_size < self.learners:
            raise ValueError(f"batch_size is {self.batch_size}, but recurrent needs a row for each of the learners")
        for name in ("recurrent_size", "sequence_length", "burn_in"):
            if not self.recurrent and getattr(self, name) != type(self).model_fields[name].default:
                raise ValueError(f"{name} is {getattr(self, name)}, but it applies only with recurrent")
        return self


class ControlEvalSettings(JobSettings, OfflineDatasetSettings, EncoderSettings):
    """The settings of `eval` for a control policy."""

    command = "eval"
    title = "control"

    model: Annotated[PathString, LocalFile] = define_setting(..., "A run directory, or its best/ or a checkpoint.")
    samples: Annotated[Count, MutableOnResume] = define_setting(100, "Number of episodes to run in env.")
    temperature: NonNegative | None = define_setting(
        None,
        "0 is greedy, and 1 samples from the trained distribution. Default: 0, but 1 for importance sampling of "
        "continuous actions.",
    )
    concurrency: Annotated[Count, MutableOnResume] = define_setting(16, "Number of copies of env that run in parallel.")
    record: Annotated[PathString | None, MutableOnResume] = define_setting(
        None, "Write the episodes to this directory, as a Minari data set."
    )
    gamma: PositiveFraction | None = define_setting(
        None, "The discount factor of off-policy estimates. Default: the training run's gamma."
    )


class PolicySettings(BoundsSettings, EncoderSettings):
    """The settings for loading a saved policy. They supply values that may be missing from its files."""

    title = "control"
