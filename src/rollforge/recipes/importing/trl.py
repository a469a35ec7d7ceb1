"""Translates a TRL config: the YAML of its command line, or a config class saved as JSON."""

import math

from rollforge.config import peer_names
from rollforge.errors import InputError
from rollforge.recipes.importing import trl_tables
from rollforge.recipes.importing.translation import DISABLED, NO_EQUIVALENT, Translation

_ALGORITHM_BY_TRAINER = {"distillation": "distill", "reward": "reward_model"}  # the others have the same name
_SCHEDULE_BY_TYPE = {
    "linear": "linear",
    "cosine": "cosine",
    "cosine_with_min_lr": "cosine",
    "constant": "constant",
    "constant_with_warmup": "constant",
}


def translate_trl(translation: Translation, trainer: str | None) -> None:
    """Fill in `translation` from a config of `trainer`, which is inferred from the keys if it is None."""
    trainer = trainer or _infer_trainer(translation)
    translation.has_interpolation = False
    translation.defaults = trl_tables.COMMON_DEFAULTS | trl_tables.DEFAULTS_BY_TRAINER[trainer]
    translation.settings["algo"] = _ALGORITHM_BY_TRAINER.get(trainer, trainer)
    translation.copy_values(peer_names.TRL_COMMON | peer_names.TRL_BY_TRAINER[trainer])
    translation.drop_disabled_filters()
    translation.check_requirements(trl_tables.REQUIREMENTS)
    is_online = "max_completion_length" in translation.defaults
    updates_per_step = _translate_batch(translation, trainer)
    _translate_schedule(translation, updates_per_step)
    _translate_data(translation, is_online, updates_per_step)
    _translate_revisions(translation)
    _translate_lora(translation)
    _translate_quantization(translation)
    _translate_objective(translation, trainer)
    if is_online and translation.read_value("max_completion_length") is None:
        translation.refuse_key("max_completion_length", "Rollforge needs a limit")
    if is_online and (iteration_count := translation.read_number("max_tool_calling_iterations", -1)) >= 0:
        translation.settings["max_turns"] = iteration_count + 1
    if not is_online:
        translation.omit_key("max_length", "a longer example is skipped, not truncated")
    if translation.read_value("adam_epsilon", 1e-8) != 1e-8:
        translation.omit_key("adam_epsilon", "AdamW's epsilon is 1e-08")
    translation.classify_remaining_keys(trl_tables.OMISSIONS)


def _infer_trainer(translation: Translation) -> str:
    """Return the one trainer whose distinctive keys the config has. Raise InputError if there is no such trainer."""
    trainers = [name for name, keys in trl_tables.DISTINCTIVE_KEYS.items() if translation.tree.keys() & keys]
    if len(trainers) != 1:
        raise InputError(
            "It has no NeMo RL section policy, and as a TRL config it does not identify its trainer. "
            f"Give --trainer, one of: {', '.join(trl_tables.DISTINCTIVE_KEYS)}."
        )
    return trainers[0]


def _translate_batch(translation: Translation, trainer: str) -> int:
    """Translate the global batch size, and return the number of TRL's optimizer updates in one Rollforge step."""
    settings = translation.settings
    if "learners" not in translation.overrides:
        translation.omitted["the process count"] = "the batch size assumes 1. For more, give --learners"
    micro_batch_size = translation.read_number("per_device_train_batch_size", positive=True)
    micro_batch_size *= translation.overrides.get("learners", 1)
    accumulation_steps = translation.read_number("gradient_accumulation_steps", positive=True)
    update_size = micro_batch_size * accumulation_steps
    if trainer not in ("grpo", "rloo"):
        settings["prompts_per_step" if trainer == "distillation" else "batch_size"] = update_size
        return 1
    micro_batch_count = translation.read_number("steps_per_generation", accumulation_steps, positive=True)
    episode_count = translation.read_number(
        "generation_batch_size", micro_batch_size * micro_batch_count, positive=True
    )
    group_size = translation.read_number("num_generations", positive=True)
    if episode_count != micro_batch_size * micro_batch_count and translation.read_value("steps_per_generation"):
        raise InputError("generation_batch_size implies several processes. Give their number as --learners.")
    if episode_count % update_size:
        key = "generation_batch_size" if translation.read_value("generation_batch_size") else "steps_per_generation"
        translation.refuse_key(key, f"a step must divide into optimizer updates of {update_size} completions")
    if update_size % group_size:
        translation.refuse_key(
            "num_generations", f"an update of {update_size} completions would split a group. Check --learners"
        )
    settings["prompts_per_step"] = max(1, episode_count // group_size)
    settings["minibatches"] = max(1, min(episode_count // update_size, settings["prompts_per_step"]))
    return int(settings["minibatches"] * translation.read_number("num_iterations", positive=True))


def _translate_schedule(translation: Translation, updates_per_step: int) -> None:
    """Translate the run's length, the learning rate schedule and the checkpoint period."""
    settings = translation.settings
    if (update_count := translation.read_number("max_steps")) > 0:
        settings["steps"] = math.ceil(update_count / updates_per_step)
        translation.read_value("num_train_epochs")  # max_steps overrides it
    else:
        settings["epochs"] = translation.read_number("num_train_epochs")
    schedule_type = str(translation.read_value("lr_scheduler_type"))
    translation.check_requirements({"lr_scheduler_type": (tuple(_SCHEDULE_BY_TYPE), NO_EQUIVALENT)})
    settings["lr_schedule"] = _SCHEDULE_BY_TYPE.get(schedule_type, "constant")
    match translation.read_value("lr_scheduler_kwargs"):
        case {"min_lr": min_lr, **others} if schedule_type == "cosine_with_min_lr" and not others:
            settings["min_lr"] = min_lr
        case {"min_lr_rate": float() as rate, **others} if schedule_type == "cosine_with_min_lr" and not others:
            settings["min_lr"] = rate * translation.read_number("learning_rate")
        case arguments if arguments not in DISABLED:
            translation.refuse_key("lr_scheduler_kwargs", NO_EQUIVALENT)
    warmup_ratio = translation.read_number("warmup_ratio", 0)
    warmup_key = "warmup_ratio" if warmup_ratio and not translation.read_number("warmup_steps") else "warmup_steps"
    if schedule_type == "constant":
        translation.read_value(warmup_key)  # that schedule ignores it
    else:
        _translate_period(translation, warmup_key, "warmup_steps", updates_per_step)
    if translation.peek_value("save_strategy") == "steps":
        translation.read_value("save_strategy")
        _translate_period(translation, "save_steps", "checkpoint_every", updates_per_step)


def _translate_period(translation: Translation, key: str, setting: str, updates_per_step: int) -> None:
    """Translate a number of optimizer updates, or a fraction of the run if it is below 1, to a number of steps."""
    value = translation.read_number(key, 0)
    if value >= 1:
        translation.settings[setting] = math.ceil(value / updates_per_step)
    elif value and "steps" in translation.settings:
        translation.settings[setting] = math.ceil(value * translation.settings["steps"])
    elif value:
        translation.omit_key(key, f"it is a fraction of a run whose length depends on the data. Set {setting}")


def _translate_data(translation: Translation, is_online: bool, updates_per_step: int) -> None:
    settings = translation.settings
    data_setting = "tasks" if is_online else "data"
    eval_setting = f"eval_{data_setting}"
    if translation.peek_value("datasets"):
        translation.require_override("datasets", data_setting, "a mixture of data sets is not imported")
    eval_strategy = translation.peek_value("eval_strategy")
    name_parts = [translation.read_value("dataset_name"), translation.read_value("dataset_config")]
    if name_parts[0]:
        prefix = ":".join(["hf", *(str(part) for part in name_parts if part)])
        settings[data_setting] = f"{prefix}:{translation.read_value('dataset_train_split')}"
        if eval_strategy not in ("no", False):
            settings[eval_setting] = f"{prefix}:{translation.read_value('dataset_test_split')}"
    elif data_setting not in translation.overrides:
        translation.require_override("dataset_name", data_setting, "the script that used this config chose the data")
    if eval_strategy == "steps" and eval_setting in {*settings, *translation.overrides}:
        translation.read_value("eval_strategy")
        key = "eval_steps" if translation.read_value("eval_steps") else "logging_steps"
        _translate_period(translation, key, "eval_every", updates_per_step)


def _translate_revisions(translation: Translation) -> None:
    """Append the Hub revisions to the names of the model and the teacher."""
    for key, setting in (("model_revision", "model"), ("teacher_model_revision", "teacher")):
        revision = translation.read_value(key)
        if revision in (None, "main"):
            continue
        if setting in translation.settings and setting not in translation.overrides:
            translation.settings[setting] = f"{translation.settings[setting]}@{revision}"
        else:
            translation.require_override(key, setting, f"the config names no {setting}")


def _translate_quantization(translation: Translation) -> None:
    if not translation.read_flag("load_in_4bit"):
        return
    if not translation.read_flag("use_peft"):
        translation.refuse_key("load_in_4bit", "quantization needs LoRA, but use_peft is off")
        return
    translation.settings["quantization"] = "nf4"
    translation.check_requirements({"bnb_4bit_quant_type": (("nf4",), "Rollforge quantizes only to nf4")})
    translation.omit_key("use_bnb_nested_quant", "Rollforge has its own format for the quantization scales")


def _translate_lora(translation: Translation) -> None:
    if not translation.read_flag("use_peft"):
        return
    translation.copy_values(peer_names.TRL_LORA)
    translation.check_requirements(trl_tables.LORA_REQUIREMENTS)
    translation.omit_key("lora_dropout", "Rollforge's adapters have no dropout")
    targets = translation.settings.get("lora_targets")
    if targets is None:
        translation.omitted["lora_target_modules"] = "peft adapts a few attention layers by default, and Rollforge all"
    elif targets in ("all-linear", ["all-linear"]):
        del translation.settings["lora_targets"]


def _translate_objective(translation: Translation, trainer: str) -> None:
    settings = translation.settings
    if trainer in ("grpo", "rloo"):
        _translate_policy_gradient(translation, trainer)
    elif trainer == "distillation":
        translation.check_requirements(
            {"beta": ((1, 0), "Rollforge mixes the two KLs, and has no Jensen-Shannon loss")}
        )
        settings["forward_kl_share"] = 1 - translation.read_number("beta")
    elif trainer == "sft":
        translation.check_requirements(
            {
                "loss_type": (("nll", "chunked_nll"), NO_EQUIVALENT),
                "packing": (DISABLED, "batch_size counts examples, not packed sequences"),
            }
        )
        if not translation.read_flag("assistant_only_loss") and not translation.read_flag("completion_only_loss"):
            translation.refuse_key(
                "assistant_only_loss",
                "Rollforge trains only on the assistant's turns. That differs only if the rows are messages",
            )
    elif trainer == "dpo":
        _translate_dpo_losses(translation)
    elif trainer == "kto":
        translation.check_requirements({"loss_type": (("kto",), NO_EQUIVALENT)})


def _translate_policy_gradient(translation: Translation, trainer: str) -> None:
    settings = translation.settings
    for key in ("reward_model_name_or_path", "reward_funcs"):
        if translation.read_value(key) or (key == "reward_funcs" and "env" not in translation.overrides):
            translation.require_override(key, "env", "rewards are code, which rollforge.trl_rewards can wrap")
    weights = translation.read_value("reward_weights") or []
    if not isinstance(weights, list) or any(weight != 1 for weight in weights):
        translation.refuse_key("reward_weights", "the weights belong in the environment, as trl_rewards(weights=...)")
    translation.copy_values(peer_names.TRL_CLIPPING)
    settings.setdefault("clip_high", translation.read_number("epsilon"))
    if trainer == "rloo":
        return
    variant_keys = ("loss_type", "importance_sampling_level", "multi_objective_aggregation")
    variant = tuple(str(translation.read_value(key)) for key in variant_keys)
    settings["algo"] = trl_tables.GRPO_VARIANTS.get(variant, "grpo")  # type: ignore[arg-type]
    if variant not in trl_tables.GRPO_VARIANTS:
        for key in variant_keys:
            if translation.read_value(key) != translation.defaults[key]:
                translation.refuse_key(key, f"no algorithm has the combination {', '.join(variant)}")
    if settings["algo"] == "dr_grpo":
        translation.check_requirements({"scale_rewards": (("none", False), "dr_grpo does not scale advantages")})
    elif settings["algo"] == "gdpo":
        translation.check_requirements({"scale_rewards": (("group", True), "gdpo always normalizes")})
    else:
        translation.check_requirements({"scale_rewards": (("group", True, "none", False), NO_EQUIVALENT)})
        settings["normalize_advantages"] = translation.read_value("scale_rewards") not in ("none", False)
    if settings["algo"] == "cispo":
        settings["ratio_cap"] = settings.pop("clip_high")
        del settings["clip_low"]
        translation.omit_key("delta", "it has no effect with the other settings")
    elif (delta := translation.read_value("delta")) is not None:
        settings["dual_clip"] = delta
        if translation.read_number("delta") < 1 + translation.read_number("epsilon_high", settings["clip_high"]):
            translation.refuse_key("delta", "dual_clip applies only to negative advantages")
    if settings["kl"]:
        translation.check_requirements({"use_bias_correction_kl": ((True,), "Rollforge's KL term is bias-corrected")})


def _translate_dpo_losses(translation: Translation) -> None:
    """Translate the sigmoid loss, optionally length-normalized, and an optional SFT term."""
    loss_types = translation.read_value("loss_type")
    loss_types = loss_types if isinstance(loss_types, list) else [loss_types]
    weights = translation.read_value("loss_weights") or [1] * len(loss_types)
    if not isinstance(weights, list) or len(weights) != len(loss_types):
        raise InputError("loss_weights should have one weight for each loss_type.")
    weight_by_type = dict(zip(map(str, loss_types), weights, strict=True))
    translation.settings["sft_weight"] = weight_by_type.pop("sft", 0)
    translation.settings["average_logprobs"] = "sigmoid_norm" in weight_by_type
    if list(weight_by_type) not in (["sigmoid"], ["sigmoid_norm"]):
        translation.refuse_key("loss_type", "Rollforge has sigmoid or sigmoid_norm, optionally with sft")
    elif list(weight_by_type.values()) != [1]:
        translation.refuse_key("loss_weights", "the preference loss has weight 1")
