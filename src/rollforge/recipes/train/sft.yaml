# Supervised fine-tuning on the good completions for small sums, which were generated from a few templates.
algo: sft
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sum-replies.jsonl
eval_fraction: 0.1
steps: 12
min_reward: 1
env: sums
max_new_tokens: 16
