"""Compares each update's loss and gradient with those of TRL's trainers, on the same batch and weights."""

import pytest
import torch
import trl
from datasets import Dataset
from support.language_jobs import make_preference_rows
from support.tiny_models import CHAT_TEMPLATE, make_byte_tokenizer, read_lines, save_tiny_model
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, AutoTokenizer, TrainerCallback

import rollforge
from rollforge.data.task_sampler import compute_epoch_order
from rollforge.learner.optimizer import AdamW
from rollforge.models import micro_batches

TRL_COMMON_CONFIG = {
    "output_dir": "trl",
    "use_cpu": True,
    "bf16": False,
    "gradient_checkpointing": False,
    "max_grad_norm": 0,
    "logging_steps": 1,
    "save_strategy": "no",
    "report_to": "none",
    "disable_tqdm": True,
    "disable_dropout": True,
}
TRL_VARIANT_CONFIGS = {
    "grpo": {"loss_type": "dapo"},
    "dr_grpo": {"loss_type": "dr_grpo", "scale_rewards": "none"},
    "dapo": {"loss_type": "dapo", "epsilon_high": 0.28},
    "gspo": {"loss_type": "grpo", "importance_sampling_level": "sequence", "epsilon": 3e-4, "epsilon_high": 4e-4},
    "cispo": {"loss_type": "cispo", "epsilon_high": 1.1},
    "gdpo": {"loss_type": "dapo", "multi_objective_aggregation": "normalize_then_sum", "reward_weights": [3.0, 5.0]},
    "rloo": {},
}
ROLLFORGE_SETTINGS = {
    "dapo": {"sampling_rounds": 1, "overlong_share": 0, "dual_clip": None},
    "cispo": {"ratio_cap": 1.1},
    "gdpo": {"reward_weights": {"first": 3, "second": 5}},
}


@pytest.fixture
def updates(monkeypatch):
    """Rollforge's weights before each update, paired with that update's gradients."""
    recorded = []
    step = AdamW.step

    def record_update(self, gradients, *rest):
        recorded.append([[tensor.clone() for tensor in tensors] for tensors in (self.tensors, gradients)])
        step(self, gradients, *rest)

    monkeypatch.setattr(AdamW, "step", record_update)
    return recorded


@pytest.fixture
def model(job):
    # TRL would also train the line break that this template writes after a completion.
    tokenizer = make_byte_tokenizer(CHAT_TEMPLATE.replace("\n", ""))
    return str(save_tiny_model("model", tokenizer=tokenizer, attention_dropout=0.0))


def assert_same_updates(trainer, updates):
    """Train the TRL `trainer` from the weights in `updates`, and assert that gradients and losses match."""
    parameters = list(trainer.model.parameters())
    relative_errors = []

    class GradientComparisonCallback(TrainerCallback):
        def on_step_begin(self, args, state, control, **_):
            for parameter, weight in zip(parameters, updates[state.global_step][0], strict=True):
                parameter.data.copy_(weight)

        def on_pre_optimizer_step(self, args, state, control, **_):
            actual = torch.cat([tensor.ravel() for tensor in updates[state.global_step][1]])
            expected = torch.cat([tensor.grad.ravel() for tensor in parameters])
            relative_errors.append(float((actual - expected).norm() / expected.norm()))

    trainer.add_callback(GradientComparisonCallback())
    trainer.train()
    assert len(relative_errors) == len(updates)
    assert max(relative_errors) < 1e-4, relative_errors
    actual = [line["loss"] for line in read_lines("run/metrics.jsonl")]
    expected = torch.tensor([line["loss"] for line in trainer.state.log_history if "loss" in line])
    assert actual == pytest.approx(expected.view(len(actual), -1).mean(1).tolist(), rel=1e-4, abs=1e-4)


def compute_two_rewards(reply, task):
    """Return two large rewards, because TRL adds 1e-4 to a group's standard deviation and Rollforge adds 1e-6."""
    return {"first": sum(map(ord, reply)) % 97, "second": 10 * len(reply) + sum(map(ord, reply)) % 41}


@pytest.mark.parametrize("algo", TRL_VARIANT_CONFIGS)
def test_grpo_variant_updates_match_trl(job, model, updates, algo):
    """Use two steps of two updates, so that ratios are clipped and the KL is nonzero. Completion lengths differ."""
    job |= {"model": model, "env": compute_two_rewards, "steps": 2, "epochs_per_step": 2, "kl": 0.5, "temperature": 0.8}
    job |= {"stop": list("abcdefghijklmnopqrstuvwxyz"), "max_grad_norm": 1e9, "micro_batch_tokens": 30}
    rollforge.train(**job, algo=algo, **ROLLFORGE_SETTINGS.get(algo, {}))
    episodes = read_lines("run/episodes.jsonl")
    steps = iter([episodes[:8], episodes[8:]])
    assert len({episode["sampled_tokens"] for episode in episodes}) > 2
    assert algo == "cispo" or any(line["clipped_share"] for line in read_lines("run/metrics.jsonl"))

    class ReplayTrainer(trl.RLOOTrainer if algo == "rloo" else trl.GRPOTrainer):
        def _generate_single_turn(self, prompt_ids, *_):
            self.episodes = next(steps)
            sampled = [episode["sequences"][0]["token_ids"] for episode in self.episodes]
            assert [ids[: len(prompt)] for ids, prompt in zip(sampled, prompt_ids, strict=True)] == prompt_ids
            completions = [ids[len(prompt) :] for ids, prompt in zip(sampled, prompt_ids, strict=True)]
            return completions if algo == "rloo" else (completions, None, None)

    def get_first_rewards(**_):
        return [episode["rewards"]["first"] for episode in trainer.episodes]

    def get_second_rewards(**_):
        return [episode["rewards"]["second"] for episode in trainer.episodes]

    config = (trl.RLOOConfig if algo == "rloo" else trl.GRPOConfig)(
        **TRL_COMMON_CONFIG | TRL_VARIANT_CONFIGS[algo],
        max_steps=4,
        num_iterations=2,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=6,
        shuffle_dataset=False,
        beta=0.5,
        temperature=0.8,
    )
    prompts = Dataset.from_list([{"prompt": episode["messages"][:1]} for episode in episodes[::4]])
    trainer = ReplayTrainer(model, [get_first_rewards, get_second_rewards], config, train_dataset=prompts)
    assert_same_updates(trainer, updates)


def convert_to_chat_row(row):
    return {name: [{"role": "user" if name == "prompt" else "assistant", "content": row[name]}] for name in row}


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
@pytest.mark.parametrize("algo", ["sft", "dpo", "dpo+sft", "reward_model"])
def test_dataset_algorithm_updates_match_trl(model, updates, algo, micro_batch_tokens, monkeypatch):
    """The batch is the full dataset. The head runs in several chunks, some of which are recomputed."""
    monkeypatch.setitem(micro_batches._MAX_CHUNK_LOGITS, "cpu", 1)
    monkeypatch.setitem(micro_batches._MAX_RETAINED_CHUNKS, "cpu", 1)
    rows = [*map(convert_to_chat_row, make_preference_rows(5))]
    algo_settings = {}
    common = TRL_COMMON_CONFIG | {"max_steps": 3, "per_device_train_batch_size": 5}
    network = AutoModelForCausalLM.from_pretrained(model)
    if algo == "sft":
        rows = [{"prompt": row["prompt"], "completion": row["chosen"]} for row in rows]
        del common["disable_dropout"]
        trainer_class, config = trl.SFTTrainer, trl.SFTConfig(**common)
    elif algo == "reward_model":
        network = AutoModelForSequenceClassification.from_pretrained(model, num_labels=1)
        trainer_class, config = trl.RewardTrainer, trl.RewardConfig(**common, center_rewards_coefficient=0.1)
        algo_settings = {"centring": 0.1}
    else:
        mixed = {"loss_type": ["sigmoid", "sft"], "loss_weights": [1, 0.3]} if algo == "dpo+sft" else {}
        trainer_class, config = trl.DPOTrainer, trl.DPOConfig(**common, **mixed)
        algo_settings = {"sft_weight": 0.3 if mixed else 0.0}
    settings = {"steps": 3, "batch_size": 5, "lr": 3e-3, "max_grad_norm": 1e9, "micro_batch_tokens": micro_batch_tokens}
    rollforge.train(algo=algo.removesuffix("+sft"), model=model, data=rows, out="run", **settings, **algo_settings)
    tokenizer = AutoTokenizer.from_pretrained(model)
    assert_same_updates(
        trainer_class(network, args=config, train_dataset=Dataset.from_list(rows), processing_class=tokenizer), updates
    )


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_kto_updates_match_trl(model, updates, micro_batch_tokens):
    """The batch is the full dataset, which TRL gets in Rollforge's order, so the mismatched pairs are the same."""
    pairs = map(convert_to_chat_row, make_preference_rows(5))
    rows = [
        {"prompt": pair["prompt"], "completion": pair["chosen" if label else "rejected"], "label": label}
        for pair, label in zip(pairs, [True, True, False, True, False], strict=True)
    ]
    loss_settings = {"beta": 0.3, "desirable_weight": 1.5, "undesirable_weight": 0.7}
    settings = {"steps": 3, "batch_size": 5, "lr": 3e-3, "max_grad_norm": 1e9, "micro_batch_tokens": micro_batch_tokens}
    rollforge.train(algo="kto", model=model, data=rows, out="run", **settings, **loss_settings)
    assert read_lines("run/metrics.jsonl")[-1]["kl"] > 0.1
    order = compute_epoch_order(5, 0, 0)
    config = trl.KTOConfig(**TRL_COMMON_CONFIG, **loss_settings, max_steps=3, per_device_train_batch_size=5)
    dataset = Dataset.from_list([rows[index] for index in order])
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(Dataset, "shuffle", lambda dataset, **_: dataset)
        trainer = trl.KTOTrainer(model, args=config, train_dataset=dataset)
    assert_same_updates(trainer, updates)
