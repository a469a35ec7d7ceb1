# KTO on completions for small sums. Those with a reward of 1 are good, and the others bad.
algo: kto
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sum-replies.jsonl
min_reward: 1
eval_fraction: 0.1
steps: 12
lr: 5e-6
env: sums
max_new_tokens: 16
