"""Runs one GRPO or RLOO job in TRL and prints its metrics as JSON. `trainers.py` starts it in TRL's interpreter."""

import json
import runpy
import sys
import time
from pathlib import Path

import torch
from datasets import Dataset, Image
from transformers import AutoModelForImageTextToText, AutoProcessor, TrainerCallback
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer


class MetricsRecorder(TrainerCallback):
    def __init__(self):
        self.steps = []

    def on_step_begin(self, args, state, control, **kwargs):
        if state.global_step == 0:
            self.start_time = time.perf_counter()

    def on_log(self, args, state, control, logs, **kwargs):
        if "reward" in logs and len(self.steps) < state.global_step:
            elapsed = time.perf_counter() - self.start_time
            metrics = {"reward": logs["reward"], "length": logs["completions/mean_length"]}
            self.steps.append(metrics | {"elapsed": elapsed, "grad_norm": logs["grad_norm"]})


def load_vision_model(name, processor_kwargs, config):
    """Return SmolVLM with its encoder and projector frozen, as in Rollforge, and its processor."""
    model = AutoModelForImageTextToText.from_pretrained(name, **config.model_init_kwargs)
    config.model_init_kwargs = None
    model.model.vision_model.requires_grad_(False)
    model.model.connector.requires_grad_(False)
    return model, AutoProcessor.from_pretrained(name, padding_side="left", **processor_kwargs)


def main():
    job = json.loads(sys.argv[1])
    path, name = job["env"].rsplit(":", 1)
    reward = runpy.run_path(path)[name]
    rows = [json.loads(line) for line in Path(job["tasks"]).read_text().splitlines()]

    def compute_rewards(completions, answer, **_):
        return [
            reward(messages[0]["content"], {"answer": expected})
            for messages, expected in zip(completions, answer, strict=True)
        ]

    samples = job["prompts_per_step"] * job["group_size"]
    micro_batch = min(job["micro_batch"], samples)
    trainer_class, config_class = (RLOOTrainer, RLOOConfig) if job.get("algo") == "rloo" else (GRPOTrainer, GRPOConfig)
    config = config_class(
        beta=job.get("kl", 0),
        output_dir=job["out"],
        max_steps=job["steps"],
        seed=job["seed"],
        learning_rate=job["lr"],
        lr_scheduler_type="constant",
        num_generations=job["group_size"],
        max_completion_length=job["max_new_tokens"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=samples // micro_batch,
        shuffle_dataset=False,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        model_init_kwargs={"dtype": "bfloat16" if torch.cuda.is_available() else "float32"},  # TRL's fastest
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **{"gradient_checkpointing": False} | job.get("trl", {}),
    )
    recorder = MetricsRecorder()
    tasks = Dataset.from_list([row | {"prompt": [{"role": "user", "content": row["prompt"]}]} for row in rows])
    adapter = None
    if rank := job.get("lora_rank"):
        from peft import LoraConfig

        adapter = LoraConfig(r=rank, lora_alpha=32, target_modules="all-linear", task_type="CAUSAL_LM")
    model, processor = job["model"], None
    if "image" in tasks.column_names:
        tasks = tasks.cast_column("image", Image())
        model, processor = load_vision_model(job["model"], json.loads(job["processor_kwargs"]), config)
    trainer_class(
        model,
        compute_rewards,
        config,
        train_dataset=tasks,
        processing_class=processor,
        callbacks=[recorder],
        peft_config=adapter,
    ).train()
    print(json.dumps(recorder.steps))


if __name__ == "__main__":
    main()
