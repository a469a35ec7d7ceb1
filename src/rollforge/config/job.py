"""The settings that all runs share, and those that all training runs share, for language models and control."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator

from rollforge.config.algorithm import UsedBy
from rollforge.config.algorithm_specs import DATASET_ALGORITHMS, ONLINE_ALGORITHMS, POLICY_GRADIENT_ALGORITHMS
from rollforge.config.base import (
    Count,
    LocalFile,
    MutableOnResume,
    PathString,
    Positive,
    Settings,
    define_setting,
    ensure_list,
)
from rollforge.config.forwarded_env import ForwardedEnvSettings
from rollforge.errors import InputError, format_flag
from rollforge.utils.network import validate_cluster_address

Tracker = Literal["tensorboard", "wandb", "mlflow"]


class SeedSettings(Settings):
    """The setting for the random seed."""

    seed: int = define_setting(0, "The random seed for data order, sampling and weight initialization.")


class JobSettings(SeedSettings):
    """The settings of every job that writes a run directory."""

    out: Annotated[PathString | None, MutableOnResume] = define_setting(
        None, "The run directory. Default: a directory under runs/."
    )
    quiet: Annotated[bool, MutableOnResume] = define_setting(False, "Suppress progress output.")
    device: Annotated[str, MutableOnResume] = define_setting(
        "auto", "The device: auto, cpu, cuda or cuda:N.", pattern=r"^(auto|cpu|cuda(:\d+)?)$"
    )


class LoopSettings(ForwardedEnvSettings, JobSettings):
    """The settings of every training loop."""

    algo: Annotated[str | type, LocalFile] = define_setting(
        "grpo",
        f"For a language model: {', '.join(ONLINE_ALGORITHMS)}; from data, {', '.join(DATASET_ALGORITHMS)}; or a "
        "custom objective, as file.py:Class. For control: bc, marwil, cql or iql.",
    )
    steps: Annotated[Count, MutableOnResume] = define_setting(100, "Number of training steps, each on one batch.")
    checkpoint_every: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Steps between checkpoints. Default: one every ten minutes. The last step is always saved."
    )
    keep_checkpoints: Annotated[Count, MutableOnResume] = define_setting(
        2, "Number of most recent checkpoints to keep."
    )
    track: Annotated[list[Tracker], BeforeValidator(ensure_list), MutableOnResume] = define_setting(
        [], "Also send metrics to tensorboard, wandb or mlflow. Repeat the flag for several."
    )
    learners: Annotated[Count, MutableOnResume] = define_setting(
        1, "Number of training devices. The result does not depend on it."
    )
    cluster: Annotated[str | None, MutableOnResume, AfterValidator(validate_cluster_address)] = define_setting(
        None,
        "A running Ray cluster, as HOST:PORT or auto. Default: this machine, with a private Ray instance if needed.",
    )
    threads: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "CPU threads per learner and sampler. Default: a fraction of this machine's cores, or 1 on a cluster."
    )
    max_restarts: Annotated[int, MutableOnResume] = define_setting(
        3, "Maximum number of restarts from the last checkpoint after a learner fails.", ge=0
    )
    collective_timeout: Annotated[Positive, MutableOnResume] = define_setting(
        1800.0, "Seconds that a learner may wait for another, after which all restart from the last checkpoint."
    )
    dry_run: Annotated[bool, MutableOnResume] = define_setting(
        False, "Print the device placement and a memory estimate, and exit without training."
    )

    @property
    def total_steps(self) -> int:
        """The run's last step."""
        return self.steps

    @property
    def dedicated_samplers(self) -> int:
        """The number of devices that only sample."""
        return 0

    @property
    def devices_per_sampler(self) -> int:
        """The number of devices, all on one node, of each dedicated sampler."""
        return 1

    @property
    def is_asynchronous(self) -> bool:
        """Whether rollouts continue during an optimizer update."""
        return False

    @property
    def has_remote_learners(self) -> bool:
        """Whether the learners run as Ray actors instead of in this process."""
        return bool(self.learners > 1 or self.cluster or self.dedicated_samplers)

    @property
    def needs_ray(self) -> bool:
        """Whether any worker runs as a Ray actor."""
        return self.has_remote_learners

    def reject_unused_settings(self, algorithm: str) -> None:
        """Raise InputError if a setting has a non-default value, and its `UsedBy` marker excludes `algorithm`."""
        for name, field in type(self).model_fields.items():
            algorithms = next(
                (marker.algorithms for marker in field.metadata if isinstance(marker, UsedBy)), [algorithm]
            )
            if algorithm not in algorithms and getattr(self, name) != field.default:
                message = f"{name} ({format_flag(name)}) is for {', '.join(algorithms)}, and algo is {algorithm}."
                if name == "beta" and algorithm in POLICY_GRADIENT_ALGORITHMS:
                    message += " The weight of the KL penalty is kl."
                raise InputError(message)
