"""The settings of the optimizer and objectives for language models. `UsedBy` lists the algorithms that read each."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from rollforge.config.algorithm_specs import (
    CLIPPED_ALGORITHMS,
    DATASET_ALGORITHMS,
    GROUPED_ALGORITHMS,
    ONLINE_ALGORITHMS,
    POLICY_GRADIENT_ALGORITHMS,
)
from rollforge.config.base import (
    Count,
    JsonObject,
    LocalFile,
    MutableOnResume,
    NonNegative,
    PathString,
    Positive,
    Settings,
    coerce_path,
    define_setting,
    ensure_list,
    parse_json_object,
)
from rollforge.config.python_rows import convert_table_to_rows

_NORMALIZING_ALGORITHMS = ("grpo", "dapo", "gspo", "cispo", "gdpo")

Fraction = Annotated[float, Field(ge=0, le=1)]
Examples = Annotated[
    list[Annotated[PathString | dict[str, Any], BeforeValidator(coerce_path)]],
    BeforeValidator(ensure_list),
    BeforeValidator(convert_table_to_rows),
]


class UsedBy:
    """Marks a setting that only `algorithms` read. The others reject it, so that it is never silently ignored."""

    def __init__(self, *algorithms: str) -> None:
        self.algorithms = algorithms


class OptimizerSettings(Settings):
    """The settings of the optimizer, the learning rate schedule and LoRA."""

    optimizer: Literal["adamw", "muon"] = define_setting(
        "adamw", "adamw, or muon, which leaves the embeddings, the head and the vectors to AdamW."
    )
    lr: NonNegative = define_setting(
        5e-6,
        "The learning rate. Default: 5e-6; 1e-6 for dpo and kto; 2e-5 for distill and the other algorithms that train "
        "on data; 10 times as much with LoRA.",
    )
    lr_schedule: Literal["constant", "linear", "cosine"] = define_setting(
        "constant", "constant, or a linear or cosine decay towards min_lr after the last step."
    )
    min_lr: NonNegative = define_setting(0.0, "The learning rate at which a linear or cosine decay ends.")
    warmup_steps: int = define_setting(0, "Number of learning rate warmup steps.", ge=0)
    weight_decay: NonNegative = define_setting(0.0, "The decoupled weight decay of the matrices.")
    adam_beta1: float = define_setting(0.9, "The decay rate of AdamW's first moment.", ge=0, lt=1)
    adam_beta2: float = define_setting(0.999, "The decay rate of AdamW's second moment.", ge=0, lt=1)
    max_grad_norm: Positive = define_setting(1.0, "Maximum gradient norm, for gradient clipping.")

    lora_rank: int = define_setting(0, "Train a LoRA adapter of this rank. 0 is full fine-tuning.", ge=0, le=4096)
    lora_alpha: Count = define_setting(32, "The adapter's output is scaled by lora_alpha / lora_rank.")
    lora_targets: Annotated[list[str], BeforeValidator(ensure_list)] = define_setting(
        [],
        "A layer to apply LoRA to, such as q_proj, or experts for a mixture's routed experts. embed_tokens and lm_head "
        "are trained in full. Repeat the flag for several. Default: all-linear, the text decoder's linear layers.",
    )
    quantization: Literal["nf4"] | None = define_setting(
        None, "With LoRA, store the frozen linear layers in 4 bits (QLoRA): nf4."
    )
    resize_embeddings: bool = define_setting(
        False, "Add rows to the embeddings and the LM head for the tokens that were added to the tokenizer."
    )
    save_dtype: Annotated[Literal["float32", "bfloat16"], MutableOnResume] = define_setting(
        "float32", "The dtype of the weights in model/ and best/: float32 or bfloat16."
    )
    train_vision: bool = define_setting(
        False, "Also train a vision-language model's image encoder and projector, which are otherwise frozen."
    )
    algo_args: JsonObject = define_setting({}, 'Arguments for a custom objective, such as {"margin": 0.5}.')


class OnlineObjectiveSettings(Settings):
    """The hyperparameters of the policy gradient and distillation objectives."""

    kl: Annotated[NonNegative, UsedBy(*POLICY_GRADIENT_ALGORITHMS)] = define_setting(
        0.0,
        "Coefficient of the KL penalty to the initial model. At 0, no reference model is loaded. For rloo it is 0.05.",
    )
    epochs_per_step: Annotated[Count, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        1, "Optimization epochs over each step's episodes. Default: 1, and 4 for ppo."
    )
    minibatches: Annotated[Count, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        1, "Optimizer updates per epoch, each on a subset of the step's tasks."
    )
    clip_low: Annotated[Fraction, UsedBy(*CLIPPED_ALGORITHMS)] = define_setting(
        0.2, "The probability ratio is clipped below at 1 - clip_low. Default: 0.2, and 3e-4 for gspo."
    )
    clip_high: Annotated[NonNegative, UsedBy(*CLIPPED_ALGORITHMS)] = define_setting(
        0.2,
        "The probability ratio is clipped above at 1 + clip_high. Default: 0.2; 0.28 for dapo and ppo, and 4e-4 for "
        "gspo.",
    )
    dual_clip: Annotated[Annotated[float, Field(gt=1)] | None, UsedBy(*CLIPPED_ALGORITHMS)] = define_setting(
        None, "Upper bound of the probability ratio where the advantage is negative. For dapo and ppo it is 10."
    )
    ratio_cap: Annotated[Positive, UsedBy("cispo")] = define_setting(
        5.0, "cispo: the maximum importance weight of a token."
    )
    leave_one_out_baseline: Annotated[bool, UsedBy(*_NORMALIZING_ALGORITHMS, "dr_grpo")] = define_setting(
        False, "Take the mean and standard deviation of the group's other rewards, as NeMo RL does."
    )
    normalize_advantages: Annotated[bool, UsedBy(*_NORMALIZING_ALGORITHMS)] = define_setting(
        True, "Divide each advantage by its group's standard deviation."
    )
    sampling_rounds: Annotated[Count, UsedBy(*GROUPED_ALGORITHMS)] = define_setting(
        1,
        "Maximum sampling rounds per step. Above 1, dynamic sampling replaces groups whose rewards are all equal. "
        "Default: 1, and 10 for dapo.",
    )
    overlong_share: Annotated[Fraction, UsedBy(*POLICY_GRADIENT_ALGORITHMS)] = define_setting(
        0.0, "The final fraction of max_new_tokens over which a length penalty rises from 0 to 1. For dapo it is 0.2."
    )
    skip_cut_replies: Annotated[bool, UsedBy(*ONLINE_ALGORITHMS)] = define_setting(
        False, "Exclude truncated completions from the loss."
    )
    reward_weights: Annotated[dict[str, float], BeforeValidator(parse_json_object), UsedBy("gdpo")] = define_setting(
        {}, 'gdpo: weights of named rewards, such as {"format": 0.5}. Unlisted rewards have weight 1.'
    )

    critic: Annotated[PathString | None, LocalFile, UsedBy("ppo")] = define_setting(
        None, "ppo: the model or reward model that initializes the critic. Default: model."
    )
    critic_lr: Annotated[NonNegative, UsedBy("ppo")] = define_setting(2e-5, "ppo: the critic's learning rate.")
    gamma: Annotated[Fraction, UsedBy("ppo", "reinforce_pp")] = define_setting(
        1.0, "The discount factor per sampled token."
    )
    gae_lambda: Annotated[Fraction, UsedBy("ppo")] = define_setting(0.95, "ppo: GAE's lambda.")
    value_clip: Annotated[Positive, UsedBy("ppo")] = define_setting(
        0.2, "ppo: the clipping range of the change in a value prediction within one step."
    )

    teacher: Annotated[PathString | None, LocalFile, UsedBy("distill")] = define_setting(
        None, "distill: the teacher model, which must have the same vocabulary."
    )
    forward_kl_share: Annotated[Fraction, UsedBy("distill")] = define_setting(
        0.5, "distill: 1 is the forward KL, 0 is the reverse KL, and values between interpolate."
    )


class DataSettings(Settings):
    """The data and hyperparameters of the algorithms that train on a fixed data set."""

    data: Annotated[Examples, LocalFile, MutableOnResume, UsedBy(*DATASET_ALGORITHMS)] = define_setting(
        [], "Conversations, preference pairs or logged episodes: files, run directories or hf:NAME[:CONFIG]:SPLIT."
    )
    eval_data: Annotated[Examples, LocalFile, MutableOnResume, UsedBy(*DATASET_ALGORITHMS)] = define_setting(
        [], "Validation data, whose loss is measured before and after training."
    )
    batch_size: Annotated[Count, UsedBy(*DATASET_ALGORITHMS)] = define_setting(
        16, "Global batch size: examples or pairs per step, summed over all learners.", le=1 << 16
    )
    max_tokens: Annotated[Count | None, UsedBy(*DATASET_ALGORITHMS)] = define_setting(
        None, "Longer examples are skipped and counted, never truncated. Default: the model's context length."
    )
    drop_reasoning: Annotated[bool, UsedBy(*DATASET_ALGORITHMS)] = define_setting(
        False, "Remove the reasoning from the data's completions."
    )
    min_reward: Annotated[float | None, UsedBy("sft", "bc", "marwil", "kto")] = define_setting(
        None,
        "Train on the logged episodes with at least this reward. Default, for sft and bc: those above the mean. kto: "
        "an episode or unlabeled row with at least this reward is good, and any other is bad.",
    )
    beta: Annotated[NonNegative, UsedBy("dpo", "kto", "marwil")] = define_setting(
        0.1,
        "dpo and kto: the scale of the log-ratios. marwil: the inverse temperature of the advantage weights. Default: "
        "0.1, and 1 for marwil.",
    )
    max_weight: Annotated[Positive, UsedBy("marwil")] = define_setting(
        100.0, "marwil: the maximum advantage weight of an episode."
    )
    sft_weight: Annotated[NonNegative, UsedBy("dpo")] = define_setting(
        0.0, "dpo: the coefficient of an SFT loss on the chosen completion."
    )
    average_logprobs: Annotated[bool, UsedBy("dpo")] = define_setting(
        False, "dpo: normalize a completion's log-ratio by its length."
    )
    desirable_weight: Annotated[NonNegative, UsedBy("kto")] = define_setting(
        1.0, "kto: the weight of the loss of a good completion."
    )
    undesirable_weight: Annotated[NonNegative, UsedBy("kto")] = define_setting(
        1.0, "kto: the weight of the loss of a bad completion."
    )
    centring: Annotated[NonNegative, UsedBy("reward_model")] = define_setting(
        0.0, "reward_model: the coefficient of a penalty that centers the scores at 0."
    )
