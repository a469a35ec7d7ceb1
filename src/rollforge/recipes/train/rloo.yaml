# The quickstart's sums with RLOO, on a LoRA adapter, whose reference model takes no memory.
algo: rloo
model: HuggingFaceTB/SmolLM2-135M-Instruct
env: sums
steps: 20
lr: 2e-4
prompts_per_step: 4
group_size: 8
max_new_tokens: 16
eval_samples: 2
lora_rank: 16
