"""The settings of other trainers that have the same meaning and units as one of Rollforge's.

`rollforge import` copies their values, and an error about an unknown setting suggests the equivalent. NeMo RL's keys
are relative to their section, and a table is split by the algorithms to which it applies.
"""

NEMO_RL_LOOP = {"seed": "seed", "max_num_steps": "steps", "max_num_epochs": "epochs", "val_period": "eval_every"}
NEMO_RL_ROLLOUT = {
    "num_prompts_per_step": "prompts_per_step",
    "num_generations_per_prompt": "group_size",
    "max_rollout_turns": "max_turns",
    "val_num_generations_per_prompt": "eval_samples",
    "overlong_filtering": "skip_cut_replies",
}
NEMO_RL_GENERATION = {
    "max_new_tokens": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "val_temperature": "eval_temperature",
    "stop_strings": "stop",
}
NEMO_RL_CLIPPING = {"ratio_clip_min": "clip_low", "ratio_clip_max": "clip_high", "ratio_clip_c": "dual_clip"}
NEMO_RL_ADVANTAGES = {
    "use_leave_one_out_baseline": "leave_one_out_baseline",
    "normalize_rewards": "normalize_advantages",
}
NEMO_RL_DPO = {"reference_policy_kl_penalty": "beta", "preference_average_log_probs": "average_logprobs"}
NEMO_RL_POLICY = {
    "model_name": "model",
    "max_grad_norm": "max_grad_norm",
    "tokenizer.chat_template_kwargs": "chat_template_kwargs",
}
NEMO_RL_CHECKPOINTING = {"save_period": "checkpoint_every"}

TRL_COMMON = {
    "model_name_or_path": "model",
    "learning_rate": "lr",
    "weight_decay": "weight_decay",
    "adam_beta1": "adam_beta1",
    "adam_beta2": "adam_beta2",
    "max_grad_norm": "max_grad_norm",
    "seed": "seed",
    "save_total_limit": "keep_checkpoints",
}
TRL_GENERATION = {
    "max_completion_length": "max_new_tokens",
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "chat_template_kwargs": "chat_template_kwargs",
}
TRL_POLICY_GRADIENT = {
    "beta": "kl",
    "num_generations": "group_size",
    "num_generations_eval": "eval_samples",
    "num_iterations": "epochs_per_step",
    "mask_truncated_completions": "skip_cut_replies",
}
TRL_CLIPPING = {"epsilon": "clip_low", "epsilon_high": "clip_high"}
TRL_LORA = {"lora_r": "lora_rank", "lora_alpha": "lora_alpha", "lora_target_modules": "lora_targets"}
TRL_BY_TRAINER = {
    "grpo": TRL_GENERATION | TRL_POLICY_GRADIENT,
    "rloo": TRL_GENERATION | TRL_POLICY_GRADIENT,
    "distillation": TRL_GENERATION | {"teacher_model_name_or_path": "teacher"},
    "sft": {"max_length": "max_tokens"},
    "dpo": {"max_length": "max_tokens", "beta": "beta"},
    "kto": {"max_length": "max_tokens"} | {name: name for name in ("beta", "desirable_weight", "undesirable_weight")},
    "reward": {"max_length": "max_tokens", "center_rewards_coefficient": "centring"},
}
