"""Translates a NeMo RL recipe's optimizer, learning rate schedule and LoRA, from its PyTorch or Megatron backend."""

from typing import Any

from rollforge.recipes.importing.translation import DISABLED, NO_EQUIVALENT, Requirements, Translation

_ADAM_EPSILON = 1e-8
_UNUSED_BACKEND = "the recipe uses the other training backend"
_DECAY_SPAN = "Rollforge's warmup starts near 0, and its decay spans the remaining steps"

_TORCH_NAMES = {"lr": "lr", "weight_decay": "weight_decay", "betas.0": "adam_beta1", "betas.1": "adam_beta2"}
_TORCH_DEFAULTS = {"lr": 1e-3, "weight_decay": 0.01}
_ADAMW_CLASSES = ("torch.optim.AdamW", "transformer_engine.pytorch.optimizers.fused_adam.FusedAdam")
_MEGATRON_NAMES = {
    "optimizer.lr": "lr",
    "optimizer.weight_decay": "weight_decay",
    "optimizer.adam_beta1": "adam_beta1",
    "optimizer.adam_beta2": "adam_beta2",
    "optimizer.clip_grad": "max_grad_norm",
    "scheduler.lr_warmup_iters": "warmup_steps",
    "scheduler.lr_decay_style": "lr_schedule",
}
_MEGATRON_REQUIREMENTS: Requirements = {
    "optimizer.optimizer": (("adam",), "only AdamW is imported"),
    "scheduler.weight_decay_incr_style": (("constant",), "Rollforge's weight decay is constant"),
    "scheduler.lr_decay_style": (("constant", "linear", "cosine"), NO_EQUIVALENT),
    "model_overrides": (DISABLED, "Rollforge loads the model's config unchanged"),
    "moe_aux_loss_coeff": (DISABLED, "Rollforge has no auxiliary router loss"),
    "mtp_loss_scaling_factor": (DISABLED, "Rollforge has no multi-token prediction loss"),
}
# These are not refused, because NeMo RL's base recipes set them for dense models too.
_ROUTER_DIFFERENCES = {
    "freeze_moe_router": "full fine-tuning in Rollforge also trains the routers",
    "moe_router_bias_update_rate": "Rollforge does not update the routers' load-balancing biases",
}
_LORA_NAMES = {"dim": "lora_rank", "alpha": "lora_alpha"}
_LORA_REQUIREMENTS: Requirements = {
    "exclude_modules": (DISABLED, "lora_targets lists the layers to include"),
    "restore_from": (DISABLED, "an adapter starts from zero"),
}


def translate_optimizer(translation: Translation) -> None:
    """Translate the settings of the backend that the recipe enables."""
    if translation.read_flag("policy.megatron_cfg.enabled"):
        _translate_megatron(translation)
        return
    translation.check_requirements({"policy.optimizer.name": (_ADAMW_CLASSES, "only AdamW is imported")})
    translation.settings |= _TORCH_DEFAULTS
    translation.copy_values(_TORCH_NAMES, "policy.optimizer.kwargs")
    translation.read_value("policy.optimizer.kwargs.betas")
    for name in ("foreach", "fused"):
        translation.omit_key(f"policy.optimizer.kwargs.{name}", "Rollforge uses the fused kernel")
    _check_epsilon(translation, "policy.optimizer.kwargs.eps")
    _translate_torch_schedule(translation)
    for backend in ("dtensor_cfg", "automodel_cfg"):
        _translate_lora(translation, f"policy.{backend}.lora_cfg")


def _translate_megatron(translation: Translation) -> None:
    section = "policy.megatron_cfg"
    settings = translation.settings
    translation.copy_values(_MEGATRON_NAMES, section)
    translation.check_requirements(_MEGATRON_REQUIREMENTS, section)
    if settings.get("lr_schedule") in ("linear", "cosine"):
        translation.copy_values({"optimizer.min_lr": "min_lr"}, section)
        translation.omit_key(f"{section}.scheduler.lr_decay_iters", _DECAY_SPAN)
    else:
        settings["lr_schedule"] = "constant"
    translation.omit_key(f"{section}.scheduler.lr_warmup_init", _DECAY_SPAN)
    _check_epsilon(translation, f"{section}.optimizer.adam_eps")
    for name, reason in _ROUTER_DIFFERENCES.items():
        if translation.peek_value(f"{section}.{name}") not in DISABLED:
            translation.omit_key(f"{section}.{name}", f"in a mixture of experts, {reason}")
    for key in ("policy.optimizer", "policy.scheduler"):
        translation.omit_key(key, _UNUSED_BACKEND)
    if _translate_lora(translation, f"{section}.peft") and "lora_targets" in settings:
        translation.refuse_key(f"{section}.peft.target_modules", "those are Megatron's layer names")
        del settings["lora_targets"]


def _check_epsilon(translation: Translation, key: str) -> None:
    if translation.read_value(key, _ADAM_EPSILON) != _ADAM_EPSILON:
        translation.omit_key(key, f"AdamW's epsilon is {_ADAM_EPSILON:g}")


def _translate_torch_schedule(translation: Translation) -> None:
    """Translate an optional linear warmup, followed by a constant rate or a linear or cosine decay."""
    settings = translation.settings
    scheduler = translation.read_value("policy.scheduler")
    if not scheduler:
        return
    phases: list[tuple[str, Any]] = [
        (str(entry["name"]).rpartition(".")[2], entry.get("kwargs") or {})
        for entry in (scheduler if isinstance(scheduler, list) else [scheduler])
        if isinstance(entry, dict) and "name" in entry
    ]
    match phases:
        case [("LinearLR", {"total_iters": warmup_steps} as arguments), *remaining_phases] if (
            arguments.get("end_factor", 1) == 1
        ):
            settings["warmup_steps"] = 0 if arguments.get("start_factor") == 1 else warmup_steps
            phases = remaining_phases or [("ConstantLR", {"factor": 1})]
    match phases:
        case [("ConstantLR", {"factor": 1})]:
            settings["lr_schedule"] = "constant"
        case [("LinearLR", {"start_factor": 1, "end_factor": int() | float() as end_factor})]:
            settings["lr_schedule"] = "linear"
            settings["min_lr"] = end_factor * translation.read_number("policy.optimizer.kwargs.lr", settings["lr"])
        case [("CosineAnnealingLR", dict() as arguments)]:
            settings["lr_schedule"] = "cosine"
            settings["min_lr"] = arguments.get("eta_min", 0)
        case _:
            translation.refuse_key("policy.scheduler", "only a warmup and a constant, linear or cosine phase exist")
            return
    translation.omit_key("policy.scheduler", _DECAY_SPAN)


def _translate_lora(translation: Translation, section: str) -> bool:
    """Translate the LoRA settings in `section`, and return whether they are enabled."""
    if not translation.read_flag(f"{section}.enabled"):
        return False
    translation.read_number(f"{section}.dim", positive=True)
    translation.copy_values(_LORA_NAMES, section)
    translation.check_requirements(_LORA_REQUIREMENTS, section)
    targets = translation.read_value(f"{section}.target_modules")
    if not translation.read_flag(f"{section}.match_all_linear") and targets:
        translation.settings["lora_targets"] = targets
    for name in ("dropout", "lora_A_init", "lora_A_init_method"):
        translation.omit_key(f"{section}.{name}", "Rollforge's adapters have no dropout, and their own initialization")
    return True
