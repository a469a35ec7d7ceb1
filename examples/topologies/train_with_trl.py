"""Trains with TRL's GRPO trainer, without Ray, on the environment that serve.sh serves."""

import argparse

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

import rollforge

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("env", help="such as http://127.0.0.1:8000")
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--lr", type=float, default=2e-5)
parser.add_argument("--out", default="runs/trl")
options = parser.parse_args()

collector = rollforge.Collector(env=options.env, model=options.model, max_new_tokens=8)
tasks = {task.id: task for task in collector.tasks()}


def generate(prompts, max_new_tokens):
    """Return the sampled token ids and their log-probabilities for each prompt in `prompts`."""
    model = trainer.model
    tokenizer = trainer.processing_class
    batch = tokenizer.pad({"input_ids": prompts}, padding_side="left", return_tensors="pt").to(model.device)
    model.eval()
    output = model.generate(
        **batch,
        generation_config=trainer.generation_config,  # so that it samples at the temperature that TRL trains at
        max_new_tokens=max_new_tokens,
        eos_token_id=collector.stop_ids,
        return_dict_in_generate=True,
        output_scores=True,
    )
    model.train()
    logprobs = model.compute_transition_scores(output.sequences, output.scores, normalize_logits=True)
    return list(zip(output.sequences[:, batch.input_ids.shape[1] :].tolist(), logprobs.tolist(), strict=True))


def collect_rollouts(task_ids, _):
    """Return one sequence per episode, as TRL requires. `env_mask` excludes the environment's tokens from the loss."""
    rollouts = {"prompt_ids": [], "completion_ids": [], "logprobs": [], "env_mask": [], "score": []}
    for episode in collector.collect([tasks[name] for name in task_ids], generate):
        if episode.reward is None:  # a failed episode becomes a fully masked placeholder
            ids = collector.stop_ids[:1] * 2
            mask = [0, 0]
            logprobs = [0.0, 0.0]
            start = 1
        else:
            last = episode.sequences[-1]
            ids = last.token_ids
            mask = last.trained
            logprobs = last.logprobs
            start = last.trained.index(1)
        values = ids[:start], ids[start:], logprobs[start:], mask[start:], episode.reward
        for column, value in zip(rollouts.values(), values, strict=True):
            column.append(value)
    return rollouts


def environment_reward(score, **_):
    return score


config = GRPOConfig(
    output_dir=options.out,
    max_steps=options.steps,
    learning_rate=options.lr,
    lr_scheduler_type="constant",
    num_generations=8,
    per_device_train_batch_size=32,
    gradient_checkpointing=False,
    bf16=torch.cuda.is_available(),
    use_cpu=not torch.cuda.is_available(),
    logging_steps=1,
    report_to="none",
)
rows = Dataset.from_dict({"prompt": list(tasks)})
trainer = GRPOTrainer(options.model, environment_reward, config, train_dataset=rows, rollout_func=collect_rollouts)
with collector:
    trainer.train()
trainer.save_model()
trainer.save_state()
