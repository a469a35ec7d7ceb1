# Trains a reward model on pairs of a good and a bad completion for small sums.
algo: reward_model
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sum-replies.jsonl
eval_fraction: 0.1
steps: 12
