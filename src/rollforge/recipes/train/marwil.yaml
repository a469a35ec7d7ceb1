# MARWIL on good and bad completions for small sums. For logged episodes, give a run directory as --data.
algo: marwil
model: HuggingFaceTB/SmolLM2-135M-Instruct
data: sum-replies.jsonl
eval_fraction: 0.1
steps: 12
beta: 2
env: sums
max_new_tokens: 16
