# DPO on pairs of a good and a bad completion for small sums.
algo: dpo
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sum-replies.jsonl
eval_fraction: 0.1
steps: 12
lr: 5e-6
sft_weight: 0.2
env: sums
max_new_tokens: 16
