# As the sft recipe, on a LoRA adapter. For logged episodes, give a run directory as --data.
algo: bc
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sum-replies.jsonl
eval_fraction: 0.1
steps: 12
min_reward: 1
lora_rank: 16
env: sums
max_new_tokens: 16
