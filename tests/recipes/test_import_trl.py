"""`rollforge import` on TRL configs."""

import json
from dataclasses import MISSING, fields

import pytest

from rollforge.errors import InputError
from rollforge.recipes.importing.importer import import_recipe
from rollforge.recipes.importing.trl_tables import COMMON_DEFAULTS, DEFAULTS_BY_TRAINER, DISTINCTIVE_KEYS

CONFIG_CLASSES = {
    "grpo": "GRPOConfig",
    "rloo": "RLOOConfig",
    "sft": "SFTConfig",
    "dpo": "DPOConfig",
    "kto": "KTOConfig",
    "reward": "RewardConfig",
    "distillation": "DistillationConfig",
}
REQUIRED_VALUES = {"sft": {"assistant_only_loss": True}, "distillation": {"teacher_model_name_or_path": "org/large"}}


@pytest.fixture
def import_config(tmp_path):
    def import_values(trainer, values, **overrides):
        path = tmp_path / "config.json"
        path.write_text(json.dumps(values | {"model_name_or_path": "org/model", "dataset_name": "org/rows"}))
        if trainer in ("grpo", "rloo"):
            overrides["env"] = "math"
        is_identified = values.keys() & DISTINCTIVE_KEYS[trainer]
        return import_recipe(path, overrides, None if is_identified else trainer)["settings"]

    return import_values


@pytest.mark.parametrize("trainer", CONFIG_CLASSES)
def test_absent_keys_take_the_installed_defaults(import_config, trainer):
    import trl

    defaults = {
        field.name: field.default_factory() if field.default is MISSING else field.default
        for config_class in (trl.ScriptArguments, trl.ModelConfig, getattr(trl, CONFIG_CLASSES[trainer]))
        for field in fields(config_class)
    }
    table = COMMON_DEFAULTS | DEFAULTS_BY_TRAINER[trainer]
    assert table == {name: defaults[name] for name in table}
    values = REQUIRED_VALUES.get(trainer, {})
    assert import_config(trainer, defaults | values) == import_config(trainer, values)


@pytest.mark.parametrize(("top_k", "expected"), [(20, 20), (-1, None)])
def test_sampling_filters_are_imported(import_config, top_k, expected):
    settings = import_config("grpo", {"top_p": 0.9, "top_k": top_k})
    assert (settings["top_p"], settings.get("top_k")) == (0.9, expected)


def test_yaml_1_1_words_are_booleans(tmp_path):
    path = tmp_path / "config.yaml"
    common = "model_name_or_path: org/model\ndataset_name: org/rows\npacking: No\nuse_peft: on\nuse_dora: off\n"
    path.write_text(f"{common}completion_only_loss: yes\ndataset_config: 'no'")
    settings = import_recipe(path, {}, "sft")["settings"]
    assert (settings["lora_rank"], settings["data"]) == (COMMON_DEFAULTS["lora_r"], "hf:org/rows:no:train")
    path.write_text(f"{common}completion_only_loss: no")
    with pytest.raises(InputError, match="assistant_only_loss"):
        import_recipe(path, {}, "sft")


def test_optimizer_updates_are_converted_to_steps(import_config):
    values = {
        "per_device_train_batch_size": 4,
        "gradient_accumulation_steps": 2,
        "steps_per_generation": 6,
        "num_generations": 4,
        "num_iterations": 2,
        "max_steps": 60,
        "warmup_steps": 0.2,
        "save_steps": 12,
    }
    settings = import_config("grpo", values, learners=2)
    expected = {"prompts_per_step": 12, "minibatches": 3, "steps": 10, "warmup_steps": 2, "checkpoint_every": 2}
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("trainer", "values", "expected"),
    [
        ("grpo", {}, {"epochs": 3, "lr_schedule": "linear", "tasks": "hf:org/rows:train", "seed": 42}),
        ("grpo", {"epsilon": 0.1, "beta": 0.04}, {"clip_high": 0.1, "kl": 0.04}),
        ("grpo", {"loss_type": "cispo", "epsilon_high": 4}, {"algo": "cispo", "ratio_cap": 4}),
        ("grpo", {"loss_type": "dr_grpo", "scale_rewards": False}, {"algo": "dr_grpo"}),
        ("grpo", {"loss_type": "grpo", "importance_sampling_level": "sequence"}, {"algo": "gspo", "clip_low": 0.2}),
        ("rloo", {"use_peft": True}, {"kl": 0.05, "lora_rank": 16, "lr": 1e-6}),
        ("dpo", {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]}, {"sft_weight": 0.3}),
        ("dpo", {"use_peft": True, "load_in_4bit": True, "optim": "paged_adamw_32bit"}, {"quantization": "nf4"}),
        ("dpo", {"model_revision": "v2"}, {"model": "org/model@v2"}),
        (
            "distillation",
            {"teacher_model_name_or_path": "org/large", "teacher_model_revision": "v3"},
            {"model": "org/model", "teacher": "org/large@v3"},
        ),
        ("reward", {"center_rewards_coefficient": 0.01}, {"algo": "reward_model", "centring": 0.01}),
        ("distillation", {"teacher_model_name_or_path": "org/large", "beta": 0}, {"forward_kl_share": 1}),
    ],
)
def test_settings_are_translated(import_config, trainer, values, expected):
    settings = import_config(trainer, values)
    assert {name: settings[name] for name in expected} == expected


@pytest.mark.parametrize(
    ("trainer", "key", "value"),
    [
        ("grpo", "loss_type", "grpo"),
        ("grpo", "scale_rewards", "batch"),
        ("grpo", "min_p", 0.1),
        ("grpo", "reward_weights", [1, 2]),
        ("grpo", "num_generations", 16),
        ("grpo", "future_penalty", 0.5),
        ("sft", "assistant_only_loss", False),
        ("dpo", "loss_type", "ipo"),
        ("dpo", "load_in_4bit", True),
        ("dpo", "optim", "paged_adamw_8bit"),
        ("kto", "loss_type", "apo_zero_unpaired"),
        ("distillation", "beta", 0.5),
    ],
)
def test_changed_objective_is_refused(import_config, trainer, key, value):
    with pytest.raises(InputError, match=f"objective:\n  {key} is "):
        import_config(trainer, {key: value})


def test_trainer_is_never_guessed(tmp_path):
    (tmp_path / "config.yaml").write_text("num_generations: 4")
    with pytest.raises(InputError, match="Give --trainer"):
        import_recipe(tmp_path / "config.yaml", {})
