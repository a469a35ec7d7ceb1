"""`rollforge import` on NeMo RL recipes."""

from pathlib import Path

import pytest

from rollforge.api.train import resolve_train_settings
from rollforge.cli.main import main
from rollforge.config.aliases import suggest_setting
from rollforge.config.train import TrainSettings
from rollforge.errors import InputError
from rollforge.recipes.importing.importer import import_recipe

COMMON = """
policy:
  model_name: org/base
  tokenizer: {name: "${..model_name}"}
  train_global_batch_size: 12
  train_micro_batch_size: ${missing.key}
  optimizer: {name: torch.optim.AdamW, kwargs: {lr: 3e-6, betas: [0.8, 0.95], eps: 1e-6}}
  scheduler:
    - {name: torch.optim.lr_scheduler.LinearLR, kwargs: {start_factor: 0.1, total_iters: 7}}
    - {name: torch.optim.lr_scheduler.CosineAnnealingLR, kwargs: {T_max: 33, eta_min: 1e-7}}
    - milestones: [7]
  megatron_cfg:
    enabled: false
    optimizer: {lr: 4e-6, min_lr: 2e-6}
    scheduler: {lr_decay_style: linear, lr_warmup_iters: 2}
data:
  max_input_seq_length: 50
  train: {dataset_name: ResponseDataset, data_path: rows.jsonl, input_key: question, split_validation_size: 0.1}
  default: {prompt_file: prompts/short.txt}
cluster: {num_nodes: 2}
"""
ONLINE = """
defaults: common.yaml
policy:
  generation: {max_new_tokens: "${mul:${data.max_input_seq_length}, ${add:1, 1}}", top_p: 1.0}
env: {math: {num_workers: 2}}
"""
GRPO = """
defaults: online.yaml
grpo:
  num_prompts_per_step: 6
  num_generations_per_prompt: 4
  max_num_steps: 40
  val_period: 5
  use_leave_one_out_baseline: true
loss_fn: {reference_policy_kl_penalty: 0.02, ratio_clip_min: 0.1, ratio_clip_max: 0.3}
"""


@pytest.fixture(autouse=True)
def parent_recipes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in {"common": COMMON, "online": ONLINE, "grpo": GRPO}.items():
        Path(f"{name}.yaml").write_text(text)
    Path("prompts").mkdir()
    Path("prompts/short.txt").write_text(r"{} Use \boxed{{}}.")


def write_child(text, parent="grpo"):
    path = Path("child.yaml")
    path.write_text(f"defaults: {parent}.yaml\n{text}")
    return path


def test_imported_file_is_a_valid_recipe_that_lists_omissions():
    assert main(["import", str(write_child("policy: {model_name: org/child}")), "--out", "ours.yaml"]) == 0
    expected = TrainSettings(
        model="org/child",
        env="math",
        tasks="rows.jsonl",
        columns={"prompt": "question", "answer": "output"},
        prompt_template=r"{prompt} Use \boxed{}.",
        steps=40,
        eval_every=5,
        eval_fraction=0.1,
        prompts_per_step=6,
        group_size=4,
        minibatches=2,
        max_new_tokens=100,
        max_prompt_tokens=50,
        leave_one_out_baseline=True,
        kl=0.02,
        clip_low=0.1,
        clip_high=0.3,
        importance_cap=0,
        lr=3e-6,
        min_lr=1e-7,
        lr_schedule="cosine",
        warmup_steps=7,
        weight_decay=0.01,
        adam_beta1=0.8,
        adam_beta2=0.95,
    )
    assert resolve_train_settings("ours.yaml", {}).to_record() == expected.to_record()
    for key in ("cluster", "policy.optimizer.kwargs.eps", "policy.train_micro_batch_size", "env.math.num_workers"):
        assert key in Path("ours.yaml").read_text()
    assert main(["import", "child.yaml", "--out", "ours.yaml"]) == 2


@pytest.mark.parametrize(
    ("parent", "text", "expected"),
    [
        ("grpo", "loss_fn: {sequence_level_importance_ratios: true, token_level_loss: false}", {"algo": "gspo"}),
        ("grpo", "loss_fn: {use_cispo: true, ratio_clip_min: 1, ratio_clip_max: 5}", {"ratio_cap": 6}),
        ("grpo", "grpo: {max_num_steps: 1000000, max_num_epochs: 2}", {"epochs": 2, "steps": None}),
        ("grpo", "policy: {megatron_cfg: {enabled: true}}", {"lr": 4e-6, "min_lr": 2e-6, "warmup_steps": 2}),
        ("grpo", "policy: {dtensor_cfg: {lora_cfg: {enabled: true, dim: 4}}}", {"lora_rank": 4, "lr": 3e-6}),
        ("grpo", "grpo: {async_grpo: {enabled: true, max_trajectory_age_steps: 2}}", {"max_staleness": 2}),
        ("grpo", "grpo: {reward_shaping: {enabled: true, overlong_buffer_length: 25}}", {"overlong_share": 0.25}),
        (
            "grpo",
            "data: {_override_: true, max_input_seq_length: 9, train: {dataset_name: gsm8k}, "
            "validation: {dataset_name: gsm8k, split: test}}",
            {"eval_tasks": "hf:openai/gsm8k:main:test", "prompt_template": None},
        ),
        ("grpo", "policy: {generation: {top_p: 0.9, top_k: -1}}", {"top_p": 0.9, "top_k": None}),
        ("common", "sft: {max_num_steps: 3}", {"algo": "sft", "batch_size": 12, "max_tokens": 50}),
        ("common", "dpo: {reference_policy_kl_penalty: 0.3}", {"algo": "dpo", "beta": 0.3}),
        (
            "online",
            "distillation: &a {num_prompts_per_step: 12, num_generations_per_prompt: 1}\n"
            "teacher: {<<: *a, model_name: org/large}\nloss_fn: {kl_type: reverse}",
            {"teacher": "org/large", "forward_kl_share": 0},
        ),
    ],
)
def test_settings_are_translated(parent, text, expected):
    settings = import_recipe(write_child(text, parent), {})["settings"]
    assert {name: settings.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("policy.generation.stop_token_ids", "[7]"),
        ("policy.tokenizer.name", "org/other"),
        ("policy.train_global_batch_size", "6"),
        ("policy.scheduler", "[{name: torch.optim.lr_scheduler.StepLR}]"),
        ("loss_fn.token_level_loss", "false"),
        ("loss_fn.reference_policy_kl_type", "k1"),
        ("loss_fn.future_penalty", "0.5"),
        ("grpo.advantage_clip_low", "0"),
        ("grpo.reward_scaling", "{enabled: true, source_min: 0, source_max: 1, target_min: -1, target_max: 1}"),
        ("data.default.prompt_file", "missing.txt"),
    ],
)
def test_changed_objective_is_refused_unless_accepted(key, value):
    for name in reversed(key.split(".")[1:]):
        value = f"{{{name}: {value}}}"
    path = write_child(f"{key.split('.')[0]}: {value}")
    with pytest.raises(InputError, match=f"objective:\n  {key} is .*\nTo import"):
        import_recipe(path, {})
    assert import_recipe(path, {}, accepted_keys=[key])["omitted"][key].startswith("accepted")


def test_router_differences_are_listed_with_their_effect():
    text = "policy: {megatron_cfg: {enabled: true, freeze_moe_router: true, moe_router_bias_update_rate: 0.001}}"
    omitted = import_recipe(write_child(text), {})["omitted"]
    assert "also trains the routers" in omitted["policy.megatron_cfg.freeze_moe_router"]
    assert "load-balancing biases" in omitted["policy.megatron_cfg.moe_router_bias_update_rate"]


def test_refusal_has_the_full_model_name():
    name = "organization/Model-3.1-8B-Instruct"
    with pytest.raises(InputError, match=name):
        import_recipe(write_child(f"policy: {{tokenizer: {{name: {name}}}}}"), {})


ALIAS_BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(40))
INTERPOLATION_BOMB = "a40: x\n" + "".join(f"a{n}: ${{a{n + 1}}}${{a{n + 1}}}\n" for n in range(40))


@pytest.mark.parametrize(
    ("parent", "text", "message"),
    [
        ("child", "", "has a cycle"),
        ("absent", "", "absent.yaml, which is not a file"),
        ("grpo", ALIAS_BOMB, "expands to more than"),
        ("grpo", "a: &a [*a]", "recursive alias"),
        ("grpo", INTERPOLATION_BOMB + "grpo: {seed: '${a0}'}", "grpo.seed: it expands to more than"),
        ("grpo", "grpo: {seed: '${.seed}'}", "refers to itself"),
        ("grpo", "grpo: {seed: '${oc.env:HOME}'}", "resolver 'oc.env'"),
        ("grpo", "grpo: {seed: '${div:1, 0}'}", "needs two numbers"),
        ("grpo", "grpo: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("grpo", "grpo: {num_prompts_per_step: many}", "should be a positive number"),
        ("grpo", "policy: {max_grad_norm: -1}", "are invalid: max_grad_norm"),
    ],
    ids=lambda value: value[:20],
)
def test_malformed_recipe_is_rejected(parent, text, message):
    with pytest.raises(InputError, match=message):
        import_recipe(write_child(text, parent), {})


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("--min-p", " min_p is not supported: the sampling settings are temperature, top_p and top_k."),
        ("thinking_budget", " Here that is max_thinking_tokens."),
        ("grpo.num_generations_per_prompt", " Here that is group_size."),
        ("--actor_rollout_ref.actor.kl_loss_coef", " Here that is kl."),
        ("loss_type", " Here that is algo."),
        ("--scale-rewards", " Here that is normalize_advantages."),
        ("policy.dtensor_cfg.context_parallel_size", " Here that is context_parallel."),
        ("lora_r", " Here that is lora_rank."),
        ("loss_fn", " To convert a NeMo RL recipe, use rollforge import."),
    ],
)
def test_peer_name_gets_its_equivalent(name, expected):
    assert suggest_setting(name, TrainSettings.model_fields) == expected
