"""TRL's defaults, and the settings that an import refuses or omits. A test compares them with the installed TRL."""

from typing import Any

from rollforge.recipes.importing.translation import (
    DISABLED,
    NO_EQUIVALENT,
    NO_SAMPLING_FILTER,
    PLACEMENT,
    Omissions,
    Requirements,
)

COMMON_DEFAULTS: dict[str, Any] = {
    "per_device_train_batch_size": 8,
    "gradient_accumulation_steps": 1,
    "num_train_epochs": 3,
    "max_steps": -1,
    "learning_rate": 1e-6,
    "lr_scheduler_type": "linear",
    "warmup_steps": 0,
    "weight_decay": 0,
    "adam_beta1": 0.9,
    "adam_beta2": 0.999,
    "max_grad_norm": 1,
    "seed": 42,
    "logging_steps": 10,
    "eval_strategy": "no",
    "save_strategy": "steps",
    "save_steps": 500,
    "lora_r": 16,
    "lora_alpha": 32,
    "lora_dropout": 0.05,
    "dataset_train_split": "train",
    "dataset_test_split": "test",
}
_GENERATION_DEFAULTS = {"max_completion_length": 512, "temperature": 1}
_POLICY_GRADIENT_DEFAULTS = _GENERATION_DEFAULTS | {
    "num_iterations": 1,
    "epsilon": 0.2,
    "mask_truncated_completions": False,
}
DEFAULTS_BY_TRAINER: dict[str, dict[str, Any]] = {
    "grpo": {
        **_POLICY_GRADIENT_DEFAULTS,
        "num_generations": 8,
        "beta": 0,
        "loss_type": "dapo",
        "scale_rewards": "group",
        "importance_sampling_level": "token",
        "multi_objective_aggregation": "sum_then_normalize",
        "use_bias_correction_kl": True,
    },
    "rloo": _POLICY_GRADIENT_DEFAULTS | {"num_generations": 2, "beta": 0.05},
    "distillation": _GENERATION_DEFAULTS | {"beta": 1},
    "sft": {"learning_rate": 2e-5, "max_length": 1024, "assistant_only_loss": False},
    "dpo": {"max_length": 1024, "beta": 0.1, "loss_type": ["sigmoid"]},
    "kto": {"max_length": 1024, "beta": 0.1, "desirable_weight": 1, "undesirable_weight": 1},
    "reward": {"learning_rate": 1e-4, "max_length": 1024},
}
# The keys that only one trainer has, by which it is recognized.
DISTINCTIVE_KEYS = {
    "grpo": ("scale_rewards", "importance_sampling_level", "multi_objective_aggregation", "top_entropy_quantile"),
    "rloo": ("normalize_advantages", "reward_clip_range"),
    "distillation": ("teacher_model_name_or_path",),
    "sft": ("packing", "assistant_only_loss", "completion_only_loss", "dataset_text_field"),
    "dpo": ("loss_weights", "f_divergence_type", "label_smoothing"),
    "kto": ("desirable_weight", "undesirable_weight"),
    "reward": ("center_rewards_coefficient",),
}

# GRPO's algorithm by (loss_type, importance_sampling_level, multi_objective_aggregation).
GRPO_VARIANTS = {
    ("dapo", "token", "sum_then_normalize"): "grpo",
    ("dapo", "token", "normalize_then_sum"): "gdpo",
    ("dr_grpo", "token", "sum_then_normalize"): "dr_grpo",
    ("cispo", "token", "sum_then_normalize"): "cispo",
    ("grpo", "sequence", "sum_then_normalize"): "gspo",
}

_FEATURES_WITHOUT_EQUIVALENT = """
    label_smoothing_factor label_smoothing neftune_noise_alpha router_aux_loss_coef sync_ref_model entropy_coef
    use_adaptive_entropy use_weighting normalize_advantages reward_clip_range generation_kwargs optim_target_modules
    vllm_structured_outputs_regex chat_template_path eos_token dataset_kwargs load_in_8bit
    auto_find_batch_size"""
_ADAMW_NAMES = ("adamw_torch_fused", "adamw_torch", "adamw_apex_fused", "paged_adamw_32bit")
REQUIREMENTS: Requirements = {
    **dict.fromkeys(_FEATURES_WITHOUT_EQUIVALENT.split(), (DISABLED, NO_EQUIVALENT)),
    **dict.fromkeys(("ld_alpha", "off_policy_mask_threshold"), ((None,), NO_EQUIVALENT)),
    "repetition_penalty": ((1, None), NO_SAMPLING_FILTER),
    "min_p": ((0, None, -1), NO_SAMPLING_FILTER),
    "top_entropy_quantile": ((1,), NO_EQUIVALENT),
    "f_divergence_type": (("reverse_kl",), NO_EQUIVALENT),
    "dataset_text_field": (("text",), "Rollforge reads the column text"),
    "completion_only_loss": ((None, True), "Rollforge never trains on a prompt"),
    "average_tokens_across_devices": ((True,), "Rollforge divides by the global token count"),
    "optim": (_ADAMW_NAMES, "only AdamW with 32-bit state is imported"),
}
LORA_REQUIREMENTS: Requirements = {
    **dict.fromkeys(("use_rslora", "use_dora"), (DISABLED, NO_EQUIVALENT)),
    "lora_modules_to_save": (DISABLED, "name embed_tokens or lm_head in lora_targets"),
    "lora_target_parameters": (DISABLED, "name experts in lora_targets"),
}

OMISSIONS: Omissions = {
    PLACEMENT: """
        use_vllm vllm_* use_transformers_* transformers_continuous_* cache_implementation ds3_* deepspeed fsdp* ddp_*
        accelerator_config parallelism_config local_rank use_cpu dataloader_* dataset_num_proc dataset_streaming
        *_checkpointing* activation_offloading torch_* *liger* use_cache attn_implementation pad_* padding_free
        precompute_ref_* full_determinism remove_unused_columns label_names ignore_bias_buffers
        trust_remote_code env""",
    "Rollforge trains float32 weights, with bfloat16 activations on CUDA": """
        bf16* fp16* tf32 dtype torch_dtype cast_lm_head_to_fp32""",
    "Rollforge loads a model with its own config, and without dropout": "*model_init_kwargs disable_dropout",
    "logs and checkpoints, which go to --out and --track": """
        output_dir overwrite_output_dir log* report_to run_name project trackio_* disable_tqdm num_completions_to_print
        include_* skip_memory_metrics debug save_* enable_jit_checkpoint push_to_hub* hub_* resume_from_checkpoint
        restore_callback_* ignore_data_skip do_*""",
    "validation covers its whole set, before, during and after training": """
        eval_* per_device_eval_batch_size prediction_loss_only batch_eval_metrics load_best_model_at_end
        metric_for_best_model greater_is_better""",
    "Rollforge always shuffles, with an order derived from seed": """
        shuffle_dataset data_seed train_sampling_strategy length_column_name""",
    "a longer example is skipped, not truncated": "truncation_mode",
    "it has no effect with the other settings": """
        lora_* use_rslora use_dora bnb_* use_bnb_* sapo_* vespo_* entropy_* ref_model_* f_alpha_* discopop_tau
        packing_strategy use_bias_correction_kl dataset_*_split lr_scheduler_kwargs""",
}
