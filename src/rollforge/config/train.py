"""The settings of `train` for a language model, and their cross-field validation."""

from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, model_validator

from rollforge.config.algorithm import DataSettings, OnlineObjectiveSettings, OptimizerSettings, UsedBy
from rollforge.config.algorithm_specs import (
    LANGUAGE_ALGORITHMS,
    ONLINE_ALGORITHMS,
    POLICY_GRADIENT_ALGORITHMS,
    UNSCORED_ENV,
    AlgorithmSpec,
)
from rollforge.config.base import (
    Count,
    JsonObject,
    LocalFile,
    MutableOnResume,
    NonNegative,
    PathString,
    Positive,
    define_setting,
    ensure_list,
)
from rollforge.config.eval_sets import EvalSets
from rollforge.config.mesh import MeshSettings
from rollforge.config.rollout import EnvEntry, EnvSettings, RolloutSettings, TaskRows
from rollforge.config.vllm_limits import check_vllm_temperature
from rollforge.errors import InputError, format_flag
from rollforge.utils.network import validate_url


class TrainSettings(MeshSettings, RolloutSettings, OptimizerSettings, OnlineObjectiveSettings, DataSettings):
    """The settings of `train` for a language model."""

    command = "train"
    _base_algorithm: str = ""

    env: Annotated[list[EnvEntry], BeforeValidator(ensure_list), LocalFile] = define_setting(
        [], f"{EnvSettings.model_fields['env'].description} With data, it is used only for validation."
    )
    epochs: Annotated[Positive | None, MutableOnResume] = define_setting(
        None, "Number of passes over the tasks or data, instead of steps. It may be fractional."
    )
    prompts_per_step: Annotated[Count, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(8, "Number of tasks per step.")
    group_size: Annotated[Count, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        8, "Number of completions sampled per task. Default: 8, and 1 for distill."
    )
    curriculum: Annotated[bool, UsedBy(*POLICY_GRADIENT_ALGORITHMS)] = define_setting(
        False, "Sample tasks by their recent pass rate, so that fewer groups have equal rewards."
    )
    curriculum_fields: Annotated[list[str], BeforeValidator(ensure_list), UsedBy(*POLICY_GRADIENT_ALGORITHMS)] = (
        define_setting(
            [],
            "A row field, such as level, by which tasks share a pass rate estimate. Repeat the flag for several.",
        )
    )
    temperature: Positive = define_setting(1.0, "The sampling temperature. The learner scales its logits by it too.")
    router_replay: Annotated[bool, MutableOnResume, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        True, "For a mixture of experts, train each token with the experts that the built-in sampler selected for it."
    )

    eval_tasks: Annotated[TaskRows, LocalFile, MutableOnResume] = define_setting(
        None, "Validation tasks, which are evaluated before and after training."
    )
    eval_sets: Annotated[EvalSets, LocalFile, MutableOnResume] = define_setting(
        {}, 'Named validation sets, such as {"hard": {"tasks": "hard.jsonl"}, "chat": {"data": "chat.jsonl"}}.'
    )
    eval_fraction: float = define_setting(0.0, "The fraction of tasks or data to hold out for validation.", ge=0, lt=1)
    eval_every: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Also evaluate every N steps, and save the best model in best/."
    )
    best_metric: str | None = define_setting(
        None,
        "The metric that chooses best/ and that early stopping monitors, such as eval/hard/reward. Default: "
        "eval_reward, or eval_loss without a reward.",
    )
    early_stopping_evaluations: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Stop after this many consecutive evaluations without improvement. It needs eval_every."
    )
    early_stopping_min_delta: Annotated[NonNegative, MutableOnResume] = define_setting(
        0.0, "For early stopping, an improvement must exceed this amount."
    )
    eval_samples: Count = define_setting(1, "Number of completions sampled per validation task.")
    eval_temperature: NonNegative | None = define_setting(
        None, "The sampling temperature for validation. 0 is greedy. Default: the training temperature."
    )

    micro_batch_tokens: Annotated[Count | None, MutableOnResume] = define_setting(
        None, "Tokens per micro-batch. Default: what fits on a GPU, up to 32768; on a CPU 1280, or 640 for SFT."
    )
    activation_checkpointing: Annotated[bool | None, MutableOnResume] = define_setting(
        None, "Recompute activations to save memory. Default: only for micro-batches that would not fit in memory."
    )

    gather: Annotated[Literal["auto", "step", "layer"], MutableOnResume] = define_setting(
        "auto",
        "With several learners, all-gather the sharded weights per step (faster) or per layer (less memory). auto "
        "chooses by available memory.",
    )

    device_memory_gib: Annotated[Positive | None, MutableOnResume] = define_setting(
        None, "The memory of each learner that gather=auto and dry_run plan for. Default: that of its device."
    )
    offload: Annotated[bool, MutableOnResume] = define_setting(
        False, "Keep optimizer state in host memory, and a reference model or teacher too while the policy samples."
    )
    async_checkpoint: Annotated[bool, MutableOnResume] = define_setting(
        False, "Copy each periodic checkpoint to host memory, and write it while training continues."
    )

    sampler: Annotated[Literal["builtin", "vllm"], MutableOnResume, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        "builtin", "The inference engine: builtin or vllm."
    )
    samplers: Annotated[int, MutableOnResume, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        0, "Number of devices dedicated to sampling. At 0, sampling is colocated with the learners.", ge=0
    )
    sampler_tensor_parallel: Annotated[Count, MutableOnResume, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        1, "Number of devices, on one node, that each vLLM server spans."
    )
    weight_sync: Annotated[
        Literal["auto", "collective", "delta", "files"], MutableOnResume, UsedBy(*ONLINE_ALGORITHMS)
    ] = define_setting(
        "auto",
        "How samplers get new weights. auto: shared memory on a learner's node, a collective to other nodes, and for "
        "vllm_url deltas over HTTP, or files if a server lacks the plugin.",
    )
    vllm_url: Annotated[
        list[Annotated[str, AfterValidator(validate_url)]], BeforeValidator(ensure_list), MutableOnResume
    ] = define_setting(
        [], "A running vLLM server to sample from. It needs overwrite_vllm_weights. Repeat the flag for several."
    )
    overwrite_vllm_weights: Annotated[bool, MutableOnResume] = define_setting(
        False, "Allow the run to replace the weights of the vllm_url servers. They are not restored afterwards."
    )
    vllm_path: Annotated[PathString, MutableOnResume] = define_setting(
        "vllm", "The vllm executable, which may be in another Python environment."
    )
    vllm_args: Annotated[JsonObject, MutableOnResume] = define_setting(
        {}, 'Extra flags for the vLLM servers that are started, such as {"gpu_memory_utilization": 0.5}.'
    )
    env_workers: Annotated[int, MutableOnResume] = define_setting(
        0,
        "Number of CPU actors that run the environments, spread over the nodes. At 0, they run in this process.",
        ge=0,
        le=4096,
    )
    turn_barrier: Annotated[bool | None, MutableOnResume] = define_setting(
        None,
        "Whether episodes wait for each other before each turn, which makes rounding reproducible. Default: yes, "
        "except in environments with slow tools.",
    )
    max_staleness: Annotated[int, MutableOnResume, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        0,
        "Maximum number of updates by which an episode's weights may lag the learner's. Above 0, training is "
        "asynchronous.",
        ge=0,
        le=64,
    )
    importance_cap: Annotated[NonNegative, UsedBy(*POLICY_GRADIENT_ALGORITHMS)] = define_setting(
        2.0, "With vLLM or max_staleness, the maximum importance weight of a token. 0 disables the correction."
    )

    @property
    def base_algorithm(self) -> str:
        """The name of the built-in algorithm that `algo` is or subclasses."""
        return self._base_algorithm or str(self.algo)

    @property
    def algorithm_spec(self) -> AlgorithmSpec:
        """The capabilities of `base_algorithm`."""
        return LANGUAGE_ALGORITHMS[self.base_algorithm]

    @property
    def is_scored(self) -> bool:
        """Whether the run has an environment that computes rewards."""
        return bool(self.env) and self.env[0].env != UNSCORED_ENV

    @property
    def samples_on_learners(self) -> bool:
        """Whether sampling is colocated with training on the learners' devices."""
        return bool(self.env) and not (self.samplers or self.vllm_url)

    @property
    def samples_in_rank_groups(self) -> bool:
        """Whether the built-in engine samples from weights that are split over several learners."""
        return self.sampler == "builtin" and self.samples_on_learners and self.mesh_shape.sampler_group_size > 1

    @property
    def plans_other_hardware(self) -> bool:
        """Whether this is a dry run for devices of a given size, which this machine need not have."""
        return bool(self.dry_run and self.device_memory_gib)

    @property
    def device_memory_bytes(self) -> int | None:
        """`device_memory_gib` in bytes."""
        return int(self.device_memory_gib * 2**30) if self.device_memory_gib else None

    @property
    def dedicated_samplers(self) -> int:
        """The number of devices that only sample."""
        return self.samplers

    @property
    def devices_per_sampler(self) -> int:
        """The number of devices, all on one node, of each dedicated sampler."""
        return self.sampler_tensor_parallel

    @property
    def is_asynchronous(self) -> bool:
        """Whether rollouts continue during an optimizer update."""
        return self.max_staleness > 0

    @property
    def needs_ray(self) -> bool:
        """Whether any learner, sampler or environment worker runs as a Ray actor."""
        return self.has_remote_learners or self.env_workers > 0

    @model_validator(mode="after")
    def _validate_sampler_settings(self) -> Self:
        if (self.vllm_url or self.vllm_args) and self.sampler != "vllm":
            raise ValueError("vllm_url and vllm_args need --sampler vllm")
        if self.sampler == "vllm":
            check_vllm_temperature("temperature", self.temperature)
            check_vllm_temperature("eval_temperature", self.eval_temperature)
            if self.is_truncated:
                raise ValueError(
                    "top_p and top_k need --sampler builtin: the learner normalizes over the tokens that the sampler "
                    "kept, and the vLLM client does not receive them"
                )
        if self.vllm_url and (self.samplers or self.vllm_args):
            raise ValueError(
                "samplers and vllm_args are for servers that the run starts, and vllm_url names running ones"
            )
        return self

    @model_validator(mode="after")
    def _validate_weight_sync(self) -> Self:
        if self.weight_sync in ("delta", "files") and self.sampler != "vllm":
            raise ValueError(f"weight_sync={self.weight_sync} needs --sampler vllm")
        if self.weight_sync == "collective" and not self.samplers:
            raise ValueError("weight_sync=collective is for dedicated samplers, so it needs --samplers")
        return self

    @model_validator(mode="after")
    def _validate_sampler_tensor_parallel(self) -> Self:
        if any(name.lstrip("-").replace("-", "_") in ("tensor_parallel_size", "tp") for name in self.vllm_args):
            raise ValueError("give --sampler-tensor-parallel, which reserves the devices, instead of that in vllm_args")
        if self.sampler_tensor_parallel == 1:
            return self
        if self.sampler != "vllm" or self.vllm_url:
            raise ValueError("sampler_tensor_parallel is for the servers that --sampler vllm starts")
        name = "samplers" if self.samplers else "learners"
        if getattr(self, name) % self.sampler_tensor_parallel:
            raise ValueError(
                f"{name} is {getattr(self, name)}, but should be a multiple of sampler_tensor_parallel, which is "
                f"{self.sampler_tensor_parallel}"
            )
        return self

    @model_validator(mode="after")
    def _validate_eval_source(self) -> Self:
        name = "eval_data" if self.data else "eval_tasks"
        if getattr(self, name) and self.eval_fraction:
            raise ValueError(f"give {name} or eval_fraction, not both")
        return self

    @model_validator(mode="after")
    def _validate_weight_schedules(self) -> Self:
        weights = [entry.weight for entry in self.env]
        schedules = [weight for weight in weights if isinstance(weight, dict)]
        if schedules and len(schedules) == len(weights):
            from rollforge.utils.weight_schedules import interpolate_weights  # imports NumPy

            # The sum of the weights is piecewise linear, so its minimum is at a step of a schedule.
            for step in sorted({1}.union(*schedules) - {0}):
                if not any(interpolate_weights(schedules, step)):
                    raise ValueError(f"every weight in env is 0 at step {step}, so there would be no task to sample")
        return self

    def resolve_for_algorithm(self, algorithm: str) -> Self:
        """Set `base_algorithm` to `algorithm`, validate the settings for it, and return `self`.

        Raise InputError if a setting is missing, conflicts with another, or would be ignored by `algorithm`.
        """
        self._base_algorithm = algorithm
        self.reject_unused_settings(algorithm)
        self._require_inputs(algorithm)
        self._reject_conflicting_settings(algorithm)
        self._validate_eval_sets(algorithm)
        return self

    def _require_inputs(self, algorithm: str) -> None:
        """Raise InputError if the data, environment or teacher that `algorithm` trains on is not set."""
        required_names = ["env"] if self.algorithm_spec.is_online else ["data"]
        if self.algorithm_spec.has_teacher:
            required_names.append("teacher")
        for name in required_names:
            if not getattr(self, name):
                description = type(self).model_fields[name].description
                raise InputError(f"{name} ({format_flag(name)}) is required for {algorithm}. {description}")

    def _validate_eval_sets(self, algorithm: str) -> None:
        for name, eval_set in self.eval_sets.items():
            if eval_set.tasks and not self.env:
                raise InputError(f"The tasks of eval_sets.{name} need an env (--env) to score the completions.")
            if eval_set.data and self.algorithm_spec.is_online:
                raise InputError(f"eval_sets.{name} has data, but {algorithm} is evaluated only on tasks.")
        if self.best_metric and not self.eval_every:
            raise InputError("best_metric needs eval_every (--eval-every).")

    def _reject_conflicting_settings(self, algorithm: str) -> None:
        if self.algorithm_spec.has_group_baseline and self.group_size < 2:
            raise InputError(
                "group_size (--group-size) is 1, but it should be at least 2, since a completion's advantage is "
                "relative to the others in its group."
            )
        if self.top_k == 1 and self.algorithm_spec.is_online and not self.teacher:
            raise InputError("top_k is 1, so every sampled token has probability 1 and no policy gradient.")
        if self.min_lr and self.lr_schedule == "constant":
            raise InputError("min_lr needs a decay: give --lr-schedule linear or cosine.")
        if self.min_lr > self.lr:
            raise InputError(f"min_lr is {self.min_lr:g}, but should be at most lr, which is {self.lr:g}.")
        if self.algorithm_spec.trains_on_labels and self.batch_size < 2:
            raise InputError(f"batch_size is 1, but {algorithm} estimates a KL from other examples of the batch.")
        if self.curriculum_fields and not self.curriculum:
            raise InputError("curriculum_fields needs curriculum (--curriculum).")
        if self.curriculum and self.group_size < 2:
            raise InputError("curriculum compares the rewards within a group, so group_size should be at least 2.")
        if self.vllm_url and not self.overwrite_vllm_weights:
            raise InputError(
                "Training replaces the weights of the servers in vllm_url at every step, for all their clients, and "
                "does not restore them. To allow that, add --overwrite-vllm-weights."
            )
        if self.early_stopping_evaluations and not self.eval_every:
            raise InputError("early_stopping_evaluations needs eval_every (--eval-every), and a validation set.")
        if self.early_stopping_min_delta and not self.early_stopping_evaluations:
            raise InputError("early_stopping_min_delta needs early_stopping_evaluations.")
        if self.minibatches > self.prompts_per_step:
            raise InputError("minibatches should be at most prompts_per_step.")
        if self.algo_args and self.algo == algorithm:
            raise InputError("algo_args is for a custom objective, as file.py:Class.")
        if self.algorithm_spec.has_scalar_head and self.env:
            raise InputError("A reward model generates no completions, so it takes no env.")
        if self.data and self.tasks is not None:
            raise InputError(f"{algorithm} trains on data, not tasks. To evaluate, give eval_tasks.")
        if self.eval_tasks is not None and not self.env:
            raise InputError("eval_tasks need an env (--env) to score the completions.")
        if self.train_vision and (self.lora_rank or self.learners > 1):
            conflict = f"lora_rank is {self.lora_rank}" if self.lora_rank else f"learners is {self.learners}"
            raise InputError(f"train_vision needs full fine-tuning on one learner, but {conflict}.")
        default_lora_alpha = type(self).model_fields["lora_alpha"].default
        if not self.lora_rank and (self.lora_targets or self.lora_alpha != default_lora_alpha):
            raise InputError("lora_targets and lora_alpha need a rank, such as --lora-rank 16.")
        if self.quantization and not self.lora_rank:
            raise InputError("quantization freezes the weights, so it needs an adapter, such as --lora-rank 16.")
        if self.quantization and (self.learners > 1 or self.samplers or self.sampler == "vllm"):
            raise InputError("quantization needs one learner, and the built-in sampler on its device.")
        if self.resize_embeddings and self.sampler == "vllm":
            raise InputError(
                "resize_embeddings needs the built-in sampler. For vLLM, first "
                "write the resized model with `rollforge export MODEL --resize-embeddings --out DIRECTORY`."
            )
