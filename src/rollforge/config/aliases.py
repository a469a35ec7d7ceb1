"""Maps the parameter names of other trainers to settings, to suggest the equivalent in an error message."""

from collections.abc import Collection

from rollforge.config import peer_names
from rollforge.errors import suggest_closest_name

_UNSUPPORTED_SAMPLING_SETTINGS = ("min_p", "repetition_penalty")
_NEMO_RL_SECTIONS = ("defaults", "policy", "loss_fn", "grpo", "sft", "dpo", "distillation", "checkpointing", "logger")
_IMPORT_TABLES = (
    peer_names.NEMO_RL_LOOP,
    peer_names.NEMO_RL_ROLLOUT,
    peer_names.NEMO_RL_GENERATION,
    peer_names.NEMO_RL_CLIPPING,
    peer_names.NEMO_RL_ADVANTAGES,
    peer_names.NEMO_RL_DPO,
    peer_names.NEMO_RL_POLICY,
    peer_names.NEMO_RL_CHECKPOINTING,
    peer_names.TRL_COMMON,
    peer_names.TRL_CLIPPING,
    peer_names.TRL_LORA,
    *peer_names.TRL_BY_TRAINER.values(),
)
_SETTING_BY_ALIAS = {
    # A name without an underscore, such as TRL's beta, is too ambiguous for a suggestion.
    **{
        alias: setting
        for table in _IMPORT_TABLES
        for alias, setting in table.items()
        if alias != setting and "_" in alias
    },
    # NeMo RL
    "checkpoint_dir": "out",
    "context_parallel_size": "context_parallel",
    "cpu_offload": "offload",
    **dict.fromkeys(("expert_parallel_size", "expert_model_parallel_size"), "expert_parallel"),
    "metric_name": "best_metric",
    "tensor_model_parallel_size": "tensor_parallel",
    "tensor_parallel_size": "tensor_parallel, or sampler_tensor_parallel for vLLM",
    "dynamic_sampling_max_gen_batches": "sampling_rounds",
    "max_input_seq_length": "max_prompt_tokens, or max_tokens",
    "max_trajectory_age_steps": "max_staleness",
    "mixed_kl_weight": "forward_kl_share",
    "reference_policy_kl_penalty": "kl, or beta for dpo",
    "train_global_batch_size": "batch_size, or minibatches of prompts_per_step * group_size episodes",
    "truncated_importance_sampling_ratio": "importance_cap",
    "use_dynamic_sampling": "sampling_rounds",
    # verl
    "actor_rollout_ref.model.path": "model",
    "actor_rollout_ref.rollout.n": "group_size",
    "adv_estimator": "algo",
    "clip_ratio": "clip_low, and clip_high",
    "clip_ratio_c": "dual_clip",
    "clip_ratio_high": "clip_high",
    "clip_ratio_low": "clip_low",
    "data.train_batch_size": "prompts_per_step",
    "grad_clip": "max_grad_norm",
    "kl_loss_coef": "kl",
    "lr_warmup_steps": "warmup_steps",
    "max_prompt_length": "max_prompt_tokens",
    "max_response_length": "max_new_tokens",
    "norm_adv_by_std_in_grpo": "normalize_advantages",
    "ppo_epochs": "epochs_per_step",
    "ppo_mini_batch_size": "minibatches, which is prompts_per_step / ppo_mini_batch_size",
    "save_freq": "checkpoint_every",
    "test_freq": "eval_every",
    "total_epochs": "epochs",
    "total_training_steps": "steps",
    "train_files": "tasks, or data",
    "val_files": "eval_tasks, or eval_data",
    # TRL and RLlib
    "epsilon": "clip_low",
    **dict.fromkeys(("bf16", "fp16"), "precision"),
    "early_stopping_patience": "early_stopping_evaluations",
    "early_stopping_threshold": "early_stopping_min_delta",
    "importance_sampling_level": "algo='gspo' for a sequence-level ratio",
    "load_best_model_at_end": "eval_every, which saves the best model in best/",
    "load_in_4bit": "quantization='nf4'",
    "loss_type": "algo",
    "metric_for_best_model": "best_metric",
    "resume_from_checkpoint": "out: a run in that directory is resumed",
    "scale_rewards": "normalize_advantages",
    "warmup_ratio": "warmup_steps, which is a number of steps",
    **dict.fromkeys(("thinking_budget", "thinking_token_budget", "reasoning_budget"), "max_thinking_tokens"),
    "num_train_epochs": "epochs",
    "actions_in_input_normalized": "action_scale",
    "eval_dataset": "eval_tasks, or eval_data",
    "eval_steps": "eval_every",
    "fcnet_hiddens": "hidden",
    "gradient_accumulation_steps": "prompts_per_step, or batch_size, which is the global batch size",
    "gradient_checkpointing": "activation_checkpointing",
    "input_": "data",
    "lagrangian_thresh": "lagrange_threshold",
    "lr_scheduler_type": "lr_schedule",
    "max_steps": "steps",
    "min_q_weight": "cql_weight",
    "normalize_actions": "action_scale",
    "num_actions": "candidates",
    "num_learners": "learners",
    "output_dir": "out",
    "peft_config": "lora_rank, with lora_alpha and lora_targets",
    "per_device_train_batch_size": "prompts_per_step, or batch_size, which is the global batch size",
    "report_to": "track",
    **dict.fromkeys(("reward", "reward_fn", "reward_func", "reward_function"), "env"),
    "reward_funcs": "env=rollforge.trl_rewards(first, second)",
    "save_steps": "checkpoint_every",
    "train_batch_size": "batch_size, or prompts_per_step",
    "train_batch_size_per_learner": "batch_size, which is summed over all learners",
    **dict.fromkeys(("train_dataset", "dataset", "prompts", "questions"), "tasks, or data"),
    "use_vllm": "sampler='vllm'",
}


def suggest_setting(name: str, candidates: Collection[str]) -> str:
    """Return a sentence, with a leading space, that suggests a replacement for the unknown setting or flag `name`.

    The suggestion is the equivalent of a known alias, or else the closest of `candidates`. If neither exists, return
    "".
    """
    name_in_file = name.removeprefix("--").replace("-", "_")
    last_component = name_in_file.rpartition(".")[2]
    if last_component in _UNSUPPORTED_SAMPLING_SETTINGS:
        return f" {last_component} is not supported: the sampling settings are temperature, top_p and top_k."
    if name in _NEMO_RL_SECTIONS:
        return " To convert a NeMo RL recipe, use rollforge import."
    equivalent = _SETTING_BY_ALIAS.get(name_in_file) or _SETTING_BY_ALIAS.get(last_component)
    return f" Here that is {equivalent}." if equivalent else suggest_closest_name(name, candidates)
