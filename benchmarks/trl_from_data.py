"""Runs one SFT or DPO job in TRL and prints its time as JSON. `family_speed.py` starts it in TRL's interpreter."""

import json
import sys
import time
from pathlib import Path

import torch
import trl
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainerCallback


class TrainingTimer(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        self.start_time = time.perf_counter()
        self.steps = []

    def on_step_end(self, args, state, control, **_):
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.steps.append({"elapsed": time.perf_counter() - self.start_time})


def main():
    job = json.loads(sys.argv[1])
    rows = [json.loads(line) for line in Path(job["data"]).read_text().splitlines()]
    roles = {name: "user" if name == "prompt" else "assistant" for name in rows[0]}
    chats = [{name: [{"role": role, "content": row[name]}] for name, role in roles.items()} for row in rows]
    options = dict(job["trl"])
    micro_batch = options.pop("micro_batch")
    trainer_class, config_class = (
        (trl.SFTTrainer, trl.SFTConfig) if job["algo"] == "sft" else (trl.DPOTrainer, trl.DPOConfig)
    )
    settings = config_class(
        output_dir=job["out"],
        num_train_epochs=1,
        learning_rate=job["lr"],
        per_device_train_batch_size=micro_batch,
        gradient_accumulation_steps=job["batch_size"] // micro_batch,
        gradient_checkpointing=False,
        bf16=torch.cuda.is_available(),
        use_cpu=not torch.cuda.is_available(),
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        **options,
    )
    timer = TrainingTimer()
    precompute_seconds = [0.0]
    if job["algo"] == "dpo":  # the reference's log-probs count as training time, even if precomputed
        precompute = trainer_class._precompute_ref_logps

        def precompute_with_timing(*arguments, **keywords):
            start_time = time.perf_counter()
            result = precompute(*arguments, **keywords)
            precompute_seconds[0] += time.perf_counter() - start_time
            return result

        trainer_class._precompute_ref_logps = precompute_with_timing
    dtype = torch.bfloat16 if torch.cuda.is_available() else torch.float32  # TRL's fastest
    network = AutoModelForCausalLM.from_pretrained(job["model"], dtype=dtype)
    trainer_class(network, args=settings, train_dataset=Dataset.from_list(chats), callbacks=[timer]).train()
    print(json.dumps({"seconds": timer.steps[-1]["elapsed"] + precompute_seconds[0], "steps": timer.steps}))


if __name__ == "__main__":
    main()
