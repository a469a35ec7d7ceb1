"""Translates the algorithm, loss and generation settings of a NeMo RL recipe."""

import math

from rollforge.config import peer_names
from rollforge.errors import InputError
from rollforge.recipes.importing.nemo_rl_data import translate_data
from rollforge.recipes.importing.nemo_rl_optimizer import translate_optimizer
from rollforge.recipes.importing.translation import (
    DISABLED,
    NO_EQUIVALENT,
    PLACEMENT,
    Omissions,
    Requirements,
    Translation,
)

_ALGORITHM_BY_SECTION = {"grpo": "grpo", "distillation": "distill", "sft": "sft", "dpo": "dpo", "rm": "reward_model"}
_UNLIMITED_STEPS = 1_000_000  # recipes that are limited by max_num_epochs set max_num_steps to at least this
_UNCAPPED_IMPORTANCE_WEIGHT = 1e9

_POLICY_REQUIREMENTS: Requirements = {
    "hf_config_overrides": (DISABLED, "Rollforge loads the model's config unchanged"),
    "tokenizer.tokenizer_kwargs": (DISABLED, "Rollforge loads the model's tokenizer unchanged"),
}
_GENERATION_REQUIREMENTS: Requirements = {
    "stop_token_ids": (DISABLED, "a completion ends at the model's own stop tokens, or at a stop string"),
}
_LOSS_REQUIREMENTS: Requirements = {
    "disable_ppo_ratio": (DISABLED, "Rollforge's losses use the probability ratio"),
    "use_kl_in_reward": (DISABLED, "GRPO's KL penalty is in the loss"),
    "positive_example_nll_weight": (DISABLED, NO_EQUIVALENT),
    "score_centering": (DISABLED, NO_EQUIVALENT),
}
_GRPO_REQUIREMENTS: Requirements = {
    "advantage_clip_low": ((None,), NO_EQUIVALENT),
    "advantage_clip_high": ((None,), NO_EQUIVALENT),
    "invalid_tool_call_advantage": ((None,), NO_EQUIVALENT),
    "malformed_thinking_advantage": ((None,), NO_EQUIVALENT),
    "seq_logprob_error_threshold": ((None,), NO_EQUIVALENT),
    "masked_reward_policy": (("include",), "a masked completion stays in its group's statistics"),
    "adv_estimator.name": (("grpo", "gdpo"), "only grpo and gdpo have the same advantages in Rollforge"),
}
_DPO_REQUIREMENTS: Requirements = {
    "preference_loss": (("dpo",), NO_EQUIVALENT),
    "preference_loss_weight": ((1,), NO_EQUIVALENT),
    "sft_loss_weight": (DISABLED, "sft_weight scales a mean over the step's tokens, not over its pairs"),
}
_OMISSIONS: Omissions = {
    PLACEMENT: """
        cluster data_plane policy.dtensor_cfg policy.automodel_cfg policy.dynamic_batching policy.sequence_packing
        policy.make_sequence_length_divisible_by policy.*_micro_batch_size policy.generation_batch_size policy.logprob_*
        policy.offload_* policy.refit_* policy.tokenizer.use_fastokens policy.generation.backend
        policy.generation.*_cfg policy.generation.vllm_kwargs policy.generation.mcore_* policy.generation.port_range_*
        policy.generation.*refit* policy.generation.*_offload policy.generation.disaggregation
        data.num_workers env.*.num_workers grpo.async_grpo grpo.batch_multiplier loss_fn.enable_torch_compile
        policy.generation.colocated policy.generation.top_logprobs teacher""",
    "Megatron's parallelism, kernels and precision, including those of MoE routing": "policy.megatron_cfg",
    "Rollforge trains float32 weights, with bfloat16 activations on CUDA": "policy.precision",
    "logs and checkpoints, which go to --out and --track": "logger checkpointing loss_fn.metrics_level",
    "validation covers its whole set, before, during and after training": """
        *.val_at_* *.val_start_at *.val_batches *.val_*batch_size *.max_val_samples *.stop_at_validation_*
        policy.generation.val_top_*""",
    "Rollforge's KL term has its own clamps and importance weights": """
        loss_fn.kl_*_clamp_value loss_fn.use_on_policy_kl_approximation""",
    "it has no effect with the other settings": """
        grpo.adv_estimator.minus_baseline grpo.adv_estimator.proximal_teacher_alpha
        grpo.dynamic_sampling_max_gen_batches
        loss_fn.truncated_importance_sampling_adaptive_* loss_fn.mixed_kl_weight loss_fn.zero_outside_topk
        loss_fn.reference_policy_kl_type dpo.sft_average_log_probs dpo.gt_reward_scale reward_penalties.token_ids""",
    "Rollforge's renderer adds the special tokens, and never trains on the assistant's header": """
        data.add_bos data.add_eos data.add_generation_prompt""",
    "Rollforge always shuffles, and derives the order and the validation split from seed": "data.shuffle data.*seed",
}


def translate_nemo_rl(translation: Translation) -> None:
    """Fill in `translation` from a NeMo RL recipe."""
    sections = [name for name in _ALGORITHM_BY_SECTION if isinstance(translation.tree.get(name), dict)]
    if len(sections) != 1:
        raise InputError(
            f"A NeMo RL recipe should have exactly one of the sections {', '.join(_ALGORITHM_BY_SECTION)}."
        )
    section = sections[0]
    translation.settings["algo"] = _ALGORITHM_BY_SECTION[section]
    translation.copy_values(peer_names.NEMO_RL_POLICY, "policy")
    translation.check_requirements(_POLICY_REQUIREMENTS, "policy")
    _translate_tokenizer(translation)
    _translate_loop(translation, section)
    is_online = section in ("grpo", "distillation")
    if is_online:
        _translate_rollouts(translation, section)
    else:
        translation.copy_values({"train_global_batch_size": "batch_size"}, "policy")
        translation.omit_key("policy.max_total_sequence_length", "max_tokens skips longer examples")
    if section == "grpo":
        _translate_grpo_loss(translation)
        _translate_rewards(translation)
        _translate_asynchrony(translation)
    elif section == "distillation":
        _translate_distillation(translation)
    elif section == "dpo":
        translation.copy_values(peer_names.NEMO_RL_DPO, "dpo")
        translation.check_requirements(_DPO_REQUIREMENTS, "dpo")
    translate_optimizer(translation)
    translate_data(translation, is_online)
    translation.classify_remaining_keys(_OMISSIONS)


def _translate_tokenizer(translation: Translation) -> None:
    model = translation.settings.get("model")
    translation.check_requirements({"policy.tokenizer.name": ((model,), "Rollforge uses the model's own tokenizer")})
    template = translation.read_value("policy.tokenizer.chat_template", "default")
    if template is None:
        translation.refuse_key("policy.tokenizer.chat_template", "Rollforge has no passthrough template")
    elif str(template).lower() != "default":
        translation.settings["chat_template"] = template


def _translate_loop(translation: Translation, section: str) -> None:
    """Translate the run's length and periods. NeMo RL stops at the first of two limits, and Rollforge has one."""
    settings = translation.settings
    translation.copy_values(peer_names.NEMO_RL_LOOP, section)
    if translation.read_number(f"{section}.val_period", 0) <= 0:
        settings.pop("eval_every", None)
    if 0 < translation.read_number(f"{section}.max_num_steps", -1) < _UNLIMITED_STEPS or "epochs" not in settings:
        settings.pop("epochs", None)
        translation.omit_key(f"{section}.max_num_epochs", "the run takes all its steps, even past this many epochs")
    else:
        settings.pop("steps", None)
        translation.omit_key(f"{section}.max_num_steps", "epochs sets the run's length")
    translation.copy_values(peer_names.NEMO_RL_CHECKPOINTING, "checkpointing")


def _translate_rollouts(translation: Translation, section: str) -> None:
    translation.copy_values(peer_names.NEMO_RL_ROLLOUT, section)
    translation.copy_values(peer_names.NEMO_RL_GENERATION, "policy.generation")
    translation.drop_disabled_filters()
    translation.check_requirements(_GENERATION_REQUIREMENTS, "policy.generation")
    translation.omit_key("policy.max_total_sequence_length", "max_new_tokens limits the completion, without its prompt")
    prompt_count = translation.read_number(f"{section}.num_prompts_per_step", positive=True)
    episode_count = prompt_count * translation.read_number(f"{section}.num_generations_per_prompt", positive=True)
    batch_size = translation.read_number("policy.train_global_batch_size", episode_count, positive=True)
    minibatch_count, remainder = divmod(episode_count, batch_size)
    if remainder or prompt_count % minibatch_count:
        translation.refuse_key("policy.train_global_batch_size", "a step must divide into minibatches of whole groups")
    else:
        translation.settings["minibatches"] = minibatch_count


def _translate_grpo_loss(translation: Translation) -> None:
    settings = translation.settings
    translation.check_requirements(_GRPO_REQUIREMENTS, "grpo")
    translation.check_requirements(_LOSS_REQUIREMENTS, "loss_fn")
    for section in ("grpo", "grpo.adv_estimator"):  # the second takes precedence
        translation.copy_values(peer_names.NEMO_RL_ADVANTAGES, section)
    settings["kl"] = translation.read_number("loss_fn.reference_policy_kl_penalty")
    if settings["kl"]:
        translation.check_requirements({"loss_fn.reference_policy_kl_type": (("k3",), "Rollforge uses k3")})
    if translation.read_flag("loss_fn.force_on_policy_ratio") and settings.get("minibatches") != 1:
        translation.refuse_key("loss_fn.force_on_policy_ratio", "the ratio is 1 only with one update per step")

    algorithm_by_key = {
        "loss_fn.sequence_level_importance_ratios": "gspo",
        "loss_fn.use_cispo": "cispo",
    }
    variants = {key: algorithm for key, algorithm in algorithm_by_key.items() if translation.read_flag(key)}
    if translation.read_value("grpo.adv_estimator.name") == "gdpo":
        variants["grpo.adv_estimator.name"] = "gdpo"
    settings["algo"] = next(iter(variants.values()), "grpo")
    for key in list(variants)[1:]:
        translation.refuse_key(key, f"Rollforge cannot combine that with {settings['algo']}")
    if translation.read_flag("loss_fn.token_level_loss", True) == (settings["algo"] == "gspo"):
        translation.refuse_key("loss_fn.token_level_loss", "only gspo averages over completions, and it always does")
    if settings["algo"] == "cispo":
        settings["ratio_cap"] = 1 + translation.read_number("loss_fn.ratio_clip_max")
        translation.omit_key("loss_fn.ratio_clip_c", "it has no effect with the other settings")
        if translation.read_number("loss_fn.ratio_clip_min") < 1:
            translation.refuse_key("loss_fn.ratio_clip_min", "cispo's weight has no lower bound")
    else:
        translation.copy_values(peer_names.NEMO_RL_CLIPPING, "loss_fn")
    if translation.read_flag("grpo.use_dynamic_sampling"):
        multiplier = translation.read_number("grpo.batch_multiplier", 1)
        settings["sampling_rounds"] = math.ceil(
            translation.read_number("grpo.dynamic_sampling_max_gen_batches") * multiplier
        )


def _translate_rewards(translation: Translation) -> None:
    """Translate reward scaling and shaping. Rollforge's overlong penalty rises to 1, in unscaled rewards."""
    settings = translation.settings
    scale = 1.0
    if translation.read_flag("grpo.reward_scaling.enabled"):
        source_min, source_max, target_min, target_max = (
            translation.read_number(f"grpo.reward_scaling.{name}")
            for name in ("source_min", "source_max", "target_min", "target_max")
        )
        scale = (target_max - target_min) / (source_max - source_min) if source_max > source_min else 0
        # The leave-one-out baseline skips the division where the other rewards are equal.
        is_scale_invariant = settings.get("normalize_advantages", True) and not settings.get("leave_one_out_baseline")
        if source_min > 0 or source_max < 1 or scale <= 0 or not (scale == 1 or is_scale_invariant):
            translation.refuse_key("grpo.reward_scaling", "Rollforge does not rescale or clamp rewards")
        else:
            translation.omit_key(
                "grpo.reward_scaling", "it does not change the advantages of rewards in its source range"
            )
    if translation.read_flag("grpo.reward_shaping.enabled"):
        max_new_tokens = translation.read_number("policy.generation.max_new_tokens", positive=True)
        requirements: Requirements = {
            "stop_properly_penalty_coef": ((None,), NO_EQUIVALENT),
            "overlong_buffer_penalty": ((scale,), f"Rollforge's penalty equals {scale:g} in these scaled rewards"),
            "max_response_length": ((max_new_tokens,), f"Rollforge's penalty ends at max_new_tokens, {max_new_tokens}"),
        }
        translation.check_requirements(requirements, "grpo.reward_shaping")
        buffer_length = translation.read_number("grpo.reward_shaping.overlong_buffer_length", 0)
        settings["overlong_share"] = buffer_length / max_new_tokens


def _translate_asynchrony(translation: Translation) -> None:
    """Translate staleness and the importance weights between the sampler and the learner."""
    is_corrected = translation.read_flag("loss_fn.use_importance_sampling_correction")
    cap = translation.read_value("loss_fn.truncated_importance_sampling_ratio")
    requirements: Requirements = {
        "truncated_importance_sampling_type": (("tis", None), "Rollforge caps importance weights, and masks none"),
        "truncated_importance_sampling_ratio_min": (DISABLED, "importance weights have no lower bound"),
    }
    if is_corrected:
        translation.check_requirements(requirements, "loss_fn")
    else:
        for name in requirements:
            translation.omit_key(f"loss_fn.{name}", "it has no effect with the other settings")
    translation.settings["importance_cap"] = (cap or _UNCAPPED_IMPORTANCE_WEIGHT) if is_corrected else 0
    if translation.read_flag("grpo.async_grpo.enabled"):
        translation.copy_values({"max_trajectory_age_steps": "max_staleness"}, "grpo.async_grpo")
        if is_corrected and translation.settings["algo"] == "gspo":
            translation.refuse_key("loss_fn.use_importance_sampling_correction", "Rollforge's weights are per token")


def _translate_distillation(translation: Translation) -> None:
    translation.copy_values({"teacher.model_name": "teacher"})
    translation.check_requirements(
        {
            "distillation.topk_logits_k": ((None,), "Rollforge's KL covers the full vocabulary"),
            "loss_fn.kl_type": (("mixed", "forward", "reverse"), NO_EQUIVALENT),
            "policy.generation.temperature": ((1,), "Rollforge also divides both models' logits by temperature"),
        }
    )
    kl_type = translation.read_value("loss_fn.kl_type")
    if kl_type in ("forward", "reverse"):
        translation.settings["forward_kl_share"] = float(kl_type == "forward")
    else:
        translation.copy_values({"loss_fn.mixed_kl_weight": "forward_kl_share"})
